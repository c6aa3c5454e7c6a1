"""Dates as people write them."""

import contextlib
import datetime
import itertools
import re

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files import zones
from jaxols.files.reading import BadCell

_ISO = "ISO8601"
_POSIX_FIRST_YEAR = 1969  # of the hundred in which strptime puts a year of two digits

_IN_ANY_COUNTRY = [
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%Y/%m", "%d.%m.%Y", "%d.%m.%y",
    *(form.replace("%b", month).replace("%Y", year) for month in ("%b", "%B") for year in ("%Y", "%y")
      for form in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%d%b%Y")),
    "%b %Y", "%B %Y", "%a, %d %b %Y", "%A, %B %d, %Y",
]  # fmt: skip
_BY_ORDER = {
    order: [mark.join([first, second, year]) for mark in "/-" for year in ("%Y", "%y")]
    for order, (first, second) in {"dmy": ("%d", "%m"), "mdy": ("%m", "%d")}.items()
} | {"ymd": ["%y-%m-%d", "%y/%m/%d"]}
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_NUMBER = re.compile(r"[+-]?[\d,]*\.?[\d,]*([eE][+-]?\d+)?")  # fromisoformat would take 20240131.12 for noon


class Reader:
    """Of one column. It remembers what the dates have shown so far of their form, century and zone."""

    def __init__(self, order: str | None, first_year: int | None, is_on_the_clock: bool) -> None:
        self._order, self._first_year, self._is_on_the_clock = order, first_year, is_on_the_clock
        self._forms: list[str] = []
        self._zone: zones.Finder | None = None
        self._years: set[int] = set()

    def recognises(self, cell: str) -> bool:
        """If so, the column is to be written like this cell."""
        zoned = re.match(zones.PATTERN, cell)
        self._forms = _forms(zoned["clock"] if zoned else cell, self._order)
        self._zone = zones.Finder(self._is_on_the_clock) if zoned else None
        return bool(self._forms)

    def read(self, cells: pa.Array) -> pa.Array:
        clocks, offsets = zones.split(cells) if self._zone else (cells, None)
        readings = {form: _parse(clocks, form) for form in self._forms}
        self._forms = [form for form, times in readings.items() if times.null_count == cells.null_count]
        if not self._forms:
            problem = "which is not a date written like the others."
            strays = (BadCell(pc.and_(cells.is_valid(), times.is_null()), problem) for times in readings.values())
            raise max(strays, key=lambda stray: stray.row)
        times, *others = (readings[form] for form in self._forms)
        for other in others:
            if (differs := pc.not_equal(times, other)).true_count:
                raise BadCell(
                    differs, "which could be more than one date. Give the order with --dates dmy, mdy or ymd."
                )
        if "%y" in self._forms[0]:
            times = _from_year(self._first_year or self._evident_first_year(pc.year(times)), times)
        return self._zone.located(times, offsets) if self._zone else times

    def _evident_first_year(self, years: pa.Array) -> int:
        """POSIX's, unless that puts dates in the future. An unbroken run of years through 1969 began before it."""
        next_year = datetime.date.today().year + 1
        self._years.update(years.drop_null().unique().to_pylist())
        if max(self._years, default=0) <= next_year:
            return _POSIX_FIRST_YEAR
        past = sorted(year - 100 if year > next_year else year for year in self._years)
        if _POSIX_FIRST_YEAR not in past or len(past) == 100 or past[-1] - past[0] >= len(past):
            raise BadCell(
                pc.equal(years, pc.max(years)),
                "whose century is not clear. Give the earliest year that the file may have, as in --first-year 1950.",
            )
        return past[0]


def _from_year(first: int, times: pa.Array) -> pa.Array:
    """Moved by whole centuries into the hundred years that begin with this one."""
    months = (clock := times.to_numpy(zero_copy_only=False)).astype("M8[M]")
    centuries = (pc.year(times).fill_null(first).to_numpy() - first) // 100
    return pa.array(months - 1200 * centuries.astype("m8[M]") + (clock - months), times.type, from_pandas=True)


def _forms(cell: str, order: str | None) -> list[str]:
    """Every way to read this cell. order is "dmy", "mdy" or "ymd", if the user has said."""
    if not 6 <= len(cell) <= 60 or sum(map(str.isdigit, cell)) < 3 or _NUMBER.fullmatch(cell):
        return []
    with contextlib.suppress(ValueError):
        datetime.datetime.fromisoformat(cell)
        return [_ISO]
    days = _IN_ANY_COUNTRY + (_BY_ORDER[order] if order else [*_BY_ORDER["dmy"], *_BY_ORDER["mdy"], "%y-%m-%d"])
    found = []
    for day, clock in itertools.product(days, _CLOCKS if ":" in cell else [""]):
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(cell, day + clock)
            found.append(day)
    return found


def _parse(cells: pa.Array, form: str) -> pa.Array:
    """With nulls for the cells that are not of this form."""
    if form == _ISO:
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.timestamp("us"))
    import pandas as pd

    encoded = pc.if_else(pc.match_substring_regex(cells, zones.PATTERN), None, cells).dictionary_encode()
    labels = pd.Series(encoded.dictionary.to_pylist(), dtype=object)
    times = pd.Series(pd.NaT, labels.index, "datetime64[us]")
    for clock in [""] if form == _ISO else _CLOCKS:
        rest = pd.to_datetime(labels[times.isna()], format=form + clock, errors="coerce", utc=True)
        times[rest.index] = rest.dt.tz_localize(None).dt.as_unit("us")
    return pa.array(times).take(encoded.indices)
