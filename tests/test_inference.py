"""Hypothesis tests, adjusted p-values, diagnostics, Fama-MacBeth and summaries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.stats.diagnostic import het_breuschpagan
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.outliers_influence import variance_inflation_factor
from statsmodels.stats.stattools import durbin_watson

import jaxols
from tests.reference import base, statsmodels_fit

nan = np.nan


@pytest.fixture
def problem(rng):
    X, y = rng.normal(3, size=(2, 40, 3)), rng.normal(size=(2, 40))
    y[1, [0, 17]] = nan
    return X, y + X[..., 0] / 2


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_hypotheses_and_intervals_match_statsmodels(rng, problem, cov):
    (X, y), R, values = problem, rng.normal(size=(3, 4)), rng.normal(size=3)
    fit = jaxols.fit(X, y, cov=cov)
    reference = statsmodels_fit(X[1], y[1], use_t=True, cov_type=cov.replace("classical", "nonrobust"))
    ours, theirs = fit.t_test(R[0], values[0]), reference.t_test((R[0], values[0]))
    expected = [theirs.effect, theirs.sd, theirs.tvalue, theirs.pvalue, theirs.df_denom]
    np.testing.assert_allclose([a[1] for a in ours], [np.squeeze(a) for a in expected], rtol=1e-9)
    for q in (1, 2, 3):
        ours, theirs = fit.wald_test(R[:q], values[:q]), reference.f_test((R[:q], values[:q]))
        np.testing.assert_allclose([a[1] for a in ours], [theirs.fvalue, theirs.pvalue, q, theirs.df_denom], rtol=1e-9)
    theirs = reference.get_prediction(sm.add_constant(X[0]), weights=np.full(40, 2.0))
    np.testing.assert_allclose(fit.predict_interval(X[0], 0.9, weights=2)[1], theirs.conf_int(True, 0.1), rtol=1e-9)
    np.testing.assert_allclose(fit.predict_interval(X[0], kind="confidence")[1], theirs.conf_int(), rtol=1e-9)


def test_only_contrasts_that_the_data_determine_are_tested():
    i, x, y, _ = base()
    fit, clean = jaxols.fit(np.c_[x, i % 2, 1 - i % 2], y), jaxols.fit(np.c_[x, i % 2], y)
    np.testing.assert_allclose(fit.t_test([[0, 0, 1, -1], [0, 0, 1, 0]]).pvalue, [clean.pvalue[2], nan])
    np.testing.assert_allclose(fit.wald_test([[0, 1, 0, 0], [0, 0, 1, -1]]).statistic, clean.fstat)
    assert np.isnan(fit.wald_test(np.eye(4)[1:]).pvalue)
    assert np.isnan(jaxols.fit(np.c_[x, i % 2], y, cov=jaxols.Cluster(i // 6)).wald_test(np.eye(3)[1:]).statistic)
    with pytest.raises(ValueError, match="independent rows"):
        fit.wald_test([[0, 1, 0, 0], [0, 2, 0, 0]])
    with pytest.raises(ValueError, match="with the intercept first"):
        fit.t_test([1, 0, 0])


@pytest.mark.usefixtures("x64")
def test_the_p_value_has_gradient_zero_at_t_zero():
    x, y = np.array([-1.0, 0, 1, 0]), np.array([1.0, 0, 1, 2])
    value, gradient = jax.value_and_grad(lambda y: jaxols.fit(x, y).pvalue[1])(y)
    np.testing.assert_array_equal([value, *gradient], [1, 0, 0, 0, 0])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("method", "theirs"), [("bh", "fdr_bh"), ("holm", "holm")])
def test_adjusted_p_values(rng, method, theirs):
    p = rng.uniform(size=(50, 2)).round(2) ** 4
    p[::7, 0] = nan
    for adjust in (jaxols.adjust_pvalues, jax.jit(jaxols.adjust_pvalues, static_argnames=("method", "axis"))):
        everything, by_column = np.asarray(adjust(p, method)), np.asarray(adjust(p, method, axis=0))
        np.testing.assert_array_equal(np.isnan(everything), np.isnan(p))
        np.testing.assert_allclose(everything[p == p], multipletests(p[p == p], method=theirs)[1])
        np.testing.assert_allclose(by_column[:, 1], multipletests(p[:, 1], method=theirs)[1])
    with pytest.raises(ValueError, match="between 0 and 1"):
        jaxols.adjust_pvalues([0.5, 3])


def test_diagnostics_match_statsmodels(problem):
    X, y = problem
    ours, reference = jaxols.diagnose(jaxols.fit(X, y), X, y), statsmodels_fit(X[1], y[1])
    A, used = reference.model.exog, y[1] == y[1]
    theirs = sm.OLS(y[1, used], A).fit().get_influence()
    per_row = {
        "leverage": theirs.hat_matrix_diag,
        "standardized_residuals": theirs.resid_studentized_internal,
        "studentized_residuals": theirs.resid_studentized_external,
        "cooks_distance": theirs.cooks_distance[0],
        "loo_residuals": theirs.resid_press,
    }
    for name, expected in per_row.items():
        np.testing.assert_allclose(getattr(ours, name)[1, used], expected, rtol=1e-9, err_msg=name)
        assert np.isnan(getattr(ours, name)[1, ~used]).all()
    np.testing.assert_allclose(ours.loo_loss[1], theirs.ess_press)
    np.testing.assert_allclose(ours.vif[1], [variance_inflation_factor(A, j) for j in (1, 2, 3)])
    np.testing.assert_allclose(ours.durbin_watson[1], durbin_watson(reference.resid))
    np.testing.assert_allclose([a[1] for a in ours.breusch_pagan], [*het_breuschpagan(reference.resid, A)[:2], 3])


def test_weighted_diagnostics_are_those_of_the_whitened_fit(rng, problem):
    X, y, weights = problem[0][0], problem[1][0], rng.uniform(0.1, 3, 40)
    ours, root = jaxols.diagnose(jaxols.fit(X, y, weights=weights), X, y, weights=weights), np.sqrt(weights)
    theirs = sm.OLS(root * y, root[:, None] * sm.add_constant(X)).fit().get_influence()
    np.testing.assert_allclose(ours.cooks_distance, theirs.cooks_distance[0])
    np.testing.assert_allclose(ours.studentized_residuals, theirs.resid_studentized_external)
    np.testing.assert_allclose(ours.loo_residuals * root, theirs.resid_press)


def test_fama_macbeth_leaves_a_period_out_only_where_it_must():
    i, x, y, _ = base(18)
    dummy = (i % 2 == 1) & (i >= 6)
    result = jaxols.fama_macbeth(np.c_[x, dummy].reshape(3, 6, 2), (y + dummy / 2).reshape(3, 6))
    np.testing.assert_allclose(result.periods.coef[0], [0.994554, 1.586634, nan], atol=1e-6)
    np.testing.assert_allclose(result.coef, [1.001270, 1.439413, 0.528860], atol=1e-6)
    np.testing.assert_allclose(result.stderr, [0.003851, 0.125013, 0.005834], atol=1e-6)
    assert list(result.nperiods) == [3, 3, 2]


@pytest.mark.usefixtures("x64")
def test_fama_macbeth_with_an_unbalanced_panel_and_lags(rng):
    X, y = rng.normal(size=(30, 20, 1)), np.where(rng.random((30, 20)) < 0.3, nan, rng.normal(size=(30, 20)))
    slopes = [statsmodels_fit(X[t], y[t]).params[1] for t in range(30)]
    mean = sm.OLS(slopes, np.ones(30)).fit(cov_type="HAC", cov_kwds={"maxlags": 3, "use_correction": True}, use_t=True)
    for result in (
        jaxols.fama_macbeth(X, y, lags=3),
        jax.jit(lambda X: jaxols.fama_macbeth(X, y, lags=3))(jnp.array(X)),
    ):
        np.testing.assert_allclose(
            [result.coef[1:], result.stderr[1:], result.pvalue[1:]], [mean.params, mean.bse, mean.pvalues]
        )


def test_summaries(problem):
    _, x, y, _ = base()
    one = jaxols.fit(x, y).summary()
    assert str(one).splitlines()[-1].split() == ["x", "1.5618", "0.09589", "16.29", "1.58e-08", "1.3481", "1.7754"]
    assert "uncentred" in str(jaxols.fit(x, y, intercept=False).summary())
    X, y = problem
    many = jaxols.fit(X, [y[0], nan * y[1]]).summary(["<b>a</b>", "\x1b[2Jb", "é"])
    assert "1 OK, 1 TOO_FEW_ROWS" in str(many)
    assert "\x1b" not in str(many)
    assert "&lt;b&gt;a" in many._repr_html_()
    assert "<b>" not in many._repr_html_()
