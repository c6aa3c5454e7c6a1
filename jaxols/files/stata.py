"""A Stata file, which pandas reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from jaxols.files import headers
from jaxols.files.reading import Source, Use


class Stata(Source):
    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self._path = path
        with pd.read_stata(path, iterator=True) as reader:
            self._columns = list(reader.variable_labels())
        self.names = headers.spelt(self._columns, wanted)

    def batches(self, uses: Mapping[str, Use]) -> Iterator[pa.RecordBatch]:
        columns = [self._columns[self.names.index(name)] for name in uses]
        stored = pd.read_stata(self._path, columns=columns, convert_dates=False, convert_categoricals=False)
        shown = pd.read_stata(self._path, columns=columns)
        arrays = [_column(stored[name], shown[name], use) for name, use in zip(columns, uses.values(), strict=True)]
        yield pa.record_batch([pa.chunked_array([array]).combine_chunks() for array in arrays], list(uses))


def _column(stored: pd.Series, shown: pd.Series, use: Use) -> pa.Array:
    """Stata stores numbers, and shows some of them as labels or dates."""
    if isinstance(shown.dtype, pd.CategoricalDtype):
        is_all_labelled = all(isinstance(level, str) for level in shown.cat.categories)
        is_category = use < Use.ANY or (use == Use.ANY and is_all_labelled)
        return pa.array(shown.cat.rename_categories(str) if is_category else stored)
    if shown.dtype.kind == "M" and (shown.dt.year == stored).any():  # a year stays a number, as in any other file
        return pa.array(stored)
    return pa.array(shown if shown.dtype.kind in "Mfiu" else shown.mask(shown == ""))
