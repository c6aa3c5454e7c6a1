"""How far back a window reaches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxols.arrays import inputs
from jaxols.core.ranges import Clock, Layout
from jaxols.core.rows import Rows
from jaxols.estimators import durations, ties
from jaxols.estimators.periods import Periods
from jaxols.estimators.spans import Timeline
from jaxols.estimators.ties import Ties
from jaxols.jobs.windows import MAX_READ_WINDOW, Windows

_UNKNOWN_WINDOW = 16  # rows, as a guess where the times are traced; only the speed depends on it


class Placement(NamedTuple):
    """Where the windows of some series lie: the fields of `Windows` and `Shape` that follow from their times."""

    earliest: Any
    order: Any
    clock: Clock | None
    most: int
    usual: int | None
    ties: Ties | None

    @property
    def shared_ends(self) -> Any:
        """The row in which each row's window ends, or None if each has its own."""
        return None if self.ties is None else self.ties.own

    def windows(self, rows: Rows, min_obs: int, ridge: Any) -> Windows:
        most, least = (durations.spread(count, rows.y.ndim - 1, np.dtype(np.int32)) for count in (self.most, min_obs))
        return Windows(rows, most, least, self.earliest, self.order, self.clock, ridge)

    def check_readable(self, reader: str) -> None:
        if self.most > MAX_READ_WINDOW:
            raise ValueError(
                f"{reader} must read every row of every window, and here a window may have {self.most:,} rows. "
                f"The limit is {MAX_READ_WINDOW:,}. Use a shorter window."
            )


class Extent(NamedTuple):
    """A checked choice of windows. Spans of time are still as the user gave them."""

    rows: int | None
    duration: Any
    halflife: Any  # in rows
    half_duration: Any
    min_obs: int

    @classmethod
    def of(cls, window: Any, halflife: Any, min_obs: Any, k: int, numbers_count_rows: bool) -> Extent:
        for name, span in (("window", window), ("halflife", halflife)):
            if hasattr(span, "rollforward"):
                raise TypeError(f"{name} is a pandas offset, {span!r}. Write it as text, such as '90d' or '6mo'.")
        window = None if isinstance(window, str) and window == "expanding" else window

        def as_rows_or_time(span: Any) -> tuple[Any, Any]:
            return (span, None) if numbers_count_rows and not durations.is_duration(span) else (None, span)

        rows, duration = as_rows_or_time(window)
        halflife, half_duration = as_rows_or_time(halflife)
        if rows is not None and (rows := inputs.whole_number("window", rows)) < 1:
            raise ValueError(f"window must be 1 or more, not {rows}.")
        if min_obs is not None and (min_obs := inputs.whole_number("min_obs", min_obs)) < 0:
            raise ValueError(f"min_obs must be 0 or more, not {min_obs}.")
        if rows is not None and min_obs is not None and min_obs > rows:
            raise ValueError(f"min_obs is {min_obs}, but the window has only {rows} rows.")
        least = min(max((rows or k) if min_obs is None else min_obs, 1), inputs.MAX_ROWS)
        halflife = None if halflife is None else durations.positive_number("halflife", halflife)
        return cls(rows, duration, halflife, half_duration, least)

    @property
    def needs_times(self) -> bool:
        return self.duration is not None or self.half_duration is not None

    def placed(
        self,
        times: Any,
        n: int,
        ndim: int,
        dtype: np.dtype,
        zone: Any = None,
        groups: Layout | None = None,
        periods: Callable[[], Periods] | None = None,
    ) -> Placement:
        """For series with so many batch axes, or for one that groups divide, one after another in their order."""
        longest = n if groups is None else int(groups.length.max())
        floor = None if groups is None or longest == n else np.repeat(groups.start, groups.length)
        clock = None if self.halflife is None else Clock(durations.spread(self.halflife, ndim, dtype))
        order = None if groups is None else groups.order
        placement = Placement(floor, order, clock, min(longest, self.rows or longest), None, None)
        if times is None or not times.size:
            return placement
        tied = ties.find(times, floor)
        if tied and self.rows:
            tied = tied._replace(own=None)
        elif tied and clock:  # the rows of one time fade together
            clock = clock._replace(whole=tied.own)
        line = Timeline(times, floor, zone, periods) if self.needs_times else None
        if line and self.half_duration is not None:
            clock = durations.clock(*line.ages(self.half_duration), dtype)
        placement = placement._replace(clock=clock, ties=tied)
        if line is None or self.duration is None:
            return placement
        earliest = line.starts(self.duration)
        if inputs.is_traced(earliest):
            return placement._replace(earliest=earliest, usual=_UNKNOWN_WINDOW)
        lengths = np.arange(1, n + 1, dtype=np.int32) - earliest
        usual = max(int(np.median(lengths[..., :: n // 1000 + 1]) * 0.8), 4)
        return placement._replace(earliest=earliest, most=int(lengths.max()), usual=usual)
