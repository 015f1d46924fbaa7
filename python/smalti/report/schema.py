"""Converts a report to JSON.

Each field is listed here and in docs/report-json.md, so that changing a record does not change the format.
Adding a field keeps the version. Removing one, or changing what it means, raises it.
"""

import importlib.metadata
import math

from smalti.cost import PHASES, Collective, Cost, Estimate, KernelCost, LineCost, highlights
from smalti.cost.records import NO_RANGE, Peaks
from smalti.cost.timelines import Json
from smalti.report.contents import Contents
from smalti.report.lowering import LoweringTrace

VERSION = 1
_MAX_CODE_LENGTH = 400


def as_json(report: Contents) -> Json:
    """Returns the object that `smalti report --json` writes."""
    targets = [_estimate(estimate, report) for estimate in report.estimates]
    release = importlib.metadata.version("smalti")
    return {"schema": "smalti-report", "version": VERSION, "release": release, "name": report.name, "targets": targets}


def seconds_range(cost: Estimate | KernelCost) -> list[float | None] | None:
    """Returns `[low, high]`, with None for an end that has no bound, or None if no range was stored."""
    if cost.seconds_range == NO_RANGE:
        return None
    return [end if math.isfinite(end) else None for end in cost.seconds_range]


def _estimate(estimate: Estimate, report: Contents) -> Json:
    peaks = estimate.limits
    lowerings = report.lowerings_for(estimate)
    verdict = report.verdicts.get(estimate.target)
    return {
        "target": estimate.target,
        **_common_fields(estimate, peaks),
        **_fields(estimate, "unfused_bytes peak_hbm_bytes peak_host_bytes devices chips per_device fits"),
        **_fields(estimate, "mfu mfu_without_remat"),
        **_fields(estimate.peaks, "is_timed is_checked"),
        **report.throughput(estimate),
        "instructions": [
            {"name": name, **_fields(cost, "runs file line scope"), **_cost(cost)}
            for name, cost in highlights.instructions(estimate)
        ],
        "phases": {name: _cost(estimate.phases[name]) for name in PHASES if estimate.phases},
        "collectives": [_collective(each) for each in estimate.collectives],
        "scopes": {name: _cost(cost) for name, cost in estimate.scopes.items()},
        "live": [_fields(live, "name file line largest arrays bytes") for live in estimate.live],
        "ici_bytes": dict(estimate.ici_bytes),
        "ici_latency": dict(estimate.ici_latency),
        "kernels": [_kernel(*pair, peaks) for pair in zip(estimate.kernels, lowerings, strict=True)],
        "verdict": verdict and verdict.to_json(),
    }


def _kernel(kernel: KernelCost, lowering: LoweringTrace, peaks: Peaks) -> Json:
    return {
        **_fields(kernel, "name file line calls grid"),
        **_common_fields(kernel, peaks),
        **_fields(kernel, "vmem_limit_bytes smem_bytes smem_limit_bytes fits depends_on_data"),
        "vmem": [_fields(buffer, "name kind shape dtype copies bytes") for buffer in kernel.vmem],
        "relayouts": [_line(line) for line in kernel.relayouts],
        "remarks": [_fields(remark, "severity message file line") for remark in lowering.remarks],
    }


def _common_fields(cost: Estimate | KernelCost, peaks: Peaks) -> Json:
    """Returns the fields that programs and kernels both have."""
    return {
        **_cost(cost),
        "seconds_range": seconds_range(cost),
        "share_of_peak_flops": peaks.flops_share(cost),
        "share_of_peak_bandwidth": peaks.bandwidth_share(cost),
        **_fields(cost, "vmem_bytes notes"),
        "lines": [_line(line) for line in cost.lines],
        "call_sites": [_line(site) for site in cost.call_sites],
        "advice": [_fields(advice, "kind message file line seconds bytes") for advice in cost.advice],
        "unknowns": [_fields(unknown, "kind key message file line") for unknown in cost.unknowns],
    }


def _collective(collective: Collective) -> Json:
    return _fields(collective, "kind shape dtype axis axes file line bytes count seconds exposed_seconds")


def _line(line: LineCost) -> Json:
    return {**_fields(line, "file line ops"), "code": highlights.written(line)[:_MAX_CODE_LENGTH], **_cost(line)}


def _cost(cost: Cost) -> Json:
    figures = _fields(cost, "seconds bound flops matmul_flops transcendentals bytes_accessed")
    return figures | {"unit_seconds": dict(cost.unit_seconds), "work": dict(cost.work)}


def _fields(record: object, names: str) -> Json:
    """Copies the attributes in `names`, which are separated by spaces. Tuples become lists."""
    values = {name: getattr(record, name) for name in names.split()}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
