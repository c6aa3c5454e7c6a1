"""A formula and a table as the arrays of a fit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxols.core.rows import Rows
from jaxols.core.tables import Columns, unrounded
from jaxols.frames import factors
from jaxols.frames.factors import Category, GroupRows, Shift, States, Value
from jaxols.frames.formula import Formula
from jaxols.frames.table import Table

MAX_COLUMNS = 5_000
MAX_CELLS = 2**30


class Data(NamedTuple):
    """The factors' values, and the weights."""

    values: dict[str, Value]
    weights: np.ndarray | None
    length: int
    rests: Mapping[str, np.ndarray | None] = {}  # what rounding took from columns of times and long integers

    def usable(self, formula: Formula) -> np.ndarray:
        """The rows that some response can use."""
        responses = [factors.missing(self.values[name]) for name in formula.responses if name in self.values]
        absent = np.all(responses, 0) if responses else np.False_
        for name in formula.regressors:
            absent = absent | factors.missing(self.values[name])
        return np.broadcast_to(~absent if self.weights is None else ~absent & (abs(self.weights) > 0), self.length)

    def left_out(self, formula: Formula) -> Counter[tuple[str, str]]:
        """For each response and reason, how many rows it leaves out. A row counts under its first reason."""
        counts: Counter[tuple[str, str]] = Counter()
        for response in formula.responses:
            reasons = {
                f"with no value of {name}": factors.missing(self.values[name])
                for name in (response, *formula.regressors)
            }
            if self.weights is not None:
                reasons |= {"with no weight": np.isnan(self.weights), "with a weight of zero": self.weights == 0}
            remaining = np.ones(self.length, bool)
            for reason, rows in reasons.items():
                counts[response, reason] = int((rows & remaining).sum())
                remaining &= ~rows
        return counts

    def copied(self) -> Data:
        """With arrays of its own. A table may share those of its columns with its maker."""
        values = {name: a.copy() if isinstance(a, np.ndarray) else a for name, a in self.values.items()}
        weights = None if self.weights is None else self.weights.copy()
        return self._replace(values=values, weights=weights)

    def sample(self) -> bytes:
        """Some evenly spaced rows, by which to tell that the arrays were used again for other data."""
        arrays = [a for a in (*self.values.values(), self.weights) if isinstance(a, np.ndarray)]
        return b"".join(a[:: self.length // 256 + 1].tobytes() for a in arrays)

    def response(self, name: str) -> np.ndarray:
        return np.asarray(self.values[name], float)

    def rows(self, X: Columns, response: str) -> Rows:
        return Rows(X, unrounded(self.response(response), self.rests.get(response)), self.weights)  # type: ignore[arg-type]


@dataclass
class Design:
    """A formula, with what it has learnt from the data."""

    formula: Formula
    levels: dict[str, list] = field(default_factory=dict)
    states: dict[str, States] = field(default_factory=dict)
    terms: list[str] = field(default_factory=list)  # known once columns has run
    kinds: dict[str, str] = field(default_factory=dict)  # of the columns

    def check_kinds(self, table: Table, names: Iterable[str]) -> None:
        """Each column must hold what it held when it was first seen."""
        for name in names:
            if (kind := table.kind(name)) and self.kinds.setdefault(name, kind) != kind:
                raise TypeError(f"The column {name!r} holds {kind} here, but held {self.kinds[name]} in the fit.")

    def evaluate(
        self,
        table: Table,
        names: Iterable[str],
        weights: str | None = None,
        groups: GroupRows = tuple,
        shift: Shift | None = None,
    ) -> Data:
        formula, values = self.formula, {}
        self.check_kinds(table, table.frame.columns)
        for name in names:
            value = factors.evaluate(
                formula.factors[name], table, formula.context, groups, self.states.setdefault(name, {}), shift
            )
            if name in formula.responses and not isinstance(value, np.ndarray):
                kind = "text or a category" if isinstance(value, Category) else "several columns"
                raise TypeError(f"The response {name} is {kind}, but must be one column of numbers.")
            values[name] = value
        rests = {name: table.rest(name) for name in values if formula.factors[name].code is None}
        return Data(values, None if weights is None else table.numbers(weights), len(table), rests)

    def observed_levels(self, data: Data) -> dict[str, list]:
        """Of each category: the levels that were asked for, or else those in rows that are used."""
        categories = {name: value for name, value in data.values.items() if isinstance(value, Category)}
        usable = data.usable(self.formula) if categories else None
        return {
            name: levels
            if options.get("levels") is not None
            else [levels[i] for i in np.flatnonzero(np.bincount(ids[usable]))]
            for name, (ids, levels, options) in categories.items()
        }

    def columns(self, data: Data, fits: int = 1) -> Columns:
        """The design without its intercept. A row with a level that was not seen is missing."""
        formula, values = self.formula, {name: self._as_learnt(name, data) for name in self.formula.regressors}
        self._check_size(values, data.length, fits)
        rests = dict(data.rests)
        if all(len(term) == 1 and isinstance(values[term[0]], np.ndarray) for term in formula.terms):
            columns: Mapping[str, Any] = values
            types = None
        else:
            columns, types, owners = _encoded(formula, values, data.length)
            rests |= _rests_of_products(formula, values, data, owners)
        if not columns and not formula.intercept:
            raise ValueError(f"The formula {formula.text!r} leaves nothing to fit.")
        self.terms = ["Intercept"] * formula.intercept + list(columns)
        return Columns.of(list(columns.values()), (data.length,), types).with_rests(list(map(rests.get, columns)))

    def _as_learnt(self, name: str, data: Data) -> Value:
        value = data.values[name]
        if name not in self.levels:
            if isinstance(value, Category) and value.levels:
                raise TypeError(f"{name} is text here, but held numbers where it was fitted.")
            return np.full(data.length, np.nan) if isinstance(value, Category) else value
        if isinstance(value, Category):
            return value.on(self.levels[name])
        if not factors.missing(value).all():
            raise TypeError(f"{name} holds numbers here, but was a category where it was fitted.")
        return Category(np.full(data.length, -1), self.levels[name])

    def _check_size(self, values: dict[str, Value], n: int, fits: int) -> None:
        widths = {
            name: len(v.levels) if isinstance(v, Category) else len(v) if isinstance(v, dict) else 1
            for name, v in values.items()
        }
        width = sum(math.prod(widths[name] for name in term) for term in self.formula.terms)
        is_made = any(not isinstance(value, np.ndarray) for value in values.values())
        if width > MAX_COLUMNS or (is_made and max(n * width, fits * width**2 // 2) > MAX_CELLS):
            widest = max(widths, key=widths.__getitem__)
            raise ValueError(
                f"{widest} has {widths[widest]:,} levels, so the design would have {width:,} columns for {n:,} rows "
                f"and {fits:,} fits. The limits are {MAX_COLUMNS:,} columns and {MAX_CELLS:,} numbers. "
                "Merge some levels, or fit each on its own with by."
            )


def _rests_of_products(
    formula: Formula, values: dict[str, Value], data: Data, owners: list[tuple[str, ...]]
) -> dict[str, np.ndarray]:
    """A time's product with a category is exact, as in t:group, so the same product of its rest completes it."""
    found = {}
    for name, rest in data.rests.items():
        terms = [term for term in formula.terms if len(term) > 1 and name in term]
        terms = [term for term in terms if all(isinstance(values[other], Category) for other in term if other != name)]
        if rest is not None and terms:
            columns, _, _ = _encoded(formula, values | {name: rest}, data.length)
            for (column, own), owner in zip(columns.items(), owners, strict=True):
                if owner in terms:
                    found[column] = np.nan_to_num(own)
    return found


def _encoded(
    formula: Formula, values: dict[str, Value], n: int
) -> tuple[dict[str, np.ndarray], list[np.dtype], list[tuple[str, ...]]]:
    """formulaic chooses the contrasts, multiplies the factors and names the columns.

    Each column comes with the coarsest type among its factors, whose rounding it carries, and with its term.
    """
    import formulaic
    import pandas as pd
    from formulaic.parser.types import Factor, Term
    from formulaic.transforms import C

    absent, operands = np.zeros(n, bool), {}
    for name, value in values.items():
        if isinstance(value, Category):
            absent |= value.ids < 0
            levels = pd.Index(value.levels or [""], object)
            operands[name] = C(
                pd.Categorical.from_codes(np.maximum(value.ids, 0), levels), **{**value.options, "levels": levels}
            )
        else:
            operands[name] = value.astype(float) if isinstance(value, np.ndarray) else value
    terms = [Term([Factor(name, eval_method="lookup") for name in term]) for term in formula.terms]
    ones = [Term([Factor("1", eval_method="literal")])] * formula.intercept
    spec = formulaic.ModelSpec(
        formulaic.SimpleFormula(ones + terms, _ordering="none"), na_action="ignore", materializer="pandas"
    )
    with np.errstate(invalid="ignore"):
        matrix = spec.get_model_matrix(pd.DataFrame(index=range(n)), context=operands)
    columns = [(name, column.to_numpy(float)) for name, column in matrix.items()][formula.intercept :]
    types, owners = [], []
    for term, indices in list(matrix.model_spec.term_indices.items())[formula.intercept :]:
        own = [value.dtype for factor in term.factors if isinstance(value := values[factor.expr], np.ndarray)]
        types += [min(own, key=lambda dtype: dtype.itemsize, default=np.dtype(float))] * len(indices)
        owners += [tuple(factor.expr for factor in term.factors)] * len(indices)
    masked = {name: np.where(absent, np.nan, column) if absent.any() else column for name, column in columns}
    return masked, types, owners
