"""A formula as its responses, terms and factors, and what each factor needs."""

from __future__ import annotations

import ast
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxols.frames.storage import composed
from jaxols.frames.table import require

_NAME = r"\s*[A-Za-z_][A-Za-z_0-9]*\s*"
_PLAIN = re.compile(rf"{_NAME}(\+{_NAME})*~{_NAME}(\+{_NAME})*")
_QUOTED = re.compile(r"""`([^`]+)`|\bQ\((?:"([^"]+)"|'([^']+)')\)|"[^"]*"|'[^']*'""")
_SHIFTS = ("lag", "lead", "diff")
_ROW_BY_ROW = {
    "I", "C", "log", "log2", "log10", "exp", "exp2", "exp10", "sqrt", "abs", "where", "clip", "round", "nan_to_num",
    "isin", "astype", "Treatment", "Sum", "Helmert", "Diff", "Poly",
}  # fmt: skip
_IN_ORDER = {
    "cumsum", "cumprod", "nancumsum", "nancumprod", "cummax", "cummin", "accumulate", "diff", "ediff1d", "gradient",
    "roll", "convolve", "shift", "rolling", "expanding", "ewm", "pct_change", "ffill", "bfill",
}  # fmt: skip


class Factor(NamedTuple):
    """A column, or a Python expression in columns."""

    name: str
    code: str | None  # in which every column goes by an alias
    columns: Mapping[str, str]  # by alias
    calls: frozenset[str] = frozenset()
    is_row_by_row: bool = True
    looks_ahead: bool = False
    category_of: str | None = None  # the alias, if the whole factor is C(column, ...)
    typed: frozenset[str] = frozenset()  # aliases that stand for a column in its own type, and not as floats
    exact: frozenset[str] = frozenset()  # aliases that keep integers which floats would round
    has_shifts: bool = False  # whether it calls lag, lead or diff
    follows_order: bool = False  # whether it passes from row to row in another way, as np.cumsum does

    @classmethod
    def of_column(cls, name: str) -> Factor:
        return cls(name, None, {name: name})


class Formula(NamedTuple):
    text: str
    responses: tuple[str, ...]
    terms: tuple[tuple[str, ...], ...]  # each a product of factors; without the intercept
    intercept: bool
    factors: Mapping[str, Factor]
    context: Mapping[str, Any]

    @classmethod
    def of(
        cls, text: str, columns: Iterable[str] | None, context: Mapping[str, Any] | None, spare: Iterable[str] = ()
    ) -> Formula:
        """Parse, and check against the columns if they are known. A dot stands for all but the spare ones."""
        if not isinstance(text, str):
            raise TypeError(f"formula must be text such as 'y ~ x', not {type(text).__name__}. The data come second.")
        known, context = None if columns is None else list(map(str, columns)), dict(context or {})
        # The commonest kind is spared the slow import of formulaic.
        if _PLAIN.fullmatch(text) and "Intercept" not in text:
            left, right = (list(dict.fromkeys(map(str.strip, side.split("+")))) for side in text.split("~"))
            factors = {name: Factor.of_column(name) for name in left + right}
            formula = cls(text, tuple(left), tuple((name,) for name in right), True, factors, context)
        else:
            formula = _parsed(text, known, context, set(spare))
        if known is not None:
            require(formula.columns(), known)
        return formula

    @property
    def regressors(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.terms for name in term))

    @property
    def shifted(self) -> list[str]:
        """The factors with lag, lead or diff."""
        return [name for name, factor in self.factors.items() if factor.has_shifts]

    def columns(self, factors: Iterable[str] | None = None) -> list[str]:
        names = self.factors if factors is None else factors
        return list(dict.fromkeys(column for name in names for column in self.factors[name].columns.values()))

    def refuse_looking_ahead(self) -> None:
        for factor in self.factors.values():
            if factor.looks_ahead:
                raise ValueError(
                    f"{factor.name} may learn from later rows, so with a window it would look ahead. "
                    "Leave the transform out, or compute it as a column first."
                )

    def refuse_crossing_entities(self) -> None:
        for factor in self.factors.values():
            if factor.follows_order:
                raise ValueError(
                    f"{factor.name} runs through all rows of a group, so it would pass from one entity to another. "
                    "Write it with lag, lead or diff, or compute it as a column first."
                )


def functions() -> dict[str, Any]:
    """What a formula can call."""
    from formulaic.transforms import TRANSFORMS

    plain = {"sqrt": np.sqrt, "abs": np.abs, "exp10": lambda x: 10.0**x}  # formulaic's exp10 is x**10
    return {name: f for name, f in TRANSFORMS.items() if name not in ("Q", "hashed", "lag")} | plain


def _parsed(text: str, columns: list[str] | None, context: dict[str, Any], spare: set[str]) -> Formula:
    from jaxols.frames import terms

    left, right = terms.parse(text, columns, spare, lambda f: _factor(f, columns, context).columns.values())
    factors = {f.expr: _factor(f, columns, context) for term in left + right for f in term}
    is_unknown = columns is None and "." in text
    if not left or any(len(term) != 1 for term in left) or not (right or is_unknown):
        raise ValueError(f"The formula {text!r} needs responses joined by + on its left, and a term on its right.")
    products, intercept = [[f.expr for f in term] for term in right if term], () in right
    for key in _ambiguous(factors, products, intercept):
        factors[key] = Factor(key, "_column0", {"_column0": factors[key].name})
    responses = tuple(factors[term[0].expr].name for term in left)
    named = tuple(tuple(factors[key].name for key in product) for product in products)
    return Formula(text, responses, named, intercept, {factor.name: factor for factor in factors.values()}, context)


def _ambiguous(factors: dict[str, Factor], products: list[list[str]], intercept: bool) -> list[str]:
    """The columns that keep their backticks, since their bare name would be that of another term."""
    regressors = {factors[key].name for product in products for key in product}
    taken = {factor.name for factor in factors.values() if factor.code is not None}
    taken |= {":".join(factors[key].name for key in product) for product in products if len(product) > 1}
    taken |= regressors & ({"Intercept", "1"} if intercept else {"1"})

    def is_a_level(name: str) -> bool:
        return any(name[:i] in regressors for i, character in enumerate(name) if character == "[")

    return [key for key, f in factors.items() if f.code is None and (f.name in taken or is_a_level(f.name))]


def _factor(factor: Any, columns: list[str] | None, context: dict[str, Any]) -> Factor:
    if factor.eval_method.value == "lookup":
        return Factor.of_column(factor.expr[1:-1])  # without its backticks
    if factor.eval_method.value == "literal":
        raise ValueError(f"The formula has the bare constant {factor.expr}. Write arithmetic as I(2 * x).")
    aliases: dict[str, str] = {}

    def alias(match: re.Match) -> str:
        name = match[1] or match[2] or match[3]
        if name is None:
            return match[0]
        aliases[f"_column{len(aliases)}"] = name
        return f"_column{len(aliases) - 1}"

    code = _QUOTED.sub(alias, factor.expr)
    root = ast.parse(code, mode="eval").body
    nodes = list(ast.walk(root))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    heads = {id(call.func) for call in calls} | {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    shifts = {id(call.func) for call in calls if is_shift(call, context)}
    provided = {*functions(), *context, "float", "int"}
    spelt = {unicodedata.normalize("NFKC", column): column for column in columns or ()}  # as Python reads names
    for node in nodes:
        if isinstance(node, ast.Constant):
            node.value = composed(node.value)
        if isinstance(node, ast.Call):
            _refuse_an_output(node, context)
        if isinstance(node, ast.Name) and node.id not in aliases and id(node) not in shifts:
            if any(call.func is node for call in calls) and node.id not in provided:
                raise ValueError(
                    f"The formula calls {node.id}, which is not known. Pass context={{{node.id!r}: {node.id}}}."
                )
            if node.id not in provided or (node.id in spelt and id(node) not in heads):
                aliases[node.id] = node.id if node.id in (columns or ()) else spelt.get(node.id, node.id)

    across_rows = [call for call in calls if not is_row_by_row(call.func, context)]
    has_index = any(isinstance(node, ast.Subscript | ast.MatMult) for node in nodes)
    is_category = isinstance(root, ast.Call) and last_name(root.func) == "C" and root.args
    first = root.args[0] if is_category else None  # type: ignore[attr-defined]
    category_of = first.id if isinstance(first, ast.Name) and first.id in aliases else None

    def marked(prefix: str, operands: Iterable[ast.expr]) -> frozenset[str]:
        """Gives the columns among the operands a second alias."""
        names = [node for node in operands if isinstance(node, ast.Name) and node.id in aliases]
        for node in names:
            aliases[prefix + node.id] = aliases[node.id]
            node.id = prefix + node.id
        return frozenset(node.id for node in names)

    typed = marked("_typed_", (operand for node in nodes for operand in _typed_operands(node, context)))
    inner = nodes[1:] if category_of else nodes
    exact = marked("_exact_", (operand for node in inner for operand in _exact_operands(node)))
    return Factor(
        factor.expr,
        ast.unparse(root),
        aliases,
        frozenset(last_name(call.func) for call in calls),
        is_row_by_row=not looks_across_rows(root, context),
        looks_ahead=has_index or not all(_looks_back(call, context) for call in across_rows),
        category_of=category_of,
        typed=typed,
        exact=exact,
        has_shifts=bool(shifts),
        follows_order=any(last_name(call.func) in _IN_ORDER and id(call.func) not in shifts for call in across_rows),
    )


def _typed_operands(node: ast.AST, context: dict[str, Any]) -> list[ast.expr]:
    """Those that must keep their type, as in t.dt.month, t > "2024" and ~flag. Arithmetic gets floats."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.Attribute(attr="dt" | "astype" | "isin"):
            return [node.value]
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr() | ast.BitXor()):
            return [node.left, node.right]
        case ast.UnaryOp(op=ast.Invert()):
            return [node.operand]
        case ast.Call() if last_name(node.func) in ("isin", *context):
            return node.args
    return []


def _exact_operands(node: ast.AST) -> list[ast.expr]:
    """Those of t - t.min() or id % 10, whose result may be far smaller than they are, and of C(id)."""
    match node:
        case ast.Call(func=ast.Name(id="C")):
            return node.args[:1]
        case ast.BinOp(op=ast.Sub() | ast.Mod() | ast.FloorDiv()):
            sides = [node.left, node.right]
            return [side.value if isinstance(side, ast.Subscript) else side for side in sides]
        case ast.Call(func=ast.Attribute(value=owner, attr="min" | "max")):
            return node.args[:1] if last_name(owner) == "np" else [owner]
    return []


def _refuse_an_output(call: ast.Call, context: dict[str, Any]) -> None:
    """NumPy takes the third argument of np.maximum(a, b, c) for the place to write to."""
    name, is_numpy = last_name(call.func), last_name(getattr(call.func, "value", call.func)) == "np"
    function = getattr(np, name, None) if is_numpy else (functions() | context).get(getattr(call.func, "id", ""))
    if isinstance(function, np.ufunc) and len(call.args) > function.nin:
        remedy = "It takes one." if function.nin == 1 else f"It takes two: nest it, as in {name}({name}(a, b), c)."
        raise ValueError(f"The formula calls {name} with {len(call.args)} arguments. {remedy}")


def last_name(function: ast.expr) -> str:
    return getattr(function, "id", None) or getattr(function, "attr", "")


def is_row_by_row(function: ast.expr, context: Mapping[str, Any]) -> bool:
    name, owner = last_name(function), last_name(function.value) if isinstance(function, ast.Attribute) else None
    if owner == "contr":
        return True
    found = getattr(np, name, None) if owner == "np" else context.get(name)
    return (isinstance(found, np.ufunc) and found.signature is None) or (name in _ROW_BY_ROW and name not in context)


def looks_across_rows(root: ast.expr, context: Mapping[str, Any]) -> bool:
    return any(
        isinstance(node, ast.Subscript | ast.MatMult)
        or (isinstance(node, ast.Call) and not is_row_by_row(node.func, context))
        for node in ast.walk(root)
    )


def is_shift(call: ast.Call, context: Mapping[str, Any]) -> bool:
    return isinstance(call.func, ast.Name) and call.func.id in _SHIFTS and call.func.id not in context


def _looks_back(call: ast.Call, context: Mapping[str, Any]) -> bool:
    """lag(x) and diff(x, 2) do; a negative lag is no plain constant."""
    steps, name = [*call.args[1:], *(keyword.value for keyword in call.keywords)], last_name(call.func)
    is_backwards = name == "lag" or (name == "diff" and is_shift(call, context))
    return is_backwards and all(isinstance(step, ast.Constant) for step in steps)
