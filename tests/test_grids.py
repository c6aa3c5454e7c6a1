import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxols import fit, ols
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
