"""Finds the arrays that are kept in the host's memory, and the copies to and from there."""

from collections.abc import Collection, Iterator, Sequence

from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, FusionKind, OpCounts, Transfer
from smalti_passes.cost_annotate.program.graph import WHILE, HloNode, HloValue

PLACEMENT = "annotate_device_placement"


def move_to_hosts(nodes: Sequence[HloNode], given: Collection[HloValue]) -> None:
    """Gives arrays on the host a size of 0 in HBM, and turns placements into transfers.

    `given` has the arguments that start on the host.
    """
    placements = [node for node in nodes if node.name == PLACEMENT]
    outgoing = {node for node in placements if "host" in str(node.attribute("mhlo.frontend_attributes"))}
    hosted = {*given, *(node.results[0] for node in outgoing)}
    if not hosted:
        return
    followers: dict[HloValue, list[HloValue]] = {}
    for node in nodes:
        for source, result in _same_memory(node):
            followers.setdefault(source, []).append(result)
    pending = list(hosted)
    while pending:
        found = [value for value in followers.get(pending.pop(), ()) if value not in hosted]
        pending += found
        hosted.update(found)
    for node in placements:
        if (node in outgoing) != (node.operands[0] in hosted):
            node.counts = OpCounts(
                FusionKind.OPAQUE, transfer=Transfer(TO_HOST if node in outgoing else FROM_HOST, node.results[0].bytes)
            )
    for node in nodes:
        if node.counts.kind is FusionKind.VIEW and node.results[0] in hosted:
            node.counts = OpCounts(
                FusionKind.ALIAS if node.operands and node.operands[0] in hosted else FusionKind.LITERAL
            )
    for value in hosted:
        value.bytes = 0


def _same_memory(node: HloNode) -> Iterator[tuple[HloValue, HloValue]]:
    """Yields pairs of values such that, if the first is on the host, so is the second."""
    kind, operands, results = node.counts.kind, node.operands, node.results
    if node.name == WHILE:
        for group in zip(operands, results, node.regions[1].arguments, node.regions[1].results, strict=True):
            yield from zip(group, (*group[1:], group[0]), strict=True)
    elif node.name == "stablehlo.dynamic_update_slice":
        yield from ((operands[0], results[0]), (operands[1], results[0]), (results[0], operands[0]))
    elif node.name != PLACEMENT and kind is FusionKind.ALIAS and len(operands) == len(results):
        yield from zip(operands, results, strict=True)
    elif kind is FusionKind.VIEW and operands:
        yield operands[0], results[0]
