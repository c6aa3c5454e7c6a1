"""What LAPACK is to XLA: the triangular factorisation, and the packing of triangles."""

import numpy as np

from jaxols.backends import graph
from jaxols.backends.cpu.buffers import UNROLLED, Buffer, Span
from jaxols.backends.cpu.code import BOOL, INDEX, Index, Variable
from jaxols.backends.cpu.loops import fill
from jaxols.backends.cpu.reader import Reader
from jaxols.backends.graph import Level, Node

_BLOCKED_FROM = 16  # coefficients
_BLOCKS = {32: (8, 3), 16: (6, 2), 8: (6, 1)}  # rows and vectors, for so many registers


def factor(reader: Reader, gram: Node) -> tuple[Buffer, Buffer]:
    """`cholesky.plain_factor`, by Gaussian elimination on [gram | I], which leaves [U | V'].

    Row i loses U[m, i] / U[m, m] times each earlier row m. A block of rows does so for all earlier blocks at once.
    """
    code, memory, k, level = reader.code, reader.memory, gram.shape[0], max(gram.level, Level.SHARED)
    lanes = memory.machine.lanes if level == Level.SHARED and k >= _BLOCKED_FROM else 1
    height, vectors = (1, 1) if k < _BLOCKED_FROM else _BLOCKS[memory.machine.registers]
    width, unroll = vectors * lanes, k if k * k <= UNROLLED else 1
    upper, inverse = (memory.buffer((k, k), gram.dtype, level, (k + height, k + width)) for _ in range(2))
    multiples = memory.buffer((k, height), gram.dtype, level)  # of the earlier rows, for each row of a block
    reciprocals = memory.buffer((k,), gram.dtype, level)
    fill(reader, gram, upper)
    fill(reader, _identity(k, gram.dtype), inverse)

    def subtract(matrix: Buffer, first: Index, rows: range, column: Index, start: Index, stop: Index) -> None:
        """From some rows of the block at first, in one block of columns, the multiples of the rows start to stop."""
        columns = [Span(column + j, lanes) if lanes > 1 else column + j for j in range(0, width, lanes)]
        totals = [[Variable(matrix.load(first + i, j)) for j in columns] for i in rows]
        for m in code.range(start, stop, unroll=unroll):
            earlier = [matrix.load(m, j) for j in columns]
            for i, own in zip(rows, totals, strict=True):
                multiple = multiples.load(m, i)
                for total, value in zip(own, earlier, strict=True):
                    total.set(code.intrinsic("fma", multiple, value, total.get()))
        for i, own in zip(rows, totals, strict=True):
            for j, total in zip(columns, own, strict=True):
                matrix.store(total.get(), first + i, j)

    def eliminate(first: Index, rows: range, start: Index, stop: Index) -> None:
        for m in code.range(start, stop, unroll=unroll):
            negated = code.binary("fsub", -0.0, reciprocals.load(m))
            for i in rows:
                multiples.store(code.binary("fmul", upper.load(m, first + i), negated), m, i)
        for column in code.range(first // lanes * lanes if lanes > 1 else first, k, width, unroll):
            subtract(upper, first, rows, column, start, stop)
        for column in code.range(0, stop, width, unroll):  # V' is zero to the right of its diagonal
            subtract(inverse, first, rows, column, start + column - code.least(start, column), stop)

    for first in code.range(0, k, height, unroll):
        eliminate(first, range(height), 0, first)
        for i in code.range(first, code.least(first + height, k)):
            if height > 1:
                eliminate(i, range(1), first, i)
            is_kept = code.binary("fcmp une", reader.read(gram, (i, i)), 0.0, BOOL)
            reciprocals.store(code.select(is_kept, code.binary("fdiv", 1.0, upper.load(i, i)), 0.0), i)
    return inverse.T, reciprocals


def triangle(reader: Reader, node: Node, target: Buffer) -> None:
    """`matrices.pack_triangle` and `matrices.unpack_symmetric`."""
    code, (source,), packs = reader.code, node.inputs, node.op == "pack_triangle"
    k = source.shape[0] if packs else target.shape[0]
    unroll, position = k if k * k <= UNROLLED else 1, Variable(code.constant(0))
    for i in code.range(0, k, unroll=unroll):
        for j in code.range(i, k, unroll=unroll):
            here = position.get()
            if packs:
                target.store(reader.read(source, (i, j)), here)
            else:
                value = reader.read(source, (here,))
                target.store(value, i, j)
                target.store(value, j, i)
            position.set(here + 1)


def _identity(k: int, dtype: np.dtype) -> Node:
    steps = Node("iota", (), (k,), INDEX, Level.FIXED)
    row, column = (graph.view(steps, (k, k), [graph.Axis(axis)]) for axis in range(2))
    return graph.elementwise("convert_element_type", graph.elementwise("eq", row, column, dtype=BOOL), dtype=dtype)
