"""The ladder of precision. Every fit gets the plain stage, whose acceptance test says whether it needs another."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core.matrices import diagonal, position, prepend
from jaxols.core.pair import times_power_of_two
from jaxols.core.passes import Pass
from jaxols.core.rows import Plan
from jaxols.moments.double_word import (
    EQUILIBRATION,
    Equilibration,
    double_word_moments,
    double_word_terms,
    given_equilibration,
)
from jaxols.moments.moments import Moments, Origin, Units, plain_moments, plain_terms, sampled_origin
from jaxols.solve.errors import Amplification, promise
from jaxols.solve.least_squares import solve
from jaxols.solve.refinement import REFINEMENT
from jaxols.solve.solution import Fields, Solution, Stage, Status, choose, fields, finished

Run = Callable[[Pass, Any], Any]
"""A back end's way to run a pass, with what it is given, on the rows of some fits."""

# The amplifications that each stage accepts where its arithmetic is no wider than its results. OK's promise alone would
# allow more in float64. These keep the plain stage near 12 digits, and the coefficients of a refined fit at 13.
_PLAIN_INVERSE = 1e3
_PLAIN_RSS = 1e5
_REFINED_INVERSE = 2e7
# Refinement does not mend the covariance. With few columns, double-word sums do for little more.
_FEW_COLUMNS, _REFINED_INVERSE_OF_FEW = 8, 1e5
# In wider arithmetic only the promise counts. On `tests.reference.hard_batch`, errors reach about their estimate.
_MARGIN = 16

_WORTH_SHARING = 64  # fits times columns; a smaller design is factored in every lane in the time of factoring it once


def sharing_axes(batch: tuple[int, ...], own: tuple[int, ...], p: int) -> tuple[int, ...]:
    """The axes along which an input of the batch shape own is the same, if it pays to do its work only once."""
    axes = tuple(axis for axis, size in enumerate(batch) if size > own[axis])
    return axes if math.prod(batch[axis] for axis in axes) * p >= _WORTH_SHARING else ()


def further_stages(plan: Plan, has_ridge: bool) -> list[tuple[Stage, Plan]]:
    """What may follow the plain stage, in order. Responses with gaps of their own then start again, unshared."""
    stages = [Stage.DOUBLE_WORD, Stage.REFINEMENT] if can_refine(plan, has_ridge) else [Stage.DOUBLE_WORD]
    ladder = [(stage, plan) for stage in stages]
    if plan.shared:
        ladder += [(stage, plan._replace(shared=False)) for stage in (Stage.PLAIN, *stages)]
    return ladder


def wants(stage: Stage, solution: Solution) -> Any:
    """Which fits need this stage next."""
    return solution.next_stage >= stage.value if stage == Stage.REFINEMENT else solution.next_stage == stage.value


def run_stage(stage: Stage, run: Run, ridge: Any, before: Solution | None) -> Fields:
    """The fields of the solution that this stage changes."""
    if stage == Stage.PLAIN:
        return run(PLAIN, ridge)
    if stage == Stage.DOUBLE_WORD:
        return run(DOUBLE_WORD, (run(EQUILIBRATION, None), ridge))
    return run(REFINEMENT, before)


def solve_plain(moments: Moments, ridge: Array | None, plan: Plan, min_obs: Any = 1, has_rows: bool = True) -> Solution:
    """Solve plain moments, and decide which stage the fit needs next."""
    solution, growth = solve(moments, _penalty(ridge, moments, plan), plan, min_obs)
    next_stage: Any = Stage.DOUBLE_WORD
    if has_rows and can_refine(plan, ridge is not None):
        next_stage = choose(_is_refinable(growth, moments, plan), Stage.REFINEMENT, next_stage)
    next_stage = choose(_is_accurate(growth, moments.noise, plan), Stage.DONE, next_stage)
    next_stage = choose(growth.constant * moments.noise < 0.1, next_stage, Stage.DOUBLE_WORD)
    next_stage = choose(solution.status == Status.TOO_FEW_ROWS.value, Stage.DONE, next_stage)
    next_stage = choose(_is_in_range(moments), next_stage, Stage.DOUBLE_WORD)
    if plan.shared:
        next_stage = choose(moments.yy == moments.yy, next_stage, Stage.PLAIN)
    return finished(solution._replace(next_stage=next_stage, ridge=ridge), plan)


def solve_double_word(
    moments: Moments, ridge: Array | None, plan: Plan, min_obs: Any = 1, has_rows: Any = True, is_short: Any = True
) -> Solution:
    """Solve double-word moments in their units. What this stage cannot vouch for is ILL_CONDITIONED.

    The rows of a fit that is not short are read again only where the promise needs that.
    """
    assert moments.scale is not None
    units, has_infinity, has_negative_weight = moments.scale
    coef_limit, stderr_limit = (error / moments.noise for error in promise(plan.dtype))
    penalty = penalty_in_units(ridge, moments, plan)
    solution, growth = solve(moments, penalty, plan, min_obs)

    trusted = ((growth.coef <= coef_limit / 2) & (growth.inverse <= stderr_limit / 2)) | (solution.rank == 0)
    trusted &= moments.nobs < jnp.iinfo(moments.nobs.dtype).max  # where a count stops
    if penalty is not None:
        trusted &= (penalty < np.inf).all()  # in these units it may overflow
    # Only the rows can give residuals that large terms hide.
    may_refine = jnp.asarray(has_rows & can_refine(plan, ridge is not None))
    little_cancels = growth.cancellation < (5 if ridge is None else 100)
    has_residuals = (growth.rss <= stderr_limit) | little_cancels | _is_rounding(growth, moments.noise, plan)
    trusted &= may_refine | has_residuals
    gains = ~has_residuals | (is_short & ~(growth.rss <= stderr_limit / 100))
    next_stage = choose(may_refine & trusted & gains, Stage.RESIDUALS, Stage.DONE)

    status = choose(trusted | (solution.status == Status.TOO_FEW_ROWS.value), solution.status, Status.ILL_CONDITIONED)
    status = choose(has_negative_weight, Status.INVALID_WEIGHTS, choose(has_infinity, Status.NON_FINITE, status))
    if ridge is not None:
        status = choose(ridge < 0, Status.INVALID_WEIGHTS, choose(ridge < np.inf, status, Status.NON_FINITE))
    solution = _in_own_units(solution, units, plan)
    return finished(solution._replace(status=status, next_stage=next_stage, ridge=ridge), plan)


def can_refine(plan: Plan, has_ridge: bool) -> bool:
    """Refinement reads the factor as it is stored, and results narrower than their arithmetic have no need of it."""
    return not has_ridge and plan.working == plan.dtype


def _penalty(ridge: Array | None, moments: Moments, plan: Plan) -> Array | None:
    """Of each coefficient. A ridge that is not valid spoils the solution, and the double-word stage names the cause."""
    if ridge is None:
        return None
    is_slope = position(len(moments.origin.x) + plan.intercept) >= int(plan.intercept)
    return jnp.where(is_slope, jnp.where(ridge < 0, np.nan, ridge.astype(plan.working)), 0)


def penalty_in_units(ridge: Array | None, moments: Moments, plan: Plan) -> Array | None:
    """For double-word moments."""
    assert moments.scale is not None
    penalty, units = _penalty(ridge, moments, plan), moments.scale.units
    return None if penalty is None else times_power_of_two(penalty, -2 * (units.weight + _column_units(units, plan)))


def _is_accurate(growth: Amplification, noise: Any, plan: Plan) -> Array:
    coef_limit, stderr_limit = (error / noise for error in promise(plan.dtype))
    if plan.working != plan.dtype:
        coef_limit, stderr_limit = coef_limit / _MARGIN, stderr_limit / _MARGIN
        has_norms = ((growth.rss <= stderr_limit) | _is_rounding(growth, noise, plan)) & (growth.tss <= stderr_limit)
        return (growth.coef <= coef_limit) & (growth.inverse <= stderr_limit) & (has_norms | plan.coef_only)
    rss = 0.0 if plan.coef_only else jnp.maximum(growth.rss, growth.tss)
    within_promise = (growth.coef <= coef_limit / 2) & (growth.inverse + rss <= stderr_limit)
    return within_promise & (growth.inverse <= _PLAIN_INVERSE) & (rss <= _PLAIN_RSS)


def _is_rounding(growth: Amplification, noise: Any, plan: Plan) -> Array:
    """Whether the error of the residual norm is no more than y's own rounding, as it can be in wider arithmetic."""
    return (
        noise * growth.cancellation * (1 + jnp.sqrt(growth.inverse) / 4) <= (2 * float(jnp.finfo(plan.dtype).eps)) ** 2
    )


def _is_refinable(growth: Amplification, moments: Moments, plan: Plan) -> Array:
    """Whether one step, which multiplies the error by noise * growth.inverse, is enough."""
    noise, most = moments.noise, _REFINED_INVERSE if len(moments.origin.x) > _FEW_COLUMNS else _REFINED_INVERSE_OF_FEW
    coef_limit, stderr_limit = (error / noise for error in promise(plan.dtype))
    has_covariance = growth.inverse <= jnp.minimum(stderr_limit, most)
    converges = growth.coef * noise * growth.inverse <= coef_limit / 2
    # The step subtracts the first solution's error from the residuals, which must leave a perfect fit's at rounding.
    eps = float(jnp.finfo(plan.dtype).eps)
    resolves = (growth.rss * noise < 0.1) | (growth.inverse**2 * growth.cancellation * noise <= (4 * eps / noise) ** 2)
    return has_covariance & converges & resolves & (growth.tss <= jnp.minimum(stderr_limit, _PLAIN_RSS))


def _is_in_range(moments: Moments) -> Array:
    """Whether the sums are finite and clear of overflow and underflow, and their zeros are true ones."""
    high = 2.0 ** (jnp.finfo(moments.yy.dtype).maxexp * 3 // 4)
    x_squares, weight, origin = diagonal(moments.zz)[1:], moments.zz[0, 0], moments.origin

    def fine(square: Array, origin: Array, crosses: Array) -> Array:
        return ((square > 1 / high) | (square + crosses == 0)) & (square + origin**2 * weight < high)

    x_fine = fine(x_squares, origin.x, abs(moments.zz[0, 1:]) + abs(moments.zy[1:])).all()
    y_fine = fine(moments.yy, origin.y, abs(moments.zy).sum())
    # Tiny values of both signs can vanish from every sum if both x and y have them.
    vanished = (x_squares + origin.x**2 == 0).any() & (moments.yy + origin.y**2 == 0)
    weight_fine = (weight > high**-0.2) & (weight < high**0.2)
    return (x_fine & y_fine & weight_fine & ~vanished) | ((moments.nobs == 0) & (weight == 0))


def _column_units(units: Units, plan: Plan) -> Array:
    return prepend(0, units.x) if plan.intercept else units.x


def _in_own_units(solution: Solution, units: Units, plan: Plan) -> Solution:
    columns = _column_units(units, plan)
    exponents = {
        "coef": units.y - columns,
        "shifted_coef": units.y - columns,
        "stderr": -units.weight - columns,
        "root": (-units.weight - columns)[:, None],
        "residual_norm": units.y + units.weight,
        "total_norm": units.y + units.weight,
        "x_origin": units.x,
        "y_origin": units.y,
    }
    scaled = {name: times_power_of_two(getattr(solution, name), exponent) for name, exponent in exponents.items()}
    return solution._replace(exponent=solution.exponent + prepend(0, units.x) + units.weight, **scaled)


def _finish_plain(plan: Plan, totals: dict[str, Any], origin: Origin, ridge: Array | None) -> Fields:
    return fields(solve_plain(plain_moments(plan, totals, origin), ridge, plan))


def _finish_double_word(plan: Plan, totals: dict[str, Any], found: Equilibration, given: tuple[Any, Any]) -> Fields:
    return fields(solve_double_word(double_word_moments(plan, totals, found), given[1], plan))


PLAIN = Pass(sampled_origin, plain_terms, _finish_plain)
DOUBLE_WORD = Pass(given_equilibration, double_word_terms, _finish_double_word)
