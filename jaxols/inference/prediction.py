"""Fitted values at new rows."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxols.core.pair import minus, power_of_two
from jaxols.core.panels import einsum
from jaxols.core.solution import Solution, full_root, has_estimates
from jaxols.inference import classical


@jax.jit
def predict(operands: tuple[Solution, Array]) -> Array:
    solution, X = operands
    Z, defined = shifted_rows(solution, X)
    return jnp.where(defined, above_origin(solution, Z) + solution.origin[..., -1:], math.nan)


@jax.jit
def interval(operands: tuple[Solution, Array, Array | None, Array]) -> Array:
    """For the mean at each row or, given their weights, for new observations."""
    solution, X, weights, alpha = operands
    Z, defined = shifted_rows(solution, X)
    variance = variance_of(solution, Z)
    defined &= variance >= 0
    if weights is not None:
        defined &= weights > 0
        variance += jnp.nan_to_num(classical.sigma(solution, jnp))[..., None] ** 2 / jnp.where(weights > 0, weights, 1)
    error = jnp.where(defined, root_of(variance), math.nan)
    return classical.interval((predict((solution, X)), error, classical.t_df(solution), alpha))


def variance_of(solution: Solution, Z: Array) -> Float[Array, "*batch m"]:
    """The variances of combinations of the shifted coefficients."""
    turned = einsum("...mk,...kj->...mj", Z, classical.scaled_root(solution))
    return (classical.with_meat(turned, solution) * turned).sum(-1)


def root_of(variance: Array) -> Array:
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


@jax.jit
def residuals(operands: tuple[Solution, Array, Array]) -> Array:
    solution, X, y = operands
    Z, defined = shifted_rows(solution, X)
    shifted_y = minus(y, solution.origin[..., -1:].astype(_widest(solution, y)))
    return jnp.where(defined & (y == y), shifted_y - above_origin(solution, Z), math.nan)


def shifted_rows(solution: Solution, X: Array) -> tuple[Float[Array, "*batch m k"], Bool[Array, "*batch m"]]:
    """The rows in the solution's basis, and whether the fit determines a value at each."""
    known = jnp.isfinite(X)
    Z = jnp.where(known, minus(X, solution.origin[..., None, :-1].astype(_widest(solution, X))), 0)
    if solution.coef.shape[-1] > X.shape[-1]:
        Z = jnp.pad(Z, [(0, 0)] * (Z.ndim - 1) + [(1, 0)], constant_values=1)
    good = has_estimates(solution.status)
    # The test costs k times the prediction, so it runs only if some fit has collinear columns.
    operands = jax.lax.stop_gradient((solution, Z))
    in_span = jax.lax.cond(
        (solution.kept.all(-1) | ~good).all(), lambda _, Z: jnp.ones(Z.shape[:-1], bool), _in_span, *operands
    )
    return Z, known.all(-1) & good[..., None] & in_span


def _in_span(solution: Solution, Z: Array) -> Array:
    one_row = jnp.sqrt(solution.nobs.astype(Z.dtype)) * power_of_two(1 - solution.exponent[..., 0], Z.dtype)
    return is_determined(solution, Z, one_row[..., None])


def is_determined(solution: Solution, Z: Array, allowance: Array | float = 0) -> Bool[Array, "*batch m"]:
    """Whether combinations obey the dependencies among the columns as closely as the data did, for their size."""
    coordinates = einsum("...mk,...kj->...mj", Z, full_root(solution))
    kept = solution.kept[..., None, :]
    distance = jnp.sqrt((jnp.where(kept, coordinates, 0) ** 2).sum(-1))
    return jnp.where(kept, 0, abs(coordinates)).max(-1) <= distance + allowance


def above_origin(solution: Solution, Z: Array) -> Array:
    return (Z * solution.shifted_coef[..., None, :]).sum(-1)


def _widest(solution: Solution, x: Array) -> jnp.dtype:
    return (
        jnp.promote_types(solution.coef.dtype, x.dtype)
        if jnp.issubdtype(x.dtype, jnp.floating)
        else solution.coef.dtype
    )
