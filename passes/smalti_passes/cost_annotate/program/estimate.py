"""The estimate of a whole StableHLO module."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from jaxlib.mlir import ir

from smalti.cost import Cost, Estimate, KernelCost, Unknown, write_cost
from smalti.cost.annotations import OP_COST
from smalti.framework import PassError, walk
from smalti.mosaic.custom_call import kernel_calls
from smalti_passes.cost_annotate.findings import Findings
from smalti_passes.cost_annotate.kernel import warn_about_memory
from smalti_passes.cost_annotate.options import KernelOptions
from smalti_passes.cost_annotate.program.advice import advice_for
from smalti_passes.cost_annotate.program.breakdown import Breakdown, live_at_peak
from smalti_passes.cost_annotate.program.charges import is_bookkeeping
from smalti_passes.cost_annotate.program.counts import Kind
from smalti_passes.cost_annotate.program.graph import Block, Node
from smalti_passes.cost_annotate.program.kernels import Kernels
from smalti_passes.cost_annotate.program.machines import Machine
from smalti_passes.cost_annotate.program.places import Places
from smalti_passes.cost_annotate.program.reading import Program
from smalti_passes.cost_annotate.program.rules import KERNEL
from smalti_passes.cost_annotate.program.runs import Runs
from smalti_passes.cost_annotate.program.timelines import timelines_of
from smalti_passes.cost_annotate.program.timing import Call, Steps, Tally, Term, Timing
from smalti_passes.cost_annotate.program.unfused import unfused, unfused_peak

_MISSING = "the collectives that the partitioner will add are missing; those of a shard_map are counted"


def estimate_program(
    module: ir.Operation,
    program: Program,
    machine: Machine,
    findings: Findings,
    annotate_ops: bool,
    kernel_options: KernelOptions | None,
) -> Estimate:
    try:
        steps = Steps(program, machine)
        for node in program.nodes:
            if node.counts.transfer and node.counts.transfer.kind:
                steps.network.route(node.counts.transfer)
    except ValueError as error:
        raise PassError(module, str(error)) from None
    tally = Runs(steps, Kernels(kernel_options, findings), findings).tally(program.main, program.known, program.devices)
    timing, places = Timing(steps, tally), Places()
    terms, usage = list(timing.terms()), timing.usages[program.main]
    _list_unknowns(program, tally, findings)
    kernels = _kernels(module, program, tally, findings)
    if annotate_ops:
        _annotate(module, program, terms)
    if usage.peak > machine.peaks.hbm_bytes:
        limit = f"a {machine.system.chip.name} has {machine.peaks.hbm_bytes / 1e9:.1f}"
        findings.note(f"about {usage.peak / 1e9:.1f} GB are live at once, and {limit}")
    breakdown = Breakdown(terms, places)
    return Estimate.of(
        breakdown.total(),
        name=program.name,
        target=machine.system.name,
        peaks=machine.peaks,
        peak_hbm_bytes=usage.peak,
        devices=program.devices,
        per_device=program.devices > 1 and _describe_devices(program, steps, findings),
        kernels=kernels,
        lines=breakdown.lines(),
        scopes=breakdown.scopes(),
        live=live_at_peak(usage, program.names, places),
        timelines=timelines_of(timing, places),
        advice=advice_for(timing, places),
        **_unfused_figures(program, tally, kernels),
    )


def _unfused_figures(program: Program, tally: Tally, kernels: Iterable[KernelCost]) -> dict[str, Any]:
    steps_of = functools.cache(unfused)
    traffic, products = 0, collections.Counter(kernels=sum(kernel.bytes_accessed * kernel.calls for kernel in kernels))
    for block, times in tally.items():
        for node, _, moved in steps_of(block).steps if isinstance(block, Block) else ():
            if node.counts.given:
                products["kernels"] += node.counts.given.bytes_accessed * times
            elif not (node.counts.transfer or node.steers or node.name == KERNEL or is_bookkeeping(node)):
                traffic += moved * times
            if node.counts.product:
                for part, value in ("lhs", node.operands[0]), ("rhs", node.operands[1]), ("result", node.results[0]):
                    products[part] += value.bytes * times
    return {
        "unfused_bytes": traffic + products["kernels"],
        "unfused_peak_bytes": unfused_peak(program.main, steps_of),
        "product_bytes": dict(+products),
    }


def _list_unknowns(program: Program, tally: Tally, findings: Findings) -> None:
    """Of every branch, since one that is cheap as far as is known may be the dearest."""
    unread = {key.node for key in tally if isinstance(key, Call) and key.cost is None}
    for node in program.nodes:
        if node in unread:
            kind, key = "custom call", str(getattr(node.attribute("kernel_name"), "value", node.name))
            message = f"the kernel {key!r} is not for this target's TensorCores, and counts as nothing"
        elif node.counts.unknown:
            kind, key = "custom call" if node.op.name == "stablehlo.custom_call" else "op", node.name
            message = f"the {kind} {key!r} has an unknown cost, and counts as reading and writing its arrays"
        else:
            continue
        file, line, _ = node.source
        findings.unknown(node.location, Unknown(kind=kind, key=key, message=message, file=file, line=line))


def _kernels(module: ir.Operation, program: Program, tally: Tally, findings: Findings) -> tuple[KernelCost, ...]:
    order = {node: position for position, node in enumerate(program.nodes) if node.name == KERNEL}
    calls = sorted(
        (key for key in tally if isinstance(key, Call) and key.node in order), key=lambda call: order[call.node]
    )
    positions = {op: position for position, op in enumerate(kernel_calls(module) if calls else ())}
    merged: dict[object, KernelCost] = {}
    warned, firsts = set(), dict[object, object]()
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
            findings.add(call.node.location, cost)
    return tuple(merged.values())


def _annotate(module: ir.Operation, program: Program, terms: Iterable[Term]) -> None:
    by_op = collections.defaultdict[object, list[Any]](list)
    for node, cost, times in terms:
        by_op[program.original(node)].append((cost, times))
    for op in walk(module):
        if op in by_op or OP_COST in op.attributes:
            write_cost(op, Cost.total(by_op[op]))


def _describe_devices(program: Program, steps: Steps, findings: Findings) -> bool:
    """Says which devices the figures are for and what they lack, and returns whether they are for one."""
    devices, partitioned, network = program.devices, program.partitioned, steps.network
    if not partitioned and not any(node.counts.transfer for node in program.nodes):
        findings.note(f"the figures are for all {devices} devices together, without the partitioner's collectives")
        return False
    findings.note(f"the figures are for one of {devices} devices")
    shape = f"{'x'.join(map(str, network.topology))} {'chips' if steps.machine.chip else 'GPUs'}"
    if network.slices > 1:
        findings.note(f"they are in {network.slices} slices of {shape}, which the mesh's leading axes span")
    elif steps.machine.chip:
        findings.note(f"they are in one slice of {shape}")
    is_missing = not (partitioned and partitioned.has_collectives)
    if is_missing and any(v.axes for node in filter(_is_work, program.nodes) for v in (*node.operands, *node.results)):
        findings.note(_MISSING)
    return True


def _is_work(node: Node) -> bool:
    return node.name == "sdy.reshard" or (node.counts.kind is not Kind.ALIAS and not node.steers)
