"""Kernels that run in the executor, but that a TPU's compiler rejects or may reject, each with its argument."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

S = jax.ShapeDtypeStruct
SMEM, HBM = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)
RAMP = np.linspace(0, 1, 128, dtype=np.float32)


def apply(function, x, **options):
    """Returns a kernel that applies `function` to a whole array, and its argument `x`."""

    def kernel(x_ref, out_ref):
        out_ref[...] = function(x_ref[...])

    return pl.pallas_call(kernel, jax.eval_shape(function, x), **options), x


def bump(x):
    return x + 1


def pick(table, out):
    out[...] = jnp.full(out.shape, table[5, 5])


def square(x, out):
    out[0] = x[0] * x[0]


def even_lanes(x, out):
    out[...] = x[:, ::2]


def fill_from_scratch(x, out, words):
    words[0] = 1.0
    out[...] = x[...] * words[0]


def copy_of(part, x):
    """Returns a kernel that copies `x[part]` from HBM to HBM, and its argument `x`."""

    def kernel(x_ref, out_ref):
        pltpu.sync_copy(x_ref.at[part], out_ref)

    return pl.pallas_call(kernel, S(x[part].shape, x.dtype), in_specs=[HBM], out_specs=HBM), x


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


BYTE = ones(1, dtype=np.int8)
SMALL_LIMIT = pltpu.CompilerParams(vmem_limit_bytes=1024)
FULL_SMEM = [pltpu.SMEM((1 << 18,), jnp.float32)]

# By name: the kind of the error, whether legalize-mosaic fixes it, and a function that builds the kernel.
ERRORS = {
    "64 MiB of blocks": ("vmem", False, lambda: apply(bump, ones(4096, 2048))),
    "over its own VMEM limit": ("vmem", False, lambda: apply(bump, ones(256, 256), compiler_params=SMALL_LIMIT)),
    "4 MiB of SMEM": (
        "smem",
        False,
        lambda: (pl.pallas_call(pick, S((8, 128), "float32"), in_specs=[SMEM]), ones(1024, 1024)),
    ),
    "all of SMEM": (
        "smem",
        False,
        lambda: (pl.pallas_call(fill_from_scratch, ones(8, 128), scratch_shapes=FULL_SMEM), ones(8, 128)),
    ),
    "a DMA of lanes 3 to 53": ("dma", False, lambda: copy_of(np.s_[:, 3:53], ones(256, 256))),
    "int8 scalars": (
        "narrow-scalar",
        True,
        lambda: (pl.pallas_call(square, BYTE, in_specs=[SMEM], out_specs=SMEM), BYTE),
    ),
    "adding int8 vectors": ("narrow-add", True, lambda: apply(lambda x: x + x, ones(32, 128, dtype=np.int8))),
    "a lane stride": ("lane-stride", True, lambda: (pl.pallas_call(even_lanes, S((8, 64), "float32")), ones(8, 128))),
    "an unsigned matmul": ("pallas", True, lambda: apply(lambda x: x @ x, ones(128, 128, dtype=np.uint8))),
    "a captured array": ("pallas", True, lambda: apply(lambda x: x + RAMP, ones(8, 128))),
    "a reversal": ("pallas", True, lambda: apply(lambda x: x[::-1], ones(256, 256))),
    "a running total": ("pallas", True, lambda: apply(jnp.cumsum, np.arange(4, dtype=np.int32))),
    "float16": ("type", True, lambda: apply(lambda x: x * 2, ones(1, 1024, 256, dtype=np.float16))),
}


def regrouping():
    """Returns a kernel with an unaligned reshape, and its argument."""
    return apply(lambda x: x.reshape(36, 10), np.arange(360, dtype=np.float32).reshape(10, 36))
