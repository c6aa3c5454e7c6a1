"""One fit for each group of the rows of a long table."""

import operator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxols.arrays import inputs
from jaxols.backends import dispatch, layouts
from jaxols.core.backend import Job
from jaxols.core.ranges import Layout
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives import jobs
from jaxols.estimators.batched import fit
from jaxols.estimators.estimate import Selection, estimate
from jaxols.inference import covariance
from jaxols.inference.covariance import Covariance, Kind
from jaxols.jobs import robust
from jaxols.jobs.groups import Groups, find
from jaxols.result import Fit
from jaxols.solve.solution import Solution

MAX_EMPTY_GROUPS = 10**7


def fit_groups(
    X: Any,
    y: Any,
    groups: Any,
    *,
    num_groups: int | None = None,
    intercept: bool = True,
    weights: Any = None,
    cov: Covariance = "classical",
    ridge: Any = 0.0,
) -> Fit:
    """Fit each group of rows as `fit` would fit those rows alone. The result has the batch shape (G,).

    Args:
        X: The design, (N, p). A 1-D X is one column.
        y: The response, (N,).
        groups: Each row's group, (N,), as integers from 0 to G - 1 in any order. Under a transformation, a row whose
            id is out of range belongs to no group.
        num_groups: G. By default one more than the greatest id; it must be given if the ids are traced.
        intercept: As in `fit`.
        weights: As in `fit`, (N,).
        cov: As in `fit`. `HAC` takes each group's rows in the order in which they come.
        ridge: One penalty, or one for each group.

    Examples:
        >>> fit_groups([0, 0, 1, 1, 2, 2], [1, 0, 3, 1, 5, 2], [0, 1, 0, 1, 0, 1]).coef
        array([[1., 2.],
               [0., 1.]])
    """
    rows, intercept = inputs.as_rows(X, y, weights), inputs.check_flag("intercept", intercept)
    inputs.check_columns(rows.X, intercept)
    if rows.y.ndim != 1:
        raise ValueError(
            f"X, y and weights have the batch shape {rows.batch_shape}, but fit_groups takes X as (N, p) "
            "and y as (N,). Call it for each response, or use jax.vmap."
        )
    inputs.check_labels(X=X, y=y, weights=weights, groups=groups)
    ids, count = _checked_ids(groups, num_groups, len(rows.y))
    kind, ridge = covariance.resolve(cov, (), len(rows.y), rows, X=X, y=y), inputs.as_penalties(ridge, (count,))
    dtype = inputs.computing_type(rows, ids, ridge, kind)
    if count == 0:
        return fit(rows.X[None][:0], rows.y[None][:0], intercept=intercept)
    with inputs.Scope(dtype, traced=inputs.is_traced(rows, ids, ridge, kind)):
        if len(rows.y) == 0:  # a missing row stands in
            rows = inputs.with_a_row(rows, dtype)
            ids, kind = jax.tree.map(lambda a: np.zeros(1, np.int32), (ids, kind))
        layout = layouts.of_ids(ids, count) if inputs.on_host(ids) else dispatch.run(Job(find, count), ids, 0, dtype)
        solution = estimate(rows, Grouping(layout, ids), Plan.of(intercept, dtype, rows), kind, ridge)
    return Fit.of(solution, intercept, kind, X=X)


@dataclass(frozen=True)
class Grouping(Selection):
    layout: Layout
    ids: Int[Any, " n"]  # each row's group

    def of(self, rows: Rows, ridge: Any) -> Groups:
        return Groups(rows, self.layout, None if ridge is None else ridge.reshape(-1))

    def solve(self, groups: Groups, plan: Plan, kind: Kind | None) -> Solution:
        return jobs.solve_groups(groups, plan)

    def with_covariance(self, solution: Solution, groups: Groups, plan: Plan, kind: Kind) -> Solution:
        job = Job(robust.of_groups, robust.Options(plan))
        return jobs.with_covariance(job, solution, groups.rows, groups, kind, self.ids)


def _checked_ids(groups: Any, num_groups: Any, n: int) -> tuple[Any, int]:
    ids = groups if isinstance(groups, jax.Array) else np.asarray(groups, None if len(np.shape(groups)) and n else int)
    if ids.dtype.kind not in "iu" or np.ma.is_masked(groups):
        raise TypeError(
            f"groups has dtype {ids.dtype}, but must hold an integer from 0 to G - 1 for every row. "
            "Number other labels with np.unique(labels, return_inverse=True), or use jaxols.ols with by=."
        )
    if ids.shape != (n,):
        raise ValueError(f"groups has the shape {ids.shape}, but there are {n} rows. Pass groups as ({n},).")
    if num_groups is not None and inputs.whole_number("num_groups", num_groups) < 0:
        raise ValueError(f"num_groups must be 0 or more, not {num_groups}.")
    if inputs.is_traced(ids):
        if num_groups is None:
            raise ValueError("groups is traced, so the number of groups is not known. Pass num_groups.")
        return ids, operator.index(num_groups)
    with jax.core.eval_context():
        low, high = (int(ids.min()), int(ids.max())) if n else (0, -1)
    count = high + 1 if num_groups is None else operator.index(num_groups)
    if low < 0 or high >= count:
        span = "0 or more" if num_groups is None else f"from 0 to {count - 1}"
        raise ValueError(f"groups holds the id {low if low < 0 else high}, but ids must be {span}.")
    if count > n + MAX_EMPTY_GROUPS:
        raise ValueError(
            f"There would be {count:,} groups for {n:,} rows, and at most {MAX_EMPTY_GROUPS:,} more groups "
            "than rows are allowed. Number the ids from 0 with np.unique(groups, return_inverse=True)."
        )
    return ids, count
