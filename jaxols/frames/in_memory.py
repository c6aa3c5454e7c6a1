"""A formula on a table in memory."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np

from jaxols.arrays import inputs, ragged, staging
from jaxols.arrays.ragged import Columns, Layout
from jaxols.core.rows import Plan, Rows
from jaxols.estimators import durations, groups, tiles
from jaxols.frames import results
from jaxols.frames import table as tables
from jaxols.frames.design import Data, Design
from jaxols.frames.formula import Formula
from jaxols.frames.options import Options
from jaxols.frames.results import Results
from jaxols.frames.table import Frame, Table
from jaxols.inference import covariance
from jaxols.inference.covariance import Cluster, Kind
from jaxols.result import Fit
from jaxols.verification import Verification, verify

FLOAT64 = np.dtype(np.float64)


class Arranged(NamedTuple):
    """A table's rows as arrays, in groups that are in time order."""

    table: Table
    layout: Layout
    key_rows: np.ndarray
    data: Data
    X: Columns


class Calendar(NamedTuple):
    """For each row in the layout's order, where its window starts within its group; and the clock."""

    start: np.ndarray | None
    clock: Any
    longest: int


class TableResults(Results):
    def __init__(self, design: Design, options: Options, source: Any, rows: Arranged) -> None:
        self._source, self._rows, self._design, self._options = source, rows, design, options
        kind = covariance_kind(rows.table, options)
        with inputs.Scope(FLOAT64):
            solve = self._windows if options.has_windows else self._groups
            fits = [solve(rows.data.rows(rows.X, name), kind) for name in design.formula.responses]
        ridge = inputs.as_penalties(options.ridge)
        fits = [Fit.of(solution, design.formula.intercept, kind, ridge) for solution in fits]
        super().__init__(design, options, results.stacked(fits), rows.table.frame.implementation)

    @classmethod
    def of(cls, text: str, data: Any, options: Options, context: Mapping[str, Any] | None) -> TableResults:
        frame = tables.wrapped(data)
        frame = nw.from_native(frame.to_native().copy(deep=False)) if frame.implementation.is_pandas() else frame
        formula = Formula.of(text, tables.column_names(frame), context, options.columns)
        return cls.of_formula(formula, frame, options)

    @classmethod
    def of_formula(cls, formula: Formula, frame: Any, options: Options) -> TableResults:
        if options.has_windows:
            formula.refuse_looking_ahead()
        table, design = Table(frame, formula.columns() + options.columns), Design(formula)
        if not len(table):
            raise ValueError("The table has no rows.")
        ids, key_rows = table.groups(options.by)
        layout = _layout(table, ids, len(key_rows), options)
        data = design.evaluate(table, formula.factors, options.weights, functools.partial(results.group_rows, layout))
        design.levels = design.observed_levels(data)
        return cls(design, options, frame, Arranged(table, layout, key_rows, data, design.columns(data, len(key_rows))))

    def augment(self) -> Any:
        is_lazy = isinstance(self._source, nw.LazyFrame)
        if is_lazy:  # a second run of its query may give other rows, or another order
            eager = TableResults.of_formula(self._design.formula, self._source.collect(), self._options)
            return nw.from_native(eager.augment()).lazy().to_native()
        return tables.with_columns(self._source, self._named(self._per_row()), self._backend).to_native()

    def verify(self) -> Verification:
        rows, options, layout, clock = self._rows, self._options, self._rows.layout, None
        if options.has_windows:
            layout, clock = self._window_layout()

        def check(own: Rows, time: Any, fit: tuple[Fit, Any]) -> Verification:
            weights = own.weights
            if time is not None:
                weights = jnp.exp2(jnp.minimum(time - fit[1][:, None], 0)) * (1 if weights is None else weights)
            return verify(fit[0], own.X, own.y, weights=weights, ridge=options.ridge)

        now = None if clock is None else clock if layout.order is None else clock[layout.order]
        checks = [
            ragged.over_ranges(
                check,
                rows.data.rows(rows.X, name),
                layout,
                FLOAT64,
                of_rows=clock,
                of_ranges=(self._fits[:, i], now),
                calls_lapack=True,
            )
            for i, name in enumerate(self.responses)
        ]
        return jax.tree.map(lambda *parts: np.stack(parts, 1).reshape(self.fit.shape + parts[0].shape[1:])[()], *checks)

    def _per_row(self) -> dict[str, list[np.ndarray]]:
        """For each response, in the rows' own order."""
        rows, each = self._rows, [self._fits[:, i] for i in range(len(self.responses))]
        if self._options.has_windows:
            fitted, forecast = (
                [self._unordered(getattr(fit, name)) for fit in each] for name in ("fitted", "forecast")
            )
        else:
            fitted, forecast = [results.predictions(fit, rows.X, rows.layout) for fit in each], []
        resid = [rows.data.values[name] - own for name, own in zip(self.responses, fitted, strict=True)]  # type: ignore[operator]
        return {"fitted": fitted, "resid": resid} | ({"forecast": forecast} if forecast else {})

    def _unordered(self, values: np.ndarray) -> np.ndarray:
        if (order := self._rows.layout.order) is None:
            return values
        own = np.empty_like(values)
        own[order] = values
        return own

    @functools.cached_property
    def _keys(self) -> Frame | None:  # type: ignore[override]
        options, (table, layout, *_) = self._options, self._rows
        if not options.has_windows:
            return self._latest()[0]
        names = list(dict.fromkeys(filter(None, [*options.by, options.time])))
        if not names and not table.frame.implementation.is_pandas():
            return None
        keys = table.select(names)
        return keys if layout.order is None else keys[layout.order]

    def _latest(self) -> tuple[Frame | None, Fit]:
        (table, layout, key_rows, *_), by = self._rows, self._options.by
        fits = self._fits[layout.start + layout.length - 1] if self._options.has_windows else self._fits
        return table.select(by)[key_rows] if by else None, fits

    def _left_out(self) -> Counter[tuple[str, str]]:
        return self._rows.data.left_out(self._design.formula)

    def _groups(self, rows: Rows, kind: Kind | None) -> Any:
        layout = self._rows.layout
        ridge = inputs.as_penalties(self._options.ridge, layout.start.shape)
        return groups.solve(rows, layout, self._design.formula.intercept, kind, ridge, FLOAT64)

    def _windows(self, rows: Rows, kind: Kind | None) -> Any:
        layout, n, (start, clock, longest) = self._rows.layout, len(rows.y), self._calendar
        plan = Plan.of(self._design.formula.intercept, FLOAT64, rows.X.dtype, staging.platform())
        extent, ridge = self._options.extent(len(self.terms)), inputs.as_penalties(self._options.ridge, (n,))
        rows, shape = jax.tree.map(ragged.readable, rows), extent.shape(longest, kind, self._options.full, plan)
        edges = np.append(layout.start, n)
        return tiles.solve(
            tiles.EachRow(rows, start, clock, inputs.cast(ridge, FLOAT64), kind), edges, layout.order, extent, shape
        )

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

    def _window_layout(self) -> tuple[Layout, np.ndarray | None]:
        """Each window as a range, and each row's time in half-lives."""
        layout, extent, (start, clock, longest) = self._rows.layout, self._options.extent(1), self._calendar
        extent.check_readable(longest, "verify")
        stop = np.arange(1, layout.length.sum() + 1)
        first = np.maximum(
            np.repeat(layout.start, layout.length) + (0 if start is None else start), stop - (extent.rows or longest)
        )
        time = clock.whole + clock.part if clock else None if extent.halflife is None else stop / extent.halflife
        return Layout(first, stop - first, layout.order), None if time is None else self._unordered(time)


def check_clusters(table: Table, options: Options) -> None:
    for name in options.clusters:
        if table.missing(name).any():
            raise ValueError(
                f"The cluster column {name!r} has missing values. Give those rows a cluster, or leave them out."
            )


def covariance_kind(table: Table, options: Options) -> Kind | None:
    check_clusters(table, options)
    ids = [table.groups([name]).ids for name in options.clusters]
    return covariance.resolve(Cluster(*ids) if ids else options.cov, (), len(table))


def _layout(table: Table, ids: np.ndarray, count: int, options: Options) -> Layout:
    """Rows with equal times keep their order."""
    layout = Layout.of(ids, count)
    if options.time is None:
        return layout.in_order() if options.has_windows else layout
    times, layout = table.times(options.time), layout.in_order()
    if (absent := times != times).any():
        raise ValueError(
            f"The time column {options.time!r} has no value in row {absent.argmax()}. Leave such rows out."
        )
    ordered = times if layout.order is None else times[layout.order]
    goes_back = ordered[1:] < ordered[:-1]
    goes_back[layout.start[1:] - 1] = False
    if not goes_back.any():
        return layout
    by_time = np.argsort(times, kind="stable")
    return layout._replace(order=by_time[ragged.stable_order(ids[by_time], count)])
