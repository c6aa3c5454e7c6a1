"""Numbers the distinct values of columns."""

from __future__ import annotations

import unicodedata
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Int

from jaxols.backends import threads
from jaxols.frames import storage
from jaxols.frames.storage import composed


class Groups(NamedTuple):
    """Distinct keys in their order, with the missing one last."""

    ids: Int[np.ndarray, " n"]
    rows: Int[np.ndarray, " count"]  # one of each group


def of_series(series: nw.Series) -> Groups:
    if series.dtype.is_nested():
        raise TypeError(f"The column {series.name!r} holds lists or records. Make a column of each part.")
    if series.dtype.is_float():  # NaN is missing too, and zero has one sign
        series = series.fill_nan(None) + 0.0
    if (heads := _run_heads(series)) is not None:
        ids, rows = _sorted(series[heads])
        return Groups(np.repeat(ids, np.diff(heads, append=len(series))), heads[rows])
    parts = threads.slices(len(series))
    return _sorted(series) if len(parts) == 1 else _in_parts(series, parts)


def _in_parts(series: nw.Series, parts: list[slice]) -> Groups:
    """Each core hashes its own rows, and only one row of each value that it finds is looked at again."""
    size = len(series) // len(parts)
    found = threads.mapped(lambda part: _as_they_come(series[part])[0], parts, size)
    heads = np.concatenate([own.rows + part.start for own, part in zip(found, parts, strict=True)])
    groups, ids = _sorted(series[heads]), np.empty(len(series), np.int32)
    ranks = np.split(groups.ids, np.cumsum([len(own.rows) for own in found]))
    threads.mapped(lambda i: ranks[i].take(found[i].ids, out=ids[parts[i]], mode="clip"), range(len(parts)), size)
    return Groups(ids, heads[groups.rows])


def _as_they_come(series: nw.Series) -> tuple[Groups, nw.Series]:
    """In no order; and what to sort them by."""
    codes, order = _codes(series)
    rows = np.empty(int(codes.max()) + 1, np.intp)
    rows[codes] = np.arange(len(codes))
    return Groups(codes, rows), order


def _sorted(series: nw.Series) -> Groups:
    (codes, rows), order = _as_they_come(series)
    labels = order[rows].alias("label").to_frame().with_row_index("code")
    by_label = labels.sort("label", nulls_last=True)["code"].to_numpy()
    rank, rows = np.empty(len(rows), np.int32), rows[by_label]
    rank[by_label] = np.arange(len(rows))
    if series.dtype in (nw.String, nw.Categorical, nw.Enum):
        is_plain = series.dtype == nw.String or not series.implementation.is_pyarrow()
        if not _is_composed(labels["label"] if is_plain else series[rows]):
            merged = _merged(series[rows])
            rank, rows = merged.ids[rank], rows[merged.rows]
    return Groups(rank.take(codes), rows)


def _is_composed(labels: nw.Series) -> bool:
    """Every piece of a composed text is composed, so one look at all labels together will do."""
    import pyarrow as pa

    if labels.implementation.is_pandas():
        values = labels.to_native().array
        values = values.categories.array if hasattr(values, "categories") else values
        if not isinstance(values, nw.get_native_namespace(labels).arrays.ArrowExtensionArray):
            text = "".join([label for label in np.asarray(values).tolist() if isinstance(label, str)])
            return unicodedata.is_normalized("NFC", text)
        labels = nw.from_native(pa.table({"label": values})["label"], series_only=True)
    array = storage.to_arrow(labels)
    value_type = getattr(array.type, "value_type", array.type)
    if value_type not in (pa.string(), pa.large_string()):
        return True
    texts = (chunk.buffers()[2] or b"" for chunk in array.cast(value_type).chunks)
    return all(unicodedata.is_normalized("NFC", str(text, "utf-8", "replace")) for text in texts)


def _merged(labels: nw.Series) -> Groups:
    """Of distinct labels in their order: those that differ only in their Unicode form are one."""
    spelt = [None if absent else label for label, absent in zip(labels.to_list(), labels.is_null(), strict=True)]
    keys = list(map(composed, spelt))
    distinct = [key for key in dict.fromkeys(keys) if key is not None]
    if storage.declared_order(labels) is None:
        distinct.sort()
    position = {key: i for i, key in enumerate(distinct + [None] * (None in keys))}
    ids, rows = np.array([position[key] for key in keys], np.int32), np.empty(len(position), np.intp)
    rows[ids] = np.arange(len(ids))
    as_composed = np.flatnonzero([key == label for key, label in zip(keys, spelt, strict=True)])
    rows[ids[as_composed]] = as_composed  # of several spellings, this one stands for the group
    return Groups(ids, rows)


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


def _codes(series: nw.Series) -> tuple[np.ndarray, nw.Series]:
    """A number from 0 for each distinct value; and what to sort them by."""
    if series.implementation.is_pandas():
        return series.to_native().factorize(use_na_sentinel=False)[0], series
    import pyarrow as pa

    array, order = pa.chunked_array(series.to_native()), series
    if pa.types.is_dictionary(array.type):
        whole = array.unify_dictionaries().combine_chunks()
        if series.implementation.is_pyarrow():
            order = nw.from_native(
                pa.chunked_array([whole.indices if array.type.ordered else whole.dictionary_decode()]), series_only=True
            )
        array = pa.chunked_array([whole.indices])
    chunks = array.dictionary_encode(null_encoding="encode").chunks
    return np.concatenate([np.from_dlpack(chunk.indices) for chunk in chunks]), order


def crossed(first: Groups, second: Groups) -> Groups:
    both, bound = first.ids.astype(np.int64) * len(second.rows) + second.ids, len(first.rows) * len(second.rows)
    if bound > 4 * len(both):
        _, rows, ids = np.unique(both, return_index=True, return_inverse=True)
        return Groups(ids, rows)
    rows = np.full(bound, -1)
    rows[both] = np.arange(len(both))
    return Groups((np.cumsum(rows >= 0, dtype=np.int32) - 1)[both], rows[rows >= 0])
