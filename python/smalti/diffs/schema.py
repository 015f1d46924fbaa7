"""Converts a diff to JSON, with the fields that docs/diff.md lists. Versions count as those of a report do."""

import dataclasses
import math

from smalti.cost.timelines import Json
from smalti.diffs.changes import FIGURES, Change
from smalti.diffs.contents import DiffContents
from smalti.diffs.values import ValueCheck
from smalti.diffs.versions import Version

VERSION = 1


def as_json(diff: DiffContents) -> Json:
    """Returns the object that `smalti diff --json` writes."""
    breakdown = diff.breakdown
    return {
        "schema": "smalti-diff",
        "version": VERSION,
        "target": diff.new.target,
        "speedup": _finite(diff.speedup),
        "speedup_range": diff.speedup_range and list(map(_finite, diff.speedup_range)),
        "is_trusted": diff.is_trusted,
        "values_match": diff.values_match,
        "values": _values(diff.values),
        "failures": [failure._asdict() for failure in diff.failures],
        "old": _version(diff.old),
        "new": _version(diff.new),
        "kernels": list(map(_change, diff.kernels)),
        "buffers": [_change(buffer) for kernel in breakdown.kernels for buffer in kernel.buffers],
        "scopes": list(map(_change, diff.scopes)),
        "lines": list(map(_change, diff.lines)),
        "live": list(map(_change, breakdown.live)),
        "notes": diff.notes,
    }


def _version(version: Version) -> Json:
    return {
        "name": version.name,
        **{figure: getattr(version.estimate, figure, None) for figure in (*FIGURES, "bound")},
        "fits": version.fits,
        "verdict": version.verdict and version.verdict.to_json(),
    }


def _change(change: Change) -> Json:
    old, new = (part and dataclasses.asdict(part) for part in (change.old, change.new))
    changes = {figure: change.of(figure) for figure in FIGURES}
    return {"status": change.status, "kernel": change.kernel, **changes, "old": old, "new": new}


def _values(values: ValueCheck) -> Json:
    difference: Json | None = None
    if found := values.difference:
        difference = {"result": found.result, "index": list(found.index), "old": _value(found.old)}
        difference |= {"new": _value(found.new), "count": found.count, "region": [list(ends) for ends in found.region]}
    fields = {"details": values.details, "error": _finite(values.error), "is_identical": values.is_identical}
    return fields | {"difference": difference}


def _value(number: complex) -> complex | str:
    """Returns a number, as text if JSON has no form for it."""
    return str(number) if isinstance(number, complex) or not math.isfinite(number) else number


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
