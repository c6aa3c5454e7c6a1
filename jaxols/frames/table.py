"""Columns of any kind of table as NumPy arrays, and NumPy arrays as that kind of table."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Int

from jaxols.arrays import inputs
from jaxols.estimators import durations

Frame = nw.DataFrame
_NUMBERS = ("decimal", "floating", "integer", "mixed-integer-float", "empty")


class Groups(NamedTuple):
    """Distinct keys in their order, with the missing one last."""

    ids: Int[np.ndarray, " n"]
    rows: Int[np.ndarray, " count"]  # one of each group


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
    """A narwhals frame, eager or lazy."""
    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        raise TypeError(
            f"data is a {type(data).__name__}, not a pandas, polars, pyarrow or Dask table, or an xarray Dataset."
        )
    return frame


def column_names(frame: Any) -> list[str]:
    """With the named levels of a pandas index."""
    index = nw.maybe_get_index(frame)
    return list(dict.fromkeys([*frame.collect_schema().names(), *filter(None, [] if index is None else index.names)]))


class Table:
    """Some columns of a table, in memory."""

    def __init__(self, frame: Any, names: Sequence[str]) -> None:
        names = list(dict.fromkeys(names))
        require(names, column_names(frame))
        if frame.implementation.is_pandas():
            frame = nw.from_native(_typed(frame.to_native(), names))
        else:
            frame = frame.select(names or frame.collect_schema().names()[:1])
        self.frame: Frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame

    def __len__(self) -> int:
        return len(self.frame)

    def is_text(self, name: str) -> bool:
        series = self.frame[name]
        is_other = series.dtype.is_numeric() or series.dtype.is_temporal() or series.dtype == nw.Boolean
        return not is_other and (
            series.dtype in (nw.String, nw.Categorical, nw.Enum) or series.null_count() < len(series)
        )

    def kind(self, name: str) -> str | None:
        """What the column holds, in words; None if nothing."""
        series = self.frame[name]
        if series.null_count() == len(series):
            return None
        if series.dtype.is_temporal():
            return "dates with a time zone" if getattr(series.dtype, "time_zone", None) else "dates"
        return (
            "text"
            if self.is_text(name) and not self.is_declared_category(name)
            else None
            if self.is_text(name)
            else "numbers"
        )

    def in_own_type(self, name: str) -> Any:
        """For a transform: dates as a pandas Series, text as a Categorical, and the rest as NumPy has it."""
        import pandas as pd

        series = self.frame[name]
        if self.is_text(name):
            return pd.Categorical.from_codes(*self.categories(name), ordered=True)
        if series.dtype.is_temporal():
            dates, zone = pd.Series(self.times(name)), getattr(series.dtype, "time_zone", None)
            return dates.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else dates
        return self.numbers(name) == 1 if series.dtype == nw.Boolean else self.times(name)

    def is_declared_category(self, name: str) -> bool:
        return self.frame[name].dtype in (nw.Categorical, nw.Enum)

    def declared_order(self, name: str) -> list | None:
        """Of the levels of a pandas category."""
        series = self.frame[name]
        has_order = series.implementation.is_pandas() and self.is_declared_category(name)
        return series.to_native().cat.categories.tolist() if has_order else None

    def select(self, names: Sequence[str]) -> Frame:
        """A pandas frame keeps its index, even with no columns."""
        if self.frame.implementation.is_pandas():
            return nw.from_native(self.frame.to_native()[list(names)])
        return self.frame.select(names)

    def labels(self, names: Sequence[str]) -> list[tuple]:
        """Each row's keys as Python values that compare alike from any kind of table."""

        def own(name: str) -> list:
            series = self.frame[name]
            values = (
                self.times(name).astype("M8[us]").tolist()
                if series.dtype in (nw.Date, nw.Datetime)
                else series.to_list()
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
        if not (series.dtype.is_numeric() or series.dtype == nw.Boolean):
            return np.full(len(self), np.nan)
        values = (series if series.dtype.is_float() else series.cast(nw.Float64)).to_numpy()
        return values if values.dtype.kind == "f" else values.astype(float)

    def times(self, name: str) -> np.ndarray:
        """Numbers or NumPy dates. Text must be ISO dates."""
        series = self.frame[name]
        if self.is_text(name):
            ids, labels = self.categories(name)
            try:
                return np.array([*labels, "NaT"], "datetime64")[ids]
            except ValueError:
                raise ValueError(
                    f"The column {name!r} holds text such as {labels[0]!r}. Convert it to dates."
                ) from None
        if series.dtype.is_temporal():
            return durations.as_times(
                (series.cast(nw.Datetime("ms")) if series.dtype == nw.Date else series).to_numpy()
            )
        return series.to_numpy() if series.dtype.is_integer() and not series.null_count() else self.numbers(name)

    def missing(self, name: str) -> Bool[np.ndarray, " n"]:
        series = self.frame[name]
        return np.isnan(self.numbers(name)) if series.dtype.is_float() else series.is_null().to_numpy().astype(bool)

    def categories(self, name: str) -> tuple[Int[np.ndarray, " n"], list]:
        """Each row's position among the distinct values, or -1 if it has none; and those values."""
        ids, rows = self.groups([name])
        labels = self.frame[name][rows].to_list()
        if len(rows) and self.missing(name)[rows[-1]]:
            return np.where(ids == len(rows) - 1, -1, ids), labels[:-1]
        return ids, labels

    def groups(self, names: Sequence[str]) -> Groups:
        if not names or not len(self):
            return Groups(np.zeros(len(self), np.int8), np.zeros(0 if names else 1, int))
        return functools.reduce(_crossed, (_groups(self.frame[name]) for name in names))


def _typed(frame: Any, names: list[str]) -> Any:
    """Columns of a pandas frame, with a type of their own in place of Python objects."""
    import pandas as pd

    def typed(column: Any) -> Any:
        if column.dtype.kind == "c":
            raise TypeError(f"The column {column.name!r} holds complex numbers, which cannot be fitted.")
        if isinstance(column.dtype, pd.SparseDtype):
            return typed(column.sparse.to_dense())
        if isinstance(column.dtype, pd.PeriodDtype):
            return column.dt.to_timestamp()
        kind = pd.api.types.infer_dtype(column, skipna=True) if column.dtype == object else None
        if kind in _NUMBERS:
            return column.astype("Int64") if kind == "integer" else column.where(column.notna(), np.nan).astype(float)
        if kind in ("date", "datetime"):
            return pd.to_datetime(column, utc=kind == "datetime")
        if (
            kind in ("mixed", "mixed-integer")
            and (words := column[column.map(lambda cell: isinstance(cell, str))]).size
        ):
            raise ValueError(
                f"The column {column.name!r} mixes other values with text: row {words.index[0]} has {words.iloc[0]!r}."
            )
        return column.astype("boolean") if kind == "boolean" else column

    def column(name: str) -> Any:
        return frame[name] if name in frame.columns else pd.Series(frame.index.get_level_values(name), frame.index)

    return pd.DataFrame({name: typed(column(name)) for name in names}, frame.index, copy=False)


def _groups(series: nw.Series) -> Groups:
    if series.dtype.is_float():  # NaN is missing too, and zero has one sign
        series = series.fill_nan(None) + 0.0
    heads = _run_heads(series)
    own = series if heads is None else series[heads]
    codes, order = _codes(own)
    rows = np.empty(int(codes.max()) + 1, np.intp)
    rows[codes] = np.arange(len(codes)) if heads is None else heads
    labels = (series[rows] if order is None else order[rows if heads is None else np.searchsorted(heads, rows)]).alias(
        "label"
    )
    by_label = labels.to_frame().with_row_index("code").sort("label", nulls_last=True)["code"].to_numpy()
    rank = np.empty(len(rows), np.int32)
    rank[by_label] = np.arange(len(rows))
    ids = rank.take(codes)
    return Groups(ids if heads is None else np.repeat(ids, np.diff(heads, append=len(series))), rows[by_label])


def _run_heads(series: nw.Series) -> np.ndarray | None:
    """Where each run of equal values begins, if runs are long. Comparing neighbours is far quicker than hashing."""

    def differs(own: Any) -> np.ndarray:
        native = own.to_native()
        if own.implementation.is_pandas():
            return np.asarray(native.array[1:] != native.array[:-1], bool)
        return (own[1:] != own[:-1]).to_numpy()

    if len(series) < 10_000 or series.null_count() or differs(series[:1000]).mean() > 0.2:
        return None
    return np.flatnonzero(np.r_[True, differs(series)])


def _codes(series: nw.Series) -> tuple[np.ndarray, nw.Series | None]:
    """A number from 0 for each distinct value; and what to sort by, if not by the values."""
    if series.implementation.is_pandas():
        return series.to_native().factorize(use_na_sentinel=False)[0], None
    import pyarrow as pa

    array, order = pa.chunked_array(series.to_native()), None
    if pa.types.is_dictionary(array.type):
        whole = array.unify_dictionaries().combine_chunks()
        if series.implementation.is_pyarrow():
            order = nw.from_native(
                pa.chunked_array([whole.indices if array.type.ordered else whole.dictionary_decode()]), series_only=True
            )
        array = pa.chunked_array([whole.indices])
    chunks = array.dictionary_encode(null_encoding="encode").chunks
    return np.concatenate([np.from_dlpack(chunk.indices) for chunk in chunks]), order


def _crossed(first: Groups, second: Groups) -> Groups:
    both, bound = first.ids.astype(np.int64) * len(second.rows) + second.ids, len(first.rows) * len(second.rows)
    if bound > 4 * len(both):
        _, rows, ids = np.unique(both, return_index=True, return_inverse=True)
        return Groups(ids, rows)
    rows = np.full(bound, -1)
    rows[both] = np.arange(len(both))
    return Groups((np.cumsum(rows >= 0, dtype=np.int32) - 1)[both], rows[rows >= 0])


def unused(name: str, taken: Container) -> str:
    return unused(f"{name}_ols", taken) if name in taken else name


def with_columns(frame: Frame | None, columns: Mapping[str, Any], backend: Any) -> Frame:
    """The frame with more columns. One whose name is taken gets the suffix _ols.

    A column of text comes as (labels, positions).
    """
    taken, new = set() if frame is None else set(frame.columns), {}
    for name, values in columns.items():
        taken.add(name := unused(name, taken))
        if isinstance(values, tuple):
            new[name] = nw.maybe_reset_index(nw.new_series(name, values[0], nw.String, backend=backend)[values[1]])
        else:
            new[name] = nw.new_series(name, np.ascontiguousarray(values), backend=backend)
    if frame is not None and frame.implementation.is_pandas():  # by position, whatever the index holds
        return nw.from_native(frame.to_native().assign(**{name: s.to_native().array for name, s in new.items()}))
    return nw.from_dict(new, backend=backend) if frame is None else frame.with_columns(*new.values())
