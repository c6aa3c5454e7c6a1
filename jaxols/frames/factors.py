"""The values of a formula's factors on a table. Transforms that learn from the data learn in each group."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxols.arrays import inputs
from jaxols.frames import formula
from jaxols.frames.formula import Factor
from jaxols.frames.table import Table


class Category(NamedTuple):
    ids: Int[np.ndarray, " n"]  # -1 where there is no level
    levels: list
    options: Mapping[str, Any] = {}  # of formulaic's C

    def on(self, levels: list) -> Category:
        """With other levels, where any value that is not among them is missing."""
        position = {level: i for i, level in enumerate(levels)}
        return Category(
            np.array([*(position.get(level, -1) for level in self.levels), -1])[self.ids], levels, self.options
        )


Value = np.ndarray | dict[Any, np.ndarray] | Category  # a column, several named ones, or a category
States = dict[tuple[int, int], dict[int, dict]]  # what a factor has learnt: for each part and group, for each call
GroupRows = Callable[[], Iterable[tuple[int, np.ndarray]]]  # each group's number and rows


class Operand(NamedTuple):
    value: Value
    rest: np.ndarray | None  # what rounding took from times and long integers


Shift = Callable[[Hashable, str, int, Operand], Operand]  # (a key for the call, lag or lead or diff, k, its operand)


# What to write instead, by a phrase of NumPy's error.
_HINTS = {
    "truth value of an array": "To combine conditions row by row, use & and |, as in (x > 0) & (x < 1).",
    "no attribute 'shift'": "Write lag(x) or lead(x).",
    "no attribute 'diff'": "Write diff(x).",
}


def missing(value: Value) -> Bool[np.ndarray, " n"]:
    if isinstance(value, Category):
        return value.ids < 0
    return np.any([a != a for a in value.values()], 0) if isinstance(value, dict) else value != value


def evaluate(
    factor: Factor, table: Table, context: Mapping[str, Any], groups: GroupRows, states: States, shift: Shift | None
) -> Value:
    """A group that has no state yet learns one."""
    if factor.code is None:
        return _text(table, factor.name) if table.is_text(factor.name) else table.numbers(factor.name)
    from jaxols.frames import expression  # which imports pandas

    gaps = {name: table.missing(name) for name in dict.fromkeys(factor.columns.values())}
    whole = {*factor.typed, factor.category_of}  # which lose no digits
    columns = {
        alias: expression.Masked(
            _operand(table, factor, alias), gaps[name], None if alias in whole else table.rest(name)
        )
        for alias, name in factor.columns.items()
    }
    names = formula.functions() | {"C": _category} | dict(context)
    learners = {
        name: f for name, f in names.items() if name in factor.calls and hasattr(f, "__is_stateful_transform__")
    }

    def run(steps: Any, own: Mapping[str, Any], state: dict[int, dict]) -> Any:
        calls = itertools.count()
        learning = {name: _learning(f, lambda: state.setdefault(next(calls), {})) for name, f in learners.items()}
        with np.errstate(all="ignore"):
            found = expression.compute(steps, own, names | learning | {alias: a.value for alias, a in own.items()})
        return _without(found.value, found.absent) if isinstance(found.value, Category) else found.filled()

    parts = itertools.count()
    moved: dict[str, Value] = {}

    def value_of(node: ast.expr) -> Value:
        node, part = Shifted().visit(node), next(parts)
        if isinstance(node, ast.Name) and node.id in moved:
            return moved[node.id]
        if isinstance(node, ast.Name) and node.id in factor.columns and table.is_text(factor.columns[node.id]):
            return _text(table, factor.columns[node.id])
        is_by_group = formula.looks_across_rows(node, context)
        own = functools.partial(run, expression.plan(node, columns, context))
        if not is_by_group:
            return _as_value(own(columns, {}), len(table))
        each = ((rows, states.setdefault((part, group), {})) for group, rows in groups())
        return _as_value(_by_group(own, columns, each, len(table)), len(table))

    class Shifted(ast.NodeTransformer):
        """Makes a column of each lag, lead and diff, since they act before the groups are split."""

        def visit_Call(self, call: ast.Call) -> Any:
            if shift is None or not formula.is_shift(call, context):
                return self.generic_visit(call)
            operand, k = _shift_arguments(call, names)
            value, alias = value_of(operand), f"_shifted{next(parts)}"
            rest = columns[operand.id].rest if isinstance(operand, ast.Name) and operand.id in columns else None
            value, rest = shift((factor.name, alias), formula.last_name(call.func), k, Operand(value, rest))
            moved[alias] = value
            if not isinstance(value, dict):
                columns[alias] = expression.Masked(_as_operand(value, rest), missing(value), rest)
            return ast.copy_location(ast.Name(alias, ast.Load()), call)

    try:
        value = value_of(ast.parse(factor.code, mode="eval").body)
    except Exception as error:
        hint = next((f". {hint}" for sign, hint in _HINTS.items() if sign in str(error)), "")
        raise ValueError(f"{factor.name} cannot be computed: {error}{hint}") from error
    if factor.has_shifts or factor.calls & expression.HANDLE_MISSING or not columns or isinstance(value, dict):
        return value
    # A row needs each column that the transform names, even in a branch that it does not take.
    return _without(value, np.any(list(gaps.values()), 0))


def _shift_arguments(call: ast.Call, names: dict[str, Any]) -> tuple[ast.expr, int]:
    steps = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    if not call.args or len(steps) > 1 or any(keyword.arg != "k" for keyword in call.keywords):
        raise TypeError(f"write {formula.last_name(call.func)}(x), or {formula.last_name(call.func)}(x, k).")
    k = eval(ast.unparse(steps[0]), dict(names)) if steps else 1  # the formula is the caller's own code
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be a whole number of periods, not {k!r}.")
    return call.args[0], int(k)


def _as_operand(value: np.ndarray | Category, rest: np.ndarray | None) -> Any:
    """Long integers become integers again, since as floats ids would merge. No count of days is so large."""
    import pandas as pd

    if isinstance(value, Category):
        return pd.Categorical.from_codes(value.ids, value.levels, ordered=True)
    if rest is None or not (abs(value) >= 2**53).any():
        return value
    dtype = np.uint64 if (value >= 2**63).any() else np.int64
    return np.nan_to_num(value).astype(dtype) + rest.astype(np.int64).astype(dtype)


def _without(value: np.ndarray | Category, absent: np.ndarray) -> np.ndarray | Category:
    if isinstance(value, Category):
        return value._replace(ids=np.where(absent, -1, value.ids))
    return np.where(absent, np.nan, value)


def _text(table: Table, name: str) -> Category:
    """A column of text as a category, unless it seems meant as numbers."""
    ids, levels = table.categories(name)
    words = [i for i, level in enumerate(levels) if not _is_number(level)]
    if 0 < 2 * len(words) <= len(levels) > 2 and not table.is_declared_category(name):
        raise ValueError(
            f"The column {name!r} holds numbers as text, but row {np.isin(ids, words).argmax()} has "
            f"{levels[ids[np.isin(ids, words).argmax()]]!r}. Convert it to numbers, or write C({name}) for a category."
        )
    return Category(ids, levels)


def _is_number(text: Any) -> bool:
    try:
        float(text)
    except (TypeError, ValueError):
        return False
    return True


def _operand(table: Table, factor: Factor, alias: str) -> Any:
    name = factor.columns[alias]
    if alias == factor.category_of:
        return Category(*table.categories(name))
    if alias in factor.typed or table.is_text(name):
        return table.in_own_type(name)
    numbers = table.numbers(name).astype(float, copy=False)
    is_rounded = alias in factor.exact and table.frame[name].dtype.is_integer() and (abs(numbers) >= 2**53).any()
    return table.in_own_type(name) if is_rounded else numbers


def _category(data: Any, contrasts: Any = None, *, levels: Any = None, **options: Any) -> Category:
    import pandas as pd

    if not isinstance(data, Category):
        data = pd.Categorical(data)
        data = Category(data.codes, data.categories.tolist())
    # Whole numbers have one name, whether or not a missing value has made floats of them.
    whole = [int(level) if isinstance(level, float) and level.is_integer() else level for level in data.levels]
    category = Category(data.ids, whole, {"contrasts": contrasts, "levels": levels, **options})
    return category if levels is None else category.on(list(levels))


def _learning(transform: Callable, next_state: Callable[[], dict]) -> Callable:
    """The transform, applied to the finite values alone."""

    def apply(x: Any, *arguments: Any, **options: Any) -> Any:
        if hasattr(x, "rest"):
            x = _from_origin(np.asarray(x.filled(), float), x.rest, next_state())
        x = np.asarray(x, float)
        finite = np.isfinite(x)
        value = _unwrapped(transform(x[finite], *arguments, _state=next_state(), **options))

        def spread(a: np.ndarray) -> np.ndarray:
            whole = x.copy()
            whole[finite] = a
            return whole

        return {key: spread(a) for key, a in value.items()} if isinstance(value, dict) else spread(value)

    return apply


def _from_origin(x: np.ndarray, rest: np.ndarray | None, state: dict) -> np.ndarray:
    """Counted from one of them, times and long integers have room for their last digits."""
    if "origin" not in state:
        state["origin"] = 0.0 if rest is None else next(iter(x[np.isfinite(x)]), 0.0)
    return x - state["origin"] + (0.0 if rest is None else rest)


def _by_group(run: Callable, columns: dict[str, Any], groups: Iterable[tuple[np.ndarray, dict]], n: int) -> Any:
    """A group that is too small for the transform gets missing values."""
    whole: dict[Any, np.ndarray] = {}
    failure, options = None, None
    for rows, state in groups:
        try:
            value = _unwrapped(run({alias: a.rows(rows) for alias, a in columns.items()}, state))
        except (ValueError, IndexError, np.linalg.LinAlgError) as error:
            failure = error
            continue
        if isinstance(value, Category):
            value, options = np.array([*value.levels, None], object)[value.ids], value.options
        for key, part in (value if isinstance(value, dict) else {None: value}).items():
            if key not in whole:
                whole[key] = np.full(n, np.nan, float if np.asarray(part).dtype.kind in "fiub" else object)
            whole[key][rows] = part
    if failure and not whole:
        raise failure
    return _category(whole[None], **options) if options else whole.get(None, whole or np.full(n, np.nan))


def _unwrapped(value: Any) -> Any:
    """Without formulaic's wrapper, and with several columns as a dict."""
    names = getattr(getattr(value, "__formulaic_metadata__", None), "column_names", None)
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return dict(zip(names or range(value.shape[1]), value.T, strict=True))
    return value


def _as_value(value: Any, n: int) -> Value:
    value = _unwrapped(value)
    if isinstance(value, Category | dict):
        return value
    array = np.asarray(value)
    array = inputs.as_array("the result", array) if array.dtype.kind in "mM" else array
    return np.broadcast_to(array, n).astype(float, copy=False) if array.dtype.kind in "fiub" else _category(value)
