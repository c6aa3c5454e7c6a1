"""For where a solution's last digits matter: residuals far below the fitted terms, or a leverage near 1.

The fit is solved again in double-word arithmetic, and its scores and diagnostics are then formed so too.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxols.core import pair
from jaxols.core.matrices import nonzero, pack_triangle, prepend, unpack_triangle
from jaxols.core.pair import Pair, times_power_of_two
from jaxols.core.passes import Pass
from jaxols.core.rows import Plan
from jaxols.moments.double_word import Equilibration, double_word_moments, double_word_terms
from jaxols.moments.moments import Moments, Origin
from jaxols.solve.cholesky import cholesky, regress
from jaxols.solve.equations import Equations
from jaxols.solve.least_squares import penalised
from jaxols.solve.solution import Fields, Solution
from jaxols.solve.stages import penalty_in_units

Given = tuple[Equilibration, Solution]


def _about_own_origin(plan: Plan, sample: Any, given: Given) -> Equilibration:
    found, solution = given
    return found._replace(origin=Origin(*(a.astype(plan.working) for a in (solution.x_origin, solution.y_origin))))


def rests(plan: Plan, moments: Moments, solution: Solution) -> Fields:
    """What the solution lacks of that of these double-word moments, which are about its origin."""
    assert moments.scale is not None
    equations, units = Equations.of(moments, plan), moments.scale.units
    penalty = penalty_in_units(solution.ridge, moments, plan)
    factor = cholesky(penalised(equations.gram, penalty), equations.slack[equations.own])
    coef, columns = regress(factor, equations.cross, equations.yy)[0], prepend(0, units.x)[equations.own]
    length = pair.sqrt(factor.reciprocal_pivot.hi)
    root = factor.V * (length + factor.reciprocal_pivot.lo / nonzero(2 * length.hi))

    def rest(exact: Pair, exponent: Array, stored: Array) -> Array:
        scaled = times_power_of_two(stored.astype(plan.working), -exponent)
        return jnp.where((factor.kept == solution.kept).all(), times_power_of_two((exact - scaled).hi, exponent), 0)

    root_rest = jnp.where(
        solution.kept, rest(root, (-units.weight - columns)[:, None], unpack_triangle(solution.root)), 0
    )
    return {"coef_rest": rest(coef, units.y - columns, solution.shifted_coef), "root_rest": pack_triangle(root_rest)}


def _finish(plan: Plan, totals: Any, found: Equilibration, given: Given) -> Fields:
    return rests(plan, double_word_moments(plan, totals, found), given[1])


SHARPENING = Pass(_about_own_origin, double_word_terms, _finish)
