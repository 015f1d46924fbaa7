"""Evaluates small arrays on demand, and finds the trip counts that follow from them."""

import collections
import contextlib
import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from smalti_passes.cost_annotate.program.folding import IDENTITIES, NoValue, evaluate, evaluate_each
from smalti_passes.cost_annotate.program.graph import TO_LOCAL, WHILE, HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.induction import Induction, Trips

# The most iterations that are evaluated one by one. A counter with a constant step needs none.
MAX_STEPS = 4096
# The most iterations for which a function of the counters is evaluated at once, as one array.
MAX_ITERATIONS_AT_ONCE = 1 << 21
MAX_KNOWN_ELEMENTS = 1 << 22

# A limit this high is only a formality, and says nothing of how long the loop runs.
_NO_LIMIT = (1 << 31) - 2

# What a value depends on, as a set of bits: the device, an integer or a floating-point argument of the program, and
# above these one bit for each enclosing loop.
Dependencies: TypeAlias = int
DEVICE, INTEGERS, FLOATS, _FIRST_LOOP = 1, 2, 4, 8


class KnownArray(NamedTuple):
    """The value of an array, and what that depends on."""

    array: np.ndarray
    dependencies: Dependencies = 0


class ValueScope:
    """The known values of the whole program, or of one iteration of a loop.

    With a `loop` but no `iteration`, only the values that are the same in every iteration are known. `device` is the
    number of the device whose values these are, which must be the first or the last.
    """

    def __init__(
        self,
        given: Mapping[HloValue, KnownArray] | None = None,
        loop: "Loop | None" = None,
        iteration: int | None = None,
        device: int = 0,
    ) -> None:
        self._loop, self._iteration = loop, iteration
        self._device: int = loop.scope._device if loop else device
        self._chain: tuple[ValueScope, ...] = (*loop.scope._chain, self) if loop else (self,)
        self._values: dict[HloValue, KnownArray | None] = dict(given or {})
        self._loops: dict[HloNode, Loop] = {}
        self._evaluations = 0

    @property
    def evaluations(self) -> int:
        """How many ops have been evaluated so far, in the whole program."""
        return self._chain[0]._evaluations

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
            if value in home._values:
                pending.pop()
            elif value.type.size > MAX_KNOWN_ELEMENTS:
                home._values[value] = None
            elif value.node is None:
                loop, iteration = home._loop, home._iteration
                home._values[value] = loop.carried(value.index, iteration) if loop and iteration is not None else None
            elif value.node.is_control_flow:
                home._values[value] = home._control_flow(value.node, value.index)
            elif value.node.name in IDENTITIES:  # A barrier passes each operand on, whatever the others are.
                source = value.node.operands[value.index]
                if source in (values := self._home(source)._values):
                    home._values[value] = values[source]
                else:
                    pending.append(source)
            elif missing := home._evaluate(value.node):
                pending.append(missing)
        return self._home(wanted)._values[wanted]

    def _home(self, value: HloValue) -> "ValueScope":
        """Returns the scope that caches a value: that of the innermost loop in which it changes."""
        return self._chain[value.depth]

    def _evaluate(self, node: HloNode) -> HloValue | None:
        """Evaluates the node's results, or returns an operand that must be evaluated first."""
        operands: list[KnownArray] = []
        results: list[KnownArray | None] = [None] * len(node.results)
        for operand in node.operands:
            values = self._home(operand)._values
            if operand not in values:
                return operand
            if (known := values[operand]) is None:
                break
            operands.append(known)
        else:
            dependencies = functools.reduce(int.__or__, (known.dependencies for known in operands), 0)
            arrays = [known.array for known in operands]
            self._chain[0]._evaluations += 1
            with contextlib.suppress(NoValue):
                if (own := self._on_this_device(node, arrays)) is not None:
                    results = [KnownArray(own, dependencies | DEVICE)]
                else:
                    results = [KnownArray(array, dependencies) for array in evaluate(node, arrays)]
        self._values.update(zip(node.results, results, strict=True))
        return None

    def _on_this_device(self, node: HloNode, operands: list[np.ndarray]) -> np.ndarray | None:
        """Returns the op's result if that is the device's number or its shard of an array, and else None."""
        if node.name in ("stablehlo.partition_id", "stablehlo.replica_id"):
            return np.array(self._device, np.uint32)
        if node.name != TO_LOCAL or operands[0].shape == (shape := node.results[0].type.shape):
            return None
        return operands[0][tuple(slice(-size, None) if self._device else slice(size) for size in shape)]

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
        self._any_iteration = ValueScope(loop=self)
        self._induction = Induction(node, self._constant)
        self._scopes: dict[int, ValueScope] = {}
        self._followed: dict[int, list[KnownArray | None]] = collections.defaultdict(list)
        self._dependencies: Dependencies = 0

    def _constant(self, value: HloValue) -> np.ndarray | None:
        """Returns a value that is the same in every iteration, and records what it depends on."""
        if (known := self._any_iteration.get(value)) is None:
            return None
        self._dependencies |= known.dependencies
        return known.array

    def at(self, iteration: int) -> ValueScope:
        """Returns the values of one iteration."""
        if iteration not in self._scopes:
            self._scopes[iteration] = ValueScope(loop=self, iteration=iteration)
        return self._scopes[iteration]

    def carried(self, index: int, iteration: int) -> KnownArray | None:
        """Returns one of the loop's carried values at the start of an iteration."""
        first = self.scope.get(self.node.operands[index])
        if iteration == 0:
            return first and KnownArray(first.array, first.dependencies | self.dependency)
        if first and (step := self._induction.step(index)) is not None:
            array = np.array((int(first.array) + step * iteration) % (1 << 64), np.uint64).astype(first.array.dtype)
            return KnownArray(array, first.dependencies | self._dependencies | self.dependency)
        followed = self._followed[index]
        while len(followed) < iteration <= MAX_STEPS:
            if followed and followed[-1] is None:
                return None
            followed.append(self.at(len(followed)).get(self._body.results[index]))
        known = followed[iteration - 1] if iteration <= MAX_STEPS else None
        return known and KnownArray(known.array, known.dependencies | self.dependency)

    @functools.cached_property
    def trips(self) -> Trips | None:
        """The trip count, or None if it is unknown.

        It is solved for if possible, then evaluated for many iterations at once, and last one iteration at a time. A
        loop that floating-point arguments would stop is taken to wait for convergence, so its count is unknown.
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
        for iteration in range(MAX_STEPS + 1):
            if (goes_on := self.at(iteration).get(self._condition.results[0])) is None or goes_on.dependencies & FLOATS:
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
