"""Finds a table's header by the names that the fit uses."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxols.files import missing

_TOP_ROWS = 100
_YEAR = re.compile(r"(19|20)\d\d")
_VALUE = re.compile(r"(?i)[^\w#]*\d(?:\d|[^\w^=]|[ET](?=[-+\d]))*Z?|[-+]?inf|true|false")


def is_value(cell: str) -> bool:
    """Whether it looks like a number, a date or a flag. A unit such as 1/s or 2015=100 does not."""
    return _VALUE.fullmatch(cell) is not None


class Row(NamedTuple):
    line: int
    cells: list[str]  # trimmed

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))

    @property
    def has_values(self) -> bool:
        return any(map(is_value, self.cells))

    @property
    def has_hash(self) -> bool:
        """Whether it begins as a comment does."""
        return self.cells[0].startswith("#") and self.cells[0].lower() not in missing.ANYWHERE


class Header(NamedTuple):
    row: Row
    names: list[str]
    used: frozenset[str]  # the cells that the fit names
    last_line: int  # of any further header rows
    below: list[Row]  # the table's first rows

    @classmethod
    def of(cls, rows: Iterable[Row], wanted: Sequence[str]) -> Header:
        """Of the table that begins with these rows."""
        first, *below = top(rows)
        further = []
        while below and _continues_header(below[0], below[1:]):
            further.append(below.pop(0))
        sample = next((row for row in below if not row.has_hash), first)
        # A separator at the end of the rows, or of the header alone, adds no column.
        shorter, longer = sorted([first.cells, sample.cells], key=len)
        width = len(first.cells if any(longer[len(shorter) :]) else sample.cells)
        names = spelt([*_uncommented(first, wanted), *[""] * width][:width], wanted)
        used = frozenset(cell for cell, name in zip(first.cells, names, strict=False) if name in wanted)
        # A column also goes by the cells under its name, and one without a name by its position.
        aliases = [*(row.cells for row in further), ["" if name else by_position(i) for i, name in enumerate(names)]]
        for cells in aliases:
            for i, name in enumerate(spelt(cells[:width], [name for name in wanted if name not in names])):
                if name in wanted and name not in names and names[i] not in wanted:
                    names[i] = name
        return cls(first, names, used, [first, *further][-1].line, below)

    def is_repeated_in(self, row: Row) -> bool:
        """Whether the row heads a table that has the same columns, as far as the fit uses them."""
        if not self.used.issubset(row.cells):
            return False
        own, other = set(self.row.filled), set(row.filled)
        return len(own & other) >= min(len(own), 2) and not any(map(is_value, other - own))


def top(rows: Iterable[Row]) -> Iterator[Row]:
    """The first rows that are not empty. Comments count for little, since some files begin with hundreds."""
    count = 0.0
    for row in rows:
        if any(row.cells):
            yield row
            if (count := count + (0.1 if row.has_hash else 1)) >= _TOP_ROWS:
                return


def score(row: Row, wanted: Sequence[str]) -> tuple[int, bool, int]:
    """The header is the row with the most of the wanted names; failing that, with the most cells."""
    matches = set(map(folded, wanted)) & set(map(folded, _uncommented(row, wanted)))
    return len(matches), not row.has_hash, len(row.cells)


def find(rows: Iterable[Row], wanted: Sequence[str]) -> Row:
    """The header of the first table that has the columns."""
    rows = list(top(rows))
    if not rows:
        raise ValueError("The file is empty.")
    best = max(range(len(rows)), key=lambda i: score(rows[i], wanted))
    header = Header.of(rows[best:], wanted)
    narrower = (rows[i] for i in range(best) if header.is_repeated_in(rows[i]) and rows[i + 1].has_values)
    return next(narrower, rows[best])


def by_position(index: int) -> str:
    return f"column{index + 1}"


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).strip().strip('"').casefold().split())


def spelt(cells: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The names as they were asked for, where only case or padding differs."""
    cells = [cell.strip() for cell in cells]
    spelling = {folded(name): name for name in wanted if name not in cells}
    names = [cell if cell in wanted else spelling.get(folded(cell), cell) for cell in cells]
    for name in wanted:
        if names.count(name) > 1:
            raise ValueError(f"The file has {names.count(name)} columns named {name!r}. Rename all but one.")
    return names


def _uncommented(row: Row, wanted: Sequence[str]) -> list[str]:
    """NumPy, for one, writes its header as a comment."""
    first, *others = row.cells
    is_name = folded(first) in map(folded, wanted) or first == "#"
    return row.cells if is_name else [first.removeprefix("#").strip(), *others]


def _numbers_the_columns(row: Row, below: list[Row]) -> bool:
    """With 1, 2, 3 or with years. Unlike data, it has brackets, or no label where all rows below have one."""
    cells = [cell.strip("()") for cell in row.filled]
    are_years = all(map(_YEAR.fullmatch, cells)) and not any(_YEAR.fullmatch(other.cells[-1]) for other in below)
    if len(cells) < 2 or not (are_years or cells == [str(i + 1) for i in range(len(cells))]):
        return False
    has_labels = len(below) > 2 and all(other.cells[0] and not is_value(other.cells[0]) for other in below)
    return has_labels or all(cell.startswith("(") for cell in row.filled)


def _continues_header(row: Row, below: list[Row]) -> bool:
    """Units, tickers and the like: no values, a word above a column of values, and no label of the rows below."""
    if row.has_values:
        return _numbers_the_columns(row, below)
    words = {i: cell for i, cell in enumerate(row.cells) if cell.lower() not in missing.AMONG_VALUES}
    under = [
        (words[i], cell) for other in below if other.has_values for i, cell in enumerate(other.cells) if i in words
    ]
    if not words:  # a line of dashes
        return True
    return any(is_value(cell) for _, cell in under) and not any(word == cell for word, cell in under)
