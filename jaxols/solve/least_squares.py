"""Least squares from the moments, with an estimate of the digits lost. One code serves every precision."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxols.core.matrices import count, dot, greatest, nonzero, position, where
from jaxols.core.pair import Number, exponent_above, reciprocal, rounded
from jaxols.core.rows import Plan
from jaxols.moments.moments import Fading, Moments, Origin
from jaxols.solve import errors, rank
from jaxols.solve.cholesky import Factor, cholesky, regress
from jaxols.solve.covariance import Covariance, sandwiched
from jaxols.solve.equations import Equations
from jaxols.solve.errors import Amplification
from jaxols.solve.solution import Solution, Status, choose, raw_level


def solve(
    moments: Moments, penalty: Float[Array, " k"] | None, plan: Plan, min_obs: Any = 1
) -> tuple[Solution, Amplification]:
    """Solve (Z'WZ + diag(penalty)) b = Z'Wy. The squares of the moments must be in range.

    The Solution is a draft for `finished`: its matrices are whole, and its standard errors are those for sigma = 1.
    """
    equations = Equations.of(moments, plan)
    factor = cholesky(penalised(equations.gram, penalty), equations.slack[equations.own])
    exact_coef, objective = regress(factor, equations.cross, equations.yy)
    shifted_coef, coef = rounded(exact_coef), raw_coef(exact_coef, equations.origin)

    root = factor.root()
    variance, raw_variance = _variances(root, equations.origin)
    null = rank.null_space(equations, factor, variance, raw_variance, plan)
    covariance = Covariance(raw_variance, moments.nobs - count(factor.kept))
    if (penalty is not None or moments.fading is not None) and not plan.coef_only:
        covariance = sandwiched(moments, equations, factor, penalty, null.determined, plan)

    rss = objective if penalty is None else objective - dot(exact_coef * penalty, exact_coef)
    rss = jnp.where(covariance.df > 0, jnp.maximum(rounded(rss), 0), 0)
    centred, constant_amplification = (True, 0.0) if plan.intercept else rank.spans_constant(equations, factor)
    tss = jnp.maximum(jnp.where(centred, _centred_square(moments), rounded(equations.yy)), 0)

    solution = Solution(
        coef=jnp.where(null.determined, coef, np.nan),
        stderr=jnp.sqrt(covariance.variance),
        r2=jnp.zeros_like(rss),
        nobs=moments.nobs,
        rank=count(factor.kept),
        cond=_condition_number(equations, factor, variance, plan),
        status=_status(moments, equations, factor, penalty, min_obs),
        next_stage=jnp.zeros((), np.int32),
        residual_norm=jnp.sqrt(rss),
        total_norm=jnp.sqrt(tss),
        centred=jnp.asarray(centred),
        x_origin=equations.origin.x,
        y_origin=equations.origin.y,
        exponent=(exponent_above(equations.x_size) + 1) >> 1,
        shifted_coef=shifted_coef,
        root=root + null.vectors,
        kept=factor.kept,
        is_exact=jnp.asarray(False),
        is_rounding=jnp.zeros_like(factor.kept),
        log_weight=moments.log_weight,
        meat=covariance.meat,
        effective_df=None if covariance.meat is None else covariance.df.astype(rss.dtype),
    )
    growth = errors.amplification(
        equations, null, variance, raw_variance, shifted_coef, coef, rss, covariance.df > 0, plan
    )
    growth = growth._replace(
        inverse=jnp.maximum(growth.inverse, covariance.amplification),
        tss=jnp.where(equations.y.shifted > 0, equations.y.shifted / tss, 0),
        constant=constant_amplification,
    )
    return solution if moments.fading is None else _at_effective_size(solution, moments.fading), growth


def raw_coef(shifted_coef: Number, origin: Origin) -> Float[Array, " k"]:
    """The coefficients of y on [1, X], from those of y - origin on Z. Only the intercept differs."""
    coef = rounded(shifted_coef)
    if len(coef) == len(origin.x):
        return coef
    return jnp.where(
        position(len(coef)) > 0, coef, rounded(shifted_coef[0] + origin.y - dot(shifted_coef[1:], origin.x))
    )


def penalised(gram: Number, penalty: Array | None) -> Number:
    if penalty is None:
        return gram
    index = position(len(penalty))
    return gram + jnp.where(index[:, None] == index, penalty, 0)


def _variances(root: Array, origin: Origin) -> tuple[Array, Array]:
    """The diagonal of the inverse, for the coefficients on Z and for those on [1, X]."""
    variance = (root**2).sum(1)
    if len(root) == len(origin.x):
        return variance, variance
    return variance, jnp.where(position(len(root)) > 0, variance, (raw_level(root, origin.x) ** 2).sum())


def _centred_square(moments: Moments) -> Array:
    weight = where(rounded(moments.zz)[0, 0] > 0, moments.zz[0, 0], 1.0)
    return rounded(moments.yy - moments.zy[0] * reciprocal(weight) * moments.zy[0])


def _condition_number(equations: Equations, factor: Factor, variance: Array, plan: Plan) -> Array:
    """From the greatest variance inflation factor: exact for two columns, else a lower bound."""
    inflation = variance[1:] * equations.x.centred[1:] if plan.intercept else variance * equations.x.raw[1:]
    vif = jnp.maximum(greatest(inflation), 1) if len(inflation) > 1 else jnp.ones((), plan.working)
    return jnp.where(factor.kept.all(), jnp.sqrt(vif) + jnp.sqrt(vif - 1), np.inf)


def _status(moments: Moments, equations: Equations, factor: Factor, penalty: Array | None, min_obs: Any) -> Array:
    x = equations.x
    needs_a_row = (x.raw > 16 * moments.noise * (x.shifted + x.offset))[equations.own]
    if penalty is not None:
        needs_a_row &= penalty == 0
    has_rows = moments.nobs >= jnp.maximum(count(needs_a_row), min_obs)
    return choose(has_rows, choose(factor.kept.all(), Status.OK, Status.RANK_DEFICIENT), Status.TOO_FEW_ROWS)


def _at_effective_size(solution: Solution, fading: Fading) -> Solution:
    """Fading is not precision: the rows count as (sum f)**2 / sum f**2, which their factors are scaled to sum to."""
    assert solution.effective_df is not None
    per_row = rounded(fading.count) / nonzero(rounded(fading.square))
    size, growth = rounded(fading.count) * per_row, jnp.sqrt(per_row)
    return solution._replace(
        effective_nobs=size,
        effective_df=size - (solution.nobs.astype(size.dtype) - solution.effective_df),
        residual_norm=solution.residual_norm * growth,
        total_norm=solution.total_norm * growth,
        log_weight=None if solution.log_weight is None else solution.log_weight * per_row,
    )
