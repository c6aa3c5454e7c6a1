"""NIST's certified values, and the promise of Status.OK against mpmath."""

import json
from fractions import Fraction

import jax
import numpy as np
import pytest

import jaxols
from jaxols import Status
from jaxols.backends import dispatch
from jaxols.core.backend import Batch, Job
from jaxols.core.passes import Pass
from jaxols.core.rows import Plan, Rows
from jaxols.moments.double_word import Equilibration, double_word_noise, double_word_terms, given_equilibration
from jaxols.moments.moments import Origin, Scale, Units, plain_noise, plain_terms
from tests.reference import errors, hard_batch, hard_problem

NIST = ["norris", "pontius", "noint1", "noint2", "filip", "longley", *(f"wampler{i}" for i in range(1, 6))]
PROMISE = {np.float64: (1e-9, 1e-6), np.float32: (1e-3, 1e-3)}


@pytest.mark.parametrize("name", NIST)
def test_nist(data, name):
    certified = json.loads((data / "nist/certified.json").read_text())[name]
    y, *columns = np.loadtxt(data / f"nist/{name}.csv", delimiter=",", skiprows=1).T
    X = np.stack([columns[0] ** k for k in range(1, certified["degree"] + 1)] if certified["degree"] else columns, 1)
    fit = jaxols.fit(X, y, intercept=certified["intercept"])
    assert fit.status == Status.OK
    np.testing.assert_allclose(fit.coef, certified["coef"], rtol=1e-7 if name == "filip" else 1e-13)
    rounding = 0 if any(certified["coef_sd"]) else 4e-16 * abs(y).max()
    np.testing.assert_allclose(fit.stderr, certified["coef_sd"], rtol=1e-7 if name == "filip" else 1e-12, atol=rounding)
    np.testing.assert_allclose(fit.r2, certified["r_squared"], rtol=1e-9)


def assert_promise(fit, X, y, weights=None, intercept=True):
    for i in np.flatnonzero(np.asarray(fit.status) == Status.OK):
        own = None if weights is None else weights[i]
        found = errors(np.asarray(fit.coef)[i], np.asarray(fit.stderr)[i], X[i], y[i], own, intercept)
        assert (np.array(found) <= PROMISE[fit.coef.dtype.type]).all(), (i, found)


@pytest.mark.parametrize(
    ("dtype", "n", "p", "intercept", "weighted"),
    [
        (np.float64, 30, 3, True, False),
        (np.float32, 30, 3, True, False),
        (np.float64, 20, 2, False, True),
        (np.float64, 25, 10, True, True),
    ],
)
def test_ok_is_a_promise(rng, dtype, n, p, intercept, weighted):
    X, y = hard_batch(rng, 256 if p < 10 else 64, n, p, dtype)
    weights = 10 ** rng.normal(0, 2, y.shape) if weighted else None
    fit = jaxols.fit(X, y, weights=weights, intercept=intercept)
    assert (fit.status == Status.OK).mean() > 0.4
    assert_promise(fit, X, y, weights, intercept)
    assert jaxols.verify(fit, X, y, weights=weights).ok[fit.status == Status.OK].all()


@pytest.mark.usefixtures("x64")
def test_the_promise_holds_inside_jit_and_vmap(rng):
    X, y = hard_batch(rng, 256, 30, 3, np.float64)
    fit = jax.jit(jax.vmap(jaxols.fit))(X, y)
    np.testing.assert_array_equal(fit.status, jaxols.fit(X, y).status)
    assert_promise(fit, X, y)


def test_condition_numbers_up_to_1e9_are_ok(rng):
    kinds = ["random", "orthogonal", "weak"]
    conds = np.r_[np.geomspace(1, 1e9, 192), np.full(64, 1e9)]
    problems = [hard_problem(rng, 30, 3, c, scale=100, noise=i % 2, kind=kinds[i % 3]) for i, c in enumerate(conds)]
    X, y = map(np.stack, zip(*problems, strict=True))
    fit = jaxols.fit(X, y)
    assert (fit.status == Status.OK).all()
    assert (fit.cond < 2 * conds).all()
    assert np.median(conds / fit.cond) < 3
    assert_promise(fit, X, y)


def products(plan, totals, *_):
    return totals["zz"]


def summed(backend, options, operands, ndim):
    (reading, plan), (rows, given) = options, operands
    return backend.run(reading, plan, rows, given, Batch(rows.batch_shape, rows.shape[2]))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("n", "p"), [(31, 2), (1000, 2), (16384, 2), (16384, 50)])
def test_the_noise_of_the_sums_is_within_its_calibration(rng, n, p):
    values, counts = rng.uniform(0.1, 1, (16, 2, p)), rng.integers(1, n // 8, 16)
    X = np.stack([np.repeat(own, [count, n - count], 0) for own, count in zip(values, counts, strict=True)])
    plan, rows = Plan.of(True, X.dtype), Rows(X, X[..., 0])
    origin, unit = Origin(np.zeros((1, p)), np.zeros(1)), np.zeros(1, np.int32)
    found = Equilibration(origin, Scale(Units(unit, np.zeros((1, p), np.int32), unit), None, None))

    def run(prepare, terms, given):
        return dispatch.run(Job(summed, (Pass(prepare, terms, products), plan)), (rows, given), 1, X.dtype)

    plain = run(lambda plan, sample, given: given, plain_terms, origin)
    pair = run(given_equilibration, double_word_terms, (found, None))
    for words, noise in [([plain], 2 * plain_noise(plan, n)), ([pair.hi, pair.lo], double_word_noise(X.dtype, n))]:
        words = np.asarray(words)
        for i, ((a, b), count) in enumerate(zip(values[:, :, 0], counts.tolist(), strict=True)):
            exact = count * Fraction(a) ** 2 + (n - count) * Fraction(b) ** 2
            error = abs(sum(map(Fraction, words[:, i, 1, 1])) / exact - 1)
            assert error <= noise.item()


def test_a_condition_number_of_1e13_is_not_ok(rng):
    X, y = map(np.stack, zip(*(hard_problem(rng, 30, 3, 1e13) for _ in range(256)), strict=True))
    fit = jaxols.fit(X, y)
    assert (fit.status == Status.ILL_CONDITIONED).all()
    assert np.isfinite(fit.coef).all()


@pytest.mark.parametrize(("dtype", "unit"), [(np.float64, 1e200), (np.float32, 1e25)])
def test_units_whose_squares_leave_the_range(rng, dtype, unit):
    X, y = rng.normal(size=(256, 30, 3)), rng.normal(size=(256, 30))
    X[0, :, 0], y[0] = np.resize([-1, 0, 1], 30), np.resize([-2, 0, 2], 30)  # every plain sum of these is zero
    units = np.where(np.arange(256) % 2, unit, 1 / unit)
    fit, plain = (
        jaxols.fit((X * units[:, None, None]).astype(dtype), (y * units[:, None]).astype(dtype)),
        jaxols.fit(X, y),
    )
    assert (fit.status == Status.OK).all()
    np.testing.assert_allclose(fit.coef[:, 1:], plain.coef[:, 1:], atol=1e-5)
    np.testing.assert_allclose(fit.stderr[:, 1:], plain.stderr[:, 1:], atol=1e-5)


def test_integers_are_shifted_before_they_are_rounded(rng):
    steps = rng.integers(0, 1000, (2, 40))
    y = 3 * steps + np.array([[0], [1]]) * rng.integers(0, 50, (2, 40))
    fit, small = jaxols.fit_line(2**62 + steps, -(2**61) + y), jaxols.fit_line(steps, y)
    np.testing.assert_allclose(fit.coef[:, 1], small.coef[:, 1], rtol=1e-13)
    np.testing.assert_allclose(fit.sigma, small.sigma, rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(fit.residuals(2**62 + steps, -(2**61) + y), small.residuals(steps, y), atol=1e-9)


def test_int32_timestamps_in_float32(rng):
    steps = np.arange(40) * 7
    y = (steps / 100 + rng.normal(size=40)).astype(np.float32)
    fit = jaxols.fit_line(jax.numpy.asarray(1_700_000_000 + steps, np.int32), jax.numpy.asarray(y))
    assert fit.coef.dtype == np.float32
    np.testing.assert_allclose(fit.coef[1], np.polyfit(steps, y.astype(float), 1)[0], rtol=1e-5)


def test_ok_is_a_promise_where_huge_terms_cancel_to_a_nearly_exact_fit(rng):
    problems = [hard_problem(rng, 30, 3, c, noise=0, outlier=1e3, kind="weak") for c in np.geomspace(1e7, 1e11, 256)]
    X, y = map(np.stack, zip(*problems, strict=True))
    fit = jaxols.fit(X, y)
    assert (fit.status[fit.cond < 5e8] == Status.OK).all()
    assert_promise(fit, X, y)
