"""The Cholesky factorisation, with the rank rule. The batch is the last axis."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxols.core import small
from jaxols.core.entries import Entries
from jaxols.core.pair import Pair, rounded
from jaxols.core.small import Small, where

LIBRARY_FROM = 24  # columns; below that, a library call for each matrix costs more than it saves


class Factor(NamedTuple):
    """Uncorrelated combinations of the columns: V'GV = diag(pivot), with V unit upper triangular.

    Column j of V is column j of the data less its regression on the kept columns before it.
    """

    V: Small  # (k, k, fits)
    precision: Small  # (k, fits): 1 / pivot, or 0 where not kept
    kept: Small  # (k, fits)


def calls_lapack(p: int) -> bool:
    """Whether a first look at so many columns may."""
    return p + 1 >= LIBRARY_FROM


def tolerance(combination: Small, slack: Small) -> Small:
    """The rank rule: a combination of columns is zero if its sum of squares is at most this.

    slack is the sum of squares of what rounding may have added to each column.
    """
    return small.total(abs(combination) * small.sqrt(slack)) ** 2


def factorise(gram: Small, slack: Small) -> Factor:
    """Factor a Gram matrix. Pairs apply the rank rule; plain floats cannot, and drop only columns of zeros."""
    k = len(slack)
    if isinstance(gram, Array) and k >= LIBRARY_FROM:
        return _library_factor(gram)
    position = small.position(k)
    above = position[:, None] < position

    def eliminate(j: Any, state: tuple[Small, Small]) -> tuple[Small, Small]:
        """Above the diagonal, rows up to j hold V; later rows hold what is left of the Gram matrix."""
        matrix, kept = state
        row = _index(matrix, j, 0)
        column = where(position != j, where(position < j, _index(matrix, j, 1), row), 1.0)
        pivot = _index(row, j, 0)
        if isinstance(matrix, Pair):
            keep = pivot.hi > tolerance(where(position <= j, column.hi, 0), slack)
            kept, row = where(position == j, keep, kept), where(keep, row, 0)
        row = where(position > j, row, 0.0) * small.reciprocal(where(_index(kept, j, 0), pivot, 1))
        return where(~(above & (position[:, None] == j)), matrix, 0.0) - column[:, None] * row, kept

    state = (gram, small.diagonal(rounded(gram)) != 0)
    if isinstance(gram, Entries):
        for j in range(k - 1):
            state = eliminate(j, state)
    elif isinstance(gram, Pair):
        state = lax.fori_loop(0, k, eliminate, state)
    else:  # two steps a turn write back and forth between two buffers, where one step would need a copy
        state = lax.fori_loop(0, k - 1, lambda j, s: lax.optimization_barrier(eliminate(j, s)), state, unroll=2)
    matrix, kept = state
    V = where(position[:, None] != position, where(above, matrix, 0.0), 1.0)
    pivot = where(kept, small.diagonal(matrix), 1)
    return Factor(V, where(kept, small.reciprocal(pivot), 0), kept)


def regress(factor: Factor, cross: Small, square: Small) -> tuple[Small, Small]:
    """The coefficients and the residual sum of squares of a target, from its products with the columns and itself."""
    uncorrelated = small.times(factor.V, cross, transposed=True)
    step = small.settle(uncorrelated * factor.precision)
    return small.times(factor.V, step), square - small.total(step * uncorrelated)


def _library_factor(gram: Float[Array, "k k fits"]) -> Factor:
    kept = small.diagonal(gram) != 0
    identity = np.eye(len(gram), dtype=gram.dtype)
    matrices = jnp.moveaxis(jnp.where(kept, gram, identity[..., None]), -1, 0)
    lower = lax.linalg.cholesky(matrices, symmetrize_input=False)
    inverse = lax.linalg.triangular_solve(lower, jnp.broadcast_to(identity, lower.shape), left_side=True, lower=True)
    length = jnp.diagonal(lower, axis1=1, axis2=2).T
    return Factor(inverse.T * length, jnp.where(kept, length**-2, 0), kept)


def _index(x: Small, i: Any, axis: int) -> Small:
    if isinstance(i, int):
        return x[(slice(None),) * axis + (i,)]
    return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, i, axis, False, allow_negative_indices=False), x)
