"""All that jaxols uses of JAX which JAX does not promise to keep. Look here first when a new JAX fails."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

# jax.extend has these too. But importing that during a trace makes JAX trace and compile every function again.
from jax._src.core import JaxprEqn, Literal, Primitive
from jax.interpreters import batching, partial_eval

__all__ = ["Literal", "Primitive"]


def define_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """rule(operands, axes, **params) is called only if some operand has an axis."""

    def for_any_axes(_: Any, operands: Any, axes: Any, **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = for_any_axes


def define_dead_code(primitive: Primitive, narrowed: Callable[..., dict[str, Any]]) -> None:
    """narrowed(used, **params) gives the parameters with which the primitive has only the results that are used."""

    def rule(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
        (equation,) = (other for other in others if isinstance(other, JaxprEqn))  # its place depends on the version
        if not any(used):
            return [False] * len(equation.invars), None
        results = [result for result, is_used in zip(equation.outvars, used, strict=True) if is_used]
        return [True] * len(equation.invars), equation.replace(
            outvars=results, params=narrowed(used, **equation.params)
        )

    partial_eval.dce_rules[primitive] = rule


@jax.custom_jvp
def barrier(operands: Any) -> Any:
    """`lax.optimization_barrier`, whose own transpose fails on JAX 0.11.2 to 0.12.1."""
    return jax.lax.optimization_barrier(operands)


barrier.defjvp(lambda primals, tangents: (barrier(*primals), tangents[0]), symbolic_zeros=True)


def is_for_export(context: Any) -> bool:
    """Whether a program is being lowered by `jax.export`, to run in a process that may have no jaxols."""
    return bool(context.module_context.lowering_parameters.for_export)


class Placement(NamedTuple):
    """Where a JAX array lies."""

    sharding: Any
    devices: list
    committed: bool
    is_one_cpu: bool


def placement(array: Array) -> Placement:
    return _placement(array.sharding, array.committed)


@functools.lru_cache(64)
def _placement(sharding: Any, committed: bool) -> Placement:
    devices = list(sharding.device_set)
    is_one_cpu = len(devices) == 1 and devices[0].platform == "cpu"
    return Placement(jax.sharding.make_single_device_sharding(devices[0]), devices, committed, is_one_cpu)


def as_jax_array(array: np.ndarray, where: Placement) -> Array:
    """A host array on one device, in its own type. `jax.device_put` takes longer than a small fit."""
    aval = _aval(array.shape, array.dtype)
    put = functools.partial(
        _device_put(), aval, where.sharding, [array], where.devices, where.committed, enable_x64=True
    )
    try:
        return put()
    except jax.errors.JaxRuntimeError:  # a transfer guard, though nothing moves; lifting it every time would be slow
        with jax.transfer_guard("allow"):
            return put()


_aval = functools.lru_cache(256)(jax.core.ShapedArray)


@functools.cache
def _device_put() -> Callable[..., Array]:
    from jaxlib import xla_client

    return xla_client.batched_device_put
