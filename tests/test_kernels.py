"""The CPU kernels: against plain XLA, beside guard pages, on other processors, and stage by stage."""

import ctypes
import itertools
import math
import mmap
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import Status
from jaxols.backends import threads
from jaxols.backends.cpu import allocation, calls, kernel, machine, passes
from jaxols.moments.double_word import EQUILIBRATION
from jaxols.solve import stages
from jaxols.solve.refinement import REFINEMENT
from tests.reference import errors, hard_problem, statsmodels_fit

pytestmark = pytest.mark.kernels

STAGES = {stages.PLAIN: "plain", EQUILIBRATION: None, stages.DOUBLE_WORD: "double-word", REFINEMENT: "refinement"}


@pytest.fixture(params=["host", "avx2"])
def processor(request, monkeypatch):
    if request.param == "avx2":
        if platform.machine() != "x86_64":
            pytest.skip("needs an x86-64 processor")
        haswell = machine.described(machine.host().triple, "haswell", "+avx2,+fma,+f16c")
        monkeypatch.setattr(machine, "host", lambda: haswell)


@pytest.fixture
def ran(monkeypatch):
    """Gets the name of each stage that runs, whether its design was shared, and its number of fits."""
    seen, run = [], passes.run

    def spy(reading, plan, rows, given, batch, wanted=None, reuse={}):  # noqa: B006
        if STAGES.get(reading):
            seen.append((STAGES[reading], plan.shared, int(math.prod(batch.shape) if wanted is None else wanted.sum())))
        return run(reading, plan, rows, given, batch, wanted, reuse)

    monkeypatch.setattr(passes, "run", spy)
    return seen


def awkward(rng, fits, n, p, shared=False, weighted=False):
    """Easy fits, then one for each way to leave the plain stage or to fail."""
    X, y = rng.normal(size=(1 if shared else fits, n, p)) + rng.normal(0, 30, p), rng.normal(size=(fits, n))
    y += X.mean(-1)
    y[1], y[2, : n // 3], y[3, n // 2], y[4], y[5] = X[1 % len(X)].sum(-1), np.nan, np.inf, np.nan, 0.5
    X[0, 1, 0] = np.nan
    if not shared:
        X[6, :, 0], X[7, :, -1], X[8, :, 0] = 3, 2 * X[7, :, 0], X[8, :, -1] + 1e-5 * X[8, :, 0]
    weights = rng.choice([0, 0.5, 3, np.nan], (len(X), n), p=[0.05, 0.45, 0.45, 0.05]) if weighted else None
    if weighted and not shared:
        weights[9, 2] = -1
    return X, y, weights


def layouts(a):
    """The same values, lying in memory in several ways."""
    padded = np.zeros([2 * size + 1 for size in a.shape], a.dtype)
    unaligned = np.zeros(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape)
    views = padded[(slice(1, None, 2),) * a.ndim], padded.copy()[tuple(map(slice, a.shape))], unaligned
    for view in views:
        view[...] = a
        yield view
    yield np.flip(np.flip(a).copy())
    for order in itertools.permutations(range(a.ndim)):
        yield a.transpose(order).copy().transpose(np.argsort(order))


def assert_identical(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_array_equal(a, b)


CASES = [  # fits, n, p, type, intercept, weighted, shared, ridge
    (13, 41, 3, np.float64, True, False, False, 0),
    (19, 70, 9, np.float64, False, True, True, 0),
    (11, 37, 2, np.float32, True, True, False, 0.3),
    pytest.param(10, 17001, 1, np.float64, True, True, False, 0, marks=pytest.mark.slow),
    pytest.param(21, 150, 19, np.float64, False, False, False, 2.0, marks=pytest.mark.slow),
    pytest.param(35, 5003, 17, np.float32, True, False, True, 0, marks=pytest.mark.slow),
    pytest.param(10, 203, calls.WIDE + 3, np.float64, True, True, False, 0, marks=pytest.mark.slow),
    pytest.param(10, 303, calls.WIDE + 9, np.float64, True, False, True, 5.0, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("fits", "n", "p", "dtype", "intercept", "weighted", "shared", "ridge"), CASES)
def test_kernels_agree_with_plain_xla(
    rng, processor, monkeypatch, fits, n, p, dtype, intercept, weighted, shared, ridge
):
    for _ in range(3):
        X, y, weights = jax.tree.map(dtype, awkward(rng, fits, n, p, shared, weighted))
        found = jaxols.fit(X, y, weights=weights, intercept=intercept, ridge=ridge)
        with monkeypatch.context() as patch:
            patch.setenv("JAXOLS_BACKEND", "xla")
            expected = jaxols.fit(X, y, weights=weights, intercept=intercept, ridge=ridge)

        near_a_threshold = (found.cond > 1e3) & (dtype == np.float32) | (expected.status == Status.ILL_CONDITIONED)
        assert_array_equal(found.status[~near_a_threshold], expected.status[~near_a_threshold])
        assert_array_equal(found.nobs, expected.nobs)
        compared = (found.status == expected.status) & (found.status <= Status.RANK_DEFICIENT)
        assert compared.sum() >= fits - 6
        digits, rounding = (1e-8, 1e-11) if dtype == np.float64 else (2e-3, 1e-3)
        for i in np.flatnonzero(compared):
            assert_allclose(found.coef[i], expected.coef[i], 0, digits * np.nanmax(abs(expected.coef[i]), initial=1))
            for name in ("stderr", "r2", "sigma", "df_resid"):
                assert_allclose(getattr(found, name)[i], getattr(expected, name)[i], 1e-6 + digits, rounding)
        assert_allclose(found.loglik[0], expected.loglik[0], digits)
        for arrays in zip(layouts(X), itertools.cycle(layouts(y))):
            assert_identical(jaxols.fit(*arrays, weights=weights, intercept=intercept, ridge=ridge), found)


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, np.int32, np.uint64, np.float16, jnp.bfloat16, jnp.float8_e4m3fn, "masked"]
)
def test_every_number_type_is_read_where_it_lies(rng, dtype):
    X = rng.integers(0, 2 if dtype is bool else 16, (11, 29, 2))
    y, missing = rng.normal(size=(11, 29)), rng.random(X.shape) < 0.1 * (dtype == "masked")
    expected = [statsmodels_fit(a, b).bse for a, b in zip(np.where(missing, np.nan, X), y, strict=True)]
    for a in layouts(X if dtype == "masked" else X.astype(dtype)):
        assert_allclose(jaxols.fit(np.ma.array(a, mask=missing) if dtype == "masked" else a, y).stderr, expected, 1e-11)


def test_any_batch_axes_broadcast(rng):
    X, y, weights = rng.normal(size=(3, 1, 2, 30, 9)), rng.normal(size=(11, 1, 30)), rng.uniform(size=(2, 1, 1, 1, 30))
    y[4, 0, 7], y[5, 0] = np.nan, X[1, 0, 1].sum(-1)
    fit = jaxols.fit(X, y, weights=weights)
    for h, i, j, k in np.ndindex(fit.shape):
        reference = statsmodels_fit(X[i, 0, k], y[j, 0], weights[h, 0, 0, 0])
        assert_allclose(fit[h, i, j, k].coef, reference.params, atol=1e-11)
        assert_allclose(fit[h, i, j, k].cov, reference.cov_params(), atol=1e-11)


def test_logarithms_of_weights_of_any_size(rng):
    x, y = rng.normal(size=(2, 2000, 3))
    weights = np.exp(rng.uniform(-600, 600, (2000, 1))) * rng.uniform(0.5, 2, (2000, 3))
    assert_allclose(jaxols.fit_line(x, y, weights=weights)._solution.log_weight, np.log(weights).sum(1), 1e-15, 1e-13)


def guarded(size, at_end):
    """Bytes that touch a page which may be neither read nor written, and their address."""
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, length + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + length):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (length - size) * at_end
    return allocation.Bytes(pages[start : start + size], pages.ctypes.data + start)


@pytest.fixture
def guard(monkeypatch):
    """guard(at_end) puts each result and scratch area beside a guard page, and returns what copies an input so."""
    allocate = allocation.Outputs.allocate

    def each_apart(outputs, reuse):
        own = {
            a.name: np.ndarray(a.shape, a.dtype, allocation.aligned(math.prod(a.shape) * a.dtype.itemsize)[0])
            for a in outputs.arrays
        }
        return allocate(
            outputs, own | {name: a for name, a in reuse.items() if name in own and a.shape == own[name].shape}
        )

    def guard(at_end, order="C"):
        def beside_a_guard(a):
            copy = np.ndarray(a.shape, a.dtype, guarded(a.nbytes, at_end)[0], order=order)
            copy[...] = a
            return copy

        monkeypatch.setattr(allocation, "aligned", lambda size: guarded(int(size), at_end))
        return beside_a_guard

    monkeypatch.setattr(allocation.Outputs, "allocate", each_apart)
    monkeypatch.setattr(allocation, "_KEPT_SCRATCH", -1)
    monkeypatch.setattr(allocation, "_free_scratch", [])
    return guard


def every_job(X, y, ids, times):
    """Results of each kind of pass over tables, for one series."""
    clustered = jaxols.fit_groups(X, y, ids, cov=jaxols.Cluster(times % 3))
    windows = [jaxols.fit_rolling(X, y, 70, min_obs=1), jaxols.fit_rolling(X, y, 500, times=times, halflife=99)]
    whole = jaxols.fit(X, y, cov=jaxols.HAC(3))
    return [fit.stderr for fit in (clustered, *windows, whole)], whole.residuals(X, y), jaxols.verify(whole, X, y)


@pytest.mark.parametrize("p", [2, pytest.param(calls.WIDE + 1, marks=pytest.mark.slow)])
def test_nothing_beside_a_table_is_touched(rng, processor, guard, p):
    for n, at_end, order in itertools.product([1, 5, 333, 4500 if p == 2 else 401], [False, True], "CF"):
        X, y, times = rng.normal(size=(n, p)), rng.normal(size=n), np.cumsum(rng.integers(1, 3, n))
        X[n // 2 : n // 2 + 99, 0], ids = 7, rng.integers(0, 4, n) * (rng.random(n) < 0.05)
        found = every_job(*map(guard(at_end, order), (X, y, ids, times)))
        if n > 300:
            assert_allclose(found[0][-1], statsmodels_fit(X, y, cov_type="HAC", cov_kwds={"maxlags": 3}).bse)
            assert_allclose(found[0][1][-1], statsmodels_fit(X[-70:], y[-70:]).bse)
            assert found[2].ok


def test_tables_give_the_same_on_any_threads_and_in_any_layout(rng, monkeypatch):
    n = 70_001
    X, y, times = rng.normal(size=(n, 2)), rng.normal(size=n), np.cumsum(rng.integers(1, 3, n))
    ids = rng.integers(0, 900, n) * (rng.random(n) < 0.5)
    expected = every_job(X, y, ids, times)
    for cores, own_X, own_y in zip([1, 3, 16, 5, 2], layouts(X), layouts(y), strict=False):
        monkeypatch.setattr(threads, "cores", lambda cores=cores: cores)
        assert_identical(every_job(own_X, own_y, ids, times), expected)


def test_host_arrays_never_wait_for_xla(rng, compilations):
    for n in (90, 777):
        X, y, ids = rng.normal(size=(n, 2)), rng.normal(size=n), rng.integers(0, 4, n)
        every_job(X, y, ids, np.arange(n))
        fit, moments = jaxols.fit(X, y, cov="HC3"), jaxols.Moments.of(X, y)
        diagnostics = jaxols.diagnose(fit, X, y)
        _ = fit.summary(), fit.cov, fit.predict_interval(X), fit.t_test([0, 1, 1]), fit.wald_test(np.eye(2, 3))
        _ = [getattr(diagnostics, name) for name in dir(diagnostics) if not name.startswith("_")]
        _ = jaxols.loss(fit.coef, X, y), (moments.decay(0.5) + moments).fit().pvalue
    assert not compilations


@pytest.mark.parametrize(
    ("p", "dtype", "shared"),
    [(3, np.float64, False), (9, np.float64, True), (17, np.float32, False), (calls.WIDE + 3, np.float64, False)],
)
def test_nothing_beside_the_arrays_is_touched(rng, processor, guard, p, dtype, shared):
    for n, at_end, order in itertools.product([3, 7, 2 * p + 9, 16391], [False, True], "CF"):
        X, y, weights = map(guard(at_end, order), map(dtype, awkward(rng, 11, n, p, shared, weighted=True)))
        fit = jaxols.fit(X, y, weights=weights)
        if n > 2 * p:
            reference = statsmodels_fit(*(np.float64(a[-1]) for a in (X, y, weights)))
            assert_allclose(fit.stderr[-1], reference.bse, 1e-9 if dtype == np.float64 else 1e-6)
        else:
            assert fit.status[4] == Status.TOO_FEW_ROWS


def test_kernels_compile_for_aarch64(rng, monkeypatch):
    signatures, describe = set(), calls.compiled
    monkeypatch.setattr(calls, "compiled", lambda signature: signatures.add(signature) or describe(signature))
    calls.describe.cache_clear()
    for p, shared in [(3, False), (9, True), (calls.WIDE + 3, False)]:
        X, y, weights = awkward(rng, 11, 2 * p + 9, p, shared, weighted=True)
        jaxols.fit(X, y, weights=weights)
    assert {signature.reading for signature in signatures} == set(STAGES)
    every_job(X[1, :, :2], y[1], np.arange(len(y[1])) % 2, np.arange(len(y[1])))
    arm = machine.described("aarch64-unknown-linux-gnu", "neoverse-n1", "")
    for signature in signatures:
        assembly = machine.assembly(kernel.emit(signature._replace(machine=arm)).text, arm)
        assert ".2d" in assembly  # vectors of doubles
        called = {line.split()[1] for line in assembly.splitlines() if line.split()[:1] == ["bl"]}
        assert all(name.startswith(("load.", "store.", "copy.", "memcpy", "fits")) for name in called), called


@pytest.mark.parametrize(
    ("fits", "n", "p", "shared"), [(3001, 41, 3, False), (11, 50001, 3, False), (3001, 70, 9, True)]
)
def test_results_depend_neither_on_the_threads_nor_on_other_fits(rng, monkeypatch, fits, n, p, shared):
    X, y, _ = awkward(rng, fits, n, p, shared)
    expected = jaxols.fit(X, y)
    for cores in (1, 3, 16):
        monkeypatch.setattr(threads, "cores", lambda cores=cores: cores)
        assert_identical(jaxols.fit(X, y), expected)
    for i, junk in itertools.product([0, 1, 2, 8], [0.0, np.nan, 1e300]):
        is_other = np.arange(fits)[:, None] != i
        found = jaxols.fit(X if shared else np.where(is_other[..., None], junk, X), np.where(is_other, junk, y))
        assert_identical(found[i], expected[i])


@pytest.mark.parametrize(
    ("options", "dtype", "expected"),
    [
        ({"cond": 3, "offset": 1e9}, np.float64, ["plain"]),
        ({"cond": 200}, np.float64, ["plain", "refinement"]),
        ({"cond": 1, "noise": 0}, np.float64, ["plain", "refinement"]),
        ({"cond": 1e7}, np.float64, ["plain", "double-word"]),
        ({"cond": 1e7, "noise": 0}, np.float64, ["plain", "double-word", "refinement"]),
        ({"cond": 1e4}, np.float32, ["plain"]),
        ({"cond": 1, "noise": 0}, np.float32, ["plain"]),
    ],
)
def test_a_fit_gets_only_the_stages_that_it_needs(rng, ran, options, dtype, expected):
    X, y = map(dtype, hard_problem(rng, 60, 3, **options))
    fit = jaxols.fit(X, y)
    assert [name for name, _, _ in ran] == expected
    assert fit.status == Status.OK
    assert (np.array(errors(fit.coef, fit.stderr, X, y)) < (1e-9 if dtype == np.float64 else 1e-5)).all()


def test_a_shared_design_is_shared_in_every_stage(rng, ran):
    X, _ = hard_problem(rng, 60, 9, 1e7)
    y = rng.normal(size=(40, 60))
    y[3] = X.sum(-1)
    fit = jaxols.fit(X, y)
    assert ran == [("plain", True, 40), ("double-word", True, 40), ("refinement", True, 1)]
    assert fit._solution.root.strides[0] == 0

    ran.clear()
    y[5, 7] = np.nan
    assert_array_equal(jaxols.fit(X, y).coef[:5], fit.coef[:5])
    assert [call for call in ran if not call[1]] == [("plain", False, 1), ("double-word", False, 1)]


def test_a_training_step_factors_once_and_skips_the_covariance(rng, monkeypatch):
    plans, run = [], passes.run
    monkeypatch.setattr(passes, "run", lambda reading, plan, *a, **k: plans.append(plan) or run(reading, plan, *a, **k))
    X, y, new = (jnp.float32(rng.normal(size=shape)) for shape in [(3, 12, 20), (3, 5, 12), (3, 7, 20)])

    def by_hand(X, y, new, ridge):
        centred = X - X.mean(0)
        slopes = jnp.linalg.solve(centred.T @ centred + ridge * jnp.eye(20), centred.T @ y.T)
        return ((new - X.mean(0)) @ slopes + y.mean(1)).T

    def gradient(head):
        def loss(X, y, ridge):
            return (jax.vmap(head, (0, 0, 0, None))(X, y, new, ridge) ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(X, y, 0.5)

    found = jax.block_until_ready(gradient(lambda X, y, new, ridge: jaxols.fit(X, y, ridge=ridge).predict(new)))
    assert [(plan.shared, plan.coef_only) for plan in plans] == [(True, True)]
    for a, b in zip(found, gradient(by_hand), strict=True):
        assert_allclose(a, b, atol=1e-4 * abs(b).max())


def test_a_new_shape_compiles_nothing(rng, compilations):
    def fits(count, n):
        X, y = rng.normal(size=(count, n, 5)), rng.normal(size=(count, n))
        for arrays in [(X, y), (X[0], y[0]), (np.asfortranarray(X), y), jax.device_put((X, y))]:
            with jax.enable_x64(True):
                assert (np.asarray(jaxols.fit(*arrays).status) == Status.OK).all()

    with jax.enable_x64(True):
        fits(3, 50)
        kernels = calls.compiled.cache_info().misses
        for shape in [(1, 30), (700, 33), (2, 100_003)]:
            fits(*shape)
    assert calls.compiled.cache_info().misses == kernels
    assert not compilations
