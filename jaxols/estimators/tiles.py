"""Takes windows over host rows through a device in tiles of one shape, each with the rows that it looks back on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxols.arrays import ragged, staging
from jaxols.core.rows import Rows
from jaxols.estimators.extent import Extent
from jaxols.inference.covariance import Kind
from jaxols.ranges import lanes
from jaxols.ranges import windows as on_device
from jaxols.ranges.series import Clock
from jaxols.ranges.windows import Shape, Windows
from jaxols.solve.cholesky import calls_lapack
from jaxols.solve.solution import Solution

_SMALL_TILE = 2**11  # windows

# Tiles run side by side already, so XLA would only lose time by sharing each step out among its own threads.
_first_look = jax.jit(
    on_device.first_look,
    static_argnames="shape",
    compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"},
)


class EachRow(NamedTuple):
    """All that has an entry for each row."""

    rows: Rows
    start: Any  # of its calendar window, within its series
    clock: Clock | None
    ridge: Any
    kind: Kind | None


@dataclass(frozen=True)
class Flat:
    """Stands in for a batch of series laid end to end, where that would take a copy."""

    array: np.ndarray  # (*batch, n, ...)
    ndim_of_rows: int

    @classmethod
    def of(cls, a: Any, batch: tuple[int, ...], n: int) -> Any:
        a, axes = ragged.filled(a), len(batch) + 1
        whole = np.broadcast_to(a, (*batch, n, *a.shape[axes:]))
        return (
            whole.reshape(-1 if whole.size else np.prod(batch, dtype=int) * n, *a.shape[axes:])
            if whole.flags.c_contiguous
            else cls(whole, axes)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return -1, *self.array.shape[self.ndim_of_rows :]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        *batch, n = self.array.shape[: self.ndim_of_rows]
        if rows.stop - rows.start < n:
            return self.array[np.unravel_index(np.arange(rows.start, rows.stop), (*batch, n))]
        first, last = rows.start // n, -(-rows.stop // n)
        series = self.array[np.unravel_index(np.arange(first, last), batch) if batch else None]
        return series.reshape((last - first) * n, *self.shape[1:])[rows.start - first * n : rows.stop - first * n]


def solve(
    each_row: EachRow,
    edges: np.ndarray,
    order: np.ndarray | None,
    extent: Extent,
    shape: Shape,
    by_column: bool = False,
) -> Solution:
    """Series i is made of the rows order[edges[i]:edges[i + 1]]. start, clock and ridge are in that order already.

    With by_column, each coefficient's values lie together in memory, as a table wants them.
    """
    (rows, start, clock, ridge, kind), total, dtype = each_row, int(edges[-1]), shape.plan.dtype
    length = lanes.lane_length(shape.window) if start is None else 1
    step, back = _tile(total, rows.X.shape[1], shape.most)
    step = math.ceil(step / length) * length
    size, outputs = length + step, staging.Outputs(math.ceil(total / length), 2 if by_column else None)
    stager, turn = staging.Stager(), staging.turns(calls_lapack(rows.X.shape[1]))

    def work(first: int) -> None:
        """The tile's first lane only makes the forecast for the row first."""
        stop, lead = min(first + step, total), first - length
        base = lead - back

        def staged(slot: str, tree: Any, since: int, order: np.ndarray | None = None, pad: int = 0) -> Any:
            span = slice(max(since, 0), stop)

            def stage(path: Any, a: Any) -> np.ndarray:
                buffer = stager.buffer((slot, path), (lead + size - since, *a.shape[1:]), a.dtype)
                ragged.gather(a, span if order is None else order[span], buffer[span.start - since : stop - since])
                buffer[: span.start - since] = buffer[stop - since :] = pad
                return buffer

            return jax.tree.map_with_path(stage, tree)

        series_start, lengths = _series(edges, lead, size)
        starts = None if start is None else _in_tile(series_start.repeat(lengths) + staged("start", start, lead), base)
        windows = Windows(
            rows=staged("rows", rows, base, order, pad=1),  # zeros would need a second look
            series_start=_in_tile(series_start, base).repeat(lengths),
            start=starts,
            halflife=staged("clock", clock, base) if extent.halflife is None else dtype.type(extent.halflife),
            min_obs=np.int32(extent.min_obs),
            ridge=staged("ridge", ridge, lead),
            kind=staged("ids", kind, base, order),
        )
        with turn:
            solution = _solve_tile(windows, shape, length, slice(length, stop - lead))
        own = slice(first // length, math.ceil(stop / length))
        outputs.put(own, solution, lambda a: a[1 : 1 + own.stop - own.start])

    staging.in_threads(work, range(0, total, step), dtype)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:total], outputs.result())


def _solve_tile(windows: Windows, shape: Shape, length: int, wanted: slice) -> Solution:
    """Host fields, lane by lane."""
    solution = _first_look(windows, shape)
    is_hard = np.asarray(solution.next_stage)[wanted].any()
    solution = on_device.second_look(solution, windows, shape) if is_hard else solution
    solution = on_device.with_covariance(solution, windows, shape)
    return jax.tree.map(lambda a: np.asarray(a).reshape(-1, length, *a.shape[1:]), solution)


def _tile(total: int, p: int, most: int) -> tuple[int, int]:
    """The windows in a tile, and the rows before them."""
    usual = staging.chunk_size(2**30, max((p + 2) ** 2 // 2, 32))
    size, whole = max(usual, 4 << (most - 1).bit_length()), max(1 << total.bit_length(), min(_SMALL_TILE, usual))
    if whole > size:
        return size, most
    return whole if whole <= _SMALL_TILE or whole > usual else usual, 0


def _in_tile(positions: np.ndarray, base: int) -> Any:
    return np.maximum(positions - base, 0).astype(np.int32)


def _series(edges: np.ndarray, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the series of so many rows begin, and how many of the rows each has. No row beyond the ends joins one."""
    low, high = np.searchsorted(edges, [first, first + count - 1], "right")
    starts = np.r_[edges[low - 1] if low else first, edges[low:high], np.arange(edges[-1] + 1, first + count)]
    return starts, np.diff(np.maximum(starts, first), append=first + count)
