"""Fama and MacBeth (1973): a regression in each period, and inference from how its coefficients vary over time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxols.arrays import inputs
from jaxols.core.rows import Plan
from jaxols.estimators.batched import WholeSeries, fit
from jaxols.estimators.estimate import estimate
from jaxols.inference.covariance import HAC, Kind
from jaxols.result import Array, Fit


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class FamaMacBeth:
    """The mean of each coefficient over the periods that determine it."""

    periods: Fit
    """The regression of each period, with the batch (..., T)."""
    _means: Fit  # of each coefficient on a constant, with the batch (..., k)

    @property
    def coef(self) -> Float[Array, "*batch k"]:
        return self._means.coef[..., 0]

    @property
    def stderr(self) -> Float[Array, "*batch k"]:
        return self._means.stderr[..., 0]

    @property
    def tvalue(self) -> Float[Array, "*batch k"]:
        return self._means.tvalue[..., 0]

    @property
    def pvalue(self) -> Float[Array, "*batch k"]:
        """Two-sided, from t with nperiods - 1 degrees of freedom."""
        return self._means.pvalue[..., 0]

    @property
    def nperiods(self) -> Int[Array, "*batch k"]:
        """How many periods determine each coefficient."""
        return self._means.nobs

    def conf_int(self, level: float = 0.95) -> Float[Array, "*batch k 2"]:
        return self._means.conf_int(level)[..., 0, :]

    def __repr__(self) -> str:
        return f"FamaMacBeth(coef={self.coef}, stderr={self.stderr}, nperiods={self.nperiods})"


def fama_macbeth(
    X: Any, y: Any, *, lags: int = 0, intercept: bool = True, weights: Any = None, ridge: Any = 0.0
) -> FamaMacBeth:
    """Fit each period of a panel, and average the coefficients.

    Args:
        X: (..., T, N, p), for T periods of N units. Mark a unit that is absent from a period with NaN.
        y: (..., T, N). A DataFrame has a row for each period.
        lags: Of the Newey-West error of each mean, which carries the factor T/(T-1). With 0 it is sd/sqrt(T).
        intercept: For the regression of each period, as in `fit`.
        weights: Likewise.
        ridge: Likewise.
    """
    cov = HAC(lags)
    inputs.check_labels(y=y, weights=weights)
    y, weights = (None if a is None else inputs.as_array(name, a) for name, a in (("y", y), ("weights", weights)))
    X = inputs.as_array("X", X)
    if y.ndim < 2 or X.ndim < 2 or X.shape[-2] != y.shape[-1] or (X.ndim == 2 and X.shape == y.shape):  # type: ignore[union-attr]
        raise ValueError(
            f"X has the shape {X.shape} and y has {y.shape}. Pass X as (T, N, p) and y as (T, N); "  # type: ignore[union-attr]
            "for one predictor, pass X[..., None]."
        )
    return averaged(fit(X, y, intercept=intercept, weights=weights, ridge=ridge), cov)


def averaged(periods: Fit, cov: HAC, slots: np.ndarray | None = None) -> FamaMacBeth:
    """The means over the last batch axis. On the host, slots may place the periods in time, with gaps."""
    with inputs.Scope(periods.coef.dtype, traced=inputs.is_traced(periods.coef)):
        series = periods.coef.swapaxes(-1, -2)
        if slots is not None:
            series = np.full((*series.shape[:-1], slots.max(initial=-1) + 1), np.nan, series.dtype)
            series[..., slots] = periods.coef.swapaxes(-1, -2)
        no_columns = (np if inputs.on_host(series) else jnp).zeros((series.shape[-1], 0), series.dtype)
    rows = inputs.as_rows(no_columns, series, None)
    kind = Kind(f"HAC, lags={cov.lags}", lags=cov.lags, corrects_df=True)
    means = estimate(rows, WholeSeries(), Plan.of(True, inputs.computing_type(rows), rows), kind, None)
    return FamaMacBeth(periods, Fit.of(means, True, kind))
