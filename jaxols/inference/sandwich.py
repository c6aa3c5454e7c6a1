"""Robust covariances of one fit, all by one formula.

Each row has a score, w r z. The meat is the sum of s s' over totals s of scores: of single rows for HC (White, 1980),
of each run of lags + 1 rows for Newey and West (1987), and of each cluster. The bread is the solution's root, and the
scores are taken in its basis, in units of the residual norm.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxols.core.matrices import dot, greatest, nonzero, pack_triangle, unpack_triangle
from jaxols.core.pair import Number, Pair, power_of_two, rounded, times_power_of_two, two_sum
from jaxols.core.rows import Plan, Rows
from jaxols.inference.covariance import Kind
from jaxols.moments.moments import Origin, is_used, plain_noise, shifted, weight_of
from jaxols.solve.errors import promise
from jaxols.solve.solution import Fields, Solution, refreshed, residual_df, sample_size, stored

_MARGIN = 64  # for rounding that falls on the few rows which decide a variance
_PLAIN_RESIDUAL_SHARE = {4: 0.1, 8: 1 / _MARGIN}  # by the bytes of a float; 1 - leverage loses more digits below it


class Bread(NamedTuple):
    """What the scores need of a solution."""

    origin: Origin
    coef: Number  # (k,); Pairs if the solution has been sharpened
    root: Number  # (k, k)
    per_norm: Float[Array, ""]
    per_size: Float[Array, " k"]  # of each column

    @classmethod
    def of(cls, plan: Plan, solution: Solution) -> Bread:
        origin = lax.stop_gradient(Origin(*(a.astype(plan.working) for a in (solution.x_origin, solution.y_origin))))
        parts = solution.shifted_coef, _root(solution), solution.residual_norm
        coef, root, norm = (a.astype(plan.working) for a in parts)
        bread = cls(origin, coef, root, 1 / nonzero(norm), _per_size(plan, solution))
        if solution.coef_rest is None or solution.root_rest is None:
            return bread
        root_rest = unpack_triangle(solution.root_rest)
        return bread._replace(coef=two_sum(coef, solution.coef_rest), root=two_sum(root, root_rest))

    @classmethod
    def prepare(cls, plan: Plan, sample: Any, solution: Solution) -> Bread:
        """For a pass that is given the solution."""
        return cls.of(plan, solution)


class Score(NamedTuple):
    value: Float[Array, " k"]
    counts: Bool[Array, ""]
    lacks_residual: Bool[Array, ""]  # since its leverage is 1


class Meat(NamedTuple):
    """The sum of s s' for one way of totalling the scores."""

    squares: Float[Array, "k k"]
    clusters: Int[Array, ""] | None = None
    without_residual: Int[Array, ""] | None = None  # the number of such rows


def centred_row(plan: Plan, row: Rows, bread: Bread) -> tuple[Bool[Array, ""], Number, Number, Float[Array, ""]]:
    """Whether the row is used, its part of Z, its residual and its weight."""
    used = is_used(plan, row)
    (z, y), weight = shifted(row, bread.origin, used, isinstance(bread.coef, Pair)), weight_of(plan, row, used)
    z = z if plan.intercept else z[1:]
    return used, z, y - dot(z, bread.coef), jnp.ones((), plan.working) if weight is None else weight


def score(plan: Plan, leverage_power: int, row: Rows, bread: Bread) -> Score:
    used, z, residual, weight = centred_row(plan, row, bread)
    turned = z * bread.per_size if _turns_last(plan, leverage_power) else dot(z, bread.root)
    scale = weight * rounded(residual) * bread.per_norm
    counts = used if row.weights is None else used & (row.weights != 0)
    if not leverage_power:
        return Score(rounded(turned) * scale, counts, jnp.asarray(False))
    rest = rounded(-dot(turned, turned) * weight + jnp.ones_like(weight))
    least = _PLAIN_RESIDUAL_SHARE[plan.dtype.itemsize] if plan.may_sharpen else least_residual_share(plan.dtype)
    divisor = jnp.maximum(rest, least) if leverage_power == 2 else jnp.sqrt(jnp.maximum(rest, least))
    return Score(rounded(turned) * (scale / divisor), counts, rest < least)


def wants_sharpening(solution: Solution, changed: Fields) -> Bool[Array, "*batch"]:
    """Whether a sandwich that may be made again has given up."""
    return (changed["test_df"] == 0) & (residual_df(solution) > 0)


def cancellation(solution: Solution) -> Float[Array, ""]:
    """The norms of the fitted terms over that of the residuals."""
    exponent = solution.exponent[-len(solution.coef) :].astype(np.int32)
    terms = times_power_of_two(abs(solution.shifted_coef), exponent).sum()
    return jnp.where(terms > 0, terms / solution.residual_norm, 0)


def allowed_growth(dtype: Any) -> float:
    """Of one rounding error, on its way into a standard error."""
    return promise(dtype)[1] / float(np.finfo(dtype).eps) / _MARGIN


def least_residual_share(dtype: Any) -> float:
    """A row whose leverage lies within this of 1 is fitted exactly, and its residual says nothing."""
    return 1e-10 if dtype == np.float64 else 1e-4


def running_totals(scores: Float[Array, "rows k"], span: int) -> Float[Array, "rows-span+1 k"]:
    """Of every run of so many rows. By doubling, so that the work grows with the logarithm of the span."""
    count, runs, length, parts, done = len(scores) - span + 1, scores, 1, [], 0
    while length <= span:
        if span & length:
            parts.append(runs[done : done + count])
            done += length
        runs, length = runs[:-length] + runs[length:], 2 * length
    return functools.reduce(jnp.add, parts)


def with_meat(plan: Plan, kind: Kind, solution: Solution, ways: list[Meat]) -> Fields:
    """The fields that change. After two ways of clustering comes that of their intersection.

    A covariance that is not defined, or that is left for a sharpened solution, has no degrees of freedom.
    """
    df, nobs, (meat, clusters, without_residual) = residual_df(solution), sample_size(solution), ways[0]
    if clusters is None:
        meat, test_df = (meat * (nobs / nonzero(df)) if kind.corrects_df else meat), df
    elif kind.sums_times:  # t has the degrees of freedom of clusters, but there is not their factor
        test_df = clusters.astype(df.dtype) - 1
    else:
        counts = [jnp.asarray(way.clusters, df.dtype) for way in ways]
        signed = zip((1, 1, -1), counts, ways, strict=False)
        meat = functools.reduce(jnp.add, [sign * g / jnp.maximum(g - 1, 1) * way.squares for sign, g, way in signed])
        meat, test_df = meat * ((nobs - 1) / nonzero(df)), functools.reduce(jnp.minimum, counts) - 1
    is_defined = df > 0 if without_residual is None else (df > 0) & (without_residual == 0)
    inflation = None
    if _turns_last(plan, kind.leverage_power):
        root = _root(solution).astype(plan.working) / _per_size(plan, solution)[:, None]
        meat, inflation = dot(root.T, dot(meat, root)), greatest((root**2).sum(1))
    meat = (meat * df).astype(plan.dtype)
    stderr = refreshed(solution._replace(root=_root(solution), meat=meat, test_df=test_df)).stderr
    if plan.may_sharpen:
        is_defined &= _is_accurate(plan, solution, stderr, inflation)
    changed = {"stderr": jnp.where(is_defined, stderr, np.nan), "test_df": jnp.where(is_defined, test_df, 0)}
    return stored(changed | {"meat": pack_triangle(meat)}, plan.dtype)


def _is_accurate(plan: Plan, solution: Solution, stderr: Float[Array, " k"], inflation: Array | None) -> Array:
    """Whether a plain sandwich keeps the promise. Its errors are relative to the classical ones, which may be larger.

    inflation is that of the rounding of a meat that was turned last.
    """
    shrinkage = jnp.maximum(greatest(jnp.where(solution.stderr > 0, solution.stderr / stderr, 0)), 1)
    shrinkage = jnp.where(shrinkage == shrinkage, shrinkage, np.inf).astype(plan.working)
    growth = jnp.maximum(cancellation(solution), jnp.where(solution.cond < np.inf, solution.cond, 1))
    is_accurate = growth * shrinkage <= allowed_growth(plan.dtype)
    if inflation is None:
        return is_accurate
    return is_accurate & (
        inflation * shrinkage**2 * plain_noise(plan, solution.nobs) <= promise(plan.dtype)[1] / _MARGIN
    )


def _turns_last(plan: Plan, leverage_power: int) -> bool:
    """Whether to turn the meat by the root, and not each score. That saves most of the work, but squares cond."""
    return plan.may_sharpen and not leverage_power and plan.working == np.float64


def _per_size(plan: Plan, solution: Solution) -> Float[Array, " k"]:
    return power_of_two(-solution.exponent[-len(solution.coef) :].astype(np.int32), plan.working)


def _root(solution: Solution) -> Float[Array, "k k"]:
    """Without the null vectors."""
    return jnp.where(solution.kept, unpack_triangle(solution.root), 0)
