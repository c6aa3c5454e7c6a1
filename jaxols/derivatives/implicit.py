"""The solver's derivative, from differentiating the normal equations. Nothing is differentiated through the stages."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from jaxols.backends import primitive, sharding
from jaxols.core.branching import everywhere
from jaxols.core.matrices import einsum
from jaxols.core.rows import Plan, Problem
from jaxols.derivatives.design import Design, root_about
from jaxols.derivatives.shield import shielded
from jaxols.solve.solution import COEF_FIELDS, Solution, batch_first, batch_last, full_meat, is_solved, refreshed, upper
from jaxols.solve.stages import sharing_axes


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def solve(problem: Problem, plan: Plan) -> Solution:
    """Solve a batch, differentiably to any order. Fits without estimates, and rows left out, have derivative 0."""
    return primitive.solve(problem, plan)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(plan: Plan, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Any, Any]:
    solution = solve(*primals, plan)
    change = jax.tree.map(lambda tangent: None if isinstance(tangent, SymbolicZero) else tangent, tangents[0])
    unmoved = jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), solution)
    return solution, unmoved._replace(**_tangents(solution, *primals, change))


@jax.jit
def _tangents(solution: Solution, problem: Problem, change: Problem) -> dict[str, Array]:
    """With r the residuals, d(coef) = (Z'WZ + P)^-1 (dZ'W r + Z'dW r + Z'W (dy - dZ coef) - dP coef)."""
    design = Design.of(solution, problem.rows)
    Z, w, y, coef = design.Z, design.weight, design.y, design.coef
    r, dZ, dy, dw = design.residuals(), *design.tangents(change.rows)
    is_slope = np.arange(coef.shape[-1]) >= coef.shape[-1] - problem.rows.shape[2]
    d_penalty = None if change.ridge is None else change.ridge[..., None] * is_slope

    dr = dy if dZ is None else dy - einsum("...nk,...k->...n", dZ, coef)  # at fixed coefficients
    gradient = einsum("...nk,...n->...k", Z, w * dr if dw is None else w * dr + dw * r)
    if dZ is not None:
        gradient += einsum("...nk,...n->...k", dZ, w * r)
    if d_penalty is not None:
        gradient -= d_penalty * coef
    d_coef = _solve_normal_equations(gradient, solution, problem, design, is_slope)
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
    return {name: shielded(tangent, solution, coef_only=name in COEF_FIELDS) for name, tangent in moved.items()}


def _solve_normal_equations(
    target: Float[Array, "*batch k"], solution: Solution, problem: Problem, design: Design, is_slope: np.ndarray
) -> Float[Array, "*batch k"]:
    """(Z'WZ + P)^-1 target, by the solution's own root. If all responses have their design's rows, by one."""

    def by_root(root: Array, target: Array) -> Array:
        return einsum("...kj,...j->...k", root, einsum("...kj,...k->...j", root, target))

    axes = sharing_axes(problem.batch_shape, problem.design_shape, problem.rows.shape[2])
    if not axes or sharding.is_split(solution.nobs):
        return by_root(design.root, target)

    used = design.known_x.all(-1)
    if (weights := problem.rows.weights) is not None:
        used &= abs(weights) > 0
    is_complete = is_solved(solution) & (solution.nobs == used.sum(-1))
    first = tuple(slice(1 if axis in axes else None) for axis in range(is_complete.ndim))

    root, kept, origin = solution.root, solution.kept, solution.x_origin  # any other field would be kept alive

    def inverse_times(_: Any, target: Array) -> Array:
        return lax.cond(
            everywhere(is_complete),
            lambda: by_root(root_about(root[first], kept[first], origin[first], design.origin), target),
            lambda: by_root(root_about(root, kept, origin, design.origin), target),
        )

    def times(v: Array) -> Array:
        product = einsum("...nk,...n->...k", design.Z, design.weight * einsum("...nk,...k->...n", design.Z, v))
        return product if problem.ridge is None else product + problem.ridge[..., None] * is_slope * v

    return lax.custom_linear_solve(times, target, inverse_times, symmetric=True)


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
