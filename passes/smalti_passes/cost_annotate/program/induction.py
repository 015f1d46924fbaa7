"""Solves for a loop's trip count from its induction variables, without running it."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from smalti_passes.cost_annotate.program.folding import COMPARISONS, IDENTITIES, NoValue, dtype_of
from smalti_passes.cost_annotate.program.graph import HloNode, HloValue

Linear: TypeAlias = dict[HloValue | None, int]
"""An integer as a sum of multiples of unknown values. The key None holds the constant term."""


@dataclasses.dataclass(frozen=True)
class Trips:
    """A loop's trip count.

    Attributes:
        dependencies: What the count depends on, as the bits of `values.Dependencies`.
        exact: If false, `count` is only a limit, and the loop may stop earlier.
    """

    count: int
    dependencies: int = 0
    exact: bool = True


class Induction:
    """The integers of one loop, as linear forms in the values that it carries.

    In `while i < n + 10: i += 2`, where `i` starts at `n`, the difference of the two sides starts at -10 and grows by
    2. So the loop runs 5 times, even if `n` is unknown.

    `invariant` returns a value's array if that is known and the same in every iteration, and otherwise None.
    """

    def __init__(self, loop: HloNode, invariant: Callable[[HloValue], np.ndarray | None]) -> None:
        self._loop = loop
        self._body = loop.regions[1]
        self._invariant = invariant
        self._steps: dict[int, int | None] = {}
        self._forms: dict[HloValue, Linear] = {}

    def solve(self, condition: HloValue, wanted: bool = True) -> Trips | None:
        """Returns for how many iterations the condition stays as `wanted`, if counters decide or limit that."""
        node = condition.node
        if node is None or condition.type.shape:
            return None
        if node.name in (*IDENTITIES, "stablehlo.convert") and node.operands[condition.index].type.dtype == "i1":
            return self.solve(node.operands[condition.index], wanted)
        if node.name == "stablehlo.not":
            return self.solve(node.operands[0], not wanted)
        if node.name == ("stablehlo.and" if wanted else "stablehlo.or"):
            parts = [self.solve(operand, wanted) for operand in node.operands]
            counts = [part.count for part in parts if part]
            return Trips(min(counts), exact=all(part and part.exact for part in parts)) if counts else None
        return self._solve_comparison(node, wanted) if node.name == "stablehlo.compare" else None

    def _solve_comparison(self, node: HloNode, wanted: bool) -> Trips | None:
        holds = COMPARISONS[node.keyword("comparison_direction")]
        flag = self._invariant(node.operands[1]) if node.operands[0].type.dtype == "i1" else None
        if flag is not None and holds(True, flag) != holds(False, flag):
            return self.solve(node.operands[0], bool(holds(True, flag)) == wanted)
        if not _is_integer(node.operands[0]):
            return None
        start: Linear = {}
        slope = 0
        left, right = map(self._linear, node.operands)
        for term, factor in _sum(left, right, -1).items():
            if term in self._body.arguments and term and (step := self.step(term.index)) is not None:
                start = _sum(start, self._linear(self._loop.operands[term.index]), factor)
                slope += factor * step
            else:
                start = _sum(start, {term: factor})
        if start.keys() - {None}:
            return None
        # The difference of the two sides is linear, so the outcome can change only where that passes zero.
        gap = start.get(None, 0)
        zero = max(0, -gap // slope) if slope else 0
        for count in (0, zero, zero + 1):
            if holds(np.sign(float(gap + slope * count)), 0) != wanted:
                return Trips(count)
        return None

    def step(self, index: int) -> int | None:
        """Returns what each iteration adds to a carried value, or None if that is not a known constant."""
        if index not in self._steps:
            argument = self._body.arguments[index]
            change = _sum(self._linear(self._body.results[index]), {argument: 1}, -1)
            self._steps[index] = change.get(None, 0) if _is_integer(argument) and change.keys() <= {None} else None
        return self._steps[index]

    def _linear(self, value: HloValue) -> Linear:
        if value not in self._forms:
            self._forms[value] = self._expand(value) if _is_integer(value) else {value: 1}
        return self._forms[value]

    def _expand(self, value: HloValue) -> Linear:
        if (array := self._invariant(value)) is not None:
            return {None: int(array)}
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


def _is_integer(value: HloValue) -> bool:
    try:
        return not value.type.shape and dtype_of(value.type).kind in "iu"
    except NoValue:
        return False


def _sum(left: Linear, right: Linear, factor: int = 1) -> Linear:
    """Returns `left + factor * right`."""
    terms = {term: left.get(term, 0) + factor * right.get(term, 0) for term in {**left, **right}}
    return {term: multiple for term, multiple in terms.items() if multiple}
