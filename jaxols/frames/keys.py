"""Numbers the distinct values of columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Int


class Groups(NamedTuple):
    """Distinct keys in their order, with the missing one last."""

    ids: Int[np.ndarray, " n"]
    rows: Int[np.ndarray, " count"]  # one of each group


def of_series(series: nw.Series) -> Groups:
    if series.dtype.is_float():  # NaN is missing too, and zero has one sign
        series = series.fill_nan(None) + 0.0
    heads = _run_heads(series)
    codes, order = _codes(series if heads is None else series[heads])
    rows = np.empty(int(codes.max()) + 1, np.intp)
    rows[codes] = np.arange(len(codes))
    labels = order[rows].alias("label").to_frame().with_row_index("code")
    by_label = labels.sort("label", nulls_last=True)["code"].to_numpy()
    rank = np.empty(len(rows), np.int32)
    rank[by_label] = np.arange(len(rows))
    ids = rank.take(codes)
    if heads is None:
        return Groups(ids, rows[by_label])
    return Groups(np.repeat(ids, np.diff(heads, append=len(series))), heads[rows[by_label]])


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
