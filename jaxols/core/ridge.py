"""What a ridge penalty adds to the solver.

With the penalised inverse H and the data's own Gram matrix G, the covariance is sigma² H G H, and the residuals have
n - 2 tr(HG) + tr(HGHG) degrees of freedom.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxols.core import small
from jaxols.core.cholesky import Factor
from jaxols.core.pair import Pair, rounded
from jaxols.core.panels import einsum
from jaxols.core.small import Small, total


class Shrinkage(NamedTuple):
    """The batch is last."""

    meat: Float[Array, "k k fits"]  # root' G root
    df: Float[Array, " fits"]
    variance: Float[Array, "k fits"]  # of the coefficients on [1, X], for sigma = 1
    loss: Float[Array, " fits"]  # by what factor an error in the moments grows in these


def penalised(gram: Small, penalty: Float[Array, "k fits"]) -> Small:
    return gram + np.eye(len(penalty), dtype=bool)[..., None] * penalty


def shrinkage(
    factor: Factor, gram: Small, penalty: Array, nobs: Array, raw_root: Array, root: Array, size: Array, noise: float
) -> Shrinkage:
    """raw_root is root for the coefficients on [1, X], and size holds the norms of the data's columns."""
    info, precision = jnp.finfo(size.dtype), factor.precision
    inner = _product(factor.V, _product(gram, factor.V))
    hat = inner * precision[:, None]
    df = rounded(
        total(total(hat * inner * precision) - small.diagonal(hat) - small.diagonal(hat)) + nobs.astype(size.dtype)
    )
    length = jnp.sqrt(rounded(precision))
    meat = rounded(inner) * length[:, None] * length
    variance = jnp.maximum(einsum("ijf,jlf,ilf->if", raw_root, meat, raw_root), 0)

    from_moments = total(einsum("ijf,ljf->ilf", raw_root, root * size[:, None]) ** 2, 1)
    from_floats = einsum("ijf,jf->if", raw_root**2, abs(small.diagonal(meat))) * (4 * float(info.eps) / noise)
    loss = jnp.where(
        variance > info.tiny / info.eps, (from_moments + from_floats) / variance, jnp.where(size > 0, np.inf, 0)
    )
    loss = small.greatest(loss) + small.greatest(total((root * size[:, None]) ** 2, 1)) / abs(df)

    # With no penalty, or one row that the intercept takes up, the degrees of freedom are a whole number.
    unpenalised = small.count(factor.kept & (penalty[-len(size) :] == 0))
    is_shrunk = small.some(penalty > 0) & (nobs > unpenalised)
    return Shrinkage(meat, jnp.where(is_shrunk, df, nobs - unpenalised), variance, jnp.where(is_shrunk, loss, 0))


def _product(left: Small, right: Small) -> Small:
    """left' right."""
    if isinstance(left, Pair):
        return (left[:, :, None] * right[:, None]).sum(0)
    return einsum("ijf,ilf->jlf", left, right)
