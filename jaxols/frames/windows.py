"""A formula on the window that ends in each row of a table in memory."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jaxols.core.rows import Rows
from jaxols.estimators import ties
from jaxols.estimators.estimate import Selection
from jaxols.estimators.extent import Placement
from jaxols.estimators.periods import Periods
from jaxols.estimators.rolling import Windowing
from jaxols.frames import calendar
from jaxols.frames.formula import Formula
from jaxols.frames.in_memory import FLOAT64, TableResults
from jaxols.frames.options import Options
from jaxols.frames.serial import Serial, SerialWindowing
from jaxols.frames.table import Frame
from jaxols.inference.covariance import Kind
from jaxols.result import Fit
from jaxols.solve.solution import Solution
from jaxols.verification import Verification


def fit_table(formula: Formula, frame: Any, options: Options, levels: dict[str, list] | None = None) -> TableResults:
    """The levels of the categories are by default those that the table has."""
    if not options.has_windows:
        return TableResults(formula, frame, options, levels)
    formula.refuse_looking_ahead()
    return WindowResults(formula, frame, options, levels)


class WindowResults(TableResults):
    def verify(self) -> Verification:
        found, own = super().verify(), self._placement.shared_ends
        return found if own is None else ties.taken(found, own)

    def _selection(self, serial: Serial | None) -> Selection:
        windows = self._placement, self._options.extent(len(self.terms)).min_obs, self._options.full
        return Windowing(*windows) if serial is None else SerialWindowing(*windows, serial)

    def _solve(self, rows: Rows, selection: Selection, kind: Kind | None) -> Solution:
        solution = super()._solve(rows, selection, kind)
        solution.forecast[self._rows.layout.start] = np.nan  # type: ignore[index]  # the window before is another group's
        return solution

    def _to_verify(self, rows: Rows) -> Any:
        self._placement.check_readable("verify")
        return self._placement.windows(rows, 1, None)

    def _fitted(self, fits: Fit) -> np.ndarray:
        return self._unordered(fits.fitted)

    def _per_row(self) -> dict[str, list[np.ndarray]]:
        return super()._per_row() | {"forecast": list(map(self._unordered, self._fits.forecast.T))}

    def _unordered(self, values: np.ndarray) -> np.ndarray:
        if (order := self._rows.layout.order) is None:
            return values
        own = np.empty_like(values)
        own[order] = values
        return own

    @property
    def _keys(self) -> Frame | None:
        table, order = self._rows.table, self._rows.layout.order
        names = list(dict.fromkeys(filter(None, [*self._options.by, self._options.time])))
        if not names and not table.frame.implementation.is_pandas():
            return None
        return table.select(names) if order is None else table.select(names)[order]

    def _latest(self) -> tuple[Frame | None, Fit]:
        return super()._keys, self._fits[self._rows.layout.start + self._rows.layout.length - 1]

    @functools.cached_property
    def _placement(self) -> Placement:
        table, layout, time, extent = self._rows.table, self._rows.layout, self._options.time, self._options.extent(1)
        if time is None:
            if extent.needs_times:
                raise ValueError("A window or halflife that is a duration needs time, the name of the column of dates.")
            return extent.placed(None, len(table), 0, FLOAT64, groups=layout)
        times = table.times(time) if layout.order is None else table.times(time)[layout.order]
        return extent.placed(times, len(table), 0, FLOAT64, table.zone(time), layout, self._periods)

    def _periods(self) -> Periods:
        """In the windows' order."""
        assert self._calendar.periods is not None
        return self._calendar.periods.take(self._calendar.places(calendar.in_order(self._rows.layout)))
