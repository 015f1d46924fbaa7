"""`compare` puts predictions beside a profile's times, and `calibrated` fits the constants that those determine."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.profiles import ProfileError
from smalti.profiles.fitting import fit
from smalti.targets import CalibratedTarget, get_target
from smalti_tools.cli import main
from workloads.profiles import Run, back_to_back, write_trace, write_xplane

V6E = get_target("v6e")
BIG, WEIGHTS = "f32[8192,8192]{1,0:T(8,128)}", "bf16[8192,8192]{1,0:T(8,128)(2,1)}"
HBM_US = 2 * 8192 * 8192 * 4 / V6E.hbm_bytes_per_second * 1e6
"""The time to read and write a `BIG` at the peak rate."""
MATMUL_FLOPS = 2 * 8192**3
MODULE = f"""HloModule jit_step, is_scheduled=true
%body {{
  %a = {WEIGHTS} parameter(0)
  ROOT %dot = {WEIGHTS} dot(%a, %a), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
}}
ENTRY %main {{
  %x = {BIG} parameter(0)
  %w = {WEIGHTS} parameter(1)
  %negate = {BIG} negate(%x)
  %fusion.1 = {WEIGHTS} fusion(%w), kind=kOutput, calls=%body
  ROOT %both = ({BIG}, {WEIGHTS}) tuple(%negate, %fusion.1)
}}"""
NEGATE = f"%negate = {BIG} negate({BIG} %x)"
MATMUL = f"%fusion.1 = {WEIGHTS} fusion({WEIGHTS} %w), kind=kOutput, calls=%body"
KERNEL = '%{} = f32[512,128]{{1,0}} custom-call(f32[512,128]{{1,0}} %x), custom_call_target="tpu_custom_call"'


def device(ops, runs=1, module="jit_step(1)"):
    length = sum(op[1] for op in ops)
    return {
        "/device:TPU:0": {"XLA Modules": back_to_back([(module, length)] * runs), "XLA Ops": back_to_back(ops * runs)}
    }


def named(rows):
    return {row.name: row for row in rows}


@pytest.fixture
def step(tmp_path):
    ops = [(NEGATE, 2 * HBM_US, {"tf_op": "jit(step)/jvp(block)/norm/neg:"}), (MATMUL, 3000, {"tf_op": "block/dot:"})]
    return write_xplane(tmp_path / "a b.xplane.pb", device(ops, runs=3), hlo={"jit_step(1)": MODULE})


def test_a_whole_module_gives_each_op_its_prediction(step):
    comparison = smalti.compare(step)
    own = smalti.estimate(MODULE, target="v6e").instructions
    assert comparison.system.chip == V6E
    assert [(row.name, row.bound, row.calls) for row in comparison.ops] == [
        ("fusion.1", "matrix", 3),
        ("negate", "HBM", 3),
    ]
    matmul, negate = comparison.ops
    assert (matmul.measured, matmul.predicted) == pytest.approx((0.009, 3 * own["fusion.1"].seconds))
    assert 0.5 < negate.ratio < 0.7 and negate.gap == negate.measured - negate.predicted
    scopes = {row.name: row.predicted for row in comparison.scopes}
    assert scopes == pytest.approx({"block": comparison.total.predicted, "block/norm": negate.predicted})
    assert str(comparison).index("fusion.1") < str(comparison).index("negate")


def test_an_ops_own_line_predicts_what_its_module_would(step, tmp_path):
    path = write_trace(
        tmp_path / "a.trace.json.gz", device([(NEGATE, 1), (MATMUL, 1, {"model_flops": MATMUL_FLOPS})], 3)
    )
    alone, whole = named(smalti.compare(path, target="v6e").ops), named(smalti.compare(step).ops)
    assert alone["negate"].predicted == pytest.approx(whole["negate"].predicted)
    assert alone["fusion.1"].predicted == pytest.approx(whole["fusion.1"].predicted, rel=0.15)


def test_lines_that_need_more_than_their_operands(tmp_path):
    row = "f32[8,8192]{1,0:T(8,128)}"
    ops = [
        (f"%slice = {row} fusion({BIG} %x, s32[] %i), kind=kLoop, calls=%f", 1, {"bytes_accessed": 2 * 8 * 8192 * 4}),
        (f"%reduce = {row} fusion({BIG} %x, s32[] %i), kind=kLoop, calls=%g", 1),
        (f"%psum = {BIG} all-reduce({BIG} %x), channel_id=7, replica_groups=[1,4]<=[4], to_apply=%add.3", 1),
    ]
    rows = named(smalti.compare(write_xplane(tmp_path / "a.xplane.pb", device(ops))).ops)
    assert rows["slice"].predicted < HBM_US / 50e6 < HBM_US / 2e6 < rows["reduce"].predicted
    assert rows["psum"].bound == "interconnect"


def test_what_cannot_be_predicted_is_said_and_left_out_of_the_ratio(tmp_path):
    ops = [
        (NEGATE, 2 * HBM_US),
        (KERNEL.format("attention.3"), 900),
        (KERNEL.format("attention.4"), 900),
        (f"%copy-done = {BIG} copy-done(({BIG}, {BIG}, u32[]) %copy-start)", 7),
        (MATMUL, 6),
        (f"%wrong = {BIG} transpose(f32[3] %x), dimensions={{4}}", 5),
        (f"%cut = {BIG} add({BIG} %a, f32[81", 4),
    ]
    comparison = smalti.compare(write_xplane(tmp_path / "a.xplane.pb", device(ops)))
    assert [row.predicted is None for row in comparison.ops] == [False] + [True] * 6
    assert comparison.total.ratio == pytest.approx(comparison.ops[0].ratio)
    assert [(row.name, row.calls, row.gap) for row in comparison.kernels] == [("attention", 2, None)]
    reasons = "give the program", "asynchronous", "what they compute", "transpose ops", "cut short"
    assert all(reason in note for reason, note in zip(reasons, comparison.notes, strict=True))


def test_a_module_that_cannot_be_costed_gives_way_to_the_lines_with_a_note(step):
    profile = smalti.read_profile(step)
    modules = {name: dataclasses.replace(module, proto=b"\x0a\x01x") for name, module in profile.modules.items()}
    comparison = smalti.compare(dataclasses.replace(profile, modules=modules))
    assert named(comparison.ops)["negate"].predicted and "predicted one by one" in comparison.notes[-1]


def scale(x_ref, o_ref):
    o_ref[...] = 2 * x_ref[...]


def model(x):
    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
    with jax.named_scope("layer"):
        x = pl.pallas_call(scale, x, grid=(64,), in_specs=[spec], out_specs=spec, name="small blocks")(x)
    return jnp.sin(pl.pallas_call(scale, x)(x))


def model_profile(path):
    first = KERNEL.format("small_blocks.1"), 40, {"tf_op": "jit(model)/layer/small blocks/pallas_call:"}
    devices = device([first, (KERNEL.format("model.2"), 3)], runs=5, module="jit_model(7)")
    devices["/device:TPU:0"]["XLA Modules"].append(Run("jit_other(8)", 1000, 9000))
    devices["/device:TPU:0"]["XLA Ops"].append(Run(NEGATE, 1000, 9000))
    return write_trace(path / "a.trace.json.gz", devices)


def test_a_program_predicts_its_kernels_scopes_and_total(tmp_path):
    x = jax.ShapeDtypeStruct((512, 128), jnp.float32)
    comparison = smalti.compare(model_profile(tmp_path), model, x, target="v5e")
    estimate = smalti.estimate(model, x, target="v5e")
    total = comparison.total
    assert (total.name, total.calls) == ("jit_model(7)", 5) and "jit_other(8)" in comparison.notes[0]
    assert (total.measured, total.predicted) == pytest.approx((215e-6, 5 * estimate.seconds))
    predicted = {row.name: row.predicted for row in comparison.kernels}
    assert predicted == pytest.approx({kernel.name: 5 * kernel.seconds for kernel in estimate.kernels})
    assert named(comparison.scopes)["layer"].predicted == pytest.approx(5 * estimate.scopes["layer"].seconds)


def test_a_kernel_in_the_profiles_module_needs_no_program(tmp_path):
    x = jax.ShapeDtypeStruct((512, 128), jnp.float32)
    with smalti.as_chip("v6e"):
        text = jax.jit(model).trace(x).lower(lowering_platforms=("tpu",)).as_text(dialect="hlo")
    text = re.sub(r"HloModule \w+", r"\g<0>, is_scheduled=true", text)
    calls = [(KERNEL.format(name), 9) for name in re.findall(r"([\w.]+) = \S+ custom-call", text)]
    path = write_xplane(tmp_path / "a.xplane.pb", device(calls, runs=2), hlo={"jit_step(1)": text})
    predicted = sorted(row.predicted for row in smalti.compare(path).ops)
    kernels = smalti.estimate(model, x, target="v6e").kernels
    assert predicted == pytest.approx(sorted(2 * kernel.seconds for kernel in kernels), rel=0.05)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("TPU v5 Lite", "v5e"), ("TPU v5", "v5p"), ("TPU v5p", "v5p"), ("TPU v4", "v4"), ("TPU v7x", "7x")],
)
def test_the_chip_comes_from_the_profile(tmp_path, kind, name):
    assert smalti.compare(write_xplane(tmp_path / "a.xplane.pb", device([("op", 1)]), kind)).system.name == name


def test_the_chip_is_never_guessed(tmp_path, step):
    with pytest.raises(ProfileError, match="does not name its chip"):
        smalti.compare(model_profile(tmp_path))
    with pytest.raises(ProfileError, match="TPU v3, which smalti does not know"):
        smalti.compare(write_xplane(tmp_path / "a.xplane.pb", device([("op", 1)]), "TPU v3"))
    with pytest.raises(ProfileError, match="is from a v6e, and the target v5e is another chip"):
        smalti.compare(step, target="v5e")
    with pytest.raises(ProfileError, match=r"no module 'jit_f'; it has jit_step\(1\)"):
        smalti.compare(step, module="jit_f")


def test_calibration_recovers_the_constants_behind_a_profile_and_no_others(tmp_path):
    def line(rows):
        array = f"f32[{rows},8192]{{1,0:T(8,128)}}"
        return f"%negate.{rows} = {array} negate({array} %x)"

    path, lines = tmp_path / "a.xplane.pb", [line(8 << power) for power in range(11)]
    real = {"hbm_efficiency": 0.6, "fusion_dma_seconds": 2e-6}
    rows = smalti.compare(
        write_xplane(path, device([(text, 1) for text in lines])), target=CalibratedTarget.of(V6E, real)
    ).ops
    times = {row.name: row.predicted * 1e6 for row in rows} | {"negate.256": 300}  # One op is far off the model.
    comparison = smalti.compare(write_xplane(path, device([(text, times[text.split()[0][1:]]) for text in lines])))
    chip = comparison.calibrated()
    assert chip.fitted == pytest.approx(real, rel=0.03)
    assert comparison.on(chip).median_error < 0.02 < 0.2 < comparison.median_error
    assert "hbm_efficiency" in str(chip) and comparison.on(chip).calibrated().fitted == chip.fitted


def test_a_programs_kernel_calibrates_the_kernel_model(tmp_path):
    def copy(x):
        spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(scale, x, grid=(64,), in_specs=[spec], out_specs=spec)(x)

    x = jax.ShapeDtypeStruct((512, 128), jnp.float32)
    real = 1.5 * smalti.estimate(copy, x, target="v6e").seconds
    path = write_xplane(tmp_path / "a.xplane.pb", device([(KERNEL.format("copy.1"), real * 1e6)], runs=4))
    chip = smalti.compare(path, copy, x).calibrated()
    assert len(chip.fitted) == 1
    assert smalti.estimate(copy, x, target=chip).seconds == pytest.approx(real, rel=0.03)


def test_the_fit_leaves_alone_what_the_times_cannot_tell_apart_and_stays_below_the_peak():
    def predict(chip):
        return np.arange(1.0, 9) / chip.constants.hbm_efficiency / chip.constants.matrix_efficiency**0.5

    assert fit(V6E, predict(V6E) * 2, predict).fitted == pytest.approx(
        {"hbm_efficiency": V6E.constants.hbm_efficiency / 2}, rel=0.01
    )
    assert fit(V6E, predict(V6E) / 9, predict).fitted == {"hbm_efficiency": 1, "matrix_efficiency": 1}
    assert fit(V6E, predict(V6E) * 1.005, predict).fitted == {}


def test_the_command_compares_and_writes_a_target_for_the_others(step, tmp_path, capsys):
    file = tmp_path / "My chip, fitted.json"
    assert main(["compare", str(step), "--calibrate", str(file)]) == 0
    printed = capsys.readouterr().out
    assert "Largest gaps by scope" in printed and "matrix_efficiency" in printed and "median error goes" in printed
    assert main(["compare", str(step), "--target", str(file), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["target"].startswith("v6e-calibrated")
    assert result["ops"][0]["name"] == "negate"  # Two ops determine one constant, which is for the larger error.
    assert result["ops"][1]["ratio"] == pytest.approx(1, abs=0.05)


def test_the_command_does_not_write_over_the_profile(step):
    assert main(["compare", str(step.parent), "--json", str(step)]) == 1
    assert smalti.read_profile(step).ops


def test_the_command_takes_a_program(tmp_path, capsys):
    assert main(["compare", str(model_profile(tmp_path)), f"{__file__}:model", "f32[512,128]", "-t", "v5e"]) == 0
    assert "5 runs of jit_model(7) on v5e" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "does not name its chip"),
        ([f"{__file__}:model", "f32[512,128]"], "does not name its chip"),
        (["-t", "h100"], "is a GPU"),
        (["-t", "v5e", "--module", "jit_model"], "nothing to calibrate to"),
        (["-t", "v5e", "--trips", "3"], "need a PROGRAM"),
    ],
)
def test_a_command_that_fails_keeps_the_old_target(tmp_path, capsys, words, message):
    file = tmp_path / "chip.json"
    file.write_text("old")
    assert main(["compare", str(model_profile(tmp_path)), *words, "--calibrate", str(file)]) == 1
    assert message in capsys.readouterr().err and file.read_text() == "old"
