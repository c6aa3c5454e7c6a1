"""Traced JAX code on one fit's small arrays, as a graph of a few kinds of node. Kernels are emitted from it.

| op | meaning |
| --- | --- |
| input | an array that the kernel supplies |
| constant, iota | known values |
| view | any broadcast, slice or transpose of a node that is not itself a view |
| copy, and JAX's elementwise primitives | operands have the node's shape |
| reduce, concatenate, dynamic_slice, scan, while, and routines | their values are the nodes in `results` |
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.backends.unstable import Literal


class Level(enum.IntEnum):
    """How often a value changes."""

    FIXED = 0  # never, and it is cheap enough to be worked out where it is read
    SHARED = 1  # it is the same for the fits that are solved side by side
    VARYING = 2


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: Sequence[Node]
    shape: tuple[int, ...]
    dtype: np.dtype
    level: Level
    params: Mapping[str, Any] = field(default_factory=dict)
    results: Sequence[Node] = ()

    @property
    def base(self) -> Node:
        return self.inputs[0] if self.op == "view" else self


class Axis(NamedTuple):
    """A view reads this axis of its base at start + step * index[source], or at start if there is no source."""

    source: int | None
    start: int = 0
    step: int = 1

    def position(self, index: Sequence[Any]) -> Any:
        return self.start if self.source is None else index[self.source] * self.step + self.start


class Body(NamedTuple):
    """A function, as the nodes that stand for its arguments and those that it returns."""

    arguments: Sequence[Node]
    returns: Sequence[Node]


Routines = Mapping[str, Callable[..., Sequence[Node]] | None]
"""Jitted functions by name, each with what stands in for it. One with None becomes a node of that name."""

_COPIES = ("copy", "copy_p", "optimization_barrier", "stop_gradient")
_CALLS = ("jit", "custom_jvp_call", "custom_vmap_call")
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min", "reduce_and": "and", "reduce_or": "or"}
_IDENTITIES = {"add": 0, "max": -np.inf, "min": np.inf, "and": True, "or": False}


def trace(function: Callable[..., Any], *arguments: Any, routines: Routines) -> Any:
    """function, applied to pytrees of nodes."""
    models = jax.tree.map(lambda node: jax.ShapeDtypeStruct(node.shape, node.dtype), arguments)
    with (
        jax.enable_x64(True),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),  # one fit lies on no mesh
        jax.disable_jit(False),  # routines are known by their jit
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*models)
    return jax.tree.unflatten(jax.tree.structure(results), _inline(traced, jax.tree.leaves(arguments), routines))


def given(shape: tuple[int, ...], dtype: Any, level: Level) -> Node:
    return Node("input", (), shape, np.dtype(dtype), level)


def constant(value: Any, dtype: Any) -> Node:
    value = np.asarray(value, dtype)
    if value.ndim and (value.size == 0 or (value == value.flat[0]).all()):
        return view(constant(value.flat[0] if value.size else 0, dtype), value.shape, [])
    return Node("constant", (), value.shape, value.dtype, Level.FIXED, {"value": value})


def view(node: Node, shape: Sequence[int], axes: Sequence[Axis]) -> Node:
    axes = [Axis(None) if size == 1 else axis for axis, size in zip(axes, node.shape, strict=True)]
    if node.op == "view":
        axes = [_composed(inner, axes) for inner in node.params["axes"]]
    base = node.base
    if tuple(shape) == base.shape and all(a == Axis(i) or shape[i] == 1 for i, a in enumerate(axes)):
        return base
    return Node("view", [base], tuple(shape), node.dtype, node.level, {"axes": axes})


def axes_of(node: Node) -> list[Axis]:
    """How it reads its base."""
    return node.params["axes"] if node.op == "view" else [Axis(i) for i in range(len(node.shape))]


def elementwise(op: str, *inputs: Node, dtype: Any = None, **params: Any) -> Node:
    shape = inputs[0].shape
    if any(a.shape != shape for a in inputs):
        shape = np.broadcast_shapes(*(a.shape for a in inputs))
        inputs = tuple(view(a, shape, [Axis(i) for i in range(len(a.shape))]) for a in inputs)
    return Node(op, inputs, shape, np.dtype(dtype or inputs[-1].dtype), max(a.level for a in inputs), params)


def copy(node: Node, level: Level) -> Node:
    return Node("copy", [node], node.shape, node.dtype, level)


def diagonal(matrix: Node) -> list[Node]:
    return [view(matrix, matrix.shape[:1], [Axis(0), Axis(0)])]


def ancestors(nodes: Iterable[Node], is_known: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes and all that they depend on, short of those that are known, each after its inputs."""
    order: dict[Node, None] = {}
    stack = [(node, False) for node in nodes]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order[node] = None
        elif node not in order and not is_known(node):
            stack += [(node, True), *((a, False) for a in node.inputs)]
    return list(order)


def frontier(nodes: Sequence[Node], is_early: Callable[[Node], bool]) -> list[Node]:
    """The early nodes that these are, or that their later ancestors read."""

    def stops(node: Node) -> bool:
        return is_early(node) and node.op not in ("view", "copy")  # a part of a concatenation must stay with it

    read = [*nodes, *(a for node in ancestors(nodes, stops) for a in node.inputs)]
    return list(dict.fromkeys(node for node in read if stops(node) and node.level > Level.FIXED))


def _composed(inner: Axis, outer: Sequence[Axis]) -> Axis:
    if inner.source is None:
        return inner
    source, start, step = outer[inner.source]
    return Axis(source, inner.start + inner.step * start, inner.step * step)


def _inline(closed: Any, operands: Sequence[Node], routines: Routines) -> list[Node]:
    jaxpr = closed.jaxpr
    known = {var: constant(value, var.aval.dtype) for var, value in zip(jaxpr.constvars, closed.consts, strict=True)}
    known |= zip(jaxpr.invars, operands, strict=True)

    def read(atom: Any) -> Node:
        dtype = atom.aval.dtype
        return constant(atom.val, dtype) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _nodes(equation, list(map(read, equation.invars)), routines), strict=True))
    return list(map(read, jaxpr.outvars))


def _nodes(equation: Any, inputs: list[Node], routines: Routines) -> Sequence[Node]:
    op, params, results = equation.primitive.name, equation.params, [var.aval for var in equation.outvars]
    shape, dtype = results[0].shape, results[0].dtype
    name = params["name"] if op == "jit" else op
    if name in routines:
        stand_in = routines[name]
        return _composite(name, inputs, results) if stand_in is None else stand_in(*inputs)
    if op in _CALLS:
        return _inline(next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), inputs, routines)
    if op in _COPIES or (op == "convert_element_type" and inputs[0].dtype == dtype):
        return inputs
    if op == "iota":
        steps = Node("iota", (), (shape[params["dimension"]],), dtype, Level.FIXED)
        return [view(steps, shape, [Axis(params["dimension"])])]
    if op == "unstack":
        return [_item(inputs[0], params["axis"], i) for i in range(len(results))]
    if (axes := _view_axes(op, params, inputs[0].shape, shape)) is not None:
        return [view(inputs[0], shape, axes)]
    if op in ("concatenate", "stack"):
        return _joined(inputs, params["dimension" if op == "concatenate" else "axis"], results[0])
    if op in _REDUCTIONS:
        return _reduced(_REDUCTIONS[op], inputs[0], params["axes"])
    if op == "reduce":
        arguments = [given((), a.dtype, Level.SHARED) for a in inputs]
        body = Body(arguments, _inline(params["jaxpr"], arguments, routines))
        start = [a.params["value"] for a in inputs[len(results) :]]
        return _composite(op, inputs[: len(results)], results, axes=params["dimensions"], body=body, start=start)
    if op == "dot_general":
        left, right = (a if a.dtype == dtype else elementwise("convert_element_type", a, dtype=dtype) for a in inputs)
        return _dot(left, right, *params["dimension_numbers"])
    if op == "scan":
        return _scan(inputs, results, params, routines)
    if op == "cond":  # both branches are computed, as under vmap
        is_second = elementwise("ne", inputs[0], constant(0, inputs[0].dtype), dtype=bool)
        branches = zip(*(_inline(branch, inputs[1:], routines) for branch in params["branches"]), strict=True)
        return [elementwise("select_n", view(is_second, a.shape, []), a, b) for a, b in branches]
    if op == "pad":
        return [_padded(inputs[0], inputs[1], params["padding_config"])]
    if op == "while":
        return _while(inputs, results, params, routines)
    if op == "dynamic_slice":
        return _composite(op, inputs, results)
    return [elementwise(op, *inputs, dtype=dtype, primitive=equation.primitive, options=params)]


def _composite(op: str, inputs: Sequence[Node], results: Sequence[Any], **params: Any) -> Sequence[Node]:
    node = Node(op, inputs, (), results[0].dtype, max(Level.SHARED, *(a.level for a in inputs)), params)
    node.results = [Node("result", [node], tuple(a.shape), np.dtype(a.dtype), node.level) for a in results]
    return node.results


def _view_axes(op: str, params: Mapping[str, Any], old: Sequence[int], new: Sequence[int]) -> list[Axis] | None:
    if op == "broadcast_in_dim":
        return [Axis(i) for i in params["broadcast_dimensions"]]
    if op == "slice":
        steps = params["strides"] or [1] * len(old)
        return [Axis(i, start, steps[i]) for i, start in enumerate(params["start_indices"])]
    if op == "transpose":
        return [Axis(params["permutation"].index(i)) for i in range(len(old))]
    if op in ("squeeze", "reshape"):
        if [size for size in old if size != 1] != [size for size in new if size != 1]:
            raise NotImplementedError(f"A kernel cannot reshape {old} to {new}.")
        long = (i for i, size in enumerate(new) if size != 1)
        return [Axis(None if size == 1 else next(long)) for size in old]
    return None


def _item(node: Node, axis: int, index: int) -> Node:
    axes = [Axis(None, index) if i == axis else Axis(i - (i > axis)) for i in range(len(node.shape))]
    return view(node, node.shape[:axis] + node.shape[axis + 1 :], axes)


def _joined(parts: Sequence[Node], axis: int, result: Any) -> Sequence[Node]:
    if len(parts[0].shape) < len(result.shape):
        shape = *result.shape[:axis], 1, *result.shape[axis + 1 :]
        parts = [view(a, shape, [Axis(i + (i >= axis)) for i in range(len(a.shape))]) for a in parts]
    level = max(Level.SHARED, *(a.level for a in parts))
    # Each part is a node of its own, so that it can be computed straight into its place.
    return _composite("concatenate", [copy(a, level) for a in parts], [result], axis=axis)


def _padded(node: Node, value: Node, margins: Sequence[tuple[int, int, int]]) -> Node:
    for axis, (before, after, between) in enumerate(margins):
        if between or min(before, after) < 0:
            raise NotImplementedError("A kernel pads only at the ends.")
        if before or after:
            sizes = before, after, before + node.shape[axis] + after
            first, last, whole = (view(value, (*node.shape[:axis], n, *node.shape[axis + 1 :]), []) for n in sizes)
            (node,) = _joined([part for part in (first, node, last) if part.shape[axis]], axis, whole)
    return node


def _reduced(op: str, node: Node, axes: Sequence[int], **params: Any) -> Sequence[Node]:
    start = _IDENTITIES[op]
    if jnp.issubdtype(node.dtype, jnp.integer) and op in ("max", "min"):
        start = np.iinfo(node.dtype).min if op == "max" else np.iinfo(node.dtype).max
    arguments = [given((), node.dtype, Level.SHARED) for _ in range(2)]
    body = Body(arguments, [elementwise(op, *arguments, **params)])
    result = jax.ShapeDtypeStruct([size for i, size in enumerate(node.shape) if i not in axes], node.dtype)
    return _composite("reduce", [node], [result], axes=tuple(axes), body=body, start=[start])


def _dot(left: Node, right: Node, summed: Sequence[Sequence[int]], batched: Sequence[Sequence[int]]) -> Sequence[Node]:
    """The sum over the last axis of a product, which may be fused."""
    if not summed[0] and not batched[0]:  # an outer product
        shape = left.shape + right.shape
        axes = [Axis(i) for i in range(len(shape))]
        return [
            elementwise("mul", view(left, shape, axes[: len(left.shape)]), view(right, shape, axes[len(left.shape) :]))
        ]
    if len(summed[0]) != 1 or batched[0]:
        raise NotImplementedError("A kernel multiplies only matrices and vectors.")
    (i,), (j,) = summed
    shape = *left.shape[:i], *left.shape[i + 1 :], *right.shape[:j], *right.shape[j + 1 :], left.shape[i]
    last, first_right = len(shape) - 1, len(left.shape) - 1
    left = view(left, shape, [Axis(last if a == i else a - (a > i)) for a in range(len(left.shape))])
    right = view(right, shape, [Axis(last if a == j else first_right + a - (a > j)) for a in range(len(right.shape))])
    return _reduced("add", elementwise("mul", left, right, may_fuse=True), [last], may_fuse=True)


def _scan(inputs: list[Node], results: list[Any], params: Mapping[str, Any], routines: Routines) -> Sequence[Node]:
    """The body's arguments are the carry and the items. It reads what is constant over the steps directly."""
    closed, level = params["jaxpr"], max(Level.SHARED, *(a.level for a in inputs))
    items = sum(len(a.shape) > var.aval.ndim for a, var in zip(inputs, closed.jaxpr.invars, strict=True))
    carried = sum(a.ndim == var.aval.ndim for a, var in zip(results, closed.jaxpr.outvars, strict=True))
    fixed = len(inputs) - items - carried
    arguments = [given(a.shape, a.dtype, level) for a in inputs[fixed : fixed + carried]]
    arguments += [given(a.shape[1:], a.dtype, max(Level.SHARED, a.level)) for a in inputs[fixed + carried :]]
    body = Body(arguments, _inline(closed, [*inputs[:fixed], *arguments], routines))
    steps = range(params["length"])[:: -1 if params["reverse"] else 1]
    return _composite("scan", inputs, results, body=body, fixed=fixed, carried=carried, steps=steps)


def _while(inputs: list[Node], results: list[Any], params: Mapping[str, Any], routines: Routines) -> Sequence[Node]:
    """It goes on while the test holds in any lane. The body leaves the carry of the other lanes as it is."""
    level, fixed = max(Level.SHARED, *(a.level for a in inputs)), len(inputs) - len(results)
    tested = len(params["cond_jaxpr"].jaxpr.invars) - len(results)
    arguments = [given(a.shape, a.dtype, level) for a in inputs[fixed:]]
    (test,) = _inline(params["cond_jaxpr"], [*inputs[:tested], *arguments], routines)
    new = _inline(params["body_jaxpr"], [*inputs[tested:fixed], *arguments], routines)
    returns = [elementwise("select_n", view(test, a.shape, []), a, b) for a, b in zip(arguments, new, strict=True)]
    return _composite("while", inputs, results, test=test, body=Body(arguments, returns), fixed=fixed)
