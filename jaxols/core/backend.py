"""What a job of several passes asks of a back end. It then runs alike on NumPy arrays and in a compiled program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxols.core.passes import Pass, nothing
from jaxols.core.ranges import Layout
from jaxols.core.rows import Plan, Rows, broadcast_shapes
from jaxols.core.tables import batched, map_batched


class Batch(NamedTuple):
    """The fits of a pass."""

    shape: tuple[int, ...]
    columns: int
    sharing: tuple[int, ...] = ()  # axes along which the fits share every input that has the size 1 on all of them
    most: int | None = None  # rows that a Source gives a fit; None if no two along the last axis share a row
    stretch: int = 0  # if each fit gives results for so many rows of a series
    rows: int = 0  # of that series
    solves: float = 1  # about how many solves the work after the rows is worth, for each result

    @classmethod
    def of(cls, operands: Any, ndim: int, columns: int, **others: Any) -> Batch:
        return cls(broadcast_shapes(*{a.shape[:ndim] for a in batched(operands)}), columns, **others)

    def elements(self, rows: Any) -> int:
        """About how many numbers XLA holds for each fit."""
        k, n = self.columns + 2, rows.y.shape[-1] if isinstance(rows, Rows) else self.most or 0
        return k * (n + 2 * k * max(self.stretch, 1))


class Backend(Protocol):
    @property
    def xp(self) -> Any:
        """NumPy or jax.numpy."""

    def working(self, plan: Plan) -> Plan:
        """With the type in which it prefers to compute."""

    def run(self, reading: Pass, plan: Any, rows: Any, given: Any, batch: Batch, wanted: Any = None) -> Any:
        """The results of a pass over Rows, a Source or None. Those of fits that are not wanted are undefined.

        With a stretch, the last batch axis and the results' own first one become one axis of rows: see `stretches`.
        """

    def layout(self, ids: Any, count: int, in_order: bool = False) -> Layout:
        """The rows with each id below count, as they come. No id is above count. in_order rules out a step."""

    def bound(self, value: Any, most: int) -> int:
        """The value if it is known, and otherwise the most that it can be."""

    def repeat(self, times: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        """As `lax.fori_loop`."""

    def if_any(self, conditions: Any, function: Callable[[], Any]) -> Any:
        """function() if any holds, and otherwise zeros or None."""

    def revisit(self, results: Any, wanted: Any, elements: int, change: Callable[[Any], dict[str, Any]]) -> Any:
        """Change the wanted fits in a dict of arrays, some at a time. change gets their flat positions.

        elements is about how many numbers it needs for each.
        """

    def mapped(self, function: Callable[[Any], Any], fits: int, elements: int) -> Any:
        """Join the results of function(positions) for all fits, some at a time."""

    def scatter(self, length: int, index: Any, values: Any) -> Any:
        """Zeros with these values along their last axis. Those at one index are equal."""

    def overwritten(self, arrays: Any, parts: Any, start: Any, axis: int) -> Any:
        """A pytree with these parts in it from start on. It may be changed in place."""

    def delayed(self, values: Any, first: Any) -> Any:
        """The values one step later along their last axis. They themselves may be overwritten."""


class Job(NamedTuple):
    """function(backend, options, operands, ndim), for a pytree of arrays with ndim batch axes that broadcast."""

    function: Callable[[Backend, Any, Any, int], Any]
    options: Hashable = None

    def __call__(self, backend: Backend, operands: Any, ndim: int) -> Any:
        return self.function(backend, self.options, operands, ndim)


def each_fit(function: Callable[..., Any]) -> Callable[[Backend, Any, tuple, int], Any]:
    """The function of a job that reads no rows, from function(options, *operands) of one fit."""
    reading = Pass(nothing, nothing, lambda options, totals, constants, given: function(options, *given))

    @functools.wraps(function)
    def run(backend: Backend, options: Any, operands: tuple, ndim: int) -> Any:
        widest = max(math.prod(a.shape[ndim:]) for a in batched(operands))
        return backend.run(reading, options, None, operands, Batch.of(operands, ndim, math.isqrt(widest)))

    return run


def stretches(xp: Any, rows: int, stretch: int, ndim: int) -> Any:
    """Where each stretch of a series begins, along an axis behind ndim others. The last may reach beyond the end."""
    return xp.arange(0, rows, stretch, dtype="int32").reshape(*(1,) * ndim, -1)


def joined(results: Any, batch: Batch) -> Any:
    """The results of the stretches, as those of the series' rows."""
    *series, count = batch.shape

    def of_rows(a: Any) -> Any:
        a = a.reshape(*series, count * batch.stretch, *a.shape[len(series) + 2 :])
        return a[(slice(None),) * len(series) + (slice(batch.rows),)]

    return jax.tree.map(of_rows, results)


def where_wanted(xp: Any, wanted: Any, new: Any, old: Any) -> Any:
    """Of two like pytrees with the batch in front."""
    return jax.tree.map(
        lambda a, b: xp.where(wanted.reshape(wanted.shape + (1,) * (a.ndim - wanted.ndim)), a, b), new, old
    )


def take(xp: Any, tree: Any, batch: tuple[int, ...], fits: Any) -> Any:
    """These fits of the flat batch, from arrays whose leading axes broadcast to it. What all share stays one copy."""
    index = xp.unravel_index(fits.clip(0, math.prod(batch) - 1), batch) if batch else ()

    def own(a: Any) -> Any:
        if math.prod(a.shape[: len(batch)]) == 1:
            return a.reshape(1, *a.shape[len(batch) :])
        return (a if xp is np else xp.asarray(a))[
            tuple(i if size > 1 else 0 for i, size in zip(index, a.shape, strict=False))
        ]

    return map_batched(own, tree)
