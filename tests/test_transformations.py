"""jit, vmap and derivatives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxols
from jaxols import Status
from tests.reference import base, statsmodels_fit


class Variants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_fit(self):
        _, x, y, _ = base()
        fit = self.variant(jaxols.fit_line)(jnp.float32(x), jnp.float32([y, 2 * y, 3 * y]))
        chex.assert_shape([fit.coef, fit.cov, fit.conf_int(), fit.r2], [(3, 2), (3, 2, 2), (3, 2, 2), (3,)])
        np.testing.assert_allclose(fit.coef, np.outer([1, 2, 3], [1.006740, 1.561755]), rtol=1e-5)


def test_new_values_are_not_traced_again(rng):
    run = jax.jit(chex.assert_max_traces(lambda x, y: jaxols.fit_line(x, y).pvalue, n=1))
    x, y = rng.normal(size=(2, 12))
    chex.assert_trees_all_close(run(x, y), run(2 * x, 3 * y), rtol=1e-4)


def test_host_batches_of_many_sizes_share_their_compilation(rng):
    compiled = []
    jaxols.fit(rng.normal(size=(64, 9, 1)), rng.normal(size=(64, 9)))
    jax.monitoring.register_event_duration_secs_listener(listener := lambda event, *_, **__: compiled.append(event))
    for size in range(33, 53):
        jaxols.fit(rng.normal(size=(size, 9, 1)), rng.normal(size=(size, 9)))
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in compiled if "backend_compile" in event]


@pytest.mark.usefixtures("x64")
def test_nested_vmap(rng):
    X, y = rng.normal(size=(15, 2, 3)), rng.normal(size=(4, 15))
    fit = jax.vmap(jax.vmap(jaxols.fit, (None, 0)), (2, None))(X, y)
    expected = [[statsmodels_fit(X[..., i], y[j]).bse for j in range(4)] for i in range(3)]
    np.testing.assert_allclose(fit.stderr, expected, rtol=1e-12)
    np.testing.assert_allclose(jax.vmap(lambda part: part.pvalue)(fit), fit.pvalue, rtol=1e-12)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("intercept", "shared"), [(True, False), (False, True)])
@pytest.mark.slow
def test_derivatives_match_finite_differences(rng, intercept, shared):
    X, y, weights = rng.normal(3, size=(1 if shared else 2, 9, 2)), rng.normal(size=(2, 9)), rng.uniform(1, 2, (2, 9))
    X[0, 2, 1], y[1, 0] = np.nan, np.nan

    def fields(X, y, weights):
        fit = jaxols.fit(X, y, weights=weights, intercept=intercept)
        names = ("coef", "stderr", "pvalue", "cov", "r2", "adj_r2", "sigma", "fstat", "bic")
        return [*(getattr(fit, name) for name in names), fit.conf_int(), fit.predict(jnp.ones((1, 2)))]

    check_grads(fields, (X, y, weights), order=2 if intercept else 1, eps=1e-5, atol=1e-6, rtol=1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_derivatives_through_one_factor_for_many_responses(rng):
    X, y = rng.normal(3, size=(30, 12)), rng.normal(size=(9, 30))
    with_a_gap = np.where(np.arange(y.size).reshape(y.shape) == 100, np.nan, y)

    @jax.jit
    def fields(X, y, ridge):
        fit = jaxols.fit(X, y, ridge=ridge)
        return fit.coef, fit.stderr, fit.predict(X[:3])

    for responses in (y, with_a_gap):
        check_grads(fields, (X, responses, 0.3), order=2, eps=1e-5, atol=1e-5, rtol=1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_the_hessian_inside_jit_survives_timestamps(rng):
    x, y = np.arange(6.0) ** 2, rng.normal(size=6)

    def plain(x):
        return jnp.cov(x, y)[0, 1] / jnp.var(x, ddof=1)

    hessian = jax.jit(jax.hessian(lambda x: jaxols.fit_line(x, y).coef[1]))(x + 1e12)
    np.testing.assert_allclose(hessian, jax.hessian(plain)(x), atol=1e-13)


@pytest.mark.usefixtures("x64")
def test_failed_fits_put_no_nan_into_gradients():
    _, x, y, _ = base(4)
    X = np.array([x, 0 * x, np.nan * x, [1, np.inf, 2, 3], [1, 2, np.nan, np.nan]])
    by_x, by_y = jax.grad(lambda X, y: jaxols.fit_line(X, y).coef[0, 1], (0, 1))(X, y)
    np.testing.assert_allclose(by_y, [-0.862069, 0.344828, -0.344828, 0.862069], atol=1e-6)
    np.testing.assert_allclose(by_x, [[1.115488, -0.519471, 0.821195, -1.417212], *[[0] * 4] * 4], atol=1e-6)

    def masked(y, X):
        fit = jaxols.fit_line(X, y)
        per_term = fit.coef**2 + fit.tvalue**2 + fit.pvalue + fit.conf_int().prod(-1) + fit.cov.sum(-1) ** 2
        per_fit = per_term.sum(-1) + (fit.residuals(X, y) ** 2).sum(-1) + fit.adj_r2**2 + fit.aic**2 + fit.fstat**2
        return jnp.where((fit.status == Status.OK) & (fit.df_resid > 0), per_fit + fit.sigma**2, 0).sum()

    np.testing.assert_allclose(jax.grad(masked)(y, X), jax.grad(masked)(y, np.tile(x, (5, 1))) / 5, rtol=1e-10)


@pytest.mark.usefixtures("x64")
def test_the_derivative_at_a_zero_weight_is_one_sided():
    _, x, y, _ = base(5)
    by_y, by_w = jax.grad(lambda y, w: jaxols.fit_line(x, y, weights=w).coef[1], (0, 1))(y, np.array([1, 1, 0, 1, 1.0]))
    np.testing.assert_allclose(by_y, [-1.090047, 0.236967, 0, 0.805687, 0.047393], atol=1e-6)
    np.testing.assert_allclose(by_w, [0.056052, 0.002134, -0.109578, -0.063959, 0.005773], atol=1e-6)


def test_float32_gradient_with_integer_x():
    years, y = 2010 + jnp.arange(12), jnp.float32(base()[2])
    centred = np.arange(12) - 5.5
    np.testing.assert_allclose(jax.grad(lambda y: jaxols.fit_line(years, y).coef[1])(y), centred / 143, rtol=1e-5)


@pytest.mark.usefixtures("x64")
def test_the_gradient_does_not_copy_a_shared_design():
    X, y = jax.ShapeDtypeStruct((500, 40), np.float64), jax.ShapeDtypeStruct((3000, 500), np.float64)
    text = jax.jit(jax.grad(lambda X, y: jaxols.fit(X, y).coef.sum(), (0, 1))).lower(X, y).as_text()
    assert "3000x500xf64" in text
    assert "3000x500x4" not in text
