"""Work that reads the rows of solved fits again in double-word arithmetic, be they whole series, groups or windows."""

from typing import Any, cast

import numpy as np
from jax import Array

from jaxols.core.backend import Backend, Batch, Job, where_wanted
from jaxols.core.rows import Plan, Rows
from jaxols.inference.sandwich import needs_sharpening
from jaxols.jobs.groups import Groups
from jaxols.jobs.robust import Options
from jaxols.jobs.windows import Windows, every_window
from jaxols.moments.double_word import EQUILIBRATION
from jaxols.solve.loss import CHECKS, Candidate, Verification
from jaxols.solve.sharpening import SHARPENING
from jaxols.solve.solution import Fields

Data = Rows | Groups | Windows


def verify(backend: Backend, options: tuple[Plan, type], operands: tuple[Data, Candidate], ndim: int) -> Verification:
    """The options are the plan, and the type by whose standards to judge."""
    (data, candidate), plan = operands, backend.working(options[0])._replace(differentiated=False)
    most = int(data.window.max()) if isinstance(data, Windows) else None
    rows, batch = _source(backend, plan, data, candidate.coef.shape[:-1], most)
    found = backend.run(EQUILIBRATION, plan, rows, None, batch)
    return backend.run(CHECKS[options[1]], plan, rows, (found, candidate), batch)


def robust(backend: Backend, job: Job, operands: tuple[tuple, Array | None], ndim: int) -> Fields:
    """A job of `jobs.robust`, and once more with the solution sharpened if some fit needs that.

    The operands are the job's own, which begin with the solution and the data, and each fit's penalty.
    """
    ((solution, data, *others), ridge), (plan, most) = operands, cast(Options, job.options)
    first = Options(plan._replace(may_sharpen=True), most)
    changed = job._replace(options=first)(backend, (solution, data, *others), ndim)
    with np.errstate(all="ignore"):
        wanted, plan = needs_sharpening(backend.xp, solution, changed), backend.working(plan)

    def sharper() -> Fields:
        rows, batch = _source(backend, plan, data, wanted.shape, most)
        found = backend.run(EQUILIBRATION, plan, rows, None, batch, wanted)
        rests = backend.run(SHARPENING, plan, rows, (found, solution, ridge), batch, wanted)
        return job(backend, (solution._replace(**rests), data, *others), ndim)

    again = backend.if_any(wanted, sharper)
    return changed if again is None else where_wanted(backend.xp, wanted, again, changed)


def _source(backend: Backend, plan: Plan, data: Data, fits: tuple[int, ...], most: int | None) -> tuple[Any, Batch]:
    """The rows of each fit. Windows have at most so many."""
    rows: Any = data
    if not isinstance(data, Rows):
        rows = data.ranges()[0] if isinstance(data, Groups) else every_window(backend, data.reach(plan), data.lasts)
    shape = np.broadcast_shapes(Batch.of(rows, len(fits), 0).shape, fits)
    return rows, Batch(shape, data.shape[2] if isinstance(data, Rows) else rows.series.columns, most=most)
