"""A fit for the window that ends in each row of a series: all by `sliding`, and then the hard ones one by one."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxols.core.backend import Backend, Batch, stretches, take
from jaxols.core.passes import Pass
from jaxols.core.ranges import Clock, Ranges, Series
from jaxols.core.rows import Plan, Rows
from jaxols.core.tables import tabled
from jaxols.jobs.blocks import Blocks, Whole
from jaxols.jobs.sliding import Reach, Stretch, sliding, with_values
from jaxols.moments.double_word import EQUILIBRATION, double_word_moments, double_word_terms, given_equilibration
from jaxols.moments.merging import about
from jaxols.moments.moments import Moments, Origin, plain_moments, plain_terms, sampled_origin
from jaxols.solve import stages
from jaxols.solve.refinement import REFINEMENT
from jaxols.solve.solution import Fields, Solution, Stage, fields, slim

MAX_READ_WINDOW = 20_000
"""Rows, for work that reads every row of a window."""

_SHORT = (
    256  # rows; reading so many for a stretch, or for the residuals of an exact fit, costs about as much as solving
)
_STRETCH, _STRETCH_ELEMENTS = 64, 2**15  # at most; the second keeps its sums in the cache
_PLAIN_BLOCK, _DOUBLE_WORD_BLOCK, _DIFFERENTIATED_BLOCK = 64, 32, 8


class Windows(NamedTuple):
    """Series with batch axes that broadcast. See `Reach`."""

    rows: Rows
    window: Int[Array, "*#batch"]
    min_obs: Int[Array, "*#batch"]
    earliest: Int[Array, "*#batch n"] | None = None
    order: Int[Array, "*#batch n"] | None = None
    clock: Clock | None = None
    ridge: Float[Array, "*#batch"] | None = None
    lasts: Int[Any, " count"] | None = None  # their last rows, where work after solving takes only some

    def reach(self, plan: Plan) -> Reach:
        clock = self.clock and self.clock._replace(halflife=self.clock.halflife.astype(plan.working))
        window, min_obs, ridge = jax.tree.map(lambda a: a[..., None], (self.window, self.min_obs, self.ridge))
        return Reach(
            Series.of(self.rows, self.order, clock), window, tabled(self.earliest, window.ndim - 1), min_obs, ridge
        )


class Shape(NamedTuple):
    """What is known of windows before any value is."""

    plan: Plan
    most: int  # rows in any window
    usual: int | None  # rows in most calendar windows; None if windows count rows
    full: bool  # whether to keep each window's whole solution


def solve(backend: Backend, shape: Shape, windows: Windows, ndim: int) -> Solution:
    shape = shape._replace(plan=backend.working(shape.plan))
    reach = windows.reach(shape.plan)
    solved = _harder(backend, shape, reach, _plain(backend, shape, reach, ndim))
    dropped: Fields = dict.fromkeys(Solution._fields)
    return Solution(**dropped | solved)._replace(forecast=backend.delayed(solved["forecast"], np.nan))


def moments(backend: Backend, shape: Shape, operands: tuple[Windows, Origin], ndim: int) -> Moments:
    """Plain ones, each about a given origin, in a way that has a derivative in reverse mode too."""
    (windows, origin), plan = operands, backend.working(shape.plan)
    reach, blocks = windows.reach(plan), Blocks(backend, plan, _DIFFERENTIATED_BLOCK)
    series, start, length, *_ = every_window(backend, reach)
    stop, last = start + length, start + length - 1
    whole = blocks.whole(series, start, stop, shape.most) if shape.most > blocks.most_edge_rows else None
    edges, given = blocks.edges(series, start, stop, last), (origin, whole, series, last)
    batch = Batch.of((edges, given), ndim + 1, series.columns, most=min(shape.most, blocks.most_edge_rows))
    return backend.run(_MOMENTS, plan, edges, given, batch)


def reported(solution: Solution, shape: Shape) -> Solution:
    return solution if shape.full else slim(solution, shape.plan)


def every_window(backend: Backend, reach: Reach, lasts: Array | None = None) -> Ranges:
    last = stretches(backend.xp, reach.series.length, 1, reach.window.ndim - 1) if lasts is None else lasts
    start = reach.start(last)
    return Ranges(reach.series, start, last + 1 - start, now=last)


def _plain(backend: Backend, shape: Shape, reach: Reach, ndim: int) -> Fields:
    series, blocks = reach.series, Blocks(backend, shape.plan, _PLAIN_BLOCK)
    length = _stretch_length(shape, series)
    first = stretches(backend.xp, series.length, length, ndim)
    start = _core_start(backend.xp, reach, first, length)
    if shape.most <= _SHORT:
        core, whole, most = Ranges(series, start, first - start, now=first), None, shape.most
    else:
        core, most = blocks.edges(series, start, first, first), blocks.most_edge_rows
        whole = blocks.whole(series, start, first, shape.most)
    given = Stretch(reach, first, start, whole)
    batch = Batch.of(given, ndim + 1, series.columns, most=most, stretch=length, rows=series.length)
    return backend.run(sliding(length, shape.full, shape.usual is None), shape.plan, core, given, batch)


def _stretch_length(shape: Shape, series: Series) -> int:
    """A power of two. Every window that counts rows reaches back to the start of its stretch."""
    fits_the_cache = max(_STRETCH_ELEMENTS // (series.columns + 2) ** 2, 4)
    return 2 ** int(math.log2(min(shape.usual or shape.most, _STRETCH, fits_the_cache)))


def _core_start(xp: Any, reach: Reach, first: Array, length: int) -> Array:
    """That of the last window in each stretch that reaches back to its first row, by bisection."""
    last = first
    while length := length // 2:
        last = xp.where(reach.start(last + length) <= first, last + length, last)
    return reach.start(last)


def _harder(backend: Backend, shape: Shape, reach: Reach, solved: Fields) -> Fields:
    """The further stages."""
    xp, plan, (n, p) = backend.xp, shape.plan, (reach.series.length, reach.series.columns)
    wanted, blocks = solved["next_stage"] != Stage.DONE.value, Blocks(backend, plan, _DOUBLE_WORD_BLOCK, True)

    def whole_blocks() -> Whole:
        series, start, length, *_ = every_window(backend, reach)
        is_long = wanted & (length > blocks.most_edge_rows)
        return backend.if_any(is_long, lambda: blocks.whole(series, start, start + length, shape.most, wanted))

    whole = (
        backend.if_any(wanted[..., blocks.most_edge_rows :], whole_blocks)
        if shape.most > blocks.most_edge_rows
        else None
    )

    def change(chosen: Array) -> Fields:
        (own, own_whole), last = take(xp, (reach, whole), wanted.shape, chosen), (chosen % n).astype(np.int32)
        start, batch = own.start(last), Batch(chosen.shape, p, most=min(shape.most, blocks.most_edge_rows))
        edges = blocks.edges(own.series, start, last + 1, last)
        found = backend.run(EQUILIBRATION, plan, edges, None, batch)
        exact = backend.run(_DOUBLE_WORD, plan, edges, (found, own, last, own_whole), batch)
        if stages.can_refine(plan, reach.ridge is not None):
            exact = _refined(backend, shape, Ranges(own.series, start, last + 1 - start, now=last), exact)
        return {name: exact[name] for name in solved}

    return backend.revisit(solved, wanted, 4 * (p + 2) * (min(shape.most, blocks.most_edge_rows) + 2 * p), change)


def _refined(backend: Backend, shape: Shape, ranges: Ranges, solved: Fields) -> Fields:
    """With the residuals of nearly exact fits from their rows. Short windows go apart, as XLA pads to the longest."""
    p = ranges.series.columns
    for most in sorted({min(shape.most, limit) for limit in (_SHORT, MAX_READ_WINDOW)}):

        def change(chosen: Array, solved: Fields = solved, most: int = most) -> Fields:
            rows, before = take(backend.xp, (ranges, solved), ranges.length.shape, chosen)
            return backend.run(REFINEMENT, shape.plan, rows, Solution(**before), Batch(chosen.shape, p, most=most))

        wanted = (solved["next_stage"] != Stage.DONE.value) & (ranges.length <= most)
        solved = backend.revisit(solved, wanted, 4 * (p + 2) * (_SHORT + p), change)
    return solved


def _solve_double_word(plan: Plan, totals: Any, found: Any, given: tuple[Any, Reach, Array, Whole | None]) -> Fields:
    _, reach, last, whole = given
    moments, length = double_word_moments(plan, totals, found), last + 1 - reach.start(last)
    moments = moments if whole is None else whole.joining(plan, moments, reach.series, last)
    solution = stages.solve_double_word(
        moments, reach.ridge, plan, reach.min_obs, length <= MAX_READ_WINDOW, length <= _SHORT
    )
    return fields(with_values(solution, reach.series.at(last), reach.series.at(last + 1)))


def _about_origin(
    plan: Plan, totals: Any, sampled: Origin, given: tuple[Origin, Whole | None, Series, Array]
) -> Moments:
    origin, whole, series, last = given
    moments = plain_moments(plan, totals, sampled)
    return about(moments if whole is None else whole.joining(plan, moments, series, last), origin)


_DOUBLE_WORD = Pass(given_equilibration, double_word_terms, _solve_double_word)
_MOMENTS = Pass(sampled_origin, plain_terms, _about_origin)
