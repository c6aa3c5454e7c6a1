"""A formula on the window that ends in each row of a table in memory."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxols.arrays import inputs, ragged
from jaxols.arrays.ragged import Layout
from jaxols.core.rows import Plan, Rows
from jaxols.estimators import durations, tiles
from jaxols.frames.formula import Formula
from jaxols.frames.in_memory import FLOAT64, TableResults
from jaxols.frames.options import Options
from jaxols.frames.table import Frame
from jaxols.inference.covariance import Kind
from jaxols.result import Fit
from jaxols.solve.solution import Solution


def fit_table(formula: Formula, frame: Any, options: Options) -> TableResults:
    if not options.has_windows:
        return TableResults(formula, frame, options)
    formula.refuse_looking_ahead()
    return WindowResults(formula, frame, options)


class Calendar(NamedTuple):
    """For each row in the layout's order, where its window starts within its group; and the clock."""

    start: np.ndarray | None
    clock: Any
    longest: int


class WindowResults(TableResults):
    def _solve(self, rows: Rows, kind: Kind | None) -> Solution:
        layout, n, (start, clock, longest) = self._rows.layout, len(rows.y), self._calendar
        plan = Plan.of(self._design.formula.intercept, FLOAT64, rows.X.dtype)
        extent, ridge = self._options.extent(len(self.terms)), inputs.as_penalties(self._options.ridge, (n,))
        each_row = tiles.EachRow(jax.tree.map(ragged.readable, rows), start, clock, inputs.cast(ridge, FLOAT64), kind)
        shape = extent.shape(longest, kind, self._options.full, plan)
        return tiles.solve(each_row, np.append(layout.start, n), layout.order, extent, shape, by_column=True)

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
        (table, layout, *_), time, extent = self._rows, self._options.time, self._options.extent(1)
        if not extent.needs_times:
            return Calendar(None, None, int(layout.length.max()))
        if time is None:
            raise ValueError("A window or halflife that is a duration needs time, the name of the column of dates.")
        times = table.times(time) if layout.order is None else table.times(time)[layout.order]
        if times.dtype.kind not in "mM":
            raise ValueError(f"A duration needs dates, but {time!r} holds numbers. Write dates as in 2024-01-31.")
        times, (duration, halflife) = durations.in_one_unit(
            times, window=extent.duration, halflife=extent.half_duration
        )
        clock = None if halflife is None else durations.clock(times, halflife, FLOAT64)
        if duration is None:
            return Calendar(None, clock, int(layout.length.max()))
        start = np.concatenate([durations.window_starts(own, duration) for own in np.split(times, layout.start[1:])])
        return Calendar(
            start, clock, int((np.arange(1, len(times) + 1) - np.repeat(layout.start, layout.length) - start).max())
        )

    def _ranges(self) -> tuple[Layout, np.ndarray | None]:
        layout, extent, (start, clock, longest) = self._rows.layout, self._options.extent(1), self._calendar
        extent.check_readable(longest, "verify")
        stop = np.arange(1, layout.length.sum() + 1)
        first = np.maximum(
            np.repeat(layout.start, layout.length) + (0 if start is None else start), stop - (extent.rows or longest)
        )
        time = clock.whole + clock.part if clock else None if extent.halflife is None else stop / extent.halflife
        return Layout(first, stop - first, layout.order), None if time is None else self._unordered(time)
