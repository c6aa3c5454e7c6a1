"""Arrays that the code of one fit may index as it likes, where its own small arrays must be read whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shared:
    """An operand of a pass that has no batch axes."""

    value: Any


@dataclass(frozen=True)
class Columns:
    """Stands in for a host array (n, p) whose columns lie apart, as a data frame's do."""

    arrays: Sequence[np.ndarray]
    length: int
    dtype: np.dtype
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, len(self.arrays)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.arrays, self.dtype).reshape(self.shape[::-1]).T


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


def tabled(tree: Any, ndim: int) -> Any:
    return jax.tree.map(lambda array: Table.of(array, ndim), tree)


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
