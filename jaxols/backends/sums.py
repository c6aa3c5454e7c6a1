"""The reductions of a pass over one fit's rows, in plain XLA."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.backends.chunks import block_count
from jaxols.core.matrices import einsum
from jaxols.core.pair import Pair, exponent_above, grid_bits, power_of_two, rounded, two_sum, widened
from jaxols.core.passes import Greatest, Products, Reduction, map_reductions, merge
from jaxols.moments.double_word import BLOCK_ROWS

_FUSED = 10  # up to so many columns, XLA fuses products and sums, where it would store the factors of a matrix product


class Summer:
    """Sums terms(row) over rows, in blocks. While blocks are merged, all sums of floats are Pairs."""

    def __init__(self, terms: Callable[[Any], Any], rows: Any, block_rows: int) -> None:
        self._terms = jax.jit(terms)
        row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), rows)
        self._model = self._terms.eval_shape(row)
        reductions = jax.tree.leaves(self._model, lambda term: isinstance(term, Reduction))
        self.block_rows = BLOCK_ROWS if any(map(_is_pair, reductions)) else block_rows

    def of_rows(self, rows: Any, slab_elements: int) -> Any:
        """A slab of so many elements at a time."""
        n, p = len(jax.tree.leaves(rows)[0]), max(a.size for a in jax.tree.leaves(self._model))
        slab_blocks = max(slab_elements // ((p + 2) * (self.block_rows + p)), 1)
        slabs = math.ceil(n / (slab_blocks * self.block_rows))
        blocks = block_count(n // slabs, self.block_rows)
        size = n // (slabs * blocks) * blocks

        @jax.jit
        def slab(i: Any) -> Any:
            own = jax.tree.map(
                lambda a: lax.dynamic_slice_in_dim(a, i * size, size, allow_negative_indices=False), rows
            )
            own = jax.tree.map(lambda a: a.reshape(blocks, size // blocks, *a.shape[1:]), own)
            return self.of_blocks(jax.vmap(lambda block: map_reductions(_reduce, jax.vmap(self._terms)(block)))(own))

        if slabs == 1:
            total = slab(0)
        else:
            nothing = map_reductions(_nothing, self._model, slab.eval_shape(0))
            total = lax.fori_loop(0, slabs, lambda i, total: self.merged(total, slab(i)), nothing)
        if slabs * size == n:
            return total
        return self.merged(total, self.of_rows(jax.tree.map(lambda a: a[slabs * size :], rows), slab_elements))

    def of_blocks(self, totals: Any) -> Any:
        """Merge totals that lie along the first axis."""

        def of_blocks(term: Reduction, a: Any) -> Any:
            if isinstance(term, Greatest) or not jnp.issubdtype(rounded(a).dtype, jnp.floating):
                return a.max(0) if isinstance(term, Greatest) else a.sum(0, dtype=a.dtype)
            a = a if isinstance(a, Pair) else widened(a)
            return a[0] if len(a.hi) == 1 else a.sum(0)

        return map_reductions(of_blocks, self._model, totals)

    def merged(self, a: Any, b: Any) -> Any:
        return map_reductions(merge, self._model, a, b)

    def finished(self, totals: Any) -> Any:
        """Each in the precision of its terms."""
        return map_reductions(lambda term, a: a if _is_pair(term) else rounded(a), self._model, totals)


def _is_pair(term: Reduction) -> bool:
    return isinstance(term, Products) and isinstance(term.left, Pair)


def _nothing(term: Reduction, model: Any) -> Any:
    return jax.tree.map(lambda a: jnp.full(a.shape, -np.inf if isinstance(term, Greatest) else 0, a.dtype), model)


def _reduce(term: Reduction) -> Any:
    """Over the first axis."""
    if not isinstance(term, Products):
        return term.value.max(0) if isinstance(term, Greatest) else term.value.sum(0, dtype=term.value.dtype)
    left, right = jax.tree.map(lambda a: a.reshape(len(a), math.prod(a.shape[1:])), (term.left, term.right))
    total = _exact_products(left, right) if isinstance(left, Pair) else _products(left, right)
    return jax.tree.map(lambda a: a.reshape(rounded(term.left).shape[1:] + rounded(term.right).shape[1:]), total)


def _products(left: Array, right: Array) -> Array:
    if max(left.shape[1], right.shape[1]) <= _FUSED:
        return (left[:, :, None] * right[:, None]).sum(0)
    return einsum("ni,nj->ij", left, right)


def _exact_products(left: Pair, right: Pair) -> Pair:
    """Each column is cut into three slices on a fixed grid. Products of the leading slices then sum without rounding,
    in any order, so ordinary matrix products do the work (Ozaki, Ogita, Oishi and Rump, 2012).
    """
    (head, middle, tail, rest, grid), (head2, middle2, tail2, rest2, grid2) = _slices(left), _slices(right)
    leading = two_sum(_products(head, head2), _products(head, middle2) + _products(middle, head2))
    small = functools.reduce(jnp.add, map(_products, (head, tail, rest), (tail2, head2, rest2)))
    return (leading + small).scaled(grid[:, None] * grid2)


def _slices(columns: Pair) -> tuple[Array, ...]:
    """Whole grid steps, whole finer steps, what is left, the sum of the last two, and the grid's step."""
    dtype, norm = columns.hi.dtype, jnp.sqrt((columns.hi**2).sum(0))
    exponent = jnp.where(norm > 0, exponent_above(norm), 0) - grid_bits(dtype)
    finer = 2.0 ** (grid_bits(dtype) + 1 - math.ceil(math.log2(len(columns.hi)) / 2))
    columns = columns.scaled(power_of_two(-exponent, dtype))
    head = _nearest_integer(columns.hi)
    fraction = columns.hi - head
    middle = _nearest_integer(fraction * finer) * (1 / finer)
    return head, middle, (fraction - middle) + columns.lo, fraction + columns.lo, power_of_two(exponent, dtype)


def _nearest_integer(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
