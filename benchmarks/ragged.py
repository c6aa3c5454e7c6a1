"""Time groups, windows, tables and grids beside their peers, and print the tables of docs/benchmarks.md.

python benchmarks/ragged.py [groups] [windows] [tables] [grids] [new_terms] [commands]
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
import pandas as pd
import polars as pl
import polars_ds
import polars_ols  # noqa: F401  (adds least_squares to expressions)
import statsmodels.formula.api as smf
import xarray as xr
from markdown_tables import compare, comparisons, header, ms, row

import jaxols
from jaxols.timing import seconds

GROUPS, ROWS = 20_000, 252
rng = np.random.default_rng(0)


def problem(n, p):
    X = rng.normal(size=(n, p))
    return X, X.sum(1) + rng.normal(size=n)


def as_frame(X, y, **more):
    names = [f"x{j}" for j in range(X.shape[1])]
    return pl.DataFrame(dict(zip(names, np.ascontiguousarray(X.T), strict=True), y=y, **more)), names


def full(fit):
    return fit.coef, fit.stderr, fit.r2, fit.status


def full_windows(*arguments, **options):
    return full(jaxols.fit_rolling(*arguments, **options))


def group_peers(frame, names):
    frame = frame.filter(pl.len().over("g") > len(names))  # polars-ds raises on a smaller group
    ols = pl.col("y").least_squares.ols(*names, add_intercept=True, mode="coefficients")
    expressions = {"polars-ds": polars_ds.lin_reg(*names, target="y", add_bias=True), "polars-ols": ols}
    return {name: functools.partial(frame.group_by("g").agg, expression) for name, expression in expressions.items()}


def window_peers(frame, names, window):
    expressions = {
        "polars-ds": polars_ds.rolling_lin_reg(*names, target="y", window_size=window, add_bias=True),
        "polars-ols": pl.col("y").least_squares.rolling_ols(
            *names, window_size=window, add_intercept=True, mode="coefficients"
        ),
    }
    return {
        name: functools.partial(frame.select, e.over("g") if "g" in frame else e) for name, e in expressions.items()
    }


def recursive_peers(frame, names, halflife):
    """polars-ds has no fading."""
    rls = pl.col("y").least_squares.rls(*names, half_life=halflife, add_intercept=True, mode="coefficients")
    expressions = {"polars-ols": rls}
    if halflife is None:
        expressions["polars-ds"] = polars_ds.recursive_lin_reg(*names, target="y", start_with=10, add_bias=True)
    return {name: functools.partial(frame.select, expression) for name, expression in expressions.items()}


def groups():
    comparisons("`fit_groups`, 4 columns")
    in_order = np.repeat(np.arange(GROUPS), ROWS)
    sizes = np.maximum(10**6 / np.arange(1, 200_001) ** 1.1, 2).astype(int)
    for case, ids in {
        "20000 groups of 252, sorted": in_order,
        "interleaved": np.tile(np.arange(GROUPS), ROWS),
        "shuffled": rng.permutation(in_order),
        "200000 groups of 2 to 1000000, sorted": np.repeat(np.arange(len(sizes)), sizes),
    }.items():
        X, y = problem(len(ids), 4)
        compare(case, lambda X=X, y=y, ids=ids: full(jaxols.fit_groups(X, y, ids)), group_peers(*as_frame(X, y, g=ids)))


def windows():
    comparisons("`fit_rolling`")
    X, y = problem(GROUPS * ROWS, 4)
    batch = X.reshape(GROUPS, ROWS, 4), y.reshape(GROUPS, ROWS)
    peers = window_peers(*as_frame(X, y, g=np.repeat(np.arange(GROUPS), ROWS)), 60)
    compare("20000 × 252 × 4, window 60", lambda: full_windows(*batch, 60), peers)
    for p in (4, 1):
        X, y = problem(5 * 10**6, p)
        table, times = as_frame(X, y), rng.integers(1, 4, len(y)).cumsum()
        cases = {f"window {window}": ({"window": window}, window_peers(*table, window)) for window in (20, 5000)}
        if p == 4:
            cases["expanding"] = {}, recursive_peers(*table, None)
            cases["half-life 20"] = {"halflife": 20}, recursive_peers(*table, 20)
            cases["calendar window, against one of 45 rows"] = {"window": 90, "times": times}, window_peers(*table, 45)
        for case, (options, peers) in cases.items():
            compare(f"5000000 × {p}, {case}", functools.partial(full_windows, X, y, **options), peers)
    frame, a, b = as_frame(X, y)[0], pd.Series(X[:, 0]), pd.Series(y)
    slopes = {
        "polars cov/var": lambda: frame.select(
            pl.rolling_cov("x0", "y", window_size=60) / pl.col("x0").rolling_var(60)
        ),
        "pandas cov/var": lambda: a.rolling(60).cov(b) / a.rolling(60).var(),
    }
    compare("5000000 × 1, window 60, against the slope alone", lambda: full_windows(X, y, 60), slopes)


def tables():
    comparisons("`ols` on a polars table, 20000 groups × 252 × 4, with text keys")
    labels, X, y = pl.Series([f"asset {i}" for i in range(GROUPS)]), *problem(GROUPS * ROWS, 4)
    for order, ids in {
        "sorted": np.repeat(np.arange(GROUPS), ROWS),
        "interleaved": np.tile(np.arange(GROUPS), ROWS),
    }.items():
        frame, names = as_frame(X, y, g=labels.gather(ids))
        ols = functools.partial(jaxols.ols, "y ~ " + " + ".join(names), frame, by="g")
        report = functools.partial(frame.group_by("g").agg, polars_ds.lin_reg_report(*names, target="y", add_bias=True))
        compare(f"`.tidy()`, {order}", lambda ols=ols: ols().tidy(), {"polars-ds report": report})
        compare(f"`.coef`, {order}", lambda ols=ols: ols().coef, group_peers(frame, names))
        compare(f"`.coef`, window 60, {order}", lambda ols=ols: ols(window=60).coef, window_peers(frame, names, 60))


def grids():
    comparisons("Trends with standard errors, 480 steps × 50000 cells")
    values, months = rng.normal(size=(480, 200, 250)), pd.date_range("1980", periods=480, freq="MS")
    for case, data in {"complete": values, "5% NaN": np.where(rng.random(values.shape) < 0.05, np.nan, values)}.items():
        ds = xr.Dataset({"temp": (("time", "lat", "lon"), data)}, {"time": months})
        peers = {"xarray polyfit": functools.partial(ds.polyfit, "time", 1)}
        compare(case, lambda ds=ds: jaxols.ols("temp ~ time", ds, dim="time").to_xarray(), peers)


def new_terms():
    header('Adding a term to `ols(..., cov="HC1").tidy()` on 1000 rows (ms)', "terms", "jaxols", "again", "statsmodels")
    frame, names = as_frame(*problem(1000, 12))
    frame = frame.to_pandas()

    def ours(formula):
        return jaxols.ols(formula, frame, cov="HC1").tidy()

    def theirs(formula):
        return smf.ols(formula, frame).fit(cov_type="HC1").conf_int()

    for count in (5, 6, 7, 11, 12):  # the first also imports, and compiles what no width changes
        jobs = [functools.partial(job, "y ~ " + " + ".join(names[:count])) for job in (ours, ours, theirs)]
        times = [seconds(job) for job in jobs]
        if count > 5:
            row(count, *map(ms, times))


def commands():
    comparisons("Whole processes")

    def python(*arguments):
        return functools.partial(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    for code in ("import jaxols", "from jaxols import fit"):
        compare(f"`{code}`", python("-c", code), {"import jax": python("-c", "import jax")})
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"], path = folder, Path(folder) / "small.csv"
        as_frame(*problem(2000, 2), g=np.arange(2000) % 10)[0].write_csv(path)
        start = f"import pandas, statsmodels.formula.api as smf; data = pandas.read_csv({str(path)!r})\n"
        for case, options, tables in [
            ("one fit", [], "[(0, data)]"),
            ("10 groups", ["--by", "g"], "data.groupby('g')"),
        ]:
            script = start + f"for _, rows in {tables}: print(smf.ols('y ~ x0 + x1', rows).fit().summary())"
            ours = python("-m", "jaxols", "fit", str(path), "y ~ x0 + x1", *options)
            compare(f"`jaxols fit`, 2000 rows, {case}", ours, {"pandas and statsmodels": python("-c", script)})


if __name__ == "__main__":
    for run in (groups, windows, tables, grids, new_terms, commands):
        if run.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            run()
