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
from jaxols.core.backend import take, where_wanted
from jaxols.core.matrices import position
from jaxols.core.passes import Pass, sample_rows
from jaxols.core.rows import Plan, Problem, Rows
from jaxols.core.tables import batched, is_shared
from jaxols.solve import stages
from jaxols.solve.solution import Fields, Solution, Stage, fields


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


def run(reading: Pass, plan: Any, rows: Any, given: Any, ndim: int, target: Target, most: int | None = None) -> Any:
    """The results of a pass, for arrays with so many batch axes. What the fits share is computed once.

    A Source needs most, a bound on its lengths.
    """
    fits = max(math.prod(a.shape[:ndim]) for a in batched((rows, given)))

    def one_fit(rows: Any, given: Any) -> Any:
        if rows is None:
            return reading.finish(plan, None, None, given)
        items: Any
        if isinstance(rows, Rows):
            sample, items, row_of = _sample(rows, target), rows, lambda row: row
        else:
            sample, items, row_of = rows.sample(), position(max(most or 0, 1)), rows.at
        constants = reading.prepare(plan, sample, given)
        summer = Summer(lambda item: reading.terms(plan, row_of(item), constants), items, plan.block_rows)
        totals = summer.of_rows(items, 2 * chunks.chunk_elements(target.platform) // fits)
        if target.row_axes:
            totals = summer.of_blocks(lax.all_gather(totals, target.row_axes))
        return reading.finish(plan, summer.finished(totals), constants, given)

    return over_batch(one_fit, ndim)(rows, given)


def over_batch(function: Callable[..., Any], ndim: int) -> Callable[..., Any]:
    """`vmap` over so many leading axes, which broadcast."""
    if ndim == 0:
        return function

    def mapped(*operands: Any) -> Any:
        arrays, structure = jax.tree.flatten(operands, is_shared)
        size = next((len(a) for a in batched(arrays) if len(a) != 1), 1)
        axes = [None if is_shared(a) or len(a) != size else 0 for a in arrays]
        inner = jax.vmap(lambda *arrays: over_batch(function, ndim - 1)(*jax.tree.unflatten(structure, arrays)), axes)
        return inner(*(a if axis == 0 or is_shared(a) else a[0] for a, axis in zip(arrays, axes, strict=True)))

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
        return solution._replace(
            **where_wanted(jnp, wanted, changed, {name: getattr(solution, name) for name in changed})
        )

    def for_chosen(chosen: Array, flat: Fields) -> Fields:
        # The barrier keeps XLA from running the work on shared arrays before the loop, whether needed or not.
        whole, chosen = lax.optimization_barrier((problem, chosen))
        return changes(take(jnp, whole, batch, chosen), Solution(**take(jnp, flat, (wanted.size,), chosen)), 1)

    if plan.shared and stage == Stage.DOUBLE_WORD:  # refinement factors nothing
        return lax.cond(wanted.any(), for_all_responses, lambda: solution)
    size = chunks.chunk_size(wanted.size, 2 * (p + 2) * (p + 2 + n), target.platform)
    flat = chunks.revisit(jax.tree.map(lambda a: _flat(a, batch), fields(solution)), wanted.ravel(), size, for_chosen)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), Solution(**flat))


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
