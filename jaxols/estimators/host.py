"""Runs the looks over host arrays: a small fit at once, many fits in chunks, and a tall fit in slabs of rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.arrays import staging
from jaxols.arrays.inputs import Scope
from jaxols.core import driver, looks
from jaxols.core.chunks import Chunk
from jaxols.core.moments import Moments, moments
from jaxols.core.rows import Pass, Plan, Rows, merge
from jaxols.core.solution import Need, Solution, batch_first, shapes

_SMALL = 2**15  # elements; below that, JAX's own copy is quicker than staging


def solve(rows: Rows, intercept: bool, dtype: np.dtype) -> Solution:
    plan = Plan.of(intercept, dtype, rows.X.dtype, staging.platform())
    if rows.y.ndim == 1 and rows.X.size < _SMALL and not any(isinstance(a, np.ma.MaskedArray) for a in rows):
        with Scope(dtype):
            buffer = np.array(_first_look_as_bytes(*rows, plan))
        record = np.ndarray((), _record_type(rows.X.shape[1], plan, rows.weights is not None), buffer)
        solution = Solution(*map(record.__getitem__, record.dtype.names))
        if not solution.need:
            return solution
    fits, n, p = rows.shape
    batch = rows.batch_shape
    if n * (p + 1) > 2 * staging.chunk_elements():
        each = [_solve_tall(_Slabs(jax.tree.map(lambda a, i=i: _one_fit(a, batch, i), rows)), plan) for i in range(fits)]
        solution = jax.tree.map(lambda *parts: np.concatenate(parts), *each)
    else:
        solution = _solve_in_chunks(rows, plan)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), solution)


@functools.partial(jax.jit, static_argnums=3)
def _first_look_as_bytes(X: Array, y: Array, weights: Array | None, plan: Plan) -> Array:
    """One buffer comes back far sooner than one for each field."""
    fields = jax.tree.leaves(driver.first_look(Rows(X, y, weights), plan, True)[0])
    return jnp.concatenate([lax.bitcast_convert_type(a.astype(np.int8) if a.dtype == bool else a, np.uint8).ravel() for a in fields])


@functools.cache
def _record_type(p: int, plan: Plan, weighted: bool) -> np.dtype:
    fields = shapes((), p, plan.intercept, plan.dtype, weighted)._asdict()
    return np.dtype([(name, field.dtype, field.shape) for name, field in fields.items() if field is not None])


def _solve_in_chunks(rows: Rows, plan: Plan) -> Solution:
    fits, n, p = rows.shape
    batch = rows.batch_shape
    with np.errstate(all="ignore"):
        masked = any(np.ma.isMaskedArray(a) for a in rows)
        guarded = masked or not driver.may_skip_guard(rows, plan) or bool(driver.needs_guard(rows, plan, np))
    size = staging.chunk_size(fits, (n if rows.shares_design else n * (p + 1)) + (p + 2) ** 2)
    solution = staging.over_chunks(lambda chunk: driver.first_look(chunk, plan, guarded)[0], rows, batch, size, plan.dtype)
    size = staging.chunk_size(fits, (p + 2) * (p + 2 + n))
    for need in driver.FURTHER_LOOKS:
        chosen = np.flatnonzero(looks.wants(need, solution))
        if len(chosen):
            before = jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), solution)
            look = functools.partial(_look_again, plan=plan, need=need)
            for name, field in staging.over_chunks(look, (rows, before), batch, size, plan.dtype, chosen).items():
                getattr(solution, name)[chosen] = field
    return solution


@functools.partial(jax.jit, static_argnames=("plan", "need"))
def _look_again(operands: tuple[Rows, Solution], plan: Plan, need: Need) -> dict[str, Array]:
    return looks.look_again(need, Chunk.whole(operands[0]), plan, operands[1])


def _one_fit(a: np.ndarray, batch: tuple[int, ...], position: int) -> np.ndarray:
    index = np.unravel_index(position, batch)
    return a[tuple(min(i, size - 1) for i, size in zip(index, a.shape, strict=False))]


def _solve_tall(source: _Slabs, plan: Plan) -> Solution:
    with Scope(plan.dtype):
        solution = _judge(moments(source, plan, guarded=True), plan, source.shape[1])
        for need in driver.FURTHER_LOOKS[1:]:
            if looks.wants(need, solution)[0]:
                solution = solution._replace(**looks.look_again(need, source, plan, solution))
        return jax.tree.map(np.asarray, solution)


@functools.partial(jax.jit, static_argnames=("plan", "n"))
def _judge(sums: Moments, plan: Plan, n: int) -> Solution:
    return batch_first(looks.judge_plain(sums, plan, n, guarded=True, unshifted=False))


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
        parts = (None if a is None else shape(stager.stage(i, a[start : start + length], length)) for i, a in enumerate(self.rows))
        return Rows(*parts)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames=("reading", "plan"))
def _fold(rows: Rows, reading: Pass, plan: Plan, constants: tuple) -> Any:
    return Chunk.whole(rows).fold(reading, plan, *constants)


_merge = jax.jit(merge)
