"""Delimited text.

pyarrow parses the blocks in which every line is a row. It knows no comments and lets a quote stay open, so the other
blocks go line by line.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import gzip
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from jaxols.files import headers, missing
from jaxols.files.cells import Block, Cells
from jaxols.files.headers import Row, is_value
from jaxols.files.reading import Dialect

_DELIMITERS = ",;\t|"
_BLOCK_SIZE, _LONGEST_CELL = 2**21, 2**26  # in characters


class _OpenQuote(ValueError):
    pass


class Delimited(Cells):
    def __init__(self, path: Path, wanted: Sequence[str], dialect: Dialect, files: contextlib.ExitStack) -> None:
        csv.field_size_limit(_LONGEST_CELL)
        self._path, self._dialect, self._files = path, dialect, files
        self._delimiter = max(_DELIMITERS, key=lambda delimiter: self._score(delimiter, wanted))
        self.has_decimal_point = self._delimiter == ","
        super().__init__(wanted, dialect)

    def rows(self, delimiter: str | None = None) -> Iterator[Row]:
        file = self._open()
        return (row for row, _ in _records(file, file, delimiter or self._delimiter, 1))

    def _open(self) -> TextIO:
        opener = gzip.open if self._path.suffix.lower() == ".gz" else open
        return self._files.enter_context(opener(self._path, "rt", encoding=self._dialect.encoding))

    def _score(self, delimiter: str, wanted: Sequence[str]) -> tuple[int, bool, int]:
        best = 0, False, 0
        with contextlib.suppress(_OpenQuote):  # with the wrong delimiter, a quote may never close
            for row in headers.top(self.rows(delimiter)):
                best = max(best, headers.score(row, wanted))
        return best

    def _pieces(self, positions: list[int]) -> Iterator[Row | Block]:
        file = self._open()
        line = next(end for row, end in _records(file, file, self._delimiter, 1) if row.line == self._header.last_line)
        while text := file.read(_BLOCK_SIZE) + file.readline():
            if block := self._block(text, line, positions):
                yield block
                line += len(block[0])
                continue
            for row, end in _records(io.StringIO(text), file, self._delimiter, line):
                yield row
                line = end

    def _block(self, text: str, line: int, positions: Sequence[int]) -> Block | None:
        """None unless every line is plainly a row."""
        text = text.removesuffix("\n") + "\n"
        last = text[text.rfind("\n", 0, -1) + 1 : -1]
        if not any(is_value(cell.strip()) for cell in last.split(self._delimiter)):  # a footnote, or the next title
            return None
        if ("#" in text and re.search(r"(?m)^ *#", text)) or ('"' in text and ' "' in text):
            return None
        count, names = text.count("\n"), list(map(str, range(len(self.names))))
        own = [names[i] for i in dict.fromkeys(positions)]
        # A quote that is still open swallows the added row. The buffer is Arrow's own, because one of its threads may
        # be the last to hold it, and releasing a Python object while Python exits aborts the process.
        buffer = pa.scalar(text + '""' + self._delimiter * (len(names) - 1), pa.large_string()).as_buffer()
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(buffer),
                arrow_csv.ReadOptions(column_names=names, block_size=_BLOCK_SIZE // 4),
                arrow_csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True),
                arrow_csv.ConvertOptions(include_columns=own, column_types=dict.fromkeys(own, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        columns = [pc.utf8_trim_whitespace(column[:count]).combine_chunks() for column in table.columns]
        has_empty_row = functools.reduce(pc.and_, (pc.equal(column, "") for column in columns)).true_count
        has_header = pc.is_in(columns[0], pa.array([*self._header.used, self.names[positions[0]]])).true_count
        if len(table) != count + 1 or has_empty_row or has_header:
            return None
        return [*(columns[own.index(names[i])] for i in positions), pa.array(np.arange(line, line + count))]


def _records(lines: Iterator[str], more: Iterator[str], delimiter: str, line: int) -> Iterator[tuple[Row, int]]:
    """Each row with the number of the line after it. A quoted cell may run on into more."""
    for first in lines:
        cells, count = _record(first.removeprefix("\ufeff"), itertools.chain(lines, more), delimiter, line)
        yield Row(line, list(map(str.strip, cells))), line + count
        line += count


def _record(first: str, following: Iterator[str], delimiter: str, line: int) -> tuple[list[str], int]:
    """The cells of the row that begins with this line, and how many lines it takes."""
    if '"' not in first:
        return first.split(delimiter), 1
    lines, taken = itertools.tee(itertools.chain([first], () if first.startswith(("# ", "##")) else following))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        cells = next(reader)
        if reader.line_num == 1 or _is_one_row(list(itertools.islice(taken, reader.line_num)), delimiter):
            return cells, reader.line_num
    raise _OpenQuote(
        f"Line {line} opens a quote that it does not close, which would swallow the rows below. Close or remove it."
    )


def _is_one_row(lines: list[str], delimiter: str) -> bool:
    """Its quotes must be in order, and not be two stray ones, as ditto or inch marks are, with rows between them."""
    cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    first, last = ([cell.strip() for cell in line.split(delimiter)] for line in (lines[0], lines[-1]))
    if min(len(first), len(last)) < len(cells):
        return True
    # If they are rows, the last line has values where the first has them before the quote, and the reverse after it.
    quoted = next(i for i, cell in enumerate(cells) if "\n" in cell)
    twins = [last[i] if i < quoted else first[i - len(cells)] for i, cell in enumerate(cells) if is_value(cell.strip())]
    known = [cell for cell in twins if cell.lower() not in missing.AMONG_VALUES]
    return not (known and all(map(is_value, known)))
