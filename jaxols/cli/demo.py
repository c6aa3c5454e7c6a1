"""jaxols demo: the textbook example, once and then ten thousand times over."""

import importlib.util
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

from jaxols import Status, fit_line, plot, verify
from jaxols.timing import race

_ROWS, _DATASETS = 100, 10_000


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the pictures.", file_okay=False)] = Path(),
    seed: Annotated[int, typer.Option(help="The seed of the random data.", min=0)] = 0,
) -> None:
    """Fit one line, then 10,000 at once, and check them by autodiff."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(_DATASETS, _ROWS))
    y = rng.normal(x)

    one = fit_line(x[0], y[0])
    check = verify(one, x[0], y[0])
    print(f"One dataset: n = {_ROWS}, x ~ N(0, 1), y ~ N(x, 1)")
    for name, coef, stderr, truth in zip(("intercept", "slope"), one.coef, one.stderr, (0, 1), strict=True):
        print(f"  {name:<9} {coef:7.4f} +/- {stderr:.4f}   (true value {truth})")
    print(f"  gradient of the loss there, by autodiff: ({check.gradient[0]:.1e}, {check.gradient[1]:.1e})")

    steady = race({"fit": lambda: fit_line(x, y)})["fit"]
    many = fit_line(x, y)
    check, interval = verify(many, x, y), many.conf_int()[:, 1]
    device = jax.devices()[0]
    print(f"\n{_DATASETS:,} such datasets in one call, on the device {device.platform} ({device.device_kind})")
    print(f"  {steady * 1e3:.2f} ms: {_DATASETS / steady:,.0f} fits per second")
    print(f"  {(many.status == Status.OK).sum():,} have status OK; the mean slope is {many.coef[:, 1].mean():.4f}")
    print(f"  {((interval[:, 0] < 1) & (interval[:, 1] > 1)).mean():.1%} of the 95% intervals cover the true slope")
    print(f"  autodiff check: {check.ok.sum():,} pass, each with at least {check.digits.min():.1f} correct digits")

    if importlib.util.find_spec("matplotlib") is None:
        print("\nInstall matplotlib to get the pictures too.")
    else:
        from matplotlib.figure import Figure

        print()
        out.mkdir(parents=True, exist_ok=True)
        for draw in (plot.line, plot.loss_surface):
            figure, path = Figure(figsize=plot.SIZE, layout="constrained"), out / f"jaxols_{draw.__name__}.png"
            draw(x[0], y[0], one, ax=figure.add_subplot())
            figure.savefig(path, dpi=120)
            print(f"Saved {path}")
    if not check.ok.all():
        raise SystemExit("The autodiff check failed.")
