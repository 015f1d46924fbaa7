"""Makes the nodes of the copies that XLA adds, and adds those that give each result a buffer of its own."""

from collections.abc import Collection

from jaxlib.mlir import ir

from smalti.targets.constants import Constants
from smalti_passes.cost_annotate.program.counts import FusionKind, OpCounts
from smalti_passes.cost_annotate.program.graph import COPY, HloBlock, HloNode, HloValue, Site

_COUNTS = OpCounts(FusionKind.VIEW)


def copy_node(source: HloValue, result: HloValue, op: ir.Operation, site: Site, moves: bool | None) -> HloNode:
    """Returns a copy from `source` to `result`, whose cost counts for `op`."""
    result.node, result.index = HloNode(op, COPY, [source], site, [result], (), _COUNTS, moves=moves), 0
    return result.node


def copy_shared_results(
    main: HloBlock, held: Collection[HloValue], function: ir.Operation, constants: Constants
) -> None:
    """Copies each result that would be the buffer of an earlier result, or of an argument that the caller keeps."""
    taken, results = set(held), list(main.results)
    for at, value in enumerate(results):
        buffer = value
        while (node := buffer.node) and node.is_bitcast and len(node.operands) == len(node.results):
            buffer = node.operands[buffer.index]
        if buffer in taken and value.bytes > constants.small_array_bytes:
            results[at] = HloValue(value.type, 0, value.axes, sharding=value.sharding, layout=value.layout)
            results[at].bytes = value.bytes
            op, site = (value.node.op, value.node.site) if value.node else (function, Site())
            main.nodes.append(copy_node(value, results[at], op, site, moves=True))
        taken.add(buffer)
    main.results = results
