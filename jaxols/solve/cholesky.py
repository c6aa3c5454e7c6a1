"""The Cholesky factorisation, in its inverse and root-free form, and the rank rule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxols.core.matrices import diagonal, dot, position, where
from jaxols.core.pair import Number, Pair, reciprocal, rounded

_LAPACK_FROM = 24  # coefficients; below that, a library call for each matrix costs more than it saves


class Factor(NamedTuple):
    """Uncorrelated combinations of the columns: V'GV = diag(pivot), with V unit upper triangular.

    Column j of V is column j of the data less its regression on the kept columns before it.
    """

    V: Number  # (k, k)
    reciprocal_pivot: Number  # (k,); 0 where not kept
    kept: Bool[Array, " k"]

    def root(self) -> Float[Array, "k k"]:
        """The inverse Cholesky factor: root @ root.T is the inverse of the kept columns' Gram matrix."""
        return rounded(self.V) * jnp.sqrt(rounded(self.reciprocal_pivot))


def calls_lapack(p: int) -> bool:
    """Whether plain XLA may, for so many columns."""
    return p + 1 >= _LAPACK_FROM


def cholesky(gram: Number, slack: Float[Array, " k"] | None = None) -> Factor:
    """Factor a Gram matrix. Pairs apply the rank rule; plain floats cannot, and drop only columns of zeros."""
    if isinstance(gram, Pair):
        return _eliminate(gram, slack)
    V, reciprocal_pivot = plain_factor(gram)
    return Factor(V, reciprocal_pivot, diagonal(gram) != 0)


def tolerance(combination: Float[Array, "k *m"], slack: Float[Array, " k"]) -> Float[Array, "*m"]:
    """The rank rule: a combination v of the columns is zero if its sum of squares is at most (Σ |v| sqrt(slack))².

    slack is the sum of squares of what rounding may have added to each column.
    """
    return dot(jnp.sqrt(slack), abs(combination)) ** 2


def regress(factor: Factor, cross: Number, square: Number) -> tuple[Number, Number]:
    """The coefficients and the residual sum of squares of a target, from its products with the columns and itself."""
    uncorrelated = dot(factor.V.T, cross)
    step = uncorrelated * factor.reciprocal_pivot
    return dot(factor.V, step), square - dot(step, uncorrelated)


@jax.jit
def plain_factor(gram: Float[Array, "k k"]) -> tuple[Float[Array, "k k"], Float[Array, " k"]]:
    """V and the reciprocal pivots. A CPU kernel knows this routine by name, and has a blocked form of it."""
    if len(gram) < _LAPACK_FROM:
        return _eliminate(gram, None)[:2]
    kept, identity = diagonal(gram) != 0, jnp.eye(len(gram), dtype=gram.dtype)
    lower = lax.linalg.cholesky(jnp.where(kept, gram, identity), symmetrize_input=False)
    inverse = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    return inverse.T * diagonal(lower), jnp.where(kept, diagonal(lower) ** -2, 0)


def _eliminate(gram: Number, slack: Array | None) -> Factor:
    """Symmetric Gaussian elimination, which builds V in the place that it frees."""
    index = position(len(rounded(gram)))
    above = index[:, None] < index

    def step(state: tuple[Number, Array], j: Array) -> tuple[tuple[Number, Array], None]:
        """Above the diagonal, rows up to j hold V; later rows hold what is left of the Gram matrix."""
        matrix, kept = state
        row = _index(matrix, j, 0)
        column = where(index != j, where(index < j, _index(matrix, j, 1), row), 1.0)
        pivot = _index(row, j, 0)
        if slack is not None:
            kept = jnp.where(index == j, pivot.hi > tolerance(jnp.where(index <= j, column.hi, 0), slack), kept)
        keep = _index(kept, j, 0)
        multiples = where(keep & (index > j), row, 0.0) * reciprocal(where(keep, pivot, 1.0))
        return (where(~(above & (index[:, None] == j)), matrix, 0.0) - column[:, None] * multiples, kept), None

    (matrix, kept), _ = lax.scan(step, (gram, diagonal(rounded(gram)) != 0), index)
    V = where(index[:, None] != index, where(above, matrix, 0.0), 1.0)
    return Factor(V, where(kept, reciprocal(where(kept, diagonal(matrix), 1.0)), 0.0), kept)


def _index(x: Number, i: Array, axis: int) -> Number:
    return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, i, axis, False, allow_negative_indices=False), x)
