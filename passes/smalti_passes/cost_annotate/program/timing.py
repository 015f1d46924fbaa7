"""A program on a machine. Each block is scheduled once, with the mean time of each of its loops, branches and calls."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import TypeAlias

from smalti.cost import Cost
from smalti_passes.cost_annotate.program.charges import Charge, Step, steps_of
from smalti_passes.cost_annotate.program.graph import WHILE, Block, Node, Value
from smalti_passes.cost_annotate.program.machines import Machine
from smalti_passes.cost_annotate.program.memory import Usage, usage_of
from smalti_passes.cost_annotate.program.network import Network
from smalti_passes.cost_annotate.program.ordering import Order, order_of
from smalti_passes.cost_annotate.program.reading import Program


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel or a ragged product, with particular values. `cost` is None if it is unknown."""

    node: Node
    identity: object
    cost: Cost | None = dataclasses.field(compare=False)


Tally: TypeAlias = collections.Counter[Block | Call]
Term: TypeAlias = tuple[Node, Cost | Charge, int]
"""An op costs so much, so many times."""


class Steps:
    """What each block does by itself. Raises ValueError if the system cannot hold the program's devices."""

    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine, self.network = program, machine, Network(machine.system, program.devices)
        self.of, self.total = functools.cache(self._of), functools.cache(self._total)

    def _of(self, block: Block) -> list[Step]:
        return steps_of(self.program.fused(block).fusions, self.machine, self.network)

    def _total(self, block: Block) -> Cost:
        """Its seconds if nothing overlapped, and its flops."""
        steps = self.of(block)
        flops = sum(charge.flops for step in steps for charge in step.charges)
        return Cost(seconds=sum(step.seconds + step.transfer_seconds for step in steps), flops=flops)


class Timing:
    """`orders` has each block that runs, after those of its loops and branches."""

    def __init__(self, steps: Steps, tally: Tally) -> None:
        self.steps, self.tally, self.program = steps, tally, steps.program
        self.orders: dict[Block, Order] = {}
        self._called, self._idle_trips = collections.defaultdict[Node, float](float), list[Term]()
        for key, times in tally.items():
            if isinstance(key, Call) and key.cost:
                self._called[key.node] += key.cost.seconds * times
        self.seconds = self._schedule(self.program.main)

    def _schedule(self, block: Block, repeats: bool = False) -> float:
        steps, further = self.steps.of(block), dict[Node, float]()
        for step in steps:
            if (node := step.fusion.root) in self._called or node.steers:
                further[node] = (self._regions(node) if node.steers else self._called[node]) / self.tally[block]
        self.orders[block] = order = order_of(steps, further, repeats)
        return order.seconds

    def _regions(self, node: Node) -> float:
        """Over all its runs. A trip takes at least one launch, even if it only counts."""
        runs = {region: self.tally[region] for region in node.regions if self.tally[region]}
        seconds = sum(
            self._schedule(region, node.name == WHILE and times > 1) * times for region, times in runs.items()
        )
        if node.name == WHILE and not seconds:
            launch, trips = self.steps.machine.launch_seconds, self.tally[node.regions[1]]
            self._idle_trips.append((node, Cost(seconds=launch, unit_seconds={"grid overhead": launch}), trips))
            return launch * trips
        return seconds

    def terms(self) -> Iterator[Term]:
        """The time for which the core waits is that of the transfer that it waits for."""
        for block, order in self.orders.items():
            times = self.tally[block]
            for event in order.events:
                if event.closes:
                    yield from ((charge.node, charge, times) for charge in event.step.charges)
                if event.stall:
                    yield event.step.fusion.root, Charge(event.step.fusion.root, seconds=event.stall), times
            for node in block.nodes:
                if (transfer := node.counts.transfer) and not transfer.kind:
                    nothing = dict.fromkeys(transfer.axes, 0)
                    yield node, Charge(node, ici_bytes=nothing, ici_latency=nothing), times
        for key, times in self.tally.items():
            if isinstance(key, Call) and key.cost and times:
                yield key.node, key.cost, times
        yield from (term for term in self._idle_trips if term[2])

    @functools.cached_property
    def usages(self) -> dict[Block, Usage]:
        """Of every branch, since XLA makes room for one that is not taken."""
        usages: dict[Block, Usage] = {}
        for node in reversed(self.program.nodes):
            for region in node.regions if node.steers else ():
                order = self.orders.get(region) or order_of(self.steps.of(region), {})
                usages[region] = usage_of(region, self.program.fused(region), order, usages)
        main = self.program.main
        usages[main] = usage_of(main, self.program.fused(main), self.orders[main], usages, self.program.held)
        return usages

    def peak_if_held(self, held: Collection[Value]) -> int:
        main = self.program.main
        return usage_of(main, self.program.fused(main), self.orders[main], self.usages, held).peak
