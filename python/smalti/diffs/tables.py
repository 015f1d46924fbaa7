"""Words a diff as sentences and tables of plain text, which each output format then lays out."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from smalti.cost import highlights
from smalti.cost.wording import duration, percent, place, size
from smalti.diffs.changes import Change
from smalti.diffs.contents import DiffContents
from smalti.diffs.trust import Margin
from smalti.diffs.versions import Version

_HEADINGS = {"bytes_accessed": "HBM traffic", "vmem_bytes": "VMEM"}
_NOTABLE = 1e-3
"""A change is listed if it is at least this share of the largest figure in its table."""


class Cell(NamedTuple):
    """A text in a table. Its `tone` is "good", "bad" or ""."""

    text: str
    tone: str = ""


class ChangeTable(NamedTuple):
    """A table whose rows have figures, and then a last cell that says what they are of, in the user's own words."""

    title: str
    name: str
    """The user's name that ends the title, if any."""
    headings: list[str]
    rows: list[list[Cell]]
    left_out: int


def title(diff: DiffContents) -> str:
    names = " → ".join(dict.fromkeys([diff.old.name, diff.new.name]))
    return f"{names} on {diff.new.target}"


def outcome(diff: DiffContents) -> Cell:
    """Says how the predicted time changed, whether that can be trusted, and if the new version stops compiling."""
    timing = _timing(diff)
    if diff.new.estimate and any(failure.kind == "rejected" for failure in diff.failures):
        return Cell(f"A TPU's compiler rejects the new version. {timing.text}", "bad")
    return timing


def values(diff: DiffContents) -> Cell:
    is_bad = diff.values.match is False or diff.values.has_failed
    return Cell(str(diff.values), "bad" if is_bad else "good" if diff.values.match else "")


def overview(diff: DiffContents) -> dict[str, list[Cell]]:
    """Returns the whole program's figures by label: the old, the new, and the change."""
    estimates = diff.old.estimate, diff.new.estimate

    def row(figure: str) -> list[Cell]:
        old, new = (None if estimate is None else getattr(estimate, figure) for estimate in estimates)
        change = Cell(_relative(old, new))
        if figure == "seconds":
            change = change._replace(tone=_timing(diff).tone)
        return [Cell(_amount(figure, old)), Cell(_amount(figure, new)), change]

    rows = {
        "Predicted time": row("seconds"),
        "Bound by": [*(Cell(highlights.bound_of(each, each) if each else "-") for each in estimates), Cell("")],
    }
    for label, figure in ("VMEM", "vmem_bytes"), ("HBM traffic", "bytes_accessed"), ("Peak HBM", "peak_hbm_bytes"):
        if any(getattr(estimate, figure, 0) for estimate in estimates):
            rows[label] = row(figure)
    versions = diff.old, diff.new
    if any(version.estimate and not version.fits for version in versions):
        rows["Fits"] = [*map(_fits, versions), Cell("")]
    if any(version.verdict is None or version.verdict.kernels or version.verdict.errors for version in versions):
        rows["TPU's compiler"] = [*map(_verdict, versions), Cell("")]
    return rows


def tables(diff: DiffContents, count: int, with_lines: bool = True) -> list[ChangeTable]:
    """Returns the tables of what changed, each with at most `count` rows and for at most `count` kernels."""
    breakdown = diff.breakdown
    timed = ["seconds", "bytes_accessed"]
    found = [
        _table("Kernels", "kernel", diff.kernels, [*timed, "vmem_bytes"], _named, count),
        _table("Scopes", "scope", breakdown.scopes, [*timed, "vmem_bytes"], _named, count),
    ]
    if with_lines:
        found.append(_table("Lines of the program", "line", breakdown.program_lines, timed, _located, count))
    for kernel in breakdown.kernels[:count]:
        name = kernel.whole.latest.name
        if with_lines:
            found.append(_table("Lines of the kernel", "line", kernel.lines, timed, _located, count, name))
        found.append(_table("VMEM of", "buffer", kernel.buffers, ["vmem_bytes"], _named, count, name))
    found.append(_table("In HBM at the peak", "arrays", breakdown.live, ["peak_hbm_bytes"], _held, count))
    return [table for table in found if table.rows]


def lists(diff: DiffContents) -> dict[str, list[str]]:
    """Returns the findings of `smalti.check` and the assumptions, by title. Those of only one version say which."""
    findings = _by_version(diff, _findings)
    assumptions = _by_version(diff, lambda each: highlights.assumptions(each.estimate) if each.estimate else [])
    found = {"What a TPU's compiler rejects, or may reject": findings, "Assumptions": [*diff.notes, *assumptions]}
    return {heading: items for heading, items in found.items() if items}


def difference(change: Change, figure: str) -> Cell:
    """Formats the change in a figure with its sign. It is empty if it would not show in the figure itself."""
    old, new = (getattr(part, figure, 0) for part in (change.old, change.new))
    if abs(new - old) <= _NOTABLE * max(old, new):
        return Cell("")
    tone = "" if figure != "seconds" else "bad" if new > old else "good"
    return Cell(f"{'+' if new > old else '-'}{_amount(figure, abs(new - old))}", tone)


def _timing(diff: DiffContents) -> Cell:
    if diff.speedup is None or diff.speedup_range is None:
        if diff.new.estimate is None:
            return Cell("The new version is rejected, so it has no predicted time.", "bad")
        return Cell("The old version is rejected, so it has no predicted time.")
    if diff.speedup == 1:
        return Cell("The predicted time is the same.")
    if diff.speedup in (0, math.inf):
        return Cell(f"The {'new' if diff.speedup else 'old'} version computes nothing, and takes no time.")
    is_faster = diff.speedup > 1
    factor, *ends = (value if is_faster else _inverse(value) for value in (diff.speedup, *diff.speedup_range))
    low, high = sorted(ends)
    digits = 3 if factor < 1.01 else 2 if factor < 10 else 1
    likely = f"likely {low:.{digits}f} to {high:.{digits}f}" if high < math.inf else "with no bound on the error"
    change = f"Predicted {factor:.{digits}f} times as {'fast' if is_faster else 'slow'} ({likely})"
    if diff.is_trusted:
        return Cell(f"{change}.", "good" if is_faster else "bad")
    if math.log(factor) <= Margin().most:
        return Cell(f"{change}: too small to trust.")
    return Cell(f"{change}: not to be trusted, since the versions rest on different guesses.")


def _amount(figure: str, value: float | None) -> str:
    """Formats a time or a size, according to the figure's name."""
    if value is None:
        return "-"
    return duration(value) if figure == "seconds" else size(value)


def _table(
    heading: str,
    noun: str,
    changes: Sequence[Change],
    figures: Sequence[str],
    label: Callable[[Change], str],
    count: int,
    name: str = "",
) -> ChangeTable:
    """Tabulates the notable changes: the first figure in both versions, and the change in each that has one."""
    parts = [part for change in changes for part in (change.old, change.new) if part]
    least = {figure: _NOTABLE * max((getattr(part, figure) for part in parts), default=0) for figure in figures}
    notable = [change for change in changes if any(abs(change.of(figure)) > least[figure] for figure in figures)]
    first, *others = figures
    others = [figure for figure in others if any(difference(change, figure).text for change in notable[:count])]
    rows = [
        [
            *(Cell(_amount(first, getattr(part, first, None))) for part in (change.old, change.new)),
            *(difference(change, figure) for figure in (first, *others)),
            Cell(label(change)),
        ]
        for change in notable[:count]
    ]
    headings = ["old", "new", "change", *(_HEADINGS[figure] for figure in others), noun]
    return ChangeTable(heading, name, headings, rows, len(notable) - len(rows))


def _named(change: Change) -> str:
    """Names a kernel, a scope or a buffer, with its details: "project  grid (256, 16) → grid (16, 1)"."""
    parts = [part for part in (change.old, change.new) if part]
    names, details = (_either(getattr(part, field) for part in parts) for field in ("name", "details"))
    return f"{names}  {details}".rstrip()


def _located(change: Change) -> str:
    """Names a line by its latest place and text: "layer.py:9 (was 8)  y = x @ w"."""
    part = change.latest
    if not part.file:
        return part.name
    where = place(part.file, part.line)
    if change.old and change.old.line != part.line:
        where += f" (was {change.old.line})"
    return f"{where}  {part.code or part.name}"


def _held(change: Change) -> str:
    part = change.latest
    where = f"{place(part.file, part.line)}  " if part.file else ""
    types = _either(each.details for each in (change.old, change.new) if each)
    return f"{where}{part.name.rpartition('.')[2]}  {types}".rstrip()


def _either(texts: Iterable[str]) -> str:
    return " → ".join(dict.fromkeys(filter(None, texts)))


def _relative(old: float | None, new: float | None) -> str:
    if not old or new is None or math.isclose(old, new, rel_tol=_NOTABLE):
        return ""
    return f"{'+' if new > old else '-'}{percent(abs(new / old - 1))}"


def _inverse(value: float) -> float:
    return 1 / value if value else math.inf


def _fits(version: Version) -> Cell:
    if version.estimate is None:
        return Cell("-")
    return Cell("yes") if version.fits else Cell("no", "bad")


def _verdict(version: Version) -> Cell:
    if version.verdict is None:
        return Cell("not recorded")
    return Cell(version.verdict.summary, "bad" if version.verdict.errors else "")


def _findings(version: Version) -> Iterator[str]:
    for finding in (*version.verdict.errors, *version.verdict.risks) if version.verdict else ():
        yield highlights.located(finding.file, finding.line, f"{finding.severity}: {finding.reason}; {finding.remedy}")


def _by_version(diff: DiffContents, messages: Callable[[Version], Iterable[str]]) -> list[str]:
    old, new = (dict.fromkeys(messages(version)) for version in (diff.old, diff.new))
    return [
        *(message if message in old else f"new: {message}" for message in new),
        *(f"old: {message}" for message in old if message not in new),
    ]
