"""The first look at windows that count rows, for the price of two running sums.

A lane is a run of consecutive windows, and all lanes advance together. Each window is the core that its lane has in
common, plus the rows since, plus the rows before, which are summed backwards. Nothing is ever subtracted.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped

from jaxols.core import driver, one_loop, small, tally
from jaxols.core.entries import Entries, each
from jaxols.core.moments import Fading
from jaxols.core.pair import minus
from jaxols.core.small import Small
from jaxols.core.solution import Solution, stored
from jaxols.core.tally import Loose, Tally
from jaxols.ranges.looks import Job, Solving, judged
from jaxols.ranges.series import Ranges, Summer, pick, positions

_LONGEST = 64
_CORE_ROWS = 3  # at least, so that a lane has an origin even where a row is missing


class _Link(NamedTuple):
    """How much of a tally carries over to a later row."""

    holds: Bool[Array, " lanes"]  # false where another series has begun
    fade: Float[Array, " lanes"] | None

    def carry(self, total: Tally) -> Tally:
        return tally.only_if(self.holds, tally.faded(total, self.fade))


def lane_length(window: int | None) -> int:
    return _LONGEST if window is None else min(window - min(_CORE_ROWS, window // 2), _LONGEST)


def by_lane(field: Shaped[Any, "chunks length *own lanes"]) -> Shaped[Any, "chunks*lanes length *own"]:
    """A field as first_look leaves it, with the windows in their order."""
    return field.transpose(0, -1, *range(1, field.ndim - 1)).reshape(-1, *field.shape[1:-1])


def first_look(job: Job, window: int | None, series_start: Int[Array, " count"]) -> Solution:
    """The job's ranges end in the last rows of the series, one in each. The lanes stay last, in every field."""
    series, plan, p, length = job.series, job.plan, len(job.series.X), lane_length(window)
    skipped, lanes = len(series.y) - job.fits, math.ceil(job.fits / length)
    size = one_loop.filled(driver.chunk_size(lanes, length * (p + 2) ** 2 // 8 + 1, plan))
    first_row = skipped + length * positions(lanes)
    reach = 0 if window is None else first_row + length - window
    ranges = Ranges(jnp.maximum(pick(series_start, first_row - skipped), reach), first_row)
    summer = Summer.of(tally.plain, plan, job.most if window is None else max(window - length, 1), p, 2 * length)
    cores = summer.cores(series, ranges)

    def advance(
        total: Tally, before: Tally | None, row: Loose, links: tuple[_Link, _Link], solving: Solving
    ) -> tuple[Tally, Solution]:
        from_last, from_first = links
        origin = small.settle(small.where(from_last.holds, total.origin, _values(row, plan.dtype)))
        total = small.settle(_plus(from_last.carry(total), row, origin)._replace(origin=origin))
        sums = total if before is None else _added(total, from_first.carry(before))._replace(origin=origin)
        return total, judged(sums, solving, plan)

    def chunk(first_lane: Array) -> Solution:
        chosen = first_lane + positions(size)
        first, core_start = pick(first_row, chosen), pick(ranges.start, chosen)
        core = tally.in_solver_form(summer.tallies(series, ranges, cores, chosen), job.ridge, plan)
        by_entry = isinstance(core.origin, Entries)
        run, at = functools.partial(one_loop.run, plan), functools.partial(series.at, by_entry=by_entry)
        core = core._replace(origin=small.where(core.nobs > 0, core.origin, _values(at(first), plan.dtype)))

        def backwards(total: Tally, step: Array) -> tuple[Tally, Tally]:
            row = first + step + 1 - (window or 0)
            inside = (row >= pick(series_start, first - skipped)) & (row < core_start)
            total = run(_plus, total, at(row, inside, first), core.origin)
            return total, total

        def forwards(total: Tally, operands: tuple[Array, Tally | None]) -> tuple[Tally, Solution]:
            row, before = first + operands[0], operands[1]
            start = pick(series_start, row - skipped)
            links = _Link(start < row, series.fade(row - 1, row)), _Link(start < first, series.fade(first, row))
            solving = job.solving(row - skipped, by_entry)
            total, solution = run(advance, total, before, small.settle(at(row, True, row)), links, solving)
            return total, lax.optimization_barrier(stored(solution, in_front=False))

        nothing = tally.nothing_like(core)._replace(origin=None)
        before = None if window is None else lax.scan(backwards, nothing, positions(length), reverse=True)[1]
        return lax.scan(forwards, core, (positions(length), before))[1]

    if size >= lanes:
        return jax.tree.map(lambda a: a[None], chunk(jnp.int32(0)))
    return lax.map(chunk, positions(math.ceil(lanes / size)) * size)


def _columns(row: Loose) -> tuple[Small, Small]:
    return row.X, Entries.of([row.y]) if isinstance(row.X, Entries) else row.y[None]


def _values(row: Loose, dtype: np.dtype) -> Small:
    """An origin from one row."""
    return small.join(*(each(lambda a: jnp.where(jnp.isfinite(a), a.astype(dtype), 0), a) for a in _columns(row)))


def _plus(total: Tally, row: Loose, origin: Small) -> Tally:
    """With one more row for each lane, and no origin."""
    known, (x, y) = small.settle(row.known()), _columns(row)
    weight = row.weight(known, origin[-1].dtype)
    shifted = small.join(jnp.ones_like(weight), each(minus, x, origin[:-1]), each(minus, y, origin[-1:]))
    z, used = small.settle(small.where(known, shifted, 0)), weight != 0
    gram = (z if row.weights is None else z * jnp.where(weight < 0, np.nan, weight))[:, None] * z
    gram = small.upper(gram) if isinstance(gram, Entries) else gram
    log_weight = None if row.weights is None else jnp.log(jnp.where(weight > 0, weight, 1))
    fading = None if row.fade is None else Fading(gram, *[used.astype(weight.dtype)] * 2)
    return _added(total, tally.faded(Tally(gram, origin, used.astype(np.int32), log_weight, fading), row.fade))


def _added(a: Tally, b: Tally) -> Tally:
    """Two tallies about the same origin."""
    return jax.tree.map(jnp.add, a._replace(origin=None), b._replace(origin=None))
