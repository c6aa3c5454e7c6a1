"""Plain XLA for fits that divide a series among them, in shapes that do not depend on their lengths.

Each fit is cut into pieces of one size. There are at most as many as the series would fill, and one more for each fit.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.backends import chunks
from jaxols.backends.sums import Summer
from jaxols.backends.xla import over_batch
from jaxols.core.backend import Batch, take, where_wanted
from jaxols.core.matrices import position
from jaxols.core.passes import Pass
from jaxols.core.ranges import Source
from jaxols.core.rows import Plan
from jaxols.core.tables import map_batched


def run(reading: Pass, plan: Plan, source: Source, given: Any, batch: Batch, wanted: Any, elements: int) -> Any:
    """So many elements are worked on at once."""
    fits, count, capacity = math.prod(batch.shape), batch.shape[-1], source.capacity
    size = 1 << int(math.log2(np.clip(capacity // (2 * count), 4, max(256, 8 * batch.columns))))
    pieces = fits // count * (capacity // size + count)
    counts = jnp.broadcast_to(jnp.maximum(-(-source.length // size), 1), batch.shape).astype(np.int32)
    counts = (counts if wanted is None else jnp.where(wanted, counts, 0)).ravel()
    heads = jnp.cumsum(counts) - counts
    owner = jnp.searchsorted(heads + counts, position(pieces), "right").astype(np.int32)
    first = (position(pieces) - jnp.take(heads, owner, mode="clip")) * size

    source, given = take(jnp, (source, given), batch.shape, position(fits))
    constants = over_batch(lambda own, given: reading.prepare(plan, own.sample(), given), 1)(source, given)

    def summer(own: Source, constants: Any) -> Summer:
        return Summer(lambda index: reading.terms(plan, own.at(index), constants), position(size), plan.block_rows)

    def of_piece(own: Source, constants: Any, first: Array) -> Any:
        return summer(own, constants).of_rows(first + position(size), elements)

    def of_pieces(chosen: Array) -> Any:
        def summed() -> Any:
            return over_batch(of_piece, 1)(*take(jnp, (source, constants), (fits,), owner[chosen]), first[chosen])

        return chunks.zeros_unless(owner[chosen[0]] < fits, summed)

    totals = chunks.mapped(of_pieces, pieces, max(elements // ((batch.columns + 2) * (size + batch.columns)), 1))
    any_summer = summer(*map_batched(lambda a: a[0], (source, constants)))

    def double(level: Array, totals: Any) -> Any:
        """Each piece takes on as many of the next ones as it holds already."""
        later = position(pieces) + (1 << level)
        goes_on = jnp.take(owner, later, mode="fill", fill_value=-1) == owner
        return where_wanted(jnp, goes_on, any_summer.merged(totals, take(jnp, totals, (pieces,), later)), totals)

    totals = lax.fori_loop(np.int32(0), np.int32((capacity // size).bit_length()), double, totals)
    totals = any_summer.finished(take(jnp, totals, (pieces,), heads))
    results = over_batch(lambda *own: reading.finish(plan, *own[1:]), 1)(heads, totals, constants, given)
    return jax.tree.map(lambda a: a.reshape(batch.shape + a.shape[1:]), results)
