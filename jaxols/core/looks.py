"""The looks that a fit can get, and which of them it needs. Every fit gets the first; few need more."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core import cholesky, exact, polish, small, solver
from jaxols.core.moments import Moments, moments, reads_in_place
from jaxols.core.pair import power_of_two
from jaxols.core.rows import Plan, Source
from jaxols.core.small import Small, settle
from jaxols.core.solution import Need, Solution, Status, batch_first, batch_last, code

# OK's promise alone would allow greater losses in float64. These keep the plain pass near 12 digits.
_PLAIN_INVERSE_LOSS = 1e3
_PLAIN_RSS_LOSS = 1e5
_POLISHED_INVERSE_LOSS = 2e7


def first_look(source: Source, plan: Plan, guarded: bool) -> Solution:
    """One pass in working precision."""
    return judged(moments(source, plan, guarded=guarded), plan, source.shape[1], guarded, reads_in_place(source))


@functools.partial(jax.jit, static_argnames=("plan", "n", "guarded", "unshifted"), inline=True)
def judged(sums: Moments, plan: Plan, n: int, guarded: bool, unshifted: bool) -> Solution:
    """judge_plain, with the batch first."""

    def judge(sums: Moments) -> Solution:
        return batch_first(judge_plain(sums, plan, n, guarded, unshifted))

    if len(sums.zz) < cholesky.LIBRARY_FROM or sums.zz.shape[-1] == 1:
        return judge(sums)
    # A library wants each large matrix in one piece of memory, so here the batch stays in front throughout.
    each = jax.tree.map(
        lambda a: jnp.moveaxis(jnp.broadcast_to(a, (*a.shape[:-1], len(sums.yy))), -1, 0)[..., None], sums
    )
    return jax.tree.map(lambda a: a[:, 0], jax.vmap(judge)(each))


def look_again(need: Need, source: Source, plan: Plan, solution: Solution) -> dict[str, Array]:
    """The fields of the solution that a further look changes."""
    if need == Need.POLISH:
        polished = batch_first(polish.polish(source, plan, batch_last(solution)))
        return {name: getattr(polished, name) for name in polish.CHANGES}
    if need == Need.GUARD:
        solution = first_look(source, plan, True)
    else:
        solution = _judge_exact(*exact.exact_moments(source, plan), plan, source.shape[1])
    return {name: field for name, field in solution._asdict().items() if field is not None}


def wants(need: Need, solution: Any) -> Any:
    """Which fits of a solution need this look next."""
    return solution.need >= need.value if need == Need.POLISH else solution.need == need.value


def judge_plain(sums: Moments, plan: Plan, n: int, guarded: bool, unshifted: bool) -> Solution:
    """Solve plain moments, and decide which look each fit needs next. The batch is last."""
    noise = max(min(n, plan.block_rows) / 8, 4) * float(jnp.finfo(plan.dtype).eps)
    coef_limit, stderr_limit = (error / noise for error in solver.promise(plan.dtype))
    solution, loss = solver.solve(sums, plan, noise)
    if unshifted and not guarded:
        offset = jnp.sqrt(1 + jnp.where(sums.y_origin == 0, 0, sums.nobs * sums.y_origin**2 / sums.yy))
        loss = loss._replace(coef=loss.coef * offset, rss=(loss.rss + 1) * offset)
    loss = settle(loss)
    done = (
        (loss.inverse <= _PLAIN_INVERSE_LOSS)
        & (loss.rss <= _PLAIN_RSS_LOSS)
        & (loss.inverse + loss.rss <= stderr_limit)
        & (loss.coef <= coef_limit / 2)
    )
    gain = noise * loss.inverse + polish.residual_gain(plan.dtype, n)
    polishable = (loss.inverse <= min(stderr_limit, _POLISHED_INVERSE_LOSS)) & (loss.coef * gain <= coef_limit / 2)
    # The polish subtracts the first solution's error from the residuals, which must leave a perfect fit's at rounding.
    eps = float(jnp.finfo(plan.dtype).eps)
    polishable &= (loss.rss * noise < 0.1) | (loss.inverse**2 * loss.cancellation <= 16 * eps**2 / noise**3)
    need = code(done, Need.NOTHING, code(polishable, Need.POLISH, Need.DOUBLE_WORD))
    need = code(loss.constant * noise < 0.1, need, Need.DOUBLE_WORD)
    need = code(solution.status == Status.TOO_FEW_ROWS.value, Need.NOTHING, need)
    need = code(settle(_in_range(sums)), need, Need.DOUBLE_WORD)
    if not guarded:
        spoilt = need != Need.NOTHING.value if unshifted else jnp.isnan(small.total(small.diagonal(sums.zz)) + sums.yy)
        need = code(spoilt, Need.GUARD, need)
    return solver.finish(solution, solution.status, need)


def _in_range(sums: Moments) -> Array:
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
def _judge_exact(sums: Moments, survey: exact.Survey, plan: Plan, n: int) -> Solution:
    noise = exact.noise(plan.dtype, n)
    coef_limit, stderr_limit = (error / noise for error in solver.promise(plan.dtype))
    solution, loss = solver.solve(sums, plan, noise)
    solution = _in_own_units(solution, survey.unit, plan)
    trusted = ((loss.coef <= coef_limit / 2) & (loss.inverse <= stderr_limit / 2)) | (solution.rank == 0)
    status = jnp.where(trusted | (solution.status == Status.TOO_FEW_ROWS), solution.status, Status.ILL_CONDITIONED)
    status = jnp.where(survey.finite & ~small.some(jnp.isinf(solution.coef)), status, Status.NON_FINITE)
    status = jnp.where(survey.negative_weight, Status.INVALID_WEIGHTS, status)
    need = jnp.where(loss.rss <= stderr_limit / 100, Need.NOTHING, Need.POLISH_RESIDUALS)
    return batch_first(solver.finish(solution, status, need))


def _in_own_units(solution: Solution, unit: Array, plan: Plan) -> Solution:
    def times(x: Array, exponent: Array) -> Array:
        return x * power_of_two(exponent // 2, plan.dtype) * power_of_two(exponent - exponent // 2, plan.dtype)

    weight, y = unit[0], unit[-1]
    columns = jnp.where(np.arange(len(unit))[:, None] > 0, unit, 0)
    design = columns[0 if plan.intercept else 1 : -1]
    return solution._replace(
        coef=times(solution.coef, y - design),
        shifted_coef=times(solution.shifted_coef, y - design),
        stderr=times(solution.stderr, -weight - design),
        root=times(solution.root, (-weight - design)[:, None]),
        residual_norm=times(solution.residual_norm, y + weight),
        total_norm=times(solution.total_norm, y + weight),
        origin=times(solution.origin, columns[1:]),
        exponent=solution.exponent + columns + weight,
    )
