"""Diagnostics of fitted regressions, which read the rows again."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jaxtyping import Float

from jaxols.arrays import inputs
from jaxols.backends import dispatch
from jaxols.core.backend import Backend, Batch, Job
from jaxols.core.matrices import diagonal, nonzero
from jaxols.core.passes import Pass
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives.design import Design
from jaxols.estimators import batched
from jaxols.inference import classical
from jaxols.inference.multiple import running
from jaxols.inference.sandwich import Bread, least_residual_share
from jaxols.moments.moments import Origin, plain_terms
from jaxols.result import Fit
from jaxols.solve.solution import Solution, has_estimates, residual_df, rounding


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
    rows = fit._own_rows(X, y, weights)  # copied, since the caller may use those arrays again
    return Diagnostics(fit, jax.tree.map(lambda a: a if isinstance(a, jax.Array) else copy.deepcopy(a), rows))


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


def _of_each_row(formula: Callable[[Solution, Rows], Any]) -> Callable[[Diagnostics], Any]:
    compiled = jax.jit(lambda operands: formula(operands[0], Rows(*operands[1:])))

    @functools.wraps(formula)
    def read(self: Diagnostics) -> Any:
        X, y, weights = self._rows[:3]
        return self._fit._of_rows(compiled, self._fit._solution, X=X, y=y, weights=weights)

    return read


def _leverage(solution: Solution, rows: Rows) -> Array:
    """The diagonal of the hat matrix, (..., n)."""
    influence = _Influence.of(solution, rows)
    return jnp.where(influence.design.weight > 0, influence.leverage, math.nan)


def _loo_residuals(solution: Solution, rows: Rows) -> Array:
    """Each y less its prediction from a fit without its row, (..., n)."""
    influence = _Influence.of(solution, rows)
    return jnp.where(influence.is_free, influence.residual / influence.rest, math.nan)


@_of_each_row
def _loo_squares(solution: Solution, rows: Rows) -> tuple[Array, Array]:
    """Weighted; and whether each is defined."""
    influence = _Influence.of(solution, rows)
    weight, good = influence.design.weight, has_estimates(solution.status)[..., None]
    return weight * (influence.residual / influence.rest) ** 2, good & (influence.is_free | (weight == 0))


@_of_each_row
def _whitened(solution: Solution, rows: Rows) -> tuple[Array, Array]:
    """And whether each row is used. None is if the residuals are only rounding."""
    influence = _Influence.of(solution, rows)
    has_residuals = (solution.residual_norm > rounding(solution))[..., None]
    return influence.whitened(solution), has_residuals & (influence.design.weight > 0)


def _standardized(solution: Solution, rows: Rows) -> tuple[_Influence, Array, Array, Array]:
    influence, df = _Influence.of(solution, rows), residual_df(solution)[..., None]
    defined = influence.is_free & (df > 0) & (solution.residual_norm > rounding(solution))[..., None]
    return influence, influence.whitened(solution) * jnp.sqrt(nonzero(df) / influence.rest), defined, df


def _standardized_residuals(solution: Solution, rows: Rows) -> Array:
    """Residuals over their standard errors, (..., n): the internally studentised ones."""
    _, value, defined, _ = _standardized(solution, rows)
    return jnp.where(defined, value, math.nan)


def _studentized_residuals(solution: Solution, rows: Rows) -> Array:
    """The same with sigma from a fit without the row, (..., n): the externally studentised ones."""
    _, value, defined, df = _standardized(solution, rows)
    value = jnp.where(
        df > value**2,
        value * jnp.sqrt(nonzero(df - 1) / nonzero(df - value**2)),
        jnp.where(value < 0, -math.inf, math.inf),
    )
    return jnp.where(defined & (df > 1), value, math.nan)


def _cooks_distance(solution: Solution, rows: Rows) -> Array:
    """How far leaving out each row moves the fitted values, (..., n)."""
    influence, value, defined, _ = _standardized(solution, rows)
    distance = value**2 * influence.leverage / (influence.rest * nonzero(classical.parameters(solution))[..., None])
    return jnp.where(defined, distance, math.nan)


def _vif(plan: Plan, totals: dict[str, Any], origin: Origin, solution: Solution) -> Array:
    zz, slopes = totals["zz"], slice(int(plan.intercept), None)
    squares = diagonal(zz) - solution.centred * zz[0] ** 2 / nonzero(zz[0, 0])
    vif = (squares[1:] * (Bread.of(plan, solution).root[slopes] ** 2).sum(1)).astype(plan.dtype)
    vif = jnp.where(jnp.isnan(solution.coef[slopes]), math.inf, vif)
    return jnp.where(has_estimates(solution.status) & (vif > 0.5 * (solution.effective_df is None)), vif, math.nan)


_VIF = Pass(lambda plan, sample, solution: Bread.of(plan, solution).origin, plain_terms, _vif)


def _vif_job(backend: Backend, plan: Plan, operands: tuple[Rows, Solution], ndim: int) -> Array:
    return backend.run(_VIF, backend.working(plan), *operands, Batch.of(operands, ndim, operands[0].shape[2]))


@contextlib.contextmanager
def _computing(array: Array) -> Iterator[Any]:
    """Gives NumPy or jax.numpy, as the array's kind is."""
    with inputs.Scope(array.dtype, traced=inputs.is_traced(array)), np.errstate(all="ignore"):
        yield np if inputs.on_host(array) else jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Diagnostics:
    """What `diagnose` returns. Rows that the fit left out are NaN, and so is what a leverage of 1 leaves undefined."""

    _fit: Fit
    _rows: Rows

    leverage = property(_of_each_row(_leverage))
    standardized_residuals = property(_of_each_row(_standardized_residuals))
    studentized_residuals = property(_of_each_row(_studentized_residuals))
    cooks_distance = property(_of_each_row(_cooks_distance))
    loo_residuals = property(_of_each_row(_loo_residuals))

    @property
    def loo_loss(self) -> Float[Array, "*batch"]:
        """The weighted sum of the squared leave-one-out residuals (PRESS)."""
        squares, defined = _loo_squares(self)
        with _computing(squares) as xp:
            return xp.where(defined.all(-1), squares.sum(-1), math.nan)[()]

    @property
    def vif(self) -> Float[Array, "*batch p"]:
        """The variance inflation factor of each column of X, (..., p). It is inf for a collinear column."""
        X, y, weights = self._rows[:3]
        arrays = {"X": (X, 2), "y": (y, 1), "weights": (weights, 1)}
        (solution,), rows, ndim, dtype = self._fit._beside((self._fit._solution,), arrays)
        job = Job(_vif_job, Plan.of(self._fit.intercept, dtype))
        return dispatch.run_in_line(job, (inputs.with_a_row(Rows(*rows), dtype), solution), ndim, dtype)

    @property
    def durbin_watson(self) -> Float[Array, "*batch"]:
        """Near 2 if neighbouring residuals are uncorrelated. The rows on either side of a gap are neighbours."""
        e, used = _whitened(self)
        with _computing(e) as xp:
            latest = running(xp, "max", xp.where(used, xp.arange(e.shape[-1]), -1))[..., :-1]
            steps = e[..., 1:] - xp.take_along_axis(e, xp.maximum(latest, 0), -1)
            total = (xp.where(used[..., 1:] & (latest >= 0), steps, 0) ** 2).sum(-1)
            return xp.where(used.any(-1), total, math.nan)[()]

    @property
    def breusch_pagan(self) -> BreuschPagan:
        """The test of whether the variance of the residuals changes with X."""
        e, used = _whitened(self)
        with _computing(e) as xp:
            second = batched.fit(self._rows.X, xp.where(used, e**2, math.nan))
            df, r2 = xp.maximum(second.rank - 1, 0).astype(e.dtype), second.r2.astype(e.dtype)
            defined = (df > 0) & ~xp.isnan(r2)
            statistic = xp.where(defined, second.nobs.astype(e.dtype) * xp.maximum(r2, 0), 1)
            pvalue = (scipy if xp is np else jax.scipy).special.gammaincc(xp.maximum(df, 1) / 2, statistic / 2)
            statistic, pvalue = (xp.where(defined, a, math.nan)[()] for a in (statistic, pvalue))
            return BreuschPagan(statistic, pvalue, df)

    def __repr__(self) -> str:
        names = (name for name, member in vars(Diagnostics).items() if isinstance(member, property))
        return f"Diagnostics(shape={self._fit.shape}: {', '.join(names)})"
