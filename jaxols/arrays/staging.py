"""Takes host arrays through a device in chunks of one shape, so that memory and compilation stay bounded.

JAX reads a host array in place only if it starts on a 64-byte boundary, which NumPy's seldom do, and its own copy of a
large one is slow. So threads copy chunks into small aligned buffers, which they use again.
"""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxols.arrays.inputs import Scope, is_traced, on_host, to_device, working_type

_BOUNDARY = 64
_MAX_THREADS = 8
_TRANSPOSED_AT_ONCE = 256  # fits; their rows stay in the cache meanwhile


def platform(array: Any = None) -> str:
    """Where an array is computed. For host arrays and during a trace, that is JAX's default device."""
    if isinstance(array, jax.Array) and not is_traced(array):
        return next(iter(array.devices())).platform
    device = jax.config.jax_default_device
    return jax.default_backend() if device is None else device if isinstance(device, str) else device.platform


def chunk_elements() -> int:
    return 2**20 if platform() == "cpu" else 2**23


def chunk_size(fits: int, elements_per_fit: int) -> int:
    """A power of two, so that batches of many sizes share what is compiled."""
    most = max(chunk_elements() // max(elements_per_fit, 1), 1)
    return min(1 << (most.bit_length() - 1), 1 << (fits - 1).bit_length())


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    raw = np.empty(math.prod(shape) * dtype.itemsize + _BOUNDARY, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _BOUNDARY)


class Outputs:
    """Host arrays that the results of chunks fill. The first chunk, which sets their types, must come alone."""

    def __init__(self, count: int, outermost: int | None = None) -> None:
        """An array that has the axis outermost lies in memory as if that came first."""
        self._count, self._outermost = count, outermost
        self._arrays: list[np.ndarray] = []
        self._structure: Any = None

    def put(self, where: slice | np.ndarray, results: Any, wanted: Callable[[np.ndarray], np.ndarray]) -> None:
        leaves, structure = jax.tree.flatten(results)
        parts = [wanted(np.asarray(leaf)) for leaf in leaves]
        if self._structure is None:
            self._arrays = [self._empty([self._count, *part.shape[1:]], part.dtype) for part in parts]
            self._structure = structure
        for array, part in zip(self._arrays, parts, strict=True):
            array[where] = part

    def result(self) -> Any:
        return jax.tree.unflatten(self._structure, self._arrays)

    def _empty(self, shape: list[int], dtype: np.dtype) -> np.ndarray:
        axis = self._outermost if self._outermost is not None and self._outermost < len(shape) else 0
        return np.moveaxis(aligned_empty((shape.pop(axis), *shape), dtype), 0, axis)


def is_host_work(operands: Any) -> bool:
    """Whether NumPy can read all these arrays where they lie."""
    on_devices = [a for a in jax.tree.leaves(operands) if isinstance(a, jax.Array)]
    return all(not is_traced(a) and len(a.devices()) == 1 and platform(a) == "cpu" for a in on_devices)


def like(operands: Any, results: Any) -> Any:
    """Host results as JAX arrays, if any operand is one."""
    model = next((a for a in jax.tree.leaves(operands) if isinstance(a, jax.Array)), None)
    if model is None:
        return results
    return jax.device_put(results, None if is_traced(model) or not model.committed else next(iter(model.devices())))


class Stager:
    """Each thread's aligned buffers."""

    def __init__(self) -> None:
        self._local = threading.local()

    def buffer(self, slot: Hashable, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        buffers: dict = self._local.__dict__
        if (key := (slot, shape)) not in buffers:
            buffers[key] = aligned_empty(shape, dtype)
        return buffers[key]

    def stage(self, slot: int, part: np.ndarray, length: int) -> np.ndarray:
        """A copy of part, padded to this length with its last item. Masked entries become NaN."""
        masked = np.ma.isMaskedArray(part)
        buffer = self.buffer(slot, (length, *part.shape[1:]), working_type(part) if masked else part.dtype)
        is_transposed = part.ndim > 1 and abs(part.strides[0]) < abs(part.strides[1])
        step = _TRANSPOSED_AT_ONCE if is_transposed and part[0].size >= 64 else len(part)
        for start in range(0, len(part), step):
            buffer[: len(part)][start : start + step] = part[start : start + step]
        if masked:
            buffer[: len(part)][np.ma.getmaskarray(part)] = np.nan
        buffer[len(part) :] = buffer[len(part) - 1]
        return buffer


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def turns(calls_lapack: bool) -> Any:
    """A context to run each chunk in. Two batched LAPACK calls at once can deadlock XLA (seen on JAX 0.10.2)."""
    return threading.Lock() if calls_lapack else contextlib.nullcontext()


def in_threads(work: Callable[[Any], Any], items: Sequence, dtype: np.dtype) -> list:
    """Map work over items. The first runs alone, so that it is compiled once."""
    device, x64 = jax.config.jax_default_device, jax.config.jax_enable_x64

    def run(item: Any) -> Any:
        with jax.default_device(device), jax.enable_x64(x64), Scope(dtype):
            return work(item)

    results = [run(item) for item in items[: 1 if len(items) > 2 else 2]]
    if len(items) > 2:
        with ThreadPoolExecutor(min(cores() + 1, _MAX_THREADS)) as pool:
            results += pool.map(run, items[1:])
    return results


def take(a: np.ndarray, batch: tuple[int, ...], fits: slice) -> np.ndarray:
    """The fits at these flat positions of the batch, which a's leading axes broadcast to."""
    own = a.shape[: len(batch)]
    steps = [(size, stride) for size, stride in zip(own, a.strides, strict=False) if size > 1]
    is_one_axis = all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(steps))
    if math.prod(own) == 1 or (own == batch and is_one_axis):
        flat = a.reshape(math.prod(own), *a.shape[len(batch) :])
        return flat if len(flat) == 1 else flat[fits]
    index = np.unravel_index(np.arange(fits.start, fits.stop), batch)
    return a[tuple(np.minimum(i, size - 1) for i, size in zip(index, own, strict=True))]


def over_chunks(
    function: Callable[[Any], Any],
    operands: Any,
    batch: tuple[int, ...],
    size: int,
    dtype: np.dtype,
    calls_lapack: bool = False,
) -> Any:
    """Apply function to chunks of a pytree of host arrays, and gather its results along one flat batch axis.

    Each array's leading axes broadcast to batch. function sees one batch axis, of length size, or 1 if shared.
    """
    leaves, structure = jax.tree.flatten(operands)
    count = math.prod(batch)
    stager, outputs = Stager(), Outputs(count)
    running = turns(calls_lapack)
    shared = {
        i: stager.stage(-1 - i, take(a, batch, slice(0, 1)), 1)
        for i, a in enumerate(leaves)
        if math.prod(a.shape[: len(batch)]) == 1
    }

    def work(start: int) -> None:
        span = slice(start, min(start + size, count))
        staged = [
            shared[i] if i in shared else stager.stage(i, take(a, batch, span), size) for i, a in enumerate(leaves)
        ]
        with running:
            results = jax.block_until_ready(function(jax.tree.unflatten(structure, staged)))
        outputs.put(span, results, lambda result: result[: span.stop - start])

    in_threads(work, range(0, count, size), dtype)
    return outputs.result()


def evaluate(
    function: Callable[[Any], Any],
    operands: Any,
    ndim: int,
    dtype: np.dtype,
    spread: int = 1,
    calls_lapack: bool = False,
) -> Any:
    """Apply a jitted function that broadcasts over ndim leading axes: NumPy in, NumPy out; JAX in, JAX out.

    spread is about how many times its operands' size the function needs in memory.
    """
    leaves = jax.tree.leaves(operands)
    batch = np.broadcast_shapes(*(a.shape[:ndim] for a in leaves))
    host, fits = on_host(*leaves), math.prod(batch)
    if not host or fits == 0:
        with Scope(dtype, traced=is_traced(leaves)):
            result = function(to_device(operands))
            return jax.tree.map(np.asarray, result) if host else result
    size = chunk_size(fits, spread * sum(math.prod(a.shape[ndim:]) for a in leaves))
    results = over_chunks(
        function, jax.tree.map(np.asanyarray, operands), batch, size, dtype, calls_lapack=calls_lapack
    )
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:])[()], results)
