"""`smalti.diff` on functions, modules and stored reports."""

import dataclasses
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import smalti
from smalti.cost import Estimate, Unknown
from smalti.diffs import Budget, trust
from smalti.diffs.changes import Change, Part, in_source_order
from smalti.diffs.matching import Matcher
from smalti.diffs.stored import ReportError
from smalti.report import report
from workloads.edits import FASTER, REJECTED, WRONG, X, load

RELEASED = Path(__file__).parents[1] / "releases/0.1.0"
MOVES = {(5, 7, "kept"), (6, 0, "removed"), (7, 8, "edited"), (8, 9, "kept"), (0, 10, "added"), (9, 11, "edited")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("versions")


@pytest.fixture(scope="module")
def old(folder):
    return load(folder / "old.py")


@pytest.fixture(scope="module")
def new(folder):
    return load(folder / "new.py", FASTER)


@pytest.fixture(scope="module")
def faster(old, new):
    return smalti.diff(old.softmax, new.softmax, X, target="v6e")


def moves(diff):
    lines = (line for line in diff.lines if line.latest.file)
    return {(getattr(line.old, "line", 0), getattr(line.new, "line", 0), line.status) for line in lines}


def test_one_answer_has_the_speedup_the_values_and_the_verdicts(faster, old, new):
    before, after = (smalti.estimate(each.softmax, X, target="v6e") for each in (old, new))
    assert faster.speedup == before.seconds / after.seconds > 1
    assert faster.values_match is True and not faster.values.is_identical
    assert faster.old.verdict.ok and faster.new.verdict.ok and faster.failures == []
    (kernel,) = faster.kernels
    assert kernel.of("vmem_bytes") == after.vmem_bytes - before.vmem_bytes > 0
    assert sum(line.seconds for line in faster.lines) == pytest.approx(kernel.seconds)
    assert "grid (8,) → grid (2,)" in str(faster) and "new.py:8 (was 7)  weights = jnp.exp(x)" in str(faster)


def test_the_name_stays_a_function(faster):
    assert callable(smalti.diff) and isinstance(faster, smalti.diffs.Diff)


def test_lines_are_matched_across_an_edit_that_moves_them(faster):
    assert moves(faster) == MOVES
    ordered = [getattr(line.new, "line", "gone") for line in in_source_order(faster.lines) if line.latest.file]
    assert ordered == [7, "gone", 8, 9, 10, 11]


def test_lines_that_swap_and_a_renamed_kernel_are_matched(old, folder):
    peak, total = (
        "    peak = jnp.max(x, axis=1, keepdims=True)\n",
        "    total = jnp.sum(weights, axis=1, keepdims=True)\n",
    )
    edits = {peak: "", "x - peak": "x", total: total + peak, "/ total": "/ total + peak", '"softmax"': '"renamed"'}
    diff = smalti.diff(old.softmax, load(folder / "swapped.py", edits).softmax, X, values=False)
    assert {(6, 8, "kept"), (8, 7, "kept")} < moves(diff)
    assert [(kernel.old.name, kernel.new.name) for kernel in diff.kernels] == [("softmax", "renamed")]


def test_a_model_changes_by_scope_and_only_its_edited_part_adds_error(old, new, faster):
    diff = smalti.diff(old.model, new.model, jax.ShapeDtypeStruct((8192, 1024), jnp.float32), values=False)
    scopes = {scope.latest.name: scope for scope in diff.scopes}
    assert scopes["mix"].seconds == pytest.approx(0, abs=1e-12) and scopes["mix"].new.vmem_bytes == 0
    assert scopes["attend"].seconds == pytest.approx(diff.new.estimate.seconds - diff.old.estimate.seconds)
    assert scopes["attend"].of("vmem_bytes") == diff.kernels[0].of("vmem_bytes") > 0
    assert 0 < trust.edited_share(diff.breakdown.program_lines) < 0.5 and diff.is_trusted
    assert diff.values_match is None


def test_a_small_change_is_too_small_to_trust(old, folder):
    edited = load(folder / "edited.py", {"weights / total": "weights / (total + 1e-20)"})
    diff = smalti.diff(old.softmax, edited.softmax, X, values=False)
    low, high = diff.speedup_range
    assert low < diff.speedup < 1 < high and not diff.is_trusted and "too small to trust" in str(diff)
    assert high / low < diff.new.estimate.seconds_range[1] / max(diff.new.estimate.seconds_range[0], 1e-30)


def test_a_guess_that_only_one_version_makes_widens_the_range():
    known = Estimate(seconds=4.0, unit_seconds={"HBM": 4.0}, seconds_range=(3.0, 5.0))
    halved = Estimate(seconds=2.0, unit_seconds={"HBM": 2.0}, seconds_range=(1.5, math.inf))
    assert trust.speedup_range(known, halved, [])[0] > 1
    guessed = dataclasses.replace(halved, unknowns=(Unknown(kind="trip count"),))
    assert trust.speedup_range(known, guessed, [])[0] == 0


def test_a_wrong_version_fails_at_other_shapes_than_the_costed(old, folder):
    large = jax.ShapeDtypeStruct((1 << 20, 1 << 12), jnp.float32)
    wrong = load(folder / "wrong.py", WRONG).softmax
    diff = smalti.diff(old.softmax, wrong, large, values=(X,))
    assert diff.values_match is False and [failure.kind for failure in diff.failures] == ["values"]
    assert (diff.values.difference.index, diff.values.difference.region) == ((16, 0), ((16, 24), (0, 256)))
    assert diff.new.estimate.bytes_accessed == 2 * 4 << 32
    assert "give smaller shapes" in smalti.diff(old.softmax, wrong, large).values.details


def test_a_version_that_pallas_rejects_gets_its_verdict(old, folder):
    rejected = load(folder / "rejected.py", REJECTED).softmax
    diff = smalti.diff(old.softmax, rejected, X)
    assert (diff.speedup, diff.values_match, diff.lines) == (None, None, [])
    assert [failure.kind for failure in diff.failures] == ["rejected"] and "rejected.py" in diff.failures[0].message
    assert all("is rejected" in form for form in (str(diff), diff.to_markdown(), diff.to_html()))
    assert json.loads(json.dumps(diff.to_json()))["new"]["verdict"]["errors"][0]["kind"] == "block"
    assert smalti.diff(rejected, old.softmax, X).failures == []


def test_an_error_that_the_passes_fix_or_that_was_there_is_no_failure(old, folder):
    summed = load(folder / "summed.py", {"weights / total": "jnp.cumsum(weights, axis=0) / total"}).softmax

    def kinds(*versions, **options):
        return [failure.kind for failure in smalti.diff(*versions, X, values=False, **options).failures]

    assert "compiler rejects the new version. Predicted" in str(smalti.diff(old.softmax, summed, X, values=False))
    assert kinds(old.softmax, summed, new_pipeline="legalize-mosaic") == kinds(summed, summed) == []


def test_the_users_own_exception_is_raised(old):
    with pytest.raises(ZeroDivisionError):
        smalti.diff(old.softmax, lambda x: 1 // 0, X)


@pytest.mark.parametrize("part", ["program", "kernel"])
def test_modules_are_run_and_matched_by_their_ops(part, old, new, folder, faster):
    def module(version):
        lowered = smalti.lower(version.softmax if part == "kernel" else version.model, X, target="v6e")
        return lowered.kernels[0].module if part == "kernel" else lowered.module

    diff = smalti.diff(module(old), module(new), target="v6e")
    assert diff.values_match is True and diff.speedup > 1 and moves(diff) >= MOVES
    assert smalti.diff(module(old), module(load(folder / "wrong.py", WRONG))).values_match is False


@pytest.mark.parametrize("as_module", [True, False])
def test_the_old_version_does_not_take_the_text_of_a_file_that_was_edited_since(folder, as_module):
    before, after = (load(folder / "twice.py", edits).softmax for edits in (None, FASTER))
    if as_module:
        diff = smalti.diff(*(smalti.lower(each, X, target="v6e") for each in (before, after)), values=False)
    else:
        diff = smalti.diff(before, after, X, target="v6e", values=False)
    assert {(5, 7), (7, 8), (8, 9), (6, 0)} < {move[:2] for move in moves(diff)} and diff.new.target == "v6e"


def test_a_stored_report_gives_what_its_function_would(folder, faster):
    file = folder / "stored.json"
    file.write_text(json.dumps(report(load(folder / "k.py").softmax, X, target=["v6e", "v5e"]).to_json()))
    edited = load(folder / "k.py", FASTER).softmax
    for diff in smalti.diff(file, edited, X), smalti.diff(str(file), report(edited, X, target="v6e")):
        assert (diff.speedup, diff.speedup_range, diff.values_match) == (faster.speedup, faster.speedup_range, None)
        assert moves(diff) == MOVES
    assert smalti.diff(file, file, target="v5e").notes == []
    assert smalti.diff(file, file).notes == ["there are also figures for v5e, not compared here"]
    with pytest.raises(ReportError, match="no figures for v4, only for v6e, v5e"):
        smalti.diff(file, file, target="v4")


def test_a_chip_without_measurements_is_named_also_from_a_report(old):
    stored = report(old.softmax, X, target="8t").to_json()
    assert "the 8t has no measurements behind its times" in smalti.diff(stored, stored).notes


def test_a_report_of_an_earlier_release_opens():
    diff = smalti.diff(RELEASED / "report.json", RELEASED / "kernel.mlir")
    assert diff.old.estimate.seconds == json.loads((RELEASED / "report.json").read_text())["targets"][0]["seconds"]
    matched = [line for line in diff.lines if line.old and line.new]
    assert len(matched) >= 6 and all(line.old.line == line.new.line for line in matched)
    assert "an earlier smalti costed the old version" in diff.notes[0] and "not recorded" in diff.to_html()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole, _: whole.update(schema="smalti-check"), "is not a report"),
        (lambda whole, _: whole.update(version=2), "upgrade smalti"),
        (lambda whole, _: whole.update(targets=[]), "no targets"),
        (lambda _, program: program.pop("seconds"), r"targets\[0\] has no 'seconds'"),
        (lambda _, program: program.update(seconds="1"), r'targets\[0\].seconds cannot be "1"'),
        (lambda _, program: program.update(seconds=math.nan), "cannot be NaN"),
        (lambda _, program: program.update(seconds=-1), "cannot be -1"),
        (lambda _, program: program["kernels"][0].update(lines=[3]), r"kernels\[0\].lines\[0\] cannot be 3"),
        (lambda _, program: program.update(verdict={"target": "v5e", "errors": [{}]}), "has no 'advice'"),
    ],
)
def test_a_damaged_report_names_the_field(change, message):
    stored = json.loads((RELEASED / "report.json").read_text())
    change(stored, stored["targets"][0])
    with pytest.raises(ReportError, match=message):
        smalti.diff(stored, stored)


def test_a_budget_names_each_limit_that_is_broken():
    old, new = Estimate(seconds=1e-4), Estimate(seconds=1.1e-4, peak_hbm_bytes=2 << 30)
    assert Budget(time="0.11 ms", hbm="2GiB", vmem=0, regression="10%").failures(new, old) == []
    failures = Budget(time="100µs", hbm="2GB", regression=0.09).failures(new, old)
    assert [failure.kind for failure in failures] == ["time", "memory", "regression"]


@pytest.mark.parametrize(
    "limits", [{"time": "100"}, {"time": -1}, {"vmem": "8M"}, {"regression": "5"}, {"hbm": math.nan}]
)
def test_a_budget_without_a_meaning_is_rejected(limits):
    with pytest.raises(ValueError, match="such as"):
        Budget(**limits)


def test_a_removed_first_line_comes_first():
    first, kept = Part(name="a", file="k.py", line=1), Part(name="b", file="k.py", line=2)
    lines = [Change(kept, dataclasses.replace(kept, line=1)), Change(first, None)]
    assert in_source_order(lines) == lines[::-1]


def test_equal_lines_are_told_apart_by_their_neighbours():
    matcher = Matcher(list(enumerate("xaxbx")), list(enumerate("axb")))
    matcher.in_order(lambda item: item[1])
    assert sorted(old[0] for old, new in matcher.result() if new) == [1, 2, 3]


def test_long_sequences_are_matched_near_their_places(monkeypatch):
    monkeypatch.setattr("smalti.diffs.matching._COMPARISONS", 10_000)
    matcher = Matcher(range(1000), [*range(500), -1, -2, *range(500, 1000)])
    matcher.in_order(lambda item: [item])
    assert [pair for pair in matcher.result() if pair[0] != pair[1]] == [(None, -1), (None, -2)]
