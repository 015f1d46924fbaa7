"""The values of small arrays, worked out when they are asked for, and the trip counts that follow from them."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from smalti_passes.cost_annotate.program.folding import (
    COMPARISONS,
    IDENTITIES,
    NoValue,
    dtype_of,
    evaluate,
    evaluate_each,
)
from smalti_passes.cost_annotate.program.graph import TO_LOCAL, WHILE, Block, Node, Value

# How far a loop is followed step by step. A counter that goes in equal steps is never followed.
MAX_STEPS = 4096
# For how many trips what depends on counters alone is worked out, as one array.
MAX_TRIPS_AT_ONCE = 1 << 21
MAX_KNOWN_ELEMENTS = 1 << 22

# A limit as high as this is there for form's sake, and says nothing of how long a loop runs.
_NO_LIMIT = (1 << 31) - 2

# What a value changes with, as a set of bits: the device, an integer or a floating-point argument of the program, and
# above these one bit for each enclosing loop.
Causes: TypeAlias = int
DEVICE, INTEGERS, FLOATS, _FIRST_LOOP = 1, 2, 4, 8

# An integer as a sum of multiples of unknown values; the key None holds the constant.
Linear: TypeAlias = dict[Value | None, int]


class Known(NamedTuple):
    array: np.ndarray
    causes: Causes = 0
    """What it changes with."""


@dataclasses.dataclass(frozen=True)
class Trips:
    count: int
    causes: Causes = 0
    exact: bool = True
    """If not, the loop may stop earlier."""


class Scope:
    """The whole program, or one trip of a loop. In a scope with no `trip`, nothing that the loop carries is known.

    `device` is the number of the device whose values these are, which must be the first or the last.
    """

    def __init__(
        self,
        given: Mapping[Value, Known] | None = None,
        loop: "Loop | None" = None,
        trip: int | None = None,
        device: int = 0,
    ) -> None:
        self._loop, self._trip = loop, trip
        self._device: int = loop.scope._device if loop else device
        self._chain: tuple[Scope, ...] = (*loop.scope._chain, self) if loop else (self,)
        self._values: dict[Value, Known | None] = dict(given or {})
        self._loops: dict[Node, Loop] = {}
        self._evaluations = 0

    @property
    def evaluations(self) -> int:
        """How many ops have been worked out so far, in the whole program."""
        return self._chain[0]._evaluations

    def loop(self, node: Node) -> "Loop":
        if node not in self._loops:
            self._loops[node] = Loop(node, self)
        return self._loops[node]

    def get(self, wanted: Value) -> Known | None:
        pending = [wanted]
        while pending:
            value = pending[-1]
            home = self._home(value)
            if value in home._values:
                pending.pop()
            elif value.type.size > MAX_KNOWN_ELEMENTS:
                home._values[value] = None
            elif value.node is None:
                loop, trip = home._loop, home._trip
                home._values[value] = loop.carried(value.index, trip) if loop and trip is not None else None
            elif value.node.steers:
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

    def _home(self, value: Value) -> "Scope":
        return self._chain[value.depth]

    def _evaluate(self, node: Node) -> Value | None:
        """Settles the node's results, or returns an operand that must be settled first."""
        operands: list[Known] = []
        results: list[Known | None] = [None] * len(node.results)
        for operand in node.operands:
            values = self._home(operand)._values
            if operand not in values:
                return operand
            if (known := values[operand]) is None:
                break
            operands.append(known)
        else:
            causes = functools.reduce(int.__or__, (known.causes for known in operands), 0)
            arrays = [known.array for known in operands]
            self._chain[0]._evaluations += 1
            with contextlib.suppress(NoValue):
                if (own := self._on_this_device(node, arrays)) is not None:
                    results = [Known(own, causes | DEVICE)]
                else:
                    results = [Known(array, causes) for array in evaluate(node, arrays)]
        self._values.update(zip(node.results, results, strict=True))
        return None

    def _on_this_device(self, node: Node, operands: list[np.ndarray]) -> np.ndarray | None:
        """The result, if it is the device's number or its shard of an array."""
        if node.name in ("stablehlo.partition_id", "stablehlo.replica_id"):
            return np.array(self._device, np.uint32)
        if node.name != TO_LOCAL or operands[0].shape == (shape := node.results[0].type.shape):
            return None
        return operands[0][tuple(slice(-size, None) if self._device else slice(size) for size in shape)]

    def _control_flow(self, node: Node, index: int) -> Known | None:
        if node.name == WHILE:
            loop = self.loop(node)
            if loop.trips is None or not loop.trips.exact:
                return None
            causes, known = loop.trips.causes, loop.carried(index, loop.trips.count)
        elif choice := self.get(node.operands[0]):
            causes, known = choice.causes, self.get(chosen_branch(node, choice.array).results[index])
        else:
            return None
        return known and Known(known.array, (known.causes | causes) & ((_FIRST_LOOP << node.site.depth) - 1))


def chosen_branch(node: Node, choice: np.ndarray) -> Block:
    index = int(not choice) if node.name == "stablehlo.if" else int(choice)
    return node.regions[index if 0 <= index < len(node.regions) else -1]


class Loop:
    """One run of a while loop."""

    def __init__(self, node: Node, scope: Scope) -> None:
        self.node, self.scope = node, scope
        self.cause: Causes = _FIRST_LOOP << node.site.depth
        self._condition, self._body = node.regions
        self.any_trip = Scope(loop=self)
        self._scopes: dict[int, Scope] = {}
        self._followed: dict[int, list[Known | None]] = collections.defaultdict(list)
        self._steps: dict[int, int | None] = {}
        self._forms: dict[Value, Linear] = {}
        self._causes: Causes = 0

    def at(self, trip: int) -> Scope:
        if trip not in self._scopes:
            self._scopes[trip] = Scope(loop=self, trip=trip)
        return self._scopes[trip]

    def carried(self, index: int, trip: int) -> Known | None:
        """One of the loop's arguments at the start of a trip."""
        first = self.scope.get(self.node.operands[index])
        if trip == 0:
            return first and Known(first.array, first.causes | self.cause)
        if first and (step := self._step(index)) is not None:
            array = np.array((int(first.array) + step * trip) % (1 << 64), np.uint64).astype(first.array.dtype)
            return Known(array, first.causes | self._causes | self.cause)
        followed = self._followed[index]
        while len(followed) < trip <= MAX_STEPS:
            if followed and followed[-1] is None:
                return None
            followed.append(self.at(len(followed)).get(self._body.results[index]))
        known = followed[trip - 1] if trip <= MAX_STEPS else None
        return known and Known(known.array, known.causes | self.cause)

    @functools.cached_property
    def trips(self) -> Trips | None:
        """A loop that floating-point arguments would stop is taken to be one that waits for convergence."""
        solved = self._solve(self._condition.results[0], True)
        if solved and solved.exact:
            return Trips(solved.count, self._causes & ~self.cause)
        for count in (MAX_STEPS, MAX_TRIPS_AT_ONCE):
            if (each := self.in_each_trip(self._condition.results[0], count)) is None:
                break
            if not each.all():
                return Trips(int(each.argmin()), self._causes & ~self.cause)
        causes = self._causes
        for trip in range(MAX_STEPS + 1):
            if (goes_on := self.at(trip).get(self._condition.results[0])) is None or goes_on.causes & FLOATS:
                break
            causes |= goes_on.causes
            if not goes_on.array:
                return Trips(trip, causes & ~self.cause)
        if solved is None or solved.count >= _NO_LIMIT:
            return None
        return Trips(solved.count, self._causes & ~self.cause, exact=False)

    def in_each_trip(self, wanted: Value, count: int) -> np.ndarray | None:
        """A scalar's value in each of the first trips, if that follows from the counters."""
        values: dict[Value, np.ndarray] = {}
        pending = [wanted]
        try:
            while pending:
                value = pending[-1]
                if value.depth <= self.node.site.depth:
                    values[pending.pop()] = self._invariant(value)
                elif (node := value.node) is None:
                    values[pending.pop()] = self._counter(value, count)
                elif node.steers:
                    return None
                elif missing := [operand for operand in node.operands if operand not in values]:
                    pending.append(missing[0])
                else:
                    results = evaluate_each(node, [values[operand] for operand in node.operands])
                    values[pending.pop()] = results[value.index]
        except NoValue:
            return None
        return np.broadcast_to(values[wanted], (count,))

    def _invariant(self, value: Value) -> np.ndarray:
        known = self.scope.get(value) if value.depth <= self.node.site.depth and not value.type.shape else None
        if known is None:
            raise NoValue
        self._causes |= known.causes
        return known.array

    def _counter(self, argument: Value, count: int) -> np.ndarray:
        """Sums in the argument's own type, so that they round or wrap as the program's do."""
        if argument not in self._body.arguments:
            raise NoValue
        first, update = self._invariant(self.node.operands[argument.index]), self._body.results[argument.index].node
        if (whole := self._step(argument.index)) is not None:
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

    def _solve(self, condition: Value, wanted: bool) -> Trips | None:
        """For how many trips from the first the condition is as wanted, if counters decide or limit that."""
        node = condition.node
        if node is None or condition.type.shape:
            return None
        if node.name in (*IDENTITIES, "stablehlo.convert") and node.operands[condition.index].type.dtype == "i1":
            return self._solve(node.operands[condition.index], wanted)
        if node.name == "stablehlo.not":
            return self._solve(node.operands[0], not wanted)
        if node.name == ("stablehlo.and" if wanted else "stablehlo.or"):
            parts = [self._solve(operand, wanted) for operand in node.operands]
            counts = [part.count for part in parts if part]
            return Trips(min(counts), exact=all(part and part.exact for part in parts)) if counts else None
        if node.name != "stablehlo.compare":
            return None
        holds = COMPARISONS[node.keyword("comparison_direction")]
        if node.operands[0].type.dtype == "i1" and (other := self.any_trip.get(node.operands[1])):
            self._causes |= other.causes
            if holds(True, other.array) != holds(False, other.array):
                return self._solve(node.operands[0], bool(holds(True, other.array)) == wanted)
        if not _is_integer(node.operands[0]):
            return None
        start: Linear = {}
        slope = 0
        left, right = map(self._linear, node.operands)
        for term, factor in _sum(left, right, -1).items():
            if term in self._body.arguments and term and (step := self._step(term.index)) is not None:
                start = _sum(start, self._linear(self.node.operands[term.index]), factor)
                slope += factor * step
            else:
                start = _sum(start, {term: factor})
        if start.keys() - {None}:
            return None
        # The difference of the two sides is linear in the trip, so the outcome changes only where that passes zero.
        gap = start.get(None, 0)
        crossing = max(0, -gap // slope) if slope else 0
        stops = (trip for trip in (0, crossing, crossing + 1) if holds(np.sign(float(gap + slope * trip)), 0) != wanted)
        return next(map(Trips, stops), None)

    def _step(self, index: int) -> int | None:
        """What each trip adds to an argument, if it is a counter."""
        if index not in self._steps:
            argument = self._body.arguments[index]
            change = _sum(self._linear(self._body.results[index]), {argument: 1}, -1)
            self._steps[index] = change.get(None, 0) if _is_integer(argument) and change.keys() <= {None} else None
        return self._steps[index]

    def _linear(self, value: Value) -> Linear:
        if value not in self._forms:
            self._forms[value] = self._expand(value) if _is_integer(value) else {value: 1}
        return self._forms[value]

    def _expand(self, value: Value) -> Linear:
        if known := self.any_trip.get(value):
            self._causes |= known.causes
            return {None: int(known.array)}
        node = value.node
        if node is None or not all(map(_is_integer, node.operands)):
            return {value: 1}
        if node.name in (*IDENTITIES, "stablehlo.broadcast_in_dim", "stablehlo.reshape"):
            return self._linear(node.operands[value.index])
        if node.name == "stablehlo.convert" and value.type.bitwidth >= node.operands[0].type.bitwidth:
            return self._linear(node.operands[0])
        if node.name in ("stablehlo.add", "stablehlo.subtract"):
            left, right = map(self._linear, node.operands)
            return _sum(left, right, 1 if node.name == "stablehlo.add" else -1)
        if node.name == "stablehlo.multiply":
            left, right = sorted(map(self._linear, node.operands), key=lambda form: len(form.keys() - {None}))
            if left.keys() <= {None}:
                return _sum({}, right, left.get(None, 0))
        return {value: 1}


def _is_integer(value: Value) -> bool:
    try:
        return not value.type.shape and dtype_of(value.type).kind in "iu"
    except NoValue:
        return False


def _sum(left: Linear, right: Linear, factor: int = 1) -> Linear:
    terms = {term: left.get(term, 0) + factor * right.get(term, 0) for term in {**left, **right}}
    return {term: multiple for term, multiple in terms.items() if multiple}
