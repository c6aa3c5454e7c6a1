"""What goes in and comes out: array kinds, types, pandas objects and bad calls."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxols
from tests.reference import base

i, x, y, z = base()
COEF = [1.006740, 1.561755]


@pytest.mark.parametrize(
    ("X", "Y", "kind", "dtype"),
    [
        (list(x), tuple(y), np.ndarray, np.float64),
        (x.astype(">f8"), y.astype(np.longdouble), np.ndarray, np.float64),
        (np.float32(x), np.float32(y), np.ndarray, np.float32),
        (np.float16(x), np.float16(y), np.ndarray, np.float32),
        (np.float32(x), y, np.ndarray, np.float64),
        (pd.Series(x), pd.Series(y, dtype="Float64"), np.ndarray, np.float64),
        (jnp.float32(x), np.float32(y), jax.Array, np.float32),
        (jnp.float32(x), y, jax.Array, np.float64),
        (jnp.bfloat16(x), jnp.bfloat16(y), jax.Array, np.float32),
    ],
)
def test_kinds_and_types(X, Y, kind, dtype):
    fit = jaxols.fit(X, Y)
    for field in (fit.coef, fit.tvalue, fit.pvalue, fit.cov, fit.conf_int(), fit.predict(X)):
        assert isinstance(field, kind)
        assert field.dtype == dtype
    np.testing.assert_allclose(fit.coef, np.polyfit(np.asarray(X, float), np.asarray(Y, float), 1)[::-1], rtol=1e-6)
    assert not jax.config.jax_enable_x64


def test_integers_and_booleans_become_the_widest_float():
    assert jaxols.fit(i % 2 == 0, np.int8(i)).coef.dtype == np.float64
    np.testing.assert_allclose(jaxols.fit(i % 2 == 0, np.uint8(i)).coef, [6, -1])
    assert jaxols.fit(jnp.asarray(i % 2 == 0), jnp.asarray(i)).coef.dtype == np.float32


def test_host_arrays_are_solved_in_float64_during_a_trace():
    slope = []
    jax.jit(lambda a: slope.append(jaxols.fit_line(x + 1e9, [y, y]).coef[0, 1]) or a)(0.0)
    np.testing.assert_allclose(slope, COEF[1], rtol=1e-6)


def test_masked_and_nullable_entries_are_left_out():
    missing, expected = i % 5 == 0, np.polyfit(i[i % 5 > 0], y[i % 5 > 0], 1)[::-1]
    for X in (np.ma.array(i, mask=missing), pd.Series(i, dtype="Int64").mask(missing), np.where(missing, None, i)):
        np.testing.assert_allclose(jaxols.fit(X, y).coef, expected)
        np.testing.assert_allclose(jaxols.fit(X, jnp.float32(y)).coef, expected, rtol=1e-5)
        assert jaxols.verify(expected, X, y).ok


def test_a_frame_holds_one_response_in_each_column():
    X = pd.DataFrame({"x": x, "even": i % 2 == 0, "z": pd.array(z, "Int64")})
    fit = jaxols.fit(X, pd.DataFrame({"a": y, "b": 2 * y}))
    np.testing.assert_allclose(fit.coef, np.outer([1, 2], np.linalg.lstsq(np.c_[i**0, x, i % 2 == 0, z], y)[0]))
    lines = jaxols.fit_line(pd.DataFrame({"a": x, "b": 2 * x}), pd.DataFrame({"a": y, "b": 2 * y}))
    np.testing.assert_allclose(lines.coef[:, 1], COEF[1], atol=1e-6)


def test_pandas_labels_must_agree():
    X, Y, W = pd.Series(x), pd.Series(y), pd.Series(1.0 + i % 3)
    np.testing.assert_allclose(jaxols.fit(X, Y, weights=W).coef, [1.012104, 1.513061], atol=1e-6)
    with pytest.raises(ValueError, match="indexes of X and y differ"):
        jaxols.fit(X, Y[::-1])
    with pytest.raises(ValueError, match="indexes of X and weights differ"):
        jaxols.fit(X, y, weights=W[::-1])
    with pytest.raises(ValueError, match="same columns in another order"):
        jaxols.fit_line(pd.DataFrame({"a": x, "b": z}), pd.DataFrame({"b": y, "a": y}))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxols.fit(np.ones((12, 2)), np.ones((12, 5))), ValueError, r"fit\(X, y.T\)"),
        (lambda: jaxols.fit(np.ones((5, 12)), np.ones((5, 12))), ValueError, r"fit_line\(x, y\)"),
        (lambda: jaxols.fit(x, y[:, None]), ValueError, r"y\[..., 0\]"),
        (lambda: jaxols.fit(x, y[:5]), ValueError, "has 12 rows, but y of shape"),
        (lambda: jaxols.fit(np.ones((2, 12, 1)), np.ones((3, 12))), ValueError, r"X has \(2,\), y has \(3,\)"),
        (lambda: jaxols.fit(x, y, weights=[1, 2]), ValueError, r"weights has the shape \(2,\)"),
        (lambda: jaxols.fit(1.0, y), ValueError, "X is a single number"),
        (lambda: jaxols.fit([[1, 2], [3]], y), ValueError, "X is not rectangular"),
        (lambda: jaxols.fit(x, y + 1j), TypeError, "y has dtype complex128"),
        (lambda: jaxols.fit(x.astype(str), y), TypeError, "X has dtype <U"),
        (lambda: jaxols.fit(pd.DataFrame({"a": x, "b": "1"}), y), TypeError, "X has dtype object"),
        (lambda: jaxols.fit(x, y, intercept="no"), TypeError, "intercept must be True or False"),
        (lambda: jaxols.fit(np.ones((12, 0)), y, intercept=False), ValueError, "nothing to fit"),
        (lambda: jaxols.fit(*[np.broadcast_to(0.0, 2**31)] * 2), ValueError, "the limit is"),
        (lambda: jaxols.fit(x, y).conf_int(95), ValueError, "between 0 and 1"),
        (lambda: jaxols.fit(x, y).predict(np.ones((3, 2))), ValueError, "the fit has 1 columns"),
        (lambda: jaxols.loss([1.0], x, y), ValueError, r"Pass coef as \(..., 2\)"),
        (lambda: jax.jit(lambda y: jaxols.fit(2**40 + i, y))(y), ValueError, "beyond 32 bits"),
    ],
)
def test_bad_calls_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_loads_no_table_terminal_or_plotting_library():
    heavy = "{'pandas', 'matplotlib', 'typer', 'scipy.stats', 'jax.experimental.pallas'}"
    code = f"import sys, jaxols; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
