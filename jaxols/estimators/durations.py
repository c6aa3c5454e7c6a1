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


def as_duration(name: str, value: Any) -> np.timedelta64:
    if isinstance(value, str):
        if not re.fullmatch(f"(?:{_PART})+", value):
            raise ValueError(
                f"{name} is {value!r}, but a duration is written like '90d' or '1h30m', in the units ns, us, ms, s, "
                "m (minutes), h, d and w. Months and years have no fixed length: give them in days."
            )
        value = np.sum([np.timedelta64(int(count), _UNITS[unit]) for count, unit in re.findall(_PART, value)])
    duration = value.to_timedelta64() if hasattr(value, "to_timedelta64") else np.timedelta64(value)
    if np.datetime_data(duration.dtype)[0] in "YM":
        raise ValueError(f"{name} is {value!r}, but months and years have no fixed length. Give it in days.")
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


def in_one_unit(times: Any, **spans: Any) -> tuple[Any, list[Any]]:
    """The times and the spans that are not None, all as plain numbers."""
    given = {name: span for name, span in spans.items() if span is not None}
    is_dated = times.dtype.kind in "mM"
    for name, span in given.items():
        if is_duration(span) != is_dated:
            need = "a duration such as '90d'" if is_dated else "a number in the same unit"
            raise ValueError(
                f"times holds {'dates' if is_dated else 'numbers'}, so {name} must be {need}, not {span!r}."
            )
    if not inputs.is_traced(times):
        times = np.asarray(times)
        if (times != times).any() or (not is_dated and np.isinf(times).any()):
            raise ValueError("times has missing or infinite values. Leave those rows out.")
    if is_dated:
        given = {name: as_duration(name, span) for name, span in given.items()}
        times = times.astype("datetime64[D]") if np.datetime_data(times.dtype)[0] in "YM" else times
        unit = np.result_type(f"m8[{np.datetime_data(times.dtype)[0]}]", *given.values())
        given = {name: int(span.astype(unit).astype(np.int64)) for name, span in given.items()}
        times = times.astype(unit.str.replace("m", times.dtype.kind, 1), copy=False).view(np.int64)
    else:
        given = {name: positive_number(name, span) for name, span in given.items()}
        if not inputs.is_traced(times):
            wide = np.promote_types(times.dtype, np.float32) if times.dtype.kind == "f" else np.int64
            times = times.astype(wide, copy=False)
    return times, [given.get(name) for name in spans]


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
