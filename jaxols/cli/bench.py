"""jaxols bench: how fast this machine's devices fit."""

import json
from pathlib import Path
from typing import Annotated

import typer

from jaxols import hardware, plot
from jaxols.cli.terminal import progress
from jaxols.files import writing
from jaxols.hardware import BACKENDS, TYPES, Report
from jaxols.summary import Summary, printable

_COLUMNS = {
    "backend": ("device", "{}", 1),
    "dtype": ("type", "{}", 1),
    "fits": ("fits", "{:,}", 1),
    "rows": ("rows", "{:,}", 1),
    "columns": ("cols", "{}", 1),
    "first_s": ("first s", "{:.2f}", 1),
    "steady_s": ("steady ms", "{:.2f}", 1000),
    "fits_per_s": ("fits/s", "{:,.0f}", 1),
    "gb_per_s": ("GB/s", "{:.1f}", 1),
    "share_of_copy": ("of copy", "{:.0%}", 1),
    "from_host_s": ("from host ms", "{:.2f}", 1000),
    "speedup": ("vs CPU", "{:.1f}", 1),
    "digits": ("digits", "{:.1f}", 1),
}


def bench(
    reports: Annotated[
        list[Path] | None, typer.Argument(help="JSON files of earlier runs. With them, nothing is measured.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer and smaller shapes, in under a minute.")] = False,
    out: Annotated[Path | None, typer.Option(help="Write the figures as JSON.", metavar="FILE")] = None,
    picture: Annotated[
        Path | None, typer.Option("--plot", help="Draw them as .png, .svg or .pdf.", metavar="FILE")
    ] = None,
) -> None:
    """Time the same fits on every device that JAX finds, or compare the reports of several machines."""
    if reports and out:
        raise ValueError("--out saves a new measurement, so it does not go with earlier reports.")
    if out:
        writing.check_target("--out", out, (".json",), [])
    if picture:
        writing.check_target("--plot", picture, writing.PICTURE_SUFFIXES, [])
        plot.require_matplotlib()
    if reports:
        named = {str(path.with_suffix("")): _read(path) for path in reports}
    else:
        with progress("Measuring the copy bandwidth") as say:
            named = {
                "": hardware.measure(hardware.QUICK_SHAPES if quick else hardware.SHAPES, 0.1 if quick else 0.5, say)
            }
    print(*(_summary(name, report) for name, report in named.items()), sep="\n\n")
    if out:
        with writing.replacing(out) as draft:
            draft.write_text(json.dumps(named[""], indent=1) + "\n")
    if picture:
        with writing.replacing(picture) as draft:
            plot.throughput(named).savefig(draft, dpi=120)


def _read(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
        if report["format"] != hardware.FORMAT:
            raise KeyError("format")
        _summary("", report)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a report that this version of jaxols bench --out writes.") from None
    return report


def _summary(name: str, report: Report) -> Summary:
    heading = [name] * bool(name) + [
        ", ".join(f"{package} {version}" for package, version in report["versions"].items())
    ]
    notes = ["tpu: float64 is left out, since a TPU has no hardware for it."] * bool(report["devices"]["tpu"])
    for backend in BACKENDS:
        device = report["devices"][backend]
        heading.append(
            f"{backend}: {device}; a copy moves {report['copy_gb_per_s'][backend]:.0f} GB/s"
            if device
            else f"{backend}: absent"
        )
        for dtype in TYPES:
            if backend != "cpu" and (cases := hardware.sweep(report, backend, dtype)):
                resident, from_host = (
                    hardware.wins_from(report, backend, dtype, time) for time in ("steady_s", "from_host_s")
                )
                notes.append(
                    f"{backend}, {dtype}, {cases[0]['rows']} rows × {cases[0]['columns']} columns: it beats the CPU "
                    f"{_from(resident)} with the data on it, and {_from(from_host)} with the transfer."
                )
    rows = [
        [printable(form.format(case[key] * unit)) for key, (_, form, unit) in _COLUMNS.items()]
        for case in report["cases"]
    ]
    return Summary(
        list(map(printable, heading)), [[title for title, *_ in _COLUMNS.values()], *rows], list(map(printable, notes))
    )


def _from(fits: int | None) -> str:
    return "at no size tried" if fits is None else f"from {fits:,} fits"
