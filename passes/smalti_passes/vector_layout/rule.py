"""Layout rules. An op's rule lists the layouts that the op accepts, and lowers it in exactly those."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from smalti.framework import Rules
from smalti.layout import RELAYOUT, VectorLayout
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.types import register_bits
from smalti.targets import Target
from smalti_passes.prices import price_of
from smalti_passes.vector_layout.annotations import LaidOut
from smalti_passes.vector_layout.mover import View

if TYPE_CHECKING:
    from smalti_passes.vector_layout.lowering import Lowering


Layouts = Sequence[VectorLayout]

_LONGEST_CHAIN = 24


class Option(NamedTuple):
    """One way to lay out an op: a layout for each vector operand and result, and the op's cost in those layouts."""

    operands: tuple[VectorLayout, ...]
    results: tuple[VectorLayout, ...]
    price: float = 0.0


class RuleContext:
    """What a rule may ask while layouts are chosen, and again while they are applied."""

    def __init__(self, function: LaidOut) -> None:
        self.graph = function.graph
        self.chip = function.chip
        self.accesses = function.accesses
        self.price_of = functools.cache(price_of)
        self._chains: dict[Value, int] = {}

    def ends_long_chain(self, op: Op) -> bool:
        """Returns whether this movement op's result must be put in vregs, to keep chains of views short."""
        length = 0
        for value in op.operands:
            length = max(length, self._chains.get(value, 0))
        if op.name != RELAYOUT:
            length += 1
        self._chains[op.result] = length % _LONGEST_CHAIN
        return length == _LONGEST_CHAIN

    def native(self, value: Value) -> VectorLayout:
        """Returns the vector's native layout: one tile to a vreg, and no offsets."""
        return _native(value.element, len(value.shape), self.chip.sublanes, self.chip.lanes)


@functools.cache
def _native(element: str, rank: int, sublanes: int, lanes: int) -> VectorLayout:
    return VectorLayout.native(register_bits(element), rank, sublanes, lanes)


class Rule:
    """The base class of layout rules. By default, an op takes and gives native layouts.

    The first line of a built-in rule's docstring is quoted in the manual's table of ops.

    Attributes:
        uses_offers: Whether `options` looks at the layouts that the operands offer.
        propagates_preferences: Whether the layouts that suit its results, or its memory, say which suit its operands.
    """

    uses_offers = True
    propagates_preferences = False

    @classmethod
    def of(cls, op: Op, chip: Target) -> "Rule":
        """Returns the rule for this instance of the op. Override it if some forms of the op need another rule."""
        return cls()

    def options(self, op: Op, context: RuleContext, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        """Lists the op's legal layouts, if possible with those that operands have `offered` or users have `wanted`.

        An operand can be brought into any layout that is not replicated, so at least one option must need no other.
        """
        operands, results = (tuple(map(context.native, vectors(values))) for values in (op.operands, op.results))
        return [Option(operands, results)]

    def as_view(self, op: Op, context: RuleContext, operands: Sequence[View]) -> View | None:
        """Returns the result as a view, if it only has elements of operands or memory. It then needs no options."""
        return None

    def accepts(self, op: Op, context: RuleContext, chosen: Option) -> bool:
        """Returns whether `lower` can handle these layouts, which may have been written by hand."""
        return any(option[:2] == chosen[:2] for option in self.options(op, context, chosen.operands, chosen.results))

    def lower(self, op: Op, lowering: "Lowering") -> None:
        """Emits the op on vregs, and defines its results."""
        raise NotImplementedError


class Movement(Rule):
    """The rule for an op that only moves elements. Nothing moves until another op needs the result in vregs."""

    uses_offers = False

    def view(self, op: Op, operands: Sequence[View]) -> View:
        """Returns the result as a view of the vector operands."""
        raise NotImplementedError

    def as_view(self, op: Op, context: RuleContext, operands: Sequence[View]) -> View | None:
        return None if op.result.shape is None or context.ends_long_chain(op) else self.view(op, operands)

    def accepts(self, op: Op, context: RuleContext, chosen: Option) -> bool:
        return True

    def lower(self, op: Op, lowering: "Lowering") -> None:
        lowering.define_view(op.result, self.view(op, [lowering.views[value] for value in vectors(op.operands)]))
        if lowering.ends_long_chain(op):
            lowering.define(op.result, lowering.in_vregs(op.result, op.result.layout).vregs)


LAYOUT_RULES: Rules[type[Rule]] = Rules("layout")


def rule_for(op: Op, chip: Target) -> Rule:
    """Returns the op's rule. Raises PassError if it has none."""
    return (LAYOUT_RULES.get(op.name) or LAYOUT_RULES.for_op(op.ir)).of(op, chip)


def vectors(values: Iterable[Value]) -> list[Value]:
    """Returns those of the values that are vectors."""
    return [value for value in values if value.shape is not None]


@functools.lru_cache(1 << 10)
def vreg_count(shape: tuple[int, ...], layout: VectorLayout) -> int:
    """Returns how many vregs a vector takes in a layout."""
    return math.prod(layout.vreg_grid(shape))


@functools.lru_cache(1 << 10)
def with_bitwidth(layout: VectorLayout, bits: int) -> VectorLayout:
    """Returns the nearest layout for elements of another width. A native tiling stays native."""
    rows = layout.sublanes * 32 // bits
    height = layout.tiling[0]
    if layout.offsets[0] is None or height > rows or height == layout.rows:
        height = rows
    span = height, rows * layout.lanes // height
    row, column = (offset and offset % size for offset, size in zip(layout.offsets, span, strict=True))
    return layout._replace(bitwidth=bits, offsets=(row, column), tiling=(height, layout.lanes))
