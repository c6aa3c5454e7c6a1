"""The options of `ols`, checked."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jaxols.arrays import inputs
from jaxols.estimators import durations
from jaxols.estimators.extent import Extent
from jaxols.frames.storage import name_of
from jaxols.inference import covariance
from jaxols.inference.covariance import HAC, Cluster, Covariance, DriscollKraay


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
    entity: tuple[str, ...] = ()

    @classmethod
    def of(cls, *given: Any, **named: Any) -> Options:
        options = cls(*given, **named)
        cov = options.cov
        options = options._replace(
            by=_names("by", options.by),
            entity=_names("entity", options.entity),
            weights=_name("weights", options.weights),
            time=_name("time", options.time),
            cov=Cluster(_name("Cluster", cov.ids), _name("Cluster", cov.ids2)) if isinstance(cov, Cluster) else cov,
        )
        if not options.clusters and not (isinstance(cov, DriscollKraay) and options.time is not None):
            covariance.resolve(cov, (), 0)
        if np.ndim(inputs.as_penalties(options.ridge)):
            raise ValueError("With ols, ridge must be one number.")
        options.extent(1)
        return options

    @property
    def clusters(self) -> list[str]:
        return [a for a in (self.cov.ids, self.cov.ids2) if a is not None] if isinstance(self.cov, Cluster) else []

    @property
    def has_windows(self) -> bool:
        return self.window is not None or self.halflife is not None

    @property
    def has_serial_errors(self) -> bool:
        return isinstance(self.cov, HAC | DriscollKraay)

    @property
    def counts_periods(self) -> bool:
        return self.has_calendar_spans or self.has_serial_errors

    @property
    def has_calendar_spans(self) -> bool:
        """Whether the window or the half-life counts periods or months."""
        return any(durations.in_periods(span) or durations.in_months(span) for span in (self.window, self.halflife))

    @property
    def columns(self) -> list[str]:
        names = *self.by, *self.entity, self.weights, self.time, *self.clusters
        return [name for name in names if name is not None]

    def extent(self, k: int) -> Extent:
        """A number counts rows, even where there are times."""
        return Extent.of(self.window, self.halflife, self.min_obs, k, numbers_count_rows=True)


def _name(option: str, label: Any) -> Any:
    parts = label if isinstance(label, tuple) else [label]
    if label is not None and not all(isinstance(a, str | int | np.integer) and not isinstance(a, bool) for a in parts):
        raise TypeError(f"With ols, {option} takes the name of a column, not {type(label).__name__}.")
    return None if label is None else name_of(label)


def _names(option: str, labels: Any) -> tuple[str, ...]:
    labels = labels if isinstance(labels, list | tuple) else [labels]
    return tuple(dict.fromkeys(_name(option, label) for label in labels if label is not None))
