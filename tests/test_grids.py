import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxols import HAC, Cluster, fit, ols
from tests.reference import statsmodels_fit

xr = pytest.importorskip("xarray")


def climate(rng, times=None):
    temp = rng.normal(size=(40, 3, 4)) + np.arange(40)[:, None, None] / 10
    temp[rng.random(temp.shape) < 0.1], temp[:, 0, 0] = np.nan, np.nan
    coords = {
        "time": pd.date_range("2000", periods=40, freq="MS") if times is None else times,
        "lat": [5, 6, 7],
        "lon": list("abcd"),
    }
    return xr.Dataset(
        {"temp": (("time", "lat", "lon"), temp), "rain": (("lon", "time"), rng.normal(size=(4, 40)))}, coords
    )


@pytest.mark.parametrize("calendar", [None, "360_day"])
def test_trends_where_cells_miss_different_steps(rng, calendar):
    if calendar:
        pytest.importorskip("cftime")
    times = calendar and xr.date_range("2000", periods=40, freq="MS", calendar=calendar, use_cftime=True)
    ds = climate(rng, times)
    days = (
        360 * 30 + 30 * np.arange(40) if calendar else (ds.time.values - np.datetime64("1970")) / np.timedelta64(1, "D")
    )
    results = ols("temp ~ time", ds, dim="time")
    found, expected = results.to_xarray(), statsmodels_fit(days, ds.temp.values[:, 1, 2])
    assert found.estimate.dims == ("lat", "lon", "term")
    cell = found.sel(lat=6, lon="c")
    assert_allclose([cell.estimate, cell.std_error, cell.p_value], [expected.params, expected.bse, expected.pvalues])
    assert (cell.nobs, cell.status, found.status[0, 0]) == (expected.nobs, "OK", "TOO_FEW_ROWS")
    assert_allclose(results.augment().resid.sel(lat=6, lon="c").dropna("time"), expected.resid)
    assert_allclose(results.predict(ds[["time"]]).fitted.sel(lat=6, lon="c"), expected.params @ [days**0, days])
    assert results.verify().ok.sum() == 11
    summer = ols("temp ~ I(`time.month` == 7)", ds, dim="time").predict(ds[["time"]]).fitted[1, 2, 6]
    assert_allclose(summer, ds.temp[6::12, 1, 2].mean())


def test_arrays_with_other_coordinates_are_refused(rng):
    rain = climate(rng).rain
    with pytest.raises(ValueError, match="differ in the coordinate 'time'"):
        fit(rain[0], rain[1, ::-1])


def test_regressors_broadcast_by_name_and_learn_in_each_cell(rng):
    ds = climate(rng)
    results = ols("temp ~ center(rain)", ds, dim="time")
    rain = ds.rain.values[2]
    expected = statsmodels_fit(rain - rain.mean(), ds.temp.values[:, 1, 2])
    assert_allclose(results.tidy().query("lat == 6 and lon == 'c'").std_error, expected.bse)
    windows = ols("temp ~ rain", ds.isel(time=slice(None, None, -1)), dim="time", window=10, min_obs=5).to_xarray()
    assert_allclose(windows.estimate[1, 2, -1], statsmodels_fit(rain[-10:], ds.temp.values[-10:, 1, 2]).params)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "Pass dim"), ({"dim": "tim"}, "Did you mean 'time'"), ({"dim": "time", "by": "lat"}, "Leave out by")],
)
def test_bad_calls(rng, options, message):
    with pytest.raises(ValueError, match=message):
        ols("temp ~ time", climate(rng), **options)


@pytest.mark.parametrize("options", [{}, {"window": 5}])
def test_editing_a_result_does_not_change_the_fit(rng, options):
    result = ols("temp ~ time", climate(rng), dim="time", **options)
    for dataset, names in [(result.to_xarray, ["estimate", "r2"]), (result.augment, ["fitted"])]:
        edited, before = dataset(), dataset().copy(deep=True)
        for name in names:
            edited[name] *= 3650
        xr.testing.assert_identical(dataset(), before)


MONTHS = pd.date_range("2000", periods=40, freq="MS")
CALENDARS = {
    "dates": lambda: MONTHS,
    "text": lambda: MONTHS.strftime("%Y-%m").to_numpy(str),
    "periods": lambda: MONTHS.to_period("M"),
    "zoned": lambda: MONTHS.tz_localize("Europe/Berlin"),
    "360_day": lambda: xr.date_range("2000", periods=40, freq="ME", calendar="360_day", use_cftime=True),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_every_kind_of_month_has_the_calendar_of_a_table(rng, name):
    pytest.importorskip("cftime")
    steps, whole = np.r_[0:10, 12:40], climate(rng, CALENDARS[name]())
    ds = whole.isel(time=steps[::-1])
    temp, rain, before = whole.temp.values[:, 1, 2], whole.rain.values[2], np.roll(whole.rain.values[2], 1)
    before[[0, 12]] = np.nan
    results = ols("temp ~ lag(rain)", ds, dim="time")
    assert_allclose(results.fit.coef[1, 2], statsmodels_fit(before[steps], temp[steps]).params)
    lost = int(whole.temp[12].count())
    assert f"The period of time is 1 month. Gaps cost {lost} rows." in results.summary().notes
    table = pd.DataFrame({"temp": temp, "rain": rain, "time": MONTHS}).iloc[steps]
    for options in ({"cov": HAC(3)}, {"window": "1y"}, {"halflife": "6i"}):
        found = ols("temp ~ rain", ds, dim="time", **options).fit[1, 2]
        assert_allclose(found.stderr, ols("temp ~ rain", table, time="time", **options).fit.stderr)


@pytest.mark.parametrize("name", ["dates", "zoned", "360_day"])
def test_predictions_draw_on_the_fitted_steps(rng, name):
    pytest.importorskip("cftime")
    ds = climate(rng, CALENDARS[name]())
    results = pickle.loads(pickle.dumps(ols("temp ~ lag(rain)", ds.isel(time=slice(30)), dim="time")))
    intercept, slope = results.fit.coef[1, 2]
    rain = ds.rain.values[2]
    found = results.predict(ds.isel(time=[31, 30, 33, 35, 37])).fitted[1, 2]
    assert_allclose(found, [*(intercept + slope * rain[[30, 29]]), np.nan, np.nan, np.nan])
    step = ds.isel(time=[30] if name == "zoned" else 30)  # xarray takes the zone from a single date
    assert_allclose(results.predict(step).fitted[1, 2], intercept + slope * rain[29])
    with pytest.raises(TypeError, match="Write them alike"):
        results.predict(ds.assign_coords(time=np.arange(40)))
    shared = xr.Dataset({"rain": ("time", [7.0, 8.0])}, {"time": ds.time[30:32]})
    assert_allclose(results.predict(shared).fitted[1, 2], intercept + slope * np.array([rain[29], 7]))


def test_a_coordinate_with_a_zone_follows_its_clock(rng):
    ds = climate(rng, pd.date_range("2023-03-01", periods=40, tz="Europe/Berlin"))
    assert_array_equal(ols("rain ~ time", ds, dim="time", window="10d").fit.nobs[0, 9:], 10)
    march, april = ds.rain.values[0, :31].mean(), ds.rain.values[0, 31:].mean()
    for month in ("`time.month`", "time.dt.month"):
        assert_allclose(ols(f"rain ~ C({month})", ds, dim="time").fit.coef[0], [march, april - march])


def test_steps_that_share_a_time_share_a_window(rng):
    ds = climate(rng, np.arange(40) // 2)
    for window in ("expanding", "99i"):
        results = ols("rain ~ 1", ds, dim="time", window=window)
        assert_array_equal(results.fit.nobs[0], np.arange(40) // 2 * 2 + 2)
        assert results.summary()
    with pytest.raises(NotImplementedError, match="Count periods"):
        ols("rain ~ 1", ds, dim="time", window=6)


def test_lags_need_one_series_with_all_its_times(rng):
    ds = climate(rng)
    with pytest.raises(ValueError, match="several index levels"):
        ols("temp ~ lag(rain)", ds.stack(row=("lon", "time")), dim="row")
    with pytest.raises(ValueError, match="no time in step 3"):
        ols("temp ~ lag(rain)", ds.assign_coords(time=MONTHS.where(np.arange(40) != 3)), dim="time")
    with pytest.raises(ValueError, match="repeats"):
        ols("temp ~ lag(rain)", ds.assign_coords(time=np.arange(40) // 2), dim="time")


def test_a_cluster_is_one_in_any_unicode_form(rng):
    ds, spellings = climate(rng), (["\u00e9", "e\u0301", "a", "b"], ["e", "e", "a", "b"])
    tables = (ds.assign(town=("time", np.resize(labels, 40))) for labels in spellings)
    assert_allclose(*(ols("temp ~ rain", own, dim="time", cov=Cluster("town")).fit.stderr for own in tables))


@pytest.mark.parametrize("chunks", [{"lon": 2}, {"time": 15}])
def test_chunks_keep_the_nanoseconds_of_the_coordinate(rng, chunks):
    pytest.importorskip("dask")
    ds = climate(rng, (1_700_000_000 * 10**9 + 100 * np.arange(40)).astype("M8[ns]"))
    found = ols("rain ~ time", ds.chunk(chunks), dim="time").fit.tvalue[2, 1]
    assert_allclose(found, statsmodels_fit(np.arange(40), ds.rain.values[2]).tvalues[1])
