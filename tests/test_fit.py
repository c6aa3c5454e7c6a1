"""Every field against statsmodels and R, on each path through the solver."""

import csv
import dataclasses
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxols
from jaxols import Status
from tests.reference import statsmodels_fit

NAMES = {
    "coef": "params", "stderr": "bse", "tvalue": "tvalues", "pvalue": "pvalues", "rss": "ssr", "r2": "rsquared",
    "adj_r2": "rsquared_adj", "fstat": "fvalue", "loglik": "llf", "aic": "aic", "bic": "bic", "nobs": "nobs",
    "df_resid": "df_resid",
}  # fmt: skip


def assert_matches(fit, index, reference, rtol=1e-9):
    for ours, theirs in NAMES.items():
        np.testing.assert_allclose(getattr(fit, ours)[index], getattr(reference, theirs), rtol=rtol, err_msg=ours)
    np.testing.assert_allclose(fit.sigma[index], reference.scale**0.5, rtol=rtol)
    np.testing.assert_allclose(fit.cov[index], reference.cov_params(), rtol=rtol)
    np.testing.assert_allclose(fit.conf_int(0.9)[index], reference.conf_int(0.1), rtol=rtol)


@pytest.mark.parametrize(
    ("p", "intercept", "weighted", "shared"),
    [(0, 1, 0, 0), (2, 1, 0, 0), (2, 0, 1, 0), (2, 1, 1, 1), (7, 1, 0, 0), (12, 0, 0, 1), (30, 1, 1, 0)],
)
def test_fields_match_statsmodels(rng, p, intercept, weighted, shared):
    X = rng.normal(2, size=(1 if shared else 4, 80, p))
    y = X.sum(-1) / 3 + rng.normal(size=(4, 80))
    X[0, 3], y[1, 0], y[2, 10:15] = np.nan, np.nan, np.nan
    weights = rng.choice([0, 0.5, 1, 7, np.nan], (4, 80), p=[0.1, 0.3, 0.3, 0.25, 0.05]) if weighted else None
    fit = jaxols.fit(X[0] if shared else X, y, weights=weights, intercept=bool(intercept))
    assert (fit.status == Status.OK).all()
    for i in range(4):
        reference = statsmodels_fit(X[i % len(X)], y[i], None if weights is None else weights[i], intercept)
        if p == 0:
            np.testing.assert_allclose([fit.coef[i], fit.stderr[i]], [reference.params, reference.bse], rtol=1e-12)
        else:
            assert_matches(fit, i, reference)


@pytest.mark.parametrize(("intercept", "weighted"), [(True, False), (False, True)])
def test_one_small_fit_matches_statsmodels(rng, intercept, weighted):
    X, y, weights = rng.normal(size=(60, 3)), rng.normal(size=60), rng.uniform(1, 2, 60) if weighted else None
    fit = jaxols.fit(X, y, weights=weights, intercept=intercept)
    assert_matches(fit, (), statsmodels_fit(X, y, weights, intercept))
    chex.assert_trees_all_equal_shapes_and_dtypes(fit, jaxols.fit(X[None], y, weights=weights, intercept=intercept)[0])


def test_r2_is_centred_when_the_columns_span_a_constant(rng):
    x, y, even = rng.normal(size=30), rng.normal(5, size=30), np.arange(30) % 2
    X = np.stack([np.c_[x, even, 1 - even], np.c_[x, even, np.full(30, 0.3)], np.c_[x, even, x**2]])
    fit = jaxols.fit(X, y, intercept=False)
    for i in range(3):
        assert_matches(fit, i, statsmodels_fit(X[i], y, intercept=False))
    assert fit.r2[0] < 0.5 < fit.r2[2]


def test_gapminder(data):
    with (data / "gapminder.csv").open() as file:
        table = list(csv.DictReader(file))
    year, life = (np.array([float(row[name]) for row in table]).reshape(142, 12) for name in ("year", "lifeExp"))
    expected = json.loads((data / "gapminder.json").read_text())["groups"]
    fit = jaxols.fit_line(year, life)
    for name in expected["Afghanistan"]:
        theirs = np.array([expected[row["country"]][name] for row in table[::12]])
        theirs = theirs - {"aic": 2, "bic": np.log(12)}.get(name, 0)  # R counts sigma as a parameter
        np.testing.assert_allclose(getattr(fit, name), theirs, rtol=1e-9, err_msg=name)
    assert jaxols.verify(fit, year, life).ok.all()


def test_batch_axes_broadcast(rng):
    X, y, weights = rng.normal(size=(3, 1, 20, 2)), rng.normal(size=(4, 20)), rng.uniform(size=(2, 1, 1, 20))
    y[1] = X[2, 0].sum(-1)  # an exact fit, which gets a second look
    on_host = jaxols.fit(X, y, weights=weights)
    with jax.enable_x64(True):
        on_device = jaxols.fit(jnp.asarray(X), y, weights=weights)
    chex.assert_tree_shape_prefix((on_host, on_device), (2, 3, 4))
    expected = [statsmodels_fit(X[j, 0], y[k], weights[i, 0, 0]).params for i, j, k in np.ndindex(2, 3, 4)]
    for fit in (on_host, on_device):
        np.testing.assert_allclose(np.asarray(fit.coef).reshape(24, 3), expected, atol=1e-12)


def test_fit_is_a_frozen_pytree_that_indexes_its_batch(rng):
    X, y = rng.normal(size=(2, 3, 10, 2)), rng.normal(size=(2, 3, 10))
    fit = jaxols.fit(X, y)
    assert [part.shape for part in fit] == [(3,), (3,)]
    np.testing.assert_array_equal(fit[..., 1].cov, fit.cov[:, 1])
    np.testing.assert_array_equal(fit[fit.r2 > 0.2].coef, fit.coef[fit.r2 > 0.2])
    np.testing.assert_allclose(fit[1, 2].predict(X[1, 2]), fit.predict(X)[1, 2], rtol=1e-14)
    np.testing.assert_array_equal(jax.tree.map(lambda a: a[1], fit).stderr, fit.stderr[1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = 0
    with pytest.raises(IndexError):
        jax.tree.map(jnp.asarray, fit)[2]


def test_repr_counts_statuses_and_spots_a_second_constant(rng):
    X, y = rng.normal(size=(2, 3, 10, 2)), rng.normal(size=(2, 3, 10))
    y[0, 0] = np.nan
    assert repr(jaxols.fit(X, y)) == "Fit(shape=(2, 3), k=3, 5 OK, 1 TOO_FEW_ROWS)"
    assert "intercept=False" not in repr(jaxols.fit(X[..., [0, 0]], y))
    X[..., 0] = 1
    assert "intercept=False" in repr(jaxols.fit(X, y))


def test_predict_and_residuals(rng):
    X, y, new = rng.normal(size=(4, 80, 2)), rng.normal(size=(4, 80)), rng.normal(size=(5, 2))
    X[1, :, 1] = 2 * X[1, :, 0] + 0.1
    new[0], new[1, 0] = [30, 60.1], np.nan
    fit = jaxols.fit(X, y)
    for i in range(4):
        np.testing.assert_allclose(fit.residuals(X, y)[i], statsmodels_fit(X[i], y[i]).resid, atol=1e-12)
    np.testing.assert_allclose(fit.predict(new)[0], fit.coef[0, 0] + new @ fit.coef[0, 1:], rtol=1e-12)
    on_the_line = np.polyval(np.polyfit(X[1, :, 0], y[1], 1), 30)
    np.testing.assert_allclose(fit.predict(new)[1], [on_the_line, *[np.nan] * 4], rtol=1e-10)


def test_a_line_predicts_from_x(rng):
    x, y = rng.normal(size=(2, 4, 9))
    fit = jaxols.fit_line(x, y)
    np.testing.assert_allclose(fit.predict(x), fit.coef[:, :1] + fit.coef[:, 1:] * x, atol=1e-14)
    np.testing.assert_allclose(fit.predict([0.0, 1.0]), fit.coef.cumsum(1), atol=1e-14)


@given(st.integers(0, 2**32), st.floats(-1e6, 1e6), st.floats(1e-6, 1e6))
def test_order_offset_and_units_do_not_matter(seed, offset, unit):
    rng = np.random.default_rng(seed)
    X, y, order = rng.normal(size=(4, 80, 2)), rng.normal(size=(4, 80)), rng.permutation(80)
    fit, changed = jaxols.fit(X, y), jaxols.fit((X[:, order] + offset) * unit, y[:, order] - offset)
    np.testing.assert_allclose(changed.coef[:, 1:] * unit, fit.coef[:, 1:], atol=1e-9)
    np.testing.assert_allclose(changed.tvalue[:, 1:], fit.tvalue[:, 1:], atol=1e-8)


@given(st.integers(0, 2**32), st.sampled_from([np.nan, 0.0, 1e300]))
def test_a_row_that_is_left_out_leaves_no_trace(seed, junk):
    rng = np.random.default_rng(seed)
    X, y, keep = rng.normal(size=(4, 80, 2)), rng.normal(size=(4, 80)), rng.random((4, 80)) < 0.5
    fit = jaxols.fit(np.where(keep[..., None], X, junk), np.where(keep, y, np.nan))
    for i in range(4):
        reference = statsmodels_fit(X[i, keep[i]], y[i, keep[i]])
        np.testing.assert_allclose([fit.coef[i], fit.stderr[i]], [reference.params, reference.bse], atol=1e-12)
