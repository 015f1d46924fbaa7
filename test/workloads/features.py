"""Small kernels, each of which uses one of Pallas's features for memory, control or communication."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

from workloads.case import Case, data

f32, bf16, f16, i32, u32, i8 = jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.uint32, jnp.int8
VMEM, SMEM, HBM = (pl.BlockSpec(memory_space=space) for space in (pltpu.VMEM, pltpu.SMEM, pl.ANY))
DMA = pltpu.SemaphoreType.DMA

CASES = {}


def feature(reference, *inputs, tolerance=0.0, **options):
    """Registers a kernel. An input is a shape and a type, for seeded data, or a list of integers, which go in SMEM."""

    def register(kernel):
        def build():
            args = [jnp.array(a, i32) if isinstance(a, list) else data(*a, seed) for seed, a in enumerate(inputs)]
            specs = (
                {} if "grid_spec" in options else {"in_specs": [SMEM if isinstance(a, list) else VMEM for a in inputs]}
            )
            fn = pl.pallas_call(kernel, jax.eval_shape(reference, *args), **specs | options)
            return Case(fn, tuple(args), reference, tolerance)

        CASES[kernel.__name__] = build
        return kernel

    return register


def small(x):
    """Integers, so that sums of them are exact in any order."""
    return jnp.round(x * 4)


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


# Grids.


def dynamic_grid():
    def kernel(x, o):
        @pl.when(pl.program_id(0) == 0)
        def _():
            o[...] = jnp.full(o.shape, pl.num_programs(0), i32)

        o[...] += x[...]

    def fn(x, count):
        spec = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), i32), grid=(count,), in_specs=[spec])(x)

    return Case(fn, (data((6, 8, 128), i32), jnp.int32(4)), lambda x, count: x[:4].sum(0) + 4)


@feature(
    lambda x: x[:32] + x[8:],
    ((40, 128), f32),
    grid=2,
    in_specs=[pl.BlockSpec((pl.Element(24), pl.Element(128)), lambda i: (i * 16, 0))],
    out_specs=pl.BlockSpec((16, 128), lambda i: (i, 0)),
)
def overlapping_windows(x, o):
    o[...] = x[:16] + x[8:]


_FLAT = pl.BlockSpec((1024,), lambda i: (i,))


@feature(lambda x: x + 1, ((2500,), f32), grid=3, in_specs=[_FLAT], out_specs=_FLAT)
def blocks_of_rank_one(x, o):
    o[...] = x[...] + 1


_ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


@feature(
    lambda x: -x,
    ((32, 128), f32),
    grid=4,
    in_specs=[pl.BlockSpec((8, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(1))],
    out_specs=_ROWS,
    compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"], vmem_limit_bytes=1 << 20),
)
def parallel_grid_with_one_buffer(x, o):
    o[...] = -x[...]


def under_vmap():
    def kernel(x, y, o):
        o[...] = x[...] * y[...]

    fn = jax.vmap(pl.pallas_call(kernel, jax.ShapeDtypeStruct((10, 36), f32)), (0, None))
    return Case(fn, (data((3, 10, 36), f32), data((10, 36), f32, 1)), jnp.multiply)


def on_each_core():
    """`pl.kernel` has no blocks: its body gets whole arrays, and moves what it needs."""

    def fn(x):
        mesh = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh

        def body(x, o, rows):
            pltpu.sync_copy(x, rows)
            rows[...] *= 2
            pltpu.sync_copy(rows, o)

        cores, scratch = mesh(axis_name="core", num_cores=1), [pltpu.VMEM(x.shape, x.dtype)]
        return pl.kernel(body, jax.ShapeDtypeStruct(x.shape, x.dtype), mesh=cores, scratch_types=scratch)(x)

    return Case(fn, (data((16, 128), f32),), lambda x: x * 2)


# Control flow, prints and markers.


def _halvings(x):
    def step(state):
        x, count, done = state
        return jnp.where(done, x, x / 2), count + 1, abs(x) < 0.25

    x, count, _ = lax.while_loop(lambda state: abs(state[0]).max() > 0.25, step, (x, 0, abs(x) < 0.25))
    return x + count


@feature(_halvings, ((10, 36), f32))
def while_with_vector_and_mask_carries(x, o):
    o[...] = _halvings(x[...])


def _branches(x, which):
    return lax.switch(which, [lambda: x[:9, :9], lambda: x[1:10, 3:12].T, lambda: jnp.broadcast_to(x[:1, :9], (9, 9))])


@feature(lambda x, i: sum(_branches(small(x), k) for k in range(3)), ((10, 36), bf16), [0, 1, 2])
def branches_with_different_layouts(x, i, o):
    o[...] = lax.fori_loop(0, 3, lambda k, total: total + _branches(small(x[...]), i[k]), jnp.zeros(o.shape, bf16))


@feature(lambda x, i: x + 1, ((8, 128), f32), [7])
def print_scalars(x, i, o):
    pl.debug_print("a message")
    pl.debug_print("i is {}, and twice it {}", i[0], i[0] * 2)
    o[...] = x[...] + 1


@feature(lambda x: x + 1, ((10, 136), f32))
def print_a_vector(x, o):
    pl.debug_print("a window: {}", x[1:3, 126:130])
    o[...] = x[...] + 1


@feature(lambda x, i: x.T * 2, ((8, 128), f32), [7])
def trace_markers(x, i, o):
    with jax.named_scope("outer"):
        with jax.named_scope("inner"):
            y = x[...].T
        pltpu.trace_value("i", i[0])
        pl.delay(10)
        o[...] = y * 2


def _random_bits(seed, shape):
    pltpu.prng_seed(seed)
    return pltpu.bitcast(pltpu.prng_random_bits(shape), i32)


@feature(lambda i: jnp.ones((3, 20, 200), i32), [1, 1, 2])
def seeded_random_bits(i, o):
    """The chip's generator is not documented, so this checks only what any generator must do."""
    first, again, other = (_random_bits(i[k], (20, 200)) for k in range(3))
    o[0] = (first == again).astype(i32)
    o[1] = jnp.full((20, 200), (first == other).astype(i32).sum() < 10, i32)
    o[2] = jnp.full((20, 200), abs((first < 0).astype(i32).sum() - 2000) < 200, i32)


def random_with_a_pallas_key():
    def kernel(key, o):
        x = jax.random.uniform(key[...], (32, 256))
        o[...] = jnp.full(o.shape, (x.min() >= 0) & (x.max() < 1) & (abs(x.mean() - 0.5) < 0.02), i32)

    def fn(seed):
        key = pltpu.to_pallas_key(jax.random.key(seed))
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), i32), in_specs=[SMEM])(key)

    return Case(fn, (jnp.int32(3),), lambda _: jnp.ones((8, 128), i32))


def threefry_in_a_kernel():
    def bits(words):
        return jax.random.bits(jax.random.wrap_key_data(words, impl="threefry2x32"), (10, 200))

    def kernel(key, o):
        o[...] = jax.random.bits(key[...], o.shape)

    def fn(words):
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((10, 200), u32))(key)

    return Case(fn, (jnp.array([1, 2], u32),), bits)


# Communication.


def send_to_the_right(space):
    def kernel(x, o, sent, received):
        me, barrier = lax.axis_index("chip"), pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, 1, device_id={"chip": (me + 3) % 4})
        pl.semaphore_wait(barrier, 1)
        pltpu.async_remote_copy(x, o, sent, received, device_id={"chip": (me + 1) % 4}).wait()

    def on_one_chip(x):
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            in_specs=[space],
            out_specs=space,
            scratch_shapes=[DMA, DMA],
            compiler_params=pltpu.CompilerParams(collective_id=0),
        )(x)

    def fn(x):
        return jax.shard_map(on_one_chip, in_specs=P("chip"), out_specs=P("chip"), check_vma=False)(x)

    return Case(fn, (data((64, 128), bf16),), lambda x: jnp.roll(x, 16, 0), devices=4)


CASES |= {
    build.__name__: build
    for build in (dynamic_grid, under_vmap, on_each_core, random_with_a_pallas_key, threefry_in_a_kernel)
}
CASES["remote_dma_in_vmem"] = functools.partial(send_to_the_right, VMEM)
CASES["remote_dma_in_hbm"] = functools.partial(send_to_the_right, HBM)
