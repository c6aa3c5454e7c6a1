"""The plain stage of a stretch of consecutive windows, for the price of two running sums.

The windows have a core of rows in common, which ends where the stretch begins. Each is that core, plus the rows before
it, which are summed backwards, plus the rows since (van Herk, 1992). Nothing is ever subtracted.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxols.core.matrices import position
from jaxols.core.pair import rounded
from jaxols.core.passes import Pass, map_reductions, of_one_row
from jaxols.core.ranges import Series
from jaxols.core.rows import Plan, Rows
from jaxols.core.tables import Table
from jaxols.inference import prediction
from jaxols.jobs.blocks import Whole
from jaxols.moments.merging import added, faded, only_if
from jaxols.moments.moments import Moments, Origin, plain_moments, plain_terms, sampled_origin
from jaxols.solve import stages
from jaxols.solve.solution import Fields, Solution, fields, slim


class Reach(NamedTuple):
    """A series, and how to fit the window that ends in each of its rows."""

    series: Series
    window: Int[Array, "*#batch"]  # rows at most
    earliest: Table | None  # the first row that each window may hold; it never decreases
    min_obs: Int[Array, "*#batch"]
    ridge: Float[Array, "*#batch"] | None

    def start(self, last: Array) -> Array:
        """The first row of the window that ends in this one."""
        return (last + 1 - self.window).clip(0 if self.earliest is None else self.earliest[last])


class Stretch(NamedTuple):
    reach: Reach
    first: Int[Array, "*#batch"]  # the last row of its first window
    core_start: Int[Array, "*#batch"]  # no window that reaches back to first starts later
    whole: Whole | None  # the core's blocks; the pass reads its edge rows


def with_values(solution: Solution, last: Rows, following: Rows, is_plain: bool = False) -> Solution:
    """At the window's own last row, and at the next."""
    fitted, forecast = (prediction.at_one_row(solution, row.X, is_plain) for row in (last, following))
    return solution._replace(fitted=fitted, forecast=forecast)


@functools.cache
def sliding(length: int, full: bool, is_regular: bool) -> Pass:
    """Windows are regular if each drops at most one row of the one before, or else all of them."""
    return Pass(sampled_origin, plain_terms, functools.partial(_slide, length, full, is_regular))


def _slide(length: int, full: bool, is_regular: bool, plan: Plan, totals: Any, origin: Origin, own: Stretch) -> Fields:
    reach, first, series = own.reach, own.first, own.reach.series
    core = plain_moments(plan, totals, origin)
    core = core if own.whole is None else own.whole.joining(plan, core, series, first)

    def plus(sums: Moments, row: Rows, origin: Origin) -> Moments:
        return added(sums, _sums(map_reductions(of_one_row, plain_terms(plan, row, origin))))

    def plus_rows(sums: Moments, start: Array, stop: Array, origin: Origin, now: Array) -> Moments:
        def step(place: Array, sums: Moments) -> Moments:
            return plus(sums, series.at(place, now=now), origin)

        return lax.fori_loop(start, stop, step, sums)

    def backwards(state: tuple[Moments, Array], last: Array) -> tuple[tuple[Moments, Array], Moments]:
        sums, stop = state
        start = jnp.minimum(reach.start(last), stop)
        if is_regular:
            sums = plus(sums, series.at(start, start < stop, first), core.origin)
        else:
            sums = plus_rows(sums, start, stop, core.origin, first)
        return (sums, start), sums

    def forwards(state: tuple[Moments, Array, Origin, Rows], item: tuple[Array, Moments]) -> tuple[Any, Fields]:
        (since, begin, origin, row), (last, before) = state, item
        start, following = reach.start(last), series.at(last + 1)
        since, before = faded(since, series.fade(last - 1, last)), faded(before, series.fade(first, last))
        if reach.earliest is not None:  # a window that begins within the stretch starts afresh
            since, before = only_if(start <= begin, since), only_if(start <= first, before)
        origin = _unless_fixed(plan, origin, row, since.nobs + before.nobs > 0)
        if not is_regular:
            since = plus_rows(since, jnp.where(start <= begin, last, start), last, origin, last)
        since = plus(since, row._replace(fade=series.clock and jnp.ones((), plan.working)), origin)

        one_by_one = jnp.maximum(own.core_start - start, 0) + length
        noise = core.noise + one_by_one.astype(plan.working) * (float(jnp.finfo(plan.working).eps) / 8)
        moments = added(since, before)._replace(origin=origin, noise=noise)
        solution = with_values(
            stages.solve_plain(moments, reach.ridge, plan, reach.min_obs, False), row, following, True
        )
        state = since, jnp.maximum(begin, start), origin, following
        return state, fields(solution if full else slim(solution, plan))

    lasts, sums = first + position(length), _sums(core._asdict())
    _, before = lax.scan(backwards, (sums, own.core_start), lasts, reverse=True)
    start = jax.tree.map(jnp.zeros_like, sums), first, core.origin, series.at(first)
    return lax.scan(forwards, start, (lasts, before))[1]


def _sums(totals: dict[str, Any]) -> Moments:
    """Moments without what all of a running sum have in common."""
    return Moments(**totals | {"origin": None, "noise": None})  # type: ignore[arg-type]


def _unless_fixed(plan: Plan, origin: Origin, row: Rows, is_fixed: Array) -> Origin:
    """Until a window has a row, its origin follows the latest values."""

    def latest(old: Array, value: Array) -> Array:
        value = value.astype(plan.dtype).astype(plan.working)
        return jnp.where(is_fixed | ~(abs(value) < np.inf), old, value)

    return Origin(latest(origin.x, rounded(row.X)), latest(origin.y, rounded(row.y)))
