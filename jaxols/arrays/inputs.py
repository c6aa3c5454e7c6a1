"""Turns what users pass into arrays of agreeing shapes, and says what is wrong if that fails."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.arrays.labels import check_labels, in_the_order_of, is_pandas
from jaxols.core.rows import Problem, Rows
from jaxols.core.tables import Columns, Unrounded, paired, unrounded

MAX_ROWS = 2**31 - 1
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def as_array(name: str, value: Any, *, series_in_columns: bool = False) -> Any:
    """A JAX or NumPy array of real numbers. Host data is not copied unless it must be converted."""
    if type(value) is np.ndarray and value.dtype.char in "df" and value.dtype.isnative:
        return value
    if isinstance(value, jax.Array | Columns | Unrounded):
        array: Any = value
    else:
        array = _on_host(name, value)
        array = array.T if series_in_columns and hasattr(value, "columns") else array
    if array.dtype.kind not in "fiub" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} has dtype {array.dtype}, but must hold real numbers. Encode text as columns of 0 and 1."
        )
    return array


def as_design(name: str, X: Any, *, line: bool = False) -> Any:
    """`as_array` with an axis of columns. What floats of one type would lose of them is kept beside them.

    That is the last digits of times and long integers, and the coarser rounding of narrow floats.
    """
    array = as_array(name, X, series_in_columns=line)
    if array.ndim == 0:
        return array
    is_as_given, array = array is X, array[..., None] if line or array.ndim == 1 else array
    if is_as_given or not on_host(array) or array.dtype != _FLOAT64 or np.ma.isMaskedArray(array):
        return array
    if hasattr(X, "dtypes") and hasattr(X, "columns") and not line:
        given = [_as_given(X.iloc[:, j] if is_pandas(X) else X[:, j]) for j in range(array.shape[-1])]
    else:
        whole = _as_given(X).T if hasattr(X, "columns") else _as_given(X)
        given = list(np.moveaxis(whole.reshape(array.shape), -1, 0)) if whole.dtype.kind in "mM" else []
    rests, types = list(map(rest_of, given)), [a.dtype if a.dtype.kind == "f" else _FLOAT64 for a in given]
    if set(types) <= {_FLOAT64} and all(rest is None for rest in rests):
        return array
    return Columns.of(list(np.moveaxis(array, -1, 0)), array.shape[:-1], types).with_rests(rests)


def as_responses(y: Any) -> Any:
    """`as_array`, with the last digits of times beside their floats. Integers stay as they are."""
    array = as_array("y", y, series_in_columns=True)
    if array is y or type(array) is not np.ndarray or array.dtype != _FLOAT64:
        return array
    given = _as_given(y).T if hasattr(y, "columns") else _as_given(y)
    return unrounded(array, rest_of(given) if given.dtype.kind in "mM" else None)


def rest_of(values: np.ndarray) -> np.ndarray | None:
    """What times, as days, or long integers lose when they become float64; None if nothing."""
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8 and values.size:
        if max(int(values.max()), -int(values.min())) <= 2**53:
            return None
        low = values % 4096
        return ((values - low).astype(float) - values.astype(float)) + low
    if values.dtype.kind not in "mM" or not (np.nan_to_num(days := as_array("times", values)) % 1).any():
        return None
    since = np.where(np.isnat(values), np.zeros((), values.dtype), values)
    whole, part = divmod(since - np.datetime64(0, "D") if values.dtype.kind == "M" else since, np.timedelta64(1, "D"))
    ticks, fraction = np.timedelta64(1, "D") / np.ones((), part.dtype), np.nan_to_num(days - whole)
    head = np.round(fraction * 2**20) / 2**20  # whose product with the ticks of a day is exact
    return ((part.astype(np.int64) - head * ticks) - (fraction - head) * ticks) / ticks


def _as_given(values: Any) -> np.ndarray:
    """As NumPy has them. Times with a zone count in UTC."""
    dtype = getattr(values, "dtype", None)
    return np.asarray(values, f"M8[{dtype.unit}]" if getattr(dtype, "tz", None) else None)  # type: ignore[union-attr]


def _on_host(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    if is_pandas(value):
        dtypes = list(value.dtypes) if value.ndim == 2 else [value.dtype]
        if len(dtypes) > 1 and any(dtype.kind in "mM" for dtype in dtypes):
            return np.column_stack([as_array(name, column) for _, column in value.items()])
        if all(dtype.kind in "fiub" for dtype in dtypes) and not all(dtype == dtypes[0] for dtype in dtypes[1:]):
            value = value.to_numpy(np.result_type(*map(_pandas_float, dtypes)), na_value=np.nan)
        elif dtypes and dtypes[0].kind in "fiub" and value.isna().any(axis=None):
            value = value.to_numpy(_pandas_float(dtypes[0]), na_value=np.nan)
        elif dtypes and dtypes[0].kind in "fiubM" and not isinstance(dtypes[0], np.dtype):
            value = value.to_numpy(getattr(dtypes[0], "numpy_dtype", dtypes[0].base))
    try:
        array = value if np.ma.is_masked(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular. Pad series of different lengths with NaN.") from error
    if array.dtype.kind in "Mm":
        since = array - np.datetime64(0, "D") if array.dtype.kind == "M" else array
        return since / np.timedelta64(1, "D")
    if array.dtype == object and not any(isinstance(item, str | bytes) for item in array.flat):
        with contextlib.suppress(TypeError, ValueError):
            return array.astype(np.float64)
    if array.dtype == np.longdouble or not array.dtype.isnative:
        return array.astype(np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("="))
    return array


def _pandas_float(dtype: Any) -> np.dtype:
    return _FLOAT32 if dtype.kind == "f" and dtype.itemsize < 8 else _FLOAT64


def column_names(X: Any) -> tuple | None:
    return tuple(X.columns) if hasattr(X, "columns") else None


def as_rows(X: Any, y: Any, weights: Any, *, line: bool = False) -> Rows:
    """Check the arguments of a fit. With line, X is x of shape (..., n)."""
    x_name = "x" if line else "X"
    if not (weights is None and isinstance(y, np.ndarray | jax.Array)):  # one labelled input has none to differ from
        y, weights = in_the_order_of(X, y), in_the_order_of(X, weights)
        check_labels(**{x_name: X}, y=y, weights=weights)
    is_one_column = line or getattr(X, "ndim", None) == 1
    X, y = as_design(x_name, X, line=line), as_responses(y)
    if X.ndim == 0 or y.ndim == 0:
        name, shape = (x_name, "(..., n)" if line else "(..., n, p)") if X.ndim == 0 else ("y", "(..., n)")
        raise ValueError(f"{name} is a single number, but must have the shape {shape}.")
    given = X.shape[:-1] if is_one_column else X.shape
    n = X.shape[-2]
    if y.shape[-1] != n:
        raise ValueError(
            f"{x_name} of shape {given} has {n} rows, but y of shape {y.shape} has {y.shape[-1]}. "
            + _advice(given, n, y.shape, line)
        )
    if n > MAX_ROWS:
        raise ValueError(f"{x_name} has {n} rows in each fit, and the limit is {MAX_ROWS}.")
    if weights is not None:
        weights = per_row("weights", weights, n)
    elif X.ndim == y.ndim + 1 and X.shape[:-2] == y.shape[:-1]:
        return Rows(X, y, None)
    return Rows(*aligned({x_name: (X, 2), "y": (y, 1), "weights": (weights, 1)}))


def as_problem(rows: Rows, ridge: Any) -> Problem:
    """Check the penalty, which broadcasts with the batch."""
    if (ridge := as_penalties(ridge)) is None:
        return Problem(rows)
    *arrays, ridge = aligned({"X": (rows.X, 2), "y": (rows.y, 1), "weights": (rows.weights, 1), "ridge": (ridge, 0)})
    return Problem(Rows(*arrays), ridge)


def as_penalties(ridge: Any, batch: tuple[int, ...] | None = None) -> Any:
    """Check the penalty, and spread it over the batch if there is one. A plain zero is None: no penalty at all."""
    if type(ridge) in (float, int) and ridge == 0:
        return None
    ridge = as_array("ridge", ridge)
    if not is_traced(ridge):
        values = np.ma.filled(np.ma.asarray(ridge, float), np.nan)
        if (bad := values[~((values >= 0) & (values < np.inf))]).size:
            raise ValueError(f"ridge must be finite and 0 or more, not {bad[0]}.")
    if batch is None:
        return ridge
    check_spreads("ridge", ridge.shape, batch)
    with Scope(ridge.dtype, traced=is_traced(ridge)):
        return (np if on_host(ridge) else jnp).broadcast_to(ridge, batch)


def check_spreads(name: str, shape: tuple[int, ...], whole: tuple[int, ...], n: int | None = None) -> None:
    """The shape must broadcast to the whole, and end in n if that is given."""
    spreads = len(shape) <= len(whole) and all(a in (1, b) for a, b in zip(shape[::-1], whole[::-1], strict=False))
    if not spreads or (n is not None and shape[-1:] != (n,)):
        least = "one number" if n is None else f"({n},)"
        raise ValueError(f"{name} has the shape {shape}, but must be {least} or have the shape {whole}.")


def check_columns(X: Any, intercept: bool) -> None:
    if X.shape[-1] == 0 and not intercept:
        raise ValueError(f"X of shape {X.shape} has no columns, and intercept=False leaves nothing to fit.")


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or is_traced(value):
        raise TypeError(f"{name} must be a whole number that is known before any trace, not {value!r}.")
    return operator.index(value)


def per_row(name: str, value: Any, n: int) -> Any:
    """An array with an entry for each row."""
    array = as_array(name, value, series_in_columns=True)
    if array.ndim == 0:
        return (jnp if isinstance(array, jax.Array) else np).broadcast_to(array, (n,))
    if array.shape[-1] != n:
        raise ValueError(f"{name} has the shape {array.shape}, but there are {n} rows. Pass {name} as (..., {n}).")
    return array


def aligned(arrays: dict[str, tuple[Any, int]]) -> list[Any]:
    """Give the arrays equally many batch axes. Each comes with the number of its own, trailing axes."""
    batches = {name: a.shape[: a.ndim - own] for name, (a, own) in arrays.items() if a is not None}
    try:
        ndim = len(np.broadcast_shapes(*batches.values()))
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in batches.items())
        raise ValueError(f"The batch axes do not broadcast: {listed}. Each must be equal, or 1.") from None
    return [None if a is None else a.reshape((1,) * (ndim + own - a.ndim) + a.shape) for a, own in arrays.values()]


def _advice(x_shape: tuple[int, ...], n: int, y_shape: tuple[int, ...], line: bool) -> str:
    if x_shape == y_shape and not line:
        return "For one predictor in each fit, call fit_line(x, y), or fit(x[..., None], y)."
    call = "fit_line(x, {})" if line else "fit(X, {})"
    if len(y_shape) > 1 and y_shape[-2:] == (n, 1):
        return f"y has no column axis: call {call.format('y[..., 0]')}."
    if len(y_shape) > 1 and y_shape[-2] == n:
        return f"The rows of y go last: call {call.format('y.T' if len(y_shape) == 2 else 'y.mT')}."
    return "Pass x and y as (..., n)." if line else "Pass X as (..., n, p) and y as (..., n)."


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def on_host(*arrays: Any) -> bool:
    return all(a is None or isinstance(a, np.ndarray | np.generic | Columns | Unrounded) for a in arrays)


def working_type(*arrays: Any) -> np.dtype:
    """The float type to compute in: the widest among the arrays, where integers count as the widest there is."""
    arrays = tuple(a for a in arrays if a is not None and not getattr(a, "weak_type", False)) or arrays[:1]
    if jax.config.jax_enable_x64 or on_host(*arrays):
        return _promoted(True, *(a.dtype for a in arrays))
    if is_traced(arrays):
        return _FLOAT32
    return max((_promoted(on_host(a), a.dtype) for a in arrays), key=lambda dtype: dtype.itemsize)


def computing_type(rows: tuple, *others: Any) -> np.dtype:
    """The rows' working type, as far as JAX allows it while any of the operands is traced."""
    dtype = working_type(*rows)
    return jax.dtypes.canonicalize_dtype(dtype) if is_traced(rows, others) else dtype


@functools.cache
def _promoted(has_float64: bool, *dtypes: np.dtype) -> np.dtype:
    is_wide = (dtype == np.float64 if jnp.issubdtype(dtype, jnp.floating) else has_float64 for dtype in dtypes)
    return _FLOAT64 if any(is_wide) else _FLOAT32


def with_a_row(rows: Rows, dtype: np.dtype) -> Rows:
    """With one missing row if there are none, which gives the same results."""
    (_, n, p), batch, xp = rows.shape, rows.batch_shape, np if on_host(*rows) else jnp
    return rows if n else Rows(xp.zeros((*batch, 1, p), dtype), xp.full((*batch, 1), np.nan, dtype))


def unboxed(tree: Any) -> Any:
    """With NumPy's numbers in place of its arrays without axes."""
    return jax.tree.map(lambda a: a[()] if isinstance(a, np.ndarray) else a, tree)


def filled(a: Any) -> Any:
    """As a plain host array, with NaN in place of masked entries. Columns stay apart."""
    if isinstance(a, Columns):
        return a
    return a.astype(working_type(a)).filled(np.nan) if np.ma.isMaskedArray(a) else np.asarray(a)


def to_device(tree: Any, put: Callable[[np.ndarray], Any] = jnp.asarray) -> Any:
    """The tree with its host arrays as JAX arrays."""
    return jax.tree.map(lambda array: _to_device(array, put), paired(tree))


def _to_device(array: Any, put: Callable[[np.ndarray], Any]) -> Any:
    if not on_host(array):
        return array
    array = np.asarray(filled(array))
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and narrowed != array.dtype and (array.astype(narrowed) != array).any():
        raise ValueError(
            "An input holds integers beyond 32 bits, which JAX would cut short inside a transformation. "
            "Subtract an offset first, or switch on jax_enable_x64."
        )
    return put(array)


def pickled(tree: Any) -> tuple:
    """For `__reduce__`. JAX's own would bring float64 arrays back as float32."""
    leaves, structure = jax.tree.flatten(tree)
    are_jax = [isinstance(a, jax.Array) and not is_traced(a) for a in leaves]
    return _unpickled, (
        structure,
        [np.asarray(a) if is_jax else a for a, is_jax in zip(leaves, are_jax, strict=True)],
        are_jax,
    )


def _unpickled(structure: Any, leaves: list, are_jax: list[bool]) -> Any:
    with Scope(_FLOAT64):
        return structure.unflatten(jnp.asarray(a) if is_jax else a for a, is_jax in zip(leaves, are_jax, strict=True))


class Scope:
    """Where concrete arrays are computed at once, even during a trace, and float64 stays float64.

    It changes no global setting, and each thread must enter its own.
    """

    def __init__(self, dtype: np.dtype, *, traced: bool = False) -> None:
        self._contexts = [] if traced else [jax.core.eval_context()]
        if dtype == _FLOAT64 and not traced:
            self._contexts.append(jax.enable_x64(True))

    def __enter__(self) -> None:
        for context in self._contexts:
            context.__enter__()

    def __exit__(self, *error: Any) -> None:
        for context in self._contexts[::-1]:
            context.__exit__(*error)
