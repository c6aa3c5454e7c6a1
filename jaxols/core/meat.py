"""Covariances of the form H B H, which the solver itself gives: under a ridge penalty, and when rows fade.

H is the inverse of the matrix that was factored. With a penalty, B is the data's own Gram matrix G, and the residuals
have n - 2 tr(HG) + tr(HGHG) degrees of freedom. With fading, B sums the rows with the squares of their factors.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxols.core import small
from jaxols.core.cholesky import Factor
from jaxols.core.pair import rounded
from jaxols.core.small import Small, product, settle, total, where


class Spread(NamedTuple):
    """The batch is last."""

    meat: Small  # root' B root
    variance: Small  # of the coefficients on [1, X], for sigma = 1
    loss: Small  # by what factor an error in the moments grows in each of these


def penalised(gram: Small, penalty: Float[Array, "k fits"]) -> Small:
    return gram + np.eye(len(penalty), dtype=bool)[..., None] * penalty


def spread(factor: Factor, middle: Small, raw_root: Small, root: Small, size: Small, noise: float) -> Spread:
    """middle is B, size holds the norms of its columns, and raw_root is root for the coefficients on [1, X]."""
    length, across = settle(small.sqrt(rounded(factor.precision))), small.transposed(raw_root)
    meat = settle(rounded(_turned(factor, middle)) * length[:, None] * length)
    variance = settle(small.maximum(total(product(meat, across) * across), 0))
    info = jnp.finfo(variance[0].dtype)
    from_moments = total(product(small.transposed(root * size[:, None]), across) ** 2)
    from_floats = small.times(raw_root**2, abs(small.diagonal(meat))) * (4 * float(info.eps) / noise)
    loss = (from_moments + from_floats) / variance
    return Spread(meat, variance, where(variance > float(info.tiny / info.eps), loss, where(size > 0, np.inf, 0)))


def ridge_df(factor: Factor, gram: Small, penalty: Array, nobs: Array) -> tuple[Array, Array]:
    """The residuals' degrees of freedom, and whether the penalty has any effect on them."""
    inner, precision = _turned(factor, gram), factor.precision
    hat = inner * precision[:, None]
    traces = total(total(hat * inner * precision) - small.diagonal(hat) - small.diagonal(hat))
    # With no penalty, or one row that the intercept takes up, they are a whole number.
    unpenalised = small.count(factor.kept & (penalty == 0))
    is_shrunk = small.some(penalty > 0) & (nobs > unpenalised)
    return jnp.where(is_shrunk, rounded(traces + nobs.astype(penalty.dtype)), nobs - unpenalised), is_shrunk


def _turned(factor: Factor, matrix: Small) -> Small:
    return product(factor.V, product(matrix, factor.V))
