"""Gives each array of a program the layout that XLA would give it on a TPU, and adds the copies between layouts.

For example, with `x: f32[64,32,256,256]`:

    y = conv(x, w)          # x arrives row-major, but a convolution wants its batch and features minor: one copy.
    z = relu(y) + 1         # These take the convolution's layout.
    kernel(z)               # A kernel needs row-major operands: a second copy.

1. `layout_rules.py` says which layouts ops demand, and which arrays should share one.
2. `_Spreader` starts from each demand, the strongest first, and passes its layout on to the arrays that have none yet.
3. `_Copier` adds a copy wherever an op needs another layout than its operand has.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.array_layout import (
    SUBLANES,
    TILE_BYTES,
    Order,
    Shape,
    compact_order,
    is_bitcast,
    is_same,
    padding,
    reshaped_order,
    row_major,
    tiled,
)
from smalti_passes.cost_annotate.program.copies import copy_node
from smalti_passes.cost_annotate.program.count_rules import BROADCASTS
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.given_layouts import GivenLayouts
from smalti_passes.cost_annotate.program.graph import COPY, WHILE, HloBlock, HloNode, HloValue, shard_count
from smalti_passes.cost_annotate.program.layout_rules import (
    CONVOLUTION,
    TRANSPOSE,
    LayoutDemand,
    LayoutLink,
    Relation,
    Strength,
    demands_of,
    links_of,
)
from smalti_passes.cost_annotate.program.sharding import Mesh

_WASTEFUL = 2
"""A layout does not spread to an array that it would pad this many times more than the array's default does."""
_MOST_RESHAPE_PADDING = 10


def assign_layouts(main: HloBlock, meshes: Mapping[str, Mesh], given: GivenLayouts) -> None:
    """Sets the `layout` and the padded `bytes` of every array, and adds copies to the blocks, in place."""
    spreader = _Spreader(main, shapes_on_a_device(meshes), given)
    _Copier(spreader).rewrite(main, spreader.entry_results)


def shapes_on_a_device(meshes: Mapping[str, Mesh]) -> Callable[[HloValue], Shape]:
    """Returns a function from an array to its shape on one device, or its whole shape if its sharding is not known."""

    @functools.cache
    def divided(shape: Shape, own: object) -> Shape:
        counts = (shard_count(sharding.axes_along(own, axis, meshes)) for axis in range(len(shape)))
        return tuple(-(-size // count) for size, count in zip(shape, counts, strict=True))

    return lambda value: divided(value.type.shape, value.sharding) if value.axes else value.type.shape


@dataclasses.dataclass(slots=True)
class _Choice:
    """The order of an array, with the strength of the demand that it came from and the op that made that demand."""

    order: Order
    strength: Strength
    cause: HloNode | None


class _Spreader:
    """Chooses an order for every array.

    Attributes:
        generated: The constants and broadcasts. XLA makes them again in any layout, so they pass none on.
        entry_results: The order in which the program returns each result, or None if XLA may choose.
    """

    def __init__(self, main: HloBlock, shape_of: Callable[[HloValue], Shape], given: GivenLayouts) -> None:
        self.shape_of = shape_of
        self.choices: dict[HloValue, _Choice] = {}
        self.links: dict[HloNode, list[LayoutLink]] = {}
        self.demands: dict[HloNode, list[LayoutDemand]] = {}
        self.generated: set[HloValue] = set()
        self._given = given
        self._touching = collections.defaultdict[HloValue, list[LayoutLink]](list)
        self._twins: dict[HloValue, HloValue] = {}
        self._values = list(main.arguments)
        self._read(main)

        seeds: list[tuple[LayoutDemand, HloNode | None]] = [
            (demand, node) for node, demands in self.demands.items() for demand in demands
        ]
        self.entry_results = [given.of_result(at, shape_of(value)) for at, value in enumerate(main.results)]
        entries: list[tuple[HloValue, int | None, Order | None]]
        entries = [(value, at, self.entry_results[at]) for at, value in enumerate(main.results)]
        entries += [(value, None, given.of_argument(value, shape_of(value))) for value in main.arguments]
        seeds += [
            (LayoutDemand(value, operand, order, Strength.ENTRY), None)
            for value, operand, order in sorted(entries, key=lambda entry: -entry[0].type.size)
            if order is not None
        ]
        self._spread_all(seeds)

    def _read(self, block: HloBlock) -> None:
        for node in block.nodes:
            self._values += node.results
            links = self.links[node] = links_of(node)
            if node.counts.matmul or node.counts.kind is not FusionKind.ELEMENTWISE:
                self.demands[node] = list(demands_of(node, self.shape_of))
            if _is_generated(node, self.generated):
                self.generated.update(node.results)
            if node.is_control_flow:
                links = list(links)
                for region in node.regions:
                    self._read(region)
                for region in node.regions[1:] if node.name == WHILE else node.regions:
                    links += [LayoutLink(0, *pair) for pair in zip(region.results, node.results, strict=True)]
                    self._twins |= zip(region.arguments, node.results, strict=False)
            for link in links:
                self._touching[link.source].append(link)
                self._touching[link.target].append(link)
        for argument in block.arguments:
            self._values.append(argument)

    def _spread_all(self, seeds: list[tuple[LayoutDemand, HloNode | None]]) -> None:
        for argument, result in self._twins.items():
            self._touching[result] += self._touching.pop(argument, ())
        seeds.sort(key=lambda seed: seed[0].strength)
        for demand, node in seeds:
            if demand.operand is None and demand.strength < Strength.DOT:
                self._choose(demand.value, _Choice(demand.order, demand.strength, node))
        for demand, node in seeds:
            is_fixed = demand.operand is None and demand.strength < Strength.DOT
            choice = _Choice(demand.order, demand.strength, node)
            if is_fixed or self._offer(demand.value, choice):
                self._spread(demand.value)
        for value in sorted((value for value in self._values if self.of(value) is None), key=lambda own: -own.bytes):
            if self._offer(value, self._default(value)):
                self._spread(value)

    def of(self, value: HloValue) -> _Choice | None:
        """Returns the array's order. An argument of a loop's body shares it with the loop's result."""
        return self.choices.get(self._twins.get(value, value))

    def _default(self, value: HloValue) -> _Choice:
        """Returns the order for an array on which nothing makes a demand. Next to a reshape, it needs only one copy."""
        for link in self._touching[value]:
            other = link.target if link.source is value else link.source
            if link.relation is Relation.RESHAPED and (choice := self.of(other)):
                if choice.strength is Strength.DOT:
                    return dataclasses.replace(choice, order=compact_order(self.shape_of(value)))
                old, new = self.reshaping(other, value)
                order = reshaped_order(old, choice.order, new)
                if order is not None and not self.is_wasteful(value, order):
                    return _Choice(order, Strength.DEFAULT, None)
        return _Choice(compact_order(self.shape_of(value)), Strength.DEFAULT, None)

    def _choose(self, value: HloValue, choice: _Choice) -> None:
        order = self._given.of_value(value)
        self.choices[self._twins.get(value, value)] = (
            choice if order is None else dataclasses.replace(choice, order=order)
        )

    def _offer(self, value: HloValue, choice: _Choice) -> bool:
        """Gives an array this order, unless it has one or would be padded wastefully. Returns whether it did."""
        if self.of(value):
            return False
        is_tolerant = choice.strength in (Strength.WINDOW, Strength.DOT) or value in self.generated
        if not is_tolerant and self.is_wasteful(value, choice.order):
            return False
        self._choose(value, choice)
        return True

    def is_wasteful(self, value: HloValue, order: Order) -> bool:
        shape = self.shape_of(value)
        padded = padding(shape, order)
        return padded > _WASTEFUL and padded > _WASTEFUL * padding(shape, compact_order(shape))

    def _spread(self, start: HloValue) -> None:
        pending = collections.deque([self._twins.get(start, start)])
        while pending:
            value = pending.popleft()
            choice = self.choices[value]
            for link in self._touching[value] if value not in self.generated else ():
                is_forward = self._twins.get(link.source, link.source) is value
                other = link.target if is_forward else link.source
                if self.of(other) or (order := self._across(link, choice.order, is_forward)) is None:
                    continue
                if self._offer(other, choice if order == choice.order else dataclasses.replace(choice, order=order)):
                    pending.append(self._twins.get(other, other))

    def _across(self, link: LayoutLink, order: Order, is_forward: bool) -> Order | None:
        """Returns the order that the other end of a link needs to avoid a copy, or None if there is none."""
        here, there = (link.source, link.target) if is_forward else (link.target, link.source)
        if link.relation is Relation.TRANSPOSED:
            return _transposed(order, link.permutation, is_forward)
        if link.relation is Relation.RESHAPED:
            old, new = self.reshaping(here, there)
            found = reshaped_order(old, order, new)
            return found if found is not None and is_bitcast(old, order, new, found) else None
        if link.relation is (Relation.INSERTED if is_forward else Relation.SLICED):
            return None
        is_smaller = link.relation is not Relation.SAME
        return None if is_smaller and self.is_wasteful(there, order) else order

    def reshaping(self, old: HloValue, new: HloValue) -> tuple[Shape, Shape]:
        """Returns the shapes before and after a reshape: those on one device, if they are of equal size."""
        shapes = self.shape_of(old), self.shape_of(new)
        return shapes if math.prod(shapes[0]) == math.prod(shapes[1]) else (old.type.shape, new.type.shape)


def _is_generated(node: HloNode, generated: set[HloValue]) -> bool:
    if node.counts.kind not in (FusionKind.VIEW, FusionKind.ALIAS, FusionKind.LITERAL) or not node.results:
        return False
    return generated.issuperset(node.operands) or (
        node.name in BROADCASTS and node.results[0].type.size > node.operands[0].type.size
    )


def _transposed(order: Order, permutation: Sequence[int], is_forward: bool) -> Order:
    return tuple(permutation.index(axis) if is_forward else permutation[axis] for axis in order)


class _Copier:
    """Adds the copies between layouts, and stores each array's layout on it."""

    def __init__(self, spreader: _Spreader) -> None:
        self._spreader = spreader
        self._shape_of = spreader.shape_of
        self._copies: dict[tuple[HloValue, Order], HloValue] = {}
        self._homes: dict[HloValue, list[HloNode]] = {}
        """The nodes so far of the block that defines each array. Its copies go there, and so outside any inner loop."""

    def _choice(self, value: HloValue) -> _Choice:
        choice = self._spreader.of(value)
        assert choice is not None
        return choice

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
        shape = self._shape_of(value)
        value.layout = tiled(shape, bits, self._choice(value).order)
        if size := value.unpadded_bytes * bits // value.type.bitwidth:
            padded = size * value.layout.padded_size(shape) // math.prod(shape)
            value.bytes = padded if padded - size >= TILE_BYTES else size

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
            self.rewrite(region, [None] if is_condition else [self._choice(own).order for own in node.results], node)
        for added in node, *after:
            nodes.append(added)
            self._define(added.results, nodes)
        if node.name == CONVOLUTION and node.counts.matmul and node.counts.matmul.passes == 1:
            self._narrow(operands[0])

    def _accepts(self, demand: LayoutDemand) -> bool:
        order = self._choice(demand.value).order
        return len(order) < 2 or (order[0] in demand.lanes and order[1] in demand.sublanes)

    def _follow(self, node: HloNode, link: LayoutLink) -> None:
        """Brings an operand into the order of the result."""
        choice = self._choice(link.target)
        order = choice.order
        if link.relation is Relation.TRANSPOSED:
            order = _transposed(order, link.permutation, is_forward=False)
            node.moves = False if link.source not in self._spreader.generated else None
        if order == (has := self._choice(link.source).order):
            return
        if link.relation is Relation.SLICED:
            is_turned = has[0] != order[0] and not self._spreader.is_wasteful(link.target, has)
            node.moves = (is_turned and self._is_copied(link.target)) or None
        elif link.relation is not Relation.INSERTED or not self._spreader.is_wasteful(link.source, order):
            cause = node if node.name == TRANSPOSE else choice.cause
            node.operands[link.operand] = self._in_order(node.operands[link.operand], order, node, cause)  # type: ignore[index]

    def _is_copied(self, value: HloValue) -> bool:
        return value.unpadded_bytes > TILE_BYTES and value not in self._spreader.generated

    def _reshape(self, node: HloNode, link: LayoutLink) -> list[HloNode]:
        """Decides whether a reshape moves its array. It adds any copy before it, and returns any after it."""
        source, target = self._choice(link.source), self._choice(link.target)
        old, new = self._spreader.reshaping(link.source, link.target)
        if not self._is_copied(link.source):
            return []
        if Strength.DOT in (source.strength, target.strength):  # XLA folds it into the dot, if that leaves whole tiles.
            node.moves = _splits_tiles(old, new)
            return []
        before, after = _reshape_orders(old, source.order, new, target.order)
        node.operands = [self._in_order(link.source, before, node, cause=node)]
        node.moves = not is_bitcast(old, before, new, after)
        return [] if is_same(new, after, target.order) else [self._copy_after(node, after)]

    def _copy_after(self, node: HloNode, order: Order) -> HloNode:
        """Has an op make its result in this order, and returns the copy into the order that its users need."""
        (result,) = node.results
        between = self._like(result, order, node)
        between.node, node.results = node, [between]
        return self._copy(between, result, node)

    def _in_order(self, value: HloValue, order: Order, user: HloNode, cause: HloNode | None = None) -> HloValue:
        """Returns the array, or a copy of it in this order. The copy counts for the op whose demand led to it."""
        has = self._choice(value)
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
        is_turned = self._choice(source).order[0] != self._choice(result).order[0]
        return copy_node(
            source,
            result,
            near.op,
            near.site,
            moves=is_turned or bool(near.counts.matmul and near.name != CONVOLUTION) or None,
        )

    def _like(self, value: HloValue, order: Order, cause: HloNode) -> HloValue:
        other = HloValue(value.type, value.depth, value.axes, sharding=value.sharding)
        self._spreader.choices[other] = _Choice(order, Strength.DEFAULT, cause)
        return other

    def _narrow(self, image: HloValue) -> None:
        """Stores the copy of a convolution's f32 image in bf16, to which the convolution rounds it anyway."""
        while image.node and image.node.moves is False:
            image = image.node.operands[0]
        if image.node and image.node.name == COPY and image.type.dtype == "f32":
            self._lay_out(image, 16)


@functools.lru_cache(1 << 10)
def _reshape_orders(old: Shape, source: Order, new: Shape, target: Order) -> tuple[Order, Order]:
    """Returns the orders before and after a reshape for which it and the copies around it write least.

    XLA moves elements across lanes only between row-major arrays, unless those would be nearly all padding.
    """
    plain = row_major(len(old)), row_major(len(new))
    is_free = max(padding(old, plain[0]), padding(new, plain[1])) > _MOST_RESHAPE_PADDING
    turned = [(axis, *(other for other in plain[0] if other != axis)) for axis in plain[0]] if is_free else []
    kept = [(order, reshaped_order(old, order, new)) for order in (source, *turned)]
    kept.append((reshaped_order(new, target, old), target))
    plans = [
        (before, after)
        for before, after in kept
        if before and after and (is_free or old[before[0]] == new[after[0]] or is_bitcast(old, before, new, after))
    ]

    def written(plan: tuple[Order, Order]) -> float:
        before, after = plan
        return (
            (0 if is_same(old, source, before) else padding(old, before))
            + (0 if is_bitcast(old, before, new, after) else padding(new, after))
            + (0 if is_same(new, after, target) else padding(new, target))
        )

    return min([*plans, plain], key=written)


def _splits_tiles(old: Shape, new: Shape) -> bool:
    """Returns whether a reshape changes the last dimension, next to one that is shorter than a tile."""
    before, after = ([size for size in shape if size > 1] for shape in (old, new))
    return before[-1:] != after[-1:] and any(len(shape) > 1 and shape[-2] < SUBLANES for shape in (before, after))
