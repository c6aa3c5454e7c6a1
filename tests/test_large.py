"""Inputs large enough for chunks, slabs and passes without the mask. A few fits in each need every further look."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxols
from jaxols import Status
from tests.reference import statsmodels_fit

pytestmark = pytest.mark.usefixtures("x64")


def mixed_batch(rng, fits, n, p, shared=False):
    X, y = rng.normal(size=(1 if shared else fits, n, p)), rng.normal(size=(fits, n))
    y[1, 5], y[2], y[3], y[-1] = np.nan, y[2] + 1e7, X[3 % len(X)].sum(-1) + 1e-6 * y[3], np.nan
    if not shared:
        X[-2, :, 0], X[-3, :, 0] = X[-2, :, 1] + 1e-5 * X[-2, :, 0], X[-3, :, 0] + 1e4
    return X, y


def assert_right(fit, X, y):
    assert (np.asarray(fit.status[:-1]) == Status.OK).all()
    assert fit.status[-1] == Status.TOO_FEW_ROWS
    for i in (0, 1, 2, 3, len(y) // 2, -4, -3, -2):
        level = 1e7 if i == 2 else 0
        reference = statsmodels_fit(X[i % len(X)], y[i] - level)
        np.testing.assert_allclose(fit.coef[i, 1:], reference.params[1:], rtol=1e-7, atol=1e-12)
        np.testing.assert_allclose(fit.coef[i, 0], reference.params[0] + level, rtol=1e-7, atol=1e-12)
        np.testing.assert_allclose(fit.stderr[i], reference.bse, rtol=1e-7)


@pytest.mark.parametrize(
    ("shape", "shared"),
    [
        ((40001, 61, 2), False),
        ((2101, 1031, 2), False),
        ((1001, 210, 11), False),
        ((41, 1200, 54), False),
        ((9001, 301, 3), True),
    ],
)
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
@pytest.mark.slow
def test_large_batches(rng, shape, shared, array):
    X, y = mixed_batch(rng, *shape, shared)
    assert_right(jaxols.fit(array(X), array(y)), X, y)


def test_many_wide_designs_for_one_response(rng):
    X, y = rng.normal(size=(300, 200, 11)), rng.normal(50, size=200)
    fit = jaxols.fit(jnp.asarray(X), y, weights=np.ones(200))
    np.testing.assert_allclose(fit.coef[-1], statsmodels_fit(X[-1], y).params, rtol=1e-10)


def test_large_batches_inside_jit_with_and_without_missing_rows(rng):
    X, y = mixed_batch(rng, 14001, 61, 2)
    fit = jax.jit(jaxols.fit)
    assert_right(fit(X, y), X, y)
    y[rng.random(y.shape) < 0.05] = np.nan
    assert_right(fit(X, y), X, y)


@pytest.mark.parametrize("skip", [0, 3, 7])
def test_any_alignment_and_memory_order(rng, skip):
    X, y = mixed_batch(rng, 40001, 61, 2)
    moved = [np.concatenate([np.zeros(skip), a.ravel()])[skip:].reshape(a.shape) for a in (X, y)]
    expected = jaxols.fit(np.asfortranarray(X), np.asfortranarray(y))
    np.testing.assert_allclose(jaxols.fit(*moved).coef, expected.coef, atol=1e-12)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_one_tall_fit(rng, array):
    t = rng.integers(-1000, 1000, 1_000_003).astype(float)
    X, noise = np.c_[t, t + 2.0**-20 * rng.integers(-4, 5, len(t))], rng.normal(size=len(t))
    y = X @ [3.0, -2.0] + 7 + noise
    y[::1000] = np.nan
    fit = jaxols.fit(array(X), array(y))
    reference = statsmodels_fit(np.c_[t, X[:, 1] - t], y)  # the same model, well conditioned
    assert (fit.status, fit.nobs) == (Status.OK, reference.nobs)
    np.testing.assert_allclose([fit.coef[2], fit.stderr[2]], [reference.params[2], reference.bse[2]], rtol=1e-7)
    exact = jaxols.fit(array(t), array(7 + 3 * t))
    np.testing.assert_allclose([*exact.coef, exact.sigma], [7, 3, 0], atol=1e-13)


def test_a_memory_mapped_array_is_never_loaded_whole(rng, tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float64, (30000, 400, 2))
    X[:] = rng.normal(size=(400, 2))
    X, y = np.load(tmp_path / "X.npy", mmap_mode="r"), np.broadcast_to(rng.normal(size=400), (30000, 400))
    tracemalloc.start()
    fit = jaxols.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert jax.default_backend() != "cpu" or peak < (X.nbytes + y.nbytes) / 4
    np.testing.assert_allclose(fit.coef, np.tile(statsmodels_fit(X[0], y[0]).params, (30000, 1)), atol=1e-13)


@pytest.mark.parametrize("shape", [(400000, 252, 4), (1, 10**8, 4), (20000, 1000, 16)])
@pytest.mark.slow
def test_temporaries_stay_under_a_quarter_of_the_input(shape):
    X, y = jax.ShapeDtypeStruct(shape, np.float64), jax.ShapeDtypeStruct(shape[:2], np.float64)
    memory = jax.jit(jaxols.fit).lower(X, y).compile().memory_analysis()
    assert jax.default_backend() != "cpu" or memory.temp_size_in_bytes < memory.argument_size_in_bytes / 4
    assert memory.output_size_in_bytes < memory.argument_size_in_bytes / 10
