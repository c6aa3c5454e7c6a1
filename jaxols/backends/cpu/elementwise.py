"""JAX's elementwise primitives as LLVM instructions.

Every one rounds as IEEE 754 says. Only those of a matrix product may be fused, since double-word code relies on that.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.backends import graph
from jaxols.backends.cpu.code import BOOL, Code, Value
from jaxols.backends.graph import Body, Node
from jaxols.core.pair import exponent_above, power_of_two, times_power_of_two

_BINARY = {  # for floats, signed integers, and unsigned ones
    "add": ("fadd", "add", "add"),
    "add_any": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", None, None),
    "rem": (None, "srem", "urem"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "shift_left": (None, "shl", "shl"),
    "shift_right_arithmetic": (None, "ashr", "ashr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
}
_FROM_THE_C_LIBRARY = ("erfc", "exp", "expm1", "log1p")  # only distributions need them, once for each result


def apply(code: Code, node: Node, values: Sequence[Value]) -> Value:
    op, x = node.op, values[0]
    if op in _BINARY:
        return _binary(code, op, x, values[1], may_fuse=node.params.get("may_fuse", False))
    if op == "copy":
        return x
    if op == "select_n":
        return code.select(x, values[2], values[1])
    if op in ("max", "min"):
        takes_x = _binary(code, "gt" if op == "max" else "lt", x, values[1])
        return code.select(takes_x | _binary(code, "ne", x, x) if x.dtype.kind == "f" else takes_x, x, values[1])
    if op == "integer_pow" and node.params["options"]["y"] == 1:
        return x
    if op == "square" or (op == "integer_pow" and node.params["options"]["y"] == 2):
        return _binary(code, "mul", x, x)
    if op == "neg":
        return code.value(x.dtype, x.lanes, f"fneg {x}") if x.dtype.kind == "f" else 0 - x
    if op == "not":
        return code.binary("xor", x, 1 if x.dtype == BOOL else -1)
    if op in ("abs", "floor", "sqrt", "fma") and x.dtype.kind == "f":
        return code.intrinsic("fabs" if op == "abs" else op, *values)
    if op in _FROM_THE_C_LIBRARY:
        return _by_lane(code, op, x)
    if op == "load":
        return _load(code, node.dtype, *values)
    if op == "is_finite":
        return code.binary("fcmp olt", code.intrinsic("fabs", x), math.inf, BOOL)
    if op == "bitcast_convert_type":
        return code.cast("bitcast", x, node.dtype)
    if op == "convert_element_type":
        return convert(code, x, node.dtype)
    raise NotImplementedError(f"A CPU kernel has no {op} of {x.dtype}.")


def call(code: Code, body: Body, *arguments: Value) -> list[Value]:
    """A function of single numbers, applied to values of any width."""
    known = dict(zip(body.arguments, arguments, strict=True))
    for node in graph.ancestors(body.returns, known.__contains__):
        if node.op == "constant":
            known[node] = code.constant(node.params["value"], node.dtype)
        else:
            known[node] = apply(code, node, [known[a] for a in node.inputs])
    return [known[node] for node in body.returns]


def convert(code: Code, x: Value, dtype: np.dtype) -> Value:
    source, grows = x.dtype, x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
    if dtype == BOOL:
        return _binary(code, "ne", x, code.constant(0, source))
    if dtype.kind == "f":
        from_integer = "sitofp" if source.kind == "i" else "uitofp"
        return code.cast(from_integer if source.kind != "f" else "fpext" if grows else "fptrunc", x, dtype)
    if source.kind == "f":
        raise NotImplementedError("A CPU kernel does not turn floats into integers.")
    if grows:
        return code.cast("sext" if source.kind == "i" else "zext", x, dtype)
    return code.cast("trunc" if dtype.itemsize < source.itemsize else "bitcast", x, dtype)


@jax.jit
def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """A routine, which rounds once."""
    return a * b + c


@jax.jit
def load(address: Array, offset: Array, model: Array) -> Array:
    """A routine: the number of the model's type that lies at address + offset. Only a kernel can read it."""
    return (address + offset).astype(model.dtype)


def _load(code: Code, dtype: np.dtype, address: Value, offset: Value) -> Value:
    lanes = range(max(address.lanes, offset.lanes))
    pointers = [code.at(code.as_pointer(code.lane(address, i)), code.lane(offset, i)) for i in lanes]
    if address.lanes > 1:
        _prefetch(code, dtype, address, offset)
    return code.vector([code.load(pointer, dtype) for pointer in pointers])


def _prefetch(code: Code, dtype: np.dtype, address: Value, offset: Value) -> None:
    """Lanes usually lie evenly apart, so the next vector reads as far on again.

    Each of eight neighbouring numbers asks on behalf of another lane, and so each line is asked for about once.
    """
    own, gap = code.lane(address, 0) + code.lane(offset, 0), code.lane(address, 1) - code.lane(address, 0)
    turn = code.binary("and", own // dtype.itemsize, min(address.lanes, 8) - 1)
    for lane in range(0, address.lanes, 8):
        code.prefetch(code.as_pointer(own + gap * (turn + (address.lanes + lane))))


def _by_lane(code: Code, name: str, x: Value) -> Value:
    double = np.dtype(np.float64)
    code.others[name] = f"declare double @{name}(double)"
    wide = x if x.dtype == double else convert(code, x, double)
    wide = code.vector([code.value(double, 1, f"call double @{name}({code.lane(wide, i)})") for i in range(x.lanes)])
    return wide if x.dtype == double else convert(code, wide, x.dtype)


def _binary(code: Code, op: str, a: Value, b: Value, may_fuse: bool = False) -> Value:
    instruction = _BINARY[op]["fi".find(a.dtype.kind)]
    if instruction is None:
        raise NotImplementedError(f"A CPU kernel has no {op} of {a.dtype}.")
    return code.binary(instruction + " contract" * may_fuse, a, b, BOOL if "cmp" in instruction else None)


def _two_product(a: Node, b: Node) -> list[Node]:
    a, b = _with_one_rank(a, b)
    product = graph.elementwise("mul", a, b)
    return [product, graph.elementwise("fma", a, b, graph.elementwise("neg", product))]


def _with_one_rank(*nodes: Node) -> list[Node]:
    """Broadcast together, as NumPy would."""
    shape = np.broadcast_shapes(*(a.shape for a in nodes))
    return [graph.view(a, shape, [graph.Axis(i) for i in range(len(shape) - len(a.shape), len(shape))]) for a in nodes]


def _logarithm(x: Array) -> Array:
    """LLVM would call the C library for each lane. With x = m 2**e, log m = 2 atanh((m - 1) / (m + 1))."""
    exponent = exponent_above(x * math.sqrt(0.5))
    mantissa = x * power_of_two(-exponent, x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = jnp.zeros_like(x)
    for power in range(21, 0, -2):  # the ratio is within 0.172, so the next term is below 1e-18
        series = fused_multiply_add(series, ratio * ratio, jnp.asarray(2 / power, x.dtype))
    return exponent.astype(x.dtype) * math.log(2) + ratio * series


def _power_of_two(x: Array) -> Array:
    """For x up to 0: with x = e + r and a whole number e, 2**x is 2**e exp(r log 2)."""
    x, info = jnp.maximum(x, -1100), jnp.finfo(x.dtype)
    rounder = jnp.asarray(1.5 * 2**info.nmant, x.dtype)  # the sum with it holds the nearest integer in its last bits
    exponent = lax.bitcast_convert_type(x + rounder, f"int{info.bits}") - lax.bitcast_convert_type(
        rounder, f"int{info.bits}"
    )
    rest, series = x - ((x + rounder) - rounder), jnp.zeros_like(x)
    for power in range(13, -1, -1):  # the rest is within 1/2, so the next term is below 1e-17
        series = fused_multiply_add(series, rest, jnp.asarray(math.log(2) ** power / math.factorial(power), x.dtype))
    return times_power_of_two(series, exponent)


ROUTINES: Mapping = {
    "load": lambda address, offset, model: [
        graph.elementwise("load", *_with_one_rank(address, offset), dtype=model.dtype)
    ],
    "exp2": lambda x: [graph.trace(_power_of_two, x, routines=ROUTINES)],
    "two_product": _two_product,
    "fused_multiply_add": lambda *operands: [graph.elementwise("fma", *_with_one_rank(*operands))],
    "log": lambda x: [graph.trace(_logarithm, x, routines=ROUTINES)],
    "diagonal_of": graph.diagonal,
    "pack_triangle": None,
    "unpack_symmetric": None,
    "plain_factor": None,
}
