"""Turns a JAX function of single numbers into plain Python.

For one small fit, handing the work to XLA's threads takes longer than the work, and each new length would be
compiled anew. This runs the same traced arithmetic without either.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

_EXPRESSIONS = {
    "abs": "abs({0})", "add": "{0} + {1}", "and": "{0} & {1}", "div": "{0} / {1}", "eq": "{0} == {1}",
    "ge": "{0} >= {1}", "gt": "{0} > {1}", "integer_pow": "{0} ** {y}", "le": "{0} <= {1}", "lt": "{0} < {1}",
    "max": "{1} if {0} < {1} else {0}", "min": "{1} if {0} > {1} else {0}", "mul": "{0} * {1}", "ne": "{0} != {1}",
    "neg": "-{0}", "not": "not {0}", "or": "{0} | {1}", "select_n": "{2} if {0} else {1}", "sqrt": "sqrt({0})",
    "shift_right_arithmetic": "{0} >> {1}", "square": "{0} * {0}", "sub": "{0} - {1}",
    "bitcast_convert_type": "as_integer(as_bytes({0}))[0]",
}  # fmt: skip
_COPIES = ("broadcast_in_dim", "convert_element_type", "optimization_barrier")
_NAMES = {
    "sqrt": math.sqrt, "nan": math.nan, "inf": math.inf,
    "as_bytes": struct.Struct("d").pack, "as_integer": struct.Struct("q").unpack,
}  # fmt: skip


def in_python(function: Callable[..., Sequence], *types: type) -> Callable[..., tuple]:
    """function, for Python numbers of these NumPy types. Where JAX would give inf or NaN, it may raise instead."""
    traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), dtype) for dtype in types))
    arguments = [f"a{i}" for i in range(len(types))]
    values: dict[str, tuple[str, list[str]]] = {}
    results = _translate(traced.jaxpr, [*map(_literal, traced.consts), *arguments], values)
    needed, lines = set(results), []
    for expression, (name, operands) in reversed(values.items()):
        if name in needed:
            needed.update(operands)
            lines.append(f"    {name} = {expression}\n")
    namespace: dict[str, Any] = dict(_NAMES)
    exec(f"def run({', '.join(arguments)}):\n{''.join(reversed(lines))}    return ({', '.join(results)},)", namespace)
    return namespace["run"]


def _translate(jaxpr: Jaxpr, arguments: list[str], values: dict[str, tuple[str, list[str]]]) -> list[str]:
    """Add each new expression to values, with its name and operands, and return the names of the results."""
    names = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(atom: Any) -> str:
        return _literal(atom.val) if isinstance(atom, Literal) else names[atom]

    for equation in jaxpr.eqns:
        operands, operation = list(map(read, equation.invars)), equation.primitive.name
        if "jaxpr" in equation.params:
            inner = equation.params["jaxpr"]
            results = _translate(inner.jaxpr, [*map(_literal, inner.consts), *operands], values)
        elif operation in _COPIES:
            results = operands
        else:
            expression = _EXPRESSIONS[operation].format(*operands, **equation.params)
            results = [values.setdefault(expression, (f"v{len(values)}", operands))[0]]
        names.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _literal(value: Any) -> str:
    return f"({np.asarray(value).item()!r})"
