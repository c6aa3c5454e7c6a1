"""The rows of a batch of fits, and the passes that read them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Shaped

from jaxols.core.pair import Pair

KERNEL_THREADS = 128

_broadcast_shapes = functools.lru_cache(np.broadcast_shapes)


class Plan(NamedTuple):
    """What is fixed when a solver is compiled."""

    intercept: bool
    dtype: np.dtype
    input_eps: float  # of X
    platform: str
    kernels: bool
    row_axes: tuple = ()  # the mesh axes over which the rows are spread, inside shard_map

    @staticmethod
    @functools.cache
    def of(intercept: bool, dtype: np.dtype, x_dtype: np.dtype, platform: str) -> Plan:
        return Plan(intercept, dtype, input_eps(x_dtype), platform, platform == "gpu" and _kernels_run_here())

    @property
    def chunk_elements(self) -> int:
        """How much to work on at once: what stays in a CPU's cache, or what fills an accelerator."""
        return 2**19 if self.platform == "cpu" else 2**26

    @property
    def entry_columns(self) -> int:
        """Up to how many columns to solve entry by entry. Outside one_loop, JAX 0.10 is slow to compile many."""
        return 8 if self.platform == "cpu" or jax.__version_info__ >= (0, 11) else 4

    @property
    def block_rows(self) -> int:
        """The most rows that one running sum takes. Longer sums are merged in double-word arithmetic."""
        return 1024 if self.dtype == np.float64 else 256


class Rows(NamedTuple):
    """The data, each array in its own type. Batch axes broadcast, and all arrays have as many of them."""

    X: Shaped[Array, "*#batch n p"]
    y: Shaped[Array, "*#batch n"]
    weights: Shaped[Array, "*#batch n"] | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return _broadcast_shapes(*(a.shape[: self.y.ndim - 1] for a in self if a is not None))

    @property
    def shape(self) -> tuple[int, int, int]:
        """Fits, rows and columns."""
        return math.prod(self.batch_shape), self.X.shape[-2], self.X.shape[-1]

    @property
    def shares_design(self) -> bool:
        return math.prod(self.X.shape[:-2]) == 1 < math.prod(self.y.shape[:-1])


class Problem(NamedTuple):
    """Rows, and a penalty that has as many batch axes and broadcasts with them."""

    rows: Rows
    ridge: Shaped[Array, "*#batch"] | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        batch = self.rows.batch_shape
        return batch if self.ridge is None else _broadcast_shapes(batch, self.ridge.shape)


class Pass(NamedTuple):
    """One reading of the rows.

    summarise(block, plan, *constants) returns a pytree of arrays that end in the axes (fits, blocks). Its Pairs
    merge by adding, and its plain arrays by taking the greatest.
    """

    summarise: Callable[..., Any]
    narrow: bool  # whether each column is a panel of its own
    block_rows: int
    by_row: bool = False  # whether summarise returns panels of terms instead, which the source sums to a list of Pairs
    bounded: bool = False  # whether those terms suit panels.whole_totals
    in_place: bool = False  # whether summarise makes no copy of its block, which may then be of any size


class Source(Protocol):
    """Rows that can be read again and again, wherever they are kept."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    @property
    def shares_design(self) -> bool: ...

    def sample(self, positions: Sequence[int], plan: Plan) -> list[Rows]:
        """The rows at these positions, each as X (fits, p) and y (fits,)."""

    def fold(self, reading: Pass, plan: Plan, *constants: Any) -> Any:
        """Summarise the rows in blocks, and merge the blocks."""


def merge(a: Any, b: Any) -> Any:
    return on_summaries(lambda a, b: a + b if isinstance(a, Pair) else jnp.maximum(a, b), a, b)


def on_summaries(function: Callable[..., Any], *summaries: Any) -> Any:
    return jax.tree.map(function, *summaries, is_leaf=lambda a: isinstance(a, Pair))


def input_eps(dtype: np.dtype) -> float:
    """The relative spacing of numbers of this type; 0 for integers, which are exact."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0


def _kernels_run_here() -> bool:
    """The kernels are for Hopper cards and later. Without any GPU, a program for one is only being lowered."""
    cards = [getattr(device, "compute_capability", "0") for device in jax.devices() if device.platform == "gpu"]
    return jax.__version_info__ >= (0, 11) and all(card[0].isdigit() and float(card) >= 9 for card in cards)
