"""The same fits on each kind of device, measured. A report is plain data, to be kept as JSON."""

import functools
import itertools
import platform
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxols
from jaxols.backends.threads import cores
from jaxols.timing import copy_bandwidth, full_fit, race, seconds

BACKENDS = ("cpu", "gpu", "tpu")
TYPES = ("float32", "float64")
QUICK_SHAPES = [(100, 100, 2), (3_000, 100, 2), (100_000, 100, 2), (500, 1000, 16)]
SHAPES = [
    *((10**power, 100, 4) for power in range(1, 7)),
    *((10**7 // rows, rows, 4) for rows in (20, 1000, 100_000)),
    *((3 * 10**4 // (columns + 1), 1000, columns) for columns in (1, 8, 16, 64)),
]
FORMAT = 1

_CHECKED_FITS = 10
_COPY_BYTES = 2**28

Report = dict[str, Any]


def measure(shapes: Sequence[tuple[int, int, int]], budget: float, say: Callable[[str], None]) -> Report:
    """Each shape is (fits, rows, columns), and each job runs for about budget seconds."""
    devices = {name: device for name in BACKENDS if (device := _device(name))}
    cases: list[dict[str, Any]] = []
    with jax.enable_x64(True):
        bandwidth = {
            name: copy_bandwidth(jax.device_put(np.ones(_COPY_BYTES // 4, np.float32), d))
            for name, d in devices.items()
        }
        for i, (shape, dtype) in enumerate(itertools.product(shapes, TYPES)):
            X, y = _problem(shape, dtype)
            for name, device in devices.items():
                if (name, dtype) != ("tpu", "float64"):
                    say(f"{i + 1} of {len(shapes) * len(TYPES)}: {' × '.join(map(str, shape))}, {dtype}, on the {name}")
                    case = {
                        "backend": name,
                        "dtype": dtype,
                        **dict(zip(("fits", "rows", "columns"), shape, strict=True)),
                    }
                    cases.append(case | _times(X, y, device, bandwidth[name], budget))
    on_cpu = {_key(case): case["steady_s"] for case in cases if case["backend"] == "cpu"}
    return {
        "format": FORMAT,
        "versions": {"jaxols": jaxols.__version__, "jax": jax.__version__},
        "devices": {name: _name(devices[name]) if name in devices else None for name in BACKENDS},
        "copy_gb_per_s": {name: rate / 1e9 for name, rate in bandwidth.items()},
        "cases": [case | {"speedup": on_cpu.get(_key(case), np.nan) / case["steady_s"]} for case in cases],
    }


def sweep(report: Report, backend: str, dtype: str) -> list[dict]:
    """The cases that differ only in their number of fits, from the fewest up."""
    own = [case for case in report["cases"] if (case["backend"], case["dtype"]) == (backend, dtype)]
    sizes = [(case["rows"], case["columns"]) for case in own]
    usual = max(sizes, key=sizes.count, default=None)
    return sorted((case for case, size in zip(own, sizes, strict=True) if size == usual), key=lambda case: case["fits"])


def wins_from(report: Report, backend: str, dtype: str, time: str) -> int | None:
    """The fewest fits from which the back end always beats the CPU in this time; None if it loses with the most."""
    on_cpu = {case["fits"]: case[time] for case in sweep(report, "cpu", dtype)}
    cases = reversed(sweep(report, backend, dtype))
    return min(
        (case["fits"] for case in itertools.takewhile(lambda c: c[time] < on_cpu.get(c["fits"], 0), cases)),
        default=None,
    )


def _times(X: np.ndarray, y: np.ndarray, device: Any, bandwidth: float, budget: float) -> dict[str, float]:
    resident = functools.partial(full_fit, *jax.block_until_ready(jax.device_put((X, y), device)))
    first = seconds(resident)
    with jax.default_device(device):
        times = race({"steady_s": resident, "from_host_s": functools.partial(full_fit, X, y)}, budget)
    coef, rate = np.asarray(resident()[0])[:_CHECKED_FITS], (X.nbytes + y.nbytes) / times["steady_s"]
    with jax.default_device(_device("cpu")):
        digits = float(jaxols.verify(coef, X[:_CHECKED_FITS], y[:_CHECKED_FITS]).digits.min())
    rates = {"fits_per_s": len(y) / times["steady_s"], "gb_per_s": rate / 1e9, "share_of_copy": rate / bandwidth}
    return {"first_s": first} | times | rates | {"digits": digits}


def _problem(shape: tuple[int, int, int], dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Made on the host, so that every device gets the same numbers."""
    rng = np.random.default_rng(0)
    X = rng.random(shape, np.dtype(dtype))
    X -= 0.5
    return X, X @ np.full(shape[-1], shape[-1] ** -0.5, dtype) + rng.random(shape[:2], X.dtype)


def _key(case: dict) -> tuple:
    return case["dtype"], case["fits"], case["rows"], case["columns"]


def _device(backend: str) -> Any:
    try:
        return jax.local_devices(backend=backend)[0]
    except RuntimeError:
        return None


def _name(device: Any) -> str:
    return f"{platform.machine()}, {cores()} cores" if device.platform == "cpu" else device.device_kind
