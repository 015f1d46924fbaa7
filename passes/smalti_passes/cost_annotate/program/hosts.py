"""The arrays that are kept in the host's memory, and the copies to and from there."""

from collections.abc import Collection, Iterator, Sequence

from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, Counts, Kind, Transfer
from smalti_passes.cost_annotate.program.graph import WHILE, Node, Value

PLACEMENT = "annotate_device_placement"


def move_to_hosts(nodes: Sequence[Node], given: Collection[Value]) -> None:
    """Such arrays then take no bytes. `given` are the arguments that are there."""
    placements = [node for node in nodes if node.name == PLACEMENT]
    outgoing = {node for node in placements if "host" in str(node.attribute("mhlo.frontend_attributes"))}
    hosted = {*given, *(node.results[0] for node in outgoing)}
    if not hosted:
        return
    followers: dict[Value, list[Value]] = {}
    for node in nodes:
        for source, result in _same_memory(node):
            followers.setdefault(source, []).append(result)
    pending = list(hosted)
    while pending:
        pending += (found := [value for value in followers.get(pending.pop(), ()) if value not in hosted])
        hosted.update(found)
    for node in placements:
        if (node in outgoing) != (node.operands[0] in hosted):
            node.counts = Counts(
                Kind.OPAQUE, transfer=Transfer(TO_HOST if node in outgoing else FROM_HOST, node.results[0].bytes)
            )
    for node in nodes:
        if node.counts.kind is Kind.VIEW and node.results[0] in hosted:
            node.counts = Counts(Kind.ALIAS if node.operands and node.operands[0] in hosted else Kind.LITERAL)
    for value in hosted:
        value.bytes = 0


def _same_memory(node: Node) -> Iterator[tuple[Value, Value]]:
    """If the first of a pair is on the host, so is the second."""
    kind, operands, results = node.counts.kind, node.operands, node.results
    if node.name == WHILE:
        for group in zip(operands, results, node.regions[1].arguments, node.regions[1].results, strict=True):
            yield from zip(group, (*group[1:], group[0]), strict=True)
    elif node.name == "stablehlo.dynamic_update_slice":
        yield from ((operands[0], results[0]), (operands[1], results[0]), (results[0], operands[0]))
    elif node.name != PLACEMENT and kind is Kind.ALIAS and len(operands) == len(results):
        yield from zip(operands, results, strict=True)
    elif kind is Kind.VIEW and operands:
        yield operands[0], results[0]
