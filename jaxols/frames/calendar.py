"""Each row's entity and period: the one calendar of lags, serial covariances and windows."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int

from jaxols.backends import layouts
from jaxols.core.ranges import Layout
from jaxols.estimators import durations, periods
from jaxols.estimators.periods import Periods
from jaxols.frames.keys import Groups
from jaxols.frames.options import Options
from jaxols.frames.table import Table
from jaxols.summary import printable


class Calendar(NamedTuple):
    """The rows in the order of their entity and time. The other arrays are in that order too."""

    order: Int[np.ndarray, " n"]
    steps: Float[np.ndarray, " n"]  # periods since the entity's row before; inf if it has none
    periods: Periods | None = None  # None without times

    @classmethod
    def counting_rows(cls, order: np.ndarray, entity: np.ndarray) -> Calendar:
        return cls(order, np.where(periods.is_new(entity[order]), np.inf, 1))

    @classmethod
    def of(cls, table: Table, options: Options, entity: np.ndarray, layout: Layout) -> Calendar:
        """The layout is that of the entities, from `arranged`."""
        order = in_order(layout)
        if options.time is None:
            return cls.counting_rows(order, entity)
        return cls.of_times(table.times(options.time), table.zone(options.time), entity, order, bool(options.entity))

    @classmethod
    def of_times(
        cls,
        times: np.ndarray,
        zone: Any,
        entity: np.ndarray,
        order: np.ndarray,
        is_shared: bool = True,
        counted: np.ndarray | None = None,
    ) -> Calendar:
        """For is_shared and counted, see `periods.find`."""
        times = times[order]
        found = periods.find(durations.local(times, zone), entity[order], is_shared, counted)
        # The hour that local clocks show twice is no repeat.
        return cls(order, np.where((found.steps <= 0) & periods.is_new(times), 1, found.steps), found)

    @classmethod
    def continuing(cls, times: np.ndarray, zone: Any, entity: np.ndarray, n: int, is_shared: bool) -> Calendar:
        """Of n new rows followed by the old, with the period of the old. A new row replaces the old of its time."""
        order = in_order(arranged(entity, int(entity.max()) + 1, times))
        is_old = order >= n
        is_replaced = is_old & ~periods.is_new(times[order]) & ~periods.is_new(entity[order])
        counted = is_old | np.roll(is_replaced, -1)
        both = cls.of_times(times, zone, entity, order[~is_replaced], is_shared, counted[~is_replaced])
        both._refuse_other_labels_of_months(n)
        return both

    def _refuse_other_labels_of_months(self, n: int) -> None:
        """After a fit on months' ends, a new row on 1 January may stand for December or for January."""
        assert self.periods is not None
        dates, is_monthly = self.periods.dates, self.periods.unit == periods.Unit.MONTH
        is_beside_an_old = periods.is_new(self.order < n) & (self.steps <= self.periods.slack)
        is_unclear = is_monthly & is_beside_an_old & periods.is_new(dates.astype("M8[M]")) & ~np.isnat(dates)
        if is_unclear.any():
            first, second = dates[is_unclear.argmax() - 1 :][:2].astype("M8[D]")
            raise ValueError(
                f"Of {first} and {second}, one is in the fit and one is new, and they may stand for one month or for "
                "two. Date the new rows as the fitted ones are, by the months' ends or by their starts."
            )

    def for_each(self, rows: Int[np.ndarray, "cells n"]) -> Calendar:
        """From that of one series: of several with its times, which lie in these rows."""
        places = np.tile(np.arange(len(self.order)), len(rows))
        return Calendar(rows[:, self.order].ravel(), self.steps[places], self.periods and self.periods.take(places))

    def earlier(self, k: int, n: int) -> Int[np.ndarray, " n"]:
        """For each of the first n rows, its entity's row k periods before, or -1."""
        position = np.cumsum(np.minimum(self.steps, abs(k) + 1))
        wanted, slack = position - k, 0 if self.periods is None else self.periods.slack
        above = np.searchsorted(position, wanted).clip(max=len(position) - 1)
        below = (above - 1).clip(0)
        nearest = np.where(wanted - position[below] < position[above] - wanted, below, above)
        rows = np.full(max(n, self.order.max(initial=0) + 1), -1)
        rows[self.order] = np.where(abs(position[nearest] - wanted) <= slack, self.order[nearest], -1)
        return rows[:n]

    def without_gaps(self) -> Calendar:
        return Calendar(self.order, np.where(self.steps < np.inf, 1, np.inf))

    def places(self, rows: np.ndarray) -> Int[np.ndarray, " n"]:
        """Where these rows stand in the order."""
        places = np.empty(len(self.order), np.intp)
        places[self.order] = np.arange(len(places))
        return places[rows]

    def refuse_repeats(self, user: str, table: Table, options: Options) -> None:
        if (repeats := self.steps == 0).any():
            assert options.time is not None
            row = int(self.order[repeats.argmax()])
            names = options.entity or options.by
            within = f"each {' and '.join(map(repr, names))}" if names else "the table"
            raise ValueError(
                f"{user} needs one row for each time of an entity, but {options.time!r} repeats within {within}: "
                f"see row {row}, with {table.frame[options.time][row]}. "
                "Name the columns that tell such rows apart with entity= (or --entity), or remove the duplicates."
            )

    def period_names(self) -> Counter[str]:
        """How many entities have each period."""
        assert self.periods is not None
        unit, length = (a[self.steps == np.inf] for a in (self.periods.unit, self.periods.length))
        kinds, counts = np.unique(np.c_[unit * (length > 0), length], axis=0, return_counts=True)
        names: Counter[str] = Counter()
        for kind, count in zip(kinds.tolist(), counts.tolist(), strict=True):
            names[periods.describe(*kind) if kind[1] else "each time as it occurs"] += count
        return names


class PeriodsUsed(NamedTuple):
    """What the summary says of a calendar."""

    time: str
    names: Counter[str]
    lost: int  # rows that the gaps cost

    def note(self) -> str:
        ranked = sorted(self.names.items(), key=lambda item: (-item[1], item[0]))
        period = f"is {ranked[0][0]}"
        if len(ranked) > 1:
            listed = [f"{name} in {count:,}" for name, count in ranked[:4]] + ["..."] * (len(ranked) > 4)
            period = f"differs among the groups: it is {', '.join(listed)}"
        rows = "row" if self.lost == 1 else "rows"
        return f"The period of {printable(self.time)} {period}. Gaps cost {self.lost:,} {rows}."


def times_of(table: Table, name: str) -> np.ndarray:
    times = table.times(name)
    if not (is_known := np.isfinite(times)).all():
        what = "no" if np.isnan(times[row := is_known.argmin()]) else "an infinite"
        raise ValueError(f"The time column {name!r} has {what} value in row {row}. Leave such rows out.")
    return times


def of_keys(table: Table, name: str) -> Calendar:
    """Of sorted keys that are periods. Text keeps an order only if one was declared."""
    try:
        times = table.times(name)
    except ValueError:
        declared = table.declared_order(name)
        if declared is None or (declared == sorted(declared) and not nw.is_ordered_categorical(table.frame[name])):
            raise
        times = np.arange(len(table))
    order = np.argsort(times, kind="stable")
    return Calendar.of_times(times, table.zone(name), np.zeros(len(order)), order)


def entities(table: Table, options: Options) -> Groups:
    for name in options.entity:
        if name not in options.by and (absent := table.missing(name)).any():
            raise ValueError(f"The entity column {name!r} has no value in row {absent.argmax()}. Leave such rows out.")
    return table.groups(options.entity or options.by)


def arranged(ids: np.ndarray, count: int, times: np.ndarray | None) -> Layout:
    """The groups one after another, each in time order. Rows with equal times keep theirs."""
    layout = layouts.of_ids(ids, count, True)
    if times is None:
        return layout
    ordered = times if layout.order is None else times[layout.order]
    goes_back = ordered[1:] < ordered[:-1]
    goes_back[layout.start[1:] - 1] = False
    if not goes_back.any():
        return layout
    by_time = np.argsort(times, kind="stable")
    return layout._replace(order=by_time[layouts.sorted_by(ids[by_time], count).order])


def in_order(layout: Layout) -> Int[np.ndarray, " n"]:
    """The rows of a layout from `arranged`."""
    return np.arange(layout.length.sum()) if layout.order is None else layout.order
