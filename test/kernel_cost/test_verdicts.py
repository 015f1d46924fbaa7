"""Whether a kernel fits, beside what Google's compiler printed in public reports. All three tools must agree."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, splash_attention

import smalti
from smalti.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::smalti.cost.CostWarning")
MIB, S = 1 << 20, jax.ShapeDtypeStruct


def gated_mlp(hidden, limit=None):
    def kernel(x, gate, up, down, out):
        out[...] += (jax.nn.gelu(x[...] @ gate[...]) * (x[...] @ up[...])) @ down[...]

    x, wide, tall = (S(shape, jnp.float32) for shape in ((256, 1152), (1152, 6912), (6912, 1152)))
    rows, across = pl.BlockSpec((128, 1152), lambda i, j: (i, 0)), pl.BlockSpec((1152, hidden), lambda i, j: (0, j))
    specs, params = (
        [rows, across, across, pl.BlockSpec((hidden, 1152), lambda i, j: (j, 0))],
        pltpu.CompilerParams(vmem_limit_bytes=limit),
    )
    return (
        pl.pallas_call(kernel, x, grid=(2, 6912 // hidden), in_specs=specs, out_specs=rows, compiler_params=params),
        x,
        wide,
        wide,
        tall,
    )


def swapped(a, b, dtype, block):
    def kernel(x, out):
        out[...] = x[...].swapaxes(0, 1)

    source, target = (
        pl.BlockSpec((128, block, 512), lambda i, j: (i, j, 0)),
        pl.BlockSpec((block, 128, 512), lambda i, j: (j, i, 0)),
    )
    return pl.pallas_call(
        kernel, S((b, a, 512), dtype), grid=(a // 128, b // block), in_specs=[source], out_specs=target
    ), S((a, b, 512), dtype)


def grouped():
    return (
        lambda x, w, sizes: megablox.gmm(x, w, sizes, jnp.float32, (512, 1024, 1024)),
        S((16384, 2048), jnp.float32),
        S((8, 2048, 512), jnp.float32),
        jnp.full(8, 2048),
    )


def verdict(fn, *args, target):
    (kernel,) = smalti.estimate(fn, *args, target=target).kernels
    checked = smalti.check(fn, *args, target=target)
    found = [one.reason for one in (*checked.errors, *checked.risks) if one.kind in ("vmem", "spills")]
    assert kernel.fits == (not found) == bool(smalti.tune(lambda: fn, [{}], *args, target=target))
    assert all("the largest parts are" in reason for reason in found)
    return kernel


@pytest.mark.parametrize(
    ("make", "target", "printed"),
    [
        (lambda: gated_mlp(768), "v5e", 22.5),
        (lambda: swapped(384, 128, jnp.bfloat16, 64), "7x", 33.56),
        (lambda: swapped(128, 352, jnp.float32, 32), "7x", 33.3),
        (grouped, "v5p", 18),
    ],
    ids=["gemma3-tpu-pallas", "tpu-inference, bf16", "tpu-inference, f32", "MaxText"],
)
def test_kernels_that_were_rejected(make, target, printed):
    kernel = verdict(*make(), target=target)
    assert not kernel.fits and kernel.vmem_bytes == pytest.approx(printed * MIB, rel=0.05)


def test_a_block_that_never_moves_has_one_buffer():
    kernel = verdict(*gated_mlp(6912, 100 * MIB), target="v5e")
    assert kernel.fits and [buffer.copies for buffer in kernel.vmem[:5]] == [2, 1, 1, 1, 2]


def test_a_smaller_transpose_fits():
    assert verdict(*swapped(384, 128, jnp.bfloat16, 32), target="7x").fits


def backward(attend, target):
    x = S((4, 8192, 128), jnp.bfloat16)
    return smalti.estimate(lambda q, k, v: jax.vjp(attend, q, k, v)[1](q), x, x, x, target=target)


def test_spills_do_not_grow_with_unrolling():
    def kernel(keys):
        blocks = splash_attention.BlockSizes(
            512, 512, block_q_dkv=2048, block_kv_dkv=keys, block_kv_dkv_compute=512, use_fused_bwd_kernel=True
        )
        mask = splash_attention.MultiHeadMask([splash_attention.FullMask((8192, 8192))] * 4)
        return backward(splash_attention.make_splash_mha_single_device(mask, block_sizes=blocks), "7x").kernels[-1]

    short, long = kernel(1024), kernel(4096)
    assert short.vmem[-1].kind == "spill" and short.vmem[-1] == long.vmem[-1] and long.fits


@pytest.mark.parametrize("target", TARGETS)
def test_the_backward_passes_that_jax_ships_fit(target):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((8192, 8192))] * 4)
    assert backward(splash_attention.make_splash_mha_single_device(mask), target).fits
    assert backward(lambda *qkv: flash_attention.flash_attention(*(x[None] for x in qkv), causal=True)[0], target).fits
