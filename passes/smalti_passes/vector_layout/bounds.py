"""Tracks the interval of each vreg that comes from iotas and constants, and folds the masks that these decide.

For the causal mask `row >= column`, the vreg of rows 128 to 135 and columns 0 to 127 is true throughout, so a select on
it is just its first choice. Only the vregs on the diagonal need a comparison and a select.
"""

from collections.abc import Sequence

from smalti.framework.values import INTEGER_TESTS
from smalti.mosaic.analysis import Interval, intervals
from smalti.mosaic.graph import Op
from smalti_passes.vector_layout.mover.patterns import Recipe
from smalti_passes.vector_layout.program import Node, Operands
from smalti_passes.vector_layout.vregs import Vregs, as_signed

_ANY_WORD = Interval()
_DECIDING_BIT = {"arith.andi": 0, "arith.ori": 1}
"""The value of one mask that makes the other irrelevant."""


class Bounds:
    """The intervals that are known. They cover padding too, since one vreg can serve vectors of different shapes."""

    def __init__(self, vregs: Vregs) -> None:
        self.vregs = vregs
        self._known: dict[Node, Interval] = {}

    def note(self, vreg: Node, interval: Interval | None) -> None:
        """Records the interval of a vreg of i32, or the value of a constant mask."""
        if interval and _ANY_WORD.least < interval.least and interval.most < _ANY_WORD.most:
            self._known[vreg] = interval

    def of_recipe(self, recipe: Recipe) -> Interval:
        """Returns the interval of the vreg that a recipe builds."""
        if isinstance(recipe, int):
            return Interval.of(as_signed(recipe))
        name, *arguments = recipe
        if name == "iota":
            return Interval(0, self.vregs.extent(*arguments) - 1)
        if f"arith.{name}" not in intervals.RULES:
            return _ANY_WORD
        found = intervals.apply(f"arith.{name}", [self.of_recipe(argument) for argument in arguments])
        return found if found and found.most <= _ANY_WORD.most else _ANY_WORD

    def can_fold(self, op: Op, operands: Sequence[Sequence[Node]]) -> bool:
        """Returns whether `fold` may learn anything about an elementwise op on these lists of vregs."""
        if not self._known or (op.name not in intervals.RULES and op.name != "arith.cmpi"):
            return False
        return any(not self._known.keys().isdisjoint(vregs) for vregs in operands[:2])

    def fold(self, op: Op, operands: Operands, made: Node) -> Node:
        """Returns `made`, which is the op on these vregs, or else a simpler vreg with the same contents."""
        known = [self._known.get(operand) for operand in operands]
        if op.name == "arith.select" and (condition := known[0]):
            return operands[1] if condition.constant else operands[2]
        if op.name in _DECIDING_BIT and op.result.element == "i1":
            for mask, own, other in zip(known, operands, reversed(operands), strict=True):
                if mask:
                    return own if mask.constant == _DECIDING_BIT[op.name] else other
        inputs = [interval for interval in known if interval]
        if len(inputs) < len(operands):
            return made
        bits = op.operands[-1].type.bits
        if op.name == "arith.cmpi":
            found = intervals.compare(INTEGER_TESTS[op.integer("predicate")], inputs[0], inputs[1], bits)
        else:
            found = intervals.apply(op.name, inputs, bits) or _ANY_WORD
        if op.result.element == "i1":
            if found.constant is None:
                return made
            made = self.vregs.splat(made.type, "true" if found.constant else "false")
        self.note(made, found)
        return made
