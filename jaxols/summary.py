"""A fit as a table to read: text in a terminal, HTML in a notebook."""

from __future__ import annotations

import html
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxols.solve.solution import Status

if TYPE_CHECKING:
    from jaxols.result import Fit

_STATUS_NOTES = {
    Status.RANK_DEFICIENT: "columns are collinear, and coefficients that the data cannot determine are NaN.",
    Status.TOO_FEW_ROWS: "there are fewer usable rows than coefficients.",
    Status.NON_FINITE: "a row that is used holds an infinity, or the coefficients overflow.",
    Status.INVALID_WEIGHTS: "a weight or the ridge penalty is negative.",
    Status.ILL_CONDITIONED: "columns are so nearly collinear that few digits can be trusted.",
}


@dataclass(frozen=True, repr=False)
class Summary:
    """Lines above a table, the table with its header row first, and notes below it."""

    heading: Sequence[str]
    table: Sequence[Sequence[str]]
    notes: Sequence[str]

    def __repr__(self) -> str:
        first, *widths = (max(map(len, column)) for column in zip(*self.table, strict=True))
        rows = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in self.table]
        return "\n".join(
            [*self.heading, "", rows[0], "-" * len(rows[0]), *rows[1:], *[""][: len(self.notes)], *self.notes]
        )

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            name, *rest = map(html.escape, cells)
            return (
                f'<tr><th style="text-align:left">{name}</th>{"".join(f"<{tag}>{cell}</{tag}>" for cell in rest)}</tr>'
            )

        heading, notes = ("<br>".join(map(html.escape, lines)) for lines in (self.heading, self.notes))
        body = "".join(row(cells, "td") for cells in self.table[1:])
        table = f"<table><thead>{row(self.table[0], 'th')}</thead><tbody>{body}</tbody></table>"
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>{table}<p>{notes}</p></div>'


def summarise(fit: Fit, names: Sequence[Any] | None, level: float) -> Summary:
    terms, status = _terms(fit, names), np.asarray(fit.status)
    kind = "Ridge regression" if fit._field("ridge") is not None else "Least squares"
    kind = f"Weighted {kind.lower()}" if np.any(fit._solution.log_weight) else kind
    errors = f"Standard errors: {fit._cov_name}"
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of columns that hold only NaN
        heading, header, columns = _batch(fit, status, level) if fit.shape else _single(fit, status, level)
    rows = [[term, *cells] for term, *cells in zip(terms, *columns, strict=True)]
    return Summary([f"{kind}: {heading[0]}", *heading[1:], errors], [["", *header], *rows], _notes(fit, status))


def _single(fit: Fit, status: np.ndarray, level: float) -> tuple[list[str], list[str], list]:
    low, high = np.asarray(fit.conf_int(level)).T
    heading = [
        f"{int(fit.nobs):,} rows, {float(fit.df_resid):.6g} residual df, status {Status(int(status)).name}",
        f"R2 {fit.r2:.4f}, adjusted {fit.adj_r2:.4f}, sigma {fit.sigma:.4g}, F {fit.fstat:.4g}, AIC {fit.aic:.6g}",
    ]
    header = ["estimate", "std error", "t", "p", f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%"]
    formats = [
        (fit.coef, ".5g"),
        (fit.stderr, ".4g"),
        (fit.tvalue, ".2f"),
        (fit.pvalue, ".3g"),
        (low, ".5g"),
        (high, ".5g"),
    ]
    return heading, header, [_formatted(*column) for column in formats]


def _batch(fit: Fit, status: np.ndarray, level: float) -> tuple[list[str], list[str], list]:
    k = fit.coef.shape[-1]
    # A row of NaN changes no figure, and gives an empty batch something to summarise.
    coef, stderr, pvalue = (
        np.r_[np.asarray(a, float).reshape(-1, k), np.full((1, k), np.nan)] for a in (fit.coef, fit.stderr, fit.pvalue)
    )
    rows, r2 = (np.nanmedian(np.asarray(a, float)) for a in (fit.nobs, fit.r2))
    heading = [
        f"{status.size:,} {'fit' if status.size == 1 else 'fits'} of shape {fit.shape}",
        status_counts(status),
        f"Median rows {rows:g}, median R2 {r2:.4f}",
    ]
    header = ["estimated", "mean", "sd", "5%", "median", "95%", "median std error", f"p < {1 - level:.3g}"]
    spread = [
        np.nanmean(coef, 0),
        np.nanstd(coef, 0, ddof=1),
        *np.nanquantile(coef, [0.05, 0.5, 0.95], 0),
        np.nanmedian(stderr, 0),
    ]
    significant = (pvalue < 1 - level).sum(0) / (pvalue == pvalue).sum(0)
    columns = [
        _formatted((coef == coef).sum(0), ","),
        *(_formatted(a, ".4g") for a in spread),
        _formatted(significant, ".1%"),
    ]
    return heading, header, columns


def status_counts(status: np.ndarray) -> str:
    return ", ".join(f"{(status == s).sum():,} {s.name}" for s in Status if (status == s).any()) or "no fits"


def _formatted(values: Any, spec: str) -> list[str]:
    return [format(value, spec) if value == value else "NaN" for value in np.asarray(values).tolist()]


def _terms(fit: Fit, names: Sequence[Any] | None) -> list[str]:
    k = fit.coef.shape[-1]
    p = k - fit.intercept
    if names is None:
        names = fit._columns or (["x"] if p == 1 else [f"x{j + 1}" for j in range(p)])
    names = [names] if isinstance(names, str) else list(names)
    if len(names) not in (p, k):
        raise ValueError(f"names has {len(names)} entries, but X has {p} columns.")
    return list(map(printable, ["Intercept", *names][-k:]))


def printable(label: Any) -> str:
    """With control characters spelt out, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(label))


def _notes(fit: Fit, status: np.ndarray) -> list[str]:
    notes = [f"{s.name}: {note}" for s, note in _STATUS_NOTES.items() if (status == s).any()]
    if fit._solution.forecast is not None:
        notes = [note.replace("than coefficients", "than coefficients, or than min_obs") for note in notes]
    coef, stderr, df, centred = map(np.asarray, (fit.coef, fit.stderr, fit.df_resid, fit._solution.centred))
    has_coef = (coef == coef).any(-1)
    if (has_coef & ~centred).any():
        notes.append("R2 is uncentred, since the columns do not span a constant.")
    if (has_coef & (df <= 0)).any():
        notes.append("With as many coefficients as rows the fit is exact, and has no standard errors.")
    lacks_error = ((coef == coef) & (stderr != stderr)).any(-1) & (df > 0)
    if lacks_error.any():
        has_df = np.asarray(fit.df_test) > 0
        if (lacks_error & has_df).any():
            notes.append(
                "A two-way clustered variance came out negative, so its standard error is NaN. It needs more clusters."
            )
        if (lacks_error & ~has_df).any():
            cause = "there is only one cluster" if "cluster" in fit._cov_name else "a row has a leverage of 1"
            notes.append(f"Standard errors are NaN where {cause}.")
    return notes + fit._hints()
