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
    problem = inputs.as_problem(inputs.as_rows(X, y, weights, line=line), ridge)
    intercept = inputs.check_flag("intercept", intercept)
    inputs.check_columns(problem.rows.X, intercept)
    kind = covariance.resolve(cov, problem.batch_shape, problem.rows.y.shape[-1], problem.rows, X=X, y=y)
    solution = solve(problem, intercept)
    solution = solution if kind is None else with_covariance(host.whole(solution), problem.rows, kind)
    return Fit.of(solution, intercept, kind, line, X)


def solve(problem: Problem, intercept: bool) -> Solution | Deferred:
    """Solve a checked problem, wherever its arrays are."""
    rows, ridge = problem
    dtype, is_host = inputs.computing_type(*problem), inputs.on_host(*rows, ridge)
    plan, traced = Plan.of(intercept, dtype, rows), not is_host and inputs.is_traced(problem)
    if ridge is not None:
        with inputs.Scope(dtype, traced=traced):
            problem = Problem(rows, ridge.astype(dtype))
    if 0 in problem.batch_shape or rows.y.shape[-1] == 0:
        with inputs.Scope(dtype, traced=traced):
            return _solve_empty(problem, plan, np if is_host else jnp)
    if is_host:
        return host.solve(problem, plan)
    if not traced and (solution := host.solve_in_place(problem, plan)) is not None:
        return solution
    with inputs.Scope(dtype, traced=traced):
        return (design.solve if traced else primitive.solve)(inputs.to_device(problem), plan)


def with_covariance(solution: Solution, rows: Rows, kind: Kind) -> Solution:
    """In place of the classical one."""
    if rows.shape[1] == 0 or solution.status.size == 0:
        return solution
    return jobs.with_covariance(Job(robust.of_series, robust.Options(solution.plan())), solution, rows, rows, kind)


def _solve_empty(problem: Problem, plan: Plan, xp: Any) -> Solution | Deferred:
    """No fits give an empty solution, and no rows what one missing row gives."""
    if 0 in problem.batch_shape:
        return jax.tree.map(lambda a: xp.zeros(a.shape, a.dtype), primitive.result_shapes(problem, plan))
    return solve(problem._replace(rows=inputs.with_a_row(problem.rows, plan.dtype)), plan.intercept)
