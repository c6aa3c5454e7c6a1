"""The options of `ols`, checked."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jaxols.arrays import inputs
from jaxols.estimators.extent import Extent
from jaxols.inference import covariance
from jaxols.inference.covariance import Cluster, Covariance


class Options(NamedTuple):
    by: tuple[str, ...]
    weights: str | None
    cov: Covariance
    window: Any
    time: str | None
    halflife: Any
    min_obs: int | None
    ridge: Any
    full: bool

    @classmethod
    def of(cls, by: Any, *others: Any) -> Options:
        options = cls(() if by is None else tuple(by) if isinstance(by, list | tuple) else (by,), *others)
        named = {"by": options.by, "weights": [options.weights], "time": [options.time], "Cluster": options.clusters}
        for option, names in named.items():
            for name in names:
                if name is not None and not isinstance(name, str):
                    raise TypeError(f"With ols, {option} takes the name of a column, not {type(name).__name__}.")
        if not options.clusters:
            covariance.resolve(options.cov, (), 0)
        if np.ndim(inputs.as_penalties(options.ridge)):
            raise ValueError("With ols, ridge must be one number.")
        if options.has_windows:
            options.extent(1)
        elif options.min_obs is not None:
            raise ValueError("min_obs is for windows. Pass window or halflife too.")
        return options._replace(by=tuple(dict.fromkeys(options.by)))

    @property
    def clusters(self) -> list[str]:
        return [a for a in (self.cov.ids, self.cov.ids2) if a is not None] if isinstance(self.cov, Cluster) else []

    @property
    def has_windows(self) -> bool:
        return self.window is not None or self.halflife is not None

    @property
    def columns(self) -> list[str]:
        return [name for name in (*self.by, self.weights, self.time, *self.clusters) if name is not None]

    def extent(self, k: int) -> Extent:
        """A number counts rows, even where there are times."""
        return Extent.of(self.window, self.halflife, self.min_obs, k, numbers_count_rows=True)
