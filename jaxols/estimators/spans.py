"""Measures spans on times. Months, periods, and days where clocks change have no fixed length."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxols.arrays import inputs
from jaxols.estimators import durations, periods
from jaxols.estimators.periods import Periods, Unit

_DAY = np.timedelta64(1, "D")


class Timeline:
    """Times (..., n) in order, within any groups that begin at floor. Dates with a zone are in UTC."""

    def __init__(self, times: Any, floor: np.ndarray | None, zone: Any, find: Callable[[], Periods] | None) -> None:
        """find gives the periods, if they are not those of each series alone."""
        if not inputs.is_traced(times):
            times = np.asarray(times)
            if not np.isfinite(times).all():
                raise ValueError("times has missing or infinite values. Leave those rows out.")
        self._times, self._floor, self._zone, self._find = times, floor, zone, find

    def starts(self, span: Any) -> Any:
        """The first row of the window that ends in each row."""
        if count := durations.in_periods(span):
            position, length = self._scale()
            return self._first_after(position, position - length * np.minimum(count, 2**62 // length))
        if months := durations.in_months(span):
            has_month, position = self._months("window", span)
            now, then = position, position - months
            if not has_month.all():
                dates = self._periods.dates
                now = np.where(has_month, now, (self._flat if self._zone else dates).astype(dates.dtype).view(np.int64))
                then = np.where(has_month, then, self._in_utc(_months_before(dates, months)).view(np.int64))
            return self._first_after(now, then)
        if self._zone and (days := durations.in_days(span)):
            then = _not_before_time(self._local.astype("M8[D]") - days * _DAY, self._local)
            return self._first_after(self._flat, self._in_utc(then))
        return durations.window_starts(*self._plain("window", span, self._times), self._floor)

    def ages(self, span: Any) -> tuple[Any, Any]:
        """The times by which rows fade, and the half-life, as plain numbers."""
        shape = self._times.shape
        if count := durations.in_periods(span):
            position, length = self._scale()
            return ((position - position[self._head]) / length).reshape(shape), count
        if months := durations.in_months(span):
            has_month, position = self._months("halflife", span)
            days = (self._periods.dates - np.datetime64(0, "D")) / _DAY
            return np.where(has_month, position, days / periods.DAYS_IN_A_MONTH).reshape(shape), months
        is_daily = self._zone and durations.in_days(span) and not (np.diff(self._local) % _DAY).any()
        return self._plain("halflife", span, self._local.reshape(shape) if is_daily else self._times)

    def _plain(self, name: str, span: Any, times: Any) -> tuple[Any, Any]:
        if not inputs.is_traced(times):
            if durations.is_bare_minutes(span) and self._are_days_apart(durations.as_duration(name, span)):
                raise ValueError(
                    f"{name} is {span!r}, and m means minutes, but the times are a day or more apart. "
                    f"For months, write '{span}o'."
                )
            if durations.is_duration(span) and times.dtype.kind not in "mM":
                durations.as_duration(name, span)  # a misspelt one is the likelier cause
                times = self._dates(name, span).reshape(times.shape)
        times, span = durations.in_one_unit(times, name, span)
        return inputs.to_device(times) if inputs.is_traced(span) else times, span

    def _are_days_apart(self, least: np.timedelta64) -> bool:
        """Whether successive times are, and at least so far."""
        if self._times.dtype.kind not in "mM" and (self._periods.unit >= Unit.WEEK).all():
            return True
        times = self._local if self._times.dtype.kind in "mM" else self._periods.dates
        apart = np.diff(times.astype(np.result_type(times, f"{times.dtype.kind}8[s]")))
        apart = apart[(np.diff(self._head) == 0) & (apart > 0 * _DAY)]
        return len(apart) > 0 and bool(apart.min() >= max(least, _DAY))

    @property
    def _flat(self) -> np.ndarray:
        if inputs.is_traced(self._times):
            raise ValueError(
                "Months and periods need times that are known before any trace. Give the span as a number."
            )
        return self._times.ravel()

    @functools.cached_property
    def _head(self) -> np.ndarray:
        """The first row of each row's series or group, among all."""
        n = self._times.shape[-1]
        return np.arange(len(self._flat)) // n * n if self._floor is None else self._floor

    @functools.cached_property
    def _local(self) -> np.ndarray:
        return durations.local(self._flat, self._zone)

    @functools.cached_property
    def _periods(self) -> Periods:
        return self._find() if self._find else periods.find(self._local, self._head, False)

    def _scale(self) -> tuple[np.ndarray, np.ndarray]:
        return self._periods.scale(periods.is_new(self._flat))

    def _months(self, name: str, span: Any) -> tuple[np.ndarray, np.ndarray]:
        """Which rows stand for a whole month, and its number. The others have dates."""
        own = self._periods
        if ((own.unit == Unit.NUMBER) & periods.is_year(own.position)).all():
            return np.ones(len(own.unit), bool), 12 * own.position
        self._dates(name, span, own.unit == Unit.MONTH)
        return own.unit == Unit.MONTH, own.position

    def _dates(self, name: str, span: Any, exempt: Any = np.False_) -> np.ndarray:
        if (np.isnat(self._periods.dates) & ~exempt).any():
            raise ValueError(
                f"{name} is {span!r}, which needs dates, but the times are numbers or durations. "
                "Write dates as in 2024-01-31, or count periods as in '60i'."
            )
        return self._periods.dates

    def _in_utc(self, local: np.ndarray) -> np.ndarray:
        if not self._zone:
            return local
        import pandas as pd

        located = pd.DatetimeIndex(local).tz_localize(self._zone, np.ones(len(local), bool), "shift_backward")
        return located.tz_convert(None).to_numpy().astype(local.dtype)

    def _first_after(self, values: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """In each row's group, the first row above its limit. Ranks let one search serve all groups."""
        distinct = np.unique(values)
        offset = self._head.astype(np.int64) * (len(distinct) + 1)
        own, least = (offset + np.searchsorted(distinct, a, "right") for a in (values, limits))
        first = np.maximum.accumulate(np.searchsorted(own, least, "right"))
        return (first % self._times.shape[-1]).astype(np.int32).reshape(self._times.shape)


def _months_before(dates: np.ndarray, months: int) -> np.ndarray:
    """On the same day of the month, or on its last."""
    day, month = dates.astype("M8[D]"), dates.astype("M8[M]")
    first, following = ((month - np.timedelta64(count, "M")).astype("M8[D]") for count in (months, months - 1))
    return _not_before_time(np.minimum(first + (day - month), following - _DAY), dates)


def _not_before_time(days: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """These days at the clock's time of day, but none so long before its first that the type would overflow."""
    own = clock.astype("M8[D]")
    return np.maximum(days, np.nanmin(own) - _DAY) + (clock - own)
