"""The passes of the sandwich, over the rows of whole series, of groups, of windows, or of parts of a table."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxols.core.backend import Backend, Batch, take
from jaxols.core.matrices import dot, position
from jaxols.core.passes import Pass, Products, Total, nothing
from jaxols.core.ranges import Layout, Ranges, Series
from jaxols.core.rows import Plan, Rows
from jaxols.core.tables import entries, map_batched, tabled
from jaxols.inference.covariance import Kind
from jaxols.inference.sandwich import Bread, Meat, running_totals, score, with_meat
from jaxols.jobs import clusters
from jaxols.jobs.groups import Groups, within
from jaxols.jobs.windows import Windows, every_window
from jaxols.solve.solution import Fields, Solution

_RUNS = 32  # at least, in one item of a Source, so that few scores are computed twice


class Options(NamedTuple):
    plan: Plan
    most: int | None = None  # rows or slots of any fit, if fits share some


class Scores(NamedTuple):
    """Sums over some rows of each fit, which add up over the parts of a table."""

    total: Float[Array, "*batch k"]
    squares: Float[Array, "*batch k k"] | None  # None for those of one cluster
    rows: Int[Array, "*batch"]
    without_residual: Int[Array, "*batch"]


class Slots(NamedTuple):
    """Each fit's periods, one after another. A slot holds one row or none or, for Driscoll-Kraay, a range of rows."""

    of_fits: Layout
    of_slots: Layout | None = None
    owners: Int[Any, " slots"] | None = None


def of_series(backend: Backend, options: Options, operands: tuple[Solution, Rows, Kind], ndim: int) -> Fields:
    (solution, rows, kind), plan, xp = operands, backend.working(options.plan), backend.xp
    batch, n = Batch(solution.status.shape, rows.shape[2], most=rows.shape[1]), rows.shape[1]
    if not kind.ids and not kind.lags:
        return backend.run(_single_rows(kind), plan, rows, solution, batch)
    solution, series = jax.tree.map(lambda a: xp.expand_dims(a, ndim), solution), Series.of(rows)
    if kind.ids:
        changed = _clustered(backend, plan, kind, solution, clusters.Members(series))
    else:
        whole = Ranges(series, *(xp.full((1,) * (ndim + 1), value, np.int32) for value in (0, n)))
        changed = _of_ranges(backend, plan, kind, solution, whole, batch._replace(shape=(*batch.shape, 1)))
    return jax.tree.map(lambda a: a.squeeze(ndim), changed)


def of_groups(backend: Backend, options: Options, operands: tuple[Solution, Groups, Kind, Array], ndim: int) -> Fields:
    """The last operand holds each row's group."""
    (solution, groups, kind, ids), plan = operands, backend.working(options.plan)
    ranges, batch = groups.ranges()
    if not kind.ids:
        return _of_ranges(backend, plan, kind, solution, ranges, batch._replace(shape=solution.status.shape))
    members = clusters.Members(ranges.series, within(backend.xp, ids, batch.shape[-1]))
    return _clustered(backend, plan, kind, solution, members)


def of_windows(backend: Backend, options: Options, operands: tuple[Solution, Windows, Kind], ndim: int) -> Fields:
    """Each window has its own residuals, so this reads all its rows."""
    (solution, windows, kind), plan, xp = operands, backend.working(options.plan), backend.xp
    ranges = every_window(backend, windows.reach(plan))
    batch = Batch(solution.status.shape, ranges.series.columns, most=options.most)
    if not kind.ids:
        return _of_ranges(backend, plan, kind, solution, ranges, batch)

    most = options.most or 1

    def of_some(chosen: Array) -> Fields:
        """Each as a series of its own."""
        some = take(xp, (solution, ranges, tabled(kind.ids, ndim)), batch.shape, chosen)
        own_solution, own, ids = map_batched(lambda a: a[:, None], some)
        steps = xp.arange(most, dtype=np.int32)
        places, owners = own.start + steps, (steps >= own.length).astype(np.int32)
        ids = entries(ids, places if own.series.order is None else own.series.order[places])
        members = clusters.Members(own.series, owners, places, own.now)
        changed = _clustered(backend, plan, replace(kind, ids=ids), own_solution, members)
        return jax.tree.map(lambda a: a[:, 0], changed)

    changed = backend.mapped(of_some, math.prod(batch.shape), 4 * (batch.columns + 2) * most)
    return jax.tree.map(lambda a: a.reshape(batch.shape + a.shape[1:]), changed)


def of_slots(
    backend: Backend, options: Options, operands: tuple[Solution, Groups | Windows, Kind, Slots], _: int
) -> Fields:
    """Of one series."""
    (solution, data, kind, slots), plan = operands, backend.working(options.plan)
    series, now = (Series.of(data.rows), None) if isinstance(data, Groups) else (data.reach(plan).series, data.lasts)
    batch = Batch(solution.status.shape, series.columns, most=options.most)
    if slots.of_slots is not None and slots.owners is not None:
        each = Ranges.of(series, slots.of_slots)._replace(now=None if now is None else now[slots.owners])
        series, now = clusters.totals(backend, plan, solution, each, slots.owners, slots.owners.shape), None
    return _of_ranges(backend, plan, kind, solution, Ranges.of(series, slots.of_fits)._replace(now=now), batch)


def of_part(backend: Backend, plan: Plan, operands: tuple[Solution, Rows | Groups, Kind], ndim: int) -> Scores:
    solution, rows, kind = operands
    source, batch = rows.ranges() if isinstance(rows, Groups) else (rows, Batch(solution.status.shape, rows.shape[2]))
    return backend.run(_part(kind.leverage_power), backend.working(plan), source, solution, batch)


def from_meat(backend: Backend, plan: Plan, operands: tuple[Solution, list[Meat], Kind], ndim: int) -> Fields:
    solution, ways, kind = operands
    batch = Batch(solution.status.shape, solution.x_origin.shape[-1])
    return backend.run(_FROM_MEAT, plan, None, (replace(kind, ids=(), bounds=()), solution, ways), batch)


def _clustered(backend: Backend, plan: Plan, kind: Kind, solution: Solution, members: clusters.Members) -> Fields:
    keys = list(zip(kind.ids, kind.bounds, strict=True))
    ways = [[key] for key in keys] + [keys] * (len(keys) == 2)
    meats = [clusters.meat(backend, plan, solution, members, way) for way in ways]
    return from_meat(backend, plan, (solution, meats, kind), solution.status.ndim)


def _of_ranges(backend: Backend, plan: Plan, kind: Kind, solution: Solution, ranges: Ranges, batch: Batch) -> Fields:
    if not kind.lags and not kind.sums_times:
        return backend.run(_single_rows(kind), plan, ranges, solution, batch)
    longest = backend.bound(ranges.length.max(), batch.most or ranges.capacity)
    runs = _Runs(ranges, min(kind.lags + 1, 1 << max(longest, _RUNS).bit_length()))
    most = batch.most and math.ceil((batch.most + runs.span - 1) / runs.size)
    return backend.run(_in_runs(kind, runs.span), plan, runs, solution, batch._replace(most=most))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Runs:
    """A `Source` whose every item holds the rows of some consecutive runs, each of span rows."""

    ranges: Ranges
    span: int = field(metadata={"static": True})

    @property
    def size(self) -> int:
        return max(_RUNS, 2 * self.span)

    @property
    def length(self) -> Array:
        return (self.ranges.length + self.span + self.size - 2) // self.size

    @property
    def capacity(self) -> int:
        return self.ranges.capacity // self.size + 2 * self.ranges.length.shape[-1]

    def at(self, index: Array) -> Rows:
        return jax.vmap(self.ranges.at)(index * self.size + position(self.size + self.span - 1) - (self.span - 1))

    def sample(self) -> None:
        return None


def _terms(leverage_power: int, plan: Plan, row: Rows, bread: Bread) -> Scores:
    value, counts, lacks_residual = score(plan, leverage_power, row, bread)
    numbers = (Total(condition.astype(np.int32)) for condition in (counts, lacks_residual))
    return Scores(Total(value), Products(value, value, symmetric=True), *numbers)  # type: ignore[arg-type]


@functools.cache
def _part(leverage_power: int) -> Pass:
    return Pass(Bread.prepare, functools.partial(_terms, leverage_power), lambda plan, totals, *_: totals)


@functools.cache
def _single_rows(kind: Kind) -> Pass:
    def terms(plan: Plan, row: Rows, bread: Bread) -> Any:
        scores = _terms(kind.leverage_power, plan, row, bread)
        return scores.squares, scores.without_residual

    def finish(plan: Plan, totals: Any, bread: Bread, solution: Solution) -> Fields:
        return with_meat(plan, kind, solution, [Meat(totals[0], None, totals[1])])

    return Pass(Bread.prepare, terms, finish)


@functools.cache
def _in_runs(kind: Kind, span: int) -> Pass:
    """With a span of lags + 1, these are Bartlett's weights. Longer runs than the data hold all of it several times."""

    def terms(plan: Plan, rows: Rows, bread: Bread) -> Any:
        if kind.sums_times:  # the rows are totals of scores already
            scores = jnp.where(rows.present[:, None], rows.X, 0)  # type: ignore[index]
            times = Total((rows.present & (rows.y > 0))[span - 1 :].astype(np.int32).sum(dtype=np.int32))  # type: ignore[operator]
        else:
            scores, times = jax.vmap(lambda row: score(plan, 0, row, bread).value)(rows), None
        totals = running_totals(scores, span)
        return Total(dot(totals.T, totals)), Total(scores[span - 1 :].sum(0)) if span <= kind.lags else None, times

    def finish(plan: Plan, totals: Any, bread: Bread, solution: Solution) -> Fields:
        squares, whole, times = totals
        squares = squares if whole is None else squares + (kind.lags + 1 - span) * whole[:, None] * whole
        return with_meat(plan, kind, solution, [Meat(squares / (kind.lags + 1), times)])

    return Pass(Bread.prepare, terms, finish)


_FROM_MEAT = Pass(nothing, nothing, lambda plan, totals, constants, given: with_meat(plan, *given))
