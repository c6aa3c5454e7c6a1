"""The back end of a job on NumPy arrays. It does only what the values call for, and compiles nothing else."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxols.backends import layouts, selection, streaming
from jaxols.backends.cpu import ladder, passes
from jaxols.core.backend import Batch, joined
from jaxols.core.passes import Pass
from jaxols.core.ranges import Layout
from jaxols.core.rows import Plan

_ELEMENTS = 2**23  # of fits that are revisited at once


class Eager:
    """A `Backend`. Its passes run on the CPU kernels if there are any, and otherwise on JAX's default device."""

    xp = np

    def __init__(self, out: Mapping[str, np.ndarray] = {}) -> None:
        """out holds arrays, by name, in which the results of stretches may be put."""
        self._out, self._has_kernels = out, selection.has_cpu_kernels()

    def working(self, plan: Plan) -> Plan:
        return plan._replace(working=ladder.WORKING) if self._has_kernels else plan

    def run(self, reading: Pass, plan: Any, rows: Any, given: Any, batch: Batch, wanted: Any = None) -> Any:
        if self._has_kernels:
            return passes.run(reading, plan, rows, given, batch, wanted, self._out if batch.stretch else {})
        results = streaming.run(reading, plan, rows, given, batch._replace(stretch=0, rows=0), wanted)
        return joined(results, batch) if batch.stretch else results

    def layout(self, ids: np.ndarray, count: int, in_order: bool = False) -> Layout:
        return layouts.of_ids(ids, count, in_order)

    def bound(self, value: Any, most: int) -> int:
        return int(value)

    def repeat(self, times: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        for turn in range(times):
            state = step(np.int32(turn), state)
        return state

    def if_any(self, conditions: np.ndarray, function: Callable[[], Any]) -> Any:
        return function() if conditions.any() else None

    def revisit(self, results: Any, wanted: np.ndarray, elements: int, change: Callable[[Any], dict[str, Any]]) -> Any:
        queue, size = np.flatnonzero(wanted), max(_ELEMENTS // elements, 64)
        for start in range(0, len(queue), size):
            chosen = queue[start : start + size]
            for name, new in change(chosen).items():
                results[name][np.unravel_index(chosen, wanted.shape)] = new
        return results

    def mapped(self, function: Callable[[Any], Any], fits: int, elements: int) -> Any:
        chunks = np.array_split(np.arange(fits), min(math.ceil(fits * elements / _ELEMENTS), fits))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *map(function, chunks))

    def scatter(self, length: int, index: np.ndarray, values: np.ndarray) -> np.ndarray:
        scattered = np.zeros((*index.shape[:-1], length), values.dtype)
        np.put_along_axis(scattered, index, values, -1)
        return scattered

    def overwritten(self, arrays: Any, parts: Any, start: Any, axis: int) -> Any:
        for array, part in zip(*map(jax.tree.leaves, (arrays, parts)), strict=True):
            array[(slice(None),) * axis + (slice(start, start + part.shape[axis]),)] = part
        return arrays

    def delayed(self, values: np.ndarray, first: Any) -> np.ndarray:
        values = np.ascontiguousarray(values)
        flat = values.reshape(-1)  # along which NumPy moves them without a copy
        flat[1:], values[..., 0] = flat[:-1], first
        return values
