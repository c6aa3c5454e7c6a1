"""Rows to moments, in one pass and in working precision."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxols.core import panels, small
from jaxols.core.entries import Entries, each
from jaxols.core.pair import Pair, minus, rounded, widened
from jaxols.core.panels import Block, Panels
from jaxols.core.rows import Pass, Plan, Rows, Source
from jaxols.core.small import Small


class Moments(NamedTuple):
    """Weighted sums of products of the shifted columns Z = [1, X - origin] and y - origin. The batch is last.

    What the fits share has batch size 1.
    """

    zz: Small  # (p+1, p+1, fits)
    zy: Small  # (p+1, fits)
    yy: Small  # (fits,)
    x_origin: Small  # (p, fits)
    y_origin: Float[Array, " #fits"]
    nobs: Int[Array, " #fits"]
    log_weight: Float[Array, " #fits"] | None

    @classmethod
    def of(cls, gram: Small, x_origin: Small, y_origin: Array, count: Pair, log_weight: Pair | None = None) -> Moments:
        """From the products of [Z, y]."""
        return cls(gram[:-1, :-1], gram[:-1, -1], gram[-1, -1], x_origin, y_origin, _whole(count), rounded(log_weight))


def moments(source: Source, plan: Plan, *, guarded: bool) -> Moments:
    """Sum the products in one pass.

    A pass that is not guarded is faster, but a missing value makes its fit's sums NaN, and many columns get no shift.
    """
    _, n, p = source.shape
    if not guarded and reads_in_place(source):
        zz, zy, yy = source.fold(Pass(_unshifted_sums, False, plan.block_rows, in_place=True), plan)
        origin = jnp.zeros((p + 1, 1), plan.dtype)
        return Moments(zz.hi, zy.hi, yy.hi, origin[:-1], origin[-1], jnp.full(1, n, jnp.int32), None)
    # Rows far apart cost cache misses, and are worth them only where the first rows may be missing.
    x_origin, y_origin = origins(source, plan, (0, n // 2, n - 1) if guarded and n > 128 else (0, 1 % n, 2 % n))
    if source.shares_design:
        reading = Pass(_SHARED_SUMS[guarded], False, plan.block_rows)
        zz, zy, yy, count, *logs = source.fold(reading, plan, x_origin, y_origin)
        return Moments(zz.hi, zy.hi, yy.hi, x_origin, y_origin, _whole(count), logs[0].hi if logs else None)
    if p > panels.NARROW:
        gram, *counts = source.fold(Pass(_wide_sums, False, plan.block_rows), plan, small.join(x_origin, y_origin))
        return Moments.of(gram.hi, x_origin, y_origin, *(counts or [gram[0, 0]]))
    origin = Entries.of([*x_origin, y_origin])
    totals = source.fold(Pass(_NARROW_TERMS[guarded], True, plan.block_rows, by_row=True), plan, origin)
    upper, counts = totals[: (p + 2) * (p + 3) // 2], totals[(p + 2) * (p + 3) // 2 :]
    gram = small.symmetric(Entries.of(total.hi for total in upper))
    return Moments.of(gram, origin[:-1], y_origin, *(counts or upper[:1]))


def reads_in_place(source: Source | Rows) -> bool:
    """Whether a pass that is not guarded multiplies X as it lies, with no shift and no copy."""
    return source.shape[2] > panels.NARROW and not source.shares_design


def origins(source: Source, plan: Plan, positions: tuple[int, int, int]) -> tuple[Float[Array, "p fits"], Array]:
    """A value for each column of X, and for y, from three of its rows.

    Shifting by a value of its own makes a constant column exactly zero. A poor choice costs time, not digits.
    """
    sample = source.sample(positions)
    x = each(_middle_value, *(row.X if isinstance(row.X, Entries) else row.X.T.astype(plan.dtype) for row in sample))
    return small.settle((x, _middle_value(*(row.y.astype(plan.dtype) for row in sample))))


def count_terms(weight: Array | None, use: Array | None) -> list[Array]:
    """With weights, the terms that count the rows used and that sum the logarithms of their weights."""
    if weight is None or use is None:
        return []
    return [jnp.where(use, jnp.ones_like(weight), 0), jnp.where(use, jnp.log(abs(weight)), 0)]


def count_totals(weight: Array | None, use: Array | None) -> list[Pair]:
    return [widened(panels.column_totals([term])[0]) for term in count_terms(weight, use)]


def _middle_value(a: Array, b: Array, c: Array) -> Array:
    """The median of three values if all are finite, else one that is, else 0."""
    finite = [abs(value) < jnp.inf for value in (a, b, c)]
    any_finite = jnp.where(finite[1], b, jnp.where(finite[0], a, jnp.where(finite[2], c, 0)))
    median = jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))
    return jnp.where(finite[0] & finite[1] & finite[2], median, any_finite)


def _factors(block: Block, origin: Small, use: Array | None) -> tuple[Panels, Panels]:
    """The weighted and the plain columns of [Z, y], zero in rows that are not used."""
    z = list(map(minus, block.columns, panels.per_panel(origin, block.columns)))
    z = [jnp.ones_like(z[-1]), *z]
    if panels.is_wide(z[0]):
        z = [panels.side_by_side(z)]
    if use is not None:
        z = [jnp.where(use, column, 0) for column in z]
    if block.weight is None:
        return z, z
    weight = _checked(block.weight, use)
    return [weight * column for column in z], z


def _checked(weight: Array, use: Array | None) -> Array:
    """Zero in rows that are not used. A negative weight spoils the sums, and the second look names the cause."""
    return jnp.where(weight < 0, jnp.nan, weight if use is None else jnp.where(use, weight, 0))


def _narrow_terms(block: Block, plan: Plan, origin: Entries, *, guarded: bool) -> list[Array]:
    use = block.used() if guarded else None
    return [*panels.upper_products(_factors(block, origin, use)), *count_terms(block.weight, use)]


def _wide_sums(block: Block, plan: Plan, origin: Array) -> list[Pair]:
    use = block.used()
    return [widened(panels.gram(_factors(block, origin, use))), *count_totals(block.weight, use)]


def _unshifted_sums(block: Block, plan: Plan) -> list[Pair]:
    """A matrix product of X with itself, and its border of products with 1 and y."""
    X, y = (panel.astype(plan.dtype) for panel in block.columns)
    if plan.platform == "cpu" and X.shape[-1] <= 64:
        columns = [*(X[..., j] for j in range(X.shape[-1])), y[..., 0]]
        totals = panels.column_totals([term for column in columns for term in (column, column * y[..., 0])])
        by_one, by_y = totals[::2], totals[1::2]
    else:
        ends = panels.side_by_side([jnp.ones_like(y), y])
        products = panels.side_by_side([panels.einsum("fbni,fbnj->fbij", ends, panel) for panel in (X, y)])
        by_one, by_y = jnp.moveaxis(products, (2, 3), (0, 1))
    by_one = small.join(X.shape[2], by_one)
    xx = jnp.pad(panels.gram(([X], [X])), ((1, 0), (1, 0), (0, 0), (0, 0)))
    first = np.arange(len(xx))[:, None, None] == 0
    zz = jnp.where(first, by_one[:-1, None], jnp.where(first[:, None], by_one[:-1], xx))
    return [widened(total) for total in (zz, small.join(by_one[-1], by_y[:-1]), by_y[-1])]


def _shared_sums(block: Block, plan: Plan, x_origin: Array, y_origin: Array, *, guarded: bool) -> list[Pair]:
    """One design for all fits: each kind of sum is one matrix product with it."""
    (X, y), weight = block
    design_rows = Block([X], None).used()
    Z = panels.side_by_side([jnp.ones(design_rows.shape, plan.dtype), minus(X, x_origin.T)])
    Z = jnp.where(design_rows, Z, 0)[0]
    use = block.used() if guarded else design_rows
    y = jnp.where(use, minus(y, y_origin[:, None, None, None]), 0)
    w = use.astype(plan.dtype) if weight is None else _checked(weight, use)
    wy = y if weight is None else w * y
    if len(w) > Z.shape[-1]:  # the products of Z with itself are then smaller than a copy of it for each fit
        zz = panels.einsum("fbn,bnij->ijfb", w[..., 0], Z[..., None] * Z[..., None, :])
    else:
        zz = panels.einsum("fbni,bnj->ijfb", w * Z, Z)
    totals = [zz, panels.einsum("fbn,bni->ifb", wy[..., 0], Z), (wy * y).sum((2, 3))]
    return [*map(widened, totals), *(count_totals(weight, use) or [widened(zz[0, 0])])]


_NARROW_TERMS = {guarded: functools.partial(_narrow_terms, guarded=guarded) for guarded in (False, True)}
_SHARED_SUMS = {guarded: functools.partial(_shared_sums, guarded=guarded) for guarded in (False, True)}


def _whole(count: Pair) -> Array:
    return count.hi.astype(jnp.int32) + count.lo.astype(jnp.int32)
