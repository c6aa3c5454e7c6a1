"""Pictures. They need matplotlib, which is imported when the first one is drawn."""

from jaxols.plot.canvas import SIZE, require_matplotlib
from jaxols.plot.devices import throughput
from jaxols.plot.line_fit import line, loss_surface
from jaxols.plot.results import coefficients, fits, overview, residuals, rolling

__all__ = [
    "SIZE",
    "coefficients",
    "fits",
    "line",
    "loss_surface",
    "overview",
    "require_matplotlib",
    "residuals",
    "rolling",
    "throughput",
]
