"""Runs the looks over host arrays: many fits in chunks, and a tall fit in slabs of rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxols.arrays import staging
from jaxols.arrays.inputs import Scope
from jaxols.core import driver, guard, looks
from jaxols.core.cholesky import calls_lapack
from jaxols.core.chunks import Chunk, Embedded
from jaxols.core.panels import NARROW
from jaxols.core.rows import Pass, Plan, Problem, Rows, merge
from jaxols.core.solution import Need, Solution

_SLABS_AT_ONCE = 64  # whose summaries wait to be merged


def solve(problem: Problem, intercept: bool, dtype: np.dtype) -> Solution:
    """Solve a problem whose penalty adds no axis to the batch."""
    plan = Plan.of(intercept, dtype, problem.rows.X.dtype, staging.platform())
    (fits, n, p), batch = problem.rows.shape, problem.batch_shape
    if n * (p + 1) > 2 * staging.chunk_elements():
        each = (jax.tree.map(lambda a, i=i: staging.take(a, batch, slice(i, i + 1)), problem) for i in range(fits))
        solution = jax.tree.map(lambda *parts: np.concatenate(parts), *(_solve_tall(one, plan) for one in each))
    else:
        solution = _first_look(problem, plan)
        _look_again(solution, problem, plan)
    return _in_shape(solution, batch)


def _in_shape(solution: Solution, batch: tuple[int, ...]) -> Solution:
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), solution)


def _first_look(problem: Problem, plan: Plan) -> Solution:
    rows, batch = problem.rows, problem.batch_shape
    fits, n, p = rows.shape
    arrays = jax.tree.leaves(problem)
    is_masked = any(np.ma.isMaskedArray(a) for a in arrays)
    with np.errstate(all="ignore"):
        guarded = is_masked or not guard.may_skip_guard(rows, plan) or bool(guard.needs_guard(rows, plan, np))
    size = staging.chunk_size(fits, (n if rows.shares_design else n * (p + 1)) + (p + 2) ** 2)
    is_whole = all(a.flags.c_contiguous and a.flags.aligned and a.shape[: len(batch)] == batch for a in arrays)
    is_narrow = plan.platform == "cpu" and 1 <= p <= NARROW and problem.ridge is None
    if is_whole and is_narrow and not is_masked and fits > 4 * size:
        flat = jax.tree.map(lambda a: a.reshape(fits, *a.shape[len(batch) :]), rows)
        look = functools.partial(_first_look_in_place, shape=(2 * size, n, p), plan=plan, guarded=guarded)
        return staging.over_chunks(look, flat, (fits,), 2 * size, plan.dtype, copy=False)
    return staging.over_chunks(
        lambda chunk: driver.compiled_first_look(chunk, plan, guarded)[0],
        problem,
        batch,
        size,
        plan.dtype,
        calls_lapack=calls_lapack(p),
    )


@functools.partial(jax.jit, static_argnames=("shape", "plan", "guarded"))
def _first_look_in_place(parts: Any, shape: tuple[int, int, int], plan: Plan, guarded: bool) -> Solution:
    arrays: Any = (
        part and Embedded(part.flat, part.offset, shape[:ndim]) for part, ndim in zip(parts, (3, 2, 2), strict=True)
    )
    return driver.first_look(Problem(Rows(*arrays)), plan, guarded)[0]


def _look_again(solution: Solution, problem: Problem, plan: Plan) -> None:
    """Mend, in place, the fits of a flat solution that need it."""
    (fits, n, p), batch = problem.rows.shape, problem.batch_shape
    size = staging.chunk_size(fits, (p + 2) * (p + 2 + n))
    for need in looks.FURTHER:
        if len(chosen := np.flatnonzero(looks.wants(need, solution))):
            look = functools.partial(_further_look, plan=plan, need=need)
            changed = staging.over_chunks(
                look,
                (problem, _in_shape(solution, batch)),
                batch,
                size,
                plan.dtype,
                chosen,
                calls_lapack=calls_lapack(p),
            )
            for name, field in changed.items():
                getattr(solution, name)[chosen] = field


@functools.partial(jax.jit, static_argnames=("plan", "need"))
def _further_look(operands: tuple[Problem, Solution], plan: Plan, need: Need) -> dict[str, Array]:
    (rows, ridge), solution = operands
    return looks.again(need, Chunk.whole(rows), ridge, plan, solution)


def _solve_tall(problem: Problem, plan: Plan) -> Solution:
    source, ridge = _Slabs(jax.tree.map(lambda a: a[0], problem.rows)), problem.ridge
    with Scope(plan.dtype):
        solution = looks.first_look(source, ridge, plan, guarded=True)
        for need in looks.FURTHER:
            if looks.wants(need, solution)[0]:
                solution = solution._replace(**looks.again(need, source, ridge, plan, solution))
        return jax.tree.map(np.asarray, solution)


class _Slabs(NamedTuple):
    """One fit's rows on the host: a Source that never has more than a slab of them on the device."""

    rows: Rows
    shares_design: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows.shape

    def sample(self, positions: Sequence[int], plan: Plan) -> list[Rows]:
        return [self._staged(staging.Stager(), i, 1) for i in positions]

    def fold(self, reading: Pass, plan: Plan, *constants: Any) -> Any:
        _, n, p = self.shape
        size, stager = max(staging.chunk_size(n, p + 1), reading.block_rows), staging.Stager()

        def work(start: int) -> Any:
            slab = self._staged(stager, start, min(size, n - start))
            return jax.block_until_ready(_fold(slab, reading, plan, constants))  # before the buffers are used again

        rounds = np.array_split(np.arange(0, n, size), math.ceil(n / size / _SLABS_AT_ONCE))
        summaries = (summary for starts in rounds for summary in staging.in_threads(work, starts.tolist(), plan.dtype))
        return functools.reduce(_merge, summaries)

    def _staged(self, stager: staging.Stager, start: int, length: int) -> Rows:
        arrays, structure = jax.tree.flatten(self.rows)
        return jax.tree.unflatten(
            structure, [stager.stage(i, a[start : start + length], length) for i, a in enumerate(arrays)]
        )


@functools.partial(jax.jit, static_argnames=("reading", "plan"))
def _fold(rows: Rows, reading: Pass, plan: Plan, constants: tuple) -> Any:
    return Chunk.whole(rows).fold(reading, plan, *constants)


_merge = jax.jit(merge)
