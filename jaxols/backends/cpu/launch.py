"""Runs a Pass over NumPy arrays where they lie, on as many cores as the work is worth."""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxols.arrays import staging
from jaxols.backends.cpu import allocation, calls, machine, threads
from jaxols.backends.cpu.allocation import address
from jaxols.backends.cpu.calls import WORTH_A_THREAD, Batch, Call
from jaxols.backends.cpu.frame import Phase
from jaxols.backends.cpu.kernel import Masked
from jaxols.core.passes import Pass, Reduction, map_reductions, merge
from jaxols.core.rows import Rows

_TASK = 5e6  # nanoseconds at most, so that Ctrl-C is soon seen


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
    arrays, structure = jax.tree_util.tree_flatten((rows and Rows(*map(_readable, rows)), given))
    described = tuple([(a.shape, a.strides, a.dtype) for a in arrays])
    describe = functools.partial(calls.describe, reading, plan, structure, described, batch, machine.host())
    call, addresses = describe(), list(map(address, arrays))
    results, result_addresses = call.results.allocate(reuse)
    of_rows, others = addresses[: call.row_arrays], addresses + result_addresses
    if call.blocks == 1:
        _execute(call, of_rows + others, wanted, Phase.WHOLE)
    else:
        totals = _sum_in_blocks(call, describe, arrays[: call.row_arrays], len(batch.shape), others, wanted)
        _execute(call, of_rows + others + list(map(address, totals)), wanted, Phase.FINISH)
    return results


def _sum_in_blocks(
    call: Call,
    describe: Callable[[tuple[int, int]], Call],
    rows: list[np.ndarray],
    row_axis: int,
    other_addresses: list[int],
    wanted: np.ndarray | None,
) -> list[np.ndarray]:
    """The totals of equal blocks, and of the rows that are left over."""
    length, left_over = divmod(rows[0].shape[row_axis], call.blocks)
    totals = []
    for first, number, size in [(0, call.blocks, length), (call.blocks * length, 1, left_over)]:
        if size:
            own = describe((number, size))
            parts, part_addresses = own.totals.allocate({})
            starts = [address(a) + first * a.strides[row_axis] for a in rows]
            in_blocks = None if wanted is None else np.broadcast_to(wanted, (number, *wanted.shape))
            _execute(own, starts + other_addresses + part_addresses, in_blocks, Phase.SUM)
            totals.append(parts)
    with np.errstate(all="ignore"):  # the totals of fits that are not wanted are undefined
        return jax.tree.leaves(map_reductions(_merged, call.kernel.terms, *totals))


def _merged(term: Reduction, blocks: Any, left_over: Any = None) -> Any:
    """Pairwise summation along the first axis, in place."""

    def absorb(target: Any, other: Any) -> None:
        jax.tree.map(np.copyto, target, merge(term, target, other, np))

    count = len(jax.tree.leaves(blocks)[0])
    while half := count // 2:
        absorb(blocks[:half], blocks[count - half : count])
        count -= half
    if left_over is not None:
        absorb(blocks[:1], left_over)
    return blocks[:1]


def _execute(call: Call, addresses: list[int], wanted: np.ndarray | None, phase: Phase) -> None:
    chosen = None if wanted is None else np.flatnonzero(wanted.transpose(call.order)).astype(np.int64, copy=False)
    fits = call.fits if chosen is None else len(chosen)
    pointers = struct.pack(f"{len(addresses) + 1}Q", 0 if chosen is None else address(chosen), *addresses)
    vectors = math.ceil(fits / call.lanes)
    worth = min(vectors, int(vectors * call.cost / WORTH_A_THREAD))
    cores = min(worth, staging.cores()) if worth > 1 else 1
    step = call.lanes * max(min(int(_TASK / call.cost), vectors if cores == 1 else vectors // (8 * cores)), 1)

    def work(tasks: Iterator[int]) -> None:
        scratch = allocation.take_scratch(call.kernel.scratch_bytes)
        for first in tasks:
            call.function(pointers, call.layout, scratch.address, first, min(first + step, fits), phase)
        allocation.return_scratch(scratch)

    threads.share(work, range(0, fits, step), cores)


def _readable(a: Any) -> Any:
    """Only floats of a single byte, of which there are many kinds, are converted before a kernel sees them."""
    if a is None or (type(a) is np.ndarray and a.dtype.itemsize > 1):
        return a
    if np.ma.isMaskedArray(a):
        return Masked(_readable(a.data), np.broadcast_to(a.mask, a.shape))
    return a.astype(np.float32) if a.dtype.itemsize == 1 and a.dtype.kind not in "iub" else a
