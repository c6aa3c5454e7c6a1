"""A fit for the window that ends in each row of a series."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxols.arrays import inputs
from jaxols.core.backend import Job
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives import jobs
from jaxols.estimators import durations, ties
from jaxols.estimators.estimate import Selection, estimate
from jaxols.estimators.extent import Extent, Placement
from jaxols.inference import covariance
from jaxols.inference.covariance import HAC, Covariance, Kind
from jaxols.jobs import robust, windows
from jaxols.jobs.windows import Shape, Windows
from jaxols.result import Fit
from jaxols.solve.solution import Solution, shapes

_MAX_WINDOWS = 2**30 - 1  # that XLA counts in one program


def fit_rolling(
    X: Any,
    y: Any,
    window: Any = None,
    *,
    min_obs: int | None = None,
    halflife: Any = None,
    times: Any = None,
    intercept: bool = True,
    weights: Any = None,
    cov: Covariance = "classical",
    ridge: Any = 0.0,
    full: bool = False,
) -> Fit:
    """Fit the window that ends in each row, and nothing later. The result has the batch shape (..., n).

    Args:
        X: The design, (..., n, p), as in `fit`.
        y: The responses, (..., n).
        window: A number of rows; with `times`, a duration that covers (t - window, t]. None expands from the start.
        min_obs: A window with fewer usable rows is `TOO_FEW_ROWS`. By default the window's number of rows if it has
            one, and otherwise the number of coefficients.
        halflife: Rows fade by half in so many rows or, with `times`, in this duration.
        times: Each row's time, (n,) or (..., n), in order: numbers, or dates with durations such as "90d" or
            "60mo". "60i" counts periods. Rows that share a time share a fit.
        intercept: As in `fit`.
        weights: As in `fit`.
        cov: As in `fit`. Robust errors read each window's rows, of which there may then be at most 20,000.
        ridge: One penalty, or one for each series.
        full: Keep a k by k factor for each window, which `Fit.cov`, the tests and `Fit.predict_interval` need.

    `Fit.forecast` is the prediction of each row from the last window before its time.

    Examples:
        >>> fit_rolling([0, 1, 2, 3], [0, 1, 3, 6], 2).coef[:, 1]
        array([nan,  1.,  2.,  3.])
    """
    rows, intercept = inputs.as_rows(X, y, weights), inputs.check_flag("intercept", intercept)
    inputs.check_columns(rows.X, intercept)
    inputs.check_labels(X=X, y=y, times=times)
    batch, (_, n, p) = rows.batch_shape, rows.shape
    kind, ridge = covariance.resolve(cov, batch, n, rows, X=X, y=y), inputs.as_penalties(ridge, batch)
    zone, times = durations.zone_of(times), None if times is None else _checked_times(times, batch, n)
    given = (rows, ridge, kind, [a for a in (times, window, halflife) if inputs.is_traced(a)])
    plan = Plan.of(intercept, inputs.computing_type(*given), rows)
    with inputs.Scope(plan.dtype, traced=inputs.is_traced(given)):
        extent = Extent.of(window, halflife, min_obs, p + intercept, numbers_count_rows=times is None)
        if times is None and extent.needs_times:
            raise ValueError("A window or halflife that is a duration needs times. Pass times, or a number of rows.")
        placement = extent.placed(times, n, len(batch), plan.dtype, zone)
        if isinstance(cov, HAC) and placement.ties and not inputs.is_traced(times):
            raise ValueError("HAC needs one row for each time, but times repeat. For a panel, use ols with entity=.")
        windowing = Windowing(placement, extent.min_obs, inputs.check_flag("full", full))
        if 0 in (*batch, n):
            return Fit.of(_no_windows(rows, windowing.shape(plan)), intercept, kind, X=X)
        solution = estimate(rows, windowing, plan, kind, ridge)
    return Fit.of(solution, intercept, kind, X=X)


@dataclass(frozen=True)
class Windowing(Selection):
    placement: Placement
    min_obs: int
    full: bool  # whether to report each window's whole solution

    def shape(self, plan: Plan) -> Shape:
        return Shape(plan, self.placement.most, self.placement.usual, self.full)

    def of(self, rows: Rows, ridge: Any) -> Windows:
        return self.placement.windows(rows, self.min_obs, ridge)

    def solve(self, own: Windows, plan: Plan, kind: Kind | None) -> Solution:
        placement, total = self.placement, math.prod(own.rows.shape[:2])
        if kind is not None:
            placement.check_readable(f"A robust covariance ({kind.name})")
        if total > _MAX_WINDOWS and not inputs.on_host(*own.rows):
            raise ValueError(f"There are {total:,} windows, and the limit for JAX arrays is {_MAX_WINDOWS:,}.")
        full = self.full or kind is not None or placement.ties is not None
        return jobs.solve_windows(own, self.shape(plan)._replace(full=full))

    def with_covariance(self, solution: Solution, own: Windows, plan: Plan, kind: Kind) -> Solution:
        job = Job(robust.of_windows, robust.Options(plan, self.placement.most))
        return jobs.with_covariance(job, solution, own.rows, own, kind)

    def reported(self, solution: Solution, own: Windows, plan: Plan) -> Solution:
        if self.placement.ties is not None:
            X = own.rows.X if own.order is None else own.rows.X[own.order]
            solution = ties.shared(solution, X, self.placement.ties)
        return windows.reported(solution, self.shape(plan))


def _no_windows(rows: Rows, shape: Shape) -> Solution:
    plan, (_, n, p) = shape.plan, rows.shape
    model = shapes((*rows.batch_shape, n), p, plan.intercept, plan.dtype, rows.weights is not None)
    model = model._replace(fitted=model.r2, forecast=model.r2)
    xp = np if inputs.on_host(*rows) else jax.numpy
    return jax.tree.map(lambda a: xp.zeros(a.shape, a.dtype), windows.reported(model, shape))


def _checked_times(times: Any, batch: tuple[int, ...], n: int) -> Any:
    times = durations.as_times(times)
    inputs.check_spreads("times", times.shape, (*batch, n), n)
    if (
        not inputs.is_traced(times)
        and (back := np.argwhere((known := np.asarray(times))[..., 1:] < known[..., :-1])).size
    ):
        *series, row = back[0].tolist()
        raise ValueError(
            f"times must be sorted, but row {row + 1} has {known[*series, row + 1]} after {known[*series, row]}. "
            "Sort the rows by time."
        )
    return times[(None,) * (len(batch) + 1 - times.ndim)]
