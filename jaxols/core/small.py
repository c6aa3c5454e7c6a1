"""Operations on small matrices with the batch last, in the form that XLA runs fastest on a CPU."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_UNROLLED = 10  # XLA fuses a sum of slices with its neighbours, but not a reduction


def settle(x: Any) -> Any:
    """Have XLA compute x once, where it would compute it again inside each of its users."""
    return jax.tree.map(lax.optimization_barrier, x)


def total(x: Array, axis: int = 0) -> Array:
    return _reduce(operator.add, jnp.sum, x, axis)


def every(x: Array) -> Array:
    return _reduce(operator.and_, jnp.all, x, 0)


def times(matrix: Array, vector: Array, *, transposed: bool = False) -> Array:
    """The product of a matrix, or of its transpose, with a vector."""
    return total(matrix * vector[:, None]) if transposed else total(matrix * vector, 1)


def product(left: Array, right: Array) -> Array:
    """left' right."""
    if left.shape[1] > _UNROLLED:
        return jnp.einsum("ijf,ilf->jlf", left, right, precision=lax.Precision.HIGHEST)
    return settle(total(left[:, :, None] * right[:, None]))


def join(*parts: Any) -> Array:
    """Vectors and single values, end to end."""
    model = max(parts, key=np.ndim)
    batch = np.broadcast_shapes(*(np.shape(part)[1 - model.ndim :] for part in parts))
    vectors = [part if np.ndim(part) == model.ndim else jnp.asarray(part, model.dtype)[None] for part in parts]
    return jnp.concatenate([jnp.broadcast_to(vector, (len(vector), *batch)) for vector in vectors])


def _reduce(combine: Callable, reduce: Callable, x: Array, axis: int) -> Array:
    if not 0 < x.shape[axis] <= _UNROLLED:
        return reduce(x, axis)
    return settle(
        functools.reduce(combine, [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])])
    )
