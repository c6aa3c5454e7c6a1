"""However a table stores a column, its values are the same."""

import datetime
import unicodedata
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

from jaxols import Cluster, ols
from jaxols.backends import threads
from tests.test_tables import as_pandas

N = 60
ids = np.arange(N) % 3
X, NOISE = np.random.default_rng(0).normal(size=(2, N))
Y = X + 5 * ids + NOISE
ORIGIN = 1_700_000_000_000_000_000
NFC, NFD = (unicodedata.normalize(form, "é") for form in ("NFC", "NFD"))
TABLES = {
    "arrow": lambda table: table,
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas": lambda table: table.to_pandas(),
    "polars": pl.from_arrow,
}
ARROW = ["arrow", "pandas on arrow"]


def table_of(kind, k):
    whole = pa.table({"y": Y, "x": X, "k": k})
    return TABLES[kind](pa.concat_tables([whole[:25], whole[25:]]))


def of_ids(labels, dtype=None):
    return pa.array([labels[i] for i in ids], dtype)


def reference(y, X, **options):
    return sm.OLS(y, sm.add_constant(X), missing="drop").fit(**options)


def cases(columns):
    return [
        pytest.param(kind, k, id=f"{name}, {kind}") for name, (k, kinds) in columns.items() for kind in kinds or TABLES
    ]


SPELT = pa.array([["f", NFC, "ü"][i] if row % 2 else ["f", NFD, "ü"][i] for row, i in enumerate(ids)])
KEYS = {
    "string_view": (of_ids("abc", pa.string_view()), ARROW),
    "binary_view": (of_ids([b"a", b"b", b"c"], pa.binary_view()), ARROW),
    "polars' Categorical": (pa.table(pl.DataFrame({"k": list("abc") * 20}, {"k": pl.Categorical}))["k"], ARROW),
    "dictionary": (pa.DictionaryArray.from_arrays(2 - ids, list("cba")), ARROW),
    "ordered dictionary": (pa.DictionaryArray.from_arrays(ids, list("cba"), ordered=True), ARROW),
    "int64": (pa.array(2**62 + ids), None),
    "uint64": (pa.array(ids.astype(np.uint64) + 2**63), None),
    "decimal256": (of_ids([Decimal(10**40 + i) for i in range(3)], pa.decimal256(50)), [*ARROW, "pandas"]),
    "nanoseconds": (pa.array(ORIGIN + ids, pa.timestamp("ns")), None),
    "with a zone": (pa.array(ORIGIN + ids, pa.timestamp("ns", "Asia/Tokyo")), None),
    "durations": (pa.array(ids, pa.duration("ns")), None),
    "times of day": (of_ids([datetime.time(i) for i in range(3)]), None),
    "nanoseconds of the day": (pa.array(ids, pa.time64("ns")), [*ARROW, "polars"]),
    "two spellings": (SPELT, None),
    "two spellings in a dictionary": (SPELT.dictionary_encode(), [*ARROW, "polars"]),
}


@pytest.mark.parametrize(("kind", "k"), cases(KEYS))
def test_keys_levels_and_clusters(kind, k):
    table, expected = table_of(kind, k), [reference(Y[ids == i], X[ids == i]) for i in range(3)]
    grouped = ols("y ~ x", table, by="k")
    assert_allclose(grouped.fit.coef, [own.params for own in expected])
    assert len(grouped.tidy()) == 6
    for found in (grouped.augment(), grouped.predict(table)):
        assert_allclose(np.asarray(found["fitted"]), np.ravel([own.fittedvalues for own in expected], "F"))
    dummies = np.c_[X, ids == 1, ids == 2]
    assert_allclose(ols("y ~ x + C(k)", table).fit.coef, reference(Y, dummies).params)
    clustered = reference(Y, X, cov_type="cluster", cov_kwds={"groups": ids})
    assert_allclose(ols("y ~ x", table, cov=Cluster("k")).fit.stderr, clustered.bse)


@pytest.mark.parametrize("name", ["nanoseconds", "durations", "two spellings"])
def test_keys_match_across_parts_and_kinds_of_table(name):
    k = KEYS[name][0]
    frame = table_of("pandas", k).iloc[np.argsort(np.arange(N) % 2, stable=True)].reset_index(drop=True)
    found = ols("y ~ x", dd.from_pandas(frame, 2), by="k", cov="HC1")
    expected = [reference(Y[ids == i], X[ids == i], cov_type="HC1") for i in range(3)]
    assert_allclose(found.fit.stderr, [own.bse for own in expected])
    levels, dummies = ols("y ~ x + C(k)", dd.from_pandas(frame, 2)), np.c_[X, ids == 1, ids == 2]
    for kind in TABLES:
        new = table_of(kind, k)
        assert_allclose(np.asarray(found.predict(new)["fitted"]), np.ravel([e.fittedvalues for e in expected], "F"))
        assert_allclose(np.asarray(levels.predict(new)["fitted"]), reference(Y, dummies).fittedvalues)


@pytest.mark.parametrize("label", [NFC, NFD], ids=["composed", "decomposed"])
def test_a_label_in_a_formula_matches_either_spelling(label):
    table = table_of("pandas", SPELT).astype({"k": object})
    for term in (f"I(k == '{label}')", "I(k == label)", "I(k.isin(labels))"):
        found = ols(f"y ~ {term}", table, context={"label": label, "labels": [label]})
        assert_allclose(found.fit.coef, reference(Y, 1.0 * (ids == 1)).params)
    assert_allclose(ols(f"y ~ C(k, contr.treatment('{label}'))", table).fit.coef[0], Y[ids == 1].mean())
    assert ols("y ~ x", table, by="k").coef.k.tolist() == ["f", NFC, "ü"]


def test_two_spellings_in_long_runs_beside_a_null_keep_the_declared_order():
    k = pd.Categorical(np.repeat([NFD, "z", None, NFC, "a"], 3000), ["z", NFD, "a", NFC])
    frame = pd.DataFrame({"k": k, "y": 1.0})
    assert ols("y ~ 1", frame, by="k").fit.nobs.tolist() == [3000, 6000, 3000, 3000]
    assert ols("y ~ 1", frame.dropna().astype({"k": str}), by="k").fit.nobs.tolist() == [3000, 3000, 6000]


STEPS = [None, *np.random.default_rng(1).integers(1, 80, N - 1).tolist()]


def of_steps(value, dtype=None):
    return pa.array([None if step is None else value(step) for step in STEPS], dtype)


HUNDREDTHS = {
    "decimal256": (of_steps(lambda i: Decimal(i) / 100, pa.decimal256(50, 2)), [*ARROW, "pandas"]),
    "decimal128": (of_steps(lambda i: Decimal(i) / 100, pa.decimal128(9, 2)), None),
    "durations": (of_steps(lambda i: 864 * i, pa.duration("s")), None),
    "seconds of the day": (of_steps(lambda i: 864 * i, pa.time32("s")), None),
    "nanoseconds of the day": (of_steps(lambda i: 864 * 10**9 * i, pa.time64("ns")), None),
}


@pytest.mark.parametrize(("kind", "k"), cases(HUNDREDTHS))
def test_decimals_durations_and_times_of_day_are_numbers(kind, k):
    table, values = table_of(kind, k), np.array(STEPS, float) / 100
    assert_allclose(ols("y ~ k", table).fit.coef, reference(Y, values).params)
    assert_allclose(ols("log(k) ~ x", table).fit.coef, reference(np.log(values), X).params)


def test_python_objects_and_old_dates_are_numbers():
    days = np.array(STEPS, float)
    durations = pd.Series([step and datetime.timedelta(step) for step in STEPS], dtype=object)
    for table in (
        pd.DataFrame({"y": Y, "k": durations}),
        table_of("arrow", of_steps(lambda i: 86_400_000 * i, pa.date64())),
    ):
        assert_allclose(ols("y ~ k", table).fit.coef, reference(Y, days).params)


@pytest.mark.parametrize("kind", TABLES)
def test_times_of_day_compare_with_text_and_with_times(kind):
    table = table_of(kind, of_ids([datetime.time(11), datetime.time(12), datetime.time(13)]))
    for term in ("I(k > '12:00:00')", "I(k > noon)"):
        found = ols(f"y ~ {term}", table, context={"noon": datetime.time(12)})
        assert_allclose(found.fit.coef, reference(Y, 1.0 * (ids == 2)).params)


@pytest.mark.parametrize("kind", TABLES)
def test_a_decimal_equals_its_literal(kind):
    table = table_of(kind, of_ids([Decimal("0.34"), Decimal("0.35"), Decimal("0.36")]))
    assert_allclose(ols("y ~ I(k > 0.35)", table).fit.coef, reference(Y, 1.0 * (ids == 2)).params)


@pytest.mark.parametrize("kind", [*ARROW, "polars"])
def test_integers_beyond_the_floats(kind):
    steps = np.array(STEPS, float)
    wide = table_of(kind, of_steps(lambda i: 2**56 * i + 1))
    assert_allclose(ols("y ~ k", wide).fit.coef * [1, 2**56], reference(Y, steps).params)
    close = table_of(kind, of_steps(lambda i: ORIGIN + i))
    for term, column in {
        f"I(k - {ORIGIN})": steps,
        "I(k - k.min())": steps - np.nanmin(steps),
        "I(k % 10)": steps % 10,
        f"I(k > {ORIGIN + 40})": np.where(np.isnan(steps), np.nan, steps > 40),
    }.items():
        assert_allclose(ols(f"y ~ {term}", close).fit.coef, reference(Y, column).params)
    dates = table_of(kind, of_steps(lambda i: ORIGIN + i, pa.timestamp("ns")))
    assert_allclose(ols(f"y ~ I(k.astype('int64') - {ORIGIN})", dates).fit.coef, reference(Y, steps).params)


def test_integer_labels():
    frame = pd.DataFrame(np.c_[Y, X, NOISE**2, ids])
    for formula in ("`0` ~ `1` + `2`", "`0` ~ . - `3`", "`0` ~ I(`1`) + Q('2')"):
        assert_allclose(ols(formula, frame).fit.coef, reference(Y, np.c_[X, NOISE**2]).params)
    results = ols("`1` ~ `0`", frame.set_index(3), by="3")
    assert_allclose(results.fit.coef[0], reference(X[ids == 0], Y[ids == 0]).params)
    assert list(results.augment()) == [0, 1, 2, "fitted", "resid"]
    with pytest.raises(ValueError, match="both go by the name '0'"):
        ols("`0` ~ `1`", frame.assign(**{"0": 1}))


def test_labels_of_two_levels():
    frame = pd.DataFrame({("Close", "A"): Y, ("Close", "B"): X, ("firm", ""): ids, ("fitted", ""): 0})
    results = ols("Close_A ~ Close_B", frame, by="firm")
    assert_allclose(as_pandas(results.coef).iloc[1, 1:], reference(Y[ids == 1], X[ids == 1]).params)
    assert list(results.augment()) == [*frame, ("fitted_ols", ""), ("resid", "")]
    assert_array_equal(results.predict(frame).fitted_ols, results.augment().fitted_ols)
    with pytest.raises(ValueError, match="Did you mean 'Close_"):
        ols("Close ~ firm", frame)


@pytest.mark.parametrize("kind", TABLES)
def test_keys_that_several_cores_number(kind, monkeypatch):
    monkeypatch.setattr(threads, "_ROWS_WORTH_A_THREAD", 2)
    monkeypatch.setattr(threads, "cores", lambda: 7)
    labels = [[NFC, NFD][i > 40] if own == 1 else ["b", "", None][own] for i, own in enumerate(ids)]
    found = ols("y ~ x", table_of(kind, pa.array(labels)), by="k").fit
    assert_allclose(found.coef, [sm.OLS(Y[ids == i], sm.add_constant(X[ids == i])).fit().params for i in range(3)])
