import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import HAC, Cluster, Status, fit_groups
from jaxols.backends import selection
from tests.reference import assert_derivative, assert_same_fit, base, messy_rows, statsmodels_fit

NAN = np.nan


def each_group(X, y, ids, count, **options):
    return jaxols.fit(X, np.where(ids == np.arange(count)[:, None], y, NAN), **options)


def test_empty_one_row_and_two_row_groups():
    _, x, y, _ = base()
    y[:2] = NAN
    fit = fit_groups(x, y, [0, 0, 1, 2, 2, *[3] * 7], num_groups=5)
    assert_array_equal(fit.status, [Status.TOO_FEW_ROWS] * 2 + [Status.OK] * 2 + [Status.TOO_FEW_ROWS])
    assert_allclose(fit.coef[2:4], [(1.1375, 1.125), (1.006048, 1.570565)], atol=1e-6)
    assert_allclose(fit.stderr[2:4], [(NAN, NAN), (0.045134, 0.136975)], atol=1e-6)
    assert fit_groups([], [], []).coef.shape == (0, 2)
    assert (fit_groups([], [], [], num_groups=2).status == Status.TOO_FEW_ROWS).all()


@pytest.mark.usefixtures("x64")
def test_each_group_equals_fit_on_its_rows_on_the_host_and_under_jit():
    traced = jax.jit(functools.partial(fit_groups, num_groups=12))
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X, y = messy_rows(rng, 400)
        ids = np.minimum(rng.geometric(0.3, 400), 11)
        ids = [ids, np.sort(ids), (np.arange(400) * 3 + 2) % 7][seed % 3]
        expected = each_group(X, y, ids, 12)
        assert_same_fit(fit_groups(X, y, ids, num_groups=12), expected, atol=1e-7)
        assert_same_fit(traced(X, y, ids), expected, atol=1e-7)
    assert_array_equal(traced(X, y, ids * 3 - 3).nobs, each_group(X, y, ids * 3 - 3, 12).nobs)


def test_a_giant_group_beside_many_tiny_ones(rng):
    ids = rng.permutation(np.r_[np.zeros(600_000, int), np.repeat(np.arange(1, 200_001), 3)])
    x, y = rng.normal(size=(2, len(ids)))
    fit = fit_groups(x, y, ids)
    for group in (0, 1, 200_000):
        expected = statsmodels_fit(x[ids == group], y[ids == group])
        assert_allclose([fit.coef[group], fit.stderr[group]], [expected.params, expected.bse])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["HC3", "HAC", "clusters"])
@pytest.mark.slow
def test_every_covariance(rng, name):
    x, y, w, ids, firms, years = *rng.normal(size=(2, 200)), rng.integers(0, 3, 200), *rng.integers(0, 6, (3, 200))
    y[7] = NAN

    def cov(firms, years):
        return {"HAC": HAC(3), "clusters": Cluster(firms, years)}.get(name, name)

    def fit(x, firms):
        return fit_groups(x, y, ids, weights=w, cov=cov(firms, years))

    own = ids == 4
    expected = jaxols.fit(x[own], y[own], weights=w[own], cov=cov(firms[own], years[own]))
    for found in (fit(x, firms), jax.jit(fit)(x, firms)):
        assert_allclose([found.stderr[4], found.pvalue[4]], [expected.stderr, expected.pvalue])


def test_integers_keep_their_digits_and_each_group_has_its_penalty():
    i, x, y, _ = base()
    ticks = 2**60 + np.round(1000 * y).astype(int)
    assert_allclose(fit_groups(x, ticks, i * 0).coef[0, 1], 1561.755, rtol=1e-6)
    fit = fit_groups(x, y, i % 2, ridge=[0.5, 2])
    own = x[1::2] - x[1::2].mean()
    assert_allclose(fit.coef[1, 1], own @ y[1::2] / (own @ own + 2))


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_gradients_match_differences_and_bad_groups_leak_nothing(rng):
    x, y, w, ids = *rng.normal(size=(2, 90)), rng.uniform(1, 2, 90), np.r_[0, 1, 1, 1, rng.integers(2, 4, 86)]
    y[1], x[9] = np.inf, NAN

    def total(operands):
        x, y, w, ridge = operands
        fit = fit_groups(x, y, ids, weights=w, ridge=ridge)[2:]
        return (fit.coef + fit.stderr).sum() + (fit.r2 + fit.aic).sum()

    assert_derivative(total, (x, y, w, 0.5), rng)


@pytest.mark.usefixtures("x64")
def test_the_gradient_at_a_zero_weight():
    _, x, y, _ = base(5)
    by_y, by_w = jax.grad(lambda y, w: fit_groups(x, y, [0] * 5, weights=w).coef[0, 1], (0, 1))(
        y, jnp.array([1.0, 1, 0, 1, 1])
    )
    assert_allclose(by_y, (-1.090047, 0.236967, 0, 0.805687, 0.047393), atol=1e-6)
    assert_allclose(by_w, (0.056052, 0.002134, -0.109578, -0.063959, 0.005773), atol=1e-6)


def test_inputs_of_many_lengths_share_what_is_compiled(rng, compilations):
    for n in range(100, 4000, 195):
        fit_groups(*rng.normal(size=(2, n)), rng.integers(0, 5 + n // 200, n))
    assert len(compilations) <= (0 if selection.has_cpu_kernels() else 3)


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([0, 1, 2], {"num_groups": 2}, "id 2, but ids must be from 0 to 1"),
        ([0, -1, 1], {}, "id -1"),
        ([0, 1], {}, "there are 3 rows"),
        (["a", "b", "a"], {}, "np.unique"),
        ([0, 0, 10**12], {}, "Number the ids from 0"),
    ],
)
def test_bad_calls(groups, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_groups([0, 1, 2], [1, 3, 5], groups, **options)


def test_traced_ids_need_their_number():
    with pytest.raises(ValueError, match="num_groups"):
        jax.jit(fit_groups)(np.ones(3), np.ones(3), np.arange(3))
