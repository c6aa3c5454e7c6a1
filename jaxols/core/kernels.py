"""Pallas kernels for NVIDIA GPUs, on which XLA reads few columns several times over.

A thread holds one fit: it reads the rows once, and keeps the sums and the small matrices in its registers. The
arithmetic is the ordinary code, which sees vectors of 128 fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxols.core.entries import Entries
from jaxols.core.pair import widened
from jaxols.core.panels import Block
from jaxols.core.rows import KERNEL_THREADS, Pass, Plan, Rows, merge
from jaxols.core.small import unsettled

_TILE_BYTES = 640  # for each thread; measured best on an H100


class ThreadRows(NamedTuple):
    """The Source that a kernel reads: global memory, through tiles in shared memory."""

    refs: Rows  # each (threads, rows * width)
    shape: tuple[int, int, int]
    shares_design: bool = False

    def sample(self, positions: Sequence[int], plan: Plan) -> list[Rows]:
        rows: list[Any] = [self._row(self.refs, i) for i in positions]
        return [Rows(Entries.of(row[: self.shape[2]]), row[self.shape[2]]) for row in rows]  # type: ignore[arg-type]

    def fold(self, reading: Pass, plan: Plan, *constants: Any) -> Any:
        _, n, p = self.shape
        # A power of two, so that blocks are whole tiles.
        tile = 2 ** int(math.log2(min(_TILE_BYTES // ((p + 1) * self.refs.X.dtype.itemsize), n, 32)))
        tiles, tiles_per_block = math.ceil(n / tile), reading.block_rows // tile

        def terms(columns: list[Array]) -> list[Array]:
            weight = None if self.refs.weights is None else columns[-1]
            return reading.summarise(Block(columns[: p + 1], weight), plan, *constants)

        def add_tile(index: Array, sums: list[Array], staged: Rows) -> list[Array]:
            first = jnp.minimum(index * tile, n - tile)  # the last tile overlaps the one before
            parts = jax.tree.map(
                lambda a: _load(a.at[:, pl.ds(first * self._width(a), tile * self._width(a))]),
                self.refs,
                is_leaf=_is_ref,
            )
            for buffer, part in zip(_present(staged), _present(parts), strict=True):
                buffer[:, : part.shape[1]] = part

            def add_row(row: Array, sums: list[Array]) -> list[Array]:
                return list(map(jnp.add, sums, terms(self._row(staged, row))))

            return lax.fori_loop(index * tile - first, np.int32(tile), add_row, sums)

        def run(*buffers: Any) -> Any:
            staged = Rows(*buffers)
            zero = _as_vector(jnp.zeros(KERNEL_THREADS, plan.dtype))
            zeros = [zero] * len(jax.eval_shape(terms, [zero] * (p + len(buffers) - 1)))

            def block(index: Any) -> Any:
                first = jnp.int32(index * tiles_per_block)
                last = jnp.minimum(first + tiles_per_block, tiles)
                return [
                    widened(total) for total in lax.fori_loop(first, last, lambda i, s: add_tile(i, s, staged), zeros)
                ]

            if tiles <= tiles_per_block:
                return block(0)
            nothing = jax.tree.map(_as_vector, list(map(widened, zeros)))
            blocks = np.int32(math.ceil(tiles / tiles_per_block))
            return lax.fori_loop(np.int32(0), blocks, lambda i, total: merge(total, block(i)), nothing)

        # Eight bytes of padding spread the threads over the banks of the shared memory.
        buffers = [
            plgpu.SMEM((KERNEL_THREADS, tile * self._width(a) + 8 // a.dtype.itemsize), a.dtype)
            for a in _present(self.refs)
        ]
        return pl.run_scoped(run, *buffers)

    def _width(self, ref: Any) -> int:
        return ref.shape[1] // self.shape[1]

    def _row(self, refs: Rows, row: Any) -> list[Array]:
        p = self.shape[2]
        return [
            *(_load(refs.X.at[:, row * p + j]) for j in range(p)),
            *(_load(a.at[:, row]) for a in _present(refs)[1:]),
        ]


def per_fit(function: Callable[..., Any], rows: Rows, constants: Any, results: Any) -> Any:
    """Run function(source, constants) with a thread for each fit of a flat batch.

    constants is a pytree of arrays with the batch last, which function sees as vectors and Entries. results is a
    pytree of the shapes and types of the output, whose batch is first.
    """
    fits, n, p = rows.shape
    arrays = [a.reshape(fits, -1) for a in _present(rows)]
    values, structure = jax.tree.flatten(constants)
    shapes, result_structure = jax.tree.flatten(results)
    stored = [jax.ShapeDtypeStruct((math.prod(s.shape),), np.int8 if s.dtype == bool else s.dtype) for s in shapes]

    def body(*refs: Any) -> None:
        # The last group of threads overlaps the one before, and writes the same values again.
        first = jnp.minimum(lax.axis_index("group") * KERNEL_THREADS, fits - KERNEL_THREADS)
        mine = pl.ds(first, KERNEL_THREADS)
        data = [ref.at[mine] for ref in refs[: len(arrays)]]
        source = ThreadRows(Rows(*data), (KERNEL_THREADS, n, p))
        loaded = [
            _load(ref.at[mine]) if ref.ndim == 1 else Entries.of(_load(ref.at[i, mine]) for i in range(ref.shape[0]))
            for ref in refs[len(arrays) : -len(stored)]
        ]
        fields = unsettled(function, source, jax.tree.unflatten(structure, loaded))
        for out, field in zip(
            refs[-len(stored) :], jax.tree.leaves(fields, is_leaf=lambda field: isinstance(field, Entries)), strict=True
        ):
            _store(out, first, list(field.items) if isinstance(field, Entries) else [field])

    outputs = plgpu.kernel(
        body,
        out_type=stored,
        grid=(math.ceil(fits / KERNEL_THREADS),),
        grid_names=("group",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*arrays, *values)
    return jax.tree.unflatten(
        result_structure, [a.reshape(s.shape).astype(s.dtype) for a, s in zip(outputs, shapes, strict=True)]
    )


def _store(out: Any, first_fit: Array, values: list[Any]) -> None:
    """Write each thread's values side by side. They turn in shared memory, so that the writes are contiguous."""

    def converted(value: Any) -> Array:
        value = _as_vector(jnp.broadcast_to(value, (KERNEL_THREADS,)))
        return (jnp.where(value, np.int32(1), np.int32(0)) if value.dtype == bool else value).astype(out.dtype)

    def turn(buffer: Any) -> None:
        for j, value in enumerate(values):
            buffer.reshape(KERNEL_THREADS, len(values)).at[:, j][...] = converted(value)
        for start in range(0, buffer.shape[0], KERNEL_THREADS):
            out[pl.ds(first_fit * len(values) + start, KERNEL_THREADS)] = _load(buffer.at[pl.ds(start, KERNEL_THREADS)])

    if len(values) == 1:
        out[pl.ds(first_fit, KERNEL_THREADS)] = converted(values[0])
    else:
        pl.run_scoped(turn, plgpu.SMEM((KERNEL_THREADS * len(values),), out.dtype))


def _load(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1), optimized=False)


def _as_vector(x: Array) -> Array:
    return plgpu.layout_cast(x, plgpu.Layout.WG_STRIDED((KERNEL_THREADS,), vec_size=1))


def _present(rows: Rows) -> list[Any]:
    return [a for a in rows if a is not None]


def _is_ref(x: Any) -> bool:
    return hasattr(x, "at")
