"""A fit for each group of the rows of a series, by the same stages as any fit."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxols.core.backend import Backend, Batch, where_wanted
from jaxols.core.passes import Pass
from jaxols.core.ranges import Layout, Ranges, Series
from jaxols.core.rows import Plan, Rows
from jaxols.moments.moments import Moments, Origin, plain_moments, plain_terms
from jaxols.solve import stages
from jaxols.solve.solution import Fields, Solution, Stage

ABOUT_AN_ORIGIN = Pass(lambda plan, sample, origin: origin, plain_terms, plain_moments)


class Groups(NamedTuple):
    rows: Rows
    layout: Layout
    ridge: Float[Array, "*#batch count"] | None = None

    def ranges(self) -> tuple[Ranges, Batch]:
        ranges = Ranges.of(Series.of(self.rows), self.layout)
        return ranges, Batch.of((ranges, self.ridge), self.rows.y.ndim, ranges.series.columns)


def find(backend: Backend, count: int, ids: Int[Array, "*batch n"], ndim: int) -> Layout:
    """In a form that does not depend on the ids. One that is not in range(count) belongs to no group."""
    xp, places = backend.xp, backend.xp.arange(ids.shape[-1], dtype=np.int32)
    start, length, order, _ = backend.layout(within(xp, ids, count), count, in_order=True)
    return Layout(start, length, xp.broadcast_to(places if order is None else order.astype(np.int32), ids.shape))


def within(xp: Any, ids: Int[Array, "*batch n"], count: int) -> Int[Array, "*batch n"]:
    """With count in place of ids that are out of range."""
    return xp.where((ids >= 0) & (ids < count), ids.astype(np.int32), np.int32(count))


def solve(backend: Backend, plan: Plan, groups: Groups, ndim: int) -> Solution:
    plan, (ranges, batch) = backend.working(plan), groups.ranges()

    def changes(stage: Stage, before: Any = None, wanted: Any = None) -> Fields:
        def run(reading: Pass, given: Any) -> Any:
            return backend.run(reading, plan, ranges, given, batch, wanted)

        return stages.run_stage(stage, run, groups.ridge, before)

    def again(stage: Stage, solution: Solution) -> Solution:
        wanted = stages.wants(stage, solution)
        new = backend.if_any(wanted, lambda: changes(stage, solution, wanted)) or {}
        return solution._replace(
            **where_wanted(backend.xp, wanted, new, {name: getattr(solution, name) for name in new})
        )

    solution = Solution(**changes(Stage.PLAIN))
    for stage, _ in stages.further_stages(plan, groups.ridge is not None):
        solution = again(stage, solution)
    return solution


def moments(backend: Backend, plan: Plan, operands: tuple[Groups, Origin], ndim: int) -> Moments:
    """Plain ones, each about a given origin."""
    groups, origin = operands
    ranges, batch = groups.ranges()
    return backend.run(ABOUT_AN_ORIGIN, backend.working(plan), ranges, origin, batch)
