"""Decides how each op of a block can fuse, and which shared values are stored instead of computed again."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from smalti.targets.constants import Constants
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.graph import HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.layout_rules import is_pooling

_VIEWS = FusionKind.VIEW, FusionKind.ALIAS


class _Chain(NamedTuple):
    """The ops that compute a value which is not stored.

    Attributes:
        leaves: The buffers that they read.
        length: How many they are.
        work: The vector ops that they take.
        expensive: A matmul or a gather among them, which is never duplicated.
    """

    leaves: frozenset[HloValue]
    length: int = 0
    expensive: HloNode | None = None
    work: float = 0

    def is_worth_storing(self, value: HloValue, constants: Constants) -> bool:
        """Returns whether writing `value` and reading it back is cheaper than running the chain again."""
        is_long = self.length > constants.duplicated_ops or self.work > constants.duplicated_work * value.type.size
        if self.expensive is not None or is_long:
            return True
        return sum(leaf.bytes for leaf in self.leaves) >= 2 * value.bytes


def fusion_kinds(
    block: HloBlock, is_tiled: bool, constants: Constants
) -> tuple[dict[HloNode, FusionKind], set[HloValue]]:
    """Returns how each op fuses in this block, and the values that go through HBM if several fusions need them."""
    uses = collections.Counter(value for node in block.nodes for value in set(node.operands))
    kinds: dict[HloNode, FusionKind] = {}
    stored: set[HloValue] = set()
    chains: dict[HloValue, _Chain] = {}
    for node in block.nodes:
        kind = node.counts.kind
        before = chains.get(node.operands[0]) if node.operands else None
        if node.moves is not None:
            kind = FusionKind.OPAQUE if node.moves else FusionKind.ALIAS
        elif is_tiled and kind is FusionKind.REDUCTION and is_pooling(node):
            kind = FusionKind.OPAQUE
        elif node.name == "stablehlo.convert" and (source := node.operands[0].node) in kinds and source:
            if (
                source.moves
                and uses[node.operands[0]] == 1
                and source.results[0].type.size == source.operands[0].type.size
            ):
                kind, kinds[source] = FusionKind.OPAQUE, FusionKind.ALIAS  # A copy converts as it goes.
            elif before and before.expensive and before.expensive.counts.serial:
                kind = FusionKind.ELEMENTWISE
        kinds[node] = kind
        if len(node.results) != 1:
            continue
        result = node.results[0]
        if kind is FusionKind.MATMUL or node.counts.serial:
            chain = _Chain(frozenset(), 0, node)
        elif kind is FusionKind.ELEMENTWISE:
            chain = _extended(node, chains, constants)
        elif kind in _VIEWS and (not node.operands or result.type.size >= node.operands[0].type.size):
            is_reread = before and (uses[result] > 1 or result.bytes > node.operands[0].bytes)
            if before and is_reread and before.is_worth_storing(node.operands[0], constants):
                stored.add(_behind_views(result, kinds))
                before = None
            chain = before or _Chain(frozenset(node.operands[:1]))
        else:
            continue
        if kind not in _VIEWS and uses[result] > 1 and chain.is_worth_storing(result, constants):
            stored.add(result)
        else:
            chains[result] = chain
    return kinds, stored


def _extended(node: HloNode, chains: Mapping[HloValue, _Chain], constants: Constants) -> _Chain:
    """Returns the chain of an elementwise op: the op itself, after the chains of its operands."""
    leaves, length, expensive = frozenset[HloValue](), 1, None
    work = node.counts.flops + constants.duplicated_transcendental_ops * node.counts.transcendentals
    for operand in node.operands:
        own = chains.get(operand) or _Chain(frozenset((operand,)))
        leaves |= own.leaves
        length += own.length
        work += own.work
        expensive = expensive or own.expensive
    return _Chain(leaves, length, expensive, work)


def _behind_views(value: HloValue, kinds: Mapping[HloNode, FusionKind]) -> HloValue:
    while value.node and kinds.get(value.node) in _VIEWS and value.node.operands:
        value = value.node.operands[0]
    return value
