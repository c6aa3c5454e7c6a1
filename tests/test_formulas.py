"""A formula does what it says, or is refused."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from jaxols import ols
from tests.test_tables import as_pandas, kind  # noqa: F401

CONTEXT = {
    "pd": pd,
    "above": lambda v: v > np.median(v),
    "demeaned": lambda v: v - v.mean(),
    "middle": np.median,
    "before": lambda v: np.r_[np.nan, v[:-1]],
    "smoothed": lambda v: pd.Series(v).ewm(2).mean(),
}


@pytest.fixture
def frame(rng):
    """x, flag, count and t have gaps."""
    n = 60
    frame = pd.DataFrame(rng.normal(size=(n, 4)), columns=["y", "x", "z", "w"]).assign(
        age=rng.integers(20, 70, n),
        dummy=rng.integers(0, 2, n),
        g=rng.choice(list("abc"), n),
        flag=pd.array(rng.random(n) > 0.5, "boolean"),
        count=pd.array(rng.integers(0, 9, n), "Int64"),
        t=pd.Timestamp("2000-01-01") + pd.to_timedelta(rng.integers(0, 9000, n), "D"),
    )
    for start, name in enumerate(["x", "flag", "count", "t"]):
        frame.loc[start + 1 :: 7, name] = None
    return frame


def known(value, source):
    return value.astype(float).where(source.notna())


def positive(column):
    return known(column > 0, column)


def assert_fits(found, y, X):
    expected = sm.OLS(y, sm.add_constant(X.astype(float)), missing="drop").fit()
    assert found.nobs == expected.nobs
    assert_allclose([found.coef, found.stderr], [expected.params, expected.bse], rtol=1e-7)


COLUMNS = {
    "I(lag(x) > 0)": lambda d: positive(d.x.shift()),
    "lag(x > 0)": lambda d: positive(d.x).shift(),
    "C(lag(x) > 0)": lambda d: positive(d.x.shift()),
    "I(lag(z) * (x > 0))": lambda d: d.z.shift() * positive(d.x),
    "I(lag(z) * ~flag)": lambda d: d.z.shift() * (~d.flag).astype(float),
    "I(lag(z) * (count & 1))": lambda d: d.z.shift() * (d["count"] % 2).astype(float),
    "I(lag(z) * (t > '2012'))": lambda d: d.z.shift() * known(d.t > "2012", d.t),
    "I(lag(z > 0) & (w > 0))": lambda d: (d.z.astype("Float64").shift() > 0) & (d.w > 0),
    "I(lag(3 * x).astype(int))": lambda d: np.trunc(3 * d.x.shift()),
    "np.where(lag(x) > 0, z, w)": lambda d: known(d.z.where(d.x.shift() > 0, d.w), d.x.shift()),
    "np.digitize(lag(x), [0])": lambda d: positive(d.x.shift()),
    "np.isin(lag(count), [1, 2])": lambda d: known(d["count"].isin([1, 2]), d["count"]).shift(),
    "I(log(z) > -1)": lambda d: positive(np.log(d.z.where(d.z > 0)) + 1),
    "I(np.nan_to_num(z) + (x > 0))": lambda d: d.z + positive(d.x),
    "I(np.diff(x, prepend=np.nan) > 0)": lambda d: positive(d.x.diff()),
    "center(x > 0)": lambda d: positive(d.x) - positive(d.x).mean(),
    "I(x - x.mean())": lambda d: d.x - d.x.mean(),
    "I(z * (x > 0).mean())": lambda d: known(d.z * positive(d.x).mean(), d.x),
    "I(x - x[z > 0].mean())": lambda d: d.x - d.x[d.z > 0].mean(),
    "I(z - z[x != 0].mean())": lambda d: known(d.z - d.z[d.x.notna()].mean(), d.x),
    "I(x - np.average(x, weights=age))": lambda d: d.x - (d.x * d.age).sum() / d.age[d.x.notna()].sum(),
    "I(x > np.quantile(x, [0.2, 0.7])[1])": lambda d: positive(d.x - d.x.quantile(0.7)),
    "np.where(x > np.median(x), z, -z)": lambda d: d.z * (2 * positive(d.x - d.x.median()) - 1),
    "I(t - t.mean() > 0)": lambda d: known(d.t.astype("int64") > d.t.dropna().astype("int64").mean(), d.t),
    "above(x)": lambda d: positive(d.x - d.x.median()),
    "demeaned(x)": lambda d: d.x - d.x.mean(),
    "I(x > middle(x))": lambda d: positive(d.x - d.x.median()),
    "I(before(x) > 0)": lambda d: known(positive(d.x.shift()), d.x),
    "smoothed(x)": lambda d: known(d.x.ewm(2).mean(), d.x),
    "I(pd.Series(x).rolling(2).mean())": lambda d: d.x.rolling(2).mean(),
    "np.argsort(np.argsort(x))": lambda d: d.x.rank() - 1,
    "I(lag(x).argsort().argsort())": lambda d: d.x.shift().rank() - 1,
    "above(lag(x))": lambda d: positive(d.x.shift() - d.x.shift().median()),
    # What says itself how to treat a gap keeps its rows.
    "np.where(np.isnan(x), 0, x)": lambda d: d.x.fillna(0),
    "np.nan_to_num(before(x))": lambda d: d.x.shift().fillna(0),
    "I(np.isnan(x) | (x > 0))": lambda d: ~(d.x <= 0),
    "np.where(z > 0, log(z), 0)": lambda d: np.log(d.z.where(d.z > 0, 1)),
    "np.select([z > 0, z < -1], [log(z), 1], 0)": lambda d: np.log(d.z.where(d.z > 0, 1)) + (d.z < -1),
    "I((z > 0) & (log(z) < 0))": lambda d: d.z.between(0, 1),
    "np.max([x, z], axis=0)": lambda d: np.maximum(d.x, d.z),
    # Booleans and integers count as numbers.
    "I((z > 0) + (w > 0))": lambda d: 1 * (d.z > 0) + (d.w > 0),
    "I((z > 0) - (w > 0))": lambda d: 1 * (d.z > 0) - (d.w > 0),
    "I((z > 0) ^ (w > 0))": lambda d: (d.z > 0) != (d.w > 0),
    "I(~dummy)": lambda d: 1 - d.dummy,
    "I(t.dt.isocalendar().week - 26)": lambda d: d.t.dt.isocalendar().week.astype(float) - 26,
}


@pytest.mark.parametrize("term", COLUMNS)
def test_a_transform_equals_its_column(frame, term):
    assert_fits(ols(f"y ~ {term}", frame, context=CONTEXT).fit, frame.y, COLUMNS[term](frame))


def test_integers_do_not_wrap_round(frame):
    frame = frame.dropna()
    for term in (
        "I(t.dt.year ** 3 / 1e9)",
        "I(np.power(t.dt.year, 3) / 1e9)",
        "I(t.dt.year * t.dt.year * t.dt.year / 1e9)",
    ):
        assert_fits(ols(f"y ~ {term}", frame).fit, frame.y, frame.t.dt.year.astype(float) ** 3 / 1e9)


@pytest.mark.parametrize(
    "term",
    [
        *("diff(t)", "I(t - lag(t))", "I(t - sent)", "I(t - t.min())", "I(t - t[0])", "I(t - np.median(t))"),
        *("center(t)", "scale(t)", "poly(t, 2)"),
    ],
)
def test_differences_of_times_keep_their_nanoseconds(rng, frame, term):
    since = np.cumsum(rng.integers(1, 2000, len(frame)))
    small = frame.assign(t=since, sent=since - frame.age, i=frame.index)
    expected = ols(f"y ~ {term}", small[:50], time="i")
    for dtype in ("int64", "M8[ns]"):
        large = small.assign(**{name: (small[name] + 1_700_000_000 * 10**9).astype(dtype) for name in ("t", "sent")})
        found = ols(f"y ~ {term}", large[:50], time="i")
        assert_allclose(found.fit.tvalue, expected.fit.tvalue, 1e-9)
        assert_allclose(found.predict(large[50:]).fitted, expected.predict(small[50:]).fitted, 1e-9)


def test_times_keep_their_nanoseconds_in_each_level_and_as_integer_responses(rng, frame):
    since = np.sort(rng.integers(0, 3600 * 10**9, len(frame)))
    small = frame.assign(t=since, y=since * (1 + (frame.g == "b")) + rng.integers(0, 20, len(frame)))
    large = small.assign(t=since + 1_700_000_000 * 10**9)
    assert_allclose(ols("y ~ t * g", large).fit.stderr[1], ols("y ~ t * g", small).fit.stderr[1], 1e-3)
    late = small.assign(y=small.y + 1_700_000_000 * 10**9)
    assert_allclose(ols("y ~ t", late, by="g").fit.stderr, ols("y ~ t", small, by="g").fit.stderr, 1e-3)


@pytest.mark.parametrize("term", ["C(lag({}))", "lag(C({}))", "I({0} != lag({0}))"])
@pytest.mark.parametrize("first", [np.int64(2**60), np.uint64(2**63 + 2**40 - 1)])
def test_lagged_ids_do_not_merge(frame, term, first):
    frame["id"] = first + frame.g.factorize(sort=True)[0].astype(first.dtype)
    assert_allclose(*(ols(f"y ~ {term.format(name)}", frame).fit.coef for name in ("id", "g")))


def test_each_group_has_its_own_median(frame, kind):  # noqa: F811
    frame.loc[frame.g == "c", "x"] = np.nan
    found = ols("y ~ I(x > np.median(x)):z", kind(frame), by="g").fit
    for i, (_, rows) in enumerate(frame[frame.g != "c"].groupby("g")):
        assert_fits(found[i], rows.y, positive(rows.x - rows.x.median()) * rows.z)
    assert found.nobs[2] == 0


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        *[(f"y ~ {term}", r"power with \*\*") for term in ("I(age^2)", "log(age^2)", "I(z^2)", "I(z * (10^3))")],
        ("y ~ center(age^2)", r"power with \*\*"),
        *[
            (f"y ~ {terms}", "acts on terms")
            for terms in (
                *("(age - 40)**2", "(x - z)**2", "(x + 1)^2", "(x)**2", "log(age)**2", "(x:z)**2", "(x + z)**0.5"),
                *("x - z", "x - 40", "-x", "w + (-x)", "w:(x - z)", "x + z - x:z", "x - z + z", ". - log(z)"),
                *("x*x", "x + x:x", "x:z:x", "x / x"),
            )
        ],
        *[(f"{left} ~ x", "acts on terms") for left in ("y - z", "y + 1", "(y)**2", "-y", "y:y", "y / w", "y * w")],
        ("y ~ I(0 < x < 1)", "use & and"),
        ("y ~ x.shift()", r"Write lag\(x\)"),
        ("y ~ (age - 1):z", "within brackets"),
        ("y ~ (0 + z)", "within brackets"),
        ("y ~ . - agee", "no column 'agee'. Did you mean 'age'"),
        ("y ~ 2:x", "bare constant"),
        ("y ~ x | g", "must have the form"),
        ("y ~ I(flag & age > 40)", "bind more tightly"),
        ("y ~ I(~age)", "needs booleans"),
        ("y ~ np.maximum(x, z, w)", "nest it"),
        ("y ~ log(age, z)", "takes one"),
    ],
)
def test_what_would_fit_something_else_is_refused(frame, formula, message):
    with pytest.raises(ValueError, match=message):
        ols(formula, frame)


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("y ~ . - x", "Intercept z w"),
        ("y ~ . - g - y - (x + z)", "Intercept w"),
        ("y ~ (. - x)**2", "Intercept z w z:w"),
        ("y ~ (x + z + w)**2 - z:x - w", "Intercept x z x:w z:w"),
        ("y ~ x*z - z", "Intercept x x:z"),
        ("y ~ x / z", "Intercept x x:z"),
        ("y ~ 0 + x - 1", "x"),
        ("y ~ -1 + x", "x"),
    ],
)
def test_terms_that_are_there_can_be_taken_away(frame, formula, terms):
    assert ols(formula, frame[["y", "x", "z", "w", "g"]], by="g").terms == terms.split()


@pytest.mark.parametrize("name", ["unit price", "scale"])
def test_a_dot_leaves_out_the_response(frame, name):
    table = pd.DataFrame({name: frame.age, "z": frame.z})
    for left in (f"log(`{name}`)", f"log(Q('{name}'))"):
        assert ols(f"{left} ~ .", table).terms == ["Intercept", "z"]


@pytest.mark.parametrize(
    ("name", "others"),
    [("Intercept", "z"), ("Intercept", "g"), ("1", "g"), ("log(age)", "log(age)"), ("x:z", "x:z"), ("g[T.b]", "g")],
)
def test_a_column_named_like_another_term(frame, kind, name, others):  # noqa: F811
    expected = smf.ols(f"y ~ w + {others.replace('log', 'np.log')}", frame).fit().params
    written = name if name.isidentifier() else f"`{name}`"
    coef = as_pandas(ols(f"y ~ {written} + {others}", kind(frame.rename(columns={"w": name}))).coef).iloc[0]
    assert_allclose([coef["Intercept"], coef[f"`{name}`"]], expected[["Intercept", "w"]])
    assert_allclose(np.sort(coef), np.sort(expected))


def test_ones_of_ones_own_keep_their_name(frame):
    assert ols("y ~ 0 + Intercept + z", frame.assign(Intercept=1)).terms == ["Intercept", "z"]
