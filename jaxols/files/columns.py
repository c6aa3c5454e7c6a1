"""Gives each column of text its type, from its use in the formula and from its cells."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Mapping
from typing import NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files import dates, numbers
from jaxols.files.sources import Cells

_ABSENT = ["", "na", "n/a", "#n/a", "#na", "nan", "null", "<na>", "\\n", "nat"]
_NO_NUMBER = [*_ABSENT, "none", "nil", "missing", "n.a.", "n.a", "-", "--", "---", "–", "—", ".", "..", "...", "?"]
_SAMPLE = 1000
_NUMERIC_SHARE = 0.05  # a column with more numbers than this is no category, unless the formula says so


class Use(enum.Enum):
    """In the order in which one use outranks another."""

    LABEL = 0  # of groups or clusters
    CATEGORY = 1
    ANY = 2
    NUMBER = 3


class ReadAgain(Exception):
    """A column has turned out to be of another type than its first cells were."""


class Typist:
    """It remembers what it has decided, so that every batch of a file is read alike."""

    def __init__(self, source: Cells, uses: Mapping[str, Use], decimal: str | None, order: str | None) -> None:
        self._source, self._uses, self._order = source, uses, order
        self._kinds: dict[str, str] = {}
        self._marks = dict.fromkeys(uses, decimal) if decimal else {}
        self._forms: dict[str, list[str]] = {}
        self._was_blank: set[str] = set()

    def typed(self, batch: pa.Table) -> pa.Table:
        cells = {name: batch[name].combine_chunks() for name in batch.column_names}
        for name, own in cells.items():
            if name not in self._kinds:
                self._decide(name, own)
        self._decide_marks({name: own for name, own in cells.items() if self._kinds.get(name) == "number"})
        return pa.table({name: self._read(name, own) for name, own in cells.items()})

    def _decide(self, name: str, cells: pa.Array) -> None:
        use, known = self._uses[name], _without(cells, _NO_NUMBER).drop_null()
        known = known.take(list(range(0, len(known), len(known) // _SAMPLE + 1))) if len(known) else known
        if use == Use.LABEL:
            kind = "whole"
        elif not len(known):
            self._was_blank.add(name)
            return
        elif pc.is_in(pc.utf8_lower(known), pa.array(["true", "false"])).false_count == 0:
            kind = "flag"
        elif forms := dates.forms(known[0].as_py(), self._order) or dates.forms(known[-1].as_py(), self._order):
            kind, self._forms[name] = "date", forms
        else:
            kind = "number" if use == Use.NUMBER or numbers.share(known) > _NUMERIC_SHARE else "text"
        self._kinds[name] = kind
        if name in self._was_blank and kind != "number":
            raise ReadAgain

    def _decide_marks(self, columns: Mapping[str, pa.Array]) -> None:
        """A column that could be read either way, such as 1.234, follows the others."""
        unsure: dict[str, str] = {}
        for name, cells in columns.items():
            if name not in self._marks:
                mark, either = numbers.decimal_mark(cells[:_SAMPLE])
                mark, either = (mark, either) if mark else numbers.decimal_mark(cells)
                self._marks |= {name: mark} if mark else {}
                unsure |= {name: either} if either and not mark else {}
        marks = set(self._marks.values())
        for name, cell in unsure.items():
            if len(marks) != 1 and ("," in cell or self._source.delimiter == ";"):
                self._refuse(
                    name,
                    cell,
                    "whose mark may separate decimals or thousands. Say which with --decimal . or --decimal ,",
                )
            self._marks[name] = next(iter(marks)) if len(marks) == 1 else "."

    def _read(self, name: str, cells: pa.Array) -> pa.Array:
        kind = self._kinds.get(name, "number")
        if kind in ("whole", "label"):
            return self._labels(name, _without(cells, [""]))
        if kind == "text":
            return self._text(name, _without(cells, _ABSENT))
        if kind == "number" and self._marks.get(name) != ",":
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(pa.float64())
        cells = _without(cells, _NO_NUMBER)
        if kind == "date":
            return self._dates(name, cells)
        found = numbers.parse(cells, self._marks.get(name) or ".") if kind == "number" else _flags(cells)
        if not isinstance(found, str):
            return found
        if self._uses[name] == Use.CATEGORY:
            self._kinds[name] = "text"
            raise ReadAgain
        advice = f", or write C({name}) if the column is a category" * (self._uses[name] == Use.ANY)
        self._refuse(
            name,
            found,
            f"which is not {'a number' if kind == 'number' else 'true or false'}. Mend or empty that cell{advice}.",
        )

    def _labels(self, name: str, cells: pa.Array) -> pa.Array:
        """Whole numbers if that changes no label."""
        if self._kinds[name] == "label":
            return cells
        if pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$").false_count == 0:
            return cells.cast(pa.int64())
        self._kinds[name] = "label"
        raise ReadAgain

    def _text(self, name: str, cells: pa.Array) -> pa.Array:
        if self._uses[name] == Use.ANY and (numbers.share(cells[:: len(cells) // _SAMPLE + 1]) or 0) > _NUMERIC_SHARE:
            self._kinds[name] = "number"
            raise ReadAgain
        return cells

    def _dates(self, name: str, cells: pa.Array) -> pa.Array:
        found = {form: dates.parse(cells, form) for form in self._forms[name]}
        readings = {form: times for form, times in found.items() if not isinstance(times, str)}
        if not readings:
            stray = max(found.values(), key=lambda cell: pc.index(cells, cell).as_py())
            self._refuse(name, stray, "which is not a date written like the others.")
        first, *others = readings.values()
        for other in others:
            if (differs := pc.not_equal(first, other)).true_count:
                self._refuse(
                    name,
                    cells.filter(differs)[0].as_py(),
                    "which could be more than one date. Give the order with --dates dmy, mdy or ymd.",
                )
        self._forms[name] = list(readings)
        return first

    def _refuse(self, name: str, cell: str, problem: str) -> NoReturn:
        at = self._source.names.index(name)
        line = self._source.line_of(lambda cells: len(cells) > at and cells[at].strip() == cell)
        raise ValueError(f"The column {name!r} has {cell!r}{f' in line {line}' if line else ''}, {problem}")


def _without(cells: pa.Array, spellings: list[str]) -> pa.Array:
    """With nulls for these spellings of a missing value, in any case."""
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(spellings)), None, cells)


def _flags(cells: pa.Array) -> pa.Array | str:
    lower = pc.ascii_lower(cells)
    strays = cells.filter(pc.invert(pc.is_in(lower, pa.array(["true", "false", None]))))
    return strays[0].as_py() if len(strays) else pc.equal(lower, "true")
