"""Least squares for a batch of datasets with equally many rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.arrays import inputs
from jaxols.core import derivative, primitive
from jaxols.core.rows import Rows
from jaxols.core.solution import Solution, shapes
from jaxols.estimators import host, single
from jaxols.result import Fit


def fit(X: Any, y: Any, *, intercept: bool = True, weights: Any = None) -> Fit:
    """Fit y on the columns of X by least squares, once for each index of the leading axes.

    Args:
        X: The design, (..., n, p). A 1-D X is one column. An X without batch axes is shared by all fits.
        y: The responses, (..., n). A DataFrame holds one response in each column.
        intercept: Whether to add a constant, whose coefficient comes first.
        weights: Multiply the squared residuals, (..., n). A row of weight zero is left out.

    Rows with a NaN are left out of their own fit. Bad data never raises: see `Fit.status`.

    >>> fit([0, 1, 2, 3], [[1, 3, 5, 7], [2, 1, 0, -1]]).coef
    array([[ 1.,  2.],
           [ 2., -1.]])
    """
    return _fit(inputs.as_rows(X, y, weights), intercept, line=False)


def fit_line(x: Any, y: Any, *, intercept: bool = True, weights: Any = None) -> Fit:
    """Fit a straight line to each pair of series. x and y are (..., n); the rest is as in `fit`."""
    return _fit(inputs.as_rows(x, y, weights, line=True), intercept, line=True)


def _fit(rows: Rows, intercept: bool, line: bool) -> Fit:
    intercept = inputs.check_flag("intercept", intercept)
    if rows.X.shape[-1] == 0 and not intercept:
        raise ValueError(f"X of shape {rows.X.shape} has no columns, and intercept=False leaves nothing to fit.")
    return Fit(solve(rows, intercept), line)


def solve(rows: Rows, intercept: bool) -> Solution:
    """Solve checked rows, wherever they are."""
    if (solution := single.solve(rows, intercept)) is not None:
        return solution
    dtype, is_host = inputs.working_type(*rows), inputs.on_host(*rows)
    if rows.y.size == 0 or 0 in rows.X.shape[:-1] or (rows.weights is not None and rows.weights.size == 0):
        return _solve_empty(rows, intercept, dtype, np if is_host else jnp)
    if is_host:
        return host.solve(rows, intercept, dtype)
    traced = inputs.is_traced(rows)
    with inputs.Scope(dtype, traced=traced):
        rows = Rows(*map(inputs.to_device, Rows._fields, rows))
        return (derivative.solve if traced else primitive.solve)(rows, intercept, dtype)


def _solve_empty(rows: Rows, intercept: bool, dtype: np.dtype, xp: Any) -> Solution:
    """No fits give an empty solution, and no rows what one missing row gives."""
    batch, p = rows.batch_shape, rows.X.shape[-1]
    with inputs.Scope(dtype):
        if 0 in batch:
            return jax.tree.map(lambda a: xp.zeros(a.shape, a.dtype), shapes(batch, p, intercept, dtype, False))
        missing = xp.full((*batch, 1), np.nan, dtype)
        return solve(Rows(xp.zeros((*batch, 1, p), dtype), missing, None), intercept)
