"""Moments in double-word arithmetic, for fits that plain sums cannot settle.

One pass equilibrates: it finds each column's mean, and a power of two that brings it near 1, so that no product
overflows. A second sums the products in those units.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxols.core import pair
from jaxols.core.matrices import prepend
from jaxols.core.pair import Pair, exponent_above, grid_bits, power_of_two
from jaxols.core.passes import Greatest, Pass, Products, Total, nothing
from jaxols.core.rows import Plan, Rows
from jaxols.moments.moments import Moments, Origin, Scale, Units, counting_terms, is_used, shifted, weight_of

BLOCK_ROWS = 64
"""The most rows that a back end may add up before it renormalises the sum."""


class Equilibration(NamedTuple):
    """What the extremes of a fit's rows decide."""

    origin: Origin
    scale: Scale


def double_word_noise(dtype: np.dtype, rows: Any) -> Any:
    """Calibrated as `plain_noise` is. The errors there stay under a quarter of it."""
    unit = float(jnp.finfo(dtype).eps) * 4.0 ** -grid_bits(dtype)
    return jnp.clip(6 * jnp.asarray(rows, dtype), 32, 6 * BLOCK_ROWS) * unit


def scaled_row(plan: Plan, row: Rows, origin: Origin, units: Units, used: Array) -> tuple[Pair, Pair]:
    """The row of Z and y less its origin, each in its unit and times the root of the weight."""
    z, y = shifted(row, origin, used, exact=True)
    z, y = z.scaled(power_of_two(-prepend(0, units.x), plan.working)), y.scaled(power_of_two(-units.y, plan.working))
    if (weight := weight_of(plan, row, used)) is None:
        return z, y
    root = pair.sqrt(weight).scaled(power_of_two(-units.weight, plan.working))
    return z * root, y * root


def double_word_terms(plan: Plan, row: Rows, found: Equilibration) -> dict[str, Any]:
    used = is_used(plan, row)
    z, y = scaled_row(plan, row, found.origin, found.scale.units, used)
    products = {"zz": Products(z, z, symmetric=True), "zy": Products(z, y), "yy": Products(y, y)}
    return products | counting_terms(plan, row, used, z, z)


def double_word_moments(plan: Plan, totals: dict[str, Any], found: Equilibration, given: Any = None) -> Moments:
    """The moments of the scaled columns, from the totals of `double_word_terms`."""
    origin, units = found.origin, found.scale.units
    scaled = Origin(origin.x * power_of_two(-units.x, plan.working), origin.y * power_of_two(-units.y, plan.working))
    return Moments(origin=scaled, noise=double_word_noise(plan.working, totals["nobs"]), scale=found.scale, **totals)


class _Extremes(NamedTuple):
    """Of one column or several."""

    high: Any
    minus_low: Any
    total: Any  # weighted

    def origin(self, plan: Plan, weight: Array) -> Float[Array, "*columns"]:
        """The mean, which is exact for a constant column."""
        mean = jnp.nan_to_num(self.total / weight)
        mean = jnp.minimum(jnp.maximum(mean, -_finite_or_zero(self.minus_low)), _finite_or_zero(self.high))
        return mean.astype(plan.dtype).astype(plan.working)  # it is stored as a result

    def unit(self) -> Int[Array, "*columns"]:
        return _unit(_finite_or_zero(jnp.maximum(self.high, self.minus_low)))

    def has_infinity(self) -> Bool[Array, ""]:
        return ((self.high == np.inf) | (self.minus_low == np.inf)).any()


def _extreme_terms(plan: Plan, row: Rows, _: None) -> dict[str, Any]:
    used = is_used(plan, row)
    weight = jnp.ones((), plan.working) if (own := weight_of(plan, row, used)) is None else own
    unfaded = weight if row.weights is None else jnp.where(used, row.weights.astype(plan.working), 0)

    def extremes(values: Array) -> _Extremes:
        values = values.astype(plan.working)
        high, minus_low = (Greatest(jnp.where(used, a, -np.inf)) for a in (values, -values))
        return _Extremes(high, minus_low, Total(jnp.where(used, weight * values, 0)))

    return {
        "x": extremes(pair.rounded(row.X)),
        "y": extremes(pair.rounded(row.y)),
        "weight": Total(jnp.where(used, weight, 0)),
        "heaviest": Greatest(jnp.where(used & (weight == weight), weight, 0)),
        "negative": Total((unfaded < 0).astype(np.int32)),
        "infinite": Total((unfaded == np.inf).astype(np.int32)),
    }


def _equilibrate(plan: Plan, totals: dict[str, Any], *_: None) -> Equilibration:
    x, y, weight, heaviest = totals["x"], totals["y"], totals["weight"], totals["heaviest"]
    units = Units(_unit(jnp.sqrt(_finite_or_zero(heaviest))), x.unit(), y.unit())
    scale = Scale(units, x.has_infinity() | y.has_infinity() | (totals["infinite"] > 0), totals["negative"] > 0)
    return Equilibration(Origin(x.origin(plan, weight), y.origin(plan, weight)), scale)


def _finite_or_zero(x: Array) -> Array:
    return jnp.where(abs(x) < np.inf, x, 0)


def _unit(size: Array) -> Array:
    return jnp.where(size > 0, exponent_above(size) - 1, 0)


def given_equilibration(plan: Plan, sample: Rows, given: tuple[Equilibration, Any]) -> Equilibration:
    """What prepares a pass of `double_word_terms`."""
    return given[0]


EQUILIBRATION = Pass(nothing, _extreme_terms, _equilibrate)
