"""Arithmetic on blocks of rows, in the form that XLA runs fastest.

A panel is some columns of a block. Few columns are one narrow panel each, (fits, blocks, rows), so that all their
products fuse into one pass. Many columns are one wide panel, (fits, blocks, rows, width), for a matrix product.
Code that treats a list of panels elementwise serves both.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxols.core import small
from jaxols.core.entries import Entries

Panels = Sequence[Array]

NARROW = 8
"""Up to this many columns of X, fused sums beat a matrix product."""

_SUMS_PER_PASS = 28  # more running sums than this no longer fit in a CPU's registers

einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)  # accelerators round products by default


class Block(NamedTuple):
    """Rows of some fits. An array that the fits share has 1 for their number."""

    columns: Panels  # of X, then y, each in its own type
    weight: Array | None

    def used(self) -> Array:
        """Which rows count: those with no NaN and a weight other than zero."""
        known = [a == a for a in (*self.columns, self.weight) if a is not None]  # faster in a fused sum than isnan
        use = every(known)
        return use if self.weight is None else use & (self.weight != 0)


def is_wide(panel: Array) -> bool:
    return panel.ndim == 4


def per_panel(values: Float[Array, "columns fits *blocks"], model: Panels) -> list[Array]:
    """A value for each column of each fit, laid out to broadcast against the panels."""
    if isinstance(values, Entries):
        return [value if model[0].ndim == 1 else value[:, None, None] for value in values.items]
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


def column_totals(terms: Panels, combine: Callable = lax.add, start: float = 0) -> Float[Array, "columns fits blocks"]:
    """Reduce each column over the rows."""
    return small.join(*(t if is_wide(terms[0]) else t[None] for t in panel_totals(terms, combine, start)))


def panel_totals(terms: Panels, combine: Callable = lax.add, start: float = 0, one_pass: bool = False) -> list[Array]:
    """Reduce each panel over the rows, to (fits, blocks) or (width, fits, blocks). Narrow ones share their passes."""
    initial = np.array(start, terms[0].dtype)
    if is_wide(terms[0]):
        return [jnp.moveaxis(lax.reduce(term, initial, combine, (2,)), -1, 0) for term in terms]
    terms = jnp.broadcast_arrays(*terms)
    size = len(terms) if one_pass else math.ceil(len(terms) / math.ceil(len(terms) / _SUMS_PER_PASS))
    groups = [list(terms[i : i + size]) for i in range(0, len(terms), size)]
    passes = [lax.reduce(g, [initial] * len(g), lambda a, b: list(map(combine, a, b)), (2,)) for g in groups]
    return [total for totals in passes for total in totals]


def whole_totals(terms: Panels) -> list[Array]:
    """panel_totals for float64 terms below 2**51 in size, in at most 2048 rows, each rounded to a whole number.

    A CPU vectorises sums of integers but not of floats, which makes this about three times as fast.
    """
    anchor = np.float64(1.5 * 2**52)  # added to a term, it leaves the whole number in the low bits
    as_integers = [lax.bitcast_convert_type(term + anchor, np.int64) for term in terms]
    excess = (np.full(1, anchor).view(np.int64) * terms[0].shape[2])[0]
    return [(total - excess).astype(np.float64) for total in panel_totals(as_integers)]


def upper_products(*factors: tuple[Panels, Panels]) -> list[Array]:
    """For each row, the upper triangle of the sum of u v' over the narrow factors (u, v)."""
    pairs = itertools.combinations_with_replacement(range(len(factors[0][0])), 2)
    return [functools.reduce(jnp.add, [u[i] * v[j] for u, v in factors]) for i, j in pairs]


def gram(*factors: tuple[Panels, Panels]) -> Float[Array, "k k fits blocks"]:
    """The sum of U'V over the factors (U, V), which must come out symmetric."""
    if not is_wide(factors[0][0][0]):
        return small.symmetric(column_totals(upper_products(*factors)))
    products = [einsum("fbni,fbnj->fbij", side_by_side(u), side_by_side(v)) for u, v in factors]
    return jnp.moveaxis(functools.reduce(jnp.add, products), (2, 3), (0, 1))
