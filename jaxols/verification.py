"""The loss, and a check of any solver's coefficients against it."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxols.arrays import inputs, staging
from jaxols.backends.chunks import in_chunks
from jaxols.core.rows import Problem, Rows
from jaxols.result import Fit
from jaxols.solve.loss import check, loss_at
from jaxols.solve.solution import has_estimates

_CHUNK_ELEMENTS = 2**22


class Verification(NamedTuple):
    """What `verify` found for each fit."""

    ok: Bool[Array, "*batch"]
    """The gradient is zero up to rounding, and the digits reach what `Status.OK` promises."""
    gradient: Float[Array, "*batch k"]
    """`jax.grad` of `loss` at the coefficients."""
    digits: Float[Array, "*batch"]
    """The correct digits of the coefficients, estimated from a Newton step."""


def loss(
    coef: Any, X: Any, y: Any, *, intercept: bool = True, weights: Any = None, ridge: Any = 0.0
) -> Float[Array, "*batch"]:
    """The weighted sum of squared residuals at coef, (..., k), plus the ridge penalty.

    Rows are left out as in `fit`.

    Examples:
        >>> float(loss([0.0, 1.0], [1, 2, 3], [1, 2, 5]))
        4.0
    """
    coef, problem, dtype = _checked(coef, inputs.as_rows(X, y, weights), intercept, ridge)
    return staging.evaluate(functools.partial(_loss, dtype=dtype), (coef, problem), coef.ndim - 1, dtype)


def verify(
    coef_or_fit: Any, X: Any, y: Any, *, intercept: bool | None = None, weights: Any = None, ridge: Any = 0.0
) -> Verification:
    """Check by autodiff that coefficients minimise the loss.

    Args:
        coef_or_fit: A `Fit`, or coefficients (..., k) from any solver.
        X: As it was given to `fit` or `fit_line`.
        y: Likewise.
        weights: Likewise.
        ridge: Likewise.
        intercept: Whether the first coefficient is an intercept. A Fit knows; otherwise the default is True.

    Where columns are collinear, any minimiser passes. A NaN coefficient fails, unless it comes in a Fit that
    marks it as not determined.

    Examples:
        >>> [bool(verify(coef, [0, 1, 2], [1, 3, 5]).ok) for coef in ([1.0, 2.0], [1.0, 2.000001])]
        [True, False]
    """
    if isinstance(coef_or_fit, Fit):
        fit = coef_or_fit
        if intercept is not None and intercept != fit.intercept:
            raise ValueError(f"intercept is {intercept}, but the fit was made with intercept={fit.intercept}.")
        inputs.check_labels(X=X, y=y, weights=weights)
        coef, X, intercept = fit._evaluate(_minimiser, fit._filled()), fit._new_rows(X), fit.intercept
    else:
        coef, intercept = coef_or_fit, True if intercept is None else intercept
    rows = inputs.as_rows(X, y, weights)
    if rows.y.shape[-1] == 0:
        raise ValueError("X and y have no rows, so there is nothing to verify.")
    coef, problem, dtype = _checked(coef, rows, intercept, ridge)
    return staging.evaluate(
        functools.partial(_verify, dtype=dtype), (coef, problem), coef.ndim - 1, dtype, spread=4, calls_lapack=True
    )


def _checked(coef: Any, rows: Rows, intercept: bool, ridge: Any) -> tuple[Any, Problem, np.dtype]:
    rows, ridge = inputs.as_problem(rows, ridge)
    coef, k = inputs.as_array("coef", coef), rows.X.shape[-1] + inputs.check_flag("intercept", intercept)
    if coef.shape[-1:] != (k,):
        raise ValueError(
            f"coef has the shape {coef.shape}, but X has {rows.X.shape[-1]} columns and intercept={intercept}. "
            f"Pass coef as (..., {k})."
        )
    coef, *arrays, ridge = inputs.aligned(
        {"coef": (coef, 1), "X": (rows.X, 2), "y": (rows.y, 1), "weights": (rows.weights, 1), "ridge": (ridge, 0)}
    )
    return coef, Problem(Rows(*arrays), ridge), inputs.working_type(coef, *arrays)


@jax.jit
def _minimiser(solution: Any) -> Array:
    """A Fit's coefficients, with values that minimise the loss in place of those that are not determined."""
    coef = solution.shifted_coef
    if coef.shape != solution.x_origin.shape:
        coef = coef.at[..., 0].add(solution.y_origin - (coef[..., 1:] * solution.x_origin).sum(-1))
    return jnp.where(jnp.isnan(solution.coef) & has_estimates(solution.status)[..., None], coef, solution.coef)


@functools.partial(jax.jit, static_argnames="dtype")
def _loss(operands: tuple[Array, Problem], dtype: np.dtype) -> Array:
    return loss_at(operands[0].astype(dtype), operands[1])


@functools.partial(jax.jit, static_argnames="dtype")
def _verify(operands: tuple[Array, Problem], dtype: np.dtype) -> Verification:
    coef, problem = operands
    rows, batch = problem.rows, np.broadcast_shapes(coef.shape[:-1], problem.batch_shape)
    # The types that the numbers came in set the promise and the rounding, whatever type the check runs in.
    types = [a.dtype for a in (coef, rows.X, rows.y) if jnp.issubdtype(a.dtype, jnp.floating)]
    coarse = np.float64 if dtype == np.float64 and (not types or types[0] == np.float64) else np.float32

    def one(position: Array) -> Verification:
        index = jnp.unravel_index(position, batch)
        own = jax.tree.map(
            lambda a: a[tuple(jnp.minimum(i, m - 1) for i, m in zip(index, a.shape, strict=False))], operands
        )
        return Verification(*check(own[0].astype(dtype), own[1], coarse))

    fits = math.prod(batch)
    size = min(max(_CHUNK_ELEMENTS // (rows.X.shape[-2] * coef.shape[-1]), 1), fits)
    results = in_chunks(lambda start: jax.vmap(one)(start + jnp.arange(size, dtype=jnp.int32)), fits, size)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)
