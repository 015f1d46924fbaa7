"""Puts a kernel's counts, time and VMEM together, and writes them on its ops."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.cost.annotations import OP_COST, write_cost, write_kernel_cost
from smalti.cost.records import Cost, KernelCost, LineCost
from smalti.framework import source_line
from smalti.targets import Target
from smalti_passes.kernel_cost.control import Findings
from smalti_passes.kernel_cost.counts import counts_of
from smalti_passes.kernel_cost.grid import Operands
from smalti_passes.kernel_cost.kernel import read_kernel
from smalti_passes.kernel_cost.profile import Profile, profile_kernel
from smalti_passes.kernel_cost.timing import Timing, by_bound, predict, unit_cycles
from smalti_passes.kernel_cost.vmem import vmem_buffers

REMOTE = "remote DMA"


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
    """
    kernel, findings = read_kernel(module, operand_types, result_types), Findings(trips or {})
    name = name or kernel.name
    profile = profile_kernel(kernel, target, name, operand or (lambda _: None), findings)
    timing = predict(profile.schedule)
    costs = list(_op_costs(profile, timing, target))
    if annotate_ops:
        _write(profile, costs)

    places = (source_line(op.location) for op in (kernel.function, *(op for ops in profile.ops for op in ops)))
    file, line, _ = next(filter(None, places), ("", 0, 0))
    body = sum((cost * len(ops) for cost, ops in costs), Cost())
    waiting = {
        bound: timing.unit_seconds.get(bound, 0) - body.unit_seconds.get(bound, 0) for bound in ("HBM", "grid overhead")
    }
    pipeline = LineCost(
        file=file,
        line=line,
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
        vmem=vmem_buffers(kernel, profile.grid, target),
        vmem_limit_bytes=min(vmem_limit_bytes or target.scoped_vmem_bytes, target.vmem_bytes),
        lines=_by_line(costs, [pipeline]),
        relayouts=_by_line([(cost, ops) for cost, ops in costs if ops[0].name == "tpu.assume_layout"]),
        unknowns=tuple(findings.unknowns.values()),
        notes=tuple(findings.notes),
    )
    write_kernel_cost(kernel.function, cost)
    return cost


def _op_costs(profile: Profile, timing: Timing, chip: Target) -> Iterator[tuple[Cost, list[ir.Operation]]]:
    """Each cost, with the ops of one name and location that have it. A lowered kernel has thousands that are alike."""
    for block, runs, seconds_per_cycle in zip(profile.ops, profile.runs, timing.seconds_per_cycle, strict=True):
        alike = collections.defaultdict(list)
        for op in block if runs else ():
            work, moved = profile.work.get(op, {}), (profile.copied.get(op, 0), profile.sent.get(op, 0))
            if any(counts := counts_of(op)) or work or any(moved):
                alike[op.name, op.location, counts, tuple(work.items()), *moved].append(op)
        for (_, _, counts, items, copied, sent), ops in alike.items():
            cycles = unit_cycles(dict(items), chip) * runs
            cost = Cost(
                flops=round(counts.flops * runs),
                matmul_flops=round(counts.matmul_flops * runs),
                transcendentals=round(counts.transcendentals * runs),
                bytes_accessed=copied,
                seconds=float(cycles @ seconds_per_cycle),
                work={unit: round(count * runs) for unit, count in items if count},
                unit_seconds=by_bound(cycles / chip.clock_hz / profile.schedule.cores),
                ici_bytes={REMOTE: sent} if sent else {},
            )
            yield cost, ops


def _write(profile: Profile, costs: list[tuple[Cost, list[ir.Operation]]]) -> None:
    for op in (op for block in profile.ops for op in block if OP_COST in op.attributes):
        del op.attributes[OP_COST]
    for cost, (first, *others) in costs:
        write_cost(first, cost)
        for op in others if OP_COST in first.attributes else ():
            op.attributes[OP_COST] = first.attributes[OP_COST]


def _by_line(costs: list[tuple[Cost, list[ir.Operation]]], others: Iterable[LineCost] = ()) -> tuple[LineCost, ...]:
    lines = {(line.file, line.line): line for line in others}
    for cost, ops in costs:
        file, number, _ = source_line(ops[0].location) or ("", 0, 0)
        line = lines.get((file, number), LineCost())
        names = tuple(dict.fromkeys([*line.ops, *map(_label, ops)]))
        lines[file, number] = LineCost.of(line + cost * len(ops), file=file, line=number, ops=names)
    return tuple(sorted(lines.values(), key=lambda line: -line.seconds))


def _label(op: ir.Operation) -> str:
    if op.name == "tpu.assume_layout" and "smalti.in_layout" in op.attributes:
        return " -> ".join(op.attributes[name][0].value for name in ("smalti.in_layout", "smalti.out_layout"))
    return str(op.name)
