"""Which ops XLA would run as one pass over memory, and what each such pass reads and writes.

A fusion holds elementwise ops, at most one matrix product, and at most one reduction after it. A value that is
needed by two fusions, or by an op that does not fuse, goes through HBM.
"""

import collections
import dataclasses
from collections.abc import Callable

from smalti_passes.cost_annotate.program.counts import Counts, Kind
from smalti_passes.cost_annotate.program.graph import BARRIER, Block, Node, Value


@dataclasses.dataclass(eq=False)
class Fusion:
    nodes: list[Node]
    """The last to run comes first, and its results are the fusion's."""
    kinds: set[Kind]
    reads: dict[Value, int] = dataclasses.field(default_factory=dict)
    """The buffers that it needs, with the bytes that it reads of each."""
    readers: dict[Value, Node] = dataclasses.field(default_factory=dict)
    written: int = 0
    overwrites: tuple[Value, ...] = ()

    @property
    def root(self) -> Node:
        return self.nodes[0]


@dataclasses.dataclass(frozen=True)
class Schedule:
    fusions: list[Fusion]
    results: list[Value]
    """The buffers that the block returns."""


def schedule(block: Block, counts: Callable[[Node], Counts]) -> Schedule:
    fusions = _group(block, counts)
    stored = {result for fusion in fusions for result in fusion.root.results}
    local = set(block.nodes)

    def sources(value: Value, elements: int) -> list[tuple[Value, int]]:
        """Follows a value back through views to the buffers behind it."""
        while value.node in local and value.node and value not in stored:
            node, elements = value.node, min(elements, value.type.size)
            kind = counts(node).kind
            if kind is Kind.ALIAS and len(node.operands) == len(node.results):
                share = node.operands[value.index].type.size / max(1, value.type.size)
                value, elements = node.operands[value.index], round(elements * share)
            elif kind in (Kind.VIEW, Kind.ALIAS) and node.operands:
                value = node.operands[0]
            else:
                return []
        return [(value, min(elements, value.type.size))]

    for fusion in fusions:
        elements: dict[Value, int] = collections.Counter()
        own = set(fusion.root.results)
        seen: set[Value] = set()
        for node in fusion.nodes:
            needed = node.results[0].type.size if counts(node).kind is Kind.VIEW else None
            for index, operand in enumerate([*node.operands, *(node.captures() if node.regions else ())]):
                indexed = counts(node).reads.get(index, needed)
                if indexed is None and operand in seen:
                    continue
                seen.add(operand)
                for source, size in sources(operand, operand.type.size if indexed is None else indexed):
                    if source not in own:
                        elements[source] += size
                        fusion.readers[source] = node
        fusion.reads = {value: share_of(value, min(size, value.type.size)) for value, size in elements.items()}
        last = counts(fusion.root)
        if last.kind is not Kind.LITERAL:
            fusion.written = sum(share_of(result, last.writes) for result in fusion.root.results)
        operands = (fusion.root.operands[index] for index in last.overwrites)
        fusion.overwrites = tuple(source for operand in operands for source, _ in sources(operand, 0))
    return Schedule(fusions, [source for result in block.results for source, _ in sources(result, 0)])


def share_of(value: Value, elements: int | None) -> int:
    """The bytes, on one device, of so many of the value's elements, or of all."""
    return value.bytes if elements is None else -(-value.bytes * elements // max(1, value.type.size))


def _group(block: Block, counts: Callable[[Node], Counts]) -> list[Fusion]:
    # For each value, the fusions that use it. None stands for a user that needs it in memory.
    users: dict[Value, set[Fusion | None]] = collections.defaultdict(set)
    for result in block.results:
        users[result].add(None)
    fusions = []
    for node in reversed(block.nodes):
        kind = counts(node).kind
        wanted = set().union(*(users[result] for result in node.results))
        if kind is Kind.ALIAS or (kind is Kind.VIEW and None not in wanted):
            paired = kind is Kind.ALIAS and len(node.operands) == len(node.results)
            for index, operand in enumerate(node.operands):
                users[operand] |= users[node.results[index]] if paired else wanted
            if node.name == BARRIER:
                for operand in node.operands:
                    users[operand].add(None)
            continue
        fusion = next(iter(wanted)) if len(wanted) == 1 else None
        if fusion is None or not _joins(node, kind, fusion):
            fusions.append(fusion := Fusion([], set()))
        fusion.nodes.append(node)
        fusion.kinds.add(kind)
        for index, operand in enumerate(node.operands):
            users[operand].add(None if kind is Kind.OPAQUE or index in counts(node).reads else fusion)
        for value in node.captures() if node.regions else ():
            users[value].add(None)
    return fusions[::-1]


def _joins(node: Node, kind: Kind, fusion: Fusion) -> bool:
    if kind is Kind.PRODUCT:
        return Kind.PRODUCT not in fusion.kinds
    if kind is Kind.REDUCTION:
        broadcast = fusion.root.results[0].type.size > node.results[0].type.size and Kind.UPDATE not in fusion.kinds
        return not broadcast and not fusion.kinds & {Kind.PRODUCT, Kind.REDUCTION}
    return kind is Kind.ELEMENTWISE
