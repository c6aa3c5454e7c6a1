"""Accelerators without the hardware, several devices, and what only a GPU can run."""

import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxols
from jaxols import Status
from jaxols.core.rows import Plan, Rows
from jaxols.solve import stages
from jaxols.solve.solution import Solution
from tests.reference import errors, hard_batch, statsmodels_fit

has_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels need JAX 0.11")
on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def everything(X, y):
    fit = jaxols.fit(X, y, cov="HC3", ridge=0.1)
    lines, panel = jaxols.fit_line(X[..., 0], y, weights=y**2), jaxols.fama_macbeth(X, y, lags=1)
    diagnostics, moments = jaxols.diagnose(fit, X, y), jaxols.Moments.of(X, y)
    groups = jaxols.fit_groups(X[0], y[0], np.arange(y.shape[1]) % 3, cov="HC1")
    windows = jaxols.fit_rolling(X, y, 20, halflife=5)
    return (
        (fit.cov, fit.pvalue, fit.predict_interval(X), fit.wald_test(np.eye(2, X.shape[-1] + 1)), panel.stderr),
        (diagnostics.cooks_distance, diagnostics.vif, jaxols.adjust_pvalues(fit.pvalue), lines.conf_int()),
        (groups.stderr, windows.stderr, windows.forecast, (moments.decay(0.5) + moments).fit().stderr),
        (jaxols.verify(fit, X, y, ridge=0.1), jax.grad(lambda X: jaxols.fit(X, y).stderr.sum())(X)),
    )


@pytest.mark.parametrize(("platform", "p"), [("cuda", 2), ("tpu", 11)])
def test_every_function_lowers_with_float32_products_at_full_precision(platform, p):
    shapes = jax.ShapeDtypeStruct((200, 50, p), np.float32), jax.ShapeDtypeStruct((200, 50), np.float32)
    text = jax.jit(everything).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
    dots = re.findall(r"stablehlo\.dot_general.*", text)
    assert dots
    assert all("precision = [HIGHEST, HIGHEST]" in dot for dot in dots)
    assert "f64" not in re.sub(r"backend_config = .*", "", text)
    assert ("mosaic_gpu" in text) == (platform == "cuda" and jax.__version_info__ >= (0, 11))


@has_kernels
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the real kernel runs instead")
@pytest.mark.parametrize("thread", ["a fit", "a fit of several blocks", "a block"])
def test_the_kernel_in_interpret_mode(rng, monkeypatch, thread):
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    from jaxols.backends import gpu

    def store(out, first_fit, values):  # the interpreter cannot reshape shared memory, as the real store does
        columns = jnp.stack([jnp.broadcast_to(value, 128).astype(out.dtype) for value in values], 1)
        out[pallas.ds(first_fit * len(values), columns.size)] = columns.ravel()

    monkeypatch.setattr(gpu, "_store", store)
    n, weights = 11, None
    if thread != "a fit":
        n, weights = 37, np.float32(rng.uniform(1, 2, (130, 37)))
        monkeypatch.setattr(Plan, "block_rows", 32)
        monkeypatch.setattr(gpu, "_FITS_THAT_FILL_A_GPU", 1000 if thread == "a block" else 100)
    X, y = np.float32(rng.normal(size=(130, n, 1))), np.float32(rng.normal(size=(130, n)))
    y[129, 4] = np.nan
    plan = Plan.of(True, X.dtype)
    with mosaic_gpu.force_gpu_interpret_mode():
        solution = Solution(**jax.jit(lambda rows: gpu.run(stages.PLAIN, plan, rows))(Rows(X, y, weights)))
    for i in (0, 127, 129):
        reference = statsmodels_fit(np.float64(X[i]), np.float64(y[i]), None if weights is None else weights[i])
        np.testing.assert_allclose([solution.coef[i], solution.stderr[i]], [reference.params, reference.bse], atol=1e-5)


@on_gpu
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "n", "p", "weighted"), [(np.float64, 67, 8, True), (np.float32, 301, 2, False)])
def test_the_kernels_keep_the_promise(rng, dtype, n, p, weighted):
    X, y = hard_batch(rng, 131, n, p, dtype)
    weights = rng.uniform(0.1, 9, y.shape) if weighted else None
    fit = jax.device_get(
        jaxols.fit(
            jnp.tile(X, (130, 1, 1)),
            np.tile(y, (130, 1)),
            weights=weights if weights is None else np.tile(weights, (130, 1)),
        )
    )[-131:]
    assert (fit.status == Status.OK).mean() > 0.4
    for i in np.flatnonzero(fit.status == Status.OK):
        found = errors(fit.coef[i], fit.stderr[i], X[i], y[i], None if weights is None else weights[i])
        assert (np.array(found) <= ((1e-9, 1e-6) if dtype == np.float64 else 1e-3)).all(), (i, found)


@on_gpu
def test_more_than_2_to_the_31_elements():
    fits = 2**21 + 1000
    X = jax.jit(lambda: jnp.tile(jax.random.normal(jax.random.key(0), (1, 256, 4)), (fits, 1, 1)))()
    level = jnp.arange(fits) % 1000 / 1000
    noise = jax.random.normal(jax.random.key(1), (256,))
    y = (X[0].sum(-1) + noise + level[:, None]).at[-1].set(X[0].sum(-1))  # the last fit needs a second look
    fit, reference = jaxols.fit(X, y), statsmodels_fit(np.float64(X[0]), np.float64(y[0]))
    assert (fit.status == Status.OK).all()
    assert abs(fit.coef[:-1].at[:, 0].add(-level[:-1]) - np.float32(reference.params)).max() < 1e-5
    np.testing.assert_allclose(fit.coef[-1], [0, 1, 1, 1, 1], atol=1e-6)


SHARDED = """
import jax, numpy as np, jaxols
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
X, y = rng.normal(size=(8, 40, 2)), rng.normal(size=(8, 40))
y[3], X[5, :, 0] = X[3].sum(-1), X[5, :, 1] + 1e-6 * X[5, :, 0]
expected = [np.linalg.lstsq(np.c_[np.ones(40), X[i]], y[i])[0] for i in range(8)]
auto, explicit = (jax.make_mesh((4,), ("d",), axis_types=(kind,)) for kind in (AxisType.Auto, AxisType.Explicit))
by_hand = jax.shard_map(jaxols.fit, mesh=auto, in_specs=P("d"), out_specs=P("d"))
for solve, mesh, spec in [(jaxols.fit, auto, P("d")), (jaxols.fit, auto, P(None, "d")), (by_hand, auto, P("d"))]:
    fit = solve(*jax.device_put((X, y), NamedSharding(mesh, spec)))
    np.testing.assert_allclose(fit.coef, expected, rtol=1e-7, atol=1e-12)
    assert fit.coef.addressable_shards[0].data.shape == (2 if spec[0] else 8, 3) and (fit.nobs == 40).all()
robust = jaxols.fit(*jax.device_put((X, y), NamedSharding(auto, P("d"))), cov="HC1")
np.testing.assert_allclose(robust.pvalue[:3], jaxols.fit(X, y, cov="HC1").pvalue[:3])
windows = jaxols.fit_rolling(*jax.device_put((X[..., :1], y), NamedSharding(explicit, P("d"))), 40)
assert windows.coef.sharding.spec[0] == "d"
np.testing.assert_allclose(np.asarray(windows.coef)[7, -1], np.polyfit(X[7, :, 0], y[7], 1)[::-1])
with jax.set_mesh(explicit):  # a new width, so that its kernel is made here
    np.testing.assert_allclose(jaxols.fit(X[0, :, :1], y[0]).coef, np.polyfit(X[0, :, 0], y[0], 1)[::-1])
design = rng.normal(size=(40, 12))
slope = jax.jit(jax.grad(lambda X, y: (jaxols.fit(X, y).predict(X + 1) ** 2).sum()))
spread = jax.device_put((design, y), (NamedSharding(explicit, P()), NamedSharding(explicit, P("d"))))
np.testing.assert_allclose(slope(*spread), slope(design, y), atol=1e-10)
program = jax.jit(jaxols.fit).lower(*jax.device_put((X, y), NamedSharding(explicit, P("d")))).compile().as_text()
assert not any(name in program for name in ("all-gather", "all-reduce", "all-to-all", "collective-permute"))
"""


@pytest.mark.slow
def test_sharded_batches_stay_sharded_and_sharded_rows_are_merged():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", SHARDED], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


TWO_PROCESSES = """
import sys, jax, numpy as np, jaxols
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
address, process = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address)
x, y = np.random.default_rng(0).normal(size=(2, 4, 40))
expected = np.array([np.polyfit(x[i], y[i], 1)[::-1] for i in range(4)])
mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
for spec in (P("d"), P(None, "d")):
    arrays = (jax.make_array_from_callback(a.shape, NamedSharding(mesh, spec), a.__getitem__) for a in (x, y))
    shards = jaxols.fit_line(*arrays).coef.addressable_shards
    assert [shard.data.shape for shard in shards] == [(1 if spec[0] else 4, 2)] * 2
    for shard in shards:
        np.testing.assert_allclose(shard.data, expected[shard.index])
"""


@pytest.mark.slow
def test_two_processes_share_a_batch_and_share_rows():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = {"env": environment | {"JAX_PLATFORMS": "cpu"}, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", TWO_PROCESSES, address, str(i)], **options) for i in range(2)]
    try:
        messages = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], messages
