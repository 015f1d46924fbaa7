"""A program that compiles without the hook compiles with it, and `check` promises only what the hook does."""

import dataclasses
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti
from smalti.framework import CompileError, Pipeline
from smalti.mosaic.custom_call import read_kernels
from smalti.targets import get_target
from smalti_passes.legalize_mosaic import rounds, tiles
from smalti_passes.vector_layout.mover import moves
from workloads.rejected import S, apply, regrouping

X = S((16, 128), jnp.float32)
needs_jax_0_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="Pallas has this from JAX 0.12.2 on")


def sent_to_xla(fn, *args):
    lowered = jax.jit(lambda *args: fn(*args)).trace(*args).lower(lowering_platforms=("tpu",))
    return read_kernels(lowered.compiler_ir())


def texts(kernels):
    return [str(kernel.module) for kernel in kernels]


def on_a(kind):
    fields = {"device_kind": kind, "num_cores": 1, "platform": "tpu"}
    device = jax.sharding.AbstractDevice(**{name: fields[name] for name in jax.sharding.AbstractDevice.__annotations__})
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


@pytest.mark.parametrize("kind", ["TPU v2", "TPU v3"])
@pytest.mark.parametrize("target", [None, "v5e"])
def test_an_unknown_chip_gets_its_kernels_unchanged_with_one_warning(kind, target):
    def fn(x):
        generation = pltpu.get_tpu_info().generation
        return regrouping()[0](x), apply(lambda x: x * generation, x)[0](x)

    x = regrouping()[1]
    with on_a(kind):
        plain = sent_to_xla(fn, x)
        with pytest.warns(UserWarning, match=f"does not know the {kind}") as said, smalti.hook(target):
            hooked = sent_to_xla(fn, x)
    assert len(said) == 1
    assert texts(hooked) == texts(plain) and [one.config for one in hooked] == [one.config for one in plain]


def test_with_no_target_the_hook_follows_the_device_at_lowering():
    seen = []
    with warnings.catch_warnings(action="error"), smalti.hook(callback=seen.append), on_a("TPU v6 lite"):
        sent_to_xla(apply(jnp.exp, X)[0], X)
    assert [kernel.target.name for kernel in seen] == ["v6e"]


def test_the_hook_starts_no_backend():
    code = """import smalti
from jax._src import xla_bridge
with smalti.hook(), smalti.hook("v6e"):
    print(xla_bridge.backends_are_initialized())"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@needs_jax_0_12
def test_ops_that_smalti_does_not_know_pass_with_one_warning():
    def kernel(a, b, out):
        pltpu.matmul_push_rhs(b[...], staging_register=0, mxu_index=0)
        pltpu.matmul_lhs_fifo(a[...], mxu_index=0, load_staged_rhs=0)
        out[...] = pltpu.matmul_pop_fifo(shape=(128, 256), dtype=jnp.float32, mxu_index=0)

    fn, args = pl.pallas_call(kernel, S((128, 256), jnp.float32)), [S((n, 256), jnp.bfloat16) for n in (128, 256)]
    with on_a("TPU7x"):  # It has no such FIFO, as far as is known.
        plain = sent_to_xla(fn, *args)
        with pytest.warns(UserWarning, match="(?s)tpu.matmul_lhs_fifo.*tpu.matmul_pop_fifo") as said, smalti.hook():
            hooked = sent_to_xla(fn, *args)
    assert len(said) == 1 and texts(hooked) == texts(plain)


def test_a_risk_that_cannot_be_rewritten_is_left_as_it_is(monkeypatch):
    monkeypatch.setattr(tiles, "DEFAULT_BUDGET", 10)
    fn, x = regrouping()
    assert [risk.is_mended for risk in smalti.check(fn, x).risks] == [False]
    with on_a("TPU v5 lite"):
        plain = sent_to_xla(fn, x)
        with pytest.warns(UserWarning, match=r"rejected\.py:\d+.*left to Google's compiler"), smalti.hook():
            assert texts(sent_to_xla(fn, x)) == texts(plain)
    with pytest.raises(CompileError, match=r"rejected\.py:\d+"):
        Pipeline.parse("legalize-mosaic{lenient=false}").run(smalti.lower(fn, x).kernels[0].module)


def test_a_crash_in_a_rewrite_does_not_stop_the_program(monkeypatch):
    monkeypatch.setattr(rounds, "make_in_tiles", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match=r"rejected\.py:\d+.*ZeroDivisionError"), smalti.hook("v5e"):
        assert sent_to_xla(*regrouping())


def test_an_error_that_the_hook_cannot_fix_is_not_promised(monkeypatch):
    fn, x = apply(lambda x: jnp.sort(x, axis=1), S((8, 256), jnp.float32))
    assert [error.is_mended for error in smalti.check(fn, x).errors] == [True]
    monkeypatch.setattr(tiles, "DEFAULT_BUDGET", 10)
    assert [error.is_mended for error in smalti.check(fn, x).errors] == [False]
    with pytest.raises(CompileError, match=r"test_hook_does_no_harm\.py:\d+"), smalti.hook("v5e"):
        sent_to_xla(fn, x)


def test_a_block_past_the_movers_limit_and_past_vmem_is_an_error_at_its_line(monkeypatch):
    monkeypatch.setattr(moves, "_MOST_ADDRESSES", 100)
    fn, x = apply(lambda x: x.reshape(11, 38), S((19, 22), jnp.float32))
    small = dataclasses.replace(get_target("v6e"), name="small", vmem_bytes=1024)
    with pytest.raises(CompileError, match=r"no_harm\.py:\d+:\d+: error: .*rearranges more"), smalti.hook(small):
        sent_to_xla(fn, x)


def test_a_pipeline_of_ones_own_is_followed_by_the_rewrite():
    with smalti.hook("v5e", "cse"):
        (kernel,) = sent_to_xla(*apply(lambda x: jnp.cumsum(x, 0).reshape(36, 10), S((10, 36), jnp.float32)))
    assert smalti.check(kernel.module).ok and "smalti." not in str(kernel.module)


ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))


def exponential(*refs):
    refs[-1][...] = jnp.exp(refs[-2][...])


def dynamic_grid(steps, x):
    return pl.pallas_call(exponential, X, grid=(steps[0],), in_specs=[ROWS], out_specs=ROWS)(x)


def with_table(kernel, rows=ROWS):
    spec = pltpu.PrefetchScalarGridSpec(1, grid=(2,), in_specs=[rows], out_specs=ROWS)
    return pl.pallas_call(kernel, X, grid_spec=spec)


def loop_by_table(table, x, out):
    out[...] = jax.lax.fori_loop(0, table[0], lambda _, x: jnp.exp(x), x[...])


def branch_by_table(table, x, out):
    pl.when(table[0] > 0)(lambda: exponential(x, out))


UNKNOWNS = {
    "grid": dynamic_grid,
    "loop": with_table(loop_by_table),
    "branch": with_table(branch_by_table),
    "block": with_table(exponential, pl.BlockSpec((8, 128), lambda i, table: (table[i], 0))),
}


@pytest.mark.parametrize("name", [*UNKNOWNS, None])
def test_xla_gets_no_cost_that_rests_on_an_unknown(name):
    with warnings.catch_warnings(action="error"), smalti.hook("v6e"):
        (kernel,) = sent_to_xla(UNKNOWNS.get(name, with_table(exponential)), S((2,), jnp.int32), X)
    assert (kernel.cost_estimate is None) == (name is not None)


def test_xla_gets_no_cost_for_symbolic_shapes():
    def fn(x):
        return pl.pallas_call(
            exponential, S(x.shape, x.dtype), grid=(x.shape[0] // 8,), in_specs=[ROWS], out_specs=ROWS
        )(x)

    x = S(jax.export.symbolic_shape("8*m, 128"), jnp.float32)
    with smalti.hook("v6e"):
        exported = jax.export.export(jax.jit(fn), platforms=["tpu"])(x)
    assert "tpu_custom_call" in exported.mlir_module() and "cost_estimate" not in exported.mlir_module()


def on_both_cores(x):
    def on_tensor_core(x, out):
        def body(scratch):
            pltpu.sync_copy(x, scratch)
            scratch[...] = jnp.cumsum(scratch[...], 0)
            pltpu.sync_copy(scratch, out)

        pl.run_scoped(body, pltpu.VMEM(x.shape, x.dtype))

    meshes = [pltpu.TensorCoreMesh(axis_name="tc", num_cores=1), plsc.ScalarSubcoreMesh(axis_name="sc", num_cores=1)]
    return pl.kernel([on_tensor_core, lambda x, out: None], mesh=meshes, out_type=X)(x)


@needs_jax_0_12
@pytest.mark.parametrize("pipeline", ["legalize-mosaic", "mosaic-pipeline"])
def test_the_tensor_core_part_of_a_mixed_kernel_is_checked_and_rewritten(pipeline):
    verdict = smalti.check(on_both_cores, X, target="v6e")
    assert [(error.kind, error.is_mended) for error in verdict.errors] == [("pallas", True)]
    with pytest.warns(UserWarning, match="its TensorCore part"), smalti.hook("v6e", pipeline):
        (kernel,) = sent_to_xla(on_both_cores, X)
    assert "smalti." not in str(kernel.module) and "sc_scalar_subcore" in str(kernel.module)
    after = smalti.check(kernel.module, target="v6e")
    assert after.ok


@needs_jax_0_12
def test_kernels_are_lowered_as_on_a_machine_with_a_tpu():
    def kernel(x, out):
        def body(union):
            first, _ = union
            first[...] = x[...]
            out[...] = first[...]

        pl.run_scoped(body, pl.RefUnion(pltpu.VMEM(X.shape, X.dtype), pltpu.VMEM((16, 128), jnp.bfloat16)))

    fn = pl.pallas_call(kernel, X)
    assert smalti.check(fn, X, target="v6e").ok
    assert smalti.estimate(fn, X, target="v6e").kernels[0].vmem_bytes == 3 * 4 * X.size
    assert "alloca_union" in str(smalti.lower(fn, X, target="v6e").kernels[0].module)
