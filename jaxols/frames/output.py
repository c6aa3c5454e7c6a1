"""NumPy arrays as columns of any kind of table."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import narwhals as nw
import numpy as np

from jaxols.backends import threads
from jaxols.frames.storage import name_of
from jaxols.frames.table import Frame


def unused(name: str, taken: Container) -> str:
    return unused(f"{name}_ols", taken) if name in taken else name


def with_columns(frame: Frame | None, columns: Mapping[str, Any], backend: Any) -> Frame:
    """The frame with more columns. One whose name is taken gets the suffix _ols.

    A column of text comes as (labels, positions).
    """
    taken, new = set() if frame is None else set(map(name_of, frame.columns)), {}
    for name, values in zip(columns, _own_arrays(list(columns.values()), backend), strict=True):
        taken.add(name := unused(name, taken))
        if isinstance(values, tuple):
            new[name] = nw.maybe_reset_index(nw.new_series(name, values[0], nw.String, backend=backend)[values[1]])
        else:
            new[name] = nw.new_series(name, values, backend=backend)
    if frame is not None and frame.implementation.is_pandas():  # by position, whatever the index holds
        pd, old = nw.get_native_namespace(frame), frame.to_native()
        more = pd.DataFrame({name: series.to_native().array for name, series in new.items()}, old.index, copy=False)
        if (depth := old.columns.nlevels) > 1:
            labels = [(name, *[""] * (depth - 1)) for name in new]
            more.columns = pd.MultiIndex.from_tuples(labels, names=old.columns.names)
        return nw.from_native(pd.concat([old, more], axis=1))
    return nw.from_dict(new, backend=backend) if frame is None else frame.with_columns(*new.values())


def _own_arrays(columns: list[Any], backend: Any) -> list[Any]:
    """Contiguous; and copies for pandas, which alone may write to an array that it was given."""

    def own(values: Any) -> Any:
        return values if isinstance(values, tuple) else np.array(values, order="C", copy=backend.is_pandas() or None)

    return threads.mapped(own, columns, max((len(values) for values in columns), default=0))
