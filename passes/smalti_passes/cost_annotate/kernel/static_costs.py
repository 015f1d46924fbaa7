"""Computes the costs of a kernel that do not depend on its grid or on the values of its operands."""

from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.cost import Cost
from smalti.cost.annotations import given_cost
from smalti.framework import PassError, analysis
from smalti.mosaic.graph import Graph, Op
from smalti.mosaic.kernel import Kernel
from smalti.mosaic.ops import DMA, WAITS
from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.counts import FlopCounts, by_signature, counts_of, dead_ops, is_undescribed
from smalti_passes.cost_annotate.kernel.dma import DmaSize, size_of_dma
from smalti_passes.cost_annotate.kernel.layouts import Relayout, work_with_layouts
from smalti_passes.cost_annotate.kernel.spills import Pressure, pressures
from smalti_passes.cost_annotate.kernel.straight_line import StraightLineRegion, straight_line_regions
from smalti_passes.cost_annotate.kernel.units import UNITS
from smalti_passes.cost_annotate.kernel.work import Work, given_work, work_by_op


class StaticCosts(NamedTuple):
    """The costs of one run of each op and straight-line region. All calls of a kernel share them.

    Attributes:
        counts: The arithmetic of each op.
        work: The instructions of each op, with those that spill its results and load them again.
        region_of: The index in `regions` of each op's region.
        copies: The size of each DMA and wait, and of each op whose bytes the user has given.
    """

    kernel: Kernel
    graph: Graph
    counts: dict[Op, FlopCounts]
    work: dict[Op, Work]
    pressures: list[Pressure]
    relayouts: list[Relayout]
    regions: list[StraightLineRegion]
    region_of: dict[Op, int]
    copies: dict[Op, DmaSize]
    assumptions: Assumptions


def read_static_costs(function: ir.Operation, chip: Target, layouts: bool) -> StaticCosts:
    """Returns the static costs of a kernel's function. With `layouts`, it chooses them if there are none."""
    kernel = Kernel(function)
    graph = analysis(Graph, function)
    assumptions = Assumptions()
    demands = pressures(graph, chip)
    dead = dead_ops(graph.ops)
    counts_for = by_signature(counts_of)
    chosen = work_with_layouts(graph, chip, assumptions, layouts)
    counts = {op: counts_for(op) if op.has_vectors and op not in dead else FlopCounts() for op in graph.ops}
    work = work_by_op(graph, chip, chosen.work if chosen else None, dead)
    copies = {op: size_of_dma(op, chip) for op in graph.ops if op.name == DMA or op.name in WAITS}
    for op in (op for op in graph.ops if op not in dead):
        if given := _given(op):
            counts[op] = FlopCounts(max(given.flops, given.matmul_flops), given.matmul_flops, given.transcendentals)
            work[op] = given_work(given, chip)
            if given.bytes_accessed or op in copies:
                copies[op] = DmaSize(given.bytes_accessed, given.bytes_accessed, hbm_ends=1)
        elif is_undescribed(op):
            message = f"'{op.name}' has an unknown cost, and counts as one vector instruction for each vreg"
            assumptions.unknown_in_kernel(op.ir, "price", op.name, message)
    for pressure in demands:
        if pressure.peak > chip.constants.free_registers:
            for op, size in pressure.held.items():
                moves = round(size * chip.constants.spill_traffic)
                work[op] += ("store", moves), ("load", moves)
    regions = straight_line_regions(graph, work, chip)
    relayouts = chosen.relayouts if chosen else []
    region_of = {op: number for number, region in enumerate(regions) for op in region.ops}
    return StaticCosts(kernel, graph, counts, work, demands, relayouts, regions, region_of, copies, assumptions)


def _given(op: Op) -> Cost | None:
    """Returns the cost that the user gave for an op, if any."""
    given = given_cost(op.ir, op.name)
    if given and (strange := set(given.work).difference(UNITS)):
        raise PassError(op.ir, f"its cost has work for {min(strange)!r}, and the units are {', '.join(UNITS)}")
    return given
