"""Emits one fused loop of elementwise nodes and reductions.

A varying array has a fit in each lane of its elements. A shared one is vectorised along one of its own axes instead.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxols.backends import graph
from jaxols.backends.cpu import elementwise
from jaxols.backends.cpu.buffers import UNROLLED, Buffer, Span
from jaxols.backends.cpu.code import Value, Variable
from jaxols.backends.cpu.fusion import Loop
from jaxols.backends.cpu.reader import Reader
from jaxols.backends.graph import Axis, Level, Node

Position = dict[int, Any]
"""The indices along some of a loop's axes."""

_UNROLLED_OPERATIONS = 160  # in one loop, at most
_BLOCKED_FROM = 150  # elements; a smaller reduction is not worth the longer code
_IDEMPOTENT = ("and", "or", "max", "min")


def fill(reader: Reader, node: Node, target: Buffer) -> None:
    """Write a node that can be read as it is."""
    copy = graph.copy(node, target.level)
    FusedLoop(reader, Loop(0, node.shape, target.level, nodes=[copy], stored=[copy]), {copy: target}).emit()


class FusedLoop:
    """targets holds the places of the loop's stored nodes, and of the results of its reductions."""

    def __init__(self, reader: Reader, loop: Loop, targets: Mapping[Node, Buffer]) -> None:
        assert loop.shape is not None
        self._reader, self._code, self._machine = reader, reader.code, reader.memory.machine
        self._loop, self._shape, self._targets = loop, loop.shape, targets
        self._reductions = [node for node in loop.nodes if node.op == "reduce"]
        self._free = [axis for axis in range(len(loop.shape)) if axis not in loop.reduced_axes]
        size = math.prod(loop.shape)
        self._unrolls = size <= UNROLLED and size * len(loop.nodes) <= _UNROLLED_OPERATIONS
        self._is_product = bool(self._reductions) and len(loop.nodes) <= 4 and size >= _BLOCKED_FROM
        self._is_idempotent = all(node.params["body"].returns[0].op in _IDEMPOTENT for node in self._reductions)
        self._span_axis = self._best_span_axis() if loop.level == Level.SHARED and size > UNROLLED else None

    def emit(self) -> None:
        # A few results at a time share their loads, and do not wait for each other's additions.
        block = 1 if not self._is_product else 6 if len(self._free) == 1 else 4 if self._machine.registers > 16 else 3
        for results, _ in self._blocks(self._free, block):
            totals = [{node: self._starts(node) for node in self._reductions} for _ in results]
            for terms, is_new in self._terms(results):
                for result, own in zip(results, totals, strict=True):
                    values = [self._at(result | term) for term in terms]
                    for node, variables in own.items():
                        self._accumulate(node, variables, [value[node] for value in values], is_new)
            for result, own in zip(results, totals, strict=True):
                for node, variables in own.items():
                    for array, value in zip(node.results, self._finished(node, variables), strict=True):
                        self._targets[array].store(value, *(result[axis] for axis in self._free))

    def _terms(self, results: list[Position]) -> Iterator[tuple[list[Position], Value | None]]:
        """Loop over the reduced axes, for these results."""
        reduced = self._loop.reduced_axes
        if (bounds := self._nonzero_terms(results)) is not None:
            return (([{reduced[0]: i}], None) for i in self._code.range(*bounds))
        # Where it does no harm to meet an element twice, several are combined before they join the total.
        is_grouped = self._is_idempotent and not self._free and not self._unrolls and len(self._loop.nodes) <= 8
        return self._blocks(reduced, 4 if is_grouped else 1)

    def _nonzero_terms(self, results: list[Position]) -> tuple[Any, Any] | None:
        """The range that leaves out the zeros of a triangular factor, if this is a matrix product with one."""
        loop, summed = self._loop, len(self._shape) - 1
        is_plain_product = len(loop.nodes) == 2 and loop.nodes[1].params.get("may_fuse") and not loop.stored
        if not (self._is_product and is_plain_product) or self._span_axis == summed:
            return None
        for factor, axis in itertools.product(loop.nodes[1].inputs, self._free):
            if _is_upper_triangular(factor.base):
                axes, first, last = graph.axes_of(factor), results[0][axis], results[-1][axis]
                if axes == [Axis(axis), Axis(summed)]:
                    return first.start if isinstance(first, Span) else first, self._shape[summed]
                if axes == [Axis(summed), Axis(axis)]:
                    return 0, last.start + last.lanes if isinstance(last, Span) else last + 1
        return None

    def _blocks(self, axes: Sequence[int], block: int) -> Iterator[tuple[list[Position], Value | None]]:
        """Loop over these axes, a block of positions at a time. The last block of an axis overlaps the one before.

        With the positions comes which lanes of their Span have not been met before, unless all are new.
        """
        if not axes:
            yield [{}], None
            return
        code, (axis, *others), size = self._code, axes, self._shape[axes[0]]
        lanes = self._machine.lanes if axis == self._span_axis else 1
        step = lanes * max(min(block, size // lanes), 1)
        for first in code.range(0, size, step, unroll=size if self._unrolls else 1):
            start = code.least(first, size - step) if size % step else first
            own = [Span(start + i, lanes) if lanes > 1 else start + i for i in range(0, step, lanes)]
            is_new = code.less(first - 1, self._reader.number(own[0])) if lanes > 1 and size % step else None
            for rest, rest_is_new in self._blocks(others, block):
                yield [{axis: i} | position for i, position in itertools.product(own, rest)], is_new or rest_is_new

    def _at(self, position: Position) -> dict[Node, list[Value]]:
        """Store the elementwise results at one cell, and return the terms of the reductions there."""
        cell, terms = tuple(position[axis] for axis in range(len(self._shape))), {}
        known: dict[Node, Value] = {}
        for node in reversed(self._loop.nodes):
            if node.op == "reduce":
                terms[node] = [self._reader.read(a, cell, known) for a in node.inputs]
            else:
                self._reader.read(node, cell, known)
        for node in self._loop.stored:
            self._targets[node].store(known[node], *cell)
        return terms

    def _starts(self, node: Node) -> list[Variable]:
        lanes = self._machine.lanes if self._loop.level == Level.VARYING or self._span_axis is not None else 1
        starts = zip(node.params["start"], node.results, strict=True)
        return [Variable(self._code.constant(start, result.dtype, lanes)) for start, result in starts]

    def _accumulate(self, node: Node, totals: list[Variable], terms: list[list[Value]], is_new: Value | None) -> None:
        combine, old = functools.partial(self._combined, node), [total.get() for total in totals]
        for total, before, after in zip(totals, old, combine(old, functools.reduce(combine, terms)), strict=True):
            total.set(after if is_new is None or self._is_idempotent else self._code.select(is_new, after, before))

    def _finished(self, node: Node, totals: list[Variable]) -> list[Value]:
        """The totals, with their lanes combined if those ran along a reduced axis."""
        values = [total.get() for total in totals]
        if self._span_axis not in self._loop.reduced_axes:
            return values
        lanes = gap = values[0].lanes
        while gap := gap // 2:
            others = [self._code.shuffle(a, a, [lane ^ gap for lane in range(lanes)]) for a in values]
            values = self._combined(node, values, others)
        return [self._code.lane(value, 0) for value in values]

    def _combined(self, node: Node, a: list[Value], b: list[Value]) -> list[Value]:
        return elementwise.call(self._code, node.params["body"], *a, *b)

    def _best_span_axis(self) -> int | None:
        """The axis along which the fewest arrays would have to be gathered, if vectorising then pays."""
        members, buffers, axes = set(self._loop.nodes), self._reader.buffers, range(len(self._shape))
        strides = [self._targets[node].strides for node in self._loop.stored]
        for node in {a for member in members for a in member.inputs if a not in members and a.base in buffers}:
            own = list(zip(buffers[node.base].strides, graph.axes_of(node), strict=True))
            strides.append(tuple(sum(stride * a.step for stride, a in own if a.source == axis) for axis in axes))
        long_axes = [axis for axis in reversed(axes) if self._shape[axis] >= self._machine.lanes]
        gathers = {axis: sum(own[axis] not in (0, 1) for own in strides) for axis in long_axes}
        best = min(gathers, key=lambda axis: (gathers[axis], axis in self._loop.reduced_axes), default=None)
        return best if best is not None and 2 * gathers[best] <= len(members) else None


def _is_upper_triangular(node: Node) -> bool:
    return node.op == "result" and node.inputs[0].op == "plain_factor" and len(node.shape) == 2
