"""Statistics that follow from a Solution. Those that take xp run in NumPy or in JAX.

Each guards the input of a step that could fail, so that an undefined value never spoils a gradient.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxols.core.matrices import einsum
from jaxols.inference.distributions import t_critical, t_two_sided
from jaxols.solve.solution import Solution, full_meat, full_root, has_estimates, recentred, residual_df, sample_size


def rss(solution: Solution, xp: Any) -> Array:
    return xp.where(has_estimates(solution.status), solution.residual_norm**2, math.nan)


def sigma(solution: Solution, xp: Any) -> Array:
    df = residual_df(solution)
    return xp.where(df > 0, solution.residual_norm / xp.sqrt(xp.where(df > 0, df, 1)), math.nan)


def adj_r2(solution: Solution, xp: Any) -> Array:
    df, df_total = residual_df(solution), sample_size(solution) - solution.centred
    return xp.where(df > 0, 1 - df_total / xp.where(df > 0, df, 1) * (1 - solution.r2), math.nan)


def fstat(solution: Solution, xp: Any) -> Array:
    df, df_model = residual_df(solution), parameters(solution) - solution.centred
    defined = (df > 0) & (df_model > 0) & (solution.total_norm > 0)
    exact = solution.residual_norm == 0
    explained = (solution.total_norm / xp.where(exact, 1, solution.residual_norm)) ** 2 - 1
    value = xp.where(exact, math.inf, xp.maximum(explained, 0) * df / xp.where(defined, df_model, 1))
    return xp.where(defined, value, math.nan)


def unknown(solution: Solution, xp: Any) -> Array:
    return xp.full_like(solution.r2, math.nan)


def loglik(solution: Solution, xp: Any) -> Array:
    n, exact = xp.maximum(sample_size(solution), 1), solution.residual_norm == 0
    value = -n * (xp.log(xp.where(exact, 1, solution.residual_norm)) + (xp.log(2 * math.pi / n) + 1) / 2)
    value = value if solution.log_weight is None else value + solution.log_weight / 2
    return xp.where(has_estimates(solution.status), xp.where(exact, math.inf, value), math.nan)


def aic(solution: Solution, xp: Any) -> Array:
    return 2 * (parameters(solution) - loglik(solution, xp))


def bic(solution: Solution, xp: Any) -> Array:
    return xp.log(xp.maximum(sample_size(solution), 1)) * parameters(solution) - 2 * loglik(solution, xp)


def tvalue(solution: Solution, xp: Any) -> Array:
    return ratio(solution.coef, xp.where(solution.is_rounding, math.nan, solution.stderr), xp)


def ratio(estimate: Array, error: Array, xp: Any = jnp) -> Array:
    """estimate / error, with a zero gradient wherever that is not finite."""
    if xp is not jnp:
        return estimate / error
    fine = jnp.isfinite(estimate) & (error > 0)
    return jnp.where(
        fine, jnp.where(fine, estimate, 0) / jnp.where(fine, error, 1), jax.lax.stop_gradient(estimate / error)
    )


def t_df(solution: Solution, xp: Any = jnp) -> Array:
    """The degrees of freedom of t statistics."""
    return residual_df(solution) if solution.test_df is None else solution.test_df


@jax.jit
def pvalue(operands: tuple[Array, Array]) -> Array:
    return t_two_sided(*operands)


@jax.jit
def critical(operands: tuple[Array, Array]) -> Array:
    """0 where there are no degrees of freedom."""
    df, alpha = operands
    return jnp.where(df > 0, t_critical(alpha, jnp.where(df > 0, df, 1)), 0)


def ends(estimate: Array, error: Array, t: Array, xp: Any = jnp) -> Array:
    """Of intervals, along a new last axis. The critical value t lacks the estimates' own last one."""
    defined = ~xp.isnan(error) & (t[..., None] > 0)
    half = t[..., None] * xp.where(defined, error, 0)
    return xp.where(defined[..., None], xp.stack([estimate - half, estimate + half], -1), math.nan)


@jax.jit
def covariance(operands: tuple[Solution]) -> Array:
    (solution,) = operands
    defined = ~jnp.isnan(solution.stderr)
    root = recentred(scaled_root(solution), -solution.x_origin)
    cov = einsum("...ij,...kj->...ik", with_meat(root, solution), root)
    return jnp.where(defined[..., None] & defined[..., None, :], cov, math.nan)


def scaled_root(solution: Solution) -> Array:
    """sigma times the kept columns of root; 0 where there is no sigma."""
    spread = jnp.nan_to_num(sigma(solution, jnp))
    return jnp.where(solution.kept[..., None, :], full_root(solution.root), 0) * spread[..., None, None]


def with_meat(rows: Array, solution: Solution) -> Array:
    return rows if solution.meat is None else einsum("...ij,...jk->...ik", rows, full_meat(solution))


def parameters(solution: Solution) -> Array:
    """The rank, or what a penalty leaves of it."""
    return sample_size(solution) - residual_df(solution)
