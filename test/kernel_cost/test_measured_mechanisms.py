"""Each mechanism of the time model, against a published measurement of it.

The v4's cycle counts are those of github.com/ayaka14732/pallas-tpu-tutorial, the v5e's rates those of
github.com/AMLeng/tpu-kernels, and the schedules of splash attention those of github.com/patrick-toulme/justabyte.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention

import smalti
from smalti.cost import CostWarning
from smalti.targets import TARGETS
from smalti_passes.cost_annotate.kernel.dma import pieces_of

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
V4_HZ, V6E_HZ = TARGETS["v4"].clock_hz, TARGETS["v6e"].clock_hz


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def cost_of(fn, *args, target="v6e", **options):
    (kernel,) = smalti.estimate(fn, *args, target=target, **options).kernels
    return kernel


def blocked(op, block, steps, target="v6e", dtype=jnp.float32):
    def kernel(x, out):
        out[...] = op(x[...])

    x, spec = array(steps * block[0], block[1], dtype=dtype), pl.BlockSpec(block, lambda i: (i, 0))
    return cost_of(pl.pallas_call(kernel, x, grid=steps, in_specs=[spec], out_specs=spec), x, target=target)


@pytest.mark.parametrize(("inputs", "outputs", "cycles"), [(1, 1, 102_958), (2, 1, 67_660), (2, 2, 67_425)])
def test_a_second_buffer_hides_what_it_did_on_a_v4(inputs, outputs, cycles):
    def kernel(x, y, fetched, computed, reads, writes):
        def read(tile):
            return pltpu.make_async_copy(x.at[tile], fetched.at[tile % 2], reads.at[tile % 2])

        def write(tile):
            return pltpu.make_async_copy(computed.at[tile % 2], y.at[tile], writes.at[tile % 2])

        if inputs == 2:
            read(0).start()

        @pl.loop(0, 64)
        def _(tile):
            if inputs == 1:
                read(tile).start()
            read(tile).wait()
            if inputs == 2:
                pl.when(tile < 63)(lambda: read(tile + 1).start())
            if outputs == 2:
                pl.when(tile >= 2)(lambda: write(tile - 2).wait())
            computed[tile % 2] = fetched[tile % 2] * 2 + 1
            write(tile).start()
            if outputs == 1:
                write(tile).wait()

        for tile in (62, 63) if outputs == 2 else ():
            write(tile).wait()

    x = array(64, 512, 128)
    scratch = [pltpu.VMEM((2, 512, 128), x.dtype)] * 2 + [pltpu.SemaphoreType.DMA((2,))] * 2
    call = pl.pallas_call(kernel, x, in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=scratch)
    assert cost_of(call, x, target="v4").seconds * V4_HZ == pytest.approx(cycles, rel=0.15)


def test_small_blocks_wait_for_the_latency_of_their_copies():
    cost = blocked(jax.nn.gelu, (128, 128), 4096)
    assert cost.bound == "grid overhead" and cost.seconds == pytest.approx(1.89e-3, rel=0.15)


@pytest.mark.parametrize("rows", [8, 128, 2048])
def test_the_grids_copies_cost_what_the_same_manual_ones_do(rows):
    def kernel(x, y, fetched, computed, reads, writes):
        def read(step):
            return pltpu.make_async_copy(x.at[step], fetched.at[step % 2], reads.at[step % 2])

        def write(step):
            return pltpu.make_async_copy(computed.at[step % 2], y.at[step], writes.at[step % 2])

        step = pl.program_id(0)
        pl.when(step == 0)(lambda: read(0).start())
        pl.when(step < 255)(lambda: read(step + 1).start())
        read(step).wait()
        computed[step % 2] = -fetched[step % 2]
        write(step).start()
        pl.when(step > 0)(lambda: write(step - 1).wait())
        pl.when(step == 255)(lambda: write(255).wait())

    x = array(256, rows, 128)
    scratch = [pltpu.VMEM((2, rows, 128), x.dtype)] * 2 + [pltpu.SemaphoreType.DMA((2,))] * 2
    manual = cost_of(
        pl.pallas_call(kernel, x, grid=256, in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=scratch), x
    )
    assert manual.seconds == pytest.approx(blocked(jnp.negative, (rows, 128), 256).seconds, rel=0.1)


def test_one_core_of_a_7x_reaches_most_of_its_hbm_bandwidth():
    cost = blocked(jnp.negative, (1024, 2048), 256, "7x", jnp.bfloat16)
    assert cost.bytes_accessed / cost.seconds / 3.7e12 == pytest.approx(0.86, abs=0.05)


@pytest.mark.parametrize(
    ("block", "whole", "pieces"),
    [
        ((16, 512), (64, 512), 1),
        ((16, 128), (64, 512), 2),
        ((1, 512), (64, 512), 4),
        ((4, 16, 512), (4, 64, 512), 4),
        ((2, 3, 512), (4, 3, 512), 1),
        ((-1, 512), (64, 512), 0),
        ((-1, 128), (64, 512), 1 / 8),
    ],
)
def test_a_strided_copy_is_counted_in_ranges_of_tiles(block, whole, pieces):
    assert pieces_of(block, whole, TARGETS["v6e"]) == pieces


def gathering(rows, **params):
    def kernel(pages, x, out, semaphore):
        @pl.loop(0, 4096 // rows)
        def _(page):
            pltpu.make_async_copy(x.at[pages[page]], out.at[page], semaphore).start()

        pltpu.make_async_copy(x, out, semaphore).wait()

    x = array(4096 // rows, rows, 128)
    call = pl.pallas_call(
        kernel,
        x,
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), IN_HBM],
        scratch_shapes=[pltpu.SemaphoreType.DMA],
        compiler_params=pltpu.CompilerParams(**params),
    )
    return cost_of(call, np.arange(4096 // rows, dtype=np.int32), x)


def test_small_copies_are_bound_by_the_scalar_work_that_starts_them():
    small, large = gathering(8), gathering(512)
    assert (small.bound, large.bound, small.work["DMA"]) == ("scalar", "HBM", 512)
    assert small.seconds > 1.5 * large.seconds
    assert gathering(8, disable_bounds_checks=True).seconds < 0.9 * small.seconds


@pytest.mark.parametrize(
    ("dtype", "chains", "tflops"),
    [
        *(("float32", *row) for row in [(1, 0.76), (2, 1.52), (4, 3.04), (8, 5.99), (16, 5.97)]),
        *(("bfloat16", *row) for row in [(1, 0.26), (8, 2.04)]),
    ],
)
def test_dependent_adds_reach_the_rates_of_a_v5e(dtype, chains, tflops):
    def kernel(x, out):
        step = x[0]

        def iteration(_, carries):
            for _ in range(64):
                carries = [carry + step for carry in carries]
            return carries

        for chain, carry in enumerate(lax.fori_loop(0, 4096, iteration, [x[chain] for chain in range(chains)])):
            out[chain] = carry

    x = array(chains, 8, 128, dtype=dtype)
    cost = cost_of(pl.pallas_call(kernel, x), x, target="v5e")
    assert cost.flops / cost.seconds / 1e12 == pytest.approx(tflops, rel=0.1)


@pytest.mark.filterwarnings("ignore", category=CostWarning)
@pytest.mark.parametrize(
    ("block", "cycles", "vector", "stores", "spilled"),
    [(512, 1633, 2542, 1108, 294), (1024, 4318, 8919, 4253, 1195), (2048, 15136, 33192, 15889, 4390)],
)
def test_a_step_of_splash_attention_is_near_the_compilers_schedule(block, cycles, vector, stores, spilled):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((block, block))] * 64)
    attend = splash_attention.make_splash_mha_single_device(mask, block_sizes=splash_attention.BlockSizes(block, block))
    v6e = TARGETS["v6e"]  # A schedule has no waits for HBM.
    at_once = dataclasses.replace(v6e.constants, dma_seconds=1e-12, dma_efficiency=1e3)
    cost = cost_of(
        attend, *[array(64, block, 128, dtype=jnp.bfloat16)] * 3, target=dataclasses.replace(v6e, constants=at_once)
    )
    assert cost.seconds * V6E_HZ / 64 == pytest.approx(cycles, rel=0.12)
    assert cost.work["vector"] / 64 == pytest.approx(vector, rel=0.05)
    assert cost.work["store"] / 64 == pytest.approx(stores, rel=0.2)
    assert sum(buffer.bytes for buffer in cost.vmem if buffer.kind == "spill") / 4096 == pytest.approx(
        spilled, rel=0.05
    )


def test_a_v4_spills_twice_the_left_operand_of_a_large_matmul():
    def multiplying(rows):
        def kernel(out, left, right, result):
            for start in range(0, 1024, rows):
                part = pl.ds(start, rows)
                result[0, part] = jnp.dot(left[part], right[0], preferred_element_type=jnp.float32)
            pltpu.sync_copy(result, out)

        shapes = [((1024, 2048), jnp.bfloat16), ((2, 2048, 256), jnp.bfloat16), ((2, 1024, 256), jnp.float32)]
        scratch = [pltpu.VMEM(*shape) for shape in shapes]
        return cost_of(
            pl.pallas_call(kernel, array(2, 1024, 256), out_specs=IN_HBM, scratch_shapes=scratch), target="v4"
        )

    with pytest.warns(CostWarning, match="over its limit"):
        assert multiplying(1024).vmem_bytes / 2**20 == pytest.approx(16.08, rel=0.01)
    assert multiplying(512).fits


def test_the_range_holds_the_prediction_and_is_wider_on_a_chip_with_no_timings():
    timed, mine = (
        blocked(jnp.negative, (512, 512), 64, chip)
        for chip in ("v6e", dataclasses.replace(TARGETS["v6e"], name="mine"))
    )
    assert (
        mine.seconds_range[0] < timed.seconds_range[0] < timed.seconds < timed.seconds_range[1] < mine.seconds_range[1]
    )
    assert timed.seconds_range[1] <= 1.5 * timed.seconds_range[0]


@pytest.mark.filterwarnings("ignore", category=CostWarning)
@pytest.mark.parametrize("indexes_rows", [True, False])
def test_an_unknown_loop_widens_the_range_to_all_that_it_could_do(indexes_rows):
    def kernel(trips, x, out):
        @pl.loop(0, trips[0])
        def _(trip):
            out[...] = jax.nn.softmax(x[trip if indexes_rows else 0])

    call = pl.pallas_call(kernel, array(8, 128), in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()])
    low, high = cost_of(call, array(1, dtype=jnp.int32), array(500, 8, 128)).seconds_range
    none, all_rows = (cost_of(call, np.array([trips], np.int32), array(500, 8, 128)) for trips in (0, 500))
    assert (low, high) == pytest.approx(
        (none.seconds_range[0], all_rows.seconds_range[1] if indexes_rows else math.inf), rel=0.2
    )
