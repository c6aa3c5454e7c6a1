"""Moments, which are all that a solver needs to know of the rows, and their sums in plain arithmetic."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxols.core import pair
from jaxols.core.matrices import prepend, where
from jaxols.core.pair import Number, Pair, rounded
from jaxols.core.passes import Products, Total
from jaxols.core.rows import Plan, Rows


class Origin(NamedTuple):
    """What is subtracted from each column before anything is multiplied."""

    x: Float[Array, " p"]
    y: Float[Array, ""]


class Fading(NamedTuple):
    """What the covariance needs of rows that have faded, each by its own factor f."""

    zz: Number  # with f**2 in place of f
    count: Number  # the sum of f
    square: Number  # the sum of f**2


class Units(NamedTuple):
    """The exponents of the powers of two by which a row is divided."""

    weight: Int[Array, ""]  # of the root of the weight; 0 without weights
    x: Int[Array, " p"]
    y: Int[Array, ""]


class Scale(NamedTuple):
    """What double-word moments know of the extremes of their rows. Their sums and their origin are in the units."""

    units: Units
    has_infinity: Bool[Array, ""]
    has_negative_weight: Bool[Array, ""]


class Moments(NamedTuple):
    """The weighted sums of products of the shifted columns Z = [1, X - origin] and y - origin.

    The blocks are held apart, so that responses which share a design share zz, and all that is derived from it.
    """

    zz: Number  # (p+1, p+1)
    zy: Number  # (p+1,)
    yy: Number
    origin: Origin
    nobs: Int[Array, ""]
    noise: Float[Array, ""] | float  # the error of each sum, relative to the norms of its two columns
    log_weight: Float[Array, ""] | None = None  # the sum of the logarithms of the weights
    fading: Fading | None = None
    scale: Scale | None = None


def is_used(plan: Plan, row: Rows) -> Bool[Array, "*rows"]:
    """A row counts if it has no NaN and a weight other than zero.

    With a shared design y has no say: a missing y then spoils its own sums, and that response is fitted again.
    For a derivative a row of weight zero stays, and a row that would spoil its fit goes, so that it spoils no gradient.
    """
    is_known = jnp.isfinite if plan.differentiated else lambda a: a == a
    used = is_known(rounded(row.X)).all(-1)
    if row.present is not None:
        used &= row.present
    if row.weights is not None:
        used &= is_known(row.weights) & (row.weights >= 0 if plan.differentiated else row.weights != 0)
    return used if plan.shared else used & is_known(rounded(row.y))


def weight_of(plan: Plan, row: Rows, used: Array) -> Array | None:
    """With the row's fading, and zero if it is not used. None stands for 1."""
    if row.weights is None:
        return row.fade
    weight = jnp.where(used, row.weights.astype(plan.working), 0)
    return weight if row.fade is None else weight * row.fade


def shifted(row: Rows, origin: Origin, used: Array, exact: bool = False) -> tuple[Number, Number]:
    """The row of Z, and y less its origin; all zero if the row is not used. If exact, they are Pairs."""
    minus, one = pair.exact_minus if exact else pair.minus, used.astype(origin.x.dtype)
    x, y = where(used, minus(row.X, origin.x), 0), where(used, minus(row.y, origin.y), 0)
    return jax.tree.map(prepend, pair.widened(one) if exact else one, x), y


def moved(gram: Number, step: Number) -> Number:
    """The products of columns that begin with the ones, once step is added to each."""
    half = gram + gram[:, :1] * step
    return half + half[:1] * step[:, None]


def stepped(moments: Moments, step: Origin) -> Moments:
    """The sums once step is added to each column. The origin is left as it is."""
    z_step = jax.tree.map(lambda a: prepend(0, a), step.x)
    zy = moments.zy + moments.zz[0] * step.y
    return moments._replace(
        zz=moved(moments.zz, z_step),
        zy=zy + zy[:1] * z_step,
        yy=moments.yy + (moments.zy[0] + zy[0]) * step.y,
        fading=moments.fading and moments.fading._replace(zz=moved(moments.fading.zz, z_step)),
    )


def sampled_origin(plan: Plan, sample: Rows, given: Any) -> Origin:
    """A value of each column's own, which makes a constant column exactly zero. A poor one costs time, not digits."""
    used = jax.vmap(lambda row: is_used(plan, row))(sample)
    preferred = used | ~used.any()
    # The origin is stored as a result, so it must have a value of that type.
    X, y = (rounded(a).astype(plan.dtype).astype(plan.working) for a in (sample.X, sample.y))
    origin = Origin(_middle(jnp.where(preferred[:, None], X, np.nan)), _middle(jnp.where(preferred, y, np.nan)))
    return lax.stop_gradient(origin)


def plain_terms(plan: Plan, row: Rows, origin: Origin) -> dict[str, Any]:
    used = is_used(plan, row)
    z, y = weighted_z, weighted_y = shifted(row, origin, used)
    if (weight := weight_of(plan, row, used)) is not None:
        if row.weights is not None and not plan.differentiated:
            # A negative weight spoils the sums, and the double-word stage names the cause.
            weight = jnp.where(used & (row.weights < 0), np.nan, weight)
        weighted_z, weighted_y = weight * z, weight * y
    products = {
        "zz": Products(weighted_z, z, symmetric=True),
        "zy": Products(z, weighted_y),
        "yy": Total(y * weighted_y),
    }
    return products | counting_terms(plan, row, used, weighted_z, z)


def counting_terms(plan: Plan, row: Rows, used: Array, weighted_z: Number, z: Number) -> dict[str, Any]:
    """The rest of the Moments, in the precision of z."""
    counts = used if row.weights is None else used & (row.weights != 0)
    terms: dict[str, Any] = {"nobs": Total(counts.astype(np.int32))}
    if row.weights is not None:
        log_weight = jnp.log(jnp.where(counts, abs(row.weights.astype(plan.working)), 1))
        terms["log_weight"] = Total(log_weight if row.fade is None else log_weight * row.fade)
    if row.fade is not None:
        plain = jnp.where(counts, row.fade, 0), jnp.ones_like(row.fade)
        fade, one = map(pair.widened, plain) if isinstance(z, Pair) else plain
        zz = Products(weighted_z * row.fade, z, symmetric=True)
        terms["fading"] = Fading(zz, Products(fade, one), Products(fade, fade))
    return terms


def plain_moments(plan: Plan, totals: dict[str, Any], origin: Origin, given: Any = None) -> Moments:
    """From the totals of `plain_terms`."""
    return Moments(origin=origin, noise=plain_noise(plan, totals["nobs"]), **totals)


def plain_noise(plan: Plan, rows: Any) -> Any:
    """An estimate, which the acceptance tests leave room for.

    test_accuracy.py calibrates it on columns of two values, whose rounding errors all lean one way. They reach 1.5
    times this in short sums.
    """
    return jnp.clip(jnp.asarray(rows, plan.working), 32, plan.block_rows) * (float(jnp.finfo(plan.working).eps) / 8)


def _middle(values: Float[Array, "3 *columns"]) -> Float[Array, "*columns"]:
    """The median of three values if all are finite, else one that is, else 0."""
    a, b, c = values[0], values[1], values[2]
    has_a, has_b, has_c = abs(a) < np.inf, abs(b) < np.inf, abs(c) < np.inf
    median = jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))
    return jnp.where(has_a & has_b & has_c, median, jnp.where(has_b, b, jnp.where(has_a, a, jnp.where(has_c, c, 0))))
