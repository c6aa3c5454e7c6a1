"""Computes a transform one operation at a time, so that what is missing stays missing.

NumPy would turn NaN > 0 into False, and let one NaN spoil a median. Here each value carries a mask instead.
"""

from __future__ import annotations

import ast
import contextlib
import datetime
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxols.frames import formula
from jaxols.frames.storage import composed

# These say themselves what becomes of a missing value.
HANDLE_MISSING = {
    "isnan", "isnat", "isfinite", "isna", "notna", "isnull", "notnull", "nan_to_num", "fillna", "fmax", "fmin", "lag",
}  # fmt: skip
_LOCATIONS = {"mean", "average", "median", "quantile", "percentile", "min", "max", "amin", "amax"}
_STATISTICS = _LOCATIONS | {
    "std", "var", "ptp", "sum", "prod", "any", "all", "count_nonzero", "cov", "corrcoef", "polyfit", "dot", "norm",
    "histogram_bin_edges",
}  # fmt: skip
# Transforms that do not depend on the origin of their input, if they have at most so many arguments.
_ANY_ORIGIN = {"center": 1, "scale": 1, "standardize": 1, "poly": 2}
_SIGNS = {"add": ast.Add(), "subtract": ast.Sub(), "multiply": ast.Mult(), "power": ast.Pow(), "square": ast.Pow()}
_OPAQUE = ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp | ast.JoinedStr | ast.Dict
_Array = np.ndarray | pd.Series | pd.Categorical
_GROUPING = ast.List | ast.Tuple | ast.Slice | ast.Starred | ast.keyword


class Masked(NamedTuple):
    """A value, and where it is missing. What the value holds there means nothing."""

    value: Any
    absent: Any = np.False_
    rest: Any = None  # what rounding took from times and long integers

    def rows(self, rows: np.ndarray) -> Masked:
        return Masked(self.value[rows], self.absent[rows], None if self.rest is None else self.rest[rows])

    def filled(self) -> Any:
        """With NaN, NaT or None where it is missing, which makes floats of integers and booleans."""
        value = self.value
        if not isinstance(value, np.ndarray | np.generic | pd.Series) or not self.absent.any():
            return value
        if isinstance(value, pd.Series):
            return (value.astype(float) if value.dtype.kind in "biu" else value).mask(self.absent)
        if value.dtype.kind in "mM":
            return np.where(self.absent, np.array("NaT", value.dtype), value)
        return np.where(self.absent, np.nan if value.dtype.kind in "biuf" else np.array(None), value)


Operation = Callable[[Sequence[Any]], Any]
Rule = Callable[[Operation, list[Masked]], Masked]


class Step(NamedTuple):
    """One operation, whose code finds its operands' values in the list _operands."""

    code: CodeType
    rule: Rule
    operands: list[Step | str]  # or the alias of a column


def plan(node: ast.expr, aliases: Container[str], context: Mapping[str, Any]) -> Step | str:
    if isinstance(node, ast.Name) and node.id in aliases:
        return node.id
    operands: list[Step | str] = []

    def varies(part: ast.AST) -> bool:
        return any(isinstance(n, ast.BitXor) or (isinstance(n, ast.Name) and n.id in aliases) for n in ast.walk(part))

    class Lift(ast.NodeTransformer):
        def visit(self, part: ast.AST) -> Any:
            if isinstance(node, ast.Call) and part is node.func:  # the owner of a method is an operand
                return self.generic_visit(part) if varies(part) else part
            if isinstance(part, _GROUPING) or not isinstance(part, ast.expr):
                return self.generic_visit(part)
            operands.append(plan(part, aliases, context))
            return ast.parse(f"_operands[{len(operands) - 1}]", mode="eval").body

    rule: Rule = _constant
    if varies(node) and not isinstance(node, _OPAQUE):
        rule = _rule(node, context)
        Lift().generic_visit(node)
    return Step(compile(ast.Expression(node), "<formula>", "eval"), rule, operands)


def compute(step: Step | str, columns: Mapping[str, Masked], names: dict[str, Any]) -> Masked:
    if isinstance(step, str):
        return columns[step]

    def operation(values: Sequence[Any]) -> Any:
        return eval(step.code, names, {"_operands": values})  # the formula is the caller's own code; data never are

    return step.rule(operation, [compute(operand, columns, names) for operand in step.operands])


def _rule(node: ast.expr, context: Mapping[str, Any]) -> Rule:
    match node:
        case ast.Call():
            return _rule_of_call(node, context)
        case ast.Subscript():
            return _indexed
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
            return functools.partial(_logical, isinstance(node.op, ast.BitOr))
        case ast.BinOp(op=ast.BitXor()):
            return _exclusive_or
        case ast.UnaryOp(op=ast.Invert()):
            return _negation
        case ast.BinOp(op=ast.MatMult()):
            return _statistic
        case ast.BinOp() | ast.UnaryOp():
            return functools.partial(_arithmetic, node.op)
    return _row_by_row


def _rule_of_call(call: ast.Call, context: Mapping[str, Any]) -> Rule:
    name, owner = formula.last_name(call.func), formula.last_name(getattr(call.func, "value", call.func))
    first = call.args[0] if call.args else None
    if name in HANDLE_MISSING:
        return _on_filled
    if owner == "np" and name in ("where", "select", "choose"):
        return functools.partial(_choice, len(first.elts) if isinstance(first, ast.List | ast.Tuple) else 1)
    if owner == "np" and name in ("logical_and", "logical_or"):
        return functools.partial(_three_valued, name == "logical_or")
    if owner == "np" and name in _SIGNS:
        return functools.partial(_arithmetic, _SIGNS[name])
    is_plain = all(keyword.arg in ("degree", "ddof", "q", "weights") for keyword in call.keywords)
    if is_plain and owner == name and name not in context and len(call.args) <= _ANY_ORIGIN.get(name, -1):
        return _from_any_origin
    inner = first or getattr(call.func, "value", None)
    is_rank = name == "argsort" and isinstance(inner, ast.Call) and formula.last_name(inner.func) == name
    if is_rank or formula.is_row_by_row(call.func, context):  # the inner argsort has put the gaps last
        return _row_by_row
    if owner in context and context[owner] is not np:
        return _own_function
    is_of_several = owner == "np" and isinstance(first, ast.List | ast.Tuple)  # as in np.max([x, z], axis=0)
    if is_of_several or name not in _STATISTICS:
        return _across_rows
    return _location if is_plain and name in _LOCATIONS else _statistic


def _constant(operation: Operation, operands: list[Masked]) -> Masked:
    """Labels and times of day from the context take the form that the columns' have."""
    value = operation([])
    if isinstance(value, datetime.time):
        return Masked(datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min)
    if type(value) in (list, tuple, set):
        return Masked(type(value)(map(composed, value)))
    return _masked(value) if getattr(value, "ndim", 0) == 1 else Masked(composed(value))


def _row_by_row(operation: Operation, operands: list[Masked]) -> Masked:
    return _masked(operation([operand.value for operand in operands]), operands)


def _arithmetic(sign: ast.AST, operation: Operation, operands: list[Masked]) -> Masked:
    """In NumPy, True + True is True and integers wrap round. Floats would round times in nanoseconds."""
    values = [operand.value for operand in operands]
    kinds = set(map(_kind, values))
    if isinstance(sign, ast.Sub) and "f" in kinds and any(operand.rest is not None for operand in operands):
        rests = [0.0 if operand.rest is None else operand.rest for operand in operands]
        return _masked(operation(values) + operation(rests), operands)
    if not kinds & {"b", "i", "u"} or (isinstance(sign, ast.Mult) and kinds == {"b"}):
        return _masked(operation(values), operands)
    rounded = operation([value * 1.0 if _kind(value) in "biu" else value for value in values])
    result = _masked(rounded, operands)
    fits = np.all(result.absent | np.asarray(abs(rounded) < 2.0**62))
    if not (kinds <= {"i", "u"} and fits):
        return result
    if isinstance(sign, ast.FloorDiv | ast.Mod):
        return result._replace(value=operation(values))
    if not isinstance(sign, ast.Add | ast.Sub | ast.Mult | ast.USub):
        return result
    exact = operation(list(map(_int64, values)))  # wrapping round is harmless where the result fits
    is_large = any(np.any(abs(value) >= 2**53) for value in values)  # then a later sum might not fit
    return result._replace(value=exact * 1.0 if is_large else exact)


def _int64(value: Any) -> Any:
    if isinstance(value, pd.Series):
        return value.fillna(0).astype(np.int64)
    return value.astype(np.int64) if hasattr(value, "dtype") else np.int64((value + 2**63) % 2**64 - 2**63)


def _logical(decisive: bool, operation: Operation, operands: list[Masked]) -> Masked:
    kinds = {_kind(operand.value) for operand in operands}
    if kinds & {"b", "f"} and all(map(_is_flag, operands)):  # a missing value makes floats of booleans
        operands = [operand._replace(value=operand.value == 1) for operand in operands]
    elif "b" in kinds and len(kinds) > 1:
        raise TypeError("& and | bind more tightly than comparisons. Write them as in flag & (x > 0).")
    return _three_valued(decisive, operation, operands)


def _three_valued(decisive: bool, operation: Operation, operands: list[Masked]) -> Masked:
    """False & missing is False, and True | missing is True."""
    value, absent, _ = _row_by_row(operation, operands)
    if _kind(value) == "b":
        for operand in operands:
            absent = absent & (operand.absent | (np.asarray(operand.value, bool) != decisive))
    return Masked(value, absent)


def _exclusive_or(operation: Operation, operands: list[Masked]) -> Masked:
    if any(_kind(operand.value) != "b" for operand in operands):
        raise TypeError("^ is Python's exclusive or. Write a power with **, as in I(x**2).")
    return _row_by_row(operation, operands)


def _negation(operation: Operation, operands: list[Masked]) -> Masked:
    """Python's ~1 is -2."""
    if not _is_flag(operands[0]):
        raise TypeError("~ needs booleans, or 0 and 1. Write a comparison, as in I(x == 0).")
    return _masked(operands[0].value == 0, operands)


def _choice(conditions: int, operation: Operation, operands: list[Masked]) -> Masked:
    """A branch matters only where it is taken, as in np.where(x > 0, log(x), 0)."""
    tests, branches = operands[:conditions], operands[conditions:]
    return _masked(operation([test.value for test in tests] + [branch.filled() for branch in branches]), tests)


def _indexed(operation: Operation, operands: list[Masked]) -> Masked:
    """A condition that is missing selects nothing."""
    whole, *indices = operands
    values = [index.value & ~index.absent if _kind(index.value) == "b" else index.value for index in indices]
    found = _masked(operation([whole.filled(), *values]), [index for index in indices if _kind(index.value) in "iu"])
    return found if whole.rest is None else found._replace(rest=operation([whole.rest, *values]))


def _on_filled(operation: Operation, operands: list[Masked]) -> Masked:
    return _masked(operation([operand.filled() for operand in operands]))


def _from_any_origin(operation: Operation, operands: list[Masked]) -> Masked:
    """The transform gets the input with its rest. See `factors._learning`."""
    return _masked(operation([operands[0], *(operand.value for operand in operands[1:])]))


def _location(operation: Operation, operands: list[Masked]) -> Masked:
    """A statistic that moves with its input, as the least value or the mean does."""
    found, (first, *others) = _statistic(operation, operands), operands
    if first.rest is None or _kind(found.value) != "f" or found.absent.ndim or found.absent:
        return found
    offsets = Masked((first.value - found.value) + first.rest, first.absent)
    return found._replace(rest=_statistic(operation, [offsets, *others]).value)


def _across_rows(operation: Operation, operands: list[Masked]) -> Masked:
    """A shift moves its input's NaN to other rows. Where they vanish, as in np.digitize, they are put back."""
    result = _on_filled(operation, operands)
    marked = _masked(result.value, [operand for operand in operands if operand.absent.ndim])
    most = max((np.count_nonzero(operand.absent) for operand in operands), default=0)
    return marked if np.count_nonzero(result.absent) < most or not result.absent.ndim else result


def _statistic(operation: Operation, operands: list[Masked]) -> Masked:
    """Of the rows where its input is finite."""
    shape = operands[0].absent.shape
    if len(shape) != 1 or not isinstance(operands[0].value, _Array):
        return _across_rows(operation, operands)
    columns = [operand for operand in operands if operand.absent.shape == shape]
    gaps = [column.absent | (_kind(column.value) == "f" and np.asarray(np.isinf(column.value))) for column in columns]
    known = ~functools.reduce(np.logical_or, gaps)
    return _masked(operation(_on_rows(operands, shape, known)) if known.any() else np.float64("nan"))


def _own_function(operation: Operation, operands: list[Masked]) -> Masked:
    """The caller's function sees NaN, as a shift must. Where that spoils a statistic in it, it sees complete rows.

    A spoilt statistic shows as an answer that changes without the incomplete rows, but not with the rows' order.
    """
    whole = _across_rows(operation, operands)
    masks = [operand.absent for operand in operands if operand.absent.ndim == 1 and operand.absent.any()]
    if not masks or any(mask.shape != masks[0].shape for mask in masks):
        return whole
    shape, rows = masks[0].shape, np.flatnonzero(~np.any(masks, 0))
    shuffle = np.roll(np.r_[0 : len(rows) : 2, 1 : len(rows) : 2], 1)
    is_per_row = whole.absent.shape == shape
    with contextlib.suppress(Exception):  # it may need all rows
        alone = np.asarray(operation(_on_rows(operands, shape, rows)))
        if is_per_row:
            known = ~whole.absent[rows]
            if known.any() and _agree(np.asarray(whole.value)[rows][known], alone[known]):
                return whole
        shuffled = np.asarray(operation(_on_rows(operands, shape, rows[shuffle])))
        if _agree(shuffled, alone[shuffle] if is_per_row else alone):
            if not is_per_row:
                return _masked(alone[()])
            spread = np.zeros(shape, alone.dtype)
            spread[rows] = alone
            return _masked(spread, operands)
    return whole


def _on_rows(operands: list[Masked], shape: tuple[int, ...], rows: np.ndarray) -> list[Any]:
    def cut(value: Any) -> Any:
        return value.iloc[rows] if isinstance(value, pd.Series) else value[rows]

    return [cut(operand.value) if operand.absent.shape == shape else operand.value for operand in operands]


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    return np.allclose(a, b, rtol=0, atol=1e-9 * np.max(abs(a), initial=0, where=np.isfinite(a)), equal_nan=True)


def _masked(value: Any, sources: Sequence[Masked] = ()) -> Masked:
    """Missing where it is NaN, and where one of the sources is missing."""
    if isinstance(value, _Array | np.generic | float):
        absent = np.asarray(pd.isna(value))
        masks = [source.absent for source in sources if source.absent.shape in ((), absent.shape)]
        return Masked(value, functools.reduce(np.logical_or, masks, absent))
    if isinstance(value, int | dict) or type(value) is tuple:
        return Masked(value)
    return Masked(value, functools.reduce(np.logical_or, [source.absent for source in sources], np.False_))  # as t.dt


def _kind(value: Any) -> str:
    """As NumPy's dtype.kind."""
    return value.dtype.kind if hasattr(value, "dtype") else {bool: "b", int: "i", float: "f"}.get(type(value), "O")


def _is_flag(operand: Masked) -> bool:
    value = operand.value
    return _kind(value) == "b" or bool(np.all((value == 0) | (value == 1) | operand.absent))
