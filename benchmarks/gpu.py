"""Time jaxols.fit beside its peers on an NVIDIA GPU, and print the table of docs/accelerators.md.

python benchmarks/gpu.py [--gigabytes 4]     It needs torch and CuPy.
"""

import argparse
import functools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # three libraries share the card

import cupy
import jax
import jax.numpy as jnp
import peers
import torch

import jaxols
from jaxols.timing import copy_bandwidth, full_fit, race, random_problem

jax.config.update("jax_enable_x64", True)
torch.set_float32_matmul_precision("highest")
SHAPES = [(60, 1), (252, 4), (3001, 4), (252, 8), (1000, 16), (1000, 32), (2000, 64)]
LOOPED_FITS = 2000  # torch's lstsq is timed on so many fits, and scaled


def finished(job, synchronise):
    return lambda: (job(), synchronise())[1]


def peer_jobs(A, y):
    (torch_A, torch_y), (cupy_A, cupy_y) = map(torch.from_dlpack, (A, y)), map(cupy.from_dlpack, (A, y))

    def cupy_solve():
        transposed = cupy_A.transpose(0, 2, 1)
        return cupy.linalg.solve(transposed @ cupy_A, transposed @ cupy_y[..., None])

    def torch_lstsq():
        return torch.linalg.lstsq(torch_A[:LOOPED_FITS], torch_y[:LOOPED_FITS, :, None])

    return {
        "cho_solve": functools.partial(peers.jax_solvers()["cho_solve"], A, y),
        "torch Cholesky": finished(lambda: peers.torch_cholesky(torch_A, torch_y), torch.cuda.synchronize),
        "torch lstsq": finished(torch_lstsq, torch.cuda.synchronize),
        "CuPy": finished(cupy_solve, cupy.cuda.runtime.deviceSynchronize),
    }


def other_jobs(X, y):
    gradient = jax.jit(jax.grad(lambda X, y: full_fit(X, y)[0][:, 1].sum(), (0, 1)))
    long_X, long_y, ids = X.reshape(-1, X.shape[-1]), y.ravel(), jnp.repeat(jnp.arange(len(y)), y.shape[1])
    some = len(y) // 4  # the windows' results are three times the size of their data
    return {
        "Groups": lambda: jaxols.fit_groups(long_X, long_y, ids, num_groups=len(y)),
        "Windows of 60, on a quarter of the series": functools.partial(jaxols.fit_rolling, X[:some], y[:some], 60),
        "Inside jit": functools.partial(jax.jit(full_fit), X, y),
        "HC1": functools.partial(full_fit, X, y, cov="HC1"),
        "The gradient of a slope by X and y": functools.partial(gradient, X, y),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    size = parser.parse_args().gigabytes * 1e9
    bandwidth = copy_bandwidth(random_problem(int(size / 8000), 1000, 1, "float64")[0])
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, a copy moves {bandwidth / 1e12:.2f} TB/s\n")
    print("| type | shape | jaxols | cho_solve | torch Cholesky | torch lstsq | CuPy | speed-up | of copy |")
    print("| --- " * 9 + "|")
    for dtype in map(jnp.dtype, ("float64", "float32")):
        for n, p in SHAPES:
            fits = int(size / (n * (p + 1) * dtype.itemsize))
            X, y = random_problem(fits, n, p, dtype)
            A = jax.block_until_ready(jnp.concatenate([jnp.ones((fits, n, 1), dtype), X], -1))
            times = race({"jaxols": functools.partial(full_fit, X, y)} | peer_jobs(A, y), budget=0.03)
            times["torch lstsq"] *= max(fits / LOOPED_FITS, 1)
            ours, *theirs = times.values()
            cells = " | ".join(f"{1e3 * time:.2f}" if time < 0.1 else f"{1e3 * time:.0f}" for time in times.values())
            share = (X.nbytes + y.nbytes) / ours / bandwidth
            print(f"| {dtype} | {fits} × {n} × {p} | {cells} | {min(theirs) / ours:.1f} | {share:.0%} |", flush=True)
            del X, y, A
            torch.cuda.empty_cache()
            cupy.get_default_memory_pool().free_all_blocks()
    for name, seconds in race(other_jobs(*random_problem(int(size / 10080), 252, 4, "float64")), budget=0.03).items():
        print(f"{name}, 252 × 4, float64: {1e3 * seconds:.2f} ms")


if __name__ == "__main__":
    main()
