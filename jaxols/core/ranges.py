"""The rows of fits that read some of a series: a group, a window, a block or a cluster."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxols.core.matrices import position
from jaxols.core.rows import Rows
from jaxols.core.tables import Table, entries, tabled


class Source(Protocol):
    """A pytree that makes a fit's rows, and can take the place of `Rows` in a pass."""

    @property
    def length(self) -> Int[Array, "*#batch"]:
        """The number of rows."""

    @property
    def capacity(self) -> int:
        """A bound on the sum of the lengths along the last batch axis, if no two of those fits share a row."""

    def at(self, index: Int[Array, ""]) -> Any:
        """One fit's row. From its length on, they count for nothing."""

    def sample(self) -> Any: ...


class Clock(NamedTuple):
    """The time by which rows fade: their position, unless it is given. Two parts keep the digits of narrow types."""

    halflife: Float[Array, "*#batch"]
    whole: Any = None  # (*#batch, n)
    part: Any = None


class Series(NamedTuple):
    """Tables of rows, and the order in which they count."""

    rows: Rows
    order: Table | None = None
    clock: Clock | None = None

    @classmethod
    def of(cls, rows: Rows, order: Any = None, clock: Clock | None = None) -> Series:
        ndim = rows.y.ndim - 1
        clock = clock and Clock(clock.halflife[..., None], *tabled(clock[1:], ndim))
        return cls(tabled(rows, ndim), tabled(order, ndim), clock)

    @property
    def length(self) -> int:
        return self.rows.y.shape[0]

    @property
    def columns(self) -> int:
        return self.rows.X.shape[1]

    def at(self, place: Array, present: Array | None = None, now: Array | None = None) -> Rows:
        """The row at this place in the order, faded as it is at the place now."""
        row = entries(self.rows, place if self.order is None else self.order[place])
        return row._replace(present=present, fade=None if now is None else self.fade(place, now))

    def fade(self, then: Array, now: Array) -> Array | None:
        if self.clock is None:
            return None
        halflife, whole, part = self.clock
        age = (now - then if whole is None else whole[now] - whole[then]).astype(halflife.dtype)
        age = age if part is None else age + (part[now] - part[then])
        return jnp.where(age < 0, 0, jnp.exp2(-abs(age) / halflife))  # a later row, or an age that overflows


class Layout(NamedTuple):
    """Range i holds the rows order[start[i] + step * j], for j up to length[i]. A negative entry is no row."""

    start: Int[Any, "*#batch count"]
    length: Int[Any, "*#batch count"]
    order: Int[Any, "*#batch n"] | None = None
    step: Int[Any, "*#batch 1"] | None = None


class Gap(NamedTuple):
    """Rows that a range passes over."""

    after: Int[Array, "*#batch"]  # so many of its own
    length: Int[Array, "*#batch"]


class Ranges(NamedTuple):
    """A `Source` of rows of a series, laid out as in `Layout`."""

    series: Series
    start: Int[Array, "*#batch"]
    length: Int[Array, "*#batch"]
    order: Table | None = None
    step: Int[Array, "*#batch"] | None = None
    gap: Gap | None = None
    now: Int[Array, "*#batch"] | None = None  # the place at which the rows' fading is taken

    @classmethod
    def of(cls, series: Series, layout: Layout) -> Ranges:
        return cls(series, layout.start, layout.length, tabled(layout.order, layout.start.ndim - 1), layout.step)

    @property
    def capacity(self) -> int:
        return self.series.length if self.order is None else self.order.shape[0]

    def at(self, index: Array) -> Rows:
        steps = index if self.gap is None else index + jnp.where(index < self.gap.after, 0, self.gap.length)
        place = self.start + (steps if self.step is None else steps * self.step)
        present = (index >= 0) & (index < self.length)
        if self.order is not None:
            place = self.order[place]
            present &= place >= 0
        return self.series.at(place, present, self.now)

    def sample(self) -> Rows:
        """As `sample_rows` picks it."""
        return jax.vmap(self.at)(position(3) * (jnp.maximum(self.length - 1, 0) >> np.int32(1)))
