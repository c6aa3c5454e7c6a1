"""A small matrix held entry by entry, each entry an array over the batch or a known constant.

It stands in for an array whose last axis is the batch. Known zeros and ones then cost nothing, every operation is a
flat loop that vectorises, and the code can run inside a GPU kernel, where a thread holds one fit in its registers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_constant(x: Any) -> bool:
    return isinstance(x, int | float)


def _equals(x: Any, constant: int) -> bool:
    return is_constant(x) and x == constant


def _add(a: Any, b: Any) -> Any:
    return b if _equals(a, 0) else a if _equals(b, 0) else a + b


def _subtract(a: Any, b: Any) -> Any:
    return a if _equals(b, 0) else a - b


def _multiply(a: Any, b: Any) -> Any:
    return 0.0 if _equals(a, 0) or _equals(b, 0) else b if _equals(a, 1) else a if _equals(b, 1) else a * b


def _divide(a: Any, b: Any) -> Any:
    return a if _equals(a, 0) or _equals(b, 1) else a / b


def _and(a: Any, b: Any) -> Any:
    return (b if a else False) if is_constant(a) else (a if b else False) if is_constant(b) else a & b


def _or(a: Any, b: Any) -> Any:
    return (True if a else b) if is_constant(a) else (True if b else a) if is_constant(b) else a | b


def _operators(function: Callable) -> tuple[Callable, Callable]:
    return lambda self, other: each(function, self, other), lambda self, other: each(function, other, self)


@jax.tree_util.register_pytree_node_class
class Entries:
    """Indexing and operators act on the matrix axes. A NumPy operand has a batch axis of 1, and holds constants."""

    __array_ufunc__ = None

    def __init__(self, items: np.ndarray) -> None:
        self.items = items

    @classmethod
    def of(cls, entries: Iterable) -> Entries:
        """The vector of these entries."""
        return cls(np.fromiter(entries, object))

    def tree_flatten(self) -> tuple[list, tuple[int, ...]]:
        return list(self.items.flat), self.items.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, ...], items: Iterable) -> Entries:
        return cls(np.fromiter(items, object).reshape(shape))

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator:
        return map(_wrapped, self.items)

    def __getitem__(self, index: Any) -> Any:
        return _wrapped(self.items[index])

    def stack(self, batch: tuple[int, ...], dtype: Any, axis: int = 0) -> Array:
        """A vector as an array, with the batch behind it (axis 0) or in front (axis -1)."""
        return jnp.stack([jnp.broadcast_to(jnp.asarray(item, dtype), batch) for item in self.items], axis)

    __add__, __radd__ = _operators(_add)
    __sub__, __rsub__ = _operators(_subtract)
    __mul__, __rmul__ = _operators(_multiply)
    __truediv__, __rtruediv__ = _operators(_divide)
    __and__, __rand__ = _operators(_and)
    __or__, __ror__ = _operators(_or)
    __gt__, __lt__ = _operators(operator.gt)
    __ge__, __le__ = _operators(operator.ge)
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]  # type: ignore[assignment]

    def __abs__(self) -> Any:
        return each(abs, self)

    def __invert__(self) -> Any:
        return each(lambda x: not x if is_constant(x) else ~x, self)

    def __pow__(self, power: int) -> Any:
        return each(lambda x: x**power, self)


def each(function: Callable, *operands: Any) -> Any:
    """Apply an elementwise function to arrays, or to each entry if any operand is Entries."""
    if not any(isinstance(operand, Entries) for operand in operands):
        return function(*operands)
    together = np.broadcast(*map(_items, operands))
    return _wrapped(np.fromiter((function(*items) for items in together), object).reshape(together.shape))


def _items(operand: Any) -> np.ndarray:
    if isinstance(operand, Entries):
        return operand.items
    if isinstance(operand, np.ndarray):
        return operand[..., 0].astype(object)
    return np.fromiter([operand], object).reshape(())


def _wrapped(items: Any) -> Any:
    if not isinstance(items, np.ndarray):
        return items
    return Entries(items) if items.ndim else items.item()
