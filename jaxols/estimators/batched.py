"""Least squares for a batch of datasets with equally many rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.arrays import inputs
from jaxols.backends import host, primitive
from jaxols.backends.host import Deferred
from jaxols.core.backend import Job
from jaxols.core.rows import Plan, Problem, Rows
from jaxols.derivatives import design, jobs
from jaxols.estimators.estimate import Selection, estimate
from jaxols.inference import covariance
from jaxols.inference.covariance import Covariance, Kind
from jaxols.jobs import robust
from jaxols.result import Fit
from jaxols.solve.solution import Solution


def fit(
    X: Any, y: Any, *, intercept: bool = True, weights: Any = None, cov: Covariance = "classical", ridge: Any = 0.0
) -> Fit:
    """Fit y on the columns of X by least squares, once for each index of the leading axes.

    Args:
        X: The design, (..., n, p). A 1-D X is one column. An X without batch axes is shared by all fits.
        y: The responses, (..., n). A DataFrame holds one response in each column.
        intercept: Whether to add a constant, whose coefficient comes first.
        weights: Multiply the squared residuals, (..., n). A row of weight zero is left out.
        cov: "classical", "HC0" to "HC3", `HAC(lags)` or `Cluster(ids)`.
        ridge: Adds ridge * sum(slopes**2) to the loss. An array broadcasts against the batch.

    Rows with a NaN are left out of their own fit. Bad data never raises: see `Fit.status`.

    Examples:
        >>> fit([0, 1, 2, 3], [[1, 3, 5, 7], [2, 1, 0, -1]]).coef
        array([[ 1.,  2.],
               [ 2., -1.]])
    """
    return _fit(X, y, intercept, weights, cov, ridge, line=False)


def fit_line(
    x: Any, y: Any, *, intercept: bool = True, weights: Any = None, cov: Covariance = "classical", ridge: Any = 0.0
) -> Fit:
    """Fit a straight line to each pair of series. x and y are (..., n); the rest is as in `fit`."""
    return _fit(x, y, intercept, weights, cov, ridge, line=True)


def _fit(X: Any, y: Any, intercept: bool, weights: Any, cov: Covariance, ridge: Any, line: bool) -> Fit:
    rows, ridge = problem = inputs.as_problem(inputs.as_rows(X, y, weights, line=line), ridge)
    intercept = inputs.check_flag("intercept", intercept)
    inputs.check_columns(rows.X, intercept)
    kind = covariance.resolve(cov, problem.batch_shape, rows.y.shape[-1], rows, X=X, y=y)
    plan = Plan.of(intercept, inputs.computing_type(rows, ridge), rows)
    return Fit.of(estimate(rows, WholeSeries(), plan, kind, ridge), intercept, kind, line, X)


class WholeSeries(Selection):
    def of(self, rows: Rows, ridge: Any) -> Problem:
        return Problem(rows, ridge)

    def solve(self, problem: Problem, plan: Plan, kind: Kind | None) -> Solution | Deferred:
        is_host = inputs.on_host(*problem.rows, problem.ridge)
        traced = not is_host and inputs.is_traced(problem)
        if 0 in problem.batch_shape or problem.rows.y.shape[-1] == 0:
            with inputs.Scope(plan.dtype, traced=traced):
                return self._solve_empty(problem, plan, np if is_host else jnp)
        if is_host:
            return host.solve(problem, plan)
        if not traced and (solution := host.solve_in_place(problem, plan)) is not None:
            return solution
        with inputs.Scope(plan.dtype, traced=traced):
            return (design.solve if traced else primitive.solve)(inputs.to_device(problem), plan)

    def with_covariance(self, solution: Solution, problem: Problem, plan: Plan, kind: Kind) -> Solution:
        rows = problem.rows
        if rows.shape[1] == 0 or solution.status.size == 0:
            return solution
        return jobs.with_covariance(Job(robust.of_series, robust.Options(solution.plan())), solution, rows, rows, kind)

    def _solve_empty(self, problem: Problem, plan: Plan, xp: Any) -> Solution | Deferred:
        """No fits give an empty solution, and no rows what one missing row gives."""
        if 0 in problem.batch_shape:
            return jax.tree.map(lambda a: xp.zeros(a.shape, a.dtype), primitive.result_shapes(problem, plan))
        rows = inputs.with_a_row(problem.rows, plan.dtype)
        return self.solve(problem._replace(rows=rows), Plan.of(plan.intercept, plan.dtype, rows), None)
