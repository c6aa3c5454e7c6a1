"""The jaxols command."""

import io
import sys

import typer

from jaxols.cli.bench import bench
from jaxols.cli.demo import demo
from jaxols.cli.fit import fit
from jaxols.summary import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (fit, bench, demo):
    app.command()(command)


@app.callback()
def _about() -> None:
    """Least squares for thousands to millions of datasets at once."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except UnicodeDecodeError as error:
        raise SystemExit(
            f"jaxols: The file is not {error.encoding} text. Name its encoding, as in --encoding cp1252 or utf-16."
        ) from None
    except Exception as error:
        raise SystemExit(f"jaxols: {printable(error) or type(error).__name__}") from None
