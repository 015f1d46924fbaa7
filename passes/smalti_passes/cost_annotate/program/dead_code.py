"""Removes what XLA would not run: ops and loop-carried values that lead to no result or side effect."""

from smalti_passes.cost_annotate.program.graph import BARRIER, BRANCHES, WHILE, HloBlock, HloNode, HloValue

_TRANSFERS = ("stablehlo.send", "stablehlo.recv", "stablehlo.infeed", "stablehlo.outfeed", "func.call")
_PURE_DIALECTS = ("stablehlo.", "chlo.", "mhlo.", "sdy.", "arith.")


def remove_dead_code(main: HloBlock, part: HloBlock | None = None) -> None:
    """Removes the dead nodes of `main` in place.

    `part` is a block that holds some of `main`'s nodes. It also loses its dead arguments and results.
    """
    nodes, values = _live(main)
    _sweep(main, nodes, values)
    if part:
        part.nodes = [node for node in part.nodes if node in nodes]
        part.results = [value for value in part.results if value in values]
        used = {*part.results, *(value for node in part.nodes for value in (*node.operands, *node.captures()))}
        part.arguments = [value for value in part.arguments if value in used]


def has_effect(node: HloNode) -> bool:
    """Returns whether the op itself must run even if its results are unused."""
    if node.op.name == "stablehlo.custom_call":
        return bool(getattr(node.attribute("has_side_effect"), "value", False))
    return node.op.name in _TRANSFERS or not node.op.name.startswith(_PURE_DIALECTS)


def _live(main: HloBlock) -> tuple[set[HloNode], set[HloValue]]:
    """Returns the nodes and values that the results or the side effects depend on."""
    everything = list(main.walk())
    parents = {inner: node for node in everything for region in node.regions for inner in region.nodes}
    loops = {argument: node for node in everything if node.name == WHILE for argument in node.regions[1].arguments}
    pending: list[HloNode | HloValue] = [*main.results, *filter(has_effect, everything)]
    nodes: set[HloNode] = set()
    values: set[HloValue] = set()
    while pending:
        item = pending.pop()
        if isinstance(item, HloNode) and item not in nodes:
            nodes.add(item)
            pending += _always_needed(item)
            if item in parents:
                pending.append(parents[item])
        elif isinstance(item, HloValue) and item not in values:
            values.add(item)
            if node := item.node or loops.get(item):
                pending += [node, *_needed_for(node, item.index)]
    return nodes, values


def _always_needed(node: HloNode) -> list[HloValue]:
    """Returns the values that a live node needs, whichever of its results are live."""
    if node.name == WHILE:
        return [*node.regions[0].results]
    if node.name in BRANCHES:
        return [*node.operands]
    if node.name == BARRIER:
        return []
    return [*node.operands, *(result for region in node.regions for result in region.results)]


def _needed_for(node: HloNode, index: int) -> list[HloValue]:
    """Returns the values that are live if result `index` of a loop, a branch or an optimization barrier is live."""
    if node.name == WHILE:
        return [node.operands[index], node.results[index], node.regions[1].results[index]]
    if node.name == BARRIER:
        return [node.operands[index]]
    return [region.results[index] for region in node.regions] if node.name in BRANCHES else []


def _sweep(block: HloBlock, nodes: set[HloNode], values: set[HloValue]) -> None:
    block.nodes = [node for node in block.nodes if node in nodes]
    for node in block.nodes:
        for region in node.regions:
            _sweep(region, nodes, values)
        if node.is_control_flow or node.name == BARRIER:
            _keep_results(node, [result.index for result in node.results if result in values])


def _keep_results(node: HloNode, kept: list[int]) -> None:
    """Drops all but the `kept` results of a loop, a branch or a barrier, with the values that only fed them."""
    node.results = [node.results[index] for index in kept]
    for region in node.regions[1:] if node.name == WHILE else node.regions:  # A loop's condition returns only a flag.
        region.results = [region.results[index] for index in kept]
    if node.name not in BRANCHES:
        node.operands = [node.operands[index] for index in kept]
    if node.name == WHILE:
        node.regions[0].arguments = node.regions[1].arguments = [node.regions[1].arguments[index] for index in kept]
    for values in (node.results, *(region.arguments for region in node.regions)):
        for index, value in enumerate(values):
            value.index = index
