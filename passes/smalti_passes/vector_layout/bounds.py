"""The least and the greatest number in vregs that come from iotas and constants, and the masks that these decide.

Only vregs on the edge of a triangular or a length mask then need a comparison and a select.
"""

import operator

from smalti.framework.values import INTEGER_TESTS
from smalti.mosaic.graph import Op
from smalti_passes.vector_layout.mover.patterns import Recipe
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs

FOLLOWED = "arith.addi", "arith.subi", "arith.cmpi", "arith.andi", "arith.ori", "arith.select"

_GROWING = {"addi": operator.add, "muli": operator.mul, "shli": operator.lshift}
_ORDERS = {"slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge}


class Bounds:
    """Padding counts too, since one vreg can serve vectors of different shapes."""

    def __init__(self, vregs: Vregs) -> None:
        self.vregs = vregs
        self._known: dict[Node, tuple[int, int]] = {}

    def note(self, vreg: Node, least: int, most: int) -> None:
        self._known[vreg] = least, most

    def of_recipe(self, recipe: Recipe) -> tuple[int, int] | None:
        """For sums of multiples of the sublane and the lane, which is what iotas are."""
        if isinstance(recipe, int):
            return recipe, recipe
        if recipe[0] == "iota":
            return 0, (self.vregs.chip.sublanes, self.vregs.chip.lanes)[recipe[1]] - 1
        combine = _GROWING.get(recipe[0])
        if combine is None or not (left := self.of_recipe(recipe[1])) or not (right := self.of_recipe(recipe[2])):
            return None
        corners = [combine(x, y) for x in left for y in right]
        return min(corners), max(corners)

    def knows(self, vreg: Node) -> bool:
        return vreg in self._known

    def fold(self, op: Op, operands: tuple[Node, ...], made: Node) -> Node:
        """`made` is the op on these vregs; the result is that, or a simpler vreg of the same values."""
        first, second = (self._known.get(operand) for operand in operands[:2])
        if op.name == "arith.select":
            return made if first is None else operands[2 - first[0]]
        if op.name in ("arith.andi", "arith.ori"):
            if op.result.element != "i1" or not (known := first or second):
                return made
            fixed, other = operands if known is first else operands[::-1]
            return fixed if known[0] == (op.name == "arith.ori") else other
        if first is None or second is None:
            return made
        if op.name == "arith.cmpi":
            return self._compared(INTEGER_TESTS[op.integer("predicate")], first, second) or made
        least, most = second if op.name == "arith.addi" else (-second[1], -second[0])
        self.note(made, first[0] + least, first[1] + most)
        return made

    def _compared(self, predicate: str, left: tuple[int, int], right: tuple[int, int]) -> Node | None:
        if not all(-(1 << 31) <= bound < 1 << 31 for bound in (*left, *right)):
            return None
        if predicate in _ORDERS:
            outcomes = {_ORDERS[predicate](left[0], right[1]), _ORDERS[predicate](left[1], right[0])}
        else:
            apart = left[1] < right[0] or right[1] < left[0]
            outcomes = {predicate == "ne"} if predicate in ("eq", "ne") and apart else set()
        if len(outcomes) != 1:
            return None
        outcome = outcomes.pop()
        mask = self.vregs.splat(self.vregs.mask, str(outcome).lower())
        self.note(mask, outcome, outcome)
        return mask
