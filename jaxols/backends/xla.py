"""Plain XLA: the `vmap` of one fit's code. It runs on every device, and is the reference for the kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxols.backends import chunks, selection
from jaxols.backends.sums import Summer
from jaxols.core.passes import Pass, sample_rows
from jaxols.core.rows import Plan, Problem, Rows
from jaxols.solve import stages
from jaxols.solve.solution import Fields, Solution, Stage


class Target(NamedTuple):
    """What a program is compiled for."""

    platform: str
    has_gpu_kernel: bool = False
    row_axes: tuple = ()  # the mesh axes over which the rows are spread, inside shard_map

    @classmethod
    def of(cls, platform: str, row_axes: tuple = ()) -> "Target":
        return cls(platform, platform == "gpu" and not row_axes and selection.has_gpu_kernel(), row_axes)


def solve_now(problem: Problem, plan: Plan, target: Target) -> Solution:
    """Solve concrete arrays. A stage that no fit needs is never compiled."""
    plan = _with_sharing(problem, plan)
    solution, needs = _compiled_first(problem, plan, target)
    for stage, own in stages.further_stages(plan, problem.ridge is not None):
        if int(needs) >> stage & 1:
            solution, needs = _compiled_again(solution, problem, own, target, stage)
    return solution


def solve_staged(problem: Problem, plan: Plan, target: Target) -> Solution:
    """Solve inside a compiled program."""
    problem = lax.optimization_barrier(problem)  # folding constants or the caller's arithmetic in would undo Pairs
    plan = _with_sharing(problem, plan)
    solution = _first(problem, plan, target)
    for stage, own in stages.further_stages(plan, problem.ridge is not None):
        solution = _again(solution, problem, own, target, stage)
    return solution


def run(reading: Pass, plan: Any, rows: Rows | None, given: Any, ndim: int, target: Target) -> Any:
    """The results of a pass, for arrays with so many batch axes. What the fits share is computed once."""
    fits = 1 if rows is None else rows.shape[0]

    def one_fit(rows: Rows | None, given: Any) -> Any:
        if rows is None:
            return reading.finish(plan, None, None, given)
        constants = reading.prepare(plan, _sample(rows, target), given)
        summer = Summer(lambda row: reading.terms(plan, row, constants), rows, plan.block_rows)
        totals = summer.of_rows(rows, 2 * chunks.chunk_elements(target.platform) // fits)
        if target.row_axes:
            totals = summer.of_blocks(lax.all_gather(totals, target.row_axes))
        return reading.finish(plan, summer.finished(totals), constants, given)

    return over_batch(one_fit, ndim)(rows, given)


def over_batch(function: Callable[..., Any], ndim: int) -> Callable[..., Any]:
    """`vmap` over so many leading axes, which broadcast."""
    if ndim == 0:
        return function

    def mapped(*operands: Any) -> Any:
        arrays, structure = jax.tree.flatten(operands)
        size = next((len(a) for a in arrays if len(a) != 1), 1)
        axes = [0 if len(a) == size else None for a in arrays]
        inner = jax.vmap(lambda *arrays: over_batch(function, ndim - 1)(*jax.tree.unflatten(structure, arrays)), axes)
        return inner(*(a if axis == 0 else a[0] for a, axis in zip(arrays, axes, strict=True)))

    return mapped


def _with_sharing(problem: Problem, plan: Plan) -> Plan:
    axes = stages.sharing_axes(problem.batch_shape, problem.design_shape, problem.rows.shape[2])
    return plan._replace(shared=bool(axes))


def _sample(rows: Rows, target: Target) -> Rows:
    sample = jax.tree.map(lambda a: jnp.stack([a[i] for i in sample_rows(len(a))]), rows)
    return jax.tree.map(lambda a: lax.all_gather(a, target.row_axes)[0], sample) if target.row_axes else sample


def _first(problem: Problem, plan: Plan, target: Target) -> Solution:
    batch, (fits, n, p) = problem.batch_shape, problem.rows.shape
    if plan.shared or fits < math.prod(batch):  # chunks would repeat the work that the fits share
        return Solution(**run(stages.PLAIN, plan, problem.rows, problem.ridge, len(batch), target))
    if target.has_gpu_kernel and problem.ridge is None and selection.suits_gpu_kernel(problem.rows, plan):
        from jaxols.backends import gpu  # Pallas is slow to import

        solved = gpu.run(stages.PLAIN, plan, jax.tree.map(lambda a: _flat(a, batch), problem.rows))
    else:
        size = chunks.chunk_size(fits, (p + 2) * (n + 2 * p), target.platform)

        def chunk(start: Array) -> Fields:
            own = jax.tree.map(lambda a: chunks.window(a, batch, start, size), problem)
            return run(stages.PLAIN, plan, own.rows, own.ridge, 1, target)

        solved = chunks.in_chunks(chunk, fits, size)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), Solution(**solved))


def _again(solution: Solution, problem: Problem, plan: Plan, target: Target, stage: Stage) -> Solution:
    batch, (_, n, p), wanted = problem.batch_shape, problem.rows.shape, stages.wants(stage, solution)

    def changes(problem: Problem, before: Solution, ndim: int) -> Fields:
        def run_pass(reading: Pass, given: Any) -> Any:
            return run(reading, plan, problem.rows, given, ndim, target)

        return stages.run_stage(stage, run_pass, problem.ridge, before)

    def for_all_responses() -> Solution:
        """The passes of the stage are in one `vmap`, which can then tell what depends on the design alone."""
        changed = over_batch(functools.partial(changes, ndim=0), len(batch))(problem, solution)
        masks = {name: jnp.expand_dims(wanted, range(len(batch), new.ndim)) for name, new in changed.items()}
        return solution._replace(
            **{name: jnp.where(masks[name], new, getattr(solution, name)) for name, new in changed.items()}
        )

    def for_chosen(chosen: Array, flat: Solution) -> Fields:
        # The barrier keeps XLA from running the work on shared arrays before the loop, whether needed or not.
        whole, chosen = lax.optimization_barrier((problem, chosen))
        own = jax.tree.map(lambda a: chunks.take(a, batch, chosen), whole)
        return changes(own, jax.tree.map(lambda a: chunks.take(a, (wanted.size,), chosen), flat), 1)

    if plan.shared and stage == Stage.DOUBLE_WORD:  # refinement factors nothing
        return lax.cond(wanted.any(), for_all_responses, lambda: solution)
    size = chunks.chunk_size(wanted.size, 2 * (p + 2) * (p + 2 + n), target.platform)
    flat = chunks.revisit(jax.tree.map(lambda a: _flat(a, batch), solution), wanted.ravel(), size, for_chosen)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), flat)


def _flat(a: Array, batch: tuple[int, ...]) -> Array:
    return a.reshape(math.prod(batch), *a.shape[len(batch) :])


def _with_needs(solution: Solution) -> tuple[Solution, Array]:
    """With a bit for each stage that some fit needs."""
    needed = [stages.wants(stage, solution).any().astype(jnp.int8) << stage.value for stage in Stage]
    return solution, functools.reduce(jnp.bitwise_or, needed)


@functools.partial(jax.jit, static_argnames=("plan", "target"))
def _compiled_first(problem: Problem, plan: Plan, target: Target) -> tuple[Solution, Array]:
    return _with_needs(_first(problem, plan, target))


@functools.partial(jax.jit, static_argnames=("plan", "target", "stage"), donate_argnames="solution")
def _compiled_again(
    solution: Solution, problem: Problem, plan: Plan, target: Target, stage: Stage
) -> tuple[Solution, Array]:
    return _with_needs(_again(solution, problem, plan, target, stage))
