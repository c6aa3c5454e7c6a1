"""A formula on each group of a table in memory."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np

from jaxols.arrays import inputs
from jaxols.backends import dispatch, host, layouts
from jaxols.core.backend import Job
from jaxols.core.ranges import Layout
from jaxols.core.rows import Plan, Rows
from jaxols.core.tables import Columns
from jaxols.estimators import periods
from jaxols.estimators.estimate import Selection, estimate
from jaxols.estimators.groups import Grouping
from jaxols.frames import calendar, results
from jaxols.frames.calendar import Calendar, PeriodsUsed
from jaxols.frames.design import Data, Design
from jaxols.frames.factors import Operand, Shift
from jaxols.frames.formula import Formula
from jaxols.frames.options import Options
from jaxols.frames.output import with_columns
from jaxols.frames.results import Results
from jaxols.frames.serial import Serial, SerialGrouping
from jaxols.frames.shifts import Shifts
from jaxols.frames.table import Frame, Table
from jaxols.inference import covariance
from jaxols.inference.covariance import Cluster, DriscollKraay, Kind
from jaxols.jobs import rereading
from jaxols.jobs.groups import Groups
from jaxols.result import Fit
from jaxols.solve.loss import Candidate
from jaxols.solve.solution import Solution
from jaxols.verification import Verification, minimiser

FLOAT64 = np.dtype(np.float64)
_COPIED_VALUES = 2**19  # a copy of more would show in the time of the fit, so changes to them are detected


class Arranged(NamedTuple):
    """A table's rows as arrays, in groups that are in time order."""

    table: Table
    ids: np.ndarray  # each row's group
    layout: Layout
    key_rows: np.ndarray
    data: Data
    X: Columns


class TableResults(Results):
    def __init__(self, formula: Formula, frame: Any, options: Options, levels: dict[str, list] | None = None) -> None:
        table, design = Table(frame, formula.columns() + options.columns), Design(formula)
        if not len(table):
            raise ValueError("The table has no rows.")
        if not set(options.entity) <= set(options.by):
            formula.refuse_crossing_entities()
        ids, key_rows = table.groups(options.by)
        self._options, layout = options, results.layout_of(table, ids, len(key_rows), options)
        self._find_calendar = functools.partial(_calendar, table, options, ids, layout)
        self._operands: dict[Hashable, Operand] = {}
        shifts = self._first_shifts(formula, frame, table) if formula.shifted else None
        each = functools.partial(results.group_rows, layout)
        data = design.evaluate(table, formula.factors, options.weights, each, shifts)
        data = data.copied() if len(table) * len(data.values) <= _COPIED_VALUES else data
        self._sample = data.sample()
        design.levels = levels or design.observed_levels(data)
        X = design.columns(data, len(key_rows))
        self._design, self._rows = design, Arranged(table, ids, layout, key_rows, data, X)
        # Later changes to the user's frame must not reach this one.
        is_pandas = frame.implementation.is_pandas()
        self._source = nw.from_native(frame.to_native().copy(deep=False)) if is_pandas else frame
        kind = self._covariance()
        with inputs.Scope(FLOAT64):
            selection = self._selection(self._serial(kind))
            solutions = [self._solve(data.rows(X, name), selection, kind) for name in formula.responses]
        fits = results.stacked([Fit.of(solution, formula.intercept, kind) for solution in solutions])
        super().__init__(design, options, fits, table.frame.implementation)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no column that the fit did not use."""
        return vars(self) | {"_source": self._rows.table.frame}

    def augment(self) -> Any:
        if isinstance(self._source, nw.LazyFrame):  # a second run of its query may give other rows, or another order
            eager = type(self)(self._design.formula, self._source.collect(), self._options)
            return nw.from_native(eager.augment()).lazy().to_native()
        self._check_unchanged()
        return with_columns(self._source, self._named(self._per_row()), self._backend).to_native()

    def verify(self) -> Verification:
        self._check_unchanged()
        rows, each = self._rows, []
        ridge = inputs.as_penalties(self._options.ridge, (1,))
        for i, name in enumerate(self.responses):
            operands = self._to_verify(rows.data.rows(rows.X, name)), Candidate(minimiser(self._fits[:, i]), ridge)
            each.append(dispatch.run(Job(rereading.verify, (self._plan, np.float64)), operands, 0, FLOAT64))
        return jax.tree.map(lambda *parts: np.stack(parts, 1).reshape(self.fit.shape + parts[0].shape[1:])[()], *each)

    def fama_macbeth(self, lags: int = 0, level: float = 0.95) -> Any:
        formula, options = self._design.formula, self._options
        if not formula.shifted or len(options.by) != 1 or options.has_windows:
            return super().fama_macbeth(lags, level)
        if set(options.entity) <= set(options.by):
            raise ValueError(
                f"Under Fama-MacBeth, by is the period, so {formula.shifted[0]} has no entity to follow. "
                "Name the column of firms or the like with entity=."
            )
        own = self if options.time else TableResults(formula, self._source, options._replace(time=options.by[0]))
        return Results.fama_macbeth(own, lags, level)

    @functools.cached_property
    def _calendar(self) -> Calendar:
        return self._find_calendar()

    def _check_unchanged(self) -> None:
        if self._rows.data.sample() != self._sample:
            raise ValueError("The arrays behind the table have changed since the fit. Fit again, or fit a copy.")

    def _first_shifts(self, formula: Formula, frame: Any, table: Table) -> Shifts:
        options, name = self._options, formula.shifted[0]
        has_levels = getattr(nw.maybe_get_index(frame), "nlevels", 1) > 1
        if not (options.entity or options.by) and (has_levels or options.clusters):
            raise ValueError(
                f"The rows have {'several index levels' if has_levels else 'clusters'}, as a panel's do, so {name} "
                "might take another entity's value. Name the column of firms or the like with entity= (or --entity); "
                "for a single series, name a constant column."
            )
        self._calendar.refuse_repeats(name, table, options)
        shifts = Shifts(self._calendar, len(table))
        self._operands = shifts.operands
        return shifts

    def _shifts(self, new: Table) -> Shift:
        options, old = self._options, self._rows.table
        names, (ids, rows) = options.entity or options.by, calendar.entities(new, options)
        if options.time is None or not len(new):  # nothing then says that the new rows follow the old
            return Shifts(Calendar.counting_rows(np.argsort(ids, kind="stable"), ids), len(new))
        old_ids, old_rows = old.groups(names)
        known = results.positions(new.frame[rows], old.frame[old_rows], names) if names else np.zeros(1, int)
        known = np.where(known < 0, len(old_rows) + np.arange(len(known)), known)
        new_times, old_times = calendar.times_of(new, options.time), old.times(options.time)
        if len({a.dtype.kind if a.dtype.kind in "mM" else "number" for a in (new_times, old_times)}) > 1:
            raise TypeError(
                f"The column {options.time!r} has times such as {new.frame[options.time][0]} here, but such as "
                f"{old.frame[options.time][0]} in the fit. Write them alike."
            )
        times = np.concatenate([new_times, old_times])
        entity = np.concatenate([known[ids], old_ids])
        both = Calendar.continuing(times, old.zone(options.time), entity, len(new), bool(options.entity))
        both.refuse_repeats(self._design.formula.shifted[0], new, options)
        return Shifts(both, len(new), self._operands)

    def _covariance(self) -> Kind | None:
        table, options = self._rows.table, self._options
        if isinstance(cov := options.cov, DriscollKraay):
            return Kind(f"Driscoll-Kraay (clustered by time), lags={cov.lags}", lags=int(cov.lags), sums_times=True)
        check_clusters(table, options, self._rows.data, self._design.formula)
        ids = [table.groups([name]).ids for name in options.clusters]
        return covariance.resolve(Cluster(*ids) if ids else cov, (), len(table))

    def _serial(self, kind: Kind | None) -> Serial | None:
        """Unless the errors need no calendar."""
        options, (table, ids, layout, *_) = self._options, self._rows
        if kind is None or not options.has_serial_errors or not (options.time or options.entity):
            return None
        rows, is_new_time = calendar.in_order(layout), None
        if kind.sums_times and options.time:
            is_new_time = periods.is_new(table.times(options.time)[rows])
        else:
            self._calendar.refuse_repeats("HAC", table, options)
        serial = Serial(kind, self._calendar, rows, self._calendar.places(rows), ids[rows], is_new_time)
        return serial if serial.is_needed() else None

    def _periods_used(self) -> PeriodsUsed | None:
        options, formula, rows = self._options, self._design.formula, self._rows
        if not options.time or not (formula.shifted or options.counts_periods):
            return None
        lost = 0
        if formula.shifted:
            each = functools.partial(results.group_rows, rows.layout)
            shifts = Shifts(self._calendar.without_gaps(), len(rows.table))
            closed = Design(formula).evaluate(rows.table, formula.factors, options.weights, each, shifts)
            lost = int(np.sum(closed.usable(formula) & ~rows.data.usable(formula)))
        return PeriodsUsed(options.time, self._calendar.period_names(), lost)

    @property
    def _plan(self) -> Plan:
        return Plan.of(self._design.formula.intercept, FLOAT64, Rows(self._rows.X, np.zeros(0)))  # type: ignore[arg-type]

    def _selection(self, serial: Serial | None) -> Selection:
        layout, ids = self._rows.layout, self._rows.ids
        return Grouping(layout, ids) if serial is None else SerialGrouping(layout, ids, serial)

    def _solve(self, rows: Rows, selection: Selection, kind: Kind | None) -> Solution:
        return host.whole(estimate(rows, selection, self._plan, kind, inputs.as_penalties(self._options.ridge)))

    def _to_verify(self, rows: Rows) -> Any:
        return Groups(rows, self._rows.layout)

    def _fitted(self, fits: Fit) -> np.ndarray:
        return results.predictions(fits, self._rows.X, self._rows.ids)

    def _per_row(self) -> dict[str, list[np.ndarray]]:
        """For each response, in the rows' own order."""
        fitted = [self._fitted(self._fits[:, i]) for i in range(len(self.responses))]
        resid = [self._rows.data.response(name) - own for name, own in zip(self.responses, fitted, strict=True)]
        return {"fitted": fitted, "resid": resid}

    @property
    def _keys(self) -> Frame | None:
        return self._rows.table.select(self._options.by)[self._rows.key_rows] if self._options.by else None

    def _left_out(self) -> Counter[tuple[str, str]]:
        return self._rows.data.left_out(self._design.formula)


def check_clusters(table: Table, options: Options, data: Data, formula: Formula) -> None:
    for name in options.clusters:
        if (absent := table.missing(name)).any() and (absent & data.usable(formula)).any():
            raise ValueError(
                f"The cluster column {name!r} has missing values. Give those rows a cluster, or leave them out."
            )


def _calendar(table: Table, options: Options, ids: np.ndarray, layout: Layout) -> Calendar:
    """From the groups, which are the entities by default."""
    if options.entity not in ((), options.by):
        ids, rows = calendar.entities(table, options)
        layout = calendar.arranged(ids, len(rows), None if options.time is None else table.times(options.time))
    return Calendar.of(table, options, ids, layouts.in_order(layout))
