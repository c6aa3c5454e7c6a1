"""The loss, and how far one fit's coefficients are from its minimum. That is judged from the rows alone.

The distance is one Newton step, which for least squares is the fit of the residuals. They are formed and summed in
double-word arithmetic, so the step keeps its digits however small it is.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxols.core import pair
from jaxols.core.matrices import dot, greatest, nonzero, prepend
from jaxols.core.pair import Pair, power_of_two, times_power_of_two
from jaxols.core.passes import Pass, Products, Total
from jaxols.core.rows import Plan, Rows
from jaxols.moments.double_word import Equilibration, double_word_moments, scaled_row
from jaxols.moments.moments import is_used, weight_of
from jaxols.solve.cholesky import cholesky, regress
from jaxols.solve.equations import Equations, Squares
from jaxols.solve.errors import promise
from jaxols.solve.least_squares import penalised, raw_coef
from jaxols.solve.stages import penalty_in_units


class Candidate(NamedTuple):
    """Coefficients of the loss with this penalty."""

    coef: Float[Array, "*#batch k"]
    ridge: Float[Array, "*#batch"] | None


class Verification(NamedTuple):
    """What `verify` found for each fit."""

    ok: Bool[Array, "*batch"]
    """The gradient is zero up to rounding, and the digits reach what `Status.OK` promises."""
    gradient: Float[Array, "*batch k"]
    """`jax.grad` of `loss` at the coefficients."""
    digits: Float[Array, "*batch"]
    """The correct digits of the coefficients, estimated from a Newton step."""


def row_loss(plan: Plan, row: Rows, coef: Float[Array, " k"]) -> Float[Array, ""]:
    """A row of weight zero stays in if it is finite, for the derivative by its weight."""
    used = is_used(plan._replace(differentiated=False), row) | is_used(plan._replace(differentiated=True), row)
    X, y = (jnp.where(used, pair.rounded(a).astype(plan.working), 0) for a in (row.X, row.y))
    fitted = coef[0] + dot(X, coef[1:]) if plan.intercept else dot(X, coef)
    square, weight = jnp.where(used, y - fitted, 0) ** 2, weight_of(plan, row, used)
    return square if weight is None else weight * square


def penalty_loss(plan: Plan, coef: Float[Array, " k"], ridge: Array | None) -> Float[Array, ""]:
    slopes = coef[plan.intercept :]
    return jnp.zeros((), coef.dtype) if ridge is None else ridge.astype(coef.dtype) * dot(slopes, slopes)


def _total_loss(plan: Plan, total: Array, coef: Array, candidate: Candidate) -> Array:
    return (total + penalty_loss(plan, coef, candidate.ridge)).astype(plan.dtype)


LOSS = Pass(
    lambda plan, sample, candidate: candidate.coef.astype(plan.working),
    lambda plan, row, coef: Total(row_loss(plan, row, coef)),
    _total_loss,
)


class _Start(NamedTuple):
    found: Equilibration
    coef: Float[Array, " k"]
    scaled: Float[Array, " p+1"]  # on [1, X], in the units
    shifted: Pair  # on Z, in the units


def _start(plan: Plan, sample: Rows, given: tuple[Equilibration, Candidate]) -> _Start:
    found, coef = lax.stop_gradient(given[0]), given[1].coef.astype(plan.working)
    origin, scale = found
    units, fixed = scale.units, lax.stop_gradient(coef)
    scaled = times_power_of_two(fixed if plan.intercept else prepend(0, fixed), prepend(0, units.x) - units.y)
    x_origin, y_origin = map(times_power_of_two, origin, (-units.x, -units.y))
    level = dot(pair.widened(prepend(1, x_origin)), scaled) - y_origin
    return _Start(found, coef, scaled, jax.tree.map(prepend, level, pair.widened(scaled[1:])))


def _terms(plan: Plan, row: Rows, start: _Start) -> dict[str, Any]:
    used, (origin, scale) = is_used(plan, row), start.found
    z, y = scaled_row(plan, lax.stop_gradient(row), origin, scale.units, used)
    residual = y - dot(z, start.shifted)
    return {
        "of_residuals": {
            "zz": Products(z, z, symmetric=True),
            "zy": Products(z, residual),
            "yy": Products(residual, residual),
            "nobs": Total(used.astype(np.int32)),
        },
        "y_square": Total(y.hi**2),
        "y_total": Total(y.hi * z.hi[0]),
        "gradient": Total(jax.grad(row_loss, 2)(plan, row, start.coef)),
    }


def _judge(coarse: type, plan: Plan, totals: Any, start: _Start, given: tuple[Any, Candidate]) -> Verification:
    units, ridge, own = start.found.scale.units, given[1].ridge, slice(0 if plan.intercept else 1, None)
    gradient = totals["gradient"] + jax.grad(penalty_loss, 1)(plan, start.coef, ridge)
    moments = double_word_moments(plan, totals["of_residuals"], start.found)
    equations = Equations.of(moments._replace(origin=moments.origin._replace(y=jnp.zeros_like(moments.origin.y))), plan)
    coef, x_unit = start.scaled[own], prepend(0, units.x)[own]
    penalty = penalty_in_units(lax.stop_gradient(ridge), moments, plan)
    slope = equations.cross if penalty is None else equations.cross - pair.two_product(penalty, coef)
    factor = cholesky(penalised(equations.gram, penalty), equations.slack[equations.own])
    step = abs(raw_coef(regress(factor, slope, equations.yy)[0], equations.origin))

    # As OK's promise has it: slopes against the greatest of them or y's spread, the rest against the greatest term.
    x, y = equations.x, Squares.of(totals["y_square"], totals["y_total"], moments.zz.hi[0, 0], moments.origin.y)
    size, spread, y_size, y_spread = map(jnp.sqrt, (x.raw[own], x.centred[own], y.raw, y.centred))
    eps, terms = float(jnp.finfo(coarse).eps), abs(coef) * size
    largest = jnp.maximum(greatest(terms), y_size)
    widest = jnp.maximum(jnp.maximum(greatest(abs(coef) * spread), y_spread), eps * largest)
    widest = jnp.where(y_spread > 0, widest, largest)
    error = jnp.maximum(greatest(step * spread) / nonzero(widest), greatest(step * size) / nonzero(largest))
    _, has_infinity, has_negative_weight = start.found.scale
    error = jnp.where(has_infinity | has_negative_weight | (moments.nobs == 0) | (terms != terms).any(), np.nan, error)
    digits = jnp.where(error == error, -jnp.log(jnp.clip(error, eps / 2, 1)) / math.log(10), 0)

    # The gradient from autodiff, in the same units. Where it overflows, the exact one stands in.
    in_units = times_power_of_two(gradient, -units.weight - x_unit) * power_of_two(
        -units.weight - units.y, plan.working
    )
    in_units = jnp.where(jnp.isfinite(in_units), in_units / 2, slope.hi)
    rounding = 64 * (len(coef) + jnp.sqrt(moments.nobs.astype(plan.working))) * eps * size * (terms.sum() + y_size)
    ok = (abs(in_units) <= rounding).all() & (error <= promise(coarse)[0])
    return Verification(ok, gradient.astype(plan.dtype), lax.stop_gradient(abs(digits)).astype(plan.dtype))


CHECKS: dict[type, Pass] = {
    coarse: Pass(_start, _terms, functools.partial(_judge, coarse)) for coarse in (np.float32, np.float64)
}
"""By the standards of each type."""
