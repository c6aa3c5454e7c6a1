"""Gives each column of text its type, from its use in the formula and from its cells."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files import dates, durations, labels, missing, numbers
from jaxols.files.reading import BadCell, Dialect, ReadAgain, Role, Source, Use

_SAMPLE = 1000
_NUMERIC_SHARE = 0.05  # a column with more numbers than this is no category, unless the formula says so

Kind = Literal["whole", "text", "flag", "date", "duration", "number"]


class _Written(NamedTuple):
    text: pa.Array
    stored: pa.Array | None  # those of a workbook's cells that are numbers

    @classmethod
    def of(cls, cells: pa.Array) -> _Written:
        return cls(*cells.flatten()) if pa.types.is_struct(cells.type) else cls(cells, None)

    @property
    def unparsed(self) -> pa.Array:
        return self.text if self.stored is None else pc.if_else(self.stored.is_valid(), None, self.text)


class Typist:
    """It remembers what it has decided, so that every part of a file is read alike."""

    def __init__(self, source: Source, roles: Mapping[str, Role], dialect: Dialect) -> None:
        self._source, self._dialect = source, dialect
        self.uses = {name: max(role.uses) for name, role in roles.items()}
        written = filter(source.is_written, roles)
        self._columns = {name: _Column(name, roles[name], source.has_types, dialect) for name in written}

    def typed(self, part: pa.Table, start: int) -> pa.Table:
        """start is the number of rows before the part."""
        arrays = {name: part[name].combine_chunks() for name in part.column_names}
        written = {name: _Written.of(arrays[name]) for name in self._columns}
        for name, column in self._columns.items():
            column.examine(written[name])
        # A column that could be read either way, such as 1.234, follows the others. Codes such as 1.10 show nothing.
        marks = {column.mark for column in self._columns.values() if column.mark and column.use >= Use.ANY}
        for name, array in arrays.items():
            with self._located(name, written[name].text if name in written else array, start):
                if name in written:
                    self._columns[name].follow(marks, self._source.has_decimal_point, written[name])
                    array = self._columns[name].read(written[name])
                arrays[name] = self._cleaned(array, self.uses[name])
        return pa.table(arrays)

    def _cleaned(self, array: pa.Array, use: Use) -> pa.Array:
        absent = () if use == Use.LABEL else self._dialect.na
        if labels.is_text(array.type):
            return labels.normalised(array, absent)
        if pa.types.is_floating(array.type) or pa.types.is_integer(array.type):
            array = missing.without_codes(array, absent)
            if use >= Use.ANY:
                missing.refuse_codes(array, self._dialect.real)
        return array

    @contextlib.contextmanager
    def _located(self, name: str, cells: pa.Array, start: int) -> Iterator[None]:
        try:
            yield
        except BadCell as bad:
            line = self._source.line_of(start + bad.row, self.uses)
            cell, place = cells[bad.row].cast(pa.string()).as_py(), f" in line {line}" if line else ""
            raise ValueError(f"The column {name!r} has {cell!r}{place}, {bad.problem}") from None


class _Column:
    def __init__(self, name: str, role: Role, has_nulls: bool, dialect: Dialect) -> None:
        use = max(role.uses)
        self.name, self.use, self.mark = name, use, dialect.decimal
        self._has_levels = min(role.uses) < Use.ANY
        self._kind: Kind | None = "whole" if use == Use.LABEL else None
        self._dates = dates.Reader(dialect.dates, dialect.first_year, role.is_on_the_clock)
        self._no_value = {""} if use == Use.LABEL else missing.AMONG_VALUES.union(dialect.na)
        self._no_label = {""} if use == Use.LABEL or has_nulls else missing.ANYWHERE
        self._was_blank = False
        self._spellings: dict[float, str] = {}  # of the levels that are numbers

    def examine(self, cells: _Written) -> None:
        """Settles the kind and the decimal mark, as far as these cells show them."""
        if self._kind is None:
            self._kind = self._kind_of(cells.text)
            if self._was_blank and self._kind not in (None, "number"):
                raise ReadAgain
            self._was_blank = self._kind is None
        if self._kind == "number" and not self.mark:
            self.mark = numbers.decimal_mark(cells.unparsed[:_SAMPLE]) or numbers.decimal_mark(cells.unparsed)

    def follow(self, marks: set[str], has_decimal_point: bool, cells: _Written) -> None:
        """Takes the mark of the other columns, if its own cells leave it open."""
        if self._kind != "number" or self.mark or not (is_open := numbers.is_ambiguous(cells.unparsed)).true_count:
            return
        if len(marks) == 1:
            (self.mark,) = marks
        elif has_decimal_point and not pc.match_substring(cells.unparsed, ",").true_count:
            self.mark = "."
        else:
            raise BadCell(
                is_open, "whose mark may separate decimals or thousands. Say which with --decimal . or --decimal ,"
            )

    def read(self, cells: _Written) -> pa.Array:
        if self._kind == "text":
            return self._text(cells.text)
        if self._kind == "date":
            return self._dates.read(self._known(cells.text))
        try:
            match self._kind:
                case "whole":
                    return numbers.whole(self._known(cells.text))
                case "flag":
                    return _flags(self._known(cells.text))
                case "duration":
                    return durations.parse(self._known(cells.text))
            return self._numbers(cells)
        except BadCell as bad:
            if self.use < Use.ANY:
                self._kind = "number" if (self._kind, self.use) == ("whole", Use.CATEGORY) else "text"
                raise ReadAgain from None
            bad.problem += f", or write C({self.name}) if the column is a category." if self.use == Use.ANY else "."
            raise

    def _kind_of(self, cells: pa.Array) -> Kind | None:
        known = _sample(self._known(cells).drop_null())
        if not len(known):  # ratings such as * and ** are labels
            marks = missing.without_marks(cells, self._no_label).drop_null().unique()
            return "text" if len(marks) > 1 and self.use != Use.NUMBER else None
        if pc.is_in(pc.ascii_lower(known), pa.array(["true", "false"])).false_count == 0:
            return "flag"
        ends = known[0].as_py(), known[-1].as_py()
        if self.use == Use.CATEGORY:  # a code such as 1.2.10 may look like a date
            if all(map(self._dates.recognises, known.unique()[:20].to_pylist())):
                return "date"
        elif any(map(self._dates.recognises, ends)):
            return "date"
        elif any(map(durations.recognises, ends)):
            return "duration"
        if self.use == Use.NUMBER or numbers.share(known) > _NUMERIC_SHARE:
            return "whole" if self.use == Use.CATEGORY else "number"
        return "text"

    def _known(self, cells: pa.Array) -> pa.Array:
        return missing.without_marks(cells, self._no_value)

    def _text(self, cells: pa.Array) -> pa.Array:
        cells = missing.without_marks(cells, self._no_label)
        if self.use == Use.ANY and (numbers.share(_sample(cells)) or 0) > _NUMERIC_SHARE:
            self._kind = "number"
            raise ReadAgain
        return cells

    def _numbers(self, cells: _Written) -> pa.Array:
        values = numbers.parse(cells.unparsed, self.mark or ".", self._known)
        values = values if cells.stored is None else pc.coalesce(cells.stored, values)
        if self._has_levels:
            self._require_same_levels(cells.text, values)
        return values

    def _require_same_levels(self, cells: pa.Array, values: pa.Array) -> None:
        """As numbers, levels have their natural order. But 1.1 and 1.10 would merge, and 007 would lose its name."""
        distinct = cells.filter(values.is_valid()).unique()
        for cell, value in zip(
            distinct.to_pylist(), values.take(pc.index_in(distinct, cells)).to_pylist(), strict=True
        ):
            if value == value and (twin := self._spellings.setdefault(value, cell)) != cell:
                raise BadCell(pc.equal(cells, cell), f"the same number as {twin!r} but another label. Write them alike")
            if self.use == Use.CATEGORY and numbers.is_code(cell):
                raise BadCell(pc.equal(cells, cell), "which is a label")


def _sample(cells: pa.Array) -> pa.Array:
    return cells[:: len(cells) // _SAMPLE + 1]


def _flags(cells: pa.Array) -> pa.Array:
    lower = pc.ascii_lower(cells)
    if (is_stray := pc.invert(pc.is_in(lower, pa.array(["true", "false", None])))).true_count:
        raise BadCell(is_stray, "which is not true or false. Mend that cell")
    return pc.equal(lower, "true")
