"""Whether the first pass needs its guard: the mask for missing rows and, before a matrix product, the shift.

Without the guard a pass takes little over half the time. A wrong guess costs time and never digits, since the fits
that it fails get a guarded look.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core.chunks import block_count
from jaxols.core.moments import reads_in_place
from jaxols.core.rows import Plan, Rows

_LARGE = 2**21  # elements; a smaller job is over before a second way to run it has compiled
_SAMPLED_FITS = 32


def may_skip_guard(rows: Rows, plan: Plan) -> bool:
    """What the shapes and types allow."""
    fits, n, p = rows.shape
    if rows.weights is not None or plan.row_axes or fits * n * (p + 1) < _LARGE:
        return False
    if not reads_in_place(rows):
        return plan.platform == "cpu"
    large = rows.y if rows.shares_design else rows.X
    is_whole = large.dtype == plan.dtype and large.shape[: rows.y.ndim - 1] == rows.batch_shape
    is_float = all(jnp.issubdtype(a.dtype, jnp.floating) for a in (large, rows.y))
    return is_whole and is_float and n >= 4 * p and n % block_count(n, plan.block_rows) == 0


def needs_guard(rows: Rows, plan: Plan, xp: Any = jnp) -> Any:
    """Whether a pass without the guard would fail for many of a sample of the fits."""
    fits, batch = rows.shape[0], rows.batch_shape
    chosen = np.linspace(0, fits - 1, min(fits, _SAMPLED_FITS)).astype(int)
    index = np.unravel_index(chosen, batch) if batch else ()

    def fails(a: Array, offset_limit: float | None) -> Array:
        own = tuple(np.minimum(i, size - 1) for i, size in zip(index, a.shape, strict=False))
        n = min(rows.shape[1], 1024 if offset_limit is None else 128)
        sample = a[(*own, slice(n))].reshape(len(chosen), n, -1)
        if offset_limit is None:
            return (sample != sample).any((1, 2))
        offsets = sample.mean(1) ** 2 / xp.maximum(sample.var(1), jnp.finfo(plan.dtype).tiny)
        return ~(offsets.sum(1) < offset_limit)

    limit = 300 if plan.dtype == np.float64 else 30  # for squared means over variances
    x_limit, y_limit = (None, limit**2) if rows.shares_design else (limit if reads_in_place(rows) else None,) * 2
    return (fails(rows.X, x_limit) | fails(rows.y, y_limit)).sum() * 4 > len(chosen)
