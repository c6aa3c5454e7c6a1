"""A formula's text as terms, by formulaic's grammar. Arithmetic that this grammar would quietly drop is refused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token

from jaxols.frames.table import require

Term = tuple[Any, ...]  # a product of formulaic's factors; the intercept is the empty one
_DOT = "__formulaic_variables_available__"  # what a dot stands for


def quoted(name: str) -> str:
    """formulaic tells factors apart by their text, so it would take a bare column 1 for the intercept."""
    return f"`{name}`"


def parse(
    text: str, columns: list[str] | None, spare: set[str], columns_of: Callable[[Any], Iterable[str]]
) -> tuple[list[Term], list[Term]]:
    """The left side and the right, with quoted names. columns_of gives the columns that a factor uses."""
    parser = DefaultFormulaParser()
    context: dict[str, Any] = {_DOT: [quoted(name) for name in columns or () if name not in spare]}
    try:
        tokens = [
            token.copy_with_attrs(token=quoted(token.token)) if token.kind is Token.Kind.NAME else token
            for token in parser.get_tokens_from_formula(text, context=context)
        ]
        root = parser.get_ast_from_tokens(tokens, context=context)
        if _sign(root) != "~" or len(_operands(root)) != 2 or any(_sign(node) == "|" for node in _nodes(root)):
            raise ValueError(
                f"The formula {text!r} must have the form 'y ~ x + z', with one ~ and no |. For groups, use by."
            )
        left, right = _operands(root)
        if any(_sign(node) == "-" or getattr(node, "kind", None) is Token.Kind.VALUE for node in _nodes(left)):
            raise _arithmetic(text, "the left side", "I(y - z) or I(y**2)")
        if signs := [sign for sign in map(_sign, _nodes(left)) if sign in ("/", "*", ":")]:
            raise _arithmetic(text, signs[0], "I(y / w)" if signs[0] == "/" else "I(y * w)")
        responses = _terms(left, context)
        taken = spare.union(*(columns_of(factor) for term in responses for factor in term.factors))
        context[_DOT] = [quoted(name) for name in columns or () if name not in taken]
        for node in _nodes(root):
            if columns is not None or not _has_dot(node):
                _check(text, node, right, columns or [], context)
        regressors = _terms(right, context)
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0].replace("``", "`")
        raise ValueError(
            f"The formula {text!r} cannot be read: {cause} Put names with spaces or symbols in `backticks`."
        ) from None
    return _products(responses), _products(regressors)


def _check(text: str, node: Any, right_side: Any, columns: list[str], context: dict[str, Any]) -> None:
    """Every operator must have an effect."""
    sign, operands = _sign(node), _operands(node)
    if sign == "-":
        _check_removal(text, node, right_side, columns, context)
    elif sign in ("**", "^"):
        if not (isinstance(operands[1], Token) and operands[1].token.isdecimal()):
            raise _arithmetic(text, sign, "I(x**0.5)")
        is_idle = operands[1].token != "1" or len(_terms(operands[0], context)) < 2
        if is_idle and _variables(node, context) == _variables(operands[0], context):
            raise _arithmetic(text, sign, "I(x**2) or I((x - z)**2)")
    elif sign in ("*", ":", "/") and not _has_dot(node):
        product = set(_terms(node, context))
        if product in (set(_terms(operand, context)) for operand in operands):
            raise _arithmetic(text, sign, "I(x / z)" if sign == "/" else "I(x * x)")


def _check_removal(text: str, node: Any, right_side: Any, columns: list[str], context: dict[str, Any]) -> None:
    *before, after = _operands(node)
    present = _terms(before[0], context) if before else []
    for term in _terms(after, context):
        if term in present:
            continue
        first, *others = term.factors
        if first.expr == "1" and not others:
            if any(node is outer for outer in _sum(right_side)):  # as in 0 + x - 1, which says it twice
                continue
            raise ValueError(
                f"In the formula {text!r}, 0 or - 1 within brackets leaves the intercept in. "
                "Move it outside them, or write arithmetic as I(x - 1)."
            )
        if before and _has_dot(before[0]) and not others and first.eval_method.value == "lookup":
            require([first.expr[1:-1]], columns)
            continue
        raise ValueError(
            f"In the formula {text!r}, - acts on terms, not on numbers, and there is no term "
            f"{':'.join(factor.expr for factor in term.factors)} to take away. Write arithmetic as I(x - z)."
        )


def _arithmetic(text: str, sign: str, example: str) -> ValueError:
    return ValueError(f"In the formula {text!r}, {sign} acts on terms, not on numbers. Write arithmetic as {example}.")


def _products(terms: list[Any]) -> list[Term]:
    """Main effects come before interactions, as in formulaic."""
    ordered = sorted(terms, key=lambda term: term.degree)
    return [() if [factor.expr for factor in term.factors] == ["1"] else term.factors for term in ordered]


def _terms(node: Any, context: dict[str, Any]) -> list[Any]:
    return list(node.to_terms(context=context))


def _variables(node: Any, context: dict[str, Any]) -> set[frozenset[str]]:
    """The terms, without their constants."""
    terms = _terms(node, context)
    return {frozenset(f.expr for f in term.factors if f.eval_method.value != "literal") for term in terms}


def _sign(node: Any) -> str | None:
    return node.operator.symbol if isinstance(node, ASTNode) else None


def _operands(node: Any) -> list[Any]:
    return list(node.args) if isinstance(node, ASTNode) else []


def _nodes(root: Any) -> list[Any]:
    """Operands before their operators. A long sum is too deep for recursion."""
    nodes = [root]
    for node in nodes:
        nodes.extend(_operands(node))
    return nodes[::-1]


def _sum(node: Any) -> Iterator[Any]:
    """The additions and subtractions that stand outside all brackets."""
    while _sign(node) in ("+", "-"):
        yield node
        node = _operands(node)[0]


def _has_dot(node: Any) -> bool:
    return any(_sign(inner) == "." for inner in _nodes(node))
