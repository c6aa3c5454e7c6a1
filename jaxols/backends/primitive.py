"""The solver, and any other job, as a JAX operation: vmap widens it, and it is compiled for where it runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import mlir

from jaxols.backends import host, selection, sharding, unstable, xla
from jaxols.backends.cpu import ffi, ladder
from jaxols.backends.eager import Eager
from jaxols.backends.staged import Staged
from jaxols.backends.xla import Target
from jaxols.core.backend import Job
from jaxols.core.passes import by_name
from jaxols.core.rows import Plan, Problem
from jaxols.solve.solution import COEF_FIELDS, Solution, shapes


def solve(problem: Problem, plan: Plan) -> Solution:
    """Solve a batch of JAX arrays that has fits and rows. It has no derivative: see `derivatives.design`."""
    if (layout := sharding.layout(problem.rows)) is not None:
        return _solve_on_each_device(sharding.placed(problem, layout), plan, layout)
    arrays = jax.tree.leaves(problem)
    if any(isinstance(a, jax.core.Tracer) or not isinstance(a, jax.Array) for a in arrays):
        return _bind(_Solve(plan), problem, len(problem.batch_shape))
    if (solution := host.solve_in_place(problem, plan)) is not None:
        return host.whole(solution)
    model = next((a for a in arrays if a.committed), arrays[0])
    with jax.core.eval_context():
        return xla.solve_now(problem, plan, Target.of(selection.platform(model)))


def run(job: Job, operands: Any, ndim: int) -> Any:
    """A job on JAX arrays. It has no derivative."""
    return _bind(_Run(job), operands, ndim)


def job_shapes(job: Job, operands: Any, ndim: int) -> Any:
    with jax.enable_x64(any(a.dtype.itemsize == 8 for a in jax.tree.leaves(operands))):
        return _sketch.eval_shape(job, operands, ndim)


def result_shapes(problem: Problem, plan: Plan) -> Solution:
    (rows, ridge), batch = problem, problem.batch_shape
    return shapes(batch, rows.shape[2], plan.intercept, plan.dtype, rows.weights is not None, ridge is not None)


@dataclass(frozen=True)
class _Solve:
    plan: Plan
    row_axes: tuple = ()

    def shapes(self, problem: Problem, ndim: int) -> Solution:
        return result_shapes(problem, self.plan)

    def in_xla(self, problem: Problem, ndim: int, target: Target) -> Solution:
        return xla.solve_staged(problem, self._plan(problem), target)

    def in_kernels(self, problem: Problem, ndim: int, out: Mapping[str, np.ndarray]) -> None:
        ladder.solve(problem, self._plan(problem), out)

    def giving(self, names: tuple[str, ...]) -> _Solve:
        return replace(self, plan=self.plan._replace(coef_only=COEF_FIELDS.issuperset(names)))

    def _plan(self, problem: Problem) -> Plan:
        """Only under a penalty does the covariance cost more than the coefficients."""
        return self.plan._replace(coef_only=self.plan.coef_only and problem.ridge is not None)


@dataclass(frozen=True)
class _Run:
    job: Job
    row_axes: tuple = ()

    def shapes(self, operands: Any, ndim: int) -> Any:
        return job_shapes(self.job, operands, ndim)

    def in_xla(self, operands: Any, ndim: int, target: Target) -> Any:
        return self.job(Staged(target), jax.lax.optimization_barrier(operands), ndim)

    def in_kernels(self, operands: Any, ndim: int, out: Mapping[str, np.ndarray]) -> None:
        results = by_name(self.job(Eager(out), operands, ndim))
        for name, target in out.items():
            if results[name] is not target:
                np.copyto(target, results[name])

    def giving(self, names: tuple[str, ...]) -> _Run:
        return self


@functools.partial(jax.jit, static_argnums=(0, 2))
def _sketch(job: Job, operands: Any, ndim: int) -> Any:
    return job(Staged(Target("other"), is_sketch=True), operands, ndim)


@dataclass(frozen=True)
class _Call:
    """The parameter of the primitive."""

    task: _Solve | _Run
    structure: Any  # of the operands
    ndim: int  # of the batch
    names: tuple[str, ...]  # of the results

    def __call__(self, operands: list[np.ndarray], results: list[np.ndarray]) -> None:
        if any(result.size for result in results):
            out = dict(zip(self.names, results, strict=True))
            self.task.in_kernels(self.structure.unflatten(operands), self.ndim, out)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _solve_on_each_device(problem: Problem, plan: Plan, layout: sharding.Layout) -> Solution:
    def solve_own(own: Problem) -> Solution:
        return _bind(_Solve(plan, layout.row_axes), own, len(own.batch_shape))

    return sharding.on_each_device(solve_own, problem, layout)


def _bind(task: _Solve | _Run, operands: Any, ndim: int) -> Any:
    arrays, structure = jax.tree.flatten(operands)
    results = task.shapes(_models(structure, arrays), ndim)
    call = _Call(task, structure, ndim, tuple(by_name(results)))
    return jax.tree.unflatten(jax.tree.structure(results), _call_p.bind(*arrays, call=call))


def _models(structure: Any, arrays: Any) -> Any:
    return structure.unflatten([jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays])


def _evaluate(*arrays: Array, call: _Call) -> list[Array]:
    if isinstance(call.task, _Solve) and not call.task.row_axes and all(0 not in a.shape[: call.ndim] for a in arrays):
        solution = solve(call.structure.unflatten(map(jnp.asarray, arrays)), call.task.plan)
        return [getattr(solution, name) for name in call.names]
    with jax.disable_jit(False):
        return _compiled(arrays, call)


_compiled = jax.jit(lambda arrays, call: _call_p.bind(*arrays, call=call), static_argnums=1)


def _describe(*arrays: Any, call: _Call) -> list[Any]:
    results = by_name(call.task.shapes(_models(call.structure, arrays), call.ndim))
    # Inside shard_map, the results vary over every mesh axis that any input does.
    (model,) = jax.make_jaxpr(lambda *arrays: sum(a.any() for a in arrays))(*arrays).out_avals
    return [model.update(shape=results[name].shape, dtype=results[name].dtype, weak_type=False) for name in call.names]


def _batch(arrays: Any, axes: Any, *, call: _Call) -> tuple[list[Array], list[int]]:
    arrays = [a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True)]
    return _call_p.bind(*arrays, call=replace(call, ndim=call.ndim + 1)), [0] * len(call.names)


def _without_dead_results(used: list[bool], *, call: _Call) -> dict[str, _Call]:
    names = tuple(itertools.compress(call.names, used))
    return {"call": replace(call, task=call.task.giving(names), names=names)}


def _lower(context: Any, *values: Any, call: _Call, platform: str) -> Any:
    is_portable = unstable.is_for_export(context)
    if platform == "cpu" and not is_portable and not call.task.row_axes and selection.has_cpu_kernels():
        return ffi.lower(context, values, call)
    target = Target(platform, False, call.task.row_axes) if is_portable else Target.of(platform, call.task.row_axes)

    def in_xla(*arrays: Array) -> list[Array]:
        if any(0 in a.shape[: call.ndim] for a in arrays):  # a vmap over nothing
            return [jnp.zeros(a.shape, a.dtype) for a in context.avals_out]
        results = by_name(call.task.in_xla(call.structure.unflatten(arrays), call.ndim, target))
        return [results[name] for name in call.names]

    plain = [jax.core.ShapedArray(a.shape, a.dtype) for a in context.avals_in]  # one device's view
    return mlir.lower_fun(in_xla)(context.replace(avals_in=plain), *values)


_call_p: Any = unstable.Primitive("jaxols")
_call_p.multiple_results = True
_call_p.def_impl(_evaluate)
_call_p.def_abstract_eval(_describe)
unstable.define_batching(_call_p, _batch)
unstable.define_dead_code(_call_p, _without_dead_results)
for _name, _platform in {"cpu": "cpu", "cuda": "gpu", None: "other"}.items():
    mlir.register_lowering(_call_p, functools.partial(_lower, platform=_platform), platform=_name)
