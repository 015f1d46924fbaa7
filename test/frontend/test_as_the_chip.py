"""What JAX says of devices and programs while kernels are emulated, and the options of the pytest plugin."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.targets import TARGETS

X = np.ones((8, 128), np.float32)


def halve(x, o):
    o[...] = x[...] / 2


@pytest.mark.parametrize("chip", TARGETS)
def test_devices_answer_as_the_chip_only_inside(chip):
    def ask():
        devices = jax.devices("tpu")
        places = {(*device.coords, device.core_on_chip) for device in devices}
        seen.extend(
            [jax.default_backend(), devices[0].platform, devices[0].device_kind, devices[0].num_cores, len(places)]
        )

    seen = []
    smalti.interpret(ask, chip)()
    assert seen == ["tpu", "tpu", TARGETS[chip].device_kind, TARGETS[chip].cores, 8]
    assert (jax.default_backend(), jax.devices()[0].device_kind) == ("cpu", "cpu")
    assert not hasattr(jax.devices()[0], "coords")


@pytest.mark.parametrize("platforms", [["tpu"], ["cpu", "tpu"]])
def test_an_export_for_a_tpu_holds_the_kernel(platforms):
    exported = jax.export.export(jax.jit(smalti.interpret(pl.pallas_call(halve, X))), platforms=platforms)(X)
    assert "tpu_custom_call" in exported.mlir_module()
    assert ("stablehlo.divide" in exported.mlir_module()) == ("cpu" in platforms)


def test_the_cost_of_a_kernel_is_the_one_that_it_declares():
    call = pl.pallas_call(halve, X, cost_estimate=pl.CostEstimate(flops=7000, transcendentals=5, bytes_accessed=8192))
    cost = jax.jit(smalti.interpret(lambda x: call(call(x)))).lower(X).compile().cost_analysis()
    assert (cost["flops"], cost["transcendentals"], cost["bytes accessed"]) == (14000, 10, 16384)


SUITE = """
import jax, jax.numpy as jnp, numpy as np, pytest
from jax._src import test_util
from jax.experimental import pallas as pl
from smalti.executor import KernelError

AT_IMPORT = test_util.device_under_test(), test_util.is_device_tpu(6, "e"), jax.device_count()
X = np.random.default_rng(0).standard_normal((512, 512), np.float32)

def product(a, b, o):
    o[...] = a[...] @ b[...]

def first_rows(x, o):
    o[:8] = x[:8]

def test_identity():
    assert AT_IMPORT == ("tpu", True, 2)

@pytest.mark.smalti(devices=4)
def test_more_devices():
    assert len(jax.devices()) == jax.local_device_count() == 4

BOTH = [pytest.param(c, marks=pytest.mark.smalti(compiled=c, checks=False)) for c in (True, False)]

@pytest.mark.parametrize("compiled", BOTH)
def test_a_reference_is_rounded_and_added_up_as_its_kernel_is(compiled):
    got = pl.pallas_call(product, X[:8])(X[:8], X)
    np.testing.assert_array_equal(got, jnp.dot(X, X)[:8])
    assert np.abs(got - X[:8] @ X).max() > 0.01

@pytest.mark.smalti(numerics="exact")
def test_exact():
    for got in pl.pallas_call(product, X[:8])(X[:8], X), jnp.dot(X[:8], X):
        np.testing.assert_allclose(got, X[:8] @ X, atol=1e-3)

def test_the_checks_are_on():
    with pytest.raises(KernelError, match="never written"):
        pl.pallas_call(first_rows, X)(X)

@pytest.mark.smalti(waive="unwritten")
def test_waived():
    np.testing.assert_array_equal(pl.pallas_call(first_rows, X)(X)[:8], X[:8])

def test_the_text_has_the_kernel():
    assert "tpu_custom_call" in jax.jit(pl.pallas_call(first_rows, X)).lower(X).as_text()

@pytest.mark.parametrize("n", [1, 2])
def test_listed(n):
    assert False
"""


def run_pytest(folder, *options):
    (folder / "test_suite.py").write_text(SUITE)
    variables = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    command = [sys.executable, "-m", "pytest", "-q", "-rx", "--strict-markers", *options]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def test_options_markers_and_expected_failures(tmp_path):
    (tmp_path / "known.txt").write_bytes("# Known.\r\n\r\ntest_listed\t# needs a chip\r\n".encode("utf-8-sig"))
    (tmp_path / "conftest.py").write_text("import jax\nassert len(jax.devices('tpu')) == 2\n")
    options = "--smalti-interpret=v6e", "--smalti-checks", "--smalti-devices=2", "--smalti-xfail=known.txt", "-n1"
    done = run_pytest(tmp_path, *options)
    assert "8 passed, 2 xfailed" in done.stdout, done.stdout + done.stderr
    assert "needs a chip" in done.stdout
    assert "smalti: 5 kernels ran in the executor, as on a v6e (2 checked, lowered, chip numerics; 1 " in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--smalti-checks"], "need --smalti-interpret"),
        (["--smalti-interpret=v6e", "--smalti-xfail=absent"], "cannot read absent"),
        (["--smalti-interpret=v6e", "--smalti-devices=0"], "from 1 to 256"),
    ],
)
def test_a_wrong_option_stops_the_run(tmp_path, options, message):
    done = run_pytest(tmp_path, *options)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in done.stderr
