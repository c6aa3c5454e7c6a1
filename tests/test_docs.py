"""Every Python example in the README and the manual runs, each page in a namespace of its own."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.reference import statsmodels_fit

ROOT = Path(__file__).parents[1]


def run(page):
    namespace = {}
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    try:
        for block in blocks:
            exec(compile(block, page, "exec"), namespace)
    finally:
        jax.config.update("jax_enable_x64", False)
    return namespace


def test_the_readme_fits_real_data_as_statsmodels_does(tmp_path, monkeypatch):
    pytest.importorskip("linearmodels")
    monkeypatch.chdir(tmp_path)
    names = run("README.md")
    rows = names["data"][-60:]
    reference, found = statsmodels_fit(rows.MktRF.values, (rows.ret - rows.RF).values), names["betas"].tidy()[-2:]
    np.testing.assert_allclose([found.estimate, found.std_error], [reference.params, reference.bse])


@pytest.mark.slow
def test_gradient_descent_finds_the_best_penalty_and_gradients_find_the_planted_row():
    names = run("docs/derivatives.md")
    with jax.enable_x64(True):
        grid = [names["loo_loss"](value) for value in np.linspace(-2, 8, 41)]
        assert names["loo_loss"](names["log_ridge"]) <= min(grid) * (1 + 1e-6)
    assert np.asarray(names["most"])[0] == 17
    x, y = names["x"], names["y"]
    changes = [statsmodels_fit(np.delete(x, i), np.delete(y, i)).tvalues[1] for i in range(len(y))]
    assert abs(changes - statsmodels_fit(x, y).tvalues[1]).argmax() == 17


@pytest.mark.parametrize("page", ["docs/fitting.md", "docs/inference.md", "docs/windows.md", "docs/tables.md"])
def test_guides(page):
    assert (run(page)["fit"].status == 0).all()
