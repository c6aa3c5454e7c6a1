"""Moves numbers between each lane's own array and a kernel's vectors: for any strides, and not a byte beside them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxols.backends.cpu.buffers import CACHE_LINE, Buffer, row_major
from jaxols.backends.cpu.code import INDEX, Code, Index, Value, Variable

_PARAMETERS = ("rows", "columns", "row_stride", "column_stride", "target_stride")


class Source(NamedTuple):
    """An array of up to two axes for each lane. Addresses and strides are in bytes."""

    addresses: Value
    row_stride: Value
    column_stride: Value
    to_next: Value  # from these fits to the ones that come next


class Prefetcher:
    """Asks for the next tile of rows a share at a time, so that the memory is busy while the arithmetic is."""

    def __init__(self, sources: Sequence[tuple[Source, int]], first: Value, tile: int, n: Value, shares: int) -> None:
        """Each source comes with the bytes in one of its rows. Rows that lie apart are left to the hardware."""
        self._code = code = first.code
        goes_on = code.less(first + tile, n)
        start = code.select(goes_on, first + tile, 0)
        self._streams = []
        for source, width in sources:
            size = code.select(code.equal(source.row_stride, width), code.least(n - start, tile) * width, 0)
            addresses = in_memory(source.addresses + code.select(goes_on, start * width, source.to_next))
            self._streams.append((addresses, source.addresses.lanes, size, Variable(code.constant(0))))
        self._shares, self._done = shares, Variable(code.constant(0))

    def finish(self) -> None:
        self._done.set(self._code.constant(self._shares))
        self.advance()

    def advance(self) -> None:
        code = self._code
        self._done.set(done := code.least(self._done.get() + 1, self._shares))
        for addresses, lanes, size, offset in self._streams:
            with code.repeat(offset, size * done // self._shares) as here:
                for lane in range(lanes):
                    code.prefetch(code.as_pointer(code.load(code.at(addresses, lane, INDEX.itemsize)) + here))
                offset.set(here + CACHE_LINE)


def prefetch_next(source: Source, rows: int) -> None:
    """Ask for the start of each of the next fits' rows."""
    code = source.addresses.code
    for row in code.range(0, rows):
        addresses = source.addresses + (source.to_next + source.row_stride * row)
        for lane in range(addresses.lanes):
            code.prefetch(code.as_pointer(code.lane(addresses, lane)))


def load(source: Source, target: Buffer, first_row: Index, rows: Index, vector_lanes: int) -> None:
    """Some rows of the source become the first of the target."""
    code, size = target.code, target.dtype.itemsize
    name = f"@load.{size}.{target.lanes}"
    if name not in code.others:
        code.others[name] = _loader(code, name, np.dtype(f"u{size}"), target.lanes, vector_lanes)
    addresses = in_memory(source.addresses + source.row_stride * first_row)
    columns, stride = (*target.shape, 1, 1)[1], (*target.strides, 1)[0]
    numbers = rows, columns, source.row_stride, source.column_stride, stride
    code.write(f"call void {name}(ptr {target.pointer}, ptr {addresses}, {', '.join(map(str, code.alike(*numbers)))})")


def store(source: Buffer, addresses: Value) -> None:
    """A contiguous varying array of at least as many elements as lanes goes to these addresses."""
    code, size = source.code, source.dtype.itemsize
    name = f"@store.{size}.{source.lanes}"
    if name not in code.others:
        code.others[name] = _storer(code, name, np.dtype(f"u{size}"), source.lanes)
    code.write(f"call void {name}(ptr {source.pointer}, ptr {in_memory(addresses)}, i64 {math.prod(source.shape)})")


def _storer(caller: Code, name: str, dtype: np.dtype, lanes: int) -> str:
    code = Code(f"void {name}(ptr noalias %source, ptr %addresses, i64 %length) noinline #0", caller.others)
    addresses, length = code.load("%addresses", INDEX, lanes), Value(code, "%length", INDEX)
    targets = [code.as_pointer(code.lane(addresses, lane)) for lane in range(lanes)]
    for turn in code.range(0, length, lanes):
        first = code.least(turn, length - lanes)
        corner = code.at("%source", first, lanes * dtype.itemsize)
        vectors = [code.load(code.at(corner, i, lanes * dtype.itemsize), dtype, lanes) for i in range(lanes)]
        for target, vector in zip(targets, _transposed(code, vectors), strict=True):
            code.store(vector, code.at(target, first, dtype.itemsize))
    return code.text()


def lane_by_lane(buffers: Sequence[tuple[Buffer, Value]]) -> Iterator[tuple[Buffer, Buffer]]:
    """For each lane in turn, its part of each buffer, and the contiguous array at its address."""
    if not buffers:
        return
    code, lists = buffers[0][0].code, [in_memory(addresses) for _, addresses in buffers]
    for lane in code.range(0, buffers[0][0].lanes):
        for (buffer, _), addresses in zip(buffers, lists, strict=True):
            pointer = code.as_pointer(code.load(code.at(addresses, lane, INDEX.itemsize)))
            yield buffer.of_lane(lane), Buffer(code, pointer, buffer.shape, row_major(buffer.shape), buffer.dtype, 1)


def copy_bytes(sources: Value, targets: Value, counts: Value) -> None:
    """So many for each lane."""
    code, name = sources.code, f"@copy.{counts.lanes}"
    if name not in code.others:
        code.others[name] = _copier(code, name, counts.lanes)
    with code.when(code.in_any_lane(code.less(0, counts))):
        code.write(f"call void {name}({', '.join(f'ptr {in_memory(a)}' for a in (sources, targets, counts))})")


def _copier(caller: Code, name: str, lanes: int) -> str:
    code = Code(f"void {name}(ptr %sources, ptr %targets, ptr %counts) noinline #0", caller.others)
    code.others["memcpy"] = "declare ptr @memcpy(ptr, ptr, i64)"
    for lane in code.range(0, lanes):
        source, target, count = (
            code.load(code.at(a, lane, INDEX.itemsize)) for a in ("%sources", "%targets", "%counts")
        )
        with code.when(code.less(0, count)):
            code.named(f"call ptr @memcpy(ptr {code.as_pointer(target)}, ptr {code.as_pointer(source)}, {count})")
    return code.text()


def in_memory(addresses: Value) -> str:
    pointer = addresses.code.allocate(f"[{addresses.lanes} x i64]")
    addresses.code.store(addresses, pointer)
    return pointer


def _loader(caller: Code, name: str, dtype: np.dtype, lanes: int, vector_lanes: int) -> str:
    """One function serves all arrays with items of one size. It goes along the axis on which they lie together."""
    parameters = ", ".join(f"i64 %{parameter}" for parameter in _PARAMETERS)
    code = Code(f"void {name}(ptr noalias %target, ptr %addresses, {parameters}) noinline #0", caller.others)
    rows, columns, row_stride, column_stride, target_stride = (Value(code, f"%{a}", INDEX) for a in _PARAMETERS)
    size, addresses = dtype.itemsize, code.load("%addresses", INDEX, lanes)
    bases = [code.as_pointer(code.lane(addresses, lane)) for lane in range(lanes)]

    is_dense = code.equal(column_stride, size) & code.equal(row_stride, columns * size)
    is_one_run = is_dense & code.equal(target_stride, columns)
    by_row = code.equal(column_stride, size) & code.less(vector_lanes - 1, columns)

    def chosen(one_run: Index, along_rows: Index, along_columns: Index) -> Value:
        return code.select(is_one_run, one_run, code.select(by_row, along_rows, along_columns))

    runs, length = chosen(1, rows, columns), chosen(rows * columns, columns, rows)
    run_stride, step = chosen(0, row_stride, column_stride), chosen(size, size, row_stride)
    target_run, target_step = chosen(0, target_stride, 1), chosen(1, 1, target_stride)
    in_vectors = code.equal(step, size) & code.less(vector_lanes - 1, length)
    is_packed = code.equal(target_step, 1)
    if lanes == 1:
        in_vectors &= is_packed
    gaps = code.equal(addresses - code.lane_numbers(lanes) * size, code.lane(addresses, 0))
    side_by_side = code.equal(
        code.value(INDEX, 1, f"zext i{lanes} {code.named(f'bitcast {gaps} to i{lanes}')} to i64"), 2**lanes - 1
    )

    for run in code.range(0, runs):
        starts = [code.at(base, run * run_stride) for base in bases]
        target = code.at("%target", run * target_run, lanes * size)
        with code.when(in_vectors & is_packed):  # the usual case, which is quicker for its constant step
            _copy_vectors(code, starts, target, 1, length, dtype, vector_lanes)
        with code.when(in_vectors), code.unless(is_packed):
            _copy_vectors(code, starts, target, target_step, length, dtype, vector_lanes)
        with code.unless(in_vectors):
            with code.when(side_by_side):
                for i in code.range(0, length):
                    pointer = code.at(starts[0], i * step)
                    code.prefetch(code.at(pointer, 2 * CACHE_LINE))
                    code.store(code.load(pointer, dtype, lanes), code.at(target, i * target_step, lanes * size))
            with code.unless(side_by_side):
                for i in code.range(0, length):
                    vector = code.vector([code.load(code.at(start, i * step), dtype) for start in starts])
                    code.store(vector, code.at(target, i * target_step, lanes * size))
    return code.text()


def _copy_vectors(
    code: Code, starts: Sequence[str], target: str, target_step: Index, length: Value, dtype: np.dtype, width: int
) -> None:
    element = len(starts) * dtype.itemsize
    for turn in code.range(0, length, width):
        first = code.least(turn, length - width)  # the last vector overlaps the one before
        vectors = _transposed(
            code, [code.load(code.at(start, first, dtype.itemsize), dtype, width) for start in starts]
        )
        corner = code.at(target, first * target_step, element)
        for i, vector in enumerate(vectors):
            code.store(vector, code.at(corner, i * target_step, element))


def _transposed(code: Code, rows: Sequence[Value]) -> list[Value]:
    """A square of vectors, turned by swapping ever larger blocks. A single vector stays as it is."""
    rows, lanes, gap = list(rows), len(rows), 1
    while gap < lanes:
        low = [lanes + j - gap if j & gap else j for j in range(lanes)]
        high = [lanes + j if j & gap else j + gap for j in range(lanes)]
        for i in (i for i in range(lanes) if not i & gap):
            rows[i], rows[i + gap] = (code.shuffle(rows[i], rows[i + gap], picks) for picks in (low, high))
        gap *= 2
    return rows
