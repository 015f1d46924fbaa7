"""Formats numbers, source positions and hardware units, the same way in every report."""

import math
import os
from collections.abc import Sequence

_TPU_UNITS = {"matrix": "MXU", "vector": "VPU", "cross-lane": "XLU", "transcendental": "EUP"}


def duration(seconds: float) -> str:
    """Formats a time: 0.00132 is "1.32 ms"."""
    if 0 < seconds < 1e-9:
        return "<1 ns"
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def duration_range(low: float, high: float) -> str:
    """Formats a range of times: "1.1 ms to 1.6 ms", or "at least 1.1 ms" if it has no upper end."""
    return f"{duration(low)} to {duration(high)}" if high < math.inf else f"at least {duration(low)}"


def size(count: float) -> str:
    """Formats a number of bytes: 2048 is "2 KiB"."""
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def quantity(count: float, unit: str = "") -> str:
    """Formats a count with an SI prefix: `quantity(2e9, "FLOP")` is "2 GFLOP"."""
    return _scaled(count, 1000, [prefix + unit for prefix in ("", "k", "M", "G", "T", "P", "E")]).strip()


def percent(share: float) -> str:
    """Formats a fraction as a percentage, with one decimal below 10%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def ratio(part: float, whole: float) -> float:
    """Divides `part` by `whole`, and returns 0 if `whole` is 0."""
    return part / whole if whole else 0.0


def plural(count: int, noun: str) -> str:
    """Formats a count with its noun: "1 call", "2,048 calls"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def amount(value: float) -> str:
    """Formats a price with three significant digits and no exponent: 0.0000123, 1.23 or 1,230."""
    decimals = 2 - math.floor(math.log10(value)) if value else 0
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def array_type(dtype: str, shape: Sequence[int]) -> str:
    """Formats the type of an array: "bf16[8,128]"."""
    return f"{dtype}[{','.join(map(str, shape))}]"


def place(file: str, line: int) -> str:
    """Formats a source position as `file.py:line`."""
    return f"{os.path.basename(file)}:{line}" if file else "(no source)"


def path(file: str) -> str:
    """Shortens a path, so that it starts at the current folder or at its installed package."""
    return file.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def unit_name(bound: str | None, is_gpu: bool = False) -> str:
    """Returns the name that reports give one of `BOUNDS`: "matrix" is "matrix (MXU)" on a TPU."""
    if bound == "launch":
        return "XLA launch"
    if bound in _TPU_UNITS and not is_gpu:
        return f"{bound} ({_TPU_UNITS[bound]})"
    return bound or "nothing"


def flops(total: int, in_matmuls: int) -> str:
    """Formats a flop count with the part that is in matmuls, and does not print the same figure twice."""
    whole, part = quantity(total, "FLOP"), quantity(in_matmuls, "FLOP")
    if not in_matmuls:
        return whole
    if in_matmuls == total:
        return f"{whole}, all in matmuls"
    if in_matmuls >= 0.99 * total:
        return f"{whole}, nearly all in matmuls"
    return f"{whole}, of which {part} in matmuls"


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    """Formats a value with three significant digits, in the smallest unit in which it is below 1000."""
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= step
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:,.0f} {unit}"
