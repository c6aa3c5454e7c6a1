"""What one period is, from the times of some entities."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

DAYS_IN_A_MONTH = 365.25 / 12
_MONTH_SLACK, _WEEK_SLACK = 8.6, 2.5  # days; the first allows for a week, and for the months' own lengths
_CALENDAR_SLACK = 3.5  # days by which whole months may differ from as many mean ones
_TICKS_IN_A_DAY = 1, 86_400, 86_400_000  # of dates as spreadsheets, Unix and JavaScript count them
_ROUNDING = 1e-6  # periods


class Unit(enum.IntEnum):
    NONE = 0
    NUMBER = 1
    WEEK = 2
    MONTH = 3


class Periods(NamedTuple):
    """Each field has an entry for each row."""

    steps: Float[np.ndarray, " n"]  # periods since the entity's row before; inf if it has none
    slack: Float[np.ndarray, " n"]  # by so many periods a time may miss its place
    unit: Int[np.ndarray, " n"]
    position: Int[np.ndarray, " n"]  # in units, alike for entities that share a period
    length: Int[np.ndarray, " n"]  # of a period, in units; 0 where times count as they occur
    dates: np.ndarray  # NaT where the times are no dates

    def take(self, rows: np.ndarray) -> Periods:
        return Periods(*(field[rows] for field in self))

    def scale(self, is_new: Bool[np.ndarray, " n"]) -> tuple[np.ndarray, np.ndarray]:
        """Positions and the length of a period for rows in time order, given where each new time begins."""
        return np.where(self.length > 0, self.position, np.cumsum(is_new)), np.maximum(self.length, 1)


class _Scopes(NamedTuple):
    """The runs of rows that have one period each."""

    ids: Int[np.ndarray, " n"]
    heads: Int[np.ndarray, " count"]

    def all(self, condition: np.ndarray) -> np.ndarray:
        return np.logical_and.reduceat(condition, self.heads)[self.ids]

    def total(self, condition: np.ndarray) -> np.ndarray:
        return np.add.reduceat(condition, self.heads, dtype=np.int64)[self.ids]

    def commonest(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Among the positive steps, the least of the commonest; and how often it occurs."""
        runs = np.flatnonzero(is_new(steps) | is_new(self.ids))
        values, codes = np.unique(steps[runs], return_inverse=True)
        pairs, which = np.unique(self.ids[runs] * len(values) + codes, return_inverse=True)
        scope, value = pairs // len(values), values[pairs % len(values)]
        counts = np.bincount(which, np.diff(runs, append=len(steps))) * (value > 0)
        best = np.lexsort((-counts, scope))[is_new(scope)]
        return value[best][self.ids], counts[best][self.ids]


def is_new(values: np.ndarray) -> Bool[np.ndarray, " n"]:
    """Where each run of equal values begins."""
    return np.r_[True, values[1:] != values[:-1]][: len(values)]


def find(times: np.ndarray, entity: np.ndarray, is_shared: bool, counted: np.ndarray | None = None) -> Periods:
    """For rows in the order of their entity and time. Dates are as the local clock shows them.

    Each entity has a period of its own, unless it is shared. If some rows are marked as counted, they alone decide it.
    """
    is_first = is_new(entity)
    heads = np.zeros(1, int) if is_shared else np.flatnonzero(is_first)
    scopes = _Scopes(np.repeat(np.arange(len(heads)), np.diff(heads, append=len(times))), heads)

    def differences(values: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        if among is None:
            return np.where(is_first, 0, np.diff(values, prepend=values[:1]))
        found, own = np.zeros_like(values), values[among]
        found[among] = np.where(is_new(entity[among]), 0, np.diff(own, prepend=own[:1]))
        return found

    unit, position, dates = _decoded(times, scopes)
    apart = differences(position)
    widest = apart.max(initial=0, where=unit == Unit.NUMBER)
    for day in (day for day in _TICKS_IN_A_DAY if widest >= 28 * day):
        since = position - position[heads][scopes.ids]
        fits, months = _as_months(since / day, apart * (unit == Unit.NUMBER) / day, scopes)
        unit, position = np.where(fits, Unit.MONTH, unit), np.where(fits, months, position)
        apart = differences(position)
    length, slack = np.zeros(len(times), np.int64), np.full(len(times), _ROUNDING)
    distance = apart.astype(float)
    if unit.any():
        apart = differences(position, counted)
        commonest, count = scopes.commonest(apart)
        length = np.where((unit != Unit.NONE) & (2 * count >= scopes.total(apart > 0)), commonest, 0)
    if (is_open := ~np.isnat(dates)).any():
        days = np.where(is_open, (dates - np.datetime64(0, "D")) / np.timedelta64(1, "D"), 0)
        apart, every = differences(days, counted), differences(days)
        total = scopes.total(apart > 0)
        for own, size, allowed in ((Unit.MONTH, DAYS_IN_A_MONTH, _MONTH_SLACK), (Unit.WEEK, 7.0, _WEEK_SLACK)):
            if not (is_open & (2 * scopes.total(apart >= size - allowed) >= total)).any():
                continue
            whole, snapped = _whole(apart, size, allowed), _whole(every, size, allowed)
            (commonest, count), others = scopes.commonest(whole), total - scopes.total(whole > 0)
            is_regular = (2 * count >= total) & (count > others)
            if own == Unit.MONTH:
                fits, place = is_open & (is_regular | (others == 0)), _months(days, snapped, scopes)
            else:  # dates twice a month are nearly two weeks apart, but seldom exactly
                fits = is_open & is_regular & (4 * scopes.total(_whole(apart, size, 0.5) > 0) >= 3 * total)
                place = np.rint((days - days[heads][scopes.ids]) / size).astype(np.int64)
            unit, position = np.where(fits, own, unit), np.where(fits, place, position)
            length = np.where(fits & is_regular, commonest, length)
            distance = np.where(fits, np.where(snapped > 0, snapped, every / size), distance)
            slack = np.where(fits & is_regular, allowed / size / np.maximum(length, 1), slack)
            is_open &= ~fits
    steps = np.where(length > 0, distance / np.maximum(length, 1), is_new(times))
    return Periods(np.where(is_first, np.inf, steps), slack, unit, position, length, dates)


def slots(steps: Float[np.ndarray, " n"], lags: int) -> Int[np.ndarray, " n"]:
    """Places from 0 that are as far apart as the rows are in periods, as far as so many lags can tell."""
    apart = np.rint(steps).clip(1, lags + 1).astype(np.int64)
    return np.cumsum(apart) - apart[:1]


def describe(unit: int, length: int) -> str:
    if unit == Unit.NUMBER:
        return f"{length:,}"
    sizes = {"week": 1} if unit == Unit.WEEK else {"year": 12, "quarter": 3, "month": 1}
    name, count = next((name, length // size) for name, size in sizes.items() if length % size == 0)
    return f"{count} {name}" if count == 1 else f"{count} {name}s"


def is_year(numbers: np.ndarray, first: int = 1600) -> np.ndarray:
    return (numbers >= first) & (numbers < 2400)


def _whole(days: np.ndarray, size: float, allowed: float) -> np.ndarray:
    """How many months or weeks these are; 0 where that is far from a whole number."""
    count = np.rint(days / size)
    return np.where(abs(days - count * size) <= allowed, count, 0).astype(np.int64)


def _months(days: np.ndarray, apart: np.ndarray, scopes: _Scopes) -> np.ndarray:
    """Each date's month. Dates that fall now before the turn of the month and now after it count as before."""
    dates = np.floor(days).astype(np.int64).astype("M8[D]")
    own, early, late = ((dates + np.timedelta64(shift, "D")).astype("M8[M]").view(np.int64) for shift in (0, -8, 8))
    straddles = ~scopes.all((apart == 0) | (apart == np.diff(own, prepend=0)))
    return np.where(straddles & scopes.all(early != late), early, own)


def _as_months(days: np.ndarray, apart: np.ndarray, scopes: _Scopes) -> tuple[np.ndarray, np.ndarray]:
    """Whether numbers keep to the months of a calendar, whose lengths vary; and how many months they are."""
    months, steps = np.rint(days / DAYS_IN_A_MONTH), _whole(apart, DAYS_IN_A_MONTH, _CALENDAR_SLACK)
    keeps_to_them = (abs(days - months * DAYS_IN_A_MONTH) <= _CALENDAR_SLACK) & ((steps > 0) == (apart > 0))
    lengths = np.where(steps > 0, apart / np.maximum(steps, 1), np.nan)
    varies = np.fmin.reduceat(lengths, scopes.heads) < np.fmax.reduceat(lengths, scopes.heads)
    is_yearly_or_finer = scopes.total((steps > 0) & (steps <= 12)) > 0
    return scopes.all(keeps_to_them) & varies[scopes.ids] & is_yearly_or_finer, months.astype(np.int64)


def _decoded(times: np.ndarray, scopes: _Scopes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The unit and position of whole numbers, such as 2023, 20234, 202312 or 202352; and dates, such as 20231231."""
    unit, position = np.zeros(len(times), np.int8), np.zeros(len(times), np.int64)
    dates = np.full(len(times), "NaT", "M8[s]")
    if times.dtype.kind in "mM":
        return unit, position, times.astype(np.result_type(times, "M8[s]")) if times.dtype.kind == "M" else dates
    is_whole = scopes.all((times == np.floor(times)) & (abs(times) < 2**63))
    unit[is_whole], position[is_whole] = Unit.NUMBER, times[is_whole]
    codes = position.copy()
    digits = {len(str(code)) for code in codes[scopes.heads].tolist()}

    def parts(base: int, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        year, part = np.divmod(codes, base)
        return scopes.all(is_year(year) & (part >= 1) & (part <= most)), year, part

    if 6 in digits:
        fits, year, week = parts(100, 53)
        keys = scopes.ids * 10**6 + codes  # a year has a week 53 if the data say so
        earlier = np.searchsorted(np.unique(keys[fits & (week == 53)]), keys)
        unit[fits], position[fits] = Unit.WEEK, (52 * year + week + earlier)[fits]
    for size, base, most in ((6, 100, 12), (5, 10, 4)):
        if size in digits:
            fits, year, part = parts(base, most)
            unit[fits], position[fits] = Unit.MONTH, (12 * year + 12 // most * (part - 1))[fits]
    for size in digits & {8, 10, 12, 14}:
        date, clock = np.divmod(codes, 10 ** (size - 8))
        year, month, day, clock = date // 10**4, date // 100 % 100, date % 100, clock * 10 ** (14 - size)
        hour, minute, second = clock // 10**4, clock // 100 % 100, clock % 100
        is_date = is_year(year, 1600 if size == 8 else 1900) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
        fits = scopes.all(is_date & (hour <= 24) & (minute < 60) & (second < 60))
        seconds = (((day - 1) * 24 + hour) * 60 + minute) * 60 + second
        unit[fits] = Unit.NONE
        dates[fits] = (12 * (year - 1970) + month - 1)[fits].astype("M8[M]") + seconds[fits].astype("m8[s]")
    return unit, position, dates
