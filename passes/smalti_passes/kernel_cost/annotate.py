"""Puts a kernel's counts, time and VMEM together, and writes them on its ops."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.cost.annotations import OP_COST, write_cost, write_kernel_cost
from smalti.cost.records import Cost, KernelCost, LineCost
from smalti.framework import source_line
from smalti.targets import Target
from smalti_passes.kernel_cost.control import Findings
from smalti_passes.kernel_cost.counts import counts_of
from smalti_passes.kernel_cost.grid import Operands
from smalti_passes.kernel_cost.kernel import read_kernel
from smalti_passes.kernel_cost.nodes import by_signature
from smalti_passes.kernel_cost.profile import Profile, profile_kernel
from smalti_passes.kernel_cost.timing import Timing, by_bound, predict, unit_cycles
from smalti_passes.kernel_cost.vmem import vmem_buffers

REMOTE = "remote DMA"
_RELAYOUT = "tpu.assume_layout"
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
    layouts: bool = True,
) -> KernelCost:
    """Costs one call of the kernel in `module`, which may be as Pallas made it, have layouts, or be lowered.

    Args:
        operand: Gives the value of the call's i-th operand, or None. It is asked only for those that steer the kernel.
        operand_types: The call's, with `result_types`. They tell inputs from outputs, and where edge blocks end.
        trips: Trip counts that cannot be read from the IR, by their `Unknown.key`.
        vmem_limit_bytes: The call's own limit, if it sets one.
        annotate_ops: Whether each op gets its `Cost`. The function always gets the result.
        layouts: Whether to choose layouts, on a copy, for a kernel that has none. Otherwise relayouts are left out.
    """
    kernel, findings = read_kernel(module, operand_types, result_types), Findings(trips or {})
    name = name or kernel.name
    profile = profile_kernel(kernel, target, name, operand or (lambda _: None), findings, {})
    timing = predict(profile.schedule)
    costs = list(_op_costs(profile, timing, target))
    if annotate_ops:
        _write(profile, costs)

    places = (source_line(op.location) for op in itertools.chain([kernel.function], _ops(profile)))
    file, line, _ = next(filter(None, places), ("", 0, 0))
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
        vmem=vmem_buffers(kernel, profile.grid, profile.pressures, target),
        vmem_limit_bytes=min(vmem_limit_bytes or target.scoped_vmem_bytes, target.vmem_bytes),
        lines=_dearest_first([*_by_line(costs), pipeline]),
        relayouts=_dearest_first(_by_line(entry for entry in costs if entry[1][0].name == _RELAYOUT)),
        unknowns=tuple(findings.unknowns.values()),
        notes=tuple(findings.notes),
    )
    write_kernel_cost(kernel.function, cost)
    return cost


def _ops(profile: Profile) -> Iterator[ir.Operation]:
    return (node.op for block in profile.nodes for node in block)


def _op_costs(profile: Profile, timing: Timing, chip: Target) -> Iterator[_Alike]:
    """Each cost, with the ops of one name and location that have it. A lowered kernel has thousands that are alike."""
    counts_for = by_signature(counts_of)
    blocks = zip(profile.nodes, profile.work, profile.runs, timing.seconds_per_cycle, strict=True)
    for nodes, works, runs, seconds_per_cycle in blocks:
        alike: dict[tuple, dict[Hashable, list[ir.Operation]]] = collections.defaultdict(dict)
        for node, work in zip(nodes, works, strict=True) if runs else ():
            if any(counts := counts_for(node)) or work:
                moved = profile.copied.get(node.op, 0), profile.sent.get(node.op, 0)
                alike[counts, work, *moved].setdefault((node.name, node.op.location), []).append(node.op)
        for (counts, work, copied, sent), groups in alike.items():
            cycles, instructions = unit_cycles(work, chip) * runs, collections.Counter[str]()
            for unit, count in work:
                instructions[unit] += round(count * runs)
            cost = Cost(
                flops=round(counts.flops * runs),
                matmul_flops=round(counts.matmul_flops * runs),
                transcendentals=round(counts.transcendentals * runs),
                bytes_accessed=copied,
                seconds=float(cycles @ seconds_per_cycle),
                work=dict(instructions),
                unit_seconds=by_bound(cycles / chip.clock_hz / profile.schedule.cores),
                ici_bytes={REMOTE: sent} if sent else {},
            )
            yield from ((cost, ops) for ops in groups.values())


def _write(profile: Profile, costs: list[_Alike]) -> None:
    for op in _ops(profile):
        if OP_COST in op.attributes:
            del op.attributes[OP_COST]
    for cost, (first, *others) in costs:
        write_cost(first, cost)
        for op in others if OP_COST in first.attributes else ():
            op.attributes[OP_COST] = first.attributes[OP_COST]


def _by_line(costs: Iterable[_Alike]) -> Iterator[LineCost]:
    lines, line_of = collections.defaultdict(list), functools.cache(source_line)
    for cost, ops in costs:
        lines[(line_of(ops[0].location) or ("", 0))[:2]].append((cost, ops))
    for (file, line), entries in lines.items():
        names = (_label(op) for _, ops in entries for op in (ops if ops[0].name == _RELAYOUT else ops[:1]))
        total = Cost.total((cost, len(ops)) for cost, ops in entries)
        yield LineCost.of(total, file=file, line=line, ops=tuple(dict.fromkeys(names)))


def _dearest_first(lines: Iterable[LineCost]) -> tuple[LineCost, ...]:
    return tuple(sorted(lines, key=lambda line: -line.seconds))


def _label(op: ir.Operation) -> str:
    if op.name == _RELAYOUT and "smalti.in_layout" in op.attributes:
        return " -> ".join(op.attributes[name][0].value for name in ("smalti.in_layout", "smalti.out_layout"))
    return str(op.name)
