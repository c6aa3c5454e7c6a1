"""Takes host arrays through XLA a piece at a time, so that they may be larger than the device's memory."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxols.arrays import inputs, staging
from jaxols.backends import chunks, xla
from jaxols.backends.sums import Summer
from jaxols.backends.xla import Target
from jaxols.core.passes import Pass, sample_rows
from jaxols.core.rows import Plan, Problem, Rows
from jaxols.solve import stages
from jaxols.solve.cholesky import calls_lapack
from jaxols.solve.solution import Solution, Stage


def solve(problem: Problem, plan: Plan, target: Target) -> Solution:
    """Many fits go in chunks, and a tall fit in slabs of rows."""
    (fits, n, p), batch = problem.rows.shape, problem.batch_shape
    if fits < math.prod(batch):  # a path of penalties, whose rows are summed once
        return jax.tree.map(np.array, xla.solve_now(inputs.to_device(problem), plan, target))
    if n * (p + 1) > 2 * staging.chunk_elements():
        each = (jax.tree.map(lambda a, i=i: staging.take(a, batch, slice(i, i + 1))[0], problem) for i in range(fits))
        solution = jax.tree.map(lambda *parts: np.stack(parts), *(_solve_tall(one, plan, target) for one in each))
    else:
        size = staging.chunk_size(fits, (n if math.prod(problem.design_shape) == 1 else n * (p + 1)) + (p + 2) ** 2)
        solve_chunk = functools.partial(xla.solve_now, plan=plan, target=target)
        solution = staging.over_chunks(solve_chunk, problem, batch, size, plan.dtype, calls_lapack(p))
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), solution)


def _solve_tall(problem: Problem, plan: Plan, target: Target) -> Solution:
    (rows, ridge), (_, n, p) = problem, problem.rows.shape
    size = max(staging.chunk_size(n, p + 1), plan.block_rows)

    def piece(index: Any) -> Rows:
        return jax.tree.map(lambda a: inputs.to_device(a[index]), rows)

    def run(reading: Pass, given: Any) -> Any:
        sample = piece(list(sample_rows(n)))
        constants, totals = _prepare(reading, plan, sample, given), None
        for start in range(0, n, size):
            slab = piece(slice(start, start + size))
            totals = jax.block_until_ready(_add_slab(reading, plan, target, totals, slab, constants))
        return _finish(reading, plan, totals, sample, constants, given)

    solution = Solution(**stages.run_stage(Stage.PLAIN, run, ridge, None))
    for stage, _ in stages.further_stages(plan, ridge is not None):
        if stages.wants(stage, solution):
            solution = solution._replace(**stages.run_stage(stage, run, ridge, solution))
    return jax.tree.map(np.asarray, solution)


def _summer(reading: Pass, plan: Plan, rows: Rows, constants: Any) -> Summer:
    return Summer(lambda row: reading.terms(plan, row, constants), rows, plan.block_rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prepare(reading: Pass, plan: Plan, sample: Rows, given: Any) -> Any:
    return reading.prepare(plan, sample, given)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _add_slab(reading: Pass, plan: Plan, target: Target, totals: Any, slab: Rows, constants: Any) -> Any:
    summer = _summer(reading, plan, slab, constants)
    own = summer.of_rows(slab, 2 * chunks.chunk_elements(target.platform))
    return own if totals is None else summer.merged(totals, own)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _finish(reading: Pass, plan: Plan, totals: Any, sample: Rows, constants: Any, given: Any) -> Any:
    return reading.finish(plan, _summer(reading, plan, sample, constants).finished(totals), constants, given)
