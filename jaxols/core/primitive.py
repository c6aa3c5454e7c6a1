"""The solver as one JAX operation, which vmap widens and which is compiled for the platform that it runs on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxols.core import driver
from jaxols.core.rows import Plan, Rows
from jaxols.core.solution import Solution, shapes


def solve(rows: Rows, intercept: bool, dtype: np.dtype) -> Solution:
    """Solve a batch that has fits and rows. It has no derivative: see derivative.solve."""
    arrays = [a for a in rows if a is not None]
    return Solution(*_solve_p.bind(*arrays, intercept=intercept, dtype=dtype))


def _rows(arrays: Any) -> Rows:
    return Rows(arrays[0], arrays[1], arrays[2] if len(arrays) > 2 else None)


def _evaluate(*arrays: Array, intercept: bool, dtype: np.dtype) -> list[Array]:
    rows = _rows([a if isinstance(a, jax.Array) else jnp.asarray(a) for a in arrays])
    platform = next(iter(rows.X.devices())).platform
    return jax.tree.leaves(driver.run_now(rows, Plan.of(intercept, dtype, rows.X.dtype, platform)))


def _describe(*arrays: Any, intercept: bool, dtype: np.dtype) -> list[Any]:
    rows = _rows(arrays)
    fields = shapes(rows.batch_shape, rows.shape[2], intercept, dtype, rows.weights is not None)
    return [jax.core.ShapedArray(field.shape, field.dtype) for field in jax.tree.leaves(fields)]


def _batch(arrays: Any, axes: Any, **options: Any) -> tuple[list[Array], list[int]]:
    arrays = [a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True)]
    leaves = _solve_p.bind(*arrays, **options)
    return leaves, [0] * len(leaves)


def _stage(*arrays: Array, intercept: bool, dtype: np.dtype, platform: str) -> list[Array]:
    plan = Plan.of(intercept, dtype, arrays[0].dtype, platform)
    return jax.tree.leaves(driver.run_staged(_rows(arrays), plan))


_solve_p = Primitive("jaxols_solve")
_solve_p.multiple_results = True
_solve_p.def_impl(_evaluate)
_solve_p.def_abstract_eval(_describe)
batching.primitive_batchers[_solve_p] = _batch
for _name, _platform in {"cpu": "cpu", "cuda": "gpu", None: "other"}.items():
    mlir.register_lowering(_solve_p, mlir.lower_fun(functools.partial(_stage, platform=_platform)), platform=_name)
