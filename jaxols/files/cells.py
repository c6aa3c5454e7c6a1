"""Tells a table's rows from what stands around them: comments, titles, footnotes and further tables."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from jaxols.files import headers, totals
from jaxols.files.headers import Header, Row, is_value
from jaxols.files.reading import Dialect, Source, Use

_BLOCK_ROWS = 2**14
_LISTED_TABLES = 12


class Block(NamedTuple):
    """Some rows of the table, by column."""

    lines: Sequence[int]
    columns: list[pa.Array]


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

    def _column(self, rows: list[Row], position: int) -> pa.Array:
        return pa.array([row.cells[position] for row in rows], pa.string())

    def batches(self, uses: Mapping[str, Use]) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch(block.columns, list(uses)) for block in self._blocks(uses))

    def line_of(self, row: int, uses: Mapping[str, Use]) -> int | None:
        lines = itertools.chain.from_iterable(block.lines for block in self._blocks(uses))
        return next(itertools.islice(lines, row, None))

    def _blocks(self, uses: Mapping[str, Use]) -> Iterator[Block]:
        used = {self.names.index(name): use for name, use in uses.items()}
        recent: list[Row] = []
        for kind, run in itertools.groupby(self._body(list(used)), type):
            if kind is Block:
                yield from run  # type: ignore[misc]
                continue
            while rows := list(map(self._whole, itertools.islice(run, _BLOCK_ROWS))):  # type: ignore[arg-type]
                recent = recent[-100:] + rows
                totals.refuse_sums(rows, used, self._dialect.real)
                yield Block([row.line for row in rows], [self._column(rows, position) for position in used])
        totals.refuse_last(recent, used, self._dialect.real)

    def _body(self, positions: list[int]) -> Iterator[Row | Block]:
        """Lines without values are a title if a header follows, and footnotes if they end the file after a gap."""
        texts: list[Row] = []
        attached = None  # how many of the texts precede the first empty line
        for piece in self._pieces(positions):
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
                if piece.has_hash and self._is_comment(piece, positions):
                    continue
                if not piece.has_values:
                    texts.append(piece)
                    continue
            yield from texts
            yield piece
            texts, attached = [], None
        yield from texts[:attached]

    def _is_comment(self, row: Row, positions: list[int]) -> bool:
        """A whole row that begins with # may have been commented out, or have a label such as #1."""
        if self._dialect.comments is not None:
            return self._dialect.comments
        if len(row.cells) != len(self.names) or not row.has_values:
            return True
        below = self._header.below
        is_label = 0 in positions and not any(is_value(other.cells[0]) for other in below)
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
