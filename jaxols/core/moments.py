"""Rows to moments, in one pass and in working precision."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxols.core import panels, small
from jaxols.core.entries import Entries, each
from jaxols.core.pair import Pair, minus, rounded, widened
from jaxols.core.panels import Block, Panels
from jaxols.core.rows import Pass, Plan, Rows, Source
from jaxols.core.small import Small

_FUSED_BORDER = 40  # up to so many columns, a CPU sums the border of X'X fastest column by column


class Fading(NamedTuple):
    """What the covariance needs of rows that have faded, each by its own factor f. The batch is last."""

    gram: Small  # the products of [Z, y], with f**2 in place of f
    count: Small  # the sum of f
    square: Small  # the sum of f**2


class Sums(NamedTuple):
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
    fading: Fading | None = None

    @classmethod
    def of(
        cls,
        gram: Small,
        x_origin: Small,
        y_origin: Array,
        count: Pair | Array,
        log_weight: Pair | Array | None = None,
        fading: Fading | None = None,
    ) -> Sums:
        """From the products of [Z, y]."""
        nobs = whole(count) if isinstance(count, Pair) else count
        return cls(gram[:-1, :-1], gram[:-1, -1], gram[-1, -1], x_origin, y_origin, nobs, rounded(log_weight), fading)


def moved(gram: Small, step: Small) -> Small:
    """The products of columns that begin with the ones, once step is added to each."""
    half = gram + gram[:, :1] * step
    return half + half[:1] * step[:, None]


def moments(source: Source, plan: Plan, *, guarded: bool, dense: bool = False) -> Sums:
    """Sum the products in one pass.

    A pass that is not guarded is faster, but a missing value makes its fit's sums NaN, and many columns get no shift.
    Few columns give Entries, unless dense.
    """
    _, n, p = source.shape
    if not guarded and p > panels.NARROW and not source.shares_design:
        zz, zy, yy = source.fold(Pass(_unshifted_sums, False, plan.block_rows, in_place=True), plan)
        zeros = jnp.zeros((p + 1, 1), plan.dtype)
        return Sums(zz.hi, zy.hi, yy.hi, zeros[:-1], zeros[-1], jnp.full(1, n, jnp.int32), None)
    # Rows far apart cost cache misses, and are worth them only where the first rows may be missing.
    x_origin, y_origin = origins(source, plan, (0, n // 2, n - 1) if guarded and n > 128 else (0, 1 % n, 2 % n))
    if source.shares_design:
        reading = Pass(_shared_sums if guarded else _shared_sums_in_place, False, plan.block_rows, in_place=not guarded)
        zz, zy, yy, count, *logs = source.fold(reading, plan, x_origin, y_origin)
        return Sums(zz.hi, zy.hi, yy.hi, x_origin, y_origin, whole(count), logs[0].hi if logs else None)
    if p > panels.NARROW:
        gram, *counts = source.fold(Pass(_wide_sums, False, plan.block_rows), plan, small.join(x_origin, y_origin))
        return Sums.of(gram.hi, x_origin, y_origin, *(counts or [gram[0, 0]]))
    origin = Entries.of([*x_origin, y_origin])
    totals = source.fold(Pass(_NARROW_TERMS[guarded], True, plan.block_rows, by_row=True), plan, origin)
    upper, counts = totals[: (p + 2) * (p + 3) // 2], totals[(p + 2) * (p + 3) // 2 :]
    if dense or p > plan.entry_columns:
        gram = small.symmetric(jnp.stack([total.hi for total in upper]))
        return Sums.of(gram, x_origin, y_origin, *(counts or upper[:1]))
    gram = small.symmetric(Entries.of(total.hi for total in upper))
    return Sums.of(gram, origin[:-1], y_origin, *(counts or upper[:1]))


def reads_in_place(source: Source | Rows) -> bool:
    """Whether a pass that is not guarded multiplies X, or y by a shared X, as it lies: with no shift and no copy."""
    return source.shares_design or source.shape[2] > panels.NARROW


def origins(source: Source, plan: Plan, positions: tuple[int, int, int]) -> tuple[Float[Array, "p fits"], Array]:
    """A value for each column of X, and for y, from three of its rows.

    Shifting by a value of its own makes a constant column exactly zero. A poor choice costs time, not digits.
    """
    sample = source.sample(positions, plan)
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
    ones = jnp.ones(block.columns[-1].shape, origin[0].dtype)
    if panels.is_wide(ones) and all(jnp.issubdtype(column.dtype, jnp.floating) for column in block.columns):
        # Joined before the shift, since XLA does a join that comes last on one thread.
        z = [panels.side_by_side([ones, *(column.astype(ones.dtype) for column in block.columns)])]
        z = [z[0] - panels.per_panel(small.join(0, origin), z)[0]]
    else:
        z = [ones, *map(minus, block.columns, panels.per_panel(origin, block.columns))]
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
    if plan.platform == "cpu" and X.shape[-1] <= _FUSED_BORDER:
        columns = [*(X[..., j] for j in range(X.shape[-1])), y[..., 0]]
        terms = [term for column in columns for term in (column, column * y[..., 0])]
        totals = jnp.stack(panels.panel_totals(terms, one_pass=True))
        by_one, by_y = totals[::2], totals[1::2]
    else:
        zero = np.zeros((), plan.dtype)
        sums = [lax.reduce((a, a * y), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (2,)) for a in (X, y)]
        by_one, by_y = (jnp.moveaxis(jnp.concatenate(parts, -1), -1, 0) for parts in zip(*sums, strict=True))
    by_one = small.join(X.shape[2], by_one)
    xx = jnp.pad(panels.gram(([X], [X])), ((1, 0), (1, 0), (0, 0), (0, 0)))
    first = np.arange(len(xx))[:, None, None] == 0
    zz = jnp.where(first, by_one[:-1, None], jnp.where(first[:, None], by_one[:-1], xx))
    return [widened(total) for total in (zz, small.join(by_one[-1], by_y[:-1]), by_y[-1])]


def _shared_sums(block: Block, plan: Plan, x_origin: Array, y_origin: Array) -> list[Pair]:
    """One design for all fits: each kind of sum is one matrix product with it."""
    (X, y), weight = block
    Z, use = _shared_design(X, x_origin), block.used()
    y = jnp.where(use[..., 0], minus(y[..., 0], y_origin[:, None, None]), 0)
    w = use.astype(plan.dtype) if weight is None else _checked(weight, use)
    wy = y if weight is None else w[..., 0] * y
    if len(w) > Z.shape[-1]:  # the products of Z with itself are then smaller than a copy of it for each fit
        zz = _by_design(w[..., 0], (Z[..., None] * Z[..., None, :]).reshape(*Z.shape[:2], -1))
        zz = zz.reshape(Z.shape[-1], Z.shape[-1], *zz.shape[1:])
    else:
        zz = panels.einsum("fbni,bnj->ijfb", w * Z, Z)
    totals = [zz, _by_design(wy, Z), (wy * y).sum(2)]
    return [*map(widened, totals), *(count_totals(weight, use) or [widened(zz[0, 0])])]


def _shared_sums_in_place(block: Block, plan: Plan, x_origin: Array, y_origin: Array) -> list[Pair]:
    """The same with y as it lies. Only its products with the shifted design lose digits to its offset."""
    X, y = block.columns[0], block.columns[1][..., 0]
    Z = _shared_design(X, x_origin, leave_out=False)
    zz, half = panels.einsum("bni,bnj->ijb", Z, Z)[:, :, None], y.shape[2] // 2
    # Two rows at a time, since a CPU would wait for each addition before it began the next.
    even, odd, last = (y[..., rows] - y_origin[:, None, None] for rows in np.s_[0 : 2 * half : 2, 1::2, 2 * half :])
    total, yy = panels.panel_totals([even + odd, even**2 + odd**2])
    total, yy = total + last.sum(2), yy + (last**2).sum(2)
    xy = _by_design(y, Z[..., 1:]) - zz[0, 1:] * y_origin[:, None]
    return [widened(a) for a in (zz, small.join(total, xy), yy, zz[0, 0])]


def _shared_design(X: Array, x_origin: Array, leave_out: bool = True) -> Float[Array, "blocks rows p+1"]:
    Z = panels.side_by_side([jnp.ones((*X.shape[:-1], 1), x_origin.dtype), minus(X, x_origin.T)])
    return (jnp.where(Block([X], None).used(), Z, 0) if leave_out else Z)[0]


def _by_design(y: Float[Array, "fits blocks rows"], Z: Array) -> Float[Array, "columns fits blocks"]:
    # Left alone, XLA would transpose y rather than the small result.
    return small.settle(panels.einsum("fbn,bni->bfi", y, Z)).transpose(2, 1, 0)


_NARROW_TERMS = {guarded: functools.partial(_narrow_terms, guarded=guarded) for guarded in (False, True)}


def whole(count: Pair) -> Array:
    return count.hi.astype(jnp.int32) + count.lo.astype(jnp.int32)
