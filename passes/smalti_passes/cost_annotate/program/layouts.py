"""Gives each array of a program the layout that XLA would give it on a TPU, and adds the copies between layouts.

For example, with `x: f32[64,32,256,256]`:

    y = conv(x, w)          # x arrives row-major, but a convolution wants its batch and features minor: one copy.
    z = relu(y) + 1         # These take the convolution's layout.
    kernel(z)               # A kernel needs row-major operands: a second copy.

1. `layout_rules.py` says which layouts ops demand, and which arrays should share one.
2. `layout_choices.py` starts from each demand, the strongest first, and passes it on to the arrays that have no layout.
3. `_Copier` adds a copy wherever an op needs another layout than its operand has.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from smalti.targets.constants import Constants
from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.array_layout import (
    ArrayLayout,
    Order,
    Shape,
    is_bitcast,
    is_same,
    padding,
    reshaped_order,
    row_major,
    tiled,
)
from smalti_passes.cost_annotate.program.copies import copy_node
from smalti_passes.cost_annotate.program.given_layouts import GivenLayouts
from smalti_passes.cost_annotate.program.graph import COPY, WHILE, HloBlock, HloNode, HloValue, shard_count
from smalti_passes.cost_annotate.program.layout_choices import LayoutChoice, LayoutSpreader, transposed_order
from smalti_passes.cost_annotate.program.layout_rules import (
    CONVOLUTION,
    TRANSPOSE,
    LayoutDemand,
    LayoutLink,
    Relation,
    Strength,
)
from smalti_passes.cost_annotate.program.sharding import Mesh


def assign_layouts(main: HloBlock, meshes: Mapping[str, Mesh], given: GivenLayouts, constants: Constants) -> None:
    """Sets the `layout` and the padded `bytes` of every array, and adds copies to the blocks, in place."""
    spreader = LayoutSpreader(main, shapes_on_a_device(meshes), given, constants.wasteful_padding)
    _Copier(spreader, constants).rewrite(main, spreader.entry_results)


def shapes_on_a_device(meshes: Mapping[str, Mesh]) -> Callable[[HloValue], Shape]:
    """Returns a function from an array to its shape on one device, or its whole shape if its sharding is not known."""

    @functools.cache
    def divided(shape: Shape, own: object) -> Shape:
        counts = (shard_count(sharding.axes_along(own, axis, meshes)) for axis in range(len(shape)))
        return tuple(-(-size // count) for size, count in zip(shape, counts, strict=True))

    return lambda value: divided(value.type.shape, value.sharding) if value.axes else value.type.shape


class _Copier:
    """Adds the copies between layouts, and stores each array's layout on it."""

    def __init__(self, spreader: LayoutSpreader, constants: Constants) -> None:
        self._spreader = spreader
        self._constants = constants
        self._shape_of = spreader.shape_of
        self._choices = spreader.choices
        self._copies: dict[tuple[HloValue, Order], HloValue] = {}
        self._homes: dict[HloValue, list[HloNode]] = {}
        """The nodes so far of the block that defines each array. Its copies go there, and so outside any inner loop."""

    def rewrite(self, block: HloBlock, wanted: Sequence[Order | None], parent: HloNode | None = None) -> None:
        """Lays out a block, whose results must be in the `wanted` orders."""
        nodes: list[HloNode] = []
        self._define(block.arguments, nodes)
        for node in block.nodes:
            self._rewrite(node, nodes)
        block.results = [
            value if order is None or not (near := value.node or parent) else self._in_order(value, order, near)
            for value, order in zip(block.results, wanted, strict=True)
        ]
        block.nodes = nodes

    def _define(self, values: Iterable[HloValue], nodes: list[HloNode]) -> None:
        for value in values:
            self._homes[value] = nodes
            self._lay_out(value, value.type.bitwidth)

    def _lay_out(self, value: HloValue, bits: int) -> None:
        size, order = value.unpadded_bytes * bits // value.type.bitwidth, self._choices[value].order
        value.layout, value.bytes = _stored(
            self._shape_of(value), bits, order, self._spreader.sublanes, size, self._constants.small_array_bytes
        )

    def _rewrite(self, node: HloNode, nodes: list[HloNode]) -> None:
        operands = node.operands = list(node.operands)
        after: list[HloNode] = []
        for demand in self._spreader.demands.get(node, ()):
            if self._accepts(demand):
                continue
            if demand.operand is not None:
                operands[demand.operand] = self._in_order(demand.value, demand.order, node, cause=node)
            elif demand.strength is Strength.DOT and self._is_copied(demand.value):
                after.append(self._copy_after(node, demand.order))
        for link in self._spreader.links[node]:
            if link.relation is Relation.RESHAPED:
                after += self._reshape(node, link)
            else:
                self._follow(node, link)
        for at, region in enumerate(node.regions if node.is_control_flow else ()):
            is_condition = node.name == WHILE and at == 0
            self.rewrite(region, [None] if is_condition else [self._choices[own].order for own in node.results], node)
        for added in node, *after:
            nodes.append(added)
            self._define(added.results, nodes)
        if node.name == CONVOLUTION and node.counts.matmul and node.counts.matmul.passes == 1:
            self._narrow(operands[0])

    def _accepts(self, demand: LayoutDemand) -> bool:
        order = self._choices[demand.value].order
        return len(order) < 2 or (order[0] in demand.lanes and order[1] in demand.sublanes)

    def _follow(self, node: HloNode, link: LayoutLink) -> None:
        """Brings an operand into the order of the result."""
        choice = self._choices[link.target]
        order = choice.order
        if link.relation is Relation.TRANSPOSED:
            order = transposed_order(order, link.permutation, is_forward=False)
            node.moves = False if link.source not in self._spreader.generated else None
        if order == (has := self._choices[link.source].order):
            return
        if link.relation is Relation.SLICED:
            is_turned = has[0] != order[0] and not self._spreader.is_wasteful(link.target, has)
            node.moves = (is_turned and self._is_copied(link.target)) or None
        elif link.relation is not Relation.INSERTED or not self._spreader.is_wasteful(link.source, order):
            cause = node if node.name == TRANSPOSE else choice.cause
            node.operands[link.operand] = self._in_order(node.operands[link.operand], order, node, cause)  # type: ignore[index]

    def _is_copied(self, value: HloValue) -> bool:
        return value.unpadded_bytes > self._constants.small_array_bytes and value not in self._spreader.generated

    def _reshape(self, node: HloNode, link: LayoutLink) -> list[HloNode]:
        """Decides whether a reshape moves its array. It adds any copy before it, and returns any after it."""
        source, target = self._choices[link.source], self._choices[link.target]
        old, new = self._spreader.reshaping(link.source, link.target)
        if not self._is_copied(link.source):
            return []
        if Strength.DOT in (source.strength, target.strength):  # XLA folds it into the dot, if that leaves whole tiles.
            node.moves = _splits_tiles(old, new, self._spreader.sublanes)
            return []
        before, after = _reshape_orders(
            old, source.order, new, target.order, self._spreader.sublanes, self._constants.reshape_padding
        )
        node.operands = [self._in_order(link.source, before, node, cause=node)]
        node.moves = not is_bitcast(old, before, new, after, self._spreader.sublanes)
        return [] if is_same(new, after, target.order) else [self._copy_after(node, after)]

    def _copy_after(self, node: HloNode, order: Order) -> HloNode:
        """Has an op make its result in this order, and returns the copy into the order that its users need."""
        (result,) = node.results
        between = self._like(result, order, node)
        between.node, node.results = node, [between]
        return self._copy(between, result, node)

    def _in_order(self, value: HloValue, order: Order, user: HloNode, cause: HloNode | None = None) -> HloValue:
        """Returns the array, or a copy of it in this order. The copy counts for the op whose demand led to it."""
        has = self._choices[value]
        is_padded = self._spreader.is_wasteful(value, order) and value.bytes and value not in self._spreader.generated
        if is_same(self._shape_of(value), has.order, order) or not (is_padded or self._is_copied(value)):
            return value
        if (value, order) not in self._copies:
            near = cause or has.cause or user
            copied = self._copies[value, order] = self._like(value, order, near)
            self._homes[value].append(self._copy(value, copied, near))
            self._define([copied], self._homes[value])
        return self._copies[value, order]

    def _copy(self, source: HloValue, result: HloValue, near: HloNode) -> HloNode:
        """Returns a copy. One that keeps its lanes only moves rows, and fuses with any op but a matmul."""
        is_turned = self._choices[source].order[0] != self._choices[result].order[0]
        return copy_node(
            source,
            result,
            near.op,
            near.site,
            moves=is_turned or bool(near.counts.matmul and near.name != CONVOLUTION) or None,
        )

    def _like(self, value: HloValue, order: Order, cause: HloNode) -> HloValue:
        other = HloValue(value.type, value.depth, value.axes, sharding=value.sharding)
        self._choices[other] = LayoutChoice(order, Strength.DEFAULT, cause)
        return other

    def _narrow(self, image: HloValue) -> None:
        """Stores the copy of a convolution's f32 image in bf16, to which the convolution rounds it anyway."""
        while image.node and image.node.moves is False:
            image = image.node.operands[0]
        if image.node and image.node.name == COPY and image.type.dtype == "f32":
            self._lay_out(image, 16)


@functools.lru_cache(1 << 12)
def _stored(shape: Shape, bits: int, order: Order, sublanes: int, size: int, least: float) -> tuple[ArrayLayout, int]:
    """Returns the layout of an array of `size` bytes, and its bytes with padding, if that adds `least` or more."""
    layout = tiled(shape, bits, order, sublanes)
    padded = size and size * layout.padded_size(shape) // math.prod(shape)
    return layout, padded if padded - size >= least else size


@functools.lru_cache(1 << 10)
def _reshape_orders(
    old: Shape, source: Order, new: Shape, target: Order, sublanes: int, most_padding: float
) -> tuple[Order, Order]:
    """Returns the orders before and after a reshape for which it and the copies around it write least.

    XLA moves elements across lanes only between row-major arrays, unless those would be nearly all padding.
    """
    plain = row_major(len(old)), row_major(len(new))
    is_free = max(padding(old, plain[0], sublanes), padding(new, plain[1], sublanes)) > most_padding
    turned = [(axis, *(other for other in plain[0] if other != axis)) for axis in plain[0]] if is_free else []
    kept: list[tuple[Order | None, Order | None]] = [(own, reshaped_order(old, own, new)) for own in (source, *turned)]
    kept.append((reshaped_order(new, target, old), target))
    plans = [
        (before, after)
        for before, after in kept
        if before
        and after
        and (is_free or old[before[0]] == new[after[0]] or is_bitcast(old, before, new, after, sublanes))
    ]

    def written(plan: tuple[Order, Order]) -> float:
        before, after = plan
        return (
            (0 if is_same(old, source, before) else padding(old, before, sublanes))
            + (0 if is_bitcast(old, before, new, after, sublanes) else padding(new, after, sublanes))
            + (0 if is_same(new, after, target) else padding(new, target, sublanes))
        )

    return min([*plans, plain], key=written)


def _splits_tiles(old: Shape, new: Shape, sublanes: int) -> bool:
    """Returns whether a reshape changes the last dimension, next to one that is shorter than a tile."""
    before, after = ([size for size in shape if size > 1] for shape in (old, new))
    return before[-1:] != after[-1:] and any(len(shape) > 1 and shape[-2] < sublanes for shape in (before, after))
