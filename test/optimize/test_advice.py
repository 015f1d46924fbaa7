"""Makes the change that each kind of advice suggests, in the source, and compares the gain with the advice's.

test/kernel_cost/test_schedule.py and test/cost/test_schedules.py do that for the other kinds.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from workloads.meshes import abstract, array

ANYWHERE = pl.BlockSpec(memory_space=pl.ANY)


def cost_of(fn, *args):
    return smalti.estimate(fn, *args, target="v6e").kernels[0]


def advised(cost, kind, words=""):
    return next(advice for advice in cost.advice if advice.kind == kind and words in advice.message)


def assert_gains(advice, before, after):
    assert advice.file == __file__ and advice.seconds == pytest.approx(before.seconds - after.seconds, rel=0.25)


def strips(rows, depth, columns, swapped=False):
    def kernel(x, w, out):
        out[...] = jnp.dot(x[...], w[...], preferred_element_type=jnp.float32).astype(out.dtype)

    def spec(block, index):
        return pl.BlockSpec(block, (lambda j, i: index(i, j)) if swapped else index)

    call = pl.pallas_call(
        kernel,
        array((16384, 32768)),
        grid=(16384 // rows, 32768 // columns)[:: -1 if swapped else 1],
        in_specs=[spec((rows, depth), lambda i, j: (i, 0)), spec((depth, columns), lambda i, j: (0, j))],
        out_specs=spec((rows, columns), lambda i, j: (i, j)),
    )
    return cost_of(call, array((16384, depth)), array((depth, 32768)))


def test_another_order_fetches_an_operand_less_often():
    before = strips(256, 4096, 1024)
    advice = advised(before, "refetch", "Input 1 is fetched 64 times. Reorder the grid")
    assert_gains(advice, before, strips(256, 4096, 1024, swapped=True))


def test_larger_blocks_fetch_an_operand_less_often():
    before = strips(256, 4096, 256)
    advice = advised(before, "refetch", "Make the blocks")
    rows, columns = map(int, re.search(r"output 0 to \((\d+), (\d+)\)", advice.message).groups())
    assert_gains(advice, before, strips(rows, 4096, columns))


def chunks(rows=512, unroll=1, is_chained=False):
    def kernel(x, out, state):
        def chunk(number):
            part = pl.ds(pl.multiple_of(number * 64, 64), 64)
            y = x[part]
            for _ in range(8):
                y = jnp.dot(y, state[...], preferred_element_type=jnp.float32).astype(y.dtype)
            out[part] = y
            if is_chained:
                state[:64] = y

        @pl.loop(0, rows // 64 // unroll)
        def _(trip):
            for inner in range(unroll):
                chunk(trip * unroll + inner)

    x, block = array((1 << 20, 128)), pl.BlockSpec((rows, 128), lambda i: (i, 0))
    options = {"in_specs": [block], "out_specs": block, "scratch_shapes": [pltpu.VMEM((128, 128), x.dtype)]}
    return cost_of(pl.pallas_call(kernel, x, grid=x.shape[0] // rows, **options), x)


def test_independent_iterations_can_be_interleaved():
    before = chunks()
    advice = advised(before, "interleave")
    assert_gains(advice, before, chunks(unroll=int(re.search(r"unroll=(\d+)", advice.message)[1])))


def test_stalls_in_a_loop_of_dependent_iterations_are_not_blamed_on_the_blocks():
    before = chunks(is_chained=True)
    assert before.bound == "latency" and sum(advice.seconds for advice in before.advice) < 0.2 * before.seconds
    small = chunks(64, is_chained=True)
    advice = advised(small, "blocks")
    assert_gains(advice, small, chunks(64 * int(re.search(r"(\d+) times", advice.message)[1]), is_chained=True))


def test_the_default_precision_keeps_the_latency_of_a_chain():
    def inverse(precision):
        def kernel(x, out):
            @pl.loop(0, 8)
            def _(number):
                a = total = x[number]
                for _ in range(5):
                    a = jnp.dot(a, a, precision=precision)
                    total = total + jnp.dot(total, a, precision=precision)
                out[number] = total

        x, block = array((16384, 64, 64), dtype=jnp.float32), pl.BlockSpec((8, 64, 64), lambda i: (i, 0, 0))
        return cost_of(pl.pallas_call(kernel, x, grid=2048, in_specs=[block], out_specs=block), x)

    before = inverse("highest")
    assert_gains(advised(before, "precision", "So could those on line"), before, inverse(None))


def test_advice_that_no_copy_can_follow_has_no_figure():
    def kernel(_, x, out):
        out[...] = x[...]

    specs = [pl.BlockSpec((8, 128), index) for index in (lambda i, rows: (rows[i], 0), lambda i, _: (i, 0))]
    x = array((8 * 4096, 128), dtype=jnp.float32)
    call = pl.pallas_call(kernel, x, grid_spec=pltpu.PrefetchScalarGridSpec(1, (4096,), specs[:1], specs[1]))
    estimate = smalti.estimate(call, np.arange(4096, dtype=np.int32), x, target="v6e")
    assert advised(estimate.kernels[0], "blocks").seconds == 0
    assert "Try larger blocks" in str(estimate) and "Predicted gain" not in str(estimate)


@pytest.mark.parametrize("gathers", [False, True])
def test_a_collective_matmul_is_not_advised_where_the_permutes_take_longer(gathers):
    def plain(x, w):
        return lax.all_gather(x, "y", axis=1, tiled=True) @ w if gathers else lax.psum(x @ w, "y")

    mesh, weights = abstract(y=16), (None, "y") if gathers else ("y",)
    fn = jax.shard_map(
        plain, mesh=mesh, in_specs=(jax.P(None, "y"), jax.P(*weights)), out_specs=jax.P(), check_vma=False
    )
    estimate = smalti.estimate(fn, array((8, 28672), mesh, None, "y"), array((28672, 8192), mesh, *weights))
    assert estimate.unit_seconds["interconnect"] > 0.05 * estimate.seconds
    assert "overlap" not in [advice.kind for advice in estimate.advice]
