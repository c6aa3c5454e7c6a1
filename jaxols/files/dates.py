"""Dates as people write them."""

import contextlib
import datetime
import itertools
import re

import pyarrow as pa

ISO = "ISO8601"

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
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z", " %H:%M:%S %Z"]
_NUMBER = re.compile(r"[+-]?[\d,]*\.?[\d,]*([eE][+-]?\d+)?")  # fromisoformat would take 20240131.12 for noon


def forms(cell: str, order: str | None) -> list[str]:
    """Every way to read this cell. order is "dmy", "mdy" or "ymd", if the user has said."""
    if not 6 <= len(cell) <= 60 or sum(map(str.isdigit, cell)) < 3 or _NUMBER.fullmatch(cell):
        return []
    with contextlib.suppress(ValueError):
        datetime.datetime.fromisoformat(cell)
        return [ISO]
    days = _IN_ANY_COUNTRY + (_BY_ORDER[order] if order else [*_BY_ORDER["dmy"], *_BY_ORDER["mdy"], "%y-%m-%d"])
    found = []
    for day, clock in itertools.product(days, _CLOCKS if ":" in cell else [""]):
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(cell, day + clock)
            found.append(day)
    return found


def parse(cells: pa.Array, form: str) -> pa.Array | str:
    """The times, in UTC if they have a zone, or else the first cell that is not of this form."""
    if form == ISO:
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.timestamp("us"))
    import pandas as pd

    encoded = cells.dictionary_encode()
    labels = pd.Series(encoded.dictionary.to_pylist(), dtype=object)
    times = pd.Series(pd.NaT, labels.index, "datetime64[us]")
    for clock in [""] if form == ISO else _CLOCKS:
        rest = pd.to_datetime(labels[times.isna()], format=form + clock, errors="coerce", utc=True)
        times[rest.index] = rest.dt.tz_localize(None).dt.as_unit("us")
    return labels[times.isna()].iloc[0] if times.isna().any() else pa.array(times).take(encoded.indices)
