"""A Pallas kernel for NVIDIA GPUs, on which XLA reads few columns several times over.

A thread holds one fit: it reads the rows once, and keeps the sums and the small matrices in its registers. The
arithmetic is the ordinary code, unrolled, and sees vectors of 128 fits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxols.backends import chunks, graph, unroll
from jaxols.backends.graph import Level, Node
from jaxols.backends.selection import GPU_THREADS
from jaxols.backends.sums import Summer
from jaxols.backends.unroll import Entries
from jaxols.core.pair import Pair, rounded
from jaxols.core.passes import Pass, map_reductions, of_one_row, sample_rows
from jaxols.core.rows import Plan, Rows

_TILE_BYTES = 640  # for each thread; measured best on an H100
_FITS_THAT_FILL_A_GPU = 2**14


def run(reading: Pass, plan: Plan, rows: Rows) -> Any:
    """A pass of plain sums that is given nothing, over a flat batch. Few long fits get a thread for each block."""
    fits, n, _ = rows.shape
    if fits >= _FITS_THAT_FILL_A_GPU or n <= plan.block_rows:
        return _whole_fits(reading, plan, rows)
    sample = jax.tree.map(lambda a: jnp.stack([a[:, i] for i in sample_rows(n)], 1), rows)
    constants = jax.vmap(lambda sample: reading.prepare(plan, sample, None))(sample)
    blocks = chunks.block_count(n, plan.block_rows)
    done = n // blocks * blocks
    in_blocks = jax.tree.map(lambda a: a[:, :done].reshape(fits * blocks, -1, *a.shape[2:]), rows)
    totals = _totals(reading, plan, in_blocks, jax.tree.map(lambda a: jnp.repeat(a, blocks, 0), constants))

    def finish(totals: Any, rest: Rows, constants: Any) -> Any:
        summer = Summer(lambda row: reading.terms(plan, row, constants), rest, plan.block_rows)
        totals = summer.of_blocks(totals)
        if done < n:
            totals = summer.merged(totals, summer.of_rows(rest, chunks.chunk_elements("gpu")))
        return reading.finish(plan, summer.finished(totals), constants, None)

    totals = jax.tree.map(lambda a: a.reshape(fits, blocks, *a.shape[1:]), totals)
    return jax.vmap(finish)(totals, jax.tree.map(lambda a: a[:, done:], rows), constants)


def _whole_fits(reading: Pass, plan: Plan, rows: Rows) -> Any:
    sample = jax.tree.map(lambda a: graph.given((3, *a.shape[2:]), a.dtype, Level.VARYING), rows)
    constants = _trace(lambda sample: reading.prepare(plan, sample, None), sample)
    sums = _Sums(reading, plan, rows, constants)
    results = _trace(lambda totals, constants: reading.finish(plan, totals, constants, None), sums.totals, constants)

    def body(refs: Sequence[Any], _: Sequence[Entries]) -> dict[Node, Entries]:
        picked = [_row(refs, sums.row, i) for i in sample_rows(rows.shape[1])]
        known = dict(zip(jax.tree.leaves(sample), map(np.stack, zip(*picked, strict=True)), strict=True))
        unroll.evaluate(jax.tree.leaves(constants), known)
        return known | sums.over(refs, known)

    return _per_thread(body, rows, [], results)


def _totals(reading: Pass, plan: Plan, rows: Rows, constants: Any) -> Any:
    nodes = jax.tree.map(lambda a: graph.given(a.shape[1:], a.dtype, Level.VARYING), constants)
    sums = _Sums(reading, plan, rows, nodes)

    def body(refs: Sequence[Any], values: Sequence[Entries]) -> dict[Node, Entries]:
        return sums.over(refs, dict(zip(jax.tree.leaves(nodes), values, strict=True)))

    return _per_thread(body, rows, jax.tree.leaves(constants), sums.totals)


class _Sums:
    """A thread's loop over its rows: from global memory, through tiles in shared memory."""

    def __init__(self, reading: Pass, plan: Plan, rows: Rows, constants: Any) -> None:
        row = jax.tree.map(lambda a: graph.given(a.shape[2:], a.dtype, Level.VARYING), rows)
        terms = _trace(lambda row, constants: reading.terms(plan, row, constants), row, constants)
        values = _trace(functools.partial(map_reductions, of_one_row), terms)
        self.row: list[Node] = jax.tree.leaves(row)
        self.totals = jax.tree.map(lambda a: graph.given(a.shape, a.dtype, Level.VARYING), values)
        self._values: list[Node] = jax.tree.leaves(values)
        self._is_symmetric = jax.tree.leaves(map_reductions(lambda term: getattr(term, "symmetric", False), terms))
        self._n, self._block_rows = rows.shape[1], plan.block_rows

    def over(self, refs: Sequence[Any], known: dict[Node, Entries]) -> dict[Node, Entries]:
        n, widths = self._n, [math.prod(node.shape) for node in self.row]
        # A power of two, so that blocks are whole tiles.
        tile = 2 ** int(math.log2(min(_TILE_BYTES // (sum(widths) * self.row[0].dtype.itemsize), n, 32)))
        tiles, tiles_per_block = math.ceil(n / tile), self._block_rows // tile
        cells = [
            (i, cell)
            for i, node in enumerate(self._values)
            for cell in np.ndindex(node.shape)
            if not self._is_symmetric[i] or cell[0] <= cell[1]
        ]

        def add_tile(index: Array, sums: list[Array], staged: Sequence[Any]) -> list[Array]:
            first = jnp.minimum(index * tile, n - tile)  # the last tile overlaps the one before
            parts = [_load(a.at[:, pl.ds(first * width, tile * width)]) for a, width in zip(refs, widths, strict=True)]
            for buffer, part in zip(staged, parts, strict=True):
                buffer[:, : part.shape[1]] = part

            def add_row(row: Array, sums: list[Array]) -> list[Array]:
                values = unroll.evaluate(
                    self._values, known | dict(zip(self.row, _row(staged, self.row, row), strict=True))
                )
                return [total + values[i][cell] for total, (i, cell) in zip(sums, cells, strict=True)]

            return lax.fori_loop(index * tile - first, np.int32(tile), add_row, sums)

        def add_all(*staged: Any) -> list[Array]:
            zeros = [_as_vector(jnp.zeros(GPU_THREADS, self._values[i].dtype)) for i, _ in cells]

            def block(index: Any) -> list[Array]:
                first = jnp.int32(index * tiles_per_block)
                last = jnp.minimum(first + tiles_per_block, tiles)
                return lax.fori_loop(first, last, lambda i, sums: add_tile(i, sums, staged), zeros)

            if tiles <= tiles_per_block:
                return block(0)
            nothing = [Pair(zero, zero) if zero.dtype.kind == "f" else zero for zero in zeros]
            blocks = np.int32(math.ceil(tiles / tiles_per_block))
            merged = lax.fori_loop(
                np.int32(0), blocks, lambda i, totals: [a + b for a, b in zip(totals, block(i), strict=True)], nothing
            )
            return list(map(rounded, merged))

        # Eight bytes of padding spread the threads over the banks of the shared memory.
        buffers = [
            plgpu.SMEM((GPU_THREADS, tile * width + 8 // a.dtype.itemsize), a.dtype)
            for a, width in zip(refs, widths, strict=True)
        ]
        sums = dict(zip(cells, pl.run_scoped(add_all, *buffers), strict=True))
        return {
            node: unroll.entries(
                (sums[i, cell if (i, cell) in sums else cell[::-1]] for cell in np.ndindex(node.shape)), node.shape
            )
            for i, node in enumerate(jax.tree.leaves(self.totals))
        }


def _per_thread(
    body: Callable[[Sequence[Any], Sequence[Entries]], dict[Node, Entries]],
    rows: Rows,
    constants: Sequence[Array],
    results: Any,
) -> Any:
    """Run body(rows, constants) with a thread for each fit, and evaluate a pytree of nodes from what it returns."""
    fits = len(rows.y)
    arrays = [a.reshape(fits, -1) for a in jax.tree.leaves(rows)]
    nodes, structure = jax.tree.flatten(results)
    stored = [
        jax.ShapeDtypeStruct((fits * math.prod(a.shape),), np.int8 if a.dtype == bool else a.dtype) for a in nodes
    ]

    def kernel(*refs: Any) -> None:
        # The last group of threads overlaps the one before, and writes the same values again.
        first = jnp.minimum(lax.axis_index("group") * GPU_THREADS, fits - GPU_THREADS)
        mine = pl.ds(first, GPU_THREADS)
        values = [
            unroll.entries((_load(ref.at[i, mine]) for i in range(ref.shape[0])), a.shape[1:])
            for ref, a in zip(refs[len(arrays) :], constants, strict=False)
        ]
        known = body([ref.at[mine] for ref in refs[: len(arrays)]], values)
        for out, result in zip(refs[-len(stored) :], unroll.evaluate(nodes, known), strict=True):
            _store(out, first, list(result.flat))

    outputs = plgpu.kernel(
        kernel,
        out_type=stored,
        grid=(math.ceil(fits / GPU_THREADS),),
        grid_names=("group",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*arrays, *(a.reshape(fits, -1).T for a in constants))
    return jax.tree.unflatten(
        structure, [a.reshape(fits, *node.shape).astype(node.dtype) for a, node in zip(outputs, nodes, strict=True)]
    )


def _trace(function: Callable[..., Any], *arguments: Any) -> Any:
    return graph.trace(function, *arguments, routines=unroll.ROUTINES)


def _row(refs: Sequence[Any], nodes: Sequence[Node], row: Any) -> list[Entries]:
    """refs are (threads, rows * width)."""
    widths = [math.prod(node.shape) for node in nodes]
    return [
        unroll.entries((_load(ref.at[:, row * width + j]) for j in range(width)), node.shape)
        for ref, node, width in zip(refs, nodes, widths, strict=True)
    ]


def _store(out: Any, first_fit: Array, values: list[Any]) -> None:
    """Write each thread's values side by side. They turn in shared memory, so that the writes are contiguous."""

    def converted(value: Any) -> Array:
        value = _as_vector(jnp.broadcast_to(value, (GPU_THREADS,)))
        return (jnp.where(value, np.int32(1), np.int32(0)) if value.dtype == bool else value).astype(out.dtype)

    def turn(buffer: Any) -> None:
        for j, value in enumerate(values):
            buffer.reshape(GPU_THREADS, len(values)).at[:, j][...] = converted(value)
        for start in range(0, buffer.shape[0], GPU_THREADS):
            out[pl.ds(first_fit * len(values) + start, GPU_THREADS)] = _load(buffer.at[pl.ds(start, GPU_THREADS)])

    if len(values) == 1:
        out[pl.ds(first_fit, GPU_THREADS)] = converted(values[0])
    else:
        pl.run_scoped(turn, plgpu.SMEM((GPU_THREADS * len(values),), out.dtype))


def _load(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1), optimized=False)


def _as_vector(x: Array) -> Array:
    return plgpu.layout_cast(x, plgpu.Layout.WG_STRIDED((GPU_THREADS,), vec_size=1))
