"""Kernels of tens of thousands of vreg ops, for timing the lowering. They have only shapes, and are never run."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import flash_attention as flash

from workloads.case import Case
from workloads.kernels import causal_attention


def attention(queries, keys, unrolled=1):
    """Returns flash attention whose body handles `unrolled` blocks of keys, one after the other, with no loop."""
    sizes = flash.BlockSizes(block_q=queries, block_k_major=keys * unrolled, block_k=keys, block_b=1)
    qkv = (jax.ShapeDtypeStruct((1, 1, 2 * keys * unrolled, 128), jnp.bfloat16),) * 3
    return Case(functools.partial(flash.flash_attention, causal=True, block_sizes=sizes), qkv, causal_attention)


CASES = {
    "attention_2048x2048": lambda: attention(2048, 2048),
    "attention_512x128_unrolled_64": lambda: attention(512, 128, unrolled=64),
    "attention_128x128_unrolled_64": lambda: attention(128, 128, unrolled=64),
}
