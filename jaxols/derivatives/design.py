"""The `Change` of a batch straight from its rows. That keeps the residuals' digits, and copies no shared design."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxols.backends import primitive, sharding
from jaxols.core.branching import everywhere
from jaxols.core.matrices import einsum, nonzero
from jaxols.core.pair import minus, rounded
from jaxols.core.rows import Plan, Problem, Rows
from jaxols.derivatives import implicit
from jaxols.derivatives.implicit import Basis, Change, root_about
from jaxols.moments.moments import is_used
from jaxols.solve.solution import Fields, Solution, is_solved
from jaxols.solve.stages import sharing_axes


class Design(NamedTuple):
    """The rows of solved fits. All is finite, and masked before any arithmetic, so that no NaN reaches a gradient.

    The basis has an origin with X's batch shape, so that a shared design is not copied for each fit.
    """

    Z: Float[Array, "*#batch n k"]
    y: Float[Array, "*batch n"]  # less its origin
    weight: Float[Array, "*batch n"]  # zero in rows that are left out
    known: Bool[Array, "*batch n"]  # rows with finite values, even if their weight is zero
    basis: Basis

    @classmethod
    def of(cls, solution: Solution, rows: Rows) -> Design:
        good, (origin, y_origin) = is_solved(solution), lax.stop_gradient((solution.x_origin, solution.y_origin))
        if shared := tuple(i for i, size in enumerate(good.shape) if rows.X.shape[i] < size):
            origin = jnp.where(good[..., None], origin, -np.inf).max(shared, keepdims=True)
            origin = jnp.where(origin > -np.inf, origin, 0)
        plan = solution.plan()._replace(differentiated=True)
        known = is_used(plan, rows) & good[..., None]
        weight = jnp.ones((), origin.dtype) if rows.weights is None else rows.weights.astype(origin.dtype)
        Z = _after_ones(
            jnp.where(jnp.isfinite(rounded(rows.X)), minus(rows.X, origin[..., None, :]), 0), plan.intercept, 1
        )
        y = jnp.where(known, minus(rows.y, y_origin[..., None]), 0)
        return cls(Z, y, jnp.where(known, weight, 0), known, Basis.of(solution, origin))

    def residuals(self) -> Float[Array, "*batch n"]:
        return jnp.where(self.known, self.y - einsum("...nk,...k->...n", self.Z, self.basis.coef), 0)

    def orthonormal(self) -> Float[Array, "*batch n k"]:
        """The design in the basis in which its weighted Gram matrix is the identity."""
        return jnp.where(self.known[..., None], einsum("...nk,...kj->...nj", self.Z, self.basis.root), 0)


def solve(problem: Problem, plan: Plan) -> Solution:
    """Solve a batch, differentiably to any order. Fits without estimates, and rows left out, have derivative 0."""

    def rule(problem: Problem, d_problem: Problem) -> tuple[Solution, Solution]:
        solution = solve(problem, plan)
        return solution, implicit.unmoved(solution)._replace(**_tangents(solution, problem, implicit.moving(d_problem)))

    return implicit.with_rule(lambda problem: primitive.solve(problem, plan), rule)(problem)


@jax.jit
def _tangents(solution: Solution, problem: Problem, d_problem: Problem) -> Fields:
    design = Design.of(solution, problem.rows)
    change = _change(solution, design, problem.rows, d_problem.rows)
    return implicit.tangents(
        solution, design.basis, change, problem.ridge, d_problem.ridge, _solver(solution, problem, design)
    )


def _change(solution: Solution, design: Design, rows: Rows, d_rows: Rows) -> Change:
    Z, y, w, known, basis = design
    dZ, dy, dw = (None if d is None else d.astype(y.dtype) for d in map(rounded, d_rows[:3]))
    dZ = (
        None
        if dZ is None
        else _after_ones(jnp.where(jnp.isfinite(rounded(rows.X)), dZ, 0), Z.shape[-1] > dZ.shape[-1], 0)
    )
    dy, dw = (
        jnp.zeros_like(y) if dy is None else jnp.where(known, dy, 0),
        None if dw is None else jnp.where(known, dw, 0),
    )

    r, dr = design.residuals(), dy if dZ is None else dy - einsum("...nk,...k->...n", dZ, basis.coef)
    gradient = einsum("...nk,...n->...k", Z, w * dr if dw is None else w * dr + dw * r)
    if dZ is not None:
        gradient += einsum("...nk,...n->...k", dZ, w * r)

    def d_norm(e: Array, de: Array, norm: Array) -> Array:
        unit = jnp.where(norm[..., None] > 0, e / nonzero(norm)[..., None], 0)
        return (unit * (w * de if dw is None else w * de + dw * e / 2)).sum(-1)

    d_gram = None
    if dZ is not None or dw is not None:
        Q = design.orthonormal()
        half = jnp.zeros_like(Q) if dw is None else dw[..., None] / 2 * Q
        if dZ is not None:
            half += w[..., None] * einsum("...nk,...kj->...nj", dZ, basis.root)
        d_gram = einsum("...ni,...nj->...ij", Q, half)
        d_gram += d_gram.mT

    mean = jnp.where(solution.centred, (w * y).sum(-1) / nonzero(w.sum(-1)), 0)
    norms = d_norm(r, dr, solution.residual_norm), d_norm(y - mean[..., None], dy, solution.total_norm)
    return Change(gradient, *norms, d_gram, None if dw is None else jnp.where(w > 0, dw / nonzero(w), 0).sum(-1))


def _solver(solution: Solution, problem: Problem, design: Design) -> Any:
    """What applies (Z'WZ + P)^-1: each solution's own root or, if all responses have their design's rows, one."""
    rows, basis, p = problem.rows, design.basis, problem.rows.shape[2]
    axes = sharing_axes(problem.batch_shape, problem.design_shape, p)
    if not axes or sharding.is_split(solution.nobs):
        return basis.solve

    of_design = is_used(solution.plan()._replace(shared=True), rows)
    is_complete = is_solved(solution) & (solution.nobs == of_design.sum(-1))
    first = tuple(slice(1 if axis in axes else None) for axis in range(is_complete.ndim))
    parts = solution.root, solution.kept, solution.x_origin  # any other field would be kept alive

    def by_root(parts: Any, target: Array) -> Array:
        return Basis(None, root_about(*parts, basis.origin), None).solve(target)  # type: ignore[arg-type,call-arg]

    def inverse_times(_: Any, target: Array) -> Array:
        common = [a[first] for a in parts]
        return lax.cond(everywhere(is_complete), lambda: by_root(common, target), lambda: by_root(parts, target))

    def times(v: Array) -> Array:
        product = einsum("...nk,...n->...k", design.Z, design.weight * einsum("...nk,...k->...n", design.Z, v))
        is_slope = np.arange(v.shape[-1]) >= v.shape[-1] - p
        return product if problem.ridge is None else product + problem.ridge[..., None] * is_slope * v

    return lambda target: lax.custom_linear_solve(times, target, inverse_times, symmetric=True)


def _after_ones(X: Array, intercept: bool, value: float) -> Array:
    return jnp.concatenate([jnp.full((*X.shape[:-1], 1), value, X.dtype), X], -1) if intercept else X
