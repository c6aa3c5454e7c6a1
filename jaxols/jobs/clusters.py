"""The meat of clusters, in two passes: the total of each cluster's scores, then the squares of each fit's totals."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jaxols.core.backend import Backend, Batch
from jaxols.core.passes import Pass, Products, Total, nothing
from jaxols.core.ranges import Layout, Ranges, Series
from jaxols.core.rows import Plan, Rows
from jaxols.core.tables import Table, entries, tabled
from jaxols.inference.sandwich import Bread, Meat, score
from jaxols.solve.solution import Solution

Key = tuple[Int[Array, "*#batch n"], int | None]
"""An id for each row, and a bound on them if one is known."""


class Members(NamedTuple):
    """The rows that the fits of a series divide among them."""

    series: Series
    owners: Int[Array, "*#batch n"] | None = None  # each row's fit, or their number for none; None if there is one fit
    places: Int[Array, "*#batch n"] | None = None  # in the series, if they are not all of it
    now: Int[Array, "*#batch 1"] | None = None


def meat(backend: Backend, plan: Plan, solution: Solution, members: Members, keys: list[Key]) -> Meat:
    """A cluster is the rows of one fit that agree in all keys. The fits of a series lie along the last batch axis."""
    xp, (series, owners, places, now), (*batch, count) = backend.xp, members, solution.status.shape
    ndim, p = len(batch), series.columns
    ids, bound = _numbered(backend, keys if owners is None else [(owners.clip(0, count - 1), count), *keys])
    layout = backend.layout(ids if owners is None else xp.where(owners < count, ids, bound), bound)

    of_fits = Layout(*(xp.full((1,) * (ndim + 1), value, np.int32) for value in (0, bound)))
    owner = of_fits.start
    if owners is not None:
        first_rows = layout.start if layout.order is None else Table.of(layout.order, ndim)[layout.start]
        owner = xp.where(layout.length > 0, Table.of(owners, ndim)[first_rows], count)
        of_fits = backend.layout(owner, count)
    if places is not None:
        layout = layout._replace(order=places if layout.order is None else Table.of(places, ndim)[layout.order])

    each = totals(backend, plan, solution, Ranges.of(series, layout)._replace(now=now), owner, (*batch, bound))
    return Meat(*backend.run(_SQUARES, plan, Ranges.of(each, of_fits), None, Batch((*batch, count), p)))


def totals(backend: Backend, plan: Plan, solution: Solution, each: Ranges, owner: Array, shape: tuple) -> Series:
    """A row for each range, which belongs to the fit at its owner: X is its total score, and y counts its rows."""
    given = tabled(solution, len(shape) - 1), owner
    return Series.of(backend.run(_TOTAL, plan, each, given, Batch(shape, each.series.columns)))


def _numbered(backend: Backend, keys: list[Key]) -> tuple[Array, int]:
    """One id for each distinct combination, and a bound on those that is not far above the number of rows."""
    xp, n, bounds = backend.xp, keys[0][0].shape[-1], [bound or math.inf for _, bound in keys]
    if math.prod(bounds) <= 4 * n:
        ids = keys[0][0].astype(np.int32)
        for (more, _), bound in zip(keys[1:], bounds[1:], strict=True):
            ids = ids * bound + more
        return ids, backend.bound(ids.max() + 1, int(math.prod(bounds)))
    columns = xp.broadcast_arrays(*(ids for ids, _ in keys))
    order = xp.lexsort(columns[::-1])
    ordered = [xp.take_along_axis(ids, order, -1) for ids in columns]
    is_new = functools.reduce(xp.logical_or, [xp.diff(ids, prepend=ids[..., :1]) != 0 for ids in ordered])
    ids = backend.scatter(n, order, xp.cumsum(is_new, -1, dtype=np.int32))
    return ids, backend.bound(ids.max() + 1, n)


def _bread(plan: Plan, sample: Rows, given: tuple[Solution, Array]) -> Bread:
    return Bread.of(plan, entries(*given))


def _scores(plan: Plan, row: Rows, bread: Bread) -> Rows:
    own = score(plan, 0, row, bread)
    return Rows(Total(own.value), Total(own.counts.astype(np.int32)))  # type: ignore[arg-type]


def _squares(plan: Plan, cluster: Any, _: None) -> tuple[Products, Total]:
    total = jnp.where(cluster.present, cluster.X, 0)
    return Products(total, total, symmetric=True), Total((cluster.present & (cluster.y > 0)).astype(np.int32))


def _as_summed(plan: Plan, totals: Any, *_: Any) -> Any:
    return totals


_TOTAL = Pass(_bread, _scores, _as_summed)
_SQUARES = Pass(nothing, _squares, _as_summed)
