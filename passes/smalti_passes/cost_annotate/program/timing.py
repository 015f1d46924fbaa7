"""Times a whole program. Each block is scheduled once, with the mean time of its loops, branches and kernels."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias, cast

from smalti.cost import Cost
from smalti_passes.cost_annotate.program.fusion_costs import OpCost, ProgramStep, steps_of
from smalti_passes.cost_annotate.program.given_order import given_order
from smalti_passes.cost_annotate.program.graph import WHILE, HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.machines import LAUNCH, MachineRates
from smalti_passes.cost_annotate.program.memory import HbmUsage, usage_of
from smalti_passes.cost_annotate.program.network import Network
from smalti_passes.cost_annotate.program.offloading import as_transfers, is_offloaded
from smalti_passes.cost_annotate.program.ordering import BlockSchedule, order_of
from smalti_passes.cost_annotate.program.reading import HloProgram
from smalti_passes.cost_annotate.program.vmem import resident_arrays, with_prefetching


@dataclasses.dataclass(frozen=True)
class CallCost:
    """A kernel or a ragged matmul with particular operand values, which `identity` tells apart.

    `cost` is that of one call, or None if it is unknown.
    """

    node: HloNode
    identity: object
    cost: Cost | None = dataclasses.field(compare=False)


Tally: TypeAlias = collections.Counter[HloBlock | CallCost]
"""How often each block and each call runs."""
Term: TypeAlias = tuple[HloNode, Cost | OpCost, int]
"""An op, its cost, and how many times that counts."""


def total_of(terms: Iterable[Term]) -> Cost:
    """Returns the sum of the terms."""
    return Cost.total((cast(Cost, cost), times) for _, cost, times in terms)  # An `OpCost` has the same fields.


class Steps:
    """A cache of each block's steps, `of(block)`, and of their sum, `total(block)`.

    Raises:
        ValueError: If the system cannot hold the program's devices.
    """

    def __init__(self, program: HloProgram, machine: MachineRates) -> None:
        self.program = program
        self.machine = machine
        self.network = Network(machine.system, program.devices)
        self.of = functools.cache(self._of)
        self._resident = functools.cache(self._find_resident)
        self.total = functools.cache(self._total)

    def _of(self, block: HloBlock) -> list[ProgramStep]:
        return steps_of(self.program.fused(block).fusions, self.machine, self.network, self._resident(block))

    def _find_resident(self, block: HloBlock) -> set[HloValue]:
        # Two cores that share an op do not share their VMEM, so what one op hands to the next goes through HBM.
        if not self.machine.chip or self.machine.chip.cores > 1 or self.program.compiled:
            return set()
        room = self.machine.spare_vmem_bytes * self.machine.constants.resident_share
        return resident_arrays(self.program.fused(block), room, is_entry=block is self.program.main)

    def loading_seconds(self, region: HloBlock) -> float:
        """Returns the time to bring into VMEM what a loop or a branch keeps there, and to store its results."""
        fused = self.program.fused(region)
        inside = {value for fusion in fused.fusions for value in fusion.writes}.difference(fused.results)
        return sum(value.bytes for value in self._resident(region) - inside) / self.machine.hbm_rate

    def _total(self, block: HloBlock) -> Cost:
        """Returns the block's flops, and its time if nothing overlapped."""
        steps = self.of(block)
        flops = sum(op_cost.flops for step in steps for op_cost in step.op_costs)
        return Cost(seconds=sum(step.seconds + step.transfer_seconds for step in steps), flops=flops)


class ProgramTiming:
    """The schedule and the time of a program.

    Attributes:
        orders: The schedule of each block that runs, after those of its loops and branches.
        offloaded: The total time of each kernel that runs beside the core.
        overheads: The time of loops and branches that is not in their regions.
        seconds: The time of the whole program.
    """

    def __init__(self, steps: Steps, tally: Tally) -> None:
        self.steps, self.tally, self.program = steps, tally, steps.program
        self.orders: dict[HloBlock, BlockSchedule] = {}
        self._called = collections.defaultdict[HloNode, float](float)
        self.offloaded = collections.defaultdict[HloNode, float](float)
        self.overheads: list[Term] = []
        for key, times in tally.items():
            if isinstance(key, CallCost) and key.cost:
                (self.offloaded if is_offloaded(key.node) else self._called)[key.node] += key.cost.seconds * times
        self.seconds = self._schedule(self.program.main)

    def _schedule(self, block: HloBlock, repeats: bool = False) -> float:
        """Schedules a block and the regions inside it, and returns the time of one run."""
        beside = {node: seconds / self.tally[block] for node, seconds in self.offloaded.items()}
        steps, nested = as_transfers(self.steps.of(block), beside), dict[HloNode, float]()
        for step in steps:
            if (node := step.fusion.root) in self._called or node.is_control_flow:
                nested[node] = (
                    self._regions(node, self.tally[block]) if node.is_control_flow else self._called[node]
                ) / self.tally[block]
        order = self._order(steps, nested, repeats)
        if not self.program.compiled and any(step.load and step.load.prefetchable for step in steps):
            order = self._order(with_prefetching(steps, order, self.steps.machine), nested, repeats)
        self.orders[block] = order
        return order.seconds

    def _order(self, steps: list[ProgramStep], nested: dict[HloNode, float], repeats: bool = False) -> BlockSchedule:
        if compiled := self.program.compiled:
            return given_order(compiled, steps, nested)
        return order_of(steps, nested, self.steps.machine.constants, repeats)

    def _regions(self, node: HloNode, entries: int) -> float:
        """Returns the time of a loop or a branch over all its runs. An iteration of modelled ops has a least time."""
        runs = {region: self.tally[region] for region in node.regions if self.tally[region]}
        seconds = sum(
            self._schedule(region, node.name == WHILE and times > 1) * times for region, times in runs.items()
        )
        busy = {"HBM": sum(self.steps.loading_seconds(region) * min(times, entries) for region, times in runs.items())}
        if node.name == WHILE and not any(inner.counts.given for inner in node.regions[1].nodes):
            busy[LAUNCH] = max(self.steps.machine.iteration_seconds * self.tally[node.regions[1]] - seconds, 0)
        if overhead := sum(busy.values()):
            busy = {unit: time for unit, time in busy.items() if time}
            self.overheads.append((node, Cost(seconds=overhead, unit_seconds=busy), 1))
        return seconds + overhead

    def terms(self) -> Iterator[Term]:
        """Yields every cost in the program, with its op. A stall counts for the transfer that the core waits for."""
        for block, order in self.orders.items():
            times = self.tally[block]
            for event in order.events:
                if event.closes:
                    yield from ((op_cost.node, op_cost, times) for op_cost in event.step.op_costs)
                if event.stall:
                    yield event.step.fusion.root, OpCost(event.step.fusion.root, seconds=event.stall), times
            for node in block.nodes:
                if (transfer := node.counts.transfer) and not transfer.kind:
                    nothing = dict.fromkeys(transfer.axes, 0)
                    yield node, OpCost(node, ici_bytes=nothing, ici_latency=nothing), times
        for key, times in self.tally.items():
            if isinstance(key, CallCost) and key.cost and times:
                yield key.node, Cost.of(key.cost, seconds=0.0) if key.node in self.offloaded else key.cost, times
        yield from self.overheads

    @functools.cached_property
    def usages(self) -> dict[HloBlock, HbmUsage]:
        """The HBM use of each block. That includes branches that are not taken, since XLA allocates for them too."""
        usages: dict[HloBlock, HbmUsage] = {}
        for node in reversed(self.program.nodes):
            for region in node.regions if node.is_control_flow else ():
                order = self.orders.get(region) or self._order(self.steps.of(region), {})
                usages[region] = usage_of(region, self.program.fused(region), order, usages)
        main = self.program.main
        usages[main] = usage_of(main, self.program.fused(main), self.orders[main], usages, self.program.held)
        return usages

    def peak_if_held(self, held: Collection[HloValue]) -> int:
        """Returns the peak HBM if the caller kept only these arguments, and donated the others."""
        main = self.program.main
        return usage_of(main, self.program.fused(main), self.orders[main], self.usages, held).peak
