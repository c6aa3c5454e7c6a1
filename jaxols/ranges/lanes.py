"""The first look at windows that count rows, for the price of two running sums.

A lane is a run of consecutive windows. Each window is the core that its lane has in common, plus the rows since, plus
the rows before, which are summed backwards. Nothing is ever subtracted.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxols.backends import chunks, primitive
from jaxols.core.matrices import prepend
from jaxols.core.pair import minus
from jaxols.core.passes import Pass, nothing
from jaxols.moments.moments import Fading
from jaxols.ranges import tally
from jaxols.ranges.looks import Job, Report, Solving, solved
from jaxols.ranges.series import Ranges, Summer, pick, positions
from jaxols.ranges.tally import Loose, Tally
from jaxols.solve.solution import Solution

_LONGEST = 64
_CORE_ROWS = 3  # at least, so that a lane has an origin even where a row is missing


class _Link(NamedTuple):
    """How much of a tally carries over to a later row."""

    holds: Bool[Array, "*steps"]  # false where another series has begun
    fade: Float[Array, "*steps"] | None

    def carry(self, total: Tally) -> Tally:
        return tally.only_if(self.holds, tally.faded(total, self.fade))


class _Steps(NamedTuple):
    """What a lane reads for each of its windows."""

    row: Loose  # the window's last
    from_last: _Link  # from the row before that
    from_first: _Link  # from the lane's first row
    solving: Solving  # without min_obs


class _Lane(NamedTuple):
    core: Tally
    earlier: Loose | None  # each window's first row, if that lies before the core
    steps: _Steps
    min_obs: Array


def lane_length(window: int | None) -> int:
    return _LONGEST if window is None else min(window - min(_CORE_ROWS, window // 2), _LONGEST)


def first_look(job: Job, window: int | None, series_start: Int[Array, " count"]) -> Solution:
    """The job's ranges end in the last rows of the series, one in each."""
    series, p, length = job.series, job.columns, lane_length(window)
    skipped, lanes = len(series.y) - job.fits, math.ceil(job.fits / length)
    first_row = skipped + length * positions(lanes)
    reach = 0 if window is None else first_row + length - window
    ranges = Ranges(jnp.maximum(pick(series_start, first_row - skipped), reach), first_row)
    summer = Summer.of(tally.plain, job.plan, job.most if window is None else max(window - length, 1), p, 2 * length)
    cores, size = summer.cores(series, ranges), chunks.chunk_size(lanes, length * (p + 2) ** 2 // 16 + 1)

    def chunk(first_lane: Array) -> Solution:
        chosen = first_lane + positions(size)
        first = pick(first_row, chosen)[:, None]
        row = first + positions(length)
        start, earlier = pick(series_start, row - skipped), None
        if window is not None:
            index = row + 1 - window
            earlier = series.at(index, (index >= start[:, :1]) & (index < pick(ranges.start, chosen)[:, None]), first)
        links = _Link(start < row, series.fade(row - 1, row)), _Link(start < first, series.fade(first, row))
        steps = _Steps(series.at(row, None, row), *links, job.solving(row - skipped)._replace(min_obs=None))
        earlier, steps = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1) if a.ndim == 3 else a, (earlier, steps))
        core, min_obs = tally.fits_first((summer.tallies(series, ranges, cores, chosen), job.min_obs))
        return primitive.run(_LANE, Report(job.plan, job.full), None, _Lane(core, earlier, steps, min_obs), p)

    solution = chunks.in_chunks(chunk, lanes, size)
    return jax.tree.map(lambda a: a.reshape(lanes * length, *a.shape[2:])[: job.fits], solution)


def _solve_lane(report: Report, totals: None, constants: None, lane: _Lane) -> Solution:
    dtype, first = report.plan.dtype, jax.tree.map(lambda a: a[0], lane.steps.row)
    core = lane.core._replace(origin=jnp.where(lane.core.nobs > 0, lane.core.origin, _values(first, dtype)))

    def backwards(total: Tally, row: Loose) -> tuple[Tally, Tally]:
        total = _plus(total, row, core.origin)
        return total, total

    def forwards(total: Tally, operands: tuple[_Steps, Tally | None]) -> tuple[Tally, Solution]:
        (row, from_last, from_first, solving), before = operands
        origin = jnp.where(from_last.holds, total.origin, _values(row, dtype))
        total = _plus(from_last.carry(total), row._replace(inside=True), origin)._replace(origin=origin)
        sums = total if before is None else _added(total, from_first.carry(before))._replace(origin=origin)
        return total, solved(report, sums, solving._replace(min_obs=lane.min_obs))

    empty = tally.nothing_like(core)._replace(origin=None)
    before = None if lane.earlier is None else lax.scan(backwards, empty, lane.earlier, reverse=True)[1]
    return lax.scan(forwards, core, (lane.steps, before))[1]


def _values(row: Loose, dtype: np.dtype) -> Array:
    """An origin from one row."""
    x, y = (jnp.where(jnp.isfinite(a), a.astype(dtype), 0) for a in (row.X, row.y))
    return jnp.append(x, y)


def _plus(total: Tally, row: Loose, origin: Array) -> Tally:
    """With one more row, and no origin."""
    known = row.known()
    weight = row.weight(known, origin.dtype)
    z = jnp.where(known, jnp.append(prepend(1, minus(row.X, origin[:-1])), minus(row.y, origin[-1])), 0)
    gram, used = (z if row.weights is None else z * jnp.where(weight < 0, np.nan, weight))[:, None] * z, weight != 0
    log_weight = None if row.weights is None else jnp.log(jnp.where(weight > 0, weight, 1))
    fading = None if row.fade is None else Fading(gram, *[used.astype(weight.dtype)] * 2)
    return _added(total, tally.faded(Tally(gram, origin, used.astype(np.int32), log_weight, fading), row.fade))


def _added(a: Tally, b: Tally) -> Tally:
    """Two tallies about the same origin."""
    return jax.tree.map(jnp.add, a._replace(origin=None), b._replace(origin=None))


_LANE = Pass(nothing, nothing, _solve_lane)
