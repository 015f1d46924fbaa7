"""One record for each op: the layouts that it can take, and how it is lowered in exactly those."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from smalti.framework import Rules
from smalti.layout import RELAYOUT, VectorLayout
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.types import register_bits
from smalti_passes.vector_layout.annotations import LaidOut
from smalti_passes.vector_layout.mover import View

if TYPE_CHECKING:
    from smalti_passes.vector_layout.lowering import Lowering


Layouts = Sequence[VectorLayout]

_LONGEST_CHAIN = 24


class Option(NamedTuple):
    """A layout for each vector operand and each vector result, and the price of the op in them."""

    operands: tuple[VectorLayout, ...]
    results: tuple[VectorLayout, ...]
    price: float = 0.0


class Setting:
    """What a rule may ask while layouts are chosen, and again while they are applied."""

    def __init__(self, function: LaidOut) -> None:
        self.function, self.graph, self.chip = function, function.graph, function.chip
        self._chains: dict[Value, int] = {}

    def cuts(self, op: Op) -> bool:
        """Whether this movement ends so long a chain of them that its result is put in vregs."""
        length = max(self._chains.get(value, 0) for value in op.operands) + (op.name != RELAYOUT)
        self._chains[op.result] = length % _LONGEST_CHAIN
        return length == _LONGEST_CHAIN

    def native(self, value: Value) -> VectorLayout:
        return _native(value.element, len(value.shape), self.chip.sublanes, self.chip.lanes)


@functools.cache
def _native(element: str, rank: int, sublanes: int, lanes: int) -> VectorLayout:
    return VectorLayout.native(register_bits(element), rank, sublanes, lanes)


class Rule:
    """By default an op takes and gives native layouts. The first line of the docstring goes in the table of ops.

    Attributes:
        adapts: Whether `options` makes use of the layouts offered.
        passes_wishes: Whether the layouts that suit its results, or its memory, say which would suit its operands.
    """

    adapts = True
    passes_wishes = False

    @classmethod
    def of(cls, op: Op) -> "Rule":
        """The rule for this instance of the op, where some forms of it need another."""
        return cls()

    def options(self, op: Op, setting: Setting, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        """The op's legal layouts, among them those that its operands have `offered` or its users have `wanted`.

        Operands can be brought into any layout that is not replicated, and at least one option must ask for no other.
        """
        operands, results = (tuple(map(setting.native, vectors(values))) for values in (op.operands, op.results))
        return [Option(operands, results)]

    def as_view(self, op: Op, setting: Setting, operands: Sequence[View]) -> View | None:
        """The result, if it is only elements of the operands or of memory. Such an op needs no options."""
        return None

    def accepts(self, op: Op, setting: Setting, chosen: Option) -> bool:
        return any(option[:2] == chosen[:2] for option in self.options(op, setting, chosen.operands, chosen.results))

    def lower(self, op: Op, lowering: "Lowering") -> None:
        raise NotImplementedError


class Movement(Rule):
    """An op that only moves elements. It is done when some other op needs the result, in the layout needed."""

    adapts = False

    def view(self, op: Op, operands: Sequence[View]) -> View:
        raise NotImplementedError

    def as_view(self, op: Op, setting: Setting, operands: Sequence[View]) -> View | None:
        return None if op.result.shape is None or setting.cuts(op) else self.view(op, operands)

    def accepts(self, op: Op, setting: Setting, chosen: Option) -> bool:
        return True

    def lower(self, op: Op, lowering: "Lowering") -> None:
        lowering.define_view(op.result, self.view(op, [lowering.views[value] for value in vectors(op.operands)]))
        if lowering.cuts(op):
            lowering.define(op.result, lowering.tensor(op.result, op.result.layout).vregs)


LAYOUT_RULES: Rules[type[Rule]] = Rules("layout")


def rule_for(op: Op) -> Rule:
    return (LAYOUT_RULES.get(op.name) or LAYOUT_RULES.for_op(op.ir)).of(op)


def vectors(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.shape is not None]


@functools.lru_cache(1 << 10)
def vreg_count(shape: tuple[int, ...], layout: VectorLayout) -> int:
    return math.prod(layout.vreg_grid(shape))


@functools.lru_cache(1 << 10)
def with_bitwidth(layout: VectorLayout, bits: int) -> VectorLayout:
    """The nearest layout for elements of another width. A native tiling stays native."""
    rows, height = layout.sublanes * 32 // bits, layout.tiling[0]
    if layout.offsets[0] is None or height > rows or height == layout.rows:
        height = rows
    span = height, rows * layout.lanes // height
    row, column = (offset and offset % size for offset, size in zip(layout.offsets, span, strict=True))
    return layout._replace(bitwidth=bits, offsets=(row, column), tiling=(height, layout.lanes))
