"""The rows of solved fits, cleaned and shifted, for work that goes over them again: derivatives and inference."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxols.core.matrices import einsum
from jaxols.core.pair import minus
from jaxols.core.rows import Rows
from jaxols.solve.solution import Solution, full_root, is_solved


class Design(NamedTuple):
    """Every value is finite, and masked before any arithmetic, so that no NaN reaches a gradient.

    Z has an origin of its own, with X's batch shape, so that a shared design is not copied for each fit.
    """

    Z: Float[Array, "*#batch n k"]
    y: Float[Array, "*batch n"]  # less its origin
    weight: Float[Array, "*batch n"]  # zero in rows that are left out
    known: Bool[Array, "*batch n"]  # rows with finite values, even if their weight is zero
    known_x: Bool[Array, "*#batch n p"]
    coef: Float[Array, "*batch k"]  # of y on Z
    root: Float[Array, "*batch k k"]  # of the inverse of Z'WZ; zero in columns that are not kept
    origin: Float[Array, "*#batch p"]
    to_stored: Float[Array, "*batch p"]  # the solution's origin less this one

    @classmethod
    def of(cls, solution: Solution, rows: Rows) -> Design:
        good, (stored, y_origin) = is_solved(solution), lax.stop_gradient((solution.x_origin, solution.y_origin))
        origin = stored
        if shared := tuple(i for i, size in enumerate(good.shape) if rows.X.shape[i] < size):
            origin = jnp.where(good[..., None], origin, -np.inf).max(shared, keepdims=True)
            origin = jnp.where(origin > -np.inf, origin, 0)
        known_x = jnp.isfinite(rows.X)
        known = known_x.all(-1) & jnp.isfinite(rows.y) & good[..., None]
        weight = jnp.ones((), stored.dtype)
        if rows.weights is not None:
            known, weight = known & jnp.isfinite(rows.weights), rows.weights.astype(stored.dtype)
        Z = jnp.where(known_x, minus(rows.X, origin[..., None, :]), 0)
        if solution.coef.shape[-1] > Z.shape[-1]:
            Z = jnp.pad(Z, [(0, 0)] * (Z.ndim - 1) + [(1, 0)], constant_values=1)
        move = origin - stored
        return cls(
            Z=Z,
            y=jnp.where(known, minus(rows.y, y_origin[..., None]), 0),
            weight=jnp.where(known, weight, 0),
            known=known,
            known_x=known_x,
            coef=moved(solution.shifted_coef[..., None], move)[..., 0],
            root=root_about(solution.root, solution.kept, stored, origin),
            origin=origin,
            to_stored=-move,
        )

    def residuals(self) -> Float[Array, "*batch n"]:
        return jnp.where(self.known, self.y - einsum("...nk,...k->...n", self.Z, self.coef), 0)

    def orthonormal(self) -> Float[Array, "*batch n k"]:
        """The design in the basis in which its weighted Gram matrix is the identity."""
        return jnp.where(self.known[..., None], einsum("...nk,...kj->...nj", self.Z, self.root), 0)

    def tangents(self, d_rows: Rows) -> tuple[Array | None, Array, Array | None]:
        """The changes in Z, y and weight that these changes in the rows make. None stands for no change."""
        dX, dy, dw = (None if d is None else d.astype(self.y.dtype) for d in d_rows)
        intercept = self.Z.shape[-1] - self.known_x.shape[-1]
        return (
            None
            if dX is None
            else jnp.pad(jnp.where(self.known_x, dX, 0), [(0, 0)] * (dX.ndim - 1) + [(intercept, 0)]),
            jnp.zeros_like(self.y) if dy is None else jnp.where(self.known, dy, 0),
            None if dw is None else jnp.where(self.known, dw, 0),
        )

    def raw(self, columns: Float[Array, "*batch k m"]) -> Array:
        """Columns of coefficients on Z, as coefficients on [1, X]."""
        return moved(columns, -self.origin)

    def stored(self, columns: Float[Array, "*batch k m"]) -> Array:
        """Columns of coefficients on Z, about the solution's origin."""
        return moved(columns, self.to_stored)


def root_about(packed: Array, kept: Array, x_origin: Array, origin: Array) -> Float[Array, "*batch k k"]:
    """A solution's root without its null vectors, for columns that are shifted by another origin."""
    return moved(jnp.where(kept[..., None, :], full_root(packed), 0), origin - lax.stop_gradient(x_origin))


def moved(columns: Float[Array, "*batch k m"], by: Float[Array, "*batch p"]) -> Array:
    """Columns of coefficients, once the origin has moved by so much. Only an intercept's row changes."""
    if columns.shape[-2] == by.shape[-1]:
        return columns
    level = columns[..., :1, :] + (by[..., None] * columns[..., 1:, :]).sum(-2, keepdims=True)
    return jnp.where(np.arange(columns.shape[-2])[:, None] > 0, columns, level)
