"""A kernel's arguments, and what it works out from them for each vector of fits.

    void run(i64 *pointers, i64 *layout, void *scratch, i64 first, i64 stop, i64 phase)

It does the fits from first to stop. Sizes and strides are in the layout, so a kernel serves every shape of one width.

    pointers   the list of chosen fits, or 0 for all; the inputs; the results; the totals
    layout     rows; fits that share their shared inputs; batch axes;
               for each input: row stride, column stride, and the distance to the next vector of fits;
               for each batch axis, from the fastest: size, each input's stride, and the strides of the two batches

The inputs are the arrays of the rows, their samples, and the given arrays. Results and totals are contiguous, over the
whole batch if they vary, and otherwise over the batch of the shared inputs. For stretches of a series, the rows
are those of the series, and the strides of the two batches count rows.
"""

import contextlib
import enum
from collections.abc import Sequence

from jaxols.backends.cpu.code import INDEX, Code, Index, Value, Variable
from jaxols.backends.cpu.transfer import Source
from jaxols.backends.graph import Level, Node

ARGUMENTS = "ptr %pointers, ptr %layout, ptr noalias %scratch, i64 %first, i64 %stop, i64 %phase"

_HEADER, _PER_INPUT = 3, 3  # numbers in the layout


class Phase(enum.IntEnum):
    """A long fit is cut into blocks, whose totals are merged between two calls."""

    WHOLE = 0
    SUM = 1  # write the totals, and no results
    FINISH = 2  # read the totals, and no rows


def argument(code: Code, name: str) -> Value:
    return Value(code, f"%{name}", INDEX)


class Frame:
    """The fits from first on that fill one vector. Spare lanes repeat one of them, down to its last store."""

    def __init__(self, code: Code, inputs: Sequence[Node], first: Value, lanes: int, shares: bool) -> None:
        """shares is whether some inputs are the same only for runs of fits."""
        self._code, self._inputs, stop = code, inputs, argument(code, "stop")
        self.count = code.least(stop - first, lanes)
        fits, chosen = Variable(code.least(code.lane_numbers(lanes) + first, stop - 1)), self._pointer(0)
        with code.unless(code.equal(chosen, 0)):
            addresses = fits.get() * INDEX.itemsize + chosen
            fits.set(code.vector([code.load(code.as_pointer(code.lane(addresses, i))) for i in range(lanes)]))

        design = code.constant(0)
        if shares:
            design = code.lane(fits.get(), 0) // self._layout(1)
            is_alike = code.less(fits.get(), (design + 1) * self._layout(1))
            self.count = code.least(self.count, sum(code.select(code.lane(is_alike, i), 1, 0) for i in range(lanes)))
            fits.set(code.select(is_alike, fits.get(), code.lane(fits.get(), 0)))
        self.is_fresh = code.binary("xor", code.equal(code.load("%scratch"), design), 1)
        """Whether the scratch area still lacks what these fits share."""
        code.store(design, "%scratch")
        *self._addresses, own, shared = self._offsets(fits, lanes)
        self.places = {Level.VARYING: own, Level.SHARED: shared}
        """Each lane's flat position in the whole batch, and in that of the shared inputs."""

    @property
    def rows(self) -> Value:
        return self._layout(0)

    def is_in(self, phase: Phase) -> Value:
        return self._code.equal(argument(self._code, "phase"), phase.value)

    def unless_done(self, level: Level) -> contextlib.AbstractContextManager:
        """What is shared is done only for the first fits that share it."""
        return self._code.when(self.is_fresh) if level == Level.SHARED else contextlib.nullcontext()

    def source(self, node: Node) -> Source:
        number = self._inputs.index(node)
        addresses = self._addresses[number]
        strides = (self._layout(_HEADER + _PER_INPUT * number + i) for i in range(_PER_INPUT))
        return Source(addresses if node.level == Level.VARYING else self._code.lane(addresses, 0), *strides)

    def output(self, number: int, size: int, place: Value) -> Value:
        """The address of a fit's part of a result or, counting on after those, of a total. size is in bytes."""
        return self._pointer(1 + len(self._inputs) + number) + place * size

    def _offsets(self, fits: Variable, lanes: int) -> list[Value]:
        """Unravel the flat positions, and apply each input's strides and those of the two batches."""
        code, inputs, axes = self._code, len(self._inputs), self._layout(2)
        starts = [*map(self._pointer, range(1, 1 + inputs)), 0, 0]
        offsets = [Variable(code.constant(start, INDEX, lanes)) for start in starts]
        for axis in code.range(0, axes):
            record, index = axis * (1 + len(offsets)) + (_HEADER + _PER_INPUT * inputs), Variable(fits.get())
            with code.when(code.less(axis + 1, axes)):
                fits.set(fits.get() // self._layout(record))
                index.set(index.get() - fits.get() * self._layout(record))
            for i, offset in enumerate(offsets):
                offset.set(offset.get() + index.get() * self._layout(record + (1 + i)))
        return [offset.get() for offset in offsets]

    def _layout(self, position: Index) -> Value:
        return self._code.load(self._code.at("%layout", position, INDEX.itemsize))

    def _pointer(self, position: int) -> Value:
        return self._code.load(self._code.at("%pointers", position, INDEX.itemsize))
