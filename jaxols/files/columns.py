"""Gives each column of text its type, from its use in the formula and from its cells."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files import dates, missing, numbers
from jaxols.files.reading import LINE, BadCell, Dialect, ReadAgain, Role, Source, Use, refuse

_SAMPLE = 1000
_NUMERIC_SHARE = 0.05  # a column with more numbers than this is no category, unless the formula says so


class Typist:
    """It remembers what it has decided, so that every part of a file is read alike."""

    def __init__(self, source: Source, roles: Mapping[str, Role], dialect: Dialect) -> None:
        self._dialect = dialect
        self.uses = {name: max(role.uses) for name, role in roles.items()}
        self._columns = {name: _Column(name, roles[name], source, dialect) for name in roles if source.is_written(name)}

    def typed(self, part: pa.Table) -> pa.Table:
        arrays = {name: part[name].combine_chunks() for name in part.column_names}
        amounts = [arrays[name] for name in self._columns if self.uses[name] >= Use.ANY]
        for name, use in self.uses.items():
            cells = arrays[name]
            try:
                if name in self._columns:
                    arrays[name] = self._columns[name].read(cells, amounts)
                if use != Use.LABEL:
                    arrays[name] = missing.without_codes(arrays[name], self._dialect.na)
                if use >= Use.ANY:
                    missing.refuse_codes(arrays[name], self._dialect.real)
            except BadCell as bad:
                cell = cells[bad.row].cast(pa.string()).as_py()
                place = f" in line {part[LINE][bad.row]}" if LINE in arrays else ""
                raise ValueError(f"The column {name!r} has {cell!r}{place}, {bad.problem}.") from None
        return pa.table(arrays)


class _Column:
    """Its first cells choose a parser. If a later cell does not fit, labels and categories become text."""

    def __init__(self, name: str, role: Role, source: Source, dialect: Dialect) -> None:
        self._name, self._use, self._has_levels = name, max(role.uses), min(role.uses) < Use.ANY
        self._mark, self._has_decimal_point = dialect.decimal, source.has_decimal_point
        self._dates = dates.Reader(dialect.dates, dialect.first_year, role.is_on_the_clock)
        is_label = self._use == Use.LABEL
        self._no_value = {""} if is_label else missing.AMONG_VALUES.union(dialect.na)
        self._no_label = {""} if is_label or source.has_types else missing.ANYWHERE
        self._parser: Callable[[pa.Array], pa.Array] | None = self._whole if is_label else None
        self._was_blank = False
        self._amounts: list[pa.Array] = []
        self._spellings: dict[float, str] = {}  # of the levels that are numbers

    def read(self, cells: pa.Array, amounts: list[pa.Array]) -> pa.Array:
        """amounts are the columns that may show the decimal mark, should this one leave it open."""
        self._amounts = amounts
        if self._parser is None:
            self._parser = self._parser_for(cells)
            if self._was_blank and self._parser not in (None, self._numbers):
                raise ReadAgain
            self._was_blank = self._parser is None
        try:
            return (self._parser or self._numbers)(cells)
        except BadCell as bad:
            if self._parser == self._date:
                raise
            if self._use < Use.ANY:
                self._parser = self._numbers if (self._parser, self._use) == (self._whole, Use.CATEGORY) else self._text
                raise ReadAgain from None
            if self._use == Use.ANY:
                bad.problem += f", or write C({self._name}) if the column is a category"
            raise

    def _parser_for(self, cells: pa.Array) -> Callable[[pa.Array], pa.Array] | None:
        known = _sample(self._known(cells).drop_null())
        if not len(known):  # ratings such as * and ** are labels
            marks = missing.without_marks(cells, self._no_label).drop_null().unique()
            return self._text if len(marks) > 1 and self._use != Use.NUMBER else None
        if not _is_no_flag(known).true_count:
            return self._flags
        if self._use == Use.CATEGORY:  # a code such as 1.2.10 may look like a date
            return self._date if all(map(self._dates.recognises, known.unique()[:20].to_pylist())) else self._whole
        ends = known[0].as_py(), known[-1].as_py()
        if any(map(self._dates.recognises, ends)):
            return self._date
        if any(map(dates.is_duration, ends)):
            return lambda cells: dates.durations(self._known(cells))
        is_numeric = self._use == Use.NUMBER or numbers.share(known) > _NUMERIC_SHARE
        return self._numbers if is_numeric or _are_no_levels(self._known(cells).drop_null()) else self._text

    def _known(self, cells: pa.Array) -> pa.Array:
        return missing.without_marks(cells, self._no_value)

    def _date(self, cells: pa.Array) -> pa.Array:
        return self._dates.read(self._known(cells))

    def _flags(self, cells: pa.Array) -> pa.Array:
        cells = self._known(cells)
        refuse(_is_no_flag(cells), "which is not true or false. Mend that cell")
        return pc.equal(pc.ascii_lower(cells), "true")

    def _whole(self, cells: pa.Array) -> pa.Array:
        """Integers, if they would be written just as the cells are."""
        cells = self._known(cells)
        refuse(pc.invert(pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$")), "which is not a whole number")
        return cells.cast(pa.int64())

    def _text(self, cells: pa.Array) -> pa.Array:
        cells = missing.without_marks(cells, self._no_label)
        if self._use == Use.ANY and numbers.share(_sample(cells)) > _NUMERIC_SHARE:
            self._parser = self._numbers
            raise ReadAgain
        return cells

    def _numbers(self, cells: pa.Array) -> pa.Array:
        # The level 1.125 keeps its name if it is read with a point, but 1.200 would not.
        is_harmless = self._use == Use.CATEGORY and not pc.match_substring_regex(cells, r"\.\d\d0$").true_count
        self._mark = self._mark or numbers.decimal_mark(cells, self._amounts, self._has_decimal_point or is_harmless)
        if self._mark != "," and not self._has_levels:
            with contextlib.suppress(pa.ArrowInvalid):  # most columns hold only plain numbers
                return cells.cast(pa.float64())
        values = numbers.parse(self._known(cells), self._mark or ".")
        if self._has_levels:
            self._require_same_levels(cells, values)
        return values

    def _require_same_levels(self, cells: pa.Array, values: pa.Array) -> None:
        """As numbers, levels have their natural order. But 1.1 and 1.10 would merge, and 007 would lose its name."""
        if self._use == Use.CATEGORY:
            refuse(pc.match_substring_regex(cells, r"^[-+]?(0\d|\d{16})"), "which is a label")
        distinct = cells.filter(pc.is_finite(values)).unique()
        for cell, value in zip(distinct.tolist(), values.take(pc.index_in(distinct, cells)).tolist(), strict=True):
            if (twin := self._spellings.setdefault(value, cell)) != cell:
                raise BadCell(pc.equal(cells, cell), f"the same number as {twin!r} but another label. Write them alike")


def _sample(cells: pa.Array) -> pa.Array:
    return cells[:: len(cells) // _SAMPLE + 1]


def _is_no_flag(cells: pa.Array) -> pa.BooleanArray:
    return pc.invert(pc.is_in(pc.ascii_lower(cells), pa.array(["true", "false", None])))


def _are_no_levels(cells: pa.Array) -> bool:
    """But amounts or dates in an unknown form: many numbers with a unit, or digits and hardly a repeat."""
    distinct = cells.unique()
    pattern = r"\d" if len(distinct) > 0.8 * len(cells) else r"^-?[\d.,]+ ?\p{Ll}+$"
    return len(distinct) > 20 and not pc.match_substring_regex(distinct, pattern).false_count
