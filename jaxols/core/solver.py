"""Moments to a Solution, with an estimate of the digits lost. One code path serves every precision and form."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core import cholesky, meat, small
from jaxols.core.entries import each
from jaxols.core.moments import Fading, Sums, moved
from jaxols.core.pair import Pair, exponent_above, rounded
from jaxols.core.rows import Plan
from jaxols.core.small import Small, greatest, maximum, nonzero, settle, sqrt, total, where
from jaxols.core.solution import Need, Solution, Status, code, has_estimates, unshifted, with_inference


class Losses(NamedTuple):
    """By what factor an error in the moments grows on its way into each result."""

    inverse: Array  # into the inverse Gram matrix
    coef: Array  # into the coefficients, on the scales by which OK's promise is measured
    rss: Array
    own: Array  # the greatest square of a standard error over its own coefficient, times df
    cancellation: Array  # the squares of the fitted terms over those of y
    constant: Array  # into the test of whether the columns span a constant


def promise(dtype: Any) -> tuple[float, float]:
    """The relative errors that OK allows in coefficients and in standard errors."""
    return (1e-9, 1e-6) if dtype == np.float64 else (1e-3, 1e-3)


def solve(sums: Sums, penalty: Array | None, plan: Plan, noise: float, min_obs: Any = 1) -> tuple[Solution, Losses]:
    """Solve the normal equations, whose entries have the relative error noise and squares that are in range.

    penalty is the ridge penalty of each column of [1, X]. The batch is last. stderr is that for sigma = 1, until
    finish completes the solution.
    """
    zz, zy, yy, x_origin, y_origin, nobs, log_weight, fading = sums
    first = 0 if plan.intercept else 1  # of the columns of [1, X], the first that the model has
    z_origin, weight = small.join(0.0, x_origin), rounded(zz)[0, 0]
    x = _Squares.of(small.diagonal(rounded(zz)), rounded(zz)[0], weight, z_origin)
    y = _Squares.of(rounded(yy), rounded(zy)[0], weight, y_origin)
    tss = rounded(yy - zy[0] / where(weight > 0, zz[0, 0], 1) * zy[0]) if isinstance(yy, Pair) else y.centred
    square, y_square = x.shifted, y.shifted  # the errors of the sums are relative to the roots of these
    if not plan.intercept:
        zz, zy, yy = _without_shift(zz, zy, yy, z_origin, y_origin)
        square, y_square = square + x.offset, y_square + y.offset
        x_origin, y_origin = 0.0 * x_origin, 0.0 * y_origin
    is_slope = small.position(len(square)) > 0
    slack = noise * square + plan.input_eps**2 * where(is_slope, x.raw, 0.0)

    # The coefficients and their variances.
    gram = zz[first:, first:]
    factor = cholesky.factorise(gram if penalty is None else meat.penalised(gram, penalty[first:]), slack[first:])
    shifted_coef, rss = settle(cholesky.regress(factor, zy[first:], yy))
    root = rounded(factor.V) * settle(sqrt(rounded(factor.precision)))
    variance = settle(total(root**2, 1))
    inflation, rank = variance * square[first:], small.count(factor.kept)
    coef, raw_variance = rounded(shifted_coef), variance
    centred: Any = True
    constant_loss: Any = 0.0
    if plan.intercept:
        coef = where(is_slope, coef, rounded(intercept(shifted_coef, x_origin, y_origin)))
        intercept_row = small.times(root, small.join(1.0, -1 * x_origin), transposed=True)
        raw_variance = where(is_slope, variance, settle(total(intercept_row**2)))
        vif = maximum(greatest((variance * x.centred)[1:]), 1.0)
    else:
        centred, constant_loss = _spans_constant(factor, zz, x, square, slack)
        tss, vif = where(centred, tss, rounded(yy)), maximum(greatest(variance * x.raw[1:]), 1.0)
    df, is_shrunk = nobs - rank, cast(Any, False)
    if penalty is not None:
        df, is_shrunk = meat.ridge_df(factor, gram, penalty[first:], nobs)
        rss = rss - total(shifted_coef * penalty[first:] * shifted_coef)
    rss, shifted_coef = where(df > 0, maximum(rounded(rss), 0), 0), rounded(shifted_coef)

    # What the data determine.
    slack = slack[first:] + 4 * float(jnp.finfo(plan.dtype).tiny)
    with_null, determined, decided = _with_null_vectors(root, factor, slack, x_origin, raw_variance, variance)
    needs_a_row = (x.raw > 16 * noise * (x.shifted + x.offset)) & (penalty is None or penalty == 0)
    status = code(rank < len(root), Status.RANK_DEFICIENT, Status.OK)
    status = settle(code(nobs < maximum(small.count(needs_a_row[first:]), min_obs), Status.TOO_FEW_ROWS, status))

    # The digits lost.
    inverse_loss = settle(where(decided, maximum(greatest(inflation), 1), np.inf))
    terms = settle(total(shifted_coef * square[first:] * shifted_coef) + y_square)
    error, floor = where(determined, raw_variance, 0), float(jnp.finfo(plan.dtype).eps) ** 2 * terms
    relative = maximum(
        _relative(error, terms, coef, x.centred[first:], maximum(y.centred, floor)),
        _relative(error, terms, coef, x.raw[first:], maximum(y.raw, floor)),
    )
    losses = Losses(
        inverse=inverse_loss,
        coef=sqrt(inverse_loss * relative),
        rss=where((terms > 0) & (df > 0), (terms + sqrt(inverse_loss) * y_square / 4) / rss, 0),
        own=greatest(error / nonzero(coef**2)) * rss,
        cancellation=terms / nonzero(y.raw),
        constant=constant_loss,
    )
    solution = Solution(
        coef=where(determined, coef, np.nan),
        stderr=sqrt(raw_variance),
        r2=rss,
        nobs=nobs,
        rank=rank,
        cond=where(rank < len(root), np.inf, sqrt(vif) + sqrt(vif - 1)),  # exact for two columns, else a lower bound
        status=status,
        need=status,
        residual_norm=sqrt(rss),
        total_norm=sqrt(maximum(tss, 0)),
        centred=centred,
        origin=small.join(x_origin, y_origin),
        exponent=each(lambda square: (exponent_above(square) + 1) >> 1, small.join(square, y_square)),
        shifted_coef=shifted_coef,
        root=with_null,
        kept=factor.kept,
        log_weight=log_weight,
    )
    if penalty is None and fading is None:
        return solution, losses

    # Covariances that are not the inverse itself.
    middle, size = gram, square
    if fading is not None:
        middle = fading.gram[:-1, :-1]
        size = small.diagonal(rounded(middle))
        if not plan.intercept:
            middle, size = moved(middle, z_origin)[1:, 1:], size + size[0] * z_origin**2
    spread = meat.spread(factor, middle, unshifted(root, x_origin), root, sqrt(size[first:]), noise)
    loss = greatest(where(determined, spread.loss, 0)) + where(is_shrunk, inverse_loss / abs(df), 0)
    solution = solution._replace(stderr=sqrt(spread.variance), meat=spread.meat, effective_df=df)
    losses = losses._replace(inverse=maximum(inverse_loss, where(is_shrunk | (fading is not None), loss, 0)))
    return solution if fading is None else _at_effective_size(solution, fading), losses


def _at_effective_size(solution: Solution, fading: Fading) -> Solution:
    """Fading is not precision: the rows count as (sum f)**2 / sum f**2, which their factors are scaled to sum to."""
    per_row = rounded(fading.count) / nonzero(rounded(fading.square))
    size, growth = rounded(fading.count) * per_row, sqrt(per_row)
    return solution._replace(
        effective_nobs=size,
        effective_df=size - (solution.nobs - cast(Array, solution.effective_df)),
        residual_norm=solution.residual_norm * growth,
        total_norm=solution.total_norm * growth,
        log_weight=None if solution.log_weight is None else solution.log_weight * per_row,
    )


def finish(solution: Solution, status: Array, need: Array) -> Solution:
    """Blank the fits that have no estimates, and turn unit errors into standard errors."""
    good = settle(has_estimates(status))
    blank = {
        name: where(good, getattr(solution, name), 0) for name in _WORKING_FIELDS if getattr(solution, name) is not None
    }
    solution = solution._replace(
        coef=where(good, solution.coef, np.nan),
        cond=where(good, solution.cond, np.nan),
        kept=good & solution.kept,
        status=status,
        need=code(good | (need < Need.POLISH.value), need, Need.NOTHING),
        **blank,
    )
    return with_inference(solution, solution.stderr)


_WORKING_FIELDS = ("rank", "residual_norm", "total_norm", "shifted_coef", "root", "meat", "effective_df")


def intercept(shifted_coef: Small, x_origin: Small, y_origin: Array) -> Small:
    return shifted_coef[0] + y_origin - total(shifted_coef[1:] * x_origin)


class _Squares(NamedTuple):
    """Weighted sums of squares of columns: about their origin, about their mean, about zero, and of the origin."""

    shifted: Small
    centred: Small
    raw: Small
    offset: Small

    @classmethod
    def of(cls, square: Small, plain_sum: Small, weight: Array, origin: Small) -> _Squares:
        mean = plain_sum * (1 / nonzero(weight))
        centred = maximum(square - mean * plain_sum, 0)
        return cls(square, centred, centred + weight * (origin + mean) ** 2, weight * origin**2)


def _without_shift(zz: Small, zy: Small, yy: Small, z_origin: Small, y_origin: Array) -> tuple[Small, Small, Small]:
    """The products of [1, X] and y themselves."""
    raw_y = zy + zz[0] * y_origin
    return moved(zz, z_origin), raw_y + raw_y[:1] * z_origin, yy + (zy[0] + raw_y[0]) * y_origin


def _with_null_vectors(
    root: Small, factor: cholesky.Factor, slack: Small, x_origin: Small, raw_variance: Small, variance: Small
) -> tuple[Small, Small, Any]:
    """Fill root's dropped columns. Also tell which coefficients are determined, and whether the rank is certain."""
    kept = factor.kept
    if isinstance(factor.V, Pair):
        tolerance = cholesky.tolerance(factor.V.hi, slack[:, None])
        null = where(kept, 0, factor.V.hi / sqrt(tolerance))
        moved = total(abs(unshifted(null, x_origin)), 1)
        return root + null, kept & (4 * moved**2 <= raw_variance), True
    # Plain floats drop only columns of zeros, each of which is its own null vector. They cannot apply the rank rule,
    # so they bound how near to it the kept columns come.
    position = small.position(len(kept))
    root = where((position[:, None] != position) | kept, root, sqrt(1 / slack))  # 1 / sqrt would not vectorise
    determined = kept
    if len(kept) > len(x_origin):
        determined = where(position > 0, kept, small.every(kept[1:] | (x_origin == 0)))
    return root, determined, total(variance * slack) * (4 * len(kept)) < 1


def _spans_constant(
    factor: cholesky.Factor, zz: Small, x: _Squares, square: Small, slack: Small
) -> tuple[Array, Array]:
    """Whether the rank rule would drop a column of ones after the columns of X, and the loss in that test."""
    combination, rest = map(rounded, cholesky.regress(factor, zz[1:, 0], zz[0, 0]))
    combination = small.join(1.0, combination)
    evident = small.some((x.shifted == 0) & (x.offset > 0))
    loss = total(combination**2 * square) / maximum(rest, 0)
    return evident | (rest <= cholesky.tolerance(combination, slack)), where(evident, 0, loss)


def _relative(variance: Small, terms: Array, coef: Small, square: Small, least: Array) -> Array:
    """The square of the greatest error times its column's norm, over the greatest coefficient so scaled."""
    yardstick = maximum(greatest(coef * square * coef), least)
    return greatest(variance * square) * (terms / nonzero(yardstick))
