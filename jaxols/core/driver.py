"""Runs the looks over a batch on a device: in chunks, and again for just the fits that need it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.core import looks, panels
from jaxols.core.chunks import Chunk, block_count, suits_kernel
from jaxols.core.moments import moments, reads_in_place
from jaxols.core.rows import Plan, Rows
from jaxols.core.solution import Need, Solution, packed, shapes

FURTHER_LOOKS = (Need.GUARD, Need.DOUBLE_WORD, Need.POLISH)
_LARGE = 2**21  # elements; a smaller job is over before a second way to run it has compiled
_FITS_THAT_FILL_A_GPU = 2**14
_SAMPLED_FITS, _SAMPLED_ROWS = 32, 1024


def run_now(rows: Rows, plan: Plan) -> Solution:
    """Solve concrete arrays. A look that no fit needs is never compiled."""
    guarded = not may_skip_guard(rows, plan) or bool(_needs_guard(rows, plan))
    solution, needs = compiled_first_look(rows, plan, guarded)
    for need in FURTHER_LOOKS:
        if int(np.asarray(needs)) >> need & 1:
            solution, needs = _look_again(solution, rows, plan, need)
    return solution


def run_staged(rows: Rows, plan: Plan) -> Solution:
    """Solve inside a compiled program."""
    rows = lax.optimization_barrier(rows)  # folding constants or the caller's arithmetic into ours would undo Pairs
    look = functools.partial(first_look, rows, plan)
    if may_skip_guard(rows, plan):
        solution, _ = lax.cond(_needs_guard(rows, plan), lambda: look(True), lambda: look(False))
        solution, _ = _look_again(solution, rows, plan, Need.GUARD)
    else:
        solution, _ = look(True)
    for need in FURTHER_LOOKS[1:]:
        solution, _ = _look_again(solution, rows, plan, need)
    return solution


def may_skip_guard(rows: Rows, plan: Plan) -> bool:
    """Whether a pass without mask and copy is worth a try. On a CPU it takes little over half the time."""
    fits, n, p = rows.shape
    if rows.weights is not None or fits * n * (p + 1) < _LARGE:
        return False
    if reads_in_place(rows):
        large = rows.y if rows.shares_design else rows.X
        is_whole = large.dtype == plan.dtype and large.shape[: rows.y.ndim - 1] == rows.batch_shape
        blocks = block_count(n, plan.block_rows)
        return is_whole and n >= 4 * p and n % blocks == 0
    return plan.platform == "cpu"


def needs_guard(rows: Rows, plan: Plan, xp: Any = jnp) -> Any:
    """Whether a pass that is not guarded would fail for many of a sample of the fits."""
    fits = rows.shape[0]
    chosen = np.linspace(0, fits - 1, min(fits, _SAMPLED_FITS)).astype(int)
    index = np.unravel_index(chosen, rows.batch_shape)

    limit = 300 if plan.dtype == np.float64 else 30  # for squared offsets over variances

    def fails(a: Array, limit: float | None) -> Array:
        own = tuple(np.minimum(i, size - 1) for i, size in zip(index, a.shape, strict=False))
        sample = a[(*own, slice(_SAMPLED_ROWS))].reshape(len(chosen), min(rows.shape[1], _SAMPLED_ROWS), -1)
        if limit is None:
            return (sample != sample).any((1, 2))
        sample = sample[:, :128].astype(plan.dtype)
        offsets = (sample.mean(1) ** 2 / xp.maximum(sample.var(1), jnp.finfo(plan.dtype).tiny)).sum(1)
        return ~(offsets < limit)

    x_limit, y_limit = (None, limit**2) if rows.shares_design else (limit if reads_in_place(rows) else None,) * 2
    return (fails(rows.X, x_limit) | fails(rows.y, y_limit)).sum() * 4 > len(chosen)


_needs_guard = jax.jit(needs_guard, static_argnames="plan")


def first_look(rows: Rows, plan: Plan, guarded: bool) -> tuple[Solution, Array]:
    """Every fit's first solution, and a bit for each look that some fit needs."""
    fits, n, p = rows.shape
    in_place = not guarded and reads_in_place(rows)
    if suits_kernel(rows, plan) and (fits >= _FITS_THAT_FILL_A_GPU or n <= plan.block_rows):
        solution = _first_look_in_kernel(rows, plan)
    elif in_place or (p > panels.NARROW and not rows.shares_design and n >= 4 * p):
        # The sums are small beside the rows here, and want other chunks than the solver does.
        size = fits if in_place else _chunk_size(fits, (n + p) * (p + 2), plan)
        whole = _in_chunks(
            lambda i: _batch_axis(moments(Chunk(rows, i, size), plan, guarded=guarded), -1, 0), fits, size
        )
        size = _chunk_size(fits, (p + 2) * (1 if rows.shares_design else 2 * (p + 2)), plan)

        def judge(start: Array) -> Solution:
            sums = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size) if len(a) > 1 else a, whole)
            return looks.judged(_batch_axis(sums, 0, -1), plan, n, guarded, in_place)

        solution = _in_chunks(judge, fits, size)
    else:
        copies = n if rows.shares_design else n * (p + 2) if p > panels.NARROW else 0
        size = _chunk_size(fits, 2 * (p + 2) ** 2 * block_count(n, plan.block_rows) + copies, plan)
        solution = _in_chunks(lambda i: looks.first_look(Chunk(rows, i, size), plan, guarded), fits, size)
    return _with_needs(solution, rows.batch_shape)


compiled_first_look = jax.jit(first_look, static_argnames=("plan", "guarded"))


def second_look_size(shape: tuple[int, int, int], plan: Plan) -> int:
    """How many fits get a further look together."""
    fits, n, p = shape
    return _chunk_size(fits, (p + 2) * (p + 2 + n) // (2 if plan.platform == "cpu" else 1), plan)


def _first_look_in_kernel(rows: Rows, plan: Plan) -> Solution:
    from jaxols.core import kernels  # Pallas is slow to import

    fits, n, p = rows.shape
    flat = jax.tree.map(lambda a: a.reshape(fits, *a.shape[len(rows.batch_shape) :]), rows)
    results = shapes((fits,), p, plan.intercept, plan.dtype, rows.weights is not None)

    def look(source: Any, _: Any) -> Solution:
        return packed(looks.judge_plain(moments(source, plan, guarded=True), plan, n, guarded=True, unshifted=False))

    return kernels.per_fit(look, flat, (), results)


def _batch_axis(tree: Any, source: int, destination: int) -> Any:
    return jax.tree.map(lambda a: jnp.moveaxis(a, source, destination), tree)


def _chunk_size(fits: int, elements_per_fit: int, plan: Plan) -> int:
    """The size of equal chunks whose temporaries stay near plan.chunk_elements."""
    return math.ceil(fits / math.ceil(fits / max(plan.chunk_elements // elements_per_fit, 1)))


def _in_chunks(look: Callable[[Array], Any], fits: int, size: int) -> Any:
    if size == fits:
        return look(jnp.int32(0))
    traced_once = jax.jit(look)

    def step(i: Array, whole: Any) -> Any:
        start = jnp.minimum(i * size, fits - size).astype(jnp.int32)  # the last chunk overlaps the one before
        part = lax.optimization_barrier(traced_once(start))  # XLA does not vectorise what it fuses into an update
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 0), whole, part)

    blank = jax.tree.map(lambda a: jnp.zeros((fits, *a.shape[1:]), a.dtype), traced_once.eval_shape(jnp.int32(0)))
    return lax.fori_loop(0, math.ceil(fits / size), step, blank)


@functools.partial(jax.jit, static_argnames=("plan", "need"), donate_argnames="solution")
def _look_again(solution: Solution, rows: Rows, plan: Plan, need: Need) -> tuple[Solution, Array]:
    fits, size = rows.shape[0], second_look_size(rows.shape, plan)
    solution = jax.tree.map(lambda a: a.reshape(fits, *a.shape[len(rows.batch_shape) :]), solution)
    wanted = looks.wants(need, solution)
    count, length = wanted.sum(dtype=jnp.int32), math.ceil(fits / size) * size
    queue = lax.cond(
        count > 0,
        lambda: jnp.flatnonzero(wanted, size=length, fill_value=fits).astype(jnp.int32),
        lambda: jnp.zeros(length, jnp.int32),
    )

    def step(i: Array, solution: Solution) -> Solution:
        # The barrier keeps XLA from running the work on shared arrays before the loop, whether needed or not.
        data, chosen = lax.optimization_barrier((rows, lax.dynamic_slice_in_dim(queue, i * size, size)))
        before = jax.tree.map(lambda a: jnp.take(a, chosen, 0, mode="clip"), solution)
        changed = lax.optimization_barrier(looks.look_again(need, Chunk(data, chosen, size), plan, before))
        updated = {name: getattr(solution, name).at[chosen].set(new, mode="drop") for name, new in changed.items()}
        return solution._replace(**updated)

    return _with_needs(lax.fori_loop(np.int32(0), (count + size - 1) // size, step, solution), rows.batch_shape)


def _with_needs(solution: Solution, batch: tuple[int, ...]) -> tuple[Solution, Array]:
    bits = jnp.left_shift(np.int8(1), jnp.minimum(solution.need, Need.POLISH.value))
    needs = lax.reduce(bits, np.int8(0), lax.bitwise_or, (0,))
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), solution), needs
