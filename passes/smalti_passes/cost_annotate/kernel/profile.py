"""What one call of a kernel does, before any fitted parameter is applied."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.cost import Cost
from smalti.cost.annotations import given_cost
from smalti.framework import PassError, analysis
from smalti.mosaic.graph import Graph, Op, Scope
from smalti.mosaic.kernel import Kernel
from smalti.mosaic.ops import DMA
from smalti.targets import Target
from smalti_passes.cost_annotate.findings import Findings
from smalti_passes.cost_annotate.kernel.call import Operand
from smalti_passes.cost_annotate.kernel.control import Evaluator
from smalti_passes.cost_annotate.kernel.counts import Counts, by_signature, counts_of, dead_ops, is_undescribed
from smalti_passes.cost_annotate.kernel.dma import Copy, copy_of
from smalti_passes.cost_annotate.kernel.grid import Contents, Grid
from smalti_passes.cost_annotate.kernel.layouts import Relayout, chosen_work
from smalti_passes.cost_annotate.kernel.spills import FREE_REGISTERS, Pressure, pressures
from smalti_passes.cost_annotate.kernel.steps import schedule_of
from smalti_passes.cost_annotate.kernel.timing import UNITS, Schedule, unit_cycles
from smalti_passes.cost_annotate.kernel.work import Work, given_work, work_by_op


class Statics(NamedTuple):
    """What a kernel's IR tells whatever its operands are. The lists and arrays have an entry for each block.

    Attributes:
        counts: Of one run of each op.
        work: The instructions of one run of each op, with those that spill its results and load them again.
    """

    kernel: Kernel
    graph: Graph
    counts: dict[Op, Counts]
    work: dict[Op, Work]
    pressures: list[Pressure]
    relayouts: list[Relayout]
    cycles: np.ndarray
    stages: np.ndarray
    copies: list[tuple[int, Op, Copy]]
    findings: Findings


@dataclasses.dataclass(frozen=True)
class Profile:
    """Of the whole call.

    Attributes:
        runs: How often each block runs.
        copied: For each DMA, the bytes that it reads from and writes to HBM.
        sent: For each DMA to another chip, the bytes that it sends.
        window_bytes: What the pipeline reads from and writes to HBM.
    """

    statics: Statics
    grid: tuple[int, ...]
    runs: list[float]
    copied: Mapping[Op, int]
    sent: Mapping[Op, int]
    window_bytes: int
    schedule: Schedule


def read_statics(function: ir.Operation, chip: Target, layouts: bool) -> Statics:
    """With `layouts`, they are chosen for a kernel that has none."""
    kernel, graph, findings = Kernel(function), analysis(Graph, function), Findings()
    demands, dead, counts_for = pressures(graph, chip), dead_ops(graph.ops), by_signature(counts_of)
    chosen = chosen_work(graph, chip, findings, layouts)
    counts = {op: counts_for(op) if op.has_vectors and op not in dead else Counts() for op in graph.ops}
    work = work_by_op(graph, chip, chosen.work if chosen else None, dead)
    copies = [
        (scope.number, op, copy_of(op, itertools.islice(scope.ops, position + 1, None), chip))
        for scope in graph.scopes
        for position, op in enumerate(scope.ops)
        if op.name == DMA
    ]
    for op in (op for op in graph.ops if op not in dead):
        if given := _given(op):
            counts[op] = Counts(max(given.flops, given.matmul_flops), given.matmul_flops, given.transcendentals)
            work[op], size = given_work(given, chip), given.bytes_accessed
            copies = [copy for copy in copies if copy[1] is not op] if op.name == DMA else copies
            copies += [(op.scope.number, op, Copy(size, size, 1, False, False))] if size else []
        elif is_undescribed(op):
            message = f"'{op.name}' has no price, and counts as one vector instruction for each vreg"
            findings.unknown_in_kernel(op.ir, "price", op.name, message)
    for pressure in demands:
        for op, size in pressure.held.items() if pressure.peak > FREE_REGISTERS else ():
            work[op] += ("store", size), ("load", size)
    cycles = np.array([unit_cycles(_sum(work[op] for op in scope.ops), chip) for scope in graph.scopes])
    stages = np.array([own.stages / _unrolling(scope) for own, scope in zip(demands, graph.scopes, strict=True)])
    relayouts = chosen.relayouts if chosen else []
    return Statics(kernel, graph, counts, work, demands, relayouts, cycles, stages, copies, findings)


def profile_kernel(
    statics: Statics, operands: Sequence[Operand], contents: Contents, chip: Target, name: str, findings: Findings
) -> Profile:
    graph, cycles, copies = statics.graph, statics.cycles, statics.copies
    findings.add(graph.function.location, statics.findings)
    grid = Grid(statics.kernel, graph, operands, contents, chip, name, findings)
    body = Evaluator(graph, grid.sizes, findings)
    prices: dict[Hashable, float] = dict(enumerate(cycles.max(axis=1)))
    for number, _, copy in copies:
        prices[number] += copy.padded_bytes / chip.hbm_bytes_per_second * chip.clock_hz
    body.price = lambda key: prices.get(key, 0)
    tally = grid.tally(body)

    amounts = [(op, copy, tally.get(op, tally.get(number, 0))) for number, op, copy in copies]
    sizes = [(op, copy, copy.bytes * grid.total(amount)) for op, copy, amount in amounts]
    sent = {op: round(size) for op, copy, size in sizes if copy.remote}
    traffic = [grid.traffic(operand) for operand in operands if operand.argument.type.space in ("vmem", "smem")]
    return Profile(
        statics,
        grid.sizes,
        runs=[grid.total(tally.get(scope.number, 0)) for scope in graph.scopes],
        copied={op: round(size * copy.hbm_ends) for op, copy, size in sizes},
        sent=sent,
        window_bytes=sum(entry.logical_bytes for entry in traffic),
        schedule=schedule_of(grid, chip, cycles, statics.stages, tally, traffic, copies, sum(sent.values())),
    )


def _given(op: Op) -> Cost | None:
    given = given_cost(op.ir, op.name)
    if given and (strange := set(given.work).difference(UNITS)):
        raise PassError(op.ir, f"its cost has work for {min(strange)!r}, and the units are {', '.join(UNITS)}")
    return given


def _unrolling(scope: Scope) -> int:
    """How many trips of a loop overlap, where Pallas has left unrolling it to the back end."""
    factor = scope.owner and scope.owner.ir.attributes.get("tpu.late_unroll")
    return max(factor.value, 1) if isinstance(factor, ir.IntegerAttr) else 1


def _sum(works: Iterable[Work]) -> Work:
    return tuple((unit, count * times) for work, times in Counter(works).items() for unit, count in work)
