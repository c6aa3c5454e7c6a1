"""A fit for the window that ends in each row of some series, which are laid end to end."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxols.arrays import staging
from jaxols.backends import chunks
from jaxols.core.rows import Plan, Rows
from jaxols.inference import sandwich
from jaxols.inference.covariance import Kind
from jaxols.ranges import lanes, looks, surrogate
from jaxols.ranges.series import Clock, Ranges, Series, pick, positions
from jaxols.solve.solution import Solution, slim


class Windows(NamedTuple):
    """There is a window for each of the last `count` rows. The rows before those only serve them."""

    rows: Rows
    series_start: Int[Array, " count"]
    start: Int[Array, " count"] | None  # of calendar windows
    halflife: Clock | Float[Array, ""] | None
    min_obs: Int[ArrayLike, ""]
    ridge: Float[Array, " count"] | None
    kind: Kind | None


class Shape(NamedTuple):
    """What is fixed when windows are compiled."""

    window: int | None  # if it counts rows
    most: int  # rows in any window
    full: bool  # whether to keep each window's whole solution
    plan: Plan


@functools.partial(jax.jit, static_argnames="shape")
def solve(windows: Windows, shape: Shape) -> Solution:
    """All looks in one program, which has derivatives."""

    def solved(windows: Windows, shape: Shape) -> Solution:
        return second_look(first_look(windows, shape), windows, shape)

    def near_solved(windows: Windows) -> Solution:
        job = _job(windows, shape)
        solution = looks.following(job, solved(lax.stop_gradient(windows), shape._replace(full=True)))
        return _shifted(job.reported(solution, positions(job.fits)), 1)

    solution = surrogate.differentiated_as(functools.partial(solved, shape=shape), near_solved)(windows)
    return with_covariance(solution, windows, shape)


def first_look(windows: Windows, shape: Shape) -> Solution:
    job = _job(windows, shape)
    counts_rows = windows.start is None
    return _shifted(
        lanes.first_look(job, shape.window, windows.series_start) if counts_rows else looks.first_look(job), 1
    )


@functools.partial(jax.jit, static_argnames="shape", donate_argnames="solution")
def second_look(solution: Solution, windows: Windows, shape: Shape) -> Solution:
    return _shifted(looks.second_look(_job(windows, shape), _shifted(solution, -1)), 1)


def with_covariance(solution: Solution, windows: Windows, shape: Shape) -> Solution:
    return solution if windows.kind is None else _robust(solution, windows, shape)


@functools.partial(jax.jit, static_argnames="shape")
def _robust(solution: Solution, windows: Windows, shape: Shape) -> Solution:
    """Each window has its own residuals, so this reads all its rows."""
    job, kind = _job(windows, shape), windows.kind
    assert kind is not None
    size = chunks.chunk_size(job.fits, 2 * (len(job.series.X) + 2) * shape.most)

    @jax.checkpoint
    def chunk(first: Array) -> dict[str, Array]:
        chosen = first + positions(size)
        start, stop = (pick(a, chosen)[:, None] for a in job.ranges)
        index = start + positions(shape.most)
        X, y, weights = jax.tree.map(lambda a: jnp.take(a, index, 0, mode="clip"), windows.rows)
        fade = job.series.fade(index, stop - 1)
        weights = jnp.where(index < stop, 1 if weights is None else weights, np.nan).astype(shape.plan.dtype)
        rows = Rows(X, y, weights if fade is None else weights * fade)
        own = jax.tree.map(lambda a: jnp.take(a, chosen, 0, mode="clip"), solution)
        return sandwich.changes((own, rows, kind.on([pick(ids, index) for ids in kind.ids])), staging.platform())

    changed = lax.map(chunk, positions(math.ceil(job.fits / size)) * size)
    solution = solution._replace(**jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: job.fits], changed))
    return solution if shape.full else slim(solution)


def _job(windows: Windows, shape: Shape) -> looks.Job:
    series, count = Series.of(windows.rows, windows.halflife), len(windows.series_start)
    skipped = len(series.y) - count
    stop, start = skipped + 1 + positions(count), windows.series_start if windows.start is None else windows.start
    start = start if shape.window is None else jnp.maximum(start, stop - shape.window)

    def ahead(chosen: Array) -> looks.Ahead:
        goes_on = (chosen + 1 < count) & (pick(windows.series_start, chosen + 1) <= skipped + chosen)
        return looks.Ahead(pick(series.X, skipped + chosen), pick(series.X, skipped + chosen + 1), goes_on)

    full = shape.full or windows.kind is not None
    return looks.Job(series, Ranges(start, stop), windows.ridge, windows.min_obs, shape.most, shape.plan, ahead, full)


def _shifted(solution: Solution, by: int) -> Solution:
    """A window makes the forecast that the next one reports."""
    assert solution.forecast is not None
    return solution._replace(forecast=jnp.roll(solution.forecast, by))
