"""Puts a kernel's counts, time and VMEM together, and writes them on its ops."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.cost.annotations import OP_COST, write_cost, write_kernel_cost
from smalti.cost.records import Cost, KernelCost, LineCost
from smalti.framework import source_line
from smalti.targets import Target
from smalti_passes.kernel_cost.counts import counts_of
from smalti_passes.kernel_cost.findings import Findings, line_of
from smalti_passes.kernel_cost.grid import Operands
from smalti_passes.kernel_cost.kernel import read_kernel
from smalti_passes.kernel_cost.nodes import by_signature
from smalti_passes.kernel_cost.profile import Profile, Statics, profile_kernel, read_statics
from smalti_passes.kernel_cost.timing import Timing, by_bound, predict, sustained, unit_cycles
from smalti_passes.kernel_cost.vmem import vmem_buffers
from smalti_passes.kernel_cost.work import Work

REMOTE = "remote DMA"
_Alike = tuple[Cost, list[ir.Operation]]


def annotate_kernel(
    module: ir.Operation,
    target: Target,
    *,
    name: str = "",
    operand: Operands | None = None,
    operand_types: Sequence[ir.Type] | None = None,
    result_types: Sequence[ir.Type] | None = None,
    trips: Mapping[str, int] | None = None,
    vmem_limit_bytes: int | None = None,
    annotate_ops: bool = True,
    annotate_function: bool = True,
    layouts: bool = True,
    memo: dict[Hashable, Statics] | None = None,
) -> KernelCost:
    """Costs one call of the kernel in `module`, which may be as Pallas made it, have layouts, or be lowered.

    Args:
        operand: Gives the value of the call's i-th operand, or None. It is asked only for those that steer the kernel.
        operand_types: The call's, with `result_types`. They tell inputs from outputs, and where edge blocks end.
        trips: Trip counts that cannot be read from the IR, by their `Unknown.key`.
        vmem_limit_bytes: The call's own limit, if it sets one.
        annotate_ops: Whether each op gets its `Cost`.
        annotate_function: Whether the function gets the result.
        layouts: Whether to choose layouts, on a copy, for a kernel that has none. Otherwise relayouts are left out.
        memo: Keeps what does not depend on the operands, for later calls with the same unchanged module.
    """
    kernel, findings = read_kernel(module, operand_types, result_types), Findings(trips or {})
    name = name or kernel.name
    memo = {} if memo is None else memo
    if (key := (kernel.function, target, layouts)) not in memo:
        memo[key] = read_statics(kernel, target, layouts)
    profile = profile_kernel(kernel, memo[key], target, name, operand or (lambda _: None), findings)
    timing = predict(profile.schedule)
    costs = list(_op_costs(profile, timing, target))
    if annotate_ops:
        _write(profile, costs)

    file, line, _ = line_of(kernel.function) or ("", 0, 0)
    body = Cost.total((cost, len(ops)) for cost, ops in costs)
    waiting = {
        bound: timing.unit_seconds.get(bound, 0) - body.unit_seconds.get(bound, 0) for bound in ("HBM", "grid overhead")
    }
    pipeline = LineCost(
        ops=("the grid and its windows",),
        bytes_accessed=profile.window_bytes,
        seconds=max(timing.seconds - body.seconds, 0),
        unit_seconds={bound: seconds for bound, seconds in waiting.items() if seconds > 0},
    )
    cost = KernelCost.of(
        dataclasses.replace(body + pipeline, seconds=timing.seconds, unit_seconds=timing.unit_seconds),
        name=name,
        target=target.name,
        file=file,
        line=line,
        grid=profile.grid,
        vmem=vmem_buffers(kernel, profile, target),
        vmem_limit_bytes=min(vmem_limit_bytes or target.scoped_vmem_bytes, target.vmem_bytes),
        lines=_dearest_first([*_by_line((cost, ops, ops[0].name) for cost, ops in costs), pipeline]),
        relayouts=_dearest_first(_relayouts(profile, timing, target)),
        unknowns=tuple(findings.unknowns.values()),
        notes=tuple(findings.notes),
    )
    if annotate_function:
        write_kernel_cost(kernel.function, cost)
    return cost


def _ops(profile: Profile) -> Iterator[ir.Operation]:
    return (node.op for block in profile.nodes for node in block)


def _op_costs(profile: Profile, timing: Timing, chip: Target) -> Iterator[_Alike]:
    """Each cost, with the ops of one name and location that have it. A lowered kernel has thousands that are alike."""
    counts_for = by_signature(counts_of)
    for block, (nodes, works, runs) in enumerate(zip(profile.nodes, profile.work, profile.runs, strict=True)):
        alike: dict[tuple, dict[Hashable, list[ir.Operation]]] = collections.defaultdict(dict)
        for node, work in zip(nodes, works, strict=True) if runs else ():
            if any(counts := counts_for(node)) or work:
                is_copy = node.name == "tpu.enqueue_dma"
                moved = (profile.copied[node.op], profile.sent.get(node.op, 0)) if is_copy else (0, 0)
                alike[counts, work, *moved].setdefault((node.name, node.op.location), []).append(node.op)
        for (counts, work, copied, sent), groups in alike.items():
            cost = dataclasses.replace(
                _cost_of_work(work, block, profile, timing, chip),
                flops=round(counts.flops * runs),
                matmul_flops=round(counts.matmul_flops * runs),
                transcendentals=round(counts.transcendentals * runs),
                bytes_accessed=copied,
                ici_bytes={REMOTE: sent} if sent else {},
            )
            yield from ((cost, ops) for ops in groups.values())


def _relayouts(profile: Profile, timing: Timing, chip: Target) -> Iterator[LineCost]:
    blocks = {node.op: block for block, nodes in enumerate(profile.nodes) for node in nodes if profile.relayouts}
    return _by_line(
        (_cost_of_work(tuple(work.items()), blocks[op], profile, timing, chip), [op], change)
        for op, change, work in profile.relayouts
        if profile.runs[blocks[op]]
    )


def _cost_of_work(work: Work, block: int, profile: Profile, timing: Timing, chip: Target) -> Cost:
    """Of all the runs of the block."""
    runs, instructions = profile.runs[block], collections.Counter[str]()
    for unit, count in work:
        instructions[unit] += round(count * runs)
    cycles = sustained(unit_cycles(work, chip), chip) * runs
    busy = by_bound(cycles / chip.clock_hz / profile.schedule.cores)
    return Cost(seconds=float(cycles @ timing.seconds_per_cycle[block]), work=dict(instructions), unit_seconds=busy)


def _write(profile: Profile, costs: list[_Alike]) -> None:
    for op in _ops(profile):
        if OP_COST in op.attributes:
            del op.attributes[OP_COST]
    for cost, (first, *others) in costs:
        write_cost(first, cost)
        for op in others if OP_COST in first.attributes else ():
            op.attributes[OP_COST] = first.attributes[OP_COST]


def _by_line(costs: Iterable[tuple[Cost, list[ir.Operation], str]]) -> Iterator[LineCost]:
    """Sums costs, each of which comes with the ops that have it and a name for them."""
    lines, line_at = collections.defaultdict(list), functools.cache(source_line)
    for cost, ops, name in costs:
        lines[(line_at(ops[0].location) or ("", 0))[:2]].append((cost, len(ops), name))
    for (file, line), entries in lines.items():
        total = Cost.total((cost, times) for cost, times, _ in entries)
        yield LineCost.of(total, file=file, line=line, ops=tuple(dict.fromkeys(name for *_, name in entries)))


def _dearest_first(lines: Iterable[LineCost]) -> tuple[LineCost, ...]:
    return tuple(sorted(lines, key=lambda line: -line.seconds))
