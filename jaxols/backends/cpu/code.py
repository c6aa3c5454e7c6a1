"""Writes one function of LLVM IR: values, memory, loops and branches.

It writes the text itself, since llvmlite's builder would take longer than LLVM takes to compile the result.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

INDEX, BOOL, BYTE = np.dtype(np.int64), np.dtype(bool), np.dtype(np.uint8)
_FLOATS = {2: "half", 4: "float", 8: "double"}


def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    scalar = _FLOATS[dtype.itemsize] if dtype.kind == "f" else "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@dataclass(frozen=True, slots=True)
class Value:
    """A number, or a vector of them. The operators are for indices, and write their code as they go."""

    code: Code
    name: str
    dtype: np.dtype
    lanes: int = 1

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.lanes)} {self.name}"

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int | Value):
            return NotImplemented
        return self if other == 0 else self.code.binary("add", self, other)

    def __mul__(self, other: Index) -> Any:
        return 0 if other == 0 else self if other == 1 else self.code.binary("mul", self, other)

    def __sub__(self, other: Index) -> Value:
        return self.code.binary("sub", self, other)

    def __rsub__(self, other: Index) -> Value:
        return self.code.binary("sub", other, self)

    def __floordiv__(self, other: Index) -> Value:
        return self.code.binary("udiv", self, other)

    def __and__(self, other: Value) -> Value:
        return self.code.binary("and", self, other)

    def __or__(self, other: Value) -> Value:
        return self.code.binary("or", self, other)

    __radd__, __rmul__ = __add__, __mul__


Index = Any  # an int, or a Value


class Variable:
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, value: Value) -> None:
        self._model, self._pointer = value, value.code.allocate(type_of(value.dtype, value.lanes))
        self.set(value)

    def get(self) -> Value:
        code, dtype, lanes = self._model.code, self._model.dtype, self._model.lanes
        return code.value(dtype, lanes, f"load {type_of(dtype, lanes)}, ptr {self._pointer}")

    def set(self, value: Value) -> None:
        value.code.write(f"store {value.code.spread(value, self._model.lanes)}, ptr {self._pointer}")


class Code:
    """A function under construction. Pointers are the names of their values."""

    def __init__(self, header: str, others: dict[str, str] | None = None) -> None:
        self.others = {} if others is None else others
        """The declarations, tables and further functions of the module, by name."""
        self._header, self._count = header, itertools.count()
        self._entry: list[str] = []
        self._lines: list[str] = []

    def text(self, result: str = "void") -> str:
        return "\n".join([f"define {self._header} {{", *self._entry, *self._lines, f"ret {result}", "}"])

    def write(self, line: str) -> None:
        self._lines.append(line)

    def named(self, instruction: str) -> str:
        name = f"%v{next(self._count)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def value(self, dtype: np.dtype, lanes: int, instruction: str) -> Value:
        return Value(self, self.named(instruction), dtype, lanes)

    def constant(self, number: Any, dtype: np.dtype = INDEX, lanes: int = 1) -> Value:
        if isinstance(number, Value):
            return self.spread(number, max(lanes, number.lanes))
        if dtype.kind == "f":  # LLVM writes every float as the bits of a double
            text = f"0x{struct.unpack('Q', struct.pack('d', dtype.type(number)))[0]:016X}"
        else:
            text = str(int(number))
        return Value(self, text if lanes == 1 else f"splat ({type_of(dtype)} {text})", dtype, lanes)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, f"<{', '.join(f'i64 {i}' for i in range(lanes))}>" if lanes > 1 else "0", INDEX, lanes)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Value(self, f"splat ({value})", value.dtype, lanes)
        first = self.value(value.dtype, lanes, f"insertelement {type_of(value.dtype, lanes)} poison, {value}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def vector(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        result = Value(self, "poison", values[0].dtype, len(values))
        for lane, value in enumerate(values):
            result = self.value(result.dtype, result.lanes, f"insertelement {result}, {value}, i32 {lane}")
        return result

    def lane(self, vector: Value, lane: Index) -> Value:
        if vector.lanes == 1:
            return vector
        return self.value(vector.dtype, 1, f"extractelement {vector}, {self.constant(lane)}")

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        return self.value(a.dtype, len(picks), f"shufflevector {a}, {b}, <{len(picks)} x i32> <{mask}>")

    def alike(self, *operands: Any) -> list[Value]:
        """Values of one width. Python numbers take the type of the last value."""
        values = [a for a in operands if isinstance(a, Value)] or [self.constant(0)]
        lanes = max(a.lanes for a in values)
        return [self.constant(a, values[-1].dtype, lanes) for a in operands]

    def binary(self, instruction: str, a: Any, b: Any, dtype: np.dtype | None = None) -> Value:
        a, b = self.alike(a, b)
        return self.value(dtype or a.dtype, a.lanes, f"{instruction} {a}, {b.name}")

    def less(self, a: Index, b: Index) -> Value:
        return self.binary("icmp slt", a, b, BOOL)

    def equal(self, a: Index, b: Index) -> Value:
        return self.binary("icmp eq", a, b, BOOL)

    def select(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        a, b = (self.spread(value, max(condition.lanes, value.lanes)) for value in (a, b))
        return self.value(a.dtype, a.lanes, f"select {condition}, {a}, {b}")

    def in_any_lane(self, conditions: Value) -> Value:
        bits = self.named(f"bitcast {conditions} to i{conditions.lanes}")
        return self.value(BOOL, 1, f"icmp ne i{conditions.lanes} {bits}, 0")

    def least(self, a: Index, b: Index) -> Index:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.select(self.less(a, b), a, b)

    def cast(self, instruction: str, value: Value, dtype: np.dtype, lanes: int | None = None) -> Value:
        lanes = lanes or value.lanes
        return self.value(dtype, lanes, f"{instruction} {value} to {type_of(dtype, lanes)}")

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """One that is overloaded on the type of its operands."""
        values = self.alike(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        kind, element = type_of(dtype, lanes), f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
        name = f"@llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}{element}"
        self.others[name] = f"declare {kind} {name}({', '.join([kind] * len(values))})"
        return self.value(dtype, lanes, f"call {kind} {name}({', '.join(map(str, values))})")

    def allocate(self, kind: str) -> str:
        return self._named_at_entry(f"alloca {kind}")

    def at_entry(self, argument: str, offset: int) -> str:
        """A pointer that is valid throughout the function."""
        return self._named_at_entry(f"getelementptr i8, ptr {argument}, i64 {offset}")

    def at(self, pointer: str, offset: Index, itemsize: int = 1) -> str:
        if offset == 0:
            return pointer
        return self.named(f"getelementptr [{itemsize} x i8], ptr {pointer}, {self.constant(offset)}")

    def as_pointer(self, address: Value) -> str:
        return self.named(f"inttoptr {address} to ptr")

    def as_address(self, pointer: str) -> Value:
        return self.value(INDEX, 1, f"ptrtoint ptr {pointer} to i64")

    def load(self, pointer: str, dtype: np.dtype = INDEX, lanes: int = 1) -> Value:
        if dtype == BOOL:
            return self.binary("icmp ne", self.load(pointer, BYTE, lanes), 0, BOOL)
        return self.value(dtype, lanes, f"load {type_of(dtype, lanes)}, ptr {pointer}, align 1")

    def store(self, value: Value, pointer: str) -> None:
        self.write(f"store {self.cast('zext', value, BYTE) if value.dtype == BOOL else value}, ptr {pointer}, align 1")

    def prefetch(self, pointer: str) -> None:
        """A hint, which cannot fault wherever it points."""
        self.others["@llvm.prefetch.p0"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        self.write(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    def range(self, start: Index, stop: Index, step: int = 1, unroll: int = 1) -> Iterator[Index]:
        """A loop, whose body is written once; or once for each turn, if they are known and no more than unroll."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) <= unroll:
            yield from range(start, stop, step)
            return
        counter = Variable(self.constant(start))
        with self.repeat(counter, stop) as i:
            yield i
            counter.set(i + step)

    @contextlib.contextmanager
    def repeat(self, counter: Variable, stop: Index) -> Iterator[Value]:
        """While the counter, which the body must advance, is below stop."""
        body, done = self._labels(2)
        self.write(f"br {self.less(counter.get(), stop)}, label %{body}, label %{done}\n{body}:")
        yield counter.get()
        self.write(f"br {self.less(counter.get(), stop)}, label %{body}, label %{done}\n{done}:")

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, done = self._labels(2)
        self.write(f"br {condition}, label %{body}, label %{done}\n{body}:")
        yield
        self.write(f"br label %{done}\n{done}:")

    def unless(self, condition: Value) -> contextlib.AbstractContextManager:
        return self.when(self.binary("xor", condition, 1))

    def _named_at_entry(self, instruction: str) -> str:
        name = f"%v{next(self._count)}"
        self._entry.append(f"{name} = {instruction}")
        return name

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._count)}" for _ in range(count)]
