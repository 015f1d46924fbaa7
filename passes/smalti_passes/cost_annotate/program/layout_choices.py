"""Chooses the order of each array's dimensions, by spreading the orders that ops demand to their neighbours."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

from smalti_passes.cost_annotate.program.array_layout import (
    Order,
    Shape,
    compact_order,
    is_bitcast,
    padding,
    reshaped_order,
)
from smalti_passes.cost_annotate.program.count_rules import BROADCASTS
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.given_layouts import GivenLayouts
from smalti_passes.cost_annotate.program.graph import WHILE, HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.layout_rules import (
    RESHAPE,
    LayoutDemand,
    LayoutLink,
    Relation,
    Strength,
    demands_of,
    links_of,
)


@dataclasses.dataclass(slots=True)
class LayoutChoice:
    """The order of an array, with the strength of the demand that it came from and the op that made that demand."""

    order: Order
    strength: Strength
    cause: HloNode | None


class LayoutSpreader:
    """Chooses an order for every array.

    Attributes:
        generated: The constants and broadcasts. XLA makes them again in any layout, so they pass none on.
        entry_results: The order in which the program returns each result, or None if XLA may choose.
    """

    def __init__(
        self, main: HloBlock, shape_of: Callable[[HloValue], Shape], given: GivenLayouts, wasteful_padding: float
    ) -> None:
        self.shape_of = shape_of
        self.sublanes = given.sublanes
        self.choices: dict[HloValue, LayoutChoice] = {}
        self.links: dict[HloNode, list[LayoutLink]] = {}
        self.demands: dict[HloNode, list[LayoutDemand]] = {}
        self.generated: set[HloValue] = set()
        self._given = given
        self._wasteful_padding = wasteful_padding
        self._touching = collections.defaultdict[HloValue, list[LayoutLink]](list)
        self._twins: dict[HloValue, HloValue] = {}
        """Each argument of a loop's body and the loop's result for it, both ways round. They share an order."""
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
                self.demands[node] = list(demands_of(node, self.shape_of, self.sublanes))
            if _is_generated(node, self.generated):
                self.generated.update(node.results)
            if node.is_control_flow:
                links = list(links)
                for region in node.regions:
                    self._read(region)
                for region in node.regions[1:] if node.name == WHILE else node.regions:
                    links += [LayoutLink(0, *pair) for pair in zip(region.results, node.results, strict=True)]
                    self._twins |= zip(region.arguments, node.results, strict=False)
                    self._twins |= zip(node.results, region.arguments, strict=False)
            for link in links:
                self._touching[link.source].append(link)
                self._touching[link.target].append(link)

    def _spread_all(self, seeds: list[tuple[LayoutDemand, HloNode | None]]) -> None:
        seeds.sort(key=lambda seed: seed[0].strength)
        for demand, node in seeds:
            if demand.operand is None and demand.strength < Strength.DOT:
                self._choose(demand.value, LayoutChoice(demand.order, demand.strength, node))
        for demand, node in seeds:
            is_fixed = demand.operand is None and demand.strength < Strength.DOT
            choice = LayoutChoice(demand.order, demand.strength, node)
            # A reshape that moves its array writes it in whichever order its user needs.
            is_reshaped = bool(demand.value.node and demand.value.node.name == RESHAPE)
            if is_fixed or self._offer(demand.value, choice, is_tolerant=is_reshaped):
                self._spread(demand.value)
        for value in sorted((value for value in self._values if value not in self.choices), key=lambda own: -own.bytes):
            if self._offer(value, LayoutChoice(self._default(value), Strength.DEFAULT, None)):
                self._spread(value)

    def _default(self, value: HloValue) -> Order:
        """Returns the order for an array on which nothing makes a demand. Next to a reshape, it needs only one copy."""
        for link in self._touching[value]:
            other = link.target if link.source is value else link.source
            if link.relation is Relation.RESHAPED and (choice := self.choices.get(other)):
                old, new = self.reshaping(other, value)
                order = reshaped_order(old, choice.order, new)
                if order is not None and not self.is_wasteful(value, order):
                    return order
        return compact_order(self.shape_of(value), self.sublanes)

    def _choose(self, value: HloValue, choice: LayoutChoice) -> None:
        if (order := self._given.of_value(value)) is not None:
            choice = dataclasses.replace(choice, order=order)
        self.choices[value] = self.choices[self._twins.get(value, value)] = choice

    def _offer(self, value: HloValue, choice: LayoutChoice, is_tolerant: bool = False) -> bool:
        """Gives an array this order, unless it has one or would be padded wastefully. Returns whether it did."""
        if value in self.choices:
            return False
        is_tolerant |= choice.strength in (Strength.WINDOW, Strength.DOT) or value in self.generated
        if not is_tolerant and self.is_wasteful(value, choice.order):
            return False
        self._choose(value, choice)
        return True

    def is_wasteful(self, value: HloValue, order: Order) -> bool:
        shape = self.shape_of(value)
        padded = padding(shape, order, self.sublanes)
        return padded > self._wasteful_padding and padded > self._wasteful_padding * padding(
            shape, compact_order(shape, self.sublanes), self.sublanes
        )

    def _spread(self, start: HloValue) -> None:
        pending = collections.deque([start])
        while pending:
            value = pending.popleft()
            choice = self.choices[value]
            for end in {value: None, self._twins.get(value, value): None} if value not in self.generated else ():
                for link in self._touching[end]:
                    is_forward = link.source is end
                    other = link.target if is_forward else link.source
                    if other in self.choices or (order := self._across(link, choice.order, is_forward)) is None:
                        continue
                    if self._offer(other, LayoutChoice(order, choice.strength, choice.cause)):
                        pending.append(other)

    def _across(self, link: LayoutLink, order: Order, is_forward: bool) -> Order | None:
        """Returns the order that the other end of a link needs to avoid a copy, or None if there is none."""
        here, there = (link.source, link.target) if is_forward else (link.target, link.source)
        if link.relation is Relation.TRANSPOSED:
            return transposed_order(order, link.permutation, is_forward)
        if link.relation is Relation.RESHAPED:
            old, new = self.reshaping(here, there)
            found = reshaped_order(old, order, new)
            return found if found is not None and is_bitcast(old, order, new, found, self.sublanes) else None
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


def transposed_order(order: Order, permutation: Sequence[int], is_forward: bool) -> Order:
    return tuple(permutation.index(axis) if is_forward else permutation[axis] for axis in order)
