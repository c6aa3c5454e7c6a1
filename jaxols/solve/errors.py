"""How far the rounding of the moments can move each result.

Each sum has an error of up to about `noise` times the norms of its two columns. To first order, and with the errors of
different sums taken as unrelated, a result then has the relative error noise times its amplification. The bounds are
those for the normal equations under column scaling (Higham, Accuracy and Stability of Numerical Algorithms, 2002,
chapter 20), with the diagonal of the inverse in place of its norm.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core.matrices import dot, greatest, nonzero
from jaxols.core.rows import Plan
from jaxols.solve.equations import Equations
from jaxols.solve.rank import NullSpace


class Amplification(NamedTuple):
    """By what factor an error in the moments grows on its way into each result."""

    inverse: Array  # into the covariance
    coef: Array  # into the coefficients, on the scales by which OK's promise is measured
    rss: Array
    cancellation: Array  # the squares of the fitted terms over those of y
    tss: Any = 0.0
    constant: Any = 0.0  # into the test of whether the columns span a constant


def promise(dtype: Any) -> tuple[float, float]:
    """The relative errors that OK allows in coefficients and in standard errors."""
    return (1e-9, 1e-6) if dtype == np.float64 else (1e-3, 1e-3)


def amplification(
    equations: Equations,
    null: NullSpace,
    variance: Array,
    raw_variance: Array,
    shifted_coef: Array,
    coef: Array,
    rss: Array,
    has_residuals: Array,
    plan: Plan,
) -> Amplification:
    """The variances are the diagonal of the inverse, for the shifted coefficients and for those on [1, X]."""
    x, y, own = equations.x, equations.y, equations.own
    inverse = jnp.where(null.is_certain, jnp.maximum(greatest(variance * equations.x_size[own]), 1), np.inf)
    terms = dot(shifted_coef * equations.x_size[own], shifted_coef) + equations.y_size
    error, floor = jnp.where(null.determined, raw_variance, 0), float(jnp.finfo(plan.dtype).eps) ** 2 * terms

    def relative(square: Array, y_square: Array) -> Array:
        """The square of the greatest error times its column's norm, over the greatest coefficient so scaled."""
        yardstick = jnp.maximum(greatest(coef * square * coef), jnp.maximum(y_square, floor))
        return greatest(error * square) * (terms / nonzero(yardstick))

    return Amplification(
        inverse=inverse,
        coef=jnp.sqrt(inverse * jnp.maximum(relative(x.centred[own], y.centred), relative(x.raw[own], y.raw))),
        rss=jnp.where((terms > 0) & has_residuals, (terms + jnp.sqrt(inverse) * equations.y_size / 4) / rss, 0),
        cancellation=terms / nonzero(y.raw),
    )
