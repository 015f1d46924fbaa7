"""`optimize-mosaic` through `estimate`, `interpret`, the hook and `smalti optimize`."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.mosaic.kernel import Kernel, kernel_of
from smalti_tools.cli import main
from workloads import kernels, layers
from workloads.grids import check_interpreted
from workloads.mosaic_081 import Mosaic081

OPTIMIZE = "optimize-mosaic"


def matmul(x, w, bm=128, bk=128, bn=128, **options):
    def kernel(x, w, out, total):
        pl.when(pl.program_id(2) == 0)(lambda: total.__setitem__(..., jnp.zeros_like(total)))
        total[...] += jnp.dot(x[...], w[...], preferred_element_type=jnp.float32)
        pl.when(pl.program_id(2) == pl.num_programs(2) - 1)(lambda: out.__setitem__(..., total[...].astype(out.dtype)))

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((x.shape[0], w.shape[1]), x.dtype),
        grid=(x.shape[0] // bm, w.shape[1] // bn, x.shape[1] // bk),
        in_specs=[pl.BlockSpec((bm, bk), lambda i, j, k: (i, k)), pl.BlockSpec((bk, bn), lambda i, j, k: (k, j))],
        out_specs=pl.BlockSpec((bm, bn), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((bm, bn), jnp.float32)],
        **options,
    )(x, w)


def gelu(x, rows=8, read=lambda i: i, **options):
    def kernel(x, out):
        out[...] = jax.nn.gelu(x[...])

    specs = [pl.BlockSpec((rows, 128), lambda i, row=row: (row(i), 0)) for row in (read, lambda i: i)]
    return pl.pallas_call(kernel, x, grid=x.shape[0] // rows, in_specs=specs[:1], out_specs=specs[1], **options)(x)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def kernel_cost(fn, *args, pipeline=OPTIMIZE):
    return smalti.estimate(fn, *args, target="v6e", pipeline=pipeline).kernels[0]


def under_the_hook(fn, *args, target="v6e", pipeline=OPTIMIZE):
    seen = []
    with smalti.hook(target, pipeline, callback=seen.append):
        jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",))
    return seen


SQUARE = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
TALL = jax.ShapeDtypeStruct((1 << 18, 128), jnp.float32)


def test_a_matmul_in_blocks_of_128_comes_within_three_times_of_tuned_blocks():
    tuned = kernel_cost(functools.partial(matmul, bm=1024, bk=2048, bn=1024), SQUARE, SQUARE, pipeline=None)
    optimized = kernel_cost(matmul, SQUARE, SQUARE)
    assert optimized.fits and optimized.matmul_flops == tuned.matmul_flops and optimized.seconds < 3 * tuned.seconds


def test_an_elementwise_kernel_reaches_the_rate_of_hbm_within_its_own_limit_on_vmem():
    limited = functools.partial(gelu, compiler_params=pltpu.CompilerParams(vmem_limit_bytes=4 << 20))
    cost = kernel_cost(limited, TALL)
    assert cost.bound == "HBM" and cost.vmem_bytes < 4 << 20
    assert cost.seconds < kernel_cost(limited, TALL, pipeline=None).seconds / 10


def test_a_tuned_kernel_is_left_as_it_is():
    (kernel,) = under_the_hook(functools.partial(gelu, rows=8192), TALL)
    assert str(kernel.module) == str(kernel.original)
    assert "the grid is not coarsened" in kernel.diagnostics[0].message


def test_the_hook_makes_the_choices_of_the_estimate_and_knows_the_aliases():
    (kernel,) = under_the_hook(gelu, TALL)
    assert Kernel(kernel_of(kernel.module.operation)).grid == kernel_cost(gelu, TALL).grid < (1 << 10,)
    shifting = functools.partial(gelu, read=lambda i: i // 2, input_output_aliases={0: 0})
    assert "aliased" in under_the_hook(shifting, TALL)[0].diagnostics[0].message
    assert kernel_cost(shifting, TALL).grid == (1 << 15,)


def test_the_interpreter_knows_the_aliases():
    shifting = functools.partial(gelu, read=lambda i: i // 2, input_output_aliases={0: 0})
    check_interpreted(shifting, [normal(128, 128)], "v6e", compiled=False)


@pytest.mark.parametrize("options", [{}, {"checks": True}, {"lowered": False, "compiled": True}])
def test_a_widened_matmul_has_the_same_bits(options):
    fn, args = functools.partial(matmul, bm=16), (normal(64, 256), normal(256, 256))
    assert kernel_cost(fn, *args).grid < (4, 2, 2)
    check_interpreted(fn, args, "v6e", **options)


def test_a_widened_sum_has_the_same_bits_when_it_is_compiled():
    def kernel(x, out):
        out[...] = x[...] / x[...].sum(1, keepdims=True)

    x, block = normal(1024, 256), pl.BlockSpec((8, 256), lambda i: (i, 0))
    fn = pl.pallas_call(kernel, x, grid=128, in_specs=[block], out_specs=block)
    check_interpreted(fn, [x], "v6e", lowered=False, compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
@pytest.mark.parametrize(
    "build", [pytest.param(build, id=name) for name, build in (kernels.CASES | layers.CASES).items()]
)
def test_the_workloads_keep_their_bits_and_stay_accepted(build, chip):
    case = build()
    if case.devices > 1 or case.chip not in (None, chip):
        pytest.skip("it needs a mesh or another chip")
    check_interpreted(case.fn, case.args, chip)
    with Mosaic081() as mosaic:
        for kernel in under_the_hook(case.fn, *case.args, target=chip):
            before, after = (mosaic(module, kernel.target).status for module in (kernel.original, kernel.module))
            assert after == "accepted" or before != "accepted"


def test_the_command_shows_the_change_its_gain_and_its_source(capsys, tmp_path):
    path = tmp_path / "changes.json"
    assert not main(["optimize", f"{__file__}:gelu", "f32[256,128]", "--target", "v6e", "--json", str(path)])
    text, found = capsys.readouterr().out, json.loads(path.read_text())
    assert "coarsened the grid from (32,)" in text and "in Pallas, set the grid to" in text and "Values match" in text
    assert found["same_bits"] and found["seconds_after"] < found["seconds_before"] / 2
    assert [(remark["is_change"], remark["file"]) for remark in found["remarks"]] == [(True, __file__)]


def test_the_command_needs_a_kernel(capsys):
    assert main(["optimize", "jax.nn:relu", "f32[8,128]"]) == 1
    assert "has no Pallas kernel" in capsys.readouterr().err
