"""Host rows that fall into ranges of any lengths, and their way through a device as padded batches.

Ranges of like length form a class, which is one batch shape to compile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxols.arrays import inputs, staging
from jaxols.core.rows import Rows

_LENGTHS = np.unique([factor << shift for shift in range(1, 30) for factor in (2, 3)])
_SMALL_JOB_LENGTHS = 8 ** np.arange(2, 11)
_WORTH_A_CLASS = 2**22  # elements of padding
_SMALL_CHUNK = 2**16  # elements


@dataclass(frozen=True)
class Columns:
    """Stands in for an array (n, p) whose columns lie apart, as a table's do. Only its rows can be indexed."""

    arrays: Sequence[np.ndarray]
    length: int
    dtype: np.dtype
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, len(self.arrays)

    def __getitem__(self, rows: slice) -> np.ndarray:
        out = np.empty((len(range(self.length)[rows]), len(self.arrays)), self.dtype)
        gather(self, rows, out)
        return out


class Layout(NamedTuple):
    """Range i holds the rows order[start[i] + step * j], for j up to length[i]."""

    start: Int[np.ndarray, " count"]
    length: Int[np.ndarray, " count"]
    order: Int[np.ndarray, " n"] | None = None
    step: int = 1

    @classmethod
    def of(cls, ids: Int[np.ndarray, " n"], count: int) -> Layout:
        """Of groups, whose rows keep their order. Groups that lie together or take turns need no sort."""
        n = len(ids)
        start, length, is_head = np.zeros(count, np.intp), np.zeros(count, np.intp), np.ones(n, bool)
        np.not_equal(ids[1:], ids[:-1], out=is_head[1:])
        if np.count_nonzero(is_head) <= count:
            heads = np.flatnonzero(is_head)
            start[ids[heads]], length[ids[heads]] = heads, np.diff(heads, append=n)
            if length.sum() == n:
                return cls(start, length)
        period = int((ids[1 : count + 1] == ids[0]).argmax()) + 1
        if len(np.unique(ids[:period])) == period and (ids[period:] == ids[:-period]).all():
            start, length = np.zeros_like(start), np.zeros_like(length)
            start[ids[:period]], length[ids[:period]] = np.arange(period), -((np.arange(period) - n) // period)
            return cls(start, length, None, period)
        length = np.bincount(ids.astype(np.intp, copy=False), minlength=count)
        return cls(np.cumsum(length) - length, length, stable_order(ids, count))

    def rows_of(self, chosen: np.ndarray, length: int, as_index: bool) -> Any:
        """The rows of these ranges: as a Lattice if they form one, else as an index of this length for each."""
        start, gaps = self.start[chosen], np.diff(self.start[chosen])
        if not as_index and self.order is None and (gaps == gaps[:1]).all() and np.ptp(self.length[chosen]) == 0:
            return Lattice(int(start[0]), int(gaps[:1].sum()), self.step)
        index = start[:, None] + self.step * np.arange(length)
        return index if self.order is None else self.order.take(index, mode="clip")

    def in_order(self) -> Layout:
        """The same groups, one after another in the order."""
        start = np.cumsum(self.length) - self.length
        if self.step == 1 and np.array_equal(start, self.start):
            return self
        order = np.repeat(self.start - self.step * start, self.length)
        order += np.arange(0, self.step * len(order), self.step)
        return Layout(start, self.length, order)


def stable_order(ids: Int[np.ndarray, " n"], count: int) -> Int[np.ndarray, " n"]:
    """argsort, by the quickest of NumPy's sorts for ids below count."""
    if count <= 2**16:
        return np.argsort(ids.astype(np.uint16), kind="stable")
    return np.sort(ids.astype(np.int64) << 32 | np.arange(len(ids))) & (2**32 - 1)


def filled(a: Any) -> np.ndarray:
    """With NaN in place of masked entries."""
    return a.astype(inputs.working_type(a)).filled(np.nan) if np.ma.isMaskedArray(a) else np.asarray(a)


def paddable(rows: Rows, xp: Any = np) -> Rows:
    """With weights if y cannot hold a NaN. A padding row has a weight of zero or, without weights, a NaN for y."""
    has_room = rows.weights is not None or jnp.issubdtype(rows.y.dtype, jnp.floating)
    return rows if has_room else rows._replace(weights=xp.ones(rows.y.shape, bool))


def padded_length(length: int, elements: int) -> int:
    """One of a few lengths: of very few, unless the job has many elements."""
    ladder = _SMALL_JOB_LENGTHS if elements <= _WORTH_A_CLASS // 16 else _LENGTHS
    return int(ladder[np.searchsorted(ladder, length)])


def readable(a: Any) -> Any:
    """An array of rows in a form that gather reads quickly."""
    if a is None or isinstance(a, Columns):
        return a
    a = filled(a)
    if a.ndim == 2 and a.flags.f_contiguous and not a.flags.c_contiguous:
        return Columns(list(a.T), len(a), a.dtype)
    return np.ascontiguousarray(a)


class Lattice(NamedTuple):
    """Evenly spaced ranges, which can be copied without an index: first + gap * i + step * j."""

    first: int
    gap: int
    step: int


def gather(a: Any, rows: slice | np.ndarray | Lattice, out: np.ndarray) -> None:
    if isinstance(a, Columns):
        for j, column in enumerate(a.arrays):
            gather(column, rows, out[..., j])
    elif isinstance(rows, Lattice):
        if a.ndim == 2 and a.size and rows.step > 1:  # NumPy copies a row faster as one item
            a, out = (x.view(f"V{a.shape[1] * a.itemsize}")[..., 0] for x in (a, out))
        strides = rows.gap * a.strides[0], rows.step * a.strides[0], *a.strides[1:]
        out[...] = np.lib.stride_tricks.as_strided(a[rows.first :], out.shape, strides)
    elif isinstance(rows, slice) or not isinstance(a, np.ndarray):
        out[...] = a[rows]
    elif out.flags.c_contiguous and out.dtype == a.dtype:
        a.take(rows, 0, out, mode="clip")
    else:
        out[...] = a.take(rows, 0, mode="clip")


def over_ranges(
    function: Callable[[Rows, Any, Any], Any],
    rows: Rows,
    layout: Layout,
    dtype: np.dtype,
    *,
    of_rows: Any = None,
    of_ranges: Any = None,
    by_row: bool = False,
    calls_lapack: bool = False,
) -> Any:
    """Apply function(rows, of_rows, of_ranges) to padded batches of ranges, and gather its results.

    of_rows and of_ranges are pytrees of arrays with an entry for each row and each range. Padding rows are missing
    ones. The results have an entry for each range or, with by_row, for each row of ranges that do not overlap.
    """
    n, p = rows.X.shape
    rows = paddable(rows)
    if n == 0:
        rows, of_rows = jax.tree.map(lambda a: np.zeros((1, *a.shape[1:]), a.dtype), (rows, of_rows))
    arrays, structure = jax.tree.flatten(jax.tree.map(readable, (rows, of_rows)))
    stager, outputs = staging.Stager(), staging.Outputs(n if by_row else len(layout.start))
    running = staging.turns(calls_lapack)

    def work(chunk: tuple[np.ndarray, int, int]) -> None:
        chosen, size, length = chunk
        padded = chosen.take(np.arange(size), mode="clip")
        lengths, index = layout.length[padded, None], layout.rows_of(padded, length, as_index=by_row)
        buffers = [stager.buffer(i, (size, length, *a.shape[1:]), a.dtype) for i, a in enumerate(arrays)]
        for a, buffer in zip(arrays, buffers, strict=True):
            filled_rows = lengths[0, 0] if isinstance(index, Lattice) else length
            gather(a, index, buffer[:, :filled_rows])
            buffer[:, filled_rows:] = 0
        (own, own_of_rows), shortest = jax.tree.unflatten(structure, buffers), lengths.min()
        marked, mark = (own.y, np.nan) if own.weights is None else (own.weights, 0)
        np.copyto(marked[:, shortest:], marked.dtype.type(mark), where=np.arange(shortest, length) >= lengths)
        with running:
            results = jax.block_until_ready(function(own, own_of_rows, jax.tree.map(lambda a: a[padded], of_ranges)))
        if by_row:
            inside = np.arange(length) < lengths[: len(chosen)]
            outputs.put(index[: len(chosen)][inside], results, lambda a: a[: len(chosen)][inside])
        else:
            outputs.put(chosen, results, lambda a: a[: len(chosen)])

    for length, members in _classes(layout.length, p):
        each = (p + 1) * length + (p + 2) ** 2
        size = staging.chunk_size(2**30, each // 2)
        if len(members) <= size // 4:
            size = max(1 << (len(members) - 1).bit_length(), size * _SMALL_CHUNK // staging.chunk_elements() // 2, 1)
        members = members[np.argsort(layout.start[members], kind="stable")]
        staging.in_threads(work, [(members[i : i + size], size, length) for i in range(0, len(members), size)], dtype)
    return outputs.result()


def _classes(lengths: np.ndarray, p: int) -> list[tuple[int, np.ndarray]]:
    """Padded lengths, each with its ranges. Shorter ranges join a longer class unless that wastes much."""
    longest = int(lengths.max())
    if (elements := longest * len(lengths) * (p + 1)) <= _WORTH_A_CLASS // 16:
        return [(padded_length(longest, elements), np.arange(len(lengths)))]
    rung = np.searchsorted(_LENGTHS, lengths)
    counts, joins = np.bincount(rung), np.arange(rung.max() + 1)
    current, waste = joins[-1], 0
    for i in np.flatnonzero(counts)[::-1]:
        waste += int(_LENGTHS[current] - _LENGTHS[i]) * int(counts[i]) * (p + 1)
        if waste > _WORTH_A_CLASS:
            current, waste = i, 0
        joins[i] = current
    rung = joins[rung]
    return [(int(_LENGTHS[i]), np.flatnonzero(rung == i)) for i in np.unique(joins[counts > 0])]
