"""Arrays that the code of one fit may index as it likes, where its own small arrays must be read whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxols.core.pair import Pair


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shared:
    """An operand of a pass that has no batch axes."""

    value: Any


@dataclass(frozen=True)
class Columns:
    """Stands in for a host array (*batch, n, p) whose columns lie apart, as those of a data frame or a Dataset do."""

    arrays: Sequence[np.ndarray]  # of one type, each (*batch, n)
    shape: tuple[int, ...]
    dtype: np.dtype
    types: tuple[np.dtype, ...]  # in which the columns came
    rests: Columns | None = None  # what rounding took from times and long integers

    @classmethod
    def of(
        cls, columns: Sequence[np.ndarray], shape: tuple[int, ...], types: Sequence[np.dtype] | None = None
    ) -> Columns:
        """Each broadcasts to the shape, (*batch, n), and is not copied for that."""
        dtype = np.result_type(*columns, np.float32) if columns else np.dtype(float)
        arrays = [np.broadcast_to(column.astype(dtype, copy=False), shape) for column in columns]
        return cls(arrays, (*shape, len(columns)), dtype, tuple(types or (column.dtype for column in columns)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, *shape: Any) -> Columns:
        """Only axes of length 1 may come or go."""
        *own, p = shape[0] if len(shape) == 1 else shape
        return Columns(
            [a.reshape(own) for a in self.arrays],
            (*own, p),
            self.dtype,
            self.types,
            self.rests and self.rests.reshape(*shape),
        )

    def __getitem__(self, index: Any) -> Columns:
        """Along the batch and the rows. After an ellipsis, the last index is the columns', and must take them all."""
        rests = self.rests and self.rests[index]
        index = index[:-1] if isinstance(index, tuple) and len(index) > 1 and index[0] is ... else index
        shape = np.broadcast_to(False, self.shape[:-1])[index].shape
        return Columns(
            [a[index] for a in self.arrays],
            (*shape, len(self.arrays)),
            self.dtype,
            self.types,
            rests,
        )

    def with_rests(self, rests: Sequence[np.ndarray | None]) -> Columns:
        """One for each column, or None where it has none."""
        if all(rest is None for rest in rests):
            return self
        types = tuple(own if rest is None else np.dtype(np.int64) for own, rest in zip(self.types, rests, strict=True))
        every = Columns.of([np.zeros(()) if rest is None else rest for rest in rests], self.shape[:-1])
        return replace(self, types=types, rests=every)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.moveaxis(np.array(self.arrays, self.dtype).reshape(self.shape[-1], *self.shape[:-1]), 0, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unrounded(Pair):
    """Stands in for an array of responses that are times or long integers: their floats, and what those lack."""

    @property
    def ndim(self) -> int:
        return self.hi.ndim

    def reshape(self, *shape: Any) -> Unrounded:
        return Unrounded(self.hi.reshape(*shape), self.lo.reshape(*shape))

    def __len__(self) -> int:
        return len(self.hi)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.hi)


def unrounded(values: Any, rest: np.ndarray | None) -> Any:
    return values if rest is None else Unrounded(values, rest)  # type: ignore[arg-type]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """An array with an entry for each row of some series, and the series that each fit reads."""

    whole: Shared  # (*series, n, ...)
    series: tuple[Int[Any, "*#batch 1"], ...]

    @classmethod
    def of(cls, array: Any, ndim: int) -> Table:
        """From an array with so many batch axes before its rows. The fits have one more axis, for those of a series."""
        sizes = array.shape[:ndim]
        indices = np.indices((*sizes, 1), np.int32, sparse=True)
        whole = array[tuple(0 if size == 1 else slice(None) for size in sizes)] if ndim else array
        return cls(Shared(whole), tuple(index for index, size in zip(indices, sizes, strict=False) if size > 1))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one series."""
        return self.whole.value.shape[len(self.series) :]

    def __getitem__(self, rows: Any) -> Any:
        """A row that is out of range gets the nearest."""
        whole, index = self.whole.value, (*self.series, rows.clip(0, self.shape[0] - 1))
        if isinstance(whole, np.ndarray):
            return whole[index]
        return whole.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def paired(tree: Any) -> Any:
    """With Pairs in place of Columns that have rests, which is how the mathematics takes them."""
    return jax.tree.map(lambda a: Pair(replace(a, rests=None), a.rests) if getattr(a, "rests", None) else a, tree)


def tabled(tree: Any, ndim: int) -> Any:
    return jax.tree.map(lambda array: Table.of(array, ndim), paired(tree))


def entries(tables: Any, rows: Any) -> Any:
    """These rows of each table in a pytree."""
    return jax.tree.map(lambda table: table[rows], tables, is_leaf=lambda node: isinstance(node, Table))


def map_batched(function: Any, tree: Any) -> Any:
    """Apply function to each array that has batch axes."""
    return jax.tree.map(lambda a: a if is_shared(a) else function(a), tree, is_leaf=is_shared)


def batched(tree: Any) -> list[Any]:
    """The arrays that have batch axes."""
    return [a for a in jax.tree.leaves(tree, is_shared) if not is_shared(a)]


def is_shared(node: Any) -> bool:
    return isinstance(node, Shared)
