"""The reductions of a pass over the rows: what BLAS is to XLA.

The rows come in tiles. A block of totals stays in registers for a whole tile, and is then added to those in memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.backends import graph
from jaxols.backends.cpu import elementwise
from jaxols.backends.cpu.arrays import Arrays
from jaxols.backends.cpu.buffers import UNROLLED, Buffer, Cell, Span
from jaxols.backends.cpu.code import Index, Value, Variable
from jaxols.backends.cpu.elementwise import fused_multiply_add
from jaxols.backends.graph import Body, Level, Node
from jaxols.core.pair import Pair
from jaxols.core.passes import Greatest, Products, Reduction, merge

TermReader = Callable[[Node, Cell], Value]
"""Gives an element of a term in the current row."""

Running = dict[Cell, list[Variable]]


class Accumulator:
    """One reduction. Its factors are one array or two, and each is a list of nodes: two for a Pair, else one."""

    def __init__(self, arrays: Arrays, term: Reduction, lowest: Level) -> None:
        self._arrays, self._code = arrays, arrays.code
        operands = [term.left, term.right] if isinstance(term, Products) else [term.value]
        self.factors: list[list[Node]] = [jax.tree.leaves(operand) for operand in operands]
        self.nodes = [node for factor in self.factors for node in factor]
        self.level = max(lowest, *(node.level for node in self.nodes))
        self.shape = tuple(size for factor in self.factors for size in factor[0].shape)
        self.is_pair, self._dtype = isinstance(operands[0], Pair), self.nodes[0].dtype
        self._is_symmetric = isinstance(term, Products) and term.symmetric
        self._start = -np.inf if isinstance(term, Greatest) else 0
        is_long = self.level == Level.SHARED and self.shape and self.shape[-1] >= arrays.memory.machine.lanes
        self._lanes = arrays.memory.machine.lanes if is_long else 1  # of a Span along the last axis
        self.block = self._best_block()

        room = [size + step for size, step in zip(self.shape, self.block, strict=True)]
        self.buffers = [arrays.memory.buffer(self.shape, self._dtype, self.level, room) for _ in self.factors[0]]
        self.total = jax.tree.unflatten(jax.tree.structure(operands[0]), list(map(arrays.held, self.buffers)))
        self._step = _body(_compensated if self.is_pair else _plain(term), self.total, *operands)
        self._merge = _body(lambda a, b: merge(term, a, b), self.total, self.total)

    @property
    def cells(self) -> list[Cell]:
        """All that need a sum of their own."""
        return [cell for cell in np.ndindex(self.shape) if not self._is_symmetric or cell[0] >= cell[1]]

    @property
    def size(self) -> int:
        """How many numbers it adds up."""
        cells = math.comb(self.shape[0] + 1, 2) if self._is_symmetric else math.prod(self.shape)
        return cells * len(self.buffers)

    @property
    def blocks(self) -> int:
        return self._count_blocks(*(1, 1, *self.block)[-2:])

    def clear(self) -> None:
        start = graph.view(graph.constant(self._start, self._dtype), self.shape, [])
        self._arrays.compute([], [(start, buffer) for buffer in self.buffers])

    def begin(self, cells: Sequence[Cell]) -> Running:
        lanes = max([self.buffers[0].lanes, *(i.lanes for cell in cells[:1] for i in cell if isinstance(i, Span))])
        start = self._code.constant(self._start, self._dtype, lanes)
        return {cell: [Variable(start) for _ in self.buffers] for cell in cells}

    def add_row(self, running: Running, read: TermReader) -> None:
        split, known = len(self.factors[0][0].shape), {}
        for cell, variables in running.items():
            values = [variable.get() for variable in variables]
            for factor, own in zip(self.factors, (cell[:split], cell[split:]), strict=False):
                for node in factor:
                    if (node, own) not in known:
                        known[node, own] = read(node, own)
                    values.append(known[node, own])
            for variable, value in zip(variables, elementwise.call(self._code, self._step, *values), strict=True):
                variable.set(value)

    def end(self, running: Running) -> None:
        for cell, variables in running.items():
            values = [*(buffer.load(*cell) for buffer in self.buffers), *(variable.get() for variable in variables)]
            for buffer, value in zip(self.buffers, elementwise.call(self._code, self._merge, *values), strict=True):
                buffer.store(value, *cell)

    def add_tile(self, tiles: dict[Node, Buffer], rows: Index, before_block: Callable[[], None]) -> None:
        """Each tile holds a term for each row, with room for whole blocks."""

        def add_block(corner: Sequence[Index], is_diagonal: bool = False) -> None:
            before_block()
            steps = [range(0, size, self._lanes if i == len(corner) - 1 else 1) for i, size in enumerate(self.block)]
            offsets = [cell for cell in itertools.product(*steps) if not is_diagonal or cell[0] >= cell[1]]
            indices = [{i: first + i for i in own} for first, own in zip(corner, steps, strict=True)]
            if self._lanes > 1:
                indices[-1] = {i: Span(first, self._lanes) for i, first in indices[-1].items()}
            running = self.begin([tuple(own[i] for own, i in zip(indices, cell, strict=True)) for cell in offsets])
            for row in self._code.range(0, rows):
                items = {node: tiles[node].item(row) for node in set(self.nodes)}
                self.add_row(running, lambda node, cell, items=items: items[node].load(*cell))  # type: ignore[misc]
            self.end(running)

        if not self.shape:
            return add_block([])
        for column in self._code.range(0, self.shape[-1], self.block[-1]):
            if len(self.shape) == 1:
                add_block([column])
                continue
            first = column if self._is_symmetric else 0
            if self._is_symmetric and self._lanes == 1:
                add_block([column, column], is_diagonal=True)
                first = column + self.block[0]
            for row in self._code.range(first, self.shape[0], self.block[0]):
                add_block([row, column])
        return None

    def mirror(self) -> None:
        """Fill the upper triangle of a symmetric total."""
        if not self._is_symmetric:
            return
        k = self.shape[0]
        unroll = k if k * k <= UNROLLED else 1
        for i in self._code.range(1, k, unroll=unroll):
            for j in self._code.range(0, i, unroll=unroll):
                for buffer in self.buffers:
                    buffer.store(buffer.load(i, j), j, i)

    def _count_blocks(self, rows: int, columns: int) -> int:
        height, width = (1, 1, *self.shape)[-2:]
        return sum(math.ceil((height - first * self._is_symmetric) / rows) for first in range(0, width, columns))

    def _best_block(self) -> tuple[int, ...]:
        """The shape of the block that fits the registers and takes the fewest cycles, its padding included."""
        words, registers, lanes = len(self.factors[0]), self._arrays.memory.machine.registers, self._lanes
        height, width = (1, 1, *self.shape)[-2:]
        operations = 1 if words == 1 else 6

        def cycles(block: tuple[int, int]) -> float:
            rows, vectors = block
            blocks = self._count_blocks(rows, vectors * lanes)
            diagonal = math.ceil(width / rows) * rows * (rows - 1) / 2 if self._is_symmetric and lanes == 1 else 0
            # Fewer than 8 operations wait for each other, and loads from the second cache are not quite free.
            return blocks * (max(operations * rows * vectors, 8) + words * (rows + vectors) / 2) - operations * diagonal

        candidates = [
            (rows, vectors)
            for rows in range(1, min(height, 12) + 1)
            for vectors in range(1, min(math.ceil(width / lanes), 16) + 1)
            if words * (rows * vectors + (vectors if rows > 1 else 1) + 1) + 4 * (words - 1) <= registers
            and (rows == vectors or lanes > 1 or not self._is_symmetric)
        ]
        rows, vectors = min(candidates or [(1, 1)], key=cycles)
        return (rows, vectors * lanes)[2 - len(self.shape) :]


def _body(function: Callable[..., Any], *models: Any) -> Body:
    arguments = jax.tree.map(lambda node: graph.given((), node.dtype, Level.SHARED), models)
    returns = graph.trace(function, *arguments, routines=elementwise.ROUTINES)
    return Body(jax.tree.leaves(arguments), jax.tree.leaves(returns))


def _plain(term: Reduction) -> Callable[..., Any]:
    if isinstance(term, Products):
        return lambda total, a, b: fused_multiply_add(a, b, total)
    if isinstance(term, Greatest):
        return lambda total, value: jnp.where(value > total, value, total)  # one instruction, as it ignores NaN
    return lambda total, value: total + value


def _compensated(total: Pair, a: Pair, b: Pair) -> Pair:
    """One step of Dot2 (Ogita, Rump and Oishi, 2005). The low word is left to grow until the tile ends.

    It is `two_sum` of the total and the rounded product, with the product's own error taken in by the same step.
    """
    leading = total.hi + a.hi * b.hi
    added = leading - total.hi
    rest = fused_multiply_add(a.hi, b.lo, fused_multiply_add(a.lo, b.hi, fused_multiply_add(a.hi, b.hi, -added)))
    return Pair(leading, total.lo + ((total.hi - (leading - added)) + rest))
