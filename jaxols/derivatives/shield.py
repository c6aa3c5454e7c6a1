"""Keeps the NaN of a fit that a user masks out from reaching parameters that other fits share.

In `where(ok, (coef[0] + coef[1]) ** 2, 0)`, a NaN in coef[1] makes the cotangent of coef[0] zero times NaN.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, mlir

from jaxols.backends import unstable
from jaxols.solve.solution import Solution


def shielded(value: Array, solution: Solution, *, coef_only: bool = False) -> Array:
    """The value itself, whose batch is the solution's. For fits with an undefined result, NaN cotangents become 0.

    With coef_only it tells those fits without the standard errors, which then need not be computed.
    """
    if coef_only:
        has_nan = jnp.isnan(solution.coef).any(-1) | (solution.nobs <= solution.rank) | (solution.total_norm == 0)
    else:
        has_nan = jnp.isnan(solution.stderr).any(-1) | jnp.isnan(solution.r2)
    mask = jnp.broadcast_to(has_nan.reshape(has_nan.shape + (1,) * (value.ndim - has_nan.ndim)), value.shape)
    return _shield_p.bind(value, mask)


def _batch(arrays: Any, axes: Any) -> tuple[Array, int]:
    fronted = (a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True))
    return _shield_p.bind(*jnp.broadcast_arrays(*fronted)), 0


def _transpose(cotangent: Any, _: Any, mask: Array) -> list:
    cotangent = ad.instantiate_zeros(cotangent)
    return [_shield_p.bind(jnp.where(mask & jnp.isnan(cotangent), 0, cotangent), mask), None]


_shield_p = unstable.Primitive("jaxols_shield")
_shield_p.def_impl(lambda tangent, mask: tangent)
_shield_p.def_abstract_eval(lambda tangent, mask: tangent)
mlir.register_lowering(_shield_p, lambda context, tangent, mask: [tangent])
unstable.define_batching(_shield_p, _batch)
ad.defjvp(_shield_p, lambda change, tangent, mask: _shield_p.bind(change, mask), None)
ad.primitive_transposes[_shield_p] = _transpose
