"""Runs the looks over a batch on a device: in chunks, and again for just the fits that need it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.core import looks, one_loop
from jaxols.core.chunks import Chunk, block_count, suits_kernel, take
from jaxols.core.guard import may_skip_guard, needs_guard
from jaxols.core.moments import moments, reads_in_place
from jaxols.core.panels import NARROW
from jaxols.core.rows import Plan, Problem, Rows
from jaxols.core.solution import Need, Solution, packed, shapes

_FITS_THAT_FILL_A_GPU = 2**14

_needs_guard = jax.jit(needs_guard, static_argnames="plan")


def run_now(problem: Problem, plan: Plan) -> Solution:
    """Solve concrete arrays. A look that no fit needs is never compiled."""
    guarded = not may_skip_guard(problem.rows, plan) or bool(_needs_guard(problem.rows, plan))
    solution, needs = compiled_first_look(problem, plan, guarded)
    bits = int(np.asarray(needs))
    for need in looks.FURTHER:
        if bits >> need & 1:
            solution, needs = _look_again(solution, problem, plan, need)
            bits = int(np.asarray(needs))
    return solution


def run_staged(problem: Problem, plan: Plan) -> Solution:
    """Solve inside a compiled program."""
    problem = lax.optimization_barrier(problem)  # folding constants or the caller's arithmetic in would undo Pairs
    look = functools.partial(first_look, problem, plan)
    skipped = {Need.POLISH} if problem.ridge is not None else set()
    if may_skip_guard(problem.rows, plan):
        solution, _ = lax.cond(_needs_guard(problem.rows, plan), lambda: look(True), lambda: look(False))
    else:
        solution, skipped = look(True)[0], skipped | {Need.GUARD}
    for need in looks.FURTHER:
        if need not in skipped:
            solution, _ = _look_again(solution, problem, plan, need)
    return solution


def first_look(problem: Problem, plan: Plan, guarded: bool) -> tuple[Solution, Array]:
    """Every fit's first solution, and a bit for each look that some fit needs."""
    rows, ridge = problem
    fits, n, p = rows.shape
    copies = n if rows.shares_design else (n + p) * (p + 2) if p > NARROW else 0
    size = chunk_size(fits, 2 * (p + 2) ** 2 * block_count(n, plan.block_rows) + copies, plan)
    in_place = not guarded and reads_in_place(rows)
    if ridge is not None or in_place or (p > NARROW and n >= 4 * p and not rows.shares_design):
        solution = _sum_all_then_solve(problem, plan, guarded, fits if in_place else size)
    elif suits_kernel(rows, plan) and (fits >= _FITS_THAT_FILL_A_GPU or n <= plan.block_rows) and not plan.row_axes:
        solution = _first_look_in_kernel(rows, plan)
    else:
        chunk = functools.partial(Chunk, rows, size=size, batch=rows.batch_shape)
        solution = in_chunks(lambda start: looks.first_look(chunk(start), None, plan, guarded), fits, size)
    return _with_needs(solution, problem.batch_shape)


compiled_first_look = jax.jit(first_look, static_argnames=("plan", "guarded"))


def chunk_size(fits: int, elements_per_fit: int, plan: Plan) -> int:
    """The size of equal chunks whose temporaries stay near plan.chunk_elements."""
    size = math.ceil(fits / math.ceil(fits / max(plan.chunk_elements // elements_per_fit, 1)))
    return min(one_loop.filled(size), fits)


def in_chunks(function: Callable[[Array], Any], fits: int, size: int) -> Any:
    """Join the results of function(start) for each chunk of fits. They have the batch first."""
    if size == fits:
        return function(jnp.int32(0))
    traced_once = jax.jit(function)

    def step(i: Array, whole: Any) -> Any:
        start = jnp.minimum(i * size, fits - size).astype(jnp.int32)  # the last chunk overlaps the one before
        part = lax.optimization_barrier(traced_once(start))  # XLA does not vectorise what it fuses into an update
        part = jax.tree.map(lambda a: jnp.broadcast_to(a, (size, *a.shape[1:])), part)
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 0), whole, part)

    blank = jax.tree.map(lambda a: jnp.zeros((fits, *a.shape[1:]), a.dtype), traced_once.eval_shape(jnp.int32(0)))
    return lax.fori_loop(0, math.ceil(fits / size), step, blank)


def _sum_all_then_solve(problem: Problem, plan: Plan, guarded: bool, size: int) -> Solution:
    """For sums that serve a path of penalties, or that want other chunks than the solver does."""
    (rows, ridge), batch = problem, problem.batch_shape
    data_fits, n, p = rows.shape

    def sums(start: Array) -> Any:
        chunk = Chunk(rows, start, size, rows.batch_shape)
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), moments(chunk, plan, guarded=guarded, dense=True))

    whole, fits = in_chunks(sums, data_fits, size), math.prod(batch)
    shares_factor = ridge is None and len(whole.zz) == 1
    solved = chunk_size(fits, (p + 2) * (1 if shares_factor else 2 * (p + 2)), plan)

    def judge(start: Array) -> Solution:
        chosen = start + jnp.arange(solved, dtype=jnp.int32)

        def part(a: Array) -> Array:
            if len(a) == fits:
                return lax.dynamic_slice_in_dim(a, start, solved)
            return a if len(a) == 1 else take(a.reshape(rows.batch_shape + a.shape[1:]), batch, chosen)

        own = jax.tree.map(lambda a: jnp.moveaxis(part(a), 0, -1), whole)
        penalty = None if ridge is None else take(ridge, batch, chosen)
        return looks.judged(own, penalty, plan, n, guarded, reads_in_place(rows))

    return in_chunks(judge, fits, solved)


def _first_look_in_kernel(rows: Rows, plan: Plan) -> Solution:
    from jaxols.core import kernels  # Pallas is slow to import

    fits, n, p = rows.shape
    flat = jax.tree.map(lambda a: a.reshape(fits, *a.shape[len(rows.batch_shape) :]), rows)

    def look(source: Any, _: Any) -> Solution:
        return packed(looks.judge_plain(moments(source, plan, guarded=True), None, plan, n))

    return kernels.per_fit(look, flat, (), shapes((fits,), p, plan.intercept, plan.dtype, rows.weights is not None))


@functools.partial(jax.jit, static_argnames=("plan", "need"), donate_argnames="solution")
def _look_again(solution: Solution, problem: Problem, plan: Plan, need: Need) -> tuple[Solution, Array]:
    batch, (_, n, p) = problem.batch_shape, problem.rows.shape
    fits = math.prod(batch)
    size = chunk_size(fits, (p + 2) * (p + 2 + n) // (2 if plan.platform == "cpu" else 1), plan)
    solution = jax.tree.map(lambda a: a.reshape(fits, *a.shape[len(batch) :]), solution)

    def look(chosen: Array, solution: Solution) -> dict[str, Array]:
        # The barrier keeps XLA from running the work on shared arrays before the loop, whether needed or not.
        (rows, ridge), chosen = lax.optimization_barrier((problem, chosen))
        before = jax.tree.map(lambda a: take(a, (fits,), chosen), solution)
        ridge = None if ridge is None else take(ridge, batch, chosen)
        return looks.again(need, Chunk(rows, chosen, size, batch), ridge, plan, before)

    return _with_needs(revisit(solution, looks.wants(need, solution), size, look), batch)


def revisit(
    solution: Solution, wanted: Array, size: int, look: Callable[[Array, Solution], dict[str, Array]]
) -> Solution:
    """Change the wanted fits of a flat batch, size at a time. look gets their positions, padded with one too great."""
    fits = len(wanted)
    count, length = wanted.sum(dtype=jnp.int32), math.ceil(fits / size) * size
    queue = lax.cond(
        count > 0,
        lambda: jnp.flatnonzero(wanted, size=length, fill_value=fits).astype(jnp.int32),
        lambda: jnp.zeros(length, jnp.int32),
    )

    def step(i: Array, solution: Solution) -> Solution:
        chosen = lax.dynamic_slice_in_dim(queue, i * size, size)
        changed = lax.optimization_barrier(look(chosen, solution))
        updated = {name: getattr(solution, name).at[chosen].set(new, mode="drop") for name, new in changed.items()}
        return solution._replace(**updated)

    return lax.fori_loop(np.int32(0), (count + size - 1) // size, step, solution)


def _with_needs(solution: Solution, batch: tuple[int, ...]) -> tuple[Solution, Array]:
    bits = jnp.left_shift(np.int8(1), jnp.minimum(solution.need, Need.POLISH.value))
    needs = lax.reduce(bits, np.int8(0), lax.bitwise_or, (0,))
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), solution), needs
