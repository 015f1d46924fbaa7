"""Whole kernels: the ones JAX ships for TPU, and the ones people write first."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import megablox, paged_attention
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from workloads.case import Case, data

f32, bf16, i32, i8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.int8


def rowwise(op, rows, *args, tolerance):
    """Returns the case of `op` over blocks of `rows` rows. An argument with one row is shared by all blocks."""
    out = jax.eval_shape(op, *args)

    def spec(a):
        if a.shape[0] == 1:
            return pl.BlockSpec(a.shape, lambda i: (0, 0))
        return pl.BlockSpec((rows, a.shape[1]), lambda i: (i, 0))

    def kernel(*refs):
        refs[-1][...] = op(*(r[...] for r in refs[:-1]))

    grid = (pl.cdiv(out.shape[0], rows),)
    fn = pl.pallas_call(kernel, out, grid=grid, in_specs=[spec(a) for a in args], out_specs=spec(out))
    return Case(fn, args, op, tolerance)


def gelu():
    return rowwise(jax.nn.gelu, 128, data((512, 512), f32), tolerance=1e-5)


def softmax():
    def op(x):
        return jax.nn.softmax(x.astype(f32)).astype(x.dtype)

    return rowwise(op, 128, data((500, 1000), bf16), tolerance=1e-2)


def rmsnorm():
    def op(x, w):
        y = x.astype(f32)
        return (y * lax.rsqrt((y * y).mean(1, keepdims=True) + 1e-6) * w).astype(x.dtype)

    return rowwise(op, 128, data((512, 1024), bf16), data((1, 1024), f32, 1), tolerance=1e-2)


def rope():
    def op(x, cos, sin):
        a, b = x[:, :64], x[:, 64:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], 1)

    angle = data((512, 64), f32, 1)
    return rowwise(op, 256, data((512, 128), f32), jnp.cos(angle), jnp.sin(angle), tolerance=1e-5)


def cross_entropy():
    def op(x, label):
        hit = lax.broadcasted_iota(i32, x.shape, 1) == label
        top = x.max(1, keepdims=True)
        norm = jnp.log(jnp.exp(x - top).sum(1, keepdims=True)) + top
        return norm - jnp.where(hit, x, 0).sum(1, keepdims=True)

    return rowwise(op, 64, data((256, 2000), f32), abs(data((256, 1), i32)) * 200, tolerance=1e-5)


def quantize():
    def op(x):
        return jnp.round(x * (127 / abs(x).max(1, keepdims=True))).astype(i8)

    return rowwise(op, 128, data((256, 1024), f32), tolerance=1e-2)


def transpose():
    x = data((512, 768), bf16)

    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...].T

    fn = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((768, 512), bf16),
        grid=(2, 3),
        in_specs=[pl.BlockSpec((256, 256), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((256, 256), lambda i, j: (j, i)),
    )
    return Case(fn, (x,), jnp.transpose)


def matmul(dtype, acc, size=1024, block=512, rhs_contracts=0):
    dot = functools.partial(
        lax.dot_general,
        dimension_numbers=(((1,), (rhs_contracts,)), ((), ())),
        preferred_element_type=acc,
    )

    def kernel(x_ref, y_ref, o_ref, acc_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            acc_ref[...] = jnp.zeros_like(acc_ref)

        acc_ref[...] += dot(x_ref[...], y_ref[...])

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            o_ref[...] = acc_ref[...]

    tile = (block, block)
    fn = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((size, size), acc),
        grid=(size // block,) * 3,
        in_specs=[
            pl.BlockSpec(tile, lambda i, j, k: (i, k)),
            pl.BlockSpec(tile, lambda i, j, k: (j, k) if rhs_contracts else (k, j)),
        ],
        out_specs=pl.BlockSpec(tile, lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM(tile, acc)],
    )
    args = data((size, size), dtype), data((size, size), dtype, 1)
    return Case(fn, args, dot, 0 if acc == i32 else 1e-2)


def linear_recurrence():
    def kernel(a_ref, x_ref, o_ref):
        def step(t, h):
            h = a_ref[pl.ds(t, 1), :] * h + x_ref[pl.ds(t, 1), :]
            o_ref[pl.ds(t, 1), :] = h
            return h

        lax.fori_loop(0, x_ref.shape[0], step, jnp.zeros((1, x_ref.shape[1]), f32))

    def reference(a, x):
        return lax.scan(lambda h, ax: (ax[0] * h + ax[1],) * 2, jnp.zeros(512), (a, x))[1]

    args = jax.nn.sigmoid(data((100, 512), f32)), data((100, 512), f32, 1)
    return Case(pl.pallas_call(kernel, jax.ShapeDtypeStruct((100, 512), f32)), args, reference, 1e-5)


def block_gather():
    def kernel(ids_ref, x_ref, o_ref):
        o_ref[...] = x_ref[...]

    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(5,),
        in_specs=[pl.BlockSpec((None, 16, 256), lambda i, ids: (ids[i], 0, 0))],
        out_specs=pl.BlockSpec((None, 16, 256), lambda i, ids: (i, 0, 0)),
    )
    fn = pl.pallas_call(kernel, jax.ShapeDtypeStruct((5, 16, 256), bf16), grid_spec=spec)
    args = jnp.array([7, 0, 3, 3, 1], i32), data((8, 16, 256), bf16)
    return Case(fn, args, lambda ids, x: x[ids])


def emit_pipeline():
    def add(x_ref, y_ref, o_ref):
        o_ref[...] = x_ref[...] + y_ref[...]

    def kernel(*refs):
        spec = pl.BlockSpec((128, 256), lambda i, j: (i, j))
        pltpu.emit_pipeline(add, grid=(4, 2), in_specs=[spec, spec], out_specs=[spec])(*refs)

    hbm = pl.BlockSpec(memory_space=pl.ANY)
    fn = pl.pallas_call(kernel, jax.ShapeDtypeStruct((512, 512), f32), in_specs=[hbm, hbm], out_specs=hbm)
    return Case(fn, (data((512, 512), f32), data((512, 512), f32, 1)), jnp.add)


def causal_attention(q, k, v):
    logits = jnp.einsum("...qd,...kd->...qk", q, k, preferred_element_type=f32)
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[-2], dtype=bool), logits, -jnp.inf))
    return (weights @ v.astype(f32)).astype(q.dtype)


def attention(fn, shape, backward):
    def grad(f):
        return jax.grad(lambda *qkv: jnp.square(f(*qkv).astype(f32)).sum(), (0, 1, 2))

    args = data(shape, bf16) / 8, data(shape, bf16, 1), data(shape, bf16, 2)
    if backward:
        return Case(grad(fn), args, grad(causal_attention), 3e-2)
    return Case(fn, args, causal_attention, 2e-2)


def flash_attention(backward):
    return attention(functools.partial(flash.flash_attention, causal=True), (1, 2, 512, 128), backward)


def splash_attention(backward):
    mask = splash.MultiHeadMask([splash.CausalMask((512, 512))] * 2)
    return attention(splash.make_splash_mha_single_device(mask), (2, 512, 128), backward)


def grouped_matmul():
    args = data((512, 256), bf16), data((4, 256, 256), bf16, 1), jnp.array([100, 0, 300, 112], i32)
    return Case(megablox.gmm, args, functools.partial(lax.ragged_dot, preferred_element_type=f32), 1e-2)


def paged_decode():
    def reference(q, k, v, lengths, pages):
        k, v = (a[:, pages].reshape(2, 2, 128, 128).astype(f32) for a in (k, v))
        logits = jnp.einsum("bhgd,hbtd->bhgt", q.reshape(2, 2, 4, 128).astype(f32), k)
        weights = jax.nn.softmax(jnp.where(jnp.arange(128) < lengths[:, None, None, None], logits, -jnp.inf))
        return jnp.einsum("bhgt,hbtd->bhgd", weights, v).reshape(q.shape).astype(q.dtype)

    cache = (2, 16, 16, 128)
    pages = jnp.arange(16, dtype=i32)[::-1].reshape(2, 8)
    args = data((2, 8, 128), bf16) / 8, data(cache, bf16, 1), data(cache, bf16, 2), jnp.array([100, 37], i32), pages
    return Case(functools.partial(paged_attention.paged_attention, pages_per_compute_block=4), args, reference, 2e-2)


def ragged_paged():
    args = (
        data((48, 8, 128), bf16) / 8,
        data((16, 16, 4, 128), bf16, 1),
        jnp.array([100, 37], i32),
        jnp.arange(16, dtype=i32).reshape(2, 8),
        jnp.array([0, 40, 48], i32),
        jnp.array([2], i32),
    )
    fn = functools.partial(ragged.ragged_paged_attention, num_kv_pages_per_block=4, num_queries_per_block=16)
    return Case(fn, args, ragged.ref_ragged_paged_attention, 2e-2)


def threefry_bits():
    # Imported here, since the benchmarks also load this file under JAX 0.5.3, which lacks it.
    from jax.experimental.pallas.ops.tpu.random import threefry

    def bits(impl):
        return lambda key: jax.random.bits(jax.random.wrap_key_data(key, impl=impl), (256, 256))

    return Case(bits(threefry.plthreefry_prng_impl.name), (jnp.array([1, 2], jnp.uint32),), bits("threefry2x32"))


CASES = {
    "gelu": gelu,
    "softmax": softmax,
    "rmsnorm": rmsnorm,
    "rope": rope,
    "cross_entropy": cross_entropy,
    "quantize": quantize,
    "transpose": transpose,
    "matmul_bf16": lambda: matmul(bf16, f32),
    "matmul_int8": lambda: matmul(i8, i32),
    "matmul_f32_nt": lambda: matmul(f32, f32, 512, 256, rhs_contracts=1),
    "linear_recurrence": linear_recurrence,
    "block_gather": block_gather,
    "emit_pipeline": emit_pipeline,
    "flash_fwd": lambda: flash_attention(False),
    "flash_bwd": lambda: flash_attention(True),
    "splash_fwd": lambda: splash_attention(False),
    "splash_bwd": lambda: splash_attention(True),
    "grouped_matmul": grouped_matmul,
    "paged_decode": paged_decode,
    "ragged_paged": ragged_paged,
    "threefry": threefry_bits,
}
