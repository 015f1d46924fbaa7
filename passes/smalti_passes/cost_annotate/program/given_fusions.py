"""Finds what each instruction of a compiled program reads and writes in HBM."""

import collections
import itertools
from collections.abc import Collection, Sequence

from smalti.framework import hlo
from smalti_passes.cost_annotate.program.compiled import CompiledGraph
from smalti_passes.cost_annotate.program.count_rules import CONSTANTS, KERNEL
from smalti_passes.cost_annotate.program.counts import FusionKind, OpCounts
from smalti_passes.cost_annotate.program.fusion import Fused, Fusion, share_of
from smalti_passes.cost_annotate.program.graph import HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.matmuls import RAGGED

_IN_PLACE = FusionKind.ALIAS, FusionKind.LITERAL
_STREAMING = FusionKind.ALIAS, FusionKind.VIEW, FusionKind.ELEMENTWISE


def given_fusions(block: HloBlock, graph: CompiledGraph) -> Fused:
    """Returns a fusion for each instruction of a block. A collective or a kernel inside a fusion gets its own."""

    def key(node: HloNode) -> object:
        is_alone = node.counts.transfer or node.counts.given or node.is_control_flow or node.name in (KERNEL, RAGGED)
        return node if is_alone else graph.name_of(node) or node

    groups = [list(nodes) for _, nodes in itertools.groupby(block.nodes, key)]
    escaping = set(block.results)
    for nodes in groups:
        inside = set(nodes)
        escaping.update(value for node in nodes for value in _inputs(node) if value.node not in inside)
    buffers: dict[HloValue, HloValue] = {}
    fusions = [_fusion(nodes, escaping, buffers) for nodes in groups]
    return Fused(fusions, [buffers.get(value, value) for value in block.results])


def _inputs(node: HloNode) -> Sequence[HloValue]:
    return [*node.operands, *node.captures()] if node.regions else node.operands


def _source(value: HloValue, inside: Collection[HloNode]) -> HloValue:
    """Follows a value back through the aliases among some nodes."""
    while (node := value.node) and node in inside and node.counts.kind is FusionKind.ALIAS and node.operands:
        value = node.operands[value.index if len(node.operands) == len(node.results) else 0]
    return value


def _fusion(nodes: list[HloNode], escaping: Collection[HloValue], buffers: dict[HloValue, HloValue]) -> Fusion:
    """Returns the fusion of some nodes. It records in `buffers` each result that is only another name for an array."""
    inside, last = set(nodes), nodes[-1]
    if all(not value.type.shape for node in nodes for value in (*node.operands, *node.results)):
        for node in nodes:
            if node.counts.kind in _STREAMING:
                node.counts = OpCounts(FusionKind.LITERAL)  # The scalar unit computes it, and no fusion is launched.
    fusion = Fusion(nodes[::-1], {node.counts.kind for node in nodes})
    needed = collections.Counter[HloValue]()
    for value in (value for node in nodes for value in node.results if value in escaping or node is last):
        source = _source(value, inside)
        maker = source.node
        if maker is None or maker not in inside:
            buffers[value] = buffers.get(source, source)
        elif maker.name != hlo.START:
            is_ready = maker.counts.kind in _IN_PLACE or maker.name in CONSTANTS
            if value.bytes or not is_ready:
                fusion.writes[value] = 0 if is_ready else min(value.bytes, share_of(value, maker.counts.writes))
            needed[value] = value.type.size
            targets = (_source(maker.operands[index], inside) for index in maker.counts.overwrites)
            fusion.overwrites += tuple(buffers.get(target, target) for target in targets)
    fusion.overwrites = tuple(dict.fromkeys(fusion.overwrites))
    _find_reads(fusion, needed, buffers)
    return fusion


def _find_reads(fusion: Fusion, needed: collections.Counter[HloValue], buffers: dict[HloValue, HloValue]) -> None:
    """Works back from the elements that are needed of a fusion's results to those that it reads of its operands."""
    inside = set(fusion.nodes)
    readers: dict[HloValue, HloNode] = {}
    for node in fusion.nodes:
        kind = node.counts.kind
        if kind is FusionKind.ALIAS and not any(value in needed for value in node.results):
            continue
        wanted = sum(min(needed[value], value.type.size) for value in node.results)
        for index, operand in enumerate(_inputs(node)):
            if kind is FusionKind.LITERAL:
                needed[operand] += 0
            elif kind is FusionKind.ALIAS:
                needed[operand] += operand.type.size * wanted // max(1, sum(each.type.size for each in node.results))
            else:
                needed[operand] += node.counts.reads.get(index, wanted if kind in _STREAMING else operand.type.size)
            if operand.node not in inside:
                readers[operand] = node
    for operand, reader in readers.items():
        buffer = buffers.get(operand, operand)
        if not (needed[operand] or buffer.bytes):
            continue  # An array that is not read is listed only to keep it live in HBM.
        size = fusion.reads.get(buffer, 0) + share_of(operand, needed[operand])
        fusion.reads[buffer], fusion.readers[buffer] = min(size, buffer.bytes), reader
    if FusionKind.ELEMENTWISE in fusion.kinds and fusion.kinds.issubset(_STREAMING):
        fusion.streamed = list(fusion.reads)
