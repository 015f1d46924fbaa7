"""The time model's bounds and floors, and the parts of a kernel's VMEM."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cost import CostWarning
from smalti.targets import TARGETS

MIB = 1 << 20


def cost_of(op, block, steps=512, dtype=jnp.float32, target="v5e", buffers=None, scratch=(), **params):
    """Of `op` on each block of rows."""

    def kernel(x, out, *_):
        out[...] = op(x[...]).astype(dtype)

    x = jax.ShapeDtypeStruct((steps * block[0], block[1]), dtype)
    spec = pl.BlockSpec(block, lambda i: (i, 0), pipeline_mode=buffers and pl.Buffered(buffers))
    options = {"scratch_shapes": scratch, "compiler_params": pltpu.CompilerParams(**params)}
    call = pl.pallas_call(kernel, x, grid=(steps,), in_specs=[spec], out_specs=spec, **options)
    return smalti.estimate(call, x, target=target).kernels[0]


def repeated(op, times):
    return lambda x: x if not times else repeated(op, times - 1)(op(x))


def power(x):
    return repeated(lambda y: jnp.dot(y, x, preferred_element_type=jnp.float32).astype(x.dtype), 8)(x)


@pytest.mark.parametrize(
    ("bound", "op", "block"),
    [
        ("HBM", jnp.negative, (256, 512)),
        ("grid overhead", jnp.negative, (8, 128)),
        ("vector", repeated(lambda x: x * x + x, 40), (128, 512)),
        ("transcendental", repeated(jnp.tanh, 30), (128, 512)),
        ("cross-lane", repeated(lambda x: x + pltpu.roll(x, 1, 1), 12), (512, 128)),
        ("matrix", power, (512, 512)),
    ],
)
def test_the_bound_is_named(bound, op, block):
    cost = cost_of(op, block)
    assert cost.bound == bound
    assert max(cost.unit_seconds.values()) <= cost.seconds <= sum(cost.unit_seconds.values()) * 1.001


@pytest.mark.parametrize("chip", TARGETS.values(), ids=TARGETS)
def test_no_kernel_beats_the_roofline_and_a_good_one_comes_close(chip):
    options = {"target": chip.name, "dimension_semantics": ("parallel",), "dtype": jnp.bfloat16}
    matmul, stream = cost_of(power, (512, 512), **options), cost_of(jnp.negative, (512, 2048), **options)
    assert 1 <= matmul.seconds / (matmul.matmul_flops / chip.bf16_flops_per_second) < 4
    assert 1 <= stream.seconds / (stream.bytes_accessed / chip.hbm_bytes_per_second) < 3


def test_copies_hide_behind_arithmetic_only_with_two_buffers():
    both, single = (cost_of(repeated(jnp.tanh, 20), (128, 512), buffers=count) for count in (2, 1))
    assert both.seconds < both.unit_seconds["transcendental"] + both.unit_seconds["HBM"] <= single.seconds
    assert [buffer.copies for buffer in single.vmem] == [1, 1]


def test_pushing_weights_hides_behind_streaming_rows():
    def seconds(**work):
        given = ", ".join(f"{unit} = {count} : i64" for unit, count in work.items())
        op = f"%1 = arith.negf %0 {{smalti.given_cost = {{work = {{{given}}}}}}} : vector<8x128xf32>"
        vector = "memref<8x128xf32>, vector<8x128xf32>"
        body = f"%0 = vector.load %x[%c, %c] : {vector} {op} vector.store %1, %x[%c, %c] : {vector}"
        return smalti.estimate(
            f"func.func @k(%x: memref<8x128xf32>) {{ %c = arith.constant 0 : index {body} return }}"
        ).seconds

    assert seconds(matrix=9000, weights=8000) == pytest.approx(seconds(matrix=9000), rel=0.01)
    assert seconds(matrix=9000, vector=64000) > 1.1 * seconds(matrix=9000)


def test_two_cores_share_a_parallel_axis():
    one, two = (
        cost_of(power, (256, 256), target="v5p", dimension_semantics=(kind,)) for kind in ("arbitrary", "parallel")
    )
    assert two.seconds == pytest.approx(one.seconds / 2, rel=0.02)
    assert two.matmul_flops == one.matmul_flops


def test_vmem_counts_padding_both_buffers_and_scratch():
    scratch = [pltpu.VMEM((3, 20, 130), jnp.bfloat16), pltpu.SMEM((64,), jnp.int32), pltpu.SemaphoreType.DMA]
    cost = cost_of(jnp.negative, (16, 200), scratch=scratch)
    block = 2 * 16 * 256 * 4
    parts = [("input", block), ("output", block), ("scratch", 3 * 24 * 256 * 2)]
    assert [(buffer.kind, buffer.bytes) for buffer in cost.vmem] == parts


def test_scopes_that_follow_one_another_share_vmem():
    def through(rows, x, inside=jnp.negative):
        def body(ref):
            ref[:8] = inside(x)
            return ref[:8]

        return pl.run_scoped(body, pltpu.VMEM((rows, 128), jnp.float32))

    cost = cost_of(lambda x: through(16, through(64, x), lambda y: through(56, y)), (8, 128))
    assert [buffer.shape[0] for buffer in cost.vmem if buffer.kind == "scratch"] == [16, 56]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the op is new in JAX 0.12")
def test_a_union_takes_as_much_as_its_largest_group():
    types = ", ".join(f"memref<{rows}x128xf32, #tpu.memory_space<vmem>>" for rows in (64, 40, 32))
    union = f'%0:3 = "tpu.alloca_union"() <{{group_sizes = array<i32: 1, 2>}}> : () -> ({types})'
    (cost,) = smalti.estimate(f"func.func @k(%x: memref<8x128xf32>) {{ {union} return }}").kernels
    assert [buffer.shape[0] for buffer in cost.vmem if buffer.kind == "scratch"] == [40, 32]


def test_an_unrolled_loop_waits_less_for_its_reductions():
    def loop(unroll):
        return lambda x: jax.lax.fori_loop(0, 64, lambda i, y: y + (x * i).sum(1, keepdims=True), x, unroll=unroll)

    assert cost_of(loop(8), (8, 128)).seconds < cost_of(loop(1), (8, 128)).seconds / 3


def test_a_value_that_outlives_a_reduction_is_spilled():
    def spills(op):
        return sum(buffer.bytes for buffer in cost_of(op, (256, 1024)).vmem if buffer.kind == "spill")

    assert spills(lambda x: jnp.exp(x) * 2 + 1) == 0
    assert spills(jax.nn.softmax) == pytest.approx(256 * 1024 * 4, rel=0.15)


def test_the_warning_comes_before_the_limit_and_follows_the_kernels_own():
    with pytest.warns(CostWarning, match=r"32\.0 MiB of VMEM, over its limit of 16\.0 MiB on v5e.*input 0"):
        assert not cost_of(jnp.negative, (2048, 1024)).fits
    with pytest.warns(CostWarning, match="close to its limit"):
        assert cost_of(jnp.negative, (960, 1024)).fits
    with warnings.catch_warnings():
        warnings.simplefilter("error", CostWarning)
        assert cost_of(jnp.negative, (2048, 1024), vmem_limit_bytes=64 * MIB).fits


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Pallas takes this precision from JAX 0.12 on")
def test_high_precision_takes_three_passes():
    def passes(precision):
        def kernel(x_ref, out_ref):
            out_ref[...] = jnp.dot(x_ref[...], x_ref[...], precision=precision)

        x = jax.ShapeDtypeStruct((512, 512), jnp.float32)
        return smalti.estimate(pl.pallas_call(kernel, x), x).work["matrix"]

    assert passes("high") == 3 * passes("default") == passes("highest") / 2
