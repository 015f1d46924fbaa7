"""The primitives that only Pallas's TPU module has, and those that JAX lowers with long formulas."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.features.declaring import HBM, NEW_JAX, SMEM, VMEM, bf16, f32, feature, i8, i32, small, u32

i16, u16, u8, i4 = jnp.int16, jnp.uint16, jnp.uint8, jnp.int4
_LAYOUT = "NWC", "WIO", "NWC"


def same(name, op, *inputs, **options):
    """Registers a kernel whose reference is its own body."""

    def kernel(*refs):
        for o, result in zip(
            refs[len(inputs) :], jax.tree.leaves(op(*(x[...] for x in refs[: len(inputs)]))), strict=True
        ):
            o[...] = result

    kernel.__name__ = name
    feature(op, *inputs, **options)(kernel)


# Packing.


def _bits(x, dtype):
    return lax.bitcast_convert_type(x, dtype).astype(u32)


@feature(lambda x, y: _bits(x.astype(bf16), u16) | _bits(y.astype(bf16), u16) << 16, *[((10, 200), f32)] * 2)
def pack_floats(x, y, o):
    o[...] = pltpu.pack_elementwise([x[...], y[...]], packed_dtype=bf16)


@feature(lambda x: sum(_bits((x[i] * 50).astype(i8), u8) << 8 * i for i in range(4)), ((4, 10, 200), i32))
def pack_integers(x, o):
    o[...] = pltpu.pack_elementwise([x[i] * 50 for i in range(4)], packed_dtype=i8)


@feature(lambda x: x[0].astype(u8) & 15 | x[1].astype(u8) << 4, ((2, 10, 200), i8))
def pack_narrow_integers(x, o):
    o[...] = pltpu.pack_elementwise([x[0], x[1]], packed_dtype=i4)


@feature(lambda x: lax.bitcast_convert_type(x, bf16)[..., 1].astype(f32), ((10, 200), f32))
def unpack_floats(x, o):
    o[...] = pltpu.unpack_elementwise(pltpu.bitcast(x[...], u32), index=1, packed_dtype=bf16, unpacked_dtype=f32)


@feature(lambda x: x * 0x1234567 << 20 >> 28, ((10, 200), i32))
def unpack_integers(x, o):
    o[...] = pltpu.unpack_elementwise(x[...] * 0x1234567, index=2, packed_dtype=i4, unpacked_dtype=i32)


@feature(lambda x: x * 13 >> 4, ((10, 200), i8))
def unpack_narrow_integers(x, o):
    o[...] = pltpu.unpack_elementwise(x[...] * 13, index=1, packed_dtype=i4, unpacked_dtype=i8)


@feature(lambda x: x & 63, ((128, 128), i8), available=NEW_JAX)
def split_and_join_bits(x, o):
    four, two = pltpu.split_bits(x[...], (4, 2))
    o[...] = pltpu.join_bits(two_bits=two, four_bits=four)


def _round_at_random(dtype):
    """Tests stochastic rounding: a value that the narrow type holds stays, and any other goes to a neighbour."""

    def kernel(x, o):
        pltpu.prng_seed(1)
        exact, bits = x[...].astype(dtype).astype(f32), pltpu.prng_random_bits(x.shape).astype(u32)
        between = 1 + jnp.full(x.shape, float(jnp.finfo(dtype).eps) / 4, f32)
        kept, moved = (pltpu.stochastic_round(y, bits, target_dtype=dtype).astype(f32) for y in (exact, between))
        up = moved == 1 + float(jnp.finfo(dtype).eps)
        o[...] = (kept == exact) & (up | (moved == 1)) & (abs(up.astype(f32).mean() - 0.25) < 0.05)

    kernel.__name__ = f"stochastic_round_to_{dtype.__name__}"
    feature(lambda x: jnp.ones(x.shape, bool), ((20, 200), f32))(kernel)


for _dtype in (bf16, jnp.float8_e5m2, jnp.float8_e4m3fn):
    _round_at_random(_dtype)

# Movement.


@feature(lambda x: x.reshape(3, 10, 4, 9).transpose(2, 0, 1, 3).reshape(12, 10, 9), ((3, 10, 36), bf16))
def einshape(x, o):
    o[...] = pltpu.einshape("ab(cd)->(ca)bd", x[...], c=4)


@feature(lambda x: jax.vmap(jnp.roll)(x, 3 + 2 * jnp.arange(10)), ((10, 200), f32))
def strided_roll_of_lanes(x, o):
    o[...] = pltpu.roll(x[...], 3, 1, stride=2, stride_axis=0)


@feature(lambda x, i: jax.vmap(jnp.roll)(x, 77 + jnp.arange(16)), ((16, 256), bf16), [77])
def strided_roll_at_run_time(x, i, o):
    o[...] = pltpu.roll(x[...], i[0], 1, stride=1, stride_axis=0)


@feature(lambda x: jax.vmap(lambda y, n: jnp.roll(y, n, 0))(x, 1 + 3 * jnp.arange(3)), ((3, 10, 36), i8))
def strided_roll_of_rows(x, o):
    o[...] = pltpu.roll(x[...], 1, 1, stride=3, stride_axis=0)


@feature(lambda x, i: jnp.roll(x, (2, 23, 500), (0, 1, 2)), ((3, 10, 36), bf16), [2, 23, 500])
def rolls_at_run_time_past_the_end(x, i, o):
    o[...] = functools.reduce(lambda y, axis: pltpu.roll(y, i[axis], axis), range(3), x[...])


same("tile", lambda x: jnp.tile(x, (2, 3, 2)), ((2, 5, 70), bf16))
same("stack_and_unstack", lambda x: jnp.stack(jnp.unstack(x, axis=1)[::-1], -1), ((6, 3, 40), i8))
same("split", lambda x: jnp.split(x, [1, 131], 1), ((10, 200), bf16))
same("pad", lambda x: jnp.pad(x, [(1, 0), (3, 4), (100, 1)], constant_values=2), ((2, 10, 36), bf16))
same("pad_by_reflection", lambda x: jnp.pad(x, 2, "reflect") + jnp.pad(x, 2, "edge"), ((10, 36), f32))
same(
    "triangles",
    lambda x: jnp.tril(x, 1) + jnp.eye(20) + jnp.diag(jnp.diagonal(x)) + jnp.trace(small(x)),
    ((20, 20), f32),
)
same("one_hot", lambda x: jax.nn.one_hot(x, 5, dtype=bf16), ((3, 10), i32))
same("rank_five", lambda x: small(x).transpose(4, 2, 0, 3, 1).sum((1, 4)).max(0), ((2, 3, 2, 5, 7), f32))
same("mask_reductions", lambda x: ((x > 6).any(0), (x > -8).all(1), (x > 7).any()[None]), ((10, 36), i32))

# Arithmetic.


@feature(lambda x: 1 / x, ((10, 200), f32), tolerance=1e-2)
def approximate_reciprocal(x, o):
    o[...] = (pltpu if NEW_JAX else pl).reciprocal(x[...], approx=True, full_range=False)


same("variance", lambda x: x.std(1, keepdims=True) + jax.nn.logsumexp(x, 0), ((10, 200), f32), tolerance=1e-5)
same("gradient", jax.grad(lambda x: jnp.tanh(x @ x.T / 9).max(0).sum()), ((10, 36), f32), tolerance=2e-2)
same("approximate_top_k", lambda x: lax.approx_max_k(x, 1), ((8, 256), f32), available=NEW_JAX)
same("unstable_top_k", lambda x: lax.top_k(x, 3, is_stable=False), ((10, 200), f32), available=NEW_JAX)


@feature(
    lambda x, w, a: a + lax.conv_general_dilated(small(x), small(w)[::-1], (1,), "SAME", None, None, _LAYOUT),
    ((2, 10, 16), f32),
    ((3, 16, 24), f32),
    ((2, 10, 24), f32),
    tolerance=1e-6,
    available=NEW_JAX,
)
def convolution_with_an_accumulator(x, w, a, o):
    options = {"dimension_numbers": _LAYOUT, "padding": "SAME", "window_reversal": (True,)}
    o[...] = pltpu.conv(small(x[...]), small(w[...]), a[...], **options)


def _matmul(dtype, result):
    def kernel(x, y, o):
        o[...] = lax.dot(x[...].astype(dtype), y[...].astype(dtype), preferred_element_type=result)

    kernel.__name__ = f"matmul_of_{dtype}"
    feature(lambda x, y: (x @ y).astype(result), ((10, 200), i32), ((200, 36), i32))(kernel)


for _types in (("int4", i32), ("int32", i32), ("float8_e4m3fn", f32), ("float8_e5m2", f32), ("float16", f32)):
    _matmul(*_types)
same(
    "mixed_matmul",
    lambda x, y: lax.dot(x.astype(bf16), y, preferred_element_type=f32),
    ((10, 200), i32),
    ((200, 36), i8),
)
same(
    "highest_precision",
    lambda x, y: jnp.dot(x.T, y.T, precision="highest"),
    ((200, 10), f32),
    ((36, 200), f32),
    tolerance=2e-6,
)

# Markers.


@feature(lambda x, i: x + 1, ((10, 36), f32), [3])
def delays_and_traced_values(x, i, o):
    pl.delay(i[0])
    pltpu.trace_value("i", i[0])
    pltpu.touch(o)
    o[...] = lax.stop_gradient(x[...]) + lax.platform_dependent(tpu=lambda: 1.0, default=lambda: 1.0)


@feature(lambda x: x + 1, ((10, 36), f32), available=NEW_JAX)
def annotated_refs(x, o):
    o[...] = pltpu.annotate(x, no_store=True)[...] + 1


@feature(lambda x: x + 1, ((10, 36), f32), in_specs=[HBM], available=NEW_JAX)
def asking_for_the_memory_space(x, o):
    pltpu.sync_copy(x, o)
    o[...] += pltpu.has_memory_space(x, pltpu.HBM) + 2 * pltpu.has_memory_space(x, pltpu.VMEM)


@feature(lambda x, i: x, ((10, 36), f32), [3], in_specs=[VMEM, SMEM])
def checks_that_hold(x, i, o):
    with pl.enable_debug_checks():
        pl.debug_check(i[0] == 3, "i is not 3")
    o[...] = x[...]
