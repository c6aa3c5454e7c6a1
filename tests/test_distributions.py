import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.stats

from jaxols.inference.distributions import f_tail, t_critical, t_two_sided

pytestmark = pytest.mark.usefixtures("x64")
DF = np.array([1, 1.5, 2, 3, 10, 31, 250, 1e4, 1e6, 1e7])
TYPES = [(np.float64, 1e-12), (np.float32, 1e-4)]


@np.vectorize
def exact_p(t, df):
    """By integrating the density in u = log(1 + t**2 / df), from where the tail begins."""
    with mpmath.workdps(30):
        a, start = mpmath.mpf(float(df)) / 2, mpmath.log1p(mpmath.mpf(float(t)) ** 2 / float(df))
        tail = mpmath.quad(
            lambda s: mpmath.exp(-s) / mpmath.sqrt(-mpmath.expm1(-start - s / a)), [0, 1e-6, 1e-3, 1, 10, 80]
        )
        return float(tail * mpmath.exp(-a * start) / a / mpmath.beta(a, 0.5))


@pytest.mark.parametrize(("dtype", "rtol"), TYPES)
def test_p_values_into_the_far_tails(dtype, rtol):
    t = np.array([1e-4, 0.3, 1, 2, 5, 12, 36, 1e3, 1e30], dtype)[:, None]
    p = t_two_sided(jnp.asarray(-t), jnp.asarray(DF, dtype))
    np.testing.assert_allclose(p, exact_p(t, DF), rtol=rtol, atol=1e3 * np.finfo(dtype).tiny)


@pytest.mark.parametrize(("dtype", "rtol"), TYPES)
def test_critical_values(dtype, rtol):
    alpha = np.array([0.999, 0.5, 0.05, 1e-3, 1e-15], dtype)[:, None]
    t = t_critical(jnp.asarray(alpha), jnp.asarray(DF, dtype))
    np.testing.assert_allclose(exact_p(np.asarray(t), DF), np.broadcast_to(alpha, t.shape), rtol=rtol)


@pytest.mark.parametrize("df1", [1, 2, 3, 8, 41])
def test_f_tails(df1):
    f, df2 = np.array([1e-3, 0.5, 1, 4, 25])[:, None], np.array([1, 2.5, 30, 1e3, 1e7])
    p = f_tail(*jnp.broadcast_arrays(f, float(df1), df2), most=41)
    np.testing.assert_allclose(p, scipy.stats.f.sf(f, df1, df2), rtol=1e-8)


def test_edges_have_values_and_gradients():
    t, df = jnp.array([0, np.inf, np.nan, 2, 1e200]), jnp.array([5, 5, 5, 0, 1.0])
    np.testing.assert_allclose(t_two_sided(t, df), [1, 0, np.nan, np.nan, 2 / np.pi / 1e200])
    np.testing.assert_array_equal(jax.vmap(jax.grad(t_two_sided))(t, df), 0)
