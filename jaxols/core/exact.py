"""Rows to moments in double-word precision, for fits that one plain pass cannot settle.

Each column is cut into three slices on a fixed grid. Products of the leading slices then sum without rounding, in
any order, so the ordinary fused sums and matrix products do the work (Ozaki, Ogita, Oishi and Rump, 2012).
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxols.core import pair, panels, small
from jaxols.core.moments import Sums, count_totals
from jaxols.core.pair import Pair, exponent_above, power_of_two
from jaxols.core.panels import Block, per_panel
from jaxols.core.rows import Pass, Plan, Source

_BLOCK_ROWS = 64  # the error of the last slices' sums grows with the square of this
_NARROW = 5  # three times the sums of a plain pass, so matrix products take over sooner


class Survey(NamedTuple):
    """The extremes of each fit's used rows decide its origin, its units and whether its data are valid."""

    origin: Float[Array, "p+1 fits"]
    unit: Int[Array, "p+2 fits"]  # as exponents: of the root of the weights, of X's columns and of y
    finite: Bool[Array, " fits"]
    negative_weight: Bool[Array, " fits"]


def noise(dtype: np.dtype, n: int) -> float:
    """The error of a sum of products, relative to the norms of its two columns.

    It bounds the worst seen on columns of few distinct values, whose rounding errors all lean one way.
    """
    return max(6 * min(n, _BLOCK_ROWS), 32) * float(jnp.finfo(dtype).eps) * 4.0 ** -grid_bits(dtype)


def exact_moments(source: Source, plan: Plan) -> tuple[Sums, Survey]:
    """The moments, with each column divided by its unit so that no product overflows."""
    found = survey(source, plan)
    gram, count, *logs = sums(source, plan, found)
    origin = found.origin * power_of_two(-found.unit[1:], plan.dtype)
    return Sums.of(gram, origin[:-1], origin[-1], count, logs[0] if logs else None), found


def survey(source: Source, plan: Plan) -> Survey:
    return _survey(*source.fold(Pass(_extremes_and_totals, source.shape[2] <= _NARROW, plan.block_rows), plan))


def sums(source: Source, plan: Plan, found: Survey) -> list[Pair]:
    """The products of [1, X, y] about the origin and in the units; the count; with weights, the sum of their logs."""
    return source.fold(Pass(_block_sums, source.shape[2] <= _NARROW, _BLOCK_ROWS), plan, found.origin, found.unit)


def grid_bits(dtype: np.dtype) -> int:
    """Two vectors of integers with norms up to about 2**bits have an exact inner product."""
    return int(jnp.finfo(dtype).nmant) // 2


def nearest_integer(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _extremes_and_totals(block: Block, plan: Plan) -> tuple[Array, Pair]:
    """The greatest of w, X and y, of their negatives, and of -w in all rows; and the weighted totals of 1, X and y."""
    (columns, weight), use = block, block.used()
    weight = jnp.ones(use.shape, plan.dtype) if weight is None else weight
    values = [weight, *(column.astype(plan.dtype) for column in columns)]
    terms = [jnp.where(use, value, -np.inf) for value in (*values, *(-value for value in values))]
    extremes = panels.column_totals([*terms, jnp.where(weight < 0, -weight, 0)], lax.max, -np.inf)
    totals = panels.column_totals([jnp.where(use, term, 0) for term in (weight, *(weight * a for a in values[1:]))])
    return extremes, pair.widened(totals)


@jax.jit
def _survey(extremes: Array, totals: Pair) -> Survey:
    high, low = jnp.split(extremes[:-1], 2)
    finite = ~(extremes[:-1] == np.inf).any(0)
    high, low = (jnp.where(jnp.isfinite(value), value, 0) for value in (high, -low))
    origin = jnp.clip(jnp.nan_to_num(totals.hi[1:] / totals.hi[0]), low[1:], high[1:])  # exact for a constant column
    sizes = jnp.concatenate([jnp.sqrt(high[:1]), jnp.maximum(abs(high), abs(low))[1:]])
    return Survey(origin, jnp.where(sizes > 0, exponent_above(sizes) - 1, 0), finite, extremes[-1] > 0)


def _block_sums(block: Block, plan: Plan, origin: Array, unit: Array) -> list[Pair]:
    (columns, weight), use = block, block.used()
    ones = use.astype(plan.dtype)
    scale = per_panel(power_of_two(-unit, plan.dtype), [ones, *columns])
    z = [pair.widened(ones)]
    for column, shift, factor in zip(columns, per_panel(origin, columns), scale[1:], strict=True):
        z.append(small.where(use, pair.exact_minus(column, shift).scaled(factor), 0))
    if weight is not None:
        root = pair.sqrt(jnp.where(use, weight, 0)).scaled(scale[0])
        z = [root, *(column * root for column in z[1:])]
    gram = _exact_gram(z)
    return [gram, *(count_totals(weight, use) or [gram[0, 0]])]


def _exact_gram(z: list[Pair]) -> Pair:
    dtype, rows = z[0].hi.dtype, z[0].hi.shape[2]
    norm = jnp.sqrt(panels.column_totals([column.hi**2 for column in z]))
    exponent = jnp.where(norm > 0, exponent_above(norm), 0) - grid_bits(dtype)
    finer = 2.0 ** (grid_bits(dtype) + 1 - math.ceil(math.log2(rows) / 2))
    to_grid = per_panel(power_of_two(-exponent, dtype), [column.hi for column in z])

    head, middle, tail, rest = zip(*map(functools.partial(_slices, finer=finer), z, to_grid), strict=True)
    leading = pair.two_sum(panels.gram((head, head)), panels.gram((head, middle), (middle, head)))
    grid = power_of_two(exponent, dtype)
    return (leading + panels.gram((head, tail), (tail, head), (rest, rest))).scaled(grid[:, None] * grid)


def _slices(column: Pair, to_grid: Array, finer: float) -> tuple[Array, Array, Array, Array]:
    """Whole grid steps, whole finer steps, what is left, and the sum of the last two."""
    column = column.scaled(to_grid)
    head = nearest_integer(column.hi)
    fraction = column.hi - head
    middle = nearest_integer(fraction * finer) * (1 / finer)
    return head, middle, (fraction - middle) + column.lo, fraction + column.lo
