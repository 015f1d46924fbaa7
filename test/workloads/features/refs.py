"""Refs of unusual ranks, types and origins."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.features.declaring import DMA, HBM, NEW_JAX, SMEM, VMEM, bf16, f32, feature, i8, i32


@feature(lambda x, s: (x * s, s + 1), ((10, 36), f32), ((), f32), in_specs=[VMEM, SMEM], out_specs=(VMEM, SMEM))
def rank_zero_in_smem(x, s, o, t):
    o[...], t[...] = x[...] * s[...], s[...] + 1


@feature(lambda x: x.T, ((3, 5), i32), in_specs=[SMEM], out_specs=SMEM, scratch_shapes=[pltpu.SMEM((2, 3, 5), i32)])
def matrices_in_smem(x, o, scratch):
    @pl.loop(0, 15)
    def _(i):
        scratch.at[1][i // 5, i % 5] = x[i // 5, i % 5]
        o[i % 5, i // 5] = scratch[1, i // 5, i % 5]


def _reversed_in_smem(dtype):
    def kernel(x, o):
        for i in range(6):
            o[i] = x[5 - i]

    kernel.__name__ = f"{dtype.__name__}_in_smem"
    feature(lambda x: x[::-1], ((6,), dtype), in_specs=[SMEM], out_specs=SMEM)(kernel)


for _dtype in (bf16, i8, jnp.bool_):
    _reversed_in_smem(_dtype)

_SMEM_ROW = pl.BlockSpec((None, 1, 4), lambda i: (i, 0, 0), memory_space=pltpu.SMEM)
_PLANE = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))


@feature(
    lambda x, s: x * s[:, :, 2:3],
    ((3, 8, 128), f32),
    ((3, 1, 4), f32),
    grid=3,
    in_specs=[_PLANE, _SMEM_ROW],
    out_specs=_PLANE,
)
def blocks_in_smem(x, s, o):
    o[...] = x[...] * s[0, 2]


_FIVE = pl.BlockSpec((1, None, 2, 8, 128), lambda i, j, k: (i, j, 0, k, 0))


@feature(lambda x: x[:, :, ::-1], ((2, 3, 2, 20, 100), bf16), grid=(2, 3, 3), in_specs=[_FIVE], out_specs=_FIVE)
def ragged_blocks_of_rank_five(x, o):
    o[:, 0], o[:, 1] = x[:, 1], x[:, 0]


_NIBBLES = pl.BlockSpec((64, 128), lambda i, j: (i, j))


@feature(lambda x: -x, ((100, 200), jnp.int4), grid=(2, 2), in_specs=[_NIBBLES], out_specs=_NIBBLES)
def ragged_blocks_of_nibbles(x, o):
    o[...] = -x[...]


@feature(lambda x, i: x.at[131:138].set(x[5:12]), ((700,), i8), [5, 131])
def packed_rank_one_at_run_time(x, i, o):
    o[...] = x[...]
    o[pl.ds(i[1], 7)] = x[pl.ds(i[0], 7)]


@feature(lambda x, i: x[1:, 3::2, 5::3][:, :4, :40], ((3, 12, 200), bf16), [3, 5])
def strides_in_rows_and_lanes_at_run_time(x, i, o):
    o[...] = x[1:, pl.ds(i[0], 4, 2), pl.ds(i[1], 40, 3)]


@feature(lambda x, i: x.at[:, 130].set(x[:, 3]), ((10, 200), bf16), [3, 130])
def a_column_at_run_time(x, i, o):
    o[...] = x[...]
    o[:, i[1]] = x[:, i[0]]


@feature(lambda x, i: x[3:, 130:][2:6, 5:15], ((20, 300), i8), [3, 130])
def a_view_at_run_time_in_rows_and_lanes(x, i, o):
    o[...] = x.at[pl.ds(i[0], 10), pl.ds(i[1], 100)][2:6, 5:15]


@feature(lambda x, i: x[i], ((10, 200), f32), [3, 0, 9])
def a_ref_indexed_by_an_array(x, i, o):
    o[...] = x[jnp.where(lax.iota(i32, 3) == 0, i[0], jnp.where(lax.iota(i32, 3) == 1, i[1], i[2])), :]


@feature(lambda x: x.T, ((10, 200), f32))
def a_transposed_ref(x, o):
    o[...] = x.T[...]


@feature(lambda x: x.at[:, 3:6].set(x[:3, :10].T), ((10, 200), bf16))
def a_store_to_a_transposed_ref(x, o):
    o[...] = x[...]
    o.T[3:6] = x[:3, :10]


@feature(lambda x: x.reshape(6, 60)[1:], ((10, 36), f32))
def a_reshaped_ref_with_padding(x, o):
    o[...] = x.reshape(6, 60)[1:]


@feature(lambda x: x.reshape(32, 128)[1::2], ((16, 256), f32))
def a_reshape_that_splits_lanes(x, o):
    o[...] = x.reshape(32, 128)[1::2]


@feature(lambda x: x * 2, ((10, 200), f32))
def adding_into_a_ref(x, o):
    o[...] = x[...]
    jax.ref.addupdate(o, ..., x[...])


@feature(lambda x: x + 1, ((10, 200), f32))
def an_empty_ref(x, o):
    ref = jax.empty_ref(jax.ShapeDtypeStruct(x.shape, f32), memory_space=pltpu.VMEM)
    ref[...] = x[...] + 1
    o[...] = ref[...]


@feature(lambda x: jnp.where(x > 0, x, 1), ((10, 200), bf16), scratch_shapes=[pltpu.VMEM((10, 200), jnp.bool_)])
def masks_in_scratch(x, o, scratch):
    scratch[...] = x[...] > 0
    o[...] = jnp.where(scratch[...], x[...], 1)


@feature(lambda x: x, ((10, 200), f32), available=NEW_JAX)
def a_padded_ref(x, o):
    o[...] = pl.pad_ref(x, (16, 256))[...][:10, :200]


@feature(lambda x, y, i: y, *[((16, 128), f32)] * 2, [1], in_specs=[HBM, HBM, SMEM], scratch_shapes=[DMA])
def a_ref_selected_at_run_time(x, y, i, o, done):
    pltpu.async_copy(pl.select_ref(i[0], x, y), o, done).wait()


@feature(lambda x: x[3:13, 5:105], ((20, 200), bf16), in_specs=[HBM])
def an_unaligned_dma(x, o):
    pltpu.sync_copy(x.at[3:13, 5:105], o)


@feature(lambda x: x[:, 1], ((5, 3, 200), i8), in_specs=[HBM], out_specs=HBM)
def a_dma_within_hbm(x, o):
    pltpu.sync_copy(x.at[:, 1], o)


@feature(lambda x: x[1024:], ((3072,), f32), in_specs=[HBM], scratch_shapes=[pltpu.SemaphoreType.DMA((2, 2))])
def a_dma_of_rank_one_with_a_priority(x, o, done):
    pltpu.async_copy(x.at[1024:], o, done.at[1, 0], priority=1).wait()


@feature(lambda x: x, ((32, 128), bf16), in_specs=[HBM])
def a_dma_between_bitcast_refs(x, o):
    pltpu.sync_copy(x.bitcast(i32), o.bitcast(i32))


@feature(lambda x: x.reshape(32, 128), ((4, 8, 128), f32), in_specs=[HBM])
def a_dma_from_a_reshaped_ref(x, o):
    pltpu.sync_copy(x.reshape(32, 128), o)


@feature(lambda x, i: x * 2, ((64, 128), f32), [0, 16, 48, 64], in_specs=[HBM, SMEM], out_specs=HBM)
def a_pipeline_of_bounded_slices(x, ends, o):
    def body(x, o):
        o[...] = x[...] * 2

    spec = pl.BlockSpec((pl.BoundedSlice(32), 128), lambda i: (pl.ds(ends[i], ends[i + 1] - ends[i]), 0))
    pltpu.emit_pipeline(body, grid=(3,), in_specs=[spec], out_specs=[spec])(x, o)


@feature(lambda x, n: x + 1, ((40, 256), bf16), [5], in_specs=[HBM, SMEM], out_specs=HBM)
def a_deep_pipeline_of_a_run_time_length(x, count, o):
    def body(x, o):
        o[...] = x[...] + 1

    def rows(**options):
        return [pl.BlockSpec((8, 256), lambda i: (i, 0), **options)]

    deep = pl.Buffered(3, use_lookahead=True)
    pltpu.emit_pipeline(body, grid=(count[0],), in_specs=rows(pipeline_mode=deep), out_specs=rows())(x, o)
