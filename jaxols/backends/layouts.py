"""Finds the rows of each id in NumPy. Ids that lie together or take turns need no sort."""

import math

import numpy as np
from jaxtyping import Int

from jaxols.core.ranges import Layout


def of_ids(ids: Int[np.ndarray, "*batch n"], count: int, is_in_order: bool = False) -> Layout:
    """As `Backend.layout`. Several series are laid end to end, each with ids of its own."""
    *batch, n = ids.shape
    series = np.arange(math.prod(batch)).reshape(*batch, 1)
    own = _of_series((ids + series * (count + 1) if series.size > 1 else ids).ravel(), series.size * (count + 1))
    start, length, order, step = in_order(own) if is_in_order or series.size > 1 else own
    start, length = (a.reshape(*batch, count + 1)[..., :-1] for a in (start, length))
    order, step = (a if a is None else a.reshape(*batch, -1) for a in (order, step))
    if series.size > 1:
        start, order = (start - series * n).astype(np.int32), order if order is None else order - series * n
    return Layout(start, length, order, step)


def in_order(layout: Layout) -> Layout:
    """The same groups of one series, one after another in the order."""
    start = (np.cumsum(layout.length) - layout.length).astype(np.int32)
    if layout.step is None and np.array_equal(start, layout.start):
        return layout
    step = 1 if layout.step is None else int(layout.step[0])
    order = np.repeat(layout.start - step * start, layout.length)  # what wraps round here comes back just below
    order += step * np.arange(len(order), dtype=np.int32)
    return Layout(start, layout.length, order)


def sorted_by(ids: Int[np.ndarray, " n"], count: int) -> Layout:
    """A counting sort, which is how SciPy transposes a sparse row."""
    import scipy.sparse  # here, since it is slow to import and few ids need it

    row = np.arange(len(ids), dtype=np.int32), ids.astype(np.int32, copy=False), np.array([0, len(ids)], np.int32)
    columns = scipy.sparse.csr_array(row, (1, count)).tocsc()
    return Layout(columns.indptr[:-1].astype(np.int32), np.diff(columns.indptr).astype(np.int32), columns.data)


def _of_series(ids: Int[np.ndarray, " n"], count: int) -> Layout:
    n = len(ids)
    start, length, is_head = np.zeros(count, np.int32), np.zeros(count, np.int32), np.ones(n, bool)
    np.not_equal(ids[1:], ids[:-1], out=is_head[1:])
    if np.count_nonzero(is_head) <= count:
        heads = np.flatnonzero(is_head)
        start[ids[heads]], length[ids[heads]] = heads, np.diff(heads, append=n)
        if length.sum() == n:
            return Layout(start, length)
    period = int((ids[1 : count + 1] == ids[0]).argmax()) + 1
    if len(np.unique(ids[:period])) == period and (ids[period:] == ids[:-period]).all():
        start, length = np.zeros_like(start), np.zeros_like(length)
        start[ids[:period]], length[ids[:period]] = np.arange(period), -((np.arange(period) - n) // period)
        return Layout(start, length, None, np.array([period], np.int32))
    return sorted_by(ids, count)
