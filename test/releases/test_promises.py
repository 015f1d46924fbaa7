"""What a release showed in its docs, and what it wrote, still work. Each folder here holds the output of one."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jaxlib.mlir import ir

import smalti
from smalti.cost import read_cost, read_estimate, read_kernel_cost
from smalti.framework import Pipeline, parse_module, walk
from smalti.mosaic import Graph
from smalti.mosaic.verdicts import take_verdict
from smalti.report import report
from smalti_tools import cli, opt

STORED = Path(__file__).with_name("0.1.0")
STORED_VERDICT = Path(__file__).with_name("0.2.0") / "verdict.json"

# The names that a release's docs and examples show, by the module that holds them.
NAMES = {
    "smalti": "as_tpu_kernel check estimate estimate_cost gpu hook interpret lower roofline roofline_and_grad tune",
    "smalti.framework": """Builder CompileError Diagnostic Instrumentation MissingPass Pass PassError PatternPass
        Pipeline PipelineError PluginError PrintIR Rules SourceLine Statistics Step TargetPass Timing analysis
        check_kernel constant_of count load_plugin new_context parse_module pattern producer register_lazily
        register_pipeline registered remark source_line walk warning""",
    "smalti.cost": """BOUNDS COST_RULES Buffer Cost CostWarning Estimate KernelCost LineCost OpInfo RooflineResult
        Tensor Unknown estimate estimate_cost read_cost read_estimate read_kernel_cost roofline roofline_and_grad
        write_cost write_estimate write_kernel_cost""",
    "smalti.executor": "EFFECTS MEANINGS ExecutorWarning KernelError Unsupported VerifyExecution kernel_signature",
    "smalti.layout": "IN_LAYOUT LOWERED OUT_LAYOUT OVERRUNS RELAYOUT Tiling VectorLayout kept_axes",
    "smalti.mosaic": "OPS Graph OpRecord Trait declare_op ops_with",
    "smalti.mosaic.verdicts": "PortabilityError PortabilityWarning",
    "smalti.targets": "DEFAULT_TARGET TARGETS Slots System Target get_system get_target register_target",
    "smalti.testing": "configure_lit",
    "smalti.report": "Report report",
    "smalti.tuning": "Candidate Ranking Rejection attention_space matmul_space mesh_space tune",
    "smalti.gpu": """DEFAULT_DEVICE DEVICES Blocking Breakdown Config Device Matmul best_blocking early_config_prune
        estimate_matmul_time get_device matmul_breakdown""",
    "smalti.frontend.interpret": "count_matmul_flops",
    "smalti_passes.canonicalize_mosaic": "REWRITES",
    "smalti_passes.prices": "PRICES",
    "smalti_passes.vector_layout": "LAYOUT_RULES Rule Movement Elementwise",
}

# The fields and methods that they show, by class.
COST = "flops matmul_flops transcendentals bytes_accessed seconds bound unit_seconds"
MEMBERS = {
    "smalti.cost:Cost": f"{COST} work",
    "smalti.cost:Estimate": f"""{COST} advice devices fits ici_bytes ici_latency kernels lines live mfu notes
        peak_hbm_bytes per_device scopes timelines to_trace unknowns vmem_bytes""",
    "smalti.cost:KernelCost": f"""{COST} advice calls fits grid lines notes relayouts smem_bytes timelines unknowns vmem
        vmem_bytes vmem_limit_bytes work""",
    "smalti.cost:Buffer": "bytes copies name",
    "smalti.cost:OpInfo": "name op operands results",
    "smalti.cost:Tensor": "bytes shape",
    "smalti.cost:RooflineResult": """flops hbm_bytes ici_bytes ici_latency notes peak_hbm_bytes per_device seconds
        unfused_flops unfused_hbm_bytes unknowns""",
    "smalti.framework:Builder": "broadcast cast compare constant iota op reduce reshape select slice transpose",
    "smalti.framework:Diagnostic": "location message notes severity source",
    "smalti.framework:Instrumentation": "after_pass after_pass_failed before_pass preserves",
    "smalti.framework:Pass": "analysis anchor preserves run",
    "smalti.framework:PatternPass": "repeats",
    "smalti.framework:Pipeline": "insert_after insert_before names parse remove replace run steps",
    "smalti.framework:Rules": "register",
    "smalti.framework:TargetPass": "chip target",
    "smalti.gpu:Breakdown": "bound compute_ms ctas dram_bytes l2_bytes launch_ms load_ms ms resident store_ms waves",
    "smalti.gpu:Device": "dram_bytes dram_gbps name",
    "smalti.gpu:Matmul": "dtype k m n",
    "smalti.layout:VectorLayout": "locate parse vreg_grid",
    "smalti.mosaic:Trait": "ELEMENTWISE TRANSCENDENTAL",
    "smalti.mosaic.verdicts:Finding": "advice evidence file is_mended kernel kind line op reason severity",
    "smalti.mosaic.verdicts:Verdict": "errors kernels ok risks summary to_json",
    "smalti.report:Report": "estimates show to_html to_json to_trace verdicts",
    "smalti.targets:System": "chip slices topology",
    "smalti.targets:Target": """adds_partial_sums devices_per_chip gathers_sublanes generation hbm_bytes_per_second
        matmul_types name narrowest_bits packed_masks packed_ops stochastic_types tall_operands transpose_bits""",
    "smalti.tuning:Candidate": "bound config estimate measured_seconds peak_hbm_bytes refined score seconds vmem_bytes",
    "smalti.tuning:Ranking": "best",
    "smalti.tuning:Rejection": "config error kind reason",
    "smalti_passes.vector_layout:Movement": "view",
    "smalti_passes.vector_layout:Rule": "lower options",
}

# The keyword arguments that they show, by function.
KEYWORDS = {
    "smalti:as_tpu_kernel": """allow_input_fusion collective_id cost_estimate disable_bounds_checks flags
        has_communication has_side_effects input_output_aliases internal_scratch_in_bytes kernel_name metadata
        vmem_limit_bytes""",
    "smalti:check": "target",
    "smalti:estimate": "costs pipeline target trips",
    "smalti:hook": "callback dump_to pipeline target",
    "smalti:interpret": "checks compiled lowered nans numerics pipeline strict target waive",
    "smalti:lower": "target",
    "smalti:roofline": "costs pin_lhs_in_vmem pin_rhs_in_vmem target trips vjp",
    "smalti:tune": "costs executor measure per pipeline processes progress target top trips vmem_limit_bytes",
    "smalti.framework:pattern": "benefit",
    "smalti.framework:PassError": "notes",
    "smalti.mosaic:declare_op": "operands",
    "smalti.report:report": "pipeline target",
    "smalti.tuning:attention_space": "names per_axis",
    "smalti.tuning:matmul_space": "names per_axis",
}

# The passes and pipelines that they show, with their options.
PIPELINES = [
    "mosaic-pipeline{target=v6e greedy=true any-dmas=true op-budget=1000}",
    "mosaic-layout-pipeline,cost-pipeline,hlo-to-mosaic,check-lowered",
    "check-mosaic{strict=true risks=false annotate=true signature=x vmem-limit-bytes=1024}",
    "legalize-mosaic{lenient=true}",
    "canonicalize-mosaic{hardware-generation=5 sublane-count=8 lane-count=128}",
    "infer-memref-layout{any-dmas=true},infer-vector-layout,insert-relayouts,apply-vector-layout",
    "cost-annotate{target=v6e layouts=false trips=30 pipeline=cse entry=main}",
    "debug-assert-insertion{checks=bounds,multiples}",
    "extract-kernels{kernel=0},lower-kernels{target=v6e pipeline=cse}",
]

# The flags that they show, by command.
FLAGS = {
    "check": "json load-pass-plugin set strict target traceback",
    "report": "dump-to html json lines pipeline set slices target topology trace trips",
    "run": "checks no-lowering numerics pipeline reference seed set strict target tolerance waive",
    "tune": "json per pipeline slices space target top topology trips",
    "targets": "json",
    "smalti-opt": """allow-unregistered-dialect dump-pass-pipeline emit-bytecode list-passes load-pass-plugin
        mlir-disable-threading mlir-pass-pipeline-crash-reproducer mlir-pass-pipeline-local-reproducer
        mlir-pass-statistics mlir-print-debuginfo mlir-print-ir-after mlir-print-ir-after-all mlir-print-ir-after-change
        mlir-print-ir-after-failure mlir-print-ir-before mlir-print-ir-before-all mlir-print-ir-module-scope
        mlir-print-ir-tree-dir mlir-print-local-scope mlir-print-op-generic mlir-timing pass-pipeline run-reproducer
        split-input-file verify-diagnostics verify-each verify-execution""",
}


def stored(name):
    return parse_module((STORED / f"{name}.mlir").read_bytes())


@pytest.mark.parametrize("module", NAMES)
def test_documented_names_are_where_they_were(module):
    found = pkgutil.resolve_name(f"{module}:")
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize("name", MEMBERS)
def test_documented_classes_have_their_members(name):
    found = pkgutil.resolve_name(name)
    members = {*dir(found), *(field for base in found.__mro__ for field in inspect.get_annotations(base))}
    assert set(MEMBERS[name].split()) - members == set()


@pytest.mark.parametrize("name", KEYWORDS)
def test_documented_functions_have_their_keywords(name):
    assert set(KEYWORDS[name].split()) - set(inspect.signature(pkgutil.resolve_name(name)).parameters) == set()


@pytest.mark.parametrize("text", PIPELINES)
def test_documented_passes_have_their_options(text):
    assert Pipeline.parse(text).steps


@pytest.mark.parametrize("command", FLAGS)
def test_documented_commands_have_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        opt.main(["--help"]) if command == "smalti-opt" else cli.main([command, "--help"])
    assert set(FLAGS[command].split()) - set(re.findall(r"--([\w-]+)", capsys.readouterr().out)) == set()


def test_a_ranking_has_its_rejections():
    with pytest.warns(smalti.cost.CostWarning):
        ranking = smalti.tune(lambda n: 1 / n, {"n": [0]}, processes=1)
    assert [rejection.config for rejection in ranking.rejected] == [{"n": 0}]


def test_a_graph_has_its_documented_fields():
    module = stored("kernel")
    (exp,) = [op for op in Graph(module.body.operations[0]).ops if op.name == "math.exp"]
    (x,), (result,) = exp.operands, exp.results
    assert (exp.ir.name, result.producer, tuple(x.shape)) == ("math.exp", exp, (7, 128))
    assert x.element and result.uses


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


def totals(x):
    """The program of the stored verdict."""

    def kernel(x_ref, out_ref):
        out_ref[...] = jax.numpy.cumsum(x_ref[...], 0).reshape(36, 10)

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((36, 10), x.dtype))(x)


KINDS = [("pallas", True), ("reshape", True)]


def test_a_stored_verdict_opens():
    """The JSON that `smalti check` wrote is also what `check-mosaic{annotate=true}` stores on a module."""
    old, module = json.loads(STORED_VERDICT.read_text()), stored("kernel")
    module.operation.attributes["smalti.verdict"] = ir.StringAttr.get(json.dumps(old), module.context)
    verdict = take_verdict(module)
    assert [(found.kind, found.is_mended) for found in verdict.errors + verdict.risks] == KINDS
    assert fields(old) - fields(verdict.to_json()) == {(".schema", str), (".version", int)}


def test_a_verdict_has_every_field_that_it_had(tmp_path):
    old, file = json.loads(STORED_VERDICT.read_text()), tmp_path / "verdict.json"
    assert cli.main(["check", f"{__file__}:totals", "f32[10,36]", "--target=v6e", "--json", str(file)]) == 1
    new = json.loads(file.read_text())
    assert (old["schema"], old["version"]) == (new["schema"], new["version"])
    assert [(found["kind"], found["is_mended"]) for found in new["errors"] + new["risks"]] == KINDS
    assert fields(old) <= fields(new)
