"""The loss, and a check of any solver's coefficients against it. The check shares no moments with the solver."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxols.arrays import inputs, staging
from jaxols.core import pair, small
from jaxols.core.panels import einsum
from jaxols.core.rows import Rows
from jaxols.core.solution import has_estimates
from jaxols.core.solver import promise
from jaxols.result import Fit

_CHUNK_ELEMENTS = 2**22


class Verification(NamedTuple):
    """What `verify` found for each fit."""

    ok: Bool[Array, "*batch"]
    """The gradient is zero up to rounding, and the digits reach what `Status.OK` promises."""
    gradient: Float[Array, "*batch k"]
    """`jax.grad` of `loss` at the coefficients."""
    digits: Float[Array, "*batch"]
    """The correct digits of the coefficients, estimated from a Newton step."""


def loss(coef: Any, X: Any, y: Any, *, intercept: bool = True, weights: Any = None) -> Float[Array, "*batch"]:
    """The weighted sum of squared residuals at coef, (..., k). Rows are left out as in `fit`.

    >>> float(loss([0.0, 1.0], [1, 2, 3], [1, 2, 5]))
    4.0
    """
    coef, rows, dtype = _checked(coef, inputs.as_rows(X, y, weights), intercept)
    return staging.evaluate(functools.partial(_loss_of, dtype=dtype), (coef, rows), coef.ndim - 1, dtype)


def verify(coef_or_fit: Any, X: Any, y: Any, *, intercept: bool | None = None, weights: Any = None) -> Verification:
    """Check by autodiff that coefficients minimise the loss.

    Args:
        coef_or_fit: A `Fit`, or coefficients (..., k) from any solver.
        X, y, weights: The data, as they were given to `fit` or `fit_line`.
        intercept: Whether the first coefficient is an intercept. A Fit knows; otherwise the default is True.

    Where columns are collinear, any minimiser passes. A NaN coefficient fails, unless it comes in a Fit that
    marks it as not determined.

    >>> [bool(verify(coef, [0, 1, 2], [1, 3, 5]).ok) for coef in ([1.0, 2.0], [1.0, 2.000001])]
    [True, False]
    """
    if isinstance(coef_or_fit, Fit):
        fit = coef_or_fit
        if intercept is not None and intercept != fit.intercept:
            raise ValueError(f"intercept is {intercept}, but the fit was made with intercept={fit.intercept}.")
        inputs.check_labels(X=X, y=y, weights=weights)
        coef, X, intercept = fit._evaluate(_minimiser, fit._solution), fit._new_rows(X), fit.intercept
    else:
        coef, intercept = coef_or_fit, True if intercept is None else intercept
    rows = inputs.as_rows(X, y, weights)
    if rows.y.shape[-1] == 0:
        raise ValueError("X and y have no rows, so there is nothing to verify.")
    coef, rows, dtype = _checked(coef, rows, intercept)
    return staging.evaluate(functools.partial(_verify, dtype=dtype), (coef, rows), coef.ndim - 1, dtype, spread=4)


def _checked(coef: Any, rows: Rows, intercept: bool) -> tuple[Any, Rows, np.dtype]:
    coef, k = inputs.as_array("coef", coef), rows.X.shape[-1] + inputs.check_flag("intercept", intercept)
    if coef.shape[-1:] != (k,):
        raise ValueError(
            f"coef has the shape {coef.shape}, but X has {rows.X.shape[-1]} columns and intercept={intercept}. "
            f"Pass coef as (..., {k})."
        )
    coef, *arrays = inputs.aligned(
        {"coef": (coef, 1), "X": (rows.X, 2), "y": (rows.y, 1), "weights": (rows.weights, 1)}
    )
    return coef, Rows(*arrays), inputs.working_type(coef, *arrays)


@jax.jit
def _minimiser(solution: Any) -> Array:
    """A Fit's coefficients, with values that minimise the loss in place of those that are not determined."""
    coef, origin = solution.shifted_coef, solution.origin
    if coef.shape == origin.shape:
        coef = coef.at[..., 0].add(origin[..., -1] - (coef[..., 1:] * origin[..., :-1]).sum(-1))
    return jnp.where(jnp.isnan(solution.coef) & has_estimates(solution.status)[..., None], coef, solution.coef)


def _used(rows: Rows, dtype: np.dtype) -> tuple[Array, Array]:
    """Which rows are complete, and their weights."""
    complete = (rows.X == rows.X).all(-1) & (rows.y == rows.y)
    if rows.weights is None:
        return complete, complete.astype(dtype)
    finite = jnp.isfinite(rows.X).all(-1) & jnp.isfinite(rows.y)
    complete = complete & (rows.weights == rows.weights) & (finite | (rows.weights != 0))
    return complete, jnp.where(complete, rows.weights.astype(dtype), 0)


@functools.partial(jax.jit, static_argnames="dtype")
def _loss_of(operands: tuple[Array, Rows], dtype: np.dtype) -> Array:
    coef, rows = operands
    (complete, weight), p = _used(rows, dtype), rows.X.shape[-1]
    coef, X = coef.astype(dtype), jnp.where(complete[..., None], rows.X.astype(dtype), 0)
    fitted = (X * coef[..., None, coef.shape[-1] - p :]).sum(-1) + (coef[..., :1] if coef.shape[-1] > p else 0)
    return (weight * jnp.where(complete, rows.y.astype(dtype) - fitted, 0) ** 2).sum(-1)


@functools.partial(jax.jit, static_argnames="dtype")
def _verify(operands: tuple[Array, Rows], dtype: np.dtype) -> Verification:
    coef, rows = operands
    batch = np.broadcast_shapes(coef.shape[:-1], rows.batch_shape)
    # The types that the numbers came in set the promise and the rounding, whatever type the check runs in.
    types = [a.dtype for a in (coef, rows.X, rows.y) if jnp.issubdtype(a.dtype, jnp.floating)]
    coarse = np.float64 if dtype == np.float64 and (not types or types[0] == np.float64) else np.float32
    x_eps = float(jnp.finfo(rows.X.dtype).eps) if jnp.issubdtype(rows.X.dtype, jnp.floating) else 0.0

    def one(position: Array) -> Verification:
        index = jnp.unravel_index(position, batch)
        own = jax.tree.map(
            lambda a: a[tuple(jnp.minimum(i, m - 1) for i, m in zip(index, a.shape, strict=False))], operands
        )
        return _verify_one(own[0].astype(dtype), own[1], coarse, x_eps)

    size = max(_CHUNK_ELEMENTS // (rows.X.shape[-2] * coef.shape[-1]), 1)
    fits = math.prod(batch)
    results = jax.vmap(one)(jnp.arange(fits)) if fits <= size else lax.map(one, jnp.arange(fits), batch_size=size)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


def _verify_one(coef: Float[Array, " k"], rows: Rows, coarse: type, x_eps: float) -> Verification:
    gradient = jax.grad(lambda coef: _loss_of((coef, rows), coef.dtype))(coef)
    coef, rows = lax.optimization_barrier(lax.stop_gradient((coef, rows)))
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
    columns = small.where(use[:, None], jax.tree.map(lambda *a: jnp.concatenate(a, -1), *parts), 0)
    top = abs(columns.hi).max(0)
    exponent = jnp.where(top > 0, pair.exponent_above(top), 0)
    columns = columns.scaled(pair.power_of_two(-exponent, coef.dtype))
    scaled_coef = coef * pair.power_of_two(exponent[:-1] - exponent[-1], coef.dtype)

    def norm(a: Array) -> Array:
        return jnp.sqrt(einsum("n,nk->k", share, a**2))

    centred, mean = _centred(columns, share, use)
    size, spread = norm(columns.hi), norm(centred.hi)
    is_slope = np.arange(len(coef)) >= intercept
    basis = small.where(is_slope, centred[:, :-1], columns[:, :-1]) if intercept else columns[:, :-1]
    residual = columns[:, -1] - (columns[:, :-1] * scaled_coef).sum(1)
    unit_weight = weight * pair.power_of_two(-pair.exponent_above(weight.max()), coef.dtype)
    step, slope = _newton_step(basis, residual, unit_weight, x_eps * size[:-1] * is_slope)
    raw_step = jnp.where(is_slope, step, step - (mean[:-1] * step * is_slope).sum())

    # As OK's promise has it: slopes against the greatest of them or y's spread, the rest against the greatest term.
    terms = abs(scaled_coef) * size[:-1]
    largest = jnp.maximum(terms.max(), size[-1])
    eps = float(jnp.finfo(coarse).eps)
    spread_scale = jnp.maximum(jnp.maximum((abs(scaled_coef) * spread[:-1]).max(), spread[-1]), eps * largest)
    spread_scale = jnp.where(spread[-1] > 0, spread_scale, largest)
    error = jnp.maximum(
        (abs(raw_step) * spread[:-1]).max() / small.nonzero(spread_scale),
        (abs(raw_step) * size[:-1]).max() / small.nonzero(largest),
    )
    digits = jnp.clip(-jnp.log10(error), 0, -math.log10(eps / 2))

    # The gradient from autodiff, in the same units. Where it overflows, the exact one stands in.
    unit_gradient = lax.stop_gradient(gradient) * pair.power_of_two(-exponent[:-1], coef.dtype)
    unit_gradient = unit_gradient * pair.power_of_two(-exponent[-1], coef.dtype) / (2 * weight.sum())
    unit_gradient = jnp.where(jnp.isfinite(unit_gradient), unit_gradient, slope)
    rounding = 64 * (len(coef) + math.sqrt(len(use))) * eps * size[:-1] * (terms.sum() + size[-1])
    ok = (abs(unit_gradient) <= rounding).all() & (error <= promise(coarse)[0])
    return Verification(ok, gradient, jnp.where(jnp.isnan(error), 0, digits))


def _centred(columns: pair.Pair, share: Array, use: Array) -> tuple[pair.Pair, Array]:
    """The columns less their means, and the means. A constant column becomes exactly zero."""
    heaviest = columns.hi[jnp.argmax(share)]
    shifted = columns - heaviest
    mean = einsum("n,nk->k", share, shifted.hi)
    return small.where(use[:, None], shifted - mean, 0), heaviest + mean


def _newton_step(basis: pair.Pair, residual: pair.Pair, weight: Array, slack: Array) -> tuple[Array, Array]:
    """The step to the minimum, and the mean products of basis and residual that it cancels.

    It leaves out directions in which the basis is zero up to the slack of its columns.
    """
    A, eps = basis.hi * jnp.sqrt(weight / weight.sum())[:, None], jnp.finfo(weight.dtype).eps
    length = small.nonzero(jnp.sqrt((A**2).sum(0)))
    R = jnp.linalg.qr(jnp.nan_to_num(A / length), mode="r")
    _, singular, directions = jnp.linalg.svd(R, full_matrices=False)
    resolved = singular > einsum("jk,k->j", abs(directions), slack / length + 12 * eps)
    inverse = jnp.where(resolved, singular**-2, 0)

    def slope_at(residual: pair.Pair) -> Array:
        return (basis * (residual * weight)[:, None]).sum(0).hi / weight.sum()

    def solve(slope: Array) -> Array:
        return einsum("jk,j->k", directions, einsum("jk,k->j", directions, slope / length) * inverse) / length

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, rounds = state
        return step + solve(slope_at(residual - (basis * step).sum(1))), rounds - 1

    # One solve is enough unless the square of the condition number nears 1 / eps.
    slope, rounds = slope_at(residual), jnp.where(inverse.max() * eps > 1e-3, 3, 0)
    return lax.while_loop(lambda state: state[1] > 0, refine, (solve(slope), rounds))[0], slope
