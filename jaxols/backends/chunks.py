"""Cuts a batch on a device into chunks of one shape, so that XLA's temporaries stay bounded."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool

from jaxols.core.backend import take
from jaxols.core.matrices import position
from jaxols.solve.solution import Fields


def chunk_elements(platform: str) -> int:
    """How much to work on at once: what stays in a CPU's cache, or what fills an accelerator."""
    return 2**19 if platform == "cpu" else 2**26


def chunk_size(fits: int, elements_per_fit: int, platform: str) -> int:
    """The size of equal chunks whose temporaries stay near `chunk_elements`."""
    return math.ceil(fits / math.ceil(fits / max(chunk_elements(platform) // elements_per_fit, 1)))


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


def mapped(function: Callable[[Array], Any], fits: int, size: int) -> Any:
    """Join the results of function(positions) for chunks of fits, in a form that suits reverse mode too."""
    if fits <= size:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (fits, *a.shape[1:])), function(position(fits)))
    count = math.ceil(fits / size)
    size = math.ceil(fits / count)
    parts = lax.map(jax.checkpoint(function), jnp.minimum(position(count * size), fits - 1).reshape(count, size))
    return jax.tree.map(
        lambda a: jnp.broadcast_to(a, (count, size, *a.shape[2:])).reshape(count * size, *a.shape[2:])[:fits], parts
    )


def zeros_unless(condition: Bool[Array, ""], function: Callable[[], Any]) -> Any:
    traced_once = jax.jit(function)
    return lax.cond(condition, traced_once, lambda: jax.tree.map(jnp.zeros_like, traced_once.eval_shape()))


def revisit(
    solution: Fields, wanted: Bool[Array, " fits"], size: int, change: Callable[[Array, Fields], Fields]
) -> Fields:
    """Change the wanted fits of a flat batch, size at a time. change gets their positions, padded out of range."""
    fits = len(wanted)
    count, length = wanted.sum(dtype=jnp.int32), math.ceil(fits / size) * size
    queue = lax.cond(
        count > 0,
        lambda: jnp.flatnonzero(wanted, size=length, fill_value=fits).astype(jnp.int32),
        lambda: jnp.zeros(length, jnp.int32),
    )

    def step(i: Array, solution: Fields) -> Fields:
        chosen = lax.dynamic_slice_in_dim(queue, i * size, size)
        changed = lax.optimization_barrier(change(chosen, solution))
        return solution | {name: solution[name].at[chosen].set(new, mode="drop") for name, new in changed.items()}

    return lax.fori_loop(np.int32(0), (count + size - 1) // size, step, solution)


def window(a: Array, batch: tuple[int, ...], start: Array, size: int) -> Array:
    """`take` for consecutive fits."""
    if a.shape[: len(batch)] != batch:
        return take(jnp, a, batch, start + position(size))
    flat = a.reshape(math.prod(batch), *a.shape[len(batch) :])
    return lax.dynamic_slice_in_dim(flat, start, size, allow_negative_indices=False)


def block_count(n: int, block_rows: int) -> int:
    """Into how many blocks to cut n rows: if possible, a number that leaves none over."""
    least = math.ceil(n / block_rows)
    return next((blocks for blocks in range(least, min(3 * least, least + 500)) if n % blocks == 0), least)
