"""One step of iterative refinement, from residuals in double-word arithmetic (Björck, 1967).

With r = y - Zb, it adds root root' Z'Wr to b. That restores the digits that the normal equations lose to mild
collinearity or to a near-perfect fit, for work that grows only linearly with the columns.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxols.core import pair
from jaxols.core.matrices import dot, greatest, nonzero, prepend, unpack_symmetric, unpack_triangle
from jaxols.core.pair import exponent_above, power_of_two, times_power_of_two
from jaxols.core.passes import Pass, Products, Total
from jaxols.core.rows import Plan, Rows
from jaxols.moments.double_word import scaled_row
from jaxols.moments.moments import Origin, Units, is_used
from jaxols.solve.errors import promise
from jaxols.solve.least_squares import raw_coef
from jaxols.solve.solution import Solution, Stage, Status, choose, refreshed, residual_df, stored, with_rounding


class _Start(NamedTuple):
    """The solution so far, in units in which each column of X has a weighted norm near 1."""

    origin: Origin
    units: Units
    coef: Float[Array, " p+1"]  # of [1, X - origin]


def _start(plan: Plan, sample: Rows, solution: Solution) -> _Start:
    exponent, limit = solution.exponent.astype(np.int32), -jnp.finfo(plan.working).minexp
    coef = solution.shifted_coef if plan.intercept else prepend(0, solution.shifted_coef)
    y_norm = jnp.maximum(greatest(abs(times_power_of_two(coef, exponent))), solution.residual_norm)
    weight_unit = jnp.zeros_like(exponent[0]) if sample.weights is None and sample.fade is None else exponent[0]
    x_unit, y_unit = (jnp.clip(a - weight_unit, -limit, limit) for a in (exponent[1:], exponent_above(y_norm)))
    coef = times_power_of_two(coef, prepend(0, x_unit) - y_unit)
    return _Start(Origin(solution.x_origin, solution.y_origin), Units(weight_unit, x_unit, y_unit), coef)


def _terms(plan: Plan, row: Rows, start: _Start) -> dict[str, Any]:
    used = is_used(plan, row)
    z, y = scaled_row(plan, row, start.origin, start.units, used)
    residual = y - dot(z, start.coef)
    raw_y = y.hi + z.hi[0] * (start.origin.y * power_of_two(-start.units.y, plan.working))
    terms = {"gradient": Products(z, residual), "square": Products(residual, residual), "raw_y": Total(raw_y**2)}
    return terms if row.fade is None else terms | {"fade": Total(jnp.where(used, row.fade, 0))}


def _step(plan: Plan, totals: dict[str, Any], start: _Start, solution: Solution) -> dict[str, Array]:
    own, units = slice(0 if plan.intercept else 1, None), start.units
    z_unit, gradient = prepend(0, units.x)[own], totals["gradient"].hi[own]
    root = jnp.where(solution.kept, unpack_triangle(solution.root), 0)
    unit_root = times_power_of_two(root, (units.weight + z_unit)[:, None])
    uncorrelated = dot(gradient, unit_root)
    rss = jnp.maximum(totals["square"].hi - dot(uncorrelated, uncorrelated), 0)
    coef = pair.two_sum(solution.shifted_coef, times_power_of_two(dot(unit_root, uncorrelated), units.y - z_unit))

    # rss has the rounding of the part that was subtracted from it. That must be small, or no more than y's own.
    eps, has_residuals = float(jnp.finfo(plan.working).eps), solution.nobs > solution.rank
    slip = dot(eps * abs(gradient), abs(unit_root))
    drift = jnp.sqrt(rss + dot(slip, 2 * abs(uncorrelated) + slip)) - jnp.sqrt(rss)
    allowed = jnp.maximum(promise(plan.dtype)[1] * jnp.sqrt(rss), 4 * eps * jnp.sqrt(totals["raw_y"]))

    if solution.effective_nobs is not None:
        rss *= solution.effective_nobs / nonzero(totals["fade"])

    improves = solution.next_stage == Stage.REFINEMENT.value
    changed = {
        "coef": jnp.where(improves & (solution.coef == solution.coef), raw_coef(coef, start.origin), solution.coef),
        "shifted_coef": jnp.where(improves, coef.hi, solution.shifted_coef),
        "residual_norm": jnp.where(has_residuals, times_power_of_two(jnp.sqrt(rss), units.y + units.weight), 0),
        "status": choose((drift <= allowed) | ~has_residuals, solution.status, Status.ILL_CONDITIONED),
        "next_stage": jnp.zeros_like(solution.next_stage),
    }
    meat = None if solution.meat is None else unpack_symmetric(solution.meat)
    solution = refreshed(solution._replace(root=root, meat=meat, **changed))
    unit_error = refreshed(solution._replace(residual_norm=jnp.sqrt(residual_df(solution)))).stderr
    solution = with_rounding(solution, unit_error, plan)
    return stored(
        {name: getattr(solution, name) for name in (*changed, "stderr", "r2", "is_exact", "is_rounding")}, plan.dtype
    )


REFINEMENT = Pass(_start, _terms, _step)
