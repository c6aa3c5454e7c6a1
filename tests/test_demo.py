import subprocess
import sys

import numpy as np
import pytest

import jaxols
from tests.reference import base


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "jaxols", *map(str, arguments)], capture_output=True, text=True, timeout=300
    )


def test_demo(tmp_path):
    result = run("demo", "--out", tmp_path / "pictures")
    assert result.returncode == 0, result.stderr
    assert "fits per second" in result.stdout
    assert "10,000 pass" in result.stdout
    assert sorted(path.name for path in (tmp_path / "pictures").iterdir()) == [
        "jaxols_line.png",
        "jaxols_loss_surface.png",
    ]


def test_plots_show_the_fit():
    _, x, y, _ = base()
    np.testing.assert_allclose(
        jaxols.plot.line(x, y).lines[0].get_ydata(), 1.006740 + 1.561755 * np.array([-0.5, 0.5]), atol=1e-6
    )
    np.testing.assert_allclose(jaxols.plot.loss_surface(x, y).lines[0].get_xydata(), [[1.006740, 1.561755]], atol=1e-6)
    with pytest.raises(ValueError, match="one line"):
        jaxols.plot.line(x, [y, y])
