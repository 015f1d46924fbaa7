"""The flags of smalti-opt. It runs in this process, which is a hundred times cheaper than starting it."""

import io
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from smalti_tools.opt import main

PLUGIN = f"--load-pass-plugin={Path(__file__).parents[1] / 'lit/smalti-opt/Inputs/plugin.py'}"
TWICE = """func.func @f(%x: i32) -> (i32, i32) {
  %0 = arith.addi %x, %x : i32
  %1 = arith.addi %x, %x : i32
  return %0, %1 : i32, i32
}
"""
FAILING = TWICE.replace("%x, %x :", '%x, %x {test.say = "error"} :')


@pytest.fixture
def opt(capfdbinary, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*words, stdin=TWICE):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        status = main(words)
        out, err = capfdbinary.readouterr()
        return SimpleNamespace(status=status, out=out.decode(), err=err.decode())

    return run


def dumps(text):
    return [line.split("Dump ")[1].split(" //")[0] for line in text.splitlines() if "IR Dump" in line]


def test_passes_run_in_the_order_given_with_either_spelling(opt):
    result = opt("-cse", PLUGIN, "--test-complain=word='a b'", "-test-pipeline=word=x", "-dump-pass-pipeline")
    assert (
        result.err == 'builtin.module(cse,func.func(test-complain{word="a b"}),cse,func.func(test-complain{word=x}))\n'
    )
    assert (result.status, result.out.count("arith.addi")) == (0, 1)


def test_bytecode_goes_to_a_file_and_comes_back(opt):
    assert opt("--emit-bytecode", "-o", "out.bc").status == 0
    assert Path("out.bc").read_bytes().startswith(b"ML\xefR")
    assert opt("out.bc").out == opt().out


def test_printing_flags(opt):
    assert '"arith.addi"(%arg0, %arg0)' in opt("--mlir-print-op-generic").out
    assert 'loc("<stdin>":3:8)' in opt("--mlir-print-debuginfo").out
    assert "loc(" not in opt("--mlir-print-debuginfo=false").out


def test_unregistered_dialects_need_the_flag(opt):
    assert opt(stdin='"foo.bar"() : () -> ()').status == 1
    assert '"foo.bar"' in opt("--allow-unregistered-dialect", stdin='"foo.bar"() : () -> ()').out


def test_serialising_by_hand_round_trips(opt):
    stable = opt("--mosaic-serde=serialize=true").out
    assert "stable_mosaic.arith.addi" in stable
    assert opt("--mosaic-serde=serialize=false", stdin=stable).out == opt(stdin=stable).out != stable


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--mlir-print-ir-before-all", ["Before cse", "Before sccp", "Before test-complain"]),
        ("--mlir-print-ir-after-all", ["After cse", "After sccp", "After test-complain Failed"]),
        ("--mlir-print-ir-before=sccp", ["Before sccp"]),
        ("--mlir-print-ir-after=cse,sccp", ["After cse", "After sccp"]),
        ("--mlir-print-ir-after-change", ["After cse", "After test-complain Failed"]),
        ("--mlir-print-ir-after-failure", ["After test-complain Failed"]),
    ],
)
def test_each_dump_flag_works_alone_and_writes_to_stderr(opt, flag, expected):
    result = opt(PLUGIN, "--cse", "--sccp", "--test-complain", flag, stdin=FAILING)
    assert (result.status, result.out, dumps(result.err)) == (1, "", expected)


def test_dumps_in_a_folder_parse_back(opt):
    result = opt("--sccp", "--cse", "--mlir-print-ir-tree-dir", "ir", stdin=f'module @"../m" {{{TWICE}}}')
    files = sorted(map(str, Path().rglob("*.mlir")))
    assert files == ["ir/builtin_module____m/0_sccp.mlir", "ir/builtin_module____m/1_cse.mlir"]
    assert (opt(files[1]).out, result.err) == (result.out, "")


def test_timing_lists_each_pass(opt):
    report = opt("--cse", "--sccp", "--mlir-timing").err
    assert [line.split()[-1] for line in report.splitlines()[-3:]] == ["cse", "sccp", "Total"]


def test_the_listing_has_summaries_and_options(opt):
    listing = " ".join(opt(PLUGIN, "--list-passes").out.split())
    assert "--test-complain Emits the diagnostic that each op's `test.say` attribute asks for. word=<str>" in listing
    assert "--cost-annotate" in listing and "--cse" in listing
    assert "--mosaic-pipeline" in listing.partition("Pipelines:")[2]


def test_split_parts_keep_their_line_numbers_and_fail_alone(opt):
    text = f"// a heading\n// -----\n{FAILING}// -----\n{TWICE}".replace("\n", "\r\n")
    result = opt(PLUGIN, "--test-complain", "--split-input-file", stdin=text)
    assert result.err.startswith("<stdin>:4:8: error: 'arith.addi': marked 42")
    assert (result.status, result.out.count("func.func @f")) == (1, 1)


@pytest.mark.parametrize(
    ("comment", "complaints"),
    [
        ("expected-warning @+1 {{marked}}", []),
        ("nothing", ["unexpected warning: marked"]),
        ("expected-warning @+1 {{other}}", ["unexpected warning", 'expected warning "other" was not produced']),
        ("expected-warning @+2 {{marked}}", ["unexpected warning", "was not produced"]),
        ("expected-remark @+1 {{marked}}", ["unexpected warning", "expected remark"]),
        ("expected-warning @+1 {{m.*d}}", ["unexpected warning", "was not produced"]),
        ("expected-warning-re @below {{m{{.*}}d}}", []),
        ("expected-warning @next {{marked}}", ["write an expectation as"]),
    ],
)
def test_verify_diagnostics_matches_severity_line_and_text(opt, comment, complaints):
    text = f'// {comment}\nfunc.func @f() attributes {{test.say = "warning"}} {{ return }}\n'
    result = opt(PLUGIN, "--test-complain", "--verify-diagnostics", stdin=text)
    assert result.status == bool(complaints)
    assert all(complaint in line for complaint, line in zip(complaints, result.err.splitlines(), strict=True))


def test_verify_diagnostics_wants_the_notes_too(opt):
    text = "// expected-error @+2 {{marked}}\n" + FAILING
    result = opt(PLUGIN, "--test-complain", "--verify-diagnostics", stdin=text)
    assert (result.status, result.err) == (1, "<stdin>:2:1: error: unexpected note: in this function\n")


def test_a_crashing_pass_shows_its_traceback(opt):
    result = opt(PLUGIN, "--test-crash")
    assert result.status == 1
    assert "error: test-crash raised ZeroDivisionError" in result.err and "return 1 / 0" in result.err


@pytest.mark.parametrize(("flags", "adds"), [([], 2), (["--mlir-pass-pipeline-local-reproducer"], 1)])
def test_a_reproducer_fails_in_the_same_way(opt, flags, adds):
    passes = ["--cse", "--test-complain=word='a \\ b'"]
    first = opt(PLUGIN, *passes, "--mlir-pass-pipeline-crash-reproducer=r.mlir", *flags, stdin=FAILING)
    again = opt(PLUGIN, "r.mlir", "--run-reproducer")
    assert (again.status, os.listdir()) == (1, ["r.mlir"])
    assert first.err.endswith(again.err) and "a \\ b 42" in again.err
    assert Path("r.mlir").read_text().count("arith.addi") == adds


def test_verification_can_wait_for_the_last_pass(opt):
    words = PLUGIN, "--test-break", "--strip-debuginfo", "--mlir-disable-threading", "--mlir-print-ir-module-scope"
    assert "does not verify after test-break" in opt(*words).err
    assert "does not verify after the pipeline" in opt(*words, "--verify-each=false").err


@pytest.mark.parametrize(("stream", "message"), [("stdin", "the input is empty"), ("stdout", "stdout is closed")])
def test_a_closed_stream_is_an_error(stream, message, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        assert main([]) == 1
    assert message in capsys.readouterr().err


def test_success_leaves_no_reproducer(opt):
    assert (opt("--cse", "--mlir-pass-pipeline-crash-reproducer=r.mlir").status, os.listdir()) == (0, [])


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        (["--canonicalise"], TWICE, "did you mean '--canonicalize'?"),
        (["--split-input"], TWICE, "did you mean '--split-input-file'?"),
        (["--mlir-timming=0"], TWICE, "did you mean '--mlir-timing'?"),
        (["--canonicalize{top-down=true}"], TWICE, "--PASS='option=value ...'"),
        (["--verify-execution", "--verify-each=0"], TWICE, "only IR that verifies"),
        (["--test-complain=wrod=x", PLUGIN], TWICE, "did you mean 'word'?"),
        (["--pass-pipeline=builtin.module(cse"], TWICE, "expected ',' or ')'"),
        (["--pass-pipeline=cse", "--cse"], TWICE, "give only one of"),
        (["--load-pass-plugin=absent.py"], TWICE, "no such file"),
        (["--cse", "--mlir-print-ir-after=sse"], TWICE, "did you mean 'cse'?"),
        (["--cse", "--mlir-print-ir-tree-dir=out.mlir"], TWICE, "cannot write"),
        (["--run-reproducer"], TWICE, "records no pipeline"),
        (["absent.mlir"], "", "cannot read absent.mlir: No such file"),
        (["."], "", "cannot read .: Is a directory"),
        (["a.mlir", "b.mlir"], "", "unrecognized arguments: b.mlir"),
        (["-o", "absent/out.mlir"], TWICE, "cannot write absent/out.mlir"),
        (["-o", "."], TWICE, "cannot write ."),
        ([], "", "the input is empty"),
        (["--split-input-file"], "// -----\n", "the input is empty"),
        ([], TWICE[:60], "error: "),
        ([], "\0\1\2", "neither UTF-8 text nor MLIR bytecode"),
        ([PLUGIN, "--test-complain", "--split-input-file"], f"{TWICE}// -----\n{FAILING}", "marked 42"),
    ],
)
def test_a_failure_is_short_and_leaves_the_output_alone(opt, words, stdin, message):
    Path("out.mlir").write_text("precious")
    result = opt("-o", "out.mlir", *words, stdin=stdin)
    assert result.status == 1
    assert message in result.err and len(result.err.splitlines()) <= 3
    assert (os.listdir(), Path("out.mlir").read_text()) == (["out.mlir"], "precious")


def test_damaged_bytecode_never_takes_the_process_down(tmp_path):
    script = """if True:
        import random, sys
        from smalti_tools.opt import main
        assert main([sys.argv[1], "--emit-bytecode", "-o", "whole"]) == 0
        whole, draw = open("whole", "rb").read(), random.Random(0)
        for _ in range(60):
            at = draw.randrange(4, len(whole))
            open("damaged", "wb").write(whole[:at] + draw.randbytes(1) + whole[at + 1 :])
            assert main(["damaged", "-o", "out"]) in (0, 1)
    """
    command = [sys.executable, "-c", script, Path(__file__).parents[2] / "examples/scale.mlir"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    assert "error: " in result.stderr and "Traceback" not in result.stderr


def test_output_goes_through_a_link_and_keeps_its_mode(opt):
    Path("real.mlir").write_text(TWICE)
    Path("real.mlir").chmod(0o640)
    Path("link.mlir").symlink_to("real.mlir")
    assert opt("link.mlir", "--cse", "-o", "link.mlir").status == 0
    assert Path("real.mlir").read_text().count("arith.addi") == 1
    assert Path("real.mlir").stat().st_mode & 0o777 == 0o640


def test_no_pass_loads_jax_and_native_passes_load_no_python_pass():
    script = """if True:
        import sys
        from smalti_tools.opt import main
        assert main(["--cse"]) == 0
        assert not [name for name in sys.modules if name.startswith("smalti_passes.")]
        assert main(["--list-passes"]) == 0
        assert not {"jax", "scipy", "rich"} & set(sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", script], input=TWICE, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
