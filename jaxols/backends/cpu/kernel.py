"""A Pass as one function of LLVM IR, which takes fits a vector at a time from their rows to their results.

    void run(i64 *pointers, i64 *layout, void *scratch, i64 first, i64 stop, i64 phase)

It does the fits from first to stop. Sizes and strides are in the layout, so a kernel serves every shape of one width.

    pointers   the list of chosen fits, or 0 for all; the inputs; the results; the totals
    layout     rows; fits that share their shared inputs; batch axes;
               for each input: row stride, column stride, prefetch distance;
               for each batch axis, from the fastest: size, each input's stride, and the strides of the two batches

The inputs are the arrays of the rows, their samples, and the given arrays. Results and totals are contiguous, over the
whole batch if they vary, and otherwise over the batch of the shared inputs.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxols.backends import graph
from jaxols.backends.cpu import elementwise, transfer, machine
from jaxols.backends.cpu.arrays import Arrays
from jaxols.backends.cpu.buffers import Buffer, Machine, Memory, row_major
from jaxols.backends.cpu.code import INDEX, Code, Index, Value, Variable
from jaxols.backends.cpu.totals import Accumulator
from jaxols.backends.graph import Level, Node
from jaxols.core.passes import Pass, map_reductions
from jaxols.core.rows import Rows
from jaxols.moments.double_word import BLOCK_ROWS

_UNROLLED = 10  # elements of an array
_ROWS_AT_ONCE = 4  # between two calls of the prefetcher
_KEPT_ELEMENTS = 2**18  # of a shared design, which is prepared once for all its responses


class Phase(enum.IntEnum):
    """A long fit is cut into blocks, whose totals are merged between two calls."""

    WHOLE = 0
    SUM = 1  # write the totals, and no results
    FINISH = 2  # read the totals, and no rows


class Operand(NamedTuple):
    """One fit's array, or one row of it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    level: Level


class Masked(NamedTuple):
    """A NumPy masked array, in its two parts."""

    data: Any
    mask: Any


class Signature(NamedTuple):
    """All that a kernel is compiled for."""

    reading: Pass
    plan: Any
    structure: Any  # of (rows, given)
    operands: tuple[Operand, ...]
    machine: Machine


class Kernel(NamedTuple):
    text: str
    scratch_bytes: int
    results: Any  # a pytree of nodes
    totals: Any  # the terms of the pass, with nodes for its totals
    terms: Any


def emit(signature: Signature) -> Kernel:
    return _Emitter(signature).kernel()


class _Emitter:
    def __init__(self, signature: Signature) -> None:
        arguments = "ptr %pointers, ptr %layout, ptr noalias %scratch, i64 %first, i64 %stop, i64 %phase"
        self.code = Code(f"internal void @fits({arguments}) noinline #0")
        self.arguments, self.machine = arguments, signature.machine
        self.memory = Memory(self.code, "%scratch", signature.machine)
        self.arrays = Arrays(self.memory)
        self.levels = sorted({operand.level for operand in signature.operands})
        self._trace(signature)

    def _trace(self, signature: Signature) -> None:
        (prepare, terms, finish), plan = signature.reading, signature.plan
        nodes = [graph.given(shape, _loaded_type(dtype), level) for shape, dtype, level in signature.operands]
        row, given = jax.tree.unflatten(signature.structure, nodes)
        sample = jax.tree.map(lambda a: graph.given((3, *a.shape), a.dtype, a.level), row)
        self.row_inputs: list[Node] = jax.tree.leaves(row)
        self.inputs: list[Node] = jax.tree.leaves((row, sample, given))
        types = [operand.dtype for operand in signature.operands]

        def trace(function: Callable, *arguments: Any) -> Any:
            return graph.trace(function, *arguments, routines=elementwise.ROUTINES)

        constants = trace(lambda sample, given: prepare(plan, _as_numbers(sample, types), given), sample, given)
        self.terms = trace(lambda row, constants: terms(plan, _as_numbers(row, types), constants), row, constants)
        accumulators = map_reductions(lambda term: Accumulator(self.arrays, term), self.terms)
        self.accumulators: list[Accumulator] = jax.tree.leaves(accumulators)
        self.totals = jax.tree.map(lambda accumulator: accumulator.total, accumulators)
        results = trace(lambda *arguments: finish(plan, *arguments), self.totals, constants, given)
        # Single numbers are cheap to repeat, so only arrays are ever shared by the results.
        self.results = jax.tree.map(
            lambda a: graph.copy(a, level) if a.level < (level := self.levels[0 if a.shape else -1]) else a, results
        )

    def kernel(self) -> Kernel:
        code, stop = self.code, self._argument("stop")
        position = Variable(self._argument("first"))
        with code.repeat(position, stop) as first:
            self._locate(first, stop)
            self._fit()
            position.set(first + self.count)

        outer = Code(f"void @run({self.arguments}) #0", code.others)
        restore = machine.flush_subnormals(outer, self.machine)
        outer.write(f"call void @fits({self.arguments})")
        restore()
        text = "\n".join([code.text(), outer.text(), *code.others.values()])
        return Kernel(text, self.memory.size, self.results, self.totals, self.terms)

    def _locate(self, first: Value, stop: Value) -> None:
        """Choose the next fits, and find their inputs. Lanes beyond their count repeat one of them, to its last store."""
        code, lanes, inputs = self.code, self.memory.lanes(self.levels[-1]), len(self.inputs)
        self.count = code.least(stop - first, lanes)
        fits, chosen = Variable(code.least(code.lane_numbers(lanes) + first, stop - 1)), self._pointer(0)
        with code.unless(code.equal(chosen, 0)):
            addresses = fits.get() * INDEX.itemsize + chosen
            fits.set(code.vector([code.load(code.as_pointer(code.lane(addresses, i))) for i in range(lanes)]))
        design = code.constant(0)
        if Level.SHARED in self.levels:
            design = code.lane(fits.get(), 0) // self._layout(1)
            shares = code.less(fits.get(), (design + 1) * self._layout(1))
            self.count = code.least(self.count, sum(code.select(code.lane(shares, i), 1, 0) for i in range(lanes)))
            fits.set(code.select(shares, fits.get(), code.lane(fits.get(), 0)))
        self.is_fresh = code.binary("xor", code.equal(code.load("%scratch"), design), 1)
        code.store(design, "%scratch")

        starts = [*map(self._pointer, range(1, 1 + inputs)), 0, 0]
        offsets, axes = [Variable(code.constant(start, INDEX, lanes)) for start in starts], self._layout(2)
        for axis in code.range(0, axes):
            record, index = axis * (inputs + 3) + (3 + 3 * inputs), Variable(fits.get())
            with code.when(code.less(axis + 1, axes)):
                fits.set(fits.get() // self._layout(record))
                index.set(index.get() - fits.get() * self._layout(record))
            for i, offset in enumerate(offsets):
                offset.set(offset.get() + index.get() * self._layout(record + (1 + i)))
        *self.addresses, own, shared = (offset.get() for offset in offsets)
        self.places = {Level.VARYING: own, Level.SHARED: shared}

    def _fit(self) -> None:
        code, phase, results = self.code, self._argument("phase"), jax.tree.leaves(self.results)
        terms = [node for accumulator in self.accumulators for node in accumulator.nodes]
        needed, by_row = graph.ancestors([*terms, *results]), set(self.row_inputs)
        for node in needed:
            if not by_row.isdisjoint(node.inputs):
                by_row.add(node)
        constants = _frontier(terms, lambda node: node not in by_row)
        for level in self._each_level():
            for node in self.inputs[len(self.row_inputs) :]:
                if node.level == level and node in needed:
                    self.arrays.buffers[node] = self.memory.buffer(node.shape, node.dtype, level)
                    self._load(node, self.arrays.buffers[node], 0, (*node.shape, 1)[0])
            self.arrays.compute(_frontier(constants, lambda node, level=level: node.level <= level))  # type: ignore[misc]

        with code.when(code.less(BLOCK_ROWS, self._layout(0))):
            for node in self.inputs[len(self.row_inputs) : 2 * len(self.row_inputs)]:
                if node in needed:
                    transfer.prefetch_next(self._source(node), 3)

        totals = list(enumerate(jax.tree.leaves(self.totals), 1 + len(self.inputs) + len(results)))
        if totals:
            with code.unless(code.equal(phase, Phase.FINISH.value)):
                self._sum(terms, by_row)
            with code.unless(code.equal(phase, Phase.WHOLE.value)):
                for level in self._each_level():
                    for own, outside in self._outside(totals, level):
                        with code.when(code.equal(phase, Phase.SUM.value)):
                            self.arrays.copy(own, outside)
                        with code.unless(code.equal(phase, Phase.SUM.value)):
                            self.arrays.copy(outside, own)

        with code.unless(code.equal(phase, Phase.SUM.value)):
            for level in self._each_level():
                self._finish(results, level)

    def _finish(self, results: Sequence[Node], level: Level) -> None:
        """Compute the results of this level, and what the next reads of it, and write them out."""
        numbered = [(i, a) for i, a in enumerate(results, 1 + len(self.inputs)) if a.level == level]
        places = [(node, self.arrays.new_buffer(node)) for _, node in numbered]
        self.arrays.compute(_frontier(results, lambda node: node.level <= level), places)
        short = []
        for (number, node), (_, buffer) in zip(numbered, places, strict=True):
            if math.prod(node.shape) >= buffer.lanes > 1:
                transfer.store(buffer, self._address(number, node, self.places[level]))
            else:
                short.append((number, self.arrays.held(buffer)))
        for inside, outside in self._outside(short, level):
            self.arrays.copy(inside, outside)

    def _each_level(self) -> Iterator[Level]:
        """What is shared is done only for the first fits that share it."""
        for level in sorted({Level.SHARED, *self.levels}):
            self.arrays.unroll, self.arrays.lasting = _UNROLLED, level == Level.SHARED
            with self.code.when(self.is_fresh) if level == Level.SHARED else contextlib.nullcontext():
                yield level

    def _outside(self, numbered: Iterable[tuple[int, Node]], level: Level) -> Iterator[tuple[Buffer, Buffer]]:
        """For each fit in turn, the arrays of this level, each with its place in the array of that number."""
        code, own = self.code, [(number, node) for number, node in numbered if node.level == level]
        places = code.allocate(f"[{self.places[level].lanes} x i64]")
        code.store(self.places[level], places)
        for lane in code.range(0, self.memory.lanes(level) if own else 0):
            place = code.load(code.at(places, lane, INDEX.itemsize))
            for number, node in own:
                pointer = code.as_pointer(self._address(number, node, place))
                outside = Buffer(code, pointer, node.shape, row_major(node.shape), node.dtype, 1)
                yield self.arrays.buffers[node].of_lane(lane), outside

    def _address(self, number: int, node: Node, place: Value) -> Value:
        return self._pointer(number) + place * (math.prod(node.shape) * node.dtype.itemsize)

    def _sum(self, terms: Sequence[Node], by_row: set[Node]) -> None:
        code, n = self.code, self._layout(0)
        widest = max(math.prod(node.shape) for node in [*self.row_inputs, *terms])
        shares = Level.SHARED in self.levels
        self.tile = tile = (
            BLOCK_ROWS if any(a.is_pair for a in self.accumulators) or widest < 8 else 128 if shares else 32
        )
        kept = _KEPT_ELEMENTS // widest // tile * tile if len(self.levels) == 2 else 0
        blocked = [a for a in self.accumulators if not self._in_registers(a)]
        margin = max((size for a in blocked for size in a.block), default=0)

        # These pass from a loop over the rows to a blocked sum, or from the shared rows to the varying ones.
        varying = [node for a in self.accumulators if a.level == Level.VARYING for node in a.nodes]
        crossing = [a for a in _frontier(varying, lambda node: node.level <= Level.SHARED) if a in by_row]
        tiles = {}
        for node in dict.fromkeys([*crossing, *(node for a in blocked for node in a.nodes)]):
            level = max(node.level, Level.SHARED)
            shape = (tile + kept * (level == Level.SHARED), *node.shape)
            tiles[node] = self.memory.buffer(shape, node.dtype, level, (shape[0], *(a + margin for a in node.shape)))

        for level in self._each_level():
            for accumulator in self._accumulators(level):
                accumulator.clear()
        for first in code.range(0, n, tile):
            count, slot = code.least(n - first, tile), code.least(first, kept) if kept else 0
            own = {node: a.part([slot], a.shape) if a.level == Level.SHARED else a for node, a in tiles.items()}
            if shares:
                with code.when(self.is_fresh | code.less(kept - 1, first)):
                    self._tile(Level.SHARED, first, count, own, [])
            if Level.VARYING in self.levels:
                self._tile(Level.VARYING, first, count, own, crossing)
        for level in self._each_level():
            for accumulator in self._accumulators(level):
                accumulator.mirror()

    def _tile(self, level: Level, first: Value, count: Value, tiles: dict[Node, Buffer], crossing: list[Node]) -> None:
        """Read a tile in strips that stay in the first cache, work out its terms, and add them up."""
        code, arrays, inputs = self.code, self.arrays, [a for a in self.row_inputs if a.level == level]
        arrays.unroll, arrays.lasting = _UNROLLED, False
        row_bytes = sum(math.prod(a.shape) for a in inputs) * 8 * self.memory.lanes(level)
        strip = min(max(2 ** int(math.log2(20_000 / max(row_bytes, 1))), 8), 64)
        strips = {a: self.memory.buffer((strip, *a.shape), a.dtype, level) for a in inputs}
        running = {a: a.begin(a.cells) for a in self._accumulators(level) if self._in_registers(a)}
        blocked = [a for a in self._accumulators(level) if a not in running]
        sources = [(self._source(a), math.prod(a.shape) * a.dtype.itemsize) for a in inputs]
        shares = sum(a.blocks for a in blocked) + self.tile // _ROWS_AT_ONCE
        prefetcher = transfer.Prefetcher(sources, first, self.tile, self._layout(0), shares)
        for start in code.range(0, count, strip):
            rows = code.least(count - start, strip)
            for node, buffer in strips.items():
                self._load(node, buffer, first + start, rows)
            for row in self._rows(rows, prefetcher):
                arrays.buffers |= {node: buffer.item(row) for node, buffer in strips.items()}
                arrays.buffers |= {node: tiles[node].item(start + row) for node in crossing}
                places = [(node, a.item(start + row)) for node, a in tiles.items() if a.level == level]
                arrays.compute([node for accumulator in running for node in accumulator.nodes], places)
                for accumulator, sums in running.items():
                    accumulator.add_row(sums, arrays.read)
        with code.when(self.is_fresh) if level == Level.SHARED else contextlib.nullcontext():
            for accumulator in self._accumulators(level):
                if accumulator in running:
                    accumulator.end(running[accumulator])
                else:
                    accumulator.add_tile(tiles, count, prefetcher.advance)
        prefetcher.finish()

    def _rows(self, count: Value, prefetcher: transfer.Prefetcher) -> Iterator[Value]:
        for first in self.code.range(0, count, _ROWS_AT_ONCE):
            prefetcher.advance()
            yield from self.code.range(first, self.code.least(first + _ROWS_AT_ONCE, count))

    def _accumulators(self, level: Level) -> list[Accumulator]:
        return [accumulator for accumulator in self.accumulators if accumulator.level == level]

    def _in_registers(self, accumulator: Accumulator) -> bool:
        """Whether it is added up row by row. That pays even if a few sums spill, unless the blocks need no copying."""
        sums = sum(a.size for a in self._accumulators(accumulator.level))
        reads_shared_rows = accumulator.level > self.levels[0]
        return not accumulator.shape or sums <= (
            self.machine.registers - 2 if reads_shared_rows else 2 * self.machine.registers
        )

    def _load(self, node: Node, target: Buffer, first_row: Index, rows: Index) -> None:
        transfer.load(self._source(node), target, first_row, rows, self.machine.lanes)

    def _source(self, node: Node) -> transfer.Source:
        number = self.inputs.index(node)
        addresses = self.addresses[number] if node.level == Level.VARYING else self.code.lane(self.addresses[number], 0)
        return transfer.Source(addresses, *(self._layout(3 + 3 * number + i) for i in range(3)))

    def _argument(self, name: str) -> Value:
        return Value(self.code, f"%{name}", INDEX)

    def _layout(self, position: Index) -> Value:
        return self.code.load(self.code.at("%layout", position, INDEX.itemsize))

    def _pointer(self, position: int) -> Value:
        return self.code.load(self.code.at("%pointers", position, INDEX.itemsize))


def _frontier(nodes: Iterable[Node], is_early: Callable[[Node], bool]) -> list[Node]:
    """The early nodes that these are, or that their later ancestors read."""

    def stops(node: Node) -> bool:
        return is_early(node) and node.op not in ("view", "copy")  # a part of a concatenation must stay with it

    nodes = list(nodes)
    read = itertools.chain(nodes, (a for node in graph.ancestors(nodes, stops) for a in node.inputs))
    return list(dict.fromkeys(node for node in read if stops(node) and node.level > Level.FIXED))


def _loaded_type(dtype: np.dtype) -> np.dtype:
    """LLVM would call a library for bfloat16, so that is read as its bits."""
    return np.dtype(np.uint16) if dtype == jnp.bfloat16 else dtype


def _as_numbers(rows: Rows | None, types: Sequence[np.dtype]) -> Rows | None:
    """With half precision widened, and NaN for what is masked."""
    arrays, structure = jax.tree.flatten(rows)

    def widened(a: Any, dtype: np.dtype) -> Any:
        if dtype == jnp.bfloat16:
            return lax.bitcast_convert_type(a.astype(np.uint32) << 16, np.float32)
        return a.astype(np.float32) if dtype == np.float16 else a

    def filled(a: Any) -> Any:
        return jnp.where(a.mask, np.nan, a.data.astype(np.float64)) if isinstance(a, Masked) else a

    rows = jax.tree.unflatten(structure, map(widened, arrays, types))
    return jax.tree.map(filled, rows, is_leaf=lambda a: isinstance(a, Masked))
