"""Rows are paired by position, so pandas and xarray objects must label them alike."""

import itertools
import sys
from typing import Any


def is_from(module: str, value: Any, *classes: str) -> bool:
    """isinstance without an import. Another thread may be in the middle of one, so a class may still be missing."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))


def is_pandas(value: Any) -> bool:
    return is_from("pandas", value, "DataFrame", "Series", "Index")


def check_labels(**values: Any) -> None:
    """The one called X may end in an axis of columns."""
    _check_indexes({name: value for name, value in values.items() if is_pandas(value) and hasattr(value, "iloc")})
    _check_dimensions({name: value for name, value in values.items() if _has_dimensions(value)})


def in_the_order_of(X: Any, value: Any) -> Any:
    """An xarray object, with the dimensions that it shares with X last and in X's order."""
    if not (_has_dimensions(X) and _has_dimensions(value)):
        return value
    return value.transpose(..., *(dim for dim in X.dims if dim in value.dims))


def _has_dimensions(value: Any) -> bool:
    return hasattr(value, "dims") and hasattr(value, "indexes")


def _check_indexes(values: dict[str, Any]) -> None:
    for (first_name, first), (name, value) in itertools.pairwise(values.items()):
        if not value.index.equals(first.index):
            raise ValueError(
                f"The indexes of {first_name} and {name} differ. Align them, as in {name}.loc[{first_name}.index], "
                "or pass .to_numpy() to pair the rows by position."
            )
    frames = [(name, value.columns) for name, value in values.items() if value.ndim == 2 and name != "X"]
    for (first_name, first), (name, columns) in itertools.combinations(frames, 2):
        if set(columns) == set(first) and not columns.equals(first):
            raise ValueError(f"{first_name} and {name} have the same columns in another order. Put them in one order.")


def _check_dimensions(values: dict[str, Any]) -> None:
    for (first_name, first), (name, value) in itertools.combinations(values.items(), 2):
        for dim in first.indexes.keys() & value.indexes.keys():
            if not value.indexes[dim].equals(first.indexes[dim]):
                raise ValueError(f"{first_name} and {name} differ in the coordinate {dim!r}. Use xarray.align first.")
        has_columns = first_name == "X" and first.ndim > 1 and first.dims[-1] not in value.dims
        ours, theirs = (first.dims[:-1] if has_columns else first.dims)[::-1], value.dims[::-1]
        if any(ours.index(dim) != theirs.index(dim) for dim in {*ours} & {*theirs}):
            raise ValueError(
                f"{first_name} has the dimensions {first.dims} and {name} has {value.dims}, which do not line up from "
                "the end. Use .transpose or .expand_dims, so that the rows come last in both."
            )
