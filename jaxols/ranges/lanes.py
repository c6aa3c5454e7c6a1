"""The first look at windows that count rows, for the price of two running sums.

A lane is a run of consecutive windows, and all lanes advance together. Each window is the core that its lane has in
common, plus the rows since, plus the rows before, which are summed backwards. Nothing is ever subtracted.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jaxols.core import driver, small, tally
from jaxols.core.entries import Entries, each
from jaxols.core.moments import Fading
from jaxols.core.pair import minus
from jaxols.core.small import Small
from jaxols.core.solution import Solution, batch_first
from jaxols.core.tally import Loose, Tally
from jaxols.ranges.looks import Job
from jaxols.ranges.series import Ranges, Summer, pick, positions

_LONGEST = 64
_CORE_ROWS = 3  # at least, so that a lane has an origin even where a row is missing


def first_look(job: Job, window: int | None, series_start: Int[Array, " count"]) -> Solution:
    """The job's ranges end in the last rows of the series, one in each."""
    series, plan, p = job.series, job.plan, len(job.series.X)
    length = _LONGEST if window is None else min(window - min(_CORE_ROWS, window // 2), _LONGEST)
    skipped, lanes = len(series.y) - job.fits, math.ceil(job.fits / length)
    size = driver.chunk_size(lanes, length * (p + 2) ** 2 // 8 + 1, plan)
    first_row = skipped + length * positions(lanes)
    reach = 0 if window is None else first_row + length - window
    ranges = Ranges(jnp.maximum(pick(series_start, first_row - skipped), reach), first_row)
    summer = Summer.of(tally.plain, plan, job.most if window is None else max(window - length, 1), p, 2 * length)
    cores = summer.cores(series, ranges)

    def chunk(first_lane: Array) -> Solution:
        chosen = first_lane + positions(size)
        first, first_start = pick(first_row, chosen), pick(ranges.start, chosen)
        core = tally.in_solver_form(summer.tallies(series, ranges, cores, chosen), job.ridge, plan)
        core = core._replace(origin=small.where(core.nobs > 0, core.origin, _values(series.at(first), core)))

        def backwards(total: Tally, step: Array) -> tuple[Tally, Tally]:
            row = first + step + 1 - (window or 0)
            inside = (row >= pick(series_start, first - skipped)) & (row < first_start)
            total = _plus(total, series.at(row, inside, first), core.origin)
            return total, total

        def forwards(total: Tally, operands: tuple[Array, Tally | None]) -> tuple[Tally, Solution]:
            row, earlier = first + operands[0], operands[1]
            rows, start = small.settle((series.at(row, True, row), pick(series_start, row - skipped)))
            origin = small.settle(small.where(start < row, total.origin, _values(rows, core)))
            total = tally.only_if(start < row, tally.faded(total, series.fade(row - 1, row)))
            sums = total = small.settle(_plus(total, rows, origin)._replace(origin=origin))
            if earlier is not None:
                earlier = tally.only_if(start < first, tally.faded(earlier, series.fade(first, row)))
                sums = _added(total, earlier)._replace(origin=origin)
            solution = tally.judge_plain(sums, job.penalty(row - skipped), plan, job.min_obs)
            return total, lax.optimization_barrier(batch_first(job.report(solution, row - skipped)))

        nothing = tally.nothing_like(core)._replace(origin=None)
        before = None if window is None else lax.scan(backwards, nothing, positions(length), reverse=True)[1]
        return jax.tree.map(lambda a: a.swapaxes(0, 1), lax.scan(forwards, core, (positions(length), before))[1])

    solution = driver.in_chunks(chunk, lanes, size)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: job.fits], solution)


def _columns(rows: Loose, model: Small) -> tuple[Small, Small]:
    """X and y, in the form of the model."""
    return (small.entries(rows.X), Entries.of([rows.y])) if isinstance(model, Entries) else (rows.X, rows.y[None])


def _values(row: Loose, model: Tally) -> Small:
    """An origin from one row."""
    dtype = model.origin[-1].dtype
    finite = (each(lambda a: jnp.where(jnp.isfinite(a), a.astype(dtype), 0), a) for a in _columns(row, model.origin))
    return small.join(*finite)


def _plus(total: Tally, row: Loose, origin: Small) -> Tally:
    """With one more row for each lane, and no origin."""
    known, (x, y) = small.settle(row.known()), _columns(row, origin)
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
