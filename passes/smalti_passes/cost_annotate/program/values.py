"""Evaluates arrays on demand, and finds the trip counts that follow from them.

By default only small arrays are evaluated, and a router with unknown scores gets the stand-in of `routing.py`. In a run
every argument has a value, so whatever a cost depends on is computed, and nothing else.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from smalti_passes.cost_annotate.kernel.recording import RecordedCall
from smalti_passes.cost_annotate.program.across_devices import COLLECTIVES, Devices
from smalti_passes.cost_annotate.program.count_rules import KERNEL
from smalti_passes.cost_annotate.program.execution import Execution
from smalti_passes.cost_annotate.program.folding import (
    IDENTITIES,
    NoValue,
    as_results,
    dtype_of,
    evaluate,
    evaluate_each,
)
from smalti_passes.cost_annotate.program.graph import TO_LOCAL, WHILE, HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.induction import Induction, Trips
from smalti_passes.cost_annotate.program.routing import ROUTING_RULES, Router

# The most iterations that are evaluated one by one. A counter with a constant step needs none.
MAX_STEPS, MAX_STEPS_OF_A_RUN = 1 << 12, 1 << 15
# The most iterations for which a function of the counters is evaluated at once, as one array.
MAX_ITERATIONS_AT_ONCE = 1 << 21
MAX_KNOWN_ELEMENTS = 1 << 22

# A limit this high is only a formality, and says nothing of how long the loop runs.
_NO_LIMIT = (1 << 31) - 2

# What a value depends on, as a set of bits: the device, an integer or a floating-point argument of the program, the
# stand-in for a router, and above these one bit for each enclosing loop.
Dependencies: TypeAlias = int
DEVICE, INTEGERS, FLOATS, ROUTED, _FIRST_LOOP = 1, 2, 4, 8, 16


class KnownArray(NamedTuple):
    """The value of an array, and what that depends on."""

    array: np.ndarray
    dependencies: Dependencies = 0


@dataclasses.dataclass
class _Shared:
    """The values of a scope that are the same on every device, and those of the iterations of its loops."""

    values: dict[HloValue, KnownArray] = dataclasses.field(default_factory=dict)
    inner: dict[tuple[HloNode, int | None], "_Shared"] = dataclasses.field(default_factory=dict)


class ProgramValues:
    """The values of a program on each of its devices. `on(device)` returns the scope of its top level.

    Attributes:
        execution: The run of the program, if there is one.
        evaluations: How many ops have been evaluated so far.
    """

    def __init__(
        self, given: Mapping[HloValue, KnownArray], devices: int, skew: float, execution: Execution | None
    ) -> None:
        self.devices, self.skew, self.execution = Devices(devices), skew, execution
        self.evaluations = 0
        self.max_steps = MAX_STEPS_OF_A_RUN if execution else MAX_STEPS
        self.max_elements = math.inf if execution else MAX_KNOWN_ELEMENTS
        # In a run, arguments are as certain as constants.
        self.shared = _Shared(
            {value: KnownArray(known.array) if execution else known for value, known in given.items()}
        )
        self.on = functools.cache(functools.partial(ValueScope, self))


class ValueScope:
    """The known values on one device: of the whole program, or of one iteration of a loop.

    With a `loop` but no `iteration`, only the values that are the same in every iteration are known.
    """

    def __init__(
        self, program: ProgramValues, device: int, loop: "Loop | None" = None, iteration: int | None = None
    ) -> None:
        self.program, self.device = program, device
        self._loop, self._iteration = loop, iteration
        self._chain: tuple[ValueScope, ...] = (*loop.scope._chain, self) if loop else (self,)
        self._shared: _Shared = program.shared
        if loop:
            self._shared = loop.scope._shared.inner.setdefault((loop.node, iteration), _Shared())
        self._values: dict[HloValue, KnownArray | None] = {}
        self._loops: dict[HloNode, Loop] = {}

    def loop(self, node: HloNode) -> "Loop":
        if node not in self._loops:
            self._loops[node] = Loop(node, self)
        return self._loops[node]

    def get(self, wanted: HloValue) -> KnownArray | None:
        """Returns a value, or None if it cannot be known. It uses a stack, since chains of ops can be very long."""
        pending = [wanted]
        while pending:
            value = pending[-1]
            home = self._home(value)
            if home._has(value):
                pending.pop()
            elif value.type.size > self.program.max_elements:
                home._set(value, None)
            elif value.node is None:
                home._set(value, home._argument(value))
            elif value.node.is_control_flow:
                home._set(value, home._control_flow(value.node, value.index))
            elif value.node.name in IDENTITIES:  # A barrier passes each operand on, whatever the others are.
                source = value.node.operands[value.index]
                if self._home(source)._has(source):
                    home._set(value, self._home(source)._values[source])
                else:
                    pending.append(source)
            elif missing := home._evaluate(value.node):
                pending.append(missing)
        return self._home(wanted)._values[wanted]

    def run_kernel(self, node: HloNode) -> tuple[RecordedCall, Dependencies]:
        """Runs a kernel in the executor, on every device that it talks to. Raises `NoValue` if that cannot be done."""
        if (execution := self.program.execution) is None:
            raise NoValue
        peers = execution.peers(node, self.device)
        operands, dependencies = self._operands_on(peers, node)
        call, differs = execution.run_kernel(node, self.device, dict(zip(peers, operands, strict=True)))
        return call, dependencies | (DEVICE if differs else 0)

    def _home(self, value: HloValue) -> "ValueScope":
        """Returns the scope that caches a value: that of the innermost loop in which it changes."""
        return self._chain[value.depth]

    def _has(self, value: HloValue) -> bool:
        """Returns whether `_values` has a value, after looking for it among those of the other devices."""
        if value not in self._values and value in self._shared.values:
            self._values[value] = self._shared.values[value]
        return value in self._values

    def _set(self, value: HloValue, known: KnownArray | None) -> None:
        self._values[value] = known
        if known and not known.dependencies & DEVICE:
            self._shared.values[value] = known

    def _on(self, device: int) -> "ValueScope":
        """Returns the same iteration on another device."""
        if self._loop is None:
            return self.program.on(device)
        return self._loop.scope._on(device).loop(self._loop.node).at(self._iteration)

    def _argument(self, value: HloValue) -> KnownArray | None:
        """Returns an argument of the program or of a loop's body."""
        if self._loop:
            return None if self._iteration is None else self._loop.carried(value.index, self._iteration)
        try:
            return KnownArray(self.program.execution.argument(value)) if self.program.execution else None
        except NoValue:
            return None

    def _evaluate(self, node: HloNode) -> HloValue | None:
        """Evaluates the node's results, or returns an operand that must be evaluated first."""
        operands: list[KnownArray] = []
        results: list[KnownArray | None] = [None] * len(node.results)
        for operand in node.operands:
            home = self._home(operand)
            if not home._has(operand):
                return operand
            if (known := home._values[operand]) is None:
                results[-1] = self._routed(node)
                break
            operands.append(known)
        else:
            self.program.evaluations += 1
            with contextlib.suppress(NoValue):
                arrays, dependencies = self._apply(node, [known.array for known in operands], _combined(operands))
                results = [KnownArray(array, dependencies) for array in arrays]
        for value, result in zip(node.results, results, strict=True):
            self._set(value, result)
        return None

    def _apply(
        self, node: HloNode, operands: list[np.ndarray], dependencies: Dependencies
    ) -> tuple[list[np.ndarray], Dependencies]:
        """Returns the results of an op whose operands are known, and what they depend on."""
        if node.name in ("stablehlo.partition_id", "stablehlo.replica_id"):
            return [np.array(self.device, np.uint32)], DEVICE
        if node.name == TO_LOCAL:
            if operands[0].shape == node.results[0].type.shape:
                return operands, dependencies
            return [self.program.devices.local_part(node, self.device, operands[0])], dependencies | DEVICE
        if node.name in COLLECTIVES:
            return self._collective(node, operands, dependencies)
        if node.name == KERNEL:
            call, dependencies = self.run_kernel(node)
            return call.results, dependencies
        execution = self.program.execution
        return (execution.evaluate if execution else evaluate)(node, operands), dependencies

    def _collective(
        self, node: HloNode, own: list[np.ndarray], dependencies: Dependencies
    ) -> tuple[list[np.ndarray], Dependencies]:
        devices, operands_differ = self.program.devices, bool(dependencies & DEVICE)
        peers = devices.peers(node, self.device)
        operands, theirs = self._operands_on(peers, node) if operands_differ else ([own] * len(peers), 0)
        differs = DEVICE if devices.differs(node, peers, operands_differ) else 0
        results = as_results(node, devices.combine(node, self.device, peers, operands))
        return results, (dependencies | theirs) & ~DEVICE | differs

    def _operands_on(self, devices: list[int], node: HloNode) -> tuple[list[list[np.ndarray]], Dependencies]:
        """Returns an op's operands on each of some devices, or raises `NoValue`."""
        operands = [[scope._known(operand) for operand in node.operands] for scope in map(self._on, devices)]
        arrays = [[known.array for known in own] for own in operands]
        return arrays, _combined(known for own in operands for known in own)

    def _known(self, value: HloValue) -> KnownArray:
        if (known := self.get(value)) is None:
            raise NoValue
        return known

    def _routed(self, node: HloNode) -> KnownArray | None:
        """Returns the stand-in for the last result of an op with an unknown operand, if that op is a router's."""
        # What is unknown for a whole loop may yet be known in each iteration.
        if node.name not in ROUTING_RULES or any(scope._loop and scope._iteration is None for scope in self._chain):
            return None
        consulted: list[KnownArray] = []

        def array_of(value: HloValue) -> np.ndarray:
            consulted.append(self._known(value))
            return consulted[-1].array

        is_per_device = node.site.mesh is not None
        try:
            routed = ROUTING_RULES[node.name](node, Router(self.program.skew, self.device * is_per_device), array_of)
            if routed is None:
                return None
            differs = DEVICE if is_per_device and not routed.is_even else 0
            return KnownArray(
                routed.array.astype(dtype_of(node.results[-1].type)), _combined(consulted) | ROUTED | differs
            )
        except NoValue:
            return None

    def _control_flow(self, node: HloNode, index: int) -> KnownArray | None:
        """Returns one result of a loop or a branch."""
        if node.name == WHILE:
            loop = self.loop(node)
            if loop.trips is None or not loop.trips.exact:
                return None
            dependencies, known = loop.trips.dependencies, loop.carried(index, loop.trips.count)
        elif choice := self.get(node.operands[0]):
            dependencies, known = choice.dependencies, self.get(chosen_branch(node, choice.array).results[index])
        else:
            return None
        return known and KnownArray(
            known.array, (known.dependencies | dependencies) & ((_FIRST_LOOP << node.site.depth) - 1)
        )


def _combined(arrays: Iterable[KnownArray]) -> Dependencies:
    return functools.reduce(int.__or__, (known.dependencies for known in arrays), 0)


def chosen_branch(node: HloNode, choice: np.ndarray) -> HloBlock:
    """Returns the region of an `if` or a `case` that a selector picks."""
    index = int(not choice) if node.name == "stablehlo.if" else int(choice)
    return node.regions[index if 0 <= index < len(node.regions) else -1]


class Loop:
    """One run of a while loop: its trip count, and the values in each iteration.

    Attributes:
        dependency: The bit that marks a value as changing from one iteration to the next.
    """

    def __init__(self, node: HloNode, scope: ValueScope) -> None:
        self.node, self.scope = node, scope
        self.dependency: Dependencies = _FIRST_LOOP << node.site.depth
        self._condition, self._body = node.regions
        self._induction = Induction(node, self._constant)
        self._scopes: dict[int | None, ValueScope] = {}
        self._followed: dict[int, list[KnownArray | None]] = collections.defaultdict(list)
        self._dependencies: Dependencies = 0

    def _constant(self, value: HloValue) -> np.ndarray | None:
        """Returns a value that is the same in every iteration, and records what it depends on."""
        if (known := self.at(None).get(value)) is None:
            return None
        self._dependencies |= known.dependencies
        return known.array

    def at(self, iteration: int | None) -> ValueScope:
        """Returns the values of one iteration, or with None those that are the same in all."""
        if iteration not in self._scopes:
            self._scopes[iteration] = ValueScope(self.scope.program, self.scope.device, self, iteration)
        return self._scopes[iteration]

    def carried(self, index: int, iteration: int) -> KnownArray | None:
        """Returns one of the loop's carried values at the start of an iteration."""
        first = self.scope.get(self.node.operands[index])
        if iteration == 0:
            return first and KnownArray(first.array, first.dependencies | self.dependency)
        if first and (step := self._induction.step(index)) is not None:
            array = np.array((int(first.array) + step * iteration) % (1 << 64), np.uint64).astype(first.array.dtype)
            return KnownArray(array, first.dependencies | self._dependencies | self.dependency)
        followed, most = self._followed[index], self.scope.program.max_steps
        while len(followed) < iteration <= most:
            if followed and followed[-1] is None:
                return None
            followed.append(self.at(len(followed)).get(self._body.results[index]))
        known = followed[iteration - 1] if iteration <= most else None
        return known and KnownArray(known.array, known.dependencies | self.dependency)

    @functools.cached_property
    def trips(self) -> Trips | None:
        """The trip count, or None if it is unknown.

        It is solved for if possible, then evaluated for many iterations at once, and last one iteration at a time. A
        loop that floating-point arguments or a router's choices would stop is taken to wait for convergence or for
        a last token, so its count is unknown.
        """
        solved = self._induction.solve(self._condition.results[0])
        if solved and solved.exact:
            return Trips(solved.count, self._dependencies & ~self.dependency)
        for count in (MAX_STEPS, MAX_ITERATIONS_AT_ONCE):
            if (each := self.in_each_iteration(self._condition.results[0], count)) is None:
                break
            if not each.all():
                return Trips(int(each.argmin()), self._dependencies & ~self.dependency)
        dependencies = self._dependencies
        for iteration in range(self.scope.program.max_steps + 1):
            goes_on = self.at(iteration).get(self._condition.results[0])
            if goes_on is None or goes_on.dependencies & (FLOATS | ROUTED):
                break
            dependencies |= goes_on.dependencies
            if not goes_on.array:
                return Trips(iteration, dependencies & ~self.dependency)
        if solved is None or solved.count >= _NO_LIMIT:
            return None
        return Trips(solved.count, self._dependencies & ~self.dependency, exact=False)

    def in_each_iteration(self, wanted: HloValue, count: int) -> np.ndarray | None:
        """Returns a scalar's value in each of the first `count` iterations, if it follows from the counters."""
        values: dict[HloValue, np.ndarray] = {}
        pending = [wanted]
        try:
            while pending:
                value = pending[-1]
                if value.depth <= self.node.site.depth:
                    values[pending.pop()] = self._invariant(value)
                elif (node := value.node) is None:
                    values[pending.pop()] = self._counter(value, count)
                elif node.is_control_flow:
                    return None
                elif missing := [operand for operand in node.operands if operand not in values]:
                    pending.append(missing[0])
                else:
                    results = evaluate_each(node, [values[operand] for operand in node.operands])
                    values[pending.pop()] = results[value.index]
        except NoValue:
            return None
        return np.broadcast_to(values[wanted], (count,))

    def _invariant(self, value: HloValue) -> np.ndarray:
        """Returns a scalar from outside the loop, or raises `NoValue`."""
        known = self.scope.get(value) if value.depth <= self.node.site.depth and not value.type.shape else None
        if known is None:
            raise NoValue
        self._dependencies |= known.dependencies
        return known.array

    def _counter(self, argument: HloValue, count: int) -> np.ndarray:
        """Returns a counter's value in each iteration. It adds in the counter's own type, to round or wrap alike."""
        if argument not in self._body.arguments:
            raise NoValue
        first, update = self._invariant(self.node.operands[argument.index]), self._body.results[argument.index].node
        if (whole := self._induction.step(argument.index)) is not None:
            step = np.array(whole % (1 << 64), np.uint64).astype(first.dtype)
        elif update and update.name == "stablehlo.add" and argument in update.operands:
            step = self._invariant(update.operands[update.operands[0] is argument])
        elif update and update.name == "stablehlo.subtract" and update.operands[0] is argument:
            step = -self._invariant(update.operands[1])
        else:
            raise NoValue
        terms = np.full(count, step, first.dtype)
        terms[0] = first
        with np.errstate(all="ignore"):
            return np.add.accumulate(terms, dtype=first.dtype)
