"""The extent of a window: counts, durations, and the times that they are measured on."""

import contextlib
import datetime
import numbers
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.arrays import inputs
from jaxols.backends import dispatch
from jaxols.core.backend import Job
from jaxols.core.ranges import Clock
from jaxols.jobs import starts

_UNITS: dict[str, Any] = {
    "ns": "ns",
    "us": "us",
    "ms": "ms",
    "s": "s",
    "min": "m",
    "m": "m",
    "h": "h",
    "d": "D",
    "D": "D",
    "w": "W",
    "W": "W",
}
_FORGOTTEN = 1100  # half-lives, after which a row's weight is zero in any float
_PART = r"(\d+) ?(ns|us|ms|min|[smhdDwW])"


def is_duration(value: Any) -> bool:
    return isinstance(value, str | datetime.timedelta | np.timedelta64)


def in_months(span: Any) -> int | None:
    """Of a span such as "60mo", "4q" or "1y6mo"."""
    if isinstance(span, np.timedelta64) and np.datetime_data(span.dtype)[0] in "YM":
        span = f"{span // np.timedelta64(1, 'M')}mo"
    return _total(span, {"mo": 1, "q": 3, "y": 12})


def in_periods(span: Any) -> int | None:
    return _total(span, {"i": 1})


def in_days(span: Any) -> int | None:
    """Of a span that follows the local clock: whole days, unless they are written in hours."""
    if isinstance(span, datetime.timedelta):
        return span.days if span.days > 0 and span == datetime.timedelta(span.days) else None
    if isinstance(span, np.timedelta64) and np.datetime_data(span.dtype)[0] in "DW":
        span = f"{span // np.timedelta64(1, 'D')}d"
    return _total(span, {"d": 1, "D": 1, "w": 7, "W": 7})


def is_bare_minutes(span: Any) -> bool:
    return _total(span, {"m": 1}) is not None


def _total(span: Any, sizes: dict[str, int]) -> int | None:
    """Of positive text in these units alone."""
    part = rf"(\d+) ?({'|'.join(sizes)})"
    if not isinstance(span, str) or not re.fullmatch(f"(?:{part})+", span):
        return None
    return min(sum(int(count) * sizes[unit] for count, unit in re.findall(part, span)), inputs.MAX_ROWS) or None


def as_duration(name: str, value: Any) -> np.timedelta64:
    if isinstance(value, str):
        if not re.fullmatch(f"(?:{_PART})+", value):
            raise ValueError(
                f"{name} is {value!r}, but a duration is positive, and written like '90d' or '1h30m' in the units ns, "
                "us, ms, s, m (minutes), h, d and w; like '60mo', '4q' or '5y'; or like '60i' for periods."
            )
        value = np.sum([np.timedelta64(int(count), _UNITS[unit]) for count, unit in re.findall(_PART, value)])
    duration = value.to_timedelta64() if hasattr(value, "to_timedelta64") else np.timedelta64(value)
    if not duration.astype(np.int64) > 0:
        raise ValueError(f"{name} must be a positive duration, not {value!r}.")
    return duration


def positive_number(name: str, value: Any) -> Any:
    if inputs.is_traced(value):
        return value
    value = value.item() if isinstance(value, jax.Array | np.ndarray | np.generic) and np.ndim(value) == 0 else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or a duration, not {value!r}.")
    if not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")
    return value


def as_times(times: Any) -> Any:
    """An array of numbers, or of NumPy's dates or durations. Times with a zone count in UTC."""
    if isinstance(times, jax.Array):
        return times
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:
        return times.to_numpy(f"datetime64[{times.dtype.unit}]")
    array = np.asarray(times)
    if array.dtype == object:
        with contextlib.suppress(TypeError, ValueError):
            array = array.astype("datetime64[us]") if isinstance(array.flat[0], datetime.date) else array
    if array.dtype.kind not in "fiumM":
        raise TypeError(f"times has dtype {array.dtype}, but must hold numbers or dates.")
    return array.T if hasattr(times, "columns") else array


def zone_of(times: Any) -> Any:
    """That of pandas', polars' or Arrow's dates."""
    own = getattr(times, "dtype", getattr(times, "type", None))
    return getattr(own, "tz", None) or getattr(own, "time_zone", None)


def local(times: np.ndarray, zone: Any) -> np.ndarray:
    """What the clocks of a zone show at these times in UTC."""
    if not zone:
        return times
    import pandas as pd

    return pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()


def in_one_unit(times: Any, name: str, span: Any) -> tuple[Any, Any]:
    """The times and a span of fixed length, as plain numbers."""
    is_dated = times.dtype.kind in "mM"
    if is_duration(span) != is_dated:
        need = "a duration such as '90d'" if is_dated else "a number in the same unit"
        raise ValueError(f"times holds {'dates' if is_dated else 'numbers'}, so {name} must be {need}, not {span!r}.")
    if not is_dated:
        if not inputs.is_traced(times):
            wide = np.promote_types(times.dtype, np.float32) if times.dtype.kind == "f" else np.int64
            times = times.astype(wide, copy=False)
        return times, positive_number(name, span)
    span = as_duration(name, span)
    times = times.astype("datetime64[D]") if np.datetime_data(times.dtype)[0] in "YM" else times
    unit = np.result_type(f"m8[{np.datetime_data(times.dtype)[0]}]", span)
    times = times.astype(unit.str.replace("m", times.dtype.kind, 1), copy=False)
    return times.view(np.int64), int(span.astype(unit).astype(np.int64))


def window_starts(times: Any, window: Any, floor: Any) -> Any:
    """For times (..., n) that are sorted, within any groups that begin at floor: the first row in (t - window, t]."""
    dtype = times.dtype
    if dtype.kind in "iu" and inputs.is_traced(window):
        dtype = jnp.result_type(window)
    elif dtype.kind in "iu":
        window = min(-int(-window // 1), np.iinfo(dtype).max)
    spans = starts.Spans(times, spread(window, times.ndim - 1, dtype), floor)
    spans = jax.lax.stop_gradient(spans) if inputs.is_traced(spans) else spans
    return dispatch.run(Job(starts.find), spans, times.ndim - 1, np.dtype(float))


def clock(times: Any, halflife: Any, dtype: np.dtype) -> Clock:
    """Without float64, JAX has no 64-bit times either. They are then counted in half-lives, whole and in part."""
    if dtype == np.float64 or not inputs.on_host(times):
        return Clock(spread(halflife, times.ndim - 1, dtype), times)
    whole, rest = divmod(times - times[..., :1], halflife)
    steps = np.diff(whole, prepend=0).clip(0, _FORGOTTEN)
    return Clock(
        spread(1, times.ndim - 1, dtype), np.cumsum(steps, -1).astype(np.int32), (rest / halflife).astype(dtype)
    )


def spread(number: Any, ndim: int, dtype: np.dtype) -> Any:
    """With so many batch axes."""
    return (jnp if inputs.is_traced(number) else np).full((1,) * ndim, number, dtype)
