"""Decides how each op of a block can fuse, and which shared values are stored instead of computed again."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.graph import HloBlock, HloNode, HloValue

_MOST_DUPLICATED = 32
"""The longest chain of ops that is duplicated in several fusions."""
_SUBLANES = 8
_VIEWS = FusionKind.VIEW, FusionKind.ALIAS


class _Chain(NamedTuple):
    """The ops that compute a value which is not stored.

    Attributes:
        leaves: The buffers that they read.
        length: How many they are.
        expensive: A matmul or a gather among them, which is never duplicated.
    """

    leaves: frozenset[HloValue]
    length: int = 0
    expensive: HloNode | None = None

    def is_worth_storing(self, value: HloValue) -> bool:
        """Returns whether writing `value` and reading it back is cheaper than running the chain again."""
        if self.expensive is not None or self.length > _MOST_DUPLICATED:
            return True
        return sum(leaf.bytes for leaf in self.leaves) >= 2 * value.bytes


def fusion_kinds(block: HloBlock, is_tiled: bool) -> tuple[dict[HloNode, FusionKind], set[HloValue]]:
    """Returns how each op fuses in this block, and the values that go through HBM if several fusions need them."""
    uses = collections.Counter(value for node in block.nodes for value in set(node.operands))
    kinds: dict[HloNode, FusionKind] = {}
    stored: set[HloValue] = set()
    chains: dict[HloValue, _Chain] = {}
    for node in block.nodes:
        kind = node.counts.kind
        before = chains.get(node.operands[0]) if node.operands else None
        if node.name == "stablehlo.reshape" and is_tiled and kind is FusionKind.ALIAS and _retiles(node):
            kind = FusionKind.OPAQUE
        elif node.name == "stablehlo.convert" and (source := node.operands[0].node) in kinds and source:
            if (
                source.counts.kind is FusionKind.ALIAS
                and kinds[source] is FusionKind.OPAQUE
                and uses[node.operands[0]] == 1
            ):
                kind, kinds[source] = FusionKind.OPAQUE, FusionKind.ALIAS  # The reshape's copy converts as it goes.
            elif before and before.expensive and before.expensive.counts.serial:
                kind = FusionKind.ELEMENTWISE
        kinds[node] = kind
        if len(node.results) != 1:
            continue
        result = node.results[0]
        if kind is FusionKind.MATMUL or node.counts.serial:
            chain = _Chain(frozenset(), 0, node)
        elif kind is FusionKind.ELEMENTWISE:
            chain = _extended(node, chains)
        elif kind in _VIEWS and (not node.operands or result.type.size >= node.operands[0].type.size):
            is_reread = before and (uses[result] > 1 or result.bytes > node.operands[0].bytes)
            if before and is_reread and before.is_worth_storing(node.operands[0]):
                stored.add(_behind_views(result, kinds))
                before = None
            chain = before or _Chain(frozenset(node.operands[:1]))
        else:
            continue
        if kind not in _VIEWS and uses[result] > 1 and chain.is_worth_storing(result):
            stored.add(result)
        else:
            chains[result] = chain
    return kinds, stored


def _extended(node: HloNode, chains: Mapping[HloValue, _Chain]) -> _Chain:
    """Returns the chain of an elementwise op: the op itself, after the chains of its operands."""
    leaves, length, expensive = frozenset[HloValue](), 1, None
    for operand in node.operands:
        own = chains.get(operand) or _Chain(frozenset((operand,)))
        leaves |= own.leaves
        length += own.length
        expensive = expensive or own.expensive
    return _Chain(leaves, length, expensive)


def _retiles(reshape: HloNode) -> bool:
    """Returns whether a reshape must copy: it changes the last axis, next to an axis that is shorter than a tile."""
    old, new = ([size for size in value.type.shape if size > 1] for value in (*reshape.operands, *reshape.results))
    return old[-1:] != new[-1:] and any(len(shape) > 1 and shape[-2] < _SUBLANES for shape in (old, new))


def _behind_views(value: HloValue, kinds: Mapping[HloNode, FusionKind]) -> HloValue:
    while value.node and kinds.get(value.node) in _VIEWS and value.node.operands:
        value = value.node.operands[0]
    return value
