"""Functions of solved fits, such as p-values and predictions, on host arrays.

Each is a jitted function of one tuple that broadcasts over any batch axes, and JAX arrays go straight to it. For host
arrays it runs as the code of one fit, on a stretch of its rows at a time, so that no new shape is compiled.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxols.arrays import inputs
from jaxols.backends import dispatch
from jaxols.core.backend import Backend, Batch, Job, each_fit, stretches
from jaxols.core.matrices import position
from jaxols.core.passes import Pass, nothing
from jaxols.core.tables import entries, tabled
from jaxols.solve.stages import sharing_axes

Function = Callable[[tuple], Any]

_STRETCH, _SHORT_STRETCH = 32, 4
_SOLVES = 0.1  # that a row's work is worth


def of_fits(function: Function, operands: tuple, ndim: int, dtype: np.dtype) -> Any:
    """function(operands), for arrays with ndim batch axes."""
    return _or_in_xla(dispatch.at_once(Job(_of_fits, function), operands, ndim, dtype), function, operands, dtype)


def of_rows(function: Function, fits: tuple, rows: tuple, ndim: int, dtype: np.dtype) -> Any:
    """function((*fits, *rows)), which treats each row alone. X comes first among the rows."""
    results = dispatch.at_once(Job(on_stretches, function), (fits, rows), ndim, dtype) if rows[0].shape[ndim] else None
    return _or_in_xla(results, function, (*fits, *rows), dtype)


def of_grouped_rows(function: Function, fits: tuple, rows: tuple, ids: np.ndarray, dtype: np.dtype) -> Any:
    """The same for one series of host rows, each of which has the fit at its id."""
    return dispatch.at_once(Job(_of_grouped_rows, function), (fits, rows, ids), 0, dtype)


def _or_in_xla(results: Any, function: Function, operands: tuple, dtype: np.dtype) -> Any:
    if results is None:
        with inputs.Scope(dtype, traced=inputs.is_traced(operands)):
            results = function(inputs.to_device(operands))
        results = jax.tree.map(np.asarray, results) if inputs.on_host(*jax.tree.leaves(operands)) else results
    return inputs.unboxed(results)


@each_fit
def _of_fits(function: Function, *operands: Any) -> Any:
    return function(operands)


def on_stretches(backend: Backend, function: Function, operands: tuple, ndim: int) -> Any:
    """The job of `of_rows`."""
    (fits, rows), (n, p) = operands, operands[1][0].shape[ndim:]
    length = _STRETCH if n >= _STRETCH // 2 else _SHORT_STRETCH if n > 1 else 1
    fits = jax.tree.map(lambda a: a[(slice(None),) * ndim + (None,)], fits)
    given = fits, tabled(rows, ndim), stretches(backend.xp, n, length, ndim)
    batch = Batch.of(given, ndim + 1, p, stretch=length, rows=n, solves=_SOLVES)
    batch = batch._replace(sharing=sharing_axes(batch.shape[:-1], rows[0].shape[:ndim], p))
    return backend.run(_on_a_stretch(length), function, None, given, batch)


@functools.cache
def _on_a_stretch(length: int) -> Pass:
    def finish(function: Function, totals: None, constants: None, given: tuple) -> Any:
        fits, rows, first = given
        return function((*fits, *entries(rows, first + position(length))))

    return Pass(nothing, nothing, finish)


def _of_grouped_rows(backend: Backend, function: Function, operands: tuple, ndim: int) -> Any:
    n, p = operands[1][0].shape
    given = *tabled(operands, 0), stretches(np, n, _STRETCH, 0)
    return backend.run(_ROW_BY_ROW, function, None, given, Batch.of(given, 1, p, stretch=_STRETCH, rows=n))


def _row_by_row(function: Function, totals: None, constants: None, given: tuple) -> Any:
    fits, rows, ids, first = given
    return lax.map(lambda i: function((*entries(fits, ids[i]), *entries(rows, i[None])))[0], first + position(_STRETCH))


_ROW_BY_ROW = Pass(nothing, nothing, _row_by_row)
