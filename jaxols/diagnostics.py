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
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxols.arrays import inputs
from jaxols.backends import dispatch
from jaxols.core.backend import Backend, Batch, Job
from jaxols.core.matrices import diagonal, nonzero
from jaxols.core.passes import Pass
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives.design import Design
from jaxols.estimators import batched
from jaxols.inference import classical
from jaxols.inference.influence import Influence
from jaxols.inference.multiple import running
from jaxols.inference.sandwich import Bread, least_residual_share
from jaxols.jobs import rereading
from jaxols.moments.moments import Origin, plain_terms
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
    rows = fit._own_rows(X, y, weights)  # copied, since the caller may use those arrays again
    rows = jax.tree.map(lambda a: a if isinstance(a, jax.Array) else copy.deepcopy(a), rows)
    return Diagnostics(fit, rows, _sharp(fit, rows))


Sharp = tuple[Influence, Bool[Array, "*batch n"]] | None
"""In double-word arithmetic, and the rows for which that is given."""


def _sharp(fit: Fit, rows: Rows) -> Sharp:
    """Rows that fade cannot be summed again, since only the fit knows by how much."""
    if fit._solution.effective_nobs is not None or 0 in rows.y.shape or fit.status.size == 0:
        return None
    solution, rows, ndim, dtype = _operands(fit, rows)
    fixed = jax.tree.map(lambda a: lax.stop_gradient(a) if inputs.is_traced(a) else a, (rows, solution))
    wanted = dispatch.run(Job(rereading.wants_sharp_influence, solution.plan()), fixed, ndim, dtype, rows)
    if not inputs.is_traced(wanted) and not wanted.any():
        return None
    return dispatch.run(Job(rereading.sharp_influence, solution.plan()), (*fixed, wanted), ndim, dtype, rows)


def _operands(fit: Fit, rows: Rows) -> tuple[Solution, Rows, int, np.dtype]:
    """With equally many batch axes; their number; and the type to compute in."""
    arrays = {"X": (rows.X, 2), "y": (rows.y, 1), "weights": (rows.weights, 1)}
    (solution,), aligned, ndim, dtype = fit._beside((fit._solution,), arrays)
    return solution, Rows(*aligned), ndim, dtype


class _Rows(NamedTuple):
    """What the diagnostics of single rows share. All is finite, so that gradients are."""

    solution: Solution
    weight: Array
    influence: Influence  # its rest is 1 where the leverage leaves nothing
    whitened: Array  # the residuals times the roots of their weights, scaled to a norm of 1
    is_free: Array  # whether the row is used, and not fitted exactly whatever its y

    @classmethod
    def of(cls, solution: Solution, rows: Rows, sharp: Sharp) -> _Rows:
        def sharpened(name: str, plain: Array) -> Array:
            """With the derivative of the plain value."""
            if sharp is None:
                return plain
            return jnp.where(sharp[1], getattr(sharp[0], name) + (plain - lax.stop_gradient(plain)), plain)

        design = Design.of(solution, rows)
        weight, leverage = design.weight, design.weight * (design.orthonormal() ** 2).sum(-1)
        residual, rest = sharpened("residual", design.residuals()), sharpened("rest", 1 - leverage)
        has_rest = rest >= least_residual_share(leverage.dtype)
        rest, root = jnp.where(has_rest, rest, 1), jnp.where(weight > 0, jnp.sqrt(nonzero(weight)), 0)
        whitened = root * residual / nonzero(solution.residual_norm)[..., None]
        others = sharpened("others", 1 - whitened**2 / rest)
        influence = Influence(residual, sharpened("leverage", leverage), rest, others)
        return cls(solution, weight, influence, whitened, has_rest & (weight > 0))

    @property
    def df(self) -> Array:
        return residual_df(self.solution)[..., None]

    @property
    def has_residuals(self) -> Array:
        return ~self.solution.is_exact[..., None]

    def standardized(self) -> Array:
        return self.whitened * jnp.sqrt(nonzero(self.df) / self.influence.rest)

    def if_standardized(self, value: Array) -> Array:
        """NaN where a residual has no standard error."""
        return jnp.where(self.is_free & (self.df > 0) & self.has_residuals, value, math.nan)


def _of_each_row(formula: Callable[[_Rows], Any]) -> Callable[[Diagnostics], Any]:
    @jax.jit
    def compiled(operands: tuple) -> Any:
        solution, X, y, weights, *sharp = operands
        return formula(_Rows.of(solution, Rows(X, y, weights), (Influence(*sharp[:-1]), sharp[-1]) if sharp else None))

    @functools.wraps(formula)
    def read(self: Diagnostics) -> Any:
        X, y, weights = self._rows[:3]
        sharp = {} if self._sharp is None else self._sharp[0]._asdict() | {"is_sharp": self._sharp[1]}
        return self._fit._of_rows(compiled, self._fit._solution, X=X, y=y, weights=weights, **sharp)

    return read


def _leverage(rows: _Rows) -> Array:
    """The diagonal of the hat matrix, (..., n)."""
    return jnp.where(rows.weight > 0, rows.influence.leverage, math.nan)


def _loo_residuals(rows: _Rows) -> Array:
    """Each y less its prediction from a fit without its row, (..., n)."""
    return jnp.where(rows.is_free, rows.influence.residual / rows.influence.rest, math.nan)


@_of_each_row
def _loo_squares(rows: _Rows) -> tuple[Array, Array]:
    """Weighted; and whether each is defined."""
    defined = has_estimates(rows.solution.status)[..., None] & (rows.is_free | (rows.weight == 0))
    return rows.weight * jnp.where(rows.is_free, rows.influence.residual / rows.influence.rest, 0) ** 2, defined


@_of_each_row
def _whitened(rows: _Rows) -> tuple[Array, Array]:
    """And whether each row is used. None is if the residuals are only rounding."""
    return rows.whitened, rows.has_residuals & (rows.weight > 0)


def _standardized_residuals(rows: _Rows) -> Array:
    """Residuals over their standard errors, (..., n): the internally studentised ones."""
    return rows.if_standardized(rows.standardized())


def _studentized_residuals(rows: _Rows) -> Array:
    """The same with sigma from a fit without the row, (..., n): the externally studentised ones."""
    value, others, df = rows.standardized(), rows.influence.others, rows.df
    finite = value * jnp.sqrt(nonzero(df - 1) / nonzero(df * others))
    value = jnp.where(others > 0, finite, jnp.where(value < 0, -math.inf, math.inf))
    return rows.if_standardized(jnp.where(df > 1, value, math.nan))


def _cooks_distance(rows: _Rows) -> Array:
    """How far leaving out each row moves the fitted values, (..., n)."""
    odds, parameters = rows.influence.leverage / rows.influence.rest, classical.parameters(rows.solution)
    return rows.if_standardized(rows.standardized() ** 2 * odds / nonzero(parameters)[..., None])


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
    _sharp: Sharp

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
        solution, rows, ndim, dtype = _operands(self._fit, self._rows)
        job = Job(_vif_job, Plan.of(self._fit.intercept, dtype))
        return dispatch.run_in_line(job, (inputs.with_a_row(rows, dtype), solution), ndim, dtype)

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
