"""The jaxols command."""

import typer

from jaxols.cli.demo import demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback()
def _about() -> None:
    """Least squares for thousands to millions of datasets at once."""


def main() -> None:
    try:
        app()
    except OSError as error:
        raise SystemExit(f"jaxols: {error}") from None
