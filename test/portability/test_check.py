import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.error_handling import MosaicError
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.mosaic.verdicts import PortabilityError, PortabilityWarning
from smalti.report import report
from smalti_tools.cli import main
from workloads import kernels
from workloads.rejected import ERRORS, HBM, S, apply, bump, copy_of, ones, regrouping

PROGRAM = """
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl

def call(function, x):
    def kernel(x_ref, out_ref):
        out_ref[...] = function(x_ref[...])
    return pl.pallas_call(kernel, jax.eval_shape(function, x))(x)

def plain(x): return call(jnp.exp, x)
def regroup(x): return call(lambda x: x.reshape(36, 10), x)
def backwards(x): return call(lambda x: x[::-1], x)
"""


def source_of(finding):
    with open(finding.file, encoding="utf-8") as file:
        return file.readlines()[finding.line - 1]


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("chip", ["v4", "v6e", "7x"])
def test_certain_rejections(name, chip):
    kind, is_mended, make = ERRORS[name]
    verdict = smalti.check(*make(), target=chip)
    assert not verdict.ok
    assert {(error.kind, error.is_mended) for error in verdict.errors} >= {(kind, is_mended)}
    for error in verdict.errors:
        assert error.file.endswith("rejected.py") and error.line and error.evidence and error.advice


@pytest.mark.parametrize("name", ERRORS)
def test_interpret_warns_once_and_strict_raises(name):
    fn, x = ERRORS[name][2]()
    interpreted = smalti.interpret(fn, "v6e", compiled=False, lowered=x.size < 1 << 17)
    with pytest.warns(PortabilityWarning, match="a v6e's compiler would re") as said:
        interpreted(x), interpreted(x)
    assert len(said) == 1
    with pytest.raises((PortabilityError, NotImplementedError, ValueError)):
        smalti.interpret(fn, "v6e", strict=True)(x)


def test_strict_raises_what_tests_expect_of_a_chip():
    fn, x = ERRORS["a lane stride"][2]()
    with pytest.raises(MosaicError, match="Not Implemented: Stride on last dim is not 1") as raised:
        smalti.interpret(fn, strict=True)(x)
    assert isinstance(raised.value, jax.errors.JaxRuntimeError)
    fn, x = ERRORS["a reversal"][2]()
    with pytest.raises(NotImplementedError, match=r"Unimplemented primitive.*rev"):
        smalti.interpret(fn, strict=True)(x)


def test_what_the_pipeline_fixes_is_no_rejection():
    fn, x = ERRORS["a running total"][2]()
    with warnings.catch_warnings(action="error"):
        assert smalti.interpret(fn, pipeline="legalize-mosaic", strict=True)(x).tolist() == [0, 1, 3, 6]


def test_a_risk_is_no_error():
    fn, x = regrouping()
    verdict = smalti.check(fn, x)
    (risk,) = verdict.risks
    assert not verdict.ok and not verdict.errors
    assert (risk.kind, risk.is_mended) == ("reshape", True) and "reshape(36, 10)" in source_of(risk)
    with warnings.catch_warnings(action="error"):
        smalti.interpret(fn, strict=True)(x)


@pytest.mark.parametrize("name", ["softmax", "flash_fwd", "matmul_bf16"])
def test_real_kernels_are_ok(name):
    case = kernels.CASES[name]()
    verdict = smalti.check(case.fn, *case.args, target="v6e")
    assert verdict.ok and verdict.kernels


@pytest.mark.parametrize(
    ("part", "x"),
    [
        (np.s_[8:24], ones(64, 256)),
        (np.s_[3:11], ones(64, 128)),
        (np.s_[6:8], ones(64, 256)),
        (np.s_[256:384], ones(4096)),
    ],
)
def test_dmas_that_jaxs_tests_show_a_chip_to_take(part, x):
    assert smalti.check(*copy_of(part, x)).ok


def test_one_run_finds_them_all():
    def kernel(x, out):
        total = jnp.cumsum(x[...], 0)
        special = jax.lax.lgamma(total)
        out[...] = special.reshape(36, 10).reshape(10, 36) + x[...].reshape(9, 40)[:1, :36]

    def fn(x, large):
        odd = pl.BlockSpec((5, 36), lambda i: (i, 0))
        first = pl.pallas_call(kernel, x)(x)
        return apply(bump, x, grid=2, in_specs=[odd], out_specs=odd)[0](first), apply(bump, large)[0](large)

    verdict = smalti.check(fn, S((10, 36), "float32"), S((4096, 2048), "float32"))
    found = {finding.kind: source_of(finding) for finding in (*verdict.errors, *verdict.risks)}
    assert set(found) == {"pallas", "unknown", "reshape", "block", "vmem"}
    assert "cumsum" in found["pallas"] and "lgamma" in found["unknown"] and "BlockSpec" in found["block"]


def test_what_pallas_rejects_while_it_traces_is_a_finding_and_a_mistake_is_raised():
    def narrows(x, out):
        out[...] = x[...].astype(jnp.bfloat16)

    (error,) = smalti.check(pl.pallas_call(narrows, ones(8, 128)), ones(8, 128)).errors
    assert "astype" in source_of(error)
    with pytest.raises(ZeroDivisionError):
        smalti.check(pl.pallas_call(lambda x, out: 1 / 0, ones(8, 128)), ones(8, 128))


def test_what_the_verifier_rejects_is_a_finding():
    def kernel(x, out):
        pltpu.sync_copy(x, out)

    spec = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))
    verdict = smalti.check(
        pl.pallas_call(kernel, ones(2, 8, 128), grid=2, in_specs=[HBM], out_specs=spec), ones(8, 128)
    )
    assert "sync_copy" in source_of(verdict.errors[0])


def test_a_window_that_stays_has_one_buffer():
    def fn(index_map):
        spec = pl.BlockSpec((1280, 2048), index_map)
        return pl.pallas_call(lambda out: None, S((5120, 2048), "float32"), grid=(4, 1), out_specs=spec)

    assert smalti.check(fn(lambda i, j: (j, 0))).ok
    assert [error.kind for error in smalti.check(fn(lambda i, j: (i, 0))).errors] == ["vmem"]


def test_a_module_gets_the_verdict_of_its_function():
    fn, x = ERRORS["over its own VMEM limit"][2]()
    lowered = smalti.lower(fn, x, target="v6e")
    assert smalti.check(lowered).errors == smalti.check(fn, x, target="v6e").errors != ()
    assert smalti.check(lowered.kernels[0].module).ok  # By itself it does not know its call's limit.


def test_a_kernel_that_fills_smem_does_not_fit():
    with pytest.warns(smalti.cost.CostWarning, match="SMEM"):
        assert not smalti.estimate(*ERRORS["all of SMEM"][2](), target="v4").kernels[0].fits


def test_the_report_shows_the_verdict(capsys):
    result = report(*ERRORS["a running total"][2]())
    result.show()
    for text in capsys.readouterr().out, result.to_html():
        assert "1 error" in text and "cumsum: it has no rule" in text
    assert result.to_json()["targets"][0]["verdict"]["errors"][0]["kind"] == "pallas"


def test_tune_ranks_no_configuration_that_is_rejected():
    def make(start, flips=False):
        def kernel(x, out, rows):
            pltpu.sync_copy(x.at[start : start + 8], rows)
            out[...] = rows[...][::-1] if flips else rows[...]

        return pl.pallas_call(kernel, ones(8, 256), in_specs=[HBM], scratch_shapes=[pltpu.VMEM((8, 256), jnp.float32)])

    space, x = {"start": [3, 8], "flips": [False, True]}, S((64, 256), "float32")
    ranking = smalti.tune(make, space, x, processes=1)
    assert [each.config for each in ranking] == [{"start": 8, "flips": False}]
    assert {rejection.kind for rejection in ranking.rejected} == {"chip"}
    assert len(smalti.tune(make, space, x, processes=1, pipeline="legalize-mosaic")) == 2


@pytest.mark.parametrize(
    ("name", "statuses", "said"),
    [("plain", (0, 0), "inside the portable subset"), ("regroup", (0, 1), "1 risk"), ("backwards", (1, 1), "1 error")],
)
def test_the_command(name, statuses, said, tmp_path, capsys):
    (tmp_path / "program.py").write_text(PROGRAM)
    words = ["check", f"{tmp_path / 'program.py'}:{name}", "f32[10,36]", "-t", "v6e"]
    assert (main(words), main([*words, "--strict"])) == statuses
    assert f"v6e: {said}" in capsys.readouterr().out
    assert main([*words, "--json"]) == statuses[0]
    written = json.loads(capsys.readouterr().out)
    assert (written["schema"], written["ok"], len(written["errors"])) == ("smalti-check", not statuses[1], statuses[0])


@pytest.mark.parametrize(("target", "is_checked"), [("7x", True), ("7", False), ("8t", False)])
def test_a_verdict_says_if_no_evidence_is_from_its_chip(target, is_checked):
    fn, x = apply(jnp.exp, ones(16, 128))
    for verdict in smalti.check(fn, x, target=target), smalti.check(smalti.lower(fn, x, target=target)):
        assert verdict.ok and verdict.to_json()["is_checked"] == is_checked
        assert ("no evidence from this chip" in str(verdict)) != is_checked
