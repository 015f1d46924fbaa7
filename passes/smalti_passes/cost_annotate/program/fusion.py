"""Which ops XLA would run as one pass over memory, and what each such pass reads and writes.

A fusion holds elementwise ops, at most one matrix product, and reductions after it. A value that two fusions need is
made again in each if that reads less than storing it would, and otherwise goes through HBM.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping

from smalti_passes.cost_annotate.program.counts import Kind
from smalti_passes.cost_annotate.program.graph import BARRIER, WHILE, Block, Node, Value
from smalti_passes.cost_annotate.program.rules import BROADCASTS

_MOST_REPEATED = 32
"""Ops in a chain that is made again."""
_NEAR = 4
"""A fusion that makes arrays for later is merged only into one of so many before it, or they would live too long."""
_SUBLANES = 8
_ALIAS, _VIEW, _ELEMENTWISE, _PRODUCT, _REDUCTION = (
    Kind.ALIAS,
    Kind.VIEW,
    Kind.ELEMENTWISE,
    Kind.PRODUCT,
    Kind.REDUCTION,
)


@dataclasses.dataclass(eq=False, slots=True)
class Fusion:
    """One pass over memory.

    Attributes:
        nodes: Its root, which is its last op unless others were merged into it, comes first.
        reads: The buffers that it needs, with the bytes that it reads of each. `readers` has an op that reads each.
        writes: The buffers that it makes, with the bytes that it writes of each.
        overwrites: The buffers that it updates in place.
        streamed: Those that it reads in the order in which it writes, so that they can become its results.
        copies: Those of `overwrites` that someone else still holds, and that are copied first.
    """

    nodes: list[Node]
    kinds: set[Kind]
    reads: dict[Value, int] = dataclasses.field(default_factory=dict)
    readers: dict[Value, Node] = dataclasses.field(default_factory=dict)
    writes: dict[Value, int] = dataclasses.field(default_factory=dict)
    overwrites: tuple[Value, ...] = ()
    streamed: Collection[Value] = ()
    copies: tuple[Value, ...] = ()

    @property
    def root(self) -> Node:
        return self.nodes[0]


@dataclasses.dataclass(frozen=True)
class Fused:
    fusions: list[Fusion]
    results: list[Value]
    """The buffers that the block returns."""


def fuse(block: Block, is_tiled: bool, held: Collection[Value] = ()) -> Fused:
    """`is_tiled` says whether memory is in tiles, as a TPU's is. `held` are the arguments that the caller keeps."""
    kinds, stored = _kinds(block, is_tiled)
    fusions = _group(block, kinds, stored)
    made = {result for fusion in fusions for result in fusion.root.results}
    local = set(block.arguments)

    def source(value: Value, elements: int) -> tuple[Value, int] | None:
        """Follows a value back through views to the buffer behind it, unless it is made in the fusion."""
        while (node := value.node) in kinds and node and value not in made:
            kind, elements = kinds[node], min(elements, value.type.size)
            if kind is _ALIAS and len(node.operands) == len(node.results):
                share = node.operands[value.index].type.size / max(1, value.type.size)
                value, elements = node.operands[value.index], round(elements * share)
            elif (kind is _VIEW or kind is _ALIAS) and node.operands:
                value = node.operands[0]
            else:
                return None
        return value, min(elements, value.type.size)

    for fusion in fusions:
        root, elements, seen, streamed = fusion.root, dict[Value, int](), set[Value](), list[Value]()
        is_streaming = kinds[root] is _ELEMENTWISE or kinds[root] is _PRODUCT
        for node in fusion.nodes:
            reads, needed = node.counts.reads, node.results[0].type.size if kinds[node] is _VIEW else None
            is_streaming &= kinds[node] is _ELEMENTWISE
            for index, operand in enumerate([*node.operands, *node.captures()] if node.regions else node.operands):
                indexed = reads.get(index, needed) if reads else needed
                if indexed is None and operand in seen:
                    continue
                seen.add(operand)
                if found := source(operand, operand.type.size if indexed is None else indexed):
                    elements[found[0]], fusion.readers[found[0]] = elements.get(found[0], 0) + found[1], node
                    streamed += found[:1] * (is_streaming and indexed is None)
        fusion.reads = {value: share_of(value, min(size, value.type.size)) for value, size in elements.items()}
        fusion.streamed, counts = streamed, root.counts
        fusion.writes = {own: share_of(own, counts.writes) * (counts.kind is not Kind.LITERAL) for own in root.results}
        if counts.overwrites:
            sources = [(at, found[0]) for at in counts.overwrites if (found := source(root.operands[at], 0))]
            fusion.overwrites = tuple(value for _, value in sources)
            others = (pair for pair in sources if pair[1] in held or not (pair[1] in made or pair[1] in local))
            fusion.copies = tuple(value for at, value in others if root.name != WHILE or _is_updated(root, at))
    results = [found[0] for result in block.results if (found := source(result, 0))]
    barriers = (node for node in block.nodes if node.name == BARRIER)
    fenced = {found[0] for node in barriers for operand in node.operands if (found := source(operand, 0))}
    return Fused(_merged(fusions, set(results), fenced), results)


def share_of(value: Value, elements: int | None) -> int:
    """The bytes, on one device, of so many of the value's elements, or of all."""
    return value.bytes if elements is None else -(-value.bytes * elements // max(1, value.type.size))


def _is_updated(loop: Node, index: int) -> bool:
    """Whether the trips change only parts of a carried array. The first trip makes any other anew."""
    value = loop.regions[1].results[index]
    while value.node and value.node.counts.kind is _ALIAS and len(value.node.operands) == len(value.node.results):
        value = value.node.operands[value.index]
    inner = value.node
    return bool(inner and inner.counts.overwrites and (inner.name != WHILE or _is_updated(inner, value.index)))


def _retiles(reshape: Node) -> bool:
    """A last axis changes beside one that is shorter than a tile, which no choice of layouts makes free."""
    old, new = ([size for size in value.type.shape if size > 1] for value in (*reshape.operands, *reshape.results))
    return old[-1:] != new[-1:] and any(len(shape) > 1 and shape[-2] < _SUBLANES for shape in (old, new))


def _kinds(block: Block, is_tiled: bool) -> tuple[dict[Node, Kind], set[Value]]:
    """How each op fuses here, and the values that are stored if several fusions need them."""
    uses = collections.Counter(value for node in block.nodes for value in set(node.operands))
    kinds, stored = dict[Node, Kind](), set[Value]()
    # For a value that is not stored: the buffers that it is made from, how many ops that takes, and any that is dear.
    chains: dict[Value, tuple[frozenset[Value], int, Node | None]] = {}
    for node in block.nodes:
        kind = node.counts.kind
        chain = chains.get(node.operands[0]) if node.operands else None
        if node.name == "stablehlo.reshape" and is_tiled and kind is _ALIAS and _retiles(node):
            kind = Kind.OPAQUE
        elif node.name == "stablehlo.convert" and (source := node.operands[0].node) in kinds and source:
            if source.counts.kind is _ALIAS and kinds[source] is Kind.OPAQUE and uses[node.operands[0]] == 1:
                kind, kinds[source] = Kind.OPAQUE, _ALIAS  # The copy converts as it goes.
            elif chain and chain[2] and chain[2].counts.serial:
                kind = _ELEMENTWISE
        kinds[node] = kind
        if len(node.results) != 1:
            continue
        result = node.results[0]
        if kind is _PRODUCT or node.counts.serial:
            leaves, count, dear = frozenset[Value](), 0, node
        elif kind is _ELEMENTWISE:
            leaves, count, dear = frozenset(), 1, None
            for operand in node.operands:
                own = chains.get(operand) or (frozenset((operand,)), 0, None)
                leaves, count, dear = leaves | own[0], count + own[1], dear or own[2]
        elif (kind is _VIEW or kind is _ALIAS) and (
            not node.operands or result.type.size >= node.operands[0].type.size
        ):
            leaves, count, dear = chain or (frozenset(node.operands[:1]), 0, None)
            if (
                chain
                and (uses[result] > 1 or result.bytes > node.operands[0].bytes)
                and _is_dear(chain, node.operands[0])
            ):
                stored.add(_behind(result, kinds))
                leaves, count, dear = frozenset(node.operands[:1]), 0, None
        else:
            continue
        if kind is not _VIEW and kind is not _ALIAS and uses[result] > 1 and _is_dear((leaves, count, dear), result):
            stored.add(result)
        else:
            chains[result] = leaves, count, dear
    return kinds, stored


def _is_dear(chain: tuple[frozenset[Value], int, Node | None], value: Value) -> bool:
    leaves, count, dear = chain
    return dear is not None or count > _MOST_REPEATED or sum(leaf.bytes for leaf in leaves) >= 2 * value.bytes


def _behind(value: Value, kinds: Mapping[Node, Kind]) -> Value:
    while value.node and kinds.get(value.node) in (_VIEW, _ALIAS) and value.node.operands:
        value = value.node.operands[0]
    return value


def _group(block: Block, kinds: Mapping[Node, Kind], stored: set[Value]) -> list[Fusion]:
    # For each value, the fusions that use it. None stands for a user that needs it in memory.
    users: dict[Value, set[Fusion | None]] = collections.defaultdict(set)
    for result in (returned := set(block.results)):
        users[result].add(None)
    fusions = []
    for node in reversed(block.nodes):
        kind, results = kinds[node], node.results
        wanted = users[results[0]] if len(results) == 1 else set().union(*(users[result] for result in results))
        is_immediate = (node.name in BROADCASTS or not node.operands) and all(
            not own.type.shape and own not in returned for own in results
        )
        if kind is _ALIAS or (kind is _VIEW and (None not in wanted or is_immediate)):
            paired = kind is _ALIAS and len(node.operands) == len(results)
            for index, operand in enumerate(node.operands):
                users[operand] |= users[results[index]] if paired else wanted
                if node.name == BARRIER:
                    users[operand].add(None)
            continue
        is_repeated = len(wanted) > 1 and kind is _ELEMENTWISE and results[0] not in stored and not node.counts.serial
        joined: Collection[Fusion] = wanted  # type: ignore[assignment]
        if None in wanted or not (is_repeated or (len(wanted) == 1 and _joins(node, kind, *joined))):
            fusions += (joined := [Fusion([], set())])
        for fusion in joined:
            fusion.nodes.append(node)
            fusion.kinds.add(kind)
        is_apart, reads = kind is Kind.OPAQUE, node.counts.reads
        for index, operand in enumerate(node.operands):
            users[operand].update((None,) if is_apart or index in reads else joined)
        for value in node.captures() if node.regions else ():
            users[value].add(None)
    return fusions[::-1]


def _joins(node: Node, kind: Kind, fusion: Fusion) -> bool:
    if kind is _PRODUCT:
        return _PRODUCT not in fusion.kinds
    if kind is _REDUCTION:
        broadcast = fusion.root.results[0].type.size > node.results[0].type.size and Kind.UPDATE not in fusion.kinds
        return not broadcast and _PRODUCT not in fusion.kinds and _REDUCTION not in fusion.kinds
    return kind is _ELEMENTWISE and not (node.counts.serial and _PRODUCT in fusion.kinds)


def _merged(fusions: list[Fusion], results: set[Value], fenced: set[Value]) -> list[Fusion]:
    """A fusion joins an earlier one that makes its large operands, or reads one too, unless a barrier is between."""
    kept: list[Fusion] = []
    sizes: list[int] = []
    makers, readers = dict[Value, int](), dict[Value, int]()
    for fusion in fusions:
        streams, size = fusion.kinds <= {_ELEMENTWISE, _REDUCTION} and fenced.isdisjoint(fusion.reads), _extent(fusion)
        large = [value for value in fusion.reads if value.type.size == size]
        latest = max([makers.get(value, -1) for value in fusion.reads], default=-1)
        at = max([latest, *(readers.get(value, -1) for value in large)]) if streams and large and size > 1 else -1
        is_final = all(value in results or value.type.size < size for value in fusion.writes)
        if at >= 0 and sizes[at] == size and (is_final or at >= len(kept) - _NEAR) and _takes(kept[at], fusion, size):
            host = kept[at]
            host.nodes, host.kinds = list(dict.fromkeys(host.nodes + fusion.nodes)), host.kinds | fusion.kinds
            host.reads |= {value: count for value, count in fusion.reads.items() if value not in host.writes}
            host.readers, host.streamed = fusion.readers | host.readers, [*host.streamed, *fusion.streamed]
            host.writes |= fusion.writes
        else:
            at = len(kept)
            kept.append(fusion)
            sizes.append(size)
        makers.update(dict.fromkeys(fusion.writes, at))
        readers.update(dict.fromkeys(large, at) if streams else ())
    needed = results.union(*(fusion.reads for fusion in kept))
    for fusion in kept:
        if len(fusion.writes) > len(fusion.root.results):
            fusion.writes = {value: size for value, size in fusion.writes.items() if value in needed}
    return kept


def _extent(fusion: Fusion) -> int:
    """How many elements its last ops go through."""
    reduction = (
        next((node for node in fusion.nodes if node.counts.kind is _REDUCTION), None)
        if _REDUCTION in fusion.kinds
        else None
    )
    values = reduction.operands if reduction else fusion.root.results
    return values[0].type.size if values else 0


def _takes(host: Fusion, fusion: Fusion, size: int) -> bool:
    """A sum is not there until the whole pass is over."""
    shared = [value for value in fusion.reads if value in host.writes]
    is_open = host.kinds <= {_ELEMENTWISE, _REDUCTION, _PRODUCT}
    is_related = bool(shared) or any(value in host.reads and value.type.size == size for value in fusion.reads)
    return is_open and is_related and all(value.type.size == size for value in shared)
