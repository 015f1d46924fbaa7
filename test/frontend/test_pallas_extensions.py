"""The extensions to Pallas give JAX's values, touch only the user's elements, and reject what they do not implement."""

import dataclasses
import inspect
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive, subjaxprs

import smalti
import smalti.pallas
from smalti.compat.extensions import registry, rules
from smalti.executor.errors import KernelError
from smalti.framework import CompileError, constant_of, parse_module, walk
from smalti.mosaic.custom_call import read_kernels
from workloads import executor
from workloads.case import Case
from workloads.extensions import CASES
from workloads.extensions.sweeping import on_values

pytestmark = pytest.mark.filterwarnings("ignore::smalti.mosaic.verdicts.PortabilityWarning")

PIPELINES = [None, "legalize-mosaic"]
X = np.arange(1024, dtype=np.float32).reshape(8, 128)
AT = np.arange(1024, dtype=np.int32).reshape(8, 128) * 7 % 400 - 200
WHOLE = [(name, pipeline) for name in CASES for pipeline in PIPELINES]
QUICK = random.Random(0).sample(WHOLE, 14)


def first_line(function):
    return inspect.getsourcelines(function)[1]


def hooked(fn, *args):
    seen = []
    with smalti.hook("v6e", callback=seen.append):
        jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",))
    return seen[0].module


def compiled_text(fn, *args):
    """Returns the kernel as XLA gets it, without its source locations."""
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    return str(read_kernels(parse_module(text))[0].module)


def assert_the_hook_changes_nothing(case):
    assert smalti.check(case.fn, *case.args, target="v6e").ok
    plain = compiled_text(case.fn, *case.args)
    with smalti.hook("v6e"):
        assert compiled_text(case.fn, *case.args) == plain


@pytest.mark.parametrize(
    ("name", "pipeline"), [pytest.param(*each, marks=[] if each in QUICK else [pytest.mark.slow]) for each in WHOLE]
)
def test_sweep(name, pipeline):
    executor.check(CASES[name](), pipeline=pipeline, lowered=pipeline is None)


def primitives_in(jaxpr):
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*map(primitives_in, subjaxprs(jaxpr)))


def test_every_extension_is_in_the_sweep():
    examples = {name.split("/")[0]: build for name, build in CASES.items()}
    assert set(examples) == set(registry.EXTENSIONS) - (set() if hasattr(pltpu, "conv") else {"conv"})
    for name, build in examples.items():
        case = build()
        assert name in primitives_in(jax.make_jaxpr(case.fn)(*case.args).jaxpr)


WORDS = np.full((8, 128), 3 << 30, np.uint32)
EXACT = {
    "apply": (lambda x: x.at[2].apply(jnp.negative), X),
    "fill": (lambda x, at: jnp.take_along_axis(x, at, 1, mode="fill", fill_value=0), X, AT),
    "clip by uint32": (lambda x, at: jnp.take_along_axis(x, at, 1, mode="clip"), X, WORDS),
    "uint32 matmul": (lambda x, y: jnp.dot(x, y, preferred_element_type=float), WORDS, np.eye(128, dtype=np.uint32)),
    "int16 matmul": (
        lambda x, y: jnp.dot(x, y, preferred_element_type=float, precision="highest"),
        np.full((8, 128), 977, np.int16),
        np.eye(128, dtype=np.int16),
    ),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_parameters_and_signs_count(name, pipeline):
    executor.check(on_values(*EXACT[name]), pipeline=pipeline, lowered=pipeline is None)


def test_addupdate_counts_each_repeat():
    def kernel(x, at, out):
        out[...] = jnp.zeros_like(out)
        jax.ref.addupdate(out, (at[...],), x[...])

    at = np.array([0, 0, 0, 0, 1, 1, 2, 3], np.int32)
    case = Case(pl.pallas_call(kernel, X), (X, at), lambda x, at: jnp.zeros_like(x).at[at].add(x))
    executor.check(case, pipeline="legalize-mosaic", lowered=False)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_argmax_does_not_leave_ties_to_the_chip(dtype):
    case = on_values(lambda x: jnp.argmax(x, 1, keepdims=True), np.zeros((32, 256), dtype))
    assert "tpu.reduce_index" not in str(hooked(case.fn, *case.args))
    executor.check(case, "v6e", pipeline="legalize-mosaic", lowered=False)


@pytest.mark.parametrize("name", [name for name in CASES if "long_int8_sums" in name])
def test_integer_sums_are_exact_on_a_7x(name):
    executor.check(CASES[name](), pipeline="legalize-mosaic", lowered=False)


def test_no_addition_becomes_the_accumulator_of_an_integer_matmul():
    """A 7x would convert it to f32."""

    def op(x, w, bias):
        return bias + lax.conv(x, w, (1,), "VALID", preferred_element_type=jnp.int32)

    case = on_values(op, np.ones((1, 1280, 9), np.int8), np.ones((4, 1280, 2), np.int8), np.ones((1, 4, 8), np.int32))
    module = hooked(case.fn, *case.args)
    starts = [constant_of(op.operands[2]) for op in walk(module) if op.name == "tpu.matmul"]
    assert starts == [0] * 4


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_dma_takes_slices_of_squeezed_blocks(pipeline):
    def kernel(x, out):
        pltpu.sync_copy(x.at[:8], out.at[8:])
        pltpu.sync_copy(x.at[8:], out.at[:8])

    x, block = np.arange(4096, dtype=np.float32).reshape(2, 16, 128), pl.BlockSpec((None, 16, 128), lambda i: (i, 0, 0))
    fn = pl.pallas_call(kernel, x, grid=(2,), in_specs=[block], out_specs=block)
    executor.check(Case(fn, (x,), lambda x: np.roll(x, 8, 1)), pipeline=pipeline, lowered=pipeline is None)


# What Pallas accepts and gets wrong.


def shuffle(x, at):
    return jnp.take_along_axis(x, at, 1)


WRONG = {
    "fill": (shuffle, X, AT),
    "one too many": (lambda x, at: shuffle(x, jnp.clip(at, 0, 128)), X, AT),
    "a larger remainder": (lambda x, at: shuffle(x, at % 129), X, AT),
    "an overflow": (lambda x, at: shuffle(x, jnp.minimum(jnp.maximum(at, 0) * (1 << 24), 127)), X, AT),
    "f8 maximum": (lambda x: x.max(0, keepdims=True), (X % 7).astype(jnp.float8_e4m3fn)),
    "boolean matmul": (lambda x, y: lax.dot(x, y, preferred_element_type=float), AT > 0, np.eye(128, dtype="float32")),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_value_is_a_risk_that_the_hook_fixes(name):
    case = on_values(*WRONG[name])
    (risk,) = (risk for risk in smalti.check(case.fn, *case.args, target="v6e").risks if risk.kind == "wrong-value")
    assert risk.is_mended and risk.file == __file__
    executor.check(case, "v6e", pipeline="legalize-mosaic", lowered=False)


LANE = lambda: lax.broadcasted_iota(jnp.int32, X.shape, 1)  # noqa: E731
RIGHT = {
    "a promise": lambda x, at: jnp.take_along_axis(x, at, 1, mode="promise_in_bounds"),
    "a constant": lambda x, at: shuffle(x, jnp.full(x.shape, -3)),
    "an iota": lambda x, at: shuffle(x, 127 - LANE()),
    "a butterfly": lambda x, at: shuffle(x, LANE() ^ 5),
    "a quotient": lambda x, at: shuffle(x, lax.div(LANE(), 2) + 64),
    "a counter": lambda x, at: lax.fori_loop(0, 64, lambda i, y: shuffle(y, LANE() % 64 + i), x),
    "a shift": lambda x, at: shuffle(x, lax.shift_right_logical(at, 25)),
    "a clip": lambda x, at: shuffle(x, jnp.clip(at, -128, 127)),
    "a remainder": lambda x, at: shuffle(x, at % 128),
    "a mask": lambda x, at: shuffle(x, at & 127),
    "not equal": lambda x, at: jnp.where(x != x, 0, x),
}


@pytest.mark.parametrize("name", RIGHT)
def test_what_pallas_gets_right_stays_as_it_is(name):
    assert_the_hook_changes_nothing(on_values(RIGHT[name], X, AT))


def test_each_use_of_one_function_is_checked_on_its_own():
    def op(x, at):
        inside = jnp.take_along_axis(x, at & 127, 1)
        return inside + jnp.take_along_axis(x, at, 1)

    case = on_values(op, X, AT)
    assert [risk.line for risk in smalti.check(case.fn, *case.args, target="v6e").risks] == [first_line(op) + 2]
    executor.check(case, "v6e")


def test_a_convolution_needs_the_hook():
    case = on_values(lambda x: lax.conv(x[None], x[None, :, :3], (1,), "VALID"), X % 5)
    verdict = smalti.check(case.fn, *case.args, target="v6e")
    assert [(error.kind, error.is_mended) for error in verdict.errors] == [("pallas", True)]
    assert "tpu.conv" not in str(hooked(case.fn, *case.args))


# What is rejected.


def one_hot_gather(x):
    return lax.gather(x, AT[0, :3, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 128), mode="one_hot")


def accurate_expm1(x):
    return lax.expm1(x, accuracy=lax.AccuracyMode.HIGHEST)


def unknown_algorithm(x):
    return jnp.dot(x, x[0], precision=lax.DotAlgorithmPreset.TF32_TF32_F32)


def unknown_op_in_a_scan(x):
    return lax.scan(lambda total, row: (total, lax.lgamma(row)), 0, x)[1]


def sum_of_nothing(x):
    return x + x[:0].sum(0)


def pure_callback(x):
    return jax.pure_callback(np.negative, x, x)


def impure_callback(x):
    return io_callback(np.negative, x, x)


REJECTED = {
    one_hot_gather: "mode=",
    accurate_expm1: "accuracy=",
    unknown_algorithm: "precision=",
    unknown_op_in_a_scan: "lgamma",
    sum_of_nothing: "reduce_sum",
    pure_callback: "cannot call back",
    impure_callback: "cannot call back",
}


@pytest.mark.parametrize("op", REJECTED)
def test_a_rejected_use_is_an_error_at_its_line_that_the_hook_does_not_fix(op):
    fn, line = on_values(op, X).fn, first_line(op) + 1
    errors = [
        error
        for error in smalti.check(fn, X).errors
        if "closes over" not in error.reason and "empty" not in error.reason
    ]
    assert [(error.is_mended, error.file, error.line) for error in errors] == [(False, __file__, line)]
    assert REJECTED[op] in errors[0].reason
    for run in smalti.interpret(fn), lambda x: hooked(fn, x):
        with pytest.raises(CompileError, match=rf"{__file__}:{line}:.*{REJECTED[op]}"):
            run(X)


def test_a_parameter_that_an_extension_does_not_name_must_have_its_default(monkeypatch):
    monkeypatch.setitem(rules.RULES, "scale", None)
    monkeypatch.setitem(registry.EXTENSIONS, "scale", None)
    scale = Primitive("scale")
    scale.def_abstract_eval(lambda x, **params: x)
    registry.extends("scale", hints=["is_fast"])(lambda x, *, factor: x * factor)

    case = on_values(lambda x: scale.bind(x, factor=2, is_fast=True, offset=None, negates=False), X)
    executor.check(dataclasses.replace(case, reference=lambda x: 2 * x))
    with pytest.raises(CompileError, match="scale: negates=True is not supported"):
        smalti.interpret(on_values(lambda x: scale.bind(x, factor=2, negates=True), X).fn)(X)
    with pytest.raises(TypeError, match="must name each parameter"):
        registry.extends("scale")(lambda x, **params: x)


def test_a_debug_callback_gets_a_warning_and_changes_nothing():
    def op(x):
        jax.debug.callback(print, x)
        return x

    case = on_values(op, X)
    with pytest.warns(UserWarning, match=rf"{__file__}:{first_line(op) + 1}:.*jax.debug.callback is never called"):
        np.testing.assert_array_equal(smalti.interpret(case.fn, checks=True)(X)[0], X)
    with warnings.catch_warnings(action="ignore"):
        assert_the_hook_changes_nothing(case)


# Accesses beside a DMA.


def rows_below(limit, shape):
    return lax.broadcasted_iota(jnp.int32, shape, 0) < limit


# Each uses only the first 32 of 64 rows, if the indices are below 32.
ACCESSES = {
    "masked store": lambda ref, at: pltpu.store(ref, jnp.ones_like(ref), mask=rows_below(at[0], ref.shape)),
    "masked load": lambda ref, at: pltpu.load(ref, mask=rows_below(at[0], ref.shape))[:8],
    "strided store": lambda ref, at: pltpu.store(
        ref.at[1::2], jnp.ones((32, 128), ref.dtype), mask=rows_below(16, (32, 128))
    ),
    "scalar store": lambda ref, at: jax.ref.set(ref, (at[0], 3), jnp.ones((), ref.dtype)),
    "transposed store": lambda ref, at: jax.ref.set(ref.T, np.s_[:, 3:9], jnp.ones((128, 6), ref.dtype)),
    "transposed load": lambda ref, at: ref.T[:, :8].T,
    "store by indices": lambda ref, at: jax.ref.set(ref, at, jnp.ones((8, 128), ref.dtype)),
    "load by indices": lambda ref, at: ref[at],
    "add by indices": lambda ref, at: jax.ref.addupdate(ref, at, jnp.ones((8, 128), ref.dtype)),
}


def beside_a_dma(access, dtype, first_index=31, **options):
    """Returns the rows that a DMA of fives wrote meanwhile, plus the zeros that `access` loads."""

    def kernel(at, hbm, out, buffer, semaphore):
        buffer[:32] = jnp.zeros((32, 128), dtype)
        copy = pltpu.make_async_copy(hbm, buffer.at[32:], semaphore)
        copy.start()
        loaded = access(buffer.at[...], at[...])
        copy.wait()
        out[...] = buffer[32:] if loaded is None else buffer[32:] + loaded[:1]

    fives, at = np.full((32, 128), 5, dtype), np.array([first_index, 0, 0, 7, 26, 27, 1, 30], np.int32)
    specs, scratch = [pl.BlockSpec(), pl.BlockSpec(memory_space=pl.ANY)], [pltpu.VMEM((64, 128), dtype)]
    fn = pl.pallas_call(kernel, fives, in_specs=specs, scratch_shapes=[*scratch, pltpu.SemaphoreType.DMA])
    return smalti.interpret(fn, "v6e", **options)(at, fives)


@pytest.mark.parametrize("name", ACCESSES)
@pytest.mark.parametrize(
    ("dtype", "pipeline"),
    [
        (jnp.bfloat16, "legalize-mosaic"),
        *(
            pytest.param(dtype, pipeline, marks=pytest.mark.slow)
            for dtype in (jnp.float32, jnp.int8)
            for pipeline in PIPELINES
        ),
    ],
)
def test_an_access_does_not_race_with_a_dma_to_other_rows(name, dtype, pipeline):
    np.testing.assert_array_equal(
        beside_a_dma(ACCESSES[name], dtype, pipeline=pipeline, lowered=pipeline is None, checks=True), 5
    )


def test_a_narrow_masked_store_does_not_overwrite_a_dma():
    got = beside_a_dma(ACCESSES["masked store"], jnp.bfloat16, pipeline="legalize-mosaic", lowered=False, compiled=True)
    np.testing.assert_array_equal(got, 5)


@pytest.mark.parametrize("name", ["masked store", "load by indices"])
def test_an_access_to_the_rows_of_a_dma_is_a_race(name):
    with pytest.raises(KernelError, match="in flight"):
        beside_a_dma(ACCESSES[name], jnp.bfloat16, first_index=33, checks=True, lowered=False)
