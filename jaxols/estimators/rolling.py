"""A fit for the window that ends in each row of a series."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.arrays import inputs, staging
from jaxols.backends import sharding
from jaxols.core.rows import Plan, Rows
from jaxols.estimators import durations, tiles
from jaxols.estimators.extent import Extent
from jaxols.estimators.tiles import EachRow
from jaxols.inference import covariance
from jaxols.inference.covariance import Covariance
from jaxols.ranges import windows as on_device
from jaxols.ranges.windows import Shape, Windows
from jaxols.result import Fit
from jaxols.solve.solution import Solution, shapes, slim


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
        times: Each row's time, (n,) or (..., n), in order: numbers, or dates with durations such as "90d".
        intercept: As in `fit`.
        weights: As in `fit`.
        cov: As in `fit`. Robust errors read each window's rows, of which there may then be at most 20,000.
        ridge: One penalty, or one for each series.
        full: Keep a k by k factor for each window, which `Fit.cov`, the tests and `Fit.predict_interval` need.

    `Fit.forecast` is the prediction of each row from the window before it.

    Examples:
        >>> fit_rolling([0, 1, 2, 3], [0, 1, 3, 6], 2).coef[:, 1]
        array([nan,  1.,  2.,  3.])
    """
    rows, intercept = inputs.as_rows(X, y, weights), inputs.check_flag("intercept", intercept)
    inputs.check_columns(rows.X, intercept)
    inputs.check_labels(X=X, y=y, times=times)
    batch, (fits, n, p) = rows.batch_shape, rows.shape
    kind, ridge = covariance.resolve(cov, batch, n, X=X, y=y), inputs.as_penalties(ridge, batch)
    times = None if times is None else _checked_times(times, batch, n)
    given = (rows, ridge, kind, [a for a in (times, window, halflife) if inputs.is_traced(a)])
    dtype = inputs.computing_type(*given)
    with inputs.Scope(dtype, traced=inputs.is_traced(given)):
        extent = Extent.of(window, halflife, min_obs, p + intercept, numbers_count_rows=times is None)
        start, fading, longest = _on_the_clock(extent, times, n, dtype)
        plan = Plan.of(intercept, dtype, rows.X.dtype)
        shape = extent.shape(longest, kind, inputs.check_flag("full", full), plan)
        each_row = EachRow(rows, start, fading, None if ridge is None else ridge.astype(dtype)[..., None], kind)
        if fits * n == 0:
            solution = staging.like(given, _in_shape(_no_windows(rows, shape), batch, n))
        elif staging.is_host_work(given):
            flat = jax.tree.map(lambda a: tiles.Flat.of(a, batch, n), each_row)
            solution = tiles.solve(flat, np.arange(fits + 1) * n, None, extent, shape)
            solution = staging.like(given, _in_shape(solution, batch, n))
        else:
            solution = _solve_on_devices(inputs.to_device(each_row), extent, shape)
    return Fit.of(solution, intercept, kind, ridge, X=X)


def _no_windows(rows: Rows, shape: Shape) -> Solution:
    plan = shape.plan
    model = shapes((0,), rows.X.shape[-1], plan.intercept, plan.dtype, rows.weights is not None)
    model = model._replace(fitted=model.r2, forecast=model.r2)
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), model if shape.full else slim(model))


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


def _on_the_clock(extent: Extent, times: Any, n: int, dtype: np.dtype) -> tuple[Any, Any, int]:
    """The first row of each calendar window, the clock by which rows fade, and the most rows in a window."""
    if times is None and extent.needs_times:
        raise ValueError("A window or halflife that is a duration needs times. Pass times, or a number of rows.")
    if times is None or times.size == 0:
        return None, None, n
    times, (duration, halflife) = durations.in_one_unit(times, window=extent.duration, halflife=extent.half_duration)
    if inputs.is_traced(duration, halflife):
        times = inputs.to_device(times)
    start = None if duration is None else durations.window_starts(times, duration)
    longest = n if start is None or inputs.is_traced(start) else int((np.arange(1, n + 1) - start).max())
    return start, None if halflife is None else durations.clock(times, halflife, dtype), longest


def _solve_on_devices(each_row: EachRow, extent: Extent, shape: Shape) -> Solution:
    """Each device solves whole series. The result has the batch's axes."""
    if (total := math.prod(each_row.rows.shape[:2])) > inputs.MAX_ROWS // 2:
        raise ValueError(f"There are {total:,} windows, and the limit on a device is {inputs.MAX_ROWS // 2:,}.")
    if (layout := sharding.layout(each_row.rows)) is not None:
        each_row = sharding.placed(each_row, layout := layout.with_whole_rows())
    return _solve_series(each_row, extent.halflife, extent.min_obs, shape, layout)


@functools.partial(jax.jit, static_argnames=("shape", "layout"))
def _solve_series(
    each_row: EachRow, halflife: Any, min_obs: Any, shape: Shape, layout: sharding.Layout | None
) -> Solution:
    if layout is not None:
        return sharding.on_each_device(lambda own: _solve_series(own, halflife, min_obs, shape, None), each_row, layout)
    (rows, *others), batch, (fits, n, p) = each_row, each_row.rows.batch_shape, each_row.rows.shape

    def flat(a: jax.Array, *columns: int) -> jax.Array:
        return jnp.broadcast_to(a, (*batch, n, *columns)).reshape(fits * n, *columns)

    rows = Rows(flat(rows.X, p), *jax.tree.map(flat, rows[1:]))
    start, clock, ridge, kind = jax.tree.map(flat, others)
    series_start = jnp.arange(fits * n, dtype=np.int32) // n * n
    windows = Windows(
        rows=rows,
        series_start=series_start,
        start=None if start is None else start + series_start,
        halflife=clock if halflife is None else jnp.asarray(halflife, shape.plan.dtype),
        min_obs=jnp.asarray(min_obs, np.int32),
        ridge=ridge,
        kind=kind,
    )
    return _in_shape(on_device.solve(windows, shape), batch, n)


def _in_shape(solution: Solution, batch: tuple[int, ...], n: int) -> Solution:
    return jax.tree.map(lambda a: a.reshape(*batch, n, *a.shape[1:]), solution)
