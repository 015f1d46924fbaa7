"""Grids, control flow, prints, random bits and communication."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

from workloads.case import Case, data
from workloads.features.declaring import CASES, DMA, HBM, SMEM, VMEM, bf16, f32, feature, i32, small, u32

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
