"""A formula on a Dask table, where it needs each group's rows in one place. Dask brings them together.

Groups go to partitions in the order of their keys, and each partition is then fitted as a table in memory.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import dask
import dask.dataframe as dd
import jax
import narwhals as nw
import numpy as np

from jaxols.frames import parts, results
from jaxols.frames import table as tables
from jaxols.frames.calendar import PeriodsUsed
from jaxols.frames.design import Design
from jaxols.frames.formula import Formula
from jaxols.frames.options import Options
from jaxols.frames.output import with_columns
from jaxols.frames.parts import Keyed
from jaxols.frames.results import Results
from jaxols.frames.storage import name_of
from jaxols.frames.table import Frame, Table
from jaxols.frames.windows import fit_table
from jaxols.result import Fit
from jaxols.verification import Verification

_TO, _PLACE, _INDEX = "_jaxols_to", "_jaxols_place", "_jaxols_index"
_ROW_BITS = 40  # of a row's place; the others hold the number of the partition that it came from


def used_columns(frame: Any, formula: Formula, options: Options) -> Any:
    used = {*formula.columns(), *options.columns}
    return frame[[label for label in frame.columns if name_of(label) in used]]


def fold(frame: Any, function: Callable, combine: Callable) -> Any:
    """A `parts.Fold` over the partitions."""
    shared = dask.delayed(function, traverse=False)  # sent to each worker once
    each = (dask.delayed(operator.call)(shared, partition) for partition in frame.to_delayed())
    return parts.in_pairs(each, dask.delayed(combine)).compute()


class _Homes(NamedTuple):
    """The partition of each group."""

    keys: Frame
    partitions: np.ndarray

    @classmethod
    def of(cls, frame: Any, by: tuple[str, ...], count: int) -> _Homes:
        """At most so many partitions, with about equally many rows, and some in all."""
        sizes = fold(frame, functools.partial(_sizes, by), functools.partial(parts.joined, add=np.add))
        if sizes is None:
            raise ValueError("The table has no rows.")
        shares = (np.cumsum(sizes.values) - sizes.values) * count // sizes.values.sum()
        return cls(sizes.keys, np.unique(shares, return_inverse=True)[1])

    def of_rows(self, part: Any) -> np.ndarray:
        """A group that is not known goes to the last."""
        table, by = Table(tables.wrapped(part), self.keys.columns), self.keys.columns
        ids, rows = table.groups(by)
        return self.partitions[results.positions(table.frame[rows], self.keys, by)][ids]

    def gathered(self, frame: Any) -> list[Any]:
        placed = frame.map_partitions(_with_places, meta=frame._meta.assign(**{_PLACE: np.int64(0)}))
        return _regrouped(placed, self.of_rows, int(self.partitions[-1]) + 1)


class ShuffledResults(Results):
    """Whatever has a row for each input row is a lazy Dask table, and is fitted when it is computed."""

    def __init__(self, formula: Formula, options: Options, frame: Any) -> None:
        self._source, self._used = frame, used_columns(frame, formula, options)
        count = 1 if options.entity else frame.npartitions  # entities cross groups, and all have one period
        self._homes, self._design, self._options = _Homes.of(self._used, options.by, count), Design(formula), options
        self._backend, self._levels = nw.Implementation.PANDAS, None
        overview = functools.partial(_overview, options)
        seen = dask.compute(*self._each(overview))
        levels = functools.reduce(parts.all_levels, (own.levels for own in seen))
        self._levels = self._design.levels = {name: own.ordered() for name, own in levels.items()}
        if any(own.design.levels != self._levels for own in seen):
            seen = dask.compute(*self._each(overview))
        self._design.terms = seen[0].design.terms
        self._counts: Counter[tuple[str, str]] = sum((own.left_out for own in seen), Counter())
        if not options.has_windows:
            self._gathered = _stacked([own.fits for own in seen])

    @property
    def coef(self) -> Any:
        return self._lazy(operator.attrgetter("coef")) if self._options.has_windows else super().coef

    def tidy(self, level: float = 0.95) -> Any:
        return self._lazy(operator.methodcaller("tidy", level)) if self._options.has_windows else super().tidy(level)

    def glance(self) -> Any:
        return self._lazy(operator.methodcaller("glance")) if self._options.has_windows else super().glance()

    def augment(self) -> Any:
        return _in_own_order(self._each(operator.methodcaller("augment"), frame=self._source), self._source.npartitions)

    def predict(self, new: Any) -> Any:
        if dask.is_dask_collection(new):
            return _in_own_order(self._each(Results.predict, self._homes.gathered(new)), new.npartitions)
        frame = tables.wrapped(new)
        rows = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        fitted = np.fmax.reduce(dask.compute(*self._each(functools.partial(_predictions, rows.to_native()))))
        rows = with_columns(rows, self._named({"fitted": list(fitted)}), rows.implementation)
        return (rows.lazy() if isinstance(frame, nw.LazyFrame) else rows).to_native()

    def fama_macbeth(self, lags: int = 0, level: float = 0.95) -> Any:
        if not self._design.formula.shifted:
            return super().fama_macbeth(lags, level)
        whole = self._each(operator.methodcaller("fama_macbeth", lags, level))[0]  # with entities there is only one
        return whole.compute()

    def verify(self, fits: Fit | None = None) -> Verification:
        """Of other fits of the same groups, if they are given."""
        homes = self._homes.partitions
        own = (None if fits is None else dask.delayed(fits[homes == i], traverse=False) for i in range(homes[-1] + 1))
        each = self._each(_verified, own)
        return jax.tree.map(lambda *checks: np.concatenate(checks), *dask.compute(*each))

    def __repr__(self) -> str:
        if not self._options.has_windows:
            return super().__repr__()
        return f"Results({self._design.formula.text!r}, {len(self.terms)} terms, windows on a Dask table)"

    @functools.cached_property
    def _gathered(self) -> Keyed:
        return _stacked(dask.compute(*self._each(_keyed_fits)))

    @property
    def _fits(self) -> Fit:  # type: ignore[override]
        return self._gathered.values

    @property
    def _keys(self) -> Frame | None:
        return self._gathered.keys

    def _left_out(self) -> Counter[tuple[str, str]]:
        return self._counts

    def _periods_used(self) -> PeriodsUsed | None:
        each = dask.compute(*self._each(operator.methodcaller("_periods_used")))
        if each[0] is None:
            return None
        return PeriodsUsed(each[0].time, sum((own.names for own in each), Counter()), sum(own.lost for own in each))

    def _each(self, function: Callable[..., Any], *others: Any, frame: Any = None) -> list[Any]:
        """function(results, *others) for each partition, delayed. It runs where the results are made."""
        task = functools.partial(_of_results, function, self._design.formula, self._options, self._levels)
        partitions = self._homes.gathered(self._used if frame is None else frame)
        return list(map(dask.delayed(task, traverse=False), partitions, *others))

    def _lazy(self, table: Callable[[Results], Any]) -> Any:
        return _as_frame(self._each(table))


class _Overview(NamedTuple):
    design: Design
    levels: dict[str, parts.Levels]
    left_out: Counter[tuple[str, str]]
    fits: Keyed | None


def _of_results(function: Callable, formula: Formula, options: Options, levels: Any, part: Any, *others: Any) -> Any:
    return function(fit_table(formula, tables.wrapped(part), options, levels), *others)


def _overview(options: Options, own: Any) -> _Overview:
    design = own._design
    levels = parts.levels_of(design, own._rows.table, own._rows.data)
    return _Overview(design, levels, own._left_out(), None if options.has_windows else _keyed_fits(own))


def _keyed_fits(own: Results) -> Keyed:
    return Keyed(own._keys, own._fits)


def _stacked(each: Any) -> Keyed:
    return Keyed(
        nw.concat([own.keys for own in each]), jax.tree.map(lambda *a: np.concatenate(a), *(own.values for own in each))
    )


def _predictions(new: Any, own: Results) -> np.ndarray:
    """For each response; NaN in the groups of other partitions."""
    return tables.wrapped(own.predict(new))[:, -len(own.responses) :].to_numpy().T


def _verified(own: Results, fits: Fit | None) -> Verification:
    own._fits = own._fits if fits is None else fits
    return own.verify()


def _sizes(by: tuple[str, ...], part: Any) -> Keyed | None:
    table = Table(tables.wrapped(part), by)
    ids, rows = table.groups(by)
    return Keyed(table.frame[rows], np.bincount(ids)) if len(table) else None


def _with_places(part: Any, partition_info: Any = None) -> Any:
    return part.assign(**{_PLACE: (partition_info["number"] << _ROW_BITS) + np.arange(len(part))})


def _regrouped(frame: Any, destination: Callable[[Any], np.ndarray], count: int) -> list[Any]:
    """So many delayed partitions, each with its rows in the order of their places, and with their index."""

    levels = list(frame._meta.index.names)
    stored = [f"{_INDEX}{i}" for i in range(len(levels))]

    def addressed(part: Any) -> Any:
        return part.reset_index(names=stored).assign(**{_TO: destination(part) if len(part) else np.int64(0)})

    def restored(part: Any) -> Any:
        return part.sort_values(_PLACE).set_index(stored).rename_axis(levels)

    moved = frame.map_partitions(addressed, meta=addressed(frame._meta)).set_index(
        _TO, divisions=list(range(count + 1))
    )
    return [dask.delayed(restored)(part) for part in moved.to_delayed(optimize_graph=False)]


def _in_own_order(each: list[Any], count: int) -> Any:
    """The rows back in the partitions that they came from."""
    back = _regrouped(_as_frame(each), lambda part: part[_PLACE].to_numpy() >> _ROW_BITS, count)
    return _as_frame([part.drop(columns=_PLACE) for part in back])


def _as_frame(each: list[Any]) -> Any:
    return dd.from_delayed(each, each[0].head(0).compute(), verify_meta=False)
