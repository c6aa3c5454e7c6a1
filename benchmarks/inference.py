"""Time robust errors, p-values and intervals beside NumPy, SciPy and statsmodels, on the CPU.

python benchmarks/inference.py
"""

import functools
import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
import scipy.special
import statsmodels.api as sm
from cpu import header, ms, row, with_constant

import jaxols
from jaxols.timing import full_fit, race, random_problem

FITS, ROWS, COLUMNS, LAGS, LOOPED = 20000, 252, 4, 5, 50
MONTHS = np.arange(ROWS) // 21
KINDS = {
    "HC1": ("HC1", {"cov_type": "HC1"}),
    "HC3": ("HC3", {"cov_type": "HC3"}),
    "HAC": (jaxols.HAC(LAGS), {"cov_type": "HAC", "cov_kwds": {"maxlags": LAGS}}),
    "clusters": (jaxols.Cluster(MONTHS), {"cov_type": "cluster", "cov_kwds": {"groups": MONTHS}}),
}


def numpy_errors(A, y, kind):
    """The same estimator by batched matrix products, in chunks that stay in the cache."""
    n, k = A.shape[1:]
    members = (np.unique(MONTHS)[:, None] == MONTHS).astype(float)

    def chunk(A, y):
        bread = np.linalg.inv(A.mT @ A)
        residuals = y[..., None] - A @ (bread @ (A.mT @ y[..., None]))
        if kind == "HC3":
            residuals /= 1 - np.einsum("bnk,bnk->bn", A @ bread, A)[..., None]
        scores = members @ (A * residuals) if kind == "clusters" else A * residuals
        meat = scores.mT @ scores
        for lag in range(1, LAGS + 1) if kind == "HAC" else ():
            cross = (1 - lag / (LAGS + 1)) * (scores[:, lag:].mT @ scores[:, :-lag])
            meat += cross + cross.mT
        factor = {"HC1": n / (n - k), "clusters": len(members) / (len(members) - 1) * (n - 1) / (n - k)}.get(kind, 1)
        return np.sqrt(factor * np.einsum("bij,bij->bi", bread @ meat, bread))

    return np.concatenate([chunk(A[i : i + 200], y[i : i + 200]) for i in range(0, len(y), 200)])


def statsmodels_loop(A, y, options):
    return [sm.OLS(y[i], A[i]).fit(**options).bse for i in range(LOOPED)]


def main():
    X, y = random_problem(FITS, ROWS, COLUMNS, np.float64)
    A, host_y = with_constant(np.asarray(X)), np.array(y)
    print(f"jax {jax.__version__}, {os.cpu_count()} cores, float64")
    columns = ("jaxols", "over classical", "NumPy", "speed-up", "statsmodels", "speed-up")
    header(f"Robust errors, {FITS} × {ROWS} × {COLUMNS} (ms)", "kind", *columns)
    for name, (cov, options) in KINDS.items():
        jobs = {
            "classical": functools.partial(full_fit, X, y),
            "ours": functools.partial(full_fit, X, y, cov=cov),
            "numpy": functools.partial(numpy_errors, A, host_y, name),
            "loop": functools.partial(statsmodels_loop, A, host_y, options),
        }
        np.testing.assert_allclose(jobs["ours"]()[1], jobs["numpy"]())
        classical, ours, numpy, loop = race(jobs, budget=0.6).values()
        loop *= FITS / LOOPED
        row(name, ms(ours), f"{ours / classical:.1f}", ms(numpy), f"{numpy / ours:.1f}", ms(loop), f"{loop / ours:.0f}")

    header("Reading the inference of that batch (ms)", "field", "result", "jaxols", "SciPy", "speed-up")
    for kind, fit in {"JAX": jaxols.fit(X, y), "NumPy": jaxols.fit(np.asarray(X), host_y)}.items():
        coef, stderr, df = np.asarray(fit.coef), np.asarray(fit.stderr), np.asarray(fit.df_resid, float)[:, None]
        for name, (ours, theirs) in readers(fit, coef, stderr, df).items():
            np.testing.assert_allclose(ours(), theirs(), atol=1e-12)
            ours, theirs = race({"ours": ours, "theirs": theirs}).values()
            row(name, kind, ms(ours), ms(theirs), f"{theirs / ours:.1f}")


def readers(fit, coef, stderr, df):
    def interval():
        half = scipy.special.stdtrit(df, 0.975) * stderr
        return np.stack([coef - half, coef + half], -1)

    return {
        "pvalue": (lambda: fit.pvalue, lambda: 2 * scipy.special.stdtr(df, -abs(coef / stderr))),
        "conf_int": (fit.conf_int, interval),
    }


if __name__ == "__main__":
    main()
