"""One Newton step from residuals in extended precision.

It restores the digits that the normal equations lose to mild collinearity or to a near-perfect fit, for work that
grows only linearly with the columns. The slices are those of exact.py, but two of them are enough here.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core import pair, panels, solver
from jaxols.core import small
from jaxols.core.exact import grid_bits, nearest_integer
from jaxols.core.pair import Pair, exponent_above, power_of_two
from jaxols.core.panels import Block, per_panel, row_sum
from jaxols.core.rows import Pass, Plan, Source
from jaxols.core.solution import Need, Solution, refreshed

CHANGES = ("coef", "shifted_coef", "stderr", "r2", "residual_norm", "need")


class _Grid(NamedTuple):
    """The columns [1, X, y] in units in which their whole parts multiply exactly. The batch is last."""

    scale: Array  # takes each column onto its grid
    origin: Array  # whole grid steps, so that the shift is exact
    moved: Array  # how far that origin lies from the solution's
    start: Array  # the coefficients of [1, X] about that origin
    combination: Array  # of the columns on their grids, which gives the residual
    whole: Array  # the leading part of the combination
    to_grid: Array  # takes the residual onto a grid of its own, and then the weights near 1
    unit: Array  # the step of the residual's grid


def polish(source: Source, plan: Plan, solution: Solution) -> Solution:
    """Correct the coefficients and the residual norm. The batch is last."""
    grid = _grid(solution, plan)
    reading = Pass(_terms, source.shape[2] <= panels.NARROW, plan.block_rows, by_row=True)
    return _step(solution, plan, grid, source.fold(reading, plan, grid))


def residual_gain(dtype: np.dtype, n: int) -> float:
    """By how much the error of these residuals' sums lies below that of plain ones."""
    return min(1.0, 4 * n**0.5 / 2 ** grid_bits(dtype))


@functools.partial(jax.jit, static_argnames="plan")
def _grid(solution: Solution, plan: Plan) -> _Grid:
    bits, dtype = grid_bits(plan.dtype), plan.dtype
    root_count = exponent_above(jnp.sqrt(solution.nobs.astype(dtype)))
    root_weight = solution.exponent[0] - root_count
    origin = jnp.pad(solution.origin, ((1, 0), (0, 0)))
    # A constant column has no norm, and takes its grid from its value.
    exponent = jnp.maximum(solution.exponent - root_weight, exponent_above(origin) - 3 * bits) - bits
    exponent = jnp.maximum(exponent, jnp.finfo(dtype).minexp)
    whole_origin = nearest_integer(origin * power_of_two(-exponent, dtype))
    moved = whole_origin * power_of_two(exponent, dtype) - origin

    start = jnp.pad(solution.shifted_coef, ((0 if plan.intercept else 1, 0), (0, 0)))
    start = start.at[0].add(small.total(start * moved[:-1]) - moved[-1])
    combination = jnp.pad(-start, ((0, 1), (0, 0)), constant_values=1) * power_of_two(exponent - exponent[-1], dtype)
    unit = exponent_above(small.total(abs(combination))) - bits
    combination = combination * power_of_two(-unit, dtype)
    unit = unit + exponent[-1]
    # The residual norm from the moments may be all rounding, so its bound allows for that.
    norm = solution.residual_norm * power_of_two(-unit - root_weight, dtype)
    to_grid = power_of_two(bits - exponent_above(norm + 2.0 ** (bits + 4)), dtype)
    whole = nearest_integer(combination)
    to_grids = jnp.stack([to_grid, power_of_two(-2 * root_weight, dtype)])
    unit = power_of_two(unit, dtype) / to_grid
    return _Grid(power_of_two(-exponent, dtype), whole_origin, moved, start, combination, whole, to_grids, unit)


def _terms(block: Block, plan: Plan, grid: _Grid) -> list[Array]:
    """The weighted products of the residual with the columns of Z, exact parts first, and with itself."""
    use, weight = block.used(), block.weight
    columns = [jnp.ones(use.shape, plan.dtype), *block.columns]
    constants = (per_panel(a, columns) for a in (grid.scale, grid.origin, grid.combination, grid.whole))
    to_grid, weight_scale = per_panel(grid.to_grid, [use, use])
    row_scale = None
    if weight is not None:  # a power of two takes the size of each weight into its row, exactly
        weight = jnp.where(use, weight, 0) * weight_scale
        row_scale = power_of_two(exponent_above(weight) >> 1, plan.dtype)
        weight = weight / row_scale**2
    heads, tails, exact, rest = [], [], [], []
    for column, factor, origin, coef, whole in zip(columns, *constants, strict=True):
        head, tail = _slices(column, factor, origin, use, row_scale)
        exact.append(head * whole)
        rest.append(head * (coef - whole) + tail * coef)
        heads.append(head)
        tails.append(tail)
    r_exact, r_rest = row_sum(exact) * to_grid, row_sum(rest) * to_grid
    residual = weighted = r_exact + r_rest
    if weight is not None:
        weighted = residual * weight
        r_exact, r_rest = weighted, jnp.zeros_like(weighted)
    r_head = nearest_integer(weighted)
    r_tail = (r_exact - r_head) + r_rest
    terms = [head * r_head for head in heads[:-1]]
    terms += [head * r_tail + tail * weighted for head, tail in zip(heads[:-1], tails[:-1], strict=True)]
    return [*terms, weighted * residual]


def _slices(column: Array, factor: Array, origin: Array, use: Array, row_scale: Array | None) -> tuple[Array, Array]:
    """The whole and the fractional steps of a shifted column."""
    hi, lo = pair.exact_parts(column, factor.dtype)
    parts = [jnp.where(use, hi * factor, origin), *([] if lo is None else [jnp.where(use, lo * factor, 0)])]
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
def _step(solution: Solution, plan: Plan, grid: _Grid, totals: list[Pair]) -> Solution:
    first = 0 if plan.intercept else 1
    root_weight, residual_unit = 1 / jnp.sqrt(grid.to_grid[1]), grid.unit

    joined = jax.tree.map(lambda *parts: small.join(*map(jnp.atleast_2d, parts)), *totals)
    gradient = (joined[: len(grid.start)] + joined[len(grid.start) : -1]).hi * (root_weight / grid.scale[:-1])
    gradient = (gradient + gradient[0] * grid.moved[:-1])[first:]
    root = jnp.where(solution.kept, solution.root, 0)
    uncorrelated = small.total(root * gradient[:, None])
    correction = small.total(root * uncorrelated, 1) * (root_weight * residual_unit)
    rss = jnp.maximum(joined.hi[-1] - small.total(uncorrelated**2), 0)

    back = (grid.moved[-1] - small.total(grid.start * grid.moved[:-1])) * (np.arange(len(grid.start)) == 0)[:, None]
    shifted = pair.two_sum(grid.start[first:], correction + back[first:])
    coef, shifted_coef = shifted.hi, shifted.hi
    if plan.intercept:
        coef = coef.at[0].set(solver.intercept(shifted, solution.origin[:-1], solution.origin[-1]).hi)
    improves = solution.need == Need.POLISH
    solution = solution._replace(
        coef=jnp.where(improves & ~jnp.isnan(solution.coef), coef, solution.coef),
        shifted_coef=jnp.where(improves, shifted_coef, solution.shifted_coef),
        residual_norm=jnp.where(solution.nobs > solution.rank, jnp.sqrt(rss) * root_weight * residual_unit, 0),
        need=jnp.zeros_like(solution.need),
    )
    return refreshed(solution)
