"""A Pass as one function of LLVM IR, which takes fits a vector at a time from their rows to their results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxols.backends import graph
from jaxols.backends.cpu import elementwise, machine, transfer
from jaxols.backends.cpu.arrays import Arrays
from jaxols.backends.cpu.buffers import CACHE_LINE, Buffer, Machine, Memory
from jaxols.backends.cpu.code import INDEX, Code, Index, Value, Variable
from jaxols.backends.cpu.frame import ARGUMENTS, Frame, Phase, argument
from jaxols.backends.cpu.tiles import RowLoop
from jaxols.backends.cpu.totals import Accumulator
from jaxols.backends.graph import Level, Node
from jaxols.core.passes import Pass, map_reductions
from jaxols.core.ranges import Source
from jaxols.core.rows import Rows

_SAMPLE = 3  # rows
_PREFETCHED_ROWS = 64  # the tile that is asked for in advance holds the sample of so short a fit


class Operand(NamedTuple):
    """One fit's array, or one row of it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    level: Level | None  # None if it has no batch axes


class Piece(NamedTuple):
    """Some consecutive rows of a Source."""

    first: Any
    count: Any
    source: Source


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
    in_stretches: bool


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
        self.code = Code(f"internal void @fits({ARGUMENTS}) noinline #0")
        self.memory = Memory(self.code, "%scratch", signature.machine)
        self.arrays = Arrays(self.memory)
        self.levels = sorted({operand.level for operand in signature.operands if operand.level is not None})
        self.in_stretches = signature.in_stretches

        (prepare, terms, finish), plan = signature.reading, signature.plan
        types = [operand.dtype for operand in signature.operands]
        nodes = [
            graph.given(shape, _loaded_type(dtype), level or Level.SHARED) for shape, dtype, level in signature.operands
        ]
        row, given = jax.tree.unflatten(signature.structure, nodes)
        self.piece = row if isinstance(row, Piece) else None
        if self.piece is None:
            sample = jax.tree.map(lambda a: graph.given((_SAMPLE, *a.shape), a.dtype, a.level), row)
            self.row, self.sample, self.given = map(jax.tree.leaves, (row, sample, given))
            constants = _trace(lambda sample, given: prepare(plan, _as_numbers(sample, types), given), sample, given)
            self.terms = _trace(lambda row, constants: terms(plan, _as_numbers(row, types), constants), row, constants)
        else:
            self.row, self.sample, self.given = [graph.given((), np.int32, self.levels[-1])], [], nodes  # a counter
            constants = _trace(lambda piece, given: prepare(plan, piece.source.sample(), given), row, given)
            self.terms = _trace(
                lambda piece, i, constants: terms(plan, piece.source.at(piece.first + i), constants),
                *(row, *self.row, constants),
            )
        self.accumulators = map_reductions(lambda term: Accumulator(self.arrays, term, self.levels[0]), self.terms)
        self.totals = jax.tree.map(lambda accumulator: accumulator.total, self.accumulators)
        results = _trace(lambda *arguments: finish(plan, *arguments), self.totals, constants, given)
        self.results = jax.tree.map(lambda a: graph.copy(a, self.levels[0]) if a.level < self.levels[0] else a, results)

    def kernel(self) -> Kernel:
        code, position = self.code, Variable(argument(self.code, "first"))
        with code.repeat(position, argument(code, "stop")) as first:
            inputs = self.given if self.piece else [*self.row, *self.sample, *self.given]
            frame = Frame(code, inputs, first, self.memory.lanes(self.levels[-1]), Level.SHARED in self.levels)
            self._fit(frame)
            position.set(first + frame.count)

        outer = Code(f"void @run({ARGUMENTS}) #0", code.others)
        restore = machine.flush_subnormals(outer, self.memory.machine)
        outer.write(f"call void @fits({ARGUMENTS})")
        restore()
        text = "\n".join([code.text(), outer.text(), *code.others.values()])
        return Kernel(text, self.memory.size, self.results, self.totals, self.terms)

    def _fit(self, frame: Frame) -> None:
        code, terms = self.code, jax.tree.leaves(self.terms)
        needed, by_row = (
            graph.ancestors([*terms, *jax.tree.leaves(self.results), *(self.piece or ())[:2]]),
            set(self.row),
        )
        for node in needed:
            if not by_row.isdisjoint(node.inputs):
                by_row.add(node)
        self._prepare(frame, set(needed), graph.frontier(terms, lambda node: node not in by_row))
        if terms:
            with code.unless(frame.is_in(Phase.FINISH)):
                loop = RowLoop(self.arrays, self.row, by_row, jax.tree.leaves(self.accumulators), bool(self.piece))
                loop.emit(frame, self._most_rows(self.piece) if self.piece else frame.rows)
            with code.unless(frame.is_in(Phase.WHOLE)):
                self._exchange_totals(frame)
        with code.unless(frame.is_in(Phase.SUM)):
            self._finish(frame)

    def _most_rows(self, piece: Piece) -> Value:
        code, counts = self.code, elementwise.convert(self.code, self.arrays.read(piece.count, ()), INDEX)
        return functools.reduce(
            lambda a, b: code.select(code.less(a, b), b, a), (code.lane(counts, i) for i in range(counts.lanes))
        )

    def _prepare(self, frame: Frame, needed: set[Node], constants: Sequence[Node]) -> None:
        """Load the small inputs, and compute all that is the same for each row."""
        for level in self._each_level(frame):
            for node in (a for a in [*self.sample, *self.given] if a.level == level and a in needed):
                buffer = self.arrays.buffers[node] = self.memory.buffer(node.shape, node.dtype, level)
                transfer.load(frame.source(node), buffer, 0, (*node.shape, 1)[0], self.memory.machine.lanes)
            self.arrays.compute(_up_to(level, constants))
        with self.code.when(self.code.less(_PREFETCHED_ROWS, frame.rows)):
            for node in (a for a in self.sample if a in needed):
                transfer.prefetch_next(frame.source(node), _SAMPLE)

    def _exchange_totals(self, frame: Frame) -> None:
        totals = list(enumerate(jax.tree.leaves(self.totals), len(jax.tree.leaves(self.results))))
        for level in self._each_level(frame):
            own = [
                (self.arrays.buffers[a], frame.output(i, _bytes(a), frame.places[level]))
                for i, a in totals
                if a.level == level
            ]
            for inside, outside in transfer.lane_by_lane(own):
                with self.code.when(frame.is_in(Phase.SUM)):
                    self.arrays.copy(inside, outside)
                with self.code.when(frame.is_in(Phase.FINISH)):
                    self.arrays.copy(outside, inside)

    def _finish(self, frame: Frame) -> None:
        results = jax.tree.leaves(self.results)
        if self.in_stretches:
            self.arrays.before_step = functools.partial(self._prefetch_results, frame)
        for level in self._each_level(frame):
            own = {number: (a, self.arrays.new_buffer(a)) for number, a in enumerate(results) if a.level == level}
            self.arrays.compute(_up_to(level, results), list(own.values()))
            if self.in_stretches:
                self._store_stretches(frame, level, {number: buffer for number, (_, buffer) in own.items()})
            else:
                self._store(
                    [(a, frame.output(number, _bytes(a), frame.places[level])) for number, (_, a) in own.items()]
                )

    def _store(self, buffers: Sequence[tuple[Buffer, Value]]) -> None:
        """Each goes to an address for each lane."""
        short = []
        for buffer, addresses in buffers:
            if math.prod(buffer.shape) >= buffer.lanes > 1:
                transfer.store(buffer, addresses)
            else:
                short.append((buffer, addresses))
        for inside, outside in transfer.lane_by_lane(short):
            self.arrays.copy(inside, outside)

    def _store_stretches(self, frame: Frame, level: Level, buffers: dict[int, Buffer]) -> None:
        """One that reaches beyond its series is put aside, and only the rows that exist are copied from there."""
        code, places, lanes = self.code, frame.places[level], self.memory.lanes(level)
        places = places if lanes > 1 else code.lane(places, 0)
        left = frame.rows - code.binary("urem", places, frame.rows)
        for number, buffer in buffers.items():
            size, stretch = _bytes(buffer), buffer.shape[0]
            is_cut, addresses = code.less(left, stretch), frame.output(number, size // stretch, places)
            room = self.memory.buffer(buffer.shape, buffer.dtype, level)
            aside = code.as_address(room.pointer) + code.lane_numbers(lanes) * size
            self._store([(buffer, code.select(is_cut, aside, addresses))])
            transfer.copy_bytes(aside, addresses, code.select(is_cut, left * (size // stretch), 0))

    def _prefetch_results(self, frame: Frame, turn: Index) -> None:
        """Those of a vector's stretches usually lie together. Stores would wait for them, with nothing else to do."""
        code, level = self.code, self.levels[-1]
        place = code.lane(frame.places[level], 0) + turn * self.memory.lanes(level)
        for number, node in enumerate(jax.tree.leaves(self.results)):
            row_bytes = _bytes(node) // node.shape[0]
            share = code.as_pointer(frame.output(number, row_bytes, place))
            for offset in code.range(0, row_bytes * self.memory.lanes(level), CACHE_LINE, unroll=8):
                code.prefetch(code.at(share, offset))

    def _each_level(self, frame: Frame) -> Iterator[Level]:
        for level in sorted({Level.SHARED, *self.levels}):
            self.arrays.lasting = level == Level.SHARED
            with frame.unless_done(level):
                yield level
        self.arrays.lasting = False


def _bytes(array: Node | Buffer) -> int:
    """Of one fit."""
    return math.prod(array.shape) * array.dtype.itemsize


def _trace(function: Callable[..., Any], *arguments: Any) -> Any:
    return graph.trace(function, *arguments, routines=elementwise.ROUTINES)


def _up_to(level: Level, nodes: Sequence[Node]) -> list[Node]:
    """What must be known of this level and those below it, for these nodes to be computed."""
    return graph.frontier(nodes, lambda node: node.level <= level)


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
