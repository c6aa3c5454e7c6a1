"""Tests of linear hypotheses about the coefficients."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxols.core.matrices import einsum
from jaxols.inference import classical, prediction
from jaxols.inference.distributions import f_tail, t_two_sided
from jaxols.solve.solution import Solution, full_meat, full_root, has_estimates, rounding


class TTest(NamedTuple):
    """The test of one contrast, for each fit."""

    estimate: Float[Array, "*batch"]
    stderr: Float[Array, "*batch"]
    statistic: Float[Array, "*batch"]
    pvalue: Float[Array, "*batch"]
    df: Float[Array, "*batch"]


class WaldTest(NamedTuple):
    """The joint test of several contrasts, for each fit. The statistic is F: Wald's chi-squared over df_num."""

    statistic: Float[Array, "*batch"]
    pvalue: Float[Array, "*batch"]
    df_num: Float[Array, "*batch"]
    df_denom: Float[Array, "*batch"]


@jax.jit
def t_test(operands: tuple[Solution, Array, Array]) -> TTest:
    solution, contrast, value = operands
    Z, estimate, defined = _estimates(solution, contrast[..., None, :])
    variance, df = prediction.variance_of(solution, Z)[..., 0], classical.t_df(solution)
    estimate = jnp.where(defined, estimate, math.nan)[..., 0]
    stderr = jnp.where(defined[..., 0] & (variance >= 0) & (df > 0), prediction.root_of(variance), math.nan)
    is_rounding = _is_rounding(solution, Z, (estimate - value)[..., None])[..., 0]
    statistic = classical.ratio(estimate - value, jnp.where(is_rounding, math.nan, stderr))
    return TTest(*jnp.broadcast_arrays(estimate, stderr, statistic, t_two_sided(statistic, df), df))


@jax.jit
def wald_test(operands: tuple[Solution, Array, Array]) -> WaldTest:
    solution, contrasts, values = operands
    Z, estimates, defined = _estimates(solution, contrasts)
    return _wald(solution, Z, estimates - values, jnp.ones_like(defined), defined.all(-1))


@jax.jit
def robust_fstat(operands: tuple[Solution]) -> Array:
    """The Wald test that all slopes are zero; NaN if the constant is among the user's own columns."""
    (solution,) = operands
    k, p = solution.coef.shape[-1], solution.x_origin.shape[-1]
    if p == 0:
        return jnp.full_like(solution.r2, math.nan)
    slopes = jnp.broadcast_to(np.eye(k, dtype=solution.coef.dtype)[k - p :], (*solution.r2.shape, p, k))
    defined = has_estimates(solution.status) & (solution.centred == (k > p))
    return _wald(solution, slopes, solution.shifted_coef[..., k - p :], solution.kept[..., k - p :], defined).statistic


def _estimates(solution: Solution, contrasts: Array) -> tuple[Array, Array, Bool[Array, "*batch q"]]:
    """Contrasts of coef as contrasts of shifted_coef, their values, and whether the data determine them."""
    Z, level = contrasts.astype(solution.coef.dtype), jnp.zeros((), solution.coef.dtype)
    if solution.coef.shape != solution.x_origin.shape:
        origin = jnp.pad(solution.x_origin, [(0, 0)] * solution.r2.ndim + [(1, 0)])
        Z, level = Z - Z[..., :1] * origin[..., None, :], Z[..., 0] * solution.y_origin[..., None]
    Z = jnp.broadcast_to(Z, np.broadcast_shapes(Z.shape, (*solution.r2.shape, 1, 1)))
    defined = has_estimates(solution.status)[..., None] & prediction.is_determined(
        *jax.lax.stop_gradient((solution, Z))
    )
    return Z, einsum("...qk,...k->...q", Z, solution.shifted_coef) + level, defined


def _is_rounding(solution: Solution, Z: Array, misses: Float[Array, "*batch q"]) -> Bool[Array, "*batch q"]:
    """Whether both a contrast's miss and the residuals are zero up to rounding, so that its statistic is 0/0."""
    root, norm = jnp.where(solution.kept[..., None, :], full_root(solution.root), 0), rounding(solution)[..., None]
    turned = einsum("...qk,...kj->...qj", Z, root) * norm[..., None]
    return solution.is_exact[..., None] & (misses**2 <= (turned**2).sum(-1))


def _wald(solution: Solution, Z: Array, misses: Array, counts: Bool[Array, "*batch q"], defined: Array) -> WaldTest:
    """misses' V^-1 misses, by making the contrasts uncorrelated one after another. V itself is never formed."""
    defined &= ~(_is_rounding(solution, Z, misses) | ~counts).all(-1)
    rows = einsum("...qk,...kj->...qj", Z, classical.scaled_root(solution))
    rows, misses = jnp.broadcast_arrays(rows, misses[..., None])
    meat, q, df = full_meat(solution), Z.shape[-2], classical.t_df(solution)
    scale = abs((meat * np.eye(meat.shape[-1], dtype=meat.dtype)).sum(-1))  # its diagonal
    size = einsum("...qj,...j->...q", rows**2, scale)

    def eliminate(state: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        rows, misses = state
        products = einsum("...qj,...j->...q", rows, einsum("...jl,...l->...j", meat, rows[..., i, :]))
        # A robust meat of too low a rank leaves only rounding here.
        floor = 64 * jnp.finfo(rows.dtype).eps
        own = einsum("...j,...j->...", rows[..., i, :] ** 2, scale)
        is_positive = (products[..., i] > floor * own) & (own > floor**2 * size[..., i])
        inverse = jnp.where(is_positive & counts[..., i], 1 / jnp.where(is_positive, products[..., i], 1), 0)
        factors = products * inverse[..., None]
        state = rows - factors[..., None] * rows[..., i, None, :], misses - factors * misses[..., i, None]
        return state, (misses[..., i] ** 2 * inverse, is_positive | ~counts[..., i])

    terms, fine = jax.lax.scan(eliminate, (rows, misses[..., 0]), jnp.arange(q))[1]
    count = counts.sum(-1).astype(df.dtype)
    statistic = jnp.where(
        defined & fine.all(0) & (df > 0) & (count > 0), terms.sum(0) / jnp.maximum(count, 1), math.nan
    )
    return WaldTest(*jnp.broadcast_arrays(statistic, f_tail(statistic, count, df, q), count, df))
