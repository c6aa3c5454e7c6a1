"""The memory that kernels write to: their results, and each thread's scratch area."""

from __future__ import annotations

import math
import struct
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxols.backends.cpu.buffers import CACHE_LINE
from jaxols.backends.graph import Level
from jaxols.core.passes import by_name

_KEPT_SCRATCH = 2**24  # bytes; a larger area is not kept for the next call


class Bytes(NamedTuple):
    array: np.ndarray
    address: int


class _Output(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    block: int
    offset: int


class Outputs(NamedTuple):
    """Arrays for a kernel to fill, end to end in two blocks.

    Large blocks get huge pages, and so cost far fewer page faults than an allocation for each array would. There are
    two, so that a user who keeps only the coefficients does not keep every fit's matrices alive.
    """

    structure: Any
    arrays: list[_Output]
    block_sizes: list[int]

    @classmethod
    def of(cls, nodes: Any, batches: Mapping[Level, tuple[int, ...]], apart: Container[str], rows: int = 0) -> Outputs:
        """With a number of rows, the last batch axis and each array's own first one are one axis of that length."""
        arrays, sizes = [], [0, 0]
        for name, node in by_name(nodes).items():
            batch, block = batches[node.level], int(name in apart)
            shape = (*batch[:-1], rows, *node.shape[1:]) if rows else batch + node.shape
            arrays.append(_Output(name, shape, node.dtype, block, sizes[block]))
            sizes[block] += math.ceil(math.prod(shape) * node.dtype.itemsize / CACHE_LINE) * CACHE_LINE
        return cls(jax.tree.structure(nodes), arrays, sizes)

    def allocate(self, reuse: Mapping[str, np.ndarray]) -> tuple[Any, list[int]]:
        """The pytree of arrays, and their addresses. Those in reuse serve again if they have the right shape."""
        blocks, starts = zip(*map(aligned, self.block_sizes), strict=True)  # pages that are never touched cost nothing
        arrays = [np.ndarray(shape, dtype, blocks[block], offset) for _, shape, dtype, block, offset in self.arrays]
        addresses = [starts[block] + offset for _, _, _, block, offset in self.arrays]
        for i, output in enumerate(self.arrays if reuse else ()):
            if output.name in reuse and reuse[output.name].shape == output.shape:
                arrays[i], addresses[i] = reuse[output.name], address(reuse[output.name])
        return self.structure.unflatten(arrays), addresses


_free_scratch: list[Bytes] = []


def take_scratch(size: int) -> Bytes:
    try:
        scratch = _free_scratch.pop()
    except IndexError:
        scratch = aligned(size)
    if scratch.array.size < size:
        scratch = aligned(size)
    struct.pack_into("q", scratch.array, 0, -1)  # it holds no shared inputs yet
    return scratch


def return_scratch(scratch: Bytes) -> None:
    if scratch.array.size <= _KEPT_SCRATCH:
        _free_scratch.append(scratch)


def aligned(size: int) -> Bytes:
    """They start on a cache line, where JAX can take an array over without a copy."""
    raw = np.empty(size + CACHE_LINE, np.uint8)
    skip = -(start := address(raw)) % CACHE_LINE
    return Bytes(raw[skip : skip + size], start + skip)


def address(a: np.ndarray) -> int:
    return a.ctypes.data
