"""Moments: a regression on data that arrive in pieces."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxols.arrays import inputs
from jaxols.backends import dispatch
from jaxols.core.backend import Job
from jaxols.core.ranges import Layout
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives import jobs
from jaxols.inference.covariance import Kind
from jaxols.inference.sandwich import Meat
from jaxols.jobs import robust, stream
from jaxols.jobs.groups import Groups
from jaxols.jobs.robust import Scores
from jaxols.moments import moments
from jaxols.result import Fit
from jaxols.solve.solution import Solution


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Moments:
    """All that a batch of regressions needs to know of its rows: a pytree whose size does not depend on their number.

    `a + b` stands for the rows of both, in any order. The sums have twice the digits of the data.

    Examples:
        >>> pieces = Moments.of([0, 1], [1, 3]) + Moments.of([2, 3], [5, 7])
        >>> pieces.fit().coef
        array([1., 2.])
    """

    _sums: moments.Moments
    _plan: Plan = field(metadata={"static": True})

    @classmethod
    def of(cls, X: Any, y: Any, *, intercept: bool = True, weights: Any = None) -> Moments:
        """The moments of some rows, given as to `fit`. With no rows they are the start of a stream."""
        rows, intercept = inputs.as_rows(X, y, weights), inputs.check_flag("intercept", intercept)
        inputs.check_columns(rows.X, intercept)
        dtype = inputs.computing_type(rows)
        with inputs.Scope(dtype, traced=inputs.is_traced(rows)):
            sums = jobs.sum_rows(inputs.with_a_row(rows, dtype), Plan.of(True, dtype))
        return cls(sums, Plan.of(intercept, dtype, rows))

    @property
    def intercept(self) -> bool:
        """Whether the fit will add a constant."""
        return self._plan.intercept

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return self._sums.nobs.shape

    @property
    def nobs(self) -> Any:
        """The number of rows used."""
        return self._sums.nobs[()]

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        kinds = [(own._columns, own.intercept, own._dtype.name) for own in (self, other)]
        if kinds[0] != kinds[1]:
            first, second = ("{} columns, intercept={} and {}".format(*kind) for kind in kinds)
            raise ValueError(f"Moments of {first} cannot be added to moments of {second}.")
        sums = self._apply(stream.merged, other._sums, other.shape, "the other moments")
        return Moments(sums, _coarser(self._plan, other._plan))

    def __radd__(self, other: Any) -> Moments:
        """For the 0 with which `sum` begins."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def decay(self, factor: Any) -> Moments:
        """The moments once each row so far has faded by a factor from 0 to 1, which broadcasts against the batch."""
        factor = inputs.as_array("factor", factor)
        if not inputs.is_traced(factor) and not ((known := np.asarray(factor)) >= 0).all() & (known <= 1).all():
            raise ValueError(f"factor must lie between 0 and 1, not {factor}.")
        return replace(self, _sums=self._apply(stream.faded, self._cast(factor), factor.shape, "factor"))

    def fit(self, *, ridge: Any = 0.0) -> Fit:
        """The regression, with classical errors. It is `ILL_CONDITIONED` where only the rows could give the digits."""
        penalty, sums = inputs.as_penalties(ridge), self._sums
        if not inputs.is_traced(sums) and sums.fading is not None:
            has_faded = (np.asarray(sums.fading.square.hi) != np.asarray(sums.nobs).astype(self._dtype)).any()
            sums = sums if has_faded else sums._replace(fading=None)
        shape = () if penalty is None else penalty.shape
        operands = replace(self, _sums=sums)._beside(self._cast(penalty), shape, "ridge")
        solution = jobs.solve_moments(operands, self._plan)
        return Fit.of(solution, self.intercept, None)

    def __reduce__(self) -> tuple:
        return inputs.pickled(self)

    def __repr__(self) -> str:
        return f"Moments(shape={self.shape}, columns={self._columns}, intercept={self.intercept}, {self._dtype})"

    @property
    def _columns(self) -> int:
        return self._sums.origin.x.shape[-1]

    @property
    def _dtype(self) -> np.dtype:
        return self._sums.origin.y.dtype

    def _cast(self, setting: Any) -> Any:
        with inputs.Scope(self._dtype, traced=inputs.is_traced(setting)):
            return None if setting is None else setting.astype(self._dtype)

    def _beside(self, other: Any, other_shape: tuple[int, ...], name: str) -> tuple[moments.Moments, Any]:
        """The sums and another pytree, with equally many batch axes that broadcast."""
        shapes = {"these moments": self.shape, name: other_shape}
        ndim = inputs.aligned({key: (np.broadcast_to(0, shape), 0) for key, shape in shapes.items()})[0].ndim
        with inputs.Scope(self._dtype, traced=inputs.is_traced(self._sums, other)):
            return _with_axes(self._sums, ndim - len(self.shape)), _with_axes(other, ndim - len(other_shape))

    def _apply(self, function: Any, other: Any, other_shape: tuple[int, ...], name: str) -> moments.Moments:
        operands = self._beside(other, other_shape, name)
        return dispatch.run_in_line(
            Job(function, Plan.of(True, self._dtype)), operands, operands[0].nobs.ndim, self._dtype
        )


def of_groups(rows: Rows, layout: Layout, intercept: bool, dtype: np.dtype) -> Moments:
    """The moments of each group of host rows."""
    sums = dispatch.run(Job(stream.summed, Plan.of(True, dtype)), Groups(rows, layout), 0, dtype)
    return Moments(sums, Plan.of(intercept, dtype, rows))


def sharpened(moments: Moments, solution: Solution) -> Solution:
    """The solution of these host moments, for robust errors that plain arithmetic cannot settle."""
    job, operands = Job(stream.rests, moments._plan), (moments._sums, solution)
    return solution._replace(**dispatch.run(job, operands, len(moments.shape), moments._dtype))


def scores(solution: Solution, rows: Rows | Groups, kind: Kind) -> Scores:
    """What a robust covariance needs of one piece of the host rows. The pieces' scores add up."""
    ndim, plan = 0 if isinstance(rows, Groups) else solution.status.ndim, _plan_of_scores(solution)
    return dispatch.run(Job(robust.of_part, plan), (solution, rows, kind), ndim, plan.dtype)


def with_scores(solution: Solution, kind: Kind, sums: Scores, owners: np.ndarray | None = None) -> Solution:
    """With that covariance. If there are owners, the sums are those of clusters, and each belongs to one fit."""
    if owners is None:
        assert sums.squares is not None
        meat = Meat(sums.squares, None, sums.without_residual)
    else:
        (count, k), total = solution.coef.shape, sums.total
        squares = np.stack([np.bincount(owners, total[:, i] * total[:, j], count) for i, j in np.ndindex(k, k)], -1)
        meat = Meat(squares.reshape(count, k, k), np.bincount(owners, sums.rows > 0, count))  # type: ignore[arg-type]
    plan, solution = _plan_of_scores(solution), solution._replace(coef_rest=None, root_rest=None)
    changed = dispatch.run(Job(robust.from_meat, plan), (solution, [meat], kind), solution.status.ndim, plan.dtype)
    return solution._replace(**changed)


def _plan_of_scores(solution: Solution) -> Plan:
    return solution.plan()._replace(may_sharpen=solution.coef_rest is None)


def _coarser(a: Plan, b: Plan) -> Plan:
    """For rows that came in the types of either."""
    eps = np.maximum(a.input_eps, b.input_eps)
    return a._replace(input_eps=tuple(eps.tolist()) if eps.ndim else float(eps), is_y_exact=a.is_y_exact & b.is_y_exact)


def _with_axes(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda a: a.reshape((1,) * count + a.shape), tree)
