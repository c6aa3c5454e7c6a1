"""Runs a Pass over NumPy arrays where they lie: finds its kernel, describes the arrays to it, and shares out the fits."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxols.arrays import staging
from jaxols.backends.cpu import kernel, machine, threads
from jaxols.backends.cpu.buffers import CACHE_LINE, Machine, row_major
from jaxols.backends.cpu.kernel import Masked, Operand, Phase, Signature
from jaxols.backends.graph import Level
from jaxols.core.passes import Pass, by_name, map_reductions, merge, sample_rows
from jaxols.core.rows import Rows

WIDE = 72
"""From so many columns on, a vector holds neighbouring columns of one fit, and no longer one number of many fits."""

_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_int64] * 3)
_WORTH_A_THREAD, _TASK = 1e5, 5e6  # nanoseconds, as `_cost` guesses them
_KEPT_SCRATCH = 2**23  # bytes
_ONE_BLOCK = 2**16  # bytes; results up to this size are allocated together

_compiling = threading.RLock()
_free_scratch: list[tuple[np.ndarray, int]] = []
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of its work
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Batch(NamedTuple):
    """The fits of a call."""

    shape: tuple[int, ...]
    columns: int
    sharing: tuple[int, ...] = ()  # axes along which the fits share every input that has the size 1 on all of them


class _Array(NamedTuple):
    """An input, but for its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


class _Compiled(NamedTuple):
    function: Any
    kernel: kernel.Kernel


class _Outputs(NamedTuple):
    """Arrays for a kernel to fill."""

    structure: Any
    names: Sequence[str]
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[np.dtype]
    offsets: Sequence[int]  # if they lay end to end, and then their whole size

    @classmethod
    def of(cls, nodes: Any, batches: Mapping[Level, tuple[int, ...]]) -> _Outputs:
        leaves, structure = jax.tree.flatten(nodes)
        shapes, offsets = [batches[node.level] + node.shape for node in leaves], [0]
        for node, shape in zip(leaves, shapes, strict=True):
            offsets.append(offsets[-1] + _whole_lines(math.prod(shape) * node.dtype.itemsize))
        return cls(structure, list(by_name(nodes)), shapes, [node.dtype for node in leaves], offsets)

    def allocate(self, reuse: Mapping[Any, np.ndarray]) -> tuple[list[np.ndarray], list[int]]:
        """The arrays and their addresses. Those in reuse serve again if they have the right shape."""
        if self.offsets[-1] <= _ONE_BLOCK and not reuse:
            block, start = _aligned(self.offsets[-1])
            arrays = [
                np.ndarray(*own, block, offset)
                for *own, offset in zip(self.shapes, self.dtypes, self.offsets, strict=False)
            ]
            return arrays, [start + offset for offset in self.offsets[:-1]]
        arrays = []
        for name, shape, dtype in zip(self.names, self.shapes, self.dtypes, strict=True):
            if name in reuse and reuse[name].shape == shape:
                arrays.append(reuse[name])
            else:
                arrays.append(np.ndarray(shape, dtype, _aligned(math.prod(shape) * dtype.itemsize)[0]))
        return arrays, list(map(_address, arrays))


class _Call(NamedTuple):
    """A call of a kernel, but for the addresses."""

    compiled: _Compiled
    layout: bytes
    order: tuple[int, ...]  # of the batch axes, from the slowest
    lanes: int
    fits: int
    cost: float  # of one vector of fits
    results: _Outputs
    totals: _Outputs


def run(
    reading: Pass,
    plan: Any,
    rows: Rows | None,
    given: Any,
    batch: Batch,
    wanted: np.ndarray | None = None,
    reuse: Mapping[str, np.ndarray] = {},
) -> Any:
    """The results of a pass. Those that the fits share have the size 1 along the axes of sharing.

    All arrays have the batch's number of axes in front. wanted limits the work to some fits, and leaves the results of
    the others as they were in reuse, or undefined.
    """
    arrays, structure = jax.tree.flatten((rows and Rows(*map(_split_mask, rows)), given))
    described = tuple([_Array(a.shape, a.strides, a.dtype) for a in arrays])
    describe = functools.partial(_describe, reading, plan, structure, described, batch, machine.host())
    call, addresses = describe(), list(map(_address, arrays))
    count = structure.children()[0].num_leaves
    results, result_addresses = call.results.allocate(reuse)
    inputs = addresses[:count] + addresses

    n = 0 if rows is None else rows.y.shape[-1]
    if (blocks := _block_count(n, batch, call)) == 1:
        _execute(call, inputs + result_addresses, wanted, Phase.WHOLE)
        return call.results.structure.unflatten(results)

    parts = []
    for first, number, length in [(0, blocks, n // blocks), (n - n % blocks, 1, n % blocks)]:
        if length:
            own = describe((number, length))
            part = [np.zeros(shape, dtype) for shape, dtype in zip(own.totals.shapes, own.totals.dtypes, strict=True)]
            starts = [
                address + first * a.strides[len(batch.shape)]
                for address, a in zip(addresses[:count], arrays, strict=False)
            ]
            in_blocks = None if wanted is None else np.broadcast_to(wanted, (number, *batch.shape))
            _execute(own, [*starts, *addresses, *result_addresses, *map(_address, part)], in_blocks, Phase.SUM)
            parts.append(own.totals.structure.unflatten(part))
    merged = [
        np.require(a, requirements="C")
        for a in jax.tree.leaves(map_reductions(_merged, call.compiled.kernel.terms, *parts))
    ]
    _execute(call, [*inputs, *result_addresses, *map(_address, merged)], wanted, Phase.FINISH)
    return call.results.structure.unflatten(results)


def _block_count(n: int, batch: Batch, call: _Call) -> int:
    """Long fits are cut up so that their sums keep their digits, and few fits so that they fill lanes and cores.

    It depends on the shapes alone. The totals of a block are small beside its rows.
    """
    blocks, side_by_side = math.ceil(n / max(4096, 32 * batch.columns)), 1 if batch.sharing else call.lanes
    if call.cost > _WORTH_A_THREAD:
        blocks = max(blocks, min(n // max(256, 16 * batch.columns), 16 * call.lanes // call.fits))
    if blocks <= 1:
        return 1
    return 1 << (blocks - 1).bit_length() if blocks < 4 * side_by_side else blocks


def _merged(term: Any, *parts: Any) -> Any:
    """The total of blocks that lie along the first axis, by pairwise summation."""
    total = jax.tree.map(lambda *a: np.concatenate(a), *parts)
    with np.errstate(all="ignore"):
        while (count := len(jax.tree.leaves(total)[0])) > 1:
            half = count // 2
            pairs = merge(term, total[:half], total[half : 2 * half], np)
            total = jax.tree.map(lambda a, b: np.concatenate([a, b]), pairs, total[2 * half :]) if count % 2 else pairs
    return total


def _execute(call: _Call, addresses: list[int], wanted: np.ndarray | None, phase: Phase) -> None:
    chosen = None if wanted is None else np.flatnonzero(wanted.transpose(call.order)).astype(np.int64, copy=False)
    fits = call.fits if chosen is None else len(chosen)
    pointers = struct.pack(f"{len(addresses) + 1}Q", 0 if chosen is None else _address(chosen), *addresses)

    def work(tasks: Iterator[int]) -> None:
        scratch = _scratch(call.compiled.kernel.scratch_bytes)
        for first in tasks:
            call.compiled.function(pointers, call.layout, scratch[1], first, min(first + step, fits), phase)
        if scratch[0].size <= _KEPT_SCRATCH:
            _free_scratch.append(scratch)

    vectors = math.ceil(fits / call.lanes)
    if vectors * call.cost < 2 * _WORTH_A_THREAD:
        step = fits
        return work(iter([0]))
    helpers = min(staging.cores(), vectors, int(vectors * call.cost / _WORTH_A_THREAD))
    step = call.lanes * max(min(int(_TASK / call.cost), vectors // (8 * helpers)), 1)
    return threads.share(work, range(0, fits, step), helpers)


@functools.lru_cache(256)
def _describe(
    reading: Pass,
    plan: Any,
    structure: Any,
    arrays: tuple[_Array, ...],
    batch: Batch,
    target: Machine,
    blocks: tuple[int, int] | None = None,
) -> _Call:
    """With blocks, a number and a length, each block of rows is a fit along a new first axis."""
    ndim, count = len(batch.shape), structure.children()[0].num_leaves

    def level(a: _Array) -> Level:
        if batch.sharing:
            return Level.SHARED if all(a.shape[axis] == 1 for axis in batch.sharing) else Level.VARYING
        return Level.SHARED if batch.columns >= WIDE else Level.VARYING

    operands = tuple(Operand(a.shape[ndim + (i < count) :], a.dtype, level(a)) for i, a in enumerate(arrays))
    with _compiling:
        compiled = _compile(Signature(reading, plan, structure, operands, target))
    lanes = target.lanes if any(operand.level == Level.VARYING for operand in operands) else 1

    n = arrays[0].shape[ndim] if count else 0
    inputs = [*arrays[:count], *(_sample(a, ndim, n) for a in arrays[:count]), *arrays[count:]]
    shape, sharing = batch.shape, batch.sharing
    order = tuple(sorted(range(ndim), key=sharing.__contains__))
    strides = [[stride * (size > 1) for size, stride in zip(a.shape[:ndim], a.strides, strict=False)] for a in inputs]
    if blocks is not None:
        number, n = blocks
        strides = [
            [n * a.strides[ndim] if i < count else 0, *own]
            for i, (a, own) in enumerate(zip(inputs, strides, strict=True))
        ]
        shape, sharing = (number, *shape), tuple(axis + 1 for axis in sharing)
        order = tuple(sorted([*range(1, ndim + 1), 0], key=sharing.__contains__))
    shared_shape = tuple(1 if axis in sharing else size for axis, size in enumerate(shape))
    strides += [
        list(row_major(shape)),
        [stride * (size > 1) for size, stride in zip(shared_shape, row_major(shared_shape), strict=True)],
    ]

    axes = _coalesced([(shape[axis], [own[axis] for own in strides]) for axis in reversed(order)])
    layout = [n, math.prod(shape[axis] for axis in sharing), len(axes)]
    for i, a in enumerate(inputs):
        row_stride, column_stride = (*a.strides[ndim:], a.dtype.itemsize, a.dtype.itemsize)[:2]
        column_stride = column_stride if math.prod(a.shape[ndim + 1 :]) > 1 else a.dtype.itemsize
        layout += [
            row_stride,
            column_stride,
            _prefetch_distance(n * abs(row_stride), lanes * axes[0][1][i] if axes else 0),
        ]
    layout += [number for size, own in axes for number in (size, *own)]

    batches = {Level.VARYING: shape, Level.SHARED: shared_shape}
    outputs = (_Outputs.of(nodes, batches) for nodes in (compiled.kernel.results, compiled.kernel.totals))
    cost = _cost(n, batch, lanes)
    return _Call(compiled, struct.pack(f"{len(layout)}q", *layout), order, lanes, math.prod(shape), cost, *outputs)


@functools.cache
def _compile(signature: Signature) -> _Compiled:
    emitted = kernel.emit(signature)
    return _Compiled(machine.load(emitted.text, "run", _PROTOTYPE, signature.machine), emitted._replace(text=""))


def _sample(a: _Array, ndim: int, n: int) -> _Array:
    strides = (*a.strides[:ndim], sample_rows(n)[1] * a.strides[ndim], *a.strides[ndim + 1 :])
    return _Array((*a.shape[:ndim], 3, *a.shape[ndim + 1 :]), strides, a.dtype)


def _coalesced(axes: list[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """Sizes with their strides, from the fastest axis on, joined wherever all arrays run on from one to the next."""
    joined: list[tuple[int, list[int]]] = []
    for size, strides in (axis for axis in axes if axis[0] > 1):
        if joined and strides == [joined[-1][0] * stride for stride in joined[-1][1]]:
            joined[-1] = joined[-1][0] * size, joined[-1][1]
        else:
            joined.append((size, strides))
    return joined


def _prefetch_distance(length: int, to_next_fits: int) -> int:
    """To the same place in the next vector of fits if they are short, and otherwise further along the same rows."""
    return to_next_fits if length < 2**14 else 2**11


def _cost(n: int, batch: Batch, lanes: int) -> float:
    """About how many nanoseconds one vector of fits takes in plain arithmetic."""
    k = batch.columns + 2
    return (n + k + 20) * (k + 8) * (1 if batch.sharing else k * lanes / 8) / 5


def _split_mask(a: Any) -> Any:
    return Masked(a.data, np.broadcast_to(a.mask, a.shape)) if isinstance(a, np.ma.MaskedArray) else a


def _scratch(size: int) -> tuple[np.ndarray, int]:
    try:
        scratch = _free_scratch.pop()
    except IndexError:
        scratch = _aligned(size)
    if scratch[0].size < size:
        scratch = _aligned(size)
    struct.pack_into("q", scratch[0], 0, -1)  # it holds no shared inputs yet
    return scratch


def _aligned(size: int) -> tuple[np.ndarray, int]:
    """Bytes that start on a cache line, where JAX can take them over without a copy, and their address."""
    raw = np.empty(size + CACHE_LINE, np.uint8)
    skip = -(address := _address(raw)) % CACHE_LINE
    return raw[skip : skip + size], address + skip


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def _address(a: np.ndarray) -> int:
    return a.ctypes.data
