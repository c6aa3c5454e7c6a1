import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import Moments, Status
from tests.reference import assert_derivative, assert_same_fit, base, errors, faded_fit, hard_batch, statsmodels_fit


def test_pieces_in_any_order_give_the_fit_of_all_rows(rng):
    X, w = rng.normal(size=(300, 2)) + 1e9, rng.uniform(0, 2, 300)
    y = X.sum(1) + rng.normal(size=300)
    y[5] = np.nan
    expected = jaxols.fit(X, y, weights=w)
    for _ in range(5):
        pieces = np.split(rng.permutation(300), np.sort(rng.integers(0, 300, 12)))
        fit = sum(Moments.of(X[rows], y[rows], weights=w[rows]) for rows in [*pieces, pieces[0][:0]]).fit()
        assert_same_fit(fit, expected, rtol=1e-10)
        assert_allclose([fit.loglik, fit.fstat], [expected.loglik, expected.fstat])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_ok_keeps_its_promise_without_the_rows(rng, dtype):
    X, y = hard_batch(rng, 60, 24, 2, dtype)
    fit = sum(Moments.of(X[:, i : i + 4], y[:, i : i + 4]) for i in range(0, 24, 4)).fit()
    assert (fit.status == Status.OK).mean() > 0.4
    for i in np.flatnonzero(fit.status == Status.OK):
        found = errors(fit.coef[i], fit.stderr[i], X[i], y[i])
        assert (np.array(found) <= ((1e-9, 1e-6) if dtype == np.float64 else 1e-3)).all(), (i, found)


def test_bad_data_get_their_status_and_a_decay_of_zero_forgets_them():
    _, x, y, z = base()
    X = np.stack([np.c_[x, z], np.c_[x, x + 1000.1], np.c_[x, np.r_[np.inf, z[1:]]], np.c_[x * np.nan, z]])
    moments = Moments.of(X[:, :5], y[:5]) + Moments.of(X[:, 5:], y[5:])
    assert_array_equal(moments.fit().status, [Status.OK, Status.RANK_DEFICIENT, Status.NON_FINITE, Status.TOO_FEW_ROWS])
    fresh = (moments.decay(0) + Moments.of(X[0], y)).fit()
    assert Moments.of(X[:0], y).fit().coef.shape == (0, 3)
    assert_allclose(fresh.stderr, [statsmodels_fit(X[0], y).bse] * 4)


@pytest.mark.usefixtures("x64")
def test_a_fading_carry_of_scan_and_its_gradient(rng):
    x, y = rng.normal(size=(2, 20, 3))

    def stream(operands):
        x, y, factor = operands
        nothing = Moments.of(x[0, :0], y[0, :0])
        return jax.lax.scan(lambda m, rows: (m.decay(factor) + Moments.of(*rows), None), nothing, (x, y))[0].fit()

    fit = jax.jit(stream)((x, y, 0.9))
    coef, stderr, df = faded_fit(x.ravel(), y.ravel(), np.repeat(0.9 ** np.arange(19, -1, -1), 3))
    assert_allclose([*fit.coef, *fit.stderr, fit.df_resid, fit.nobs], [*coef, *stderr, df, 60])
    assert_derivative(lambda operands: (fit := stream(operands)).coef.sum() + fit.stderr.sum(), (x, y, 0.9), rng)


def test_bad_calls():
    _, x, y, z = base()
    with pytest.raises(ValueError, match=r"1 columns.*cannot be added.*2 columns"):
        Moments.of(x, y) + Moments.of(np.c_[x, z], y)
    with pytest.raises(ValueError, match="between 0 and 1"):
        Moments.of(x, y).decay(1.5)
