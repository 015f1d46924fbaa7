"""What `print` shows of an estimate."""

import collections
from collections.abc import Iterator

from smalti.cost import wording
from smalti.cost.records import Estimate, KernelCost
from smalti.cost.wording import duration, percent, place, plural, quantity, ratio, size
from smalti.framework.locations import printable

_DEAREST = 5


def summarize(estimate: Estimate) -> str:
    rows = list(_rows(estimate))
    width = max(len(label) for label, _ in rows)
    lines = (f"  {label:{width}}  {text}" for label, text in rows)
    return "\n".join(printable(line) for line in (f"{estimate.name} on {estimate.target}", *lines))


def _seconds(kernels: list[KernelCost]) -> float:
    return sum(kernel.seconds * kernel.calls for kernel in kernels)


def _rows(whole: Estimate) -> Iterator[tuple[str, str]]:
    def share(seconds: float) -> str:
        return f"{percent(ratio(seconds, whole.seconds)):>5}"

    busy = sorted(((seconds, unit) for unit, seconds in whole.unit_seconds.items() if seconds), reverse=True)
    yield "time", f"{duration(whole.seconds)}, bound by {whole.bound or 'nothing'}"
    yield "busy", ", ".join(f"{unit} {duration(seconds)}" for seconds, unit in busy[:3]) or "nothing"
    yield "flops", f"{quantity(whole.flops)}, of which matmul {quantity(whole.matmul_flops)}"
    yield "MFU", percent(whole.mfu)
    yield "transcendentals", quantity(whole.transcendentals)
    yield "HBM", f"{size(whole.bytes_accessed)} moved, {size(whole.peak_hbm_bytes)} at the peak"
    yield "fits", "yes" if whole.fits else "no"
    for number, live in enumerate(() if whole.peak_hbm_bytes <= whole.limits.hbm_bytes else whole.live[:_DEAREST]):
        yield "" if number else "at the peak", f"{size(live.bytes):>8}  {wording.holding(live)}"
    if sent := [f"{axis} {size(count)}" for axis, count in whole.ici_bytes.items() if count]:
        yield "interconnect", ", ".join(sent)
    alike = collections.defaultdict(list)
    for kernel in whole.kernels:
        alike[kernel.name, kernel.file, kernel.line, kernel.vmem].append(kernel)
    kernels = sorted(alike.values(), key=_seconds, reverse=True)
    for number, group in enumerate(kernels[:_DEAREST]):
        facts = f"{group[0].name}: {plural(sum(each.calls for each in group), 'call')}, VMEM {wording.vmem(group[0])}"
        yield "" if number else "kernels", f"{share(_seconds(group))}  {facts}"
    if len(kernels) > _DEAREST:
        yield "", f"and {len(kernels) - _DEAREST} more"
    for number, line in enumerate(line for line in whole.lines[:_DEAREST] if line.seconds):
        yield "" if number else "dearest lines", f"{share(line.seconds)}  {place(line.file, line.line)} ({line.bound})"
    dearest = sorted(whole.scopes, key=lambda scope: -whole.scopes[scope].seconds)[:_DEAREST]
    for number, (scope, cost) in enumerate(pair for pair in wording.scope_tree(whole) if pair[0] in dearest):
        yield "" if number else "scopes", f"{share(cost.seconds)}  {scope}"
    inner = (advice for group in kernels for advice in group[0].advice)
    for number, advice in enumerate([*whole.advice, *inner][:_DEAREST]):
        yield "" if number else "advice", wording.suggestion(advice)
    for number, caveat in enumerate(wording.caveats(whole)):
        yield "" if number else "assumptions", caveat
