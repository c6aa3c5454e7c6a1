import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxols
from jaxols import Status
from tests.reference import errors, hard_batch, statsmodels_fit

PATH = np.array([1e-5, 1e-3, 1.0, 1e3, 1e14])


@pytest.mark.parametrize(("n", "p", "intercept"), [(30, 3, True), (6, 10, True), (30, 3, False)])
@pytest.mark.slow
def test_a_path_of_penalties_against_mpmath(rng, n, p, intercept):
    X, y, weights = rng.normal(size=(2, n, p)) + 1e3 * intercept, rng.normal(size=(2, n)), rng.uniform(1, 2, n)
    X[1, :, 0] = 2 * X[1, :, 1]
    fit = jaxols.fit(X, y, weights=weights, intercept=intercept, ridge=PATH[:, None])
    assert isinstance(fit.coef, np.ndarray)
    assert (fit.status == Status.OK).all()
    for j, i in np.ndindex(5, 2):
        found = errors(fit.coef[j, i], fit.stderr[j, i], X[i], y[i], weights, intercept, PATH[j])
        assert (np.array(found) <= (1e-9, 1e-6)).all(), (j, i, found)
    assert jaxols.verify(fit, X, y, weights=weights, ridge=PATH[:, None]).ok.all()
    assert not jaxols.verify(fit[2], X, y, weights=weights, ridge=2.0).ok.any()


@pytest.mark.parametrize(("dtype", "promise", "share"), [(np.float64, (1e-9, 1e-6), 0.5), (np.float32, 1e-3, 0.4)])
def test_ok_is_a_promise_on_hard_problems(rng, dtype, promise, share):
    X, y = hard_batch(rng, 128, 30, 3, dtype)
    ridge = dtype(np.minimum(X.var(1, float).mean(1) * 10 ** rng.uniform(-16, 2, 128), np.finfo(dtype).max))
    fit = jaxols.fit(X, y, ridge=ridge)
    assert (fit.status == Status.OK).mean() > share
    for i in np.flatnonzero(fit.status == Status.OK):
        found = errors(fit.coef[i], fit.stderr[i], X[i], y[i], ridge=ridge[i])
        assert (np.array(found) <= promise).all(), (i, found)


def test_a_variance_too_small_for_float32_is_not_ok(rng):
    X, y = np.float32(rng.normal(size=(30, 2)) * [1e-12, 1e12]), np.float32(rng.normal(size=30) * 1e-9)
    assert jaxols.fit(X, y, ridge=1e25).status == Status.ILL_CONDITIONED  # the first error is about 5e-46


def test_zero_in_a_path_is_least_squares_and_leave_one_out_is_exact(rng):
    X, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    fit = jaxols.fit(X, y, ridge=[0, 5])
    np.testing.assert_allclose(fit.pvalue[0], statsmodels_fit(X, y).pvalues)
    A = np.c_[np.ones(30), X]
    smoother = np.linalg.solve(A.T @ A + np.diag([0, 5, 5, 5]), A.T)
    np.testing.assert_allclose(fit.df_resid[1], ((np.eye(30) - A @ smoother) ** 2).sum())
    np.testing.assert_allclose(fit.cov[1], fit.sigma[1] ** 2 * smoother @ smoother.T)
    robust = smoother * (y - A @ smoother @ y)
    np.testing.assert_allclose(jaxols.fit(X, y, ridge=[0, 5], cov="HC0").cov[1], robust @ robust.T)
    without = jaxols.fit(X, y, weights=1 - np.eye(30), ridge=5)
    np.testing.assert_allclose(jaxols.diagnose(fit, X, y).loo_residuals[1], without.residuals(X, y).diagonal())


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_derivatives(rng):
    X, y, weights = rng.normal(size=(9, 2)), rng.normal(size=9), rng.uniform(1, 2, 9)

    def fields(X, y, weights, ridge):
        fit = jaxols.fit(X, y, weights=weights, ridge=ridge)
        return fit.coef, fit.stderr, fit.pvalue, fit.r2, jaxols.diagnose(fit, X, y, weights=weights).loo_loss

    check_grads(fields, (X, y, weights, np.array([0.3, 4])), order=1, eps=1e-5, atol=1e-6, rtol=1e-6)


def test_a_traced_penalty_that_is_not_valid_gets_a_status(rng):
    x, y = jnp.float32(rng.normal(size=(2, 9)))
    status = jax.vmap(lambda ridge: jaxols.fit(x, y, ridge=ridge).status)(jnp.array([1, -1, np.nan]))
    assert list(status) == [Status.OK, Status.INVALID_WEIGHTS, Status.NON_FINITE]
