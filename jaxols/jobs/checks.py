"""The loss of some coefficients, and the check of them, on the rows of whole series, of groups or of windows."""

from typing import Any

from jax import Array

from jaxols.core.backend import Backend, Batch
from jaxols.core.rows import Plan, Rows
from jaxols.jobs.groups import Groups
from jaxols.jobs.windows import Windows, every_window
from jaxols.moments.double_word import EQUILIBRATION
from jaxols.solve.loss import CHECKS, LOSS, Candidate, Verification


def loss(backend: Backend, plan: Plan, operands: tuple[Rows, Candidate], ndim: int) -> Array:
    return backend.run(LOSS, backend.working(plan), *operands, Batch.of(operands, ndim, operands[0].shape[2]))


def verify(
    backend: Backend, options: tuple[Plan, type], operands: tuple[Rows | Groups | Windows, Candidate], ndim: int
) -> Verification:
    """The options are the plan, and the type by whose standards to judge."""
    (data, candidate), plan = operands, backend.working(options[0])._replace(differentiated=False)
    rows: Any = data
    if isinstance(data, Groups):
        rows, batch = data.ranges()
    elif isinstance(data, Windows):
        rows = every_window(backend, data.reach(plan))
        batch = Batch.of(rows, ndim + 1, rows.series.columns, most=int(data.window.max()))
    else:
        batch = Batch.of(operands, ndim, data.shape[2])
    found = backend.run(EQUILIBRATION, plan, rows, None, batch)
    return backend.run(CHECKS[options[1]], plan, rows, (found, candidate), batch)
