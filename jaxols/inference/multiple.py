"""Adjusting p-values for the number of tests."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxols.arrays import inputs


def adjust_pvalues(pvalues: Any, method: str = "bh", *, axis: int | None = None) -> Any:
    """Adjust a family of p-values. A NaN stays NaN, and does not count as a test.

    Args:
        pvalues: Any shape, such as `fit.pvalue[:, 1]`.
        method: "bh" (Benjamini-Hochberg) bounds the false discovery rate, and "holm" the chance of any false one.
        axis: The axis along which each family lies. By default all the values are one family.

    Examples:
        >>> adjust_pvalues([0.01, float("nan"), 0.04, 0.03])
        array([0.03,  nan, 0.04, 0.04])
    """
    if method not in ("bh", "holm"):
        raise ValueError(f"method must be 'bh' (Benjamini-Hochberg) or 'holm', not {method!r}.")
    p = inputs.as_array("pvalues", pvalues)
    dtype = inputs.working_type(p)
    with inputs.Scope(dtype, traced=inputs.is_traced(p)):
        if not inputs.is_traced(p) and ((p < 0) | (p > 1)).any():
            raise ValueError("pvalues must lie between 0 and 1, or be NaN.")
        if inputs.on_host(p):  # NumPy sorts several times as fast as XLA does on a CPU
            return _adjusted(np.ma.filled(p.astype(dtype), np.nan), method, axis, np)
        return _in_jax(p.astype(dtype), method, axis)


def _adjusted(p: Any, method: str, axis: int | None, xp: Any) -> Any:
    families = p.reshape(-1) if axis is None else xp.moveaxis(p, axis, -1)
    order = xp.argsort(families, axis=-1)  # NaN comes last
    ordered = xp.take_along_axis(families, order, -1)
    is_test = ordered == ordered
    tests, rank = is_test.sum(-1, keepdims=True).astype(p.dtype), xp.arange(1, ordered.shape[-1] + 1, dtype=p.dtype)
    ordered = xp.where(is_test, ordered, 1)
    if method == "holm":
        adjusted = running(xp, "max", ordered * (tests - rank + 1))
    else:
        adjusted = running(xp, "min", xp.where(is_test, ordered * tests / rank, 1)[..., ::-1])[..., ::-1]
    adjusted = xp.take_along_axis(xp.where(is_test, xp.minimum(adjusted, 1), np.nan), xp.argsort(order, axis=-1), -1)
    return adjusted.reshape(p.shape) if axis is None else xp.moveaxis(adjusted, -1, axis)


def running(xp: Any, extreme: str, values: Any) -> Any:
    if xp is np:
        return getattr(np, f"{extreme}imum").accumulate(values, -1)
    return getattr(jax.lax, f"cum{extreme}")(values, values.ndim - 1)


_in_jax = jax.jit(functools.partial(_adjusted, xp=jnp), static_argnums=(1, 2))
