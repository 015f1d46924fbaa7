"""What one call of a kernel does, before any fitted parameter is applied."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.cost import Cost
from smalti.cost.annotations import given_cost
from smalti.framework import PassError, analysis
from smalti.mosaic.graph import Graph, Op
from smalti.mosaic.kernel import Kernel
from smalti.mosaic.ops import DMA, WAITS
from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.call import Operand
from smalti_passes.cost_annotate.kernel.control import Evaluator
from smalti_passes.cost_annotate.kernel.counts import Counts, by_signature, counts_of, dead_ops, is_undescribed
from smalti_passes.cost_annotate.kernel.dma import Copy, copy_of
from smalti_passes.cost_annotate.kernel.grid import Contents, Grid, Traffic
from smalti_passes.cost_annotate.kernel.layouts import Relayout, chosen_work
from smalti_passes.cost_annotate.kernel.spills import FREE_REGISTERS, Pressure, pressures
from smalti_passes.cost_annotate.kernel.steps import cores_of, kinds_of
from smalti_passes.cost_annotate.kernel.stretches import Stretch, stretches_of
from smalti_passes.cost_annotate.kernel.timing import Schedule
from smalti_passes.cost_annotate.kernel.tracing import trace_of
from smalti_passes.cost_annotate.kernel.units import UNITS
from smalti_passes.cost_annotate.kernel.work import Work, given_work, work_by_op


class Statics(NamedTuple):
    """What a kernel's IR tells whatever its operands are.

    Attributes:
        counts: Of one run of each op.
        work: The instructions of one run of each op, with those that spill its results and load them again.
        copies: Of its DMAs and waits, and of the ops that a user has given bytes.
    """

    kernel: Kernel
    graph: Graph
    counts: dict[Op, Counts]
    work: dict[Op, Work]
    pressures: list[Pressure]
    relayouts: list[Relayout]
    stretches: list[Stretch]
    stretch_of: dict[Op, int]
    copies: dict[Op, Copy]
    assumptions: Assumptions


@dataclasses.dataclass(frozen=True)
class Profile:
    """Of the whole call.

    Attributes:
        runs: How often each block runs.
        copied: For each DMA, the bytes that it reads from and writes to HBM.
        sent: For each DMA to another chip, the bytes that it sends.
        traffic: What the pipeline reads from and writes to HBM.
        firsts: A step of each of the schedule's kinds, as `traffic` numbers them.
    """

    statics: Statics
    grid: tuple[int, ...]
    runs: list[float]
    copied: Mapping[Op, int]
    sent: Mapping[Op, int]
    traffic: Sequence[Traffic]
    firsts: np.ndarray
    schedule: Schedule


def read_statics(function: ir.Operation, chip: Target, layouts: bool) -> Statics:
    """With `layouts`, they are chosen for a kernel that has none."""
    kernel, graph, assumptions = Kernel(function), analysis(Graph, function), Assumptions()
    demands, dead, counts_for = pressures(graph, chip), dead_ops(graph.ops), by_signature(counts_of)
    chosen = chosen_work(graph, chip, assumptions, layouts)
    counts = {op: counts_for(op) if op.has_vectors and op not in dead else Counts() for op in graph.ops}
    work = work_by_op(graph, chip, chosen.work if chosen else None, dead)
    copies = {op: copy_of(op, chip) for op in graph.ops if op.name == DMA or op.name in WAITS}
    for op in (op for op in graph.ops if op not in dead):
        if given := _given(op):
            counts[op] = Counts(max(given.flops, given.matmul_flops), given.matmul_flops, given.transcendentals)
            work[op], size = given_work(given, chip), given.bytes_accessed
            copies |= {op: Copy(size, size, 1)} if size or op in copies else {}
        elif is_undescribed(op):
            message = f"'{op.name}' has no price, and counts as one vector instruction for each vreg"
            assumptions.unknown_in_kernel(op.ir, "price", op.name, message)
    for pressure in demands:
        for op, size in pressure.held.items() if pressure.peak > FREE_REGISTERS else ():
            work[op] += ("store", size), ("load", size)
    stretches, relayouts = stretches_of(graph, work, chip), chosen.relayouts if chosen else []
    stretch_of = {op: number for number, stretch in enumerate(stretches) for op in stretch.ops}
    return Statics(kernel, graph, counts, work, demands, relayouts, stretches, stretch_of, copies, assumptions)


def profile_kernel(
    statics: Statics, operands: Sequence[Operand], contents: Contents, chip: Target, name: str, assumptions: Assumptions
) -> Profile:
    graph, stretches = statics.graph, statics.stretches
    assumptions.add(graph.function.location, statics.assumptions)
    grid = Grid(statics.kernel, graph, operands, contents, chip, name, assumptions)
    body, prices = Evaluator(graph, grid.sizes, assumptions), collections.defaultdict[Hashable, float](float)
    for stretch in stretches:
        prices[stretch.scope.number] += stretch.cycles.max()
    dmas = {op: copy for op, copy in statics.copies.items() if op.name not in WAITS}
    for op, copy in dmas.items():
        prices[op.scope.number] += copy.padded_bytes / chip.hbm_bytes_per_second * chip.clock_hz
    body.price = prices.__getitem__
    tally = grid.tally(body)

    runs = [grid.total(tally.get(scope.number, 0)) for scope in graph.scopes]
    amounts = {op: grid.total(tally[op]) if op in tally else runs[op.scope.number] for op in statics.copies}
    traffic = [grid.traffic(operand) for operand in operands if operand.argument.type.space in ("vmem", "smem")]
    kinds = kinds_of(grid, tally, traffic)
    waits = {op: (copy, amounts[op]) for op, copy in statics.copies.items() if op.name in WAITS}
    traced = {op: copy for op, copy in statics.copies.items() if op.name == DMA or op in waits}
    schedule = Schedule(
        chip,
        cores_of(grid, chip),
        np.array([stretch.cycles for stretch in stretches]),
        np.array([stretch.stall_cycles for stretch in stretches]),
        np.array([stretch.scope.number for stretch in stretches]),
        *kinds[:-1],
        dmas=[(copy, amounts[op]) for op, copy in dmas.items()],
        waits=waits,
        trace=trace_of(grid, stretches, traced, runs, assumptions) if waits else (),
    )
    copied = {op: round(copy.bytes * amounts[op] * copy.hbm_ends) for op, copy in dmas.items()}
    sent = {op: round(copy.bytes * amounts[op]) for op, copy in dmas.items() if copy.remote}
    return Profile(statics, grid.sizes, runs, copied, sent, traffic, kinds.firsts, schedule)


def _given(op: Op) -> Cost | None:
    given = given_cost(op.ir, op.name)
    if given and (strange := set(given.work).difference(UNITS)):
        raise PassError(op.ir, f"its cost has work for {min(strange)!r}, and the units are {', '.join(UNITS)}")
    return given
