"""Evaluates a graph entry by entry, each entry a JAX vector over some fits or a known constant.

That is the form in which a GPU thread can hold one fit in its registers. Known zeros and ones cost nothing.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxols.backends import graph
from jaxols.backends.graph import Body, Node

Entries = np.ndarray  # of objects

ROUTINES: graph.Routines = {"diagonal_of": graph.diagonal, "pack_triangle": None}

_OPERATORS: dict[str, Any] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "neg": operator.neg,
    "and": operator.and_, "or": operator.or_, "not": operator.invert, "abs": abs, "eq": operator.eq, "ne": operator.ne,
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge, "copy": lambda x: x,
}  # fmt: skip
_FUNCTIONS = {"max": "maximum", "min": "minimum", "sqrt": "sqrt", "log": "log"}


def evaluate(outputs: Sequence[Node], known: dict[Node, Entries]) -> list[Entries]:
    """known holds the inputs, and gains all that is computed."""
    for node in graph.ancestors(outputs, known.__contains__):
        if node.results:
            known.update(zip(node.results, _composite(node, [known[a] for a in node.inputs], known), strict=True))
        elif node.op != "result":
            known[node] = _simple(node, [known[a] for a in node.inputs])
    return [known[node] for node in outputs]


def entries(items: Any, shape: tuple[int, ...]) -> Entries:
    return np.fromiter(items, object).reshape(shape)


def _simple(node: Node, inputs: list[Entries]) -> Entries:
    cells = np.ndindex(node.shape)
    if node.op in ("constant", "iota"):
        values = node.params["value"] if node.op == "constant" else np.arange(node.shape[0], dtype=node.dtype)
        return entries(values.flat, node.shape)
    if node.op == "view":
        axes = node.params["axes"]
        return entries((inputs[0][tuple(axis.position(cell) for axis in axes)] for cell in cells), node.shape)
    return entries((_apply(node, *(a[cell] for a in inputs)) for cell in cells), node.shape)


def _apply(node: Node, *values: Any) -> Any:
    op, is_known = node.op, [isinstance(value, np.generic) for value in values]
    if op == "select_n":
        return values[1 + int(values[0])] if is_known[0] else jnp.where(values[0], values[2], values[1])
    if op == "convert_element_type":
        return values[0].astype(node.dtype)
    if sum(is_known) == 1 and len(values) == 2:
        constant, other = values if is_known[0] else values[::-1]
        if (op, constant) in (("mul", 0), ("and", False)) or (op == "or" and node.dtype == bool and constant):
            return constant
        if (op, constant) in (("mul", 1), ("add", 0), ("or", False)) or (op == "and" and node.dtype == bool):
            return other
        if op == "sub" and is_known[1] and constant == 0:
            return other
    if op in _OPERATORS:
        return _OPERATORS[op](*values)
    if op in _FUNCTIONS:
        return getattr(np if all(is_known) else jnp, _FUNCTIONS[op])(*values)
    return node.params["primitive"].bind(*values, **node.params["options"])


def _composite(node: Node, inputs: list[Entries], known: dict[Node, Entries]) -> Sequence[Entries]:
    params, shape = node.params, node.results[0].shape
    if node.op == "concatenate":
        return [np.concatenate(inputs, params["axis"])]
    if node.op == "pack_triangle":
        return [inputs[0][np.triu_indices(len(inputs[0]))]]
    if node.op == "dynamic_slice":
        starts = [int(start[()]) for start in inputs[1:]]
        return [inputs[0][tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))]]
    if node.op == "scan" and len(node.results) == params["carried"]:
        carry, items = inputs[params["fixed"] :][: params["carried"]], inputs[params["fixed"] + params["carried"] :]
        for i in params["steps"]:
            carry = _call(params["body"], [*carry, *(a[i, ...] for a in items)], known)
        return carry
    if node.op == "reduce" and len(inputs) == 1:
        terms = np.moveaxis(inputs[0], params["axes"], range(len(params["axes"]))).reshape(-1, *shape)
        total = entries([node.dtype.type(params["start"][0])] * int(np.prod(shape)), shape)
        for i in range(len(terms)):
            pairs = zip(total.flat, terms[i, ...].flat, strict=True)
            total = entries((_apply(params["body"].returns[0], *pair) for pair in pairs), shape)
        return [total]
    raise NotImplementedError(f"{node.op} cannot be unrolled.")


def _call(body: Body, arguments: Sequence[Entries], known: dict[Node, Entries]) -> list[Entries]:
    return evaluate(body.returns, known | dict(zip(body.arguments, arguments, strict=True)))
