"""Dates as people write them: a day, perhaps a clock, perhaps an offset from UTC. Durations too."""

import contextlib
import datetime
import re

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files import zones
from jaxols.files.reading import BadCell, refuse

_POSIX_FIRST_YEAR = 1969  # of the hundred in which strptime puts a year of two digits
_PARTS = (
    r"(?i)^(?P<day>[\d\pL][\d\pL ,./-]+?)"
    r"(?:[ ,T]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::?(?P<second>[0-5]\d(?:\.\d+)?))? ?(?P<half>[AP]M)?"
    r" ?(?P<offset>Z|UTC|GMT|(?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?)?)?$"
)
_ISO_VARIANTS = (
    (r"(\d\dT\d\d)($|[-+Z])", r"\1:00\2"),  # an hour alone
    (r"^(\d{4})-?(\d\d)-?(\d\d)[T ](\d\d):?(\d\d)", r"\1-\2-\3 \4:\5"),  # no separators
    (r"(:\d\d:\d\d),", r"\1."),  # a decimal comma
)
_NO_FIELD = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b|[年月日]")
_FORMS = ["%Y %m %d", "%Y %m", "%Y %b %d", "%Y %b", "%b %Y", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y"]
_WHOLE_DAYS = r"^(-?\d+ days?,? \+?|-)?"
_BY_ORDER = {"dmy": ["%d %m %Y", "%d %m %y"], "mdy": ["%m %d %Y", "%m %d %y"], "ymd": ["%y %m %d"]}


class Reader:
    """Of one column. It remembers what the dates have shown so far of their form, century and zone."""

    def __init__(self, order: str | None, first_year: int | None, is_on_the_clock: bool) -> None:
        self._order, self._first_year, self._is_on_the_clock = order, first_year, is_on_the_clock
        self._forms: list[str] = []
        self._zone: zones.Finder | None = None
        self._years: set[int] = set()

    def recognises(self, cell: str) -> bool:
        """If so, the column is to be written like this cell."""
        parts = _split(pa.array([cell]))[0].as_py()
        if not parts or len(cell) < 6 or re.fullmatch(r"\d*[.,]?\d*", cell):
            return False
        self._forms = [form for form in _forms(parts["day"], self._order) if _day(parts["day"], form)]
        self._zone = zones.Finder(self._is_on_the_clock) if parts["offset"] else None
        return bool(self._forms)

    def read(self, cells: pa.Array) -> pa.Array:
        if self._forms == ["%Y %m %d"] and not self._zone:
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(pa.timestamp("us"))
        day, hour, minute, second, half, offset = _split(cells).flatten()
        is_alike = pc.equal(pc.not_equal(offset, ""), self._zone is not None)
        days = self._days(pc.if_else(is_alike, day, None), cells.is_valid())
        clocks = pc.add(days, _time_of_day(hour, minute, second, half))
        return self._zone.located(clocks, offset) if self._zone else clocks

    def _days(self, cells: pa.Array, is_filled: pa.BooleanArray) -> pa.Array:
        """All forms that fit every cell must agree."""
        distinct = cells.dictionary_encode()

        def read(form: str, first_year: int = _POSIX_FIRST_YEAR) -> pa.Array:
            days = [_day(cell, form, first_year) for cell in distinct.dictionary.to_pylist()]
            return pa.array(days, pa.timestamp("us")).take(distinct.indices)

        readings = {form: read(form) for form in self._forms}
        strays = {form: pc.and_(is_filled, days.is_null()) for form, days in readings.items()}
        self._forms = [form for form in self._forms if not strays[form].true_count]
        if not self._forms:
            failures = (BadCell(stray, "which is not a date written like the others") for stray in strays.values())
            raise max(failures, key=lambda failure: failure.row)
        form, *others = self._forms
        for other in others:
            differs = pc.not_equal(readings[form], readings[other])
            refuse(differs, "which could be more than one date. Give the order with --dates dmy, mdy or ymd")
        if "%y" in form:
            return read(form, self._first_year or self._evident_first_year(pc.year(readings[form])))
        return readings[form]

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
                "whose century is not clear. Give the earliest year that the file may have, as in --first-year 1950",
            )
        return past[0]


def is_duration(cell: str) -> bool:
    return re.match(_WHOLE_DAYS + r"\d+:\d\d([:.,]\d+)*( ?[AaPp][Mm])?$", cell) is not None


def durations(cells: pa.Array) -> pa.Array:
    """The seconds must be there, since 12:30 may be a time of day or the result of a race."""
    import pandas as pd

    is_stray = pc.invert(pc.match_substring_regex(cells, _WHOLE_DAYS + r"\d+:\d\d:\d\d(\.\d+)?$"))
    refuse(is_stray, "which does not show hours, minutes and seconds. Write it as in 13:05:00")
    distinct = cells.dictionary_encode()
    return pa.array(pd.to_timedelta(distinct.dictionary.to_pylist()).as_unit("us")).take(distinct.indices)


def _split(cells: pa.Array) -> pa.StructArray:
    distinct = cells.dictionary_encode()
    texts = distinct.dictionary
    for pattern, replacement in _ISO_VARIANTS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pc.extract_regex(texts, _PARTS).take(distinct.indices)


def _forms(day: str, order: str | None) -> list[str]:
    """Unless the user has given the order, the separator tells which ones are customary."""
    if re.fullmatch(r"\d\d?[/-](19|20)\d\d", day):  # and not a ratio such as 1/1000
        return ["%m %Y"]
    if re.fullmatch(r"[A-Za-z]{3}-\d\d", day):  # as Excel shows a month
        return ["%b %y"]
    customary = ["dmy"] if "." in day else ["dmy", "mdy"] if "/" in day else list(_BY_ORDER) if "-" in day else []
    return _FORMS + [form for own in ([order] if order else customary) for form in _BY_ORDER[own]]


def _day(cell: str, form: str, first_year: int = _POSIX_FIRST_YEAR) -> datetime.datetime | None:
    """Only the fields count, whatever separates them."""
    fields = re.findall(r"\d+|[^\W\d]+", _NO_FIELD.sub(" ", cell))
    for own in (form, form.replace("%b", "%B")):
        with contextlib.suppress(ValueError):
            day = datetime.datetime.strptime(" ".join(fields), own)
            return day.replace(year=first_year + (day.year - first_year) % 100) if "%y" in form else day
    return None


def _time_of_day(hour: pa.Array, minute: pa.Array, second: pa.Array, half: pa.Array) -> pa.Array:
    hours, minutes, seconds = (
        pc.utf8_lpad(field.fill_null(""), 1, "0").cast(pa.float64()).to_numpy() for field in (hour, minute, second)
    )
    is_am, is_pm = (pc.starts_with(half.fill_null(""), letter, ignore_case=True).to_numpy(False) for letter in "ap")
    hours = hours - 12 * (is_am & (hours == 12)) + 12 * (is_pm & (hours < 12))
    return pa.array((1e6 * (3600 * hours + 60 * minutes + seconds)).round().astype("m8[us]"))
