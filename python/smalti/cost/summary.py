"""Formats an estimate as the short table that `print` shows."""

from collections.abc import Sequence

from smalti.cost import highlights
from smalti.cost.records import Estimate, LineCost
from smalti.cost.wording import duration, flops, percent, place, plural, quantity, ratio, size, unit_name
from smalti.framework.locations import printable

_MAX_ROWS = 5
_MAX_UNITS = 3
_MAX_COLLECTIVES = 3


def summarize(estimate: Estimate) -> str:
    """Returns a title and labelled rows. A label with no rows is left out."""
    sections = _sections(estimate)
    width = max(len(label) for label, rows in sections.items() if rows)
    lines = [f"{highlights.title(estimate)} on {estimate.target}"]
    for label, rows in sections.items():
        for number, row in enumerate(rows):
            lines.append(f"  {label if number == 0 else '':{width}}  {row}")
    return "\n".join(map(printable, lines))


def _sections(estimate: Estimate) -> dict[str, list[str]]:
    kernels = highlights.distinct_kernels(estimate)
    advice = [*estimate.advice, *(each for kernel in kernels for each in kernel.advice)]
    sent = [f"{axis} {size(count)}" for axis, count in estimate.ici_bytes.items() if count]
    scopes = highlights.slowest_scopes(highlights.scope_tree(estimate), _MAX_ROWS)
    likely = highlights.likely_range(estimate)
    whole = estimate.kernels[0] if highlights.is_one_kernel(estimate) else estimate
    return {
        "time": [f"{duration(estimate.seconds)}, bound by {highlights.bound_of(estimate, estimate)}"],
        "range": [f"{likely}, for 8 in 10 real times"] if likely else [],
        "caveats": highlights.caveats(estimate),
        "busy": _busy_units(estimate),
        "flops": [flops(estimate.flops, estimate.matmul_flops)],
        "MFU": [_mfu(estimate)] if estimate.matmul_flops else [],
        "transcendentals": [quantity(estimate.transcendentals)] if estimate.transcendentals else [],
        "HBM": [f"{size(estimate.bytes_accessed)} moved, {size(estimate.peak_hbm_bytes)} at the peak"],
        "host memory": [f"{size(estimate.peak_host_bytes)} at the peak"] if estimate.peak_host_bytes else [],
        "fits": ["yes" if estimate.fits else "no"],
        "at the peak": _largest_arrays(estimate),
        "interconnect": [", ".join(sent)] if sent else [],
        "collectives": _collectives(estimate),
        "phases": highlights.phase_shares(estimate),
        "kernels": _kernels(estimate),
        "slowest lines": _slowest_lines(whole.lines, estimate),
        "call sites": [_call_site(site, estimate) for site in highlights.call_sites(whole)[:_MAX_ROWS]],
        "scopes": [f"{_share(row.cost.seconds, estimate)}  {row.path}" for row in scopes],
        "advice": list(dict.fromkeys(map(highlights.suggestion, advice)))[:_MAX_ROWS],
        "assumptions": highlights.assumptions(estimate),
    }


def _share(seconds: float, estimate: Estimate) -> str:
    return f"{percent(ratio(seconds, estimate.seconds)):>5}"


def _mfu(estimate: Estimate) -> str:
    useful = highlights.mfu_without_remat(estimate)
    return percent(estimate.mfu) + (f", or {useful} without remat" if useful else "")


def _busy_units(estimate: Estimate) -> list[str]:
    """Gives the share of the time for which each of the busiest units works."""
    busy = sorted(((seconds, unit) for unit, seconds in estimate.unit_seconds.items() if seconds), reverse=True)
    shares = [
        f"{unit_name(unit, estimate.peaks.is_gpu)} {percent(ratio(seconds, estimate.seconds))}"
        for seconds, unit in busy[:_MAX_UNITS]
    ]
    return [", ".join(shares)] if shares else []


def _largest_arrays(estimate: Estimate) -> list[str]:
    """Lists what fills HBM, but only if the program does not fit in it."""
    if estimate.peak_hbm_bytes <= estimate.limits.hbm_bytes:
        return []
    return [f"{size(live.bytes):>8}  {highlights.live_arrays(live)}" for live in estimate.live[:_MAX_ROWS]]


def _kernels(estimate: Estimate) -> list[str]:
    kernels = highlights.distinct_kernels(estimate)
    if highlights.is_one_kernel(estimate):
        return [f"{kernels[0].name}: VMEM {highlights.vmem(kernels[0])}"]
    rows = []
    for kernel in kernels[:_MAX_ROWS]:
        share = _share(kernel.seconds * kernel.calls, estimate)
        rows.append(f"{share}  {kernel.name}: {plural(kernel.calls, 'call')}, VMEM {highlights.vmem(kernel)}")
    if len(kernels) > _MAX_ROWS:
        rows.append(f"and {len(kernels) - _MAX_ROWS} more")
    return rows


def _collectives(estimate: Estimate) -> list[str]:
    """Lists the most exposed collectives, with the share of the time that each adds."""
    return [
        f"{_share(each.exposed_seconds, estimate)}  {place(each.file, each.line)}, {highlights.collective(each)}, "
        + plural(each.count, "run")
        for each in estimate.collectives[:_MAX_COLLECTIVES]
    ]


def _call_site(site: LineCost, estimate: Estimate) -> str:
    return f"{_share(site.seconds, estimate)}  {place(site.file, site.line)}, in {', '.join(site.ops)}"


def _slowest_lines(lines: Sequence[LineCost], estimate: Estimate) -> list[str]:
    rows = []
    for line in lines[:_MAX_ROWS]:
        if line.seconds:
            where = place(line.file, line.line) if line.file else highlights.code(line)
            rows.append(f"{_share(line.seconds, estimate)}  {where}, bound by {highlights.bound_of(line, estimate)}")
    return rows
