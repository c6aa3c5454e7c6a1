"""Exact answers from mpmath, hard problems to ask them of, and what Status.OK promises about the difference."""

from typing import NamedTuple

import jax
import mpmath
import numpy as np
import statsmodels.api as sm


class Exact(NamedTuple):
    coef: np.ndarray
    stderr: np.ndarray
    unit_error: np.ndarray


def exact_fit(X, y, weights=None, intercept=True, ridge=0):
    with mpmath.workdps(120):
        mp = np.vectorize(lambda value: mpmath.mpf(value), otypes=[object])
        A = mp(np.c_[np.ones((len(y), int(intercept)), object), X.astype(object)])
        y, w = mp(y.astype(object)), mp(np.ones(len(y)) if weights is None else weights.astype(object))
        penalty = mp(float(ridge) * (np.arange(A.shape[1]) >= intercept))
        size = np.array([mpmath.sqrt(square) for square in (A * A).T @ w + penalty])
        A = A / size
        gram = (A.T * w) @ A
        penalty = np.diag(penalty / size**2)
        inverse = np.array((mpmath.matrix((gram + penalty).tolist()) ** -1).tolist())
        coef = inverse @ ((A.T * w) @ y)
        hat = inverse @ gram
        df = int((w > 0).sum()) - 2 * hat.trace() + (hat @ hat).trace()
        sigma = mpmath.sqrt(w @ (y - A @ coef) ** 2 / df)
        unit = np.array([mpmath.sqrt(variance) for variance in (hat @ inverse).diagonal()]) / size
        return Exact(*(np.array(a, float) for a in (coef / size, unit * sigma, unit)))


def errors(coef, stderr, X, y, weights=None, intercept=True, ridge=0):
    """The errors of the coefficients and of the standard errors, on the scales of the promise."""
    exact, eps = exact_fit(X, y, weights, intercept, ridge), np.finfo(coef.dtype).eps
    columns = np.c_[np.ones((len(y), int(intercept))), X, y].astype(float)
    top = abs(columns).max(0)
    w = np.ones(len(y)) if weights is None else weights.astype(float)
    size = top * np.sqrt(np.average((columns / top) ** 2, 0, w))
    shifted = (columns - columns[w.argmax()]) / top
    spread = top * np.sqrt(np.average((shifted - np.average(shifted, 0, w)) ** 2, 0, w))
    miss = abs(coef - exact.coef)
    coef_error = max((miss * s[:-1]).max() / max((abs(exact.coef) * s[:-1]).max(), s[-1]) for s in (spread, size))
    rounding = 4 * eps * size[-1] * np.sqrt(w.mean()) * exact.unit_error
    return coef_error, (np.maximum(abs(stderr - exact.stderr) - rounding, 0) / np.maximum(exact.stderr, rounding)).max()


def hard_problem(rng, n, p, cond, *, offset=0.0, scale=0, outlier=1.0, noise=1.0, kind="random"):
    """A design with this condition number after centring, and a response."""
    basis = np.linalg.qr(np.c_[np.ones(n), rng.normal(size=(n, p + 1))])[0] * np.sqrt(n)
    rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
    X = basis[:, 1:-1] * np.geomspace(1, 1 / cond, p) @ rotation
    X[0] *= outlier
    coef = rotation[-1] * cond if kind == "weak" else rng.normal(size=p)
    y = X @ coef + noise * (basis[:, -1] if kind == "orthogonal" else rng.normal(size=n))
    units = 10.0 ** rng.uniform(-scale, scale, p + 1)
    return (X + offset * rng.uniform(-1, 1, p)) * units[:-1], (y + offset * rng.uniform(-1, 1)) * units[-1]


def hard_batch(rng, fits, n, p, dtype):
    """Problems that mix every difficulty."""
    cond, offset, scale = (14, 12, 100) if dtype == np.float64 else (7, 5, 12)
    problems, conds = [], 10 ** rng.uniform(0, cond, fits)
    for i in range(fits):
        options = {
            "offset": rng.choice([0, 10 ** rng.uniform(0, offset)]),
            "scale": rng.choice([0, scale]),
            "outlier": rng.choice([1, 1, 1, 10 ** rng.uniform(1, offset)]),
            "noise": rng.choice([1, 1, 0, 10 ** rng.uniform(-cond, 3)]),
            "kind": rng.choice(["random", "random", "orthogonal", "weak"]),
        }
        problems.append(hard_problem(rng, n, p, conds[i], **options))
    X, y = (np.stack(arrays).astype(dtype) for arrays in zip(*problems, strict=True))
    return X, y


def base(n=12):
    """A small series with known answers: the row number, x, y and a second predictor."""
    i = np.arange(n)
    x = (7 * i % 11) / 10 - 0.5
    return i, x, 1 + 1.5 * x + ((3 * i % 7) - 3) / 20, i % 3 - 1.0


def statsmodels_fit(X, y, weights=None, intercept=True, **options):
    weights = np.ones(len(y)) if weights is None else weights
    A = sm.add_constant(X, has_constant="add") if intercept else X
    used = ~np.isnan(np.c_[A, y, weights]).any(1) & (weights != 0)
    return sm.WLS(y[used], A[used], weights[used]).fit(**options)


def faded_fit(X, y, fade, weights=None):
    """Coefficients, standard errors and degrees of freedom of rows that have faded, from the textbook formulas."""
    A, w = np.c_[np.ones(len(y)), X], np.ones(len(y)) if weights is None else weights
    inverse = np.linalg.inv(A.T * fade * w @ A)
    coef, size = inverse @ (A.T * fade * w @ y), fade.sum() ** 2 / (fade**2).sum()
    df = size - A.shape[1]
    variance = (fade * w) @ (y - A @ coef) ** 2 / fade.sum() * size / df
    return coef, np.sqrt(variance * np.diag(inverse @ (A.T * fade**2 * w @ A) @ inverse)), df


def assert_same_fit(found, expected, rtol=1e-8, atol=1e-10):
    np.testing.assert_array_equal(found.status, expected.status)
    for name in ("nobs", "rank", "coef", "stderr", "r2", "sigma"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol, atol, err_msg=name)


def messy_rows(rng, n, p=2):
    """Rows with an offset, gaps, an infinity, and stretches that are constant, collinear or fit exactly."""
    X = rng.normal(size=(n, p)) + 1e3
    y = X.sum(1) + rng.normal(size=n)
    flat, collinear, exact = (slice(start, start + n // 8) for start in rng.integers(0, n, 3))
    X[flat, 0], X[collinear, -1] = 0.7, 2 * X[collinear, 0]
    y[exact] = 3 * X[exact, 0]
    y[rng.random(n) < 0.05], X[rng.random(n) < 0.05, 0], y[rng.integers(n)] = np.nan, np.nan, np.inf
    return X, y


def assert_derivative(function, x, rng, second=False, step=1e-6):
    """Reverse mode against a central difference, in one random direction."""
    direction = jax.tree.map(lambda a: rng.normal(size=np.shape(a)), x)

    def along(t):
        return function(jax.tree.map(lambda a, d: a + t * d, x, direction))

    slope = jax.jit(jax.value_and_grad(jax.grad(along) if second else along))
    np.testing.assert_allclose(slope(0.0)[1], (slope(step)[0] - slope(-step)[0]) / (2 * step), rtol=1e-5)
