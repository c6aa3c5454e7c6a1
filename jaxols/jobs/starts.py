"""Where windows begin that reach back for a span of time."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Shaped

from jaxols.core.backend import Backend, Batch, stretches
from jaxols.core.matrices import position
from jaxols.core.passes import Pass, nothing
from jaxols.core.tables import tabled

_STRETCH = 32


class Spans(NamedTuple):
    times: Shaped[Array, "*#batch n"]  # in order from each floor on
    span: Shaped[Array, "*#batch"]
    floor: Int[Array, "*#batch n"] | None  # the first row of each row's group


def find(backend: Backend, _: None, spans: Spans, ndim: int) -> Int[Array, "*batch n"]:
    """For each time t, the first row in (t - span, t]."""
    n = spans.times.shape[-1]
    given = *tabled((spans.times, spans.floor), ndim), spans.span[..., None], stretches(backend.xp, n, _STRETCH, ndim)
    return backend.run(_BISECT, None, None, given, Batch.of(given, ndim + 1, 0, stretch=_STRETCH, rows=n))


def _bisect(_: None, totals: None, constants: None, given: tuple) -> Array:
    times, floor, span, first = given

    def search(last: Array, low: Any, high: Any) -> Array:
        now = times[last]

        def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + ((high - low) >> 1)
            is_inside = _is_within(times[middle], now, span) | (low == high)
            return jnp.where(is_inside, low, middle + 1), jnp.where(is_inside, middle, high)

        high = jnp.minimum(high, last)
        low = jnp.minimum(jnp.maximum(low, jnp.zeros_like(last) if floor is None else floor[last]), high)
        return lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), halve, (low, high))[0]

    lasts = first + position(_STRETCH)
    ends = search(lasts[:: _STRETCH - 1], 0, lasts[-1])  # no start decreases, so these two bound the others
    return search(lasts, ends[0], ends[1])


def _is_within(then: Array, now: Array, span: Array) -> Array:
    """A row that is a whole span old but for the rounding of its time is not. Whole numbers have no rounding."""
    age = now - then
    if jnp.issubdtype(age.dtype, jnp.floating):
        rounding = jnp.minimum(2 * jnp.finfo(age.dtype).eps * (abs(now) + span), span / 1000)
        span = span - jnp.where((now == jnp.floor(now)) & (then == jnp.floor(then)), 0, rounding)
    return (age >= 0) & (age < span)  # one that overflows is negative


_BISECT = Pass(nothing, nothing, _bisect)
