"""Robust covariances, all by one formula.

Each row has a score, w r z. The meat is the sum of s s' over totals s of scores: of single rows for HC, of each run
of lags + 1 rows for Newey-West, and of each cluster. The bread is the solution's root.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxols.arrays import staging
from jaxols.backends.chunks import chunk_size, in_chunks, take
from jaxols.core import small
from jaxols.core.matrices import nonzero, where
from jaxols.core.pair import minus
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives.shield import shielded
from jaxols.inference import panels
from jaxols.inference.covariance import Kind
from jaxols.inference.panels import Block, Panels, per_panel
from jaxols.solve.solution import Solution, batch_first, batch_last, refreshed, residual_df, sample_size

Operands = tuple[Solution, Rows, Kind]
Ways = list[tuple[Float[Array, "k k fits"], Any]]
"""For each way of totalling the scores: the sum of s s' in the root's basis, and the number of clusters or None."""

_LARGE = 2**19  # rows in all; a smaller job is over before a second way to run it has compiled


def robust(solution: Solution, rows: Rows, kind: Kind) -> Solution:
    """The solution with this covariance in place of the classical one."""
    if rows.shape[1] == 0 or solution.status.size == 0:
        return solution
    function = functools.partial(_compiled, platform=staging.platform(solution.coef))
    changed = staging.evaluate(function, (solution, rows, kind), solution.status.ndim, solution.coef.dtype)
    return solution._replace(**changed)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def changes(operands: Operands, platform: str) -> dict[str, Array]:
    """The fields of the solution that this covariance changes."""
    return _sandwich(operands, platform, chunked=True)


@functools.partial(changes.defjvp, symbolic_zeros=True)
def _changes_jvp(platform: str, primals: tuple[Operands], tangents: tuple[Any]) -> tuple[Any, Any]:
    """The same code without its loop, through which reverse mode would take quadratic time."""
    leaves, structure = jax.tree.flatten(primals[0])
    changes = jax.tree.leaves(tangents[0])
    moving = {i: d for i, d in enumerate(changes) if not isinstance(d, jax.custom_derivatives.SymbolicZero)}

    def whole(moved: dict[int, Array]) -> dict[str, Array]:
        return _sandwich(
            jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]),
            platform,
            chunked=False,
        )

    results, d_results = jax.jvp(whole, ({i: leaves[i] for i in moving},), (moving,))
    solution = primals[0][0]._replace(**results)
    return results, {name: shielded(tangent, solution) for name, tangent in d_results.items()}


_compiled = jax.jit(lambda operands, platform: changes(operands, platform), static_argnames="platform")


def _sandwich(operands: Operands, platform: str, chunked: bool) -> dict[str, Array]:
    solution, rows, kind = operands
    batch, (_, n, p) = solution.status.shape, rows.shape
    plan = Plan.of(solution.coef.shape[-1] > p, solution.coef.dtype, rows.X.dtype)
    ids, bounds = _clusterings(kind, n)
    fits, narrow = math.prod(batch), chunked and p <= panels.NARROW
    size = chunk_size(fits, (p + 2) * (n + p), platform) if chunked else fits
    flat = jax.tree.map(lambda a: a.reshape(fits, *a.shape[len(batch) :]), solution)

    def chunk(start: Array) -> dict[str, Array]:
        own = prepared(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), flat))
        own_ids = [take(a, batch, start + jnp.arange(size, dtype=jnp.int32)) for a in ids]

        def squares(careful: bool) -> tuple[Ways, Array]:
            block = Block.of(rows, batch, start, size, narrow, plan.dtype)
            return _squares(own, block, kind, list(zip(own_ids, bounds, strict=True)), plan, careful)

        if narrow and platform == "cpu" and fits * n >= _LARGE:
            is_easy = ((own.nobs == n) & (own.cond < float(jnp.finfo(plan.dtype).eps) ** -0.125)).all()
            return from_squares(own, kind, *lax.cond(is_easy, lambda: squares(False), lambda: squares(True)))
        return from_squares(own, kind, *squares(True))

    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), in_chunks(chunk, fits, size))


def prepared(solution: Solution) -> Solution:
    """With the batch last, and without the null vectors."""
    own = small.settle(batch_last(solution))
    return own._replace(root=small.settle(jnp.where(own.kept, own.root, 0)))


def from_squares(solution: Solution, kind: Kind, ways: Ways, has_no_residual: Array) -> dict[str, Array]:
    """The small-sample factors, and the fields that change. The batch of the operands is last, and theirs first."""
    df, nobs, (meat, clusters) = residual_df(solution), sample_size(solution), ways[0]
    if clusters is None:
        meat, test_df = (meat * (nobs / nonzero(df)) if kind.corrects_df else meat), df
    else:
        signed = zip((1, 1, -1), ways, strict=False)
        meat = functools.reduce(jnp.add, [sign * g / jnp.maximum(g - 1, 1) * squares for sign, (squares, g) in signed])
        meat, test_df = meat * ((nobs - 1) / nonzero(df)), jnp.stack([count for _, count in ways]).min(0) - 1
    test_df = jnp.where(has_no_residual | (df <= 0), 0, test_df)
    result = batch_first(refreshed(solution._replace(meat=meat * df, test_df=test_df)))
    return {name: getattr(result, name) for name in ("stderr", "meat", "test_df")}


def _squares(
    solution: Solution, block: Block, kind: Kind, clusterings: list[tuple[Array, int]], plan: Plan, careful: bool
) -> tuple[Ways, Array]:
    """Without care, which halves the work, no row may be missing and the columns must be well conditioned."""
    root = solution.root

    def turned_squares(totals: Panels) -> Array:
        if careful:
            return sum_of_squares(panels.times_triangular(totals, root), plan)
        half = small.total(small.settle(sum_of_squares(totals, plan))[:, :, None] * root[:, None])
        return small.total(half[:, :, None] * root[:, None])

    each_row, used, has_no_residual = scores(solution, block, kind, plan, careful)
    ways: Ways = []
    for ids, bound in clusterings:
        members = _cluster_totals(used, ids, bound)
        count = jnp.broadcast_to((members > 0).reshape(len(members), -1).sum(1, dtype=plan.dtype), root.shape[-1])
        ways.append((turned_squares([_cluster_totals(score, ids, bound) for score in each_row]), count))
    return ways or [(turned_squares(running_totals(each_row, kind.lags)), None)], jnp.asarray(has_no_residual)


def scores(solution: Solution, block: Block, kind: Kind, plan: Plan, careful: bool = True) -> tuple[Panels, Array, Any]:
    """Each row's score in units of the residual norm, whether it is used, and whether a fit has a leverage of 1."""
    known: Any = True
    ones = jnp.ones((1, *block.columns[-1].shape[1:]), plan.dtype)
    if careful:  # a row of weight zero stays in, so that the derivative by its weight is right
        known = panels.every([jnp.isfinite(a) for a in (*block.columns, block.weight) if a is not None])
    origin = per_panel(lax.stop_gradient(small.join(solution.x_origin, solution.y_origin)), block.columns)
    *z, y = (where(known, minus(a, o), 0) for a, o in zip(block.columns, origin, strict=True))
    z = [where(known, ones, 0), *z] if plan.intercept else z
    weight = where(known, ones if block.weight is None else block.weight, 0)
    residual = y - panels.row_sum([a * c for a, c in zip(z, per_panel(solution.shifted_coef, z), strict=True)])
    (unit,) = per_panel(small.settle(1 / nonzero(solution.residual_norm))[None], [y])
    scale, has_no_residual = weight * residual * unit, False
    if kind.leverage_power:
        rest = small.settle(1 - weight * panels.row_sum([q**2 for q in panels.times_triangular(z, solution.root)]))
        least = least_residual_share(plan.dtype)
        has_no_residual = rest.reshape(len(rest), -1).min(1) < least
        scale *= jnp.maximum(rest, least) ** -1 if kind.leverage_power == 2 else lax.rsqrt(jnp.maximum(rest, least))
    if kind.ids or kind.lags or kind.leverage_power:
        scale = small.settle(scale)
    return [a * scale for a in z], (weight > 0).astype(plan.dtype), has_no_residual


def least_residual_share(dtype: Any) -> float:
    """A row whose leverage lies within this of 1 is fitted exactly, and its residual says nothing."""
    return 1e-10 if dtype == np.float64 else 1e-4


def running_totals(scores: Panels, lags: int) -> Panels:
    """The totals of every run of lags + 1 rows that overlaps the data, scaled to give the Bartlett weights."""
    if lags == 0:
        return scores
    n = scores[0].shape[2]
    span = min(lags + 1, n)
    # A longer run than the data holds all of it several times over.
    repeats = np.where(np.arange(n + span - 1) == n - 1, lags + 2 - span, 1)
    factor = np.sqrt(repeats / (lags + 1)).astype(scores[0].dtype)

    def totals(score: Array) -> Array:
        margins = [(0, 0), (0, 0), (span - 1, span - 1), (0, 0)][: score.ndim]
        runs, length, parts, done = small.settle(jnp.pad(score, margins)), 1, [], 0
        while length <= span:  # by doubling, so that the work grows with the logarithm of the lags
            if span & length:
                parts.append(runs[:, :, done : done + n + span - 1])
                done += length
            runs, length = runs[:, :, :-length] + runs[:, :, length:], 2 * length
            runs = small.settle(runs) if length > 4 else runs
        return functools.reduce(jnp.add, parts) * (factor[:, None] if panels.is_wide(score) else factor)

    return small.settle(list(map(totals, scores)))


def _cluster_totals(panel: Array, ids: Array, bound: int) -> Array:
    """The panel with a row for each cluster. ids is (fits or 1, n)."""
    if len(ids) == 1:  # with the rows in front, each step adds to all fits at once
        return jnp.moveaxis(jax.ops.segment_sum(jnp.moveaxis(panel, 2, 0), ids[0], bound), 0, 2)
    by_fit = jax.vmap(lambda a, ids: jax.ops.segment_sum(a[0], ids, bound)[None])
    return by_fit(jnp.broadcast_to(panel, (len(ids), *panel.shape[1:])), ids)


def sum_of_squares(totals: Panels, plan: Plan) -> Float[Array, "k k fits"]:
    """In blocks of rows, so that a long sum keeps its digits."""
    n = totals[0].shape[2]
    blocks = math.ceil(n / (4 * plan.block_rows))
    margins = [(0, 0), (0, 0), (0, -n % blocks), (0, 0)]
    totals = [jnp.pad(a, margins[: a.ndim]).reshape(len(a), blocks, -1, *a.shape[3:]) for a in totals]
    return panels.gram(totals).sum(-1)


def _clusterings(kind: Kind, n: int) -> tuple[list[Array], list[int]]:
    """Each way of clustering with ids below a bound, and after two ways their intersection."""
    ways = [(ids, bound) if bound else (renumbered(ids), n) for ids, bound in zip(kind.ids, kind.bounds, strict=True)]
    if len(ways) == 2:
        (first, first_bound), (second, second_bound) = ways
        both = first_bound * second_bound
        ways.append((first * second_bound + second, both) if both <= 4 * n else (renumbered(first, second), n))
    return [ids for ids, _ in ways], [bound for _, bound in ways]


def renumbered(*keys: Array) -> Array:
    """Number the distinct keys of each fit from 0."""
    keys = tuple(jnp.broadcast_arrays(*keys))
    *ordered, order = lax.sort(
        (*keys, lax.broadcasted_iota(np.int32, keys[0].shape, keys[0].ndim - 1)), num_keys=len(keys)
    )
    is_new = functools.reduce(jnp.logical_or, [key != jnp.roll(key, 1, -1) for key in ordered]).at[..., 0].set(False)
    return jnp.put_along_axis(order, order, jnp.cumsum(is_new, -1, dtype=np.int32), -1, inplace=False)
