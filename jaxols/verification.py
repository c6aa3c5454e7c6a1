"""The loss, and a check of any solver's coefficients against it."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxols.arrays import inputs
from jaxols.backends import dispatch
from jaxols.core.backend import Backend, Batch, Job
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives import jobs
from jaxols.jobs import rereading
from jaxols.result import Fit
from jaxols.solve.loss import LOSS, Candidate, Verification
from jaxols.solve.solution import has_estimates

__all__ = ["Verification", "loss", "minimiser", "verify"]


def loss(
    coef: Any, X: Any, y: Any, *, intercept: bool = True, weights: Any = None, ridge: Any = 0.0
) -> Float[Array, "*batch"]:
    """The weighted sum of squared residuals at coef, (..., k), plus the ridge penalty.

    Rows are left out as in `fit`.

    Examples:
        >>> float(loss([0.0, 1.0], [1, 2, 3], [1, 2, 5]))
        4.0
    """
    rows, candidate, plan = _checked(coef, inputs.as_rows(X, y, weights), intercept, ridge)
    operands = inputs.with_a_row(rows, plan.dtype), candidate
    return inputs.unboxed(dispatch.run_in_line(Job(_loss, plan), operands, rows.y.ndim - 1, plan.dtype))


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
        coef, intercept, rows = minimiser(fit), fit.intercept, fit._own_rows(X, y, weights)
    else:
        coef, intercept = coef_or_fit, True if intercept is None else intercept
        rows = inputs.as_rows(X, y, weights)
    if rows.y.shape[-1] == 0:
        raise ValueError("X and y have no rows, so there is nothing to verify.")
    rows, candidate, plan = _checked(coef, rows, intercept, ridge)
    # The types that the numbers came in set the promise and the rounding, whatever type the check runs in.
    types = [a.dtype for a in (candidate.coef, rows.X, rows.y) if jnp.issubdtype(a.dtype, jnp.floating)]
    coarse = np.float64 if plan.dtype == np.float64 and (not types or types[0] == np.float64) else np.float32
    job = Job(rereading.verify, (plan, coarse))
    return inputs.unboxed(jobs.run(job, (rows, candidate), rows.y.ndim - 1, plan.dtype))


def minimiser(fit: Fit) -> Array:
    """Its coefficients, with values that minimise the loss in place of those that are not determined."""
    solution, xp = fit._for_values(), np if inputs.on_host(fit.coef) else jnp
    with inputs.Scope(fit.coef.dtype, traced=inputs.is_traced(solution)), np.errstate(all="ignore"):
        coef = solution.shifted_coef
        if fit.intercept:
            level = coef[..., 0] + solution.y_origin - (coef[..., 1:] * solution.x_origin).sum(-1)
            coef = xp.concatenate([level[..., None], coef[..., 1:]], -1)
        return xp.where(xp.isnan(solution.coef) & has_estimates(fit.status)[..., None], coef, solution.coef)


def _loss(backend: Backend, plan: Plan, operands: tuple[Rows, Candidate], ndim: int) -> Array:
    return backend.run(LOSS, backend.working(plan), *operands, Batch.of(operands, ndim, operands[0].shape[2]))


def _checked(coef: Any, rows: Rows, intercept: bool, ridge: Any) -> tuple[Rows, Candidate, Plan]:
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
    dtype = inputs.computing_type((coef, *arrays), ridge)
    return Rows(*arrays), Candidate(coef, ridge), Plan.of(intercept, dtype, rows)
