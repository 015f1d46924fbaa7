"""Small kernels that each sit at the edge of one of the rewrites' proofs. `TRAPS` maps a name to a call's builder."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

TRAPS = {}
F32, TILE, Spec = jnp.float32, (8, 128), pl.BlockSpec
ROWS, TILES = Spec(TILE, lambda i, *_: (i, 0)), Spec(TILE, lambda i, j, *_: (i, j))
ANYWHERE = Spec(memory_space=pl.ANY)
SHUFFLED = np.array([3, 0, 6, 1, 7, 2, 5, 4], np.int32)


def trap(build):
    TRAPS[build.__name__] = build
    return build


def normal(*shape, dtype=F32):
    return (np.random.default_rng(shape).standard_normal(shape) * 9).astype(dtype)


def call(kernel, grid, inputs, out_spec, out=None, tables=(), scratch=(), semantics=None, **options):
    """Returns a function and its arguments. `inputs` pairs arrays with their specs. `out` defaults to the first."""
    arrays, specs = zip(*inputs, strict=True)
    like = arrays[0] if out is None else out
    fn = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(like.shape, like.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(len(tables), grid, list(specs), out_spec, list(scratch)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        **options,
    )
    return fn, (*tables, *arrays)


def affine(*refs):
    x, out = refs[-2:]
    out[...] = (x[...].astype(F32) * 1.3 + 0.7).astype(out.dtype)


def accumulate(x, out, axis):
    pl.when(pl.program_id(axis) == 0)(lambda: out.__setitem__(..., jnp.zeros_like(out)))
    out[...] += x


def index_of(axis, shape=TILE):
    return pl.program_id(axis) * shape[axis] + lax.broadcasted_iota(jnp.int32, shape, axis)


@trap
def masked_edges_in_a_row_sum():
    def kernel(x, out):
        accumulate(jnp.where(index_of(1) < 300, x[...], 0).sum(1, keepdims=True), out, 1)

    return call(kernel, (5, 3), [(normal(37, 300), TILES)], Spec((8, 1), lambda i, j: (i, 0)), normal(37, 1))


@trap
def masked_edges_in_a_column_sum():
    def kernel(x, out):
        accumulate(jnp.where(index_of(0) < 37, x[...], 0).sum(0, keepdims=True), out, 0)

    return call(kernel, (5,), [(normal(37, 128), ROWS)], Spec((1, 128), lambda i: (0, 0)), normal(1, 128))


@trap
def an_output_that_is_added_to_on_a_second_visit():
    columns = Spec(TILE, lambda i, j: (0, j))
    return call(lambda x, out: accumulate(x[...], out, 0), (4, 2), [(normal(32, 256), TILES)], columns, normal(8, 256))


@trap
def an_output_that_is_half_written():
    def kernel(x, out):
        pl.when(pl.program_id(0) % 2 == 0)(lambda: affine(x, out))

    return call(kernel, (8,), [(normal(64, 128), ROWS)], ROWS)


@trap
def an_alias_that_keeps_the_blocks_after_the_grid():
    return call(affine, (5,), [(normal(64, 128), ROWS)], ROWS, input_output_aliases={0: 0})


def shifted_in_place(read, **options):
    spec = Spec(TILE, lambda i: (read(i), 0), **options)
    return lambda: call(affine, (8,), [(normal(64, 128), spec)], ROWS, input_output_aliases={0: 0})


TRAPS["an_alias_that_reads_ahead"] = shifted_in_place(lambda i: lax.min(i + 1, 7))
TRAPS["an_alias_that_reads_the_last_write"] = shifted_in_place(lambda i: lax.max(i - 1, 0))
TRAPS["an_alias_with_one_buffer"] = shifted_in_place(lambda i: lax.max(i - 1, 0), pipeline_mode=pl.Buffered(1))
TRAPS["an_alias_that_reads_the_write_before_last"] = shifted_in_place(lambda i: lax.max(i - 2, 0))
TRAPS["an_alias_that_reads_an_old_write"] = shifted_in_place(lambda i: lax.max(i - 4, 0))
TRAPS["an_alias_that_stays_on_one_block"] = shifted_in_place(lambda i: 0)


@trap
def summed_on_two_cores():
    """Each core has its own total, so the results show which steps it runs."""

    def kernel(x, out, total):
        pl.when(pl.program_id(0) % 3 == 0)(lambda: total.__setitem__(..., jnp.zeros_like(total)))
        out[...] = total[...] = total[...] + x[...]

    return call(kernel, (6,), [(normal(48, 128), ROWS)], ROWS, scratch=[pltpu.VMEM(TILE, F32)], semantics=["parallel"])


def moved(read, write=lambda i, table: i, dtype=F32, steps=8, **options):
    specs = [Spec(TILE, lambda i, table, row=row: (row(i, table), 0)) for row in (read, write)]
    return lambda: call(
        affine, (steps,), [(normal(64, 128, dtype=dtype), specs[0])], specs[1], tables=[SHUFFLED], **options
    )


def looked_up(i, table):
    return table[i]


TRAPS["a_gather"] = moved(looked_up)
TRAPS["a_gather_of_half_tiles"] = moved(looked_up, dtype=jnp.bfloat16)
TRAPS["a_scatter_on_two_cores"] = moved(lambda i, _: i, looked_up, semantics=["parallel"])
TRAPS["an_update_in_place"] = moved(looked_up, looked_up, steps=5, input_output_aliases={1: 0})
TRAPS["a_permutation_in_place"] = moved(looked_up, input_output_aliases={1: 0})
TRAPS["a_rotation"] = moved(lambda i, _: (i + 3) % 8)
TRAPS["a_period"] = moved(lambda i, _: i % 2)
TRAPS["a_reversed_output"] = moved(lambda i, _: i // 3, lambda i, _: 7 - i)
TRAPS["int8_in_quarter_tiles"] = moved(lambda i, _: i, dtype=jnp.int8)


@trap
def bf16_in_half_tiles_with_a_carry():
    def kernel(x, out, total):
        accumulate(x[...].astype(F32), total, 0)
        out[...] = total[...].astype(out.dtype)

    return call(kernel, (6,), [(normal(48, 128, dtype=jnp.bfloat16), ROWS)], ROWS, scratch=[pltpu.VMEM(TILE, F32)])


@trap
def scratch_that_is_filled_once_for_all_rows():
    def kernel(x, out, saved):
        pl.when(pl.program_id(0) == 0)(lambda: saved.__setitem__(pl.program_id(1), x[...]))
        out[...] = x[...] - saved[pl.program_id(1)]

    return call(kernel, (4, 3), [(normal(32, 384), TILES)], TILES, scratch=[pltpu.VMEM((3, *TILE), F32)])


@trap
def a_count_in_smem():
    def kernel(x, out, count):
        count[0] = jnp.where(pl.program_id(1) == 0, pl.program_id(0), count[0]) + 2
        out[...] = x[...] * count[0].astype(F32)

    return call(kernel, (4, 3), [(normal(32, 384), TILES)], TILES, scratch=[pltpu.SMEM((1,), jnp.int32)])


@trap
def indices_in_branches_and_bounds():
    def kernel(x, out):
        i, j = pl.program_id(0), pl.program_id(1)
        y = lax.cond(i >= pl.num_programs(1) - j, lambda: x[...] * 0.3, lambda: jnp.exp(x[...] / 9))
        out[...] = lax.fori_loop(j, i + 1, lambda k, y: y * 0.9 + k.astype(F32), y)

    return call(kernel, (4, 3), [(normal(32, 384), TILES)], TILES, semantics=["parallel", "parallel"])


@trap
def iotas_and_broadcasts():
    def kernel(x, row, out):
        local = lax.broadcasted_iota(jnp.int32, TILE, 0) * 3 + lax.broadcasted_iota(jnp.int32, TILE, 1)
        masked = jnp.where(index_of(0) * 9 > index_of(1), x[...], row[...])
        out[...] = jnp.sin(masked) * (local + pl.program_id(0) % 3).astype(F32) + jnp.tanh(x[...])

    return call(
        kernel, (6, 2), [(normal(48, 256), TILES), (normal(1, 256), Spec((1, 128), lambda i, j: (0, j)))], TILES
    )


@trap
def rows_that_mix():
    def kernel(x, out):
        out[...] = pltpu.roll(x[...], 1, 0) + x[0:1, :] + x[...].max()

    return call(kernel, (4, 2), [(normal(32, 256), TILES)], TILES)


@trap
def a_layer_norm():
    def kernel(x, out):
        centred = x[...] - x[...].mean(1, keepdims=True)
        out[...] = jax.nn.gelu(centred * lax.rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5))

    block = Spec((8, 200), lambda i: (i, 0))
    return call(kernel, (13,), [(normal(100, 200), block)], block)


@trap
def a_transpose():
    specs = Spec((128, 128), lambda i, j: (i, j)), Spec((128, 128), lambda i, j: (j, i))
    return call(
        lambda x, o: o.__setitem__(..., x[...].T), (2, 3), [(normal(256, 384), specs[0])], specs[1], normal(384, 256)
    )


@trap
def one_dimension():
    block = Spec((128,), lambda i: (i,))
    return call(affine, (24,), [(normal(3000), block)], block)


@trap
def a_flat_index():
    block = Spec(TILE, lambda i, j: (i * 4 + j, 0))
    return call(affine, (6, 4), [(normal(192, 128), block)], block)


@trap
def overlapping_elements():
    def kernel(x, out):
        out[...] = x[:8] + x[8:] * 0.3

    halo = Spec((pl.Element(16), pl.Element(128)), lambda i: (i * 8, 0))
    return call(kernel, (6,), [(normal(56, 128), halo)], ROWS, normal(48, 128))


@trap
def scales_in_smem():
    def kernel(x, scales, out):
        out[...] = x[...] * scales[0, 1]

    scales = Spec((None, 1, 2), lambda i: (i, 0, 0), memory_space=pltpu.SMEM)
    return call(kernel, (8,), [(normal(64, 128), ROWS), (normal(8, 1, 2), scales)], ROWS)


@trap
def a_mapped_kernel():
    fn, (x,) = masked_edges_in_a_row_sum()
    return jax.vmap(fn), [np.stack([x, x * 2, x + 1])]


@trap
def a_dynamic_grid():
    def kernel(x, out):
        out[...] = x[...] * (pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)).astype(F32)

    x = normal(32, 384)
    return lambda size, x: call(kernel, (4, size), [(x, TILES)], TILES)[0](x), [np.int32(3), x]


@trap
def a_seed_for_each_row():
    def kernel(x, out):
        pl.when(pl.program_id(1) == 0)(lambda: pltpu.prng_seed(pl.program_id(0)))
        out[...] = x[...] + pltpu.prng_random_bits(TILE).astype(F32)

    return call(kernel, (4, 3), [(normal(32, 384), TILES)], TILES)


@trap
def a_dma_from_the_last_result():
    def kernel(x, out, landing):
        pltpu.sync_copy(x.at[pl.ds(lax.max(pl.program_id(0) - 1, 0) * 8, 8)], landing)
        affine(landing, landing)
        pltpu.sync_copy(landing, out.at[pl.ds(pl.program_id(0) * 8, 8)])

    scratch = [pltpu.VMEM(TILE, F32)]
    return call(kernel, (6,), [(normal(48, 128), ANYWHERE)], ANYWHERE, scratch=scratch, input_output_aliases={0: 0})


@trap
def a_dma_into_the_output_block():
    def kernel(table, x, out):
        pltpu.sync_copy(x.at[pl.ds(table[pl.program_id(0)] * 8, 8)], out)

    return call(kernel, (8,), [(normal(64, 128), ANYWHERE)], ROWS, tables=[SHUFFLED])


@trap
def causal_heads():
    def kernel(q, k, out, total):
        pl.when(pl.program_id(2) == 0)(lambda: total.__setitem__(..., jnp.zeros_like(total)))

        @pl.when(pl.program_id(2) <= pl.program_id(1))
        def _():
            scores = jnp.tanh(q[...] @ k[...].T / 900)
            total[...] += lax.fori_loop(0, pl.program_id(1) + 1, lambda _, y: y * 0.7, scores) @ k[...]

        out[...] = total[...] + pl.program_id(0).astype(F32)

    rows = Spec((None, 8, 128), lambda h, i, j: (h, i, 0))
    keys = Spec((None, 128, 128), lambda h, i, j: (h // 2, lax.select(j <= i, j, 0), 0))
    inputs = [(normal(8, 24, 128), rows), (normal(4, 384, 128), keys)]
    return call(kernel, (8, 3, 3), inputs, rows, scratch=[pltpu.VMEM(TILE, F32)])


@trap
def scoped_memory_in_a_shared_loop():
    def kernel(x, out):
        def scoped(partial, count):
            partial[...], count[0] = jnp.ones(TILE), 0

            @pl.loop(0, pl.program_id(1) + 1)
            def _(k):
                count[0] += pl.program_id(0) + k
                partial[...] += jnp.tanh(x[...] * partial[...]).max()

            accumulate(partial[...] * count[0].astype(F32), out, 1)

        pl.run_scoped(scoped, pltpu.VMEM(TILE, F32), pltpu.SMEM((1,), jnp.int32))

    return call(kernel, (4, 3), [(normal(32, 384), TILES)], ROWS, normal(32, 128))
