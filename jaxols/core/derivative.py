"""The solver's derivative, from differentiating the normal equations. Nothing is differentiated through the looks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxols.core import primitive
from jaxols.core.design import Design
from jaxols.core.panels import einsum
from jaxols.core.rows import Problem
from jaxols.core.shield import shielded
from jaxols.core.solution import Solution, batch_first, batch_last, full_meat, refreshed, upper


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def solve(problem: Problem, intercept: bool, dtype: np.dtype) -> Solution:
    """Solve a batch, differentiably to any order. Fits without estimates, and rows left out, have derivative 0."""
    return primitive.solve(problem, intercept, dtype)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(intercept: bool, dtype: np.dtype, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Any, Any]:
    solution = solve(*primals, intercept, dtype)
    change = jax.tree.map(lambda tangent: None if isinstance(tangent, SymbolicZero) else tangent, tangents[0])
    unmoved = jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), solution)
    return solution, unmoved._replace(**_tangents(solution, *primals, change))


@jax.jit
def _tangents(solution: Solution, problem: Problem, change: Problem) -> dict[str, Array]:
    """With r the residuals, d(coef) = (Z'WZ + P)^-1 (dZ'W r + Z'dW r + Z'W (dy - dZ coef) - dP coef)."""
    design = Design.of(solution, problem.rows)
    Z, w, y, root, coef = design.Z, design.weight, design.y, design.root, design.coef
    r, dZ, dy, dw = design.residuals(), *design.tangents(change.rows)
    is_slope = np.arange(coef.shape[-1]) >= coef.shape[-1] - problem.rows.shape[2]
    d_penalty = None if change.ridge is None else change.ridge[..., None] * is_slope

    dr = dy if dZ is None else dy - einsum("...nk,...k->...n", dZ, coef)  # at fixed coefficients
    gradient = einsum("...nk,...n->...k", Z, w * dr if dw is None else w * dr + dw * r)
    if dZ is not None:
        gradient += einsum("...nk,...n->...k", dZ, w * r)
    if d_penalty is not None:
        gradient -= d_penalty * coef
    d_coef = einsum("...kj,...j->...k", root, einsum("...kj,...k->...j", root, gradient))
    if problem.ridge is not None:  # without a penalty the residuals are least, so the coefficients may be held fixed
        dr -= einsum("...nk,...k->...n", Z, d_coef)

    def d_norm(e: Array, de: Array, norm: Array) -> Array:
        unit = jnp.where(norm[..., None] > 0, e / jnp.where(norm > 0, norm, 1)[..., None], 0)
        return (unit * (w * de if dw is None else w * de + dw * e / 2)).sum(-1)

    total = w.sum(-1, keepdims=True)
    mean = (w * y).sum(-1, keepdims=True) / jnp.where(total > 0, total, 1)
    moved = {
        "residual_norm": d_norm(r, dr, solution.residual_norm),
        "total_norm": d_norm(y - jnp.where(solution.centred[..., None], mean, 0), dy, solution.total_norm),
    }
    if not (dZ is None and dw is None and d_penalty is None):
        moved |= _factor_tangents(solution, design, dZ, dw, d_penalty)

    def inference(moved: dict[str, Array]) -> dict[str, Array]:
        result = batch_first(refreshed(batch_last(solution._replace(**moved))))
        return {"stderr": result.stderr, "r2": result.r2}

    moved |= jax.jvp(inference, ({name: getattr(solution, name) for name in moved},), (moved,))[1]
    moved["coef"] = jnp.where(jnp.isnan(solution.coef), 0, design.raw(d_coef[..., None])[..., 0])
    moved["shifted_coef"] = design.stored(d_coef[..., None])[..., 0]
    if dw is not None:
        moved["log_weight"] = jnp.where(w > 0, dw / jnp.where(w > 0, w, 1), 0).sum(-1)
    return {name: shielded(tangent, solution) for name, tangent in moved.items()}


def _factor_tangents(
    solution: Solution, design: Design, dZ: Array | None, dw: Array | None, d_penalty: Array | None
) -> dict[str, Array]:
    """root' (Z'WZ + P) root stays the identity and root stays triangular, which fixes how root moves."""
    root, by_data = design.root, jnp.zeros_like(design.root)
    if dZ is not None or dw is not None:
        Q = design.orthonormal()
        half = jnp.zeros_like(Q) if dw is None else dw[..., None] / 2 * Q
        if dZ is not None:
            half += design.weight[..., None] * einsum("...nk,...kj->...nj", dZ, root)
        by_data = einsum("...ni,...nj->...ij", Q, half)
        by_data += by_data.mT
    change = by_data if d_penalty is None else by_data + einsum("...ki,...kj->...ij", root, d_penalty[..., None] * root)
    turn = -(jnp.triu(change) + jnp.triu(change, 1)) / 2
    moved = {"root": upper(design.stored(einsum("...ki,...ij->...kj", root, turn)))}
    if solution.meat is not None:
        meat = full_meat(solution)
        by_root = einsum("...ki,...ij->...kj", meat, turn)
        d_meat = by_data + by_root + by_root.mT
        identity = np.eye(meat.shape[-1], dtype=meat.dtype)
        moved |= {"meat": upper(d_meat), "effective_df": 2 * ((meat - identity) * d_meat).sum((-2, -1))}
    return moved
