import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxols.core import one_loop
from jaxols.core.entries import Entries
from jaxols.core.rows import Plan

FLOAT64 = np.dtype(np.float64)


@pytest.mark.parametrize("count", [1, 7, 4 * one_loop.WIDTH, 20_001])
def test_each_element_gets_the_function_exactly_once_whatever_its_type(rng, x64, count):
    def function(entries, half, integer, limit):
        return entries + 1, half * 2, integer + 1, integer > limit, entries[0] - half

    a, integer = rng.normal(size=(2, count)), np.arange(2 * count).reshape(2, count) + 2**60
    a[:, 0], half = (np.nan, -np.inf), rng.normal(size=(2, count)).astype(np.float16)

    def run(a, half, integer):
        plan = Plan.of(True, FLOAT64, FLOAT64, "cpu")
        entries, *others = one_loop.run(plan, function, Entries.of([a, 2.0, a]), half, integer, jnp.int64(2**60))
        assert entries[1] == 3.0
        return entries[2], *others

    results = jax.jit(jax.vmap(run))(a, half, integer)
    for result, expected in zip(results[:4], (a + 1, half * 2, integer + 1, integer > 2**60), strict=True):
        assert_array_equal(result, expected, strict=True)
    assert_allclose(results[4], a - half, rtol=1e-15)
