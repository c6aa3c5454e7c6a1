"""Takes a batch of NumPy arrays up the ladder of precision, on kernels. A stage that no fit needs is never compiled."""

import functools
from collections.abc import Mapping

import numpy as np

from jaxols.backends.cpu import passes
from jaxols.core.backend import Batch, where_wanted
from jaxols.core.rows import Plan, Problem
from jaxols.core.tables import Columns
from jaxols.solve import stages
from jaxols.solve.solution import Fields, Solution, Stage

WORKING = np.dtype(np.float64)
"""The type in which kernels compute, whatever the type of the data."""


def solve(problem: Problem, plan: Plan, out: Mapping[str, np.ndarray] = {}) -> Solution:
    """out holds arrays to write some fields to. A field that responses share is a broadcast view of one copy."""
    (rows, ridge), shape = problem, problem.batch_shape
    data_shape = shape if ridge is None else rows.batch_shape
    owns = (shape, shape) if isinstance(rows.X, Columns) else (problem.design_shape, data_shape)
    plan, batches = _arrangement(plan, shape, *owns, rows.X.shape[-1])
    solved = passes.run(stages.PLAIN, plan, rows, ridge, batches[plan.shared], reuse=out)

    if np.count_nonzero(solved["next_stage"]):
        for stage, own in stages.further_stages(plan, ridge is not None):
            wanted = np.broadcast_to(stages.wants(stage, Solution(**solved)), shape)
            if wanted.any():
                solved |= _again(stage, problem, own, batches[own.shared], solved, None if wanted.all() else wanted)

    for name, target in out.items():
        if solved[name] is not target:
            np.copyto(target, solved[name])
    if batches[plan.shared].sharing and not out:
        solved = {name: _spread(field, shape) for name, field in solved.items()}
    return Solution(**solved)


def _again(
    stage: Stage, problem: Problem, plan: Plan, batch: Batch, solved: Fields, wanted: np.ndarray | None
) -> Fields:
    """The fields that a further stage changes, for all fits."""
    whole = {name: a for name, a in solved.items() if a.shape[: len(batch.shape)] == batch.shape}
    changed = stages.run_stage(
        stage,
        lambda reading, given: passes.run(reading, plan, problem.rows, given, batch, wanted, whole),
        problem.ridge,
        Solution(**solved),
    )
    if wanted is None:
        return changed
    for name, new in changed.items():
        if new is not solved[name]:  # one of the two is shared, and now the fits differ
            changed[name] = np.ascontiguousarray(
                where_wanted(np, wanted, new, solved[name])
            )  # a later stage may write to it
    return changed


def _spread(field: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    if field.shape[: len(batch)] == batch:
        return field
    view = np.broadcast_to(field, batch + field.shape[len(batch) :])
    return view.copy() if view.ndim == len(batch) else view  # users get some single numbers as they are


@functools.lru_cache(256)
def _arrangement(
    plan: Plan, shape: tuple[int, ...], design_shape: tuple[int, ...], data_shape: tuple[int, ...], p: int
) -> tuple[Plan, dict[bool, Batch]]:
    """The plan, and the batch for fits that share their design and for those that do not.

    Along a path of penalties they share their rows instead.
    """
    batches = {
        shared: Batch(shape, p, stages.sharing_axes(shape, own, p))
        for shared, own in ((True, design_shape), (False, data_shape))
    }
    return plan._replace(working=WORKING, shared=bool(batches[True].sharing)), batches
