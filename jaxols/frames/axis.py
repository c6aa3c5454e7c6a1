"""A Dataset's times: the dimension along which each cell is fitted, and the many types that dates come in."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from jaxols.estimators import durations
from jaxols.frames import table as tables
from jaxols.frames.calendar import Calendar


class Axis(NamedTuple):
    name: str
    labels: pd.Index
    has_labels: bool  # or else they only count the steps

    @classmethod
    def of(cls, dataset: xr.Dataset, dim: str) -> Axis:
        if dim not in dataset.coords:
            return cls(dim, pd.RangeIndex(dataset.sizes.get(dim, 1)), False)
        return cls(dim, dataset[dim].to_index(), True)

    @property
    def zone(self) -> Any:
        return getattr(self.labels, "tz", None)

    def times(self, in_periods: bool = True) -> np.ndarray | None:
        """None if the labels are no times. Not in periods, cftime's dates keep the distances of their own calendar."""
        labels = self.labels
        if labels.dtype == object and len(labels) and hasattr(labels[0], "calendar"):
            labels = xr.CFTimeIndex(labels)
            months = 12 * (labels.year - 1970) + labels.month - 1
            if in_periods and len(np.unique(months)) == labels.nunique():  # NumPy has no 30 February
                return months.astype("M8[M]") + (np.minimum(labels.day, 28) - 1).astype("m8[D]")
        values = as_numpy(labels)
        times = values if values.dtype.kind in "fiumM" else tables.as_times(values.tolist())
        if times is None or times.ndim != 1:
            return None
        if not np.isfinite(times).all():
            step = np.isfinite(times).argmin()
            raise ValueError(f"The coordinate {self.name!r} has no time in step {step}. Leave such steps out.")
        return times

    def calendar(self) -> Calendar:
        """Of one series. Labels that are no times count as they come."""
        times, steps = self.times(), np.arange(len(self.labels))
        if times is None or not len(times):
            return Calendar.counting_rows(steps, 0 * steps)
        return Calendar.of_times(times, self.zone, 0 * steps, np.argsort(times, kind="stable"))

    def continuing(self, old: Axis) -> Calendar | None:
        """Of these steps followed by the old ones; None if nothing says how they relate."""
        if not (self.has_labels and old.has_labels and len(self.labels)) or old.times() is None:
            return None
        labels = self.labels.tz_convert(old.zone) if self.zone and old.zone else self.labels
        is_alike = bool(self.zone) == bool(old.zone) and self.times() is not None
        if not is_alike or (times := old._replace(labels=labels.append(old.labels)).times()) is None:
            raise TypeError(
                f"The coordinate {self.name!r} has times such as {labels[0]} here, but such as {old.labels[0]} in "
                "the fit. Write them alike."
            )
        return Calendar.continuing(times, old.zone, np.zeros(len(times), int), len(labels), is_shared=True)

    def refuse_repeats(self) -> None:
        calendar = self.calendar()
        if (repeats := calendar.steps == 0).any():
            raise ValueError(
                f"Lags and HAC need one step for each time, but {self.labels[calendar.order[repeats.argmax()]]} "
                f"repeats along {self.name!r}. Remove the duplicates."
            )


def as_numpy(values: Any) -> np.ndarray:
    """Dates with a zone are in UTC, periods are their starts, and cftime's dates are durations since 1970."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.to_timestamp()
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        return durations.as_times(values)
    values = np.asarray(values)
    if values.dtype == object and values.size and hasattr(values.flat[0], "calendar"):
        import cftime

        ticks = cftime.date2num(values, "microseconds since 1970-01-01", values.flat[0].calendar)
        return np.asarray(ticks, np.int64).astype("timedelta64[us]")
    return values


def has_dates(coord: xr.DataArray) -> bool:
    if not isinstance(coord.dtype, np.dtype):  # for which xarray's dt raises
        return isinstance(coord.dtype, pd.DatetimeTZDtype | pd.PeriodDtype)
    return hasattr(coord, "dt") and hasattr(coord.dt, "month")


def variable_of(dataset: xr.Dataset, name: str) -> xr.Variable:
    """Also a part of dates, such as time.month, which xarray itself cannot take of periods or with a zone."""
    owner, _, part = name.rpartition(".")
    if name in dataset.variables or owner not in dataset.coords or isinstance(dataset[owner].dtype, np.dtype):
        return dataset[name].variable
    dates = dataset[owner].to_index()
    local = dates.to_timestamp() if isinstance(dates, pd.PeriodIndex) else dates.tz_localize(None)
    return getattr(xr.DataArray(local.to_numpy(), dims=dataset[owner].dims).dt, part).variable
