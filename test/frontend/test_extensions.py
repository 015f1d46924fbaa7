"""A pass, a cost rule or a chip of one's own counts in every function."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cost import COST_RULES, Cost
from smalti.framework import PatternPass, Pipeline, pattern
from smalti.report import report
from smalti.targets import TARGETS, get_target, register_target

X = jax.ShapeDtypeStruct((512, 512), jnp.float32)
V6E = get_target("v6e")


class DropExp(PatternPass):
    @pattern("math.exp")
    def drop(self, b, op):
        return op.operands[0]


def call(op, rows=512, x=X):
    def kernel(x_ref, out_ref):
        out_ref[...] = op(x_ref[...])

    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(kernel, x, grid=(x.shape[0] // rows,), in_specs=[block], out_specs=block)


def hooked(fn, target, pipeline=None, x=X):
    seen = []
    with smalti.hook(target, pipeline, callback=seen.append):
        jax.jit(fn).trace(x).lower(lowering_platforms=("tpu",))
        return seen[0], smalti.estimate(fn, x, target=target)


def heavy(x):
    for _ in range(16):
        x = jnp.exp(x)
    return x


@pytest.mark.parametrize("pipeline", [DropExp(), Pipeline.parse(DropExp(), "mosaic-pipeline")], ids=["alone", "whole"])
def test_a_pass_changes_the_estimate_the_report_and_the_ranking(pipeline):
    fn = call(heavy)
    before, after = smalti.estimate(fn, X), smalti.estimate(fn, X, pipeline=pipeline)
    assert (before.transcendentals, after.transcendentals) == (16 * X.size, 0)
    assert after.seconds == smalti.estimate(call(lambda x: x), X).seconds < before.seconds
    assert report(fn, X, pipeline=pipeline).estimates[0].seconds == after.seconds
    assert smalti.estimate(smalti.lower(fn, X).kernels[0].module, pipeline=pipeline).transcendentals == 0
    assert (
        smalti.tune(lambda rows: call(heavy, rows), {"rows": [512]}, X, pipeline=pipeline).best.seconds == after.seconds
    )


def test_other_processes_rank_with_the_pass_too():
    space = {"rows": [32, 64, 128, 256, 512]}
    ranking = smalti.tune(lambda rows: call(heavy, rows), space, X, pipeline=DropExp(), processes=2, top=1)
    assert [each.estimate.transcendentals for each in ranking] == [0] * 5


def test_the_usual_pipeline_given_by_name_changes_nothing():
    assert smalti.estimate(call(heavy), X, pipeline="mosaic-pipeline") == smalti.estimate(call(heavy), X)


def test_the_hook_costs_a_kernel_after_its_pipeline():
    fn = call(heavy)
    for pipeline, exps in (None, 16 * X.size), (Pipeline.parse(DropExp(), "mosaic-pipeline{target=v6e}"), 0):
        kernel, estimate = hooked(fn, "v6e", pipeline)
        assert kernel.cost.transcendentals == estimate.transcendentals == exps


def test_a_pipeline_for_another_chip_is_rejected():
    with pytest.raises(ValueError, match=r"the target is v5e, but the pipeline's .* is for v4"):
        smalti.estimate(call(heavy), X, pipeline="mosaic-pipeline{target=v4}")


def test_a_cost_rule_applies_inside_a_kernel(monkeypatch):
    monkeypatch.setattr(COST_RULES, "_rules", dict(COST_RULES._rules))
    before = smalti.estimate(call(jnp.exp, 128), X)
    COST_RULES.register("math.exp")(lambda op: Cost(flops=1000 * op.results[0].size))
    after = smalti.estimate(call(jnp.exp, 128), X)
    assert (after.flops, after.transcendentals) == (1000 * X.size, 0)
    assert after.seconds > 5 * before.seconds


def test_a_sigmoid_takes_the_transcendental_unit():
    assert smalti.estimate(call(jax.nn.sigmoid), X, target="v6e").kernels[0].work["transcendental"] >= X.size // 1024


@pytest.mark.parametrize(
    "changes", [{}, {"name": "next"}, {"name": "next", "device_kind": "Next", "generation": 9}], ids=str
)
def test_altered_figures_count_everywhere(changes):
    chip, fn = dataclasses.replace(V6E, hbm_bytes_per_second=1e9, **changes), call(jnp.tanh)
    kernel, estimate = hooked(fn, chip)
    assert kernel.cost.seconds == estimate.kernels[0].seconds > 8 * X.size / 1e9
    assert report(fn, X, target=chip).estimates[0].seconds == estimate.seconds
    assert (
        smalti.tune(lambda rows: call(jnp.tanh, rows), {"rows": [512]}, X, target=chip).best.seconds == estimate.seconds
    )
    assert smalti.estimate(smalti.lower(fn, X, target=chip)).seconds == estimate.seconds
    assert smalti.estimate(jnp.tanh, X, target=chip).seconds >= 8 * X.size / 1e9
    assert smalti.estimate(fn, X, target="v6e").seconds < estimate.seconds / 100


def test_capabilities_decide_the_lowering():
    x = np.ones((16, 128), jnp.bfloat16)
    fn = call(lambda x: x + x, 16, x)
    for chip, adds in (V6E, 1), (dataclasses.replace(V6E, packed_ops=()), 2):
        assert str(hooked(fn, chip, "mosaic-pipeline", x=x)[0].module).count("arith.addf") == adds
        assert (smalti.interpret(fn, target=chip)(x) == 2).all()


def test_a_registered_chip_goes_by_its_name_and_answers_the_kernel(monkeypatch):
    monkeypatch.setitem(TARGETS, "roomy", V6E)
    register_target(dataclasses.replace(V6E, name="roomy", vmem_bytes=1 << 28))
    x = np.ones((8, 128), np.float32)
    fn = call(lambda x: x * pltpu.get_tpu_info().vmem_capacity_bytes, 8, x)
    assert smalti.interpret(fn, target="roomy")(x)[0, 0] == 1 << 28
    assert smalti.interpret(fn, target="v6e")(x)[0, 0] == V6E.vmem_bytes
    assert hooked(fn, "roomy", "mosaic-pipeline{target=roomy}", x)[0].cost.target == "roomy"


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"cores": 2}, "is a built-in target"), ({"name": "a b"}, "cannot name"), ({"clock_hz": 0}, "must be positive")],
)
def test_a_bad_chip_is_rejected(changes, message):
    with pytest.raises(ValueError, match=message):
        register_target(dataclasses.replace(V6E, **changes))
