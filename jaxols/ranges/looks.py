"""The stages of ranges: a plain tally of each, and a double-word one of those that need it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Shaped

from jaxols.backends import chunks, primitive
from jaxols.core.passes import Pass, nothing
from jaxols.core.rows import Plan
from jaxols.inference import prediction
from jaxols.ranges import surrogate, tally
from jaxols.ranges.series import Cores, Ranges, Series, Summer, pick, positions
from jaxols.ranges.tally import Tally
from jaxols.solve.refinement import REFINEMENT
from jaxols.solve.solution import Fields, Solution, Stage, fields, slim

_REFINED_ROWS = 256  # at most, so that a series that fits exactly takes no longer with long windows


class Ahead(NamedTuple):
    """The rows at which a window reports its values: its own last, and the next."""

    last: Shaped[Array, "p *batch"]
    next: Shaped[Array, "p *batch"]
    goes_on: Bool[Array, "*batch"]  # whether the series has a next row


class Solving(NamedTuple):
    """What the solution of a range reads besides its tally."""

    penalty: Array | None
    min_obs: Any
    ahead: Ahead | None


class Report(NamedTuple):
    """The options of a pass that solves ranges."""

    plan: Plan
    full: bool  # whether to keep the whole solution


class Job(NamedTuple):
    """Ranges of a series, and how to solve them."""

    series: Series
    ranges: Ranges
    ridge: Array | None  # for each range
    min_obs: Any
    most: int  # rows in a range
    plan: Plan
    ahead: Callable[[Array], Ahead | None] = nothing  # of the chosen ranges
    full: bool = True

    @property
    def fits(self) -> int:
        return len(self.ranges.start)

    @property
    def columns(self) -> int:
        return len(self.series.X)

    def solving(self, chosen: Array) -> Solving:
        return Solving(None if self.ridge is None else pick(self.ridge, chosen), self.min_obs, self.ahead(chosen))

    def summer(self, leaf: Any) -> Summer:
        return Summer.of(leaf, self.plan, self.most, self.columns, len(self.series.y) // self.fits)

    def reported(self, solution: Solution, chosen: Array) -> Solution:
        """The chosen ranges' solution, with the batch first, as the caller wants it."""
        return jax.vmap(functools.partial(_reported, full=self.full), (0, -1))(solution, self.ahead(chosen))


def solved(report: Report, sums: Tally, solving: Solving) -> Solution:
    """The plain stage of one range."""
    solution = tally.solve_plain(sums, solving.penalty, report.plan, solving.min_obs)
    return _reported(solution, solving.ahead, report.full, is_plain=True)


def first_look(job: Job) -> Solution:
    summer = job.summer(tally.plain)
    cores, size = summer.cores(job.series, job.ranges), summer.chunk_size(job.fits, job.columns, copies=1)

    def chunk(start: Array) -> Solution:
        chosen = start + positions(size)
        given = tally.fits_first((summer.tallies(job.series, job.ranges, cores, chosen), job.solving(chosen)))
        return primitive.run(_SOLVE, Report(job.plan, job.full), None, given, job.columns)

    return chunks.in_chunks(chunk, job.fits, size)


def second_look(job: Job, solution: Solution) -> Solution:
    summer, wanted = job.summer(tally.double_word), solution.next_stage != Stage.DONE.value
    start, stop = job.ranges
    build = jax.jit(lambda: summer.cores(job.series, job.ranges))
    model = build.eval_shape()
    blank = model and Cores(tally.nothing_like(model.tallies), jnp.zeros_like(start))
    # A range shorter than a block has an empty core. The first windows of a series are often the only hard ones.
    cores = lax.cond((wanted & (stop - start >= summer.block)).any(), build, lambda: blank)

    def look(chosen: Array, _: Solution) -> Fields:
        sums = summer.tallies(job.series, job.ranges, cores, chosen)
        own = Ranges(pick(start, chosen), pick(stop, chosen))
        may_refine = job.series.halflife is None and job.ridge is None
        is_short = may_refine & (own.stop - own.start <= _REFINED_ROWS)
        exact = tally.solve(sums, job.solving(chosen).penalty, job.plan, job.min_obs, is_short)
        if may_refine:
            exact = lax.cond(exact.next_stage.any(), functools.partial(_refined, job, own), lambda same: same, exact)
        return fields(job.reported(exact, chosen))

    return chunks.revisit(solution, wanted, summer.chunk_size(job.fits, job.columns), look)


def following(job: Job, solution: Solution) -> Solution:
    """The job's whole solution, as a differentiable function of its series and penalty."""
    sums = job.summer(tally.plain).every(job.series.finite(), job.ranges)
    return surrogate.following(solution, sums, job.ridge)


def _refined(job: Job, ranges: Ranges, solution: Solution) -> Solution:
    """With the residuals of nearly exact fits from their rows."""
    index = ranges.start + positions(min(job.most, _REFINED_ROWS))[:, None]
    rows = job.series.at(index, index < ranges.stop).as_batch(job.plan.dtype)
    changed, wanted = (
        primitive.run(REFINEMENT, job.plan, rows, solution, job.columns),
        solution.next_stage != Stage.DONE.value,
    )
    return solution._replace(
        **{name: jnp.where(wanted, new.T, getattr(solution, name).T).T for name, new in changed.items()}
    )


def _reported(solution: Solution, ahead: Ahead | None, full: bool, is_plain: bool = False) -> Solution:
    if ahead is not None:
        fitted, forecast = (prediction.at_one_row(solution, x, is_plain) for x in (ahead.last, ahead.next))
        solution = solution._replace(fitted=fitted, forecast=jnp.where(ahead.goes_on, forecast, jnp.nan))
    return solution if full else slim(solution)


_SOLVE = Pass(nothing, nothing, lambda report, totals, constants, given: solved(report, *given))
