"""A formula and an xarray Dataset as the arrays of a fit."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr

from jaxols.arrays import inputs
from jaxols.core.ranges import Layout
from jaxols.core.tables import Columns
from jaxols.estimators import durations
from jaxols.frames import results
from jaxols.frames.axis import Axis, as_numpy, variable_of
from jaxols.frames.design import Data, Design
from jaxols.frames.factors import Operand
from jaxols.frames.formula import Formula
from jaxols.frames.shifts import Shifts
from jaxols.frames.table import Table


class _Operands(NamedTuple):
    """What lag and its kin were given, for cells of this shape."""

    values: dict[Hashable, Operand]
    cells: tuple[int, ...]


class Grid:
    """A dataset's variables as arrays with an axis for each of dims, of length 1 where they lack it. Rows go last."""

    def __init__(
        self, dataset: xr.Dataset, dims: Sequence[Any], fitted: Grid | None = None, has_gaps: bool = True
    ) -> None:
        """The first lags come from the grid that was fitted. Without gaps, lags count steps."""
        self.dataset, self.dims, self._fitted, self._has_gaps = dataset, tuple(dims), fitted, has_gaps
        self.operands: dict[tuple[str, ...], _Operands] = {}  # by the factors that have them

    @property
    def axis(self) -> Axis:
        return Axis.of(self.dataset, self.dims[-1])

    def array(self, name: str) -> Any:
        variable = variable_of(self.dataset, name)
        variable = variable.compute() if variable.dims == self.dims[-1:] else variable
        values = variable.transpose(*self.dims, missing_dims="ignore").data
        values = values if hasattr(values, "dask") else as_numpy(values)
        return values[tuple(slice(None) if dim in variable.dims else None for dim in self.dims)]

    def regressors(self, design: Design, learns: bool = False) -> Any:
        """(..., n, p). A variable that is a term of its own keeps its shape, so that what cells share is not copied."""
        formula = design.formula
        uses = Counter(name for term in formula.terms for name in term)
        plain = [
            name
            for name, *others in formula.terms
            if not others and uses[name] == 1 and self._is_plain(formula, name, "fiubmM")
        ]
        if not plain or any(hasattr(self.array(name), "dask") for name in formula.columns(formula.regressors)):
            return self._encoded(design, learns)

        columns = {name: inputs.as_array(name, self.array(name)) for name in plain}
        rests = {name: inputs.rest_of(self.array(name)) for name in plain}
        if made := tuple(term for term in formula.terms if term[0] not in plain):
            rest = replace(design, formula=formula._replace(terms=made))
            has_values = functools.reduce(np.logical_and, [a == a for a in columns.values()]) if learns else True
            X = self._encoded(rest, learns, has_values)
            columns |= zip(rest.terms[formula.intercept :], np.moveaxis(X, -1, 0), strict=True)
            design.levels = rest.levels
        first_cell = self.dataset.isel(dict.fromkeys(self.dims[:-1], slice(1)), missing_dims="ignore")
        Grid(first_cell, self.dims)._encoded(design, False)  # which names the terms, in their order
        ordered = [columns[name] for name in design.terms[formula.intercept :]]
        X = Columns.of(ordered, np.broadcast_shapes(*(a.shape for a in ordered)))
        X = X.with_rests(list(map(rests.get, design.terms[formula.intercept :])))
        is_shared = math.prod(X.shape[:-2]) == 1 and X.rests is None and len(set(X.types)) == 1
        return np.asarray(X) if is_shared else X  # an array can be factored once for all cells

    def _is_plain(self, formula: Formula, name: str, kinds: str = "fiub") -> bool:
        return formula.factors[name].code is None and self.array(name).dtype.kind in kinds

    def _encoded(self, design: Design, learns: bool, has_values: Any = True) -> Any:
        """has_values tells the rows that have all other regressors. A level counts only if one of those has it."""
        usable = None
        if not np.all(has_values):
            own = [self.array(name).shape for name in design.formula.columns(design.formula.regressors)]
            shape = np.broadcast_shapes(*own, (1,) * (len(self.dims) - 1) + (self.dataset.sizes[self.dims[-1]],))
            shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
            usable = np.broadcast_to(has_values.any(shared, keepdims=True), shape).ravel()

        def columns(data: Data) -> np.ndarray:
            if learns:
                design.levels = design.observed_levels(data._replace(weights=usable))
            return np.asarray(design.columns(data))

        return self._evaluated(design, design.formula.regressors, columns)

    def response(self, design: Design, name: str) -> Any:
        if self._is_plain(design.formula, name):
            return self.array(name)
        if self._is_plain(design.formula, name, "mM") and not self.dataset.chunks:
            return inputs.as_responses(self.array(name))
        return self._evaluated(design, [name], lambda data: data.response(name)[:, None])[..., 0]

    def _evaluated(self, design: Design, factors: list[str], finish: Any) -> Any:
        """The factors' own cells are the groups of a table."""
        names = design.formula.columns(factors)
        rows = np.zeros((1,) * (len(self.dims) - 1) + (self.dataset.sizes.get(self.dims[-1], 1),), bool)
        zones = {name: durations.zone_of(self.dataset.variables.get(name)) for name in names}
        shifted = tuple(name for name in factors if design.formula.factors[name].has_shifts)

        def evaluate(*arrays: np.ndarray) -> np.ndarray:
            shape = np.broadcast_shapes(*(a.shape for a in arrays))
            flat = {name: np.broadcast_to(a, shape).ravel() for name, a in zip(names, arrays, strict=False)}
            flat |= {
                name: pd.DatetimeIndex(flat[name], tz="UTC").tz_convert(zone) for name, zone in zones.items() if zone
            }
            table = Table(nw.from_native(pd.DataFrame(flat, range(math.prod(shape)), copy=False)), names)
            cells = np.arange(math.prod(shape[:-1]))
            layout = Layout(cells * shape[-1], np.full(len(cells), shape[-1]))
            shifts = self._shifts(shifted, shape) if shifted else None
            each = functools.partial(results.group_rows, layout)
            values = finish(design.evaluate(table, factors, groups=each, shift=shifts))
            return values.reshape(*shape, values.shape[-1])

        if self._fitted and shifted in self._fitted.operands:  # each cell has first lags of its own
            rows = np.broadcast_to(rows, (*self._fitted.operands[shifted].cells, rows.shape[-1]))
        arrays = [*map(self.array, names), rows]
        if not any(hasattr(a, "dask") for a in arrays):
            return evaluate(*arrays)
        import dask.array

        model = None if shifted else evaluate(*(np.ones((1,) * a.ndim, a.dtype) for a in arrays))
        if model is None or design.levels or not all(design.formula.factors[name].is_row_by_row for name in factors):
            raise NotImplementedError(
                "Categories, lags and transforms that learn cannot be mixed with chunked variables on one side of a "
                "formula. Call .compute() on those variables, or add the columns to the dataset."
            )
        axes = tuple(map(str, range(len(self.dims))))
        indexed = [item for a in arrays for item in (dask.array.asarray(a), axes)]
        return dask.array.blockwise(
            evaluate, (*axes, "p"), *indexed, new_axes={"p": model.shape[-1]}, meta=model[..., :0]
        )

    def _shifts(self, factors: tuple[str, ...], shape: tuple[int, ...]) -> Shifts:
        """For a table that has each cell's steps in turn."""
        self.axis.refuse_repeats()
        rows = np.arange(math.prod(shape)).reshape(math.prod(shape[:-1]), shape[-1])
        if self._fitted and (both := self.axis.continuing(self._fitted.axis)):
            old, steps = self._fitted.operands[factors], len(self._fitted.axis.labels)
            old_rows = rows.size + np.arange(math.prod(old.cells) * steps).reshape(*old.cells, steps)
            old_rows = np.broadcast_to(old_rows, (*shape[:-1], steps)).reshape(-1, steps)
            return Shifts(both.for_each(np.c_[rows, old_rows]), rows.size, old.values)
        calendar = self.axis.calendar() if self._has_gaps else self.axis.calendar().without_gaps()
        shifts = Shifts(calendar.for_each(rows), rows.size)
        self.operands[factors] = _Operands(shifts.operands, shape[:-1])
        return shifts
