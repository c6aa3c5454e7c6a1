"""Which back end runs."""

import math
import os
from typing import Any

import jax

from jaxols.backends.cpu import machine
from jaxols.core.rows import Plan, Rows

GPU_THREADS = 128
"""In a block of the GPU kernel, each with one fit or one block of rows."""

_GPU_COLUMNS = 8  # a thread's registers hold the sums of no more


def platform(array: Any = None) -> str:
    """Where an array is computed. For host arrays and during a trace, that is JAX's default device."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        return next(iter(array.devices())).platform
    device = jax.config.jax_default_device
    return jax.default_backend() if device is None else device if isinstance(device, str) else device.platform


def kernels_allowed() -> bool:
    choice = os.environ.get("JAXOLS_BACKEND", "").lower()
    if choice not in ("", "xla"):
        raise ValueError(f"JAXOLS_BACKEND is {choice!r}. Set it to 'xla' to turn the kernels off, or leave it unset.")
    return not choice


def has_cpu_kernels() -> bool:
    return kernels_allowed() and machine.host() is not None


def has_gpu_kernel() -> bool:
    """It is for Hopper cards and later. Without any GPU, a program for one is only being lowered."""
    cards = [getattr(device, "compute_capability", "0") for device in jax.devices() if device.platform == "gpu"]
    is_recent = jax.__version_info__ >= (0, 11) and all(card[0].isdigit() and float(card) >= 9 for card in cards)
    return kernels_allowed() and is_recent


def suits_gpu_kernel(rows: Rows, plan: Plan) -> bool:
    """Whether it can read these rows as they lie, and they give each thread of a block something to do."""
    fits, n, p = rows.shape
    arrays = [a for a in rows if a is not None]
    is_plain = all(a.dtype == plan.dtype and math.prod(a.shape[: rows.y.ndim - 1]) == fits for a in arrays)
    threads = fits * math.ceil(n / plan.block_rows)
    return is_plain and 1 <= p <= _GPU_COLUMNS and n >= 8 and GPU_THREADS <= threads < 2**31 // (p + 2) ** 2
