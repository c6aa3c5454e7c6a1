"""Bad data gets a status, and cases that other libraries have got wrong. The answers were computed with 80 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxols
from jaxols import Status
from tests.reference import base

nan = np.nan
i, x, y, z = base()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=6e-7)


def test_each_kind_of_bad_data_gets_its_status_and_disturbs_no_other():
    X, Y, W = np.tile(x, (10, 1)), np.tile(y, (10, 1)), np.ones((10, 12))
    X[1, 4], Y[2, 0], W[3, 5], W[4, 6] = np.inf, -np.inf, np.inf, -1
    Y[5], Y[6, 1:], W[7] = nan, nan, 0
    Y[8, :3], Y[8, 5:] = nan, nan
    X[9, 2], W[9, 2] = np.inf, 0
    fit = jaxols.fit_line(X, Y, weights=W)
    expected = ["OK", *["NON_FINITE"] * 3, "INVALID_WEIGHTS", *["TOO_FEW_ROWS"] * 3, "OK", "OK"]
    assert [Status(status).name for status in fit.status] == expected
    close([fit.coef[0], fit.stderr[0]], [[1.006740, 1.561755], [0.032163, 0.095893]])
    close([fit.coef[8], fit.stderr[8]], [[1.1375, 1.125], [nan, nan]])
    assert list(fit.nobs[5:]) == [0, 1, 0, 2, 11]
    for name in ("coef", "stderr", "pvalue", "cov", "rss", "sigma", "r2", "adj_r2", "fstat", "loglik", "aic", "cond"):
        assert np.isnan(getattr(fit, name)[1:8]).all(), name
    assert np.isnan(fit.predict(x)[1:8]).all()


def test_no_rows_and_no_fits():
    fit = jaxols.fit(np.zeros((3, 0, 2)), np.zeros((3, 0)))
    assert list(fit.status) == [Status.TOO_FEW_ROWS] * 3
    for array in (np.zeros, jnp.zeros):
        assert jaxols.fit(array((0, 5, 2)), array((0, 5))).pvalue.shape == (0, 3)
    assert jax.vmap(jaxols.fit)(jnp.zeros((0, 5, 2)), jnp.zeros((0, 5))).coef.shape == (0, 3)


def test_an_intercept_alone_in_every_stage():
    fit = jaxols.fit(np.zeros((12, 0)), [y, np.r_[np.inf, y[1:]], 1e200 * y])
    assert list(fit.status) == [Status.OK, Status.NON_FINITE, Status.OK]
    np.testing.assert_allclose(fit.stderr[[0, 2], 0], np.array([1, 1e200]) * y.std(ddof=1) / 12**0.5)


def test_zero_columns_do_not_count_toward_too_few_rows():
    fit = jaxols.fit(np.array([[[0, 1.0], [0, 2]], [[3, 1], [5, 2]]]), [1.0, 3.0])
    close(fit.coef, [[-1, nan, 2], [nan] * 3])
    assert list(fit.status) == [Status.RANK_DEFICIENT, Status.TOO_FEW_ROWS]


def test_collinear_columns():
    copy = x + 1000.1
    designs = [[x, i % 2 == 0, i % 2], [x, z, copy], [copy, z, x], [x, z, 0 * x], [x, z, 0 * x + 0.7], [x, z, 2 * x]]
    X = np.array(designs, float).mT
    fit = jaxols.fit(X, y)
    assert (fit.status == Status.RANK_DEFICIENT).all()
    assert list(fit.rank) == [3] * 6
    assert list(fit.df_resid) == [9] * 6
    close([fit.coef[0], fit.stderr[0]], [[nan, 1.573976, nan, nan], [nan, 0.102162, nan, nan]])
    close(fit.coef[1:, 2], 0.059735)
    close(fit.stderr[1:, 2], 0.050040)
    close(
        fit.coef[1:, [0, 1, 3]],
        [[nan] * 3, [nan] * 3, [1.010672, 1.656133, nan], [nan, 1.656133, nan], [1.010672, nan, nan]],
    )
    close(fit.predict(X)[1:], np.tile(jaxols.fit(np.c_[x, z], y).predict(np.c_[x, z]), (5, 1)))
    assert jaxols.verify(fit, X, y).ok.all()


@pytest.mark.parametrize(("dtype", "n"), [(np.float64, 40), (np.float64, 251), (np.float32, 251)])
def test_exact_collinearity_is_never_missed(rng, dtype, n):
    dummy = (rng.random((2048, n)) < rng.uniform(0.2, 0.5, (2048, 1))) * rng.integers(1, 99, (2048, 1))
    X = np.stack([dummy, 7 - rng.integers(1, 30, (2048, 1)) * dummy], -1).astype(dtype)
    assert (jaxols.fit(X, rng.normal(size=n).astype(dtype)).status == Status.RANK_DEFICIENT).all()


def test_collinear_up_to_the_rounding_of_float32_inputs():
    fit = jaxols.fit(np.c_[x, z, x + 100.1].astype(np.float32), y)
    assert fit.coef.dtype == np.float64
    close(fit.coef, [nan, nan, 0.059735, nan])


@pytest.mark.parametrize("kind", ["int64", "float64", "datetime64[s]"])
def test_timestamps(kind):
    t = (1_700_000_000 + 60 * i).astype(kind)
    fit, per_hour = jaxols.fit_line(t, y + i / 2), 1 / 24 if kind.startswith("date") else 3600
    close([fit.coef[1] * per_hour, fit.stderr[1] * per_hour], [29.370629, 2.903381])
    close(fit.predict(t)[[0, 11]], [0.999359, 6.383974])


def test_columns_of_very_different_size():
    fit, units = jaxols.fit(np.c_[1e-10 * x, 1e10 * z], y), np.array([1, 1e-10, 1e10])
    close([fit.coef * units, fit.stderr * units], [[1.010672, 1.656133, 0.059735], [0.031673, 0.122764, 0.050040]])


def test_float32_years_and_many_rows():
    fit = jaxols.fit_line(np.float32(2010 + i), np.float32(y))
    np.testing.assert_allclose([fit.coef, fit.stderr], [[22.083275, -0.010490], [97.529543, 0.048390]], rtol=1e-4)
    _, long_x, long_y, long_z = base(924000)
    for array in (np.float32, jnp.float32):
        fit = jaxols.fit(array(np.c_[100 * long_x, long_z]), array(long_y + long_z / 2))
        assert (fit.status, fit.nobs) == (Status.OK, 924000)
        np.testing.assert_allclose(fit.coef, [1, 0.015, 0.5], rtol=1e-5)


def test_zero_weights_do_not_count():
    fit = jaxols.fit_line(x, y, weights=i % 3)
    close([fit.coef, fit.stderr, [fit.nobs, fit.df_resid]], [[1.001012, 1.427746], [0.055862, 0.181242], [8, 6]])


def test_each_response_has_its_own_missing_rows():
    Y = np.tile(y, (4, 1))
    Y[1, [0, 3]], Y[2, 5:9], Y[3] = nan, nan, nan
    fit = jaxols.fit_line(x, Y)
    close(fit.coef, [[1.006740, 1.561755], [1.027576, 1.551515], [1.032219, 1.538770], [nan, nan]])
    close(fit.stderr, [[0.032163, 0.095893], [0.034805, 0.119380], [0.041765, 0.121841], [nan, nan]])
    assert list(fit.df_resid[:3]) == [10, 8, 6]


def test_float32_products_keep_their_digits():
    rows, _, response, _ = base(77)
    u = jnp.tile(jnp.float32(1 + (7 * rows % 11) / 4096), (4096, 1))
    for design in (u, u[0]):
        fit = jaxols.fit_line(design, jnp.tile(jnp.float32(response), (4096, 1)))
        np.testing.assert_allclose(fit.coef, np.tile([-614.15, 614.4], (4096, 1)), rtol=1e-5)


def test_a_million_fits():
    level = np.arange(1_000_003) % 1000 / 1000
    for design in (x, np.tile(x, (len(level), 1))):
        fit = jaxols.fit_line(design, y + level[:, None])
        close(fit.coef[:, 0] - level, 1.006740)
        close(fit.coef[:, 1], 1.561755)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e9), (np.float32, 1e4)])
def test_r2_with_an_offset_whichever_rows_are_missing(rng, dtype, offset):
    x = dtype(rng.normal(size=41))
    y = np.tile(dtype(offset + x + rng.normal(size=41)), (2, 1))
    y[0, :3], y[1, [0, 20, 40]] = nan, nan  # the second lacks every row that the origin is taken from
    expected = [np.corrcoef(x[row == row], row[row == row] - offset)[0, 1] ** 2 for row in y]
    np.testing.assert_allclose(jaxols.fit(x, y).r2, expected, rtol=1e-9 if dtype == np.float64 else 1e-4)


def test_r2_without_an_intercept_and_with_constant_y():
    close(jaxols.fit_line(x, y).r2, 0.963669)
    through_zero, flat = jaxols.fit_line(x, y, intercept=False), jaxols.fit_line(x, np.full(12, 0.7))
    close([through_zero.coef[0], through_zero.r2], [1.188889, 0.136249])
    np.testing.assert_array_equal([*flat.coef, flat.r2, flat.status], [0.7, 0, nan, Status.OK])
