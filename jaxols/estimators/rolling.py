"""A fit for the window that ends in each row of a series."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.arrays import inputs, staging
from jaxols.core.rows import Plan, Rows
from jaxols.core.solution import Solution, shapes, slim
from jaxols.estimators import durations, tiles
from jaxols.inference import covariance
from jaxols.inference.covariance import Covariance, Kind
from jaxols.ranges import windows as on_device
from jaxols.ranges.windows import Shape, Windows
from jaxols.result import Fit

MAX_ROBUST_WINDOW = 20_000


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
        window: The number of rows; with `times`, a duration that covers (t - window, t]. None expands from the first row.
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
        extent = Extent.of(window, min_obs, halflife, p + intercept, times)
        start, fading, longest = _on_the_clock(extent, times, n, dtype)
        plan = Plan.of(intercept, dtype, rows.X.dtype, staging.platform(rows.X))
        shape = extent.shape(longest, kind, inputs.check_flag("full", full), plan)
        ridge = None if ridge is None else inputs.cast(ridge, dtype)[..., None]
        if fits * n == 0:
            solution = staging.like(given, no_windows(rows, shape))
        elif staging.is_host_work(given):
            each_row = jax.tree.map(lambda a: tiles.Flat.of(a, batch, n), (rows, start, fading, ridge, kind))
            solution = tiles.solve(*each_row, np.arange(fits + 1) * n, None, extent, shape)
            solution = staging.like(given, solution)
        else:
            solution = _solve_on_device(inputs.to_device((rows, start, fading, ridge, kind)), batch, extent, shape)
        solution = jax.tree.map(lambda a: a.reshape(*batch, n, *a.shape[1:]), solution)
    return Fit.of(solution, intercept, kind, ridge)


class Extent(NamedTuple):
    """A checked choice of windows. Spans of time are still as the user gave them."""

    count: int | None
    duration: Any
    min_obs: int
    halflife: Any  # in rows
    half_duration: Any

    @classmethod
    def of(cls, window: Any, min_obs: Any, halflife: Any, k: int, times: Any) -> "Extent":
        window = None if isinstance(window, str) and window == "expanding" else window
        for name, span in (("window", window), ("halflife", halflife)):
            if times is None and durations.is_duration(span):
                raise ValueError(f"{name}={span!r} is a duration, which needs times. Pass times, or a number of rows.")
        spans = (None, window, None, halflife) if times is not None else (window, None, halflife, None)
        return cls.checked(*spans, min_obs, k)

    @classmethod
    def checked(cls, count: Any, duration: Any, halflife: Any, half_duration: Any, min_obs: Any, k: int) -> "Extent":
        if count is not None and (count := inputs.whole_number("window", count)) < 1:
            raise ValueError(f"window must be 1 or more, not {count}.")
        if min_obs is not None and (min_obs := inputs.whole_number("min_obs", min_obs)) < 0:
            raise ValueError(f"min_obs must be 0 or more, not {min_obs}.")
        if count is not None and min_obs is not None and min_obs > count:
            raise ValueError(f"min_obs is {min_obs}, but the window has only {count} rows.")
        least = min(max((count or k) if min_obs is None else min_obs, 1), inputs.MAX_ROWS)
        halflife = None if halflife is None else durations.positive_number("halflife", halflife)
        return cls(count, duration, least, halflife, half_duration)

    def shape(self, longest: int, kind: Kind | None, full: bool, plan: Plan) -> Shape:
        """longest is the most rows that the series and the calendar allow a window."""
        most = min(longest, self.count or longest)
        if kind is not None and most > MAX_ROBUST_WINDOW:
            raise ValueError(
                f"Robust errors ({kind.name}) read every row of every window, and here a window may have {most:,} rows. "
                f"The limit is {MAX_ROBUST_WINDOW:,}. Use a shorter window, or classical errors."
            )
        # Lengths are rounded up, so that many share what is compiled.
        bits = max(most - 1, 1).bit_length()
        bound = 1 << (max(bits, 4) if kind is not None or bits > 12 else 8 if bits <= 8 else 12)
        return (
            Shape(self.count, self.count, full, plan)
            if self.count and self.count < bound
            else Shape(None, bound, full, plan)
        )


def no_windows(rows: Rows, shape: Shape) -> Solution:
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
    return times


def _on_the_clock(extent: Extent, times: Any, n: int, dtype: np.dtype) -> tuple[Any, Any, int]:
    """The first row of each calendar window, the clock by which rows fade, and the most rows in a window."""
    if times is None or times.size == 0:
        return None, None, n
    times, (duration, halflife) = durations.in_one_unit(times, window=extent.duration, halflife=extent.half_duration)
    if inputs.is_traced(duration, halflife):
        times = inputs.to_device(times)
    start = None if duration is None else durations.window_starts(times, duration)
    longest = n if start is None or inputs.is_traced(start) else int((np.arange(1, n + 1) - start).max())
    return start, None if halflife is None else durations.clock(times, halflife, dtype), longest


def _solve_on_device(each_row: tuple, batch: tuple[int, ...], extent: Extent, shape: Shape) -> Solution:
    (rows, *others), n = each_row, each_row[0].y.shape[-1]
    total = math.prod(batch) * n
    if total > inputs.MAX_ROWS // 2:
        raise ValueError(f"There are {total:,} windows, and the limit on a device is {inputs.MAX_ROWS // 2:,}.")

    def flat(a: jax.Array, *columns: int) -> jax.Array:
        return jnp.broadcast_to(a, (*batch, n, *columns)).reshape(total, *columns)

    rows = Rows(flat(rows.X, rows.X.shape[-1]), *jax.tree.map(flat, rows[1:]))
    start, fading, ridge, kind = jax.tree.map(flat, others)
    series_start = jnp.arange(total, dtype=np.int32) // n * n
    fading = fading if extent.halflife is None else jnp.asarray(extent.halflife, shape.plan.dtype)
    start = None if start is None else start + series_start
    return on_device.solve(Windows(rows, series_start, start, fading, jnp.int32(extent.min_obs), ridge, kind), shape)
