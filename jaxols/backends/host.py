"""Solves arrays in the host's memory: where they lie if the kernels can, and otherwise on JAX's default device."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxols.arrays import inputs
from jaxols.backends import selection, streaming, unstable
from jaxols.backends.cpu import ladder
from jaxols.backends.xla import Target
from jaxols.core.rows import Plan, Problem
from jaxols.core.tables import Columns
from jaxols.solve.solution import Fields, Solution


class Deferred:
    """A Solution of JAX arrays on the CPU, each of which is made from a NumPy array when it is first read.

    Making them all would take longer than a small fit, and would give each response a copy of a shared factor.
    """

    def __init__(self, on_host: Solution, placement: unstable.Placement) -> None:
        self.on_host, self._placement = on_host, placement
        self._fields: Fields = {}

    def field(self, name: str) -> Any:
        if name not in self._fields:
            array = getattr(self.on_host, name)
            self._fields[name] = None if array is None else self.placed(array)
        return self._fields[name]

    def placed(self, array: np.ndarray) -> Array:
        return unstable.as_jax_array(np.asarray(array), self._placement)


def whole(solution: Solution | Deferred) -> Solution:
    return Solution(*map(solution.field, Solution._fields)) if isinstance(solution, Deferred) else solution


def solve(problem: Problem, plan: Plan) -> Solution:
    """Solve a batch of NumPy arrays that has fits and rows."""
    platform = selection.platform()
    if platform == "cpu" and selection.has_cpu_kernels():
        return ladder.solve(problem, plan)
    with inputs.Scope(plan.dtype):
        return streaming.solve(problem, plan, Target.of(platform))


def solve_in_place(problem: Problem, plan: Plan) -> Deferred | None:
    """The same if some are JAX arrays, or None unless they all lie on one CPU device and there are kernels."""
    arrays, structure = jax.tree_util.tree_flatten(problem)
    if (placement := common_cpu([a for a in arrays if not inputs.on_host(a)])) is None:
        return None
    return Deferred(ladder.solve(jax.tree.unflatten(structure, map(_readable, arrays)), plan), placement)


def _readable(array: Any) -> Any:
    return array if isinstance(array, Columns) else np.asanyarray(array)


def common_cpu(arrays: list[Array]) -> unstable.Placement | None:
    """The one CPU device on which these all lie, if there is one and kernels can read them there."""
    placements = list(map(unstable.placement, arrays))
    placement, *others = [own for own in placements if own.committed] or placements
    is_alike = all(own.devices == placement.devices for own in others)
    return placement if is_alike and placement.is_one_cpu and selection.has_cpu_kernels() else None
