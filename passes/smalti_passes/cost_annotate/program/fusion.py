"""Groups the ops of a block into fusions, as XLA would, and finds what each fusion reads and writes in HBM.

A fusion is one pass over memory. It holds elementwise ops, at most one matmul, and reductions after that. For example:

    h = tanh(x @ w + b)      # Fusion 1 reads x, w and b, and writes h.
    y = (h * 2) @ v          # Fusion 2 reads h and v, and writes y.
    s = (h * h).sum()        # Merged into fusion 1, which then writes s too.

It takes three steps:

1. `fusion_kinds` decides which values with several users are stored. `h` is, since computing it again would repeat a
matmul. A cheap value such as `x + 1` would be duplicated in each user instead.
2. `_group` walks backwards from the results, and puts each op into the fusion of its users or starts a new one. That
gives three fusions here.
3. `_merged` joins a fusion to an earlier one that already passes over its large operand.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping

from smalti.targets.constants import Constants
from smalti_passes.cost_annotate.program.count_rules import BROADCASTS
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.fusibility import fusion_kinds
from smalti_passes.cost_annotate.program.graph import BARRIER, COPY, WHILE, HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.layout_rules import CONVOLUTION


@dataclasses.dataclass(eq=False, slots=True)
class Fusion:
    """One pass over memory.

    Attributes:
        nodes: Its ops, with the root first. The root is its last op, unless another fusion was merged into it.
        reads: The buffers that it needs, with the bytes that it reads of each. `readers` has an op that reads each.
        writes: The buffers that it makes, with the bytes that it writes of each.
        overwrites: The buffers that it updates in place.
        streamed: The buffers that it reads in the order in which it writes, so that its results can reuse them.
        copies: The buffers among `overwrites` that are still needed elsewhere, and so are copied first.
    """

    nodes: list[HloNode]
    kinds: set[FusionKind]
    reads: dict[HloValue, int] = dataclasses.field(default_factory=dict)
    readers: dict[HloValue, HloNode] = dataclasses.field(default_factory=dict)
    writes: dict[HloValue, int] = dataclasses.field(default_factory=dict)
    overwrites: tuple[HloValue, ...] = ()
    streamed: Collection[HloValue] = ()
    copies: tuple[HloValue, ...] = ()

    @property
    def root(self) -> HloNode:
        return self.nodes[0]


@dataclasses.dataclass(frozen=True)
class Fused:
    """The fusions of a block, in program order."""

    fusions: list[Fusion]
    results: list[HloValue]
    """The buffers that the block returns."""


def fuse(block: HloBlock, is_tiled: bool, constants: Constants, held: Collection[HloValue] = ()) -> Fused:
    """Returns the fusions of a block.

    Args:
        is_tiled: Whether arrays are stored in tiles, as on a TPU, where a pooling fuses with nothing.
        held: The arguments that the caller keeps, which must not be updated in place.
    """
    kinds, stored = fusion_kinds(block, is_tiled, constants)
    fusions = _group(block, kinds, stored)
    buffers = _Buffers(block, kinds, fusions, held)
    for fusion in fusions:
        buffers.find_reads(fusion)
        buffers.find_writes(fusion)
    results = buffers.behind_each(block.results)
    fenced = buffers.behind_each(operand for node in block.nodes if node.name == BARRIER for operand in node.operands)
    return Fused(_merged(fusions, set(results), set(fenced), constants.merge_distance), results)


class _Buffers:
    """Finds the buffers in HBM that the fusions of one block read and write."""

    def __init__(
        self,
        block: HloBlock,
        kinds: Mapping[HloNode, FusionKind],
        fusions: Iterable[Fusion],
        held: Collection[HloValue],
    ) -> None:
        self._kinds = kinds
        self._held = held
        self._made = {result for fusion in fusions for result in fusion.root.results}
        self._arguments = set(block.arguments)

    def behind(self, value: HloValue, elements: int = 0) -> tuple[HloValue, int] | None:
        """Follows some elements of a value back through views, and returns their buffer and their number in it.

        Returns None for a value that is computed inside a fusion, and so has no buffer.
        """
        while (node := value.node) in self._kinds and node and value not in self._made:
            kind = self._kinds[node]
            elements = min(elements, value.type.size)
            if kind is FusionKind.ALIAS and len(node.operands) == len(node.results):
                share = node.operands[value.index].type.size / max(1, value.type.size)
                value, elements = node.operands[value.index], round(elements * share)
            elif (kind is FusionKind.VIEW or kind is FusionKind.ALIAS) and node.operands:
                value = node.operands[0]
            else:
                return None
        return value, min(elements, value.type.size)

    def behind_each(self, values: Iterable[HloValue]) -> list[HloValue]:
        return [found[0] for found in map(self.behind, values) if found]

    def find_reads(self, fusion: Fusion) -> None:
        """Fills in the fusion's `reads`, `readers` and `streamed`."""
        elements: dict[HloValue, int] = {}
        seen: set[HloValue] = set()
        streamed = []
        is_streaming = True
        for node in fusion.nodes:
            kind = self._kinds[node]
            viewed = node.results[0].type.size if node.counts.kind is FusionKind.VIEW else None
            is_streaming &= kind is FusionKind.ELEMENTWISE
            for index, operand in enumerate([*node.operands, *node.captures()] if node.regions else node.operands):
                indexed = node.counts.reads.get(index, viewed)  # None if the op reads the whole operand.
                if indexed is None and operand in seen:
                    continue
                seen.add(operand)
                if found := self.behind(operand, operand.type.size if indexed is None else indexed):
                    buffer, count = found
                    elements[buffer] = elements.get(buffer, 0) + count
                    fusion.readers[buffer] = node
                    if is_streaming and indexed is None:
                        streamed.append(buffer)
        fusion.reads = {value: share_of(value, min(size, value.type.size)) for value, size in elements.items()}
        fusion.streamed = streamed

    def find_writes(self, fusion: Fusion) -> None:
        """Fills in the fusion's `writes`, `overwrites` and `copies`."""
        root = fusion.root
        is_literal = root.counts.kind is FusionKind.LITERAL
        fusion.writes = {own: 0 if is_literal else share_of(own, root.counts.writes) for own in root.results}
        for index in root.counts.overwrites:
            if found := self.behind(root.operands[index]):
                buffer = found[0]
                fusion.overwrites += (buffer,)
                is_ours = buffer not in self._held and (buffer in self._made or buffer in self._arguments)
                if not is_ours and (root.name != WHILE or _is_updated(root, index)):
                    fusion.copies += (buffer,)


def share_of(value: HloValue, elements: int | None) -> int:
    """Returns the bytes on one device of some of the value's elements, or of all if `elements` is None."""
    return value.bytes if elements is None else -(-value.bytes * elements // max(1, value.type.size))


def _is_updated(loop: HloNode, index: int) -> bool:
    """Returns whether a loop updates a carried array in place. Any other is replaced in the first iteration."""
    value = loop.regions[1].results[index]
    while value.node and value.node.is_bitcast and len(value.node.operands) == len(value.node.results):
        value = value.node.operands[value.index]
    inner = value.node
    return bool(inner and inner.counts.overwrites and (inner.name != WHILE or _is_updated(inner, value.index)))


def _group(block: HloBlock, kinds: Mapping[HloNode, FusionKind], stored: set[HloValue]) -> list[Fusion]:
    """Walks the block backwards, and adds each op to the fusions of its users or starts a new fusion with it."""
    # For each value, the fusions that use it. None stands for a user that needs it in memory.
    users: dict[HloValue, set[Fusion | None]] = collections.defaultdict(set)
    returned = set(block.results)
    for result in returned:
        users[result].add(None)
    fusions = []
    for node in reversed(block.nodes):
        kind, results = kinds[node], node.results
        wanted = users[results[0]] if len(results) == 1 else set().union(*(users[result] for result in results))
        is_immediate = (node.name in BROADCASTS or not node.operands) and all(
            not own.type.shape and own not in returned for own in results
        )
        if kind is FusionKind.ALIAS or (kind is FusionKind.VIEW and (None not in wanted or is_immediate)):
            paired = kind is FusionKind.ALIAS and len(node.operands) == len(results)
            for index, operand in enumerate(node.operands):
                users[operand] |= users[results[index]] if paired else wanted
                if node.name == BARRIER:
                    users[operand].add(None)
            continue
        is_repeated = (
            len(wanted) > 1 and kind is FusionKind.ELEMENTWISE and results[0] not in stored and not node.counts.serial
        )
        joined: Collection[Fusion] = wanted  # type: ignore[assignment]
        if None in wanted or not (is_repeated or (len(wanted) == 1 and _joins(node, kind, *joined))):
            joined = [Fusion([], set())]
            fusions += joined
        for fusion in joined:
            fusion.nodes.append(node)
            fusion.kinds.add(kind)
        for index, operand in enumerate(node.operands):
            needs_memory = kind is FusionKind.OPAQUE or index in node.counts.reads
            users[operand].update((None,) if needs_memory else joined)
        for value in node.captures() if node.regions else ():
            users[value].add(None)
    return fusions[::-1]


def _joins(node: HloNode, kind: FusionKind, fusion: Fusion) -> bool:
    """Returns whether an op can join the fusion that is its only user."""
    if kind is FusionKind.MATMUL:
        is_relaid = node.name == CONVOLUTION and any(
            other.name == COPY and other.results[0].type.size >= node.results[0].type.size for other in fusion.nodes
        )
        return FusionKind.MATMUL not in fusion.kinds and not is_relaid
    if kind is FusionKind.REDUCTION:
        broadcast = (
            fusion.root.results[0].type.size > node.results[0].type.size and FusionKind.UPDATE not in fusion.kinds
        )
        return not broadcast and FusionKind.MATMUL not in fusion.kinds and FusionKind.REDUCTION not in fusion.kinds
    return kind is FusionKind.ELEMENTWISE and not (node.counts.serial and FusionKind.MATMUL in fusion.kinds)


def _merged(fusions: list[Fusion], results: set[HloValue], fenced: set[HloValue], distance: float) -> list[Fusion]:
    """Merges each fusion into an earlier one that writes or reads its large operands, unless a barrier is between.

    This is XLA's multi-output fusion. `fenced` has the buffers that pass through an optimization barrier. A fusion
    that makes temporaries moves back by at most `distance` fusions, since they would be live for too long.
    """
    kept: list[Fusion] = []
    sizes: list[int] = []
    makers, readers = dict[HloValue, int](), dict[HloValue, int]()
    for fusion in fusions:
        streams = fusion.kinds <= {FusionKind.ELEMENTWISE, FusionKind.REDUCTION} and fenced.isdisjoint(fusion.reads)
        size = _extent(fusion)
        large = [value for value in fusion.reads if value.type.size == size]
        latest = max([makers.get(value, -1) for value in fusion.reads], default=-1)
        at = max([latest, *(readers.get(value, -1) for value in large)]) if streams and large and size > 1 else -1
        is_final = all(value in results or value.type.size < size for value in fusion.writes)
        if (
            at >= 0
            and sizes[at] == size
            and (is_final or at >= len(kept) - distance)
            and _can_merge(kept[at], fusion, size)
        ):
            host = kept[at]
            host.nodes = list(dict.fromkeys(host.nodes + fusion.nodes))
            host.kinds |= fusion.kinds
            host.reads |= {value: count for value, count in fusion.reads.items() if value not in host.writes}
            host.readers = fusion.readers | host.readers
            host.streamed = [*host.streamed, *fusion.streamed]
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
    """Returns how many elements the fusion loops over: those of its reduction's operand, or else of its result."""
    values = fusion.root.results
    if FusionKind.REDUCTION in fusion.kinds:
        values = next((node.operands for node in fusion.nodes if node.counts.kind is FusionKind.REDUCTION), values)
    return values[0].type.size if values else 0


def _can_merge(host: Fusion, fusion: Fusion, size: int) -> bool:
    """Returns whether `fusion` can merge into `host`. It cannot read a sum of `host`, which is ready last."""
    shared = [value for value in fusion.reads if value in host.writes]
    is_open = host.kinds <= {FusionKind.ELEMENTWISE, FusionKind.REDUCTION, FusionKind.MATMUL}
    is_related = bool(shared) or any(value in host.reads and value.type.size == size for value in fusion.reads)
    return is_open and is_related and all(value.type.size == size for value in shared)
