"""Puts a kernel's counts, time and VMEM together, and writes them on its ops."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.cost.annotations import OP_COST, write_cost, write_kernel_cost
from smalti.cost.records import Buffer, Cost, KernelCost, LineCost, Peaks
from smalti.framework import PassError, source_line
from smalti.mosaic.call_site import CallSite
from smalti.mosaic.graph import Op
from smalti.mosaic.kernel import kernel_of
from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions, line_of
from smalti_passes.cost_annotate.call_sites import CallStacks, call_sites
from smalti_passes.cost_annotate.kernel.advice import advice_for
from smalti_passes.cost_annotate.kernel.call import operands_of
from smalti_passes.cost_annotate.kernel.grid import Contents
from smalti_passes.cost_annotate.kernel.profile import CallProfile, profile_kernel
from smalti_passes.cost_annotate.kernel.ranges import seconds_range
from smalti_passes.cost_annotate.kernel.recording import Recording
from smalti_passes.cost_annotate.kernel.static_costs import StaticCosts, read_static_costs
from smalti_passes.cost_annotate.kernel.surroundings import ALONE, Surroundings
from smalti_passes.cost_annotate.kernel.timeline import typical_step
from smalti_passes.cost_annotate.kernel.timing import KernelTiming, predict
from smalti_passes.cost_annotate.kernel.units import by_bound, unit_cycles
from smalti_passes.cost_annotate.kernel.vmem import buffers_in, spills
from smalti_passes.cost_annotate.kernel.work import Work

REMOTE = "remote DMA"
_Alike = tuple[Cost, list[Op]]
"""A cost, and the ops that each have it."""


def read_kernel(module: ir.Operation, target: Target, layouts: bool) -> StaticCosts:
    """Returns the static costs of the kernel in `module`, which may be at any stage of the lowering.

    With `layouts`, a kernel that has no vector layouts gets them on a copy. Otherwise its relayouts are left out.
    """
    if (function := kernel_of(module)) is None:
        raise PassError(module, "the module has no function to cost")
    return read_static_costs(function, target, layouts)


def annotate_kernel(
    static: StaticCosts,
    target: Target,
    *,
    name: str = "",
    contents: Contents | None = None,
    operand_types: Sequence[ir.Type] | None = None,
    result_types: Sequence[ir.Type] | None = None,
    trips: Mapping[str, int] | None = None,
    recording: Recording | None = None,
    vmem_limit_bytes: int | None = None,
    surroundings: Surroundings = ALONE,
    annotate_ops: bool = True,
    annotate_function: bool = True,
    advise: bool = True,
) -> KernelCost:
    """Costs one call of a kernel.

    Args:
        contents: Returns an operand's value. It is called only for the operands that control the kernel.
        operand_types: The call's, with `result_types`. They tell inputs from outputs, and where edge blocks end.
        trips: Trip counts that cannot be read from the IR, by their `Unknown.key`.
        recording: The scalars of a real run of this call, which then leave nothing unknown.
        vmem_limit_bytes: The call's own limit, if it sets one.
        annotate_ops: Whether each op gets its `Cost`.
        annotate_function: Whether the function gets the result.
        advise: Whether to look for advice, which costs rewritten copies of the kernel.
    """
    kernel = static.kernel
    name = name or kernel.name
    assumptions = Assumptions(trips or {})
    operands = operands_of(kernel, static.graph, operand_types, result_types)

    def profiled(assumed: Assumptions) -> CallProfile:
        values = contents or (lambda _: None)
        return profile_kernel(static, operands, values, target, name, assumed, recording, surroundings)

    profile = profiled(assumptions)
    timing = predict(profile.schedule)
    costs = list(_op_costs(profile, timing, target))
    if annotate_ops:
        _write(profile, costs)

    def declared(space: str) -> list[Buffer]:
        return buffers_in(space, kernel, static.graph, operands, target)

    file, line, _ = line_of(kernel.function)
    stacks = CallStacks()
    body = Cost.total((cost, len(ops)) for cost, ops in costs)
    waiting = {
        bound: timing.unit_seconds.get(bound, 0) - body.unit_seconds.get(bound, 0)
        for bound in ("HBM", "grid overhead", profile.schedule.overhead)
    }
    pipeline = LineCost(
        ops=("the grid and its block copies",),
        bytes_accessed=sum(entry.logical_bytes for entry in profile.traffic),
        seconds=max(timing.seconds - body.seconds, 0),
        unit_seconds={bound: seconds for bound, seconds in waiting.items() if seconds > 0},
    )
    cost = KernelCost.of(
        dataclasses.replace(body + pipeline, seconds=timing.seconds, unit_seconds=timing.unit_seconds),
        name=name,
        target=target.name,
        peaks=Peaks.of(target),
        file=file,
        line=line,
        seconds_range=seconds_range(timing, target, assumptions, lambda end: predict(profiled(end).schedule)),
        grid=profile.grid,
        vmem=(*declared("vmem"), *spills(static.pressures, target)),
        smem_bytes=sum(buffer.bytes for buffer in declared("smem")),
        smem_limit_bytes=target.smem_bytes,
        vmem_limit_bytes=target.vmem_limit(vmem_limit_bytes),
        vmem_capacity_bytes=target.vmem_bytes,
        lines=_slowest_first([*_by_line((cost, ops, ops[0].name) for cost, ops in costs), pipeline]),
        call_sites=call_sites((stacks(ops[0].ir.location), cost, len(ops)) for cost, ops in costs),
        relayouts=_slowest_first(_relayouts(profile, timing, target)),
        timelines=typical_step(profile, timing),
        unknowns=assumptions.unknowns,
        notes=tuple(assumptions.notes),
        depends_on_data=assumptions.depends_on_data,
    )
    if advise:
        recost = functools.partial(
            annotate_kernel,
            target=target,
            name=name,
            contents=contents,
            operand_types=operand_types,
            result_types=result_types,
            trips=trips,
            vmem_limit_bytes=vmem_limit_bytes,
            surroundings=surroundings,
            annotate_ops=False,
            annotate_function=False,
            advise=False,
        )
        # A recording is of this kernel's ops, so it does not apply to a rewritten copy.
        site = CallSite.of_types(operand_types, result_types)
        cost = dataclasses.replace(
            cost, advice=advice_for(cost, static, site, target, recost if recording is None else None)
        )
    if annotate_function:
        write_kernel_cost(kernel.function, cost)
    return cost


def _op_costs(profile: CallProfile, timing: KernelTiming, chip: Target) -> Iterator[_Alike]:
    """Yields each cost once, with all ops of one name and location that have it. A lowered kernel has thousands."""
    static = profile.static
    for number, region in enumerate(static.regions):
        if not (runs := profile.runs[region.scope.number]):
            continue
        alike = collections.defaultdict[tuple, dict[Hashable, list[Op]]](dict)
        stalls = collections.defaultdict[Op, float](float)
        idle = sum(stall.cycles for stall in region.stalls)
        for stall in region.stalls:
            stalls[stall.op] += float(timing.stalls[number]) * stall.cycles / idle
        for op in region.ops:
            counts, work = static.counts[op], static.work[op]
            waiting = stalls.get(op) or timing.waits.get(op, 0.0)
            if any(counts) or work or waiting or op in profile.copied:
                details = profile.copied.get(op, 0), profile.sent.get(op, 0), waiting, _waits_for(op, profile, timing)
                alike[counts, work, *details].setdefault((op.name, op.ir.location.attr), []).append(op)
        for (counts, work, copied, sent, waiting, bound), groups in alike.items():
            cost = _cost_of_work(work, number, profile, timing, chip)
            seconds = waiting * runs / profile.schedule.cores
            cost = dataclasses.replace(
                cost + Cost(seconds=seconds, unit_seconds={bound: seconds}) if seconds else cost,
                flops=round(counts.flops * runs),
                matmul_flops=round(counts.matmul_flops * runs),
                transcendentals=round(counts.transcendentals * runs),
                bytes_accessed=copied,
                ici_bytes={REMOTE: sent} if sent else {},
            )
            yield from ((cost, ops) for ops in groups.values())


def _waits_for(op: Op, profile: CallProfile, timing: KernelTiming) -> str:
    """Returns the bound that an op's stalls count under."""
    if op not in timing.waits:
        return "grid overhead" if profile.schedule.once_a_step[profile.static.region_of[op]] else "latency"
    return timing.wait_bounds.get(op, "latency")


def _relayouts(profile: CallProfile, timing: KernelTiming, chip: Target) -> Iterator[LineCost]:
    return _by_line(
        (_cost_of_work(tuple(work.items()), profile.static.region_of[op], profile, timing, chip), [op], change)
        for op, change, work in profile.static.relayouts
        if profile.runs[op.scope.number]
    )


def _cost_of_work(work: Work, region: int, profile: CallProfile, timing: KernelTiming, chip: Target) -> Cost:
    """Returns the cost of some instructions in a straight-line region, over all runs of that region."""
    runs = profile.runs[profile.schedule.scopes[region]]
    instructions = collections.Counter[str]()
    for unit, count in work:
        instructions[unit] += round(count * runs)
    cycles = unit_cycles(work, chip) * timing.slowdowns * runs / profile.schedule.cores
    busy = by_bound(cycles / chip.clock_hz)
    return Cost(seconds=float(cycles @ timing.seconds_per_cycle[region]), work=dict(instructions), unit_seconds=busy)


def _write(profile: CallProfile, costs: list[_Alike]) -> None:
    """Writes each op's cost on it, in place of any from an earlier estimate."""
    for op in profile.static.graph.ops:
        if op.has(OP_COST):
            del op.ir.attributes[OP_COST]
    for cost, (first, *others) in costs:
        write_cost(first.ir, cost)
        for op in others if first.has(OP_COST) else ():
            op.ir.attributes[OP_COST] = first.ir.attributes[OP_COST]


def _by_line(costs: Iterable[tuple[Cost, list[Op], str]]) -> Iterator[LineCost]:
    """Sums costs by source line. Each cost comes with the ops that have it, and a name for them."""
    lines = collections.defaultdict(list)
    for cost, ops, name in costs:
        lines[(source_line(ops[0].ir.location) or ("", 0))[:2]].append((cost, len(ops), name))
    for (file, line), entries in lines.items():
        total = Cost.total((cost, times) for cost, times, _ in entries)
        yield LineCost.of(total, file=file, line=line, ops=tuple(dict.fromkeys(name for *_, name in entries)))


def _slowest_first(lines: Iterable[LineCost]) -> tuple[LineCost, ...]:
    return tuple(sorted(lines, key=lambda line: -line.seconds))
