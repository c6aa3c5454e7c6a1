"""Rows laid end to end, and the tallies of any ranges of them.

A range is a core of whole blocks and a few loose rows at either end. Cores are merged from runs of 1, 2, 4, ... blocks,
so the work hardly depends on their length, and no row outside a range has any part in its tally.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, Shaped

from jaxols.backends import chunks
from jaxols.core import small
from jaxols.core.rows import Plan, Rows
from jaxols.ranges import tally
from jaxols.ranges.tally import Loose, Tally

Leaf = Callable[[Loose, Plan], Tally]


class Clock(NamedTuple):
    """Time in half-lives. Its whole and fractional parts are apart, so that late differences keep their digits."""

    whole: Int[Array, " N"]
    part: Float[Array, " N"]


class Series(NamedTuple):
    """Rows fade by a clock, or by a half-life that counts rows, or not at all."""

    X: Shaped[Array, "p N"]
    y: Shaped[Array, " N"]
    weights: Shaped[Array, " N"] | None = None
    halflife: Clock | Float[Array, ""] | None = None

    @classmethod
    def of(cls, rows: Rows, halflife: Clock | Array | None = None) -> Series:
        # Folding constants or the caller's arithmetic in would undo Pairs.
        X, y, weights = lax.optimization_barrier(rows)
        return cls(X.T, y, weights, halflife)

    def at(self, index: Array, inside: Any = True, now: Array | None = None) -> Loose:
        """The rows at these positions, faded as they are at the row now."""
        weights = None if self.weights is None else pick(self.weights, index)
        fade = None if now is None else self.fade(index, now)
        return Loose(pick(self.X, index), pick(self.y, index), weights, inside, fade)

    def fade(self, then: Array, now: Array) -> Any:
        if self.halflife is None:
            return None
        if not isinstance(self.halflife, Clock):
            return jnp.exp2(jnp.minimum(then - now, 0).astype(self.halflife.dtype) / self.halflife)
        whole, part = (pick(a, then) - pick(a, now) for a in self.halflife)
        return jnp.exp2(jnp.minimum(whole.astype(part.dtype) + part, 0))

    def finite(self) -> Series:
        return Series(*Loose(*self[:3]).finite()[:3], self.halflife)


class Ranges(NamedTuple):
    """The rows from start up to stop. Neither ever decreases."""

    start: Int[Array, " count"]
    stop: Int[Array, " count"]


class Cores(NamedTuple):
    """The tallies of the whole blocks in each range. Ranges with the same blocks share one."""

    tallies: Tally
    slot: Int[Array, " count"]


class Summer(NamedTuple):
    """A way to tally ranges."""

    leaf: Leaf
    plan: Plan
    most: int  # rows in a range
    block: int

    @classmethod
    def of(cls, leaf: Leaf, plan: Plan, most: int, p: int, spacing: int = 1) -> Summer:
        """spacing is the number of rows of the series for each range."""
        block = max(p, min(spacing // 4, 64), 8 if leaf is tally.plain else 32)
        return cls(leaf, plan, most, 1 << (block - 1).bit_length())

    @property
    def loose_rows(self) -> int:
        return min(self.most, 2 * self.block)

    def chunk_size(self, count: int, p: int, copies: int = 4) -> int:
        return chunks.chunk_size(count, (p + 2) * (self.loose_rows + 2 * (p + 2)) * copies)

    def cores(self, series: Series, ranges: Ranges, differentiable: bool = False) -> Cores | None:
        """None if the ranges are so short that all their rows are loose."""
        if self.most <= 2 * self.block:
            return None
        blocks = max(len(series.y) // self.block, 1)
        first, last = self._whole_blocks(ranges)
        slot = positions(len(first))
        if len(slot) > 2 * blocks + 2:
            slot = first + last
            first, last = (jnp.zeros(2 * blocks + 4, np.int32).at[slot].set(a) for a in (first, last))
        count = last - first

        def of_blocks(chosen: Array) -> Tally:
            index = chosen * self.block + positions(self.block)[:, None]
            return self.leaf(series.at(index, True, index[-1]), self.plan)

        def double(level: Array, state: tuple[Tally, Array]) -> tuple[Tally, Array]:
            """The runs double in length. Each core takes on the run at its end, if its length has that bit."""
            (tallies, end), length = state, np.int32(1) << level
            grows = jnp.concatenate([jnp.ones(blocks, bool), count & length > 0])
            later = end + jnp.where(grows, length, 0)
            run = tally.only_if(grows, jax.tree.map(lambda a: pick(a, jnp.minimum(end, blocks - 1)), tallies))
            older = tally.faded(tallies, series.fade(end * self.block - 1, later * self.block - 1))
            return tally.merge(older, small.settle(run)), later

        runs = mapped(of_blocks, blocks, self.chunk_size(blocks, len(series.X)))
        tallies = jax.tree.map(lambda a: jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, len(count))]), runs)
        tallies = tally.only_if(positions(blocks + len(count)) < blocks, tallies)
        levels = np.int32((self.most // self.block).bit_length()) if differentiable else 32 - lax.clz(count.max())
        tallies, _ = lax.fori_loop(
            np.int32(0), levels, double, (tallies, jnp.concatenate([positions(blocks) + 1, first]))
        )
        return Cores(jax.tree.map(lambda a: a[..., blocks:], tallies), slot)

    def tallies(self, series: Series, ranges: Ranges, cores: Cores | None, chosen: Array) -> Tally:
        """Those of the chosen ranges, each faded as it is at its last row."""
        start, stop = ranges = Ranges(*(pick(a, chosen) for a in ranges))
        if cores is None:
            index = start + positions(self.loose_rows)[:, None]
            return self.leaf(series.at(index, index < stop, stop - 1), self.plan)
        first, last = (a * self.block for a in self._whole_blocks(ranges))
        step = positions(2 * self.block)[:, None]
        index = jnp.where(step < self.block, start, last - self.block) + step
        inside = index < jnp.where(step < self.block, jnp.minimum(first, stop), stop)
        core = jax.tree.map(lambda a: pick(a, pick(cores.slot, chosen)), cores.tallies)
        core = small.settle(tally.faded(core, series.fade(last - 1, stop - 1)))
        return tally.merge(core, self.leaf(series.at(index, inside, stop - 1), self.plan))

    def every(self, series: Series, ranges: Ranges) -> Tally:
        """The tallies of all ranges, as a differentiable function of the series."""
        cores, count = self.cores(series, ranges, differentiable=True), len(ranges.start)
        return self.tallies(series, ranges, cores, positions(count))

    def _whole_blocks(self, ranges: Ranges) -> tuple[Array, Array]:
        first = -(-ranges.start // self.block)
        return first, jnp.maximum(ranges.stop // self.block, first)


def positions(count: int) -> Int[Array, " count"]:
    return jnp.arange(count, dtype=np.int32)


def pick(a: Array, index: Array) -> Array:
    """The entries at these positions of the last axis. A position out of range gets the nearest."""
    if a.ndim < 3 or a.size >= 2**32:
        return jnp.take(a, index, -1, mode="clip")
    # From a flat array, or XLA would lay the matrices out with the batch first, which does not vectorise.
    starts = np.arange(0, a.size, a.shape[-1], dtype=np.uint32).reshape(*a.shape[:-1], 1)
    return jnp.take(a.ravel(), starts + jnp.clip(index, 0, a.shape[-1] - 1).astype(np.uint32), mode="clip")


def mapped(function: Callable[[Array], Any], count: int, size: int) -> Any:
    """function(positions) for so many positions, size at a time. Its results have the batch last."""
    if size >= count:
        return function(positions(count))
    parts = lax.map(lambda first: function(first + positions(size)), positions(math.ceil(count / size)) * size)
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1)[..., :count], parts)
