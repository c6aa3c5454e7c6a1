"""Fitted values at new rows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxols.backends import sharding
from jaxols.core.branching import everywhere
from jaxols.core.matrices import dot, einsum, prepend, unpack_triangle, where
from jaxols.core.pair import minus, power_of_two, rounded
from jaxols.inference import classical
from jaxols.solve.solution import Solution, full_root, is_solved

_FOR_VALUES, _FOR_SPAN = ("coef", "cond", "shifted_coef", "x_origin", "y_origin"), ("root", "kept", "nobs", "exponent")


@jax.jit
def predict(operands: tuple[Solution, Array]) -> Array:
    solution, X = operands
    return jnp.where(_is_defined(solution, X), _above_origin(solution, X) + solution.y_origin[..., None], math.nan)


def at_one_row(solution: Solution, x: Float[Array, " p"], drops_only_zeros: bool = False) -> Float[Array, ""]:
    """The fitted value of one fit at one row. The plain stage drops only columns of zeros, which need no root."""
    known = jnp.isfinite(rounded(x)).all()
    z = jnp.where(known, minus(x, solution.x_origin), 0)
    z = prepend(1, z) if len(solution.coef) > len(z) else z
    if drops_only_zeros:
        in_span = (solution.kept | (z == 0)).all()
    else:
        allowance = _one_row(solution.nobs, solution.exponent[0], z.dtype)
        in_span = _within_span(dot(z, unpack_triangle(solution.root)), solution.kept, allowance)
    return jnp.where(known & in_span & is_solved(solution), dot(z, solution.shifted_coef) + solution.y_origin, math.nan)


def for_values(solution: Solution, intercept: bool) -> Solution:
    """Only what predicts, and so without the root where it is known that no columns are collinear.

    A slim solution has no root to tell what collinear columns determine, and predicts NaN for them.
    """
    needed = {name: getattr(solution, name) for name in _FOR_VALUES}
    if solution.shifted_coef is None:
        coef, (*batch, k) = solution.coef, solution.coef.shape
        x_origin, y_origin = (np.broadcast_to(coef.dtype.type(0), (*batch, *own)) for own in ([k - intercept], []))
        needed |= {"shifted_coef": coef, "x_origin": x_origin, "y_origin": y_origin}
    is_on_host = isinstance(solution.rank, np.ndarray | np.generic)
    is_full_rank = is_on_host and ((solution.rank == solution.coef.shape[-1]) | ~is_solved(solution)).all()
    if solution.root is not None and not is_full_rank:
        needed |= {name: getattr(solution, name) for name in _FOR_SPAN}
    return Solution(**dict.fromkeys(Solution._fields) | needed)  # type: ignore[arg-type]


@jax.jit
def interval(operands: tuple[Solution, Array, Array, Array | None]) -> Array:
    """For the mean at each row or, given their weights, for new observations. t is the critical value."""
    solution, t, X, weights = operands
    variance = variance_of(solution, _shifted_rows(solution, X))
    defined = _is_defined(solution, X) & (variance >= 0)
    if weights is not None:
        defined &= weights > 0
        variance += jnp.nan_to_num(classical.sigma(solution, jnp))[..., None] ** 2 / jnp.where(weights > 0, weights, 1)
    error = jnp.where(defined, root_of(variance), math.nan)
    return classical.ends(predict((solution, X)), error, t)


def variance_of(solution: Solution, Z: Array) -> Float[Array, "*batch m"]:
    """The variances of combinations of the shifted coefficients."""
    turned = einsum("...mk,...kj->...mj", Z, classical.scaled_root(solution))
    return (classical.with_meat(turned, solution) * turned).sum(-1)


def root_of(variance: Array) -> Array:
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


@jax.jit
def residuals(operands: tuple[Solution, Array, Array]) -> Array:
    solution, X, y = operands
    shifted_y = minus(y, solution.y_origin[..., None].astype(_widest(solution, y)))
    return jnp.where(
        _is_defined(solution, X) & ~jnp.isnan(rounded(y)), shifted_y - _above_origin(solution, X), math.nan
    )


def _is_defined(solution: Solution, X: Array) -> Bool[Array, "*batch m"]:
    """Whether the fit determines a value at each row."""
    good, known = is_solved(solution), jnp.isfinite(rounded(X)).all(-1)
    known &= good[..., None]
    if solution.root is None:
        return known & (solution.coef == solution.coef).all(-1, keepdims=True)
    # The test costs k times the prediction, so it runs only if some fit has collinear columns.
    operands = jax.lax.stop_gradient((solution, X))
    is_full_rank = everywhere(solution.kept.all(-1) | ~good)
    return jax.lax.cond(is_full_rank, lambda *_: known, lambda *operands: known & _in_span(*operands), *operands)


def _above_origin(solution: Solution, X: Array) -> Float[Array, "*batch m"]:
    coef, origin, p = solution.shifted_coef, jax.lax.stop_gradient(solution.x_origin), X.shape[-1]
    slopes, dtype = coef[..., coef.shape[-1] - p :], _widest(solution, X)

    def about(origin: Array) -> Array:
        return einsum("...mp,...p->...m", _shifted_columns(X, origin.astype(dtype)), slopes)

    if X.shape[:-2] == origin.shape[:-1] or sharding.is_split(origin):
        by_slopes = about(origin)
    else:  # responses that shared their design share its origin, so the rows are shifted once for all
        common = origin[tuple(slice(1 if size == 1 else None) for size in X.shape[:-2])]
        by_slopes = jax.lax.cond(
            everywhere(origin == common), lambda: about(common), jax.checkpoint(lambda: about(origin))
        )
    return by_slopes + coef[..., :1] if coef.shape[-1] > p else by_slopes


def _shifted_columns(X: Array, origin: Float[Array, "*#batch p"]) -> Float[Array, "*batch m p"]:
    """A value that is not finite counts as 0."""
    return minus(where(jnp.isfinite(rounded(X)), X, jnp.zeros((), X.dtype)), origin[..., None, :])


def _shifted_rows(solution: Solution, X: Array) -> Float[Array, "*batch m k"]:
    Z = _shifted_columns(X, solution.x_origin.astype(_widest(solution, X)))
    has_ones = solution.coef.shape[-1] > X.shape[-1]
    return jnp.pad(Z, [(0, 0)] * (Z.ndim - 1) + [(1, 0)], constant_values=1) if has_ones else Z


def _in_span(solution: Solution, X: Array) -> Array:
    Z = _shifted_rows(solution, X)
    return is_determined(solution, Z, _one_row(solution.nobs, solution.exponent[..., 0], Z.dtype)[..., None])


def _one_row(nobs: Array, weight_exponent: Array, dtype: np.dtype) -> Array:
    return jnp.sqrt(nobs.astype(dtype)) * power_of_two(1 - weight_exponent, dtype)


def is_determined(solution: Solution, Z: Array, allowance: Array | float = 0) -> Bool[Array, "*batch m"]:
    """Whether combinations obey the dependencies among the columns as closely as the data did, for their size."""
    coordinates = einsum("...mk,...kj->j...m", Z, full_root(solution.root))
    return _within_span(coordinates, jnp.moveaxis(solution.kept, -1, 0)[..., None], allowance)


def _within_span(coordinates: Array, kept: Array, allowance: Array | float) -> Array:
    distance = jnp.sqrt((jnp.where(kept, coordinates, 0) ** 2).sum(0))
    return jnp.where(kept, 0, abs(coordinates)).max(0) <= distance + allowance


def _widest(solution: Solution, x: Array) -> jnp.dtype:
    return (
        jnp.promote_types(solution.coef.dtype, x.dtype)
        if jnp.issubdtype(x.dtype, jnp.floating)
        else solution.coef.dtype
    )
