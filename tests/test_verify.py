import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxols
from tests.reference import errors, hard_problem


def test_loss_and_its_gradient_leave_rows_out_as_fit_does(rng):
    X, y, weights, coef = rng.normal(size=(30, 3)), rng.normal(size=30), rng.uniform(size=30), rng.normal(size=(5, 4))
    A = np.c_[np.ones(30), X][3:]
    residuals = y[3:] - coef @ A.T
    X[0, 1], y[1], X[2, 0], weights[2] = np.nan, np.nan, np.inf, 0
    np.testing.assert_allclose(jaxols.loss(coef, X, y, weights=weights), residuals**2 @ weights[3:])
    np.testing.assert_allclose(jaxols.verify(coef, X, y, weights=weights).gradient, -2 * residuals * weights[3:] @ A)


def test_any_good_solver_passes_and_wrong_coefficients_fail(rng):
    X, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    coef = np.linalg.lstsq(np.c_[np.ones(30), X], y)[0]
    check = jaxols.verify([coef, coef + 1e-7, coef[::-1], coef * np.nan, 0 * coef], X, y)
    assert list(check.ok) == [True, False, False, False, False]
    assert check.digits[0] > 14
    assert 6.5 < check.digits[1] < 7.5


def test_digits_catch_what_a_small_gradient_hides(rng):
    X, y = hard_problem(rng, 30, 3, 1e6)
    A = np.c_[np.ones(30), X]
    coef = np.linalg.solve(A.T @ A, A.T @ y)
    check = jaxols.verify(coef, X, y)
    assert abs(check.gradient).max() < 1e-12 * abs(coef).max()
    assert not check.ok
    np.testing.assert_allclose(check.digits, -np.log10(errors(coef, coef, X, y)[0]), atol=0.1)


def test_a_wrong_slope_cannot_hide_behind_an_offset(rng):
    x, y = 1e9 + rng.normal(size=30), 1e9 + rng.normal(size=30)
    coef = jaxols.fit_line(x, y).coef
    assert list(jaxols.verify([coef, coef + 1e-6 * np.array([-x.mean(), 1])], x, y).ok) == [True, False]


def test_any_minimiser_of_a_collinear_problem_passes(rng):
    X, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    X[:, 2] = X[:, 0] - X[:, 1]
    coef = np.linalg.lstsq(np.c_[np.ones(30), X], y)[0]
    assert list(jaxols.verify(coef + np.array([[0, 0, 0, 0], [0, 1, -1, -1], [0, 1, 0, 0]]), X, y).ok) == [
        True,
        True,
        False,
    ]


@pytest.mark.slow
def test_float32_inside_transformations(rng):
    X, y = jnp.float32(rng.normal(size=(4, 30, 3))), jnp.float32(rng.normal(size=(4, 30)))
    coef = jaxols.fit(X, y).coef
    assert jax.jit(jax.vmap(jaxols.verify))(coef, X, y).ok.all()
    assert not jaxols.verify(coef + 0.01, X, y).ok.any()
    A = np.c_[np.ones(30), X[0]]
    np.testing.assert_allclose(jax.hessian(jaxols.loss)(coef[0], X[0], y[0]), 2 * A.T @ A, atol=1e-4)
    np.testing.assert_allclose(
        jax.jacfwd(lambda c: jaxols.verify(c, X[0], y[0]).gradient)(coef[0]), 2 * A.T @ A, atol=1e-4
    )


def test_a_fit_knows_its_intercept(rng):
    x, y = rng.normal(size=(2, 30))
    fit = jaxols.fit_line(x, y, intercept=False)
    assert jaxols.verify(fit, x, y).ok
    with pytest.raises(ValueError, match="made with intercept=False"):
        jaxols.verify(fit, x, y, intercept=True)
