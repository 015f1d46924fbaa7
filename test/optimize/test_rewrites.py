"""Each rewrite keeps a kernel's bits, and leaves alone a kernel whose bits it would change."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.framework import Pipeline
from smalti.mosaic.call_site import for_call
from smalti.mosaic.custom_call import copy_module
from workloads.grids import Original, forced_pipelines
from workloads.grids.drawing import MAPS, OPS, Call, draw

BLOCK = 8, 128
TILES = pl.BlockSpec(BLOCK, lambda i, j: (i, j))
ANYWHERE = pl.BlockSpec(memory_space=pl.ANY)
VMEM = pltpu.VMEM(BLOCK, jnp.float32)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_call_keeps_its_bits(seed):
    original = Original(call := draw(seed))
    assert sum(original.check(pipeline) for pipeline in ("optimize-mosaic", *forced_pipelines(call, seed)))


@pytest.mark.slow
def test_sweep(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[1]))
    subprocess.run([sys.executable, "-m", "workloads.grids", "0:2000", "--mosaic", "--forced"], check=True)


def test_seeds_repeat_and_reach_every_feature():
    drawn = [draw(seed).features for seed in range(400)]
    assert draw(7).features == drawn[7]
    assert set().union(*drawn) >= {*OPS, *MAPS, "edges", "alias", "accumulator", "squeezed", "carry", "dma", "revisit"}


def called(kernel, in_specs=(TILES,), out_specs=TILES, grid=(4, 2), shape=(32, 256), **options):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    fn = pl.pallas_call(
        kernel, jax.ShapeDtypeStruct(shape, x.dtype), grid=grid, in_specs=in_specs, out_specs=out_specs, **options
    )
    original = Original(Call(fn, [x], grid, x.dtype, "v6e", frozenset(["revisit"])))
    return original


def remark_of(original, pipeline):
    module = copy_module(original.kernel.module)
    (remark,) = for_call(Pipeline.parse(pipeline), original.site).run(module)
    assert str(module) == str(original.kernel.module) and remark.source.file == __file__
    return remark.message


def ops_after(original, pipeline):
    assert original.results is not None and original.check(pipeline)
    module = copy_module(original.kernel.module)
    for_call(Pipeline.parse(pipeline), original.site).run(module)
    return str(module)


def double(x, out):
    out[...] = x[...] * 2.1


def running_sum(first):
    def kernel(x, out, total):
        pl.when(first(pl.program_id(0), pl.program_id(1)))(lambda: total.__setitem__(..., jnp.zeros(BLOCK)))
        out[...] = total[...] = total[...] + x[...]

    return called(kernel, scratch_shapes=[VMEM])


def test_the_check_sees_a_changed_bit():
    original = called(double)
    original.results = [bytes([original.results[0][0] ^ 1]) + original.results[0][1:]]
    with pytest.raises(AssertionError, match="bits differ"):
        original.check("coarsen-grid")


def test_scratch_that_is_carried_along_a_later_axis_gets_a_copy_for_each_step():
    by_row = running_sum(lambda i, j: j == 0)
    assert "memref<2x8x128xf32" in ops_after(by_row, "coarsen-grid{factors=2,1 widen=false}")
    assert "scf.for" not in ops_after(by_row, "coarsen-grid{factors=2,1}")
    assert "scratch 0 may carry values along axis 1" in remark_of(by_row, "reorder-grid")


def test_scratch_that_is_carried_along_all_axes_keeps_the_order_of_the_steps():
    overall = running_sum(lambda i, j: i + j == 0)
    assert "scratch 0 may carry values along axis 0" in remark_of(overall, "coarsen-grid{factors=2,1}")
    assert ops_after(overall, "coarsen-grid{factors=2,2}").count("scf.for") == 2


@pytest.mark.parametrize("widen", ["true", "false"])
def test_a_factor_need_not_divide_an_axis_that_ends_with_its_array(widen):
    def numbered(x, out):
        out[...] = x[...] + (pl.program_id(0) * pl.num_programs(0)).astype(jnp.float32)

    pipeline = f"coarsen-grid{{factors=3,1 widen={widen}}}"
    assert ("scf.for" in ops_after(called(numbered, shape=(29, 200)), pipeline)) == (widen == "false")
    assert "3 does not divide axis 0" in remark_of(called(numbered, shape=(40, 256)), pipeline)


@pytest.mark.parametrize("row", [lambda i: 3 - i, lambda i: i // 2, lambda i: i // 4])
def test_an_index_map_may_descend_or_repeat(row):
    ops_after(called(double, [pl.BlockSpec(BLOCK, lambda i, j: (row(i), j))]), "coarsen-grid{factors=4,1}")


def test_blocks_that_are_not_aligned_are_left_alone():
    shifted = called(double, [pl.BlockSpec(BLOCK, lambda i, j: (lax.min(i + 1, 3), j))])
    assert "adjacent, aligned blocks of input 0" in remark_of(shifted, "coarsen-grid{factors=2,1}")


def test_an_alias_is_safe_only_with_the_blocks_of_its_output():
    ops_after(called(double, input_output_aliases={0: 0}), "coarsen-grid{factors=2,2}")
    behind = called(double, [pl.BlockSpec(BLOCK, lambda i, j: (3 - i, j))], input_output_aliases={0: 0})
    for pipeline in "coarsen-grid", "reorder-grid":
        assert "input 0 is aliased to output 0" in remark_of(behind, pipeline)


def test_steps_that_overwrite_one_block_keep_their_order():
    last_wins = called(double, out_specs=pl.BlockSpec(BLOCK, lambda i, j: (lax.rem(i + j, 4), 0)))
    assert "may share a block of output 0" in remark_of(last_wins, "reorder-grid")


def test_random_bits_keep_their_order():
    def noise(x, out):
        pl.when(pl.program_id(0) + pl.program_id(1) == 0)(lambda: pltpu.prng_seed(1))
        out[...] = x[...] + pltpu.prng_random_bits(BLOCK).astype(jnp.float32)

    assert "must keep its order" in remark_of(called(noise), "coarsen-grid{factors=2,1}")
    assert "scf.for" in ops_after(called(noise), "coarsen-grid")


def test_only_the_dimension_that_an_op_does_not_mix_is_widened():
    def rows(x, out):
        out[...] = jax.nn.softmax(x[...])

    assert "scf.for" not in ops_after(called(rows), "coarsen-grid{factors=4,1}")
    assert ops_after(called(rows), "coarsen-grid{factors=4,2}").count("scf.for") == 1


def fetching(body, grid=()):
    def kernel(x, out, landing):
        def step(i):
            pltpu.sync_copy(x.at[i], landing)
            out[i] = body(landing, x, i)

        step(pl.program_id(0)) if grid else pl.loop(0, 5)(step)

    whole = pl.BlockSpec(memory_space=pltpu.VMEM)
    return called(kernel, [ANYWHERE], whole, grid, (5, *BLOCK), scratch_shapes=[VMEM])


@pytest.mark.parametrize("grid", [(), (5,)])
def test_a_dma_starts_one_iteration_or_one_step_ahead(grid):
    text = ops_after(fetching(lambda landing, *_: landing[...] * 2.1, grid), "prefetch-dmas")
    assert text.count("tpu.enqueue_dma") == 2 and "memref<2x8x128xf32" in text


def test_a_dma_does_not_start_ahead_of_a_write_to_its_source():
    def passing_on(landing, x, i):
        pltpu.sync_copy(landing, x.at[lax.rem(i + 1, 5)])
        return landing[...]

    assert "may change the DMA's source" in remark_of(fetching(passing_on), "prefetch-dmas")


@pytest.mark.parametrize("factor", [2, 3])
def test_an_unrolled_loop_keeps_its_remaining_iterations_and_its_carry(factor):
    def kernel(x, out):
        once = lax.fori_loop(1, 7, lambda i, y: y * 0.9 + i.astype(y.dtype), x[...])
        out[...] = lax.fori_loop(1, 2 * pl.program_id(0), lambda i, y: y * 1.1 + i.astype(y.dtype), once)

    original = called(kernel)
    unrolled = ops_after(original, f"unroll-loops{{factor={factor}}}")
    assert unrolled.count("arith.sitofp") >= factor + str(original.kernel.module).count("arith.sitofp")
