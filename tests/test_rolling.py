import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import HAC, Status, fit_rolling
from jaxols.backends import selection
from tests.reference import (
    assert_derivative,
    assert_same_fit,
    base,
    errors,
    faded_fit,
    hard_batch,
    messy_rows,
    statsmodels_fit,
)

NAN = np.nan


def close(found, expected):
    assert_allclose(found, expected, atol=1e-6)


def each_window(X, y, inside, min_obs, **options):
    """fit on the rows of each window alone; inside is (windows, rows)."""
    enough = (inside & ~np.isnan(np.c_[X, y]).any(1)).sum(1) >= min_obs
    return jaxols.fit(
        X, np.where(inside & (enough | (inside & np.isinf(y)).any(1))[:, None], y, NAN), **options
    ), enough


def last_rows(n, window):
    age = np.arange(n)[:, None] - np.arange(n)
    return (age >= 0) & (age < window)


@pytest.mark.parametrize("bad", [1e12, 1e200, NAN, np.inf])
def test_what_has_left_leaves_no_trace(bad):
    _, x, y, _ = base(20)
    clean = fit_rolling(x, y, 5)
    x[3] = bad
    fit = fit_rolling(x, y, 5)
    close(
        [fit.coef[8], fit.stderr[8], fit.coef[19]], [(0.985437, 1.635922), (0.049041, 0.169208), (1.017961, 1.449029)]
    )
    assert_array_equal(fit.coef[8:], clean.coef[8:])
    assert (fit.status[4:8] == {NAN: Status.TOO_FEW_ROWS, np.inf: Status.NON_FINITE}.get(bad, Status.OK)).all()


def test_gaps_constant_stretches_and_short_series():
    _, x, y, _ = base()
    gap = fit_rolling(x, np.where(np.arange(12) == 6, NAN, y), 5, min_obs=3)
    close(
        [gap.coef[8], gap.stderr[8], gap.coef[11]], [(0.977941, 1.602941), (0.081885, 0.321181), (1.012379, 1.516990)]
    )
    flat, zero = (fit_rolling(np.r_[x[:4], [value] * 5, x[9:]], y, 5) for value in (0.7, 0))
    close(flat.coef[8:10], [(NAN, NAN), (2.171875, -1.906250)])
    close([zero.coef[8], zero.stderr[8]], [(0.92, NAN), (0.238537, NAN)])
    close([flat.fitted[8], flat.forecast[9], zero.df_resid[8]], [0.92, NAN, 4])
    assert (fit_rolling(x[:4], y[:4], 5).status == Status.TOO_FEW_ROWS).all()
    close(fit_rolling(x[:4], y[:4], 5, min_obs=3).coef, [(NAN, NAN)] * 2 + [(1.030405, 1.682432), (0.9875, 1.534483)])
    assert fit_rolling(x[:0], y[:0], 5).coef.shape == (0, 2)


def test_calendar_windows():
    _, x, y, _ = base(8)
    days = np.array([0, 1, 2, 5, 6, 7, 8, 20])
    dates = days.astype("M8[D]")
    for times, window in [(days, 7), (days / 2, 3.5), (dates, "7d"), (dates.astype("M8[ns]"), np.timedelta64(1, "W"))]:
        fit = fit_rolling(x, y, window, times=times, min_obs=3)
        close(fit.coef[4:6], [(1.009014, 1.549320), (1.023058, 1.449029)])
        assert (fit.status[[0, 1, 7]] == Status.TOO_FEW_ROWS).all()


@pytest.mark.parametrize("kind", ["count", "expanding", "calendar"])
def test_each_window_equals_fit_on_its_rows(kind):
    n, times = 240, np.cumsum(np.random.default_rng(1).integers(0, 4, 240))
    window = {"count": 100, "expanding": None, "calendar": 130}[kind]
    age = times[:, None] - times
    inside = (age >= 0) & (age < 130) if kind == "calendar" else last_rows(n, window or n)
    before = (np.searchsorted(times, times) if kind == "calendar" else np.arange(n)) - 1
    for seed in range(4):
        X, y = map(np.stack, zip(*(messy_rows(np.random.default_rng([seed, i]), n) for i in range(3)), strict=True))
        fit = fit_rolling(X, y, window, min_obs=3, times=times if kind == "calendar" else None)
        for i in range(3):
            expected, enough = each_window(X[i], y[i], inside, 3)
            assert_array_equal(fit.status[i], expected.status)
            assert_same_fit(fit[i][enough], expected[enough], atol=1e-7)
            predictions = expected.predict(X[i])
            assert_allclose(fit.fitted[i], predictions.diagonal(), rtol=1e-9)
            assert_allclose(fit.forecast[i], np.where(before < 0, NAN, predictions[before, np.arange(n)]), rtol=1e-9)


def test_weighted_windows_without_an_intercept(rng):
    X, y, weights = rng.normal(size=(90, 2)), rng.normal(size=90), rng.integers(0, 9, 90) / 3
    fit = fit_rolling(X, y, 12, min_obs=1, weights=weights, intercept=False)[11:]
    expected = each_window(X, y, last_rows(90, 12), 1, weights=weights, intercept=False)[0][11:]
    assert_same_fit(fit, expected, atol=1e-10)
    scaled = X[-12:] * np.sqrt(weights[-12:, None])
    assert_allclose([fit.cond[-1], expected.cond[-1]], np.linalg.cond(scaled / np.linalg.norm(scaled, axis=0)))


def test_no_later_row_changes_a_digit_and_a_shared_design_gives_the_same(rng):
    x, y = rng.normal(size=300), rng.normal(size=(2, 300))
    y[1, :150] = y[0, :150]
    fit = fit_rolling(x, y, 5)
    assert_array_equal(fit_rolling(np.tile(x, (2, 1))[..., None], np.asfortranarray(y), 5).coef, fit.coef)
    one, other = fit_rolling(x, y[0], 5), fit_rolling(x, y[1], 5)
    assert_array_equal(one.coef[:150], other.coef[:150])
    assert_array_equal(one.forecast[:151], other.forecast[:151])
    assert_array_equal(fit_rolling(x[:271], y[0, :271], 60).stderr, fit_rolling(x, y[0], 60).stderr[:271])
    on_device = fit_rolling(jnp.float32(x), y, 5).coef
    assert isinstance(on_device, jax.Array)
    assert_allclose(on_device, fit.coef, atol=1e-4)
    assert_allclose(jax.jit(lambda scale: scale * fit_rolling(x, y, 5).coef)(1.0), fit.coef, atol=1e-4)


@pytest.mark.slow
def test_the_last_of_a_million_drifting_windows_is_as_accurate_as_the_first(rng):
    x = 100 + np.cumsum(rng.normal(1, 1, 10**6))
    y = 2 * x + np.cumsum(rng.normal(size=10**6))
    fit = fit_rolling(x, y, 5)
    assert (fit.status[4:] == Status.OK).all()
    for t in (4, 65534, 65535, 65536, 131070, 10**6 - 1):
        rows = slice(t - 4, t + 1)
        assert max(errors(fit.coef[t], fit.stderr[t], x[rows, None], y[rows])) < 1e-10
    assert_allclose(fit.forecast[5:], fit.coef[4:-1, 0] + fit.coef[4:-1, 1] * x[5:], rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.slow)])
def test_ok_is_a_promise(rng, dtype):
    X, y = hard_batch(rng, 100, 20, 1 if dtype == np.float64 else 3, dtype)
    fit = fit_rolling(X, y, 5 if dtype == np.float64 else 12)
    assert (fit.status[:, -1] == Status.OK).mean() > 0.4
    for i, t in np.argwhere(fit.status == Status.OK)[::7]:
        rows = slice(t + 1 - fit.nobs[i, t], t + 1)
        found = errors(fit.coef[i, t], fit.stderr[i, t], X[i, rows], y[i, rows])
        assert (np.array(found) <= ((1e-9, 1e-6) if dtype == np.float64 else 1e-3)).all(), (i, t, found)


def test_exponential_windows_follow_the_formula_and_cover(rng):
    x = rng.normal(size=(4000, 150))
    y = 1 + 2 * x + rng.normal(size=x.shape)
    x[0, 100:] += 1e7  # which needs the second look
    fit = fit_rolling(x[..., None], y, halflife=10)
    for t in (9, 70, 149):
        coef, stderr, df = faded_fit(x[1, : t + 1], y[1, : t + 1], 0.5 ** (np.arange(t, -1, -1) / 10))
        assert_allclose([*fit.coef[1, t], *fit.stderr[1, t], fit.df_resid[1, t]], [*coef, *stderr, df], rtol=1e-9)
    assert (fit.status[:, 1:] == Status.OK).all()
    assert_allclose(fit.conf_int()[1], fit[1].conf_int())
    low, high = fit[1:, -1].conf_int()[:, 1].T
    assert abs(((low < 2) & (high > 2)).mean() - 0.95) < 0.012


def test_weights_and_a_half_life_on_the_calendar(rng):
    x, y, w, days = *rng.normal(size=(2, 200)), rng.uniform(0, 3, 200), np.cumsum(rng.integers(0, 4, 200))
    fit = fit_rolling(x, y, "90d", halflife="12h" + "9d", times=days.astype("M8[D]"), weights=w, full=True)
    rows = days > days[-1] - 90
    coef, stderr, _ = faded_fit(x[rows], y[rows], 0.5 ** ((days[-1] - days[rows]) / 9.5), w[rows])
    assert_allclose([fit.coef[-1], fit.stderr[-1], np.diag(fit.cov[-1]) ** 0.5], [coef, stderr, stderr], rtol=1e-9)


@pytest.mark.parametrize(("cov", "options"), [("HC3", {}), (HAC(2), {"cov_kwds": {"maxlags": 2}})])
def test_robust_errors(rng, cov, options):
    x, y = rng.normal(size=(2, 2, 40))
    fit = fit_rolling(x[..., None], y, 12, cov=cov, min_obs=6)
    for t in (7, 39):
        rows = slice(max(t - 11, 0), t + 1)
        expected = statsmodels_fit(x[1, rows], y[1, rows], cov_type="HAC" if options else cov, **options)
        assert_allclose(fit.stderr[1, t], expected.bse)
    with pytest.raises(ValueError, match="limit is 20,000"):
        fit_rolling(np.arange(10.0**6), np.zeros(10**6), cov=cov)


def test_many_columns_with_a_penalty_and_no_intercept(rng):
    X, y = rng.normal(size=(60, 12)), rng.normal(size=60)
    fit = fit_rolling(X, y, 20, ridge=2.0, intercept=False)
    assert_same_fit(fit[19:], each_window(X, y, last_rows(60, 20), 20, ridge=2.0, intercept=False)[0][19:])


def test_a_slim_result_holds_no_matrices_and_says_so():
    _, x, y, _ = base()
    fit = fit_rolling(x, y, 5)
    assert max(leaf.size for leaf in jax.tree.leaves(fit)) == fit.coef.size
    assert_allclose(fit[-1].predict(x[-1:]), fit.fitted[-1:])
    assert_allclose(fit.pvalue[-1], statsmodels_fit(x[-5:], y[-5:]).pvalues)
    assert "4 TOO_FEW_ROWS" in repr(fit.summary())
    with pytest.raises(ValueError, match="full=True"):
        _ = fit.cov
    with pytest.raises(ValueError, match="full=True"):
        jaxols.diagnose(fit[-1], x[-5:], y[-5:])


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_transformations(rng):
    x, y, w = *rng.normal(size=(2, 2, 30)), rng.uniform(1, 2, 30)
    y[0, 3], y[1, 0] = NAN, np.inf

    def results(x, y, w, halflife):
        fit = fit_rolling(x, y, 20, min_obs=5, halflife=halflife, weights=w)
        return jnp.nan_to_num(jnp.c_[fit.coef, fit.stderr, fit.r2, fit.forecast]).sum()

    total = jax.vmap(results, (0, 0, None, None))
    assert_derivative(lambda a: total(*a).sum(), (x, y, w, 7.0), rng)


def test_inputs_of_many_lengths_share_what_is_compiled(rng, compilations):
    for n in range(100, 2000, 95):
        fit_rolling(*rng.normal(size=(2, n)), 5)
    assert len(compilations) <= (0 if selection.has_cpu_kernels() else 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "1 or more"),
        ({"window": 2.5}, "whole number"),
        ({"window": 3, "min_obs": 4}, "min_obs is 4"),
        ({"window": 3, "times": [0, 2, 1, 3]}, "sorted, but row 2"),
        ({"window": 3, "times": [0, 1, NAN, 3]}, "missing"),
        ({"window": 3, "times": [0, 1]}, "times has the shape"),
        ({"window": "7d"}, "needs times"),
        ({"window": "1mo", "times": np.arange(4)}, "needs dates"),
        ({"window": 7, "times": np.arange(4).astype("M8[D]")}, "a duration such as"),
        ({"halflife": -1}, "positive"),
        ({"ridge": [1, 2]}, "ridge has the shape"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_rolling([0, 1, 2, 3], [1, 3, 5, 8], **options)
