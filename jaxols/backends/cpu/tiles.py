"""A kernel's loop over the rows, a tile at a time: load them, work out their terms, and add those up."""

import math
from collections.abc import Sequence

from jaxols.backends import graph
from jaxols.backends.cpu import transfer
from jaxols.backends.cpu.arrays import Arrays
from jaxols.backends.cpu.buffers import Buffer
from jaxols.backends.cpu.code import Value
from jaxols.backends.cpu.frame import Frame
from jaxols.backends.cpu.totals import Accumulator
from jaxols.backends.graph import Level, Node
from jaxols.moments.double_word import BLOCK_ROWS

_STRIP_BYTES = 20_000  # of rows as they are loaded, which stay in the first cache
_ROWS_AT_ONCE = 4  # between two calls of the prefetcher
_KEPT_ELEMENTS = 2**18  # of a shared design, whose rows are then prepared once for all its responses


class RowLoop:
    """inputs stand for one row, and by_row holds all the nodes that depend on them.

    If it counts, the one input is the row's number, and nothing is loaded.
    """

    def __init__(
        self,
        arrays: Arrays,
        inputs: Sequence[Node],
        by_row: set[Node],
        accumulators: Sequence[Accumulator],
        counts: bool,
    ) -> None:
        self._counter = inputs[0] if counts else None
        self._arrays, self._code, self._inputs, self._accumulators = arrays, arrays.code, inputs, accumulators
        self._levels = sorted({node.level for node in inputs})
        widest = max(math.prod(node.shape) for node in [*inputs, *(node for a in accumulators for node in a.nodes)])
        is_short = widest < 8 or any(a.is_pair for a in accumulators)
        self._tile = BLOCK_ROWS if is_short else 128 if Level.SHARED in self._levels else 32
        self._kept = _KEPT_ELEMENTS // widest // self._tile * self._tile if len(self._levels) == 2 else 0

        # A tile holds what passes from the shared rows to the varying ones, or from the rows to a blocked sum.
        varying = [node for a in self._at(Level.VARYING) for node in a.nodes]
        self._crossing = [a for a in graph.frontier(varying, lambda node: node.level <= Level.SHARED) if a in by_row]
        blocked = [a for a in accumulators if not self._is_in_registers(a)]
        margin = max((size for a in blocked for size in a.block), default=0)
        self._tiles: dict[Node, Buffer] = {}
        for node in dict.fromkeys([*self._crossing, *(node for a in blocked for node in a.nodes)]):
            level = max(node.level, self._levels[0])
            rows = self._tile + self._kept * (level == Level.SHARED)
            room = rows, *(size + margin for size in node.shape)
            self._tiles[node] = arrays.memory.buffer((rows, *node.shape), node.dtype, level, room)

    def emit(self, frame: Frame, n: Value) -> None:
        code = self._code
        for accumulator in self._accumulators:
            with frame.unless_done(accumulator.level):
                accumulator.clear()
        for first in code.range(0, n, self._tile):
            # Shared rows beyond those that are kept take turns in one last slot.
            count, slot = code.least(n - first, self._tile), code.least(first, self._kept) if self._kept else 0
            tiles = {node: a.part([slot], a.shape) if a.level == Level.SHARED else a for node, a in self._tiles.items()}
            if Level.SHARED in self._levels:
                is_read_again = code.less(self._kept - 1, first) if self._crossing else frame.is_fresh
                with code.when(frame.is_fresh | is_read_again):
                    self._add_tile(frame, Level.SHARED, first, count, tiles)
            if Level.VARYING in self._levels:
                self._add_tile(frame, Level.VARYING, first, count, tiles)
        for accumulator in self._accumulators:
            with frame.unless_done(accumulator.level):
                accumulator.mirror()

    def _add_tile(self, frame: Frame, level: Level, first: Value, count: Value, tiles: dict[Node, Buffer]) -> None:
        code, arrays, inputs = (
            self._code,
            self._arrays,
            [a for a in self._inputs if a.level == level and a is not self._counter],
        )
        row_bytes = 8 * arrays.memory.lanes(level) * max(sum(math.prod(a.shape) for a in inputs), 1)
        strip = min(max(2 ** int(math.log2(_STRIP_BYTES / row_bytes)), 8, arrays.memory.machine.lanes), 64)
        strips = {a: arrays.memory.buffer((strip, *a.shape), a.dtype, level) for a in inputs}
        running = {a: a.begin(a.cells) for a in self._at(level) if self._is_in_registers(a)}
        blocked = [a for a in self._at(level) if a not in running]
        sources = [(frame.source(a), math.prod(a.shape) * a.dtype.itemsize) for a in inputs]
        shares = sum(a.blocks for a in blocked) + self._tile // _ROWS_AT_ONCE
        prefetcher = transfer.Prefetcher(sources, first, self._tile, frame.rows, shares)

        def add_row(in_strip: Value, in_tile: Value) -> None:
            arrays.buffers |= {node: buffer.item(in_strip) for node, buffer in strips.items()}
            if self._counter is not None:
                arrays.buffers[self._counter] = number = arrays.new_buffer(self._counter)
                number.store(code.cast("trunc", first + in_tile, self._counter.dtype))
            if level == Level.VARYING:
                arrays.buffers |= {node: tiles[node].item(in_tile) for node in self._crossing}
            places = [(node, tile.item(in_tile)) for node, tile in tiles.items() if tile.level == level]
            arrays.compute([node for accumulator in running for node in accumulator.nodes], places)
            for accumulator, sums in running.items():
                accumulator.add_row(sums, arrays.read)

        for start in code.range(0, count, strip):
            rows = code.least(count - start, strip)
            for (source, _), buffer in zip(sources, strips.values(), strict=True):
                transfer.load(source, buffer, first + start, rows, arrays.memory.machine.lanes)
            for some in code.range(0, rows, _ROWS_AT_ONCE):
                prefetcher.advance()
                for row in code.range(some, code.least(some + _ROWS_AT_ONCE, rows)):
                    add_row(row, start + row)
        with frame.unless_done(level):
            for accumulator, sums in running.items():
                accumulator.end(sums)
            for accumulator in blocked:
                accumulator.add_tile(tiles, count, prefetcher.advance)
        prefetcher.finish()

    def _at(self, level: Level) -> list[Accumulator]:
        return [accumulator for accumulator in self._accumulators if accumulator.level == level]

    def _is_in_registers(self, accumulator: Accumulator) -> bool:
        """Whether it is added up row by row. That pays even if half the sums spill, unless rows are stored anyway."""
        sums, registers = sum(a.size for a in self._at(accumulator.level)), self._arrays.memory.machine.registers
        reads_shared_rows = accumulator.level > self._levels[0]
        return not accumulator.shape or sums <= (registers - 2 if reads_shared_rows else 2 * registers)
