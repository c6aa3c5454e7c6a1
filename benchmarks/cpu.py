"""Time jaxols.fit beside its peers on the CPU, and print the tables of docs/benchmarks.md.

python benchmarks/cpu.py [--torch PYTHON] [SECTION ...]
"""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import peers
from markdown_tables import header, ms, row

import jaxols
from jaxols.timing import full_fit, race, random_problem

jax.config.update("jax_enable_x64", True)
SOLVERS = {name: solve for name, solve in peers.jax_solvers().items() if name != "lstsq"}
rng = np.random.default_rng(0)


def named(*shape):
    return " × ".join(map(str, shape))


def problem(*shape, dtype=np.float64):
    return tuple(map(np.array, random_problem(*shape, dtype)))


def with_constant(X):
    return np.concatenate([np.ones((*X.shape[:-1], 1), X.dtype), X], -1)


def with_condition(X, cond):
    p = X.shape[-1]
    return X @ (np.geomspace(1, 1 / cond, p)[:, None] * np.linalg.qr(rng.normal(size=(p, p)))[0])


def torch_seconds(A, y):
    """In its own process, so that it may have its own interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder) / name) for name in ("A.npy", "y.npy")]
        np.save(paths[0], A)
        np.save(paths[1], y)
        return float(subprocess.check_output([options.torch, peers.__file__, *paths]))


def ours(X, y):
    on_device = jnp.asarray(X), jnp.asarray(y)
    return {"NumPy input": lambda: full_fit(X, y), "JAX input": lambda: full_fit(*on_device)}


def against_bare_solvers(data, X, y, budget=None):
    """The times of jaxols on data, and of the peers on the clean X and y, each with its arrays where it wants them."""
    A = with_constant(X)
    on_device = jnp.asarray(A), jnp.asarray(y)
    jobs = {name: functools.partial(solve, *on_device) for name, solve in SOLVERS.items()}
    jobs["NumPy"] = lambda: peers.numpy_normal_equations(A, y)
    times = race(ours(*data) | jobs, budget or options.budget, rounds=4)
    return times | ({"torch": torch_seconds(A, y)} if options.torch else {})


def speed_up(times):
    """The slower of jaxols's two times against the fastest peer, and that peer."""
    best = min((name for name in times if not name.endswith("input")), key=times.get)
    return times[best] / max(times["NumPy input"], times["JAX input"]), best


def comparisons(title):
    header(title, "fits × rows × columns", "from NumPy", "from JAX", "fastest peer", "peer's", "speed-up", "target")


def report(case, times, target):
    ratio, best = speed_up(times)
    row(case, ms(times["NumPy input"]), ms(times["JAX input"]), best, ms(times[best]), f"{ratio:.1f}", target)


def batches():
    comparisons("Few columns, and hard data (ms)")
    for shape in [(200000, 60, 1), (40000, 173, 2), (20000, 252, 4), (1500, 3001, 4)]:
        X, y = problem(*shape)
        report(named(*shape), against_bare_solvers((X, y), X, y), 3.5)
    for shape in [(200000, 60, 1), (20000, 252, 4)]:
        X, y = problem(*shape)
        cases = {
            "5% missing": ((X, np.where(rng.random(y.shape) < 0.05, np.nan, y)), 3),
            "exact fits": ((X, 1 + X.sum(-1)), 1),
        }
        if shape[2] > 1:
            cases |= {f"condition 1e{power}": ((with_condition(X, 10**power), y), 1) for power in (2, 4, 8)}
            collinear = with_condition(X, 1e8)
            cases["condition 1e8 and exact fits"] = (collinear, 1 + collinear.sum(-1)), 1
        for name, (data, target) in cases.items():
            report(f"{named(*shape)}, {name}", against_bare_solvers(data, X, y), target)


def widths():
    header(
        "Speed-up at every width, with 1000 rows and 120 MB; the target is 2",
        "columns",
        *(f"+{i}" for i in range(1, 9)),
    )
    for first in range(0, 64, 8):
        problems = (problem(15000 // (p + 1), 1000, p) for p in range(first + 1, first + 9))
        row(first, *(f"{speed_up(against_bare_solvers(data, *data, budget=0.2))[0]:.1f}" for data in problems))
        jax.clear_caches()


def others():
    comparisons("Wide, tall and small fits (ms)")
    cases = {(30011, 29, 13): 2, (5000, 120, 32): 2, (1500, 150, 65): 1, (100, 2000, 128): 1, (50, 1000, 256): 1}
    cases |= {(20, 2000, 500): 1, (1, 25000, 500): 1, (1, 10**7, 3): 2, (3, 1_000_003, 7): 2, (2, 300_007, 30): 2}
    for shape, target in (cases | {(300, 30, 2): 1, (300, 100, 5): 1}).items():
        X, y = problem(*shape)
        report(named(*shape), against_bare_solvers((X, y), X, y), target)

    header(
        "Tiny jobs (µs); the target is 60 more than NumPy", "fits × rows × columns", "from NumPy", "from JAX", "NumPy"
    )
    for shape in [(1, 5, 1), (1, 100, 4), (7, 13, 3), (41, 97, 5), (1, 100, 30)]:
        X, y = problem(*shape)
        times = race(ours(X, y) | {"NumPy": functools.partial(peers.numpy_normal_equations, with_constant(X), y)})
        row(named(*shape), *(f"{seconds * 1e6:.0f}" for seconds in times.values()))


def shared():
    comparisons("Responses of one design, against NumPy's pinv and rss (ms)")
    for dtype in (np.float64, np.float32):
        for fits, n, p in [(50000, 500, 8), (50000, 500, 32), (50000, 500, 64), (100000, 120, 64)]:
            X, y = problem(1, n, p, dtype=dtype)[0][0], problem(fits, n, 1, dtype=dtype)[1]
            peer = {"NumPy": functools.partial(peers.numpy_shared_design, with_constant(X), y)}
            report(f"{named(fits, n, p)}, {np.dtype(dtype)}", race(ours(X, y) | peer, options.budget), 1)


def float32():
    header(
        "float32 beside float64 (ms); the target is no slower", "fits × rows × columns", "data", "float32", "float64"
    )
    for shape in [(200000, 60, 1), (20000, 252, 4), (1000, 1000, 16), (230, 1000, 64), (50, 1000, 256)]:
        X, y = problem(*shape)
        cases = {"clean": (X, y)} | ({"condition 1e4": (with_condition(X, 1e4), y)} if shape[2] > 1 else {})
        for name, data in cases.items():
            jobs = {dtype: functools.partial(full_fit, *(a.astype(dtype) for a in data)) for dtype in "fd"}
            row(named(*shape), name, *map(ms, race(jobs, options.budget).values()))


def ridge_head_by_hand(features, targets, queries, ridge):
    mean, level = features.mean(0), targets.mean(0)
    centred = features - mean
    gram = centred.T @ centred + ridge * jnp.eye(features.shape[1], dtype=features.dtype)
    return (queries - mean) @ jnp.linalg.solve(gram, centred.T @ (targets - level)) + level


def ridge_head(features, targets, queries, ridge):
    return jaxols.fit(features, targets.T, ridge=ridge).predict(queries).T


def training_step(head):
    """8 tasks, each with 50 rows to fit and 50 to predict, and 5 outputs."""

    def loss(parameters, x, targets):
        features = jax.nn.relu(x @ parameters[0])
        predicted = jax.vmap(head, (0, 0, 0, None))(features[:, :50], targets[:, :50], features[:, 50:], parameters[1])
        return ((predicted - targets[:, 50:]) ** 2).mean()

    return jax.jit(jax.value_and_grad(loss))


def training():
    header(
        "`jit(grad)` through a float32 ridge head (ms)", "width", "jaxols", "`jnp.linalg.solve`", "speed-up", "target"
    )
    with jax.enable_x64(False):
        x = jnp.float32(rng.normal(size=(8, 100, 8)))
        targets = jnp.sin(x @ jnp.float32(rng.normal(size=(8, 8, 5))) / 3)
        for width in (16, 64, 256):
            parameters = jnp.float32(rng.normal(size=(8, width)) / 3), jnp.float32(0.01)
            heads = ridge_head, ridge_head_by_hand
            jobs = {head: functools.partial(training_step(head), parameters, x, targets) for head in heads}
            with_jaxols, by_hand = race(jobs, options.budget, rounds=6).values()
            row(width, ms(with_jaxols), ms(by_hand), f"{by_hand / with_jaxols:.2f}", 0.5)


FIRST_CALL = """
import sys, jax, numpy as np
from jaxols.timing import full_fit, seconds
jax.config.update("jax_enable_x64", True)
p, rng = int(sys.argv[2]), np.random.default_rng(0)
X, y = jax.block_until_ready(jax.device_put((rng.normal(size=(64, 1000, p)), rng.normal(size=(64, 1000)))))
solve = jax.jit(full_fit) if sys.argv[1] == "jit" else full_fit
other = X[:37, :911], y[:37, :911]
print(seconds(lambda: solve(X, y)), seconds(lambda: solve(*other)))
"""


def first_call():
    titles = "a new width", "then a new shape", "a new width inside `jit`", "then a new shape inside `jit`"
    header("The first call in a new process (s); the targets are 0.5, none and 1", "columns", *titles)
    for p in (1, 4, 8, 16, 64, 256):
        outputs = (
            subprocess.check_output([sys.executable, "-c", FIRST_CALL, way, str(p)]) for way in ("direct", "jit")
        )
        row(p, *(f"{float(seconds):.3f}" for output in outputs for seconds in output.split()))


def memory():
    header("Memory beyond input and output; the target is 10%", "fits × rows × columns", "input (MB)", "beyond (MB)")
    for shape in [(200000, 252, 4), (1, 10**8, 2), (2000, 1000, 64), (1, 250000, 500)]:
        X, y = rng.standard_normal(shape), rng.standard_normal(shape[:2])
        jaxols.fit(X[:1, :1000], y[:1, :1000])
        tracemalloc.start()
        fit = jaxols.fit(X, y)
        beyond = tracemalloc.get_traced_memory()[1] - sum(a.nbytes for a in jax.tree.leaves(fit))
        tracemalloc.stop()
        row(named(*shape), f"{(X.nbytes + y.nbytes) / 1e6:.0f}", f"{beyond / 1e6:.1f}")


SECTIONS = {job.__name__: job for job in (batches, widths, others, shared, float32, training, first_call, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--torch", default=importlib.util.find_spec("torch") and sys.executable, metavar="PYTHON")
    parser.add_argument("--budget", type=float, default=0.6, help="seconds of runs for each time")
    options = parser.parse_args()
    print(f"jax {jax.__version__}, NumPy {np.__version__}, {os.cpu_count()} cores")
    if not options.torch:
        print("torch is not among the peers: install it, or name an interpreter that has it with --torch")
    for name in options.sections or SECTIONS:
        SECTIONS[name]()
