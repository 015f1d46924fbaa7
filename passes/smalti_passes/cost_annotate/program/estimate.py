"""Puts together the `Estimate` of a whole StableHLO module."""

import collections
import dataclasses
import functools
from collections.abc import Iterable

from jaxlib.mlir import ir

from smalti.cost import Estimate, KernelCost, Unknown, write_cost
from smalti.cost.annotations import OP_COST
from smalti.framework import PassError, walk
from smalti.mosaic.custom_call import kernel_calls
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel import warn_about_memory
from smalti_passes.cost_annotate.options import KernelOptions
from smalti_passes.cost_annotate.program.advice import advice_for
from smalti_passes.cost_annotate.program.breakdown import CostBreakdown, live_at_peak
from smalti_passes.cost_annotate.program.compiled import platform_note
from smalti_passes.cost_annotate.program.count_rules import KERNEL
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.fusion_costs import is_bookkeeping
from smalti_passes.cost_annotate.program.graph import HloBlock, HloNode
from smalti_passes.cost_annotate.program.host_usage import peak_host_bytes
from smalti_passes.cost_annotate.program.instructions import instruction_costs
from smalti_passes.cost_annotate.program.kernels import Kernels
from smalti_passes.cost_annotate.program.layouts import shapes_on_a_device
from smalti_passes.cost_annotate.program.machines import MachineRates
from smalti_passes.cost_annotate.program.ranges import seconds_range
from smalti_passes.cost_annotate.program.reading import HloProgram
from smalti_passes.cost_annotate.program.run_counts import RunCounter
from smalti_passes.cost_annotate.program.sharding import read_meshes
from smalti_passes.cost_annotate.program.sources import OpSources
from smalti_passes.cost_annotate.program.timelines import timelines_of
from smalti_passes.cost_annotate.program.timing import CallCost, ProgramTiming, Steps, Tally, Term, total_of
from smalti_passes.cost_annotate.program.unfused import unfused, unfused_peak

_MISSING = "the collectives that the partitioner will add are missing; those of a shard_map are counted"


def estimate_program(
    module: ir.Operation,
    program: HloProgram,
    machine: MachineRates,
    assumptions: Assumptions,
    annotate_ops: bool,
    kernel_options: KernelOptions | None,
) -> Estimate:
    """Returns the estimate of a program. With `annotate_ops`, it also writes each op's cost on `module`."""
    try:
        steps = Steps(program, machine)
        for node in program.nodes:
            if node.counts.transfer and node.counts.transfer.kind:
                steps.network.route(node.counts.transfer)
    except ValueError as error:
        raise PassError(module, str(error)) from None
    tally = RunCounter(steps, Kernels(kernel_options, assumptions, steps.network), assumptions).tally(
        program.main, program.known, program.devices
    )
    timing = ProgramTiming(steps, tally)
    sources = OpSources()
    terms = list(timing.terms())
    usage = timing.usages[program.main]
    if program.compiled:
        assumptions.note(platform_note(module.attributes, bool(machine.chip), machine.system.chip.name))
    _list_unknowns(program, tally, assumptions)
    kernels = _kernels(module, program, tally, assumptions)
    if annotate_ops:
        _annotate(module, program, terms)
    if usage.peak > machine.peaks.hbm_bytes:
        limit = f"a {machine.system.chip.name} has {machine.peaks.hbm_bytes / 1e9:.1f}"
        assumptions.note(f"about {usage.peak / 1e9:.1f} GB are live at once, and {limit}")
    shape_of = shapes_on_a_device(read_meshes(module))
    breakdown = CostBreakdown(terms, sources)
    return Estimate.of(
        breakdown.total(),
        name=program.name,
        target=machine.system.name,
        peaks=machine.peaks,
        seconds_range=seconds_range(timing, assumptions),
        peak_hbm_bytes=usage.peak,
        peak_host_bytes=peak_host_bytes(program.main, program.held),
        devices=program.devices,
        per_device=program.devices > 1 and _describe_devices(program, steps, assumptions),
        kernels=kernels,
        lines=breakdown.lines(),
        call_sites=breakdown.call_sites(),
        scopes=breakdown.scopes(),
        instructions=instruction_costs(program.compiled, terms, tally, sources) if program.compiled else {},
        phases=breakdown.phases(),
        collectives=breakdown.collectives(shape_of),
        live=live_at_peak(usage, program.names, sources, shape_of),
        timelines=timelines_of(timing, sources),
        advice=advice_for(timing, sources),
        **_unfused_figures(program, tally, kernels),
    )


def _unfused_figures(program: HloProgram, tally: Tally, kernels: Iterable[KernelCost]) -> dict[str, object]:
    """Returns the fields of `Estimate` that follow JAX's roofline, in which nothing is fused."""
    steps_of = functools.cache(unfused)
    traffic = 0
    matmuls = collections.Counter(kernels=sum(kernel.bytes_accessed * kernel.calls for kernel in kernels))
    for block, times in tally.items():
        for node, _, moved in steps_of(block).steps if isinstance(block, HloBlock) else ():
            if node.counts.given:
                matmuls["kernels"] += node.counts.given.bytes_accessed * times
            elif not (node.counts.transfer or node.is_control_flow or node.name == KERNEL or is_bookkeeping(node)):
                traffic += moved * times
            if node.counts.matmul:
                for part, value in ("lhs", node.operands[0]), ("rhs", node.operands[1]), ("result", node.results[0]):
                    matmuls[part] += value.unpadded_bytes * times
    return {
        "unfused_bytes": traffic + matmuls["kernels"],
        "unfused_peak_bytes": unfused_peak(program.main, steps_of),
        "product_bytes": dict(+matmuls),
    }


def _list_unknowns(program: HloProgram, tally: Tally, assumptions: Assumptions) -> None:
    """Records the ops whose cost is unknown, in every branch: one that looks cheap may be the slowest."""
    unread = {key.node for key in tally if isinstance(key, CallCost) and key.cost is None}
    for node in program.nodes:
        if node in unread:
            kind, key = "custom call", str(getattr(node.attribute("kernel_name"), "value", node.name))
            message = f"the kernel {key!r} is for a TPU, and counts as nothing"
        elif node.counts.unknown:
            kind, key = "custom call" if node.op.name == "stablehlo.custom_call" else "op", node.name
            message = f"the {kind} {key!r} has an unknown cost, and counts as reading and writing its arrays"
        else:
            continue
        file, line, _ = node.source
        assumptions.unknown(node.location, Unknown(kind=kind, key=key, message=message, file=file, line=line))


def _kernels(
    module: ir.Operation, program: HloProgram, tally: Tally, assumptions: Assumptions
) -> tuple[KernelCost, ...]:
    """Returns the cost of each distinct kernel call in program order, and passes on its warnings and notes."""
    order = {node: position for position, node in enumerate(program.nodes) if node.name == KERNEL}
    calls = sorted(
        (key for key in tally if isinstance(key, CallCost) and key.node in order), key=lambda call: order[call.node]
    )
    positions = {op: position for position, op in enumerate(kernel_calls(module) if calls else ())}
    merged: dict[object, KernelCost] = {}
    warned = set()
    firsts: dict[object, object] = {}
    for call in calls:
        if not isinstance(cost := call.cost, KernelCost):
            continue
        key = call.node.op, call.node.source, call.identity
        times = tally[call] + (merged[key].calls if key in merged else 0)
        position = positions[program.original(call.node)]
        timelines = cost.timelines if firsts.setdefault(call.identity, key) == key else ()
        merged[key] = dataclasses.replace(cost, calls=times, position=position, timelines=timelines)
        if (cost.name, cost.vmem_bytes) not in warned:
            warned.add((cost.name, cost.vmem_bytes))
            warn_about_memory(call.node.location, cost)
        if tally[call]:
            assumptions.add(call.node.location, cost)
    return tuple(merged.values())


def _annotate(module: ir.Operation, program: HloProgram, terms: Iterable[Term]) -> None:
    """Writes on each op of the user's module its cost over all its runs, in place of any from an earlier estimate."""
    by_op = collections.defaultdict[object, list[Term]](list)
    for term in terms:
        by_op[program.original(term[0])].append(term)
    for op in walk(module):
        if op in by_op or OP_COST in op.attributes:
            write_cost(op, total_of(by_op[op]))


def _describe_devices(program: HloProgram, steps: Steps, assumptions: Assumptions) -> bool:
    """Notes which devices the figures cover and what they lack. Returns whether they are for one device."""
    devices, partitioned, network = program.devices, program.partitioned, steps.network
    if not (partitioned or program.compiled) and not any(node.counts.transfer for node in program.nodes):
        assumptions.note(f"the figures are for all {devices} devices together, without the partitioner's collectives")
        return False
    assumptions.note(f"the figures are for one of {devices} devices")
    shape = f"{'x'.join(map(str, network.topology))} {'chips' if steps.machine.chip else 'GPUs'}"
    if network.slices > 1:
        assumptions.note(f"the devices are in {network.slices} slices of {shape}, which the mesh's leading axes span")
    elif steps.machine.chip:
        assumptions.note(f"the devices are in one slice of {shape}")
    is_missing = not (partitioned and partitioned.has_collectives)
    if is_missing and any(v.axes for node in filter(_is_work, program.nodes) for v in (*node.operands, *node.results)):
        assumptions.note(_MISSING)
    return True


def _is_work(node: HloNode) -> bool:
    """Returns whether the op computes or moves data, so that a sharding on it could need a collective."""
    return node.name == "sdy.reshard" or (node.counts.kind is not FusionKind.ALIAS and not node.is_control_flow)
