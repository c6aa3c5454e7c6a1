"""Emits a graph of small arrays: gives each stored node its place, and writes the loops in order."""

import math
from collections.abc import Callable, Mapping, Sequence

from jaxols.backends import graph
from jaxols.backends.cpu import elementwise, fusion, routines
from jaxols.backends.cpu.buffers import UNROLLED, Buffer, Memory
from jaxols.backends.cpu.code import INDEX, Index, Variable
from jaxols.backends.cpu.fusion import Loop
from jaxols.backends.cpu.loops import FusedLoop, fill
from jaxols.backends.cpu.reader import Reader
from jaxols.backends.graph import Level, Node


class Arrays(Reader):
    """The nodes that have been computed so far, and the means to compute more."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self.lasting = False
        """Whether shared arrays must outlast the call."""
        self.before_step: Callable[[Index], None] = lambda turn: None
        """Writes what is to be done before each step of a scan."""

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

    def copy(self, source: Buffer, target: Buffer) -> None:
        fill(self, self.held(source), target)

    def held(self, buffer: Buffer) -> Node:
        node = graph.given(buffer.shape, buffer.dtype, buffer.level)
        self.buffers[node] = buffer
        return node

    def new_buffer(self, node: Node) -> Buffer:
        is_local = math.prod(node.shape) <= UNROLLED and not (self.lasting and node.level == Level.SHARED)
        return (self.memory.local if is_local else self.memory.buffer)(node.shape, node.dtype, node.level)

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
            FusedLoop(self, loop, targets).emit()
        elif node.op == "scan":
            self._scan(node, list(targets.values()))
        elif node.op == "while":
            self._while(node, list(targets.values()))
        elif node.op == "dynamic_slice":
            self._dynamic_slice(node, targets[node.results[0]])
        elif node.op != "concatenate":  # whose parts are in their places
            routines.triangle(self, node, targets[node.results[0]])
        self.buffers.update(targets)

    def _scan(self, node: Node, results: list[Buffer]) -> None:
        (arguments, returns), steps, carried = node.params["body"], node.params["steps"], node.params["carried"]
        operands, carry = node.inputs[node.params["fixed"] :], results[:carried]
        self.compute([], [(graph.copy(a, node.level), buffer) for a, buffer in zip(operands, carry, strict=False)])
        items = [self.new_buffer(graph.copy(a, max(a.level, Level.SHARED))) for a in operands[carried:]]
        self.compute([], list(zip(operands[carried:], items, strict=True)))
        for turn in self.code.range(0, len(steps)):
            self.before_step(turn)
            i = turn * steps.step + steps.start
            self.buffers.update(zip(arguments, [*carry, *(buffer.item(i) for buffer in items)], strict=True))
            self._step(returns, carry, [buffer.item(i) for buffer in results[carried:]])

    def _while(self, node: Node, carry: list[Buffer]) -> None:
        (arguments, returns), test, start = (
            node.params["body"],
            node.params["test"],
            node.inputs[node.params["fixed"] :],
        )
        self.compute([], [(graph.copy(a, node.level), buffer) for a, buffer in zip(start, carry, strict=True)])
        self.buffers.update(zip(arguments, carry, strict=True))
        stopped = Variable(self.code.constant(0))
        with self.code.repeat(stopped, 1):
            self.compute([test])
            goes_on = self.code.in_any_lane(self.read(test, ()))
            stopped.set(self.code.select(goes_on, 0, 1))
            with self.code.when(goes_on):
                self._step(returns, carry, [])

    def _step(self, returns: Sequence[Node], carry: list[Buffer], others: list[Buffer]) -> None:
        """The body of a loop. The new carry may read the old one anywhere, so it is first put aside."""
        new = [self.new_buffer(self.held(buffer)) for buffer in carry]
        self.compute([], list(zip(returns, [*new, *others], strict=True)))
        self.compute([], [(self.held(source), target) for source, target in zip(new, carry, strict=True)])

    def _dynamic_slice(self, node: Node, target: Buffer) -> None:
        whole, *starts = node.inputs
        if any(start.level == Level.VARYING for start in starts):
            raise NotImplementedError("A CPU kernel needs one index for all its lanes.")
        source = self.buffers.get(whole)
        if source is None:
            fill(self, whole, source := self.new_buffer(graph.copy(whole, node.level)))
        corner = []
        for start, size, length in zip(starts, whole.shape, target.shape, strict=True):
            index = elementwise.convert(self.code, self.read(start, ()), INDEX)
            corner.append(self.code.least(self.code.select(self.code.less(index, 0), 0, index), size - length))
        self.copy(source.part(corner, target.shape), target)
