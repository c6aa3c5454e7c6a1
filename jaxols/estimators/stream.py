"""Moments: a regression on data that arrive in pieces."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.arrays import inputs, ragged, staging
from jaxols.backends import chunks
from jaxols.core.pair import Pair, exact_minus, power_of_two
from jaxols.core.rows import Plan, Rows, input_eps
from jaxols.moments.moments import Fading
from jaxols.ranges import surrogate, tally
from jaxols.ranges.tally import Loose, Tally
from jaxols.result import Fit
from jaxols.solve.solution import Solution


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Moments:
    """All that a batch of regressions needs to know of its rows: a pytree whose size does not depend on their number.

    `a + b` stands for the rows of both, in any order. The sums have twice the digits of the data.

    Examples:
        >>> pieces = Moments.of([0, 1], [1, 3]) + Moments.of([2, 3], [5, 7])
        >>> pieces.fit().coef
        array([1., 2.])
    """

    _tally: Tally  # with the batch first
    intercept: bool = field(metadata={"static": True})
    _input_eps: float = field(metadata={"static": True})

    @classmethod
    def of(cls, X: Any, y: Any, *, intercept: bool = True, weights: Any = None) -> Moments:
        """The moments of some rows, given as to `fit`. With no rows they are the start of a stream."""
        rows, intercept = inputs.as_rows(X, y, weights), inputs.check_flag("intercept", intercept)
        inputs.check_columns(rows.X, intercept)
        dtype, fits = inputs.computing_type(rows), rows.shape[0]
        with inputs.Scope(dtype, traced=inputs.is_traced(rows)):
            if inputs.on_host(*rows) and fits:
                sums = _of_host_batch(jax.tree.map(ragged.filled, rows), dtype)
            else:
                sums = _of_rows(inputs.to_device(rows), dtype, staging.platform(rows.X))
                sums = jax.tree.map(np.asarray, sums) if inputs.on_host(*rows) else sums
        return cls(sums, intercept, input_eps(rows.X.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return self._tally.nobs.shape

    @property
    def nobs(self) -> Any:
        """The number of rows used."""
        return self._tally.nobs[()]

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        kinds = [(m._tally.origin.shape[-1] - 1, m.intercept, m._tally.origin.dtype.name) for m in (self, other)]
        if kinds[0] != kinds[1]:
            first, second = ("{} columns, intercept={} and {}".format(*kind) for kind in kinds)
            raise ValueError(f"Moments of {first} cannot be added to moments of {second}.")
        sums = self._apply(_merged, other._tally, other.shape, "the other moments")
        return Moments(sums, self.intercept, max(self._input_eps, other._input_eps))

    def __radd__(self, other: Any) -> Moments:
        """For the 0 with which `sum` begins."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def decay(self, factor: Any) -> Moments:
        """The moments once each row so far has faded by a factor from 0 to 1, which broadcasts against the batch."""
        factor = inputs.as_array("factor", factor)
        if not inputs.is_traced(factor) and not ((known := np.asarray(factor)) >= 0).all() & (known <= 1).all():
            raise ValueError(f"factor must lie between 0 and 1, not {factor}.")
        return replace(self, _tally=self._apply(_faded, self._cast(factor), factor.shape, "factor"))

    def fit(self, *, ridge: Any = 0.0) -> Fit:
        """The regression, with classical errors. It is `ILL_CONDITIONED` where only the rows could give the digits."""
        penalty, sums = inputs.as_penalties(ridge), self._tally
        if not inputs.is_traced(sums) and sums.fading is not None:
            has_faded = (np.asarray(sums.fading.square.hi) != np.asarray(sums.nobs).astype(sums.origin.dtype)).any()
            sums = sums if has_faded else sums._replace(fading=None)
        plan = Plan(self.intercept, sums.origin.dtype, sums.origin.dtype, self._input_eps)
        moments, shape = replace(self, _tally=sums), () if penalty is None else penalty.shape
        solution = moments._apply(functools.partial(_solved, plan=plan), self._cast(penalty), shape, "ridge")
        return Fit.of(solution, self.intercept, None, penalty)

    def __repr__(self) -> str:
        origin = self._tally.origin
        return (
            f"Moments(shape={self.shape}, columns={origin.shape[-1] - 1}, intercept={self.intercept}, {origin.dtype})"
        )

    def _cast(self, setting: Any) -> Any:
        with inputs.Scope(self._tally.origin.dtype, traced=inputs.is_traced(setting)):
            return inputs.cast(setting, self._tally.origin.dtype)

    def _apply(self, function: Callable, other: Any, other_shape: tuple[int, ...], name: str) -> Any:
        """function((own tally, other)), with their batches broadcast together."""
        dtype, shapes = self._tally.origin.dtype, {"these moments": self.shape, name: other_shape}
        ndim = inputs.aligned({key: (np.broadcast_to(0, shape), 0) for key, shape in shapes.items()})[0].ndim
        with inputs.Scope(dtype, traced=inputs.is_traced(self._tally, other)):
            operands = _with_axes(self._tally, ndim - len(self.shape)), _with_axes(other, ndim - len(other_shape))
        return staging.evaluate(function, operands, ndim, dtype, spread=8)


def _with_axes(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda a: a.reshape((1,) * count + a.shape), tree)


def of_ranges(rows: Rows, layout: ragged.Layout, intercept: bool, dtype: np.dtype) -> Moments:
    """The moments of ranges of host rows."""
    sums = ragged.over_ranges(lambda own, *_: _of_rows(own, dtype, staging.platform()), rows, layout, dtype)
    return Moments(sums, intercept, input_eps(rows.X.dtype))


def _of_host_batch(rows: Rows, dtype: np.dtype) -> Tally:
    """In slabs of rows, each padded to one of a few lengths, so that pieces of many sizes share what is compiled."""
    (_, n, p), axis = rows.shape, rows.y.ndim - 1
    slab, total = staging.chunk_size(2**30, p + 1), None
    for start in range(0, max(n, 1), slab):
        own = jax.tree.map(lambda a, start=start: a[(slice(None),) * axis + (slice(start, start + slab),)], rows)
        length = min(ragged.padded_length(own.y.shape[-1], math.prod(own.shape[:2]) * (p + 1)), slab)
        function = functools.partial(_of_rows, dtype=dtype, platform=staging.platform())
        sums = staging.evaluate(function, _padded(own, length), axis, dtype)
        total = sums if total is None else staging.evaluate(_merged, (total, sums), axis, dtype, spread=8)
    assert total is not None
    return total


def _padded(rows: Rows, length: int, xp: Any = np) -> Rows:
    """With missing rows at the end."""
    axis, n = rows.y.ndim - 1, rows.y.shape[-1]
    if n == length:
        return rows
    rows = ragged.paddable(rows, xp)

    def pad(a: Any, value: float = 0) -> Any:
        return xp.pad(a, [(0, (length - n) * (i == axis)) for i in range(a.ndim)], constant_values=value)

    return Rows(pad(rows.X), pad(rows.y, np.nan if rows.weights is None else 0), jax.tree.map(pad, rows.weights))


def _on_flat_batch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit a function of (tally, other), both with one batch axis last, for any batch axes in front."""

    def on_any_batch(operands: tuple[Tally, Any], **options: Any) -> Any:
        ndim = operands[0].nobs.ndim
        batch = np.broadcast_shapes(*(a.shape[:ndim] for a in jax.tree.leaves(operands)))
        fits = math.prod(batch)

        def flat(a: Array) -> Array:
            each = jnp.broadcast_to(a, batch + a.shape[ndim:]).reshape(fits, *a.shape[ndim:])
            return jnp.moveaxis(each if fits else jnp.zeros((1, *a.shape[ndim:]), a.dtype), 0, -1)

        # Folding constants or the caller's arithmetic in would undo Pairs.
        result = function(*jax.tree.map(flat, lax.optimization_barrier(operands)), **options)
        result = result if isinstance(result, Solution) else jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), result)
        return jax.tree.map(lambda a: a[:fits].reshape(batch + a.shape[1:]), result)

    return jax.jit(on_any_batch, static_argnames="plan")


_merged = _on_flat_batch(tally.merge)


@_on_flat_batch
def _faded(sums: Tally, factor: Array) -> Tally:
    checked = jnp.where((factor >= 0) & (factor <= 1), factor, np.nan)  # a traced one has not been
    return tally.only_if(factor != 0, tally.faded(sums, checked))


@_on_flat_batch
def _solved(sums: Tally, ridge: Array | None, plan: Plan) -> Solution:
    def solved(operands: tuple[Tally, Array | None]) -> Solution:
        return tally.solve(*operands, plan)

    def near_solved(operands: tuple[Tally, Array | None]) -> Solution:
        return surrogate.following(solved(lax.stop_gradient(operands)), tally.in_floats(operands[0]), operands[1])

    return surrogate.differentiated_as(solved, near_solved)((sums, ridge))


@functools.partial(jax.jit, static_argnames=("dtype", "platform"))
def _of_rows(rows: Rows, dtype: np.dtype, platform: str) -> Tally:
    """With the batch first."""
    rows, plan = _padded(rows, max(rows.y.shape[-1], 1), jnp), Plan.of(True, dtype, rows.X.dtype)
    (fits, n, p), batch = rows.shape, rows.batch_shape
    if fits == 0:
        one = jax.tree.map(lambda a: jnp.zeros((1, *a.shape[len(batch) :]), a.dtype), rows)
        return jax.tree.map(
            lambda a: jnp.zeros(batch + a.shape[1:], a.dtype), _of_rows.eval_shape(one, dtype, platform)
        )
    size = chunks.chunk_size(fits, (p + 2) * (p + 2 + n), platform)

    def summed(rows: Rows) -> Tally:
        def chunk(start: Array) -> Tally:
            (sums,) = tally.of_batches([jax.tree.map(lambda a: chunks.window(a, batch, start, size), rows)], plan)
            count = exact_minus(sums.nobs, jnp.zeros((), dtype))
            sums = sums._replace(
                nobs=sums.nobs.astype(np.int64 if dtype == np.float64 else np.int32),
                log_weight=jnp.zeros_like(count.hi) if sums.log_weight is None else sums.log_weight,
                fading=Fading(sums.gram, count, count),
            )
            return tally.fits_first(sums)

        return chunks.in_chunks(chunk, fits, size)

    def near_summed(rows: Rows) -> Tally:
        sums = summed(lax.stop_gradient(rows))
        assert sums.scale is not None
        assert sums.fading is not None
        flat = jax.tree.map(
            lambda a: jnp.broadcast_to(a, batch + a.shape[len(batch) :]).reshape(fits, *a.shape[len(batch) :]).T, rows
        )
        plain = tally.about(tally.plain(Loose(*flat).finite(), plan), sums.origin.T)
        unit = sums.scale.unit
        factor = power_of_two(-unit[:, :1] - unit.at[:, 0].set(0), dtype)
        gram = Pair(sums.gram.hi + surrogate.change(plain.gram.T) * factor[:, None] * factor[..., None], sums.gram.lo)
        log_weight = (
            sums.log_weight if plain.log_weight is None else surrogate.change(plain.log_weight) + sums.log_weight
        )
        return sums._replace(gram=gram, log_weight=log_weight, fading=sums.fading._replace(gram=gram))

    sums = surrogate.differentiated_as(summed, near_summed)(lax.optimization_barrier(rows))
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), sums)
