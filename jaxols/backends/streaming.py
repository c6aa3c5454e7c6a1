"""Takes host arrays through XLA a piece at a time, so that they may be larger than the device's memory."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxols.arrays import inputs
from jaxols.backends import chunks, selection, xla
from jaxols.backends.sums import Summer
from jaxols.backends.xla import Target
from jaxols.core.backend import Batch, take
from jaxols.core.passes import Pass, sample_rows
from jaxols.core.rows import Plan, Problem, Rows
from jaxols.core.tables import Shared, Table
from jaxols.solve import stages
from jaxols.solve.cholesky import calls_lapack
from jaxols.solve.solution import Solution, Stage

_THREADS = 3  # so that one chunk is copied in and one out while another is computed


def solve(problem: Problem, plan: Plan, target: Target) -> Solution:
    """Many fits go in chunks, and a tall fit in slabs of rows."""
    (fits, n, p), batch = problem.rows.shape, problem.batch_shape
    if fits < math.prod(batch):  # a path of penalties, whose rows are summed once
        return jax.tree.map(np.array, xla.solve_now(inputs.to_device(problem), plan, target))
    if n * (p + 1) > 2 * _chunk_elements():
        each = (_solve_tall(_one_fit(problem, index), plan, target) for index in np.ndindex(batch))
        return jax.tree.map(lambda *parts: np.stack(parts).reshape(batch + parts[0].shape), *each)

    turn = threading.Lock() if calls_lapack(p) else contextlib.nullcontext()  # two at once can deadlock JAX 0.10.2

    def solve_chunk(chosen: np.ndarray) -> Solution:
        own = inputs.to_device(take(np, problem, batch, chosen))
        with turn:
            return jax.block_until_ready(xla.solve_now(own, plan, target))

    size = _chunk_size(fits, (n if math.prod(problem.design_shape) == 1 else n * (p + 1)) + (p + 2) ** 2)
    return _gathered(solve_chunk, batch, [(np.arange(fits), size)], plan.dtype)


def run(reading: Pass, plan: Any, rows: Any, given: Any, batch: Batch, wanted: np.ndarray | None) -> Any:
    """As `Backend.run`. Fits of a Source go in classes by their length."""
    fits = np.arange(math.prod(batch.shape)) if wanted is None else np.flatnonzero(wanted)
    operands = jax.tree.map(_on_device, (rows, given), is_leaf=lambda node: isinstance(node, Table))
    has_lengths = not (rows is None or isinstance(rows, Rows))
    lengths = np.broadcast_to(rows.length if has_lengths else 0, batch.shape).ravel()
    bounds = 64 * 8 ** np.searchsorted(8 ** np.arange(2, 11), lengths) * has_lengths

    def run_chunk(chosen: np.ndarray) -> Any:
        own = _put(take(np, operands, batch.shape, chosen))
        return _run(reading, plan, *own, 1, Target(selection.platform()), int(bounds[chosen[0]]))

    classes = [(fits[bounds[fits] == most], batch._replace(most=int(most))) for most in np.unique(bounds[fits])]
    sized = [(members, _chunk_size(max(len(members), 64), own.elements(rows))) for members, own in classes]
    return _gathered(run_chunk, batch.shape, sized, np.dtype(np.float32))


_run = jax.jit(xla.run, static_argnums=(0, 1, 4, 5, 6))
_put = functools.partial(inputs.to_device, put=jax.device_put)  # jnp.asarray would compile a program for each shape


def _gathered(
    function: Callable[[np.ndarray], Any],
    batch: tuple[int, ...],
    classes: list[tuple[np.ndarray, int]],
    dtype: np.dtype,
) -> Any:
    """The results of function(flat positions), for each class of fits in chunks of its size."""
    device, x64 = jax.config.jax_default_device, jax.config.jax_enable_x64
    outputs: list[Any] = []

    def work(chosen: np.ndarray, size: int) -> None:
        with jax.default_device(device), jax.enable_x64(x64), inputs.Scope(dtype):
            results = jax.tree.map(np.asarray, function(np.resize(chosen, size)))
        if not outputs:
            outputs.append(jax.tree.map(lambda a: np.zeros((math.prod(batch), *a.shape[1:]), a.dtype), results))
        for output, result in zip(*map(jax.tree.leaves, (outputs, results)), strict=True):
            output[chosen] = result[: len(chosen)]

    for members, size in classes:
        first, *others = np.split(members, range(size, len(members), size))
        work(first, size)  # alone, so that it is compiled once
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(functools.partial(work, size=size), others))
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), outputs[0])


def _chunk_elements() -> int:
    return 2**20 if selection.platform() == "cpu" else 2**23


def _chunk_size(fits: int, elements_per_fit: int) -> int:
    """A power of two, so that batches of many sizes share what is compiled."""
    most = max(_chunk_elements() // max(elements_per_fit, 1), 1)
    return min(1 << (most.bit_length() - 1), 1 << (fits - 1).bit_length())


def _one_fit(problem: Problem, index: tuple[int, ...]) -> Problem:
    return jax.tree.map(
        lambda a: a[(*(min(i, size - 1) for i, size in zip(index, a.shape, strict=False)), ...)], problem
    )


def _on_device(node: Any) -> Any:
    """A table, padded with its last row unless it is large."""
    if not isinstance(node, Table):
        return node
    whole, n = np.asarray(node.whole.value), node.shape[0]
    padding = 0 if whole.size > 2**24 else max(1 << (n - 1).bit_length(), 4096 * (not node.series)) - n
    padded = np.pad(whole, [(0, padding * (axis == len(node.series))) for axis in range(whole.ndim)], "edge")
    return Table(Shared(_put(padded)), node.series)


def _solve_tall(problem: Problem, plan: Plan, target: Target) -> Solution:
    (rows, ridge), (_, n, p) = problem, problem.rows.shape
    size = max(_chunk_size(n, p + 1), plan.block_rows)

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
