"""A formula on an xarray Dataset: one fit for each cell, along one dimension."""

from __future__ import annotations

import copy
import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr

from jaxols.core.pair import rounded
from jaxols.core.tables import Columns
from jaxols.estimators import periods
from jaxols.estimators.batched import fit
from jaxols.estimators.rolling import fit_rolling
from jaxols.frames import results
from jaxols.frames import table as tables
from jaxols.frames.axis import Axis, has_dates, variable_of
from jaxols.frames.calendar import PeriodsUsed
from jaxols.frames.design import Design
from jaxols.frames.formula import Formula
from jaxols.frames.options import Options
from jaxols.frames.output import unused
from jaxols.frames.results import STATUS_NAMES, Results
from jaxols.frames.storage import composed
from jaxols.frames.table import Frame
from jaxols.frames.variables import Grid
from jaxols.inference.covariance import HAC, Cluster
from jaxols.result import Fit
from jaxols.verification import Verification, verify

_COPIED_BYTES = 2**25  # a copy of a larger Dataset would take longer than its fit, so changes to it are detected


class GridResults(Results):
    """Tables come as pandas frames, and whatever has the shape of the data as a Dataset."""

    def __init__(self, design: Design, options: Options, grid: Grid) -> None:
        self._grid, formula = grid, design.formula
        self._X, self._weights = grid.regressors(design, True), options.weights and grid.array(options.weights)
        self._y = [grid.response(design, name) for name in formula.responses]
        self._dims = grid.dims if options.has_windows else grid.dims[:-1]
        shape = tuple(grid.dataset.sizes[dim] for dim in self._dims)
        solve, fits = _solver(grid, options, formula.intercept), []
        for y in self._y:
            if any(hasattr(a, "dask") for a in (self._X, y, self._weights)):
                from jaxols.frames.distributed import over_blocks

                fits.append(over_blocks(solve, self._X, y, self._weights, options, formula.intercept))
            else:
                fits.append(solve(self._X, y, self._weights))

        def flat(a: np.ndarray) -> np.ndarray:
            return np.broadcast_to(a, shape + a.shape[len(shape) :]).reshape(math.prod(shape), *a.shape[len(shape) :])

        super().__init__(design, options, results.stacked(jax.tree.map(flat, fits)), nw.Implementation.PANDAS)

    @classmethod
    def of(
        cls, text: str, data: Any, dim: str | None, options: Options, context: Mapping[str, Any] | None
    ) -> GridResults:
        if isinstance(data, xr.DataArray) and data.name is None:
            raise ValueError("The DataArray has no name for the formula to use. Call .rename('y') on it.")
        dataset = data.to_dataset() if isinstance(data, xr.DataArray) else data
        if not isinstance(dim, str):
            raise ValueError(
                f"Pass dim, the one dimension to fit along: one of {list(dataset.dims)}. To join several, stack them."
            )
        tables.require([dim], dataset.dims, "dimension")
        if options.by or options.entity or options.time not in (None, dim):
            raise ValueError(
                "For a Dataset, dim is the time and the other dimensions are the groups. Leave out by, entity and time."
            )
        available = [str(name) for name in (*dataset.variables, *dataset.dims)]
        dates = [name for name, coord in dataset.coords.items() if has_dates(coord)]
        parts = [f"{name}.{part}" for name in dates for part in ("year", "season", "month", "dayofyear", "hour")]
        formula = Formula.of(
            text,
            dict.fromkeys(available + parts),
            context,
            [*parts, *options.columns, *map(str, dataset.coords), *map(str, dataset.dims)],
        )
        tables.require(options.columns, available, "variable")
        if options.has_windows:
            formula.refuse_looking_ahead()
        for name in formula.columns(formula.responses):
            if dim not in variable_of(dataset, name).dims:
                raise ValueError(f"The response {name!r} does not lie along the dimension {dim!r}.")
        if formula.shifted and isinstance(dataset.indexes.get(dim), pd.MultiIndex):
            raise ValueError(
                f"{dim!r} has several index levels, as a panel's rows do, so {formula.shifted[0]} might take another "
                "entity's value. Compute it before stacking, or fit .to_dataframe() with entity=."
            )
        needs_order = options.has_windows or isinstance(options.cov, HAC) or formula.shifted
        if needs_order:
            dataset = _in_time_order(dataset, dim)
        others = dict.fromkeys(
            d for name in formula.columns() + options.columns for d in variable_of(dataset, name).dims if d != dim
        )
        dataset = dataset.copy(deep=dataset.nbytes <= _COPIED_BYTES)
        return cls(Design(formula), options, Grid(dataset, [*others, dim]))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no variable that the fit did not use."""
        grid, used = copy.copy(self._grid), {*self._design.formula.columns(), *self._options.columns}
        grid.dataset = grid.dataset.drop_vars([name for name in grid.dataset.data_vars if name not in used])
        return vars(self) | {"_grid": grid}

    def to_xarray(self, level: float = 0.95) -> xr.Dataset:
        fit, dims, dataset = self.fit, self._dims + ("response",) * (len(self.responses) > 1), self._grid.dataset
        figures = results.fit_figures(fit) | {"status": np.array(STATUS_NAMES, object)[fit.status]}
        # Copies, so that changing the Dataset cannot change the fit.
        variables = {name: ((*dims, "term"), np.array(a)) for name, a in results.term_figures(fit, level).items()}
        variables |= {name: (dims, np.array(a)) for name, a in figures.items()}
        coords = {name: coord for name, coord in dataset.coords.items() if set(coord.dims) <= set(self._dims)}
        coords |= {"term": self.terms} | ({"response": self.responses} if len(self.responses) > 1 else {})
        return xr.Dataset(variables, coords, {"formula": self._design.formula.text})

    def augment(self) -> xr.Dataset:
        self._check_unchanged()
        if self._options.has_windows:
            fitted, forecast = ([getattr(fit, name).copy() for fit in self._each()] for name in ("fitted", "forecast"))
        else:
            fitted, forecast = [_predicted(fit, self._X) for fit in self._each()], []
        resid = [rounded(y) - own for y, own in zip(self._y, fitted, strict=True)]
        return self._assigned(
            self._grid, {"fitted": fitted, "resid": resid} | ({"forecast": forecast} if forecast else {})
        )

    def predict(self, new: Any) -> xr.Dataset:
        if not isinstance(new, xr.Dataset):
            raise TypeError(f"The fit was made on a Dataset, so new must be one too, not a {type(new).__name__}.")
        own, formula = self._grid, self._design.formula
        needed = [
            name if name in own.dataset.variables else name.partition(".")[0]
            for name in formula.columns(formula.regressors)
        ]
        tables.require(needed, [*new.variables, *new.dims], "variable")
        if own.dims[-1] in new.coords and own.dims[-1] not in new.dims:  # one step, as from isel(time=-1)
            new = new.expand_dims(own.dims[-1])
        cells = {dim: own.dataset[dim] for dim in own.dims[:-1]}
        if not all(new[dim].variable.equals(coord.variable) for dim, coord in cells.items() if dim in new.dims):
            raise ValueError(
                "new has other cells than the data that were fitted. Align it first, as with reindex_like."
            )
        grid = Grid(new.assign_coords(cells), own.dims, own)
        X = grid.regressors(self._design)
        fits = [fit[..., -1] if self._options.has_windows else fit for fit in self._each()]
        return self._assigned(grid, {"fitted": [_predicted(fit, X) for fit in fits]})

    def verify(self) -> Verification:
        if self._options.has_windows or any(hasattr(a, "dask") for a in (self._X, *self._y)):
            raise NotImplementedError("On a Dataset, verify needs data in memory and no window.")
        self._check_unchanged()
        options = {"weights": self._weights, "ridge": self._options.ridge}
        checks = [verify(fit, self._X, y, **options) for fit, y in zip(self._each(), self._y, strict=True)]
        return jax.tree.map(lambda *parts: np.stack(parts, len(self._dims)) if len(parts) > 1 else parts[0], *checks)

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(self._grid.dataset.sizes[dim] for dim in self._dims)

    @property
    def _keys(self) -> Frame | None:
        coords = [self._grid.dataset[dim].to_index().to_flat_index() for dim in self._dims]
        return nw.from_native(pd.MultiIndex.from_product(coords, names=self._dims).to_frame(False)) if coords else None

    def _left_out(self) -> Counter[tuple[str, str]]:
        """Chunked data are not read again, and windows overlap, so those are not counted."""
        if self._options.has_windows:
            return Counter()
        n, used = self._grid.dataset.sizes[self._grid.dims[-1]], self._fits.nobs.sum(0, dtype=int)
        reason = "with a missing value" + " or a weight of zero" * (self._weights is not None)
        return Counter(
            {(name, reason): n * len(self._fits) - int(count) for name, count in zip(self.responses, used, strict=True)}
        )

    def _periods_used(self) -> PeriodsUsed | None:
        formula, options, axis = self._design.formula, self._options, self._grid.axis
        counts_periods = formula.shifted or options.counts_periods
        if not (counts_periods and axis.has_labels and len(axis.labels)) or axis.times() is None:
            return None
        calendar, lost = axis.calendar(), 0
        if formula.shifted and (calendar.steps[1:] != 1).any():
            closed, design = Grid(self._grid.dataset, self._grid.dims, has_gaps=False), Design(formula)
            X, y = closed.regressors(design, True), [closed.response(design, name) for name in formula.responses]
            is_lost = _usable(X, y, self._weights) & ~_usable(self._X, self._y, self._weights)
            lost = int(is_lost.sum())
        return PeriodsUsed(axis.name, calendar.period_names(), lost)

    def _check_unchanged(self) -> None:
        """The same rows give the same fit to the last digit."""
        dataset = self._grid.dataset
        if dataset.nbytes > _COPIED_BYTES and not dataset.chunks:
            again = GridResults(Design(self._design.formula), self._options, self._grid)
            if not np.array_equal(again.fit.coef, self.fit.coef, equal_nan=True):
                raise ValueError(
                    "The Dataset's values have changed since the fit. Fit again, or fit a .copy(deep=True)."
                )

    def _each(self) -> list[Fit]:
        """The fits of each response, in the shape of the grid."""
        return [self.fit[..., i] for i in range(len(self.responses))] if len(self.responses) > 1 else [self.fit]

    def _assigned(self, grid: Grid, columns: dict[str, list]) -> xr.Dataset:
        named = self._named(columns)
        return grid.dataset.assign({unused(name, grid.dataset.variables): (grid.dims, a) for name, a in named.items()})


def _in_time_order(dataset: xr.Dataset, dim: str) -> xr.Dataset:
    """Text that is no date stays as it comes."""
    times = Axis.of(dataset, dim).times()
    if times is None or (times[1:] >= times[:-1]).all():
        return dataset
    return dataset.isel({dim: np.argsort(times, kind="stable")})


def _usable(X: Any, responses: list, weights: Any) -> Any:
    """The steps of each cell that some response can use."""
    columns = X.arrays if isinstance(X, Columns) else np.moveaxis(X, -1, 0)
    usable = functools.reduce(np.logical_or, [~np.isnan(rounded(y)) for y in responses])
    for column in columns:
        usable = usable & ~np.isnan(column)
    return usable if weights is None else usable & (abs(weights) > 0)


def _solver(grid: Grid, options: Options, intercept: bool) -> Any:
    """What fits whole series. It holds no gridded data, so that it can be sent to workers."""
    labels = [grid.array(name) for name in options.clusters]
    if any(hasattr(a, "dask") for a in labels):
        raise NotImplementedError("The clusters' variable must not be chunked. Call .compute() on it.")
    labels = [np.frompyfunc(composed, 1, 1)(a) if a.dtype.kind in "OUT" else a for a in labels]
    shared = {"intercept": intercept, "cov": Cluster(*labels) if labels else options.cov, "ridge": options.ridge}
    if isinstance(options.cov, HAC):
        grid.axis.refuse_repeats()
        slots = periods.slots(grid.axis.calendar().steps, options.cov.lags)
        if (np.diff(slots) > 1).any():
            if options.has_windows:
                raise NotImplementedError(
                    "On a Dataset, HAC in windows needs every period along dim. Add them with reindex."
                )
            return functools.partial(_with_gaps, slots, shared)
    if not options.has_windows:
        return functools.partial(_call, fit, shared)
    extent = {name: getattr(options, name) for name in ("window", "halflife", "min_obs", "full")}
    return functools.partial(_call, fit_rolling, shared | extent | {"times": _window_times(grid.axis, options)})


def _window_times(axis: Axis, options: Options) -> Any:
    """For `fit_rolling`, where a number counts steps only without times."""
    extent, times = options.extent(1), axis.times(options.has_calendar_spans)
    if extent.rows is not None or extent.halflife is not None:
        if extent.needs_times:
            raise ValueError("On a Dataset, window and halflife must both count steps, or both be durations.")
        if times is not None and not periods.is_new(times).all():
            raise NotImplementedError(
                f"A time repeats along {axis.name!r}, so a count of steps would let it forecast itself. "
                "Count periods, as in '60i', or remove the duplicates."
            )
        return None
    if times is None and extent.needs_times:
        raise ValueError(
            f"A duration needs dates or numbers along {axis.name!r}, not labels such as {axis.labels[0]!r}."
        )
    return axis.labels if axis.zone else times


def _call(function: Any, options: dict[str, Any], X: Any, y: Any, weights: Any = None) -> Fit:
    return function(X, y, weights=weights, **options)


def _with_gaps(slots: np.ndarray, options: dict[str, Any], X: Any, y: Any, weights: Any = None) -> Fit:
    """A period that is skipped becomes a missing row."""
    rows = np.searchsorted(slots, np.arange(slots[-1] + 1))
    y = jax.tree.map(lambda a: np.where(slots[rows] == np.arange(len(rows)), a[..., rows], np.float32("nan")), y)
    X, weights = X[..., rows, :], None if weights is None else weights.take(rows, -1, mode="clip")
    return fit(X, y, weights=weights, **options)


def _predicted(fit: Fit, X: Any) -> Any:
    return fit.predict(X if isinstance(X, Columns) else np.asarray(X))
