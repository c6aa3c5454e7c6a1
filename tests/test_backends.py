"""Which back end runs, and the kernels' life in a process: threads, forks, Ctrl-C, errors and exit."""

import pickle
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols.backends.cpu import machine, passes
from tests.reference import base, statsmodels_fit

_, x, y, _ = base()
COEF = [1.006740, 1.561755]


def python(code, **options):
    return subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def lowered():
    return jax.jit(lambda x, y: jaxols.fit(x, y).coef).lower(np.float32(x), np.float32(y)).as_text()


@pytest.mark.kernels
@pytest.mark.parametrize("reason", ["the environment", "no LLVM"])
def test_plain_xla_answers_without_kernels(monkeypatch, reason):
    assert "jaxols_kernel" in lowered()
    if reason == "the environment":
        monkeypatch.setenv("JAXOLS_BACKEND", "xla")
    else:
        monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
        monkeypatch.setattr(machine, "_llvm", machine._llvm.__wrapped__)
        monkeypatch.setattr(machine, "host", machine.host.__wrapped__)
    monkeypatch.delattr(passes, "run")
    assert "jaxols_kernel" not in lowered()
    for array in (np.float32, jnp.float32):
        assert_allclose(jaxols.fit(array(x), array(y)).coef, COEF, 1e-5)


def test_an_unknown_back_end_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXOLS_BACKEND", "fast")
    with pytest.raises(ValueError, match="JAXOLS_BACKEND is 'fast'"):
        jaxols.fit(x, y)


def test_an_exported_program_needs_no_kernels():
    arrays = np.float32(x), np.float32(y)
    exported = jax.export.export(jax.jit(lambda x, y: jaxols.fit(x, y).coef))(*arrays)
    assert "jaxols_kernel" not in exported.mlir_module()
    assert_allclose(exported.call(*arrays), COEF, 1e-5)


def test_a_fit_of_jax_arrays_is_one_pytree_however_it_was_made(rng):
    X, Y = jnp.float32(rng.normal(size=(30, 9))), jnp.float32(rng.normal(size=(20, 30)))
    eager, traced = jaxols.fit(X, Y), jax.jit(jaxols.fit)(X, Y)
    assert jax.tree.structure(eager) == jax.tree.structure(traced)
    for fit in (eager, pickle.loads(pickle.dumps(jaxols.fit(X, Y)))):
        assert all(isinstance(a, jax.Array) and len(a) == 20 for a in [*jax.tree.leaves(fit), fit.tvalue, fit.aic])
        assert_allclose(jax.vmap(lambda one: one.cov)(fit), traced.cov, 1e-4, 1e-7)


@pytest.mark.kernels
def test_an_error_in_the_handler_reaches_the_caller(monkeypatch):
    def fail(*arguments, **options):
        raise MemoryError("no room for the scratch area")

    solve = jax.jit(lambda x, y: jaxols.fit(x, y).coef)
    with monkeypatch.context() as patch:
        patch.setattr(passes, "run", fail)
        with pytest.raises(jax.errors.JaxRuntimeError, match="MemoryError: no room for the scratch area"):
            solve(x, y).block_until_ready()
    assert_allclose(solve(x, y), COEF, 1e-5)


def test_calls_from_several_threads(rng):
    problems = [(rng.normal(size=(500, 40, p)), rng.normal(size=(500, 40))) for p in [6, 7] * 8]
    compiled = jax.jit(lambda X, y: jaxols.fit(X, y).coef)
    with ThreadPoolExecutor(8) as pool:
        direct = pool.map(lambda problem: jaxols.fit(*problem).coef, problems)
        in_jit = pool.map(lambda problem: np.asarray(compiled(*problem)), problems)
    for (X, y), coef, narrow in zip(problems, direct, in_jit, strict=True):
        assert_allclose(coef[-1], statsmodels_fit(X[-1], y[-1]).params, atol=1e-12)
        assert_array_equal(coef, jaxols.fit(X, y).coef)
        assert_allclose(narrow, coef, atol=1e-4)


def test_the_first_use_inside_jit_is_traced_once():
    code = """
import jax, jaxols
step = jax.jit(lambda x: print("traced") or jaxols.fit(x, x**2).coef)
step(jax.numpy.arange(9.0)), step(jax.numpy.arange(9.0))
"""
    output, errors = python(code).communicate(timeout=200)
    assert output == "traced\n", errors


FORK = """
import multiprocessing, numpy as np, jaxols
def slope(p):
    X = np.random.default_rng(p).normal(size=(5000, 30, p))
    return round(jaxols.fit(X, 3 * X.sum(-1)).coef[-1, 1], 9)
slope(2)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map_async(slope, [2, 3]).get(100))
"""


@pytest.mark.kernels
def test_a_forked_worker_fits_old_and_new_widths():
    output, errors = python(FORK).communicate(timeout=200)
    assert output == "3.0 3.0\n", errors


# 360,000 fits of 16,000 rows, by broadcasting: minutes of work on two cores, from little memory.
ENDLESS = """
import os, threading, time, jax, numpy as np, jaxols
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
rng = np.random.default_rng(0)
X, y, w = (np.float32(rng.random(shape)) for shape in [(8, 1, 16000, 30), (16000,), (600, 16000)])
def endless(X, y, w):
    return jaxols.fit(X, y * w[:75, None, None], weights=w).r2.sum()
"""


@pytest.mark.kernels
@pytest.mark.parametrize("call", ["endless", "jax.jit(endless)"])
def test_ctrl_c_stops_a_long_call(call):
    process = python(ENDLESS + f"print(flush=True); float({call}(X, y, w))")
    try:
        process.stdout.readline()
        time.sleep(4)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=20)[1]
    finally:
        process.kill()


@pytest.mark.kernels
@pytest.mark.parametrize(
    "ending",
    [
        "threading.Thread(target=endless, args=(X, y, w), daemon=True).start(); time.sleep(2)",
        "jax.jit(endless)(X, y, w); time.sleep(2)",
        "jax.jit(lambda X, y: jax.lax.fori_loop(0, 10**5, lambda i, y: y + jaxols.fit(X[0, 0], y).r2, y))(X, y)",
    ],
)
def test_exit_during_a_call(ending):
    process = python(ENDLESS + ending)
    try:
        assert process.communicate(timeout=40)[1] == ""
        assert process.returncode == 0
    finally:
        process.kill()


@pytest.mark.kernels
@pytest.mark.parametrize(("fits", "n", "p"), [(20000, 250, 4), (2, 1_500_000, 7), (1, 150_000, 300)])
def test_memory_beyond_input_and_output_is_under_a_tenth_of_the_input(rng, fits, n, p):
    X, y = np.asfortranarray(rng.normal(size=(fits, n, p))), rng.normal(size=(fits, n))
    jaxols.fit(X[:1, : 2 * p], y[:1, : 2 * p])
    tracemalloc.start()
    fit = jaxols.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - sum(a.nbytes for a in jax.tree.leaves(fit)) < X.nbytes / 10


@pytest.mark.kernels
def test_memory_does_not_grow_with_the_shapes_seen(rng):
    X, y = rng.normal(size=(2, 1500, 2)), rng.normal(size=(2, 1500))
    tracemalloc.start()
    held = []
    for lengths in (range(20, 700), range(700, 1400)):
        for n in lengths:
            jaxols.fit(X[:, :n], y[:, :n])
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 200_000
