"""All that jaxols uses of JAX which JAX does not promise to keep. Look here first when a new JAX fails."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, partial_eval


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


def is_for_export(context: Any) -> bool:
    """Whether a program is being lowered by `jax.export`, to run in a process that may have no jaxols."""
    return bool(context.module_context.lowering_parameters.for_export)


class Placement(NamedTuple):
    """Where a JAX array lies."""

    sharding: Any
    devices: list
    committed: bool

    @property
    def is_one_cpu(self) -> bool:
        return len(self.devices) == 1 and self.devices[0].platform == "cpu"


def placement(array: Array) -> Placement:
    devices = list(array.sharding.device_set)
    return Placement(jax.sharding.make_single_device_sharding(devices[0]), devices, array.committed)


def as_jax_array(array: np.ndarray, where: Placement) -> Array:
    """A host array on one device, in its own type. `jax.device_put` takes longer than a small fit."""
    aval = jax.core.ShapedArray(array.shape, array.dtype)
    return _device_put()(aval, where.sharding, [array], where.devices, where.committed, enable_x64=True)


@functools.cache
def _device_put() -> Callable[..., Array]:
    from jaxlib import xla_client

    return xla_client.batched_device_put
