import datetime
import decimal
import json
import subprocess
import sys
import types

import formulaic
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

from jaxols import HAC, Cluster, fit, ols, plot
from tests.reference import base, faded_fit

NAN = np.nan


@pytest.fixture(params=["pandas", "polars", "lazy", "pyarrow"])
def kind(request):
    """Turns a pandas frame into each kind of table."""
    if request.param in ("pandas", "pyarrow"):
        return {"pandas": pd.DataFrame.copy, "pyarrow": lambda df: pa.Table.from_pandas(df, preserve_index=False)}[
            request.param
        ]
    polars = pytest.importorskip("polars")
    return lambda df: polars.from_pandas(df).lazy() if request.param == "lazy" else polars.from_pandas(df)


def as_pandas(table):
    table = table.collect() if hasattr(table, "collect") else table
    return table if isinstance(table, pd.DataFrame) else table.to_pandas()


def close(found, expected):
    assert_allclose(np.asarray(found, float), expected, atol=1e-6)


@pytest.fixture
def small():
    i, x, y, z = base()
    return pd.DataFrame({"i": i, "x": x, "y": y, "z": z, "g": np.array(list("abc"))[i % 3]})


@pytest.fixture
def panel(rng):
    frame = pd.DataFrame({"x": rng.normal(size=120), "w": rng.uniform(1, 2, 120), "firm": rng.choice(list("qpr"), 120)})
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(120), "D")
    frame = frame.assign(y=frame.x + rng.normal(size=120), day=days, block=rng.integers(0, 5, 120))
    return frame.set_axis(rng.integers(0, 50, 120))


def test_gapminder_as_in_r(data, kind):
    table, answers = (
        kind(pd.read_csv(data / "gapminder.csv")),
        json.loads((data / "gapminder.json").read_text())["groups"],
    )
    results = ols("lifeExp ~ year", table, by="country")
    tidy, glance = as_pandas(results.tidy()), as_pandas(results.glance())
    assert list(tidy) == ["country", "term", "estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
    assert glance.country.tolist() == sorted(answers)
    assert set(glance.status) == {"OK"}
    for frame, column, name in [(tidy, "estimate", "coef"), (tidy, "p_value", "pvalue"), (glance, "adj_r2", "adj_r2")]:
        assert_allclose(frame[column], np.ravel([answers[country][name] for country in glance.country]), rtol=1e-9)
    assert results.verify().ok.all()
    assert type(results.augment()) is type(table)


def test_petersen_as_in_r(data):
    table, answers = pd.read_csv(data / "petersen.csv"), json.loads((data / "petersen.json").read_text())
    assert_allclose(ols("y ~ x", table, cov=Cluster("firm", "year")).fit.stderr, answers["stderr"]["cluster_firm_year"])
    means = ols("y ~ x", table, by="year").fama_macbeth()
    assert_allclose([means.estimate, means.std_error], [answers["fama_macbeth"][name] for name in ("coef", "stderr")])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ firm",
        "y ~ 0 + C(block > 1):x",
        "y ~ C(firm, contr.sum)",
        "y ~ poly(x, 2)",
        "y ~ (x + w)**2 - 1",
        "log(w) ~ x + I(x**2)",
        "y ~ x:w + scale(w)",
    ],
)
def test_terms_and_values_are_formulaics(panel, kind, formula):
    y, X = formulaic.model_matrix(formula, panel.astype({"firm": object}).reset_index(drop=True))
    coef = as_pandas(ols(formula, kind(panel)).coef)
    assert list(coef) == list(X)
    assert_allclose(coef.iloc[0], np.linalg.lstsq(X, y)[0].ravel())


def test_a_null_under_center_and_an_unseen_level(small, kind):
    found = ols("y ~ center(x)", kind(small.assign(x=small.x.where(small.i != 2)))).fit
    close([*found.coef, *found.stderr, found.nobs], [0.95, 1.582402, 0.031018, 0.090165, 11])
    new = pd.DataFrame({"g": ["a", "b", "d", None], "x": 0.0})
    close(as_pandas(ols("y ~ g + x", kind(small)).predict(kind(new))).fitted, [0.966924, 0.965550, NAN, NAN])
    assert ols("y ~ I(x > 0)", kind(small.assign(x=small.x.where(small.i != 2)))).fit.nobs == 11


def test_each_group_equals_ols_on_it_alone_and_null_keys_are_a_group(panel, kind):
    panel = panel.assign(firm=panel.firm.where(panel.firm != "p"), late=np.where(panel.block > 2, 1.0, NAN))
    results = ols("y ~ scale(x)", kind(panel), by=["firm", "late"], weights="w")
    coef, fitted = as_pandas(results.coef), as_pandas(results.augment()).fitted
    assert coef.firm.fillna("-").tolist() == list("qqrr--")
    for i, (_, rows) in enumerate(panel.reset_index(drop=True).groupby(["firm", "late"], dropna=False)):
        expected = smf.wls("y ~ I((x - x.mean()) / x.std())", rows, weights=rows.w).fit()
        assert_allclose(coef.iloc[i, 2:].astype(float), expected.params)
        assert_allclose(fitted.iloc[rows.index], expected.fittedvalues)
    new = pd.concat([panel[:9], panel[:1].assign(firm="new")])
    assert_allclose(as_pandas(results.predict(kind(new))).fitted, [*fitted[:9], NAN])


def test_keys_in_long_runs_or_many(rng, kind):
    frame = pd.DataFrame({"k": np.repeat(["b", "a", "b", "c"], 3000), "x": rng.normal(size=12000)})
    glance = as_pandas(ols("x ~ 1", kind(frame), by="k").glance())
    assert (glance.k.tolist(), glance.nobs.tolist()) == (["a", "b", "c"], [3000, 6000, 3000])


def test_a_level_that_a_group_lacks(panel):
    panel = panel[~((panel.block == 0) & (panel.firm == "p")) & ~((panel.block == 1) & (panel.firm == "r"))]
    results = ols("y ~ firm + x", panel, by="block")
    assert results.coef.iloc[:2, 1:].isna().values.tolist() == [[True, True, True, False], [False, False, True, False]]
    for block in (0, 1):
        expected = smf.ols("y ~ firm + x", panel[panel.block == block]).fit()
        assert_allclose(
            [results.fit.coef[block, -1], results.fit.stderr[block, -1]], [expected.params.x, expected.bse.x]
        )
        assert_allclose(results.augment().fitted[panel.block.values == block], expected.fittedvalues)


def test_declared_levels_keep_their_order_and_others_are_sorted(small):
    declared = small.assign(g=pd.Categorical(small.g, ["c", "unused", "a", "b"], ordered=True))
    for table in (declared, pa.Table.from_pandas(declared)):
        assert ols("y ~ g", table).terms == ["Intercept", "g[T.a]", "g[T.b]"]
    by_appearance = pa.table({"y": small.y, "g": pa.array(small.g[::-1]).dictionary_encode()})
    assert ols("y ~ g", by_appearance).terms == ["Intercept", "g[T.b]", "g[T.c]"]


def test_column_types(small, kind):
    frame = small.assign(
        money=[None, *(decimal.Decimal(f"{x:.1f}") for x in small.x[1:])],
        count=pd.array([None, *(10 * small.x[1:]).round()], "Int64"),
        flag=pd.array([None, *(small.x[1:] > 0)], "boolean"),
    )
    slope = smf.ols("y ~ x", small[1:]).fit().params.x
    gap = small.y[1:][small.x > 0].mean() - small.y[1:][small.x <= 0].mean()
    for name, expected in {"money": slope, "count": slope / 10, "flag": gap}.items():
        assert_allclose(as_pandas(ols(f"y ~ {name}", kind(frame)).coef)[name], expected)


def test_dates_count_in_days(small, kind):
    stamps = pd.to_datetime(1700000000 + 60 * small.i, unit="s")
    for t in (stamps.dt.as_unit("ns"), stamps.dt.as_unit("ms").dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")):
        results = ols("y ~ t", kind(small.assign(y=small.y + small.i / 2, t=t)))
        close([results.fit.coef[1] / 24, as_pandas(results.augment()).fitted[0]], [29.370629, 0.999359])
    days = [datetime.date(1970, 1, 1 + i) for i in small.i]
    assert_allclose(ols("y ~ t", kind(small.assign(t=days))).fit.coef, ols("y ~ i", small).fit.coef)


def test_transforms_see_dates_as_dates_and_flags_as_numbers(panel, kind):
    panel = panel.assign(day=panel.day.dt.tz_localize("Asia/Tokyo"), a=panel.w > 1.5, b=panel.block > 1)
    late, count = (panel.day > "2020-03-01") * 1, panel.a * 1 + panel.b
    for term, column in {
        "I(day.dt.month == 2)": panel.day.dt.month == 2,
        "I((day > '2020-03-01') * day)": late * (panel.day - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1),
        "I(a + b)": count,
        "I(~a & (block & 1 == 1))": ~panel.a & (panel.block % 2 == 1),
    }.items():
        assert_allclose(ols(f"y ~ {term}", kind(panel)).fit.coef, np.polyfit(column * 1.0, panel.y, 1)[::-1])


def test_sparse_columns_are_numbers_and_new_rows_must_keep_their_types(small, panel):
    close(ols("y ~ x", small.astype({"x": "Sparse[float]"})).coef.x, 1.561755)
    for new in (panel.assign(day=2024), panel.astype({"block": str})):
        with pytest.raises(TypeError, match="here, but held"):
            ols("y ~ day", panel, by="block").predict(new)
    windows = ols("y ~ x", panel.set_index(["firm", "day"]), by="firm", time="day", window=10)
    assert list(windows.coef.reset_index()) == ["index", "firm", "day", "Intercept", "x"]


def test_several_responses_each_miss_their_own_rows(small):
    results = ols("y + b ~ x", small.assign(b=small.y.where(~small.i.isin([0, 3]))))
    assert results.tidy().response.tolist() == ["y", "y", "b", "b"]
    close(results.tidy().std_error, [0.032163, 0.095893, 0.034805, 0.119380])
    assert list(results.augment())[-4:] == ["fitted_y", "resid_y", "fitted_b", "resid_b"]
    assert "b: 2 rows were left out: 2 with no value of b." in repr(results.summary())


def test_newey_west_follows_time_and_keeps_gaps(small):
    close(ols("y ~ x", small.iloc[5 * small.i % 12], time="i", cov=HAC(2)).fit.stderr, [0.020373, 0.072352])
    close(
        ols("y ~ x", small.assign(y=small.y.where(~small.i.isin([5, 6]))), cov=HAC(2)).fit.stderr, [0.022753, 0.086486]
    )


@pytest.mark.parametrize("window", [10, "30d", "expanding"])
def test_windows_follow_time_in_each_group(panel, kind, window):
    results = ols("y ~ x", kind(panel), by="firm", time="day", window=window, min_obs=4)
    coef, augmented = as_pandas(results.coef), as_pandas(results.augment())
    assert_array_equal(augmented.x, panel.x)
    own = panel[panel.firm == "q"].sort_values("day")
    assert_array_equal(coef.day[coef.firm == "q"], own.day)
    rows = {10: own[-11:-1], "30d": own[:-1][own.day[:-1] > own.day.iloc[-2] - pd.Timedelta(days=30)]}.get(
        window, own[:-1]
    )
    expected = smf.ols("y ~ x", rows).fit()
    assert_allclose(coef[coef.firm == "q"].iloc[-2, 2:].astype(float), expected.params)
    assert_allclose(augmented.forecast[augmented.day == own.day.iloc[-1]], expected.predict(own[-1:]))
    assert_array_equal(results.verify().ok, results.fit.status == 0)


def test_a_half_life_and_a_penalty(panel):
    own, results = panel.sort_values("day"), ols("y ~ x", panel, time="day", halflife=20)
    assert_allclose(results.fit.stderr[-1], faded_fit(own.x, own.y.values, 0.5 ** (np.arange(119, -1, -1) / 20))[1])
    assert results.verify().ok[1:].all()
    assert results.augment().index.equals(panel.index)
    x = panel.x - panel.x.mean()
    assert_allclose(ols("y ~ x", panel, ridge=30).coef.x, x @ panel.y / (x @ x + 30))


def test_names_stay_text(small):
    name, label = "prix à $l'unité$ <b>", "<script>[red]$x^$\x1b[2J"
    frame = small.rename(columns={"x": name}).assign(g=np.where(small.i % 2, label, "0"), fitted=1, term="a")
    results = ols(f"y ~ I(2 * `{name}`) + g", frame, by="term")
    close(ols(f"y ~ `{name}`", frame).coef[name], 1.561755)
    assert "\x1b" not in repr(results.summary())
    assert "<script>" not in results.summary()._repr_html_()
    assert list(results.tidy())[:2] == ["term", "term_ols"]
    assert (results.augment().fitted == 1).all()
    plot.coefficients(results).canvas.draw()


def test_names_are_no_patterns(small, kind):
    assert ols("y ~ `^x.*$`", kind(small.rename(columns={"z": "^x.*$"}))).fit.coef[1] == pytest.approx(
        np.polyfit(small.z, small.y, 1)[0]
    )


def test_pictures_show_the_results(panel):
    grouped, windows = ols("y ~ x", panel, by="firm"), ols("y ~ x", panel, by="firm", time="day", window=10)
    line = plot.fits(grouped).axes[1].lines[1]
    assert_allclose(np.polyfit(*line.get_data(), 1), grouped.fit.coef[1, ::-1])
    assert_allclose(plot.coefficients(grouped).axes[0].lines[0].get_xdata(), np.sort(grouped.coef.x))
    assert_allclose(plot.rolling(windows).axes[2].lines[0].get_ydata(), windows.coef.x[windows.coef.firm == "r"])
    assert_allclose(plot.residuals(grouped).axes[0].lines[0].get_ydata(), grouped.augment().resid)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ Xx", {}, "no column 'Xx'. Did you mean 'x'"),
        ("y ~ log(gg)", {}, "Did you mean 'g'"),
        ("y ~ x", {"by": "G"}, "Did you mean 'g'"),
        ("y ~ x +", {}, "cannot be read"),
        ("y - z ~ x", {}, "acts on terms"),
        ("y ~ x + x^2", {}, "acts on terms"),
        ("x + z", {}, "must have the form"),
        ("g ~ x", {}, "response g is text"),
        ("y ~ wiggle(x)", {}, "context"),
        ("y ~ center(x)", {"window": 5}, "look ahead"),
        ("y ~ lag(x, -1)", {"window": 5}, "look ahead"),
        ("y ~ I(x - x.mean())", {"halflife": 5}, "look ahead"),
        ("y ~ x", {"window": "5d"}, "needs time"),
        ("y ~ stray", {}, "'stray' holds numbers as text, but row 11 has 'oops'"),
        ("y ~ x", {"cov": "HC9"}, "cov must be"),
        ("y ~ x", {"weights": [1] * 12}, "name of a column"),
    ],
)
def test_bad_calls(small, formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ols(formula, small.assign(stray=[*map(str, small.x[:11]), "oops"]), **options)


def test_a_fit_of_a_data_frame_knows_its_columns(panel):
    found = fit(panel[["x", "day"]], panel.y)
    assert_allclose(found.coef, ols("y ~ x + day", panel).fit.coef)
    assert [row[0] for row in found.summary().table[1:]] == ["Intercept", "x", "day"]
    with pytest.raises(ValueError, match="another order"):
        found.predict(panel[["day", "x"]])


def test_a_design_too_large_is_refused():
    with pytest.raises(ValueError, match=r"id has 100,000 levels.*limits are 5,000 columns"):
        ols("y ~ id", pd.DataFrame({"y": 1.0, "id": [f"k{i}" for i in range(100_000)]}))


def test_importing_jaxols_imports_no_table_or_plotting_library():
    libraries = {"pandas", "narwhals", "formulaic", "pyarrow", "matplotlib"}
    code = "import jaxols, sys; jaxols.fit, jaxols.ols, jaxols.plot.fits; print(*sys.modules)"
    assert not libraries & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("options", [{}, {"window": 5}])
def test_editing_a_result_table_does_not_change_the_fit(options):
    _, x, y, _ = base()
    result = ols("y ~ x", pd.DataFrame({"x": x, "y": y}), **options)
    for table in (lambda: result.coef, result.tidy, result.glance, result.augment):
        edited = table()
        before = edited.copy()
        edited.loc[:, edited.select_dtypes(float).columns.difference(["y"])] = 7.0
        pd.testing.assert_frame_equal(table(), before)


def test_results_do_not_follow_the_arrays_behind_a_table(rng, monkeypatch):
    values = rng.normal(size=(40, 2))
    table = pd.DataFrame(values, columns=["x", "y"], copy=False)
    small, expected = ols("y ~ x", table), smf.ols("y ~ x", table.copy()).fit().resid
    monkeypatch.setattr("jaxols.frames.in_memory._COPIED_VALUES", 0)
    large = ols("y ~ x", table)
    assert_allclose(large.augment().resid, expected)
    values[:] = rng.normal(size=(40, 2))
    assert_allclose(small.augment().resid, expected)
    with pytest.raises(ValueError, match="changed since the fit"):
        large.augment()


@pytest.mark.parametrize("module", ["dask.dataframe", "xarray"])
def test_a_library_that_another_thread_is_still_importing(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
    assert_allclose(ols("y ~ x", pd.DataFrame({"x": [0, 1, 2], "y": [1, 3, 5]})).fit.coef, [1, 2])
