"""Runs the looks over host arrays: many fits in chunks, and a tall fit in slabs of rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxols.arrays import staging
from jaxols.arrays.inputs import Scope
from jaxols.core import driver, looks
from jaxols.core.chunks import Chunk, Embedded
from jaxols.core.panels import NARROW
from jaxols.core.rows import Pass, Plan, Rows, merge
from jaxols.core.solution import Need, Solution


def solve(rows: Rows, intercept: bool, dtype: np.dtype) -> Solution:
    plan = Plan.of(intercept, dtype, rows.X.dtype, staging.platform())
    fits, n, p = rows.shape
    batch = rows.batch_shape
    if n * (p + 1) > 2 * staging.chunk_elements():
        each = [
            _solve_tall(_Slabs(jax.tree.map(lambda a, i=i: _one_fit(a, batch, i), rows)), plan) for i in range(fits)
        ]
        solution = jax.tree.map(lambda *parts: np.concatenate(parts), *each)
    else:
        solution = _solve_in_chunks(rows, plan)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), solution)


def _solve_in_chunks(rows: Rows, plan: Plan) -> Solution:
    fits, n, p = rows.shape
    batch = rows.batch_shape
    with np.errstate(all="ignore"):
        masked = any(np.ma.isMaskedArray(a) for a in rows)
        guarded = masked or not driver.may_skip_guard(rows, plan) or bool(driver.needs_guard(rows, plan, np))
    size = staging.chunk_size(fits, (n if rows.shares_design else n * (p + 1)) + (p + 2) ** 2)
    is_whole = all(
        type(a) in (np.ndarray, np.memmap)
        and a.flags.c_contiguous
        and a.flags.aligned
        and a.shape[: len(batch)] == batch
        for a in rows
        if a is not None
    )
    if is_whole and plan.platform == "cpu" and 1 <= p <= NARROW and fits > 4 * size:
        size *= 2
        flat = jax.tree.map(lambda a: a.reshape(fits, *a.shape[len(batch) :]), rows)
        look = functools.partial(_first_look_in_place, shape=(size, n, p), plan=plan, guarded=guarded)
        solution = staging.over_chunks(look, flat, (fits,), size, plan.dtype, copy=False)
    else:
        solution = staging.over_chunks(
            lambda chunk: driver.compiled_first_look(chunk, plan, guarded)[0], rows, batch, size, plan.dtype
        )
    size = staging.chunk_size(fits, (p + 2) * (p + 2 + n))
    for need in driver.FURTHER_LOOKS:
        chosen = np.flatnonzero(looks.wants(need, solution))
        if len(chosen):
            before = jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), solution)
            look = functools.partial(_look_again, plan=plan, need=need)
            for name, field in staging.over_chunks(look, (rows, before), batch, size, plan.dtype, chosen).items():
                getattr(solution, name)[chosen] = field
    return solution


@functools.partial(jax.jit, static_argnames=("shape", "plan", "guarded"))
def _first_look_in_place(parts: Any, shape: tuple[int, int, int], plan: Plan, guarded: bool) -> Solution:
    X, y, weights = (part and Embedded(*part, shape[:ndim]) for part, ndim in zip(parts, (3, 2, 2), strict=True))
    return driver.first_look(Rows(X, y, weights), plan, guarded)[0]


@functools.partial(jax.jit, static_argnames=("plan", "need"))
def _look_again(operands: tuple[Rows, Solution], plan: Plan, need: Need) -> dict[str, Array]:
    return looks.look_again(need, Chunk.whole(operands[0]), plan, operands[1])


def _one_fit(a: np.ndarray, batch: tuple[int, ...], position: int) -> np.ndarray:
    index = np.unravel_index(position, batch)
    return a[tuple(min(i, size - 1) for i, size in zip(index, a.shape, strict=False))]


def _solve_tall(source: _Slabs, plan: Plan) -> Solution:
    with Scope(plan.dtype):
        solution = looks.first_look(source, plan, guarded=True)
        for need in driver.FURTHER_LOOKS[1:]:
            if looks.wants(need, solution)[0]:
                solution = solution._replace(**looks.look_again(need, source, plan, solution))
        return jax.tree.map(np.asarray, solution)


class _Slabs(NamedTuple):
    """One fit's rows on the host: a Source that never has more than a slab of them on the device."""

    rows: Rows
    shares_design: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows.shape

    def sample(self, positions: Sequence[int]) -> list[Rows]:
        return [self._staged(staging.Stager(), i, 1, lambda a: a) for i in positions]

    def fold(self, reading: Pass, plan: Plan, *constants: Any) -> Any:
        _, n, p = self.shape
        size, stager = max(staging.chunk_size(n, p + 1), reading.block_rows), staging.Stager()

        def work(start: int) -> Any:
            slab = self._staged(stager, start, min(size, n - start), lambda a: a[None])
            return jax.block_until_ready(_fold(slab, reading, plan, constants))  # before the buffers are used again

        starts = range(0, n, size)
        rounds = (staging.in_threads(work, starts[i : i + 64], plan.dtype) for i in range(0, len(starts), 64))
        return functools.reduce(_merge, (summary for summaries in rounds for summary in summaries))

    def _staged(self, stager: staging.Stager, start: int, length: int, shape: Any) -> Rows:
        parts = (
            None if a is None else shape(stager.stage(i, a[start : start + length], length))
            for i, a in enumerate(self.rows)
        )
        return Rows(*parts)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames=("reading", "plan"))
def _fold(rows: Rows, reading: Pass, plan: Plan, constants: tuple) -> Any:
    return Chunk.whole(rows).fold(reading, plan, *constants)


_merge = jax.jit(merge)
