"""Emits a graph of small arrays as loops.

A varying array has a fit in each lane of its elements. A shared one is vectorised along one of its own axes instead.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxols.backends import graph
from jaxols.backends.cpu import elementwise, fusion, routines
from jaxols.backends.cpu.buffers import UNROLLED, Buffer, Memory, Span, row_major
from jaxols.backends.cpu.code import Index, Value, Variable
from jaxols.backends.cpu.fusion import Loop
from jaxols.backends.graph import Level, Node

Cell = tuple[Index | Span, ...]

_UNROLLED_OPERATIONS = 160  # in one loop, at most
_IDEMPOTENT = ("and", "or", "max", "min")
_BLOCKED_FROM = 150  # elements; a smaller reduction is not worth the longer code


class Arrays:
    """The nodes that have been computed so far, and the means to compute more."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.code = memory, memory.code
        self.buffers: dict[Node, Buffer] = {}
        self.lasting = False
        """Whether shared arrays must outlast the call."""

    def compute(self, nodes: Sequence[Node], places: Sequence[tuple[Node, Buffer]] = ()) -> None:
        """Compute the nodes, and those that are to be written to a given place."""
        outputs, homes = [node.base for node in nodes], {}
        for node, buffer in places:
            is_new = node not in self.buffers and node not in homes and node.op != "view"
            can_move = is_new and node.level == buffer.level and node.inputs[0].op != "plain_factor"
            outputs.append(node if can_move else graph.copy(node, buffer.level))
            homes[outputs[-1]] = buffer
        loops = fusion.schedule(outputs, self.buffers)
        for node in (loop.nodes[0] for loop in reversed(loops) if loop.nodes[0].op == "concatenate"):
            self._place_parts(node, homes)
        for loop in loops:
            self._emit(loop, homes)

    def copy(self, source: Buffer | Node, target: Buffer) -> None:
        if isinstance(source, Buffer):
            source = self.held(source)
        self.compute([], [(graph.copy(source, target.level), target)])

    def held(self, buffer: Buffer) -> Node:
        node = graph.given(buffer.shape, buffer.dtype, buffer.level)
        self.buffers[node] = buffer
        return node

    def new_buffer(self, node: Node) -> Buffer:
        is_local = math.prod(node.shape) <= UNROLLED and not (self.lasting and node.level == Level.SHARED)
        return (self.memory.local if is_local else self.memory.buffer)(node.shape, node.dtype, node.level)

    def read(self, node: Node, cell: Cell, known: dict[Node, Value] | None = None) -> Value:
        """known holds the values at this cell that have been worked out already."""
        code, known = self.code, {} if known is None else known
        if node in known:
            return known[node]
        if node in self.buffers:
            value = self.buffers[node].load(*cell)
        elif node.op == "view":
            value = self.read(node.base, tuple(axis.position(cell) for axis in node.params["axes"]))
        elif node.op == "iota":
            value = elementwise.convert(code, self._number(cell[0]), node.dtype)
        elif node.op == "constant":
            value = self._table(node).load(*cell) if node.shape else code.constant(node.params["value"], node.dtype)
        else:
            value = elementwise.apply(code, node, [self.read(a, cell, known) for a in node.inputs])
        known[node] = value
        return value

    def _place_parts(self, joined: Node, homes: dict[Node, Buffer]) -> None:
        (result,), axis, start = joined.results, joined.params["axis"], 0
        whole = homes[result] = homes.get(result) or self.new_buffer(result)
        for part in joined.inputs:
            homes[part] = whole.part([start * (i == axis) for i in range(len(part.shape))], part.shape)
            start += part.shape[axis]

    def _emit(self, loop: Loop, homes: Mapping[Node, Buffer]) -> None:
        node = loop.nodes[0]
        if node.op == "plain_factor":
            self.buffers.update(zip(node.results, routines.factor(self, node.inputs[0]), strict=True))
            return
        made = [*loop.stored, *(result for member in loop.nodes for result in member.results)]
        targets = {member: homes.get(member) or self.new_buffer(member) for member in made}
        if loop.shape is not None:
            self._fused(loop, targets)
        elif node.op == "scan":
            self._scan(node, list(targets.values()))
        elif node.op == "dynamic_slice":
            self._dynamic_slice(node, targets[node.results[0]])
        elif node.op != "concatenate":  # whose parts are in their places
            routines.triangle(self, node, targets[node.results[0]])
        self.buffers.update(targets)

    def _fused(self, loop: Loop, targets: Mapping[Node, Buffer]) -> None:
        assert loop.shape is not None
        code, shape, reduced = self.code, loop.shape, loop.reduced_axes
        reductions = [node for node in loop.nodes if node.op == "reduce"]
        free = [axis for axis in range(len(shape)) if axis not in reduced]
        size, span_axis = math.prod(shape), self._span_axis(loop, targets)
        unrolls = size <= UNROLLED and size * len(loop.nodes) <= _UNROLLED_OPERATIONS
        lanes = self.memory.lanes(loop.level if span_axis is None else Level.VARYING)
        # A few results at a time share their loads, and do not wait for each other's additions.
        is_product = bool(reductions) and len(loop.nodes) <= 4 and size >= _BLOCKED_FROM
        block = (6 if len(free) == 1 else 4 if self.memory.machine.registers > 16 else 3) if is_product else 1

        # Where it does no harm to meet an element twice, several are combined before they join the total.
        is_idempotent = all(node.params["body"].returns[0].op in _IDEMPOTENT for node in reductions)
        group = 4 if is_idempotent and not free and not unrolls and len(loop.nodes) <= 8 else 1

        for outer, _ in self._blocks(shape, free, span_axis, block, unrolls):
            totals = {
                (i, node): [Variable(code.constant(start, a.dtype, lanes)) for start, a in _starts(node)]
                for i in range(len(outer))
                for node in reductions
            }
            bounds = self._nonzero_terms(loop, outer) if is_product and span_axis not in reduced else None
            for inner, is_new in bounds or self._blocks(shape, reduced, span_axis, group, unrolls):
                for i, own in enumerate(outer):
                    cells = [tuple((own | cell)[axis] for axis in range(len(shape))) for cell in inner]
                    terms = [self._at_cell(loop, targets, cell) for cell in cells]
                    for node in reductions:
                        self._accumulate(
                            node, totals[i, node], [a[node] for a in terms], None if is_idempotent else is_new
                        )
            for (i, node), variables in totals.items():
                values = [variable.get() for variable in variables]
                values = self._across_lanes(node, values) if span_axis in reduced else values
                for result, value in zip(node.results, values, strict=True):
                    targets[result].store(value, *(outer[i][axis] for axis in free))

    def _nonzero_terms(self, loop: Loop, cells: list[dict]) -> Iterator[tuple[list[dict], None]] | None:
        """A loop that leaves out the zeros of a triangular factor, if this is a matrix product with one."""
        if len(loop.nodes) != 2 or not loop.nodes[1].params.get("may_fuse") or loop.stored:
            return None
        (summed,), size = loop.reduced_axes, loop.nodes[1].shape[-1]
        for factor in loop.nodes[1].inputs:
            if routines.is_upper_triangular(factor.base):
                row, column = factor.params["axes"] if factor.op == "view" else (graph.Axis(0), graph.Axis(1))
                free = row.source if column.source == summed else column.source
                if (
                    free in (None, summed)
                    or summed not in (row.source, column.source)
                    or (row[1:], column[1:]) != ((0, 1), (0, 1))
                ):
                    return None
                first, last = cells[0][free], cells[-1][free]
                first, stop = (first.start, last.start + last.lanes) if isinstance(first, Span) else (first, last + 1)
                terms = self.code.range(first, size) if column.source == summed else self.code.range(0, stop)
                return (([{summed: i}], None) for i in terms)
        return None

    def _at_cell(self, loop: Loop, targets: Mapping[Node, Buffer], cell: Cell) -> dict[Node, list[Value]]:
        """Store the loop's elementwise results at one cell, and return the terms of its reductions there."""
        known: dict[Node, Value] = {}
        terms = {}
        for node in reversed(loop.nodes):
            if node.op == "reduce":
                terms[node] = [self.read(a, cell, known) for a in node.inputs]
            else:
                self.read(node, cell, known)
        for node in loop.stored:
            targets[node].store(known[node], *cell)
        return terms

    def _blocks(
        self, shape: Sequence[int], axes: Sequence[int], span_axis: int | None, block: int, unrolls: bool
    ) -> Iterator[tuple[list[dict[int, Any]], Value | None]]:
        """Loop over these axes, a block of cells at a time. The last block of an axis overlaps the one before.

        With the cells comes which lanes of their Span have not been met before, unless all are new.
        """
        if not axes:
            yield [{}], None
            return
        code, (axis, *others), size = self.code, axes, shape[axes[0]]
        lanes = self.memory.machine.lanes if axis == span_axis else 1
        step = lanes * max(min(block, size // lanes), 1)
        for first in code.range(0, size, step, unroll=size if unrolls else 1):
            start = code.least(first, size - step) if size % step else first
            own = [Span(start + i, lanes) if lanes > 1 else start + i for i in range(0, step, lanes)]
            is_new = code.less(first - 1, self._number(own[0])) if lanes > 1 and size % step else None
            for cells, later_is_new in self._blocks(shape, others, span_axis, block, unrolls):
                yield [{axis: i} | cell for i, cell in itertools.product(own, cells)], is_new or later_is_new

    def _span_axis(self, loop: Loop, targets: Mapping[Node, Buffer]) -> int | None:
        """The axis of a shared loop along which the fewest arrays would have to be gathered, if that pays."""
        assert loop.shape is not None
        shape, members = loop.shape, set(loop.nodes)
        if loop.level == Level.VARYING or math.prod(shape) <= UNROLLED:
            return None
        strides = [targets[node].strides for node in loop.stored]
        for node in {a for member in members for a in member.inputs if a not in members and a.base in self.buffers}:
            own, axes = self.buffers[node.base].strides, node.params["axes"] if node.op == "view" else None
            strides.append(own if axes is None else tuple(_viewed_stride(own, axes, i) for i in range(len(shape))))
        gathers = {
            axis: sum(own[axis] not in (0, 1) for own in strides)
            for axis in reversed(range(len(shape)))
            if shape[axis] >= self.memory.machine.lanes
        }
        best = min(gathers, key=lambda axis: (gathers[axis], axis in loop.reduced_axes), default=None)
        return best if best is not None and 2 * gathers[best] <= len(members) else None

    def _accumulate(self, node: Node, totals: list[Variable], terms: list[list[Value]], is_new: Value | None) -> None:
        def combine(a: list[Value], b: list[Value]) -> list[Value]:
            return elementwise.call(self.code, node.params["body"], *a, *b)

        old = [total.get() for total in totals]
        new = combine(old, functools.reduce(combine, terms))
        for total, before, after in zip(totals, old, new, strict=True):
            total.set(after if is_new is None else self.code.select(is_new, after, before))

    def _across_lanes(self, node: Node, values: list[Value]) -> list[Value]:
        lanes = gap = values[0].lanes
        while gap := gap // 2:
            others = [self.code.shuffle(a, a, [lane ^ gap for lane in range(lanes)]) for a in values]
            values = elementwise.call(self.code, node.params["body"], *values, *others)
        return [self.code.lane(value, 0) for value in values]

    def _scan(self, node: Node, results: list[Buffer]) -> None:
        (arguments, returns), steps, carried = node.params["body"], node.params["steps"], node.params["carried"]
        operands, carry = node.inputs[node.params["fixed"] :], results[:carried]
        self.compute([], [(graph.copy(a, node.level), buffer) for a, buffer in zip(operands, carry, strict=False)])
        items = [self.new_buffer(graph.copy(a, max(a.level, Level.SHARED))) for a in operands[carried:]]
        self.compute([], list(zip(operands[carried:], items, strict=True)))
        for turn in self.code.range(0, len(steps)):
            i = turn * steps.step + steps.start
            self.buffers.update(zip(arguments, [*carry, *(buffer.item(i) for buffer in items)], strict=True))
            new = [self.new_buffer(a) for a in arguments[:carried]]
            places = [*new, *(buffer.item(i) for buffer in results[carried:])]
            self.compute([], list(zip(returns, places, strict=True)))
            self.compute([], [(self.held(source), target) for source, target in zip(new, carry, strict=True)])

    def _dynamic_slice(self, node: Node, target: Buffer) -> None:
        whole, *starts = node.inputs
        if any(start.level == Level.VARYING for start in starts):
            raise NotImplementedError("A CPU kernel needs one index for all its lanes.")
        source = self.buffers.get(whole)
        if source is None:
            self.copy(whole, source := self.new_buffer(graph.copy(whole, node.level)))
        corner = []
        for start, size, length in zip(starts, whole.shape, target.shape, strict=True):
            index = elementwise.convert(self.code, self.read(start, ()), self.code.constant(0).dtype)
            corner.append(self.code.least(self.code.select(self.code.less(index, 0), 0, index), size - length))
        self.copy(source.part(corner, target.shape), target)

    def _number(self, index: Index | Span) -> Value:
        if isinstance(index, Span):
            return self.code.constant(self.code.lane_numbers(index.lanes) * index.step + index.start)
        return self.code.constant(index)

    def _table(self, node: Node) -> Buffer:
        name, data = f"@table{len(self.code.others)}", node.params["value"].tobytes()
        text = "".join(f"\\{byte:02X}" for byte in data)
        self.code.others[name] = f'{name} = private constant [{len(data)} x i8] c"{text}"'
        self.buffers[node] = Buffer(self.code, name, node.shape, row_major(node.shape), node.dtype, 1)
        return self.buffers[node]


def _starts(reduction: Node) -> Iterator[tuple[Any, Node]]:
    return zip(reduction.params["start"], reduction.results, strict=True)


def _viewed_stride(strides: Sequence[int], axes: Sequence[graph.Axis], source: int) -> int:
    return sum(stride * axis.step for stride, axis in zip(strides, axes, strict=True) if axis.source == source)
