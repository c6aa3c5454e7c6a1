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
    """whole holds the addresses of the first row's entries, the rows' stride, the last row, and the number type.

    series holds how many bytes further on the fit's own series begins, unless there is only one. That and the stride
    have an entry for each column only if the columns differ in them, since those then take longer to read.
    """

    def __getitem__(self, rows: Any) -> Any:
        first_row, stride, last_row, model = self.whole.value
        rows = jnp.expand_dims(rows.astype(np.int64).clip(0, last_row), range(-first_row.ndim, 0))
        return elementwise.load(sum(self.series, rows * stride), first_row, model)


def addressed(tree: Any, alive: list) -> Any:
    """The tree with its tables as addresses, which are valid for as long as the list alive is."""

    def one(table: Any) -> Any:
        if not isinstance(table, Table):
            return table
        whole, axes = table.whole.value, len(table.series)
        if isinstance(whole, Columns):
            first_row = np.array(list(map(address, whole.arrays)), np.int64)
            of_each = np.array([column.strides for column in whole.arrays] or [(0,) * (axes + 1)], np.int64).T
            strides = of_each[:, 0] if (of_each == of_each[:, :1]).all() else of_each
        else:
            whole = whole if whole.dtype.kind in "iub" or whole.dtype.itemsize >= 4 else whole.astype(np.float32)
            strides, entry = np.array(whole.strides, np.int64), np.indices(table.shape[1:], np.int64, sparse=True)
            first_row = np.asarray(sum(map(np.multiply, entry, strides[axes + 1 :]), address(whole)))
        alive.append(whole)
        shared = first_row, strides[axes, ...], np.array(table.shape[0] - 1, np.int64), np.zeros((), whole.dtype)
        distances = list(map(np.multiply.outer, table.series, strides))
        return Addressed(Shared(shared), (sum(distances),) if distances else ())

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Table))
