"""What the solver returns for each fit."""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxols.core.matrices import diagonal, nonzero, pack_triangle, position, unpack_symmetric, unpack_triangle
from jaxols.core.pair import power_of_two, times_power_of_two
from jaxols.core.rows import Plan

Fields = dict[str, Any]
"""Some fields of a Solution, by name."""


class Status(enum.IntEnum):
    """The outcome of one fit."""

    OK = 0
    """Coefficients have 9 correct digits and standard errors 6; in float32, 3 each."""
    RANK_DEFICIENT = 1
    """Columns are collinear. Coefficients that the data cannot determine are NaN; the rest is right."""
    TOO_FEW_ROWS = 2
    """There are fewer usable rows than coefficients."""
    NON_FINITE = 3
    """A row that is used holds an infinity, or the coefficients overflow."""
    INVALID_WEIGHTS = 4
    """A weight is negative, or a ridge penalty that was not known before the fit ran."""
    ILL_CONDITIONED = 5
    """Fewer digits can be trusted than OK promises. The estimates are the best available."""


class Stage(enum.IntEnum):
    """The precision stage that a fit needs next."""

    DONE = 0
    PLAIN = 1  # again, for a response that lacks some rows of its shared design
    DOUBLE_WORD = 2
    REFINEMENT = 3
    RESIDUALS = 4  # refinement, for coefficients that are already better than it can make them


class Solution(NamedTuple):
    """Solved fits. Fields that are not reported to users are finite even for fits that failed.

    The working design is Z = [1, X - x_origin], or X itself without an intercept. For the kept columns,
    root @ root.T is the inverse of Z'WZ. A column of root that is not kept holds a null vector of Z,
    scaled so that rounding in the data moves the length of its image by at most 1.
    """

    coef: Float[Array, "*batch k"]
    stderr: Float[Array, "*batch k"]
    r2: Float[Array, "*batch"]
    nobs: Int[Array, "*batch"]
    rank: Int[Array, "*batch"]
    cond: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    next_stage: Int[Array, "*batch"]
    residual_norm: Float[Array, "*batch"]
    total_norm: Float[Array, "*batch"]
    centred: Bool[Array, "*batch"]  # whether the columns span a constant
    x_origin: Float[Array, "*batch p"]
    y_origin: Float[Array, "*batch"]
    exponent: Int[Array, "*batch p+1"]  # 2**exponent bounds the weighted norms of 1 and of X - x_origin
    shifted_coef: Float[Array, "*batch k"]  # of y - y_origin on Z; zero where not kept
    root: Float[Array, "*batch k*(k+1)//2"]  # its upper triangle, row by row
    kept: Bool[Array, "*batch k"]
    is_exact: Bool[Array, "*batch"]  # whether the residuals are zero up to rounding
    is_rounding: Bool[Array, "*batch k"]  # whether the coefficient is too
    log_weight: Float[Array, "*batch"] | None = None  # the sum of the logarithms of the weights
    ridge: Float[Array, "*batch"] | None = None
    meat: Float[Array, "*batch k*(k+1)//2"] | None = None  # the covariance is sigma² root meat root'; None for identity
    effective_df: Float[Array, "*batch"] | None = None  # takes the place of nobs - rank under a penalty or fading
    test_df: Float[Array, "*batch"] | None = None  # of t statistics, where that differs from the residuals'
    effective_nobs: Float[Array, "*batch"] | None = None  # of rows that fade; the norms are scaled to it
    fitted: Float[Array, "*batch"] | None = None  # of a window, at its own last row
    forecast: Float[Array, "*batch"] | None = None  # at that row, from the window before
    coef_rest: Float[Array, "*batch k"] | None = None  # what shifted_coef lacks, while work on the rows needs that
    root_rest: Float[Array, "*batch k*(k+1)//2"] | None = None

    def plan(self) -> Plan:
        """For further work on its rows, which applies no rank rule."""
        return Plan.of(self.coef.shape[-1] > self.x_origin.shape[-1], self.coef.dtype)


WORKING_FIELDS = frozenset(["exponent", "root", "kept", "meat", "x_origin", "y_origin", "shifted_coef"])
"""Those that only further work on the rows, or the whole covariance, needs."""

COEF_FIELDS = frozenset(
    ["coef", "nobs", "rank", "cond", "total_norm", "x_origin", "y_origin", "exponent", "shifted_coef", "root", "kept"]
)
"""Those that a plan with `coef_only` gets right. Predictions and the derivative of coef read no others."""

_OTHER_TYPES = {
    "nobs": np.int32, "rank": np.int32, "status": np.int8, "next_stage": np.int8, "exponent": np.int16,
    "centred": np.bool_, "kept": np.bool_, "is_exact": np.bool_, "is_rounding": np.bool_,
}  # fmt: skip


def fields(solution: Solution) -> Fields:
    """Those that it has."""
    return {name: field for name, field in solution._asdict().items() if field is not None}


def stored(some: Fields, dtype: np.dtype) -> Fields:
    """Each in the type that it is kept in. A count may be wider."""
    return {name: a if name == "nobs" else a.astype(_OTHER_TYPES.get(name, dtype)) for name, a in some.items()}


@functools.lru_cache
def shapes(
    batch: tuple[int, ...], p: int, intercept: bool, dtype: np.dtype, weighted: bool, ridge: bool = False
) -> Solution:
    """The shape and type of each field."""
    k = p + intercept
    lengths = {"coef": k, "stderr": k, "x_origin": p, "exponent": p + 1, "shifted_coef": k, "kept": k, "is_rounding": k}
    lengths["root"] = lengths["meat"] = k * (k + 1) // 2
    every = {
        name: jax.ShapeDtypeStruct((*batch, lengths[name]) if name in lengths else batch, _OTHER_TYPES.get(name, dtype))
        for name in Solution._fields
    }
    optional = dict.fromkeys(Solution._field_defaults, False) | {
        "log_weight": weighted,
        "ridge": ridge,
        "meat": ridge,
        "effective_df": ridge,
    }
    return Solution(**{name: field for name, field in every.items() if optional.get(name, True)})  # type: ignore[arg-type]


def slim(solution: Solution, plan: Plan) -> Solution:
    """Without the working fields.

    Predicting from coef alone loses as much as X's rounding if that is float64's. Other types keep their origin.
    """
    is_float64 = plan.dtype == np.float64 and plan.input_eps == float(np.finfo(np.float64).eps)
    dropped = WORKING_FIELDS if is_float64 else WORKING_FIELDS - {"x_origin", "y_origin", "shifted_coef"}
    return solution._replace(**dict.fromkeys(dropped))  # type: ignore[arg-type]


def choose(condition: Any, this: Any, otherwise: Any) -> Any:
    """One of two statuses, or of two stages."""
    return jnp.where(condition, *(np.int32(c) if isinstance(c, int) else c for c in (this, otherwise)))


def has_estimates(status: Any) -> Any:
    return (status <= Status.RANK_DEFICIENT.value) | (status == Status.ILL_CONDITIONED.value)


def is_solved(solution: Solution) -> Any:
    """`has_estimates` without reading the status, which may cost a whole covariance."""
    return solution.cond == solution.cond


def finished(draft: Solution, plan: Plan) -> Solution:
    """One fit as it is stored: blank if it has no estimates, and with its standard errors for its own sigma."""
    overflows = (abs(draft.coef.astype(plan.dtype)) == np.inf).any()
    status = choose(overflows & has_estimates(draft.status), Status.NON_FINITE, draft.status)
    good, may_go_on = has_estimates(status), draft.next_stage < Stage.REFINEMENT.value
    working = "rank", "residual_norm", "total_norm", "shifted_coef", "effective_df"
    solution = draft._replace(
        coef=jnp.where(good, draft.coef, np.nan),
        cond=jnp.where(good, jnp.where(draft.cond == draft.cond, draft.cond, np.inf), np.nan),
        kept=good & draft.kept,
        status=status,
        next_stage=choose(good | may_go_on, draft.next_stage, Stage.DONE),
        **{name: jnp.where(good, field, 0) for name, field in fields(draft).items() if name in working},
    )
    solution = _with_inference(with_rounding(solution, draft.stderr, plan), draft.stderr)
    result = stored(fields(packed(solution)), plan.dtype)
    # Blanking these by the status would tie them to y, and responses that share a design could no longer share them.
    matrices = {name: jnp.where(abs(a) < np.inf, a, 0) for name, a in result.items() if name in ("root", "meat")}
    return Solution(**result | matrices)


def rounding(solution: Solution, is_y_exact: bool = False) -> Float[Array, "*batch"]:
    """The norm of what rounding may have left in the residuals: that of y, and of the fitted terms."""
    eps, k = float(jnp.finfo(solution.coef.dtype).eps), solution.coef.shape[-1]
    coef, origin, exponent = jax.lax.stop_gradient((solution.shifted_coef, solution.y_origin, solution.exponent))
    of_terms = times_power_of_two(4 * eps * abs(coef), exponent[..., -k:].astype(np.int32)).max(-1)
    return of_terms + (
        0 if is_y_exact else times_power_of_two(eps / 2 * abs(origin), exponent[..., 0].astype(np.int32))
    )


def with_rounding(solution: Solution, unit_error: Float[Array, " k"], plan: Plan) -> Solution:
    """Mark the coefficients of one fit whose t is 0/0. unit_error is their standard error for sigma = 1."""
    widening = float(jnp.finfo(plan.dtype).eps) / float(jnp.finfo(solution.coef.dtype).eps)
    norm = rounding(solution, plan.is_y_exact) * widening
    is_exact = solution.residual_norm <= norm
    return solution._replace(is_exact=is_exact, is_rounding=is_exact & (abs(solution.coef) <= norm * unit_error))


def packed(solution: Solution) -> Solution:
    meat = None if solution.meat is None else pack_triangle(solution.meat)
    return solution._replace(root=pack_triangle(solution.root), meat=meat)


def batch_last(solution: Solution) -> Solution:
    """Move the batch behind the other axes, where XLA vectorises arithmetic on small matrices, and unpack them."""
    ndim = solution.status.ndim
    solution = jax.tree.map(lambda a: jnp.moveaxis(a, range(ndim), range(-ndim, 0)), solution)
    meat = None if solution.meat is None else unpack_symmetric(solution.meat)
    return solution._replace(root=unpack_triangle(solution.root), meat=meat)


def batch_first(solution: Solution) -> Solution:
    """Undo batch_last."""
    ndim = solution.status.ndim
    return jax.tree.map(lambda a: jnp.moveaxis(a, range(-ndim, 0), range(ndim)), packed(solution))


def full_root(packed: Float[Array, "*batch k*(k+1)//2"]) -> Float[Array, "*batch k k"]:
    return jnp.moveaxis(unpack_triangle(jnp.moveaxis(packed, -1, 0)), (0, 1), (-2, -1))


def upper(matrix: Float[Array, "*batch k k"]) -> Float[Array, "*batch k*(k+1)//2"]:
    return matrix[(..., *np.triu_indices(matrix.shape[-1]))]


def full_meat(solution: Solution) -> Float[Array, "*batch k k"]:
    if solution.meat is None:
        return jnp.eye(solution.coef.shape[-1], dtype=solution.coef.dtype)
    return jnp.moveaxis(unpack_symmetric(jnp.moveaxis(solution.meat, -1, 0)), (0, 1), (-2, -1))


def recentred(columns: Float[Array, "*batch k m"], by: Float[Array, "*batch p"]) -> Array:
    """Columns of coefficients, once the origin has moved by so much. Only an intercept's row changes."""
    if columns.shape[-2] == by.shape[-1]:
        return columns
    level = columns[..., :1, :] + (by[..., None] * columns[..., 1:, :]).sum(-2, keepdims=True)
    return jnp.where(np.arange(columns.shape[-2])[:, None] > 0, columns, level)


def residual_df(solution: Solution) -> Array:
    """As a float, and 0 for a fit without estimates."""
    df = solution.nobs - solution.rank if solution.effective_df is None else solution.effective_df
    where = jnp.where if isinstance(df, jax.Array) else np.where
    return where(has_estimates(solution.status), df, 0).astype(solution.residual_norm.dtype)


def sample_size(solution: Solution) -> Array:
    """As a float: nobs, or the effective number of rows that fade."""
    size = solution.nobs if solution.effective_nobs is None else solution.effective_nobs
    return size.astype(solution.residual_norm.dtype)


# The functions below take one fit with its matrices whole, or a batch that lies behind its other axes.


def raw_level(columns: Float[Array, "k m *batch"], x_origin: Float[Array, "p *batch"]) -> Float[Array, "m *batch"]:
    """The intercepts on [1, X] of columns of coefficients on Z."""
    return columns[0] - (columns[1:] * x_origin[:, None]).sum(0)


def unshifted(columns: Float[Array, "k m *batch"], x_origin: Float[Array, "p *batch"]) -> Array:
    """Turn columns of coefficients on Z into coefficients on [1, X]. Only the intercept's row changes."""
    if len(columns) == len(x_origin):
        return columns
    is_slope = position(len(columns)).reshape(-1, *(1,) * (columns.ndim - 1)) > 0
    return jnp.where(is_slope, columns, raw_level(columns, x_origin))


def refreshed(solution: Solution) -> Solution:
    """Work out stderr and r2 anew from root and the norms."""
    size = power_of_two(solution.exponent[-len(solution.root) :], solution.root.dtype)  # keeps squares in range
    scaled = unshifted(jnp.where(solution.kept, solution.root, 0), solution.x_origin) * size[:, None]
    if solution.meat is None:
        return _with_inference(solution, jnp.sqrt(nonzero((scaled**2).sum(1))) / size)
    variance = ((scaled[:, :, None] * solution.meat).sum(1) * scaled).sum(1)
    # Rounding may leave a variance of zero just below it.
    floor = -64 * jnp.finfo(size.dtype).eps * (scaled**2 * abs(diagonal(solution.meat))).sum(1)
    defined = (variance >= floor) & (True if solution.test_df is None else solution.test_df > 0)
    solution = _with_inference(solution, jnp.where(variance > 0, jnp.sqrt(nonzero(variance)), 0) / size)
    return solution._replace(stderr=jnp.where(defined, solution.stderr, np.nan))


def _with_inference(solution: Solution, unit_error: Float[Array, "k *batch"]) -> Solution:
    """Fill in stderr and r2 from the norms."""
    df = residual_df(solution)
    sigma = solution.residual_norm * jnp.sqrt(1 / nonzero(df))
    unexplained = solution.residual_norm / nonzero(solution.total_norm)
    return solution._replace(
        stderr=jnp.where((df > 0) & (solution.coef == solution.coef), sigma * unit_error, np.nan),
        r2=jnp.where(solution.total_norm > 0, 1 - unexplained**2, np.nan),
    )
