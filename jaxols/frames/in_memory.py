"""A formula on each group of a table in memory."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np

from jaxols.arrays import inputs
from jaxols.backends import dispatch, layouts
from jaxols.core.backend import Job
from jaxols.core.ranges import Layout
from jaxols.core.rows import Plan, Rows
from jaxols.core.tables import Columns
from jaxols.estimators import groups
from jaxols.frames import results
from jaxols.frames.design import Data, Design
from jaxols.frames.formula import Formula
from jaxols.frames.options import Options
from jaxols.frames.output import with_columns
from jaxols.frames.results import Results
from jaxols.frames.table import Frame, Table
from jaxols.inference import covariance
from jaxols.inference.covariance import Cluster, Kind
from jaxols.jobs import rereading
from jaxols.jobs.groups import Groups
from jaxols.result import Fit
from jaxols.solve.loss import Candidate
from jaxols.solve.solution import Solution
from jaxols.verification import Verification, minimiser

FLOAT64 = np.dtype(np.float64)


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
        ids, key_rows = table.groups(options.by)
        layout = _layout(table, ids, len(key_rows), options)
        data = design.evaluate(table, formula.factors, options.weights, functools.partial(results.group_rows, layout))
        design.levels = levels or design.observed_levels(data)
        X = design.columns(data, len(key_rows))
        self._design, self._options, self._rows = design, options, Arranged(table, ids, layout, key_rows, data, X)
        # Later changes to the user's frame must not reach this one.
        is_pandas = frame.implementation.is_pandas()
        self._source = nw.from_native(frame.to_native().copy(deep=False)) if is_pandas else frame
        kind, ridge = _covariance(table, options), inputs.as_penalties(options.ridge)
        with inputs.Scope(FLOAT64):
            solutions = [self._solve(data.rows(X, name), kind) for name in formula.responses]
        fits = results.stacked([Fit.of(solution, formula.intercept, kind, ridge) for solution in solutions])
        super().__init__(design, options, fits, table.frame.implementation)

    def augment(self) -> Any:
        if isinstance(self._source, nw.LazyFrame):  # a second run of its query may give other rows, or another order
            eager = type(self)(self._design.formula, self._source.collect(), self._options)
            return nw.from_native(eager.augment()).lazy().to_native()
        return with_columns(self._source, self._named(self._per_row()), self._backend).to_native()

    def verify(self) -> Verification:
        rows, each = self._rows, []
        ridge = inputs.as_penalties(self._options.ridge, (1,))
        for i, name in enumerate(self.responses):
            operands = self._to_verify(rows.data.rows(rows.X, name)), Candidate(minimiser(self._fits[:, i]), ridge)
            each.append(dispatch.run(Job(rereading.verify, (self._plan, np.float64)), operands, 0, FLOAT64))
        return jax.tree.map(lambda *parts: np.stack(parts, 1).reshape(self.fit.shape + parts[0].shape[1:])[()], *each)

    @property
    def _plan(self) -> Plan:
        return Plan.of(self._design.formula.intercept, FLOAT64, Rows(self._rows.X, np.zeros(0)))  # type: ignore[arg-type]

    def _solve(self, rows: Rows, kind: Kind | None) -> Solution:
        ridge = inputs.as_penalties(self._options.ridge, (1,))
        return groups.solve(rows, self._rows.layout, self._rows.ids, self._plan, kind, ridge)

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


def check_clusters(table: Table, options: Options) -> None:
    for name in options.clusters:
        if table.missing(name).any():
            raise ValueError(
                f"The cluster column {name!r} has missing values. Give those rows a cluster, or leave them out."
            )


def _covariance(table: Table, options: Options) -> Kind | None:
    check_clusters(table, options)
    ids = [table.groups([name]).ids for name in options.clusters]
    return covariance.resolve(Cluster(*ids) if ids else options.cov, (), len(table))


def _layout(table: Table, ids: np.ndarray, count: int, options: Options) -> Layout:
    """Rows with equal times keep their order."""
    layout = layouts.of_ids(ids, count, options.has_windows or options.time is not None)
    if options.time is None:
        return layout
    times = table.times(options.time)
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
    return layout._replace(order=by_time[layouts.sorted_by(ids[by_time], count).order])
