"""Gives the value of a node at one cell: from memory if it is stored, and otherwise by working it out there."""

from jaxols.backends.cpu import elementwise
from jaxols.backends.cpu.buffers import Buffer, Cell, Memory, Span, row_major
from jaxols.backends.cpu.code import Index, Value
from jaxols.backends.graph import Node


class Reader:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.code = memory, memory.code
        self.buffers: dict[Node, Buffer] = {}
        """The nodes that are stored."""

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
            value = elementwise.convert(code, self.number(cell[0]), node.dtype)
        elif node.op == "constant":
            value = self._table(node).load(*cell) if node.shape else code.constant(node.params["value"], node.dtype)
        else:
            value = elementwise.apply(code, node, [self.read(a, cell, known) for a in node.inputs])
        known[node] = value
        return value

    def number(self, index: Index | Span) -> Value:
        """An index as a value, with a lane for each that a Span stands for."""
        if isinstance(index, Span):
            return self.code.constant(self.code.lane_numbers(index.lanes) * index.step + index.start)
        return self.code.constant(index)

    def _table(self, node: Node) -> Buffer:
        name, data = f"@table{len(self.code.others)}", node.params["value"].tobytes()
        text = "".join(f"\\{byte:02X}" for byte in data)
        self.code.others[name] = f'{name} = private constant [{len(data)} x i8] c"{text}"'
        self.buffers[node] = Buffer(self.code, name, node.shape, row_major(node.shape), node.dtype, 1)
        return self.buffers[node]
