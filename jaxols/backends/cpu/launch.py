"""Calls a kernel on NumPy arrays where they lie, on as many cores as the work is worth."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxols.backends import threads
from jaxols.backends.cpu import allocation, calls, machine, tables
from jaxols.backends.cpu.allocation import address
from jaxols.backends.cpu.calls import WORTH_A_THREAD
from jaxols.backends.cpu.frame import Phase
from jaxols.backends.cpu.kernel import Piece
from jaxols.core.backend import Batch
from jaxols.core.passes import Pass

_TASK = 5e6  # nanoseconds at most, so that Ctrl-C is soon seen


class Launch:
    """A pass with its inputs."""

    def __init__(self, reading: Pass, plan: Any, rows: Any, given: Any, batch: Batch) -> None:
        self._batch, self._alive = batch, []  # type: ignore[var-annotated]
        operands = (
            tables.addressed((rows, given), self._alive) if rows is None or type(rows) is Piece else (rows, given)
        )
        self.arrays, structure = jax.tree_util.tree_flatten(operands)
        described = tuple([(a.shape, a.strides, a.dtype) for a in self.arrays])
        self._describe = functools.partial(calls.describe, reading, plan, structure, described, batch, machine.host())
        self.call, addresses = self._describe(), list(map(address, self.arrays))
        self._inputs = addresses[: self.call.row_arrays] + addresses

    def of_blocks(self, first: int, number: int, size: int) -> Launch:
        """With blocks of rows, from the row first on, as fits along a new first axis."""
        own, rows, axis = copy.copy(self), self.arrays[: self.call.row_arrays], len(self._batch.shape)
        own.call = self._describe((number, size))
        own._inputs = [address(a) + first * a.strides[axis] for a in rows] + self._inputs[len(rows) :]
        return own

    def chosen(self, wanted: np.ndarray | None) -> np.ndarray | None:
        return None if wanted is None else np.flatnonzero(wanted.transpose(self.call.order))

    def execute(self, outputs: list[int], chosen: np.ndarray | None, phase: Phase = Phase.WHOLE, rows: Any = 0) -> None:
        """Do the chosen fits, or all. rows is about how many a Source gives them: one number, or one for each."""
        call, chosen = self.call, None if chosen is None else np.ascontiguousarray(chosen, np.int64)
        pointers = [0 if chosen is None else address(chosen), *self._inputs, *outputs]
        packed = struct.pack(f"{len(pointers)}Q", *pointers)
        tasks, cores = _tasks(call, call.fits if chosen is None else len(chosen), rows)

        def work(tasks: Iterator[tuple[int, int]]) -> None:
            scratch = allocation.take_scratch(call.kernel.scratch_bytes)
            for first, stop in tasks:
                call.function(packed, call.layout, scratch.address, first, stop, phase)
            allocation.return_scratch(scratch)

        threads.share(work, tasks, cores)


def _tasks(call: calls.Call, fits: int, rows: Any) -> tuple[list[tuple[int, int]], int]:
    """Runs of fits that take about equally long, and the number of cores that they are worth."""
    vectors = math.ceil(fits / call.lanes)
    spent = None if isinstance(rows, int) else np.cumsum(call.cost + call.row_cost * rows[:: call.lanes], dtype=float)
    cost = vectors * (call.cost + call.row_cost * rows) if spent is None else spent[-1] if vectors else 0
    worth = min(vectors, int(cost / WORTH_A_THREAD))
    cores = min(worth, threads.cores()) if worth > 1 else 1
    count = min(max(math.ceil(cost / _TASK), 8 * cores if cores > 1 else 1), vectors)
    if count == 1:
        return [(0, fits)], 1
    shares = np.arange(1, count) / count
    edges = (shares * vectors).astype(int) if spent is None else np.searchsorted(spent, shares * cost)
    return list(itertools.pairwise([0, *(edges * call.lanes).tolist(), fits])), cores
