"""One-line kernels on values that Pallas's own lowering refuses, or turns into IR that no layout pass takes."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.case import data
from workloads.reports import whole

f32, bf16, f16, i32, u32, i16 = jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.uint32, jnp.int16
i8, u8 = jnp.int8, jnp.uint8


def index(x, bound):
    """Integers below `bound` that are known only at run time."""
    return (x.astype(i32) * 37 + lax.broadcasted_iota(i32, x.shape, x.ndim - 1)) % bound


def offset(x):
    return x[0, 0].astype(i32) % 3 + 2


# A name, the types to try, and a function of a 10 x 36 array of small integers.
OPS = {
    "strided_slice": ([bf16, i8], lambda x: lax.slice(x, (1, 2), (10, 35), (4, 3))),
    "strided_index": ([f32], lambda x: x[1::3, ::5]),
    "strided_mask": ([f32], lambda x: (x > 0)[::2, 1::2]),
    "reverse": ([f32, i8], lambda x: x[::-1, ::-1]),
    "pad": ([bf16], lambda x: lax.pad(x, x[0, 0], [(-2, 1, 1), (3, -4, 2)])),
    "empty_pieces": ([f32], lambda x: jnp.concatenate([-x[:0], jnp.roll(x, 36, 1), jnp.pad(x[10:], [(1, 0), (0, 0)])])),
    "associative_scan": ([i32], lambda x: lax.associative_scan(jnp.add, x)),
    "is_finite": ([bf16], lambda x: jnp.isfinite(1 / x).astype(i32)),
    "dynamic_slice": ([f32, i8], lambda x: lax.dynamic_slice(x, (offset(x), offset(x) * 20), (3, 7))),
    "dynamic_update": ([bf16], lambda x: lax.dynamic_update_slice(x, x[:2, :5], (offset(x), offset(x) * 3))),
    "set_window": ([f32], lambda x: x.at[2:5, 3:9].set(1).at[7].add(2)),
    "take_rows": ([f32, i8], lambda x: x[index(x[0, :7], 10)]),
    "take_lanes": ([bf16], lambda x: x[:, index(x[0, :20], 36)]),
    "take_points": ([i32], lambda x: x[index(x[0], 10), index(x[1], 36)]),
    "take_or_fill": ([f32], lambda x: jnp.take(x, index(x[0], 20), 0, fill_value=9)),
    "narrow_scalar": ([bf16, i8], lambda x: x + x[3, 5]),
    "narrow_sum": ([i8, u8, i16, u32], lambda x: x.sum(0, dtype=x.dtype)),
    "narrow_max": ([i8, u8, u32], lambda x: x.max(1) - x.min(1)),
    "product": ([i32], lambda x: (x | 1).prod(1)),
    "bitwise_reductions": ([u8], lambda x: lax.reduce_xor(x, (1,)) + lax.reduce_and(x, (1,)) + lax.reduce_or(x, (1,))),
    "argmax": ([bf16, i8, i32, u32], lambda x: x.argmax(0) * 100 + x.argmin(0)),
    "cumulative_sum": ([f32, i8], lambda x: lax.cumsum(x, 1) + lax.cumsum(x, 0, reverse=True)),
    "cumulative_max": ([u32], lambda x: lax.cummax(x, 1) - lax.cummin(x, 0)),
    "between_halves": ([bf16], lambda x: x.astype(f16)),
    "split_words": ([i32], lambda x: lax.bitcast_convert_type(x * 0x01020305, i8)),
    "join_words": ([u8], lambda x: lax.bitcast_convert_type(x.reshape(10, 9, 4), i32)),
    "narrow_iota": ([bf16, i8], lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 1)),
    "select_of_three": ([f32], lambda x: lax.select_n(index(x, 3), x, -x, x * x)),
    "compare_masks": ([f32], lambda x: (x > 0) != (x[:1] < 0)),
    "matrix_times_vector": ([bf16], lambda x: jnp.dot(x, x[0], preferred_element_type=f32)),
    "two_contractions": ([f32], lambda x: jnp.einsum("abc,dbc->ad", *[x.reshape(10, 4, 9)] * 2)),
    "inner_batch": ([f32], lambda x: jnp.einsum("qhd,khd->hqk", *[x.reshape(10, 4, 9)] * 2)),
    "unsigned_product": ([u8], lambda x: jnp.dot(x, x.T, preferred_element_type=i32)),
    "array_constant": ([f32, i8], lambda x: x + (np.arange(360).reshape(10, 36) ** 2 % 23).astype(x.dtype)),
}


def case(op, dtype):
    return whole(op, data((10, 36), i32).astype(dtype))


CASES = {
    f"{name}-{dtype.__name__}": functools.partial(case, op, dtype)
    for name, (dtypes, op) in OPS.items()
    for dtype in dtypes
}
