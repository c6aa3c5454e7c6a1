"""One small float64 fit of host arrays, without a call to XLA: NumPy sums, and the solver runs as plain Python."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxols.core import looks, scalars, small
from jaxols.core.entries import Entries
from jaxols.core.moments import Sums
from jaxols.core.panels import NARROW
from jaxols.core.rows import Plan, Rows
from jaxols.core.solution import Solution, fields, packed, shapes

_FLOAT64 = np.dtype(np.float64)
MAX_ROWS = Plan.of(True, _FLOAT64, _FLOAT64, "cpu").block_rows


def solve(rows: Rows, intercept: bool) -> Solution | None:
    """The solution, or None unless this is one small fit that its first look settles."""
    X, y, weights = rows
    is_plain = type(X) is type(y) is np.ndarray and X.dtype == y.dtype == _FLOAT64
    if not (is_plain and y.ndim == 1 and 0 < X.shape[1] <= NARROW and X.shape[1] + 1 < len(y) <= MAX_ROWS):
        return None
    if weights is not None and not (type(weights) is np.ndarray and weights.min() > 0):
        return None
    n, p = X.shape
    columns = np.empty((p + 2, n))
    columns[1:-1], columns[-1] = X.T, y
    origin = columns[1:, n // 2].tolist()
    with np.errstate(all="ignore"):
        columns -= columns[:, n // 2, None].copy()
        columns[0] = 1.0
        gram = (columns if weights is None else columns * weights) @ columns.T
        log_weight = 0.0 if weights is None else float(np.log(weights, dtype=_FLOAT64).sum())
    judge, pack, record_type = _judge(p, intercept, (n - 1).bit_length(), weights is not None)
    try:
        record: Any = np.ndarray(
            (), record_type, bytearray(pack(*judge(n, log_weight, *origin, *gram.ravel().tolist())))
        )
    except (ArithmeticError, ValueError):
        return None
    solution = Solution(*map(record.__getitem__, record.dtype.names))
    return None if solution.need else solution


@functools.cache
def _judge(p: int, intercept: bool, length_bits: int, weighted: bool) -> tuple[Callable, Callable, np.dtype]:
    """The solver in Python, what packs its numbers into a record, and the record's type."""
    plan = Plan.of(intercept, _FLOAT64, _FLOAT64, "cpu")

    def judge(nobs: Array, log_weight: Array, *numbers: Array) -> list:
        origin, gram = Entries.of(numbers[: p + 1]), Entries(Entries.of(numbers[p + 1 :]).items.reshape(p + 2, -1))
        gram = small.symmetric(small.upper(gram))
        sums = Sums(
            gram[:-1, :-1], gram[:-1, -1], gram[-1, -1], origin[:-1], origin[-1], nobs, log_weight if weighted else None
        )
        return jax.tree.leaves(packed(looks.judge_plain(sums, None, plan, 2**length_bits)))

    with jax.core.eval_context(), jax.enable_x64(True):
        function = scalars.in_python(judge, np.int32, *[np.float64] * (p + 2 + (p + 2) ** 2))
    stored = fields(shapes((), p, intercept, _FLOAT64, weighted))
    layout = struct.Struct("=" + "".join(f"{field.size}{field.dtype.char}" for field in stored.values()))
    return function, layout.pack, np.dtype([(name, field.dtype, field.shape) for name, field in stored.items()])
