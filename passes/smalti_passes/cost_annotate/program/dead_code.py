"""Takes out of a graph what XLA would not run: ops and loop-carried values that lead to no result or side effect."""

from smalti_passes.cost_annotate.program.graph import BARRIER, BRANCHES, WHILE, Block, Node, Value

_TRANSFERS = ("stablehlo.send", "stablehlo.recv", "stablehlo.infeed", "stablehlo.outfeed", "func.call")
_PURE_DIALECTS = ("stablehlo.", "chlo.", "sdy.", "arith.")


def remove_dead_code(main: Block, part: Block | None = None) -> None:
    """`part` is a stretch of `main`'s nodes, which also loses the arguments and the results that are dead."""
    nodes, values = _live(main)
    _sweep(main, nodes, values)
    if part:
        part.nodes = [node for node in part.nodes if node in nodes]
        part.results = [value for value in part.results if value in values]
        used = {*part.results, *(value for node in part.nodes for value in (*node.operands, *node.captures()))}
        part.arguments = [value for value in part.arguments if value in used]


def _has_effect(node: Node) -> bool:
    if node.op.name == "stablehlo.custom_call":
        return bool(getattr(node.attribute("has_side_effect"), "value", False))
    return node.op.name in _TRANSFERS or not node.op.name.startswith(_PURE_DIALECTS)


def _live(main: Block) -> tuple[set[Node], set[Value]]:
    everything = list(main.walk())
    parents = {inner: node for node in everything for region in node.regions for inner in region.nodes}
    loops = {argument: node for node in everything if node.name == WHILE for argument in node.regions[1].arguments}
    pending: list[Node | Value] = [*main.results, *filter(_has_effect, everything)]
    nodes: set[Node] = set()
    values: set[Value] = set()
    while pending:
        item = pending.pop()
        if isinstance(item, Node) and item not in nodes:
            nodes.add(item)
            pending += [*_always_needed(item), *([parents[item]] if item in parents else [])]
        elif isinstance(item, Value) and item not in values:
            values.add(item)
            if node := item.node or loops.get(item):
                pending += [node, *_needed_for(node, item.index)]
    return nodes, values


def _always_needed(node: Node) -> list[Value]:
    if node.name == WHILE:
        return [*node.regions[0].results]
    if node.name in BRANCHES:
        return [*node.operands]
    if node.name == BARRIER:
        return []
    return [*node.operands, *(result for region in node.regions for result in region.results)]


def _needed_for(node: Node, index: int) -> list[Value]:
    if node.name == WHILE:
        return [node.operands[index], node.results[index], node.regions[1].results[index]]
    if node.name == BARRIER:
        return [node.operands[index]]
    return [region.results[index] for region in node.regions] if node.name in BRANCHES else []


def _sweep(block: Block, nodes: set[Node], values: set[Value]) -> None:
    block.nodes = [node for node in block.nodes if node in nodes]
    for node in block.nodes:
        for region in node.regions:
            _sweep(region, nodes, values)
        if node.steers or node.name == BARRIER:
            _keep_results(node, [result.index for result in node.results if result in values])


def _keep_results(node: Node, kept: list[int]) -> None:
    node.results = [node.results[index] for index in kept]
    for region in node.regions[node.name == WHILE :]:
        region.results = [region.results[index] for index in kept]
    if node.name not in BRANCHES:
        node.operands = [node.operands[index] for index in kept]
    if node.name == WHILE:
        node.regions[0].arguments = node.regions[1].arguments = [node.regions[1].arguments[index] for index in kept]
    for values in (node.results, *(region.arguments for region in node.regions)):
        for index, value in enumerate(values):
            value.index = index
