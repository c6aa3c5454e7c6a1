"""Work that reads the rows of solved fits again in double-word arithmetic, be they whole series, groups or windows."""

import functools
from typing import Any, cast

import numpy as np
from jax import Array

from jaxols.core.backend import Backend, Batch, Job, where_wanted
from jaxols.core.rows import Plan, Rows
from jaxols.inference import influence
from jaxols.inference.sandwich import wants_sharpening
from jaxols.jobs import rowwise
from jaxols.jobs.groups import Groups
from jaxols.jobs.robust import Options
from jaxols.jobs.windows import Windows, every_window
from jaxols.moments.double_word import EQUILIBRATION
from jaxols.solve.loss import CHECKS, Candidate, Verification
from jaxols.solve.sharpening import SHARPENING
from jaxols.solve.solution import Fields, Solution

Data = Rows | Groups | Windows


def verify(backend: Backend, options: tuple[Plan, type], operands: tuple[Data, Candidate], ndim: int) -> Verification:
    """The options are the plan, and the type by whose standards to judge."""
    (data, candidate), plan = operands, backend.working(options[0])._replace(differentiated=False)
    most = int(data.window.max()) if isinstance(data, Windows) else None
    rows, batch = _source(backend, plan, data, candidate.coef.shape[:-1], most)
    found = backend.run(EQUILIBRATION, plan, rows, None, batch)
    return backend.run(CHECKS[options[1]], plan, rows, (found, candidate), batch)


def robust(backend: Backend, job: Job, operands: tuple, ndim: int) -> Fields:
    """A job of `jobs.robust`, and once more with the solution sharpened if some fit needs that.

    The operands are the job's own, which begin with the solution and the data.
    """
    (solution, data, *others), (plan, most) = operands, cast(Options, job.options)
    changed = job._replace(options=Options(plan._replace(may_sharpen=True), most))(backend, operands, ndim)
    wanted, plan = wants_sharpening(solution, changed), backend.working(plan)

    def sharper() -> Fields:
        source = _source(backend, plan, data, wanted.shape, most)
        return job(backend, (_sharpened(backend, plan, solution, *source, wanted), data, *others), ndim)

    again = backend.if_any(wanted, sharper)
    return changed if again is None else where_wanted(backend.xp, wanted, again, changed)


def wants_sharp_influence(backend: Backend, plan: Plan, operands: tuple[Rows, Solution], ndim: int) -> Array:
    batch = Batch.of(operands, ndim, operands[0].shape[2])
    return backend.run(influence.NEEDS_SHARPENING, backend.working(plan), *operands, batch)


def sharp_influence(backend: Backend, plan: Plan, operands: tuple[Rows, Solution, Array], ndim: int) -> Any:
    """As `influence.of_rows`, for the fits that are wanted."""
    (rows, solution, wanted), plan = operands, backend.working(plan)
    batch, shape = Batch(wanted.shape, rows.shape[2]), (*wanted.shape, rows.shape[1])

    def sharper() -> Any:
        own = _sharpened(backend, plan, solution, rows, batch, wanted)
        fits = own, backend.run(influence.RSS, plan, rows, own, batch, wanted), wanted
        return rowwise.on_stretches(backend, _influence_of_rows(plan), (fits, rows[:3]), ndim)

    if (found := backend.if_any(wanted, sharper)) is not None:
        return found
    return influence.Influence(*[backend.xp.zeros(shape, plan.dtype)] * 4), backend.xp.zeros(shape, bool)


@functools.cache
def _influence_of_rows(plan: Plan) -> rowwise.Function:
    return functools.partial(influence.of_rows, plan)


def _sharpened(backend: Backend, plan: Plan, solution: Solution, rows: Any, batch: Batch, wanted: Array) -> Solution:
    found = backend.run(EQUILIBRATION, plan, rows, None, batch, wanted)
    return solution._replace(**backend.run(SHARPENING, plan, rows, (found, solution), batch, wanted))


def _source(backend: Backend, plan: Plan, data: Data, fits: tuple[int, ...], most: int | None) -> tuple[Any, Batch]:
    """The rows of each fit. Windows have at most so many."""
    rows: Any = data
    if not isinstance(data, Rows):
        rows = data.ranges()[0] if isinstance(data, Groups) else every_window(backend, data.reach(plan), data.lasts)
    shape = np.broadcast_shapes(Batch.of(rows, len(fits), 0).shape, fits)
    return rows, Batch(shape, data.shape[2] if isinstance(data, Rows) else rows.series.columns, most=most)
