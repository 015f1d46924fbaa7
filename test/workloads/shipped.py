"""The Pallas TPU kernels that JAX ships, in the forms that `workloads.kernels` leaves out."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas.ops.tpu import all_gather, example_kernel, matmul, megablox, paged_attention
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.paged_attention import quantization_utils
from jax.experimental.pallas.ops.tpu.random import philox

from workloads.case import Case, data

f32, bf16, i32, u32, i8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.uint32, jnp.int8


def attend(q, k, v, mask, bias=0.0, cap=None):
    logits = jnp.einsum("...qd,...kd->...qk", q.astype(f32), k.astype(f32)) + bias
    logits = logits if cap is None else cap * jnp.tanh(logits / cap)
    return (jax.nn.softmax(jnp.where(mask, logits, -jnp.inf)) @ v.astype(f32)).astype(q.dtype)


def differentiated(case, count):
    """Returns the case of the gradients with respect to its first `count` arguments."""

    def grad(fn):
        return jax.grad(lambda *args: jnp.square(fn(*args).astype(f32)).sum(), tuple(range(count)))

    return Case(grad(case.fn), case.args, grad(case.reference), 3e-2)


def qkv(q_shape, kv_shape, dtype=bf16):
    return data(q_shape, dtype) / 8, data(kv_shape, dtype, 1), data(kv_shape, dtype, 2)


def flash_with_bias_and_segments():
    def fn(q, k, v, bias, ids):
        return flash.flash_attention(q, k, v, bias, flash.SegmentIds(ids, ids))

    def reference(q, k, v, bias, ids):
        return attend(q, k, v, ids[0, :, None] == ids[0], bias)

    args = *qkv((1, 1, 256, 128), (1, 1, 256, 128)), data((1, 1, 256, 256), bf16, 3), jnp.arange(256)[None] // 100
    return Case(fn, args, reference, 2e-2)


def flash_with_narrow_heads():
    args = qkv((2, 1, 128, 64), (2, 1, 128, 64), f32)
    return Case(flash.flash_attention, args, functools.partial(attend, mask=True), 2e-2)


def splash_multi_query_local():
    mask = splash.LocalMask((256, 256), (70, 10), 0)
    kernel = splash.make_splash_mqa_single_device(splash.MultiHeadMask([mask] * 2), attn_logits_soft_cap=5.0)

    def reference(q, k, v, ids):
        return attend(q, k, v, mask[:, :] & (ids[:, None] == ids), cap=5.0)

    args = *qkv((2, 256, 128), (256, 128)), jnp.arange(256) // 150
    return Case(lambda q, k, v, ids: kernel(q, k, v, splash.SegmentIds(ids, ids)), args, reference, 2e-2)


def splash_random_mask(**blocks):
    mask = splash.make_random_mask((256, 256), 0.5, seed=0)[None] != 0
    sizes = {f"block_{name}": 128 for name in ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute")}
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=splash.BlockSizes(**sizes, **blocks))
    return Case(kernel, qkv((1, 256, 128), (1, 256, 128)), functools.partial(attend, mask=mask), 2e-2)


def splash_with_sequence_minor():
    layouts = {f"{name}_layout": splash.QKVLayout.SEQ_MINOR for name in "qkv"}
    return splash_random_mask(**layouts)


def paged(quantized=False, **options):
    def pages_of(cache):
        return quantization_utils.quantize_to_int8(cache) if quantized else cache

    def fn(q, k, v, lengths, pages):
        attention = functools.partial(paged_attention.paged_attention, pages_per_compute_block=2, **options)
        return attention(q, pages_of(k), pages_of(v), lengths, pages)

    def reference(q, k, v, lengths, pages):
        k, v = (cache[:, pages].reshape(2, 2, 128, 128).swapaxes(0, 1) for cache in (k, v))
        mask = jnp.arange(128) < lengths[:, None, None, None]
        return attend(q.reshape(2, 2, 8, 128), k, v, mask, cap=options.get("attn_logits_soft_cap")).reshape(q.shape)

    args = *qkv((2, 16, 128), (2, 8, 32, 128)), jnp.array([100, 37], i32), jnp.arange(8, dtype=i32)[::-1].reshape(2, 4)
    return Case(fn, args, reference, 4e-2)


def ragged_paged(dtype, **options):
    args = (
        data((24, 8, 128), f32 if dtype == f32 else bf16) / 8,
        data((8, 16, 4, 128), dtype, 1),
        jnp.array([50, 21], i32),
        jnp.arange(8, dtype=i32).reshape(2, 4),
        jnp.array([0, 19, 24], i32),
        jnp.array([2], i32),
    )
    blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 8}
    fn = functools.partial(ragged.ragged_paged_attention, **blocks, **options)
    return Case(fn, args, functools.partial(ragged.ref_ragged_paged_attention, **options), 3e-2)


def grouped_matmul(transpose_rhs=False):
    def reference(x, w, sizes):
        group = jnp.repeat(jnp.arange(3), sizes, total_repeat_length=256)
        w = w.swapaxes(1, 2) if transpose_rhs else w
        return jnp.einsum("gmn,mg->mn", x.astype(f32) @ w.astype(f32), jax.nn.one_hot(group, 3))

    weights = data((3, 136, 200) if transpose_rhs else (3, 200, 136), bf16, 1)
    args = data((256, 200), bf16), weights, jnp.array([100, 0, 156], i32)
    return Case(functools.partial(megablox.gmm, transpose_rhs=transpose_rhs), args, reference, 1e-2)


def blocked_matmul(dtype, out_dtype):
    fn = functools.partial(matmul.matmul, block_shape=(128, 128), block_k=128, out_dtype=out_dtype)
    args = data((128, 256), dtype), data((256, 256), dtype, 1)
    return Case(fn, args, functools.partial(lax.dot, preferred_element_type=out_dtype), 0 if dtype == i8 else 1e-2)


def philox_bits():
    def reference(key):
        counts = jnp.arange(20 * 200, dtype=u32).reshape(20, 200)
        first, second, _, _ = philox.philox_4x32(0 * counts, counts, 0 * counts, 0 * counts, *key.reshape(2, 1, 1))
        return first ^ second

    return Case(lambda key: philox.philox_4x32_count(key, (20, 200)), (jnp.array([1, 2], u32),), reference)


def ring_all_gather():
    def fn(x):
        return all_gather.all_gather(x, mesh=jax.sharding.get_abstract_mesh(), axis_name="chip")

    return Case(fn, (data((64, 128), f32),), np.asarray, devices=4)


CASES = {
    "example": lambda: Case(example_kernel.double, (data((8, 128), f32),), lambda x: x * 2),
    "matmul_bf16": lambda: blocked_matmul(bf16, bf16),
    "matmul_int8": lambda: blocked_matmul(i8, i32),
    "flash_bias_segments": flash_with_bias_and_segments,
    "flash_bias_segments_bwd": lambda: differentiated(flash_with_bias_and_segments(), 4),
    "flash_narrow_heads": flash_with_narrow_heads,
    "splash_multi_query_local": splash_multi_query_local,
    "splash_multi_query_local_bwd": lambda: differentiated(splash_multi_query_local(), 3),
    "splash_fused_bwd": lambda: differentiated(splash_random_mask(use_fused_bwd_kernel=True), 3),
    "splash_sequence_minor": splash_with_sequence_minor,
    "paged_int8": lambda: paged(quantized=True),
    "paged_soft_cap": lambda: paged(attn_logits_soft_cap=5.0, inline_seq_dim=False),
    "paged_megacore": lambda: dataclasses.replace(paged(megacore_mode="batch"), chip="v5p"),
    "ragged_paged_window": lambda: ragged_paged(f32, sliding_window=20, soft_cap=5.0),
    "ragged_paged_fp8": lambda: ragged_paged(jnp.float8_e4m3fn, k_scale=0.5, v_scale=2.0),
    "grouped_matmul_transposed": lambda: grouped_matmul(transpose_rhs=True),
    "grouped_matmul_bwd": lambda: differentiated(grouped_matmul(), 2),
    "philox": philox_bits,
    "all_gather": ring_all_gather,
}
