"""The lowering as a whole: its stages, its modes and its records for new ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jaxlib.mlir import ir

import smalti
from smalti.framework import Instrumentation, Pass, Pipeline, parse_module, walk
from smalti.targets import get_target
from smalti_passes.vector_layout import InsertRelayouts, work_by_op
from workloads import executor, generator, kernels


def call(op, *args):
    def kernel(*refs):
        refs[-1][...] = op(*(ref[...] for ref in refs[:-1]))

    return pl.pallas_call(kernel, jax.eval_shape(op, *args))


def module_of(fn, *args, pipeline=None):
    module = smalti.lower(fn, *args).kernels[0].module
    if pipeline:
        Pipeline.parse(pipeline).run(module)
    return module


def count(module, name):
    return sum(op.name == name for op in walk(module))


@pytest.mark.parametrize("name", ["linear_recurrence", "emit_pipeline", "paged_decode"])
def test_each_stage_prints_parses_and_carries_on(name):
    case = kernels.CASES[name]()
    module = module_of(case.fn, *case.args)
    text, pipeline = str(module), Pipeline.parse("mosaic-pipeline,check-lowered")
    for step in pipeline.steps:
        again = parse_module(text)
        Pipeline((step,)).run(again)
        text = str(again)
    pipeline.run(module)
    assert text == str(module)


@pytest.mark.parametrize("seed", range(12))
def test_a_graph_handed_on_gives_what_a_graph_read_again_does(seed):
    case = generator.case_of(generator.generate(seed).source)
    handed, read = (module_of(case.fn, *case.args) for _ in range(2))
    pipeline = Pipeline.parse("mosaic-pipeline")
    pipeline.run(handed)
    pipeline.run(read, [Instrumentation()])
    assert str(handed) == str(read)


def swap_tanh_for_exp(function):
    for op in walk(function):
        if op.name == "math.tanh":
            attributes = {name: op.attributes[name] for name in op.attributes}
            new = ir.Operation.create(
                "math.exp", op.results.types, list(op.operands), attributes, ip=ir.InsertionPoint(op)
            )
            op.result.replace_all_uses_with(new.result)
            op.erase()


class Swap(Pass):
    anchor = "func.func"

    def run(self, op):
        swap_tanh_for_exp(op)


class InsertAndSwap(InsertRelayouts):
    def run(self, op):
        super().run(op)
        swap_tanh_for_exp(op)


class SwapWhileWatching(Instrumentation):
    def after_pass(self, step, module):
        if step.name == "insert-relayouts":
            swap_tanh_for_exp(module)


@pytest.mark.parametrize("culprit", ["pass", "subclass", "instrumentation"])
def test_a_change_between_the_layout_passes_is_seen(culprit, monkeypatch):
    monkeypatch.setattr(Swap, "name", "swap", raising=False)
    x = jnp.ones((16, 256))
    module, pipeline = module_of(call(jnp.tanh, x), x), Pipeline.parse("mosaic-pipeline")
    if culprit == "pass":
        pipeline = pipeline.insert_after("insert-relayouts", Swap())
    elif culprit == "subclass":
        pipeline = pipeline.replace("insert-relayouts", InsertAndSwap())
    pipeline.run(module, [SwapWhileWatching()] * (culprit == "instrumentation"))
    assert (count(module, "math.exp"), count(module, "math.tanh")) == (4, 0)


def test_a_lowered_kernel_is_not_lowered_again():
    x = jnp.ones((20, 200), jnp.bfloat16)
    module = module_of(call(lambda x: x.T + 1, x), x, pipeline="mosaic-pipeline")
    loads = count(module, "tpu.load")
    Pipeline.parse("mosaic-pipeline,check-lowered").run(module)
    assert count(module, "tpu.load") == loads > 0


@pytest.mark.parametrize("name", ["cross_entropy", "rope", "paged_decode"])
def test_greedy_layouts_give_the_same_values(name):
    executor.check(kernels.CASES[name](), compiled=False, pipeline="mosaic-pipeline{greedy=true}")


def test_long_chains_of_movement():
    def op(x):
        for step in range(20):
            x = jnp.concatenate([x[1:], jnp.broadcast_to(x[0, step], (1, 24))]).reshape(24, -1).T
        return x

    x = jnp.arange(12 * 24).reshape(12, 24)
    np.testing.assert_array_equal(smalti.interpret(call(op, x), compiled=False)(x), op(x))


def test_work_is_charged_to_the_op_that_causes_it():
    x = jnp.ones((16, 256))
    module = module_of(call(lambda x: jnp.tanh(jnp.roll(x, 1, 1)), x), x, pipeline="mosaic-layout-pipeline")
    before, function = str(module), next(op for op in walk(module) if op.name == "func.func")
    with module.context:
        work = {op.name: dict(units) for op, units in work_by_op(function, get_target("v5e")).items() if units}
    assert work["math.tanh"] == {"vector": 4, "transcendental": 4}
    assert work["vector.load"] == {"load": 4}
    assert sum(units.get("cross-lane", 0) for units in work.values()) == 4
    assert str(module) == before


@pytest.mark.parametrize("options", ["sublane-count=16", "lane-count=256", "sublane-count=4 lane-count=64"])
def test_other_shapes_of_vreg(options):
    x = jnp.ones((20, 300), jnp.bfloat16)
    fn = call(lambda x: (x[1:, 2:].T * 2).astype(jnp.float32).sum(0), x)
    assert count(module_of(fn, x, pipeline=f"mosaic-pipeline{{{options}}},check-lowered{{{options}}}"), "tpu.store")


@pytest.mark.parametrize(("offset", "selects"), [(0, 32), (-300, 0), (5, 33)])
def test_only_the_edge_of_a_known_mask_is_computed(offset, selects):
    x = jnp.arange(256 * 256, dtype=jnp.float32).reshape(256, 256)
    fn = call(lambda x: jnp.tril(x, offset), x)
    assert count(module_of(fn, x, pipeline="mosaic-pipeline"), "arith.select") == selects
    np.testing.assert_array_equal(smalti.interpret(fn, compiled=False)(x), np.tril(x, offset))


def test_known_masks_combine():
    def op(x):
        row, column = (jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (0, 1))
        return jnp.where(((row >= 8) & (x > 0)) | (column - row == 140) | ((x < -1) & (column + 2 < 130)), x, 9)

    x = np.random.default_rng(0).normal(size=(20, 300)).astype(np.float32)
    np.testing.assert_array_equal(smalti.interpret(call(op, x), compiled=False)(x), op(x))


KNOWN_MASKS = {
    "scaled": lambda row, column: row * 16 - (column << 1) >= 40,
    "divided": lambda row, column: row // 8 == column // 128,
    "negative_remainder": lambda row, column: (row - 8) % 16 < 8,
    "clamped": lambda row, column: jnp.minimum(row, 7) > jnp.maximum(column - 120, 3),
    "wraps_around": lambda row, column: row * (1 << 27) + column > 0,
    "unsigned": lambda row, column: (row - 8).astype(jnp.uint32) < 12,
    "logical_shift": lambda row, column: jax.lax.shift_right_logical(row - 8, 28) > 0,
    "negated": lambda row, column: ~(row < 8) ^ (column >= 128),
}


@pytest.mark.parametrize("name", KNOWN_MASKS)
def test_masks_that_intervals_decide(name):
    def op(x):
        row, column = (jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (0, 1))
        return jnp.where(KNOWN_MASKS[name](row, column), x, 9)

    x = np.random.default_rng(0).normal(size=(28, 300)).astype(np.float32)
    lowered = smalti.interpret(call(op, x), pipeline="mosaic-pipeline", compiled=False)
    np.testing.assert_array_equal(lowered(x), op(x))
