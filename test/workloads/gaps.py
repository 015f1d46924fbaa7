"""One-line kernels on values that Pallas's own lowering rejects, or turns into IR that no layout pass accepts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.case import data
from workloads.reports import whole

f32, bf16, f16, i32, u32, i16 = jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.uint32, jnp.int16
i8, u8 = jnp.int8, jnp.uint8


def index(x, bound):
    """Returns integers below `bound` that are known only at run time."""
    return (x.astype(i32) * 37 + lax.broadcasted_iota(i32, x.shape, x.ndim - 1)) % bound


def offset(x):
    return x[0, 0].astype(i32) % 3 + 2


def lowest(x):
    return x.dtype.type(jnp.iinfo(x.dtype).min if x.dtype == i8 else -np.inf)


def convolve(x, shape, window, *geometry, **groups):
    weights = x.reshape(-1)[: np.prod(window)].reshape(window)
    options = {"dimension_numbers": ("NHWC", "HWIO", "NCHW"), "preferred_element_type": i32 if x.dtype == i8 else f32}
    return lax.conv_general_dilated(x.reshape(shape), weights, *geometry, **options, **groups)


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
    "set_points": ([f32, i8], lambda x: x.at[jnp.arange(5) * 2, index(x[1, :5], 36)].set(x[2, :5])),
    "add_to_rows": ([f32], lambda x: x.at[index(x[0, :7], 12)].add(x[:7], mode="drop")),
    "scatter_in_each_row": ([i32], lambda x: jax.vmap(lambda row, at: row.at[at].max(5))(x, index(x[:, :3], 36))),
    "scan_with_outputs": ([f32, i8], lambda x: lax.scan(lambda c, row: (c + row, c - row), x[0], x)[1]),
    "scan_backwards": ([i32], lambda x: lax.scan(lambda c, v: (c * 2 + v, c), x[0, 0], x[1, :9], reverse=True)[1]),
    "searchsorted": ([f32, i32], lambda x: jnp.searchsorted(jnp.sort(x[0]), x)),
    "searchsorted_right": ([bf16], lambda x: jnp.searchsorted(jnp.sort(x[0]), x, "right", method="compare_all")),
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
    "unsigned_matmul": ([u8], lambda x: jnp.dot(x, x.T, preferred_element_type=i32)),
    "sort": ([f32, u32], lambda x: jnp.sort(x, 0)),
    "argsort": ([bf16, i8], lambda x: jnp.argsort(x, descending=True)),
    "sort_by_two_keys": ([f32], lambda x: lax.sort([x > 0, x / x[::-1], x], num_keys=2)[2]),
    "top_k": ([bf16, i32], lambda x: jnp.concatenate([y.astype(f32) for y in lax.top_k(x, 5)])),
    "max_pool": ([bf16, i8], lambda x: lax.reduce_window(x, lowest(x), lax.max, (2, 3), (2, 2), "SAME")),
    "sum_of_windows": ([f32], lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 2), (1, 3), "VALID", (2, 1), (1, 2))),
    "convolution": ([f32], lambda x: convolve(x, (2, 5, 6, 6), (2, 3, 6, 4), (1, 2), "SAME", None, (2, 1))),
    "transposed_convolution": (
        [bf16],
        lambda x: convolve(x, (2, 5, 6, 6), (2, 2, 6, 3), (1, 1), [(1, -1)] * 2, (2, 3)),
    ),
    "grouped_convolution": (
        [i8],
        lambda x: convolve(x, (2, 5, 6, 6), (1, 3, 2, 6), (1, 1), "VALID", feature_group_count=3),
    ),
    "depthwise_convolution": (
        [f32],
        lambda x: convolve(x, (2, 5, 6, 6), (3, 3, 1, 6), (1, 1), "SAME", feature_group_count=6),
    ),
    "batch_grouped_convolution": (
        [f32],
        lambda x: convolve(x, (4, 5, 3, 6), (2, 1, 6, 4), (1, 1), "SAME", batch_group_count=2),
    ),
    "array_constant": ([f32, i8], lambda x: x + (np.arange(360).reshape(10, 36) ** 2 % 23).astype(x.dtype)),
}


def case(op, dtype):
    return whole(op, data((10, 36), i32).astype(dtype))


CASES = {
    f"{name}-{dtype.__name__}": functools.partial(case, op, dtype)
    for name, (dtypes, op) in OPS.items()
    for dtype in dtypes
}
