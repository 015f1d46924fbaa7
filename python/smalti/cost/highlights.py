"""Selects and phrases the parts of an estimate that `print`, the terminal report and the HTML page all show."""

import collections
import dataclasses
from typing import NamedTuple

from smalti.cost.records import (
    NO_RANGE,
    PHASES,
    Advice,
    Collective,
    Cost,
    Estimate,
    InstructionCost,
    KernelCost,
    LineCost,
    Live,
)
from smalti.cost.wording import array_type, duration, duration_range, percent, place, plural, ratio, size, unit_name
from smalti.framework.locations import source_text

_NEARLY_ALL = 0.99
_NOTABLE = 0.05
_MAX_UNKNOWNS = 2


class ScopeRow(NamedTuple):
    """One row of the tree of named scopes.

    Attributes:
        path: The names from the outermost scope to this one, joined by "/".
        label: The end of `path` that is not in the row's parent.
        depth: How many rows enclose this one.
    """

    path: str
    label: str
    depth: int
    cost: Cost


def title(estimate: Estimate) -> str:
    """Returns the program's name without the prefix that `jax.jit` adds."""
    return estimate.name.removeprefix("jit_")


def is_one_kernel(estimate: Estimate) -> bool:
    """Returns whether one call of one kernel takes nearly all of the program's time."""
    return len(estimate.kernels) == 1 and estimate.kernels[0].seconds >= _NEARLY_ALL * estimate.seconds


def bound_of(cost: Cost, estimate: Estimate) -> str:
    """Names the busiest resource of `cost`, which is `estimate` or a part of it."""
    return unit_name(cost.bound, estimate.peaks.is_gpu)


def likely_range(cost: Estimate | KernelCost) -> str:
    """Phrases `seconds_range`, or returns "" if the record was stored without one."""
    return "" if cost.seconds_range == NO_RANGE else duration_range(*cost.seconds_range)


def unknowns(estimate: Estimate) -> str:
    """Names in a few words what was guessed and could change the time: "trip count at f.py:12, and 2 more"."""
    found = [f"{each.kind} at {place(each.file, each.line)}" for each in estimate.unknowns]
    found += [f"the data of {kernel.name}" for kernel in estimate.kernels if kernel.depends_on_data]
    found = list(dict.fromkeys(found))
    rest = len(found) - _MAX_UNKNOWNS
    return ", ".join(found[:_MAX_UNKNOWNS]) + (f", and {rest} more" if rest > 0 else "")


def caveats(estimate: Estimate) -> list[str]:
    """Lists what could put the real time outside its range: unknowns, and a chip that was never measured."""
    found = [f"unknown: {guessed}"] if (guessed := unknowns(estimate)) else []
    return found if estimate.peaks.is_timed else [*found, "this chip has no measurements behind its times"]


def mfu_without_remat(estimate: Estimate) -> str:
    """Phrases the MFU without rematerialisation, or returns "" if that makes no difference."""
    useful = estimate.mfu_without_remat
    return "" if useful is None or useful == estimate.mfu else percent(useful)


def phases(estimate: Estimate) -> dict[str, Cost]:
    """Returns the phases that take any time, in their usual order, or none if there is only one."""
    timed = {name: estimate.phases[name] for name in PHASES if estimate.phases.get(name, Cost()).seconds}
    return timed if len(timed) > 1 else {}


def phase_shares(estimate: Estimate) -> list[str]:
    """Phrases the share of each phase in one line, or in none if there is only one phase."""
    shares = [f"{name} {percent(ratio(cost.seconds, estimate.seconds))}" for name, cost in phases(estimate).items()]
    return [", ".join(shares)] if shares else []


def call_sites(whole: Estimate | KernelCost) -> list[LineCost]:
    """Returns the calls of those shared functions that take a notable share of the time."""
    totals = collections.defaultdict[tuple[str, ...], float](float)
    for site in whole.call_sites:
        totals[site.ops] += site.seconds
    return [site for site in whole.call_sites if totals[site.ops] > _NOTABLE * whole.seconds]


def instructions(estimate: Estimate) -> list[tuple[str, InstructionCost]]:
    """Returns the instructions of optimised HLO with their names, the slowest over all its runs first."""
    return sorted(estimate.instructions.items(), key=lambda item: -item[1].seconds * item[1].runs)


def collective(each: Collective) -> str:
    """Describes a collective: "all_gather over data, bf16[512,4096]"."""
    return f"{each.kind} over {each.axis}, {array_type(each.dtype, each.shape)}"


def distinct_kernels(estimate: Estimate) -> list[KernelCost]:
    """Returns the kernels, slowest in total first. Identical call sites become one, with their `calls` added up."""
    merged: dict[tuple[object, ...], KernelCost] = {}
    for kernel in estimate.kernels:
        key = kernel.name, kernel.file, kernel.line, kernel.vmem, kernel.vmem_limit_bytes, kernel.seconds
        if key in merged:
            merged[key] = dataclasses.replace(merged[key], calls=merged[key].calls + kernel.calls)
        else:
            merged[key] = kernel
    return sorted(merged.values(), key=lambda kernel: -kernel.seconds * kernel.calls)


def scope_tree(estimate: Estimate) -> list[ScopeRow]:
    """Returns the scopes as rows of a tree, each before those inside it and the slowest first, with no cost twice.

    If "model" holds only "model/mlp", the two are the one row "model/mlp". There is no row for a scope that is the
    whole program, or for one that only wraps all calls of a kernel, since reports list kernels separately.
    """
    scopes = estimate.scopes
    children = collections.defaultdict(list)
    for path in sorted(scopes, key=lambda path: (-scopes[path].seconds, path)):
        children[path.rpartition("/")[0]].append(path)
    kernel_seconds = collections.defaultdict[str, float](float)
    for kernel in estimate.kernels:
        kernel_seconds[kernel.name] += kernel.seconds * kernel.calls

    def is_kernel(path: str) -> bool:
        name = path.rpartition("/")[2]
        return name in kernel_seconds and _is_nearly(scopes[path].seconds, kernel_seconds[name])

    def is_repeated(path: str) -> bool:
        cost = scopes[path]
        inner = (scopes[child] for child in children[path] if not is_kernel(child))
        return is_kernel(path) or any(_is_same(cost, other) for other in (estimate, *inner))

    rows = []

    def visit(path: str, parent: str, depth: int) -> None:
        if is_repeated(path):
            for child in children[path]:
                visit(child, parent, depth)
            return
        rows.append(ScopeRow(path, path.removeprefix(parent), depth, scopes[path]))
        for child in children[path]:
            visit(child, f"{path}/", depth + 1)

    for path in children[""]:
        visit(path, "", 0)
    return rows


def slowest_scopes(rows: list[ScopeRow], count: int) -> list[ScopeRow]:
    """Returns the `count` slowest rows of a scope tree, still in the order of the tree."""
    slowest = {row.path for row in sorted(rows, key=lambda row: -row.cost.seconds)[:count]}
    return [row for row in rows if row.path in slowest]


def _is_nearly(one: float, other: float) -> bool:
    return min(one, other) >= _NEARLY_ALL * max(one, other)


def _is_same(one: Cost, other: Cost) -> bool:
    """Returns whether two costs have the same matmuls, and times that a report prints alike."""
    return one.matmul_flops == other.matmul_flops and duration(one.seconds) == duration(other.seconds)


def written(line: LineCost) -> str:
    """Returns the text of a source line, or "" if the file cannot be read."""
    return "".join(source_text(line.file)[line.line - 1 : line.line]).strip()


def code(line: LineCost) -> str:
    """Returns the text of a source line, or the names of its ops if the file cannot be read."""
    return written(line) or ", ".join(line.ops)


def usage(used: float, limit: float) -> str:
    """Compares a number of bytes with its limit: "2 MiB of 16 MiB", or "20 MiB is over 16 MiB"."""
    return f"{size(used)} {'of' if used <= limit else 'is over'} {size(limit)}"


def vmem(kernel: KernelCost) -> str:
    """Compares a kernel's VMEM with its limit."""
    return usage(kernel.vmem_bytes, kernel.vmem_limit_bytes)


def live_arrays(live: Live) -> str:
    """Describes arrays in HBM: "model.py:9  add  3 arrays, up to f32[8,128]"."""
    where = place(live.file, live.line) if live.file else ""
    arrays = f"{plural(live.arrays, 'array')}, up to {live.largest}" if live.arrays > 1 else live.largest
    return "  ".join(filter(None, (where, live.name.rpartition(".")[2], arrays)))


def assumptions(estimate: Estimate) -> list[str]:
    """Lists the guesses and the notes of the program and of its kernels, each once."""
    costs: list[Estimate | KernelCost] = [estimate, *estimate.kernels]
    guesses = [located(unknown.file, unknown.line, unknown.message) for cost in costs for unknown in cost.unknowns]
    return list(dict.fromkeys([*guesses, *estimate.notes]))


def suggestion(advice: Advice) -> str:
    """Phrases one piece of advice, with its source line and its predicted gain."""
    gains = []
    if advice.seconds > 0:
        gains.append(duration(advice.seconds))
    if advice.bytes > 0:
        gains.append(size(advice.bytes))
    gain = f" Predicted gain: {' and '.join(gains)}." if gains else ""
    return located(advice.file, advice.line, advice.message + gain)


def kernel_advice(kernel: KernelCost) -> list[str]:
    """Lists the advice for a kernel. One that does not fit in memory gets advice only on that."""
    if kernel.smem_bytes > kernel.smem_limit_bytes:
        return [f"It needs {size(kernel.smem_bytes)} of SMEM. Keep large tables in HBM, and copy parts of them."]
    if kernel.fits:
        return [suggestion(advice) for advice in kernel.advice]
    largest = max(kernel.vmem, key=lambda buffer: buffer.bytes)
    reason = f"the largest buffer is {largest.name} ({size(largest.bytes)})"
    return [f"It does not fit in VMEM: {reason}; {kernel.vmem_remedy}."]


def located(file: str, line: int, message: str) -> str:
    """Puts the source position before a message, if there is one."""
    return f"{place(file, line)}: {message}" if file else message
