"""The way into the kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxols.backends.cpu import blocks, pieces
from jaxols.core.backend import Batch
from jaxols.core.passes import Pass
from jaxols.core.ranges import Ranges, Series
from jaxols.core.rows import Rows
from jaxols.core.tables import Columns, map_batched


def run(
    reading: Pass,
    plan: Any,
    rows: Any,
    given: Any,
    batch: Batch,
    wanted: np.ndarray | None = None,
    reuse: Mapping[str, np.ndarray] = {},
) -> Any:
    """The results of a pass over NumPy arrays. Those that the fits share have the size 1 along the axes of sharing.

    All arrays have the batch's number of axes in front. wanted limits the work to some fits, and leaves the results of
    the others as they were in reuse, or undefined.
    """
    if isinstance(rows, Rows) and isinstance(rows.X, Columns):  # each series is one range, and no column is copied
        series, ones = map_batched(lambda a: a[..., 0], Series.of(rows)), (1,) * len(batch.shape)
        rows = Ranges(series, *(np.full(ones, value, np.int32) for value in (0, rows.shape[1])))  # type: ignore[arg-type]
    way = blocks if rows is None or isinstance(rows, Rows) else pieces
    return way.run(reading, plan, rows, given, batch, wanted, reuse)
