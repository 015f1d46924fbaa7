"""The 8t's vregs have 16 sublanes. Each stage must follow that: the lowering, the executors, the check and the hook."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.executor import VerifyExecution
from smalti.framework import Pipeline
from smalti.targets import get_target
from workloads import executor
from workloads.case import Case, data
from workloads.generator import case_of, generate
from workloads.mosaic_081 import Mosaic081
from workloads.portability import kernels_for_xla, outcome_of
from workloads.rejected import apply

MODES = {"NumPy": {}, "compiled": {"compiled": True}, "checked": {"checks": True}}


def applying(function, x):
    return Case(apply(function, x)[0], (x,), function)


def transposing(shape, order):
    return applying(lambda x: x.transpose(order), data(shape, jnp.float32))


def kernel_of(case):
    return smalti.lower(case.fn, *case.args, target="8t").kernels[0].module


@pytest.mark.parametrize(("seed", "mode"), list(enumerate(MODES, 100)))
def test_random_kernels(seed, mode):
    executor.check(case_of(generate(seed).source), "8t", **MODES[mode])


def test_the_lowering_makes_vregs_of_16_sublanes():
    module = kernel_of(applying(jnp.negative, data((32, 128), jnp.float32)))
    Pipeline.parse("mosaic-pipeline").for_target(get_target("8t")).run(module)
    assert str(module).count("tpu.store") == 2 and "vector<16x128xf32>" in str(module)


def test_ties_of_an_argmax_go_the_same_way_before_and_after_the_lowering():
    case = applying(lambda x: jnp.argmax(x, 0, keepdims=True), np.float32(data((40, 128), jnp.int32) > 5))
    results = {
        (chip, lowered): smalti.interpret(case.fn, chip, lowered=lowered, compiled=False)(*case.args).tolist()
        for chip, lowered in (("8t", True), ("8t", False), ("8i", False))
    }
    assert results["8t", True] == results["8t", False] != results["8i", False]

    module = kernel_of(case)
    assert not Pipeline.parse("cse,mosaic-pipeline{target=8t}").run(module, [VerifyExecution()])
    assert not Pipeline.parse("cse").run(module, [VerifyExecution()])


@pytest.mark.parametrize(("shape", "order"), [((4, 16, 128), (1, 0, 2)), ((2, 100, 130), (2, 0, 1))])
def test_a_transpose_that_mosaic_has_only_for_8_sublanes_is_rewritten(shape, order):
    case = transposing(shape, order)
    assert smalti.check(case.fn, *case.args, target="8i").ok
    with Mosaic081() as mosaic:
        outcome = outcome_of(mosaic, case, "8t")
    assert outcome.kinds and "expects 8 sublanes" in outcome.stock.reason
    assert (outcome.legalized.status, outcome.wrong) == ("accepted", "")


@pytest.mark.parametrize("name", ["7", "8i", "8t", "v4i"])
def test_the_hook_follows_a_device_of_each_new_kind(name):
    def negative(x):
        sublanes.append(pltpu.get_tpu_info().num_sublanes)
        return -x

    chip, sublanes, seen, x = get_target(name), [], [], jax.ShapeDtypeStruct((16, 128), jnp.float32)
    case = Case(lambda x: apply(negative, x)[0](x), (x,), jnp.negative)
    assert kernels_for_xla(case, chip, smalti.hook(callback=seen.append))
    assert set(sublanes) == {chip.sublanes} and [kernel.cost.target for kernel in seen] == [name]
