"""How far back a window reaches."""

from __future__ import annotations

from typing import Any, NamedTuple

from jaxols.arrays import inputs
from jaxols.core.rows import Plan
from jaxols.estimators import durations
from jaxols.inference.covariance import Kind
from jaxols.ranges.windows import Shape

MAX_READ_WINDOW = 20_000
"""Rows, for work that reads every row of every window."""


class Extent(NamedTuple):
    """A checked choice of windows. Spans of time are still as the user gave them."""

    rows: int | None
    duration: Any
    halflife: Any  # in rows
    half_duration: Any
    min_obs: int

    @classmethod
    def of(cls, window: Any, halflife: Any, min_obs: Any, k: int, numbers_count_rows: bool) -> Extent:
        window = None if isinstance(window, str) and window == "expanding" else window
        (rows, duration), (halflife, half_duration) = (
            (span, None) if numbers_count_rows and not durations.is_duration(span) else (None, span)
            for span in (window, halflife)
        )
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

    def check_readable(self, longest: int, reader: str) -> None:
        if (most := min(longest, self.rows or longest)) > MAX_READ_WINDOW:
            raise ValueError(
                f"{reader} must read every row of every window, and here a window may have {most:,} rows. "
                f"The limit is {MAX_READ_WINDOW:,}. Use a shorter window."
            )

    def shape(self, longest: int, kind: Kind | None, full: bool, plan: Plan) -> Shape:
        """longest is the most rows that the series and the calendar allow a window."""
        if kind is not None:
            self.check_readable(longest, f"A robust covariance ({kind.name})")
        # Lengths are rounded up, so that many share what is compiled.
        bits = max(min(longest, self.rows or longest) - 1, 1).bit_length()
        bound = 1 << (max(bits, 4) if kind is not None or bits > 12 else 8 if bits <= 8 else 12)
        return (
            Shape(self.rows, self.rows, full, plan)
            if self.rows and self.rows <= bound
            else Shape(None, bound, full, plan)
        )
