"""Says what each op asks of the layouts of its arrays, as XLA's dumps for TPUs show it.

- A kernel, or any other custom call with `operand_layouts`, fixes them.
- A convolution or a pooling wants the batch and the features in its tiles, whichever way round pads less.
- A dot accepts any layout that has no batch dimension in its tiles.
- Elementwise ops, transposes, slices, updates, collectives and loops keep the layout of their operands.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxlib.mlir.dialects import stablehlo

from smalti_passes.cost_annotate.program.array_layout import (
    Order,
    Shape,
    compact_order,
    padding,
    with_minor,
)
from smalti_passes.cost_annotate.program.count_rules import BROADCASTS, cumulative_axis
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.graph import WHILE, HloNode, HloValue

CONVOLUTION, RESHAPE, TRANSPOSE = "stablehlo.convolution", "stablehlo.reshape", "stablehlo.transpose"
_WINDOWS = "stablehlo.reduce_window", "stablehlo.select_and_scatter"
_KEEPING = FusionKind.ELEMENTWISE, FusionKind.ALIAS, FusionKind.VIEW


class Strength(enum.IntEnum):
    """Where a layout comes from. The lower ones spread through the program first."""

    WINDOW = enum.auto()
    CALL = enum.auto()
    ENTRY = enum.auto()
    DOT = enum.auto()
    DEFAULT = enum.auto()


class LayoutDemand(NamedTuple):
    """The order in which an op needs one of its operands, or makes one of its results.

    Attributes:
        operand: The operand's position, or None for a result.
        lanes: The dimensions that it also accepts along lanes. If there are none, it accepts only `order`.
        sublanes: The same along sublanes.
    """

    value: HloValue
    operand: int | None
    order: Order
    strength: Strength
    lanes: Sequence[int] = ()
    sublanes: Sequence[int] = ()


class Relation(enum.Enum):
    """How the layout of a result follows from that of an operand."""

    SAME = enum.auto()
    TRANSPOSED = enum.auto()
    RESHAPED = enum.auto()
    SLICED = enum.auto()
    """The result is a part of the operand, and has no say in its layout."""
    INSERTED = enum.auto()
    """The operand is a part of the result, and has no say in its layout."""


class LayoutLink(NamedTuple):
    """An operand and a result whose layouts must agree, or else a copy comes between them."""

    operand: int
    source: HloValue
    target: HloValue
    relation: Relation = Relation.SAME
    permutation: Sequence[int] = ()


def is_pooling(node: HloNode) -> bool:
    return node.name in _WINDOWS and (node.name != _WINDOWS[0] or cumulative_axis(node) is None)


def demands_of(node: HloNode, shape_of: Callable[[HloValue], Shape], sublanes: int) -> Iterator[LayoutDemand]:
    """Yields the orders that an op asks for. `shape_of` returns one device's shape of an array."""
    if node.name == CONVOLUTION:
        numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
        (image, kernel), (out,) = node.operands, node.results
        for value, operand, rows, features in (
            (out, None, numbers.output_batch_dimension, numbers.output_feature_dimension),
            (image, 0, numbers.input_batch_dimension, numbers.input_feature_dimension),
            (kernel, 1, numbers.kernel_input_feature_dimension, numbers.kernel_output_feature_dimension),
        ):
            yield _windowed(value, operand, shape_of(value), rows, features, sublanes)
    elif is_pooling(node):
        whole = [axis for axis, size in enumerate(node.integers("window_dimensions")) if size == 1]
        if len(whole) > 1:
            yield _windowed(node.results[0], None, shape_of(node.results[0]), whole[0], whole[-1], sublanes)
    elif node.counts.matmul:
        yield from _of_dot(node, shape_of, sublanes)
    elif node.op.name == "stablehlo.custom_call":
        for at, (value, order) in enumerate(zip(node.operands, node.attribute("operand_layouts", ()), strict=False)):
            yield LayoutDemand(value, at, tuple(order), Strength.CALL)
        for value, order in zip(node.results, node.attribute("result_layouts", ()), strict=False):
            yield LayoutDemand(value, None, tuple(order), Strength.CALL)


def _windowed(
    value: HloValue, operand: int | None, shape: Shape, batch: int, features: int, sublanes: int
) -> LayoutDemand:
    """Returns the demand for an image. If its batch cannot fill the sublanes, XLA fills them with its width."""
    if shape[batch] < sublanes:
        batch = max(
            (axis for axis in reversed(range(len(shape))) if axis != features),
            key=lambda axis: min(shape[axis], sublanes),
        )
    orders = with_minor(len(shape), features, batch), with_minor(len(shape), batch, features)
    best = min(orders, key=lambda order: padding(shape, order, sublanes))
    return LayoutDemand(value, operand, best, Strength.WINDOW, (batch, features), (batch, features))


def _of_dot(node: HloNode, shape_of: Callable[[HloValue], Shape], sublanes: int) -> Iterator[LayoutDemand]:
    batches: Sequence[Sequence[int]] = (), (), ()
    if node.name == "stablehlo.dot_general":
        numbers = stablehlo.DotDimensionNumbers(node.attribute("dot_dimension_numbers"))
        left = numbers.lhs_batching_dimensions
        batches = range(len(left)), left, numbers.rhs_batching_dimensions
    for value, operand, batch in zip((node.results[0], *node.operands), (None, 0, 1), batches, strict=False):
        shape = shape_of(value)
        every = range(len(shape))
        free = [axis for axis in every if axis not in batch or shape[axis] == 1]
        own = tuple(axis for axis in free if shape[axis] > 1)
        if len(own) > 1 and min(node.counts.matmul.m, node.counts.matmul.n) > 1:
            yield LayoutDemand(value, operand, compact_order(shape, sublanes, own), Strength.DOT, own, free)
        else:
            yield LayoutDemand(value, operand, compact_order(shape, sublanes), Strength.DOT, every, every)


def links_of(node: HloNode) -> list[LayoutLink]:
    """Returns the operands and results of an op whose layouts go together. Those of regions are not among them."""
    operands, results, counts = node.operands, node.results, node.counts
    if not operands or not results:
        return []
    first, result = operands[0], results[0]
    if node.name == TRANSPOSE:
        return [LayoutLink(0, first, result, Relation.TRANSPOSED, node.integers("permutation"))]
    if node.name == RESHAPE or node.name in BROADCASTS:
        is_reshape = first.type.size == result.type.size > 1
        return [LayoutLink(0, first, result, Relation.RESHAPED)] if is_reshape else []
    if counts.kind is FusionKind.UPDATE:
        links = [LayoutLink(at, operands[at], results[at]) for at in counts.overwrites]
        links += [] if counts.serial else [LayoutLink(1, operands[1], result, Relation.INSERTED)]
    elif counts.kind is FusionKind.VIEW and result.type.size < first.type.size:
        links = [LayoutLink(0, first, result, Relation.SLICED)]
    elif counts.serial or not (
        counts.kind in _KEEPING or counts.transfer or node.name in (WHILE, "stablehlo.sort", *_WINDOWS)
    ):
        return []
    else:
        targets = results if len(results) == len(operands) else [result] * len(operands)
        links = [LayoutLink(at, *pair) for at, pair in enumerate(zip(operands, targets, strict=True))]
    return [link for link in links if len(link.source.type.shape) == len(link.target.type.shape) > 1]
