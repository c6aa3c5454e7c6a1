"""Pictures of one straight line, from arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxols.arrays import inputs
from jaxols.estimators.batched import fit_line
from jaxols.plot.canvas import ACCENT, POINTS, panels
from jaxols.result import Fit
from jaxols.verification import loss

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def line(x: Any, y: Any, fit: Fit | None = None, *, weights: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the points (x, y), each (n,), with their fitted line. Without a fit, one is made."""
    x, y, fit = _one_line(x, y, fit, weights)
    ax = ax or panels()[1][0]
    ends = np.array([np.nanmin(x), np.nanmax(x)])
    *intercept, slope = np.asarray(fit.coef)
    label = (
        f"y = {intercept[0]:.3g} {'−' if slope < 0 else '+'} {abs(slope):.3g} x" if intercept else f"y = {slope:.3g} x"
    )
    ax.scatter(x, y, s=16, color=POINTS, alpha=0.7, linewidths=0, label="data")
    ax.plot(ends, np.asarray(fit.predict(ends)), color=ACCENT, label=label)
    ax.set(xlabel="x", ylabel="y", title=f"Least-squares line (n = {int(fit.nobs)}, R² = {float(fit.r2):.2f})")
    ax.legend()
    return ax


def loss_surface(x: Any, y: Any, fit: Fit | None = None, *, weights: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the contours of the loss over intercept and slope, with the minimum marked."""
    x, y, fit = _one_line(x, y, fit, weights)
    if not fit.intercept:
        raise ValueError("The loss surface is drawn over intercept and slope, but this fit has intercept=False.")
    ax = ax or panels()[1][0]
    coef, stderr = np.asarray(fit.coef, float), np.asarray(fit.stderr, float)
    reach = np.where(stderr > 1e-9 * abs(coef), 10 * stderr, np.maximum(abs(coef), 1))  # an exact fit has no scale
    intercepts, slopes = np.linspace(coef - reach, coef + reach, 121).T
    grid = np.stack(np.meshgrid(intercepts, slopes), -1)
    values = np.asarray(loss(grid, x, y, weights=None if weights is None else np.asarray(weights)))
    filled = ax.contourf(intercepts, slopes, values, levels=14, cmap="Blues")
    ax.contour(filled, colors=POINTS, linewidths=0.5)
    ax.figure.colorbar(filled, ax=ax, label="sum of squared residuals")
    ax.plot(*coef, "*", color=ACCENT, markersize=13, label=f"minimum at ({coef[0]:.3g}, {coef[1]:.3g})")
    ax.set(xlabel="intercept", ylabel="slope", title="The loss and its minimum")
    ax.legend()
    return ax


def _one_line(x: Any, y: Any, fit: Fit | None, weights: Any) -> tuple[np.ndarray, np.ndarray, Fit]:
    rows = inputs.as_rows(x, y, weights, line=True)
    if rows.batch_shape or (fit is not None and (fit.shape or fit.coef.shape[-1] != 1 + fit.intercept)):
        raise ValueError("A picture shows one line: pass x and y as (n,), and one fit of a batch as fit[i].")
    fit = fit_line(x, y, weights=weights) if fit is None else fit
    if np.isnan(fit.coef).any():
        raise ValueError(f"The data do not determine a line: {fit!r}")
    x, y = (np.ma.asarray(a).astype(float).filled(np.nan) for a in (rows.X[:, 0], rows.y))
    return x, y, fit
