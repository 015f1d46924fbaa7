"""Figures and verdicts in words, the same for the terminal and the page."""

import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

from smalti.cost import Advice, Cost, Estimate, KernelCost, LineCost, Live
from smalti.framework.locations import source_text


class Finding(NamedTuple):
    text: str
    bad: bool = False


def duration(seconds: float) -> str:
    return "<1 ns" if 0 < seconds < 1e-9 else _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def quantity(count: float, unit: str = "") -> str:
    return _scaled(count, 1000, [prefix + unit for prefix in ("", "k", "M", "G", "T", "P", "E")]).strip()


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}" if file else "(no source)"


def path(file: str) -> str:
    """A file as its owner would name it: from the current folder, or from its package."""
    return file.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def code(line: LineCost) -> str:
    """The line's text, or where that cannot be read, its ops."""
    return "".join(source_text(line.file)[line.line - 1 : line.line]).strip() or ", ".join(line.ops)


def vmem(kernel: KernelCost) -> str:
    return f"{size(kernel.vmem_bytes)} {'of' if kernel.fits else 'is over'} {size(kernel.vmem_limit_bytes)}"


def verdict(estimate: Estimate) -> dict[str, Finding]:
    """The few findings that come first, by their labels."""
    peaks = estimate.limits
    findings = {
        "Predicted time": Finding(duration(estimate.seconds)),
        "Bound by": Finding(estimate.bound or "nothing"),
        "Share of peak FLOP/s": Finding(percent(peaks.flops_share(estimate))),
        "Share of HBM bandwidth": Finding(percent(peaks.bandwidth_share(estimate))),
    }
    if estimate.kernels:
        fullest = max(estimate.kernels, key=lambda kernel: ratio(kernel.vmem_bytes, kernel.vmem_limit_bytes))
        findings["VMEM"] = Finding(vmem(fullest), not fullest.fits)
    if not is_one_kernel(estimate):
        findings["MFU"] = Finding(percent(estimate.mfu))
        over = estimate.peak_hbm_bytes > peaks.hbm_bytes
        limit = f"{'is over' if over else 'of'} {size(peaks.hbm_bytes)}"
        findings["Peak HBM"] = Finding(f"{size(estimate.peak_hbm_bytes)} {limit}", over)
        findings["Fits"] = Finding("yes" if estimate.fits else "no", not estimate.fits)
    if estimate.devices > 1:
        findings["Figures are for"] = Finding(
            f"{'one of' if estimate.per_device else 'all'} {estimate.devices} devices"
        )
    if estimate.unknowns:
        findings["Incomplete"] = Finding(plural(len(estimate.unknowns), "unknown"), True)
    return findings


def is_one_kernel(estimate: Estimate) -> bool:
    """Whether the program is one call of a kernel and next to nothing else."""
    return len(estimate.kernels) == 1 and estimate.kernels[0].seconds >= 0.99 * estimate.seconds


def caveats(estimate: Estimate) -> list[str]:
    """What the figures guess, and what they take for granted."""
    wholes: list[Estimate | KernelCost] = [estimate, *estimate.kernels]
    guesses = (f"{place(each.file, each.line)}: {each.message}" for whole in wholes for each in whole.unknowns)
    return list(dict.fromkeys([*guesses, *estimate.notes]))


def suggestion(advice: Advice) -> str:
    gains = [duration(advice.seconds)] * (advice.seconds > 0) + [size(advice.bytes)] * (advice.bytes > 0)
    return f"{place(advice.file, advice.line)}: {advice.message} Predicted gain: {' and '.join(gains)}."


def holding(live: Live) -> str:
    arrays = f"{plural(live.arrays, 'array')}, up to {live.largest}" if live.arrays > 1 else live.largest
    return "  ".join(filter(None, (live.file and place(live.file, live.line), live.name.rpartition(".")[2], arrays)))


def scope_tree(estimate: Estimate) -> list[tuple[str, Cost]]:
    """Each scope comes before those inside it, and the dearest of those comes first."""

    def rank(scope: str) -> list[tuple[float, str]]:
        outer = itertools.accumulate(scope.split("/"), "{}/{}".format)
        return [(-estimate.scopes.get(name, Cost()).seconds, name) for name in outer]

    return [(scope, estimate.scopes[scope]) for scope in sorted(estimate.scopes, key=rank)]


def advice(kernel: KernelCost) -> list[str]:
    """If it does not fit, then only what to do about that."""
    if kernel.smem_bytes > kernel.smem_limit_bytes:
        return [f"It needs {size(kernel.smem_bytes)} of SMEM. Keep large tables in HBM, and copy parts of them."]
    if kernel.fits:
        return list(map(suggestion, kernel.advice))
    largest = max(kernel.vmem, key=lambda buffer: buffer.bytes)
    return [f"It does not fit in VMEM, where {largest.name} takes most ({size(largest.bytes)}); {kernel.vmem_remedy}."]


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    """Three significant digits, in the first unit that needs no more."""
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= step
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:,.0f} {unit}"
