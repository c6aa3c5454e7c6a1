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
from jaxols.core.rows import Rows
from jaxols.core.solution import Solution, batch_first, batch_last, refreshed


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def solve(rows: Rows, intercept: bool, dtype: np.dtype) -> Solution:
    """Solve a batch, differentiably to any order. Fits without estimates, and rows left out, have derivative 0."""
    return primitive.solve(rows, intercept, dtype)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(intercept: bool, dtype: np.dtype, primals: tuple[Rows], tangents: tuple[Rows]) -> tuple[Any, Any]:
    solution = solve(*primals, intercept, dtype)
    d_rows = Rows(*(None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents[0]))  # type: ignore[arg-type]
    unmoved = jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), solution)
    return solution, unmoved._replace(**_tangents(solution, *primals, d_rows))


@jax.jit
def _tangents(solution: Solution, rows: Rows, d_rows: Rows) -> dict[str, Array]:
    """With r the residuals, d(coef) = (Z'WZ)^-1 (dZ'W r + Z'dW r + Z'W (dy - dZ coef))."""
    design = Design.of(solution, rows)
    Z, w, y, root, coef = design.Z, design.weight, design.y, design.root, design.coef
    r, dZ, dy, dw = design.residuals(), *design.tangents(d_rows)

    dr = dy if dZ is None else dy - einsum("...nk,...k->...n", dZ, coef)  # at fixed coefficients
    gradient = einsum("...nk,...n->...k", Z, w * dr if dw is None else w * dr + dw * r)
    if dZ is not None:
        gradient += einsum("...nk,...n->...k", dZ, w * r)
    d_coef = einsum("...kj,...j->...k", root, einsum("...kj,...k->...j", root, gradient))

    def d_norm(e: Array, de: Array, norm: Array) -> Array:
        """Of the weighted norm of residuals e. They are least, so their coefficients may be held fixed."""
        unit = jnp.where(norm[..., None] > 0, e / jnp.where(norm > 0, norm, 1)[..., None], 0)
        return (unit * (w * de if dw is None else w * de + dw * e / 2)).sum(-1)

    total = w.sum(-1, keepdims=True)
    mean = (w * y).sum(-1, keepdims=True) / jnp.where(total > 0, total, 1)
    moved = {
        "residual_norm": d_norm(r, dr, solution.residual_norm),
        "total_norm": d_norm(y - jnp.where(solution.centred[..., None], mean, 0), dy, solution.total_norm),
    }
    if dZ is not None or dw is not None:
        moved["root"] = design.stored_root(_d_root(design, dZ, dw))

    def inference(moved: dict[str, Array]) -> dict[str, Array]:
        result = batch_first(refreshed(batch_last(solution._replace(**moved))))
        return {"stderr": result.stderr, "r2": result.r2}

    moved |= jax.jvp(inference, ({name: getattr(solution, name) for name in moved},), (moved,))[1]
    moved["coef"] = jnp.where(jnp.isnan(solution.coef), 0, design.raw(d_coef[..., None])[..., 0])
    moved["shifted_coef"] = design.stored(d_coef[..., None])[..., 0]
    if dw is not None:
        moved["log_weight"] = jnp.where(w > 0, dw / jnp.where(w > 0, w, 1), 0).sum(-1)
    return moved


def _d_root(design: Design, dZ: Array | None, dw: Array | None) -> Array:
    """Q = Z root stays orthonormal and root stays triangular, which fixes how root moves."""
    Q = design.orthonormal()
    half = jnp.zeros_like(Q) if dw is None else dw[..., None] / 2 * Q
    if dZ is not None:
        half += design.weight[..., None] * einsum("...nk,...kj->...nj", dZ, design.root)
    change = einsum("...ni,...nj->...ij", Q, half)
    return -einsum("...ki,...ij->...kj", design.root, jnp.triu(change) + jnp.triu(change.mT, 1))
