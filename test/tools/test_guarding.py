"""`smalti diff`, and the budgets of `smalti report`, with the exit status of each kind of failure."""

import json
import re
from pathlib import Path

import pytest

from tools.test_cli import ROOT, SCALE, keys, programs, smalti  # noqa: F401
from workloads.edits import FASTER, REJECTED, WRONG, write

RELEASED = ROOT / "test/releases/0.1.0/report.json"
SHAPE = "f32[64,256]"


@pytest.fixture
def run(smalti, tmp_path):  # noqa: F811
    for name, edits in {"slow": None, "fast": FASTER, "wrong": WRONG, "rejected": REJECTED}.items():
        write(tmp_path / f"{name}.py", edits)
    return lambda *words, **options: smalti(*(re.sub(r"^:(\w+)", r"\1.py:softmax", str(w)) for w in words), **options)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ([":slow", ":fast", "--max-time=1ms", "--max-vmem=1MiB", "--max-hbm=1MB", "--max-regression=0%"], 0),
        ([":slow", ":rejected"], 3),
        ([":slow", ":wrong", "--max-time=1ns"], 4),
        ([":slow", ":wrong", "--no-values"], 0),
        ([":slow", ":wrong", "--values-at", "f32[16,128]"], 0),
        ([":slow", ":fast", "--no-values", "--max-time=1ns"], 5),
        ([":slow", ":fast", "--no-values", "--max-vmem=1KiB"], 6),
        ([":slow", ":fast", "--no-values", "--max-hbm=1KiB"], 6),
        ([":fast", ":slow", "--no-values", "--max-regression=5%"], 7),
        ([":slow", ":slow", "--no-values", "--set=rows=32", "--new-set=rows=8", "--max-regression=5%"], 7),
    ],
)
def test_each_kind_of_failure_has_its_status(run, words, status):
    result = run("diff", *words[:2], SHAPE, *words[2:], "--json", "diff.json")
    assert result.status == status and ("smalti: error:" in result.err) == bool(status)
    assert result.lines[0] == "softmax on v5e"
    assert bool(json.loads(Path("diff.json").read_text())["failures"]) == bool(status)


def test_every_field_of_the_json_is_documented(run):
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("diff.md", "report-json.md"))
    documented = set(re.findall(r"`(\w+)`", text))
    assert keys(json.loads(run("diff", ":slow", ":wrong", SHAPE, "--json").out)) - documented == set()


def test_a_report_is_guarded_by_its_budget_and_its_baseline(run):
    assert run("report", ":fast", SHAPE, "-t", "v5e,v6e", "--json", "base.json").status == 0
    guard = SHAPE, "-t", "v6e,v5e", "--baseline", "base.json", "--max-regression", "1%"
    assert run("report", ":fast", *guard).status == 0
    slower = run("report", ":slow", *guard)
    assert slower.status == 7 and len(slower.err.splitlines()) == 2 and "Predicted time" in slower.out
    assert run("report", ":slow", *guard, "--max-vmem", "1KiB").status == 6
    assert run("report", SCALE, "--max-time", "1ns").status == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_report_reads_the_same_however_it_is_saved(run, encoding):
    text = run("report", SCALE, "--json").out
    Path("my report.JSON").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    result = run("diff", "my report.JSON", "-", "--markdown", stdin=text.encode(encoding))
    assert result.status == 0 and "**The predicted time is the same.**" in result.out


def test_each_checkout_imports_its_own_modules(run):
    for folder, edits in ("before", None), ("after", FASTER):
        write(Path(folder, "shared_kernels.py"), edits)
        Path(folder, "model.py").write_text("from shared_kernels import softmax")
    result = run("diff", "before/model.py:softmax", "after/model.py:softmax", SHAPE, "--no-values", "--json")
    assert json.loads(result.out)["speedup"] > 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["diff", ":slow"], "required: NEW"),
        (["diff", ":slow", ":fast"], "missing a required argument: 'x'"),
        (["diff", ":slow", ":fast", SHAPE, "--max-time=100"], "is not a time such as 100us"),
        (["diff", ":slow", ":fast", SHAPE, "--tolerance=nan"], "not a number of 0 or more"),
        (["diff", ":slow", ":fast", SHAPE, "--values-at", "f32[8]"], "the old version cannot run: IndexError"),
        (["diff", "-", "-"], "only one version"),
        (["diff", RELEASED, RELEASED, SHAPE], "two reports take no arrays"),
        (["diff", SCALE, SCALE, "bf16[64,256]"], "in blocks of f32[16,256]"),
        (["diff", SCALE, SCALE, "--old-set", "rows=8"], "only a Python function"),
        (["diff", "cut.json", SCALE], "cut.json is not JSON"),
        (["diff", "absent.json", SCALE], "cannot read absent.json"),
        (["diff", "cut.json", SCALE, "--json", "./cut.json"], "would replace the input"),
        (["report", SCALE, "--max-regression=5%"], "need each other"),
        (["report", SCALE, "--max-regression=5%", "--baseline=cut.json", "--json=cut.json"], "would replace the input"),
        (
            ["report", SCALE, "--max-regression=5%", "--baseline", ROOT / "test/releases/0.2.0/verdict.json"],
            "not a report",
        ),
        (["report", SCALE, "--price=v5e=0"], "not a positive number"),
    ],
)
def test_bad_input_gets_one_line(run, words, message):
    Path("cut.json").write_text('{"schema": "smalti-rep')
    result = run(*words)
    assert result.status == 1 and message in result.err and len(result.err.splitlines()) == 1
    assert Path("cut.json").read_text() == '{"schema": "smalti-rep'
