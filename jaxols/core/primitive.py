"""The solver as one JAX operation, which vmap widens and which is compiled for the platform that it runs on."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxols.core import driver, sharding
from jaxols.core.rows import Plan, Problem
from jaxols.core.solution import Solution, shapes


class _Call(NamedTuple):
    structure: Any  # of the Problem
    intercept: bool
    dtype: np.dtype
    row_axes: tuple


def solve(problem: Problem, intercept: bool, dtype: np.dtype) -> Solution:
    """Solve a batch that has fits and rows. It has no derivative: see derivative.solve."""
    if (layout := sharding.layout(problem.rows)) is not None:
        return _solve_on_each_device(sharding.placed(problem, layout), intercept, dtype, layout)
    arrays = jax.tree.leaves(problem)
    if any(isinstance(a, jax.core.Tracer) or not isinstance(a, jax.Array) for a in arrays):
        return _bind(problem, intercept, dtype, ())
    platform = next(iter(next((a for a in arrays if a.committed), arrays[0]).devices())).platform
    with jax.core.eval_context():
        return driver.run_now(problem, Plan.of(intercept, dtype, problem.rows.X.dtype, platform))


def result_shapes(problem: Problem, intercept: bool, dtype: np.dtype) -> Solution:
    rows, ridge = problem
    return shapes(problem.batch_shape, rows.shape[2], intercept, dtype, rows.weights is not None, ridge is not None)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _solve_on_each_device(problem: Problem, intercept: bool, dtype: np.dtype, layout: sharding.Layout) -> Solution:
    return sharding.on_each_device(lambda own: _bind(own, intercept, dtype, layout.row_axes), problem, layout)


def _bind(problem: Problem, intercept: bool, dtype: np.dtype, row_axes: tuple) -> Solution:
    arrays, structure = jax.tree.flatten(problem)
    leaves = _solve_p.bind(*arrays, call=_Call(structure, intercept, dtype, row_axes))
    return jax.tree.unflatten(jax.tree.structure(result_shapes(problem, intercept, dtype)), leaves)


def _evaluate(*arrays: Array, call: _Call) -> list[Array]:
    return jax.tree.leaves(solve(call.structure.unflatten(map(jnp.asarray, arrays)), call.intercept, call.dtype))


def _describe(*arrays: Any, call: _Call) -> list[Any]:
    fields = result_shapes(call.structure.unflatten(arrays), call.intercept, call.dtype)
    # Inside shard_map, the results vary over every mesh axis that any input does.
    (model,) = jax.make_jaxpr(lambda *arrays: sum(a.sum() for a in arrays))(*arrays).out_avals
    return [model.update(shape=field.shape, dtype=field.dtype, weak_type=False) for field in jax.tree.leaves(fields)]


def _batch(arrays: Any, axes: Any, *, call: _Call) -> tuple[list[Array], list[int]]:
    arrays = [a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True)]
    leaves = _solve_p.bind(*arrays, call=call)
    return leaves, [0] * len(leaves)


def _lower(context: Any, *values: Any, call: _Call, platform: str) -> Any:
    def stage(*arrays: Array) -> list[Array]:
        plan = Plan.of(call.intercept, call.dtype, arrays[0].dtype, platform)._replace(row_axes=call.row_axes)
        return jax.tree.leaves(driver.run_staged(call.structure.unflatten(arrays), plan))

    plain = [jax.core.ShapedArray(a.shape, a.dtype) for a in context.avals_in]  # one device's view
    return mlir.lower_fun(stage)(context.replace(avals_in=plain), *values)


_solve_p = Primitive("jaxols_solve")
_solve_p.multiple_results = True
_solve_p.def_impl(_evaluate)
_solve_p.def_abstract_eval(_describe)
batching.primitive_batchers[_solve_p] = _batch
for _name, _platform in {"cpu": "cpu", "cuda": "gpu", None: "other"}.items():
    mlir.register_lowering(_solve_p, functools.partial(_lower, platform=_platform), platform=_name)
