"""Merges the ops that compute the same thing from the same operands, as XLA does within each block.

Nothing merges through an optimization barrier, which is how `jax.checkpoint` keeps what it computes again.
"""

import functools
from collections.abc import Hashable, Sequence

from jaxlib.mlir import ir

from smalti.cost.annotations import OP_COST
from smalti.framework import hlo
from smalti_passes.cost_annotate.program.array_layout import COPIES
from smalti_passes.cost_annotate.program.count_rules import BROADCASTS, CONSTANTS
from smalti_passes.cost_annotate.program.dead_code import has_effect
from smalti_passes.cost_annotate.program.graph import BARRIER, TO_GLOBAL, TO_LOCAL, HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.partitioning import ORIGIN

_FILLS = {*CONSTANTS, *BROADCASTS, "stablehlo.iota"}
"""These count as equal, but each stays: XLA fills a buffer of its own for each loop or update that starts from one."""
_DISTINCT = {BARRIER, "stablehlo.rng", "AllocateBuffer", "CreateBuffer", hlo.CONSTANT}
_IGNORED = {ORIGIN, OP_COST, hlo.LAYOUTS, COPIES, "channel_handle"}


def merge_repeats(main: HloBlock) -> None:
    """Makes the users of each repeated op use the first such op, which leaves the repeat dead."""
    _Merger().merge(main)


class _Merger:
    def __init__(self) -> None:
        self._equal: dict[HloValue, HloValue] = {}
        """For the result of a repeated fill, the first value that is equal to it."""
        self._replaced: dict[HloValue, HloValue] = {}
        """The same for any other repeat, whose users get that value."""
        self._attributes = functools.cache(_attributes)

    def merge(self, block: HloBlock) -> None:
        # Few ops have the name and operands of an earlier one, so only those are compared in full.
        first: dict[Hashable, HloNode | None] = {}
        known: dict[Hashable, HloNode] = {}
        equal, replaced = self._equal, self._replaced
        for node in block.nodes:
            if not replaced.keys().isdisjoint(node.operands):
                node.operands = [replaced.get(value, value) for value in node.operands]
            for region in node.regions:
                self.merge(region)
            key = node.name, *map(equal.get, node.operands, node.operands)
            if (earlier := first.setdefault(key, node)) is node or node.name in _DISTINCT:
                continue
            if earlier:
                first[key], known[key, self._details(earlier, {})] = None, earlier
            if (same := known.setdefault((key, self._details(node, {})), node)) is node:
                continue
            if node.name in _FILLS:
                equal[node.results[0]] = same.results[0]
            elif not _has_effects(node):
                replaced.update(zip(node.results, same.results, strict=True))
        block.results = [replaced.get(value, value) for value in block.results]

    def _details(self, node: HloNode, numbers: dict[HloValue, int]) -> Hashable:
        """Returns all that decides an op's results besides its operands. `numbers` gets the values in its regions."""
        types = tuple((value.type, value.axes) for value in node.results)
        attributes = node.boundary if node.name in (TO_LOCAL, TO_GLOBAL) else self._attributes(node.op)
        mesh = tuple(node.site.mesh.items()) if node.site.mesh else ()
        return types, attributes, mesh, *(self._region(region, numbers) for region in node.regions)

    def _region(self, region: HloBlock, numbers: dict[HloValue, int]) -> Hashable:
        def define(values: Sequence[HloValue]) -> None:
            for value in values:
                numbers.setdefault(value, len(numbers))

        def named(values: Sequence[HloValue]) -> Hashable:
            return tuple(numbers[value] if value in numbers else self._equal.get(value, value) for value in values)

        define(region.arguments)
        nodes = []
        for node in region.nodes:
            nodes.append((node.name, named(node.operands), self._details(node, numbers)))
            define(node.results)
        return *nodes, named(region.results)


def _attributes(op: ir.Operation) -> Hashable:
    if op.name in CONSTANTS and "complex" in str(op.result.type):
        return op  # jaxlib cannot open an attribute of complex numbers.
    return tuple((name, op.attributes[name]) for name in op.attributes if name not in _IGNORED)


def _has_effects(node: HloNode) -> bool:
    return has_effect(node) or any(has_effect(inner) for region in node.regions for inner in region.walk())
