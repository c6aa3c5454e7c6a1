"""Timing, for the command line and for the scripts in benchmarks/."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxols.estimators.batched import fit

Job = Callable[[], Any]


def seconds(job: Job) -> float:
    """One run, up to the moment when its JAX results are ready."""
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def race(jobs: Mapping[str, Job], budget: float = 0.3, rounds: int = 3) -> dict[str, float]:
    """Each job's best time after a warm-up. They take turns, so that a slow spell of the machine hits them alike.

    A job runs for about budget seconds in all; one that is far slower than that runs in one round only.
    """
    best = dict.fromkeys(jobs, math.inf)
    for job in jobs.values():
        seconds(job)
    for _ in range(rounds):
        for name, job in jobs.items():
            if 2 * budget < best[name] < math.inf:
                continue
            time.sleep(budget / 6)  # lets the previous job's threads stop spinning
            deadline = time.perf_counter() + budget / rounds
            best[name] = min(best[name], seconds(job))
            while time.perf_counter() < deadline:
                best[name] = min(best[name], seconds(job))
    return best


def full_fit(X: Any, y: Any, **options: Any) -> tuple:
    """The job that is timed: a fit with its defaults, reading what most users read."""
    result = fit(X, y, **options)
    return result.coef, result.stderr, result.r2, result.status


def random_problem(fits: int, n: int, p: int, dtype: Any, seed: int = 0) -> tuple[Array, Array]:
    """Standard normal columns and noise, with slopes that explain half of y, on the default device."""
    return _random_problem(jax.random.key(seed, impl="rbg"), (fits, n, p), jnp.dtype(dtype))


def _draw(key: Array, shape: tuple[int, int, int], dtype: Any) -> tuple[Array, Array]:
    x_key, y_key = jax.random.split(key)
    X = jax.random.normal(x_key, shape, jnp.float32).astype(dtype) * (1 + 2**-30)  # fills float64's digits
    return X, 1 + X.sum(-1) / math.sqrt(shape[-1]) + jax.random.normal(y_key, shape[:2], jnp.float32)


_random_problem = jax.jit(_draw, static_argnums=(1, 2))


def copy_bandwidth(array: Array) -> float:
    """Bytes read and written per second by a copy of this array into memory that is already in use."""
    copy, buffers = jax.jit(lambda into, a: a + 1, donate_argnums=0, keep_unused=True), [array + 1]

    def job() -> Array:
        buffers[0] = copy(buffers[0], array)
        return buffers[0]

    return 2 * array.nbytes / race({"copy": job})["copy"]
