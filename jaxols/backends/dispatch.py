"""Runs a job wherever its operands are: NumPy in, NumPy out; JAX in, JAX out."""

import functools
from typing import Any

import jax
import numpy as np

from jaxols.arrays import inputs
from jaxols.backends import host, primitive, sharding, unstable
from jaxols.backends.eager import Eager
from jaxols.backends.staged import Staged
from jaxols.backends.xla import Target
from jaxols.core.backend import Job
from jaxols.core.rows import Rows


def run(job: Job, operands: Any, ndim: int, dtype: np.dtype, rows: Rows | None = None) -> Any:
    """Without a derivative. If the rows among the operands lie on several devices, each does its own series."""
    if (results := at_once(job, operands, ndim, dtype)) is not None:
        return results
    with inputs.Scope(dtype, traced=inputs.is_traced(operands)):
        return run_on(spread(rows), job, inputs.to_device(operands), ndim)


def spread(rows: Rows | None) -> sharding.Layout | None:
    """How whole series lie on several devices, if the rows do."""
    layout = rows and sharding.layout(rows)
    return layout.with_whole_rows() if layout else None


def run_on(layout: sharding.Layout | None, job: Job, operands: Any, ndim: int) -> Any:
    if layout is None:
        return primitive.run(job, operands, ndim)
    return _on_each_device(job, sharding.placed(operands, layout), ndim, layout)


def run_in_line(job: Job, operands: Any, ndim: int, dtype: np.dtype) -> Any:
    """For a job so light that, in a compiled program, XLA had better fuse it with the rest and differentiate it."""
    if (results := at_once(job, operands, ndim, dtype)) is not None:
        return results
    with inputs.Scope(dtype, traced=inputs.is_traced(operands)):
        return in_xla(job, inputs.to_device(operands), ndim)


@functools.partial(jax.jit, static_argnums=(0, 2))
def in_xla(job: Job, operands: Any, ndim: int) -> Any:
    """As a function that JAX can differentiate."""
    # Folding constants or the caller's arithmetic in would undo Pairs.
    return job(Staged(Target("other"), is_differentiated=True), unstable.barrier(operands), ndim)


def at_once(job: Job, operands: Any, ndim: int, dtype: np.dtype) -> Any:
    """The results if NumPy can read the operands, and otherwise None."""
    arrays = jax.tree.leaves(operands)
    on_devices = [a for a in arrays if isinstance(a, jax.Array)]
    placement = None if not on_devices or inputs.is_traced(on_devices) else host.common_cpu(on_devices)
    if on_devices and placement is None:
        return None
    with inputs.Scope(dtype):
        operands = jax.tree.map(inputs.filled, operands)
        if any(0 in a.shape[:ndim] for a in arrays):
            results = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), primitive.job_shapes(job, operands, ndim))
        else:
            results = job(Eager(), operands, ndim)
    return results if placement is None else jax.tree.map(lambda a: unstable.as_jax_array(a, placement), results)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _on_each_device(job: Job, operands: Any, ndim: int, layout: sharding.Layout) -> Any:
    return sharding.on_each_device(lambda own: primitive.run(job, own, ndim), operands, layout)
