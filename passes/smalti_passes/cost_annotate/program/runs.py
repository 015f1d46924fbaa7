"""How often each block and each kernel runs."""

import functools
from collections.abc import Mapping

import numpy as np

from smalti.cost import Cost, Unknown
from smalti_passes.cost_annotate.findings import Findings, place
from smalti_passes.cost_annotate.program.charges import is_call, ragged_matmul
from smalti_passes.cost_annotate.program.graph import WHILE, Block, Node, Value
from smalti_passes.cost_annotate.program.kernels import Kernels
from smalti_passes.cost_annotate.program.products import RAGGED
from smalti_passes.cost_annotate.program.rules import KERNEL
from smalti_passes.cost_annotate.program.timing import Call, Steps, Tally
from smalti_passes.cost_annotate.program.values import (
    DEVICE,
    FLOATS,
    INTEGERS,
    MAX_TRIPS_AT_ONCE,
    Causes,
    Known,
    Loop,
    Scope,
    Trips,
    chosen_branch,
)

# How many trips that differ are costed one by one, over a whole nest of loops. A longer loop is sampled.
_TRIPS, _FEWEST_TRIPS = 2048, 8
# Fewer are, if following the values that steer them would take more ops than this.
_EVALUATIONS = 20_000
# Costing a kernel is dear. A loop over a model's layers is taken whole, and a longer one is sampled thinly.
_TRIPS_OF_KERNELS, _SAMPLES_OF_KERNELS = 128, 16
_PATHS = 128
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Runs:
    """Each method adds to a tally, and returns what its additions change with."""

    def __init__(self, steps: Steps, kernels: Kernels, findings: Findings) -> None:
        self._steps, self._kernels, self._findings = steps, kernels, findings
        self._active = functools.cache(self._find_active)
        self._consulted: set[tuple[Value | None, Causes]] = set()
        """What has steered the tally: each branch's choice, and as None the values of kernels and loops."""

    def tally(self, block: Block, given: Mapping[Value, Known], devices: int) -> Tally:
        """Kernels that are never reached are listed too, since they are compiled."""
        tally, last = Tally(), Tally()
        if self._block(block, Scope(given), tally, _TRIPS) & DEVICE and devices > 1:
            self._block(block, Scope(given, device=devices - 1), last, _TRIPS)
            which = "last" if self._price(last) > self._price(tally) else "first"
            self._findings.note(f"devices may differ in their work; of the first and the last, the {which} is counted")
            tally = last if which == "last" else tally
        reached = {key.node for key in tally if isinstance(key, Call)}
        for node in block.walk():
            if node not in reached and node.name == KERNEL and is_call(node):
                cost = self._kernels.cost(node, lambda _: None)
                tally[Call(node, id(cost), cost)] = 0
        return tally

    def _find_active(self, block: Block) -> list[Node]:
        return [node for node in block.nodes if is_call(node) or (node.steers and node.counts.given is None)]

    def _block(self, block: Block, scope: Scope, tally: Tally, budget: int) -> Causes:
        tally[block] += 1
        causes = 0
        for node in self._active(block):
            if not node.steers:
                causes |= self._call(node, scope, tally)
            else:
                causes |= (self._loop if node.name == WHILE else self._branch)(node, scope, tally, budget)
        return causes

    def _call(self, node: Node, scope: Scope, tally: Tally) -> Causes:
        causes = 0

        def operand(index: int) -> np.ndarray | None:
            nonlocal causes
            known = scope.get(node.operands[index])
            causes |= known.causes if known else 0
            return known.array if known else None

        if node.name == RAGGED:
            if (sizes := operand(2)) is None:
                self._findings.note(f"{place(node.source, RAGGED)}: the group sizes are not known, and count as equal")
            identity = None if sizes is None else sizes.tobytes()
            tally[Call(node, identity, ragged_matmul(node, sizes, self._steps.machine))] += 1
        else:
            cost = self._kernels.cost(node, operand)
            tally[Call(node, id(cost), cost)] += 1
        self._consulted.add((None, causes))
        return causes

    def _branch(self, node: Node, scope: Scope, tally: Tally, budget: int) -> Causes:
        """The dearest branch, unless constants and loop counters alone choose another."""
        choice = scope.get(node.operands[0])
        if choice and not choice.causes & (DEVICE | INTEGERS | FLOATS):
            self._consulted.add((node.operands[0], choice.causes))
            return choice.causes | self._block(chosen_branch(node, choice.array), scope, tally, budget)
        causes, options = 0, [Tally() for _ in node.regions]
        for region, option in zip(node.regions, options, strict=True):
            causes |= self._block(region, scope, option, budget)
        tally.update(max(options, key=self._price))
        return causes

    def _price(self, tally: Tally) -> tuple[float, int]:
        costs = (
            (self._steps.total(key) if isinstance(key, Block) else key.cost, times) for key, times in tally.items()
        )
        total = Cost.total((cost, times) for cost, times in costs if cost)
        return total.seconds, total.flops

    def _loop(self, node: Node, scope: Scope, tally: Tally, budget: int) -> Causes:
        loop = scope.loop(node)
        found = self._trips(loop)
        trips, causes = found.count, found.causes
        self._consulted.add((None, causes))
        condition, body = node.regions
        for region, count in ((condition, trips + 1), (body, trips)):
            if count:
                causes |= self._repeat(loop, region, count, tally, budget)
        return causes & ~loop.cause

    def _repeat(self, loop: Loop, block: Block, count: int, tally: Tally, budget: int) -> Causes:
        inner_budget = max(budget // min(count, 32), _FEWEST_TRIPS)
        first = Tally()
        causes = self._block(block, loop.at(0), first, inner_budget)
        if not causes & loop.cause:
            tally.update({key: times * count for key, times in first.items()})
            return causes
        if (by_path := self._by_path(loop, block, count, inner_budget)) is not None:
            tally.update(by_path[0])
            return by_path[1]
        tally.update(first)
        if any(isinstance(key, Call) and key.node.name == KERNEL for key in first):
            most = min(budget, count if count <= _TRIPS_OF_KERNELS else _SAMPLES_OF_KERNELS)
        else:
            before = loop.scope.evaluations
            self._block(block, loop.at(min(2, count - 1)), Tally(), inner_budget)
            most = min(budget, max(_FEWEST_TRIPS, _EVALUATIONS // max(1, loop.scope.evaluations - before)))
        if count > most:
            where = place(loop.node.source, WHILE)
            self._findings.note(f"{where}: the loop's {count} trips differ, and {most} of them stand for all")
        for trip, weight in _later_trips(count, most):
            each = Tally()
            causes |= self._block(block, loop.at(trip), each, inner_budget)
            tally.update({key: times * weight for key, times in each.items()})
        return causes

    def _by_path(self, loop: Loop, block: Block, count: int, budget: int) -> tuple[Tally, Causes] | None:
        """If trips differ only in branches that the counters choose, one trip stands for all that take its way."""
        if count > MAX_TRIPS_AT_ONCE:
            return None
        tally, causes = Tally(), 0
        in_each_trip = functools.cache(lambda choice: loop.in_each_trip(choice, count))
        left = np.ones(count, bool)
        for _ in range(_PATHS):
            outer, self._consulted = self._consulted, set()
            trip, each = int(left.argmax()), Tally()
            causes |= self._block(block, loop.at(trip), each, budget)
            choices = [in_each_trip(value) if value else None for value, why in self._consulted if why & loop.cause]
            outer |= self._consulted
            self._consulted = outer
            alike = left.copy()
            for choice in choices:
                if choice is None:
                    return None
                alike &= choice == choice[trip]
            left &= ~alike
            weight = int(np.count_nonzero(alike))
            tally.update({key: times * weight for key, times in each.items()})
            if not left.any():
                return tally, causes
        return None

    def _trips(self, loop: Loop) -> Trips:
        if loop.trips and loop.trips.exact:
            return loop.trips
        line = loop.node.source
        key = place(line, WHILE)
        if key in self._findings.trips:
            return Trips(self._findings.trips[key])
        trips = loop.trips or Trips(1)
        assumed = f"as its limit of {trips.count}" if loop.trips else "once"
        message = f"the loop has an unknown trip count, and counts {assumed}"
        unknown = Unknown(kind="trip count", key=key, message=message, file=line.file, line=line.line)
        self._findings.unknown(loop.node.location, unknown)
        return trips


def _later_trips(count: int, most: int) -> list[tuple[int, int]]:
    """Trips after the first, each with how many it stands for: the last, and one from each stretch of the rest."""
    if count <= most:
        return [(trip, 1) for trip in range(1, count)]
    edges = [1 + (count - 2) * number // (most - 2) for number in range(most - 1)]
    stretches = [(edges[number], edges[number + 1] - edges[number]) for number in range(most - 2)]
    picks = [(start + int(n * _GOLDEN_RATIO % 1 * length), length) for n, (start, length) in enumerate(stretches)]
    return [*picks, (count - 1, 1)]
