"""One Newton step from residuals in extended precision.

It restores the digits that the normal equations lose to mild collinearity or to a near-perfect fit, for work that
grows only linearly with the columns. The slices are those of exact.py, but two of them are enough here.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core import pair, panels, small, solver
from jaxols.core.exact import grid_bits, nearest_integer
from jaxols.core.pair import Pair, exponent_above, power_of_two
from jaxols.core.panels import Block, per_panel, row_sum
from jaxols.core.rows import Pass, Plan, Source
from jaxols.core.small import settle, total, where
from jaxols.core.solution import Need, Solution, Status, refreshed

CHANGES = ("coef", "shifted_coef", "stderr", "r2", "residual_norm", "status", "need")

_HEADROOM = 3  # bits by which the residual's grid is coarser than a column's, so that every product is bounded


class _Grid(NamedTuple):
    """The columns [1, X, y] in units in which their whole parts multiply exactly. The batch is last."""

    scale: Array  # takes each column onto its grid
    origin: Array  # in whole grid steps, so that the shift is exact
    combination: Array  # of the columns on their grids, which gives the residual
    whole: Array  # the leading part of the combination
    to_grid: Array  # the factors that take the residual onto a grid of its own, and the weights near 1


class _Start(NamedTuple):
    coef: Array  # of [1, X], about the grid's origin
    moved: Array  # how far that origin lies from the solution's
    unit: Array  # the step of the residual's grid


def polish(source: Source, plan: Plan, solution: Solution) -> Solution:
    """Correct the coefficients and the residual norm. The batch is last."""
    grid, start = _grid(solution, plan)
    reading = Pass(_terms, source.shape[2] <= panels.NARROW, plan.block_rows, by_row=True, bounded=True)
    return _step(solution, plan, grid, start, source.fold(reading, plan, grid))


def residual_gain(dtype: np.dtype, n: int) -> float:
    """By how much the error of these residuals' sums lies below that of plain ones."""
    return min(1.0, n**0.5 / 2 ** (grid_bits(dtype) - _HEADROOM))


@functools.partial(jax.jit, static_argnames="plan")
def _grid(solution: Solution, plan: Plan) -> tuple[_Grid, _Start]:
    bits, dtype, solution = grid_bits(plan.dtype), plan.dtype, settle(solution)
    root_weight = settle(solution.exponent[0] - exponent_above(jnp.sqrt(solution.nobs.astype(dtype))))
    origin = settle(small.join(0, solution.origin))
    # A constant column has no norm, and takes its grid from its value.
    exponent = jnp.maximum(solution.exponent - root_weight, exponent_above(origin) - 3 * bits) - bits
    exponent = settle(jnp.maximum(exponent, jnp.finfo(dtype).minexp))
    scale = power_of_two(-exponent, dtype)
    whole_origin = nearest_integer(origin * scale)
    moved = settle(whole_origin * power_of_two(exponent, dtype) - origin)

    coef = solution.shifted_coef if plan.intercept else small.join(0, solution.shifted_coef)
    coef = settle(where(small.position(len(coef)) > 0, coef, coef + (total(coef * moved[:-1]) - moved[-1])))
    combination = settle(small.join(-coef, 1) * power_of_two(exponent - exponent[-1], dtype))
    unit = settle(exponent_above(total(abs(combination))) - bits)
    combination = combination * power_of_two(-unit, dtype)
    # The residual norm from the moments may be all rounding, so its bound allows for that.
    rounding = power_of_two(jnp.where(solution.need == Need.POLISH.value, bits + 6, bits - 7), dtype)
    bound = solution.residual_norm * power_of_two(-unit - exponent[-1] - root_weight, dtype) + rounding
    to_grid = settle(bits - _HEADROOM - exponent_above(bound))
    factors = power_of_two(jnp.stack([to_grid, -2 * root_weight]), dtype)
    return settle((
        _Grid(scale, whole_origin, combination, nearest_integer(combination), factors),
        _Start(coef, moved, power_of_two(unit + exponent[-1] - to_grid, dtype)),
    ))  # fmt: skip


def _terms(block: Block, plan: Plan, grid: _Grid) -> list[Array]:
    """The weighted products of the residual with the columns of Z and with itself: whole parts, then scaled rests."""
    columns, weight = [jnp.ones(block.columns[-1].shape, plan.dtype), *block.columns], block.weight
    use = block.used()
    to_grid, weight_scale = per_panel(grid.to_grid, [columns[0]] * 2)
    row_scale = None
    if weight is not None:  # a power of two takes the size of each weight into its row, exactly
        weight = where(use, weight, 0) * weight_scale
        row_scale = power_of_two(exponent_above(weight) >> 1, plan.dtype)
        weight = weight / row_scale**2
    scale, origin, coef, whole = (per_panel(constant, columns) for constant in grid[:4])
    masks = [True, *[use] * (len(columns) - 2), True]  # the residual's own mask serves the ones and y
    heads, tails = zip(
        *map(functools.partial(_slices, row_scale=row_scale), columns, scale, origin, masks), strict=True
    )

    exact = row_sum([head * w for head, w in zip(heads, whole, strict=True)])
    rest = row_sum([h * (c - w) + t * c for h, t, c, w in zip(heads, tails, coef, whole, strict=True)])
    exact, rest = where(use, exact * to_grid, 0), where(use, rest * to_grid, 0)
    residual = weighted = exact + rest
    if weight is not None:
        weighted = residual * weight
        exact, rest = weighted, jnp.zeros_like(weighted)
    r_head, square = nearest_integer(weighted), weighted * residual
    up, square_up = _rest_scales(plan.dtype)
    r_tail, r_up = ((exact - r_head) + rest) * up, weighted * up
    return [
        *(head * r_head for head in heads[:-1]),
        nearest_integer(square),
        *(head * r_tail + tail * r_up for head, tail in zip(heads[:-1], tails[:-1], strict=True)),
        (square - nearest_integer(square)) * square_up,
    ]


def _rest_scales(dtype: np.dtype) -> tuple[float, float]:
    return 2.0 ** (grid_bits(dtype) - _HEADROOM), 4.0 ** (grid_bits(dtype) - 1)


def _slices(column: Array, factor: Array, origin: Array, use: Any, row_scale: Array | None) -> tuple[Array, Array]:
    """The whole and the fractional steps of a shifted column."""
    parts = [where(use, part, 0) * factor for part in pair.exact_parts(column, factor.dtype) if part is not None]
    head, tails = -origin, []
    if row_scale is not None:
        parts, shift = [part * row_scale for part in parts], head * row_scale
        head = nearest_integer(shift)
        tails.append(shift - head)
    for part in parts:
        head += nearest_integer(part)
        tails.append(part - nearest_integer(part))
    return head, functools.reduce(jnp.add, tails)


@functools.partial(jax.jit, static_argnames="plan")
def _step(solution: Solution, plan: Plan, grid: _Grid, start: _Start, totals: list[Pair]) -> Solution:
    first, (up, square_up) = 0 if plan.intercept else 1, _rest_scales(plan.dtype)
    root_weight, half = settle(1 / jnp.sqrt(grid.to_grid[1])), len(totals) // 2
    whole, rest = (
        jax.tree.map(lambda *a: small.join(*map(jnp.atleast_2d, a)), *t) for t in (totals[:half], totals[half:])
    )
    # Where the whole parts and the rests cancel, their sum is exact.
    gradient = ((whole.hi + rest.hi / up) + (whole.lo + rest.lo / up))[:-1] * (root_weight / grid.scale[:-1])
    gradient = settle((gradient + gradient[0] * start.moved[:-1])[first:])
    root = settle(jnp.where(solution.kept, solution.root, 0))
    uncorrelated = settle(total(root * gradient[:, None]))
    correction = total(root * uncorrelated, 1) * (root_weight * start.unit)
    rss = jnp.maximum(whole.hi[-1] + rest.hi[-1] / square_up - total(uncorrelated**2), 0)

    is_slope = small.position(len(start.coef))[first:] > 0
    correction = settle(
        where(is_slope, correction, correction + (start.moved[-1] - total(start.coef * start.moved[:-1])))
    )
    shifted = settle(pair.two_sum(start.coef[first:], correction))
    coef = shifted.hi
    if plan.intercept:
        coef = where(is_slope, coef, settle(solver.intercept(shifted, solution.origin[:-1], solution.origin[-1]).hi))
    improves = solution.need == Need.POLISH.value
    solution = solution._replace(
        coef=jnp.where(improves & ~jnp.isnan(solution.coef), coef, solution.coef),
        shifted_coef=jnp.where(improves, shifted.hi, solution.shifted_coef),
        residual_norm=settle(jnp.where(solution.nobs > solution.rank, jnp.sqrt(rss) * root_weight * start.unit, 0)),
        root=root,
        need=jnp.zeros_like(solution.need),
    )
    # Each residual has the rounding of its rest, and rss has that of the part which is subtracted from it.
    eps, unit = float(jnp.finfo(plan.dtype).eps), start.unit * root_weight
    row_error = grid.to_grid[0] * (eps * 2.0 ** (grid_bits(plan.dtype) - 1)) * unit
    rounded_rows = jnp.sqrt(solution.nobs.astype(plan.dtype)) * (plan.dtype == np.float64)  # see whole_totals
    gradient_error = eps * abs(gradient) + rounded_rows * (root_weight / up / grid.scale[first:-1])
    slip = settle(total(abs(root) * gradient_error[:, None]))
    drift = (jnp.sqrt(rss + total(slip * (2 * abs(uncorrelated) + slip))) - jnp.sqrt(rss)) * unit
    status = jnp.where(_is_resolved(solution, plan, row_error, drift), solution.status, Status.ILL_CONDITIONED.value)
    return refreshed(solution._replace(status=status))


def _is_resolved(solution: Solution, plan: Plan, row_error: Array, drift: Array) -> Array:
    """Whether the error of the residual norm is small beside it, or no more than y's own rounding."""
    norms = power_of_two(solution.exponent, plan.dtype)
    y_norm = jnp.maximum(solution.total_norm, abs(solution.origin[-1]) * norms[0] / 2 - norms[-1])
    all_rows = row_error * (1 + jnp.sqrt(solution.nobs.astype(plan.dtype)) / 4)
    is_small = row_error + drift <= solver.promise(plan.dtype)[1] * solution.residual_norm
    is_rounding = all_rows + drift <= 4 * jnp.finfo(plan.dtype).eps * y_norm
    return is_small | is_rounding | (solution.nobs <= solution.rank)
