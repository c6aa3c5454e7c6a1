"""Robust covariances of fits whose rows come in parts. The parts' scores add up, and the sandwich finishes them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxols.arrays import staging
from jaxols.core import small
from jaxols.core.rows import Plan
from jaxols.inference import panels, sandwich
from jaxols.inference.covariance import Kind
from jaxols.solve.solution import Solution


class Scores(NamedTuple):
    """Sums over some rows of each fit, in the basis of its root."""

    total: Float[Array, "*batch k"]
    squares: Float[Array, "*batch k k"] | None
    members: Float[Array, "*batch"]  # the number of rows, or of clusters
    without_residual: Int[Array, "*batch"]  # positive if a row has a leverage of 1


@jax.jit
def scores(operands: sandwich.Operands) -> Scores:
    """The batch has one axis."""
    solution, rows, kind = operands
    own, p, fits = sandwich.prepared(solution), rows.shape[2], len(solution.status)
    plan = Plan.of(len(own.coef) > p, own.coef.dtype, rows.X.dtype)
    block = panels.Block.of(rows, (fits,), jnp.int32(0), fits, p <= panels.NARROW, plan.dtype)
    each_row, used, has_no_residual = sandwich.scores(own, block, kind, plan)
    turned = small.settle(panels.times_triangular(each_row, own.root))
    total, squares = panels.column_totals(turned)[..., 0].T, sandwich.sum_of_squares(turned, plan).T
    return Scores(
        total, squares, used.reshape(len(used), -1).sum(1), jnp.broadcast_to(has_no_residual, fits).astype(np.int32)
    )


def of_clusters(clusters: Scores, owners: Int[np.ndarray, " clusters"], count: int) -> Scores:
    """From the totals of whole clusters, and the fit to which each belongs."""
    total, k = np.asarray(clusters.total), clusters.total.shape[1]
    squares = np.stack([np.bincount(owners, total[:, i] * total[:, j], count) for i, j in np.ndindex(k, k)], -1)
    number = np.bincount(owners, clusters.members > 0, count)
    return Scores(np.zeros((count, k)), squares.reshape(count, k, k), number, np.zeros(count, np.int32))  # type: ignore[arg-type]


def robust(solution: Solution, kind: Kind, sums: Scores, is_clustered: bool) -> Solution:
    """Host arrays in and out."""
    function = functools.partial(_changes, is_clustered=is_clustered)
    return solution._replace(
        **staging.evaluate(function, (solution, kind, sums), solution.status.ndim, solution.coef.dtype)
    )


@functools.partial(jax.jit, static_argnames="is_clustered")
def _changes(operands: tuple[Solution, Kind, Scores], is_clustered: bool) -> dict[str, Array]:
    solution, kind, sums = operands
    assert sums.squares is not None
    ways = [(sums.squares.T, sums.members if is_clustered else None)]
    return sandwich.from_squares(sandwich.prepared(solution), kind, ways, sums.without_residual > 0)
