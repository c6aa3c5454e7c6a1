"""Some fits of a batch on a device, and how a pass over their rows is cut into blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jaxols.core.entries import Entries
from jaxols.core.pair import Pair, widened
from jaxols.core.panels import NARROW, Block, panel_totals, whole_totals
from jaxols.core.rows import KERNEL_THREADS, Pass, Plan, Rows, merge, on_summaries


@dataclass(frozen=True)
class Embedded:
    """Stands in for an array (fits, n, ...) that lies in a longer flat one, from some offset on.

    Cutting it out as a whole would copy it. A narrow pass instead reads each column where it lies.
    """

    flat: Array
    offset: Array
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.flat.dtype

    def window(self, first_fit: Any, fits: int, first_row: int, n: int, column: int | None) -> Array:
        if column is None and self.ndim == 3:
            return jnp.concatenate([self.window(first_fit, fits, first_row, n, j) for j in range(self.shape[2])], -1)
        length, width = self.shape[1], math.prod(self.shape[2:])
        start, step = self.offset + first_fit * length * width + (column or 0), width
        if n == 1:
            start, step, length, first_row = start + first_row * width, length * width, 1, 0
        # XLA would copy a slice that two passes share, so a pass over the last rows takes one element more.
        end, more = (fits * length - 1) * step + 1, first_row > 0
        span = lax.dynamic_slice_in_dim(self.flat, start, end + more, allow_negative_indices=False)
        part = lax.dynamic_slice_in_dim(span[:end:step].reshape(fits, length), first_row, n, 1)
        return part if column is None else part[..., None]


class Chunk(NamedTuple):
    """Some fits of a batch on a device: a Source."""

    rows: Rows
    fits: Int[Array, "*size"]  # their flat positions, or the first of consecutive ones
    size: int
    batch: tuple[int, ...]  # that the rows broadcast to

    @classmethod
    def whole(cls, rows: Rows) -> Chunk:
        return cls(rows, jnp.int32(0), rows.shape[0], rows.batch_shape)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, *self.rows.shape[1:]

    @property
    def shares_design(self) -> bool:
        return self.rows.shares_design

    def sample(self, positions: Sequence[int], plan: Plan) -> list[Rows]:
        sample = [jax.tree.map(lambda a, i=i: self._take(a, i, 1)[:, 0], self.rows) for i in positions]
        return jax.tree.map(lambda a: lax.all_gather(a, plan.row_axes)[0], sample) if plan.row_axes else sample

    def fold(self, reading: Pass, plan: Plan, *constants: Any) -> Any:
        summary = self._fold(reading, plan, constants, 0)
        if not plan.row_axes:
            return summary
        return _merge_blocks(jax.tree.map(lambda a: lax.all_gather(a, plan.row_axes, axis=a.ndim), summary))

    def _fold(self, reading: Pass, plan: Plan, constants: tuple, start: int) -> Any:
        fits, n, p = self.shape
        n -= start
        slabs = math.ceil(n / max(2 * plan.chunk_elements // (fits * (p + 1)), reading.block_rows))
        by_kernel = plan.kernels and reading.by_row and reading.narrow
        slabs = 1 if reading.in_place or by_kernel or isinstance(self.rows.X, Embedded) else slabs
        blocks = block_count(n // slabs, reading.block_rows)
        length = n // (slabs * blocks)

        def slab(i: Any) -> Any:
            first = start + i * blocks * length
            if by_kernel:
                rows = jax.tree.map(lambda a: self._take(a, first, blocks * length), self.rows)
                rows = jax.tree.map(lambda a: a.reshape(len(a) * blocks, length, *a.shape[2:]), rows)
                if rows.X.shape[0] == fits * blocks and suits_kernel(rows, plan):
                    return _merge_blocks(_kernel_totals(rows, blocks, reading, plan, constants))
            block = self.block(first, blocks, length, reading.narrow, plan)
            summary = reading.summarise(block, plan, *constants)
            if reading.by_row:
                in_integers = reading.bounded and reading.narrow and plan.platform == "cpu" and plan.dtype == np.float64
                summary = list(map(widened, (whole_totals if in_integers else panel_totals)(summary)))
            return _merge_blocks(summary)

        if slabs == 1:
            total = slab(0)
        else:
            traced_once = jax.jit(slab)
            nothing = on_summaries(_nothing, traced_once.eval_shape(0))
            total = lax.fori_loop(0, slabs, lambda i, total: merge(total, traced_once(i)), nothing)
        done = slabs * blocks * length
        return total if done == n else merge(total, self._fold(reading, plan, constants, start + done))

    def block(self, start: Any, blocks: int, length: int, narrow: bool, plan: Plan) -> Block:
        """So many blocks of this length, from the row start on."""
        X, y, weights = self.rows

        def panel(a: Array, column: int | None = None) -> Array:
            # A column that is cut out on its own is read in place. One cut from a common slice makes XLA copy that.
            part = self._take(a, start, blocks * length, column)
            return part.reshape(len(part), blocks, length, *([] if narrow else [math.prod(part.shape[2:])]))

        columns = [panel(X, j) for j in range(X.shape[-1])] if narrow else [panel(X)]
        return Block([*columns, panel(y)], None if weights is None else panel(weights).astype(plan.dtype))

    def _take(self, a: Array, first_row: Any, n: int, column: int | None = None) -> Array:
        """These rows of an array, along one batch axis. What all fits share stays one copy."""
        if isinstance(a, Embedded):
            return a.window(self.fits, self.size, first_row, n, column)
        batch = self.batch
        own = a.shape[: len(batch)]
        a = a.reshape(math.prod(own), *a.shape[len(batch) :])

        def window(first_fit: Any, size: int) -> Array:
            corner = [jnp.asarray(i, jnp.int32) for i in (first_fit, first_row, column or 0)[: a.ndim]]
            sizes = (size, n, *(a.shape[2:] if column is None else [1]))
            return lax.dynamic_slice(a, corner, sizes, allow_negative_indices=False)

        if len(a) == 1:
            return window(0, 1)
        if own == batch and self.fits.ndim == 0:
            return window(self.fits, self.size)
        index = self.fits + jnp.arange(self.size, dtype=jnp.int32) if self.fits.ndim == 0 else self.fits
        return jax.vmap(lambda i: window(i, 1)[0])(own_positions(index, batch, own))


def own_positions(fits: Array, batch: tuple[int, ...], own: tuple[int, ...]) -> Array:
    """Flat positions in a batch, as flat positions in an array whose own batch shape broadcasts to it."""
    if own == batch:
        return fits
    return jnp.ravel_multi_index(jnp.unravel_index(fits, batch), own, mode="clip").astype(jnp.int32)


def take(a: Array, batch: tuple[int, ...], fits: Array) -> Array:
    """The entries of these fits, from an array whose leading axes broadcast to the batch."""
    own = a.shape[: len(batch)]
    flat = a.reshape(math.prod(own), *a.shape[len(batch) :])
    return flat if len(flat) == 1 else jnp.take(flat, own_positions(fits, batch, own), 0, mode="clip")


def block_count(n: int, block_rows: int) -> int:
    """Into how many blocks to cut n rows: if possible, a number that leaves none over."""
    least = math.ceil(n / block_rows)
    return next((blocks for blocks in range(least, min(3 * least, least + 500)) if n % blocks == 0), least)


def suits_kernel(rows: Rows, plan: Plan) -> bool:
    """Whether a GPU kernel can read these rows as they lie, with a thread for each fit."""
    fits, n, p = rows.shape
    is_plain = all(
        a.dtype == plan.dtype and math.prod(a.shape[: rows.y.ndim - 1]) == fits for a in rows if a is not None
    )
    return plan.kernels and is_plain and 1 <= p <= NARROW and n >= 8 and KERNEL_THREADS <= fits < 2**31 // (p + 2) ** 2


def _kernel_totals(rows: Rows, blocks: int, reading: Pass, plan: Plan, constants: Any) -> list[Pair]:
    """A kernel's totals, (fits, blocks) each, of rows in which each block stands as a fit of its own."""
    from jaxols.core import kernels  # Pallas is slow to import

    def totals(source: Any, constants: Any) -> Entries:
        return Entries.of(total.hi for total in source.fold(reading, plan, *constants))

    threads = rows.shape[0]
    spread = jax.tree.map(
        lambda a: jnp.repeat(jnp.broadcast_to(a, (*a.shape[:-1], threads // blocks)), blocks, -1), constants
    )
    model = Chunk.whole(rows).block(0, 1, 1, True, plan)
    count = len(jax.eval_shape(lambda: reading.summarise(model, plan, *spread)))
    result = kernels.per_fit(totals, rows, spread, jax.ShapeDtypeStruct((threads, count), plan.dtype))
    return [widened(total.reshape(-1, blocks)) for total in result.T]


def _merge_blocks(summary: Any) -> Any:
    def merge(a: Pair | Array) -> Pair | Array:
        return a.sum(-1) if isinstance(a, Pair) else a.max(-1)

    return on_summaries(merge, summary)


def _nothing(model: Any) -> Pair | Array:
    return jax.tree.map(lambda a: jnp.full(a.shape, 0 if isinstance(model, Pair) else -np.inf, a.dtype), model)
