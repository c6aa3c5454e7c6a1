"""Dask: tables in partitions, and arrays in chunks. Rows stay on their workers, and only sums and results travel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import dask
import dask.array
import jax
import numpy as np
from dask.array.core import slices_from_chunks

from jaxols.arrays import inputs
from jaxols.core.tables import Columns
from jaxols.estimators import stream
from jaxols.estimators.stream import Moments
from jaxols.frames import parts, shuffled
from jaxols.frames import table as tables
from jaxols.frames.formula import Formula
from jaxols.frames.options import Options
from jaxols.frames.parts import PartResults
from jaxols.frames.results import Results
from jaxols.inference import covariance
from jaxols.jobs.robust import Scores
from jaxols.result import Fit
from jaxols.verification import Verification


class DaskResults(PartResults):
    def __init__(self, formula: Formula, options: Options, frame: Any) -> None:
        self._source = frame
        fold = functools.partial(shuffled.fold, shuffled.used_columns(frame, formula, options))
        super().__init__(formula, options, fold, frame._meta_nonempty)

    @classmethod
    def of_frame(cls, text: str, frame: Any, options: Options, context: Mapping[str, Any] | None) -> Results:
        names = tables.column_names(tables.wrapped(frame._meta))
        formula = Formula.of(text, names, context, options.columns)
        tables.require(options.columns, names)
        if (name := parts.obstacle(formula, options)) is None:
            return cls(formula, options, frame)
        if not options.by:
            raise NotImplementedError(
                f"On a Dask table, {name} needs all rows in one place. Pass by, or compute the table first."
            )
        return shuffled.ShuffledResults(formula, options, frame)

    def verify(self) -> Verification:
        if not self._options.by:
            return super().verify()
        return shuffled.ShuffledResults(self._design.formula, self._options, self._source).verify(self._fits)

    def augment(self) -> Any:
        return self._with_predictions(self._source, residuals=True)

    def _with_predictions(self, new: Any, residuals: bool) -> Any:
        if not dask.is_dask_collection(new):
            return super()._with_predictions(new, residuals)
        light = object.__new__(PartResults)
        vars(light).update({name: value for name, value in vars(self).items() if name != "_source"})
        each = functools.partial(light._with_predictions, residuals=residuals)
        return new.map_partitions(each, meta=each(new._meta))


def over_blocks(solve: Callable[..., Fit], X: Any, y: Any, weights: Any, options: Options, intercept: bool) -> Fit:
    """The fits of arrays as `fit` takes them, of which some are Dask's. solve(X, y, weights) fits whole series."""
    axes = tuple(map(str, range(y.ndim)))
    columns = X if isinstance(X, Columns) else None  # as one array they would lose the last digits of times
    X = X if columns is None else dask.array.empty(X.shape, chunks=-1)
    indexed = [
        item
        for a, own in ((X, (*axes, "p")), (y, axes), (weights, axes))
        if a is not None
        for item in (dask.array.asarray(a), own)
    ]
    chunks, (X, y, *weights) = dask.array.unify_chunks(*indexed, warn=False)
    sizes = [chunks[axis] for axis in axes]
    designs = X.rechunk({-1: -1}).to_delayed()[..., 0]
    if columns is not None:
        for block, cut in zip(np.ndindex(designs.shape), slices_from_chunks(X.chunks[:-1]), strict=True):
            designs[block] = dask.delayed(columns[cut], traverse=False)
    each = [designs, y.to_delayed(), *(w.to_delayed() for w in weights)]
    blocks = np.stack([np.broadcast_to(a, tuple(map(len, sizes))) for a in each], -1)
    if len(sizes[-1]) > 1 and (options.has_windows or not isinstance(options.cov, str)):
        raise NotImplementedError(
            "Windows, HAC and clusters need each series in one chunk. Call .chunk({dim: -1}) first."
        )

    cells = list(np.ndindex(blocks.shape[:-2]))
    fits = dask.compute(*(
        dask.delayed(solve)(*blocks[cell][0]) if len(sizes[-1]) == 1 else _in_pieces(blocks[cell], options, intercept)
        for cell in cells
    ))  # fmt: skip
    edges = [np.cumsum([0, *own]) for own in sizes[:-1]]

    def joined(*pieces: np.ndarray) -> np.ndarray:
        whole = np.empty((*(own[-1] for own in edges), *pieces[0].shape[len(edges) :]), pieces[0].dtype)
        for cell, piece in zip(cells, pieces, strict=True):
            whole[tuple(slice(own[i], own[i + 1]) for own, i in zip(edges, cell, strict=True))] = piece
        return whole

    return jax.tree.map(joined, *fits)


def _in_pieces(pieces: np.ndarray, options: Options, intercept: bool) -> Any:
    """The delayed fit of series that are cut in time. Each piece holds X, y and any weights."""
    moments = parts.in_pairs(
        (dask.delayed(_moments)(intercept, *piece) for piece in pieces), dask.delayed(operator.add)
    )
    if (kind := covariance.resolve(options.cov, (), 0)) is None:
        return dask.delayed(Moments.fit)(moments, ridge=options.ridge)
    kind_once, add = dask.delayed(kind, traverse=False), dask.delayed(functools.partial(jax.tree.map, np.add))
    fit = dask.delayed(_sharp_fit)(moments, options.ridge)
    scores = parts.in_pairs((dask.delayed(_scores)(fit, kind_once, *piece) for piece in pieces), add)
    return dask.delayed(_robust)(fit, kind_once, scores)


def _moments(intercept: bool, X: Any, y: Any, weights: Any = None) -> Moments:
    return Moments.of(X, y, intercept=intercept, weights=weights)


def _sharp_fit(moments: Moments, ridge: Any) -> Fit:
    """In one graph, robust errors get no second try."""
    fit = moments.fit(ridge=ridge)
    return replace(fit, _solved=stream.sharpened(moments, fit._solution))


def _scores(fit: Fit, kind: covariance.Kind, X: Any, y: Any, weights: Any = None) -> Scores:
    return stream.scores(fit._solution, inputs.as_rows(X, y, weights), kind)


def _robust(fit: Fit, kind: covariance.Kind, scores: Scores) -> Fit:
    return replace(fit, _solved=stream.with_scores(fit._solution, kind, scores), _cov_name=kind.name)
