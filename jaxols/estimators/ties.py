"""Windows over rows that share a time: they share a fit, and none of them helps to forecast another."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxols.arrays import inputs
from jaxols.inference import prediction
from jaxols.jobs import rowwise
from jaxols.solve.solution import Solution


class Ties(NamedTuple):
    own: Int[Any, "*#batch n"] | None  # the last row of each row's time; None if each row keeps its own window
    before: Int[Any, "*#batch n"]  # that of the time before, or -1


def find(times: Any, floor: np.ndarray | None) -> Ties | None:
    """None if it is known that there are none. floor is the first row of each row's group."""
    is_traced, n = inputs.is_traced(times), times.shape[-1]
    xp: Any = jnp if is_traced else np
    times, places = xp.asarray(times), np.arange(n, dtype=np.int32)
    is_first = (times != xp.roll(times, 1, -1)) | (places == (0 if floor is None else floor))
    if not is_traced and is_first.all():
        return None

    def running_max(a: Any) -> Any:
        return jax.lax.cummax(a, a.ndim - 1) if is_traced else np.maximum.accumulate(a, -1)

    first = running_max(xp.where(is_first, places, 0))
    last = n - 1 - running_max(xp.where(xp.roll(is_first, -1, -1)[..., ::-1], places, 0))[..., ::-1]
    return Ties(last, first - 1 if floor is None else xp.where(first > floor, first - 1, -1))


def shared(solution: Solution, X: Any, ties: Ties) -> Solution:
    """From the full solution of each row's own window, and X in the windows' order."""
    xp: Any = np if inputs.on_host(solution.coef, *ties) else jnp

    def values(fits: Solution) -> Any:
        fits = prediction.for_values(fits, fits.plan().intercept)
        found = rowwise.of_rows(prediction.predict, (fits,), (X[..., None, :],), fits.cond.ndim, fits.coef.dtype)
        return found[..., 0].astype(fits.coef.dtype)

    forecast = xp.where(ties.before < 0, np.nan, values(taken(solution, ties.before.clip(0))))
    if ties.own is not None:
        solution = taken(solution, ties.own)
        solution = solution._replace(fitted=values(solution))
    return solution._replace(forecast=forecast)


def taken(tree: Any, rows: Int[Any, "*#batch n"]) -> Any:
    """The results of these windows."""

    def take(a: Any) -> Any:
        xp: Any = np if inputs.on_host(a, rows) else jnp
        if rows.size == rows.shape[-1]:
            return xp.take(a, rows.ravel(), rows.ndim - 1)
        return xp.take_along_axis(a, rows.reshape(rows.shape + (1,) * (a.ndim - rows.ndim)), rows.ndim - 1)

    return jax.tree.map(take, tree)
