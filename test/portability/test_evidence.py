"""What today's compiler is known to accept gets no finding and is not rewritten. What lies just beside it does."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.framework import Pipeline
from smalti_passes.portable.evidence import FACTS
from workloads.portability import facts_in
from workloads.rejected import HBM, SMEM, S

f32, bf16, i32, i16, i8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.int16, jnp.int8
IS_NEWEST = jax.__version_info__ >= (0, 12, 2)


def on_values(function, *args):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return pl.pallas_call(kernel, jax.eval_shape(function, *args)), *args


def reshape(old, new, dtype=f32):
    return on_values(lambda x: x.reshape(new), S(old, dtype))


def roll(shape, dtype, axis, **stride):
    return on_values(lambda x: pltpu.roll(x, 3, axis, **stride), S(shape, dtype))


def dot(left, right, contracted, batch=((), ()), out=f32, **options):
    return on_values(
        lambda a, b: lax.dot_general(a, b, (contracted, batch), preferred_element_type=out, **options), left, right
    )


def matmul(left, right, out=f32):
    return dot(S((128, 256), left), S((256, 256), right), ((1,), (0,)), out=out)


def gather(rows, axis):
    def take(x, indices):
        numbers = lax.GatherDimensionNumbers((), (axis,), (axis,), (1 - axis,), (1 - axis,))
        return lax.gather(x, indices[..., None], numbers, (1, 1), mode="promise_in_bounds")

    return on_values(take, S((rows, 128), i16), S((rows, 128), i16))


def repeated_row():
    def kernel(row, out):
        out[...] = row[pl.ds(0, 64, 0), :]

    return pl.pallas_call(kernel, S((64, 512), f32)), S((1, 512), f32)


def at_offset(offset, is_dma):
    def kernel(table, x, out):
        rows = x.at[pl.ds(offset(table[0]), 16)]
        pltpu.sync_copy(rows, out) if is_dma else out.set(x[pl.ds(offset(table[0]), 16), :])

    specs = [SMEM, HBM if is_dma else pl.BlockSpec()]
    return pl.pallas_call(kernel, S((16, 256), f32), in_specs=specs), S((1,), i32), S((64, 256), f32)


def through_fifo():
    def kernel(a, b, out):
        pltpu.matmul_push_rhs(b[...], staging_register=0, mxu_index=0)
        pltpu.matmul_lhs_fifo(a[...], mxu_index=0, load_staged_rhs=0)
        out[...] = pltpu.matmul_pop_fifo(shape=(128, 256), dtype=f32, mxu_index=0)

    return pl.pallas_call(kernel, S((128, 256), f32)), S((128, 256), bf16), S((256, 256), bf16)


def through_accumulator():
    def kernel(a, b, out):
        def body(total):
            pltpu.matmul_push_rhs(b[...], staging_register=0, mxu_index=0)
            pltpu.matmul_acc_lhs(total, a[...], load_staged_rhs=0)
            out[...] = pltpu.matmul_pop(total)

        pl.run_scoped(body, pltpu.ACC(0)((128, 256), f32))

    return pl.pallas_call(kernel, S((128, 256), f32)), S((128, 256), bf16), S((256, 256), bf16)


def flat_scratch():
    def kernel(x, out):
        def body(slots):
            slots[pl.ds(128 * pl.program_id(0), 128)] = x[...]
            out[...] = slots[:128]

        pl.run_scoped(body, pltpu.VMEM((512,), f32))

    return pl.pallas_call(kernel, S((128,), f32), grid=4), S((128,), f32)


def reshaped_slot():
    def kernel(x, out):
        out[...] = x.bitcast(i32).at[1, :6].reshape(6, 256)[...]

    return pl.pallas_call(kernel, S((6, 256), i32)), S((2, 8, 4, 256), i8)


def scaled(factor, x, out):
    out[...] = x[...] * factor[...]


def in_blocks(size, block):
    spec = pl.BlockSpec((block,), lambda i: (i,))
    fn = pl.pallas_call(
        lambda x, out: out.set(x[...]), S((size,), f32), grid=size // block, in_specs=[spec], out_specs=spec
    )
    return fn, S((size,), f32)


# By name: the oldest chip that accepts it, an older one on which it is a risk, and what makes the kernel.
ACCEPTED = {
    "silu": ("v4", None, lambda: on_values(jax.nn.silu, S((8, 128), f32))),
    "float to uint8": ("v4", None, lambda: on_values(lambda x: x.astype(jnp.uint8), S((32, 128), f32))),
    "scales": ("v6e", "v5e", lambda: on_values(
        lambda x: pltpu.bitcast(x, jnp.float8_e8m0fnu).astype(bf16), S((32, 128), jnp.uint8))),
    "select of rank 1": ("v5e", None, lambda: on_values(
        lambda m, x: jnp.where(m, x, jnp.zeros_like(x)), S((1024,), i32), S((1024,), i8))),
    "iota of bytes": ("v4", None, lambda: on_values(lambda: lax.broadcasted_iota(i8, (8, 4), 1))),
    "fold": ("v4", None, lambda: reshape((3, 2, 200), (3, 400), bf16)),
    "flatten": ("v4", None, lambda: reshape((5, 200), (1000,))),
    "unfold bytes": ("v4", None, lambda: reshape((2560,), (5, 512), i8)),
    "unfold": ("v5e", "v4", lambda: reshape((128, 1024), (128, 32, 32))),
    "a column": ("v6e", "v5e", lambda: reshape((200,), (200, 1), bf16)),
    "columns": ("v6e", "v5e", lambda: reshape((4,), (4, 1, 1, 1))),
    "columns of bf16": ("v6e", "v5e", lambda: reshape((2, 4, 128), (8, 128, 1), bf16)),
    "swapped sizes": ("v5e", "v4", lambda: reshape((9, 63), (63, 9))),
    "narrow roll": ("v4", None, lambda: roll((20, 200), i8, 0)),
    "roll by planes": ("v4", None, lambda: roll((2, 128, 128), bf16, 2, stride=1, stride_axis=0)),
    "roll by rows": ("v6e", "v5e", lambda: roll((64, 256), i8, 1, stride=1, stride_axis=0)),
    "concatenation": ("v5e", "v4", lambda: on_values(lambda *x: jnp.concatenate(x), S((200,), i8), S((300,), i8))),
    "broadcast": ("v4", None, lambda: on_values(lambda x: lax.broadcast_in_dim(x, (2,), (0,)), S((1,), i16))),
    "norm of each matrix": ("v6e", "v5e", lambda: on_values(
        lambda x: x * x.sum((1, 2), keepdims=True), S((4, 4, 128), f32))),
    "gather of lanes": ("v6e", "v5e", lambda: gather(8, 1)),
    "scalar sum": ("v4", None, lambda: on_values(lambda x: jnp.full((8, 128), x.sum()), S((16, 256), f32))),
    "an inner batch axis": ("v4", None, lambda: dot(*[S((8, 4, 128), f32)] * 2, ((2,), (2,)), ((1,), (1,)))),
    "stack by vectors": ("v5e", "v4", lambda: dot(S((2, 8, 128), f32), S((2, 128), f32), ((2,), (1,)), ((0,), (0,)))),
    "int8 weights": ("v4", None, lambda: matmul(bf16, i8)),
    "fp4 weights": ("7x", "v6e", lambda: matmul(jnp.float8_e4m3fn, jnp.float4_e2m1fn)),
    "stride 0": ("v6e", "v5e", repeated_row),
    "DMA at a chosen tile": ("v4", None, lambda: at_offset(lambda i: jnp.where(i > 0, 8 * i, 0), is_dma=True)),
    "load at a clamped tile": ("v4", None, lambda: at_offset(lambda i: jnp.minimum(8 * i, 48), is_dma=False)),
    "lanes of flat scratch": ("v5e", "v4", flat_scratch),
    "a reshaped part of a slot": ("v4", None, reshaped_slot),
    "scalar operand": ("v4", None, lambda: (
        pl.pallas_call(scaled, S((8, 128), f32), in_specs=[SMEM, pl.BlockSpec()]), S((), f32), S((8, 128), f32))),
    "short block of rank 1": ("v4", None, lambda: in_blocks(4096, 512)),
}  # fmt: skip
if IS_NEWEST:  # Older releases of Pallas lack these.
    ACCEPTED |= {
        "argmax of bf16": ("v6e", "v5e", lambda: on_values(lambda x: jnp.argmax(x, 0), S((32, 512), bf16))),
        "two batch axes": ("v4", None, lambda: dot(*[S((2, 2, 128, 128), f32)] * 2, ((3,), (2,)), ((0, 1), (0, 1)))),
        "gather of rows": (
            "v6e",
            "v5e",
            lambda: on_values(
                lambda *x: jnp.take_along_axis(*x, 0, mode="promise_in_bounds"), S((16, 128), i16), S((16, 128), i16)
            ),
        ),
        "MXU by its FIFO": ("v5e", "7x", through_fifo),
        "MXU by its accumulator": ("7x", None, through_accumulator),
    }


@pytest.mark.parametrize("name", ACCEPTED)
def test_what_a_current_test_compiles_is_ok_and_left_alone(name):
    since, other, make = ACCEPTED[name]
    fn, *args = make()
    assert not (verdict := smalti.check(fn, *args, target=since)).errors + verdict.risks
    module = smalti.lower(fn, *args, target=since).kernels[0].module
    before = str(module)
    assert not Pipeline.parse("legalize-mosaic").for_target(since).run(module)
    assert str(module) == before
    if other:
        verdict = smalti.check(fn, *args, target=other)
        assert verdict.risks and not verdict.errors


@pytest.mark.skipif(not IS_NEWEST, reason="older releases of Pallas do not emit all these forms")
def test_each_fact_has_a_case():
    used = set()
    for chip, _, make in ACCEPTED.values():
        used |= set(map(FACTS.index, facts_in(smalti.lower(*make(), target=chip).kernels[0].module, chip)))
    assert [FACTS[at].source for at in range(len(FACTS)) if at not in used] == []


def pipelined(width):
    def kernel(x, out):
        rows = pl.BlockSpec((128, width), lambda i: (i, 0))
        pltpu.emit_pipeline(lambda a, b: b.set(a[...]), grid=(8,), in_specs=[rows], out_specs=[rows])(x, out)

    x = S((1024, width), f32)
    return pl.pallas_call(kernel, x, in_specs=[HBM], out_specs=HBM), x


def with_regular_semaphore(part, shape):
    def kernel(x, out, semaphore):
        pltpu.async_copy(x.at[part], out, semaphore)
        pl.semaphore_wait(semaphore)

    out = S(np.zeros(shape)[part].shape, f32)
    return pl.pallas_call(kernel, out, in_specs=[HBM], scratch_shapes=[pltpu.SemaphoreType.REGULAR]), S(shape, f32)


def rounded(dtype):
    return on_values(
        lambda x, bits: pltpu.stochastic_round(x, bits, target_dtype=dtype), S((32, 128), f32), S((32, 128), jnp.uint32)
    )


# By name: the chip, the severity and kind of the finding, and what makes the kernel.
FLAGGED = {
    "a reshape that regroups both axes": ("v6e", "risk", "reshape", lambda: reshape((10, 36), (36, 10))),
    "a roll past the lanes": ("v6e", "risk", "roll", lambda: roll((8, 128), f32, 1, stride=40, stride_axis=0)),
    "a load at an unproved offset": ("v6e", "risk", "offset", lambda: at_offset(lambda i: 4 * i, is_dma=False)),
    "a DMA at an unproved offset": ("v6e", "risk", "dma-offset", lambda: at_offset(lambda i: i - 8, is_dma=True)),
    "int8 into f32": ("v6e", "risk", "matmul-types", lambda: matmul(i8, i8)),
    "int8 on a v4": ("v4", "error", "product-type", lambda: matmul(i8, i8, i32)),
    "a rare float": ("7x", "risk", "rare-type",
                     lambda: on_values(lambda x: x.astype(f32), S((32, 128), jnp.float8_e3m4))),
    "rounding on a v4": ("v4", "error", "stochastic", lambda: rounded(bf16)),
    "blocks of narrow rows": ("7x", "risk", "dma-width", lambda: pipelined(64)),
    "blocks of a column": ("7x", "risk", "dma-width", lambda: pipelined(1)),
    "an unrolled DMA": ("v6e", "error", "dma-semaphore",
                        lambda: with_regular_semaphore(np.s_[:2, :2, :2, :2, :2], (2, 3, 3, 3, 3, 128))),
}  # fmt: skip
if IS_NEWEST:
    FLAGGED["rounding to int4"] = "7x", "risk", "stochastic-type", lambda: rounded(jnp.int4)


@pytest.mark.parametrize("name", FLAGGED)
def test_what_has_no_evidence_is_flagged(name):
    chip, severity, kind, make = FLAGGED[name]
    verdict = smalti.check(*make(), target=chip)
    assert {(one.severity, one.kind) for one in verdict.errors + verdict.risks} == {(severity, kind)}


def test_their_twins_are_ok():
    assert smalti.check(*pipelined(128), target="7x").ok
    assert smalti.check(*with_regular_semaphore(np.s_[:1], (2, 8, 128)), target="v6e").ok


def test_a_high_precision_on_bf16_is_an_error_that_the_rewrite_fixes():
    fn, *args = dot(S((64, 256), f32), S((256, 128), f32), ((1,), (0,)), precision="highest")
    text = str(smalti.lower(fn, *args).kernels[0].module)
    assert smalti.check(text).ok
    (error,) = smalti.check(text.replace("64x256xf32", "64x256xbf16").replace("256x128xf32", "256x128xbf16")).errors
    assert (error.kind, error.is_mended) == ("precision", True)


@pytest.mark.skipif(not IS_NEWEST, reason="older releases of Pallas spell a sigmoid out")
def test_a_sigmoid_stays_in_a_kernel_that_is_rewritten():
    fn, x = on_values(lambda x: jax.nn.sigmoid(x).reshape(36, 10), S((10, 36), f32))
    module = smalti.lower(fn, x).kernels[0].module
    with warnings.catch_warnings(action="error"):
        assert not Pipeline.parse("legalize-mosaic").run(module)
    assert "tpu.logistic" in str(module) and smalti.check(module).ok


def test_symbolic_shapes_can_be_checked():
    def fn(x):
        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        copy = pl.pallas_call(
            lambda a, b: b.set(a[...]), S(x.shape, f32), grid=(x.shape[0] // 8,), in_specs=[rows], out_specs=rows
        )
        return copy(x)

    module = jax.export.export(jax.jit(fn), platforms=["tpu"])(S(jax.export.symbolic_shape("8*m, 128"), f32))
    assert smalti.check(module).ok
