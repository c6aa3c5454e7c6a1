"""What `ols` returns."""

from __future__ import annotations

import abc
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import narwhals as nw
import numpy as np

from jaxols.backends import layouts
from jaxols.core.backend import where_wanted
from jaxols.core.ranges import Layout
from jaxols.core.tables import Columns
from jaxols.estimators import periods
from jaxols.estimators.fama_macbeth import averaged
from jaxols.frames import calendar
from jaxols.frames import table as tables
from jaxols.frames.design import Design
from jaxols.frames.factors import Shift
from jaxols.frames.options import Options
from jaxols.frames.output import with_columns
from jaxols.frames.table import Frame, Table
from jaxols.inference import prediction
from jaxols.inference.covariance import HAC
from jaxols.jobs import rowwise
from jaxols.result import Fit
from jaxols.solve.solution import Solution, Status, fields
from jaxols.summary import Summary, printable, status_counts
from jaxols.verification import Verification

STATUS_NAMES = [status.name for status in Status]


class Results(abc.ABC):
    """The fits of a formula. Tables come in the kind that went in, with the groups in the order of their keys."""

    def __init__(self, design: Design, options: Options, fits: Fit, backend: Any) -> None:
        """fits has the batch shape (fits, responses)."""
        if options.min_obs and not options.has_windows:
            fits = replace(fits, _solved=_blank_below(fits._solution, options.min_obs))
        self._design, self._options, self._fits, self._backend = design, options, fits, backend

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return list(self._design.terms)

    @property
    def responses(self) -> list[str]:
        """The names of the responses."""
        return list(self._design.formula.responses)

    @property
    def fit(self) -> Fit:
        """The array-level result. Its batch has an axis for the groups or windows, and one for several responses."""
        shape = self._shape + (() if len(self.responses) == 1 else (len(self.responses),))
        return jax.tree.map(lambda a: a.reshape(shape + a.shape[2:]), self._fits)

    @property
    def coef(self) -> Any:
        """The keys, and a column for each term."""
        columns = self._fits.coef.reshape(-1, len(self.terms)).T
        return self._table(dict(zip(self.terms, columns, strict=True)))

    def tidy(self, level: float = 0.95) -> Any:
        """A row for each fit and term: estimate, std_error, statistic, p_value, conf_low and conf_high."""
        return self._table(term_figures(self._fits, level), per_term=True)

    def glance(self) -> Any:
        """A row for each fit: nobs, df_resid, r2, adj_r2, sigma, status and the other figures of a `Fit`."""
        figures = fit_figures(self._fits)
        return self._table(figures | {"status": (STATUS_NAMES, self._fits.status.ravel())})

    @abc.abstractmethod
    def augment(self) -> Any:
        """The input rows in their own order, with fitted and resid; with a window also forecast."""

    def predict(self, new: Any) -> Any:
        """The new rows with fitted, which is NaN for an unseen group or level. With windows, the last one predicts."""
        return self._with_predictions(new, residuals=False)

    @abc.abstractmethod
    def verify(self) -> Verification:
        """`jaxols.verify` of each fit on its own rows. The arrays have the batch shape of `fit`."""

    def fama_macbeth(self, lags: int = 0, level: float = 0.95) -> Any:
        """The mean of each coefficient over the groups, which are the periods, with Fama-MacBeth errors."""
        if len(self._options.by) != 1 or self._options.has_windows:
            raise ValueError(
                "Fama-MacBeth averages one fit for each period. Pass the period's column as by, and no window."
            )
        cov, name = HAC(lags), self._options.by[0]
        rows = np.flatnonzero(~Table(self._keys, [name]).missing(name))
        slots = np.arange(len(rows))
        if lags and len(rows):
            order, steps, _ = calendar.of_keys(Table(self._keys[rows], [name]), name)  # type: ignore[index]
            rows, slots = rows[order], periods.slots(steps, lags)
        means = averaged(jax.tree.map(lambda a: a[rows].swapaxes(0, 1), self._fits), cov, slots)
        figures = term_figures(means, level) | {"nperiods": means.nperiods}
        return self._table(figures, per_term=True, keyed=False)

    def summary(self, level: float = 0.95) -> Summary:
        """A table of one fit or of the spread of many, which says how many rows were left out, and why."""
        formula, left_out, several = self._design.formula, self._left_out(), len(self.responses) > 1
        heading, rows, notes = [printable(formula.text)], [], []
        for i, response in enumerate(self.responses):
            own = self._fits[:, i] if self._shape else self._fits[0, i]
            part, prefix = own.summary(self.terms, level), f"{printable(response)}: " * several
            heading += [prefix + line for line in part.heading]
            rows += [[prefix + term, *cells] for term, *cells in part.table[1:]]
            reasons = {reason: count for (name, reason), count in left_out.items() if name == response and count}
            if total := sum(reasons.values()):
                listed = ", ".join(f"{count:,} {printable(reason)}" for reason, count in reasons.items())
                notes.append(f"{prefix}{total:,} {'row was' if total == 1 else 'rows were'} left out: {listed}.")
            notes += part.notes
        if self._options.min_obs and not self._options.has_windows:
            notes = [note.replace("than coefficients", "than coefficients, or than min_obs") for note in notes]
        if used := self._periods_used():
            notes.insert(0, used.note())
        return Summary(heading, [part.table[0], *rows], list(dict.fromkeys(notes)))

    def to_xarray(self, level: float = 0.95) -> Any:
        """Of a Dataset: the figures of `tidy` and `glance` as variables, over its other dimensions and term."""
        raise TypeError("to_xarray is for a fit on an xarray Dataset. For a table, use tidy or glance.")

    def __repr__(self) -> str:
        return f"Results({self._design.formula.text!r}, {len(self.terms)} terms, {status_counts(self._fits.status)})"

    @property
    @abc.abstractmethod
    def _keys(self) -> Frame | None:
        """A row for each fit."""

    @abc.abstractmethod
    def _left_out(self) -> Counter[tuple[str, str]]: ...

    def _periods_used(self) -> calendar.PeriodsUsed | None:
        """None if nothing counted periods."""
        return None

    def _shifts(self, new: Table) -> Shift | None:
        """For new rows."""
        return None

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._fits.shape[:1] if self._options.by or self._options.has_windows else ()

    def _latest(self) -> tuple[Frame | None, Fit]:
        """The keys of the groups, and the fits with which they predict."""
        return self._keys, self._fits

    def _table(self, columns: dict[str, Any], per_term: bool = False, keyed: bool = True) -> Any:
        shape = (self._fits.shape[0] if keyed else 1, len(self.responses), len(self.terms) if per_term else 1)

        def along(axis: int) -> np.ndarray:
            return np.broadcast_to(np.indices(shape, np.int32, sparse=True)[axis], shape).ravel()

        labels = {"response": (self.responses, along(1))} if shape[1] > 1 else {}
        labels |= {"term": (self.terms, along(2))} if per_term else {}
        keys = self._keys if keyed else None
        keys = keys if keys is None or shape[1:] == (1, 1) else keys[along(0)]
        if keys is not None:
            repeats_index = set(keys.columns) & set(getattr(nw.maybe_get_index(keys), "names", ()))
            has_own_index = self._options.has_windows and not per_term and not repeats_index
            keys = keys if has_own_index else nw.maybe_reset_index(keys)
        frame = with_columns(keys, labels, self._backend) if labels else keys
        flat = {name: a if isinstance(a, tuple) else a.reshape(-1) for name, a in columns.items()}
        return with_columns(frame, flat, self._backend).to_native()

    def _named(self, columns: dict[str, list[np.ndarray]]) -> dict[str, np.ndarray]:
        """Of several responses, each column has the response's name after its own."""
        suffixes = [f"_{name}" for name in self.responses] if len(self.responses) > 1 else [""]
        return {name + suffix: parts[i] for i, suffix in enumerate(suffixes) for name, parts in columns.items()}

    def _with_predictions(self, new: Any, residuals: bool) -> Any:
        frame, formula, (keys, fits) = tables.wrapped(new), self._design.formula, self._latest()
        is_lazy, names = isinstance(frame, nw.LazyFrame), formula.regressors + list(formula.responses) * residuals
        frame = frame.collect() if is_lazy else frame
        options, by, has_shifts = self._options, self._options.by, bool(set(names) & set(formula.shifted))
        if not has_shifts:  # other transforms that look across rows follow the time if it is there
            is_by_group = not all(formula.factors[name].is_row_by_row for name in names)
            has_time = is_by_group and options.time in tables.column_names(frame)
            options = options._replace(entity=(), time=options.time if has_time else None)
        table = Table(frame, [*formula.columns(names), *by, *options.entity, *filter(None, [options.time])])
        self._design.check_kinds(table, table.frame.columns)
        ids, rows = table.groups(by)
        matches = positions(table.frame[rows], keys, by) if by else np.zeros(1, int)
        each = functools.partial(group_rows, layout_of(table, ids, len(rows), options), matches)
        data = self._design.evaluate(table, names, groups=each, shift=self._shifts(table) if has_shifts else None)
        X = self._design.columns(data) if len(table) and (matches >= 0).any() else None
        fitted = [
            np.full(len(table), np.nan) if X is None else predictions(fits[:, i], X, matches[ids])
            for i in range(len(self.responses))
        ]
        columns = {"fitted": fitted}
        if residuals:
            columns["resid"] = [data.response(name) - own for name, own in zip(self.responses, fitted, strict=True)]
        frame = with_columns(frame, self._named(columns), frame.implementation)
        return (frame.lazy() if is_lazy else frame).to_native()


def term_figures(fit: Any, level: float) -> dict[str, np.ndarray]:
    interval = fit.conf_int(level)
    figures = {"estimate": fit.coef, "std_error": fit.stderr, "statistic": fit.tvalue, "p_value": fit.pvalue}
    return figures | {"conf_low": interval[..., 0], "conf_high": interval[..., 1]}


def fit_figures(fit: Fit) -> dict[str, Any]:
    usual = "nobs", "df_resid", "r2", "adj_r2", "sigma", "status"
    others = "rank", "rss", "fstat", "loglik", "aic", "bic", "cond"
    return {name: getattr(fit, name) for name in usual + others}


def stacked(fits: Sequence[Fit]) -> Fit:
    """The fits of each response, along a second batch axis."""
    return jax.tree.map(lambda *parts: np.stack(parts, 1) if len(parts) > 1 else parts[0][:, None], *fits)


def positions(rows: Frame | None, keys: Frame | None, by: Sequence[str]) -> np.ndarray:
    """Where the keys of these rows stand among the keys, or -1."""
    known = {key: i for i, key in enumerate(Table(keys, by).labels(by))}
    return np.array([known.get(key, -1) for key in Table(rows, by).labels(by)], int)


def layout_of(table: Table, ids: np.ndarray, count: int, options: Options) -> Layout:
    if options.time is None or not len(table):
        return layouts.of_ids(ids, count, options.has_windows or bool(options.entity))
    return calendar.arranged(ids, count, calendar.times_of(table, options.time))


def _blank_below(solution: Solution, min_obs: int) -> Solution:
    """With fits of fewer rows as the solver leaves those that have too few."""
    blanks = dict.fromkeys(["coef", "stderr", "r2", "cond"], np.nan) | {"status": Status.TOO_FEW_ROWS.value}
    blanks |= dict.fromkeys(
        ["rank", "kept", "residual_norm", "total_norm", "shifted_coef", "effective_df", "test_df"], 0
    )
    old = {name: a for name, a in fields(solution).items() if name in blanks}
    new = {name: np.full_like(a, blanks[name]) for name, a in old.items()}
    return solution._replace(**where_wanted(np, solution.nobs < min_obs, new, old))


def group_rows(layout: Layout, numbers: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """Each group's number and rows, except where the number is -1."""
    step = 1 if layout.step is None else int(layout.step[0])
    for i, (start, length) in enumerate(zip(layout.start.tolist(), layout.length.tolist(), strict=True)):
        rows = np.arange(start, start + length * step, step)
        if (number := i if numbers is None else int(numbers[i])) >= 0:
            yield number, rows if layout.order is None else layout.order[rows]


def predictions(fits: Fit, X: Columns, ids: np.ndarray) -> np.ndarray:
    """The fitted value of each row, from the fit at its id. It is NaN where that is -1."""
    fitted = rowwise.of_grouped_rows(prediction.predict, (fits._for_values(),), (X,), ids, fits.coef.dtype)
    return np.where(ids < 0, np.nan, fitted)
