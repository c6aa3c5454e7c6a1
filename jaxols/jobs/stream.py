"""Double-word moments of rows that will not be read again: summing, merging, fading and solving them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxols.core.backend import Backend, Batch, each_fit
from jaxols.core.matrices import prepend
from jaxols.core.pair import Pair, exact_minus, power_of_two, times_power_of_two, widened
from jaxols.core.passes import Pass
from jaxols.core.rows import Plan, Rows
from jaxols.jobs.groups import ABOUT_AN_ORIGIN, Groups
from jaxols.moments import merging
from jaxols.moments.double_word import EQUILIBRATION, double_word_moments, double_word_terms, given_equilibration
from jaxols.moments.moments import Fading, Moments, Origin
from jaxols.solve import sharpening, stages
from jaxols.solve.solution import Solution


def summed(backend: Backend, plan: Plan, rows: Rows | Groups, ndim: int) -> Moments:
    source, batch = rows.ranges() if isinstance(rows, Groups) else (rows, Batch.of(rows, ndim, rows.shape[2]))
    return backend.run(_SUM, plan, source, (backend.run(EQUILIBRATION, plan, source, None, batch), None), batch)


def near_summed(backend: Backend, plan: Plan, operands: tuple[Rows, Moments], ndim: int) -> Moments:
    """The sums of these rows, made again in plain arithmetic, which JAX can differentiate."""
    rows, moments = operands
    return backend.run(_NEAR_SUM, backend.working(plan), rows, moments, Batch.of(operands, ndim, rows.shape[2]))


def _ready_to_fade(plan: Plan, totals: Any, found: Any, _: Any) -> Moments:
    """With every field that a later piece of the stream may need, so that all have one structure."""
    moments = double_word_moments(plan, totals, found)
    count = exact_minus(moments.nobs, jnp.zeros((), plan.dtype))
    return moments._replace(
        nobs=moments.nobs.astype(np.int64 if plan.dtype == np.float64 else np.int32),
        log_weight=jnp.zeros((), plan.dtype) if moments.log_weight is None else moments.log_weight,
        fading=Fading(moments.zz, count, count),
    )


def _own_origin(plan: Plan, sample: Rows, moments: Moments) -> Origin:
    assert moments.scale is not None
    return Origin(*map(times_power_of_two, moments.origin, moments.scale.units[1:]))


def _in_own_units(plan: Plan, totals: Any, origin: Origin, moments: Moments) -> Moments:
    assert moments.scale is not None
    assert moments.fading is not None
    units = moments.scale.units
    z, y = (power_of_two(-units.weight - unit, plan.dtype) for unit in (prepend(0, units.x), units.y))
    zz, zy, yy = map(widened, (totals["zz"] * z * z[:, None], totals["zy"] * z * y, totals["yy"] * y * y))
    log_weight = totals.get("log_weight", moments.log_weight)
    return moments._replace(zz=zz, zy=zy, yy=yy, log_weight=log_weight, fading=moments.fading._replace(zz=zz))


_SUM = Pass(given_equilibration, double_word_terms, _ready_to_fade)
_NEAR_SUM = ABOUT_AN_ORIGIN._replace(prepare=_own_origin, finish=_in_own_units)

merged, rests = each_fit(merging.merged), each_fit(sharpening.rests)


@each_fit
def faded(plan: Plan, moments: Moments, factor: Array) -> Moments:
    checked = jnp.where((factor >= 0) & (factor <= 1), factor, np.nan)  # a traced one has not been
    return merging.only_if(factor != 0, merging.faded(moments, checked))


@each_fit
def solved(plan: Plan, moments: Moments, ridge: Array | None) -> Solution:
    return stages.solve_double_word(moments, ridge, plan, has_rows=False)


@each_fit
def in_floats(plan: Plan, moments: Moments, origin: Origin) -> Moments:
    """Plain ones, about this origin."""
    assert moments.scale is not None
    moments = merging.in_units(moments, jax.tree.map(jnp.zeros_like, moments.scale.units))._replace(scale=None)
    plain = jax.tree.map(
        lambda a: a.hi + a.lo if isinstance(a, Pair) else a, moments, is_leaf=lambda a: isinstance(a, Pair)
    )
    return merging.about(plain, origin)
