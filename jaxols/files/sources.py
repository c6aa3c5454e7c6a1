"""Files as batches of columns. pyarrow reads them; the names that the formula uses find the header."""

from __future__ import annotations

import abc
import codecs
import csv
import io
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

_DELIMITERS = ",;\t|"
_TOTALS = {"total", "totals", "total:", "grand total", "sum", "summe"}
_HEAD_BYTES, _HEAD_ROWS = 2**20, 100
_BLOCK_BYTES, _BLOCK_ROWS = 2**20, 2**16


class Source(Protocol):
    names: list[str]  # spelt as they were asked for, where only case or padding differs

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]: ...


def open_source(path: Path, wanted: Sequence[str], encoding: str, sheet: str | None) -> Source:
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (".parquet", ".pq"):
        return Parquet(path, wanted)
    return (
        Workbook(path, wanted, sheet)
        if suffix in (".xlsx", ".xlsm", ".xls", ".ods")
        else Delimited(path, wanted, encoding)
    )


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).strip().strip('"').casefold().split())


def _spelt(cells: Sequence[str], wanted: Sequence[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    spelling = {folded(name): name for name in wanted if name not in cells}
    names = [cell if cell in wanted else spelling.get(folded(cell), cell) for cell in cells]
    for name in wanted:
        if names.count(name) > 1:
            raise ValueError(f"The file has {names.count(name)} columns named {name!r}. Rename all but one.")
    return names


class _Header(NamedTuple):
    matches: int
    line: int
    cells: list[str]
    width: int  # of the rows below


def _header(rows: Iterable[tuple[int, list[str]]], wanted: Sequence[str]) -> _Header:
    """The first of the numbered rows that has the most of the wanted names; failing that, the most cells."""
    sought = set(map(folded, wanted))
    filled = [(line, cells) for line, cells in itertools.islice(rows, _HEAD_ROWS) if "".join(cells).strip()]
    scores = [(len(sought & set(map(folded, cells))), len(cells)) for _, cells in filled]
    if not filled:
        return _Header(0, 0, [], 0)
    best = scores.index(max(scores))
    (line, cells), below = filled[best], filled[min(best + 1, len(filled) - 1)][1]
    # A separator at the end of the rows, or of the header alone, adds no column.
    shorter, longer = sorted([cells, below], key=len)
    width = len(cells) if "".join(longer[len(shorter) :]).strip() else len(below)
    return _Header(scores[best][0], line, cells[:width], width)


class Cells(abc.ABC):
    """A source whose columns are all text."""

    names: list[str]
    header: _Header
    delimiter: str | None = None

    @abc.abstractmethod
    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the number of its line."""

    def line_of(self, matches: Callable[[list[str]], bool]) -> int:
        """The first line below the header whose cells match. It reads the file again, so it is for error messages."""
        return next((line for line, cells in self.rows() if line > self.header.line and matches(cells)), 0)

    @abc.abstractmethod
    def columns(self, positions: list[int]) -> Iterator[list[pa.Array]]:
        """The cells of these columns, some rows at a time."""

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Trimmed, and without empty rows. The first column tells those from rows that only have gaps."""
        first, heads = next(i for i, cell in enumerate(self.names) if cell), pa.array([], pa.string())
        for columns in self.columns([first, *map(self.names.index, names)]):
            batch = pa.record_batch(list(map(pc.utf8_trim_whitespace, columns)), ["", *names])
            empty = pc.equal(batch[0], "")
            for column in batch.columns[1:]:
                empty = pc.and_(empty, pc.equal(column, "")) if empty.true_count else empty
            batch = batch.filter(pc.invert(empty)) if empty.true_count else batch
            heads = batch[0] if len(batch) else heads
            yield batch.remove_column(0)
        if len(heads) and folded(last := heads[-1].as_py()) in _TOTALS and pc.equal(heads, last).true_count == 1:
            line = self.line_of(lambda cells: len(cells) > first and cells[first].strip() == last)
            raise ValueError(f"Line {line} begins with {last!r}, so it seems to sum the rows above. Remove it.")


class Delimited(Cells):
    def __init__(self, path: Path, wanted: Sequence[str], encoding: str) -> None:
        self._path, self._encoding = path, encoding
        with self._open() as stream:
            head = codecs.getincrementaldecoder(encoding)().decode(stream.read(_HEAD_BYTES))
        headers = {d: _header(self._numbered(io.StringIO(head, newline=""), d), wanted) for d in _DELIMITERS}
        self.delimiter, self.header = max(headers.items(), key=lambda item: (item[1].matches, len(item[1].cells)))
        if not self.header.cells:
            raise ValueError("The file is empty.")
        self.names = _spelt(self.header.cells, wanted)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        with io.TextIOWrapper(self._open(), self._encoding, newline="") as lines:
            yield from self._numbered(lines, self.delimiter or ",")

    def columns(self, positions: list[int]) -> Iterator[list[pa.Array]]:
        own, misfits = list(map(str, positions)), []

        def misfit(row: Any) -> str:
            if not row.text.strip(f' \t"{self.delimiter}'):
                return "skip"
            misfits.append(row.actual_columns)
            return "error"

        options = (
            arrow_csv.ReadOptions(
                column_names=list(map(str, range(self.header.width))),
                skip_rows=self.header.line,
                encoding=self._encoding,
                block_size=_BLOCK_BYTES,
            ),
            arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=misfit),
            arrow_csv.ConvertOptions(
                include_columns=list(dict.fromkeys(own)), column_types=dict.fromkeys(own, pa.string())
            ),
        )
        if not self.line_of(lambda cells: bool("".join(cells).strip())):
            return
        try:
            with self._open() as stream:
                for batch in arrow_csv.open_csv(stream, *options):
                    yield [batch[name] for name in own]
        except pa.ArrowInvalid:
            line = self.line_of(lambda cells: [len(cells)] == misfits[:1] and bool("".join(cells).strip()))
            if not misfits:
                raise
            raise ValueError(
                f"Line {line} has {misfits[0]} cells, but the header has {self.header.width}. "
                f"Remove it if it is a note, and quote any cell that holds {self.delimiter!r}."
            ) from None

    def _open(self) -> Any:
        return pa.input_stream(str(self._path), "gzip" if self._path.suffix.lower() == ".gz" else None)

    @staticmethod
    def _numbered(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader((line.removeprefix("\ufeff") for line in lines), delimiter=delimiter)
        try:
            for cells in reader:
                yield reader.line_num, cells
        except csv.Error:  # with the wrong delimiter, a quote may never close
            return


class Workbook(Cells):
    """The sheet that is named, or else the one that has the columns."""

    def __init__(self, path: Path, wanted: Sequence[str], sheet: str | None) -> None:
        from python_calamine import CalamineError, CalamineWorkbook

        from jaxols.frames.table import require

        try:
            book = CalamineWorkbook.from_path(str(path))
        except CalamineError as error:
            raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
        require([sheet] if sheet else [], book.sheet_names, "sheet")
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(False)
            for name in ([sheet] if sheet else book.sheet_names)
        }
        headers = {name: _header(self._numbered(rows), wanted) for name, rows in sheets.items()}
        best = max(headers, key=lambda name: (headers[name].matches, bool(headers[name].cells)))
        if len(rivals := [name for name in headers if headers[name].matches == len(set(wanted))]) > 1:
            raise ValueError(
                f"The sheets {', '.join(map(repr, rivals))} all have these columns. Choose one with --sheet."
            )
        self._rows, self.header = sheets[best], headers[best]
        self.names = _spelt(self.header.cells, wanted)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        return self._numbered(self._rows)

    def columns(self, positions: list[int]) -> Iterator[list[pa.Array]]:
        yield [pa.array([_as_text(row[i]) for row in self._rows[self.header.line :]], pa.string()) for i in positions]

    @staticmethod
    def _numbered(rows: list[list]) -> Iterator[tuple[int, list[str]]]:
        return ((line, list(map(_as_text, row))) for line, row in enumerate(rows, 1))


def _as_text(cell: Any) -> str:
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


class Parquet:
    """A file, or a folder of them whose subfolders may be named key=value."""

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        from pyarrow import dataset

        files = (
            sorted(
                file
                for file in path.rglob("*")
                if file.suffix.lower() in (".parquet", ".pq") and file.is_file() and file.name[0] not in "._"
            )
            if path.is_dir()
            else [path]
        )
        if not files:
            raise ValueError(f"The folder {path} holds no .parquet files.")
        whole = dataset.dataset(list(map(str, files)), partitioning="hive", partition_base_dir=str(path))
        self._fragments = list(whole.get_fragments())
        self._schema = pa.unify_schemas(
            [whole.schema, *(f.physical_schema for f in self._fragments)], promote_options="permissive"
        )
        self.names = _spelt(self._schema.names, wanted)

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import dataset, parquet

        fields = [self._schema.field(self.names.index(name)) for name in names]
        for fragment in self._fragments:
            keys = dataset.get_partition_keys(fragment.partition_expression)
            stored = [field.name for field in fields if field.name in fragment.physical_schema.names]
            with parquet.ParquetFile(fragment.path, buffer_size=_BLOCK_BYTES, pre_buffer=False) as file:
                for batch in file.iter_batches(_BLOCK_ROWS, columns=stored):
                    columns = (
                        batch[field.name].cast(field.type)
                        if field.name in stored
                        else pa.repeat(pa.scalar(keys.get(field.name), field.type), len(batch))
                        for field in fields
                    )
                    yield pa.record_batch(list(columns), list(names))
