"""Double-word arithmetic: a number held as the sum of two floats, with about twice their digits.

After Dekker (1971). Every product that matters is exact, so XLA may fuse multiplies and adds as it likes. Sums and
differences use operators alone, so they serve NumPy arrays too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pair:
    """The value hi + lo, where lo lies below the last digit of hi."""

    hi: Array
    lo: Array

    def __getitem__(self, index: Any) -> Pair:
        return Pair(self.hi[index], self.lo[index])

    @property
    def T(self) -> Pair:
        return Pair(self.hi.T, self.lo.T)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.hi.shape

    @property
    def dtype(self) -> np.dtype:
        return self.hi.dtype

    def __neg__(self) -> Pair:
        return Pair(-self.hi, -self.lo)

    def __add__(self, other: Pair | Array) -> Pair:
        if isinstance(other, Pair):
            total = two_sum(self.hi, other.hi)
            return _renormalise(total.hi, total.lo + (self.lo + other.lo))
        total = two_sum(self.hi, other)
        return _renormalise(total.hi, total.lo + self.lo)

    def __sub__(self, other: Pair | Array) -> Pair:
        return self + -other

    def __mul__(self, other: Pair | Array) -> Pair:
        product = self._times(other)
        return _renormalise(product.hi, product.lo)

    def scaled(self, power_of_two: Array) -> Pair:
        return Pair(self.hi * power_of_two, self.lo * power_of_two)

    def sum(self, axis: int) -> Pair:
        zero = np.zeros((), self.hi.dtype)
        return lax.reduce(self, Pair(zero, zero), Pair.__add__, (axis % self.hi.ndim,))  # type: ignore[arg-type]

    def dot(self, other: Pair | Array, axis: int) -> Pair:
        """(self * other).sum(axis) for a short axis, renormalised only at the end (Ogita, Rump and Oishi, 2005)."""

        def add(a: Pair, b: Pair) -> Pair:
            total = two_sum(a.hi, b.hi)
            return Pair(total.hi, a.lo + (total.lo + b.lo))

        zero, products = np.zeros((), self.hi.dtype), self._times(other)
        total = lax.reduce(products, Pair(zero, zero), add, (axis % products.hi.ndim,))  # type: ignore[arg-type]
        return two_sum(total.hi, total.lo)

    def _times(self, other: Pair | Array) -> Pair:
        product = two_product(self.hi, rounded(other))
        rest = self.lo * other.hi + self.hi * other.lo if isinstance(other, Pair) else self.lo * other
        return Pair(product.hi, product.lo + rest)


Number = Any
"""An Array or a Pair, where one piece of code serves both."""


def rounded(x: Any) -> Any:
    return x.hi if isinstance(x, Pair) else x


def widened(x: Array) -> Pair:
    return Pair(x, jnp.zeros_like(x))


def two_sum(a: Array, b: Array) -> Pair:
    total = a + b
    b_part = total - a
    return Pair(total, (a - (total - b_part)) + (b - b_part))


@jax.jit
def two_product(a: Array, b: Array) -> Pair:
    """The exact product. A kernel knows this routine by name, and uses a fused multiply-add instead."""
    a_hi, b_hi = upper_half(a), upper_half(b)
    a_lo, b_lo = a - a_hi, b - b_hi
    head = _renormalise(a_hi * b_hi, a_hi * b_lo + a_lo * b_hi)
    return Pair(head.hi, head.lo + a_lo * b_lo)


def reciprocal(x: Number) -> Number:
    if not isinstance(x, Pair):
        return 1 / x
    quotient = 1 / x.hi
    product = two_product(x.hi, quotient)
    return _renormalise(quotient, ((1 - product.hi) - product.lo - x.lo * quotient) * quotient)


def sqrt(x: Array) -> Pair:
    root = jnp.sqrt(x)
    return Pair(root, (-two_product(root, root) + x).hi / jnp.where(root > 0, 2 * root, 1))


def exact_parts(x: Number, dtype: DTypeLike) -> tuple[Array, Array | None]:
    """Two floats whose sum is x. The second is needed only for a Pair, or integers too wide for the float."""
    if isinstance(x, Pair):
        return x.hi.astype(dtype), x.lo.astype(dtype)
    if not jnp.issubdtype(x.dtype, jnp.integer) or jnp.iinfo(x.dtype).bits <= jnp.finfo(dtype).nmant:
        return x.astype(dtype), None
    low = lax.rem(x, np.array(4096, x.dtype))
    return (x - low).astype(dtype), low.astype(dtype)


def minus(x: Number, origin: Array) -> Array:
    """x - origin in the origin's type. Integers are shifted before they are rounded."""
    hi, lo = exact_parts(x, origin.dtype)
    return hi - origin if lo is None else (hi - origin) + lo


def exact_minus(x: Number, origin: Array) -> Pair:
    hi, lo = exact_parts(x, origin.dtype)
    difference = two_sum(hi, -origin)
    return difference if lo is None else difference + lo


def upper_half(x: Array) -> Array:
    """x rounded to half its digits. A bit mask does it, since a fused multiply-add breaks Veltkamp's split."""
    dropped = (jnp.finfo(x.dtype).nmant + 2) // 2
    return lax.bitcast_convert_type((_bits(x) + (1 << (dropped - 1))) & -(1 << dropped), x.dtype)


def exponent_above(x: Array) -> Array:
    """The least e with |x| < 2**e, held in the range where 2**e and 2**-e are both normal."""
    info = jnp.finfo(x.dtype)
    exponent = (_bits(abs(x)) >> info.nmant) + info.minexp
    return jnp.minimum(exponent.astype(jnp.int32), -info.minexp)


def power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    info = jnp.finfo(dtype)
    biased = jnp.minimum(jnp.maximum(exponent, info.minexp), -info.minexp).astype(f"int{info.bits}") + (1 - info.minexp)
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def times_power_of_two(x: Array, exponent: Array) -> Array:
    """x * 2**exponent, in two steps, since the power itself may be out of range."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def grid_bits(dtype: DTypeLike) -> int:
    """Two vectors of integers with norms up to about 2**bits have an exact inner product."""
    return int(jnp.finfo(dtype).nmant) // 2


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def _renormalise(large: Array, small: Array) -> Pair:
    total = large + small
    return Pair(total, small - (total - large))
