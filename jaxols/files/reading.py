"""What the sources of tables and the readers of their columns share."""

from __future__ import annotations

import abc
import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

# Columns that a text file or a workbook adds: each row's line, and its first two cells with a tab between them.
LINE, HEADING = "\0line", "\0heading"


class Dialect(NamedTuple):
    """What a file cannot always tell of itself. Each field is an option of the command."""

    encoding: str
    decimal: str | None
    dates: str | None
    first_year: int | None
    sheet: str | None
    table: int | None
    comments: bool | None
    na: Sequence[str]
    real: Sequence[str]


class Use(enum.IntEnum):
    """What the fit does with a column, in the order in which one use outranks another."""

    LABEL = 0  # of groups or clusters
    CATEGORY = 1
    ANY = 2
    NUMBER = 3


class Role(NamedTuple):
    """All that the fit does with a column."""

    uses: frozenset[Use]
    is_on_the_clock: bool  # whether its local time matters, should it hold dates


class Source(abc.ABC):
    names: list[str]  # spelt as they were asked for, where only case or padding differs; empty for a nameless column
    has_types = True
    has_decimal_point = True  # so that 1.234 is not a thousand and more

    @abc.abstractmethod
    def batches(self, uses: Mapping[str, Use]) -> Iterator[pa.RecordBatch]:
        """These columns, some rows at a time."""

    def is_written(self, name: str) -> bool:
        """Whether the column is text that has yet to get its type."""
        return not self.has_types


class ReadAgain(Exception):
    """A column has turned out to be of another type than its first cells were."""


class BadCell(Exception):
    """The first of the cells that are marked, and a clause that says what is wrong with it and what to do."""

    def __init__(self, marked: pa.BooleanArray, problem: str) -> None:
        self.row, self.problem = pc.index(marked, True).as_py(), problem


def refuse(marked: pa.BooleanArray, problem: str) -> None:
    if marked.true_count:
        raise BadCell(marked, problem)
