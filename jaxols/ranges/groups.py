"""A fit for each group, in one program whose shapes do not depend on the groups' sizes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxols.backends.chunks import chunk_elements
from jaxols.core import small
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives.shield import shielded
from jaxols.inference import panels, sandwich
from jaxols.inference.covariance import Kind
from jaxols.inference.panels import Block
from jaxols.ranges import looks, surrogate, tally
from jaxols.ranges.series import Ranges, Series, Summer, pick, positions
from jaxols.solve.solution import Solution


@functools.partial(jax.jit, static_argnames=("count", "plan"))
def solve(
    rows: Rows, ids: Int[Array, " N"], ridge: Array | None, kind: Kind | None, count: int, plan: Plan
) -> Solution:
    """Rows whose id is not in range(count) belong to no group."""
    ids = lax.optimization_barrier(jnp.where((ids >= 0) & (ids < count), ids.astype(np.int32), count))
    unsorted = ids, positions(len(ids))
    ids, order = lax.cond((ids[1:] >= ids[:-1]).all(), lambda: unsorted, lambda: tuple(lax.sort(unsorted, num_keys=1)))
    rows, kind = jax.tree.map(lambda a: a[order], (rows, kind))
    ranges = _ranges(ids, count)

    def job(operands: tuple[Rows, Ranges, Array | None]) -> looks.Job:
        return looks.Job(Series.of(operands[0]), operands[1], operands[2], 1, len(order), plan)

    def solved(operands: Any) -> Solution:
        return looks.second_look(job(operands), looks.first_look(job(operands)))

    def near_solved(operands: Any) -> Solution:
        return looks.following(job(operands), solved(lax.stop_gradient(operands)))

    solution = surrogate.differentiated_as(solved, near_solved)((rows, ranges, ridge))
    return solution if kind is None else _robust(solution, rows, ids, kind, plan)


def _ranges(ids: Array, count: int) -> Ranges:
    edges = jnp.searchsorted(ids, positions(count + 1)).astype(np.int32)
    return Ranges(edges[:-1], edges[1:])


def _robust(solution: Solution, rows: Rows, ids: Array, kind: Kind, plan: Plan) -> Solution:
    """The sandwich, with each row's score taken as if the row were a fit of its own."""
    count, n, own = len(solution.status), len(ids), sandwich.prepared(solution)
    ranges = _ranges(ids, count)
    size = min(n, max(chunk_elements() // len(own.root) ** 2, 1))

    def of_row(row: tuple[Rows, Array]) -> tuple[Array, Array, Array]:
        (X, y, weights), at_row = row[0], jax.tree.map(lambda a: pick(a, row[1][None]), own)
        weight = None if weights is None else weights.astype(plan.dtype).reshape(1, 1, 1, 1)
        block = Block([X.reshape(1, 1, 1, len(X)), y.reshape(1, 1, 1, 1)], weight)
        scores, used, has_no_residual = sandwich.scores(at_row, block, kind, plan)
        turned = small.times(at_row.root, panels.side_by_side(scores).reshape(-1, 1), transposed=True)
        return turned[:, 0], used.reshape(()), jnp.any(has_no_residual)

    scores, used, has_no_residual = lax.map(of_row, (rows, ids), batch_size=size)
    scores = jnp.where(ids[:, None] < count, scores, 0)
    ways: sandwich.Ways = []
    for keys in [*([key] for key in kind.ids), *([kind.ids] if len(kind.ids) == 2 else [])]:
        cluster = sandwich.renumbered(ids, *keys)
        owner = jnp.full(n, count, np.int32).at[cluster].set(ids)
        members = (jax.ops.segment_sum(used, cluster, n) > 0).astype(np.int32)
        squares = _squares(jax.ops.segment_sum(scores, cluster, n), _ranges(owner, count), plan)
        ways.append((squares, jax.ops.segment_sum(members, owner, count).astype(plan.dtype)))
    if not ways:
        if kind.lags:  # the groups move apart, so that no run of rows holds two
            gaps = positions(count + 1) * kind.lags
            scores = (
                jnp.zeros((n + count * kind.lags, scores.shape[1]), plan.dtype).at[positions(n) + gaps[ids]].set(scores)
            )
            scores = sandwich.running_totals([scores[None, None]], kind.lags)[0][0, 0]
            ranges = Ranges(ranges.start + gaps[:-1], ranges.stop + gaps[1:])
        ways.append((_squares(scores, ranges, plan), None))
    has_no_residual = jax.ops.segment_sum(has_no_residual.astype(np.int32), ids, count) > 0
    changed = sandwich.from_squares(own, kind, ways, has_no_residual)
    solution = solution._replace(**changed)
    return solution._replace(**{name: shielded(field, solution) for name, field in changed.items()})


def _squares(totals: Float[Array, "N k"], ranges: Ranges, plan: Plan) -> Float[Array, "k k count"]:
    """The sum of s s' over the rows s of each range."""
    series, spacing = Series(totals.T[:-1], totals[:, -1]), len(totals) // len(ranges.start)
    sums = Summer.of(tally.plain, plan, len(totals), len(series.X), spacing).every(series, ranges)
    return tally.about(sums, jnp.zeros_like(sums.origin)).gram[1:, 1:]
