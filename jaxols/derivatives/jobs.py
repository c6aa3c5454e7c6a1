"""Jobs with their derivatives. The values come from the quickest back end, and the tangents from plain XLA."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxols.arrays import inputs
from jaxols.backends import dispatch
from jaxols.core.backend import Job
from jaxols.core.rows import Plan, Rows
from jaxols.derivatives import implicit
from jaxols.derivatives.shield import shielded
from jaxols.inference import prediction
from jaxols.jobs import groups, rereading, stream, windows
from jaxols.jobs.groups import Groups
from jaxols.jobs.windows import Shape, Windows
from jaxols.moments.moments import Moments
from jaxols.solve.solution import Fields, Solution, fields


def solve_groups(operands: Groups, plan: Plan) -> Solution:
    ndim = operands.rows.y.ndim - 1

    def rule(own: Groups, d: Groups) -> tuple[Solution, Solution]:
        solution, job = solve_groups(own, plan), Job(groups.moments, plan)
        tangents = implicit.by_moments(
            solution, lambda *both: dispatch.in_xla(job, both, ndim), own, d, own.ridge, d.ridge
        )
        return solution, implicit.unmoved(solution)._replace(**tangents)

    return _run(Job(groups.solve, plan), operands, ndim, plan.dtype, rule, operands.rows)


def solve_windows(operands: Windows, shape: Shape) -> Solution:
    ndim = operands.window.ndim

    def rule(own: Windows, d: Windows) -> tuple[Solution, Solution]:
        full, job = solve_windows(own, shape._replace(full=True)), Job(windows.moments, shape)
        ridge, d_ridge = jax.tree.map(lambda a: a[..., None], (own.ridge, implicit.moving(d.ridge)))
        tangents = implicit.by_moments(full, lambda *both: dispatch.in_xla(job, both, ndim), own, d, ridge, d_ridge)
        d_full = implicit.unmoved(full)._replace(**tangents)
        values = implicit.jvp(lambda both: _window_values(*both), (full, own.rows.X), (d_full, d.rows.X))[1]
        return windows.reported(full, shape), windows.reported(d_full._replace(**values), shape)

    return _run(Job(windows.solve, shape), operands, ndim, shape.plan.dtype, rule, operands.rows)


def sum_rows(rows: Rows, plan: Plan) -> Moments:
    ndim = rows.y.ndim - 1

    def rule(own: Rows, d: Rows) -> tuple[Moments, Moments]:
        moments, job = sum_rows(own, plan), Job(stream.near_summed, plan)
        return moments, implicit.jvp(lambda own: dispatch.in_xla(job, (own, lax.stop_gradient(moments)), ndim), own, d)[
            1
        ]

    return _run(Job(stream.summed, plan), rows, ndim, plan.dtype, rule, rows)


def solve_moments(operands: tuple[Moments, Any], plan: Plan) -> Solution:
    """The second operand is the penalty."""
    ndim = operands[0].nobs.ndim

    def rule(own: tuple[Moments, Any], d: tuple[Moments, Any]) -> tuple[Solution, Solution]:
        solution, job = solve_moments(own, plan), Job(stream.in_floats, plan)
        tangents = implicit.by_moments(
            solution, lambda *both: dispatch.in_xla(job, both, ndim), own[0], d[0], own[1], d[1]
        )
        return solution, implicit.unmoved(solution)._replace(**tangents)

    return _run(Job(stream.solved, plan), operands, ndim, plan.dtype, rule)


def with_covariance(job: Job, solution: Solution, rows: Rows, data: Any, *others: Any) -> Solution:
    """The solution with the covariance of a job of `jobs.robust`, whose operands are it, the data and the others."""
    ndim, operands = rows.y.ndim - 1, (solution, data, *others)

    def rule(own: tuple, d: tuple) -> tuple[Fields, Fields]:
        changed, tangents = implicit.jvp(lambda own: dispatch.in_xla(job, own, ndim), own, d)
        return changed, {name: shielded(tangent, own[0]._replace(**changed)) for name, tangent in tangents.items()}

    return solution._replace(**_run(Job(rereading.robust, job), operands, ndim, solution.coef.dtype, rule, rows))


def run(job: Job, operands: Any, ndim: int, dtype: np.dtype) -> Any:
    """A job that JAX can differentiate as it stands."""

    def rule(own: Any, d: Any) -> tuple[Any, Any]:
        return implicit.jvp(lambda own: dispatch.in_xla(job, own, ndim), own, d)

    return _run(job, operands, ndim, dtype, rule)


def _run(job: Job, operands: Any, ndim: int, dtype: np.dtype, rule: Any, rows: Rows | None = None) -> Any:
    if not inputs.is_traced(operands):
        return dispatch.run(job, operands, ndim, dtype, rows)
    layout = dispatch.spread(rows)
    return implicit.with_rule(lambda own: dispatch.run_on(layout, job, own, ndim), rule)(inputs.to_device(operands))


def _window_values(solution: Solution, X: jax.Array) -> Fields:
    """Each window's value at its own last row, and that of the window before."""
    axis = solution.status.ndim - 1
    before = Solution(**{name: jnp.roll(a, 1, axis) for name, a in fields(solution).items()})
    fitted, forecast = (prediction.predict((own, X[..., None, :]))[..., 0] for own in (solution, before))
    return {"fitted": fitted, "forecast": forecast.at[..., 0].set(0)}
