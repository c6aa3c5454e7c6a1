"""Moments that merge and fade, for rows that are summed in parts.

A merge moves both parts to their joint mean. It only ever adds, so no digit is lost to a row that is not in the result,
however the data drift (Chan, Golub and LeVeque, 1979). All zeros are the moments of no rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxols.core import pair
from jaxols.core.matrices import diagonal, greatest, nonzero, prepend
from jaxols.core.pair import Pair, exponent_above, power_of_two, rounded, times_power_of_two
from jaxols.core.rows import Plan
from jaxols.moments.double_word import BLOCK_ROWS, double_word_noise
from jaxols.moments.moments import Fading, Moments, Origin, Scale, Units, plain_noise, stepped

_MERGED_ROWS = 256  # merges add no more noise than a running sum of so many rows has
_NO_UNIT = -(2**20)


def merged(plan: Plan, a: Moments, b: Moments) -> Moments:
    """The moments of the rows of both."""
    if a.scale is None:
        origin = lax.stop_gradient(_joint_mean(plan, a, b))
        total = added(about(a, origin), about(b, origin))
        total = total._replace(noise=lax.stop_gradient(_joint_noise(plan, a, b, total)))
    else:
        total = _merged_in_units(plan, a, b)._replace(noise=double_word_noise(plan.working, BLOCK_ROWS))
    return total._replace(nobs=jnp.where(total.nobs < 0, jnp.iinfo(total.nobs.dtype).max, total.nobs))


def _merged_in_units(plan: Plan, a: Moments, b: Moments) -> Moments:
    """Each part moves in units of its own, since one that has all but faded may hold a column's only values."""
    assert a.scale is not None
    assert b.scale is not None
    common = jax.tree.map(_common_unit, _fitting_units(a), _fitting_units(b))
    mean = lax.stop_gradient(_joint_mean(plan, in_units(a, common), in_units(b, common)))
    of_mean = (
        jnp.where(value != 0, unit + exponent_above(value), _NO_UNIT)
        for value, unit in zip(mean, common[1:], strict=True)
    )
    least = Units(jnp.int32(_NO_UNIT), *of_mean)

    def mean_in(units: Units) -> Origin:
        return Origin(*map(times_power_of_two, mean, (common.x - units.x, common.y - units.y)))

    def moved(part: Moments) -> Moments:
        units = jax.tree.map(_common_unit, _fitting_units(part), least)
        return about(in_units(part, units), mean_in(units))

    parts = moved(a), moved(b)
    units = jax.tree.map(_common_unit, *(_fitting_units(part, common.weight) for part in parts))
    scale = Scale(units, *(one | other for one, other in zip(a.scale[1:], b.scale[1:], strict=True)))
    return added(*(in_units(part, units) for part in parts))._replace(origin=mean_in(units), scale=scale)


def added(a: Moments, b: Moments) -> Moments:
    """The sum of moments about one origin, with the origin and the noise of the first."""
    sums = ({name: getattr(own, name) for name in ("zz", "zy", "yy", "nobs", "log_weight", "fading")} for own in (a, b))
    return a._replace(**jax.tree.map(lambda x, y: x + y, *sums, is_leaf=lambda x: isinstance(x, Pair)))


def faded(moments: Moments, factor: Float[Array, ""] | None) -> Moments:
    """The moments once each row has faded by this factor."""
    if moments.fading is None or factor is None:
        return moments
    (zz, count, square), scale, rest = moments.fading, moments.scale, factor
    if scale is not None:  # the unit of the weight takes most of the factor, so that its square does not underflow
        unit = exponent_above(lax.stop_gradient(factor)) >> 1
        rest = times_power_of_two(factor, -2 * unit)
        scale = scale._replace(units=scale.units._replace(weight=scale.units.weight + unit))
    return moments._replace(
        zz=moments.zz * rest,
        zy=moments.zy * rest,
        yy=moments.yy * rest,
        log_weight=None if moments.log_weight is None else moments.log_weight * factor,
        fading=Fading(zz * rest * factor, count * factor, square * factor * factor),
        scale=scale,
    )


def only_if(condition: Bool[Array, ""], moments: Moments) -> Moments:
    """The moments if the condition holds, and otherwise those of no rows."""
    return jax.tree.map(lambda a: jnp.where(condition, a, jnp.zeros_like(a)), moments)


def about(moments: Moments, origin: Origin) -> Moments:
    """The same rows, summed about another origin."""
    step = jax.tree.map(jnp.subtract if moments.scale is None else pair.exact_minus, moments.origin, origin)
    return stepped(moments, step)._replace(origin=origin)


def in_units(moments: Moments, units: Units) -> Moments:
    """Double-word moments in other units."""
    assert moments.scale is not None
    change, dtype = jax.tree.map(jnp.subtract, moments.scale.units, units), moments.origin.y.dtype
    z, y = power_of_two(change.weight + prepend(0, change.x), dtype), power_of_two(change.weight + change.y, dtype)
    origin = Origin(*map(times_power_of_two, moments.origin, (change.x, change.y)))
    return moments._replace(
        zz=moments.zz.scaled(z).scaled(z[:, None]),
        zy=moments.zy.scaled(z).scaled(y),
        yy=moments.yy.scaled(y).scaled(y),
        origin=jax.tree.map(lambda a: jnp.where(moments.zz.hi[0, 0] == 0, 0, a), origin),
        fading=moments.fading and moments.fading._replace(zz=moments.fading.zz.scaled(z).scaled(z[:, None])),
        scale=moments.scale._replace(units=units),
    )


def _joint_mean(plan: Plan, a: Moments, b: Moments) -> Origin:
    """Exactly the common value of a constant column."""
    a_weight, b_weight = (rounded(own.zz)[0, 0] for own in (a, b))
    a_totals, b_totals = (Origin(rounded(own.zz)[0, 1:], rounded(own.zy)[0]) for own in (a, b))
    per_weight = 1 / nonzero(a_weight + b_weight)

    def mean(a_origin: Array, a_total: Array, b_origin: Array, b_total: Array) -> Array:
        base = jnp.where(a_weight >= b_weight, a_origin, b_origin)
        above = (a_total + a_weight * (a_origin - base)) + (b_total + b_weight * (b_origin - base))
        value = (base + above * per_weight).astype(plan.dtype).astype(plan.working)  # it is stored as a result
        return jnp.where(abs(value) < np.inf, value, base)

    return jax.tree.map(mean, a.origin, a_totals, b.origin, b_totals)


def _joint_noise(plan: Plan, a: Moments, b: Moments, total: Moments) -> Array:
    """The errors of a part are relative to its squares about its own origin, which may have been a poor one."""
    of_z = greatest((a.noise * diagonal(a.zz) + b.noise * diagonal(b.zz)) / nonzero(diagonal(total.zz)))
    of_y = (a.noise * a.yy + b.noise * b.yy) / nonzero(total.yy)
    return jnp.maximum(jnp.maximum(of_z, of_y), plain_noise(plan, _MERGED_ROWS))


def _fitting_units(moments: Moments, whole_weight: Array | None = None) -> Units:
    """Those that suit the sums as they are now, alone or as part of a whole with this unit of weight."""
    assert moments.scale is not None
    squares, y_square, origin = lax.stop_gradient((diagonal(moments.zz.hi), moments.yy.hi, moments.origin))
    old, weight, limit = moments.scale.units, squares[0], jnp.finfo(y_square.dtype).maxexp - 2

    def unit(old: Array, size: Array) -> Array:
        return jnp.where((size > 0) & (weight > 0), jnp.clip(old + exponent_above(size), -limit, limit), _NO_UNIT)

    def column(old_unit: Array, origin: Array, square: Array) -> Array:
        if whole_weight is None:
            return unit(old_unit, jnp.maximum(abs(origin), jnp.sqrt(abs(square) / nonzero(weight))))
        return jnp.maximum(
            unit(old_unit, abs(origin)), unit(old_unit + old.weight - whole_weight, jnp.sqrt(abs(square)))
        )

    return Units(
        unit(old.weight, jnp.sqrt(abs(weight))), column(old.x, origin.x, squares[1:]), column(old.y, origin.y, y_square)
    )


def _common_unit(a: Array, b: Array) -> Array:
    unit = jnp.maximum(a, b)
    return jnp.where(unit == _NO_UNIT, 0, unit)
