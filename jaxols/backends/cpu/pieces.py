"""Runs a pass over a Source. Fits of like length share a vector, and long ones are cut up."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxols.backends.cpu.frame import Phase
from jaxols.backends.cpu.kernel import Piece
from jaxols.backends.cpu.launch import Launch
from jaxols.core.backend import Batch, take
from jaxols.core.passes import Pass, Reduction, map_reductions, merge
from jaxols.core.ranges import Source

_PIECE_ROWS = 2**12  # the sums of their tiles stay within `plain_noise`


def run(
    reading: Pass,
    plan: Any,
    source: Source,
    given: Any,
    batch: Batch,
    wanted: np.ndarray | None,
    reuse: Mapping[str, np.ndarray],
) -> Any:
    """As `launch.run`. Where a fit is cut depends on its own length alone."""
    length, size = source.length.astype(np.int32, copy=False), max(_PIECE_ROWS, 32 * batch.columns)
    whole = Launch(reading, plan, Piece(np.zeros((1,) * length.ndim, np.int32), length, source), given, batch)
    results, addresses = whole.call.results.allocate(reuse)
    if batch.stretch:
        whole.execute(addresses, None, rows=int(length.mean()))
        return results

    lengths = np.broadcast_to(length, batch.shape).ravel()  # with no sharing, that is the kernel's order too
    chosen = None if wanted is None else np.flatnonzero(wanted)
    lengths = lengths if chosen is None else lengths[chosen]
    longest, mean = int(lengths.max(initial=0)), int(lengths.sum()) // max(len(lengths), 1)
    if longest <= min(size, 1.2 * mean + 8):
        whole.execute(addresses, chosen, rows=longest)
        return results

    by_length = np.argsort(np.minimum(lengths, min(size + 1, 2**16 - 1)).astype(np.uint16), kind="stable")
    fits, lengths = by_length if chosen is None else chosen[by_length], lengths[by_length]
    is_long = lengths > size
    whole.execute(addresses, fits[~is_long], rows=lengths[~is_long])
    if is_long.any():
        totals, total_addresses = whole.call.totals.allocate({})
        sums = _in_pieces(reading, plan, (source, given), batch, fits[is_long], lengths[is_long], size)
        for total, own in zip(jax.tree.leaves(totals), sums, strict=True):
            total.reshape(math.prod(batch.shape), *own.shape[1:])[fits[is_long]] = own
        whole.execute(addresses + total_addresses, fits[is_long], Phase.FINISH)
    return results


def _in_pieces(
    reading: Pass, plan: Any, operands: Any, batch: Batch, fits: np.ndarray, lengths: np.ndarray, size: int
) -> list[np.ndarray]:
    """The totals of these fits."""
    counts = -(-lengths // size)
    heads = np.cumsum(counts) - counts
    owner = np.repeat(np.arange(len(fits)), counts)
    rank = np.arange(len(owner)) - heads[owner]
    source, given = take(np, operands, batch.shape, fits[owner])
    first = (rank * size).astype(np.int32)
    piece = Piece(first, np.minimum(lengths[owner] - first, size).astype(np.int32), source)
    launch = Launch(reading, plan, piece, given, batch._replace(shape=owner.shape))
    totals, addresses = launch.call.totals.allocate({})
    no_results = [0] * len(launch.call.results.arrays)
    launch.execute(no_results + addresses, None, Phase.SUM, size)

    def merged(term: Reduction, parts: Any) -> Any:
        """Pairwise, in place."""
        for gap in 2 ** np.arange(int(counts.max() - 1).bit_length()):
            left = np.flatnonzero((rank % (2 * gap) == 0) & (rank + gap < counts[owner]))
            sums = merge(term, parts[left], parts[left + gap], np)
            for part, total in zip(jax.tree.leaves(parts), jax.tree.leaves(sums), strict=True):
                part[left] = total
        return parts[heads]

    with np.errstate(all="ignore"):
        return jax.tree.leaves(map_reductions(merged, launch.call.kernel.terms, totals))
