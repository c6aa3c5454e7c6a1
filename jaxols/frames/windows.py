"""A formula on the window that ends in each row of a table in memory."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jaxols.arrays import inputs
from jaxols.core.rows import Rows
from jaxols.estimators import rolling
from jaxols.estimators.extent import Calendar
from jaxols.frames.formula import Formula
from jaxols.frames.in_memory import FLOAT64, TableResults
from jaxols.frames.options import Options
from jaxols.frames.table import Frame
from jaxols.inference.covariance import Kind
from jaxols.result import Fit
from jaxols.solve.solution import Solution


def fit_table(formula: Formula, frame: Any, options: Options, levels: dict[str, list] | None = None) -> TableResults:
    """The levels of the categories are by default those that the table has."""
    if not options.has_windows:
        return TableResults(formula, frame, options, levels)
    formula.refuse_looking_ahead()
    return WindowResults(formula, frame, options, levels)


class WindowResults(TableResults):
    def _solve(self, rows: Rows, kind: Kind | None) -> Solution:
        options = self._options
        extent, ridge = options.extent(len(self.terms)), inputs.as_penalties(options.ridge)
        solution = rolling.solve(rows, extent, self._calendar, self._plan, kind, ridge, options.full)
        solution.forecast[self._rows.layout.start] = np.nan  # type: ignore[index]  # the window before is another group's
        return solution

    def _to_verify(self, rows: Rows) -> Any:
        self._calendar.check_readable("verify")
        return self._calendar.windows(rows, 1, None)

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
    def _calendar(self) -> Calendar:
        table, layout, time, extent = self._rows.table, self._rows.layout, self._options.time, self._options.extent(1)
        times = None
        if extent.needs_times:
            if time is None:
                raise ValueError("A window or halflife that is a duration needs time, the name of the column of dates.")
            times = table.times(time) if layout.order is None else table.times(time)[layout.order]
            if times.dtype.kind not in "mM":
                raise ValueError(f"A duration needs dates, but {time!r} holds numbers. Write dates as in 2024-01-31.")
        return extent.calendar(times, len(table), 0, FLOAT64, layout)
