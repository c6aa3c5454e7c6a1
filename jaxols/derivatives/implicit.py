"""The one derivative of a solution, from differentiating its normal equations. Nothing goes through the stages.

With G the Gram matrix, P the penalty and r the residuals, d(coef) = (G + P)^-1 (d(Z'Wr) - dP coef), where d(Z'Wr) is
taken at fixed coefficients. That, and the rest of a `Change`, comes from the rows in `design.py`, or from moments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from jaxols.core.matrices import einsum, nonzero
from jaxols.derivatives.shield import shielded
from jaxols.moments.moments import Fading, Moments, Origin
from jaxols.solve.solution import (
    COEF_FIELDS,
    Fields,
    Solution,
    batch_first,
    batch_last,
    full_meat,
    full_root,
    is_solved,
    recentred,
    refreshed,
    upper,
)


class Basis(NamedTuple):
    """A solution about an origin, which need not be its own."""

    coef: Float[Array, "*batch k"]
    root: Float[Array, "*batch k k"]  # zero in columns that are not kept
    origin: Float[Array, "*#batch p"]

    @classmethod
    def of(cls, solution: Solution, origin: Array) -> Basis:
        coef = recentred(solution.shifted_coef[..., None], origin - lax.stop_gradient(solution.x_origin))[..., 0]
        return cls(coef, root_about(solution.root, solution.kept, solution.x_origin, origin), origin)

    def solve(self, target: Float[Array, "*batch k"]) -> Float[Array, "*batch k"]:
        return einsum("...kj,...j->...k", self.root, einsum("...kj,...k->...j", self.root, target))

    def turned(self, matrix: Float[Array, "*batch k k"]) -> Float[Array, "*batch k k"]:
        return einsum("...ki,...kl,...lj->...ij", self.root, matrix, self.root)


class Change(NamedTuple):
    """How a fit's sums move, at fixed coefficients. Matrices are turned by the root, and None if they stay."""

    gradient: Float[Array, "*batch k"]  # Z'Wr
    residual_norm: Float[Array, "*batch"]
    total_norm: Float[Array, "*batch"]
    gram: Float[Array, "*batch k k"] | None
    log_weight: Float[Array, "*batch"] | None
    middle: Float[Array, "*batch k k"] | None = None  # of the covariance of rows that fade
    effective_nobs: Float[Array, "*batch"] | None = None


def with_rule(function: Callable[[Any], Any], rule: Callable[[Any, Any], tuple[Any, Any]]) -> Callable[[Any], Any]:
    """function of one pytree, with rule(operands, tangents) for its derivative. Tangents may be symbolic zeros."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: rule(*primals, *tangents), symbolic_zeros=True)
    return wrapped


def jvp(function: Callable[[Any], Any], operands: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp`, by only those operands that move."""
    leaves, structure = jax.tree.flatten(operands)
    moving = {i: d for i, d in enumerate(jax.tree.leaves(tangents)) if _moves(d)}

    def of_moving(moved: dict[int, Array]) -> Any:
        return function(jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def moving(tangents: Any) -> Any:
    """With None for what does not move."""
    return jax.tree.map(lambda tangent: tangent if _moves(tangent) else None, tangents)


def unmoved(results: Any) -> Any:
    return jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), results)


def by_moments(
    solution: Solution,
    moments_about: Callable[[Any, Origin], Moments],
    data: Any,
    d_data: Any,
    ridge: Any,
    d_ridge: Any,
) -> Fields:
    """The tangents, given the plain moments as a differentiable function of the data."""
    origin = lax.stop_gradient(Origin(solution.x_origin, solution.y_origin))
    origin = jax.tree.map(functools.partial(_if_solved, solution), origin)
    sums = jvp(lambda data: moments_about(data, origin)._replace(nobs=None), data, d_data)  # type: ignore[arg-type]
    return _by_moments(solution, *sums, origin.x, ridge, moving(d_ridge))


@jax.jit
def _by_moments(solution: Solution, sums: Moments, d_sums: Moments, origin: Array, ridge: Any, d_ridge: Any) -> Fields:
    sums, d = jax.tree.map(functools.partial(_if_solved, solution), (sums, d_sums))
    basis, own = Basis.of(solution, origin), slice(sums.zz.shape[-1] - solution.coef.shape[-1], None)
    gradient = d.zy[..., own] - einsum("...kj,...j->...k", d.zz[..., own, own], basis.coef)
    mean = jnp.where(solution.centred, sums.zy[..., 0] / nonzero(sums.zz[..., 0, 0]), 0)
    d_rss = d.yy - (basis.coef * (d.zy[..., own] + gradient)).sum(-1)
    d_tss = d.yy - mean * (2 * d.zy[..., 0] - mean * d.zz[..., 0, 0])

    # The norms and the weights of rows that fade are scaled by a gain, which moves too.
    gain, d_gain = (1, 0) if sums.fading is None else jax.jvp(_gain, (sums.fading,), (d.fading,))

    def d_norm(norm: Array, d_square: Array) -> Array:
        return jnp.where(norm > 0, gain * d_square / nonzero(norm), 0) / 2 + norm * d_gain / nonzero(gain) / 2

    d_log_weight = None if solution.log_weight is None else gain * d.log_weight + d_gain * sums.log_weight
    norms = d_norm(solution.residual_norm, d_rss), d_norm(solution.total_norm, d_tss)
    change = Change(gradient, *norms, basis.turned(d.zz[..., own, own]), d_log_weight)
    if sums.fading is not None:
        d_nobs = gain * d.fading.count + d_gain * sums.fading.count
        change = change._replace(middle=basis.turned(d.fading.zz[..., own, own]), effective_nobs=d_nobs)
    return tangents(solution, basis, change, ridge, d_ridge, basis.solve, gain)


def tangents(
    solution: Solution, basis: Basis, change: Change, ridge: Any, d_ridge: Any, solve: Callable, gain: Any = 1
) -> Fields:
    """Those of the fields that move. solve applies the inverse of G + P. Fits without estimates have none."""
    k, p = solution.coef.shape[-1], solution.x_origin.shape[-1]
    penalty, d_penalty = (None if a is None else a[..., None] * (np.arange(k) >= k - p) for a in (ridge, d_ridge))
    d_coef = solve(change.gradient if d_penalty is None else change.gradient - d_penalty * basis.coef)
    to_stored = lax.stop_gradient(solution.x_origin) - basis.origin

    d_norm, norm = change.residual_norm, solution.residual_norm
    if penalty is not None:  # without one the residuals are least, so it does not matter how the coefficients move
        penalty = jnp.where(is_solved(solution)[..., None], penalty, 0)
        d_norm -= jnp.where(norm > 0, gain * (penalty * basis.coef / nonzero(norm)[..., None] * d_coef).sum(-1), 0)
    d = {"residual_norm": d_norm, "total_norm": change.total_norm}
    if change.gram is not None or d_penalty is not None:
        d |= _factor_tangents(solution, basis, change, penalty, d_penalty, to_stored)

    def inference(own: Fields) -> Fields:
        result = batch_first(refreshed(batch_last(solution._replace(**own))))
        return {"stderr": result.stderr, "r2": result.r2}

    d |= jax.jvp(inference, ({name: getattr(solution, name) for name in d},), (d,))[1]
    d["coef"] = jnp.where(jnp.isnan(solution.coef), 0, recentred(d_coef[..., None], -basis.origin)[..., 0])
    d["shifted_coef"] = recentred(d_coef[..., None], to_stored)[..., 0]
    d |= {name: a for name in ("log_weight", "effective_nobs") if (a := getattr(change, name)) is not None}
    return {name: shielded(tangent, solution, coef_only=name in COEF_FIELDS) for name, tangent in d.items()}


def _factor_tangents(
    solution: Solution, basis: Basis, change: Change, penalty: Any, d_penalty: Any, to_stored: Array
) -> Fields:
    """root' (G + P) root stays the identity and root stays triangular, which fixes how root moves."""
    root = basis.root
    by_data = jnp.zeros_like(root) if change.gram is None else change.gram

    def of_penalty(penalty: Array) -> Array:
        return einsum("...ki,...kj->...ij", root, penalty[..., None] * root)

    by_penalty = 0 if d_penalty is None else of_penalty(d_penalty)
    turn = -(jnp.triu(by_data + by_penalty) + jnp.triu(by_data + by_penalty, 1)) / 2
    d = {"root": upper(recentred(einsum("...ki,...ij->...kj", root, turn), to_stored))}
    if solution.meat is None:
        return d

    def by_root(turned: Array) -> Array:
        half = einsum("...ki,...ij->...kj", turned, turn)
        return half + half.mT

    # With S = root' P root, the degrees of freedom are those without a penalty plus the sum of the squares of S.
    d_df = jnp.zeros_like(solution.r2) if change.effective_nobs is None else change.effective_nobs
    if penalty is not None:
        shrinkage = of_penalty(penalty)
        d_df += 2 * (shrinkage * (by_penalty + by_root(shrinkage))).sum((-2, -1))
    d_meat = (by_data if change.middle is None else change.middle) + by_root(full_meat(solution))
    return d | {"meat": upper(d_meat), "effective_df": d_df}


def root_about(packed: Array, kept: Array, x_origin: Array, origin: Array) -> Float[Array, "*batch k k"]:
    """A solution's root without its null vectors, for columns that are shifted by another origin."""
    return recentred(jnp.where(kept[..., None, :], full_root(packed), 0), origin - lax.stop_gradient(x_origin))


def _gain(fading: Fading) -> Array:
    return fading.count / nonzero(fading.square)


def _if_solved(solution: Solution, a: Array) -> Array:
    good = is_solved(solution)
    return jnp.where(good.reshape(good.shape + (1,) * (a.ndim - good.ndim)), a, 0)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
