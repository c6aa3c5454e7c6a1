"""The picture of `jaxols bench`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxols.plot.canvas import panels, text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def throughput(reports: Mapping[str, dict]) -> Figure:
    """Fits per second over the batch size, for each device of each named report of `jaxols bench`."""
    from jaxols import hardware

    figure, axes = panels(len(hardware.TYPES), 2, (5, 4), sharey=True)
    devices = [
        (name, report, backend)
        for name, report in reports.items()
        for backend in hardware.BACKENDS
        if report["devices"][backend]
    ]
    for ax, dtype in zip(axes, hardware.TYPES, strict=True):
        for i, (name, report, backend) in enumerate(devices):
            if cases := hardware.sweep(report, backend, dtype):
                fits, shape = [case["fits"] for case in cases], f"{cases[0]['rows']} × {cases[0]['columns']}"
                label = text(f"{backend}: {report['devices'][backend]}; {shape} {name}", 70)
                ax.loglog(fits, [case["fits_per_s"] for case in cases], "o-", color=f"C{i}", label=label)
                ax.loglog(fits, [case["fits"] / case["from_host_s"] for case in cases], ":", color=f"C{i}")
        ax.set(title=dtype, xlabel="fits in one call")
        ax.grid(alpha=0.3)
    axes[0].set_ylabel("fits per second (dotted: from host memory)")
    axes[0].legend(fontsize="small")
    return figure
