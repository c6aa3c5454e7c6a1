"""Operations on small matrices with the batch last, whether they are held as arrays, Pairs or Entries."""

import contextvars
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxols.core.entries import Entries, each, is_constant
from jaxols.core.pair import Pair

Small = Any  # an Array, a Pair or Entries

_in_kernel = contextvars.ContextVar("in_kernel", default=False)

_UNROLLED = 10  # XLA fuses a sum of slices with its neighbours, but not a reduction


def position(length: int) -> np.ndarray:
    return np.arange(length)[:, None]


def where(condition: Any, x: Small, otherwise: Small) -> Small:
    if isinstance(x, Pair):
        other = otherwise if isinstance(otherwise, Pair) else Pair(otherwise, 0)  # type: ignore[arg-type]
        return Pair(jnp.where(condition, x.hi, other.hi), jnp.where(condition, x.lo, other.lo))
    return each(_select, condition, x, otherwise)


def maximum(a: Small, b: Small) -> Small:
    return each(lambda a, b: max(a, b) if is_constant(a) and is_constant(b) else jnp.maximum(a, b), a, b)


def sqrt(x: Small) -> Small:
    return each(lambda x: math.sqrt(x) if is_constant(x) else lax.sqrt(x), x)


def reciprocal(x: Small) -> Small:
    return (
        Pair(lax.optimization_barrier(jnp.ones_like(x.hi)), jnp.zeros_like(x.hi)) / x if isinstance(x, Pair) else 1 / x
    )


def settle(x: Any) -> Any:
    """Have XLA compute x once, where it would compute it again inside each of its users."""
    if _in_kernel.get():
        return x
    return jax.tree.map(lambda a: a if is_constant(a) else lax.optimization_barrier(a), x)


def unsettled(function: Callable, *operands: Any) -> Any:
    """Trace function for a kernel, where every value is computed once anyway."""
    context = contextvars.copy_context()
    context.run(_in_kernel.set, True)
    return context.run(function, *operands)


def nonzero(x: Small) -> Small:
    """A positive value or 1, to divide by."""
    return where(x > 0, x, 1)


def total(x: Small, axis: int = 0) -> Small:
    return x.sum(axis) if isinstance(x, Pair) else _reduce(operator.add, jnp.sum, 0.0, x, axis)


def times(matrix: Small, vector: Small, *, transposed: bool = False) -> Small:
    """The product of a matrix, or of its transpose, with a vector."""
    if isinstance(matrix, jax.Array) and len(matrix) > _UNROLLED and matrix.shape[2:] == (1,):
        return jnp.tensordot(matrix[..., 0], vector, (int(not transposed), 0), precision=lax.Precision.HIGHEST)
    return total(matrix * vector[:, None]) if transposed else total(matrix * vector, 1)


def product(left: Small, right: Small) -> Small:
    """left' right."""
    if isinstance(left, jax.Array) and left.shape[1] > _UNROLLED:
        return jnp.einsum("ijf,ilf->jlf", left, right, precision=lax.Precision.HIGHEST)
    return settle(total(left[:, :, None] * right[:, None]))


def transposed(matrix: Small) -> Small:
    return Entries(matrix.items.T) if isinstance(matrix, Entries) else matrix.swapaxes(0, 1)


def entries(x: Small, ndim: int = 1) -> Entries:
    """A vector or a matrix, entry by entry."""
    if isinstance(x, Entries):
        return x
    return Entries(Entries.of(x[index] for index in np.ndindex(x.shape[:ndim])).items.reshape(x.shape[:ndim]))


def greatest(x: Small) -> Small:
    """The greatest of values that are not negative."""
    return _reduce(maximum, functools.partial(jnp.max, initial=0), 0.0, x, 0)


def every(x: Small) -> Small:
    return _reduce(operator.and_, jnp.all, True, x, 0)


def some(x: Small) -> Small:
    return _reduce(operator.or_, jnp.any, False, x, 0)


def count(x: Small) -> Small:
    return total(where(x, np.int32(1), np.int32(0))).astype(jnp.int32)


def join(*parts: Small) -> Small:
    """Vectors and single values, end to end."""
    if any(isinstance(part, Entries) for part in parts):
        return Entries.of(item for part in parts for item in (part.items if isinstance(part, Entries) else [part]))
    model = max(parts, key=np.ndim)
    batch = np.broadcast_shapes(*(np.shape(part)[1 - model.ndim :] for part in parts))
    vectors = [part if np.ndim(part) == model.ndim else jnp.asarray(part, model.dtype)[None] for part in parts]
    return jnp.concatenate([jnp.broadcast_to(vector, (len(vector), *batch)) for vector in vectors])


def diagonal(matrix: Small) -> Small:
    if isinstance(matrix, Entries):
        return Entries(matrix.items.diagonal())
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:: len(a) + 1], matrix)


def upper(matrix: Small) -> Small:
    """The upper triangle, row by row."""
    return matrix[np.triu_indices(len(matrix))]


def symmetric(upper: Small) -> Small:
    """The symmetric matrix with this upper triangle."""
    k = math.isqrt(2 * len(upper))
    index = np.zeros((k, k), np.int32)
    index[np.triu_indices(k)] = np.arange(len(upper))
    return upper[np.maximum(index, index.T)]


def triangular(upper: Small) -> Small:
    """The matrix with this upper triangle and zeros below it."""
    matrix = symmetric(upper)
    batch_ndim = 1 if isinstance(upper, Entries) else upper.ndim - 1
    return where(np.tri(len(matrix), dtype=bool).T.reshape(len(matrix), -1, *(1,) * batch_ndim), matrix, 0.0)


def _select(condition: Any, x: Any, otherwise: Any) -> Any:
    if is_constant(condition):
        return x if condition else otherwise
    if is_constant(x) and is_constant(otherwise) and x == otherwise:
        return x
    return jnp.where(condition, x, otherwise)


def _reduce(combine: Callable, reduce: Callable, nothing: Any, x: Small, axis: int) -> Small:
    if isinstance(x, Entries):
        vectors = [Entries(np.take(x.items, [i], axis)) for i in range(x.items.shape[axis])]
        return functools.reduce(combine, vectors)[(slice(None),) * axis + (0,)] if vectors else nothing
    if not 0 < x.shape[axis] <= _UNROLLED:
        return reduce(x, axis)
    slices = [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]
    return settle(functools.reduce(combine, slices))
