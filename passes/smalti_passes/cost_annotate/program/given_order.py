"""Times the steps of a compiled block in XLA's own order. Only asynchronous ops overlap the core's work."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from smalti.framework import hlo
from smalti_passes.cost_annotate.program.compiled import CompiledGraph
from smalti_passes.cost_annotate.program.fusion_costs import OpCost, ProgramStep
from smalti_passes.cost_annotate.program.graph import HloNode
from smalti_passes.cost_annotate.program.ordering import BlockSchedule, CoreEvent


def given_order(graph: CompiledGraph, steps: Sequence[ProgramStep], nested: Mapping[HloNode, float]) -> BlockSchedule:
    """Schedules the steps of a block. `nested` has the time of each loop, branch and kernel.

    A transfer runs from its start, once its links are free. An asynchronous copy, such as a prefetch into VMEM, gets
    the HBM time that the core's steps leave. The core waits for either at its `-done`.
    """
    starting = collections.defaultdict[str, list[ProgramStep]](list)
    for step in steps:
        op = graph.instructions.get(step.fusion.root)
        if op and hlo.STARTED_BY in op.attributes and (step.resources or step.seconds):
            starting[op.attributes[hlo.STARTED_BY].value].append(step)
    clock = _Clock()
    for step in steps:
        for started in starting.pop(graph.name_of(step.fusion.root), ()):
            clock.start(started)
        clock.finish(step, nested.get(step.fusion.root, 0.0))
    return BlockSchedule(clock.events, clock.transfers, clock.now)


class _Clock:
    """The core, the links and the queue of copies, as a block runs."""

    def __init__(self) -> None:
        self.now = 0.0
        self.events: list[CoreEvent] = []
        self.transfers: list[tuple[ProgramStep, float]] = []
        self._links: dict[str, float] = {}
        """When each link is free."""
        self._ends: dict[HloNode, float] = {}
        """When each transfer ends, or for a copy what `_spare` must reach."""
        self._spare = self._queued = 0.0
        """The HBM time that the core has left so far, and what that will be when all started copies are done."""

    def start(self, step: ProgramStep) -> None:
        if step.resources:
            begin = max(self.now, *(self._links.get(link, 0.0) for link in step.resources))
            end = begin + step.transfer_seconds
            self._links |= dict.fromkeys(step.resources, end)
            self.transfers.append((step, begin))
        else:
            end = self._queued = max(self._queued, self._spare) + _hbm_seconds(step)
        self._ends[step.fusion.root] = end
        self.events.append(CoreEvent(step, self.now, 0.0, closes=False))

    def finish(self, step: ProgramStep, nested: float) -> None:
        root, stall, busy = step.fusion.root, 0.0, _hbm_seconds(step)
        if step.resources:
            if root not in self._ends:
                self.start(step)
            stall = max(self._ends[root] - self.now, 0.0)
        elif root in self._ends:
            wait, busy = max(self._ends[root] - self._spare, 0.0), 0.0
            shares = [_waiting(op_cost, wait / step.seconds) for op_cost in step.op_costs]
            step = dataclasses.replace(step, seconds=wait, op_costs=shares)
        seconds = step.seconds + nested
        self.events.append(CoreEvent(step, self.now + stall, seconds, opens=root not in self._ends, stall=stall))
        self.now += stall + seconds
        self._spare += stall + max(seconds - busy, 0.0)


def _hbm_seconds(step: ProgramStep) -> float:
    return sum(op_cost.unit_seconds.get("HBM", 0.0) for op_cost in step.op_costs)


def _waiting(op_cost: OpCost, share: float) -> OpCost:
    """Returns the cost of an op of an asynchronous copy, for a share of which the core waits."""
    busy = {unit: seconds for unit, seconds in op_cost.unit_seconds.items() if unit == "HBM"}
    return dataclasses.replace(op_cost, seconds=op_cost.seconds * share, unit_seconds=busy)
