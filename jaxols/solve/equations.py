"""The normal equations of a model, and the sizes against which their rounding is measured."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxols.core.matrices import diagonal, nonzero, prepend
from jaxols.core.pair import Number, rounded
from jaxols.core.rows import Plan
from jaxols.moments.moments import Moments, Origin, stepped


class Squares(NamedTuple):
    """Weighted sums of squares of one column or several."""

    shifted: Array  # about the origin
    centred: Array  # about the mean
    raw: Array  # about zero
    offset: Array  # of the origin itself

    @classmethod
    def of(cls, square: Array, total: Array, weight: Array, origin: Array) -> Squares:
        mean = total * (1 / nonzero(weight))
        centred = jnp.maximum(square - mean * total, 0)
        return cls(square, centred, centred + weight * (origin + mean) ** 2, weight * origin**2)


class Equations(NamedTuple):
    """The products of the model's columns: [1, X - origin] or, without an intercept, X itself.

    Arrays of length p + 1 are for [1, X] either way; `own` picks the model's k columns from them.
    """

    zz: Number  # (p+1, p+1)
    zy: Number  # (p+1,)
    yy: Number
    origin: Origin  # zero without an intercept
    own: slice
    x: Squares
    y: Squares
    x_size: Float[Array, " p+1"]  # the errors of the sums are relative to the roots of these two
    y_size: Float[Array, ""]
    slack: Float[Array, " p+1"]  # the sum of squares of what rounding may have added to each column

    @classmethod
    def of(cls, moments: Moments, plan: Plan) -> Equations:
        zz, zy, yy, origin = moments.zz, moments.zy, moments.yy, moments.origin
        z_origin, weight = prepend(0, origin.x), rounded(zz)[0, 0]
        x = Squares.of(diagonal(rounded(zz)), rounded(zz)[0], weight, z_origin)
        y = Squares.of(rounded(yy), rounded(zy)[0], weight, origin.y)
        x_size, y_size = x.shifted, y.shifted
        if not plan.intercept:
            zz, zy, yy, *_ = stepped(moments, origin)
            x_size, y_size = x_size + x.offset, y_size + y.offset
            origin = Origin(jnp.zeros_like(origin.x), jnp.zeros_like(origin.y))
        input_eps = np.r_[0, np.broadcast_to(plan.input_eps, len(origin.x))].astype(plan.working)
        slack = moments.noise * x_size + input_eps**2 * x.raw
        return cls(zz, zy, yy, origin, slice(0 if plan.intercept else 1, None), x, y, x_size, y_size, slack)

    @property
    def gram(self) -> Number:
        return self.zz[self.own, self.own]

    @property
    def cross(self) -> Number:
        return self.zy[self.own]
