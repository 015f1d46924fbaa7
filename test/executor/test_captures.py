"""`smalti.Probe` captures a kernel's variables at a line and a step, and shows which elements are undefined."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti import Probe
from smalti.executor import ExecutorWarning, KernelError

X = np.arange(3 * 8 * 128, dtype=np.float32).reshape(3, 8, 128)


def running_sum(x_ref, o_ref, acc_ref):
    step = pl.program_id(0)

    @pl.when(step == 0)
    def _():
        acc_ref[:8] = jnp.zeros((8, 128))

    acc_ref[:8] += x_ref[...]
    doubled = acc_ref[...] * 2
    o_ref[...] = jnp.minimum(
        doubled[:8],
        1e9,
    )


def summed(x):
    spec = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))
    scratch = [pltpu.VMEM((16, 128), jnp.float32)]
    return pl.pallas_call(running_sum, X, grid=(3,), in_specs=[spec], out_specs=spec, scratch_shapes=scratch)(x)


def captured(kernel, probe, x, **options):
    smalti.interpret(pl.pallas_call(kernel, x, **options), probes=probe)(x)
    return probe.captures


@pytest.mark.parametrize("options", [{}, {"checks": True}, {"compiled": True, "lowered": False}])
def test_a_capture_has_the_variables_as_they_were_written(options):
    probe = Probe(running_sum, "doubled = ", step=1)
    result = smalti.interpret(summed, probes=[probe], **options)(X)
    np.testing.assert_array_equal(result, 2 * X.cumsum(0))
    (capture,) = probe.captures
    assert (capture.step, capture["step"], capture.file) == ((1,), 1, __file__)
    np.testing.assert_array_equal(capture["x_ref"], X[1], strict=True)
    np.testing.assert_array_equal(capture["doubled"][:8], 2 * (X[0] + X[1]))
    for name in ("acc_ref", "doubled"):
        np.testing.assert_array_equal(capture.undefined[name], np.arange(16)[:, None].repeat(128, 1) >= 8)
    assert capture.masked("doubled").count() == 8 * 128
    assert "acc_ref: float32[16, 128], 1,024 undefined in [8:16, 0:128]" in str(capture)
    assert "o_ref: float32[8, 128], all undefined" in str(capture)


def test_a_capture_follows_the_whole_statement_at_each_step_that_runs_it():
    last = Probe(f"executor/test_captures.py:{Probe(running_sum, '1e9').line}", names="o_ref")
    inner, branch = Probe(running_sum, "jnp.zeros"), Probe(running_sum, "@pl.when")
    late = Probe(running_sum, "+=", when=lambda capture: capture["x_ref"].max() > 3000)
    interpreted = smalti.interpret(summed, probes=[last, inner, branch, late])
    interpreted(X)
    assert [list(capture) for capture in last.captures] == [["o_ref"]] * 3
    np.testing.assert_array_equal([capture["o_ref"] for capture in last.captures], 2 * X.cumsum(0))
    assert [[capture.step for capture in probe.captures] for probe in (inner, late)] == [[(0,)], [(2,)]]
    assert len(branch.captures) == 3
    jax.jit(interpreted)(X + 1).block_until_ready()
    assert last.captures[3]["o_ref"][0, 0] == 2


def test_types_loops_and_views_are_the_users():
    def kernel(x_ref, o_ref):
        big = x_ref[...].astype(jnp.uint32) + jnp.uint32(1 << 31)
        is_odd, narrow = big % 2 == 1, x_ref[...].astype(jnp.bfloat16)

        def body(i, carry):
            row = x_ref.at[pl.ds(i, 1)]
            return carry[0] + row[...], carry[1]

        for unrolled in range(2):
            o_ref[unrolled : unrolled + 1], _ = jax.lax.fori_loop(0, 2, body, (x_ref[:1], 7))
        o_ref[...] = jnp.where(is_odd, narrow, 0).astype(jnp.int32)

    x = np.arange(8 * 128, dtype=np.int32).reshape(8, 128)
    probes = [Probe(kernel, text) for text in ("is_odd, narrow =", "return", "fori_loop")]
    smalti.interpret(pl.pallas_call(kernel, x), probes=probes)(x)
    (types,), trips, unrolled = (probe.captures for probe in probes)
    np.testing.assert_array_equal(types["big"], x.astype(np.uint32) + (1 << 31), strict=True)
    np.testing.assert_array_equal(types["is_odd"], x % 2 == 1, strict=True)
    np.testing.assert_array_equal(types["narrow"], x.astype(jnp.bfloat16), strict=True)
    assert "--" not in str(types.masked("narrow")) and "--" in str(types.masked("o_ref"))
    assert [(int(each["i"]), each["row"][0, 0], int(each["carry"][1])) for each in trips] == [
        (0, 0, 7),
        (1, 128, 7),
    ] * 2
    assert [(each["unrolled"], each.undefined["o_ref"].sum()) for each in unrolled] == [(0, 7 * 128), (1, 6 * 128)]


def test_a_helper_under_transformations():
    def square(x):
        return x * x

    def kernel(x_ref, o_ref):
        o_ref[...] = jax.vmap(square)(jax.jvp(square, [x_ref[...]], [jnp.ones_like(x_ref)])[1])

    (capture,) = captured(kernel, Probe(square, "return"), X[0])
    np.testing.assert_array_equal(capture["return"], X[0] ** 2)


def test_the_target_of_a_dma_is_undefined_until_its_wait():
    def kernel(x_ref, o_ref, semaphore):
        copy = pltpu.make_async_copy(x_ref, o_ref, semaphore)
        for advance in (copy.start, copy.wait):
            advance()

    call = {"in_specs": [pl.BlockSpec(memory_space=pl.ANY)], "scratch_shapes": [pltpu.SemaphoreType.DMA]}
    started, ended = captured(kernel, Probe(kernel, "advance()"), X[1], **call)
    assert started.undefined["o_ref"].all() and started["semaphore"] > 0
    assert not ended.undefined["o_ref"].any() and ended["semaphore"] == 0
    np.testing.assert_array_equal(ended["o_ref"], started["x_ref"])


def test_the_padding_of_a_block_is_undefined_and_an_outer_array_is_left_out():
    def double(x):
        def kernel(x_ref, o_ref):
            o_ref[...] = x_ref[...].astype(x.dtype) * 2

        spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(kernel, x, grid=(2,), in_specs=[spec], out_specs=spec)(x)

    probe = Probe(double, "* 2", step=[1])
    smalti.interpret(double, probes=probe)(np.ones((11, 128), np.float32))
    assert list(probe.captures[0]) == ["x_ref", "o_ref"]
    assert probe.captures[0].undefined["o_ref"][:, 0].tolist() == [False] * 3 + [True] * 5


def test_the_body_of_a_pipeline_in_a_mesh_kernel():
    def body(x_block, o_block):
        o_block[...] = x_block[...] + 1

    def kernel(x_ref, o_ref):
        spec = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))
        pltpu.emit_pipeline(body, grid=(3,), in_specs=[spec], out_specs=[spec])(x_ref, o_ref)

    probe = Probe(body, "+ 1")
    mesh = (getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh)(axis_name="core", num_cores=1)
    smalti.interpret(lambda x: pl.kernel(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), mesh=mesh)(x), probes=probe)(X)
    np.testing.assert_array_equal([capture["o_block"] for capture in probe.captures], X + 1)


def test_one_device_of_several():
    def kernel(x_ref, o_ref):
        o_ref[...] = -x_ref[...]

    mesh, spec = jax.sharding.Mesh(jax.devices()[:3], "x"), jax.P("x")
    sharded = jax.shard_map(pl.pallas_call(kernel, X[:1]), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    probe = Probe(kernel, "-x_ref", device=2)
    smalti.interpret(sharded, probes=probe)(X)
    assert [(capture.device, capture["o_ref"][0, 0, 0]) for capture in probe.captures] == [(2, -X[2, 0, 0])]


def test_captures_before_a_fault_are_kept():
    def kernel(x_ref, o_ref):
        row = pl.program_id(0) * 5
        o_ref[:1] = x_ref[pl.ds(row, 1)]

    probe = Probe(kernel, "row =")
    with pytest.raises(KernelError, match="out-of-bounds"):
        smalti.interpret(pl.pallas_call(kernel, X[0], grid=(4,)), probes=probe)(X[0])
    assert [int(capture["row"]) for capture in probe.captures] == [0, 5, 10]


def test_a_probe_says_when_it_stops_at_a_fault_that_the_run_ignores():
    def kernel(x_ref, o_ref, flag_ref):
        o_ref[...] = x_ref[...]
        pl.when(flag_ref[0] > 0)(lambda: o_ref.set(x_ref[...]))

    with pytest.warns(ExecutorWarning, match="(?s)captured nothing after.*uninitialised"):
        call = {"scratch_shapes": [pltpu.SMEM((1,), jnp.int32)], "grid": (2,)}
        assert len(captured(kernel, Probe(kernel, "o_ref[...] ="), X[0], **call)) == 1


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        (Probe("nowhere.py:3"), "is on no statement"),
        (Probe(summed, "scratch ="), "is on no statement"),
        (Probe(running_sum, "+=", step=(7,)), r"at grid point \(7,\) was never reached"),
        (Probe(running_sum, "+=", step=(0, 0)), "was never reached"),
    ],
)
def test_a_probe_that_catches_nothing_warns(probe, message):
    with pytest.warns(ExecutorWarning, match=message):
        smalti.interpret(summed, lowered=False, probes=probe)(X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Probe("kernel.py"), "file.py:line"),
        (lambda: Probe(running_sum), "file.py:line"),
        (lambda: Probe(functools.partial(running_sum), "acc_ref"), "is on lines"),
        (lambda: Probe(running_sum, "nothing like it"), "is on no line"),
        (lambda: smalti.interpret(summed, probes=["kernel.py:3"]), "must be a smalti.Probe"),
        (lambda: smalti.interpret(summed, probes=Probe(running_sum, "+=", names=["acc"]))(X), "called 'acc'"),
    ],
)
def test_mistakes(make, message):
    before = sys.gettrace()
    with pytest.raises((ValueError, TypeError), match=message):
        make()
    assert sys.gettrace() is before


def test_the_debugger_stops_at_the_line_with_the_variables():
    script = f"""
import runpy, smalti
names = runpy.run_path({__file__!r})
probe = names["Probe"](names["running_sum"], "+=", step=2, stop=True)
print("result", smalti.interpret(names["summed"], probes=probe)(names["X"])[2, 0, 0])
"""
    commands = "p float(acc_ref[0, 1]), capture.step\nlist\ncontinue\n"
    environment = os.environ | {"PYTHONBREAKPOINT": "pdb.set_trace"}
    done = subprocess.run(
        [sys.executable, "-c", script], input=commands, text=True, capture_output=True, env=environment
    )
    assert "(3075.0, (2,))" in done.stdout, done.stderr
    assert "->\t    acc_ref[:8] += x_ref[...]" in done.stdout and "result 6144.0" in done.stdout
