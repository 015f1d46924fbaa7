"""Reads the JSON that `smalti report --json` wrote, in this release or an earlier one."""

import dataclasses
import functools
import json
import math
import os
import typing
from collections.abc import Mapping
from typing import Any

from smalti.cost import Cost, Estimate, KernelCost, Peaks
from smalti.cost.timelines import Json
from smalti.diffs.versions import Version
from smalti.framework.reading import MAX_INPUT_BYTES
from smalti.mosaic.verdicts import Verdict
from smalti.report.schema import VERSION

_COST_FIELDS = {field.name for field in dataclasses.fields(Cost)}
_FIELDS = {
    Estimate: {*_COST_FIELDS, "target", "peak_hbm_bytes", "kernels", "lines", "scopes", "live", "unknowns", "notes"},
    KernelCost: {
        *_COST_FIELDS,
        "name",
        "file",
        "line",
        "calls",
        "grid",
        "vmem",
        "vmem_limit_bytes",
        "lines",
        "unknowns",
    },
}
"""The fields to read of these records. Of any other, all are read."""
_REQUIRED = {"target", "seconds", "peak_hbm_bytes", "kernels", "lines", "vmem"}
_LARGEST_NUMBER = 1e60


class ReportError(ValueError):
    """A stored report cannot be read, or lacks the target."""


@dataclasses.dataclass(frozen=True)
class StoredReport:
    """The versions in a JSON report, by target. `source` names the report in messages."""

    source: str
    versions: Mapping[str, Version]

    def on(self, target: str) -> Version:
        if target not in self.versions:
            raise ReportError(f"{self.source} has no figures for {target}, only for {', '.join(self.versions)}")
        return self.versions[target]


def load_report(path: str | os.PathLike[str]) -> StoredReport:
    """Reads a report from its file."""
    try:
        with open(path, "rb") as file:
            return parse_report(file.read(MAX_INPUT_BYTES + 1), os.fspath(path))
    except OSError as error:
        raise ReportError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def parse_report(data: bytes, source: str) -> StoredReport:
    """Reads a report from the bytes of its file."""
    if len(data) > MAX_INPUT_BYTES:
        raise ReportError(f"{source} is past the limit of {MAX_INPUT_BYTES >> 20} MiB")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{source} is not JSON: {error if data.strip() else 'it is empty'}") from None
    return read_report(content, source)


def is_report(data: bytes, source: str) -> bool:
    """Returns whether a file is meant as a report, and not as a module. A kernel's `backend_config` is JSON too."""
    start = data[:1000].replace(b"\0", b"")  # A shell on Windows writes UTF-16.
    return b'"smalti-report"' in start or (source.lower().endswith(".json") and b'"custom_call_config"' not in data)


def read_report(content: object, source: str) -> StoredReport:
    """Reads a report from its parsed JSON."""
    if not isinstance(content, dict) or content.get("schema") != "smalti-report":
        raise ReportError(f"{source} is not a report: `smalti report --json` writes one")
    try:
        if (version := _decode(int, content.get("version"), "version")) > VERSION:
            raise ReportError(f"it has version {version}, and this smalti reads up to {VERSION}; upgrade smalti")
        targets = _decode(tuple[dict, ...], content.get("targets"), "targets")
        if not targets:
            raise ReportError("it has no targets")
        versions = [_version(content, each, f"targets[{number}]") for number, each in enumerate(targets)]
    except ReportError as error:
        raise ReportError(f"cannot read {source}: {error}") from None
    return StoredReport(source, {version.target: version for version in versions})


def _version(report: Json, program: dict[str, Any], path: str) -> Version:
    name = _decode(str, report.get("name", ""), "name")
    peaks = _decode(Peaks, {key: program[key] for key in ("is_timed", "is_checked") if key in program}, path)
    cost = dataclasses.replace(_decode(Estimate, program, path), name=name, peaks=peaks)
    if cost.seconds < 0:
        raise ReportError(f"{path}.seconds cannot be {cost.seconds}")
    verdict = None if cost.kernels else Verdict(cost.target)
    if program.get("verdict") is not None:
        verdict = _decode(Verdict, program["verdict"], f"{path}.verdict")
    parts = [program, *program["kernels"]]
    lines = [line for part in parts for line in part["lines"]]
    code = {(line.get("file"), line.get("line")): _decode(str, line.get("code", ""), "code") for line in lines}
    return Version(
        name=name,
        target=cost.target,
        estimate=dataclasses.replace(cost, seconds_range=_range(program.get("seconds_range"), f"{path}.seconds_range")),
        verdict=verdict,
        fits=all(part.get("fits", True) for part in parts),
        code=code,
        release=_decode(str, report.get("release", ""), "release"),
    )


def _range(stored: object, path: str) -> tuple[float, float]:
    """Reads a `seconds_range`, which earlier releases lack. An open end is null."""
    low, high = stored if isinstance(stored, list) and len(stored) == 2 else (0, None)
    return _decode(float, low, path), math.inf if high is None else _decode(float, high, path)


def _decode(kind: Any, value: Any, path: str) -> Any:
    """Converts a JSON value to the type `kind`, which may be a dataclass. `path` names the value in an error."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], item, f"{path}[{number}]") for number, item in enumerate(value))
    if origin is Mapping and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = _field_types(kind)
        if missing := sorted(_required(kind) - value.keys()):
            raise ReportError(f"{path} has no {missing[0]!r}")
        return kind(**{key: _decode(fields[key], value[key], f"{path}.{key}") for key in fields.keys() & value.keys()})
    if kind in (int, float) and type(value) in (int, float) and abs(value) < _LARGEST_NUMBER:
        return kind(value)
    if kind in (str, bool, dict) and isinstance(value, kind):
        return value
    raise ReportError(f"{path} cannot be {json.dumps(value, default=str)[:40]}")


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {name: hints[name] for name in _FIELDS.get(kind, hints)}


@functools.cache
def _required(kind: type) -> set[str]:
    """Returns the fields without which a record would have no meaning, or could not be made."""
    fields = dataclasses.fields(kind)
    without_default = {field.name for field in fields if field.default is field.default_factory}
    return without_default | (_REQUIRED & _FIELDS.get(kind, set()))
