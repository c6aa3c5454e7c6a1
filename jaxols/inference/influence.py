"""How much each row of one fit matters, in double-word arithmetic: for the fits whose diagnostics need that.

Without a row of weight w, leverage h and residual r, the rss is less by w r² / (1 - h) (Belsley, Kuh and Welsch, 1980).
Both subtractions can cancel, and so can the residual itself.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxols.core.matrices import dot, nonzero
from jaxols.core.pair import Number, Pair, exponent_above, power_of_two, rounded
from jaxols.core.passes import Greatest, Pass, Products, Total
from jaxols.core.rows import Plan, Rows
from jaxols.inference.sandwich import Bread, allowed_growth, cancellation, centred_row
from jaxols.solve.solution import Solution, residual_df


class Influence(NamedTuple):
    residual: Float[Array, "*rows"]
    leverage: Float[Array, "*rows"]
    rest: Float[Array, "*rows"]  # 1 - leverage
    others: Float[Array, "*rows"]  # the share of the rss that is left without the row


def of_rows(plan: Plan, operands: tuple) -> tuple[Influence, Bool[Array, " n"]]:
    """From a sharpened solution, its `RSS`, whether it was wanted, and its rows. The last result repeats the third."""
    solution, rss, is_wanted, *rows = operands
    bread = Bread.of(plan, solution)
    found = jax.vmap(lambda row: _of_row(plan, row, bread, rss)[1])(Rows(*rows))
    return jax.tree.map(lambda a: a.astype(plan.dtype), found), jnp.broadcast_to(is_wanted, found.rest.shape)


def _of_row(plan: Plan, row: Rows, bread: Bread, rss: Number) -> tuple[Bool[Array, ""], Influence]:
    used, z, residual, weight = centred_row(plan, row, bread)
    turned, scaled = dot(z, bread.root), residual * _unit(bread)
    leverage = dot(turned, turned) * weight
    rest = -leverage + jnp.ones_like(weight)
    whole = rss * rest
    others = rounded(whole - scaled * weight * scaled) / nonzero(rounded(whole))
    return used, Influence(rounded(residual), rounded(leverage), rounded(rest), others)


def _unit(bread: Bread) -> Float[Array, ""]:
    """Brings the residuals' norm near 1, and rounds nothing."""
    return power_of_two(exponent_above(bread.per_norm), bread.per_norm.dtype)


def _growth_terms(plan: Plan, row: Rows, bread: Bread) -> tuple[Total, Greatest, Greatest]:
    used, own = _of_row(plan, row, bread, (_unit(bread) / bread.per_norm) ** 2)
    return Total(used.astype(np.int32)), Greatest(_odds(used, own.rest)), Greatest(_odds(used, own.others))


def _odds(used: Array, left: Array) -> Array:
    """What was subtracted from 1, over what is left."""
    return jnp.where(used & (left == left), (1 - left) / jnp.maximum(left, jnp.finfo(left.dtype).eps), 0)


def _needs_sharpening(plan: Plan, totals: Any, bread: Bread, solution: Solution) -> Bool[Array, ""]:
    (nobs, of_rest, of_others), df = totals, residual_df(solution)
    cond, terms = jnp.where(solution.cond < np.inf, solution.cond, 1), cancellation(solution)
    growth = jnp.maximum(cond**2 * (1 + of_rest), terms + jnp.where(df > 1, terms**2 + 1, 0) * of_others)
    return (df > 0) & (nobs == solution.nobs) & (growth > allowed_growth(plan.dtype))


def _square(plan: Plan, row: Rows, bread: Bread) -> Products:
    _, _, residual, weight = centred_row(plan, row, bread)
    scaled: Pair = residual * _unit(bread)
    return Products(scaled * weight, scaled)


NEEDS_SHARPENING = Pass(Bread.prepare, _growth_terms, _needs_sharpening)
"""Whether plain arithmetic may fall short of the promise in some row."""

RSS = Pass(Bread.prepare, _square, lambda plan, total, *_: total)
"""Of a sharpened solution, in the unit of `_unit`."""
