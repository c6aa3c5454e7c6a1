"""On a real cluster of worker processes, on loopback."""

import os

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxols import HAC, Cluster, DriscollKraay, ols
from tests.reference import errors, hard_problem

dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(2, threads_per_worker=1, **options) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def table(rng):
    frame = pd.DataFrame(
        {"x": rng.normal(size=200) + 1e9, "shop": rng.choice(["a", "b", None], 200), "town": rng.integers(0, 9, 200)}
    )
    frame["season"] = np.repeat(["wet", "dry"], [130, 70])  # the baseline is in the last partitions alone
    return frame.assign(y=(frame.x + rng.normal(size=200)).where(rng.random(200) > 0.05), w=rng.uniform(0, 2, 200))


def assert_same_table(found, expected):
    found, expected = (own.assign(shop=own.shop.fillna("")) if "shop" in own else own for own in (found, expected))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-8)


def test_a_killed_worker_changes_nothing(client, table, tmp_path):
    def dies_once(part, marker):
        if 150 in part.index and not marker.exists():
            marker.touch()
            os._exit(1)
        return part

    frame = dd.from_pandas(table, 4).map_partitions(dies_once, tmp_path / "died", meta=dd.from_pandas(table, 4)._meta)
    assert_same_table(ols("y ~ x + season", frame, by="shop").tidy(), ols("y ~ x + season", table, by="shop").tidy())
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("cov", ["HC3", Cluster("town")])
def test_robust_errors_take_a_second_pass(client, table, cov):
    frame = dd.from_pandas(table, 4)
    found, expected = (ols("y ~ x + season", data, by="shop", cov=cov, weights="w") for data in (frame, table))
    assert_same_table(found.tidy(), expected.tidy())
    assert found.summary().notes == expected.summary().notes
    assert_allclose(found.augment().compute().resid, expected.augment().resid, atol=1e-6)


def test_ill_conditioned_fits_keep_the_promise(client, rng):
    X, y = hard_problem(rng, 200, 2, 1e8, offset=1e3)
    frame = dd.from_pandas(pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y}), 4)
    fit = ols("y ~ a + b", frame.query("index >= 50")).fit  # which leaves one partition empty
    assert fit.status == 0
    assert max(errors(fit.coef, fit.stderr, X[50:], y[50:])) < 1e-9


@pytest.mark.parametrize(("chunks", "formula"), [({"time": 15, "lat": 2}, "temp ~ time"), ({"lon": 2}, "temp ~ rain")])
def test_a_chunked_dataset(client, rng, chunks, formula):
    from tests.test_grids import climate

    ds = climate(rng)
    found, expected = (ols(formula, data, dim="time", cov="HC1").tidy() for data in (ds.chunk(chunks), ds))
    assert_same_table(found, expected)


IN_ONE_PLACE = [
    ("y ~ center(x) + season", {}),
    ("y ~ lag(x) + season", {"time": "day", "cov": HAC(2)}),
    ("y ~ diff(x)", {"time": "day", "entity": "town", "cov": DriscollKraay(1)}),
    ("y + w ~ x", {"cov": Cluster("town", "season")}),
    ("y ~ x", {"window": 9, "min_obs": 4}),
    ("y ~ x + season", {"window": "90d", "time": "day"}),
]


@pytest.mark.parametrize(("formula", "options"), IN_ONE_PLACE)
def test_with_by_each_group_is_brought_together(client, rng, table, formula, options):
    table = table.assign(day=pd.Timestamp("2024") + pd.to_timedelta(rng.permutation(200), "D"), x=table.x - 1e9)
    table = table.assign(y=table.y - 1e9).set_axis(rng.permutation(200))
    table.loc[table.shop == "b", "season"] = "wet"  # so that one partition lacks the baseline
    frame = dd.from_pandas(table, 4, sort=False)
    found, expected = (ols(formula, data, by="shop", **options) for data in (frame, table))
    for name in ("tidy", "glance"):
        own = getattr(found, name)()
        assert isinstance(own, dd.DataFrame) == ("window" in options)
        own = own.compute() if "window" in options else own
        assert_same_table(own.reset_index(drop=True), getattr(expected, name)().reset_index(drop=True))
    assert_same_table(found.augment().compute(), expected.augment())
    new = table.assign(day=table.day + pd.Timedelta(200, "D"))
    assert_same_table(found.predict(new), expected.predict(new))
    assert_same_table(found.predict(dd.from_pandas(new, 3, sort=False)).compute(), expected.predict(new))
    assert_array_equal(found.verify().ok, expected.verify().ok)
    assert repr(found.summary()) == repr(expected.summary())


def test_fits_from_sums_are_verified_on_their_groups_rows(table):
    assert ols("y ~ x", dd.from_pandas(table, 4), by="town").verify().ok.tolist() == [True] * 9


@pytest.mark.parametrize(("formula", "options"), [IN_ONE_PLACE[0], *IN_ONE_PLACE[3:5]])
def test_without_by_what_needs_all_rows_in_one_place_is_refused(table, formula, options):
    with pytest.raises(NotImplementedError, match="in one place"):
        ols(formula, dd.from_pandas(table, 4), **options)


def test_a_named_index_is_a_column_and_periods_are_counted_over_all_partitions(table):
    table = table.assign(year=table.groupby("town").cumcount() * (1 + table.town % 2), x=table.x - 1e9, y=table.y - 1e9)
    table = table.sort_values("year").set_index("year")
    for formula in ("y ~ year", "y ~ lag(x)"):
        found, expected = (ols(formula, data, by="town", time="year") for data in (dd.from_pandas(table, 4), table))
        assert repr(found.summary()) == repr(expected.summary())
        assert_same_table(found.augment().compute(), expected.augment())


def test_an_index_of_several_levels_is_kept(table):
    table = table.assign(year=table.groupby("town").cumcount())
    frame = dd.from_pandas(table, 4).groupby(["town", "year"])[["y", "w"]].mean()
    found, expected = (ols("w ~ lag(w)", data, by="town", time="year") for data in (frame, frame.compute()))
    assert_same_table(found.augment().compute(), expected.augment())
    assert_same_table(expected.predict(frame), expected.predict(frame.compute()))
