"""HAC and Driscoll-Kraay errors on a calendar. The scores lie in a slot for each period, which may be empty."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxols.arrays import inputs
from jaxols.core.backend import Job
from jaxols.core.ranges import Layout
from jaxols.core.rows import Plan
from jaxols.derivatives import jobs
from jaxols.estimators import periods, ties
from jaxols.estimators.groups import Grouping
from jaxols.estimators.rolling import Windowing
from jaxols.frames.calendar import Calendar
from jaxols.inference.covariance import Kind
from jaxols.jobs import robust
from jaxols.jobs.groups import Groups
from jaxols.jobs.robust import Slots
from jaxols.jobs.windows import Windows
from jaxols.solve.solution import Solution

_ROWS_AT_ONCE = 2**22  # of pooled windows


class Serial(NamedTuple):
    """The rows in the order of their group and time."""

    kind: Kind
    calendar: Calendar
    rows: np.ndarray  # of the table
    places: np.ndarray  # in the calendar
    group: np.ndarray
    is_new_time: np.ndarray | None  # for Driscoll-Kraay

    def is_needed(self) -> bool:
        """Whether the errors differ from those of consecutive rows."""
        skips = (np.diff(self._position()) != 1) & (np.diff(self.group) == 0)
        return self.kind.sums_times or (self.kind.lags > 0 and bool(skips.any()))

    def of_groups(self, solution: Solution, groups: Groups, plan: Plan) -> Solution:
        slots = self._slots(self._position(), np.arange(len(self.rows)), self.group, self.rows)
        return self._with_errors(solution, groups, plan, slots)

    def of_windows(self, solution: Solution, windows: Windows, plan: Plan, last: np.ndarray) -> Solution:
        """For the windows that end in these rows."""
        start = (last + 1 - windows.window).clip(0 if windows.earliest is None else windows.earliest[last])
        position, everything = self._position(), np.arange(len(self.rows))
        if not self.kind.sums_times and (np.diff(position)[np.diff(self.group) == 0] > 0).all():
            held = self._slots(position, everything, self.group, everything).of_fits.order
            slot = np.flatnonzero(held >= 0).astype(np.int32)  # type: ignore[operator]
            shared = Layout(slot[start], slot[last] + 1 - slot[start], held)
            return self._with_errors(
                solution, windows._replace(lasts=last), plan, Slots(shared), int(shared.length.max())
            )

        def of_some(chosen: np.ndarray) -> Solution:
            """Each gets slots of its own."""
            length = (last + 1 - start)[chosen]
            owner = np.repeat(np.arange(len(chosen)), length)
            members = np.arange(len(owner)) + (start[chosen] - np.cumsum(length) + length)[owner]
            slots = self._slots(position, members, owner, members)
            return self._with_errors(
                jax.tree.map(lambda a: a[chosen], solution), windows._replace(lasts=last[chosen]), plan, slots
            )

        cuts = np.flatnonzero(np.diff(np.cumsum(last + 1 - start) // _ROWS_AT_ONCE)) + 1
        return jax.tree.map(lambda *parts: np.concatenate(parts), *map(of_some, np.split(np.arange(len(last)), cuts)))

    def _position(self) -> np.ndarray:
        """Each row's period. For HAC, those of different entities are further apart than any lag."""
        if self.is_new_time is None or self.calendar.periods is None:
            return periods.slots(self.calendar.steps, self.kind.lags)[self.places]
        position, length = self.calendar.periods.take(self.places).scale(self.is_new_time)
        return position // length

    def _slots(self, position: np.ndarray, members: np.ndarray, owner: np.ndarray, addresses: np.ndarray) -> Slots:
        """For fits with these members, which a job finds at these addresses. No lag sees more of a gap than itself."""
        order = np.lexsort((position[members], owner))
        is_first, steps = periods.is_new(owner), np.diff(position[members[order]], prepend=0)
        slot = np.cumsum(np.where(is_first, 1, np.minimum(steps, self.kind.lags + 1))) - 1
        count, addresses = int(slot[-1]) + 1, addresses[order].astype(np.int32)
        if count > min(inputs.MAX_ROWS, 2**26 + 16 * len(slot)):
            raise ValueError(f"{self.kind.name} would reach over {count:,} periods in all. Use fewer lags.")
        of_fits = _between(np.r_[slot[is_first], count])
        if self.kind.sums_times:
            of_slots = _between(np.searchsorted(slot, np.arange(count + 1)))._replace(order=addresses)
            return Slots(of_fits, of_slots, np.repeat(owner[is_first].astype(np.int32), of_fits.length))
        held = np.full(count, -1, np.int32)
        held[slot] = addresses
        return Slots(of_fits._replace(order=held))

    def _with_errors(
        self, solution: Solution, data: Groups | Windows, plan: Plan, slots: Slots, most: int | None = None
    ) -> Solution:
        return jobs.with_covariance(
            Job(robust.of_slots, robust.Options(plan, most)), solution, data.rows, data, self.kind, slots
        )


@dataclass(frozen=True)
class SerialGrouping(Grouping):
    serial: Serial

    def with_covariance(self, solution: Solution, groups: Groups, plan: Plan, kind: Kind) -> Solution:
        return self.serial.of_groups(solution, groups, plan)


@dataclass(frozen=True)
class SerialWindowing(Windowing):
    serial: Serial

    def with_covariance(self, solution: Solution, own: Windows, plan: Plan, kind: Kind) -> Solution:
        """Once for the rows that share a window."""
        ends = self.placement.shared_ends
        last, which = np.unique(
            np.arange(len(own.rows.y), dtype=np.int32) if ends is None else ends, return_inverse=True
        )
        return ties.taken(self.serial.of_windows(ties.taken(solution, last), own, plan, last), which)


def _between(edges: np.ndarray) -> Layout:
    return Layout(edges[:-1].astype(np.int32), np.diff(edges).astype(np.int32))
