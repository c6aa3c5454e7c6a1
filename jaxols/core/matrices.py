"""Operations on the small vectors and matrices of one fit, whether plain or double-word.

Those under `jax.jit` are routines: a kernel knows them by name, and has a loop of its own in place of their gather.
They act on the leading axes, so they also serve arrays that have a batch behind those.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxols.core.pair import Number, Pair, rounded

einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)  # accelerators round products by default


def position(length: int) -> Int[Array, " length"]:
    return lax.iota(np.int32, length)


def where(condition: Any, x: Any, otherwise: Any) -> Any:
    if isinstance(x, Pair):
        other = otherwise if isinstance(otherwise, Pair) else Pair(otherwise, 0)  # type: ignore[arg-type]
        return Pair(jnp.where(condition, x.hi, other.hi), jnp.where(condition, x.lo, other.lo))
    return jnp.where(condition, x, otherwise)


def nonzero(x: Array) -> Array:
    """A positive value or 1, to divide by."""
    return jnp.where(x > 0, x, 1)


def greatest(x: Float[Array, " k"]) -> Float[Array, ""]:
    """The greatest of values that are not negative; 0 if there are none."""
    return x.max(initial=0)


def count(conditions: Array) -> Int[Array, ""]:
    return conditions.sum(dtype=np.int32)


def prepend(first: Any, vector: Array) -> Array:
    return lax.concatenate([lax.broadcast(jnp.asarray(first, vector.dtype), (1,)), vector], 0)


def dot(left: Number, right: Number) -> Any:
    """The product of matrices or vectors. If either is a Pair, left must be."""
    if not isinstance(left, Pair):
        return jnp.dot(left, right, precision=lax.Precision.HIGHEST)  # type: ignore[arg-type]
    return left.dot(right, -1) if rounded(right).ndim == 1 else left[..., None].dot(right, -2)


def diagonal(matrix: Number) -> Any:
    return jax.tree.map(diagonal_of, matrix)


@jax.jit
def diagonal_of(matrix: Float[Array, "k k *batch"]) -> Float[Array, "k *batch"]:
    k = len(matrix)
    return lax.slice_in_dim(matrix.reshape(k * k, *matrix.shape[2:]), 0, None, k + 1)


@jax.jit
def pack_triangle(matrix: Float[Array, "k k *batch"]) -> Float[Array, "k*(k+1)//2 *batch"]:
    """The upper triangle, row by row."""
    return matrix[np.triu_indices(len(matrix))]


@jax.jit
def unpack_symmetric(upper: Float[Array, "k*(k+1)//2 *batch"]) -> Float[Array, "k k *batch"]:
    """The symmetric matrix with this upper triangle."""
    k = math.isqrt(2 * len(upper))
    index = np.zeros((k, k), np.int32)
    index[np.triu_indices(k)] = np.arange(len(upper))
    return upper[np.maximum(index, index.T)]


def unpack_triangle(upper: Float[Array, "k*(k+1)//2 *batch"]) -> Float[Array, "k k *batch"]:
    """The matrix with this upper triangle and zeros below it."""
    matrix = unpack_symmetric(upper)
    index = position(len(matrix)).reshape(-1, *(1,) * (upper.ndim - 1))
    return jnp.where(index[:, None] <= index, matrix, 0)
