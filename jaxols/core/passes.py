"""How the mathematics asks for a reading of the rows, without saying how the reading is done."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxols.core.pair import Number


class Pass(NamedTuple):
    """Three functions of one fit, which a back end runs for each fit of a batch.

    `given` is a pytree of the fit's own small arrays, and `plan` is any hashable set of options.

        constants = prepare(plan, sample, given)           # sample holds the first, the middle and the last row
        totals = reduce(terms(plan, row, constants) for row in rows)
        results = finish(plan, totals, constants, given)

    `terms` returns a pytree of Total, Greatest and Products. In `totals`, each is replaced by its value.
    """

    prepare: Callable[[Any, Any, Any], Any]
    terms: Callable[[Any, Any, Any], Any]
    finish: Callable[[Any, Any, Any, Any], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Total:
    """The sum of a value over the rows."""

    value: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Greatest:
    """The greatest over the rows of a value that is not NaN."""

    value: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Products:
    """The sum over the rows of the outer product of two vectors or numbers. That of Pairs has double-word accuracy."""

    left: Number
    right: Number
    symmetric: bool = field(default=False, metadata={"static": True})


Reduction = Total | Greatest | Products


def map_reductions(function: Callable[..., Any], terms: Any, *others: Any) -> Any:
    return jax.tree.map(function, terms, *others, is_leaf=lambda term: isinstance(term, Reduction))


def of_one_row(term: Reduction) -> Array:
    """Its part of a total of plain numbers."""
    if isinstance(term, Products):
        return jnp.expand_dims(term.left, range(-term.right.ndim, 0)) * term.right
    return term.value


def nothing(*_: Any) -> None:
    """Stands in for a function that a pass has no use for. With it as terms, the pass needs no rows."""


def merge(term: Reduction, a: Any, b: Any, xp: Any = jnp) -> Any:
    """The total of the rows of two totals."""
    return xp.maximum(a, b) if isinstance(term, Greatest) else a + b


def by_name(results: Any) -> dict[str, Any]:
    """The leaves of a pytree in their order, under names such as "coef" or "origin/x"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(results)
    }


def sample_rows(n: int) -> tuple[int, int, int]:
    """The positions of the sample. They are evenly spaced, so the last row of an even number is passed over."""
    half = (n - 1) // 2
    return 0, half, 2 * half
