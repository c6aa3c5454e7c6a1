"""On a real cluster of worker processes, on loopback."""

import os

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxols import HAC, Cluster, ols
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


@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ center(x)", {}), ("y ~ x", {"window": 5}), ("y ~ x", {"cov": HAC(1)})]
)
def test_what_needs_the_rows_in_one_place_is_refused(table, formula, options):
    with pytest.raises(NotImplementedError, match="in one place"):
        ols(formula, dd.from_pandas(table, 4), **options)
