"""jaxols fit: a formula on a file."""

from __future__ import annotations

import contextlib
import enum
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxols import HAC, Cluster, DriscollKraay, plot
from jaxols.cli.terminal import progress
from jaxols.files import cache, writing
from jaxols.summary import Summary, printable

if TYPE_CHECKING:
    from jaxols.frames.results import Results

_LISTED_ROWS = 60  # of the tidy table; more get a digest
_FORMATS = {
    "estimate": ".5g",
    "std_error": ".4g",
    "statistic": ".2f",
    "p_value": ".3g",
    "conf_low": ".5g",
    "conf_high": ".5g",
}


class Order(enum.StrEnum):
    dmy = "dmy"
    mdy = "mdy"
    ymd = "ymd"


def _option(text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def fit(
    file: Annotated[
        Path,
        typer.Argument(
            help="CSV or TSV (also .gz), xlsx, Stata, Parquet, a folder of Parquet files, or - for standard input."
        ),
    ],
    formula: Annotated[str, typer.Argument(help="Such as 'y ~ x + C(month)'. Put names with spaces in `backticks`.")],
    by: Annotated[list[str] | None, _option("Fit each group of this column. Repeat it for several.", "COL")] = None,
    window: Annotated[
        str | None, _option("Fit each row's window: 60 (rows), 90d, 60mo, 60i or expanding.", "W")
    ] = None,
    entity: Annotated[
        list[str] | None, _option("Lags and HAC stay within each value of this column; by default, --by.", "COL")
    ] = None,
    time: Annotated[str | None, _option("The column that gives each row's period.", "COL")] = None,
    halflife: Annotated[str | None, _option("Rows fade by half in so many rows, or in a duration.", "H")] = None,
    min_obs: Annotated[int | None, _option("The fewest rows that a window needs.", "N")] = None,
    weights: Annotated[str | None, _option("The column of weights.", "COL")] = None,
    cov: Annotated[
        str,
        _option("classical, HC0 to HC3, HAC:LAGS, DK:LAGS (Driscoll-Kraay), cluster:COL or cluster:COL,COL.", "NAME"),
    ] = "classical",
    ridge: Annotated[float, _option("A penalty on the squared slopes.", "SIZE")] = 0.0,
    out: Annotated[Path | None, _option("Write the tidy table as .csv, .parquet or .json.", "FILE")] = None,
    picture: Annotated[Path | None, _option("Draw the result as .png, .svg or .pdf.", "FILE", "--plot")] = None,
    decimal: Annotated[str | None, _option("The decimal mark, . or , where the file leaves it open.", "MARK")] = None,
    dates: Annotated[Order | None, typer.Option(help="The order within dates such as 01/02/2024.")] = None,
    first_year: Annotated[int | None, _option("Two-digit years lie in the hundred from this one.", "YEAR")] = None,
    na: Annotated[
        list[str] | None, _option("A mark or code for a missing value. Repeat it for several.", "TEXT")
    ] = None,
    real: Annotated[list[str] | None, _option("A value such as -999 or Total is just what it says.", "TEXT")] = None,
    comments: Annotated[
        bool | None, typer.Option(help="Whether lines that begin with # are comments.", show_default=False)
    ] = None,
    encoding: Annotated[str, _option("Of a text file that is not UTF-8, such as cp1252 or utf-16.", "NAME")] = "utf-8",
    sheet: Annotated[str | None, _option("The sheet of a workbook.", "NAME")] = None,
    table: Annotated[
        int | None, typer.Option(help="Which of several tables, from 1.", metavar="N", min=1, show_default=False)
    ] = None,
) -> None:
    """Fit a formula to a table in a file, or to each of its groups or windows."""
    from jaxols.files.fitting import fit_file
    from jaxols.files.reading import Dialect
    from jaxols.frames.options import Options

    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be . or , and not {decimal!r}.")
    options = Options.of(
        by, weights, _covariance(cov), _span(window), time, _span(halflife), min_obs, ridge, False, entity
    )
    source = Path("/dev/stdin") if str(file) == "-" else file
    for option, path, suffixes in (
        ("--out", out, writing.TABLE_SUFFIXES),
        ("--plot", picture, writing.PICTURE_SUFFIXES),
    ):
        if path:
            writing.check_target(option, path, suffixes, [source])
    if picture:
        plot.require_matplotlib()
    dialect = Dialect(encoding, decimal, dates, first_year, sheet, table, comments, na or (), real or ())
    with cache.kept(), contextlib.ExitStack() as stack:
        say = stack.enter_context(progress("Reading"))
        file = _on_disk(file, stack)
        results = fit_file(file, formula, options, dialect, lambda rows: say(f"Fitting {rows:,} rows"))
        report = _report(results, bool(out))
        if out:
            say(f"Writing {printable(out)}")
            writing.write_table(results.tidy(), stack.enter_context(writing.replacing(out)))
        if picture:
            plot.overview(results).savefig(stack.enter_context(writing.replacing(picture)), dpi=120)
    print(report)


def _covariance(text: str) -> Any:
    if match := re.fullmatch(r"(?i)hac[:=(]?(?:lags=)?(\d+)\)?", text):
        return HAC(int(match[1]))
    if match := re.fullmatch(r"(?i)(?:dk|driscoll[-_]?kraay)[:=(]?(?:lags=)?(\d+)\)?", text):
        return DriscollKraay(int(match[1]))
    if match := re.fullmatch(r"(?i)cluster[:=]([^,]+)(?:,([^,]+))?", text):
        return Cluster(*match.groups())
    if re.fullmatch(r"(?i)classical|hc[0-3]", text):
        return text.upper() if len(text) == 3 else text.lower()
    raise ValueError(
        f"--cov must be classical, HC0 to HC3, HAC:LAGS (as in HAC:4), DK:LAGS or cluster:COL, not {text!r}."
    )


def _span(text: str | None) -> Any:
    for number in (int, float):
        with contextlib.suppress(TypeError, ValueError):
            return number(text)  # type: ignore[arg-type]
    return text


def _on_disk(file: Path, stack: contextlib.ExitStack) -> Path:
    """A pipe is copied, since the rows may be read more than once."""
    if str(file) != "-" and (file.is_file() or file.is_dir()):
        return file
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "input"
    with copy.open("wb") as target:
        shutil.copyfileobj(sys.stdin.buffer if str(file) == "-" else stack.enter_context(file.open("rb")), target)
    return copy


def _report(results: Results, is_saved: bool) -> Summary:
    summary, fit = results.summary(), results.fit
    summary = Summary(summary.heading, summary.table, [*summary.notes, *_near_twins(results)])
    if not fit.shape:
        return summary
    if fit.coef.size > _LISTED_ROWS:
        return Summary(
            summary.heading, summary.table, [*summary.notes, *["--out FILE writes every fit."] * (not is_saved)]
        )
    tidy = results.tidy()
    names, specs = tidy.column_names, ["" for _ in tidy.column_names[: -len(_FORMATS)]] + list(_FORMATS.values())
    rows = [list(map(_cell, row.values(), specs)) for row in tidy.to_pylist()]
    return Summary(summary.heading, [list(map(printable, names)), *rows], summary.notes)


def _near_twins(results: Results) -> Iterator[str]:
    """Labels that may be one label typed in two ways. They may as well be two, so they stay apart."""
    from jaxols.files.headers import folded

    def meaning(label: str) -> str | Decimal:
        return Decimal(label) if re.fullmatch(r"-?\d+(\.\d*)?", label) else folded(label).rstrip(".")

    keys = results._latest()[0]
    columns = results._design.levels | {
        name: keys[name].unique().to_list() for name in results._options.by if keys is not None
    }
    for name, labels in columns.items():
        seen: dict[str | Decimal, str] = {}
        twins = ((seen.setdefault(meaning(a), a), a) for a in labels if isinstance(a, str))
        if pair := next((pair for pair in twins if pair[0] != pair[1]), None):
            yield printable(f"{name} has both {pair[0]!a} and {pair[1]!a}, which count as different labels.")


def _cell(value: Any, spec: str) -> str:
    if spec:
        return format(value, spec) if value == value else "NaN"
    return "(missing)" if value is None else printable(value).removesuffix(" 00:00:00")
