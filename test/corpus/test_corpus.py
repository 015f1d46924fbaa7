"""Runs every workload through the executor and the hook. A sample runs by default, and the rest with `-m slow`."""

import importlib

import jax
import pytest
from jax._src.pallas.mosaic.error_handling import VerificationError

import smalti
from smalti.framework import CompileError, Pipeline, parse_module
from smalti.mosaic.custom_call import read_kernels
from workloads import SUITES, executor
from workloads.features import SPLIT_TILES

CASES = {suite: importlib.import_module(f"workloads.{suite}").CASES for suite in SUITES}
CHIPS = ["v5e", "v6e"]

# For each suite, every Nth case runs by default. The probes have nine cases for each op.
INTERPRETED = {
    "kernels": 2,
    "layers": 1,
    "probes": 19,
    "reports": 1,
    "features": 5,
    "gaps": 7,
    "primitives": 29,
    "shipped": 19,
}
EXPORTED = {"kernels": 7, "probes": 59, "reports": 4, "features": 17, "gaps": 23, "primitives": 149, "shipped": 19}


def cases(chips, strides):
    """Yields the parameters of every case. Those that run by default alternate between the chips."""
    for turn, chip in enumerate(chips):
        for suite, stride in strides.items():
            for number, name in enumerate(CASES[suite]):
                is_quick = number % stride == 0 and number // stride % 2 == turn
                yield pytest.param(suite, name, chip, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("suite", "name", "chip"), list(cases(CHIPS, INTERPRETED)))
def test_values(suite, name, chip):
    executor.check(CASES[suite][name](), chip)


@pytest.mark.parametrize("name", SPLIT_TILES)
@pytest.mark.parametrize("pipeline", ["legalize-mosaic", "mosaic-pipeline"])
def test_the_hook_rejects_a_dma_that_only_the_executor_accepts(name, pipeline):
    case = CASES["features"][name]()
    with smalti.hook("v5e", pipeline), pytest.raises(CompileError, match="a DMA moves whole tiles"):
        jax.export.export(jax.jit(case.fn), platforms=["tpu"])(*case.args)


@pytest.mark.parametrize(
    ("suite", "name", "chip"), [x for x in cases(CHIPS, EXPORTED) if x.values[1] not in SPLIT_TILES]
)
@pytest.mark.parametrize("pipeline", ["legalize-mosaic", "mosaic-pipeline"])
def test_exported_under_the_hook(suite, name, chip, pipeline):
    """An export stores kernels in the oldest serialisation that JAX writes, which lacks the newest ops."""
    case, seen = CASES[suite][name](), []
    with executor.mesh_of(case), smalti.hook(case.chip or chip, pipeline, callback=seen.append):
        exported = jax.export.export(jax.jit(case.fn), platforms=["tpu"])(*case.args)
    kernels = read_kernels(parse_module(exported.mlir_module()))
    assert kernels
    for kernel in kernels:
        is_guessed = any(one.cost.unknowns or one.cost.depends_on_data for one in seen if one.name == kernel.name)
        assert kernel.cost_estimate is not None or is_guessed
        needs_layouts = kernel.config["custom_call_config"].get("needs_layout_passes", False)
        assert needs_layouts == (pipeline == "legalize-mosaic")
        Pipeline.parse("check-mosaic" if needs_layouts else "check-lowered").for_target(case.chip or chip).run(
            kernel.module
        )


@pytest.mark.parametrize("name", ["strided_slice-int8", "narrow_max-int8", "array_constant-float32"])
def test_outside_smalti_pallas_keeps_its_gaps(name):
    case = CASES["gaps"][name]()
    executor.check(case, lowered=False)
    with pytest.raises((NotImplementedError, ValueError, VerificationError)):
        jax.jit(case.fn).trace(*case.args).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("name", ["sort-float32", "dynamic_slice-int8", "cumulative_sum-float32"])
def test_gaps_are_filled_in_64_bit_mode_too(name):
    case = CASES["gaps"][name]()
    with jax.enable_x64():
        got = smalti.interpret(case.fn, compiled=False)(*case.args)
    case.check(got)
