"""All of a call of a kernel that follows from the shapes, strides and types: the kernel, its layout, and its blocks."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import struct
import threading
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxols.backends.cpu import kernel, machine
from jaxols.backends.cpu.allocation import Outputs
from jaxols.backends.cpu.buffers import Machine, row_major
from jaxols.backends.cpu.kernel import Kernel, Operand, Signature
from jaxols.backends.graph import Level
from jaxols.core.backend import Batch
from jaxols.core.passes import Pass, sample_rows
from jaxols.core.rows import Rows
from jaxols.core.tables import is_shared
from jaxols.solve.solution import WORKING_FIELDS

WIDE = 48
"""From so many columns on, a vector holds neighbouring columns of one fit, and no longer one number of many fits."""

WORTH_A_THREAD = 1e5
"""Nanoseconds, as `Call.cost` guesses them."""

_FEW_COLUMNS = 4
_LONGEST = 2**14  # rows in a block; the sums of its tiles then stay within `plain_noise`
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_int64] * 3)

_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of its work
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Call(NamedTuple):
    function: Any
    kernel: Kernel
    layout: bytes
    row_arrays: int  # how many of the arrays hold rows
    order: tuple[int, ...]  # of the batch axes, from the slowest
    lanes: int
    fits: int
    cost: float  # about how many nanoseconds one vector of fits takes in plain arithmetic
    row_cost: float  # and how many more for each row that a Source gives them
    blocks: int  # into which the rows are to be cut
    results: Outputs
    totals: Outputs


class _Input(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


@functools.lru_cache(256)
def describe(
    reading: Pass,
    plan: Any,
    structure: Any,
    described: tuple[tuple, ...],
    batch: Batch,
    target: Machine,
    blocks: tuple[int, int] | None = None,
) -> Call:
    """described holds the shape, strides and type of each leaf of (rows, given).

    With blocks, a number and a length, each block of rows is a fit along a new first axis.
    """
    ndim, numbered = len(batch.shape), structure.unflatten(range(len(described)))
    count = structure.children()[0].num_leaves if isinstance(numbered[0], Rows) else 0
    unbatched = set(jax.tree.leaves([node for node in jax.tree.leaves(numbered, is_shared) if is_shared(node)]))
    arrays = [_with_axes(_Input(*a), ndim * (i in unbatched)) for i, a in enumerate(described)]
    operands = tuple(
        Operand(a.shape[ndim + (i < count) :], a.dtype, None if i in unbatched else _level(a, batch))
        for i, a in enumerate(arrays)
    )
    # Each number of a shared design is then loaded for twice as many responses, and two small solves overlap.
    if batch.sharing or (batch.stretch and batch.columns <= _FEW_COLUMNS):
        target = target.paired()
    with _compiling:
        function, emitted = compiled(Signature(reading, plan, structure, operands, target, bool(batch.stretch)))
    lanes = target.lanes if any(operand.level == Level.VARYING for operand in operands) else 1

    n = arrays[0].shape[ndim] if count else 0
    inputs = [*arrays[:count], *(_sample(a, ndim, n) for a in arrays[:count]), *arrays[count:]]
    axes = list(range(ndim))
    if blocks is not None:
        number, n = blocks
        inputs = [_with_blocks(a, number, n * a.strides[ndim] if i < count else 0) for i, a in enumerate(inputs)]
        batch = Batch((number, *batch.shape), batch.columns, tuple(axis + 1 for axis in batch.sharing))
        axes = [*range(1, ndim + 1), 0]
    order = tuple(sorted(axes, key=batch.sharing.__contains__))
    batches = {
        Level.VARYING: batch.shape,
        Level.SHARED: tuple(1 if axis in batch.sharing else size for axis, size in enumerate(batch.shape)),
    }
    k, fits = batch.columns + 2, math.prod(batch.shape)
    row_cost = (k + 8) * (1 if batch.sharing else k * lanes / 8) / 5
    cost = (n + (k + 20) * max(batch.stretch, 1) * batch.solves) * row_cost
    return Call(
        function=function,
        kernel=emitted,
        layout=_layout(inputs, n, batches, order, lanes, batch),
        row_arrays=count,
        order=order,
        lanes=lanes,
        fits=fits,
        cost=cost,
        row_cost=row_cost,
        blocks=_block_count(n, batch, lanes, cost),
        results=Outputs.of(emitted.results, batches, WORKING_FIELDS, batch.rows),
        totals=Outputs.of(emitted.totals, batches, ()),
    )


@functools.cache
def compiled(signature: Signature) -> tuple[Any, Kernel]:
    emitted = kernel.emit(signature)
    return machine.load(emitted.text, "run", _PROTOTYPE, signature.machine), emitted._replace(text="")


def _level(a: _Input, batch: Batch) -> Level:
    if batch.sharing:
        return Level.SHARED if all(a.shape[axis] == 1 for axis in batch.sharing) else Level.VARYING
    return Level.SHARED if batch.columns >= WIDE else Level.VARYING


def _sample(a: _Input, ndim: int, n: int) -> _Input:
    strides = (*a.strides[:ndim], sample_rows(n)[1] * a.strides[ndim], *a.strides[ndim + 1 :])
    return _Input((*a.shape[:ndim], 3, *a.shape[ndim + 1 :]), strides, a.dtype)


def _with_axes(a: _Input, count: int) -> _Input:
    return _Input((1,) * count + a.shape, (0,) * count + a.strides, a.dtype)


def _with_blocks(a: _Input, number: int, stride: int) -> _Input:
    return _Input((number, *a.shape), (stride, *a.strides), a.dtype)


def _layout(
    inputs: list[_Input],
    n: int,
    batches: dict[Level, tuple[int, ...]],
    order: tuple[int, ...],
    lanes: int,
    batch: Batch,
) -> bytes:
    """As `frame` describes it."""
    shape, shared_shape = batches[Level.VARYING], batches[Level.SHARED]
    places = [(own, row_major(own)) for own in (shape, shared_shape)]
    if batch.stretch:
        places = [(shape, (*row_major((*shape[:-1], batch.rows))[:-1], batch.stretch))] * 2
    spread = [*((a.shape, a.strides) for a in inputs), *places]
    axes: list[tuple[int, list[int]]] = []
    for axis in (axis for axis in reversed(order) if shape[axis] > 1):
        strides = [steps[axis] if sizes[axis] > 1 else 0 for sizes, steps in spread]
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1]]:  # every array runs on from the last
            axes[-1] = axes[-1][0] * shape[axis], axes[-1][1]
        else:
            axes.append((shape[axis], strides))

    numbers = [batch.rows or n, math.prod(shape) // math.prod(shared_shape), len(axes)]
    for i, a in enumerate(inputs):
        row_stride, column_stride = (*a.strides[len(shape) :], a.dtype.itemsize, a.dtype.itemsize)[:2]
        has_columns = math.prod(a.shape[len(shape) + 1 :]) > 1
        numbers += [
            row_stride,
            column_stride if has_columns else a.dtype.itemsize,
            lanes * axes[0][1][i] if axes else 0,
        ]
    numbers += [number for size, strides in axes for number in (size, *strides)]
    return struct.pack(f"{len(numbers)}q", *numbers)


def _block_count(n: int, batch: Batch, lanes: int, cost: float) -> int:
    """Long fits are cut up so that their sums keep their digits, and few fits so that they fill lanes and cores.

    It depends on the shapes alone, so no result depends on the cores. A block's totals are small beside its rows.
    """
    blocks = math.ceil(n / max(_LONGEST, 32 * batch.columns))
    if cost > WORTH_A_THREAD:
        blocks = max(blocks, min(n // max(256, 24 * batch.columns), 16 * lanes // math.prod(batch.shape)))
    return 1 << max(blocks - 1, 0).bit_length() if blocks < 64 else blocks
