"""Diagnostics of fitted regressions, which read the rows again."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaincc
from jaxtyping import Float

from jaxols.core.matrices import nonzero
from jaxols.core.rows import Plan, Problem, Rows
from jaxols.derivatives import implicit
from jaxols.derivatives.design import Design
from jaxols.inference import classical
from jaxols.inference.sandwich import least_residual_share
from jaxols.result import Fit
from jaxols.solve.solution import Solution, has_estimates, residual_df


class BreuschPagan(NamedTuple):
    """Koenker's form of the test: nobs times the R squared of the squared residuals on a constant and X."""

    statistic: Float[Array, "*batch"]
    pvalue: Float[Array, "*batch"]
    df: Float[Array, "*batch"]


def diagnose(fit: Fit, X: Any, y: Any, *, weights: Any = None) -> Diagnostics:
    """The diagnostics of a fit, given the data that it was made from. Each is computed when it is read.

    Examples:
        >>> import jaxols
        >>> x, y = [0, 1, 2, 5], [0, 1, 1, 3]
        >>> diagnose(jaxols.fit(x, y), x, y).leverage.round(2)
        array([0.54, 0.32, 0.25, 0.89])
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be a jaxols.Fit, not {type(fit).__name__}.")
    fit._require_full("diagnose")
    return Diagnostics(fit, fit._own_rows(X, y, weights))


class _Influence(NamedTuple):
    """What the diagnostics of single rows share. All is finite, so that gradients are."""

    design: Design
    residual: Array
    leverage: Array
    rest: Array  # 1 - leverage, or 1 where that leaves nothing
    is_free: Array  # whether the row is used, and not fitted exactly whatever its y

    @classmethod
    def of(cls, solution: Solution, rows: Rows) -> _Influence:
        design = Design.of(solution, rows)
        leverage = design.weight * (design.orthonormal() ** 2).sum(-1)
        has_rest = 1 - leverage >= least_residual_share(leverage.dtype)
        return cls(
            design, design.residuals(), leverage, jnp.where(has_rest, 1 - leverage, 1), has_rest & (design.weight > 0)
        )

    def whitened(self, solution: Solution) -> Array:
        """The residuals times the roots of their weights, scaled to a norm of 1."""
        weight = self.design.weight
        return (
            jnp.where(weight > 0, jnp.sqrt(nonzero(weight)), 0)
            * self.residual
            / nonzero(solution.residual_norm)[..., None]
        )


def _diagnostic(formula: Callable[[Solution, Rows], Any]) -> Any:
    compiled = jax.jit(lambda operands: formula(*operands))

    @functools.wraps(formula)
    def read(self: Diagnostics) -> Any:
        X, y, weights = self._rows
        return self._fit._on_rows(
            lambda operands: compiled((operands[0], Rows(*operands[1:]))), X=(X, 2), y=(y, 1), weights=(weights, 1)
        )

    return property(read)


def _leverage(solution: Solution, rows: Rows) -> Array:
    """The diagonal of the hat matrix, (..., n)."""
    influence = _Influence.of(solution, rows)
    return jnp.where(influence.design.weight > 0, influence.leverage, math.nan)


def _loo_residuals(solution: Solution, rows: Rows) -> Array:
    """Each y less its prediction from a fit without its row, (..., n)."""
    influence = _Influence.of(solution, rows)
    return jnp.where(influence.is_free, influence.residual / influence.rest, math.nan)


def _loo_loss(solution: Solution, rows: Rows) -> Array:
    """The weighted sum of the squared leave-one-out residuals (PRESS)."""
    influence = _Influence.of(solution, rows)
    weight = influence.design.weight
    defined = has_estimates(solution.status) & (influence.is_free | (weight == 0)).all(-1)
    return jnp.where(defined, (weight * (influence.residual / influence.rest) ** 2).sum(-1), math.nan)


def _standardized(solution: Solution, rows: Rows) -> tuple[_Influence, Array, Array, Array]:
    influence, df = _Influence.of(solution, rows), residual_df(solution)[..., None]
    defined = influence.is_free & (df > 0) & (solution.residual_norm > 0)[..., None]
    return influence, influence.whitened(solution) * jnp.sqrt(nonzero(df) / influence.rest), defined, df


def _standardized_residuals(solution: Solution, rows: Rows) -> Array:
    """Residuals over their standard errors, (..., n): the internally studentised ones."""
    _, value, defined, _ = _standardized(solution, rows)
    return jnp.where(defined, value, math.nan)


def _studentized_residuals(solution: Solution, rows: Rows) -> Array:
    """The same with sigma from a fit without the row, (..., n): the externally studentised ones."""
    _, value, defined, df = _standardized(solution, rows)
    value = jnp.where(
        df > value**2, value * jnp.sqrt(nonzero(df - 1) / nonzero(df - value**2)), jnp.copysign(math.inf, value)
    )
    return jnp.where(defined & (df > 1), value, math.nan)


def _cooks_distance(solution: Solution, rows: Rows) -> Array:
    """How far leaving out each row moves the fitted values, (..., n)."""
    influence, value, defined, _ = _standardized(solution, rows)
    distance = value**2 * influence.leverage / (influence.rest * nonzero(classical.parameters(solution))[..., None])
    return jnp.where(defined, distance, math.nan)


def _vif(solution: Solution, rows: Rows) -> Array:
    """The variance inflation factor of each column of X, (..., p). It is inf for a collinear column."""
    design, p = Design.of(solution, rows), rows.shape[2]
    slopes = slice(solution.coef.shape[-1] - p, None)
    X, weight = design.Z[..., slopes], design.weight[..., None]
    mean = (weight * X).sum(-2, keepdims=True) / nonzero(weight.sum(-2, keepdims=True))
    centred = jnp.where(design.known[..., None], X - solution.centred[..., None, None] * mean, 0)
    vif = (weight * centred**2).sum(-2) * (design.root[..., slopes, :] ** 2).sum(-1)
    vif = jnp.where(jnp.isnan(solution.coef[..., slopes]), math.inf, vif)
    return jnp.where(
        has_estimates(solution.status)[..., None] & (vif > 0.5 * (solution.effective_df is None)), vif, math.nan
    )


def _durbin_watson(solution: Solution, rows: Rows) -> Array:
    """Near 2 if neighbouring residuals are uncorrelated. The rows on either side of a gap are neighbours."""
    influence = _Influence.of(solution, rows)
    e, used = influence.whitened(solution), influence.design.weight > 0
    latest = lax.cummax(jnp.where(used, jnp.arange(e.shape[-1]), -1), e.ndim - 1)[..., :-1]
    steps = jnp.where(used[..., 1:] & (latest >= 0), e[..., 1:] - jnp.take_along_axis(e, jnp.maximum(latest, 0), -1), 0)
    return jnp.where(solution.residual_norm > 0, (steps**2).sum(-1), math.nan)


def _breusch_pagan(solution: Solution, rows: Rows) -> BreuschPagan:
    """The test of whether the variance of the residuals changes with X."""
    influence = _Influence.of(solution, rows)
    squares = jnp.where(influence.design.weight > 0, influence.whitened(solution) ** 2, math.nan)
    second = implicit.solve(Problem(Rows(rows.X, squares)), Plan.of(True, squares.dtype, rows.X.dtype))
    df = jnp.maximum(second.rank - 1, 0).astype(squares.dtype)
    defined = (df > 0) & ~jnp.isnan(second.r2)
    statistic = jnp.where(defined, second.nobs * jnp.maximum(second.r2, 0), 1)
    pvalue = gammaincc(nonzero(df) / 2, statistic / 2)
    return BreuschPagan(jnp.where(defined, statistic, math.nan), jnp.where(defined, pvalue, math.nan), df)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Diagnostics:
    """What `diagnose` returns. Rows that the fit left out are NaN, and so is what a leverage of 1 leaves undefined."""

    _fit: Fit
    _rows: Rows

    leverage = _diagnostic(_leverage)
    standardized_residuals = _diagnostic(_standardized_residuals)
    studentized_residuals = _diagnostic(_studentized_residuals)
    cooks_distance = _diagnostic(_cooks_distance)
    loo_residuals = _diagnostic(_loo_residuals)
    loo_loss = _diagnostic(_loo_loss)
    vif = _diagnostic(_vif)
    durbin_watson = _diagnostic(_durbin_watson)
    breusch_pagan = _diagnostic(_breusch_pagan)

    def __repr__(self) -> str:
        names = (name for name, member in vars(Diagnostics).items() if isinstance(member, property))
        return f"Diagnostics(shape={self._fit.shape}: {', '.join(names)})"
