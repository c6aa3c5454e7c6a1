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

from jaxols.core import small
from jaxols.core.entries import Entries
from jaxols.core.pair import power_of_two
from jaxols.core.small import Small, where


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


class Need(enum.IntEnum):
    """The further look that a fit needs, in the order in which the looks run."""

    NOTHING = 0
    GUARD = 1
    DOUBLE_WORD = 2
    POLISH = 3
    POLISH_RESIDUALS = 4  # the same look, but the coefficients are already better than it can make them


class Solution(NamedTuple):
    """Solved fits. Fields that are not reported to users are finite even for fits that failed.

    The working design is Z = [1, X - origin], or X itself without an intercept. For the kept columns,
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
    need: Int[Array, "*batch"]
    residual_norm: Float[Array, "*batch"]
    total_norm: Float[Array, "*batch"]
    centred: Bool[Array, "*batch"]  # whether the columns span a constant
    origin: Float[Array, "*batch p+1"]  # of X's columns, then of y
    exponent: Int[Array, "*batch p+2"]  # 2**exponent bounds the weighted norms of 1, X - origin and y - origin
    shifted_coef: Float[Array, "*batch k"]  # of y - origin on Z; zero where not kept
    root: Float[Array, "*batch k*(k+1)//2"]  # its upper triangle, row by row
    kept: Bool[Array, "*batch k"]
    log_weight: Float[Array, "*batch"] | None = None  # the sum of the logarithms of the weights
    meat: Float[Array, "*batch k*(k+1)//2"] | None = None  # the covariance is sigma² root meat root'; None for identity
    effective_df: Float[Array, "*batch"] | None = None  # takes the place of nobs - rank under a penalty or fading
    test_df: Float[Array, "*batch"] | None = None  # of t statistics, where that differs from the residuals'
    effective_nobs: Float[Array, "*batch"] | None = None  # of rows that fade; the norms are scaled to it
    fitted: Float[Array, "*batch"] | None = None  # of a window, at its own last row
    forecast: Float[Array, "*batch"] | None = None  # at that row, from the window before


def fields(solution: Solution) -> dict[str, Array]:
    """Those that it has."""
    return {name: field for name, field in solution._asdict().items() if field is not None}


def slim(solution: Solution) -> Solution:
    """Without the fields that only further work on the rows, or the whole covariance, needs."""
    return solution._replace(**dict.fromkeys(("origin", "exponent", "shifted_coef", "root", "kept", "meat")))  # type: ignore[arg-type]


def code(condition: Any, this: Any, otherwise: Any) -> Any:
    """Choose between two statuses, or two needs."""
    return where(condition, *(np.int32(c) if isinstance(c, int) else c for c in (this, otherwise)))


def has_estimates(status: Any) -> Any:
    return (status <= Status.RANK_DEFICIENT.value) | (status == Status.ILL_CONDITIONED.value)


def batch_last(solution: Solution) -> Solution:
    """Move the batch behind the other axes, where arithmetic on small matrices vectorises, and unpack root."""
    ndim = solution.status.ndim
    solution = jax.tree.map(lambda a: jnp.moveaxis(a, range(ndim), range(-ndim, 0)), solution)
    meat = None if solution.meat is None else small.symmetric(solution.meat)
    return solution._replace(root=small.triangular(solution.root), meat=meat)


def batch_first(solution: Solution) -> Solution:
    """Undo batch_last."""
    return stored(solution, in_front=True)


def stored(solution: Solution, in_front: bool) -> Solution:
    """With each field as one array of its stored type, and what the fits share spread over the batch."""
    batch = solution.r2.shape

    def move(name: str, field: Small) -> Any:
        dtype = field.dtype if name == "nobs" else _OTHER_TYPES.get(name, solution.r2.dtype)
        if isinstance(field, Entries):
            return field.stack(batch, dtype, -1 if in_front else 0)
        field = jnp.asarray(field, dtype)
        field = jnp.broadcast_to(field, field.shape[: max(field.ndim - len(batch), 0)] + batch)
        return jnp.moveaxis(field, range(-len(batch), 0), range(len(batch))) if in_front else field

    return solution._replace(**{name: move(name, field) for name, field in fields(packed(solution)).items()})


def packed(solution: Solution) -> Solution:
    matrices = {"root": solution.root, "meat": solution.meat}
    return solution._replace(**{name: small.upper(matrix) for name, matrix in matrices.items() if matrix is not None})


def full_root(solution: Solution) -> Float[Array, "*batch k k"]:
    return jnp.moveaxis(small.triangular(jnp.moveaxis(solution.root, -1, 0)), (0, 1), (-2, -1))


def upper(matrix: Float[Array, "*batch k k"]) -> Float[Array, "*batch k*(k+1)//2"]:
    return matrix[(..., *np.triu_indices(matrix.shape[-1]))]


def full_meat(solution: Solution) -> Float[Array, "*batch k k"]:
    if solution.meat is None:
        return jnp.eye(solution.coef.shape[-1], dtype=solution.coef.dtype)
    return jnp.moveaxis(small.symmetric(jnp.moveaxis(solution.meat, -1, 0)), (0, 1), (-2, -1))


def residual_df(solution: Solution) -> Array:
    """As a float, and 0 for a fit without estimates."""
    df = solution.nobs - solution.rank if solution.effective_df is None else solution.effective_df
    where = jnp.where if isinstance(df, jax.Array) else np.where
    return where(has_estimates(solution.status), df, 0).astype(solution.residual_norm.dtype)


def sample_size(solution: Solution) -> Array:
    """As a float: nobs, or the effective number of rows that fade."""
    size = solution.nobs if solution.effective_nobs is None else solution.effective_nobs
    return size.astype(solution.residual_norm.dtype)


@functools.cache
def shapes(
    batch: tuple[int, ...], p: int, intercept: bool, dtype: np.dtype, weighted: bool, ridge: bool = False
) -> Solution:
    """The shape and type of each field."""
    k = p + intercept
    lengths = {"coef": k, "stderr": k, "origin": p + 1, "exponent": p + 2, "shifted_coef": k, "kept": k}
    lengths["root"] = lengths["meat"] = k * (k + 1) // 2
    every = {
        name: jax.ShapeDtypeStruct((*batch, lengths[name]) if name in lengths else batch, _OTHER_TYPES.get(name, dtype))
        for name in Solution._fields
    }
    optional = dict.fromkeys(Solution._field_defaults, False) | {
        "log_weight": weighted,
        "meat": ridge,
        "effective_df": ridge,
    }
    return Solution(**{name: field for name, field in every.items() if optional.get(name, True)})  # type: ignore[arg-type]


_OTHER_TYPES = {
    "nobs": np.int32, "rank": np.int32, "status": np.int8, "need": np.int8, "exponent": np.int16,
    "centred": np.bool_, "kept": np.bool_,
}  # fmt: skip


def unshifted(root: Small, x_origin: Small) -> Small:
    """Turn columns of coefficients on Z into coefficients on [1, X]. Only the intercept's row changes."""
    if len(root) == len(x_origin):
        return root
    later = np.arange(len(root)).reshape(-1, *(1,) * (2 if isinstance(root, Entries) else root.ndim - 1)) > 0
    return where(later, root, root[0] - small.times(root[1:], x_origin, transposed=True))


def with_inference(solution: Solution, unit_error: Small) -> Solution:
    """Fill in stderr and r2 from the norms. The batch is last."""
    df = residual_df(solution)
    sigma = solution.residual_norm * jnp.sqrt(1 / small.nonzero(df))  # XLA does not vectorise 1 / sqrt
    unexplained = solution.residual_norm / small.nonzero(solution.total_norm)
    return solution._replace(
        stderr=where((df > 0) & (solution.coef == solution.coef), sigma * unit_error, np.nan),
        r2=where(solution.total_norm > 0, 1 - unexplained**2, np.nan),
    )


def refreshed(solution: Solution) -> Solution:
    """Work out stderr and r2 anew from root and the norms. The batch is last."""
    size = power_of_two(solution.exponent[-1 - len(solution.root) : -1], solution.root.dtype)  # keeps squares in range
    scaled = unshifted(where(solution.kept, solution.root, 0), solution.origin[:-1]) * size[:, None]
    if solution.meat is None:
        return with_inference(solution, small.sqrt(small.nonzero(small.total(scaled**2, 1))) / size)
    variance = small.total(small.total(scaled[:, :, None] * solution.meat, 1) * scaled, 1)
    # Rounding may leave a variance of zero just below it.
    floor = -64 * jnp.finfo(size.dtype).eps * small.total(scaled**2 * abs(small.diagonal(solution.meat)), 1)
    defined = (variance >= floor) & (True if solution.test_df is None else solution.test_df > 0)
    solution = with_inference(solution, where(variance > 0, small.sqrt(small.nonzero(variance)), 0) / size)
    return solution._replace(stderr=where(defined, solution.stderr, np.nan))
