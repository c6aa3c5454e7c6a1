"""The many ways in which pandas and Arrow store a column, reduced to the few that the rest works with."""

from __future__ import annotations

import contextlib
import unicodedata
from decimal import Decimal
from typing import Any

import narwhals as nw
import numpy as np

_NUMBERS = ("decimal", "floating", "integer", "mixed-integer-float", "empty")


def name_of(label: Any) -> str:
    """What a formula calls a pandas column: 0 is `0`, ("Close", "AAPL") is Close_AAPL, and ("y", "") is y."""
    return "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def composed(label: Any) -> Any:
    """Text in Unicode's form NFC, so that é is one label whether it was stored as one character or as two."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def of_pandas(frame: Any, names: list[str]) -> Any:
    """These columns or levels of the index."""
    import pandas as pd

    columns, levels = list(map(name_of, frame.columns)), list(map(name_of, frame.index.names))

    def column(name: str) -> Any:
        if name not in columns:
            index = frame.index  # pandas 2 takes a whole number for a position, unless there are several levels
            level = index.get_level_values(index.names[levels.index(name)]) if len(levels) > 1 else index
            return pd.Series(level.get_level_values(0), index)
        if columns.count(name) > 1:
            labels = [label for label in frame.columns if name_of(label) == name]
            raise ValueError(f"The columns {labels[0]!r} and {labels[1]!r} both go by the name {name!r}. Rename one.")
        return frame.iloc[:, columns.index(name)]

    return pd.DataFrame({name: _typed(column(name)) for name in names}, frame.index, copy=False)


def of_arrow(table: Any) -> Any:
    import pyarrow as pa

    return pa.table(list(map(_plain, table.columns)), names=table.column_names)


def is_arrow(series: nw.Series) -> bool:
    return series.implementation.is_pyarrow() or hasattr(series.to_native().dtype, "pyarrow_dtype")


def to_arrow(series: nw.Series) -> Any:
    import pyarrow as pa

    array = series.to_native() if series.implementation.is_pyarrow() else series.to_arrow()
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def is_wide_decimal(series: nw.Series) -> bool:
    """narwhals does not know decimal256."""
    if series.dtype != nw.Unknown or not is_arrow(series):
        return False
    import pyarrow as pa

    return pa.types.is_decimal(to_arrow(series).type)


def declared_order(series: nw.Series) -> list | None:
    if series.dtype not in (nw.Categorical, nw.Enum):
        return None
    if series.implementation.is_pandas():
        return series.to_native().cat.categories.tolist()
    if series.implementation.is_pyarrow():
        array = series.to_native()
        return array.unify_dictionaries().combine_chunks().dictionary.to_pylist() if array.type.ordered else None
    return list(series.dtype.categories) if isinstance(series.dtype, nw.Enum) else None


def floats(array: Any) -> np.ndarray:
    """The nearest ones. Arrow's own cast refuses integers above 2**53, and misses for decimals such as 0.35."""
    import pyarrow as pa

    array = array.cast(pa.large_string()) if pa.types.is_decimal(array.type) else array
    return array.cast(pa.float64(), safe=False).to_numpy()


def times(array: Any) -> np.ndarray:
    """In their own unit, and dates in UTC."""
    import pyarrow as pa

    if pa.types.is_time(array.type):
        array = array.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    return array.to_numpy()


def _plain(array: Any) -> Any:
    """An Arrow column in a type that Arrow can sort and take rows of."""
    import pyarrow as pa
    import pyarrow.compute as pc

    own = array.type
    if pa.types.is_run_end_encoded(own):
        return _plain(pc.run_end_decode(array))
    if pa.types.is_dictionary(own):
        if any(chunk.dictionary.null_count for chunk in array.chunks):  # such rows would not count as missing
            return _plain(array.cast(own.value_type)).dictionary_encode()
        plain = pa.dictionary(own.index_type, _plain_type(own.value_type), own.ordered)
    else:
        plain = _plain_type(own)
    return array if plain == own else array.cast(plain)


def _plain_type(own: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_decimal(own) and own.bit_width < 128:
        return pa.decimal128(own.precision, own.scale)
    plainer = {
        pa.string_view(): pa.large_string(),
        pa.binary_view(): pa.large_binary(),
        pa.float16(): pa.float32(),
        pa.date64(): pa.timestamp("ms"),
    }
    return next((plain for other, plain in plainer.items() if other == own), own)


def _typed(column: Any) -> Any:
    """A pandas column, with a type of its own in place of Python objects."""
    import pandas as pd

    if isinstance(column.dtype, pd.ArrowDtype):
        return _arrow_backed(column)
    if column.dtype.kind == "c":
        raise TypeError(f"The column {column.name!r} holds complex numbers, which cannot be fitted.")
    if isinstance(column.dtype, pd.SparseDtype):
        return _typed(column.sparse.to_dense())
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        import pyarrow as pa

        return column.dt.tz_convert(pa.timestamp("s", column.dt.tz).tz)  # narwhals knows a zone only by its name
    kind = pd.api.types.infer_dtype(column, skipna=True) if column.dtype == object else None
    if kind == "mixed":  # pandas does not skip NaT among times of day
        kind = pd.api.types.infer_dtype(column.dropna())
    if kind in _NUMBERS:
        return _numbers(column, kind)
    if kind in ("date", "datetime", "datetime64"):
        return pd.to_datetime(column, utc=any(getattr(cell, "tzinfo", None) for cell in column.dropna().iloc[:1]))
    if kind in ("timedelta", "timedelta64"):
        return pd.to_timedelta(column)
    if kind == "time":
        if any(cell.tzinfo for cell in column.dropna()):
            raise ValueError(f"The column {column.name!r} holds times of day with a zone. Add dates, or drop the zone.")
        return column.where(column.notna(), None).astype("time64[us][pyarrow]")
    if kind in ("mixed", "mixed-integer") and (words := column[column.map(lambda cell: isinstance(cell, str))]).size:
        raise ValueError(
            f"The column {column.name!r} mixes other values with text: row {words.index[0]} has {words.iloc[0]!r}."
        )
    return column.astype("boolean") if kind == "boolean" else column


def _numbers(column: Any, kind: str) -> Any:
    """Of Python's numbers. Long ids become Arrow's decimals, since as floats they would merge."""
    import pandas as pd
    import pyarrow as pa

    rounded = column.where(column.notna(), np.nan).astype(float)
    largest = rounded.abs().max()
    if kind == "integer" and largest < 2**63:
        return column.astype("Int64")
    if kind in ("integer", "decimal") and 2**53 <= largest < 1e76:
        exact = [None if absent else Decimal(str(cell)) for cell, absent in zip(column, rounded.isna(), strict=True)]
        with contextlib.suppress(pa.ArrowInvalid):  # too many digits
            return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(exact)), column.index)
    return rounded


def _arrow_backed(column: Any) -> Any:
    """A dictionary becomes a Categorical, since pandas can neither sort nor number the former."""
    import pandas as pd
    import pyarrow as pa

    array = _plain(column.array.__arrow_array__())
    if not pa.types.is_dictionary(array.type):
        return pd.Series(pd.arrays.ArrowExtensionArray(array), column.index, copy=False)
    values = array.cast(pa.dictionary(pa.int32(), array.type.value_type, array.type.ordered)).to_pandas().array
    if not values.ordered:
        values = values.reorder_categories(values.categories[values.categories.map(composed).argsort()])
    return pd.Series(values, column.index)
