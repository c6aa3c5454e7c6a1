"""The covariance of the coefficients for sigma = 1, and the degrees of freedom that go with it.

With H the inverse of the matrix that was factored, it is H B H. In ordinary least squares that is H itself. Under a
ridge penalty B is the data's own Gram matrix G, and the residuals have n - 2 tr(HG) + tr(HGHG) degrees of freedom.
When rows fade, B sums them with the squares of their factors.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxols.core.matrices import count, diagonal, dot, greatest, prepend
from jaxols.core.pair import Number, rounded
from jaxols.core.rows import Plan
from jaxols.moments.moments import Moments, moved
from jaxols.solve.cholesky import Factor
from jaxols.solve.equations import Equations
from jaxols.solve.solution import unshifted


class Covariance(NamedTuple):
    """root meat root', in the terms of `Solution`."""

    variance: Float[Array, " k"]  # of the coefficients on [1, X]
    df: Array  # of the residuals
    meat: Float[Array, "k k"] | None = None  # root' B root; None for the identity
    amplification: Any = 0.0  # of an error in the moments, on its way into the variances and the degrees of freedom


def sandwiched(
    moments: Moments, equations: Equations, factor: Factor, penalty: Array | None, determined: Array, plan: Plan
) -> Covariance:
    """H B H, under a penalty or for rows that fade."""
    middle, size = _middle(moments, equations, plan)
    length, root = jnp.sqrt(rounded(factor.reciprocal_pivot)), factor.root()
    turned = _turned(factor, middle)
    meat, raw_root = rounded(turned) * length[:, None] * length, unshifted(root, equations.origin.x)
    variance = jnp.maximum((dot(raw_root, meat) * raw_root).sum(1), 0)

    # The variances carry the error of the moments, and the rounding of the plain products just above.
    eps, stored = float(jnp.finfo(plan.working).eps), jnp.finfo(plan.dtype)
    from_moments = (dot(raw_root, (root * size[:, None]).T) ** 2).sum(1)
    from_floats = dot(raw_root**2, abs(diagonal(meat))) * (4 * eps / moments.noise)
    unresolved = jnp.where(size > 0, np.inf, 0)
    growth = jnp.where(variance > float(stored.tiny / stored.eps), (from_moments + from_floats) / variance, unresolved)
    amplification = greatest(jnp.where(determined, growth, 0))
    if penalty is None:
        return Covariance(variance, moments.nobs - count(factor.kept), meat, amplification)

    turned_gram = turned if moments.fading is None else _turned(factor, equations.gram)
    df, is_shrunk = _ridge_df(factor, turned_gram, penalty, moments.nobs)
    inflation = jnp.maximum(greatest((root**2).sum(1) * equations.x_size[equations.own]), 1)
    amplification += jnp.where(is_shrunk, inflation / abs(df), 0)
    return Covariance(variance, df, meat, jnp.where(is_shrunk | (moments.fading is not None), amplification, 0))


def _middle(moments: Moments, equations: Equations, plan: Plan) -> tuple[Number, Float[Array, " k"]]:
    """B, and the norms to which the errors of its columns are relative."""
    if moments.fading is None:
        return equations.gram, jnp.sqrt(equations.x_size[equations.own])
    middle, z_origin = moments.fading.zz, prepend(0, moments.origin.x)
    # The squares of old rows' factors underflow long before the factors do, and take those rows out of B.
    lost = float(jnp.finfo(plan.working).tiny / jnp.finfo(plan.working).eps) / moments.noise
    size = diagonal(rounded(middle)) + jnp.where(diagonal(rounded(moments.zz)) > 0, lost, 0)
    if plan.intercept:
        return middle, jnp.sqrt(size)
    return moved(middle, z_origin)[1:, 1:], jnp.sqrt(size + size[0] * z_origin**2)[1:]


def _ridge_df(factor: Factor, turned_gram: Number, penalty: Array, nobs: Array) -> tuple[Array, Array]:
    """The residuals' degrees of freedom, and whether the penalty has any effect on them."""
    hat = turned_gram * factor.reciprocal_pivot[:, None]
    traces = ((hat * turned_gram * factor.reciprocal_pivot).sum(0) - diagonal(hat) - diagonal(hat)).sum(0)
    # With no penalty, or one row that the intercept takes up, they are a whole number.
    unpenalised = count(factor.kept & (penalty == 0))
    is_shrunk = (penalty > 0).any() & (nobs > unpenalised)
    whole = (nobs - unpenalised).astype(penalty.dtype)
    return jnp.where(is_shrunk, rounded(traces + nobs.astype(penalty.dtype)), whole), is_shrunk


def _turned(factor: Factor, matrix: Number) -> Number:
    """V' matrix V."""
    return dot(factor.V.T, dot(matrix, factor.V))
