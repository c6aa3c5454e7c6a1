"""Robust covariances against R's sandwich package, statsmodels and simulation."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import jaxols
from jaxols import HAC, Cluster
from tests.reference import base, hard_problem, statsmodels_fit

nan = np.nan


def test_petersen(data):
    table, expected = pd.read_csv(data / "petersen.csv"), json.loads((data / "petersen.json").read_text())
    clusters = {"firm": [table.firm], "year": [table.year], "firm_year": [table.firm, table.year]}
    for name, stderr in expected["stderr"].items():
        cov = Cluster(*clusters[name.removeprefix("cluster_")]) if name.startswith("cluster") else name
        np.testing.assert_allclose(jaxols.fit(table.x, table.y, cov=cov).stderr, stderr, rtol=1e-9, err_msg=name)
    x, y = (table.pivot(index="year", columns="firm", values=name) for name in "xy")
    result = jaxols.fama_macbeth(x.to_numpy()[..., None], y)
    np.testing.assert_allclose(result.coef, expected["fama_macbeth"]["coef"], rtol=1e-9)
    np.testing.assert_allclose(result.stderr, expected["fama_macbeth"]["stderr"], rtol=1e-9)


def test_grunfeld(data):
    table, groups = pd.read_csv(data / "grunfeld.csv"), json.loads((data / "grunfeld.json").read_text())["groups"]
    X, y = table[["value", "capital"]].to_numpy().reshape(10, 20, 2), table.inv.to_numpy().reshape(10, 20)
    fit = jaxols.fit(X, y)
    found = {
        "stderr_hc1": jaxols.fit(X, y, cov="HC1").stderr,
        "stderr_nw2": jaxols.fit(X, y, cov=HAC(2)).stderr,
        "first_row_fit": fit.predict(X)[:, 0],
        "first_row_conf_int": fit.predict_interval(X, kind="confidence")[:, 0],
        "first_row_pred_int": fit.predict_interval(X)[:, 0],
        "hat": jaxols.diagnose(fit, X, y).leverage,
        "cooks_distance": jaxols.diagnose(fit, X, y).cooks_distance,
        "pvalue": fit.pvalue,
    }
    for name, values in found.items():
        np.testing.assert_allclose(values, [groups[str(i + 1)][name] for i in range(10)], rtol=1e-8, err_msg=name)


def kinds(first, second):
    """Ours, with statsmodels' options for the rows that are used."""
    yield from ((name, lambda used, name=name: {"cov_type": name}) for name in ("HC0", "HC1", "HC2", "HC3"))
    yield Cluster(first), lambda used: {"cov_type": "cluster", "cov_kwds": {"groups": first[used]}}
    yield (
        Cluster(first, second),
        lambda used: {"cov_type": "cluster", "cov_kwds": {"groups": np.c_[first, second][used]}},
    )


@pytest.mark.parametrize(("p", "shared"), [(2, False), (10, True)])
def test_weights_missing_rows_and_a_shared_design(rng, p, shared):
    X, y = rng.normal(5, size=(1 if shared else 2, 300, p)), rng.normal(size=(2, 300))
    weights, first, second = rng.choice([0, 0.5, 3], (2, 300)), rng.integers(0, 60, 300) * 10**9, np.arange(300) % 50
    X[0, 4, 1], y[0, first == first[0]], y[1, 7] = nan, nan, nan
    for cov, options in kinds(first, second):
        fit = jaxols.fit(X, y, weights=weights, cov=cov)
        for i in range(2):
            used = ~np.isnan(X[i % len(X)].sum(1) + y[i]) & (weights[i] > 0)
            reference = statsmodels_fit(X[i % len(X)], y[i], weights[i], use_t=True, **options(used))
            np.testing.assert_allclose(fit.cov[i], reference.cov_params(), rtol=1e-8, err_msg=str(cov))
            np.testing.assert_allclose(fit.pvalue[i], reference.pvalues, rtol=1e-8)
            np.testing.assert_allclose(fit.conf_int()[i], reference.conf_int(), rtol=1e-8)
            if reference.fvalue > 0 and np.linalg.eigvalsh(reference.cov_params()).min() > 0:
                np.testing.assert_allclose(fit.fstat[i], reference.fvalue, rtol=1e-8)


@pytest.mark.parametrize("lags", [0, 3, 12, 45])
def test_newey_west(rng, lags):
    X, y = rng.normal(size=(40, 2)), rng.normal(size=40)
    A = np.c_[np.ones(40), X]
    scores = np.linalg.pinv(A) * statsmodels_fit(X, y).resid
    bartlett = np.maximum(1 - abs(np.subtract.outer(range(40), range(40))) / (lags + 1), 0)
    np.testing.assert_allclose(jaxols.fit(X, y, cov=HAC(lags)).cov, scores @ bartlett @ scores.T, rtol=1e-10)


def test_known_answers():
    i, x, y, _ = base()
    clustered = jaxols.fit(x, y - 1.4 * x, cov=Cluster(np.array(list("abcd"))[i // 3]))
    np.testing.assert_allclose([*clustered.stderr, clustered.pvalue[1]], [0.025072, 0.030381, 0.012945], atol=1e-6)
    with_gap = jaxols.fit(x, [y, np.where((i == 5) | (i == 6), nan, y)], cov=HAC(2))
    np.testing.assert_allclose(with_gap.stderr, [[0.020373, 0.072352], [0.022753, 0.086486]], atol=1e-6)


@pytest.mark.parametrize("cov", ["HC3", HAC(3), Cluster(np.arange(40) // 4)], ids=str)
def test_collinear_columns_offsets_and_bad_conditioning(rng, cov):
    x, z, y = np.round(rng.normal(size=(3, 40)) * 1000)
    clean = jaxols.fit(np.c_[z, x], y, cov=cov)
    fit = jaxols.fit(
        np.array([[z, x, 3 * x], [z + 1e12, x - 1e12, 0 * x], [z, x, x + 2.0**-25 * z]]).mT, y + 1e9, cov=cov
    )
    np.testing.assert_allclose(fit.stderr[:2, 1], clean.stderr[1], rtol=1e-9)
    assert np.isnan(fit.stderr[:, 3]).all()
    near = jaxols.fit(np.c_[x + 2.0**-25 * z, x], y, cov=cov)
    np.testing.assert_allclose(near.stderr[1] * 2.0**-25, clean.stderr[1], rtol=1e-6)


def test_undefined_errors_are_nan_and_the_summary_says_why():
    i, x, y, _ = base()
    one = jaxols.fit(x, y, cov=Cluster(0 * i))
    assert np.isnan([one.stderr, one.pvalue, *one.cov]).all()
    assert "only one cluster" in str(one.summary())
    negative = jaxols.fit(np.zeros((4, 0)), [1.0, -1, -1, 1], cov=Cluster([0, 0, 1, 1], [0, 1, 0, 1]))
    assert np.isnan(negative.stderr).all()
    assert "came out negative" in str(negative.summary())
    assert "leverage of 1" in str(jaxols.fit(i == 3, y, cov="HC3").summary())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"cov": "hc4"}, ValueError, "one of 'classical', 'HC0', .*jaxols.HAC"),
        (lambda: {"cov": HAC}, TypeError, "cov must be one of"),
        (lambda: {"cov": HAC(-1)}, ValueError, "lags must be 0 or more"),
        (lambda: {"cov": HAC(1.5)}, TypeError, "whole number"),
        (lambda: {"cov": Cluster([1, 2])}, ValueError, r"shape \(2,\), but needs a label for each row"),
        (lambda: {"cov": Cluster([1, nan] * 6)}, ValueError, "missing labels"),
        (lambda: {"cov": Cluster(["a", None] * 6)}, ValueError, "missing labels"),
        (lambda: {"cov": Cluster(pd.Series(range(12))[::-1])}, ValueError, "indexes of y and ids differ"),
        (lambda: {"ridge": [1, -2]}, ValueError, "ridge must be finite and 0 or more, not -2"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jaxols.fit(base()[1], pd.Series(base()[2]), **options())


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", ["classical", "HC0", "HC1", "HC2", "HC3", "HAC", "one way", "two ways"])
def test_intervals_cover_95_percent(rng, kind):
    fits, n = 2500, 12 if kind == "classical" else 2500
    first, second = np.divmod(np.arange(n), 50)
    x, noise = rng.normal(size=(2, fits, n))
    cov = {"HAC": HAC(20), "one way": Cluster(first), "two ways": Cluster(first, second)}.get(kind, kind)
    if kind.startswith("HC"):
        noise *= x
    elif kind == "HAC":
        x, noise = (a + np.roll(a, 1, 1) + np.roll(a, 2, 1) for a in (x, noise))
    elif kind != "classical":
        for ids in (first, second)[: 1 + (kind == "two ways")]:
            x, noise = (a + rng.normal(size=(fits, 50))[:, ids] for a in (x, noise))

    def coverage(cov):
        low, high = jaxols.fit_line(jnp.asarray(x), x + noise, cov=cov).conf_int()[:, 1].T
        return ((low < 1) & (high > 1)).mean()

    assert abs(coverage(cov) - 0.95) < (0.013 if kind == "classical" else 0.02)
    assert kind == "classical" or coverage("classical") < 0.9


@pytest.mark.usefixtures("x64")
def test_the_quick_path_of_large_batches_agrees(rng):
    X, y = rng.normal(size=(6000, 100, 2)), rng.normal(size=(6000, 100))
    X[-1], y[-1, 3] = hard_problem(rng, 100, 2, 1e4)[0], nan
    used = [np.ones(100, bool), ~np.isnan(y[-1])]
    for cov, options in list(kinds(np.arange(100) // 5, np.arange(100) % 30))[3:5]:
        fit = jaxols.fit(jnp.asarray(X), y, cov=cov)
        for i in (0, -1):
            np.testing.assert_allclose(fit.stderr[i], statsmodels_fit(X[i], y[i], **options(used[i])).bse, rtol=1e-7)


def test_a_million_clusters(rng):
    x, y = rng.normal(size=(2, 1_000_000))
    np.testing.assert_allclose(
        jaxols.fit(x, y, cov=Cluster(rng.permutation(1_000_000))).stderr, statsmodels_fit(x, y, cov_type="HC1").bse
    )


@pytest.mark.usefixtures("x64")
def test_traced_cluster_ids_that_differ_between_fits(rng):
    x, y, ids = rng.normal(size=(3, 40)), rng.normal(size=(3, 40)), rng.integers(-9, 9, (3, 40)) * 1000
    stderr = jax.jit(jax.vmap(lambda x, y, cov: jaxols.fit(x, y, cov=cov).stderr))(x, y, Cluster(ids))
    expected = [statsmodels_fit(x[i], y[i], cov_type="cluster", cov_kwds={"groups": ids[i]}).bse for i in range(3)]
    np.testing.assert_allclose([stderr, jaxols.fit_line(x, y, cov=Cluster(ids)).stderr], [expected] * 2)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("cov", ["HC3", HAC(2), Cluster(np.arange(12) % 4)], ids=str)
@pytest.mark.slow
def test_derivatives(rng, cov):
    X, y, weights = rng.normal(size=(12, 2)), rng.normal(size=(2, 12)), rng.uniform(1, 2, (2, 12))
    y[0, 5] = nan

    def fields(X, y, weights):
        fit = jaxols.fit(X, y, weights=weights, cov=cov)
        return fit.stderr, fit.tvalue, fit.pvalue, fit.fstat

    check_grads(fields, (X, y, weights), order=2 if cov == "HC3" else 1, modes=["rev"], eps=1e-5, atol=1e-6, rtol=1e-6)
    y[1] = nan
    assert np.isfinite(jax.grad(lambda X: (fields(X, y, weights)[0].sum(-1) ** 2)[0])(X)).all()


@pytest.mark.parametrize("cov", [jaxols.HAC(2), jaxols.DriscollKraay(2), jaxols.Cluster("firm")])
@pytest.mark.parametrize("window", [None, "expanding"])
def test_residuals_far_below_the_terms_give_the_errors_of_the_residuals_alone(rng, cov, window):
    """Adding a multiple of x to y changes no residual. Here it does so exactly, since x is whole and y has few bits."""
    table = pd.DataFrame({"firm": np.arange(60) % 3, "year": np.arange(60) // 3, "x": rng.integers(1, 9, 60) * 1.0})
    table = table.assign(y=rng.integers(-99, 99, 60) / 64).drop(index=[7, 31])
    options = {"entity": "firm", "time": "year", "cov": cov, "window": window}
    found, expected = (
        jaxols.ols("y ~ x", table.assign(y=table.y + slope * table.x), **options) for slope in (2**42 / 3 // 1, 0)
    )
    assert_allclose(found.fit.stderr[..., 1].ravel()[-40:], expected.fit.stderr[..., 1].ravel()[-40:], 1e-6)
