"""Runs a pass over Rows. Long or few fits are cut into equal blocks, which take the place of fits."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxols.backends.cpu.allocation import address
from jaxols.backends.cpu.frame import Phase
from jaxols.backends.cpu.kernel import Masked
from jaxols.backends.cpu.launch import Launch
from jaxols.core.backend import Batch
from jaxols.core.passes import Pass, Reduction, map_reductions, merge
from jaxols.core.rows import Rows


def run(
    reading: Pass,
    plan: Any,
    rows: Rows | None,
    given: Any,
    batch: Batch,
    wanted: np.ndarray | None,
    reuse: Mapping[str, np.ndarray],
) -> Any:
    launch = Launch(reading, plan, jax.tree.map(_readable, rows), given, batch)
    results, addresses = launch.call.results.allocate(reuse)
    if launch.call.blocks == 1:
        launch.execute(addresses, launch.chosen(wanted))
    else:
        totals = _sum_in_blocks(launch, len(batch.shape), addresses, wanted)
        launch.execute(addresses + list(map(address, totals)), launch.chosen(wanted), Phase.FINISH)
    return results


def _sum_in_blocks(launch: Launch, row_axis: int, results: list[int], wanted: np.ndarray | None) -> list[np.ndarray]:
    """The totals of equal blocks, and of the rows that are left over."""
    call, totals = launch.call, []
    length, left_over = divmod(launch.arrays[0].shape[row_axis], call.blocks)
    for first, number, size in [(0, call.blocks, length), (call.blocks * length, 1, left_over)]:
        if size:
            own = launch.of_blocks(first, number, size)
            parts, addresses = own.call.totals.allocate({})
            in_blocks = None if wanted is None else np.broadcast_to(wanted, (number, *wanted.shape))
            own.execute(results + addresses, own.chosen(in_blocks), Phase.SUM)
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


def _readable(a: Any) -> Any:
    """Only floats of a single byte, of which there are many kinds, are converted before a kernel sees them."""
    if type(a) is np.ndarray and a.dtype.itemsize > 1:
        return a
    if np.ma.isMaskedArray(a):
        return Masked(_readable(a.data), np.broadcast_to(a.mask, a.shape))
    return a.astype(np.float32) if a.dtype.itemsize == 1 and a.dtype.kind not in "iub" else a
