"""The kinds of covariance that `cov=` takes."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxols.arrays import inputs
from jaxols.core.rows import Rows

_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


@dataclass(frozen=True)
class _Lagged:
    lags: int

    def __post_init__(self) -> None:
        if isinstance(self.lags, bool) or not hasattr(self.lags, "__index__"):
            raise TypeError(f"lags must be a whole number, not {self.lags!r}.")
        if self.lags < 0:
            raise ValueError(f"lags must be 0 or more, not {self.lags}.")


@dataclass(frozen=True)
class HAC(_Lagged):
    """Newey-West errors: the Bartlett kernel over so many lags, with no prewhitening and no small-sample factor.

    In arrays, rows must be in time order, and one that is left out keeps its place. In `ols`, the lags are periods
    within each entity.
    """


@dataclass(frozen=True)
class DriscollKraay(_Lagged):
    """Driscoll and Kraay (1998), for `ols` with time: as `HAC`, on the sum of the scores of each period.

    They allow any correlation among entities. There is no small-sample factor, and for T periods t has T-1 degrees
    of freedom.
    """


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Cluster:
    """Errors that allow any correlation within the clusters of ids, (..., n); with ids2, within those of either.

    The variance carries the factor G/(G-1) * (n-1)/(n-k), and t has G-1 degrees of freedom, for the smaller G of two.
    """

    ids: Any
    ids2: Any = None


Covariance = str | HAC | DriscollKraay | Cluster


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kind:
    """A checked choice of covariance, in the terms of the sandwich formula."""

    name: str = field(metadata={"static": True})
    leverage_power: int = field(default=0, metadata={"static": True})  # squared residuals are divided by (1 - h) to it
    lags: int = field(default=0, metadata={"static": True})
    corrects_df: bool = field(default=False, metadata={"static": True})  # whether to multiply by nobs / df
    sums_times: bool = field(default=False, metadata={"static": True})  # whether each period's scores are summed first
    ids: tuple = ()  # integers, (*#batch, n), for each way of clustering
    bounds: tuple = field(default=(), metadata={"static": True})  # each lies in range(bound); None if not known


def resolve(cov: Any, batch: tuple[int, ...], n: int, rows: Rows | None = None, **labelled: Any) -> Kind | None:
    """Check a choice against the data; None is the classical one. labelled holds what may carry pandas indexes.

    Given the rows, those that are left out need no cluster.
    """
    if isinstance(cov, str) and cov == "classical":
        return None
    if isinstance(cov, HAC):
        return Kind(f"HAC, lags={cov.lags}", lags=operator.index(cov.lags))
    if isinstance(cov, DriscollKraay):
        raise ValueError("DriscollKraay sums the rows of each time, so it needs jaxols.ols on a table, with time=.")
    if isinstance(cov, Cluster):
        given = {"ids": cov.ids} | ({} if cov.ids2 is None else {"ids2": cov.ids2})
        inputs.check_labels(**labelled, **given)
        ids, bounds = zip(*(_codes(name, labels, batch, n, rows) for name, labels in given.items()), strict=True)
        return Kind("clustered" if len(ids) == 1 else "clustered two ways", ids=ids, bounds=bounds)
    if isinstance(cov, str) and cov in _LEVERAGE_POWERS:
        return Kind(cov, _LEVERAGE_POWERS[cov], corrects_df=cov == "HC1")
    valid = ", ".join(map(repr, ["classical", *_LEVERAGE_POWERS]))
    error = ValueError if isinstance(cov, str) else TypeError
    objects = "jaxols.HAC(lags), jaxols.DriscollKraay(lags) or jaxols.Cluster(ids)"
    raise error(f"cov must be one of {valid}, {objects}, not {cov!r}.")


def _codes(name: str, labels: Any, batch: tuple[int, ...], n: int, rows: Rows | None) -> tuple[Any, int | None]:
    """Labels of any type as integers, and a bound on them if that is known and at most n."""
    is_traced = inputs.is_traced(labels)
    ids = labels if is_traced else np.asarray(labels).T if hasattr(labels, "columns") else np.asarray(labels)
    fits_batch = ids.ndim <= len(batch) + 1 and all(
        a in (1, b) for a, b in zip(ids.shape[-2::-1], batch[::-1], strict=False)
    )
    if ids.shape[-1:] != (n,) or not fits_batch:
        raise ValueError(
            f"Cluster {name} has the shape {ids.shape}, but needs a label for each row: ({n},) or {(*batch, n)}."
        )
    ids = ids.reshape((1,) * (len(batch) + 1 - ids.ndim) + ids.shape)
    if is_traced or ids.size == 0:
        return ids, None
    if ids.dtype.kind in "iu" and not np.ma.is_masked(labels) and int(ids.max()) - int(ids.min()) < n:
        codes = np.subtract(ids, ids.min(), dtype=np.uint64 if ids.dtype.kind == "u" else np.int64)
    else:
        codes = _numbered(name, labels, ids, rows)
    bound = 1 << int(codes.max()).bit_length()  # a power of two, so that similar data share what is compiled
    return codes.astype(np.int32), bound if codes.max() < n else None


def _numbered(name: str, labels: Any, ids: np.ndarray, rows: Rows | None) -> np.ndarray:
    absent = np.vectorize(_is_missing, otypes=[bool])(ids) if ids.dtype == object else ids != ids
    if np.ma.is_masked(labels):
        absent |= labels.mask.reshape(ids.shape)
    if absent.any() and (absent & _is_used(rows)).any():
        raise ValueError(f"Cluster {name} has missing labels. Give those rows a cluster, or leave them out.")
    codes = np.zeros(ids.shape, np.intp)
    try:
        codes[~absent] = np.unique(ids[~absent], return_inverse=True)[1]
    except TypeError:
        raise ValueError(f"Cluster {name} has labels of several types. Give every row a label of one type.") from None
    return codes


def _is_missing(label: Any) -> bool:
    """pandas' NA is neither equal nor unequal to itself."""
    return label is None or not isinstance(is_equal := label == label, bool | np.bool_) or not is_equal


def _is_used(rows: Rows | None) -> Any:
    if rows is None or inputs.is_traced(rows):
        return True
    used = ~np.isnan(inputs.filled(rows.X)).any(-1) & ~np.isnan(inputs.filled(rows.y))
    return used if rows.weights is None else used & (abs(inputs.filled(rows.weights)) > 0)
