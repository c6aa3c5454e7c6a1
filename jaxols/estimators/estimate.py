"""The one way from checked rows to solved fits. An option that is added here serves every interface."""

import abc
from typing import Any

from jaxols.arrays import inputs
from jaxols.backends import host
from jaxols.backends.host import Deferred
from jaxols.core.rows import Plan, Rows
from jaxols.inference.covariance import Kind
from jaxols.solve.solution import Solution


class Selection(abc.ABC):
    """Which rows each fit gets: a whole series, a group or a window."""

    @abc.abstractmethod
    def of(self, rows: Rows, ridge: Any) -> Any:
        """The data, as its jobs take them."""

    @abc.abstractmethod
    def solve(self, data: Any, plan: Plan, kind: Kind | None) -> Solution | Deferred:
        """With the classical covariance, and all that one of this kind needs."""

    @abc.abstractmethod
    def with_covariance(self, solution: Solution, data: Any, plan: Plan, kind: Kind) -> Solution: ...

    def reported(self, solution: Any, data: Any, plan: Plan) -> Solution | Deferred:
        return solution


def estimate(rows: Rows, selection: Selection, plan: Plan, kind: Kind | None, ridge: Any) -> Solution | Deferred:
    """The arrays may be anywhere, or traced. A kind of None is the classical covariance."""
    if ridge is not None:
        with inputs.Scope(plan.dtype, traced=inputs.is_traced(rows, ridge)):
            ridge = ridge.astype(plan.dtype)
    data = selection.of(rows, ridge)
    solution = selection.solve(data, plan, kind)
    if kind is not None:
        solution = selection.with_covariance(host.whole(solution), data, plan, kind)
    return selection.reported(solution, data, plan)
