"""The moments of long ranges that overlap, for work that hardly depends on their length.

A range is some whole blocks and the edge rows on either side. Whole blocks are merged from the nodes of a segment
tree, so no row outside a range has any part in its moments.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jaxols.core.backend import Backend, Batch
from jaxols.core.passes import Pass, nothing
from jaxols.core.ranges import Gap, Ranges, Series
from jaxols.core.rows import Plan
from jaxols.core.tables import entries, tabled
from jaxols.moments.double_word import EQUILIBRATION, double_word_moments, double_word_terms, given_equilibration
from jaxols.moments.merging import faded, merged, only_if
from jaxols.moments.moments import Moments, plain_moments, plain_terms, sampled_origin

_PLAIN = Pass(sampled_origin, plain_terms, plain_moments)
_DOUBLE_WORD = Pass(given_equilibration, double_word_terms, double_word_moments)


class Whole(NamedTuple):
    """The whole blocks of each range. Ranges with the same blocks may share an entry of the tables."""

    tables: Moments
    entry: Int[Array, "*#batch"]
    last_row: Int[Array, "*#batch"]  # at which their fading is taken

    def joining(self, plan: Plan, edges: Moments, series: Series, now: Array) -> Moments:
        """The moments of one range, from those of its edge rows."""
        return merged(plan, edges, faded(entries(self.tables, self.entry), series.fade(self.last_row, now)))


class Blocks(NamedTuple):
    """A way to cut ranges, along the last batch axis. Neither their starts nor their stops ever decrease."""

    backend: Backend
    plan: Plan
    size: int  # rows
    is_double_word: bool = False

    @property
    def most_edge_rows(self) -> int:
        """A range of no more rows is not cut."""
        return 2 * self.size

    def edges(self, series: Series, start: Array, stop: Array, now: Array) -> Ranges:
        first, last = self._span(start, stop)
        gap = Gap(first * self.size - start, (last - first) * self.size)
        return Ranges(series, start, stop - start - gap.length, gap=gap, now=now)

    def whole(self, series: Series, start: Array, stop: Array, most: int, wanted: Array | None = None) -> Whole:
        """No range has more than most rows."""
        xp, ndim, blocks = self.backend.xp, start.ndim - 1, max(series.length // self.size, 1)
        first, last = xp.broadcast_arrays(*self._span(start, stop))
        entry, last_row = _places(xp, first.shape[-1], ndim), last * self.size - 1
        if first.shape[-1] > 2 * blocks:  # as first and last never decrease, their sum tells them apart
            is_cut = last > first if wanted is None else (last > first) & wanted
            entry = xp.where(is_cut, first + last, 0)
            first, last = (self.backend.scatter(2 * blocks + 1, entry, xp.where(is_cut, a, 0)) for a in (first, last))
        return Whole(tabled(self._merged(series, blocks, first, last, most), ndim), entry, last_row)

    def _span(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """The first whole block, and the one after the last."""
        first = (start + self.size - 1) // self.size
        return first, self.backend.xp.where(stop - start > self.most_edge_rows, stop // self.size, first)

    def _merged(self, series: Series, blocks: int, first: Array, last: Array, most: int) -> Moments:
        backend, xp, ndim = self.backend, self.backend.xp, first.ndim - 1
        each, size = _places(xp, blocks, ndim), xp.full((1,) * first.ndim, self.size, np.int32)
        leaves = self._summed(Ranges(series, each * size, size, now=(each + 1) * size - 1))

        def tree_of(nodes: Moments) -> _Tree:
            return _Tree(tabled(nodes, ndim), series, size, xp.full_like(size, blocks))

        def grow(height: Array, state: tuple[Moments, Array]) -> tuple[Moments, Array]:
            """Add the parents of the nodes at this height. Any that are too many are overwritten or never read."""
            (nodes, offset), width = state, np.int32(blocks) >> height
            count = backend.bound(width >> 1, blocks // 2)
            given = tree_of(nodes), xp.full_like(size, offset), xp.full_like(size, height), 2 * each[..., :count]
            parents = backend.run(_PARENT, self.plan, None, given, Batch.of(given, ndim + 1, series.columns))
            return backend.overwritten(nodes, parents, offset + width, ndim), offset + width

        def with_room(a: Array) -> Array:
            return xp.concatenate([a, xp.zeros_like(a, shape=(*a.shape[:ndim], room, *a.shape[ndim + 1 :]))], ndim)

        heights, room = (
            backend.bound((last - first).max(), most // self.size).bit_length(),
            backend.bound(blocks, 2 * blocks),
        )
        nodes, _ = backend.repeat(max(heights - 1, 0), grow, (jax.tree.map(with_room, leaves), np.int32(0)))
        given, reading = (tree_of(nodes), first, last), _between(heights if self.plan.differentiated else None)
        return backend.run(reading, self.plan, None, given, Batch.of(given, ndim + 1, series.columns, solves=heights))

    def _summed(self, blocks: Ranges) -> Moments:
        batch = Batch.of(blocks, blocks.start.ndim, blocks.series.columns, most=self.size)
        if not self.is_double_word:
            return self.backend.run(_PLAIN, self.plan, blocks, None, batch)
        found = self.backend.run(EQUILIBRATION, self.plan, blocks, None, batch)
        return self.backend.run(_DOUBLE_WORD, self.plan, blocks, (found, None), batch)


def _places(xp: Any, count: int, ndim: int) -> Array:
    return xp.arange(count, dtype=np.int32).reshape(*(1,) * ndim, count)


class _Tree(NamedTuple):
    """The moments of single blocks, then those of aligned pairs, of fours and so on, each faded as at its last row."""

    nodes: Moments  # tables
    series: Series
    size: Int[Array, "*#batch"]
    blocks: Int[Array, "*#batch"]

    def node(self, offset: Array, height: Array, index: Array, now: Array) -> Moments:
        """offset is where the nodes of this height begin."""
        last_row = ((index + 1) << height) * self.size - 1
        return faded(entries(self.nodes, offset + index), self.series.fade(last_row, now))


def _parent(plan: Plan, totals: None, constants: None, given: tuple[_Tree, Array, Array, Array]) -> Moments:
    tree, offset, height, left = given
    now = ((left + 2) << height) * tree.size - 1
    return merged(plan, tree.node(offset, height, left, now), tree.node(offset, height, left + 1, now))


@functools.cache
def _between(heights: int | None) -> Pass:
    """Merges the blocks from first up to last. Reverse mode needs to know the heights beforehand."""

    def finish(plan: Plan, totals: None, constants: None, given: tuple[_Tree, Array, Array]) -> Moments:
        tree, first, last = given

        def climb(state: tuple[Moments, Array, Array, Array, Array]) -> tuple[Moments, Array, Array, Array, Array]:
            """Take the node at either end that has no sibling in the range."""
            moments, low, high, offset, height = state
            for index, end in ((low, low), (high - 1, high)):
                node = tree.node(offset, height, index, last * tree.size - 1)
                moments = merged(plan, moments, only_if((low < high) & (end & 1 == 1), node))
            return moments, (low + 1) >> 1, high >> 1, offset + (tree.blocks >> height), height + 1

        zero = jnp.zeros_like(first)
        start = jax.tree.map(jnp.zeros_like, entries(tree.nodes, zero)), first, last, zero, zero
        if heights is None:
            return lax.while_loop(lambda state: state[1] < state[2], climb, start)[0]
        return lax.fori_loop(0, heights, lambda _, state: climb(state), start)[0]

    return Pass(nothing, nothing, finish)


_PARENT = Pass(nothing, nothing, _parent)
