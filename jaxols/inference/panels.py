"""The sandwich's arithmetic on blocks of rows, in the form that XLA runs fastest.

A panel is some columns of a block. Few columns are one narrow panel each, (fits, blocks, rows), so that all their
products fuse into one pass. Many columns are one wide panel, (fits, blocks, rows, width), for a matrix product.
Code that treats a list of panels elementwise serves both.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxols.backends.chunks import window
from jaxols.core import small
from jaxols.core.matrices import einsum, unpack_symmetric
from jaxols.core.rows import Rows

Panels = Sequence[Array]

NARROW = 8
"""Up to this many columns of X, fused sums beat a matrix product."""

_SUMS_PER_PASS = 28  # more running sums than this no longer fit in a CPU's registers


class Block(NamedTuple):
    """Rows of some fits. An array that the fits share has 1 for their number."""

    columns: Panels  # of X, then y, each in its own type
    weight: Array | None

    @classmethod
    def of(cls, rows: Rows, batch: tuple[int, ...], start: Array, size: int, narrow: bool, dtype: np.dtype) -> "Block":
        """All rows of so many fits of the flat batch, as one block."""
        X, y, weights = rows

        def panel(a: Array, column: int | None = None) -> Array:
            # A column that is cut out on its own is read in place. One cut from a common slice makes XLA copy that.
            part = window(a, batch, start, size, column)
            return part.reshape(len(part), 1, y.shape[-1], *([] if narrow else [math.prod(part.shape[2:])]))

        columns = [panel(X, j) for j in range(X.shape[-1])] if narrow else [panel(X)]
        return cls([*columns, panel(y)], None if weights is None else panel(weights).astype(dtype))


def is_wide(panel: Array) -> bool:
    return panel.ndim == 4


def per_panel(values: Float[Array, "columns fits *blocks"], model: Panels) -> list[Array]:
    """A value for each column of each fit, laid out to broadcast against the panels."""
    values = values.reshape(*values.shape, *(1,) * (4 - values.ndim))
    if not is_wide(model[0]):
        return list(values)
    return jnp.split(jnp.moveaxis(values, 0, -1), np.cumsum([panel.shape[-1] for panel in model])[:-1], -1)


def every(conditions: Panels) -> Array:
    """For each row, whether all columns meet their condition."""
    return functools.reduce(jnp.logical_and, [a.all(-1, keepdims=True) if is_wide(a) else a for a in conditions])


def row_sum(terms: Panels) -> Array:
    return functools.reduce(jnp.add, [a.sum(-1, keepdims=True) if is_wide(a) else a for a in terms])


def times_triangular(columns: Panels, matrix: Float[Array, "k k fits"]) -> Panels:
    """The columns times each fit's upper triangular matrix."""
    if is_wide(columns[0]):
        return [einsum("fbni,ijf->fbnj", side_by_side(columns), matrix)]
    factors = [per_panel(matrix[: j + 1, j], columns) for j in range(len(columns))]
    return [row_sum([a * factor for a, factor in zip(columns, own, strict=False)]) for own in factors]


def side_by_side(panels: Panels) -> Array:
    shape = np.broadcast_shapes(*(panel.shape[:-1] for panel in panels))
    return jnp.concatenate([jnp.broadcast_to(panel, (*shape, panel.shape[-1])) for panel in panels], -1)


def column_totals(terms: Panels) -> Float[Array, "columns fits blocks"]:
    """Sum each column over the rows. Narrow panels share their passes."""
    if is_wide(terms[0]):
        return small.join(*(jnp.moveaxis(term.sum(2), -1, 0) for term in terms))
    terms, zero = jnp.broadcast_arrays(*terms), np.zeros((), terms[0].dtype)
    size = math.ceil(len(terms) / math.ceil(len(terms) / _SUMS_PER_PASS))
    groups = [list(terms[i : i + size]) for i in range(0, len(terms), size)]
    passes = [lax.reduce(g, [zero] * len(g), lambda a, b: list(map(lax.add, a, b)), (2,)) for g in groups]
    return jnp.stack([total for totals in passes for total in totals])


def gram(columns: Panels) -> Float[Array, "k k fits blocks"]:
    """The sums of the products of the columns."""
    if not is_wide(columns[0]):
        return unpack_symmetric(column_totals([u * v for u, v in itertools.combinations_with_replacement(columns, 2)]))
    joined = side_by_side(columns)
    return jnp.moveaxis(einsum("fbni,fbnj->fbij", joined, joined), (2, 3), (0, 1))
