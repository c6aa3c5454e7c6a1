"""What all pictures share."""

from __future__ import annotations

import importlib.util
import math
from typing import TYPE_CHECKING, Any

from jaxols.summary import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SIZE = (6, 4.2)
POINTS, ACCENT, RULE = "#4477aa", "#cc3311", "#888888"


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("Plots need matplotlib: pip install matplotlib")


def panels(
    count: int = 1, across: int = 1, size: tuple[float, float] = SIZE, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """A new figure with so many axes of this size."""
    require_matplotlib()
    from matplotlib import pyplot

    across = min(across, count)
    down = math.ceil(count / across)
    whole = max(size[0] * across, SIZE[0]), max(size[1] * down, SIZE[1] * 0.75)
    figure, grid = pyplot.subplots(down, across, figsize=whole, layout="constrained", squeeze=False, **shared)
    axes = list(grid.flat)
    for i in range(count, len(axes)):
        axes[i].remove()
        axes[i - across].tick_params(labelbottom=True)
    return figure, axes[:count]


def text(label: Any, width: int = 60) -> str:
    """A label that matplotlib will not read as mathematics."""
    plain = printable(label)
    return (plain if len(plain) <= width else plain[: width - 1] + "…").replace("$", r"\$")
