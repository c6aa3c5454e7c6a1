"""The same awkward rows by every route, with each number of the Fit held to mpmath."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import jaxols
from jaxols import Status
from jaxols.files import fitting
from jaxols.files.reading import Dialect
from jaxols.frames.options import Options

N = 300
KINDS = [
    "offsets",
    "late start",
    "gaps",
    "weights",
    "dying dummy",
    "outlier",
    "nearly exact",
    "cancelling",
    "wild y",
    "mixed types",
]


def awkward_rows(kind, dtype):
    rng, large = np.random.default_rng(KINDS.index(kind)), 1e9 if dtype == np.float64 else 1e3
    X, noise, weights = rng.normal(size=(N, 2)), rng.normal(size=N), np.ones(N)
    if kind == "dying dummy":
        X[:, 1] = np.arange(N) < 4
    if kind == "outlier":
        X[7, 0] = large**0.5 * 3
    if kind == "cancelling":
        X[:, 1] = X[:, 0] + X[:, 1] / large**0.5
    y = X @ [1.5, -1.5] + noise / {"nearly exact": large * 30, "cancelling": large * 30}.get(kind, 1)
    if kind in ("offsets", "late start", "gaps", "weights"):
        X, y = X + np.array([large, 0]), y - large
    if kind == "wild y":
        y[11] = large
    if kind == "late start":
        y[: N * 2 // 3] = np.nan
    if kind == "gaps":
        y[rng.random(N) < 0.3], X[rng.random(N) < 0.1, 1] = np.nan, np.nan
    if kind == "weights":
        weights = rng.choice([0, 1e-3, 1, 40], N)
        X[weights == 0] = 9.97e36
    if kind == "mixed types":  # whole numbers with more digits than the floats have
        whole = np.int64 if dtype == np.float64 else np.int32
        return (X * 100).astype(whole) + whole([np.iinfo(whole).max // 5, 0]), y.astype(dtype), weights.astype(dtype)
    return tuple(a.astype(dtype) for a in (X, y, weights))


@functools.cache
def exact_figures(kind, dtype, cov):
    X, y, w = awkward_rows(kind, dtype)
    used = ~np.isnan(np.c_[X, y]).any(1) & (w > 0)
    with mpmath.workdps(80):
        mp = np.vectorize(mpmath.mpf, otypes=[object])
        A, y, w = (mp(a[used].astype(object)) for a in (np.insert(X, 0, 1, 1), y, w))
        inverse = np.array((mpmath.matrix(((A.T * w) @ A).tolist()) ** -1).tolist())
        coef, n, df = inverse @ ((A.T * w) @ y), len(y), len(y) - 3
        r = y - A @ coef
        rss, tss = w @ r**2, w @ (y - w @ y / w.sum()) ** 2
        V = inverse * rss / df
        if cov != "classical":
            rest = 1 - w * ((A @ inverse) * A).sum(1) if cov == "HC3" else 1
            scores = (A @ inverse).T * (w * r / rest)
            V = scores @ scores.T
        stderr = np.array(list(map(mpmath.sqrt, V.diagonal())))
        wald = coef[1:] @ np.array((mpmath.matrix(V[1:, 1:].tolist()) ** -1).tolist()) @ coef[1:] / 2
        loglik = (sum(map(mpmath.log, w)) - n * (mpmath.log(2 * mpmath.pi * rss / n) + 1)) / 2
        figures = {"stderr": stderr, "sigma": mpmath.sqrt(rss / df), "rss": rss, "nobs": n}
        figures |= {"tvalue": coef / stderr, "r2": 1 - rss / tss, "adj_r2": 1 - rss / df / tss * (n - 1)}
        figures |= {"fstat": wald, "loglik": loglik, "aic": 6 - 2 * loglik, "bic": 3 * mpmath.log(n) - 2 * loglik}
        return {name: np.array(value, float) for name, value in figures.items()}


def exact_diagnostics(X, y, w, ridge):
    used = ~np.isnan(np.c_[X, y]).any(1) & (w > 0)
    with mpmath.workdps(80):
        mp, root = (np.vectorize(function, otypes=[object]) for function in (mpmath.mpf, mpmath.sqrt))
        A, y, w = (mp(a[used].astype(object)) for a in (np.insert(X, 0, 1, 1), y, w))
        gram, k = (A.T * w) @ A, A.shape[1]
        inverse = np.array((mpmath.matrix((gram + np.diag([0] + [ridge] * (k - 1))).tolist()) ** -1).tolist())
        r, h = y - A @ (inverse @ ((A.T * w) @ y)), w * ((A @ inverse) * A).sum(1)
        figures = {"leverage": h, "loo_residuals": r / (1 - h), "loo_loss": w @ (r / (1 - h)) ** 2}
        if not ridge:
            e, df = root(w) * r, len(y) - k
            internal, centred = e / root((1 - h) * (e @ e) / df), gram.diagonal() - gram[0] ** 2 / gram[0, 0]
            figures |= {"standardized_residuals": internal, "cooks_distance": internal**2 * h / (1 - h) / k}
            figures |= {"studentized_residuals": internal * root((df - 1) / (df - internal**2))}
            figures |= {"durbin_watson": np.diff(e) @ np.diff(e) / (e @ e), "vif": (inverse.diagonal() * centred)[1:]}
        return used, {name: np.array(value, float) for name, value in figures.items()}


def as_table(X, y, w):
    return pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y, "w": w, "g": 0})


def in_groups(X, y, w, cov, fit_groups=jaxols.fit_groups):
    """Every other row belongs to another group."""
    X, y, w = (np.stack([a, np.ones_like(a)], 1).reshape(2 * N, *a.shape[1:]) for a in (X, y, w))
    return fit_groups(X, y, np.arange(2 * N) % 2, weights=w, cov=cov)[0]


def with_rows_left_out(X, y, w, cov):
    """Where the origin is sampled."""
    places = [0, N // 2, N]
    X, y, w = (
        np.insert(X, places, 12345, 0),
        np.insert(y, places, [np.nan, 1e30, 7]),
        np.insert(w, places, [1, 0, np.nan]),
    )
    return jaxols.fit(X, y, weights=w, cov=cov)


def under_jit(X, y, w, cov):
    with jax.enable_x64(y.dtype == np.float64):
        return jax.device_get(in_groups(X, y, w, cov, _compiled_groups))


_compiled_groups = jax.jit(functools.partial(jaxols.fit_groups, num_groups=2), static_argnames="cov")


def on_dask(X, y, w, cov):
    frame = pytest.importorskip("dask.dataframe").from_pandas(as_table(X, y, w), 3)
    return jaxols.ols("y ~ a + b", frame, weights="w", cov=cov).fit


def on_chunks(X, y, w, cov):
    pytest.importorskip("dask.array")
    grid = as_table(X, y, w).to_xarray().chunk(index=N // 3)
    return jaxols.ols("y ~ a + b", grid, dim="index", weights="w", cov=cov).fit


def streamed(X, y, w, cov):
    options, dialect = (
        Options.of(None, "w", cov, None, None, None, None, 0.0, False, None),
        Dialect("", *[None] * 6, (), ["1000000000"]),
    )
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(fitting, PART_BYTES=1000, fit_table=None):
        for i in range(3):
            as_table(X, y, w)[i::3].to_parquet(Path(folder) / f"{i}.parquet")
        return fitting.fit_file(Path(folder), "y ~ a + b", options, dialect, lambda done: None).fit


ROUTES = {
    "fit": lambda X, y, w, cov: jaxols.fit(X, y, weights=w, cov=cov),
    "shuffled": lambda X, y, w, cov: jaxols.fit(
        *(np.roll(a, 77, 0)[::-1] for a in (X, y)), weights=np.roll(w, 77)[::-1], cov=cov
    ),
    "with rows left out": with_rows_left_out,
    "groups": in_groups,
    "jit": under_jit,
    "windows": lambda X, y, w, cov: jaxols.fit_rolling(X, y, weights=w, cov=cov, full=True)[-1],
    "ols": lambda X, y, w, cov: jaxols.ols("y ~ a + b", as_table(X, y, w), by="g", weights="w", cov=cov).fit[0],
}
FROM_SUMS = {
    "Moments": lambda X, y, w, cov: sum(jaxols.Moments.of(X[i::3], y[i::3], weights=w[i::3]) for i in range(3)).fit(),
    "dask": on_dask,
    "chunks": on_chunks,
    "file": streamed,
}


def assert_exact(fit, kind, dtype, cov):
    assert fit.status == Status.OK
    digits = 1e-6 if fit.coef.dtype == np.float64 else 1e-3
    for name, expected in exact_figures(kind, dtype, cov).items():
        least = 0 if name in ("stderr", "sigma", "rss") else fit.nobs if name in ("loglik", "aic", "bic") else 1
        found = getattr(fit, name)
        assert (abs(found - expected) <= digits * np.maximum(abs(expected), least)).all(), (kind, name, found, expected)
    expected = 2 * scipy.stats.t.sf(abs(fit.tvalue.astype(float)), fit.df_resid)
    np.testing.assert_allclose(fit.pvalue, expected, rtol=digits, atol=1e-30)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("cov", ["classical", "HC0", "HC3"])
@pytest.mark.parametrize("route", ROUTES)
def test_where_the_rows_are_at_hand(route, cov, dtype):
    for kind in KINDS:
        assert_exact(ROUTES[route](*awkward_rows(kind, dtype), cov), kind, dtype, cov)


@pytest.mark.parametrize("cov", ["classical", "HC0", "HC3"])
@pytest.mark.parametrize("route", FROM_SUMS)
def test_from_sums(route, cov):
    cov = "classical" if route == "Moments" else cov
    for kind in KINDS:
        assert_exact(FROM_SUMS[route](*awkward_rows(kind, np.float64), cov), kind, np.float64, cov)


def assert_exact_diagnostics(X, y, w, ridge=0, transform=lambda function: function):
    used, expected = exact_diagnostics(X, y, w, ridge)

    def read(X, y, w):
        diagnostics = jaxols.diagnose(jaxols.fit(X, y, weights=w, ridge=ridge), X, y, weights=w)
        return {name: getattr(diagnostics, name) for name in expected}

    with jax.enable_x64(y.dtype == np.float64):
        figures = jax.device_get(transform(read)(X, y, w))
    for name, found in figures.items():
        exact = expected[name]
        scale = np.maximum(abs(exact), np.median(abs(exact)))  # a residual may be near zero by chance
        error = abs((found[used] if found.shape == used.shape else found) - exact) / scale
        assert error.max() <= (1e-6 if y.dtype == np.float64 else 1e-3), name


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_diagnostics(dtype):
    for kind in KINDS:
        assert_exact_diagnostics(*awkward_rows(kind, dtype))
    assert_exact_diagnostics(*awkward_rows("cancelling", dtype), transform=jax.jit)


@pytest.mark.parametrize(("dtype", "ridge"), [(np.float64, 2.0**-22), (np.float32, 2.0**-7)])
def test_leave_one_out_where_a_small_penalty_nearly_fits_every_row(rng, dtype, ridge):
    X, y = rng.normal(size=(8, 12)).astype(dtype), rng.normal(size=8).astype(dtype)
    assert_exact_diagnostics(X, y, np.ones_like(y), ridge)


@pytest.mark.parametrize("route", [*ROUTES, *FROM_SUMS])
def test_a_null_effect_in_an_exact_fit_has_no_t(route):
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(N) % 2, rng.normal(50, 10, N)]
    for low, high in rng.uniform(1, 12, (10, 2)).round(2):
        fit = (ROUTES | FROM_SUMS)[route](X, np.where(X[:, 0], high, low), np.ones(N), "classical")
        assert np.isnan([fit.tvalue[2], fit.pvalue[2], fit.t_test([0, 0, 1]).pvalue]).all()
        assert fit.pvalue[1] == 0


def test_a_robust_error_far_below_the_classical_one(rng):
    x, y, noise = rng.normal(size=(3, 40))
    X = np.c_[x, x / 2 + 1e-7 * noise]
    X[7] = 0.03, 0  # this row alone decides the first slope, and is fitted all but exactly
    with mpmath.workdps(80):
        A, b = mpmath.matrix(X), mpmath.matrix(y)
        solver = (A.T * A) ** -1 * A.T
        scores = np.array((solver * mpmath.diag(b - A * solver * b)).tolist(), float)
    found = jaxols.fit(X, y, intercept=False, cov="HC0").stderr
    np.testing.assert_allclose(found, np.linalg.norm(scores, axis=1), rtol=1e-6)
