"""A Parquet file, or a folder of them whose subfolders may be named key=value."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import dataset, parquet

from jaxols.files import headers
from jaxols.files.reading import Source, Use
from jaxols.frames import storage

_BUFFER_BYTES, _BLOCK_ROWS = 2**20, 2**16


class _File(NamedTuple):
    path: Path
    schema: pa.Schema
    keys: dict[str, str | None]  # from the names of its folders

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with parquet.ParquetFile(self.path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield from file.iter_batches(_BLOCK_ROWS, columns=[name for name in columns if name in self.schema.names])


class Parquet(Source):
    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self._files = [_File(file, _schema(file), _keys(file.relative_to(path))) for file in _parts(path)]
        first = self._files[0].schema.names  # with any name that it has twice
        every = dict.fromkeys(name for file in self._files for name in (*file.schema.names, *file.keys))
        self._columns = [*first, *(name for name in every if name not in first)]
        self.names = headers.spelt(["" if c.startswith("__index_level_") else c for c in self._columns], wanted)
        self._levels = functools.cache(self._find_levels)

    def is_written(self, name: str) -> bool:
        return not self._types(self._columns[self.names.index(name)])

    def batches(self, uses: Mapping[str, Use]) -> Iterator[pa.RecordBatch]:
        columns = [self._columns[self.names.index(name)] for name in uses]
        kinds = [(column, self._common_type(column), self._levels(column)) for column in columns]
        for file in self._files:
            for batch in file.batches(columns):
                arrays = []
                for column, kind, levels in kinds:
                    is_stored = column in batch.column_names
                    values = batch[column] if is_stored else pa.repeat(pa.scalar(file.keys.get(column)), len(batch))
                    arrays.append(values.cast(kind) if levels is None else _on(levels, values))
                yield pa.record_batch(arrays, list(uses))

    def _types(self, column: str) -> set[pa.DataType]:
        return {file.schema.field(column).type for file in self._files if column in file.schema.names}

    def _common_type(self, column: str) -> pa.DataType:
        kinds = [_plain(kind) for kind in self._types(column)] or [pa.string()]
        try:
            return pa.unify_schemas([pa.schema({column: kind}) for kind in kinds], promote_options="permissive")[0].type
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            listed = " and ".join(sorted(map(str, kinds)))
            raise ValueError(f"The files hold {column!r} as {listed}. Write them again with one type.") from None

    def _find_levels(self, column: str) -> pa.Array | None:
        """Of a category, in the order that it declares, or else sorted. Each batch may have levels of its own."""
        kinds = list(filter(pa.types.is_dictionary, self._types(column)))
        if not kinds:
            return None
        found: list[pa.Array] = []
        for file in self._files:
            for batch in file.batches([column]):
                if batch.num_columns:
                    own = batch[0].dictionary_encode().dictionary.cast(self._common_type(column))
                    found += [] if any(map(own.equals, found)) else [own]
        longest = max(found, key=len, default=pa.array([], pa.string()))
        agree = all(longest.filter(pc.is_in(longest, own)).equals(own) for own in found)
        is_ordered = any(kind.ordered for kind in kinds)
        if is_ordered and not agree:
            raise ValueError(f"The files order the levels of {column!r} differently. Write them again with one list.")
        # pandas keeps its categories in order even if it does not rank them. Others list them as they occur.
        if agree and (is_ordered or self._files[0].schema.pandas_metadata):
            return longest
        return pa.concat_arrays([longest, *found]).unique().sort()


def _parts(path: Path) -> list[Path]:
    """pyarrow passes over what is hidden or temporary. A damaged part must fail, so only other formats are left out."""
    if not path.is_dir():
        return [path]
    if (path / "_delta_log").exists():
        raise ValueError(f"{path} is a Delta table, whose files include deleted rows. Export it as plain Parquet.")
    found = (
        path / Path(file).relative_to(path.resolve()) for file in dataset.dataset(path.resolve(), pa.schema([])).files
    )
    if not (parts := sorted(filter(_is_parquet, found))):
        raise ValueError(f"The folder {path} holds no Parquet files. Names that begin with . or _ are passed over.")
    return parts


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in (".parquet", ".pq") or file.read(4) == b"PAR1"


def _schema(path: Path) -> pa.Schema:
    try:
        return parquet.read_schema(path)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _keys(relative: Path) -> dict[str, str | None]:
    """As text, because pyarrow would read 007 as 7."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in relative.parent.parts if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _plain(kind: pa.DataType) -> pa.DataType:
    """One type for the several ways to store the same values."""
    values = pa.array([], kind.value_type if pa.types.is_dictionary(kind) else kind)
    return storage.of_arrow(pa.table({"values": values}))[0].type


def _on(levels: pa.Array, values: pa.Array) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(pc.index_in(values.cast(levels.type), levels), levels, ordered=True)
