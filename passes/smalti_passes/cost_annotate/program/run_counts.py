"""Counts how often each block and each kernel of a program runs.

A loop whose iterations are alike is visited once and multiplied out. If they differ only in branches on the loop's
counters, one iteration is visited for each path, for up to 2 million iterations. Otherwise each is visited: up to 128
if the tables of a kernel differ, and else up to 2,048, or fewer in a nest or a large body. A longer loop is sampled,
with a note. In a run of the program, every iteration that differs is visited, on every device.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping

import numpy as np

from smalti.cost import Cost, Unknown
from smalti.framework import hlo
from smalti_passes.cost_annotate.assumptions import Assumptions, Extreme, line_key
from smalti_passes.cost_annotate.kernel.sampling import stratified
from smalti_passes.cost_annotate.program.across_devices import RAGGED_EXCHANGE
from smalti_passes.cost_annotate.program.collectives import collective
from smalti_passes.cost_annotate.program.count_rules import KERNEL
from smalti_passes.cost_annotate.program.execution import Execution
from smalti_passes.cost_annotate.program.folding import NoValue
from smalti_passes.cost_annotate.program.fusion_costs import is_data_dependent, ragged_matmul
from smalti_passes.cost_annotate.program.graph import WHILE, HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.kernels import Kernels
from smalti_passes.cost_annotate.program.matmuls import RAGGED
from smalti_passes.cost_annotate.program.timing import CallCost, Steps, Tally
from smalti_passes.cost_annotate.program.values import (
    DEVICE,
    FLOATS,
    INTEGERS,
    MAX_ITERATIONS_AT_ONCE,
    ROUTED,
    Dependencies,
    KnownArray,
    Loop,
    ProgramValues,
    Trips,
    ValueScope,
    chosen_branch,
)

# How many differing iterations are costed one by one, over a whole nest of loops. A longer loop is sampled.
_ITERATIONS, _FEWEST_ITERATIONS = 2048, 8
# Fewer are costed if evaluating the values that control them would take more ops than this.
_EVALUATIONS = 20_000
# Costing a kernel is slow. A loop over a model's layers is visited whole, and a longer one is sampled thinly.
_ITERATIONS_OF_KERNELS, _SAMPLES_OF_KERNELS = 128, 16
_PATHS = 128


class RunCounter:
    """Counts the runs of blocks and kernels.

    Each private method adds to a tally, and returns the `Dependencies` of what it added. `budget` is how many
    iterations it may visit one by one.
    """

    def __init__(self, steps: Steps, kernels: Kernels, assumptions: Assumptions) -> None:
        self._steps = steps
        self._kernels = kernels
        self._assumptions = assumptions
        self._active = functools.cache(self._find_active)
        self._consulted: set[tuple[HloValue | None, Dependencies]] = set()
        """The values that the tally has depended on: each branch's selector, and None for a kernel or a loop."""
        self._has_guessed = False

    def tally(self, block: HloBlock, given: Mapping[HloValue, KnownArray], devices: int) -> Tally:
        """Returns the runs on the slower of the first and the last device, or in a run on the slowest of all.

        A kernel that is never reached is listed with 0 runs, since it is still compiled.
        """
        assumptions, execution = self._assumptions, None
        if assumptions.run:
            execution = Execution(assumptions.run, self._steps.program.names, devices, self._kernels, assumptions)
        scope, tally = self._slowest_device(block, ProgramValues(given, devices, assumptions.skew, execution))
        if execution:
            execution.finish()
        if self._has_guessed:
            assumptions.time_factors = self._time_factors(block, scope, tally)
        self._size_exchanges(tally)
        reached = {key.node for key in tally if isinstance(key, CallCost)}
        for node in block.walk():
            if node not in reached and node.name == KERNEL and is_data_dependent(node):
                cost = self._kernels.cost(node, lambda _: None)
                tally[CallCost(node, id(cost), cost)] = 0
        return tally

    def _slowest_device(self, block: HloBlock, values: ProgramValues) -> tuple[ValueScope, Tally]:
        count = values.devices.count
        tallies = collections.defaultdict[int, Tally](Tally)
        dependencies = self._block(block, values.on(0), tallies[0], _ITERATIONS)
        slowest = 0
        if dependencies & DEVICE and count > 1:
            for device in range(1, count) if values.execution else [count - 1]:
                dependencies |= self._block(block, values.on(device), tallies[device], _ITERATIONS)
            slowest = max(tallies, key=lambda device: self._cost(tallies[device]))
            which = f"of the first and the last, the {'last' if slowest else 'first'}"
            which = f"the slowest, number {slowest}," if values.execution else which
            self._assumptions.note(f"devices may differ in their work; {which} is counted")
        if dependencies & ROUTED:
            skew = values.skew
            loads = "every group its equal share" if skew == 1 else f"one group {skew:g} times its share"
            self._assumptions.note(f"a router's choices are not known, and count as giving {loads}")
        return values.on(slowest), tallies[slowest]

    def _time_factors(self, block: HloBlock, scope: ValueScope, tally: Tally) -> tuple[float, float]:
        """Counts again with each guess at its bounds, and returns the two times as multiples of the tally's."""
        seconds, factors = self._cost(tally)[0], []
        for extreme in Extreme.LEAST, Extreme.MOST:
            bound, other = Assumptions(self._assumptions.trips, extreme=extreme), Tally()
            RunCounter(self._steps, self._kernels, bound)._block(block, scope, other, _ITERATIONS)
            factors.append(math.inf if bound.is_unbounded else self._cost(other)[0] / seconds if seconds else 1)
        return min(factors[0], 1), max(factors[1], 1)

    def _size_exchanges(self, tally: Tally) -> None:
        """Takes the ragged all-to-alls out of a tally, and gives each the counts of the mean size that it moves."""
        runs = collections.defaultdict[HloNode, dict[object, int]](dict)
        for key in [key for key in tally if isinstance(key, CallCost) and key.node.name == RAGGED_EXCHANGE]:
            runs[key.node][key.identity] = tally.pop(key)
        for node, sizes in runs.items():
            transfer = node.counts.transfer
            size = round(np.average(list(sizes), weights=list(sizes.values())))
            resized = collective(transfer.kind, size, dict(transfer.extents), dict(transfer.mesh))
            node.counts = dataclasses.replace(node.counts, transfer=resized.transfer)
        if runs:
            self._steps.of.cache_clear()
            self._steps.total.cache_clear()

    def _find_active(self, block: HloBlock) -> list[HloNode]:
        """Returns the nodes whose cost depends on values: kernels, ragged ops, loops and branches."""
        return [
            node
            for node in block.nodes
            if is_data_dependent(node)
            or (node.is_control_flow and node.counts.given is None)
            or (node.name == RAGGED_EXCHANGE and node.counts.transfer and node.counts.transfer.kind)
        ]

    def _block(self, block: HloBlock, scope: ValueScope, tally: Tally, budget: int) -> Dependencies:
        tally[block] += 1
        dependencies = 0
        for node in self._active(block):
            if not node.is_control_flow:
                dependencies |= self._call(node, scope, tally)
            else:
                dependencies |= (self._loop if node.name == WHILE else self._branch)(node, scope, tally, budget)
        return dependencies

    def _call(self, node: HloNode, scope: ValueScope, tally: Tally) -> Dependencies:
        dependencies = 0

        def operand(index: int) -> np.ndarray | None:
            nonlocal dependencies
            known = scope.get(node.operands[index])
            dependencies |= known.dependencies if known else 0
            return known.array if known else None

        if node.name == RAGGED:
            if (sizes := operand(2)) is None:
                self._assumptions.note(
                    f"{line_key(node.source, RAGGED)}: the group sizes are not known, and count as equal"
                )
            identity = None if sizes is None else sizes.tobytes()
            tally[CallCost(node, identity, ragged_matmul(node, sizes, self._steps.machine))] += 1
        elif node.name == RAGGED_EXCHANGE:
            tally[CallCost(node, self._exchanged_bytes(node, operand(3), operand(5)), None)] += 1
        else:
            recording = None
            if scope.program.execution and self._kernels.needs_a_run(node, operand):
                with contextlib.suppress(NoValue):
                    (_, recording), of_run = scope.run_kernel(node)
                    dependencies |= of_run
            cost = self._kernels.cost(node, operand, recording)
            tally[CallCost(node, id(cost), cost)] += 1
        self._consulted.add((None, dependencies))
        return dependencies

    def _exchanged_bytes(self, node: HloNode, sent: np.ndarray | None, received: np.ndarray | None) -> int:
        """Returns the larger of what a ragged all-to-all sends and receives."""
        rows, room = node.operands[:2]
        if known := [int(np.maximum(sizes, 0).sum()) for sizes in (sent, received) if sizes is not None]:
            return rows.bytes * max(known) // max(rows.type.shape[0], 1)
        text = "the sizes are not known, and count as equal parts of the smaller buffer"
        self._assumptions.note(f"{line_key(node.source, RAGGED_EXCHANGE)}: {text}")
        return min(rows.bytes, room.bytes)

    def _branch(self, node: HloNode, scope: ValueScope, tally: Tally, budget: int) -> Dependencies:
        """Counts the slowest branch, unless constants and loop counters alone, or a run, select another."""
        choice = scope.get(node.operands[0])
        uncertain = ROUTED if scope.program.execution else DEVICE | INTEGERS | FLOATS | ROUTED
        if choice and not choice.dependencies & uncertain:
            self._consulted.add((node.operands[0], choice.dependencies))
            return choice.dependencies | self._block(chosen_branch(node, choice.array), scope, tally, budget)
        dependencies = 0
        options = [Tally() for _ in node.regions]
        for region, option in zip(node.regions, options, strict=True):
            dependencies |= self._block(region, scope, option, budget)
        self._has_guessed = True
        choose = min if self._assumptions.extreme is Extreme.LEAST else max
        tally.update(choose(options, key=self._cost))
        return dependencies

    def _cost(self, tally: Tally) -> tuple[float, int]:
        """Returns the seconds and the flops of a tally, by which to compare it with others."""
        costs = (
            (self._steps.total(key) if isinstance(key, HloBlock) else key.cost, times) for key, times in tally.items()
        )
        total = Cost.total((cost, times) for cost, times in costs if cost)
        return total.seconds, total.flops

    def _loop(self, node: HloNode, scope: ValueScope, tally: Tally, budget: int) -> Dependencies:
        loop = scope.loop(node)
        found = self._trips(loop)
        trips, dependencies = found.count, found.dependencies
        self._consulted.add((None, dependencies))
        condition, body = node.regions
        for region, count in ((condition, trips + 1), (body, trips)):
            if count:
                dependencies |= self._repeat(loop, region, count, tally, budget)
        return dependencies & ~loop.dependency

    def _repeat(self, loop: Loop, block: HloBlock, count: int, tally: Tally, budget: int) -> Dependencies:
        """Counts `count` runs of a loop's condition or body."""
        inner_budget = max(budget // min(count, 32), _FEWEST_ITERATIONS)
        first = Tally()
        dependencies = self._block(block, loop.at(0), first, inner_budget)
        if not dependencies & loop.dependency:
            tally.update({key: times * count for key, times in first.items()})
            return dependencies
        if (by_path := self._by_path(loop, block, count, inner_budget)) is not None:
            tally.update(by_path[0])
            return by_path[1]
        tally.update(first)
        values = loop.scope.program
        if values.execution:
            most = values.max_steps
        elif any(isinstance(key, CallCost) and key.node.name == KERNEL for key in first):
            most = min(budget, count if count <= _ITERATIONS_OF_KERNELS else _SAMPLES_OF_KERNELS)
        else:
            before = values.evaluations
            self._block(block, loop.at(min(2, count - 1)), Tally(), inner_budget)
            most = min(budget, max(_FEWEST_ITERATIONS, _EVALUATIONS // max(1, values.evaluations - before)))
        if count > most:
            where = line_key(loop.node.source, WHILE)
            self._assumptions.note(f"{where}: the loop's {count} iterations differ, and {most} of them were sampled")
        for iteration, weight in stratified(range(1, count), most - 1):
            each = Tally()
            dependencies |= self._block(block, loop.at(iteration), each, inner_budget)
            tally.update({key: times * weight for key, times in each.items()})
        return dependencies

    def _by_path(self, loop: Loop, block: HloBlock, count: int, budget: int) -> tuple[Tally, Dependencies] | None:
        """Counts a loop by visiting one iteration for each path through its branches.

        Returns None if the iterations differ in more than branches on the loop's counters.
        """
        if count > MAX_ITERATIONS_AT_ONCE:
            return None
        tally, dependencies = Tally(), 0
        in_each_iteration = functools.cache(lambda choice: loop.in_each_iteration(choice, count))
        left = np.ones(count, bool)
        for _ in range(_PATHS):
            outer, self._consulted = self._consulted, set()
            iteration, each = int(left.argmax()), Tally()
            dependencies |= self._block(block, loop.at(iteration), each, budget)
            choices = [
                in_each_iteration(value) if value else None for value, why in self._consulted if why & loop.dependency
            ]
            outer |= self._consulted
            self._consulted = outer
            alike = left.copy()
            for choice in choices:
                if choice is None:
                    return None
                alike &= choice == choice[iteration]
            left &= ~alike
            weight = int(np.count_nonzero(alike))
            tally.update({key: times * weight for key, times in each.items()})
            if not left.any():
                return tally, dependencies
        return None

    def _trips(self, loop: Loop) -> Trips:
        """Returns a loop's trip count. If that is unknown and not supplied, it is the loop's limit, or else 1."""
        if loop.trips and loop.trips.exact:
            return loop.trips
        if (stated := loop.node.attribute(hlo.TRIP_COUNT)) is not None:
            return Trips(stated.value)
        line = loop.node.source
        key = line_key(line, WHILE)
        if key in self._assumptions.trips:
            return Trips(self._assumptions.trips[key])
        trips = loop.trips or Trips(1)
        assumed = f"as its limit of {trips.count}" if loop.trips else "once"
        message = f"the loop has an unknown trip count, and counts {assumed}"
        unknown = Unknown(kind="trip count", key=key, message=message, file=line.file, line=line.line)
        self._assumptions.unknown(loop.node.location, unknown)
        self._has_guessed = True
        count = self._assumptions.bounded(trips.count, lambda: loop.trips.count if loop.trips else None)
        return dataclasses.replace(trips, count=count)
