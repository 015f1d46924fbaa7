"""What a release showed in its docs, and what it wrote, still work. Each folder here holds the output of one."""

import json
import pkgutil
from pathlib import Path

import jax
import numpy as np
import pytest

import smalti
from smalti.cost import read_cost, read_estimate, read_kernel_cost
from smalti.framework import Pipeline, parse_module, walk
from smalti.report import report

STORED = Path(__file__).with_name("0.1.0")
NAMES = {
    "smalti": "as_tpu_kernel estimate estimate_cost gpu hook interpret lower roofline roofline_and_grad tune",
    "smalti.framework": """CompileError Diagnostic Instrumentation MissingPass Pass PassError Pipeline PipelineError
        PluginError PrintIR Rules SourceLine Step TargetPass Timing check_kernel load_plugin new_context parse_module
        register_lazily register_pipeline registered remark source_line walk warning""",
    "smalti.cost": """BOUNDS COST_RULES Buffer Cost CostWarning Estimate KernelCost LineCost OpInfo RooflineResult
        Tensor Unknown estimate estimate_cost read_cost read_estimate read_kernel_cost roofline roofline_and_grad
        write_cost write_estimate write_kernel_cost""",
    "smalti.executor": "EFFECTS MEANINGS ExecutorWarning KernelError Unsupported VerifyExecution kernel_signature",
    "smalti.layout": "IN_LAYOUT LOWERED OUT_LAYOUT RELAYOUT Tiling VectorLayout kept_axes",
    "smalti.targets": "DEFAULT_TARGET TARGETS Slots Target get_target",
    "smalti.report": "Report report",
    "smalti.tuning": "Candidate Ranking Rejection attention_space matmul_space tune",
    "smalti.gpu": """DEFAULT_DEVICE DEVICES Blocking Breakdown Config Device Matmul best_blocking early_config_prune
        estimate_matmul_time get_device matmul_breakdown""",
    "smalti.frontend.interpret": "count_matmul_flops",
    "smalti_passes.canonicalize_mosaic": "REWRITES",
    "smalti_passes.prices": "PRICES",
    "smalti_passes.vector_layout": "LAYOUT_RULES Rule Movement Elementwise",
}


def stored(name):
    return parse_module((STORED / f"{name}.mlir").read_bytes())


@pytest.mark.parametrize("module", NAMES)
def test_documented_names_are_where_they_were(module):
    found = pkgutil.resolve_name(f"{module}:")
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize(
    ("name", "rest"), [("laid_out", "apply-vector-layout"), ("lowered", ""), ("costed_kernel", "mosaic-pipeline")]
)
def test_a_stored_kernel_goes_on_from_its_stage(name, rest):
    module, x = stored(name), np.random.default_rng(0).normal(size=(8, 128)).astype(np.float32)
    assert smalti.estimate(module).transcendentals >= 7 * 128
    Pipeline.parse(rest, "check-lowered").run(module)
    got = smalti.interpret(smalti.as_tpu_kernel(module, jax.ShapeDtypeStruct(x.shape, x.dtype)))(x)
    np.testing.assert_allclose(got[:7], x[:7] + np.exp(x[1:]).sum(0), rtol=1e-5)


def test_stored_costs_are_read_whole():
    module, (figures,) = stored("costed_kernel"), json.loads((STORED / "report.json").read_text())["targets"]
    estimate, function = read_estimate(module), module.body.operations[0]
    assert (estimate.seconds, estimate.flops, estimate.work) == (figures["seconds"], figures["flops"], figures["work"])
    assert estimate.kernels == (read_kernel_cost(function),)
    assert [line.line for line in estimate.lines] == [line["line"] for line in figures["lines"]]
    assert sum(read_cost(op).transcendentals for op in walk(function) if op.name == "math.exp") == 7 * 128
    assert "shifted" in str(estimate) and "shifted" in estimate._repr_html_()


def test_a_stored_program_keeps_its_given_cost():
    module = stored("costed_program")
    assert read_estimate(module).flops == smalti.estimate(module).flops == 2 * 64**3 + 1000


def fields(value, path=""):
    if isinstance(value, dict):
        return {found for key, inner in value.items() for found in fields(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for inner in value for found in fields(inner, f"{path}[]")}
    return {(path, type(value))}


def test_a_report_has_every_field_that_it_had():
    """So what reads a stored report also reads a new one, and the other way round."""
    old, new = json.loads((STORED / "report.json").read_text()), report(stored("kernel")).to_json()
    assert old["version"] == new["version"]
    assert fields(old) <= fields(new)
