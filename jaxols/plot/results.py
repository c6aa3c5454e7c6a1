"""Pictures of the result of `ols`. Each returns a matplotlib figure."""

from __future__ import annotations

import itertools
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxols.plot.canvas import ACCENT, POINTS, RULE, panels, text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxols.frames.in_memory import TableResults
    from jaxols.frames.results import Results

_MOST_POINTS = 5000
_MOST_LABELS = 40


def overview(results: Results) -> Figure:
    """The picture that suits the result."""
    if results._options.has_windows:
        return rolling(results)
    if not hasattr(results, "_rows"):
        return coefficients(results)
    if len(_numeric_columns(results)) == 1 == len(results._design.formula.columns(results._design.formula.regressors)):
        return fits(results)
    return coefficients(results) if results._options.by else residuals(results)


def fits(results: Results, x: str | None = None, *, response: str | None = None, most: int = 12) -> Figure:
    """A panel for each of the first groups, with its points and fitted values over the column x."""
    own, i = _with_rows(results), _response(results, response)
    x = x or next(iter(_numeric_columns(own)), None)
    if x not in _numeric_columns(own):
        raise ValueError(f"x must be a column of numbers or dates among the regressors: {_numeric_columns(own)}.")
    along, y, fitted = (
        own._rows.table.times(x),
        own._rows.data.response(own.responses[i]),
        own._per_row()["fitted"][i],
    )
    formula, groups = own._design.formula, _first_groups(own, most)
    style = "-" if formula.columns(formula.regressors) == [x] else "."
    figure, axes = panels(len(groups), 4, (2.8, 2.3), sharex=True, sharey=True)
    for ax, (label, rows) in zip(axes, groups, strict=True):
        rows = _thinned(rows[np.isfinite(fitted[rows])])
        rows = rows[np.argsort(along[rows])]
        ax.plot(along[rows], y[rows], "o", color=POINTS, alpha=0.6, markersize=3.5, markeredgewidth=0)
        ax.plot(along[rows], fitted[rows], style, color=ACCENT, markersize=2)
        ax.set_title(label, size="medium")
        _tidy_dates(ax, along)
    figure.supxlabel(text(x), size="medium")
    figure.supylabel(text(own.responses[i]), size="medium")
    figure.suptitle(text(formula.text) + _of_all(len(groups), own))
    return figure


def coefficients(results: Results, terms: Any = None, *, response: str | None = None, level: float = 0.95) -> Figure:
    """A panel for each term, with its estimate and interval in every group, in the order of the first term."""
    fit, chosen = results._fits[:, _response(results, response)], _terms(results, terms)
    order = _thinned(np.argsort(fit.coef[:, chosen[0]]), 1000)
    coef, interval, is_few = fit.coef[order], fit[order].conf_int(level), len(order) <= _MOST_LABELS
    figure, axes = panels(
        len(chosen), 4, (3.4, 1.5 + 0.2 * min(len(order), 15 if not is_few else _MOST_LABELS)), sharey=True
    )
    height = np.arange(len(order)) if is_few else np.linspace(1, len(fit), len(order))
    for ax, j in zip(axes, chosen, strict=True):
        ax.hlines(height, *interval[:, j].T, color=POINTS, linewidth=1.5 if is_few else 0.4, alpha=1 if is_few else 0.5)
        ax.plot(coef[:, j], height, "o", color=ACCENT, markersize=4 if is_few else 1)
        ax.axvline(0, color=RULE, linewidth=0.8)
        ax.set_title(text(results.terms[j], 36), size="medium")
    if is_few:
        axes[0].set_yticks(height, _labels(results._keys, order))
    else:
        axes[0].set_ylabel("rank of the fit")
    figure.suptitle(f"{text(results._design.formula.text)}: {100 * level:g}% intervals")
    return figure


def rolling(
    results: Results, term: str | None = None, *, response: str | None = None, level: float = 0.95, most: int = 6
) -> Figure:
    """A panel for each of the first groups, with one coefficient and its band over time."""
    if not results._options.has_windows:
        raise ValueError("This picture needs a fit with a window or a halflife.")
    own, j, time = _with_rows(results), _terms(results, term)[0], results._options.time
    fit, groups = own._fits[:, _response(results, response)], _first_groups(own, most)
    times = None if time is None else own._rows.table.times(time)
    figure, axes = panels(len(groups), 2, (4.5, 2.3), sharex=True, sharey=True)
    for ax, (label, rows), start in zip(axes, groups, own._rows.layout.start, strict=False):
        steps = _thinned(np.arange(len(rows)))
        along, part = steps if times is None else times[rows[steps]], fit[start + steps]
        ax.fill_between(along, *part.conf_int(level)[:, j].T, color=POINTS, alpha=0.25, linewidth=0)
        ax.plot(along, part.coef[:, j], color=POINTS, linewidth=1.2)
        ax.set_title(label, size="medium")
        ax.grid(alpha=0.3)
        _tidy_dates(ax, along)
    figure.supxlabel(text(time or "row"), size="medium")
    figure.suptitle(
        f"The coefficient of {text(results.terms[j])}, with its {100 * level:g}% band{_of_all(len(groups), own)}"
    )
    return figure


def residuals(results: Results, *, response: str | None = None) -> Figure:
    """The residuals over the fitted values, against normal quantiles, in size, and over the rows."""
    own, i = _with_rows(results), _response(results, response)
    columns, weights = own._per_row(), own._rows.data.weights
    with np.errstate(invalid="ignore"):
        resid = columns["resid"][i] * (1 if weights is None else np.sqrt(np.where(weights > 0, weights, np.nan)))
    known = np.flatnonzero(np.isfinite(resid))
    if not len(known):
        raise ValueError("No row has a residual to draw.")
    rows, ranks = _thinned(known), _thinned(np.arange(len(known)))
    fitted, normal = columns["fitted"][i][rows], np.array([NormalDist().inv_cdf((r + 0.5) / len(known)) for r in ranks])
    name = "residual" if weights is None else "weighted residual"
    pictures = [
        (fitted, resid[rows], "fitted value", name),
        (normal, np.sort(resid[known])[ranks], "normal quantile", name),
        (fitted, abs(resid[rows]) ** 0.5, "fitted value", f"root of |{name}|"),
        (rows, resid[rows], "row", name),
    ]
    figure, axes = panels(4, 2, (4, 3))
    for ax, (x, y, x_label, y_label) in zip(axes, pictures, strict=True):
        ax.plot(x, y, "o", color=POINTS, alpha=0.6, markersize=3.5, markeredgewidth=0)
        ax.set(xlabel=x_label, ylabel=y_label)
    for ax, slope in zip((axes[0], axes[1], axes[3]), (0, resid[known].std(), 0), strict=True):
        ax.plot(ends := np.array(ax.get_xlim()), slope * ends, color=ACCENT, linewidth=1, scalex=False)
    figure.suptitle(text(own._design.formula.text))
    return figure


def _with_rows(results: Any) -> TableResults:
    if not hasattr(results, "_rows"):
        raise TypeError("This picture needs the result of ols on a table in memory.")
    return results


def _response(results: Results, name: str | None) -> int:
    from jaxols.frames.table import require

    require([name] if name else [], results.responses, "response")
    return results.responses.index(name) if name else 0


def _terms(results: Results, names: Any) -> list[int]:
    """By default the first few, without the intercept."""
    from jaxols.frames.table import require

    default = results.terms[results.fit.intercept :][:8] or results.terms
    names = default if names is None else [names] if isinstance(names, str) else list(names)
    require(names, results.terms, "term")
    return list(map(results.terms.index, names))


def _numeric_columns(results: Any) -> list[str]:
    formula = results._design.formula
    factors = [name for name in formula.regressors if name not in results._design.levels]
    return [name for name in formula.columns(factors) if not results._rows.table.is_text(name)]


def _first_groups(results: TableResults, most: int) -> list[tuple[str, np.ndarray]]:
    from jaxols.frames.results import group_rows

    rows = [own for _, own in itertools.islice(group_rows(results._rows.layout), most)]
    return list(zip(_labels(results._latest()[0], np.arange(len(rows))), rows, strict=True))


def _labels(keys: Any, chosen: np.ndarray) -> list[str]:
    return [""] * len(chosen) if keys is None else [text(", ".join(map(str, key)), 30) for key in keys[chosen].rows()]


def _of_all(shown: int, results: TableResults) -> str:
    count = len(results._rows.layout.start)
    return f" ({shown} of {count:,} groups)" if shown < count else ""


def _thinned(items: np.ndarray, most: int = _MOST_POINTS) -> np.ndarray:
    return items if len(items) <= most else items[np.linspace(0, len(items) - 1, most).astype(int)]


def _tidy_dates(ax: Any, values: np.ndarray) -> None:
    from matplotlib import dates

    if values.dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=6))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
