"""Nothing is lost on the way in, and nothing changes afterwards."""

import copy
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.stats.outliers_influence import OLSInfluence

import jaxols
from jaxols import Status
from jaxols.frames import grid
from tests.reference import statsmodels_fit

DAY = 86400e9


@pytest.fixture
def xr():
    return pytest.importorskip("xarray")


@pytest.mark.parametrize("span", [60_000, 60 * 10**9])
def test_nanoseconds_are_not_rounded(rng, xr, span):
    since = np.sort(rng.choice(span, 60, replace=False))
    ticks, y, z = 1_700_000_000_000_000_000 + since, since + 10 * rng.normal(size=60), rng.normal(size=60)
    dates, expected = ticks.astype("M8[ns]"), statsmodels_fit(np.c_[since, z], y, cov_type="HC3")
    zoned = pd.Series(dates).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for t, unit in [(ticks, 1), (dates, DAY), (zoned, DAY)]:
        table = pd.DataFrame({"t": t, "z": z, "y": y})
        X, results = table[["t", "z"]], jaxols.ols("y ~ t + z", table, cov="HC3")
        fits = [jaxols.fit(X, y, cov="HC3"), jaxols.fit_rolling(X, y, cov="HC3")[-1], results.fit]
        for fit in fits:
            assert_allclose(fit.stderr[1:], expected.bse[1:] * [unit, 1], 1e-5)
        for residuals in (fits[0].residuals(X, y), y - fits[1].predict(X), results.augment().resid):
            assert_allclose(residuals, expected.resid, atol=1e-3)
    line, dataset = statsmodels_fit(since, y).bse[1] * DAY, xr.Dataset({"y": ("t", y)}, {"t": dates})
    for fit in (jaxols.fit(dates, y), jaxols.fit_line(dates, y), jaxols.ols("y ~ t", dataset, dim="t").fit):
        assert_allclose(fit.stderr[1], line, 1e-5)


@pytest.mark.parametrize("kind", ["M8[ns]", "Int64"])
def test_one_clock_on_another(rng, xr, kind):
    sent = rng.integers(1, 2000, 60).cumsum()
    received, origin = sent + rng.integers(0, 20, 60), 1_700_000_000_000_000_000
    expected = statsmodels_fit(sent[1:], received[1:], cov_type="HC3")
    table = pd.DataFrame({"t": origin + sent, "r": origin + received}).astype(kind)
    table.loc[0, "r"] = None
    fits = [jaxols.ols("r ~ t", table, cov="HC3", **more).fit for more in ({}, {"window": "expanding"})]
    fits[1] = fits[1][-1]
    fits.append(jaxols.ols("r ~ t", pytest.importorskip("dask.dataframe").from_pandas(table, 3), cov="HC3").fit)
    if kind == "M8[ns]":
        fits += [jaxols.fit(table.t, table.r, cov="HC3"), jaxols.fit_line(table.t, table[["r"]], cov="HC3")[0]]
        fits.append(jaxols.fit_groups(table.t, table.r, [0] * 60, cov="HC3")[0])
        fits.append(jaxols.ols("r ~ t", table.to_xarray(), dim="index", cov="HC3").fit)
        assert_allclose(fits[3].residuals(table.t, table.r)[1:] * DAY, expected.resid, atol=1e-6)
        found = jaxols.diagnose(fits[3], table.t, table.r).studentized_residuals[1:]
        assert_allclose(found, OLSInfluence(expected).resid_studentized_external, atol=1e-6)
        assert_allclose(jaxols.Moments.of(table.t, table.r).fit().r2, expected.rsquared, 1e-9)
        assert_allclose(fits[3].t_test([0, 1], 1).statistic, expected.t_test(([0, 1], 1)).tvalue[0, 0], 1e-5)
        assert jaxols.verify(fits[3], table.t, table.r).gradient.shape == (2,)
    for fit in fits:
        assert_allclose([fit.coef[1], fit.stderr[1]], [expected.params[1], expected.bse[1]], 1e-6)


def test_each_column_keeps_the_rounding_of_its_own_type(rng):
    a, b, y = np.float32(rng.normal(size=(3, 60)))
    table = pd.DataFrame({"a": a, "b": b, "c": a + b, "late": 1e9 + np.arange(60), "g": ["u", "v"] * 30, "y": y})
    fits = [jaxols.ols(f"y ~ a + b + c + late{more}", table).fit for more in ("", " + g")]
    for fit in (*fits, jaxols.fit(table.iloc[:, :4], y)):
        assert fit.status == Status.RANK_DEFICIENT
        assert_array_equal(np.isnan(fit.coef[1:5]), [True, True, True, False])


def test_windows_predict_alike_with_and_without_their_matrices(rng):
    x, y = np.float32(1.7e9 + 128 * np.arange(200)), np.float32(np.arange(200) / 10 + rng.normal(size=200))
    expected = statsmodels_fit(x[-50:] - np.float64(x[0]), np.float64(y[-50:])).fittedvalues
    for full in (False, True):
        assert_allclose(jaxols.fit_rolling(x, y, 50, full=full)[-1].predict(x[-50:]), expected, 1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_times_far_apart_and_times_in_tenths(rng, dtype):
    x, is_late = dtype(rng.normal(size=200)), np.arange(200) >= 100
    fit = jaxols.fit_rolling(
        x, dtype(np.where(is_late, 5, 1) * x), halflife=1.0, times=np.arange(200) / 10 + is_late * 3e9
    )
    assert_allclose(fit.coef[[105, 199], 1], 5, 1e-5)
    assert (jaxols.fit_rolling(x, x, 1.0, times=dtype(np.arange(200) / 10)).nobs[9:] == 10).all()


def test_a_dummy_that_has_faded_away_never_gets_an_error_of_zero(rng):
    x, y = (np.arange(2400) < 20) * 1.0, rng.normal(size=2400)
    fit = jaxols.fit_rolling(x, y, halflife=2)[200:]
    assert (fit.status[:1600] == Status.OK).all()
    # It is the mean of the first rows less that of the latest, so its error is sigma times a constant.
    factors = 0.5 ** (np.arange(2400) / 2)
    unit = np.sqrt(sum((own**2).sum() / own.sum() ** 2 for own in (factors[:20], factors)))
    is_ok = fit.status == Status.OK
    assert_allclose((fit.stderr[:, 1] / fit.sigma)[is_ok], unit, 1e-6)


def test_labelled_dimensions_are_paired_by_name(rng, xr):
    x = xr.DataArray(rng.normal(size=(12, 12)), dims=("site", "t"))
    assert_allclose(jaxols.fit_line(x, (2 * x).T).coef[:, 1], 2)
    with pytest.raises(ValueError, match="do not line up"):
        jaxols.fit_line(x, x.rename(t="u").T)


def test_pickles_keep_their_type():
    x = 1.7e9 + np.arange(200)
    fit = jaxols.fit(x, x - 1.7e9, weights=jnp.ones(200))
    moments = jaxols.Moments.of(x, x - 1.7e9, weights=jnp.ones(200))
    for again in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit), pickle.loads(pickle.dumps(moments)).fit()):
        assert isinstance(again.coef, jax.Array)
        assert_allclose(again.predict(x[:2]), [0, 1], atol=1e-9)


def test_results_do_not_follow_later_changes(rng, xr, monkeypatch):
    x, y = rng.normal(size=(2, 40))
    expected, dataset = statsmodels_fit(x, y.copy()), xr.Dataset({"y": ("t", y), "x": ("t", x)})
    fit, small = jaxols.fit(x, y), jaxols.ols("y ~ x", dataset, dim="t")
    diagnostics, cooks = jaxols.diagnose(fit, x, y), OLSInfluence(expected).cooks_distance[0]
    with monkeypatch.context() as patch:
        patch.setattr(grid, "_COPIED_BYTES", 0)
        large = jaxols.ols("y ~ x", dataset, dim="t")
        assert_allclose(large.augment().resid, expected.resid)
        y += 100
        with pytest.raises(ValueError, match="changed since the fit"):
            large.augment()
    assert_allclose(diagnostics.cooks_distance, cooks)
    assert_allclose(small.augment().resid, expected.resid)
    with pytest.raises(ValueError, match="read-only"):
        fit.coef[0] *= 100


@pytest.mark.kernels
def test_what_a_grids_cells_share_is_not_copied(rng, xr):
    shared = {f"s{j}": ("t", rng.normal(size=300)) for j in range(8)} | {"season": ("t", np.resize(list("abc"), 300))}
    own = {name: (("t", "cell"), rng.normal(size=(300, 8000))) for name in ("x", "y")}
    own["x"][1][::3] = np.nan  # so no cell has the first season
    dataset, formula = xr.Dataset(shared | own), f"y ~ {' + '.join(shared)} + x"
    jaxols.ols(formula, dataset.isel(cell=slice(9)), dim="t")
    tracemalloc.start()
    results = jaxols.ols(formula, dataset, dim="t")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < dataset.nbytes / 2
    expected = jaxols.ols(formula, dataset.isel(cell=77).to_dataframe())
    assert results.terms == expected.terms
    assert_allclose([results.fit.coef[77], results.fit.stderr[77]], [expected.fit.coef, expected.fit.stderr])
    assert_allclose(results.augment().fitted[77], expected.augment().fitted)


def test_a_pickle_holds_no_column_that_the_fit_did_not_use(rng, xr):
    table = pd.DataFrame({"x": rng.normal(size=9), "y": rng.normal(size=9), "patient": "Jane Roe", "g": 1})
    for results in (jaxols.ols("y ~ x", table, by="g"), jaxols.ols("y ~ x", table.to_xarray(), dim="index")):
        stored = pickle.dumps(results)
        assert b"Jane Roe" not in stored
        assert_allclose(pickle.loads(stored).augment().resid, statsmodels_fit(table.x, table.y).resid)
