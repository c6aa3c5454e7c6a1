"""Tells a table's rows from what stands around them: comments, titles, footnotes and further tables."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files import headers
from jaxols.files.headers import Header, Row, is_value
from jaxols.files.reading import HEADING, LINE, Dialect, Source, Use

_BLOCK_ROWS = 2**14
_LISTED_TABLES = 12

Block = list[pa.Array]  # some columns, and then the line of each row


class Cells(Source):
    """A file that is laid out in lines and cells, for people to read."""

    has_types = False
    has_decimal_point = False

    def __init__(self, wanted: Sequence[str], dialect: Dialect) -> None:
        self._dialect = dialect
        self._header = Header.of(self._rows_from(headers.find(self.rows(), wanted).line), wanted)
        if dialect.table is not None:
            tables = list(itertools.islice(self._tables(), dialect.table))
            if len(tables) < dialect.table:
                raise ValueError(f"There is no table {dialect.table} with these columns, only {self._listing()}.")
            self._header = Header.of(self._rows_from(tables[-1][0]), wanted)
        self.names = self._header.names

    @abc.abstractmethod
    def rows(self) -> Iterator[Row]:
        """All that the file has."""

    def _pieces(self, positions: list[int]) -> Iterator[Row | Block]:
        """Below the header. A source may hand over as a block what can only be rows of the table."""
        return self._rows_from(self._header.last_line + 1)

    def batches(self, uses: Mapping[str, Use]) -> Iterator[pa.RecordBatch]:
        used = list(map(self.names.index, uses))
        start = min(row.cells.index(row.filled[0]) for row in [self._header.row, *self._header.below])
        positions = [*used, start, min(start + 1, len(self.names) - 1)]
        for *columns, first, second, lines in self._blocks(positions, 0 in used):
            heading = pc.binary_join_element_wise(first, second, "\t")
            yield pa.record_batch([*columns, lines, heading], [*uses, LINE, HEADING])

    def _blocks(self, positions: list[int], uses_first_column: bool) -> Iterator[Block]:
        for kind, run in itertools.groupby(self._body(self._pieces(positions), uses_first_column), type):
            if kind is not Row:
                yield from run  # type: ignore[misc]
                continue
            while rows := list(map(self._whole, itertools.islice(run, _BLOCK_ROWS))):  # type: ignore[arg-type]
                columns = [pa.array([row.cells[i] for row in rows], pa.string()) for i in positions]
                yield [*columns, pa.array([row.line for row in rows])]

    def _body(self, pieces: Iterator[Row | Block], uses_first_column: bool) -> Iterator[Row | Block]:
        """Lines without values are a title if a header follows, and footnotes if they end the file after a gap."""
        texts: list[Row] = []
        attached = None  # how many of the texts precede the first empty line
        for piece in pieces:
            if isinstance(piece, Row):
                if not any(piece.cells):
                    attached = len(texts) if attached is None else attached
                    continue
                if self._header.is_repeated_in(piece):
                    if self._dialect.table is None:
                        raise ValueError(
                            f"The file has several tables with these columns: {self._listing()}. "
                            "Choose one, as in --table 1, or remove the later headers if they are one table."
                        )
                    yield from texts[: attached or 0]
                    return
                if piece.has_hash and self._is_comment(piece, uses_first_column):
                    continue
                if not piece.has_values:
                    texts.append(piece)
                    continue
            yield from texts
            yield piece
            texts, attached = [], None
        yield from texts[:attached]

    def _is_comment(self, row: Row, uses_first_column: bool) -> bool:
        """A whole row that begins with # may have been commented out, or have a label such as #1."""
        if self._dialect.comments is not None:
            return self._dialect.comments
        if len(row.cells) != len(self.names) or not row.has_values:
            return True
        below = self._header.below
        is_label = uses_first_column and not any(is_value(other.cells[0]) for other in below)
        if is_label or all(other.has_hash for other in below):
            return False
        raise ValueError(
            f"Line {row.line} begins with {row.cells[0]!r}, so it may be a comment or a row. "
            "Say which with --comments or --no-comments."
        )

    def _whole(self, row: Row) -> Row:
        if len(row.cells) != len(self.names):
            raise ValueError(
                f"Line {row.line} has {len(row.cells)} cells, but the header has {len(self.names)}. "
                "Remove it if it is a note, and quote any cell that holds the separator."
            )
        return row

    def _rows_from(self, line: int) -> Iterator[Row]:
        return itertools.dropwhile(lambda row: row.line < line, self.rows())

    def _tables(self) -> Iterator[tuple[int, str]]:
        """The line of each header, and the title just above it."""
        above = Row(0, [""])
        for row in self.rows():
            if row.line >= self._header.row.line and self._header.is_repeated_in(row):
                yield row.line, "" if above.has_values else ", ".join(above.filled)
            above = row

    def _listing(self) -> str:
        tables = list(itertools.islice(self._tables(), _LISTED_TABLES + 1))
        entries = [
            f"{i} in line {line}" + (f" ({title!r})" if title else "") for i, (line, title) in enumerate(tables, 1)
        ]
        return ", ".join(entries[:_LISTED_TABLES]) + (" and more" if len(tables) > _LISTED_TABLES else "")
