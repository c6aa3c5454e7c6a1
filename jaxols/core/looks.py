"""The looks that a fit can get, and which of them it needs. Every fit gets the first; few need more."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core import cholesky, exact, one_loop, polish, small, solver
from jaxols.core.moments import Sums, moments, reads_in_place
from jaxols.core.pair import power_of_two
from jaxols.core.rows import Plan, Source
from jaxols.core.small import Small, settle
from jaxols.core.solution import Need, Solution, Status, batch_first, batch_last, code, fields

# OK's promise alone would allow greater losses in float64. These keep the plain pass near 12 digits.
_PLAIN_INVERSE_LOSS = 1e3
_PLAIN_RSS_LOSS = 1e5
_POLISHED_INVERSE_LOSS = 2e7


FURTHER = (Need.GUARD, Need.DOUBLE_WORD, Need.POLISH)


def first_look(source: Source, ridge: Array | None, plan: Plan, guarded: bool) -> Solution:
    """One pass in working precision."""
    sums = moments(source, plan, guarded=guarded, dense=ridge is not None)
    return judged(sums, ridge, plan, source.shape[1], guarded, reads_in_place(source))


def again(need: Need, source: Source, ridge: Array | None, plan: Plan, solution: Solution) -> dict[str, Array]:
    """The fields of the solution that a further look changes."""
    if need == Need.POLISH:
        polished = batch_first(polish.polish(source, plan, batch_last(solution)))
        return {name: getattr(polished, name) for name in polish.CHANGES}
    if need == Need.GUARD:
        solution = first_look(source, ridge, plan, True)
    else:
        solution = judge_exact(*exact.exact_moments(source, plan), ridge, plan, source.shape[1])
    return fields(solution)


def wants(need: Need, solution: Any) -> Any:
    """Which fits of a solution need this look next."""
    return solution.need >= need.value if need == Need.POLISH else solution.need == need.value


@functools.partial(jax.jit, static_argnames=("plan", "n", "guarded", "in_place"), inline=True)
def judged(sums: Sums, ridge: Array | None, plan: Plan, n: int, guarded: bool, in_place: bool) -> Solution:
    """judge_plain, with the batch first."""

    def judge(sums: Sums, ridge: Array | None) -> Solution:
        look = functools.partial(judge_plain, plan=plan, n=n, guarded=guarded, in_place=in_place)
        return batch_first(one_loop.run(plan, look, sums, ridge))

    if ridge is not None:
        sums, ridge = _spread((sums, ridge))
    if len(sums.zz) < cholesky.LIBRARY_FROM or sums.zz.shape[-1] == 1:
        return judge(sums, ridge)
    # A library wants each large matrix in one piece of memory, so here the batch stays in front throughout.
    each = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0)[..., None], _spread((sums, ridge)))
    return jax.tree.map(lambda a: a[:, 0], jax.vmap(judge)(*each))


def _spread(tree: Any) -> Any:
    """Each fit gets its own copy of what they share."""
    fits = max(a.shape[-1] for a in jax.tree.leaves(tree))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], fits)), tree)


def _penalty(ridge: Array, sums: Sums) -> Array:
    """Of each column of [1, X]. A ridge that is not valid spoils the solution, and the second look names the cause."""
    return jnp.where(small.position(len(sums.x_origin) + 1) > 0, jnp.where(ridge < 0, np.nan, ridge), 0)


def judge_plain(
    sums: Sums,
    ridge: Array | None,
    plan: Plan,
    n: int,
    guarded: bool = True,
    in_place: bool = False,
    min_obs: Any = 1,
    can_polish: bool = True,
) -> Solution:
    """Solve plain moments, and decide which look each fit needs next. The batch is last."""
    unshifted = in_place and not guarded
    noise = max(min(n, plan.block_rows) / 8, 4) * float(jnp.finfo(plan.dtype).eps)
    coef_limit, stderr_limit = (error / noise for error in solver.promise(plan.dtype))
    solution, loss = solver.solve(sums, None if ridge is None else _penalty(ridge, sums), plan, noise, min_obs)
    if unshifted:
        offset = jnp.sqrt(1 + jnp.where(sums.y_origin == 0, 0, sums.nobs * sums.y_origin**2 / sums.yy))
        loss = loss._replace(coef=loss.coef * offset, rss=(loss.rss + 1) * offset)
    loss = settle(loss)
    done = (
        (loss.inverse <= _PLAIN_INVERSE_LOSS)
        & (loss.rss <= _PLAIN_RSS_LOSS)
        & (loss.inverse + loss.rss <= stderr_limit)
        & (loss.coef <= coef_limit / 2)
    )
    residual_gain = polish.residual_gain(plan.dtype, n)
    gain = noise * loss.inverse + residual_gain
    polishable = (loss.inverse <= min(stderr_limit, _POLISHED_INVERSE_LOSS)) & (loss.coef * gain <= coef_limit / 2)
    # The polish subtracts the first solution's error from the residuals, which must leave a perfect fit's at rounding.
    eps = float(jnp.finfo(plan.dtype).eps)
    polishable &= (loss.rss * noise < 0.1) | (loss.inverse**2 * loss.cancellation <= 16 * eps**2 / noise**3)
    if plan.dtype == np.float64:  # a coefficient far below its standard error keeps 13 digits of its own
        polishable &= (loss.rss * noise >= 0.1) | (loss.inverse * loss.own <= (125 / residual_gain) ** 2)
    need = code(
        done, Need.NOTHING, code(polishable if can_polish and ridge is None else False, Need.POLISH, Need.DOUBLE_WORD)
    )
    need = code(loss.constant * noise < 0.1, need, Need.DOUBLE_WORD)
    need = code(solution.status == Status.TOO_FEW_ROWS.value, Need.NOTHING, need)
    need = code(settle(_in_range(sums)), need, Need.DOUBLE_WORD)
    if not guarded:
        spoilt = need != Need.NOTHING.value if unshifted else jnp.isnan(small.total(small.diagonal(sums.zz)) + sums.yy)
        need = code(spoilt, Need.GUARD, need)
    return solver.finish(solution, solution.status, need)


def _in_range(sums: Sums) -> Array:
    """Whether the sums are finite and clear of overflow and underflow, and their zeros are true ones."""
    high = 2.0 ** (jnp.finfo(sums.yy.dtype).maxexp * 3 // 4)
    x_squares, weight = small.diagonal(sums.zz)[1:], sums.zz[0, 0]

    def fine(square: Small, origin: Small, crosses: Small) -> Small:
        return ((square > 1 / high) | (square + crosses == 0)) & (square + origin**2 * weight < high)

    x_fine = settle(small.every(fine(x_squares, sums.x_origin, abs(sums.zz[0, 1:]) + abs(sums.zy[1:]))))
    y_fine = fine(sums.yy, sums.y_origin, small.total(abs(sums.zy)))
    # Tiny values of both signs can vanish from every sum if both x and y have them.
    vanished = small.some(x_squares + sums.x_origin**2 == 0) & (sums.yy + sums.y_origin**2 == 0)
    weight_fine = (weight > high**-0.2) & (weight < high**0.2)
    return (x_fine & y_fine & weight_fine & ~vanished) | ((sums.nobs == 0) & (weight == 0))


@functools.partial(jax.jit, static_argnames=("plan", "n"))
def judge_exact(
    sums: Sums, survey: exact.Survey, ridge: Array | None, plan: Plan, n: int, min_obs: Any = 1, can_polish: Any = True
) -> Solution:
    """Solve double-word moments. The batch is first."""
    noise = exact.noise(plan.dtype, n)
    coef_limit, stderr_limit = (error / noise for error in solver.promise(plan.dtype))
    penalty = None
    if ridge is not None:
        sums, survey, ridge = _spread((sums, survey, ridge))
        penalty = _times(_penalty(ridge, sums), -2 * (survey.unit[0] + survey.unit[:-1]))
    solution, loss = solver.solve(sums, penalty, plan, noise, min_obs)
    solution = _in_own_units(solution, survey.unit, plan)
    trusted = ((loss.coef <= coef_limit / 2) & (loss.inverse <= stderr_limit / 2)) | (solution.rank == 0)
    # Only a polish finds residuals that large terms hide.
    can_polish = jnp.asarray(can_polish & (ridge is None))
    trusted &= can_polish | (loss.rss <= stderr_limit) | (loss.cancellation < (100 if ridge is not None else 5))
    trusted &= sums.nobs < jnp.iinfo(sums.nobs.dtype).max  # where a count stops
    status = jnp.where(trusted | (solution.status == Status.TOO_FEW_ROWS), solution.status, Status.ILL_CONDITIONED)
    status = jnp.where(survey.finite & ~small.some(jnp.isinf(solution.coef)), status, Status.NON_FINITE)
    status = jnp.where(survey.negative_weight, Status.INVALID_WEIGHTS, status)
    need = jnp.where((loss.rss <= stderr_limit / 100) | ~trusted | ~can_polish, Need.NOTHING, Need.POLISH_RESIDUALS)
    if ridge is not None:
        status = jnp.where(ridge < 0, Status.INVALID_WEIGHTS, jnp.where(ridge < np.inf, status, Status.NON_FINITE))
    return batch_first(solver.finish(solution, status, need))


def _times(x: Array, exponent: Array) -> Array:
    return x * power_of_two(exponent // 2, x.dtype) * power_of_two(exponent - exponent // 2, x.dtype)


def _in_own_units(solution: Solution, unit: Array, plan: Plan) -> Solution:
    weight, y = unit[0], unit[-1]
    columns = jnp.where(np.arange(len(unit))[:, None] > 0, unit, 0)
    design = columns[0 if plan.intercept else 1 : -1]
    return solution._replace(
        coef=_times(solution.coef, y - design),
        shifted_coef=_times(solution.shifted_coef, y - design),
        stderr=_times(solution.stderr, -weight - design),
        root=_times(solution.root, (-weight - design)[:, None]),
        residual_norm=_times(solution.residual_norm, y + weight),
        total_norm=_times(solution.total_norm, y + weight),
        origin=_times(solution.origin, columns[1:]),
        exponent=solution.exponent + columns + weight,
    )
