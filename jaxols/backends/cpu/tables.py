"""Tables as a kernel reads them: by the addresses of their entries, so that any strides and columns will do."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.backends.cpu import elementwise
from jaxols.backends.cpu.allocation import address
from jaxols.core.tables import Columns, Shared, Table


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Addressed(Table):
    """whole holds the addresses of the first row's entries, the last row and the rows' stride, and the number type.

    series holds how many bytes further on the fit's own series begins, unless there is only one.
    """

    def __getitem__(self, rows: Any) -> Any:
        first_row, extent, model = self.whole.value
        distance = sum(self.series, rows.astype(np.int64).clip(0, extent[0]) * extent[1])
        return elementwise.load(jnp.expand_dims(distance, range(-first_row.ndim, 0)), first_row, model)


def addressed(tree: Any, alive: list) -> Any:
    """The tree with its tables as addresses, which are valid for as long as the list alive is."""

    def one(table: Any) -> Any:
        if not isinstance(table, Table):
            return table
        alive.append(whole := _readable(table.whole.value))
        if isinstance(whole, Columns):
            first_row, strides = np.array(list(map(address, whole.arrays)), np.int64), (whole.dtype.itemsize,)
        else:
            entry, strides = np.indices(table.shape[1:], np.int64, sparse=True), whole.strides
            first_row = np.asarray(sum(map(np.multiply, entry, strides[len(table.series) + 1 :]), address(whole)))
        distances = [index * np.int64(stride) for index, stride in zip(table.series, strides, strict=False)]
        extent = np.array([table.shape[0] - 1, strides[len(table.series)]], np.int64)
        return Addressed(Shared((first_row, extent, np.zeros((), whole.dtype))), (sum(distances),) if distances else ())

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Table))


def _readable(whole: Any) -> Any:
    """Columns must be alike, and floats of under four bytes are widened."""
    dtype = whole.dtype if whole.dtype.kind in "iub" or whole.dtype.itemsize >= 4 else np.dtype(np.float32)
    if isinstance(whole, Columns):
        return Columns([np.ascontiguousarray(column, dtype) for column in whole.arrays], whole.length, dtype)
    return whole.astype(dtype, copy=False)
