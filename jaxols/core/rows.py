"""The rows of a batch of fits, and what is fixed when a solver for them is compiled."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Shaped

from jaxols.core.pair import Pair

broadcast_shapes = functools.lru_cache(np.broadcast_shapes)


class Plan(NamedTuple):
    """The options that are known before any value is."""

    intercept: bool
    dtype: np.dtype  # of the results; it sets the promise
    working: np.dtype  # of the arithmetic; at least as wide
    input_eps: float | tuple[float, ...]  # of X, or of each of its columns if they differ
    is_y_exact: bool = False  # as integers are
    shared: bool = False  # whether each response is taken to have all the rows of its design
    coef_only: bool = False  # whether nothing is read that depends on the residuals or on the covariance
    differentiated: bool = False  # whether the sums serve a derivative
    may_sharpen: bool = False  # whether a sandwich that plain arithmetic cannot settle will be made again

    @staticmethod
    def of(intercept: bool, dtype: np.dtype, rows: Rows | None = None) -> Plan:
        """Without rows, they are taken to have the type of the results."""
        if rows is None:
            return _plan(intercept, dtype, (dtype,), dtype)
        y_type = np.dtype(np.int64) if isinstance(rows.y, Pair) else rows.y.dtype
        return _plan(intercept, dtype, getattr(rows.X, "types", None) or (rows.X.dtype,), y_type)

    @property
    def block_rows(self) -> int:
        """The sums may be as noisy as a running sum of so many rows. Back ends cut longer ones into blocks."""
        return 1024 if self.working == np.float64 else 256


class Rows(NamedTuple):
    """The data, each array in its own type. Batch axes broadcast, and all arrays have as many of them.

    Inside a pass it is one row of one fit: X is (p,), and y and the weight are single numbers.
    """

    X: Shaped[Array, "*#batch n p"]
    y: Shaped[Array, "*#batch n"]
    weights: Shaped[Array, "*#batch n"] | None = None
    present: Bool[Array, ""] | None = None  # of a row of a range: whether it lies within it
    fade: Float[Array, ""] | None = None  # and by what factor it has faded

    @property
    def batch_shape(self) -> tuple[int, ...]:
        weights = () if self.weights is None else self.weights.shape[:-1]
        return broadcast_shapes(self.X.shape[:-2], self.y.shape[:-1], weights)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Fits, rows and columns."""
        return math.prod(self.batch_shape), self.X.shape[-2], self.X.shape[-1]


class Problem(NamedTuple):
    """Rows, and a penalty that has as many batch axes and broadcasts with them."""

    rows: Rows
    ridge: Shaped[Array, "*#batch"] | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        batch = self.rows.batch_shape
        return batch if self.ridge is None else broadcast_shapes(batch, self.ridge.shape)

    @property
    def design_shape(self) -> tuple[int, ...]:
        """The batch shape of all that decides the matrix to factor. It is 1 along axes of responses that share one."""
        X, weights = self.rows.X, self.rows.weights
        return broadcast_shapes(
            X.shape[:-2], () if weights is None else weights.shape[:-1], () if self.ridge is None else self.ridge.shape
        )


@functools.lru_cache(256)
def _plan(intercept: bool, dtype: np.dtype, x_types: tuple[np.dtype, ...], y_type: np.dtype) -> Plan:
    eps = tuple(map(_input_eps, x_types))
    return Plan(intercept, dtype, dtype, eps if len(set(eps)) > 1 else eps[0], _input_eps(y_type) == 0)


def _input_eps(dtype: np.dtype) -> float:
    """The relative spacing of numbers of this type; 0 for integers, which are exact."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0
