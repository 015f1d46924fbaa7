"""What JAX says of devices and programs while kernels are emulated, and the options of the pytest plugin."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.layout import Layout
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.backend import get_backend

import smalti
from smalti.targets import TARGETS
from smalti.testing.expected_failures import read_list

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


@pytest.mark.parametrize(
    "query",
    [jax.devices, jax.device_count, jax.process_count, get_backend, lambda name: jax.local_devices(backend=name)],
)
def test_the_tpu_is_gone_afterwards(query):
    assert smalti.interpret(lambda: bool(query("tpu")))()
    with pytest.raises(RuntimeError, match="Unknown backend"):
        query("tpu")


def test_a_device_keeps_the_coordinates_that_it_has(monkeypatch):
    own = {"coords": [3, 2, 1], "core_on_chip": 1}
    monkeypatch.setattr(jax.Device, "__getattr__", lambda device, name: own[name])
    assert smalti.interpret(lambda: (jax.devices()[0].coords, jax.devices()[0].core_on_chip))() == ([3, 2, 1], 1)


def test_the_hook_names_the_chip_but_does_not_claim_to_have_one():
    with smalti.hook("v6e"):
        assert pltpu.get_tpu_info().generation == 6
        assert not pltpu.is_tpu_device()
    assert smalti.interpret(pltpu.is_tpu_device)()


@pytest.mark.skipif(not hasattr(Layout, "for_array"), reason="it is new in JAX 0.12")
def test_a_default_layout_needs_no_tpu_compiler():
    layouts = []
    for wrap in jax.jit, smalti.interpret:
        wrap(lambda x: layouts.append(Layout.for_array(x)))(X)
    assert layouts[0] == layouts[1]


@jax.jit
def by_platform(x):
    return jax.lax.platform_dependent(x, cpu=jnp.negative, tpu=pl.pallas_call(halve, X), default=jnp.zeros_like)


def eagerly(x):
    return jax.lax.platform_dependent(np.asarray(x), tpu=pl.pallas_call(halve, X), default=jnp.negative)


def traced_outside(interpret):
    traced = jax.make_jaxpr(by_platform)(X)
    return interpret(lambda x: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, x)[0])(X)


@pytest.mark.parametrize(
    "run",
    [
        lambda interpret: interpret(by_platform)(X),
        lambda interpret: interpret(eagerly)(X),
        lambda interpret: jax.jit(interpret(by_platform))(X),
        lambda interpret: jax.vmap(interpret(by_platform))(X[None])[0],
        lambda interpret: jax.lax.map(interpret(by_platform), X[None])[0],
        traced_outside,
    ],
)
def test_platform_dependent_takes_the_tpus_branch_only_inside(run):
    assert by_platform(X)[0, 0] == -1
    np.testing.assert_array_equal(run(lambda fn: smalti.interpret(fn, lowered=False)), X / 2)
    assert by_platform(X)[0, 0] == -1


def test_platform_dependent_follows_a_tpu_under_grad_and_with_no_branch_for_it():
    def scale(**factors):
        branches = {name: (lambda x, factor=factor: x * factor) for name, factor in factors.items()}
        return smalti.interpret(lambda x: jax.lax.platform_dependent(x, **branches))

    assert jax.grad(scale(cpu=2, tpu=3))(jnp.ones(())) == 3
    assert jax.jit(jax.grad(scale(cpu=2, default=5)))(jnp.ones(())) == 5
    with pytest.raises(NotImplementedError, match="no branch for a TPU"):
        scale(cpu=2)(X)


def times_generation(x):
    def kernel(x, o):
        o[...] = x[...] * (pltpu.get_tpu_info().generation if jax.default_backend() == "tpu" else 0)

    return pl.pallas_call(kernel, X)(x)


@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit, jax.checkpoint])
def test_the_kernels_of_custom_derivatives_see_the_chip(outer):
    backward, forward = jax.custom_vjp(lambda x: x), jax.custom_jvp(lambda x: x)
    backward.defvjp(lambda x: (x, None), lambda _, g: (times_generation(g),))
    forward.defjvp(lambda x, dx: (x[0], dx[0] * times_generation(x[0])))
    fn = smalti.interpret(lambda x: backward(forward(x)).sum(), "v6e", lowered=False)
    np.testing.assert_array_equal(jax.grad(outer(fn))(X), 36 * X)


def test_a_hook_inside_jit_leaves_only_the_users_metadata_in_the_program():
    def text(context):
        def step(x):
            with context, set_xla_metadata(mine="yes"):
                x = jnp.sin(x)
            with context:
                return jax.lax.scan(lambda x, _: (jnp.tanh(x), None), x, length=2)[0]

        return jax.jit(step).trace(X).lower(lowering_platforms=("tpu",)).as_text()

    plain = text(contextlib.nullcontext())
    assert 'mine = "yes"' in plain
    assert text(smalti.hook("v6e", callback=id)) == text(smalti.hook("v5e")) == plain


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

def matmul(a, b, o):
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
    got = pl.pallas_call(matmul, X[:8])(X[:8], X)
    np.testing.assert_array_equal(got, jnp.dot(X, X)[:8])
    assert np.abs(got - X[:8] @ X).max() > 0.01

@pytest.mark.smalti(numerics="exact")
def test_exact():
    for got in pl.pallas_call(matmul, X[:8])(X[:8], X), jnp.dot(X[:8], X):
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
    (tmp_path / "known.txt").write_bytes(
        "# Known.\r\n\r\ntest_listed\t# needs a chip\r\ntest_gone\r\n".encode("utf-8-sig")
    )
    (tmp_path / "conftest.py").write_text("import jax\nassert len(jax.devices('tpu')) == 2\n")
    options = "--smalti-interpret=v6e", "--smalti-checks", "--smalti-devices=2", "--smalti-xfail=known.txt", "-n1"
    done = run_pytest(tmp_path, *options)
    assert "8 passed, 2 xfailed" in done.stdout, done.stdout + done.stderr
    assert "needs a chip" in done.stdout
    assert "known.txt:4: no collected test matches 'test_gone'" in done.stdout and "known.txt:3" not in done.stdout
    assert "smalti: 5 kernels ran in the executor, as on a v6e (2 checked, lowered, chip numerics; 1 " in done.stdout


@pytest.mark.parametrize(
    ("line", "matches"),
    [
        ("./tests/test_a.py::Case::test_one", True),
        (".\\tests\\test_a.py", True),
        ("tests//test_a.py::*::test_o*", True),
        ("tests/", True),
        ("tests", True),
        ("project/tests/test_a.py::Case", True),
        ("../project/tests/test_a.py::Case::test_one", True),
        ("{folder}/tests/test_a.py::Case::test_one", True),
        ("test_one[a\\n-1]", True),
        ("test_one[a\\n-2]", False),
        ("test_on", False),
        ("ests/test_a.py", False),
        ("project", False),
        ("/tests/test_a.py", False),
    ],
)
def test_the_spellings_of_an_expected_failure(tmp_path, line, matches):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "known.txt").write_bytes(f"\r\n{line.format(folder=folder)}  # why\r\n".encode("utf-8-sig"))
    (entry,) = read_list(folder / "known.txt")
    item = SimpleNamespace(nodeid="tests/test_a.py::Case::test_one[a\\n-1]", path=folder / "tests/test_a.py")
    assert (entry.line, entry.reason, entry.matches(item)) == (2, "why", matches)


SEES = """
import jax, os
def test_chip():
    print("sees", os.environ["SMALTI_INTERPRET"], jax.devices("tpu")[0].device_kind, jax.device_count())
"""
TWO_RUNS = """
import os, pytest
before = dict(os.environ)
for options in ["--smalti-interpret=v6e", "--smalti-devices=2"], ["--smalti-interpret=v4"]:
    assert pytest.main(["-qs", "test_chip.py", *options]) == 0
    import jax
    assert not any(name.startswith("SMALTI") for name in os.environ.keys() - before.keys())
    assert (jax.default_backend(), jax.device_count(), len(jax.local_devices())) == ("cpu", 1, 1)
    pytest.raises(RuntimeError, jax.devices, "tpu")
assert pytest.main(["test_chip.py", "--smalti-interpret=v4", "--smalti-devices=9"]) == pytest.ExitCode.USAGE_ERROR
"""


def test_a_run_of_pytest_leaves_the_process_as_it_was(tmp_path):
    (tmp_path / "test_chip.py").write_text(SEES)
    variables = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run([sys.executable, "-c", TWO_RUNS], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "sees v6e TPU v6 lite 2" in done.stdout and "sees v4 TPU v4 1" in done.stdout
    assert "already started with 8" in done.stderr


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
