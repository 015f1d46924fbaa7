"""Stalls and overlap in a kernel, and advice whose gain is then found."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cost import CostWarning
from smalti.targets import TARGETS
from smalti_passes.cost_annotate.kernel import grid
from workloads.meshes import abstract, mapped

ANYWHERE = pl.BlockSpec(memory_space=pl.ANY)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def cost_of(fn, *args, target="v6e", **options):
    (kernel,) = smalti.estimate(fn, *args, target=target, **options).kernels
    return kernel


def text_at(place):
    return inspect.getsource(inspect.getmodule(text_at)).splitlines()[place.line - 1] if place.file == __file__ else ""


def fetching(style, trips=64):
    def kernel(x, out, buffers, semaphores):
        def copy(i):
            return pltpu.make_async_copy(x.at[i], buffers.at[i % 2], semaphores.at[i % 2])

        def trip(i):
            if style == "sync_copy":
                pltpu.sync_copy(x.at[i], buffers.at[i % 2])
            elif style == "start, wait":
                copy(i).start()
                copy(i).wait()
            else:
                pl.when(i == 0)(lambda: copy(0).start())
                pl.when(i < trips - 1)(lambda: copy(i + 1).start())
                copy(i).wait()
            out[...] = buffers[i % 2] @ buffers[i % 2]

        trip(pl.program_id(0)) if style == "across steps" else pl.loop(0, trips)(trip)

    scratch = [pltpu.VMEM((2, 1024, 1024), jnp.float32), pltpu.SemaphoreType.DMA((2,))]
    steps = trips if style == "across steps" else 1
    call = pl.pallas_call(kernel, f32(1024, 1024), grid=steps, in_specs=[ANYWHERE], scratch_shapes=scratch)
    return cost_of(call, f32(trips, 1024, 1024))


@pytest.mark.parametrize("trips", [64, 100_000])
@pytest.mark.parametrize("style", ["sync_copy", "start, wait", "prefetch", "across steps"])
def test_a_dma_overlaps_only_where_the_kernel_lets_it(style, trips):
    cost = fetching(style, trips)
    parts = cost.unit_seconds["HBM"], cost.unit_seconds["matrix"]
    in_turn = sum(parts) + trips * TARGETS["v6e"].constants.dma_seconds
    assert 1 <= cost.seconds / (in_turn if style in ("sync_copy", "start, wait") else max(parts)) < 1.1


def test_the_line_that_waits_has_the_stall_and_prefetching_gains_it():
    blocking, ahead = fetching("start, wait"), fetching("prefetch")
    waiting = next(line for line in blocking.lines if ".wait()" in text_at(line))
    copying = blocking.unit_seconds["HBM"] + 64 * TARGETS["v6e"].constants.dma_seconds
    assert waiting.bound == "HBM" and waiting.seconds == pytest.approx(copying, rel=0.02)
    (advice,) = blocking.advice
    assert (advice.kind, advice.line, ahead.advice) == ("prefetch", waiting.line, ())
    assert advice.seconds == pytest.approx(blocking.seconds - ahead.seconds, rel=0.1)
    (timeline,) = blocking.timelines
    stalls = [span for span in timeline.spans if span.name.startswith("wait for a DMA")]
    assert stalls and {span.line for span in stalls} == {waiting.line}
    assert timeline.seconds == pytest.approx(blocking.seconds, rel=0.05)


def test_emit_pipeline_overlaps_as_the_grid_does():
    spec = pl.BlockSpec((512, 512), lambda i: (i, 0))
    options, x = {"grid": (64,), "in_specs": [spec], "out_specs": spec}, f32(64 * 512, 512)

    def body(x, out):
        out[...] = x[...] @ x[...] @ x[...] @ x[...]

    emitted = pl.pallas_call(
        lambda *refs: pltpu.emit_pipeline(body, **options)(*refs), x, in_specs=[ANYWHERE], out_specs=ANYWHERE
    )
    by_hand, by_grid = cost_of(emitted, x), cost_of(pl.pallas_call(body, x, **options), x)
    assert by_hand.seconds == pytest.approx(by_grid.seconds, rel=0.1)
    assert by_hand.seconds < 0.7 * (by_hand.unit_seconds["HBM"] + by_hand.unit_seconds["matrix"])


def test_copies_in_flight_together_wait_out_one_latency():
    def rows(together):
        def kernel(x, out, semaphore):
            copies = [
                pltpu.make_async_copy(x.at[pl.ds(8 * i, 8)], out.at[pl.ds(8 * i, 8)], semaphore) for i in range(100)
            ]
            for copy in copies:
                copy.start()
                together or copy.wait()
            together and pltpu.make_async_copy(x, out, semaphore).wait()

        return cost_of(
            pl.pallas_call(kernel, f32(800, 128), in_specs=[ANYWHERE], scratch_shapes=[pltpu.SemaphoreType.DMA]),
            f32(800, 128),
        )

    assert (
        rows(False).bound == "latency"
        and rows(True).unit_seconds["HBM"] < rows(True).seconds < rows(False).seconds / 10
    )


@pytest.mark.parametrize(("target", "rate"), [("v6e", 9e10), ("7x", 4.5e10)])
def test_a_copy_to_another_chip_takes_its_share_of_a_link(target, rate):
    """Both devices of a 7x send to the next chip, since they lie along y."""

    def kernel(x, out, sent, received):
        copy = pltpu.make_async_remote_copy(x, out, sent, received, device_id={"x": (lax.axis_index("x") + 1) % 4})
        copy.start()
        copy.wait()

    x = f32(4096, 4096)
    call = pl.pallas_call(
        kernel, x, in_specs=[ANYWHERE], out_specs=ANYWHERE, scratch_shapes=[pltpu.SemaphoreType.DMA] * 2
    )
    cost = cost_of(mapped(call, abstract(x=4, y=2)), x, target=target)
    assert (cost.bound, cost.seconds) == ("interconnect", pytest.approx(4 * x.size / rate / 0.95, rel=0.01))
    assert ".wait()" in text_at(cost.lines[0])


def test_latency_in_a_loop_is_on_the_loops_line():
    def kernel(x, w, out):
        out[...] = lax.fori_loop(0, 1000, lambda _, h: jax.nn.softmax(h @ w[...]), x[...])

    cost = cost_of(pl.pallas_call(kernel, f32(8, 128)), f32(8, 128), f32(128, 128))
    assert (
        cost.bound == "latency"
        and "fori_loop" in text_at(cost.lines[0])
        and cost.lines[0].seconds > 0.99 * cost.seconds
    )


def test_a_kernel_without_a_grid_is_never_bound_by_one():
    def counting(table, out):
        out[0] = lax.fori_loop(0, 100_000, lambda at, total: total * 3 + table[at % 128], 0)

    def negating(x, out):
        out[...] = -x[...]

    table, in_smem = jax.ShapeDtypeStruct((128,), jnp.int32), pl.BlockSpec(memory_space=pltpu.SMEM)
    looping = cost_of(pl.pallas_call(counting, table, in_specs=[in_smem], out_specs=in_smem), table)
    tiny = cost_of(pl.pallas_call(negating, f32(8, 128)), f32(8, 128))
    assert (looping.bound, tiny.bound) == ("scalar", "latency")
    assert "fori_loop" in text_at(looping.lines[0])
    assert looping.unit_seconds["grid overhead"] == tiny.unit_seconds["grid overhead"] < tiny.unit_seconds["latency"]


def test_matmuls_that_need_each_other_wait_and_independent_ones_do_not():
    def seconds(chained):
        def kernel(x, w, out):
            for at in range(32):
                out[at] = (out[at - 1] if chained and at else x[at]) @ w[...]

        return cost_of(pl.pallas_call(kernel, f32(32, 8, 128), grid=100), f32(32, 8, 128), f32(128, 128)).seconds

    assert seconds(True) > 5 * seconds(False)


def routed():
    def kernel(table, x, out, sizes, semaphore):
        pltpu.sync_copy(table.at[1], sizes)

        @pl.loop(0, sizes[127])
        def _(expert):
            rows = sizes[expert]
            copy = pltpu.make_async_copy(x.at[pl.ds(0, rows)], out.at[pl.ds(expert, rows)], semaphore)
            copy.start()
            copy.wait()

    scratch = [pltpu.SMEM((128,), jnp.int32), pltpu.SemaphoreType.DMA]
    return pl.pallas_call(
        kernel, f32(1024, 8, 128), in_specs=[ANYWHERE] * 2, out_specs=ANYWHERE, scratch_shapes=scratch
    )


def test_sizes_and_trips_that_a_dma_fetches_come_from_the_example():
    table = np.stack([np.zeros(128), [*[3] * 127, 50]]).astype(np.int32)
    cost = cost_of(routed(), table, f32(1024, 8, 128))
    assert (cost.bytes_accessed, cost.unknowns) == (512 + 2 * 50 * 3 * 4096, ())


def test_without_an_example_they_are_named_and_can_be_given():
    args = jax.ShapeDtypeStruct((2, 128), jnp.int32), f32(1024, 8, 128)
    with pytest.warns(CostWarning, match="the size of a DMA is unknown|unknown trip count"):
        unknowns = {one.kind: one for one in cost_of(routed(), *args).unknowns}
    assert "copy.start()" in text_at(unknowns["size"])
    given = cost_of(routed(), *args, trips={unknowns["size"].key: 3, unknowns["trip count"].key: 50})
    assert (given.bytes_accessed, given.unknowns) == (512 + 2 * 50 * 3 * 4096, ())


def test_a_large_kernel_is_costed_as_a_small_one_is():
    def attention(heads):
        def kernel(q, k, out):
            for head in range(heads):
                scores = jnp.dot(q[head], k[head], preferred_element_type=jnp.float32)
                row, column = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
                out[head] = jnp.exp(jnp.where(row // 4 >= column, scores, -1e30)).sum(1, keepdims=True)

        q, k = (jax.ShapeDtypeStruct((heads, *shape), jnp.bfloat16) for shape in ((512, 128), (128, 512)))
        return cost_of(pl.pallas_call(kernel, f32(heads, 512, 1), grid=64), q, k)

    few, more, many = (attention(heads) for heads in (8, 14, 20))
    assert many.work["vector"] - more.work["vector"] == more.work["vector"] - few.work["vector"]
    assert many.seconds / 20 < few.seconds / 8 and not many.notes


def blocked(op, block, steps=512, dtype=jnp.float32, buffers=None):
    def kernel(x, out):
        out[...] = op(x[...]).astype(dtype)

    x = jax.ShapeDtypeStruct((steps * block[0], block[1]), dtype)
    spec = pl.BlockSpec(block, lambda i: (i, 0), pipeline_mode=buffers and pl.Buffered(buffers))
    return cost_of(pl.pallas_call(kernel, x, grid=(steps,), in_specs=[spec], out_specs=spec), x)


def gains_as_advised(before, kind, change, error=0.15):
    advice = next(one for one in before.advice if one.kind == kind)
    after = change(advice)
    assert advice.file == __file__ and advice.seconds == pytest.approx(before.seconds - after.seconds, rel=error)
    assert kind not in {one.kind for one in after.advice}
    return advice


def test_larger_blocks_gain_what_the_advice_says():
    def enlarged(advice):
        factor = int(advice.message.split()[3])
        return blocked(jax.nn.softmax, (8 * factor, 256), 4096 // factor)

    gains_as_advised(blocked(jax.nn.softmax, (8, 256), 4096), "blocks", enlarged)


def test_a_second_buffer_gains_what_the_advice_says():
    def cube(x):
        return x @ x @ x @ x

    gains_as_advised(blocked(cube, (512, 512), buffers=1), "buffers", lambda _: blocked(cube, (512, 512)))


def test_avoiding_a_relayout_gains_what_the_advice_says():
    def shifted(by):
        def kernel(x, out):
            whole = x[...] * 2
            out[...] = whole[:, :1024] + whole[:, by : 1024 + by]

        return cost_of(pl.pallas_call(kernel, f32(512, 1024), grid=1000), f32(512, 1152))

    advice = gains_as_advised(shifted(3), "relayout", lambda _: shifted(128), 0.25)
    assert "by : 1024 + by" in text_at(advice)


def test_a_matmul_in_bf16_gains_what_the_advice_says():
    def square(precision):
        return lambda x: jnp.dot(x, x, precision=precision) @ x @ x @ x @ x @ x @ x

    advice = gains_as_advised(
        blocked(square("highest"), (512, 512)), "precision", lambda _: blocked(square(None), (512, 512))
    )
    assert "precision=precision" in text_at(advice)


def test_storing_operands_as_bf16_gains_what_the_advice_says():
    def decoding(dtype):
        def kernel(x, w, out):
            out[...] = jnp.dot(x[...], w[...], preferred_element_type=jnp.float32)

        specs = [pl.BlockSpec((16, 2048), lambda i: (0, 0)), pl.BlockSpec((None, 2048, 1024), lambda i: (i, 0, 0))]
        call = pl.pallas_call(
            kernel, f32(16, 65536), grid=64, in_specs=specs, out_specs=pl.BlockSpec((16, 1024), lambda i: (0, i))
        )
        return cost_of(call, jax.ShapeDtypeStruct((16, 2048), dtype), jax.ShapeDtypeStruct((64, 2048, 1024), dtype))

    gains_as_advised(decoding(jnp.float32), "precision", lambda _: decoding(jnp.bfloat16))


def test_narrow_strips_of_f32_take_the_time_that_was_measured():
    def kernel(a, b, out):
        out[...] = jax.nn.relu(a[...] @ b[...])

    x, strips = (
        f32(8192, 8192),
        [pl.BlockSpec((128, 8192), lambda i, j: (i, 0)), pl.BlockSpec((8192, 128), lambda i, j: (0, j))],
    )
    options = {
        "out_specs": pl.BlockSpec((128, 128), lambda i, j: (i, j)),
        "compiler_params": pltpu.CompilerParams(vmem_limit_bytes=32 << 20),
    }
    assert cost_of(
        pl.pallas_call(kernel, x, grid=(64, 64), in_specs=strips, **options), x, x, target="v5e"
    ).seconds == pytest.approx(35e-3, rel=0.15)


def test_steps_that_repeat_are_not_visited_and_nothing_is_lost(monkeypatch):
    def kernel(x, y, out):
        pl.when(pl.program_id(2) == 0)(lambda: out.__setitem__(..., jnp.zeros_like(out)))
        out[...] += x[...] @ y[...]

    def matmul(m):
        specs = [
            pl.BlockSpec((128, 128), index)
            for index in (lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j))
        ]
        call = pl.pallas_call(kernel, f32(m, 900), grid=(-(-m // 128), 8, 9), in_specs=specs[:2], out_specs=specs[2])
        return cost_of(call, f32(m, 1152), f32(1152, 900))

    vast, few = matmul(128 * 10**7), matmul(1000)
    assert (vast.matmul_flops, vast.notes) == (2 * 128**3 * 72 * 10**7, ())
    monkeypatch.setattr(grid.Grid, "_repeats", lambda *_: False)
    visited = matmul(1000)
    assert (few.bytes_accessed, few.work, few.seconds) == (
        visited.bytes_accessed,
        visited.work,
        pytest.approx(visited.seconds, rel=0.01),
    )
