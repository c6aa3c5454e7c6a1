"""The loss, and how far one fit's coefficients are from its minimum. None of it uses the solver's moments."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxols.core import pair, small
from jaxols.core.matrices import einsum, nonzero, where
from jaxols.core.rows import Problem, Rows, input_eps
from jaxols.solve.errors import promise


def _used(rows: Rows, dtype: np.dtype) -> tuple[Array, Array]:
    """Which rows are complete, and their weights."""
    complete = small.every(jnp.moveaxis(rows.X == rows.X, -1, 0)) & (rows.y == rows.y)
    if rows.weights is None:
        return complete, complete.astype(dtype)
    finite = jnp.isfinite(rows.X).all(-1) & jnp.isfinite(rows.y)
    complete = complete & (rows.weights == rows.weights) & (finite | (rows.weights != 0))
    return complete, jnp.where(complete, rows.weights.astype(dtype), 0)


def loss_at(coef: Float[Array, "*batch k"], problem: Problem) -> Float[Array, "*batch"]:
    (rows, ridge), dtype = problem, coef.dtype
    (complete, weight), p = _used(rows, dtype), rows.X.shape[-1]
    slopes, X = coef[..., coef.shape[-1] - p :], jnp.where(complete[..., None], rows.X.astype(dtype), 0)
    fitted = small.total(jnp.moveaxis(X * slopes[..., None, :], -1, 0)) + (coef[..., :1] if coef.shape[-1] > p else 0)
    rss = (weight * jnp.where(complete, rows.y.astype(dtype) - fitted, 0) ** 2).sum(-1)
    return rss if ridge is None else rss + ridge.astype(dtype) * (slopes**2).sum(-1)


def check(coef: Float[Array, " k"], problem: Problem, coarse: type) -> tuple[Bool[Array, ""], Array, Float[Array, ""]]:
    """Whether one fit's coefficients pass, the gradient and the digits, by the standards of the type coarse."""
    gradient = jax.grad(loss_at)(coef, problem)
    coef, (rows, ridge) = lax.optimization_barrier(lax.stop_gradient((coef, problem)))
    weight = _used(rows, coef.dtype)[1]
    use, intercept = weight != 0, len(coef) > rows.X.shape[-1]
    share = weight / weight.sum()

    # The columns [1, X, y] as exact pairs, each in a unit of its own so that no square overflows.
    zero = jnp.zeros((), coef.dtype)
    parts = [
        pair.widened(jnp.ones((len(use), int(intercept)), coef.dtype)),
        pair.exact_minus(rows.X, zero),
        pair.exact_minus(rows.y[:, None], zero),
    ]
    columns = where(use[:, None], jax.tree.map(lambda *a: jnp.concatenate(a, -1), *parts), 0)
    top = abs(columns.hi).max(0)
    exponent = jnp.where(top > 0, pair.exponent_above(top), 0)
    columns = columns.scaled(pair.power_of_two(-exponent, coef.dtype))
    scaled_coef = coef * pair.power_of_two(exponent[:-1] - exponent[-1], coef.dtype)

    def norm(a: Array) -> Array:
        return jnp.sqrt(einsum("n,nk->k", share, a**2))

    centred, mean = _centred(columns, share, use)
    size, spread = norm(columns.hi), norm(centred.hi)
    is_slope = np.arange(len(coef)) >= intercept
    basis = where(is_slope, centred[:, :-1], columns[:, :-1]) if intercept else columns[:, :-1]
    residual = columns[:, -1] - (columns[:, :-1] * scaled_coef).sum(1)
    weight_exponent = pair.exponent_above(weight.max())
    unit_weight = weight * pair.power_of_two(-weight_exponent, coef.dtype)
    total = unit_weight.sum()
    if ridge is not None:  # as one more row for each slope, which pulls it toward zero
        extra = pair.widened(jnp.eye(len(coef), dtype=coef.dtype)), pair.widened(-scaled_coef)
        basis, residual = jax.tree.map(lambda *a: jnp.concatenate(a), (basis, residual), extra)
        penalty = ridge.astype(coef.dtype) * pair.power_of_two(-weight_exponent - 2 * exponent[:-1], coef.dtype)
        unit_weight = jnp.concatenate([unit_weight, jnp.where(is_slope, penalty, 0)])
    step, slope = _newton_step(basis, residual, unit_weight, total, input_eps(rows.X.dtype) * size[:-1] * is_slope)
    raw_step = jnp.where(is_slope, step, step - (mean[:-1] * step * is_slope).sum())

    # As OK's promise has it: slopes against the greatest of them or y's spread, the rest against the greatest term.
    terms = abs(scaled_coef) * size[:-1]
    largest = jnp.maximum(terms.max(), size[-1])
    eps = float(jnp.finfo(coarse).eps)
    spread_scale = jnp.maximum(jnp.maximum((abs(scaled_coef) * spread[:-1]).max(), spread[-1]), eps * largest)
    spread_scale = jnp.where(spread[-1] > 0, spread_scale, largest)
    error = jnp.maximum(
        (abs(raw_step) * spread[:-1]).max() / nonzero(spread_scale),
        (abs(raw_step) * size[:-1]).max() / nonzero(largest),
    )
    digits = jnp.clip(-jnp.log10(error), 0, -math.log10(eps / 2))

    # The gradient from autodiff, in the same units. Where it overflows, the exact one stands in.
    unit_gradient = lax.stop_gradient(gradient) * pair.power_of_two(-exponent[:-1], coef.dtype)
    unit_gradient = unit_gradient * pair.power_of_two(-exponent[-1], coef.dtype) / (2 * weight.sum())
    unit_gradient = jnp.where(jnp.isfinite(unit_gradient), unit_gradient, slope)
    rounding = 64 * (len(coef) + math.sqrt(len(use))) * eps * size[:-1] * (terms.sum() + size[-1])
    ok = (abs(unit_gradient) <= rounding).all() & (error <= promise(coarse)[0])
    return ok, gradient, jnp.where(jnp.isnan(error), 0, digits)


def _centred(columns: pair.Pair, share: Array, use: Array) -> tuple[pair.Pair, Array]:
    """The columns less their means, and the means. A constant column becomes exactly zero."""
    heaviest = columns.hi[jnp.argmax(share)]
    shifted = columns - heaviest
    mean = einsum("n,nk->k", share, shifted.hi)
    return where(use[:, None], shifted - mean, 0), heaviest + mean


def _newton_step(
    basis: pair.Pair, residual: pair.Pair, weight: Array, total: Array, slack: Array
) -> tuple[Array, Array]:
    """The step to the minimum, and the mean products of basis and residual that it cancels.

    It leaves out directions in which the basis is zero up to the slack of its columns.
    """
    A, eps = basis.hi * jnp.sqrt(weight / total)[:, None], jnp.finfo(weight.dtype).eps
    length = nonzero(jnp.sqrt((A**2).sum(0)))
    R = jnp.linalg.qr(jnp.nan_to_num(A / length), mode="r")
    _, singular, directions = jnp.linalg.svd(R, full_matrices=False)
    resolved = singular > einsum("jk,k->j", abs(directions), slack / length + 32 * eps)
    inverse = jnp.where(resolved, singular**-2, 0)

    def slope_at(residual: pair.Pair) -> Array:
        return (basis * (residual * weight)[:, None]).sum(0).hi / total

    def solve(slope: Array) -> Array:
        return einsum("jk,j->k", directions, einsum("jk,k->j", directions, slope / length) * inverse) / length

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, rounds = state
        return step + solve(slope_at(residual - (basis * step).sum(1))), rounds - 1

    # One solve is enough unless the square of the condition number nears 1 / eps.
    slope, rounds = slope_at(residual), jnp.where(inverse.max() * eps > 1e-3, 3, 0)
    return lax.while_loop(lambda state: state[1] > 0, refine, (solve(slope), rounds))[0], slope
