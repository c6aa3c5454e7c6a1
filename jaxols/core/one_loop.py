"""Runs an elementwise function with many results as one vectorised loop on a CPU, with its values in registers.

XLA makes a loop for each result, and passes what they share through memory. The exception is the body of a
reduction. So each element is reduced with a copy of itself, by a body that picks one of the two and applies the
function unless that has been done. The result does not depend on the order in which XLA applies the body.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.core import small
from jaxols.core.entries import Entries, is_constant
from jaxols.core.rows import Plan

WIDTH = 16
"""A batch of a multiple of this still vectorises when XLA shares it out among threads."""

_NOTHING, _GIVEN, _DONE = map(np.int32, range(3))


def run(plan: Plan, function: Callable, *operands: Any) -> Any:
    """function(*operands), in one loop if they begin with Entries. Python numbers stay constants."""
    parts = jax.tree.leaves(operands, is_leaf=lambda a: isinstance(a, Entries))
    if plan.platform != "cpu" or not isinstance(parts[0], Entries):
        return function(*operands)
    (arrays, operands_from), results_from = _split(operands), []

    @jax.jit
    def on_scalars(*values: Array) -> list[Array]:
        results, rebuild = _split(small.unsettled(function, *operands_from(values)))
        results_from.append(rebuild)
        return results

    results = _mapped(on_scalars, arrays)
    return results_from[0](results)


def filled(count: int) -> int:
    """The next multiple of WIDTH, unless that would add much."""
    return -(-count // WIDTH) * WIDTH if count > 2 * WIDTH else count


def _mapped(on_scalars: Any, arrays: list[Array]) -> list[Array]:
    models = on_scalars.eval_shape(*(jax.ShapeDtypeStruct((), a.dtype) for a in arrays))
    types, places = _slots([a.dtype for a in arrays], [model.dtype for model in models])

    def body(one: tuple, other: tuple) -> tuple:
        *values, state = map(functools.partial(lax.select, other[-1] == _NOTHING), one, other)
        results = on_scalars(*(value.astype(a.dtype) for value, a in zip(values, arrays, strict=False)))
        for place, result in zip(places, results, strict=True):
            values[place] = lax.select(state == _GIVEN, result.astype(types[place]), values[place])
        return *values, lax.select(state == _GIVEN, _DONE, state)

    def twice(a: Any, dtype: np.dtype) -> Array:
        return jnp.broadcast_to(jnp.broadcast_to(jnp.asarray(a, dtype), count).reshape(*batch, 1), (*batch, 2))

    count, zeros = max(a.size for a in arrays), [np.zeros((), dtype) for dtype in types]
    batch = (count // WIDTH, WIDTH) if count % WIDTH == 0 else (count,)
    given = *map(twice, [*arrays, *zeros[len(arrays) :]], types), twice(_GIVEN, _GIVEN.dtype)
    # With an unused result, StableHLO would search the body for exponentially long.
    done = lax.optimization_barrier(lax.reduce(given, (*zeros, _NOTHING), body, (len(batch),)))
    return [done[place].ravel().astype(model.dtype) for place, model in zip(places, models, strict=True)]


def _slots(operands: Sequence[np.dtype], results: Sequence[np.dtype]) -> tuple[list[np.dtype], list[int]]:
    """The types that are reduced, and each result's place: that of an operand, where one is free."""
    floats = [dtype for dtype in (*operands, *results) if jnp.issubdtype(dtype, jnp.floating)]
    widened = dict.fromkeys(floats, max(floats, key=lambda dtype: dtype.itemsize))  # a reduction takes only one
    types = [widened.get(dtype, dtype) for dtype in operands]
    places: list[int] = []
    for dtype in (widened.get(dtype, dtype) for dtype in results):
        places.append(next((i for i, own in enumerate(types) if own == dtype and i not in places), len(types)))
        types += [dtype] * (places[-1] == len(types))
    return types, places


def _split(tree: Any) -> tuple[list[Array], Callable[[Any], Any]]:
    """Its distinct arrays, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    distinct = {id(leaf): leaf for leaf in leaves if not is_constant(leaf)}
    place = {key: i for i, key in enumerate(distinct)}
    sources = [(leaf, None) if is_constant(leaf) else (None, place[id(leaf)]) for leaf in leaves]

    def rebuild(arrays: Any) -> Any:
        return jax.tree.unflatten(structure, [constant if i is None else arrays[i] for constant, i in sources])

    return list(distinct.values()), rebuild
