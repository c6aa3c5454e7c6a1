import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from typer.testing import CliRunner

from jaxols import HAC, Cluster, DriscollKraay, Status, fit, fit_groups, fit_rolling, ols
from jaxols.cli import app
from tests.reference import assert_derivative

NAN = np.nan
N = 30
STEPS = np.arange(N)
MONTHS = pd.date_range("2019-06", periods=N, freq="MS")
WEEKS = pd.date_range("2020-09-07", periods=N, freq="7D")

REGULAR = {
    "counter": (STEPS, "1"),
    "every fifth year": (1900.0 + 5 * STEPS, "5"),
    "nanoseconds": (1_700_000_000 * 10**9 + 86_400 * 10**9 * STEPS, "86,400,000,000,000"),
    "month starts": (MONTHS, "1 month"),
    "month ends": (pd.date_range("2019-06", periods=N, freq="ME"), "1 month"),
    "last trading days": (pd.date_range("2019-06", periods=N, freq="BME"), "1 month"),
    "around month ends": (MONTHS + pd.to_timedelta(np.resize([2, -4], N), "D"), "1 month"),
    "years as text": ((1990 + STEPS).astype(str), "1"),
    "zoned": (MONTHS.tz_localize("Europe/Berlin"), "1 month"),
    "text": (MONTHS.strftime("%Y-%m"), "1 month"),
    "text with an offset": (MONTHS.strftime("%Y-%m-%dT00:00+01:00"), "1 month"),
    "quarters of 13 weeks": (pd.date_range("2018-12-29", periods=N, freq="91D"), "1 quarter"),
    "quarters as text": (pd.period_range("2019Q3", periods=N, freq="Q").astype(str), "1 quarter"),
    "years": (pd.date_range("1990", periods=N, freq="YE"), "1 year"),
    "weeks": (WEEKS, "1 week"),
    "yyyymm": (MONTHS.year * 100 + MONTHS.month, "1 month"),
    "yyyyq": (10 * (2019 + STEPS // 4) + STEPS % 4 + 1, "1 quarter"),
    "yyyyww": (np.r_[202340:202353, 202401:202418], "1 week"),
    "yyyyww with a week 53": (np.array(WEEKS.strftime("%G%V"), int), "1 week"),
    "yyyymmdd of month ends": (np.array((MONTHS - pd.Timedelta(days=1)).strftime("%Y%m%d"), int), "1 month"),
}
AS_THEY_OCCUR = {
    "trading days": pd.bdate_range("2023-12-11", periods=N),
    "yyyymmdd": np.array(pd.bdate_range("2023-12-11", periods=N).strftime("%Y%m%d"), int),
    "yyyymmddhh": np.array(pd.date_range("2023-12-31", periods=N, freq="h").strftime("%Y%m%d%H"), int),
    "hours as clocks go back": pd.date_range("2023-10-29", periods=N, freq="h", tz="Europe/Berlin"),
    "twice a month": pd.date_range("2023", periods=N, freq="SMS"),
    "irregular": STEPS**2,
    "fractions": STEPS / 7,
}


@pytest.fixture
def panel(rng):
    """Five firms in shuffled rows, with gaps."""
    frame = pd.DataFrame({"firm": np.repeat(list("abcde"), N), "i": np.tile(STEPS, 5)})
    frame = frame.assign(x=rng.normal(size=5 * N), w=rng.uniform(1, 2, 5 * N), year=1990 + frame.i)
    frame = frame.assign(
        y=frame.x + np.sin(frame.i) + rng.normal(size=5 * N), sector=(frame.i + frame.index // N) // 9 % 2
    )
    frame = frame[~frame.i.isin([11, 12]) & (rng.random(5 * N) > 0.08)]
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


def earlier(frame, name, k=1):
    values = frame.set_index(["firm", "i"])[name]
    return values.reindex(pd.MultiIndex.from_arrays([frame.firm, frame.i - k])).to_numpy()


def assert_equals(found, expected):
    assert found.nobs == expected.nobs
    assert_allclose([found.coef, found.stderr], [expected.params, expected.bse], rtol=1e-8)


def serial_errors(rows, lags, across_firms=False, fade=1):
    """Bartlett's weight for every pair of rows."""
    rows = rows.assign(w=rows.w * fade).dropna(subset="y")
    X, w, i, firm = np.c_[np.ones(len(rows)), rows.x], *(rows[name].to_numpy() for name in ("w", "i", "firm"))
    scores = X * (w * smf.wls("y ~ x", rows, weights=w).fit().resid.to_numpy())[:, None]
    kernel = (1 - abs(i[:, None] - i) / (lags + 1)).clip(0) * (across_firms | (firm[:, None] == firm))
    bread = np.linalg.inv(X.T * w @ X)
    return np.diag(bread @ scores.T @ kernel @ scores @ bread) ** 0.5


@pytest.mark.parametrize("name", REGULAR)
def test_a_skipped_period_is_a_gap(panel, name):
    times, period = REGULAR[name]
    panel = panel.assign(t=times[panel.i.to_numpy()], before=earlier(panel, "x"))
    results = ols("y ~ lag(x)", panel, entity="firm", time="t")
    assert_equals(results.fit, smf.ols("y ~ before", panel).fit())
    lost = panel.before.isna().sum() - 5
    assert f"The period of t is {period}. Gaps cost {lost} rows." in results.summary().notes
    alone = ols("y ~ lag(x)", panel, by="firm", time="t").fit[2]  # which has the week 53
    assert_equals(alone, smf.ols("y ~ before", panel[panel.firm == "c"]).fit())
    for cov in (HAC(3), DriscollKraay(3)):
        found = ols("y ~ x", panel, entity="firm", time="t", weights="w", cov=cov).fit
        assert_allclose(found.stderr, serial_errors(panel, 3, isinstance(cov, DriscollKraay)))
    windows = ols("y ~ x", panel, entity="firm", time="t", window="6i").fit
    assert_array_equal(windows.nobs, [panel.i.between(i - 5, i).sum() for i in np.sort(panel.i)])


@pytest.mark.parametrize("name", AS_THEY_OCCUR)
def test_other_times_count_as_they_occur(panel, name):
    panel = panel.assign(t=AS_THEY_OCCUR[name][panel.i.to_numpy()])
    panel["before"] = panel.sort_values("i").groupby("firm").x.shift(2)
    results = ols("y ~ lag(x, 2)", panel, entity="firm", time="t")
    assert_equals(results.fit, smf.ols("y ~ before", panel).fit())
    assert "The period of t is each time as it occurs. Gaps cost 0 rows." in results.summary().notes
    own = panel.assign(i=panel.groupby("firm").i.rank())
    assert_allclose(
        ols("y ~ x", panel, entity="firm", time="t", weights="w", cov=HAC(2)).fit.stderr, serial_errors(own, 2)
    )
    assert ols("y ~ x", panel, by="firm", time="t", window="5i").fit.nobs[4:20].tolist() == [5] * 16


def test_the_period_is_that_of_the_table_or_of_each_group(panel):
    panel = panel[(panel.firm != "a") | (panel.i % 2 == 0)]
    alone, together = (ols("y ~ lag(x)", panel, by="firm", time="year", entity=name) for name in (None, "firm"))
    own = panel[panel.firm == "a"]
    assert_equals(alone.fit[0], smf.ols("y ~ before", own.assign(before=earlier(own, "x", 2))).fit())
    assert together.fit.nobs[0] == 0
    assert "it is 1 in 4, 2 in 1" in repr(alone.summary())


def test_a_stray_date_is_passed_over():
    dates = pd.to_datetime([*pd.date_range("2020", periods=8, freq="ME"), "2020-03-15"])
    frame = pd.DataFrame({"t": dates, "x": np.arange(9.0) ** 2, "y": np.r_[NAN, np.arange(7.0) ** 2, 99]})
    assert_allclose(ols("y ~ lag(x)", frame, time="t").augment().fitted, [*frame.y[:8], NAN], atol=1e-9)


@pytest.mark.parametrize(
    ("term", "column"),
    [
        ("lag(x, k=3)", lambda d: earlier(d, "x", 3)),
        ("lead(x)", lambda d: earlier(d, "x", -1)),
        ("lag(x, -2)", lambda d: earlier(d, "x", -2)),
        ("diff(x, 2)", lambda d: d.x - earlier(d, "x", 2)),
        ("lag(diff(log(w)))", lambda d: np.log(earlier(d, "w") / earlier(d, "w", 2))),
        ("I(x * (lag(sky) == 'sun'))", lambda d: d.x * np.sign(earlier(d, "x")).clip(0)),
        ("lag(sky)", lambda d: np.sign(earlier(d, "x")).clip(0)),
        (
            "center(lag(x))",
            lambda d: earlier(d, "x") - d.assign(a=earlier(d, "x")).groupby("sector").a.transform("mean"),
        ),
        ("lag(center(x))", lambda d: earlier(d.assign(a=d.x - d.groupby("sector").x.transform("mean")), "a")),
        ("diff(lead)", lambda d: d.w - earlier(d, "w")),
    ],
)
def test_shifts_act_before_the_groups_are_split(panel, term, column):
    panel = panel.assign(sky=np.where(panel.x > 0, "sun", "rain"), lead=panel.w, expected=column)
    results = ols(f"y ~ {term}", pa.table(panel), by="sector", entity="firm", time="year")
    assert_equals(results.fit[1], smf.ols("y ~ expected", panel[panel.sector == 1]).fit())
    assert_allclose(results.predict(panel[::-1]).fitted[::-1], results.augment()["fitted"])


def test_without_time_shifts_count_rows(panel):
    results = ols("diff(y) ~ lag(x)", panel, entity="firm")
    panel = panel.assign(change=panel.groupby("firm").y.diff(), before=panel.groupby("firm").x.shift())
    assert_equals(results.fit, expected := smf.ols("change ~ before", panel).fit())
    assert_allclose(results.predict(panel).fitted, expected.predict(panel))


def test_predictions_draw_on_the_fitted_rows(panel):
    panel = panel.assign(a=earlier(panel, "y"), b=earlier(panel, "x") - earlier(panel, "x", 2))
    old, new = panel[panel.i < 20], panel[panel.i >= 20]
    results, expected = (
        ols("y ~ lag(y) + lag(diff(x))", old, entity="firm", time="year"),
        smf.ols("y ~ a + b", old).fit(),
    )
    assert_allclose(results.predict(new).fitted, expected.predict(new))
    assert results.predict(new.assign(firm=new.firm + "!").query("i == 20")).fitted.isna().all()
    sparse = pd.DataFrame({"firm": "a", "year": 2011 + 2 * np.arange(300), "x": 1.0, "y": 1.0})
    assert results.predict(sparse).fitted[1:].isna().all()
    assert results.predict(new[:0]).empty
    with pytest.raises(ValueError, match="no column 'year'"):
        results.predict(new.drop(columns="year"))
    with pytest.raises(ValueError, match="repeats"):
        results.predict(pd.concat([new, new]))
    with pytest.raises(TypeError, match="Write them alike"):
        results.predict(new.assign(year=pd.Categorical(new.year.astype(str) + "-01")))


def test_serial_errors_as_in_statsmodels(data):
    table = pd.read_csv(data / "petersen.csv").query("firm <= 40")
    model, shuffled = smf.ols("y ~ x", table), table.sample(frac=1, random_state=0)
    for cov, name, labels in (
        (HAC(2), "hac-panel", {"groups": table.firm.to_numpy()}),
        (DriscollKraay(2), "hac-groupsum", {"time": table.year.to_numpy() - 1}),
    ):
        expected = model.fit(cov_type=name, cov_kwds={"maxlags": 2, "use_correction": False, **labels})
        found = ols("y ~ x", shuffled, entity="firm", time="year", cov=cov).fit
        assert_allclose(found.cov, expected.cov_params())
    assert_allclose(ols("y ~ x", shuffled, time="year", cov=cov).fit.pvalue, 2 * stats.t.sf(abs(expected.tvalues), 9))
    assert np.isnan(ols("y ~ x", table, by="year", time="year", cov=cov).fit.stderr).all()


@pytest.mark.parametrize("cov", [HAC(0), HAC(3), HAC(100), DriscollKraay(0), DriscollKraay(3), DriscollKraay(100)])
def test_serial_errors_in_groups_that_firms_leave_and_rejoin(panel, cov):
    panel.loc[::9, "y"] = NAN
    found = ols("y ~ x", panel, by="sector", entity="firm", time="year", weights="w", cov=cov).fit
    for sector, rows in panel.groupby("sector"):
        assert_allclose(found.stderr[sector], serial_errors(rows, cov.lags, isinstance(cov, DriscollKraay)))


@pytest.mark.parametrize(("by", "cov"), [("firm", HAC(3)), ("sector", HAC(3)), ("sector", DriscollKraay(3))])
@pytest.mark.parametrize("halflife", [None, "4i"])
def test_serial_errors_in_windows(panel, by, cov, halflife):
    options = {"entity": "firm", "time": "year", "weights": "w", "window": "10i", "halflife": halflife}
    found, panel = ols("y ~ x", panel, by=by, cov=cov, **options).fit, panel.sort_values([by, "i"])
    for place in (15, 70, -1):
        row = panel.iloc[place]
        rows = panel[(panel[by] == row[by]) & panel.i.between(row.i - 9, row.i)]
        fade = 0.5 ** ((row.i - rows.i) / 4) if halflife else 1
        assert_allclose(found.stderr[place], serial_errors(rows, 3, isinstance(cov, DriscollKraay), fade))


@pytest.mark.parametrize(
    ("name", "window", "periods"),
    [
        *[
            (name, "6mo", 6)
            for name in ("month ends", "last trading days", "zoned", "yyyymm", "yyyymmdd of month ends")
        ],
        ("month starts", "1y2mo", 14),
        ("quarters of 13 weeks", "5q", 5),
        ("yyyyq", "2y", 8),
        ("every fifth year", "20y", 4),
    ],
)
def test_windows_of_months_hold_whole_periods(panel, name, window, periods):
    panel = panel.assign(t=REGULAR[name][0][panel.i.to_numpy()]).sort_values(["firm", "i"])
    expected = [
        ((panel.firm == a) & panel.i.between(i - periods + 1, i)).sum()
        for a, i in zip(panel.firm, panel.i, strict=True)
    ]
    assert_array_equal(ols("y ~ x", panel, by="firm", time="t", window=window).fit.nobs, expected)
    own = panel[panel.firm == "a"]
    assert_array_equal(fit_rolling(own.x, own.y, window, times=own.t).nobs, expected[: len(own)])
    faded = (ols("y ~ x", own, time="t", halflife=span).fit.coef for span in (window, f"{periods}i"))
    assert_allclose(*faded)


OLD_PANDAS = pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 cannot read the zones of dateutil 4")


@pytest.mark.parametrize(
    "zone", [None, "America/New_York", pytest.param("dateutil/America/New_York", marks=OLD_PANDAS)]
)
@pytest.mark.parametrize(("window", "offset"), [("1mo", {"months": 1}), ("1y", {"years": 1}), ("10d", {"days": 10})])
def test_windows_on_days_follow_the_local_calendar(rng, zone, window, offset):
    days = pd.date_range("2023-01-01", "2024-04-10", tz=zone)
    frame = pd.DataFrame({"t": days, "x": rng.normal(size=len(days)), "y": rng.normal(size=len(days))})
    expected = [((days > day - pd.DateOffset(**offset)) & (days <= day)).sum() for day in days]
    codes = frame.assign(t=np.array(days.strftime("%Y%m%d"), int))
    for table in (frame[::-1], pa.table(frame), codes):
        assert_array_equal(ols("y ~ x", table, time="t", window=window).fit.nobs, expected)
    assert_array_equal(fit_rolling(frame.x, frame.y, window, times=frame.t).nobs, expected)
    assert_allclose(*(ols("y ~ x", table, time="t", halflife="3d").fit.coef for table in (frame, codes)))


@pytest.mark.parametrize("options", [{"window": "5i", "cov": "HC1"}, {"window": "expanding"}, {"halflife": 20}])
def test_rows_of_one_time_share_a_fit_whatever_their_order(panel, options):
    results, other = (ols("y ~ x", rows, by="sector", time="year", **options) for rows in (panel, panel[::-1]))
    assert_allclose(results.tidy().iloc[:, 3:], other.tidy().iloc[:, 3:], rtol=1e-8)
    assert (results.coef.groupby(["sector", "year"]).x.nunique() <= 1).all()
    assert_array_equal(results.verify().ok, results.fit.status == Status.OK)
    coef = results.coef.groupby(["sector", "year"]).first()
    found, keys = results.augment(), pd.MultiIndex.from_frame(panel[["sector", "year"]])
    for name, own in {"fitted": coef.loc[keys], "forecast": coef.groupby("sector").shift().loc[keys]}.items():
        assert_allclose(found[name], own.Intercept.to_numpy() + own.x.to_numpy() * panel.x)


def test_a_number_counts_rows_but_forecasts_from_earlier_times(panel):
    results, ordered = ols("y ~ x", panel, time="year", window=12), panel.sort_values("year", kind="stable")
    assert_equals(results.fit[-2], smf.ols("y ~ x", ordered[-13:-1]).fit())
    expected = smf.ols("y ~ x", ordered[ordered.i < N - 1][-12:]).fit().predict(panel[panel.i == N - 1])
    assert_allclose(results.augment().forecast[expected.index], expected)


@pytest.mark.usefixtures("x64")
def test_ties_in_arrays(rng):
    x, y, times = rng.normal(size=24), rng.normal(size=(2, 24)), np.sort(rng.integers(0, 8, (2, 24)))

    def rolled(y, times):
        found = fit_rolling(x, y, 3, times=times)
        return jnp.stack([found.coef[..., 1], found.fitted, found.forecast], -1)

    def alone(y, times, t):
        return fit(x, np.where((times > t - 3) & (times <= t), y, NAN))

    for own_times in (times, times[0]):
        expected = np.full((2, 24, 3), NAN)
        for (i, j), t in np.ndenumerate(whole := np.broadcast_to(own_times, (2, 24))):
            own, before = alone(y[i], whole[i], t), alone(y[i], whole[i], whole[i][whole[i] < t].max(initial=-9))
            expected[i, j] = own.coef[1], own.predict(x)[j], before.predict(x)[j]
        assert_allclose(rolled(y, own_times), expected)
    assert_allclose(jax.jit(rolled)(y, own_times), expected)
    assert_allclose(rolled(jnp.array(y), jnp.array(own_times)), expected)
    assert_allclose(jax.vmap(rolled)(y, times), rolled(y, times))
    assert_array_equal(fit_rolling(x, y, times=times).nobs[1], np.searchsorted(times[1], times[1], "right"))
    assert_array_equal(fit_rolling(x, y, "3i", times=5 * times).nobs, fit_rolling(x, y, 3, times=times).nobs)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_derivatives_with_ties(rng):
    def total(data):
        found = fit_rolling(*data, 3, times=np.arange(15) // 3, cov="HC0")
        return jnp.nan_to_num(jnp.c_[found.coef, found.stderr, found.fitted, found.forecast]).sum()

    assert_derivative(total, tuple(rng.normal(size=(2, 15))), rng)


def test_fama_macbeth_puts_periods_in_time_order_and_keeps_gaps(panel):
    slopes = pd.Series({i: smf.ols("y ~ x", rows).fit().params.x for i, rows in panel.groupby("i")})
    i, errors, count = slopes.index.to_numpy(), (slopes - slopes.mean()).to_numpy(), len(slopes)
    expected = (errors @ (1 - abs(i[:, None] - i) / 4).clip(0) @ errors / count / (count - 1)) ** 0.5
    for name in ("counter", "month ends", "text", "quarters as text", "yyyymm"):
        results = ols("y ~ x", panel.assign(t=REGULAR[name][0][panel.i.to_numpy()]), by="t")
        assert_allclose(results.fama_macbeth(3).std_error[1], expected)
    labels = MONTHS.strftime("%m/%d/%Y")
    text = pd.Series(labels[panel.i.to_numpy()])
    for t in (text, text.astype("category")):
        results = ols("y ~ x", panel.assign(t=t), by="t")
        assert_allclose(results.fama_macbeth().std_error[1], slopes.sem())
        with pytest.raises(ValueError, match="no order in time"):
            results.fama_macbeth(3)
    declared, ranks = panel.assign(t=pd.Categorical(text, labels)), panel.assign(t=panel.i.rank(method="dense"))
    assert_allclose(*(ols("y ~ x", rows, by="t").fama_macbeth(3).std_error for rows in (declared, ranks)))


def test_under_fama_macbeth_by_is_the_period(panel):
    expected = ols("y ~ before", panel.assign(before=earlier(panel, "x")), by="year").fama_macbeth(2)
    for time in (None, "year"):
        found = ols("y ~ lag(x)", panel, by="year", entity="firm", time=time).fama_macbeth(2)
        assert_allclose(found.iloc[:, 1:], expected.iloc[:, 1:])
    with pytest.raises(ValueError, match="entity="):
        ols("y ~ lag(x)", panel, by="year").fama_macbeth()


def test_a_dataset_has_the_same_calendar(panel):
    own = panel[panel.firm == "a"]
    grid = own.set_index("year")[["x", "y"]].to_xarray()
    assert_equals(ols("y ~ lag(x)", grid, dim="year").fit, smf.ols("y ~ b", own.assign(b=earlier(own, "x"))).fit())
    assert_allclose(ols("y ~ x", grid, dim="year", cov=HAC(3)).fit.stderr, serial_errors(own.assign(w=1.0), 3))
    with pytest.raises(NotImplementedError, match="reindex"):
        ols("y ~ x", grid, dim="year", cov=HAC(3), window=9)
    named = xr.Dataset({"x": ("t", own.x), "y": ("t", own.y)}, {"t": [f"t{i}" for i in range(len(own))]})
    assert_equals(ols("y ~ lag(x)", named, dim="t").fit, smf.ols("y ~ x.shift()", own).fit())


def test_the_command(panel, tmp_path):
    panel.assign(month=REGULAR["yyyymm"][0][panel.i.to_numpy()]).to_csv(source := tmp_path / "panel.csv")
    options = ["--entity", "firm", "--time", "month", "--cov", "DK:2", "--out", str(out := tmp_path / "out.csv")]
    run = CliRunner().invoke(app, ["fit", str(source), "y ~ lag(x)", *options])
    assert "The period of month is 1 month." in run.output
    rows = panel.assign(x=earlier(panel, "x"), w=1.0).dropna()
    assert_allclose(pd.read_csv(out).std_error, serial_errors(rows, 2, True))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ lag(x)", {"time": "year"}, "repeats.*entity="),
        ("y ~ lead(x)", {"time": "year", "by": "year"}, "repeats.*entity="),
        ("y ~ x", {"time": "year", "entity": "sector", "cov": HAC(1)}, "repeats.*entity="),
        ("y ~ x", {"time": "year", "window": 9, "cov": HAC(1)}, "repeats.*entity="),
        ("y ~ diff(x)", {"cov": Cluster("firm")}, "clusters.*entity="),
        ("y ~ lag(x)", {"entity": "holes"}, "has no value"),
        ("y ~ lag(x)", {"entity": "firm", "time": "endless"}, "infinite value"),
        ("y ~ np.cumsum(x)", {"entity": "firm", "time": "year"}, "one entity to another"),
        ("y ~ np.diff(x, prepend=0)", {"entity": "firm", "by": "sector"}, "one entity to another"),
        ("y ~ lag(x, 1.5)", {}, "whole number"),
        ("y ~ diff(firm)", {}, "needs numbers"),
        ("y ~ lead(x)", {"window": 5}, "look ahead"),
        ("y ~ x", {"cov": DriscollKraay(1)}, "time="),
        ("y ~ x", {"time": "firm", "window": 5}, "no order in time"),
        ("y ~ x", {"time": "month", "window": "60m"}, "minutes.*'60mo'"),
        ("y ~ x", {"time": "month", "halflife": "6m"}, "minutes.*'6mo'"),
        ("y ~ x", {"time": "code", "window": "60m"}, "minutes.*'60mo'"),
        ("y ~ x", {"time": "month", "window": "0mo"}, "positive"),
        ("y ~ x", {"time": "i", "window": "6mo"}, "needs dates"),
        ("y ~ x", {"time": "year", "window": "90d"}, "needs dates"),
        ("y ~ x", {"window": "6i"}, "needs time"),
    ],
)
def test_bad_calls(panel, formula, options, message):
    panel["code"] = REGULAR["yyyymm"][0][panel.i.to_numpy()]
    panel["endless"] = panel.year.where(panel.i > 0, np.inf)
    with pytest.raises(ValueError, match=message):
        ols(formula, panel.assign(month=MONTHS[panel.i.to_numpy()], holes=panel.firm.where(panel.i > 0)), **options)


def test_a_pandas_offset_is_no_span(panel):
    with pytest.raises(TypeError, match="'6mo'"):
        ols("y ~ x", panel, time="year", window=pd.DateOffset(months=6))


def test_several_index_levels_are_a_panel(panel):
    indexed = panel.set_index(["firm", "year"])
    with pytest.raises(ValueError, match=r"index levels.*entity="):
        ols("y ~ lag(x)", indexed)
    assert ols("y ~ lag(x)", indexed, entity="firm", time="year").fit.nobs == np.isfinite(earlier(panel, "x")).sum()


def test_a_row_that_is_left_out_needs_no_cluster(panel):
    holes = panel.assign(firm=panel.firm.where(panel.i > 1), y=panel.y.where(panel.i > 0), w=panel.w * (panel.i != 1))
    kept = panel[panel.i > 1]
    expected = smf.wls("y ~ x", kept, weights=kept.w).fit(
        cov_type="cluster", cov_kwds={"groups": kept.firm.factorize()[0]}
    )
    assert_equals(ols("y ~ x", holes, weights="w", cov=Cluster("firm")).fit, expected)
    assert_equals(fit_groups(holes.x, holes.y, 0 * holes.i, weights=holes.w, cov=Cluster(holes.firm))[0], expected)
    with pytest.raises(ValueError, match="missing values"):
        ols("y ~ x", holes, cov=Cluster("firm"))


def test_min_obs_for_groups(panel):
    panel = panel[(panel.firm != "b") | (panel.i < 6)]
    results, every = ols("y ~ x", panel, by="firm", min_obs=10, cov="HC1"), ols("y ~ x", panel, by="firm", cov="HC1")
    assert results.glance().status.tolist() == ["OK", "TOO_FEW_ROWS", "OK", "OK", "OK"]
    assert_array_equal(results.fit.nobs, every.fit.nobs)
    assert results.tidy().iloc[2:4, 2:].isna().all(axis=None)
    assert results.glance().loc[1, ["r2", "sigma", "fstat", "aic"]].isna().all()
    assert_array_equal(results.augment().fitted, every.augment().fitted.where(panel.firm != "b"))
    assert "min_obs" in repr(results.summary())


def test_options_take_integer_labels(panel):
    numbered = panel.rename(columns={"sector": 0, "firm": 1, "year": 2, "w": 3})
    found = ols("y ~ lag(x)", numbered, by=0, entity=1, time=2, weights=3, cov=Cluster(1))
    expected = ols("y ~ lag(x)", panel, by="sector", entity="firm", time="year", weights="w", cov=Cluster("firm"))
    assert_array_equal(found.fit.stderr, expected.fit.stderr)


@pytest.mark.parametrize("frequency", ["ME", "MS", "QE", "YS"])
@pytest.mark.parametrize(("epoch", "tick"), [("1899-12-30", "1D"), ("1970-01-01", "1s"), ("1970-01-01", "1ms")])
def test_months_that_are_written_as_counts_of_days_or_seconds(rng, frequency, epoch, tick):
    steps = np.delete(np.arange(90), np.r_[7, 20:55])
    ticks = (pd.date_range("1991", periods=90, freq=frequency)[steps] - pd.Timestamp(epoch)) // pd.Timedelta(tick)
    frame = pd.DataFrame({"t": ticks, "x": rng.normal(size=len(steps)), "y": rng.normal(size=len(steps))})
    lagged = frame.x.set_axis(steps).reindex(steps - 2).to_numpy()
    expected = smf.ols("y ~ lagged", frame.assign(lagged=lagged)).fit().params
    assert_allclose(ols("y ~ lag(x, 2)", frame, time="t").fit.coef, expected)
    nobs = [((steps > step - 40) & (steps <= step)).sum() for step in steps]
    assert_array_equal(ols("y ~ x", frame, time="t", window="40i").fit.nobs, nobs)


def test_new_rows_at_the_starts_of_months_cannot_follow_a_fit_at_their_ends():
    frame = pd.DataFrame({"t": pd.date_range("2020-01-31", periods=24, freq="ME"), "x": np.arange(24.0) ** 2})
    results = ols("y ~ lag(x)", frame.assign(y=frame.x.shift()), time="t")
    with pytest.raises(ValueError, match="Of 2021-12-31 and 2022-01-01, one is in the fit"):
        results.predict(pd.DataFrame({"t": pd.date_range("2022-01-01", periods=3, freq="MS"), "x": 1.0}))
    last_working_days = pd.DataFrame({"t": pd.to_datetime(["2021-10-29", "2022-01-31"]), "x": 1.0})
    assert_allclose(results.predict(last_working_days).fitted, [20**2, 23**2])
