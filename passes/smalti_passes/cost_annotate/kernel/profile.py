"""Finds what one call of a kernel does: how often each part runs, and what it copies. No fitted parameter enters."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from smalti.mosaic.graph import Op
from smalti.mosaic.ops import DMA, WAITS
from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.call import Operand
from smalti_passes.cost_annotate.kernel.dma import SIGNAL_WAIT, signals_in
from smalti_passes.cost_annotate.kernel.evaluator import Evaluator
from smalti_passes.cost_annotate.kernel.grid import BlockTraffic, Contents, Grid
from smalti_passes.cost_annotate.kernel.recording import Recording
from smalti_passes.cost_annotate.kernel.static_costs import StaticCosts
from smalti_passes.cost_annotate.kernel.steps import cores_of, kinds_of
from smalti_passes.cost_annotate.kernel.surroundings import ALONE, Surroundings
from smalti_passes.cost_annotate.kernel.timing import CallSchedule
from smalti_passes.cost_annotate.kernel.tracing import trace_of


@dataclasses.dataclass(frozen=True)
class CallProfile:
    """The totals of one call, over its whole grid.

    Attributes:
        runs: How often each scope runs.
        copied: For each DMA, the bytes that it reads from and writes to HBM.
        sent: For each DMA to another chip, the bytes that it sends.
        traffic: The copies of each operand's blocks.
    """

    static: StaticCosts
    grid: tuple[int, ...]
    runs: list[float]
    copied: Mapping[Op, int]
    sent: Mapping[Op, int]
    traffic: Sequence[BlockTraffic]
    schedule: CallSchedule


def profile_kernel(
    static: StaticCosts,
    operands: Sequence[Operand],
    contents: Contents,
    chip: Target,
    name: str,
    assumptions: Assumptions,
    recording: Recording | None = None,
    surroundings: Surroundings = ALONE,
) -> CallProfile:
    """Evaluates the kernel over its grid, with the operand values that `contents` returns and any recorded run."""
    graph, regions = static.graph, static.regions
    assumptions.add(graph.function.location, static.assumptions)
    grid = Grid(static.kernel, graph, operands, contents, chip, name, assumptions, recording)
    body = Evaluator(graph, grid.sizes, assumptions, grid.control)
    scope_costs = collections.defaultdict[Hashable, float](float)
    for region in regions:
        scope_costs[region.scope.number] += region.cycles.max()
    dmas = {op: copy for op, copy in static.copies.items() if op.name not in WAITS}
    for op, copy in dmas.items():
        scope_costs[op] = copy.padded_bytes / chip.hbm_bytes_per_second * chip.clock_hz
        scope_costs[op.scope.number] += scope_costs[op] + chip.constants.dma_seconds * chip.clock_hz
    body.scope_cost = scope_costs.__getitem__
    tally = grid.tally(body)

    runs = [grid.total(tally.get(scope.number, 0)) for scope in graph.scopes]
    amounts = {op: grid.total(tally[op]) if op in tally else runs[op.scope.number] for op in static.copies}
    traffic = [grid.traffic(operand) for operand in operands if grid.weights.size and surroundings.copies(operand)]
    traced = {op: copy for op, copy in static.copies.items() if op.name == DMA or op.name in WAITS} | signals_in(graph)
    waits = {op: (copy, amounts.get(op, 0)) for op, copy in traced.items() if op.name in (*WAITS, SIGNAL_WAIT)}
    schedule = CallSchedule(
        chip,
        cores_of(grid, chip),
        cycles=np.array([region.cycles for region in regions]),
        stalls=np.array([region.stall_cycles for region in regions]),
        chains=np.array([region.chain_cycles for region in regions]),
        scopes=np.array([region.scope.number for region in regions]),
        steps=kinds_of(grid, tally, traffic),
        dmas={op: (copy, amounts[op]) for op, copy in dmas.items()},
        waits=waits,
        trace=trace_of(grid, regions, traced, runs, assumptions) if waits else (),
        surroundings=surroundings,
    )
    copied = {op: round(copy.bytes * amounts[op] * copy.hbm_ends) for op, copy in dmas.items()}
    sent = {op: round(copy.bytes * amounts[op]) for op, copy in dmas.items() if copy.remote}
    return CallProfile(static, grid.sizes, runs, copied, sent, traffic, schedule)
