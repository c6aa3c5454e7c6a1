"""The back end of a job inside a compiled program: plain XLA, in static shapes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.backends import chunks, segments, xla
from jaxols.backends.xla import Target
from jaxols.core.backend import Batch, joined, take
from jaxols.core.matrices import position
from jaxols.core.passes import Pass
from jaxols.core.ranges import Layout
from jaxols.core.rows import Plan, Rows

_ELEMENTS_OF_A_DERIVATIVE = 2**26  # at once; in reverse mode each chunk costs as much as reading the whole series


class Staged(NamedTuple):
    """A `Backend`. But for `revisit`, JAX can differentiate it."""

    target: Target
    is_differentiated: bool = False
    is_sketch: bool = False  # whether only the shapes of the results are wanted

    @property
    def xp(self) -> Any:
        return jnp

    @property
    def _elements(self) -> int:
        return _ELEMENTS_OF_A_DERIVATIVE if self.is_differentiated else chunks.chunk_elements(self.target.platform)

    def working(self, plan: Plan) -> Plan:
        return plan._replace(differentiated=self.is_differentiated)

    def run(self, reading: Pass, plan: Any, rows: Any, given: Any, batch: Batch, wanted: Any = None) -> Any:
        if not (rows is None or isinstance(rows, Rows)) and batch.most is None:
            return segments.run(reading, plan, rows, given, batch, wanted, self._elements)
        fits, size = math.prod(batch.shape), max(self._elements // batch.elements(rows), 1)

        def chunk(chosen: Array) -> Any:
            own_rows, own_given = take(jnp, (rows, given), batch.shape, chosen)
            return xla.run(reading, plan, own_rows, own_given, 1, self.target, batch.most)

        if fits <= size:
            results = xla.run(reading, plan, rows, given, len(batch.shape), self.target, batch.most)
            results = jax.tree.map(lambda a: jnp.broadcast_to(a, batch.shape + a.shape[len(batch.shape) :]), results)
        else:
            results = jax.tree.map(lambda a: a.reshape(batch.shape + a.shape[1:]), chunks.mapped(chunk, fits, size))
        return joined(results, batch) if batch.stretch else results

    def layout(self, ids: Array, count: int, in_order: bool = False) -> Layout:
        def of_series(ids: Array) -> tuple[Array, Array]:
            unsorted = ids, position(len(ids))
            ids, order = lax.cond((ids[1:] >= ids[:-1]).all(), lambda: unsorted, lambda: tuple(lax.sort(unsorted)))
            return jnp.searchsorted(ids, position(count + 1)).astype(np.int32), order

        edges, order = jnp.vectorize(of_series, signature="(n)->(m),(n)")(ids.astype(np.int32))
        return Layout(edges[..., :-1], jnp.diff(edges), order)

    def bound(self, value: Any, most: int) -> int:
        return most

    def repeat(self, times: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        return state if self.is_sketch or not times else lax.fori_loop(np.int32(0), np.int32(times), step, state)

    def if_any(self, conditions: Array, function: Callable[[], Any]) -> Any:
        return None if self.is_sketch else chunks.zeros_unless(conditions.any(), function)

    def revisit(self, results: Any, wanted: Array, elements: int, change: Callable[[Array], dict[str, Any]]) -> Any:
        if self.is_sketch:
            return results
        flat = {name: a.reshape(wanted.size, *a.shape[wanted.ndim :]) for name, a in results.items()}
        size = chunks.chunk_size(wanted.size, elements, self.target.platform)
        flat = chunks.revisit(flat, wanted.ravel(), size, lambda chosen, _: change(chosen))
        return {name: a.reshape(results[name].shape) for name, a in flat.items()}

    def mapped(self, function: Callable[[Array], Any], fits: int, elements: int) -> Any:
        return chunks.mapped(function, fits, max(self._elements // elements, 1))

    def scatter(self, length: int, index: Array, values: Array) -> Array:
        blank = jnp.zeros((*index.shape[:-1], length), values.dtype)
        return jnp.put_along_axis(blank, index, values, -1, inplace=False)

    def overwritten(self, arrays: Any, parts: Any, start: Array, axis: int) -> Any:
        return jax.tree.map(
            lambda array, part: lax.dynamic_update_slice_in_dim(array, part, start, axis), arrays, parts
        )

    def delayed(self, values: Array, first: Any) -> Array:
        return jnp.roll(values, 1, -1).at[..., 0].set(first)
