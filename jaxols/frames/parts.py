"""A formula on a table that comes in parts: from a file, or from Dask. Only sums of each group's rows are kept.

One pass finds the levels of any categories, one sums the moments, and one the scores of robust errors.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import narwhals as nw
import numpy as np

from jaxols.backends import layouts
from jaxols.estimators import stream
from jaxols.frames import in_memory, results
from jaxols.frames import table as tables
from jaxols.frames.design import Data, Design
from jaxols.frames.formula import Formula
from jaxols.frames.in_memory import FLOAT64
from jaxols.frames.options import Options
from jaxols.frames.results import Results
from jaxols.frames.table import Frame, Table
from jaxols.inference import covariance
from jaxols.inference.covariance import HAC, DriscollKraay, Kind
from jaxols.inference.sandwich import wants_sharpening
from jaxols.jobs.groups import Groups
from jaxols.result import Fit
from jaxols.solve.solution import Solution, fields
from jaxols.verification import Verification

T = TypeVar("T")


class Fold(Protocol):
    """Applies a function to each part, which is a table, and combines the results in their order."""

    def __call__(self, function: Callable[[Any], T], combine: Callable[[T, T], T]) -> T: ...


class Keyed(NamedTuple):
    """Host arrays with an entry for each row of the keys, or with one entry if there are no keys."""

    keys: Frame | None
    values: Any


def obstacle(formula: Formula, options: Options) -> str | None:
    """What would need a group's rows in one place."""
    learners = [factor.name for factor in formula.factors.values() if not factor.is_row_by_row]
    found = {
        "a window": options.has_windows,
        "HAC": isinstance(options.cov, HAC),
        "DriscollKraay": isinstance(options.cov, DriscollKraay),
        "two-way clustering": len(options.clusters) > 1,
    }
    return next(iter(learners + [name for name, is_used in found.items() if is_used]), None)


def in_pairs(items: Iterable[T], combine: Callable[[T, T], T]) -> T:
    """Combine neighbours, then neighbouring pairs, and so on, with few items held at once."""
    stack: list[T] = []
    for count, item in enumerate(items, 1):
        for _ in range((count & -count).bit_length() - 1):
            item = combine(stack.pop(), item)
        stack.append(item)
    return functools.reduce(combine, stack)


class PartResults(Results):
    def __init__(self, formula: Formula, options: Options, fold: Fold, sample: Any) -> None:
        """sample is a table with the parts' columns and types."""
        design = Design(formula)
        if _levels(design, options, sample):
            levels = fold(functools.partial(_levels, design, options), all_levels)
            design.levels = {name: own.ordered() for name, own in levels.items()}
        found = fold(functools.partial(_moments, design, options), _all_moments)
        if found is None:
            raise ValueError("The table has no rows.")
        (self._group_keys, moments), design.terms, self._counts, backend = found
        if options.cov == "classical":
            fits = [own.fit(ridge=options.ridge) for own in moments]
        else:
            fits = _robust(design, options, fold, Keyed(self._group_keys, moments))
        super().__init__(design, options, results.stacked(fits), backend)

    def augment(self) -> Any:
        raise NotImplementedError("The rows were not kept. Call predict on each part.")

    def verify(self) -> Verification:
        raise NotImplementedError(
            "verify needs each group's rows in one place. Load some groups, and fit and verify those."
        )

    @property
    def _keys(self) -> Frame | None:
        return self._group_keys

    def _left_out(self) -> Counter[tuple[str, str]]:
        return self._counts


class Levels(NamedTuple):
    """The levels seen so far, and the order that their column declares, if it does."""

    seen: set
    declared: Sequence | None

    def ordered(self) -> list:
        return sorted(self.seen) if self.declared is None else [level for level in self.declared if level in self.seen]


class _Summed(NamedTuple):
    moments: Keyed  # of each response
    terms: list[str]
    left_out: Counter[tuple[str, str]]
    backend: Any


def _read(design: Design, options: Options, part: Any) -> tuple[Table, Data]:
    table = Table(tables.wrapped(part), design.formula.columns() + options.columns)
    return table, design.evaluate(table, design.formula.factors, options.weights)


def _levels(design: Design, options: Options, part: Any) -> dict[str, Levels]:
    return levels_of(design, *_read(design, options, part))


def levels_of(design: Design, table: Table, data: Data) -> dict[str, Levels]:
    found = {}
    for name, levels in design.observed_levels(data).items():
        factor, is_given = design.formula.factors[name], data.values[name].options.get("levels") is not None  # type: ignore[union-attr]
        column = name if factor.code is None else factor.columns.get(factor.category_of or "")
        found[name] = Levels(set(levels), levels if is_given else column and table.declared_order(column))  # type: ignore[arg-type]
    return found


def all_levels(a: dict[str, Levels], b: dict[str, Levels]) -> dict[str, Levels]:
    both = {
        name: Levels(a[name].seen | b[name].seen, a[name].declared if a[name].declared == b[name].declared else None)
        for name in a.keys() & b.keys()
    }
    return a | b | both


def _moments(design: Design, options: Options, part: Any) -> _Summed | None:
    table, data = _read(design, options, part)
    if not len(table):
        return None
    (ids, rows), formula = table.groups(options.by), design.formula
    layout, X = layouts.of_ids(ids, len(rows)), design.columns(data, len(rows))
    moments = [stream.of_groups(data.rows(X, name), layout, formula.intercept, FLOAT64) for name in formula.responses]
    keyed = Keyed(table.select(options.by)[rows] if options.by else None, moments)
    return _Summed(keyed, design.terms, data.left_out(formula), table.frame.implementation)


def _all_moments(a: _Summed | None, b: _Summed | None) -> _Summed | None:
    if a is None or b is None:
        return a or b
    moments = joined(a.moments, b.moments, lambda a, b: list(map(operator.add, a, b)))
    return a._replace(moments=moments, left_out=a.left_out + b.left_out)


def joined(a: Keyed | None, b: Keyed | None, add: Callable[[Any, Any], Any]) -> Any:
    """With every key of either, in order, and the values added where both have it."""
    if a is None or b is None:
        return a or b
    if a.keys is None or b.keys is None:
        return Keyed(None, add(a.values, b.values))
    both = Table(nw.maybe_reset_index(nw.concat([a.keys, b.keys])), a.keys.columns)
    ids, rows = both.groups(a.keys.columns)
    shared, in_a, in_b = np.intersect1d(ids[: len(a.keys)], ids[len(a.keys) :], assume_unique=True, return_indices=True)
    sums = (
        add(jax.tree.map(lambda x: x[in_a], a.values), jax.tree.map(lambda x: x[in_b], b.values))
        if len(shared)
        else None
    )
    leaves = [np.concatenate(pair)[rows] for pair in zip(*map(jax.tree.leaves, (a.values, b.values)), strict=True)]
    for leaf, total in zip(leaves, jax.tree.leaves(sums), strict=False):
        leaf[shared] = total
    return Keyed(both.frame[rows], jax.tree.unflatten(jax.tree.structure(a.values if sums is None else sums), leaves))


def _robust(design: Design, options: Options, fold: Fold, moments: Keyed) -> list[Fit]:
    kind = Kind("clustered") if options.clusters else covariance.resolve(options.cov, (), 0)
    assert kind is not None
    add = functools.partial(joined, add=functools.partial(jax.tree.map, np.add))

    def with_errors(solutions: list[Solution]) -> list[Solution]:
        found = fold(functools.partial(_scores, design, options, Keyed(moments.keys, solutions), kind), add)
        assert found is not None
        owners = Table(found.keys, options.by).groups(options.by).ids if options.clusters else None
        return [stream.with_scores(own, kind, sums, owners) for own, sums in zip(solutions, found.values, strict=True)]

    classical = [own.fit(ridge=options.ridge)._solution for own in moments.values]
    solutions = with_errors(classical)
    if any(wants_sharpening(own, fields(own)).any() for own in solutions):
        solutions = with_errors(list(map(stream.sharpened, moments.values, classical)))
    return [Fit.of(solution, design.formula.intercept, kind) for solution in solutions]


def _scores(design: Design, options: Options, fitted: Keyed, kind: Kind, part: Any) -> Keyed | None:
    """For each group, or for each cluster of each group."""
    table, data = _read(design, options, part)
    if not len(table):
        return None
    in_memory.check_clusters(table, options, data, design.formula)
    names = list(dict.fromkeys([*options.by, *options.clusters]))
    ids, rows = table.groups(names)
    keys, X, layout = table.select(names)[rows] if names else None, design.columns(data), layouts.of_ids(ids, len(rows))
    owners = results.positions(keys, fitted.keys, options.by) if options.by else np.zeros(len(rows), int)
    sums = [
        stream.scores(jax.tree.map(lambda a: a[owners], solution), Groups(data.rows(X, name), layout), kind)
        for solution, name in zip(fitted.values, design.formula.responses, strict=True)
    ]
    return Keyed(keys, [own._replace(squares=None) for own in sums] if options.clusters else sums)
