"""The `smalti` command, run in this process so that JAX is imported once."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from smalti import lower
from smalti_tools.cli import main
from smalti_tools.cli.programs import load_function

ROOT = Path(__file__).parents[2]
SOFTMAX = f"{ROOT / 'examples/softmax.py'}:softmax"
SCALE = ROOT / "examples/scale.mlir"
PROGRAMS = """
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl
print("loading")

def mlp(x, w):
    return jnp.tanh(x @ w)

def double(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2
    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

def pick(x, row):
    def kernel(row_ref, x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(row_ref[0], 1), :]
    from jax.experimental.pallas import tpu
    specs = [pl.BlockSpec(memory_space=tpu.SMEM), pl.BlockSpec(memory_space=tpu.VMEM)]
    return pl.pallas_call(kernel, in_specs=specs, out_shape=jax.ShapeDtypeStruct((1, 128), x.dtype))(row, x)

def converted(dtype, scale):
    def kernel(x_ref, out_ref):
        out_ref[...] = (x_ref[...] * scale).astype(dtype)
    return lambda x: pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, dtype))(x)

for name in "float8_e5m2", "float8_e4m3fn", "float4_e2m1fn", "bfloat16", "int8":
    globals()[name], globals()[f"zeros_{name}"] = converted(name, 1), converted(name, 0)

def attend(x):
    def kernel(x_ref, out_ref):
        weights = jnp.exp(x_ref[...] @ x_ref[...] / 16)
        out_ref[...] = weights @ x_ref[...] / weights.sum(1, keepdims=True)
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

def attention(x):
    return jax.nn.softmax(jnp.dot(x, x) / 16) @ x

def halve(x):
    return jax.lax.while_loop(lambda y: y.sum() > 1, lambda y: y @ y / 2, x)

def make(width):
    return lambda x: x[:, :width] @ x[:width]

def batched(batch):
    return mlp, jax.ShapeDtypeStruct((batch, 512), "float32"), jax.ShapeDtypeStruct((512, 512), "float32")

@jax.named_scope("sum")
def summed(x):
    mesh, whole = jax.sharding.AbstractMesh((8,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P()
    return jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(x)

def total(x):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())(x)

def broken(x):
    raise ValueError("no good")

def marked(x):
    return x.at[0].set(1)

def doubled_by_host(x):
    return x.at[0].mul(2) if x[0] > 0 else x

def plus_one(x):
    return x + 1

constant = 3
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    file = tmp_path_factory.mktemp("programs") / "prögrams.py"
    file.write_text(PROGRAMS, encoding="utf-8")
    return file


@pytest.fixture
def smalti(capfd, monkeypatch, tmp_path, programs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "160")

    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([re.sub("^@", f"{programs}:", str(word)) for word in words])
        out, err = capfd.readouterr()
        return SimpleNamespace(
            status=status, out=out, err=err, lines=[" ".join(line.split()) for line in out.split("\n")]
        )

    return run


def test_the_verdict_comes_before_the_lines(smalti):
    lines = smalti("report", SOFTMAX, "f32[4096,1024]").lines
    assert lines[0] == "softmax on v5e"
    assert lines[1].startswith("Predicted time") and lines[2].startswith("Range")
    assert lines[3] == "Bound by grid overhead"
    assert re.fullmatch(r"VMEM \d+ KiB of 16 MiB", lines[6])
    assert any(line.endswith("softmax.py:14 weights = jnp.exp(x - peak)") for line in lines[7:])
    assert "512 grid steps" in " ".join(lines)


def test_targets_stand_side_by_side(smalti):
    lines = smalti("report", "@mlp", "bf16[4096,4096]", "bf16[4096,4096]", "-t", "v5e,V6E", "-t", "h100").lines
    assert (lines[1], lines[4]) == ("v5e v6e h100", "Bound by matrix (MXU) matrix (MXU) matrix")


def test_a_function_with_no_source_of_the_users_is_not_blamed_on_smalti(smalti):
    result = smalti("report", "jax.nn:softmax", "f32[128,128]", "--json", "report.json")
    (target,) = json.loads(Path("report.json").read_text())["targets"]
    assert {each["file"] for each in target["lines"] + target["live"]} == {""}
    assert ".py" not in result.out and "exponential" in result.out


def test_a_kernel_that_does_not_fit_says_so(smalti):
    out = smalti("report", SOFTMAX, "f32[4096,1024]", "--set", "rows=2048").out
    assert "is over 16 MiB" in out and out.count("set vmem_limit_bytes=") == 1


def test_json_is_all_that_goes_to_stdout(smalti):
    report = json.loads(smalti("report", "@mlp", "f32[64,256]", "f32[256,32]", "--json").out)
    (target,) = report["targets"]
    assert (report["schema"], report["version"], report["name"]) == ("smalti-report", 1, "mlp")
    assert (target["matmul_flops"], target["transcendentals"]) == (2 * 64 * 256 * 32, 64 * 32)


def keys(value):
    if isinstance(value, list):
        return set().union(*map(keys, value))
    by_name = ("unit_seconds", "work", "config", "ici_bytes", "ici_latency")
    return (
        set(value).union(*(keys(value[key]) for key in value if key not in by_name))
        if isinstance(value, dict)
        else set()
    )


def test_every_field_of_the_json_is_documented(smalti):
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/report-json.md").read_text(encoding="utf-8")))
    commands = ["report", SCALE], ["report", "@halve", "f32[8,8]"], ["tune", "@make", "f32[8,8]", "--space=width=4,x"]
    assert keys([json.loads(smalti(*words, "--json").out) for words in commands]) - documented == set()


def test_a_loop_of_unknown_length_is_flagged_until_it_has_a_count(smalti):
    assert any(line.startswith("Unknown trip count at") for line in smalti("report", "@halve", "f32[8,8]").lines)
    (target,) = json.loads(smalti("report", "@halve", "f32[8,8]", "--trips=7", "--json").out)["targets"]
    assert (target["unknowns"], target["matmul_flops"]) == ([], 7 * 2 * 8**3)


def test_a_run_supplies_the_count(smalti):
    (target,) = json.loads(smalti("report", "@halve", "f32[8,8]=0.125", "--run", "--json").out)["targets"]
    assert (target["unknowns"], target["matmul_flops"]) == ([], 2 * 2 * 8**3)


def test_tokens_and_prices_give_the_price_of_a_million_tokens(smalti):
    words = "report", SCALE, "-t", "v5e,v6e", "--tokens", "1e3", "--price", "V6e=3.6", "--json"
    unpriced, priced = json.loads(smalti(*words).out)["targets"]
    assert unpriced["price"] is None and priced["price_per_million_tokens"] == pytest.approx(priced["seconds"])


def test_a_file_reads_the_same_however_it_is_saved(smalti):
    def figures(data):
        (target,) = json.loads(smalti("report", "-", "--json", stdin=data).out)["targets"]
        return target

    clean = figures(SCALE.read_bytes())
    assert clean["bytes_accessed"] == 2 * 64 * 256 * 4
    assert figures(SCALE.read_text().replace("\n", "\r\n").encode("utf-8-sig")) == clean


def test_names_cannot_drive_the_terminal(smalti):
    hostile = SCALE.read_text().replace("@scale", r'@"[bold]\1B[2J核"').replace("%wide :", "%wide // [/x]\x1b[H\n:")
    out = smalti("report", "-", stdin=hostile.encode()).out
    assert "\x1b" not in out and r"[bold]\x1b[2J核" in out and r"[/x]\x1b[H" in out


def test_the_ir_after_each_pass_goes_to_a_folder(smalti):
    assert smalti("report", SOFTMAX, "f32[8,128]", "--dump-to", "ir", "-t", "v6e").status == 0
    (last,) = Path("ir/v6e").rglob("*apply-vector-layout.mlir")
    assert "vector<8x128xf32>" in last.read_text()


@pytest.mark.parametrize("flags", [[], ["--no-lowering"], ["--checks", "-t", "v6e"]])
def test_run_gives_the_numbers(smalti, flags):
    x = np.random.default_rng(0).normal(size=(12, 200)).astype(np.float32)
    np.save("x.npy", x)
    result = smalti("run", SOFTMAX, "x.npy", "-o", "y.npz", "--reference", "jax.nn:softmax", *flags)
    assert result.status == 0 and result.lines[1].startswith("0 f32[12,200]")
    np.testing.assert_allclose(np.load("y.npz")["arr_0"], jax.nn.softmax(x), rtol=1e-5)


@pytest.mark.parametrize("function", ["@marked", "@doubled_by_host"])
def test_run_gives_jax_arrays_to_the_function_and_its_reference(smalti, function):
    assert smalti("run", function, "f32[4]=3", "--reference", function).status == 0


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("array", "status", "message"),
    [
        ("i64[2]=1,4294967297", 1, "4294967297 becomes 1"),
        ("u64[2]=1,18446744073709551615", 1, "18446744073709551615 becomes 4294967295"),
        ("f64[1]=1e300", 1, "1e+300 becomes inf"),
        (np.int64([[5], [-(2**31) - 1]]), 1, "-2147483649 becomes 2147483647"),
        (np.complex128([1e100j]), 1, "would be cut"),
        ("f8_e8m0fnu[1]=-1", 1, "cannot hold -1"),
        (np.float64([0.1]), 0, "array 1, f64[1], is rounded to f32[1]"),
        ("bf16[1]=257", 0, "holds 257 as 256"),
        ("f32[1]=1e-60", 0, "holds 1e-60 as 0"),
        ("i64[2]=-7,2147483647", 0, None),
        ("f32[1]=0.1", 0, None),
        (np.float64([0.5, np.nan, np.inf]), 0, None),
    ],
)
def test_an_input_that_would_be_cut_gets_a_message(smalti, command, array, status, message):
    if isinstance(array, np.ndarray):
        np.save("x.npy", array)
    result = smalti(command, "@marked", array if isinstance(array, str) else "x.npy")
    assert result.status == status
    assert message in result.err if message else "smalti:" not in result.err


def test_run_compares_all_64_bits(smalti):
    with jax.enable_x64(True):
        result = smalti("run", "@plus_one", f"i64[1]={2**60}", "--reference", "jax.numpy:abs")
    assert result.status == 1 and "over the tolerance of 0" in result.err


def test_run_takes_a_mosaic_file(smalti):
    assert smalti("run", SCALE, "f32[64,256]=2").lines[1] == "0 f32[64,256] 1024 1024 1024 0"
    assert smalti("run", SCALE).lines[1].startswith("0 f32[64,256]")


def test_run_takes_a_program_whose_kernel_is_in_a_loop(smalti, programs):
    double = load_function(f"{programs}:double")
    lowered = lower(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: double(x), x), np.ones((8, 128), np.uint32))
    assert "0 u32[8,128] 8 8 8 0" in smalti("run", "-", "u32[8,128]=1", stdin=str(lowered.module).encode()).lines


def test_run_repeats_for_a_seed(smalti):
    first, again, other = (smalti("run", "@double", "bf16[16,128]", f"--seed={seed}").out for seed in (1, 1, 2))
    first = first.removeprefix("loading\n")  # The program prints that if no test has loaded it yet.
    assert first == again != other


def test_run_with_checks_names_the_line(smalti):
    assert smalti("run", "@pick", "f32[8,128]", "i32[1]=7", "--checks").status == 0
    result = smalti("run", "@pick", "f32[8,128]", "i32[1]=8", "--checks")
    assert result.status == 1 and "prögrams.py:16" in result.err and "Traceback" not in result.err


def test_tune_ranks_and_says_what_it_dropped(smalti):
    result = smalti("tune", SOFTMAX, "f32[4096,1024]", "--space", "rows=8,7,256,4096", "--json", "t.json")
    ranking = json.loads(Path("t.json").read_text())
    assert [each["config"]["rows"] for each in ranking["candidates"]] == [256, 8]
    assert [(each["config"]["rows"], each["kind"]) for each in ranking["rejected"]] == [(7, "kernel"), (4096, "vmem")]
    assert result.lines[1].endswith("rows=256") and result.lines[3].startswith("dropped rows=7: ")


def test_tune_takes_a_function_that_makes_functions(smalti):
    assert smalti("tune", "@make", "f32[2048,2048]", "--space", "width=2048,128").lines[1].endswith("width=128")


def test_a_system_on_the_command_line(smalti):
    spelled, flagged = (
        smalti("report", "@summed", "bf16[4096,4096]", *words, "--json", "--trace", "trace.json")
        for words in (["-t", "2xv5e:2x2"], ["--slices", "2", "--topology", "2x2"])
    )
    (target,) = json.loads(spelled.out)["targets"]
    assert spelled.out == flagged.out and (target["target"], target["fits"]) == ("2xv5e:2x2", True)
    assert target["scopes"]["sum"]["seconds"] == target["seconds"] and target["advice"][0]["kind"] == "exposed"
    assert "data-centre network" in Path("trace.json").read_text()
    assert {"Advice", "In HBM at the peak", "Fits yes"} < set(smalti("report", "@summed", "bf16[4096,4096]").lines)
    for words, message in (["--slices", "0"], "at least one slice"), (["-t", "3xv5e"], "do not go into 3 equal slices"):
        result = smalti("report", "@summed", "bf16[8,128]", *words)
        assert result.status and message in result.err and "Traceback" not in result.err


def test_a_command_starts_jax_with_the_devices_that_it_is_asked_for(programs):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    words = "run", f"{programs}:total", "f32[32,128]=1", "--devices", "4"
    script = "import sys; from smalti_tools.cli import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", script, *words], env=environment, capture_output=True, text=True)
    assert result.stdout.split()[-6:] == ["0", "f32[8,128]", "4", "4", "4", "0"], result.stderr


def test_the_flag_for_devices_overrides_the_variable(smalti, monkeypatch):
    monkeypatch.setenv("SMALTI_DEVICES", "2")
    before = jax.device_count(), dict(os.environ)
    for flags, count in ([], 2), (["--devices=4"], 4):
        (target,) = json.loads(smalti("report", "@total", f"f32[{8 * count},128]", *flags, "--json").out)["targets"]
        assert target["devices"] == count
    assert (jax.device_count(), dict(os.environ)) == before


def test_check_takes_several_targets(smalti):
    words = "check", SOFTMAX, "f32[4096,1024]", "--set", "rows=1280", "-t", "v5e,v6e"
    result = smalti(*words, "--json", "verdicts.json")
    assert result.status == 1 and result.lines[-4] == "on: v5e"
    assert result.lines[-3].startswith("v5e: 1 error") and result.lines[-2] == "v6e: inside the portable subset"
    written = json.loads(Path("verdicts.json").read_text())
    assert not written["ok"]
    assert [(each["target"], each["ok"]) for each in written["targets"]] == [("v5e", False), ("v6e", True)]


def test_tune_takes_a_function_that_makes_its_arguments_too(smalti):
    assert smalti("tune", "@batched", "--space", "batch=8,4096", "--per", "batch").lines[1].endswith("batch=4096")


def test_targets_are_listed(smalti):
    assert "v5e (default) 1 197 394 17 820 128 16" in smalti("targets").lines
    assert [chip["name"] for chip in json.loads(smalti("targets", "--json").out)["tpus"]][:2] == ["v4", "v5e"]


def test_every_layout_in_an_error_is_drawn_for_its_vector(smalti):
    error = 'relayout of vector<3x130xf32>: #tpu.vpad<"32,{6,0},(8,128)"> to #tpu.vpad<"32,{*,0},(8,128)">'
    lines = smalti("explain-layout", error).lines
    assert lines[0] == "32,{6,0},(8,128) for f32[3,130]: 4 vregs, 9.5% full"
    assert "32,{*,0},(8,128) for f32[3,130]: 2 vregs, 51% full" in lines
    assert f"0 |={'.' * 47}| [2, 128:130]" in lines
    assert "1 vreg, 100% full" in smalti("explain-layout", "32,{0,0},(16,128)", "--target", "8t").lines[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["repot"], "did you mean 'report'?"),
        (["report"], "required: PROGRAM"),
        (["report", SCALE, "--jsno"], "did you mean '--json'?"),
        (["report", SCALE, "-t", "v6"], "did you mean 'v6e'?"),
        (["report", SCALE, "-t", "h100"], "needs a TPU target"),
        (["report", SCALE, "f32[8]"], "has its shapes already"),
        (["report", SCALE, "--trips=many"], "--trips takes"),
        (["report", SCALE, "--trips=a.py:1=2", "--trips=a.py:1=3"], "two counts"),
        (["report", SCALE, "--json", "absent/r.json"], "cannot write absent/r.json"),
        (["report", "@mlp", "--html", "f32[8,8]"], "as the file to write"),
        (["report", "absent.mlir"], "cannot read absent.mlir"),
        (["report", "-"], "the input is empty"),
        (["report", sys.executable], "neither UTF-8 text nor MLIR bytecode"),
        (["report", "absent.py:f"], "no such file"),
        (["report", "absent.module:f"], "No module named 'absent'"),
        (["report", "@mpl"], "did you mean 'mlp'?"),
        (["report", "@constant"], "is not a function"),
        (["report", "@mlp", "f32[8,8]"], "missing a required argument: 'w'"),
        (["report", "@mlp", "f33[8,8]"], "unknown element type 'f33'"),
        (["report", "@double", "f64[8,8]"], "JAX_ENABLE_X64"),
        (["report", "@mlp", "f32[8,8]", "f32[9,9]"], "prögrams.py:7: TypeError"),
        (["report", "@broken", "f32[]"], "ValueError: no good"),
        (["report", SOFTMAX, "f32[8,8]", "--set", "row=8"], "did you mean 'rows'?"),
        (["report", SCALE, "--load-pass-plugin", "absent.py"], "cannot load the plugin"),
        (["run", "@double", "f32[8,128]", "--reference", "jax.numpy:sin"], "over the tolerance"),
        (["run", "@double", "f32[8,128]", "--reference", "jax.numpy:transpose"], "the reference's have [128,8]"),
        (["run", "@double", "f32[100000,100000]"], "past the limit"),
        (["run", "@double", "absent.npy"], "cannot read absent.npy"),
        (["run", "@double", "f32[8,128]", "--pipeline", "csee"], "did you mean 'cse'?"),
        (["run", SCALE, "f32[8,8]", "f32[8,8]"], "takes 1 array (f32[64,256]), not 2"),
        (["run", SCALE, "bf16[64,256]"], "in blocks of f32[16,256]"),
        (["run", ROOT / "test/lit/embedded-kernels/Inputs/exported.mlir", "f32[8]"], "takes f32[16,128], not f32[8]"),
        (["run", SCALE, "--devices", "0"], "--devices must be from 1 to 256"),
        (["run", SCALE, "-t", "v5e,v6e"], "run takes one target"),
        (["tune", SOFTMAX, "f32[64,128]"], "say what to try"),
        (["tune", SOFTMAX, "f32[64,128]", "--space", "rows=7"], "no configuration is left"),
        (["tune", SCALE, "--space", "rows=8"], "needs a Python function"),
        (["explain-layout", "32,{9,0},(8,128)"], "offsets must lie within"),
        (["explain-layout", "32,{0,0},(8,128)", "f32[8]"], "rank 1"),
    ],
)
def test_a_failure_is_short_and_leaves_the_output_alone(smalti, words, message):
    Path("out").write_text("precious")
    output = {"report": ["--html=out"], "run": ["-o", "out"], "tune": ["--json=out"]}.get(words[0], [])
    result = smalti(words[0], *output, *words[1:])
    assert result.status == 1
    assert message in result.err and len(result.err.splitlines()) <= 5
    assert (os.listdir(), Path("out").read_text()) == (["out"], "precious")


def test_commands_that_need_no_jax_do_not_load_it():
    script = """if True:
        import sys
        from smalti_tools.cli import main
        for words in ["targets"], ["explain-layout", "32,{0,0},(8,128)"]:
            assert main(words) == 0
        assert "jax" not in sys.modules
    """
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fn", "float4_e2m1fn", "bfloat16", "int8"])
def test_a_kernel_that_writes_only_zeros_is_not_close_to_its_reference(smalti, dtype):
    assert smalti("run", f"@{dtype}", "f32[64,128]", "--reference", f"@{dtype}").status == 0
    assert smalti("run", f"@zeros_{dtype}", "f32[64,128]", "--reference", f"@{dtype}").status == 1


@pytest.mark.parametrize("numerics", ["chip", "exact"])
def test_a_kernel_may_round_other_values_than_its_reference(smalti, numerics):
    assert smalti("run", "@attend", "f32[128,128]", "--reference", "@attention", f"--numerics={numerics}").status == 0
