"""Where a kernel keeps its small arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxols.backends.cpu.code import Code, Index, Value
from jaxols.backends.graph import Level

CACHE_LINE = 64

UNROLLED = 10
"""Arrays of up to so many elements are held in registers."""


@dataclass(frozen=True)
class Span:
    """An index that stands for several, evenly spaced. It is how an array that all fits share is vectorised."""

    start: Index
    lanes: int
    step: int = 1

    def __add__(self, other: Index | Span) -> Span:
        if isinstance(other, Span):
            return Span(self.start + other.start, self.lanes, self.step + other.step)
        return Span(self.start + other, self.lanes, self.step)

    def __mul__(self, factor: int) -> Span:
        return Span(self.start * factor, self.lanes, self.step * factor)

    __radd__ = __add__


Cell = tuple[Index | Span, ...]


@dataclass(frozen=True)
class Buffer:
    """An array in memory. Each element is one number, or a vector with a lane for each fit."""

    code: Code
    pointer: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: np.dtype
    lanes: int

    @property
    def level(self) -> Level:
        return Level.SHARED if self.lanes == 1 else Level.VARYING

    @property
    def T(self) -> Buffer:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def load(self, *index: Index | Span) -> Value:
        offset = self._offset(index)
        if not isinstance(offset, Span):
            return self.code.load(self._at(offset), self.dtype, self.lanes)
        if offset.step == 1:
            return self.code.load(self._at(offset.start), self.dtype, offset.lanes)
        return self.code.vector([self.code.load(pointer, self.dtype) for pointer in self._each(offset)])

    def store(self, value: Value, *index: Index | Span) -> None:
        code, offset = self.code, self._offset(index)
        if not isinstance(offset, Span):
            code.store(code.spread(value, self.lanes), self._at(offset))
        elif offset.step == 1:
            code.store(code.spread(value, offset.lanes), self._at(offset.start))
        else:
            for lane, pointer in enumerate(self._each(offset)):
                code.store(code.lane(value, lane), pointer)

    def item(self, index: Index) -> Buffer:
        """One entry of the first axis."""
        return replace(self.part([index], self.shape), shape=self.shape[1:], strides=self.strides[1:])

    def part(self, corner: Sequence[Index], shape: tuple[int, ...]) -> Buffer:
        return replace(self, pointer=self._at(self._offset(corner)), shape=shape)

    def of_lane(self, lane: Index) -> Buffer:
        pointer, strides = self.code.at(self.pointer, lane, self.dtype.itemsize), self.strides
        return replace(self, pointer=pointer, strides=tuple(self.lanes * stride for stride in strides), lanes=1)

    def _offset(self, index: Sequence[Index | Span]) -> Index | Span:
        return sum(i * stride for i, stride in zip(index, self.strides, strict=False))

    def _at(self, offset: Index) -> str:
        return self.code.at(self.pointer, offset, self.lanes * self.dtype.itemsize)

    def _each(self, span: Span) -> list[str]:
        first = self._at(span.start)
        return [self.code.at(first, lane * span.step, self.dtype.itemsize) for lane in range(span.lanes)]


class Machine(NamedTuple):
    """What a kernel is compiled for."""

    triple: str
    cpu: str
    features: str
    lanes: int  # float64 numbers in a vector
    registers: int  # that hold such a vector

    def paired(self) -> Machine:
        """With its registers in pairs."""
        return self._replace(lanes=2 * self.lanes, registers=self.registers // 2)


class Memory:
    """Hands out a thread's scratch area. What is there stays from one call of the kernel to the next."""

    def __init__(self, code: Code, pointer: str, machine: Machine) -> None:
        self.code, self.machine, self._pointer = code, machine, pointer
        self.size = CACHE_LINE  # the first line is the kernel's own

    def lanes(self, level: Level) -> int:
        return self.machine.lanes if level == Level.VARYING else 1

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype, level: Level, room: Sequence[int] = ()) -> Buffer:
        """room is a larger shape, into which whole blocks may be read and written.

        Its rows are an odd number of cache lines long, so that those of a column do not evict each other.
        """
        lanes, room = self.lanes(level), list(room)
        if len(room) > 1:
            per_line = max(CACHE_LINE // (lanes * dtype.itemsize), 1)
            room[-1] = (math.ceil(room[-1] / per_line) | 1) * per_line
        pointer = self.code.at_entry(self._pointer, self.size)
        self.size += math.ceil(math.prod(room or shape) * lanes * dtype.itemsize / CACHE_LINE) * CACHE_LINE
        return Buffer(self.code, pointer, shape, row_major(room or shape), dtype, lanes)

    def local(self, shape: tuple[int, ...], dtype: np.dtype, level: Level) -> Buffer:
        """On the stack, from where LLVM moves it into registers if all its indices are constants."""
        lanes = self.lanes(level)
        pointer = self.code.allocate(f"[{math.prod(shape) * lanes * dtype.itemsize} x i8], align {CACHE_LINE}")
        return Buffer(self.code, pointer, shape, row_major(shape), dtype, lanes)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
