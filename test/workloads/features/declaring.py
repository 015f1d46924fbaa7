"""Provides the decorator and the short names that declare the kernels of this package."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.case import Case, data

f32, bf16, f16, i32, u32, i8 = jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.uint32, jnp.int8
VMEM, SMEM, HBM = (pl.BlockSpec(memory_space=space) for space in (pltpu.VMEM, pltpu.SMEM, pl.ANY))
DMA = pltpu.SemaphoreType.DMA
NEW_JAX = jax.__version_info__ >= (0, 12)

CASES = {}


def feature(reference, *inputs, tolerance=0.0, available=True, **options):
    """Registers a kernel. An input is a shape and a type, for seeded data, or a list of integers, which go in SMEM.

    `available` says whether this version of JAX has the feature.
    """

    def register(kernel):
        def build():
            args = [jnp.array(a, i32) if isinstance(a, list) else data(*a, seed) for seed, a in enumerate(inputs)]
            specs = {"in_specs": [SMEM if isinstance(a, list) else VMEM for a in inputs]}
            fn = pl.pallas_call(kernel, jax.eval_shape(reference, *args), **specs | options)
            return Case(fn, tuple(args), reference, tolerance)

        if available:
            CASES[kernel.__name__] = build
        return kernel

    return register


def small(x):
    """Scales and rounds `x` to whole numbers, so that their sums are exact in any order."""
    return jnp.round(x * 4)
