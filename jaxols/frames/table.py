"""Columns of any kind of table as NumPy arrays."""

from __future__ import annotations

import contextlib
import difflib
import functools
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Int

from jaxols.arrays import inputs
from jaxols.arrays.labels import is_from
from jaxols.estimators import durations
from jaxols.frames import keys, storage
from jaxols.frames.keys import Groups

Frame = nw.DataFrame


def require(names: Iterable[str], available: Iterable[Any], what: str = "column") -> None:
    known = [str(name) for name in available]
    for name in names:
        if name not in known:
            folded = {other.strip().casefold(): other for other in known}
            nearest = difflib.get_close_matches(name.casefold(), folded, 1, 0.5)
            listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
            hint = f"Did you mean {folded[nearest[0]]!r}?" if nearest else f"The {what}s are {listed}."
            raise ValueError(f"There is no {what} {name!r}. {hint}")


def wrapped(data: Any) -> Any:
    """A narwhals frame, eager or lazy. A Dask table is computed."""
    if is_from("dask.dataframe", data, "DataFrame"):
        data = data.compute()
    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        raise TypeError(
            f"data is a {type(data).__name__}, not a pandas, polars, pyarrow or Dask table, or an xarray Dataset."
        )
    return frame


def column_names(frame: Any) -> list[str]:
    """With the named levels of a pandas index."""
    index = nw.maybe_get_index(frame)
    levels = [] if index is None else [name for name in index.names if name not in (None, "")]
    labels = frame.columns if frame.implementation.is_pandas() else frame.collect_schema().names()
    return list(dict.fromkeys(map(storage.name_of, [*labels, *levels])))


class Table:
    """Some columns of a table, in memory."""

    def __init__(self, frame: Any, names: Sequence[str]) -> None:
        names = list(dict.fromkeys(names))
        require(names, column_names(frame))
        if frame.implementation.is_pandas():
            frame = nw.from_native(storage.of_pandas(frame.to_native(), names))
        elif frame.implementation.is_pyarrow():
            frame = nw.from_native(storage.of_arrow(_by_position(frame, names).to_native()))
        else:
            frame = _by_position(frame, names)
        self.frame: Frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame

    def __len__(self) -> int:
        return len(self.frame)

    def is_text(self, name: str) -> bool:
        series = self.frame[name]
        is_other = _is_number(series) or series.dtype.is_temporal()
        return not is_other and (
            series.dtype in (nw.String, nw.Categorical, nw.Enum) or series.null_count() < len(series)
        )

    def kind(self, name: str) -> str | None:
        """What the column holds, in words; None if nothing, or levels that may be of any type."""
        series = self.frame[name]
        if series.null_count() == len(series) or self.is_declared_category(name):
            return None
        if series.dtype in (nw.Duration, nw.Time):
            return "durations" if series.dtype == nw.Duration else "times of day"
        if series.dtype.is_temporal():
            return "dates with a time zone" if getattr(series.dtype, "time_zone", None) else "dates"
        return "text" if self.is_text(name) else "numbers"

    def in_own_type(self, name: str) -> Any:
        """For a transform: dates as a pandas Series, text as a Categorical, and the rest as NumPy has it.

        A missing integer is 0 and a missing boolean False.
        """
        import pandas as pd

        series = self.frame[name]
        if self.is_text(name):
            return pd.Categorical.from_codes(*self.categories(name), ordered=True)
        if series.dtype.is_temporal():
            dates, zone = pd.Series(self.times(name)), self.zone(name)
            return dates.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else dates
        if series.dtype.is_integer():
            return (series.fill_null(0) if series.null_count() else series).to_numpy()
        return self.numbers(name) == 1 if series.dtype == nw.Boolean else self.numbers(name)

    def is_declared_category(self, name: str) -> bool:
        return self.frame[name].dtype in (nw.Categorical, nw.Enum)

    def declared_order(self, name: str) -> list | None:
        """Of the levels of a pandas category, a polars Enum or an ordered Arrow dictionary."""
        levels = storage.declared_order(self.frame[name])
        return None if levels is None else list(dict.fromkeys(map(storage.composed, levels)))

    def select(self, names: Sequence[str]) -> Frame:
        """A pandas frame keeps its index, even with no columns."""
        if self.frame.implementation.is_pandas():
            return nw.from_native(self.frame.to_native()[list(names)])
        return _by_position(self.frame, names)

    def labels(self, names: Sequence[str]) -> list[tuple]:
        """Each row's keys as Python values that compare alike from any kind of table."""

        def own(name: str) -> list:
            series = self.frame[name]
            values = (
                _exactly(self.times(name)) if series.dtype.is_temporal() else map(storage.composed, series.to_list())
            )
            return [None if absent else value for value, absent in zip(values, self.missing(name), strict=True)]

        return list(zip(*map(own, names), strict=True))

    def numbers(self, name: str) -> np.ndarray:
        """Floats, with NaN for what is missing. Dates count in days since 1970."""
        series = self.frame[name]
        if self.is_text(name) and series.null_count() < len(series):
            raise TypeError(
                f"The column {name!r} holds text such as {series.drop_nulls()[0]!r}, where numbers are needed."
            )
        if series.dtype.is_temporal():
            return inputs.as_array(name, self.times(name))
        if not _is_number(series):
            return np.full(len(self), np.nan)
        if storage.is_arrow(series) and not series.dtype.is_float():
            return storage.floats(storage.to_arrow(series))
        values = (series if series.dtype.is_float() else series.cast(nw.Float64)).to_numpy()
        return values if values.dtype.kind == "f" else values.astype(float)

    def rest(self, name: str) -> np.ndarray | None:
        """What `numbers` loses of each value."""
        dtype = self.frame[name].dtype
        if dtype in (nw.Int64, nw.UInt64):
            return inputs.rest_of(self.in_own_type(name))
        return inputs.rest_of(self.times(name)) if dtype.is_temporal() else None

    def times(self, name: str) -> np.ndarray:
        """Numbers, or NumPy's dates or durations. A time of day counts from midnight. For text, see `as_times`."""
        series = self.frame[name]
        if self.is_text(name):
            ids, labels = self.categories(name)
            if (found := as_times(labels)) is not None:
                absent = np.datetime64("NaT", "D") if found.dtype.kind == "M" else np.nan
                return found[ids] if (ids >= 0).all() else np.append(found, absent)[ids]
            raise ValueError(
                f"The column {name!r} holds labels such as {labels[0]!r}, which have no order in time. "
                "Convert it to dates or numbers."
            )
        if series.dtype == nw.Time or (series.dtype in (nw.Datetime, nw.Duration) and storage.is_arrow(series)):
            return storage.times(storage.to_arrow(series))
        if series.dtype.is_temporal():
            return durations.as_times(
                (series.cast(nw.Datetime("ms")) if series.dtype == nw.Date else series).to_numpy()
            )
        return series.to_numpy() if series.dtype.is_integer() and not series.null_count() else self.numbers(name)

    def zone(self, name: str) -> str | None:
        return getattr(self.frame[name].dtype, "time_zone", None)

    def missing(self, name: str) -> Bool[np.ndarray, " n"]:
        series = self.frame[name]
        return np.isnan(self.numbers(name)) if series.dtype.is_float() else series.is_null().to_numpy().astype(bool)

    def categories(self, name: str) -> tuple[Int[np.ndarray, " n"], list]:
        """Each row's position among the distinct values, or -1 if it has none; and those values."""
        ids, rows = self.groups([name])
        series = self.frame[name]
        labels = list(map(storage.composed, series[rows].to_list()))
        if series.dtype == nw.Time or getattr(series.dtype, "time_unit", None) == "ns":
            # Python's own types have no nanoseconds.
            exact = self.in_own_type(name).iloc[rows]
            for i in np.flatnonzero(exact.notna() & (exact.array.asi8 % 1000 != 0)):
                labels[i] = exact.iloc[i]
        if len(rows) and self.missing(name)[rows[-1]]:
            return np.where(ids == len(rows) - 1, -1, ids), labels[:-1]
        return ids, labels

    def groups(self, names: Sequence[str]) -> Groups:
        if not names or not len(self):
            return Groups(np.zeros(len(self), np.int8), np.zeros(0 if names else 1, int))
        return functools.reduce(keys.crossed, (keys.of_series(self.frame[name]) for name in names))


def _by_position(frame: Any, names: Sequence[str]) -> Any:
    """These columns, or else the first. polars would take some names for patterns."""
    return frame.select(nw.nth(list(map(frame.collect_schema().names().index, names)) or [0]))


def as_times(labels: list) -> np.ndarray | None:
    """Of the levels of a category, if they show their time: as 2024-01-31, 2024Q1, 2024 or 202401."""

    def as_month(quarter: re.Match) -> str:
        return f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}"

    with contextlib.suppress(TypeError, ValueError):
        if labels and not any(isinstance(label, str) for label in labels):
            return durations.as_times(labels)
        if labels and all(re.fullmatch(r"(19|20)\d{2,6}", a) and len(a) == len(labels[0]) for a in labels):
            return np.array(labels).astype(np.int64)
        labels = [re.sub(r"^(\d{4})[- ]?[Qq]([1-4])$", as_month, label) for label in labels]
        if all(label[4:5] == "-" for label in labels):
            with warnings.catch_warnings():  # NumPy reads times with an offset as UTC, but warns of it
                warnings.simplefilter("ignore")
                return np.array(labels, "datetime64" if labels else "M8[D]")
    return None


def _is_number(series: nw.Series) -> bool:
    return series.dtype.is_numeric() or series.dtype == nw.Boolean or storage.is_wide_decimal(series)


def _exactly(times: np.ndarray) -> list:
    """As Python's dates or durations, or as pandas' where those would lose nanoseconds."""
    rounded = times.astype(f"{times.dtype.kind}8[us]")
    values = rounded.tolist()
    for i in np.flatnonzero((rounded != times) & ~np.isnat(times)):
        import pandas as pd

        values[i] = pd.Timestamp(times[i]) if times.dtype.kind == "M" else pd.Timedelta(times[i])
    return values
