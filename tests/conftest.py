import os
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

from jaxols.backends import selection

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share one GPU
os.environ.setdefault("MPLBACKEND", "agg")
hypothesis.settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Run the slow tests too, and compile as users' JAX does.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and not (jax.default_backend() == "cpu" and selection.has_cpu_kernels()):
        pytest.skip("the CPU kernels are not in use")


@pytest.fixture(scope="session", autouse=True)
def _compile_less(request, tmp_path_factory):
    """Compiling takes most of the time. All workers and their subprocesses share a cache for this one run."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    settings = {
        "jax_compilation_cache_dir": jax.config.jax_compilation_cache_dir or str(folder / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_disable_most_optimizations": not request.config.getoption("thorough"),
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets with known answers."""
    folder = Path(os.environ.get("JAXOLS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir() and not os.environ.get("CI"):
        pytest.skip(f"the reference data are not in {folder}; set JAXOLS_DATA")
    return folder


@pytest.fixture
def compilations():
    """Gets an item for each program that is compiled, or read from the cache."""
    events = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
