"""Moments that merge and fade: what is kept of rows that will not be read again. The batch is last.

Each tally is summed about its own mean, and a merge moves both to their joint mean. It only ever adds, so no digit
is lost to a row that is not in the result, however the data drift (Chan, Golub and LeVeque, 1979).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxols.backends import primitive
from jaxols.core import pair, small
from jaxols.core.matrices import diagonal, nonzero, where
from jaxols.core.pair import Number, Pair, exponent_above, power_of_two, rounded
from jaxols.core.passes import Pass, nothing
from jaxols.core.rows import Plan, Rows
from jaxols.core.small import settle, total
from jaxols.moments import double_word as exact
from jaxols.moments.double_word import Equilibration, Units
from jaxols.moments.moments import Fading, Moments, Origin, moved, plain_noise
from jaxols.solve import stages
from jaxols.solve.solution import Solution

_PLAIN_ROWS = 256  # a plain tally is as noisy as a running sum of so many rows
_NO_UNIT = -(2**20)


class Scale(NamedTuple):
    """What a double-word tally knows beyond its sums."""

    unit: Int[Array, "p+2 fits"]  # the exponents of `Units`, end to end; the sums are in these units
    finite: Bool[Array, " fits"]
    negative_weight: Bool[Array, " fits"]


class Tally(NamedTuple):
    """Plain floats, where bad data makes the sums NaN, or Pairs with a scale."""

    gram: Number  # (p+2, p+2, fits): the products of [1, X - origin, y - origin]
    origin: Number  # (p+1, fits)
    nobs: Int[Array, " fits"]
    log_weight: Float[Array, " fits"] | None
    fading: Fading | None
    scale: Scale | None = None


class Loose(NamedTuple):
    """Rows that are still to be tallied, each array in its own type."""

    X: Array  # (p, rows, fits)
    y: Array  # (rows, fits)
    weights: Array | None
    inside: Any = True  # which rows belong to the fit
    fade: Array | None = None

    def known(self) -> Array:
        """The rows without a NaN. One of weight zero stays if it is finite, for the derivative by its weight."""
        known = self.inside & (self.X == self.X).all(0) & (self.y == self.y)
        if self.weights is None:
            return known
        finite = jnp.isfinite(self.X).all(0) & jnp.isfinite(self.y)
        return known & (self.weights == self.weights) & (finite | (self.weights != 0))

    def finite(self) -> Loose:
        """With each value that would spoil its fit left out instead, so that it cannot spoil a gradient."""
        X, y, weights = (
            jnp.where(jnp.isfinite(a), a, np.nan) if a is not None and jnp.issubdtype(a.dtype, jnp.floating) else a
            for a in self[:3]
        )
        weights = None if weights is None else jnp.where(weights < 0, jnp.zeros_like(weights), weights)
        return self._replace(X=X, y=y, weights=weights)  # type: ignore[arg-type]

    def as_batch(self, dtype: np.dtype) -> Rows:
        """The rows as a batch of `fit`, with the fading in the weights."""
        if self.weights is None and self.fade is None and jnp.issubdtype(self.y.dtype, jnp.floating):
            return Rows(self.X.T, jnp.where(self.inside, self.y, np.nan).T)
        weight = self.weight(self.known(), dtype)
        return Rows(self.X.T, self.y.T, (weight if self.fade is None else weight * self.fade).T)

    def weight(self, known: Array, dtype: np.dtype) -> Array:
        return known.astype(dtype) if self.weights is None else jnp.where(known, self.weights.astype(dtype), 0)


def plain(rows: Loose, plan: Plan) -> Tally:
    """In working precision, and differentiable."""
    known = settle(rows.known())
    weight = rows.weight(known, plan.dtype)
    weight = jnp.where(weight < 0, np.nan, weight)
    faded = settle(weight if rows.fade is None else weight * rows.fade)

    def centred(a: Array) -> tuple[Array, Array]:
        # By way of one of its values, so that a constant column has exactly that mean.
        fixed, share = lax.stop_gradient((a, faded))
        top = jnp.where(share > 0, fixed.astype(plan.dtype), -np.inf).max(1, initial=-np.inf)
        top = settle(jnp.where(top > -np.inf, top, 0))
        above = total(share * jnp.where(known, pair.minus(fixed, top[:, None]), 0), 1)
        origin = settle(top + above / nonzero(total(share)))
        return origin, jnp.where(known, pair.minus(a, origin[:, None]), 0)

    (x_origin, X), (y_origin, y) = centred(rows.X), centred(rows.y[None])
    z = settle(jnp.concatenate([jnp.ones_like(y), X, y])).swapaxes(0, 1)
    grams = [small.product(z * w[:, None], z) for w in (faded, *([] if rows.fade is None else [faded * rows.fade]))]
    return _with_counts(grams, jnp.concatenate([x_origin, y_origin]), rows, weight)


def double_word(rows: Loose, plan: Plan) -> Tally:
    """In double-word precision."""
    weight = rows.weight(rows.known(), plan.dtype)
    sources = [rows] if rows.fade is None else [rows, rows._replace(fade=rows.fade**2)]
    tallies = of_batches([own.as_batch(plan.dtype) for own in sources], plan)
    return _with_counts([own.gram for own in tallies], tallies[0].origin, rows, weight)._replace(scale=tallies[0].scale)


def of_batches(batches: list[Rows], plan: Plan) -> list[Tally]:
    """The double-word tallies of batches with one axis, all about the origin and in the units that suit the first."""
    p = batches[0].shape[2]
    found = primitive.run(exact.EQUILIBRATION, plan, batches[0], None, p)
    return [fits_last(primitive.run(_DOUBLE_WORD, plan, rows, (found, None), p)) for rows in batches]


def _as_tally(plan: Plan, totals: dict[str, Any], found: Equilibration, _: Any) -> Tally:
    def bordered(zz: Array, zy: Array, yy: Array) -> Array:
        return jnp.concatenate([jnp.concatenate([zz, zy[:, None]], 1), jnp.append(zy, yy)[None]])

    gram = jax.tree.map(bordered, totals["zz"], totals["zy"], totals["yy"])
    scale = Scale(jnp.hstack(found.units), found.finite, found.negative_weight)
    return Tally(gram, jnp.append(*found.origin), totals["nobs"], totals.get("log_weight"), None, scale)


def fits_first(tree: Any) -> Any:
    """With the batch in front, as a pass takes it. A single number is shared by all fits."""
    return jax.tree.map(lambda a: jnp.moveaxis(jnp.atleast_1d(a), -1, 0), tree)


def fits_last(tree: Any) -> Any:
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), tree)


def _with_counts(grams: list[Number], origin: Array, rows: Loose, weight: Array) -> Tally:
    used = weight != 0
    fade = jnp.where(used, 1 if rows.fade is None else rows.fade, 0).astype(weight.dtype)
    log_weight = None if rows.weights is None else total(fade * jnp.log(jnp.where(used, abs(weight), 1)))
    counts = [pair.widened(a) if isinstance(grams[0], Pair) else a for a in (total(fade), total(fade**2))]
    fading = None if rows.fade is None else Fading(grams[1], *counts)
    return Tally(grams[0], origin, used.sum(0, dtype=np.int32), log_weight, fading)


def merge(a: Tally, b: Tally) -> Tally:
    """The tally of the rows of both."""
    scale = None
    if a.scale is not None and b.scale is not None:
        unit = jnp.maximum(_fitting_unit(a, a.scale), _fitting_unit(b, b.scale))
        unit = settle(jnp.where(unit == _NO_UNIT, 0, unit))
        scale = Scale(unit, a.scale.finite & b.scale.finite, a.scale.negative_weight | b.scale.negative_weight)
        a, b = settle((_in_unit(a, a.scale, unit), _in_unit(b, b.scale, unit)))
    origin = settle(lax.stop_gradient(_joint_mean(a, b)))
    a, b = about(a, origin), about(b, origin)
    nobs, fading = a.nobs + b.nobs, None
    if a.fading is not None and b.fading is not None:
        fading = Fading(*(one + other for one, other in zip(a.fading, b.fading, strict=True)))
    log_weight = jax.tree.map(jnp.add, a.log_weight, b.log_weight)
    nobs = jnp.where(nobs < 0, jnp.iinfo(nobs.dtype).max, nobs)
    return settle(Tally(a.gram + b.gram, origin, nobs, log_weight, fading, scale))


def faded(tally: Tally, factor: Float[Array, " #fits"] | None) -> Tally:
    """The tally after each of its rows has faded by this factor."""
    if tally.fading is None or factor is None:
        return tally
    gram, count, square = tally.fading
    return tally._replace(
        gram=tally.gram * factor,
        log_weight=None if tally.log_weight is None else tally.log_weight * factor,
        fading=Fading(gram * factor * factor, count * factor, square * factor * factor),
    )


def only_if(condition: Bool[Array, " fits"], tally: Tally) -> Tally:
    """The tally where the condition holds, and that of no rows elsewhere."""
    kept = jax.tree.map(lambda a: jnp.where(condition, a, jnp.zeros((), a.dtype)), tally)
    if tally.scale is None:
        return kept
    return kept._replace(scale=kept.scale._replace(finite=tally.scale.finite | ~condition))


def nothing_like(model: Tally) -> Tally:
    """The tally of no rows."""
    return only_if(jnp.array(False), jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), model))


def about(tally: Tally, origin: Array) -> Tally:
    """The same rows, summed about another origin."""
    old, new = (_scaled(tally, a) for a in (tally.origin, origin))
    step = old - new if tally.scale is None else pair.two_sum(old, -new)
    step = settle(jax.tree.map(lambda a: small.join(0, a), step))
    fading = tally.fading and tally.fading._replace(gram=moved(tally.fading.gram, step))
    return tally._replace(gram=moved(tally.gram, step), origin=origin, fading=fading)


def in_floats(tally: Tally) -> Tally:
    """A double-word tally as a plain one."""
    assert tally.scale is not None
    tally = _in_unit(tally, tally.scale, jnp.zeros_like(tally.scale.unit))._replace(scale=None)
    return jax.tree.map(
        lambda a: a.hi + a.lo if isinstance(a, Pair) else a, tally, is_leaf=lambda a: isinstance(a, Pair)
    )


def solve(tally: Tally, ridge: Array | None, plan: Plan, min_obs: Any = 1, has_rows: Any = False) -> Solution:
    """The solution of a double-word tally, with the batch first."""
    given = fits_first((tally, ridge, min_obs, has_rows))
    return primitive.run(_SOLVE_DOUBLE_WORD, plan, None, given, len(tally.origin) - 1)


def solve_plain(tally: Tally, ridge: Array | None, plan: Plan, min_obs: Any) -> Solution:
    """The plain stage of one fit."""
    return stages.solve_plain(_moments(tally, plain_noise(plan, _PLAIN_ROWS)), ridge, plan, min_obs, has_rows=False)


def _solve_double_word(plan: Plan, totals: None, constants: None, given: tuple[Tally, Any, Array, Array]) -> Solution:
    tally, ridge, min_obs, has_rows = given
    assert tally.scale is not None
    (unit, finite, negative_weight), origin = tally.scale, Origin(tally.origin[:-1], tally.origin[-1])
    found = Equilibration(origin, Units(unit[0], unit[1:-1], unit[-1]), finite, negative_weight)
    moments = _moments(tally, exact.double_word_noise(plan.working, exact.BLOCK_ROWS))
    return stages.solve_double_word(moments, found, ridge, plan, min_obs, has_rows)


def _moments(tally: Tally, noise: Any) -> Moments:
    gram, origin = tally.gram, _scaled(tally, tally.origin)
    blocks = gram[:-1, :-1], gram[:-1, -1], gram[-1, -1]
    return Moments(*blocks, Origin(origin[:-1], origin[-1]), tally.nobs, noise, tally.log_weight, tally.fading)


_DOUBLE_WORD = Pass(exact.given_equilibration, exact.double_word_terms, _as_tally)
_SOLVE_DOUBLE_WORD = Pass(nothing, nothing, _solve_double_word)


def _scaled(tally: Tally, origin: Array) -> Array:
    return origin if tally.scale is None else origin * power_of_two(-tally.scale.unit[1:], origin.dtype)


def _joint_mean(a: Tally, b: Tally) -> Array:
    """Exactly the common value of a constant column."""
    a_sums, b_sums = rounded(a.gram)[0], rounded(b.gram)[0]
    base = jnp.where(a_sums[0] >= b_sums[0], a.origin, b.origin)

    def above(tally: Tally, sums: Array) -> Array:
        return sums[1:] + where(sums[0] > 0, sums[0] * (_scaled(tally, tally.origin) - _scaled(tally, base)), 0)

    step = (above(a, a_sums) + above(b, b_sums)) / nonzero(a_sums[0] + b_sums[0])
    return base + (step if a.scale is None else step * power_of_two(a.scale.unit[1:], step.dtype))


def _fitting_unit(tally: Tally, scale: Scale) -> Array:
    """The units that suit the sums as they are now, whatever has faded since they were chosen."""
    squares = lax.stop_gradient(diagonal(tally.gram.hi))
    size = jnp.maximum(abs(_scaled(tally, tally.origin)), jnp.sqrt(abs(squares[1:]) / nonzero(squares[0])))
    size = small.join(jnp.sqrt(abs(squares[0])), size)
    limit = jnp.finfo(size.dtype).maxexp - 2
    return jnp.where(
        (size > 0) & (squares[0] > 0), jnp.clip(scale.unit + exponent_above(size), -limit, limit), _NO_UNIT
    )


def _in_unit(tally: Tally, scale: Scale, unit: Array) -> Tally:
    change = scale.unit - unit
    factor = power_of_two(change[0] + small.join(0, change[1:]), tally.origin.dtype)

    def rescaled(gram: Pair) -> Pair:
        return gram.scaled(factor).scaled(factor[:, None])

    return tally._replace(
        gram=rescaled(tally.gram),
        origin=jnp.where(tally.gram.hi[0, 0] == 0, 0, tally.origin),
        fading=tally.fading and tally.fading._replace(gram=rescaled(tally.fading.gram)),
        scale=scale._replace(unit=unit),
    )
