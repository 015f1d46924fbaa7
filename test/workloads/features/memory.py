"""Views of refs, loads and stores, scoped allocations, DMAs and semaphores."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.features.declaring import DMA, HBM, SMEM, VMEM, bf16, f16, f32, feature, i8, i32, small, u32

# Views of refs.


@feature(lambda x: x[1, 8:24, 128:][3:11, 5:70], ((3, 32, 256), bf16))
def slice_of_a_slice(x, o):
    o[...] = x.at[1, 8:24, 128:].at[3:11][:, 5:70]


@feature(lambda x, i: x[2, :, 1].at[3].set(7), ((3, 16, 4, 200), f32), [2, 1])
def squeeze_at_run_time(x, i, o):
    o[...] = x.at[i[0], :, i[1]][...]
    o.at[3][...] = jnp.full(200, 7, f32)


@feature(lambda x: x.reshape(64, 128)[3::4], ((4, 16, 128), f32))
def strided_load_of_a_reshaped_ref(x, o):
    o[...] = x.reshape(64, 128)[3::4]


@feature(lambda x: x.reshape(32, 256), ((2, 16, 256), bf16))
def store_to_a_reshaped_ref(x, o):
    o.reshape(2, 16, 256)[...] = x[...]


@feature(lambda x: (x > 0).reshape(2, 8, 128), ((16, 128), f32))
def reshaped_ref_of_masks(x, o):
    o.reshape(16, 128)[...] = x[...] > 0


@feature(lambda x: x[1::2].astype(f32), ((32, 128), bf16))
def odd_rows_through_a_bitcast_ref(x, o):
    o[...] = pltpu.bitcast(x.bitcast(u32)[...] & jnp.uint32(0xFFFF0000), f32)


@feature(lambda x: x, ((64, 200), i8))
def store_to_a_bitcast_ref(x, o):
    o.bitcast(i32)[...] = pltpu.bitcast(x[...], i32)


_SQUEEZED = pl.BlockSpec((None, 16, 128), lambda i: (i, 0, 0))


@feature(lambda x: x, ((3, 16, 128), bf16), grid=3, in_specs=[_SQUEEZED], out_specs=_SQUEEZED)
def bitcast_of_a_squeezed_block(x, o):
    o.bitcast(i32)[...] = x.bitcast(i32)[...]


# Loads and stores.


@feature(lambda x, i: x.at[5:8, 100:170].set(x[:3, :70]), ((40, 300), i8), [5, 100])
def packed_store_at_run_time(x, i, o):
    o[...] = x[...]
    o[pl.ds(i[0], 3), pl.ds(i[1], 70)] = x[:3, :70]


@feature(lambda x: jnp.where(x > 0, x, 1), ((20, 130), bf16))
def masked_store(x, o):
    o[...] = jnp.ones_like(o)
    pltpu.store(o, x[...], mask=x[...] > 0)


@feature(lambda x: jnp.stack([x, -x], 1).reshape(32, 128), ((16, 128), f32))
def interleaving_stores(x, o):
    o[0::2] = x[...]
    o[1::2] = -x[...]


@feature(lambda x: (x * 2, x), ((16, 128), f32), out_specs=[VMEM, VMEM])
def swap(x, o, old):
    o[...] = x[...]
    old[...] = jax.ref.swap(o, ..., x[...] * 2)


@feature(lambda i: jnp.cumsum(i), [3, 1, 4, 1, 5, 9], out_specs=SMEM, scratch_shapes=[pltpu.SMEM((1,), i32)])
def prefix_sums_in_smem(i, o, total):
    total[0] = 0

    @pl.loop(0, 6)
    def _(k):
        total[0] += i[k]
        o[k] = total[0]


@feature(lambda x: x.at[3, 5].set(x[7, 100]), ((8, 128), f32))
def scalars_in_vmem(x, o):
    o[...] = x[...]
    o[3, 5] = x[7, 100]


@feature(lambda x: x.at[:8].add(1), ((16, 128), f32), input_output_aliases={0: 0}, in_specs=[HBM], out_specs=HBM)
def update_in_place(x, o):
    def update(rows):
        pltpu.sync_copy(x.at[:8], rows)
        rows[...] += 1
        pltpu.sync_copy(rows, o.at[:8])

    pl.run_scoped(update, pltpu.VMEM((8, 128), f32))


@feature(lambda x: (x + x).T, ((20, 200), f16), scratch_shapes=[pltpu.VMEM((20, 200), f16)])
def half_precision_operands(x, o, scratch):
    scratch[...] = x[...] + x[...]
    o[...] = scratch[...].T


@feature(lambda x: -x[16:], ((32, 128), f16), in_specs=[HBM], scratch_shapes=[pltpu.VMEM((16, 128), f16)])
def half_precision_dma(x, o, scratch):
    pltpu.sync_copy(x.at[16:], scratch)
    o[...] = -scratch[...]


@feature(lambda x: (x > 0, x[::-1] < 0), ((10, 36), f32), out_specs=[VMEM, VMEM])
def mask_outputs(x, positive, negative):
    positive[...] = x[...] > 0
    negative[...] = jnp.flip(x[...] < 0, 0)


# Scoped allocations, DMAs and semaphores.


@feature(lambda x: x.T + 3, ((24, 136), f32))
def nested_scopes(x, o):
    def outer(first, count):
        def inner(second):
            second[...] = first[...].T
            return second[...]

        first[...], count[0] = x[...], 3
        o[...] = pl.run_scoped(inner, pltpu.VMEM((136, 24), f32)) + count[0]

    pl.run_scoped(outer, pltpu.VMEM((24, 136), f32), pltpu.SMEM((1,), i32))


@feature(
    lambda x: small(x).sum(0),
    ((5, 8, 256), f32),
    in_specs=[HBM],
    scratch_shapes=[pltpu.VMEM((2, 8, 256), f32), DMA((2,))],
)
def double_buffering(x, o, buffers, semaphores):
    def fetch(k):
        return pltpu.make_async_copy(x.at[k], buffers.at[k % 2], semaphores.at[k % 2])

    def step(k, total):
        pl.when(k < 4)(lambda: fetch(k + 1).start())
        fetch(k).wait()
        return total + small(buffers[k % 2])

    fetch(0).start()
    o[...] = lax.fori_loop(0, 5, step, jnp.zeros(o.shape))


@feature(lambda x, i: x[i], ((64, 128), f32), [9, 0, 63, 9], in_specs=[HBM, SMEM], scratch_shapes=[DMA])
def a_dma_for_each_row(x, i, o, semaphore):
    copies = [pltpu.async_copy(x.at[pl.ds(i[k], 1)], o.at[pl.ds(k, 1)], semaphore) for k in range(4)]
    for copy in copies:
        copy.wait()


@feature(lambda x, i: x.at[24:].set(0), ((32, 128), f32), [3], in_specs=[HBM, SMEM])
def dma_of_a_run_time_size(x, i, o):
    o[...] = jnp.zeros_like(o)
    rows = pl.ds(0, i[0] * 8)
    pltpu.sync_copy(x.at[rows], o.at[rows])


@feature(lambda x: jnp.full((8, 128), x[2, 100]), ((8, 128), i32), in_specs=[HBM])
def dma_to_smem(x, o):
    def read(scalars):
        pltpu.sync_copy(x, scalars)
        o[...] = jnp.full(o.shape, scalars[2, 100])

    pl.run_scoped(read, pltpu.SMEM((8, 128), i32))


@feature(lambda x: x[::-1], ((3, 16, 128), bf16), grid=3, in_specs=[HBM], out_specs=_SQUEEZED)
def dma_to_a_squeezed_block(x, o):
    pltpu.sync_copy(x.at[2 - pl.program_id(0)], o)


@feature(lambda i: jnp.array([5, 2]), [5], out_specs=SMEM, scratch_shapes=[pltpu.SemaphoreType.REGULAR((2,))])
def counting_semaphores(i, o, semaphores):
    pl.semaphore_signal(semaphores.at[1], i[0])
    o[0] = pl.semaphore_read(semaphores.at[1])
    pl.semaphore_wait(semaphores.at[1], 3)
    o[1] = pl.semaphore_read(semaphores.at[1])
    pl.semaphore_wait(semaphores.at[1], 2)


@feature(
    lambda x, y: jnp.dot(small(x), small(y), preferred_element_type=f32),
    ((256, 384), bf16),
    ((384, 128), bf16),
    in_specs=[HBM, HBM],
    out_specs=HBM,
)
def pipelined_matmul(x, y, o):
    def step(x, y, o):
        @pl.when(pl.program_id(1) == 0)
        def _():
            o[...] = jnp.zeros_like(o)

        o[...] += jnp.dot(small(x[...]), small(y[...]), preferred_element_type=f32)

    lhs, rhs, out = (
        pl.BlockSpec((128, 128), f) for f in (lambda i, k: (i, k), lambda i, k: (k, 0), lambda i, k: (i, 0))
    )
    pltpu.emit_pipeline(step, grid=(2, 3), in_specs=[lhs, rhs], out_specs=out)(x, y, o)


@feature(lambda x: x * 2, ((100, 256), f32), in_specs=[HBM], out_specs=HBM)
def pipeline_with_a_ragged_end(x, o):
    def step(x, o):
        o[...] = x[...] * 2

    spec = pl.BlockSpec((32, 128), lambda i, j: (i, j))
    pltpu.emit_pipeline(step, grid=(4, 2), in_specs=[spec], out_specs=spec)(x, o)
