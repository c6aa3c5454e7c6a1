"""Time jaxols.fit beside its peers on the CPU, and print the tables of docs/benchmarks.md.

python benchmarks/cpu.py [--torch PYTHON] [--float32] [SECTION ...]
"""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import peers
from markdown_tables import header, ms, row

from jaxols.timing import full_fit, race, random_problem

jax.config.update("jax_enable_x64", True)
SOLVERS = peers.jax_solvers()
BARE = ("numpy", "cho_solve", "lineax", "torch")


def with_constant(X):
    return np.concatenate([np.ones((*X.shape[:-1], 1), X.dtype), X], -1)


def torch_seconds(A, y):
    """In its own process, so that it may have its own interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder) / name) for name in ("A.npy", "y.npy")]
        np.save(paths[0], A)
        np.save(paths[1], y)
        return float(subprocess.check_output([options.torch, peers.__file__, *paths]))


def against_peers(jobs, X, y, *, host=False, slow=False, budget=None):
    """Race jobs against the peers on the clean data X and y."""
    A, y = with_constant(np.asarray(X)), np.array(y)
    given = (A, y) if host else (jnp.asarray(A), jnp.asarray(y))
    solvers = {name: functools.partial(solve, *given) for name, solve in SOLVERS.items() if slow or name in BARE}
    times = race(
        jobs | solvers | {"numpy": lambda: peers.numpy_normal_equations(A, y)}, budget or options.budget, rounds=4
    )
    if slow:
        loop = race({"loop": lambda: [peers.statsmodels_fit(A[i], y[i]) for i in range(100)]}, rounds=1)["loop"]
        times["statsmodels"] = loop * len(y) / 100
    return times | ({"torch": torch_seconds(A, y)} if options.torch else {})


def fastest(times):
    return min(times[name] for name in BARE if name in times)


def problem(*shape):
    return random_problem(*shape, np.float32 if options.float32 else np.float64)


def shapes():
    names = (*BARE, "lstsq", "statsmodels")
    header("Clean data (ms)", "fits × rows × columns", "input", "jaxols", *names, "speed-up")
    for shape in [(200000, 60, 1), (40000, 173, 2), (20000, 252, 4), (1500, 3001, 4), (10000, 252, 8)]:
        X, y = problem(*shape)
        for host in (False, True):
            data = (np.array(X), np.array(y)) if host else (X, y)
            times = against_peers({"jaxols": functools.partial(full_fit, *data)}, X, y, host=host, slow=not host)
            cells = (ms(times.get(name)) for name in ("jaxols", *names))
            row(
                " × ".join(map(str, shape)),
                "NumPy" if host else "JAX",
                *cells,
                f"{fastest(times) / times['jaxols']:.1f}",
            )


def hard():
    header("Missing rows and hard data (ms)", "fits × rows × columns", "data", "jaxols", "peer", "peer's", "speed-up")
    for shape in [(200000, 60, 1), (20000, 252, 4)]:
        X, y = problem(*shape)
        missing = np.random.default_rng(0).random(y.shape) < 0.05
        cases = {
            "5% of rows missing": (X, jnp.where(missing, np.nan, y)),
            "exact fits": (X, 1 + X.sum(-1)),
            "a constant column": (X.at[..., 0].set(0.7), y),
        }
        if shape[2] > 1:
            rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(shape[2], shape[2])))[0]
            for cond in (1e3, 1e6):
                mixing = np.geomspace(1, 1 / cond, shape[2])[:, None] * rotation
                cases[f"cond(X) = 1e{np.log10(cond):.0f}"] = (X @ mixing.astype(X.dtype), y)
        times = against_peers(
            {name: functools.partial(full_fit, *data) for name, data in cases.items()}, X, y, slow=True
        )
        for name in cases:
            peer, theirs = ("lstsq", times["lstsq"]) if name.endswith("1e6") else ("fastest", fastest(times))
            row(" × ".join(map(str, shape)), name, ms(times[name]), peer, ms(theirs), f"{theirs / times[name]:.1f}")


def others():
    header("Other shapes (ms)", "case", "jaxols", "peer", "peer's", "speed-up")

    def compare(case, ours, peer, theirs):
        times = race({"ours": ours, "theirs": theirs}, budget=1)
        row(case, ms(times["ours"]), peer, ms(times["theirs"]), f"{times['theirs'] / times['ours']:.1f}")

    X, y = problem(1, 500, 8)[0][0], problem(50000, 500, 1)[1]
    host_X, host_y = np.array(X), np.array(y)
    theirs = functools.partial(peers.numpy_shared_design, with_constant(host_X), host_y)
    compare("shared 500 × 8, 50000 responses, JAX", lambda: full_fit(X, y), "NumPy pinv", theirs)
    compare("the same, NumPy", lambda: full_fit(host_X, host_y), "NumPy pinv", theirs)
    for n, p, peer in [(100, 1, "statsmodels"), (100, 4, "statsmodels"), (10**7, 4, "lstsq"), (25000, 500, "lstsq")]:
        X, y = (np.array(a[0]) for a in problem(1, n, p))
        theirs = functools.partial(
            peers.statsmodels_fit if peer == "statsmodels" else np.linalg.lstsq, with_constant(X), y
        )
        compare(f"one fit of {n} × {p}, NumPy", functools.partial(full_fit, X, y), peer, theirs)


def widths():
    header("Every width, 1000 rows, 120 MB of float64", "columns", "jaxols (ms)", "fastest peer (ms)", "speed-up")
    for p in options.columns or range(1, 65):
        X, y = problem(15000 // (p + 1), 1000, p)
        times = against_peers({"jaxols": functools.partial(full_fit, X, y)}, X, y, budget=0.2)
        row(p, ms(times["jaxols"]), ms(fastest(times)), f"{fastest(times) / times['jaxols']:.2f}")
        jax.clear_caches()


FIRST_CALL = """
import sys, jax, jax.numpy as jnp
from jaxols.timing import full_fit, random_problem, seconds
jax.config.update("jax_enable_x64", True)
p = int(sys.argv[2])
X, y = jax.block_until_ready(random_problem(15000 // (p + 1), 1000, p, "float64"))

def lstsq(X, y):
    A = jnp.c_[jnp.ones(len(y)), X]
    coef, rss, _, _ = jnp.linalg.lstsq(A, y)
    return coef, jnp.sqrt(rss / (len(y) - p - 1) * jnp.diag(jnp.linalg.inv(A.T @ A)))

solve = {"jaxols": full_fit, "jit": jax.jit(full_fit), "lstsq": jax.jit(jax.vmap(lstsq))}[sys.argv[1]]
print(seconds(lambda: solve(X, y)))
"""


def first_call():
    header("The first call of a new process (s)", "columns", "jaxols", "inside jit", "vmap(lstsq) with errors")
    for p in options.columns or (1, 4, 6, 8, 9, 16, 32, 64):
        command = [sys.executable, "-c", FIRST_CALL]
        row(
            p,
            *(f"{float(subprocess.check_output([*command, name, str(p)])):.2f}" for name in ("jaxols", "jit", "lstsq")),
        )


SECTIONS = {section.__name__: section for section in (shapes, hard, others, widths, first_call)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--torch", default=importlib.util.find_spec("torch") and sys.executable, metavar="PYTHON")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--budget", type=float, default=0.8, help="seconds of runs for each time")
    parser.add_argument("--columns", type=int, nargs="+", help="for widths and first_call")
    options = parser.parse_args()
    print(f"jax {jax.__version__}, {os.cpu_count()} cores, {'float32' if options.float32 else 'float64'}")
    if not options.torch:
        print("torch is not among the peers: install it, or name an interpreter that has it with --torch")
    for name in options.sections or SECTIONS:
        SECTIONS[name]()
