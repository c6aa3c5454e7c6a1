"""Time every public function beside its fastest peer, on odd shapes and through every interface.

python benchmarks/sweep.py [WORD ...]     Runs the cases whose name has one of the words, or all of them.
"""

import functools
import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import peers
import polars as pl
import polars_ds
import scipy.stats
import statsmodels.formula.api as smf
from markdown_tables import compare, comparisons

import jaxols
from jaxols.timing import full_fit

jax.config.update("jax_enable_x64", True)
CHOLESKY = peers.jax_solvers()["cho_solve"]
rng = np.random.default_rng(0)


def problem(*shape, dtype=np.float64):
    X = rng.standard_normal(shape, dtype)
    return X, X.sum(-1) + rng.standard_normal(shape[:-1], dtype)


def with_constant(X):
    return np.insert(X, 0, 1, -1)


def batch(shape, dtype=np.float64, layout=None):
    X, y = problem(*shape, dtype=dtype)
    A = with_constant(X)
    X, A, y = map(layout or jnp.asarray, (X, A, y))
    numpy = functools.partial(peers.numpy_normal_equations, np.asarray(A), np.asarray(y))
    return lambda: full_fit(X, y), {"NumPy": numpy, "cho_solve": lambda: CHOLESKY(A, y)}


def strided(a):
    return np.repeat(a, 2, 1)[:, ::2]


def read_only(a):
    return np.broadcast_to(a, a.shape)


def transformed(transform, ours=lambda X, y: jaxols.fit(X, y).coef):
    X, y = problem(9001, 77, 3)
    X, A, y = map(jnp.asarray, (X, with_constant(X), y))
    ours, theirs = jax.jit(transform(ours)), jax.jit(transform(CHOLESKY))
    return lambda: ours(X, y), {"cho_solve": lambda: theirs(A, y)}


def gradient(solve):
    return jax.grad(lambda X, y: (solve(X, y) ** 2).sum(), (0, 1))


def frame_of(X, y, **more):
    return pl.DataFrame(dict(zip("abc", X.T, strict=False), y=y, **more))


def groups(n, count, dtype=np.float64):
    (X, y), ids = problem(n, 3, dtype=dtype), rng.integers(0, count, n)
    peer = functools.partial(
        frame_of(X, y, g=ids).group_by("g").agg, polars_ds.lin_reg(*"abc", target="y", add_bias=True)
    )
    return lambda: jaxols.fit_groups(X, y, ids).stderr, {"polars-ds": peer}


def from_products(sums):
    return jnp.linalg.solve(sums[:, :-1, :-1], sums[:, :-1, -1:])


def traced(ours, total):
    """The peer sums each row's products in some way, and solves."""
    X, y = map(jnp.asarray, problem(500_009, 3))
    ids, Z = jnp.arange(len(y)) // 101, jnp.c_[with_constant(X), y]
    ours, theirs = jax.jit(ours), jax.jit(lambda Z, ids: from_products(total(Z[:, None] * Z[..., None], ids)))
    return lambda: ours(X, y, ids).stderr, {"hand-written JAX": lambda: theirs(Z, ids)}


def windows(n, rows, dtype=np.float64, **options):
    X, y = problem(n, 3, dtype=dtype)
    peer = functools.partial(
        frame_of(X, y).select, polars_ds.rolling_lin_reg(*"abc", target="y", window_size=rows, add_bias=True)
    )
    return lambda: jaxols.fit_rolling(X, y, **{"window": rows} | options).stderr, {f"polars-ds, window {rows}": peer}


def moments():
    X, y = problem(1_000_003, 3)
    return lambda: jaxols.Moments.of(X, y).fit().stderr, {
        "NumPy": functools.partial(peers.numpy_normal_equations, with_constant(X), y)
    }


def table(n, formula):
    frame = frame_of(*problem(n, 3)).to_pandas().assign(g=pd.Series(list("pqrstuv")).sample(n, replace=True).values)
    return lambda: jaxols.ols(formula, frame).tidy(), {"statsmodels": lambda: smf.ols(formula, frame).fit().conf_int()}


def after_the_fit(name):
    X, y = problem(5003, 211, 3)
    A, fit = with_constant(X), jaxols.fit(X, y)
    pvalues = fit.pvalue.ravel()
    ours, theirs = {
        "predict": (lambda: fit.predict(X), lambda: A @ fit.coef[..., None]),
        "loss": (lambda: jaxols.loss(fit.coef, X, y), lambda: ((y - (A @ fit.coef[..., None])[..., 0]) ** 2).sum(-1)),
        "diagnose": (lambda: jaxols.diagnose(fit, X, y).leverage, lambda: (A @ np.linalg.inv(A.mT @ A) * A).sum(-1)),
        "adjust_pvalues": (
            lambda: jaxols.adjust_pvalues(pvalues),
            lambda: scipy.stats.false_discovery_control(pvalues),
        ),
        "fama_macbeth": (lambda: jaxols.fama_macbeth(X, y).stderr, lambda: peers.numpy_normal_equations(A, y).std(0)),
        "verify": (lambda: jaxols.verify(fit, X, y), lambda: np.linalg.qr(A)),
    }[name]
    return ours, {"NumPy's QR" if name == "verify" else "NumPy or SciPy": theirs}


def cases():
    def named(shape):
        return " × ".join(map(str, shape))

    for shape in [(1, 5, 1), (7, 13, 3), (333, 37, 5), (997, 129, 11), (10**6, 7, 2), (10**7, 5, 1), (1, 10**7, 3)]:
        yield f"`fit`, {named(shape)}, JAX", functools.partial(batch, shape)
    for shape in [(7, 13, 3), (333, 37, 5), (10**6, 7, 2), (3, 1_000_003, 7)]:
        yield f"`fit`, {named(shape)}, NumPy", functools.partial(batch, shape, layout=np.asarray)
    yield "`fit`, 30011 × 97 × 3, JAX float32", functools.partial(batch, (30011, 97, 3), np.float32)
    for name, layout in {"Fortran order": np.asfortranarray, "strided": strided, "read-only": read_only}.items():
        yield f"`fit`, 30011 × 97 × 3, {name}", functools.partial(batch, (30011, 97, 3), layout=layout)
    yield "`fit`, 9001 × 77 × 3, in `jit`", functools.partial(transformed, lambda solve: solve)
    yield (
        "the same in `vmap`",
        functools.partial(transformed, lambda solve: solve, jax.vmap(lambda *a: jaxols.fit(*a).coef)),
    )
    yield "the same in `grad`", functools.partial(transformed, gradient)
    yield "`fit_groups`, 1009 × 3 in 11 groups", functools.partial(groups, 1009, 11)
    yield "`fit_groups`, 2000003 × 3 in 70001 groups, float32", functools.partial(groups, 2_000_003, 70_001, np.float32)
    yield (
        "`fit_groups`, 500009 × 3 in `jit`",
        functools.partial(
            traced,
            functools.partial(jaxols.fit_groups, num_groups=4951),
            functools.partial(jax.ops.segment_sum, num_segments=4951),
        ),
    )
    yield "`fit_rolling`, 503 × 3", functools.partial(windows, 503, 37)
    yield "`fit_rolling`, 500009 × 3, float32", functools.partial(windows, 500_009, 37, np.float32)
    yield "`fit_rolling`, 500009 × 3, calendar", functools.partial(windows, 500_009, 90, times=np.arange(500_009))
    yield "`fit_rolling`, 500009 × 3, half-life", functools.partial(windows, 500_009, 37, window=None, halflife=20)
    yield (
        "`fit_rolling`, 500009 × 3, expanding in `jit`",
        functools.partial(traced, lambda X, y, _: jaxols.fit_rolling(X, y), lambda products, _: products.cumsum(0)),
    )
    yield "`Moments`, 1000003 × 3", moments
    yield "`ols`, 211 rows", functools.partial(table, 211, "y ~ a + b + c")
    yield "`ols`, 1000003 rows, `a * g` with 7 levels", functools.partial(table, 1_000_003, "y ~ a * g")
    for name in ("predict", "loss", "diagnose", "adjust_pvalues", "fama_macbeth", "verify"):
        yield f"`{name}`, 5003 × 211 × 3, NumPy", functools.partial(after_the_fit, name)


if __name__ == "__main__":
    comparisons("Other shapes and interfaces")
    for case, jobs in cases():
        if any(word in case for word in sys.argv[1:] or [""]):
            compare(case, *jobs(), budget=0.4)
