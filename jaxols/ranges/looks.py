"""The looks at ranges: a plain tally of each, and a double-word one of those that need it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxols.core import driver, one_loop, polish, small, surrogate, tally
from jaxols.core.entries import Entries
from jaxols.core.rows import Plan
from jaxols.core.solution import Need, Solution, batch_first, batch_last, fields
from jaxols.core.tally import Tally
from jaxols.ranges.series import Cores, Ranges, Series, Summer, pick, positions

_POLISHED_ROWS = 256  # at most, so that a series that fits exactly takes no longer with long windows


class Solving(NamedTuple):
    """What the first look at some ranges reads besides their tallies."""

    penalty: Array | None
    min_obs: Any
    report: Partial


class Job(NamedTuple):
    """Ranges of a series, and how to solve them."""

    series: Series
    ranges: Ranges
    ridge: Array | None  # for each range
    min_obs: Any
    most: int  # rows in a range
    plan: Plan
    report: Callable[..., Partial] = lambda *_: Partial(lambda same: same)  # what completes these ranges' solution

    @property
    def fits(self) -> int:
        return len(self.ranges.start)

    def penalty(self, chosen: Array) -> Array | None:
        return None if self.ridge is None else pick(self.ridge, chosen)

    def solving(self, chosen: Array, by_entry: bool) -> Solving:
        return Solving(self.penalty(chosen), self.min_obs, self.report(chosen, by_entry))

    def summer(self, leaf: Any) -> Summer:
        return Summer.of(leaf, self.plan, self.most, len(self.series.X), len(self.series.y) // self.fits)


def judged(sums: Tally, solving: Solving, plan: Plan) -> Solution:
    return solving.report(tally.judge_plain(sums, solving.penalty, plan, solving.min_obs))


def first_look(job: Job) -> Solution:
    summer, plan = job.summer(tally.plain), job.plan
    cores, size = summer.cores(job.series, job.ranges), summer.chunk_size(job.fits, len(job.series.X))

    def chunk(start: Array) -> Solution:
        chosen = start + positions(size)
        sums = small.settle(summer.tallies(job.series, job.ranges, cores, chosen))
        sums = tally.in_solver_form(sums, job.ridge, plan)
        solving = job.solving(chosen, isinstance(sums.origin, Entries))
        return batch_first(one_loop.run(plan, functools.partial(judged, plan=plan), sums, solving))

    return driver.in_chunks(chunk, job.fits, size)


def second_look(job: Job, solution: Solution) -> Solution:
    summer, wanted = job.summer(tally.double_word), solution.need != Need.NOTHING.value
    start, stop = job.ranges
    build = jax.jit(lambda: summer.cores(job.series, job.ranges))
    model = build.eval_shape()
    blank = model and Cores(tally.nothing_like(model.tallies), jnp.zeros_like(start))
    # A range shorter than a block has an empty core. The first windows of a series are often the only hard ones.
    cores = lax.cond((wanted & (stop - start >= summer.block)).any(), build, lambda: blank)

    def look(chosen: Array, _: Solution) -> dict[str, Array]:
        sums = summer.tallies(job.series, job.ranges, cores, chosen)
        own = Ranges(pick(start, chosen), pick(stop, chosen))
        may_polish = job.series.halflife is None and job.ridge is None
        is_short = may_polish & (own.stop - own.start <= _POLISHED_ROWS)
        exact = batch_last(tally.solve(sums, job.penalty(chosen), job.plan, job.min_obs, is_short))
        if may_polish:
            exact = lax.cond(exact.need.any(), functools.partial(_polished, job, own), lambda same: same, exact)
        return fields(batch_first(job.report(chosen)(exact)))

    return driver.revisit(solution, wanted, summer.chunk_size(job.fits, len(job.series.X)), look)


def _polished(job: Job, ranges: Ranges, solution: Solution) -> Solution:
    """With the residuals of nearly exact fits from their rows. The batch is last."""
    index = ranges.start + positions(min(job.most, _POLISHED_ROWS))[:, None]
    new = polish.polish(job.series.at(index, index < ranges.stop).source(job.plan.dtype), job.plan, solution)
    wanted = solution.need != Need.NOTHING.value
    return solution._replace(
        **{name: jnp.where(wanted, getattr(new, name), getattr(solution, name)) for name in polish.CHANGES}
    )


def following(job: Job, solution: Solution) -> Solution:
    """The job's whole solution, as a differentiable function of its series and penalty."""
    sums = job.summer(tally.plain).every(job.series.finite(), job.ranges)
    return surrogate.following(solution, sums, job.ridge)
