"""Neither pipeline writes back the memory around a store while a DMA may be using it."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.framework import CompileError, Pipeline
from workloads import meshes

bf16 = jnp.bfloat16
PIPELINES = "legalize-mosaic", "mosaic-pipeline"
SMEM, HBM = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)


def at_a_run_time_row(buffer, row):
    buffer[pl.ds(row, 2)] = jnp.ones((2, buffer.shape[1]), bf16)


def under_a_mask(buffer, row):
    rows = lax.broadcasted_iota(jnp.int32, buffer.shape, 0)
    pltpu.store(buffer, jnp.ones(buffer.shape, bf16), mask=(rows >= row) & (rows < row + 2))


def beside_a_dma(store, shape, row, waits_first=False):
    """Returns a call, its arguments and its result: ones stored to two rows, and fives copied to the last 32."""

    def kernel(at, hbm, out, done):
        out[...] = jnp.zeros_like(out)
        copy = pltpu.make_async_copy(hbm, out.at[pl.ds(shape[0] - 32, 32)], done)
        copy.start()
        if waits_first:
            copy.wait()
        store(out, at[0])
        if not waits_first:
            copy.wait()

    expected = np.zeros(shape, bf16)
    expected[row : row + 2], expected[-32:] = 1, 5
    fn = pl.pallas_call(kernel, expected, in_specs=[SMEM, HBM], scratch_shapes=[pltpu.SemaphoreType.DMA])
    return fn, (np.array([row], np.int32), expected[-32:]), expected


def legalized(fn, arguments):
    module = smalti.lower(fn, *arguments).kernels[0].module
    Pipeline.parse("legalize-mosaic").run(module)
    return str(module)


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("store", [at_a_run_time_row, under_a_mask])
@pytest.mark.parametrize(("chip", "columns", "row"), [("v6e", 128, 26), ("v4", 128, 30), ("v4", 64, 29)])
def test_a_dma_in_flight_survives(chip, columns, row, store, pipeline):
    fn, arguments, expected = beside_a_dma(store, (64, columns), row)
    options = {"compiled": True} if chip == "v6e" else {"checks": True}
    np.testing.assert_array_equal(
        smalti.interpret(fn, chip, pipeline=pipeline, lowered=False, **options)(*arguments), expected
    )


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("columns", [128, 64])
def test_a_remote_dma_survives(columns, pipeline):
    """It is sent after the store in the kernel's text, but the other device's can arrive at any time."""

    def kernel(x, out, sent, received):
        other, ready = 1 - lax.axis_index("x"), pltpu.get_barrier_semaphore()
        out[...] = jnp.zeros_like(out)
        pl.semaphore_signal(ready, device_id=(other,))
        pl.semaphore_wait(ready)
        under_a_mask(out, 6)
        copy = pltpu.make_async_remote_copy(x, out.at[pl.ds(8, 8)], sent, received, (other,))
        copy.start()
        copy.wait()

    x, expected = np.full((16, columns), 5, bf16), np.zeros((16, columns), bf16)
    expected[6:8], expected[8:] = 1, 5
    options = {
        "scratch_shapes": [pltpu.SemaphoreType.DMA] * 2,
        "compiler_params": pltpu.CompilerParams(collective_id=0),
    }
    fn = meshes.mapped(pl.pallas_call(kernel, expected, **options), meshes.on_cpus(x=2), ["x"], ["x"])
    got = smalti.interpret(fn, "v4", pipeline=pipeline, lowered=False, checks=True)(x)
    np.testing.assert_array_equal(got, np.tile(expected, (2, 1)))


@pytest.mark.parametrize(
    ("columns", "waits_first", "branches"), [(128, False, False), (64, True, False), (64, False, True)]
)
def test_only_a_store_with_no_word_view_and_a_dma_in_flight_branches(columns, waits_first, branches):
    fn, arguments, _ = beside_a_dma(under_a_mask, (64, columns), 26, waits_first)
    assert ("scf.if" in legalized(fn, arguments)) == branches


def test_a_store_that_needs_too_many_branches_is_rejected_at_its_line():
    fn, arguments, _ = beside_a_dma(under_a_mask, (4096, 64), 26)
    line = inspect.getsourcelines(under_a_mask)[1] + 2
    with pytest.raises(CompileError, match=rf"test_stores\.py:{line}:.*the DMA at line \d+ may be using"):
        legalized(fn, arguments)
    assert not any(finding.is_mended for finding in smalti.check(fn, *arguments).errors)


def test_a_store_beside_a_dma_of_a_run_time_width_is_rejected():
    def kernel(at, hbm, out, done):
        copy = pltpu.make_async_copy(hbm.at[pl.ds(0, at[0])], out.at[pl.ds(0, at[0])], done)
        copy.start()
        pltpu.store(out, jnp.ones(out.shape, bf16), mask=lax.iota(jnp.int32, out.size) >= at[0])
        copy.wait()

    x = jax.ShapeDtypeStruct((1024,), bf16)
    fn = pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], scratch_shapes=[pltpu.SemaphoreType.DMA])
    with pytest.raises(CompileError, match=r"would rewrite memory around it.*give the buffer two dimensions"):
        legalized(fn, (np.array([300], np.int32), x))


@pytest.mark.skipif(not hasattr(pl, "pad_ref"), reason="this JAX cannot pad a ref")
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_store_leaves_padding_that_the_kernel_uses(pipeline):
    def kernel(at, x, out, buffer):
        padded = pl.pad_ref(buffer, (16, 128))
        padded[...] = jnp.zeros(padded.shape, bf16)
        buffer[...] = x[...]
        at_a_run_time_row(padded, at[0])
        out[...] = padded[...]

    x = np.full((11, 100), 5, bf16)
    expected = np.pad(x, ((0, 5), (0, 28)))
    expected[3:5] = 1
    fn = pl.pallas_call(kernel, expected, in_specs=[SMEM, pl.BlockSpec()], scratch_shapes=[pltpu.VMEM(x.shape, bf16)])
    got = smalti.interpret(fn, "v6e", pipeline=pipeline, lowered=False, compiled=False)(np.array([3], np.int32), x)
    np.testing.assert_array_equal(got, expected)
