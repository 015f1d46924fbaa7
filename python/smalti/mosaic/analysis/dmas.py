"""Finds which wait ends which DMA, and so which DMAs can be in flight at an op."""

import bisect
import functools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from smalti.mosaic.analysis.effects import alias_class, reads
from smalti.mosaic.analysis.equality import EqualValues
from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.ops import DMA, WAITS, Trait, ops_with_any
from smalti.mosaic.refs import VIEWS, copied_refs

Entry = TypeVar("Entry")

_COPIES = ops_with_any(Trait.DMA_START, Trait.DMA_WAIT)


class Dmas:
    """Pairs each DMA with its wait, and finds the DMAs that can be in flight at each op of a function.

    A semaphore only counts bytes, so a wait can return on those of another DMA. A DMA is thus known to have ended only
    where every DMA on its semaphore has been waited for:

        a.start()
        b.start()      # On the same semaphore.
        a.wait()
        x[...] = 0     # Both can be in flight.
        b.wait()
        y[...] = 0     # Neither can.

    That takes a wait for each DMA later in its own block. On a semaphore with any other use, DMAs can be in flight
    anywhere. This covers those that are remote, or that end in a later loop iteration, grid step or kernel. The
    elements of an array of semaphores count as one.

    It is built in linear time, and stays valid while the graph is edited, unless a DMA, a wait or a use of a semaphore
    is added, moved or erased.

    Attributes:
        waits: For each local DMA, the first free wait in its block that has an equal target and semaphore.
        starts: The DMA of each of those waits.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._copies = [op for op in graph.ops if op.name in _COPIES]
        self.waits = _pair(self._copies, EqualValues.of(graph))
        self.starts = {wait: dma for dma, wait in self.waits.items()}

    @classmethod
    def of(cls, graph: Graph) -> "Dmas":
        """Returns the analysis that all passes share for this graph."""
        return graph.cached(cls)

    def in_flight(self, op: Op, memref: Value) -> list[Op]:
        """Returns the DMAs that can be reading or writing the memref's buffer while the op runs.

        A wait with no DMA of its own stands for a DMA that starts elsewhere, perhaps on another device.
        """
        return sorted({copy for copies in self._busy_copies(op, memref) for copy in copies}, key=_order)

    def is_busy(self, op: Op, memref: Value) -> bool:
        """Returns whether `in_flight` would list any DMA, without the time that listing them takes."""
        return any(self._busy_copies(op, memref))

    def is_unobserved(self, dma: Op) -> bool:
        """Returns whether the DMA has a wait, and nothing before that can read the buffer that it writes.

        The kernel then cannot tell that the DMA takes any time.
        """
        target = dma.operand("target")
        if dma not in self.waits or target is None:
            return False
        for readers in _aliasing(self._readers, alias_class(target)):
            at = bisect.bisect_right(readers, dma.order, key=_order)
            if at < len(readers) and readers[at].order < self.waits[dma].order:
                return False
        return True

    def _busy_copies(self, op: Op, memref: Value) -> Iterator[list[Op]]:
        for by_semaphore in _aliasing(self._copies_by_buffer, alias_class(memref)):
            for semaphore, copies in by_semaphore.items():
                if any(_covers(spans, op) for spans in _aliasing(self._busy_spans, semaphore)):
                    yield copies

    @functools.cached_property
    def _copies_by_buffer(self) -> Mapping[Hashable, Mapping[Hashable, list[Op]]]:
        """The DMAs and the unpaired waits, by the alias class of each buffer and then by that of their semaphore."""
        found = defaultdict[Hashable, dict[Hashable, list[Op]]](dict)
        for copy in self._copies:
            if copy not in self.starts:
                semaphore = copy.operand("target_semaphore")
                semaphore_class = alias_class(semaphore) if semaphore else None
                for end in copied_refs(copy):
                    found[alias_class(end)].setdefault(semaphore_class, []).append(copy)
        return found

    @functools.cached_property
    def _busy_spans(self) -> Mapping[Hashable, list[tuple[Op, Op]] | None]:
        """For each alias class of semaphores, the runs of ops in which it has DMAs in flight. None means everywhere."""
        found: dict[Hashable, list[tuple[Op, Op]] | None] = {}
        for op in self._graph.ops:
            if op.name in VIEWS or op in self.starts:
                continue
            for semaphore in (alias_class(value) for value in op.operands if value.type.is_semaphore):
                spans = found.setdefault(semaphore, [])
                if spans is None or op not in self.waits:
                    found[semaphore] = None
                elif spans and op.order < spans[-1][1].order:
                    spans[-1] = spans[-1][0], max(spans[-1][1], self.waits[op], key=_order)
                else:
                    spans.append((op, self.waits[op]))
        return found

    @functools.cached_property
    def _readers(self) -> Mapping[Hashable, list[Op]]:
        """The ops that read each alias class of buffers, in order. A wait sees no data."""
        found = defaultdict[Hashable, list[Op]](list)
        for op in self._graph.ops:
            if op.name not in WAITS:
                for ref in reads(op, nested=False):
                    found[alias_class(ref)].append(op)
        return found


def _pair(copies: Iterable[Op], equal: EqualValues) -> dict[Op, Op]:
    waits = {}
    started = defaultdict[Hashable, deque[Op]](deque)
    for op in copies:
        semaphore, target = op.operand("target_semaphore"), op.operand("target")
        if semaphore and target and _is_local(op):
            alike = started[op.scope, equal[semaphore], equal[target]]
            if op.name == DMA:
                alike.append(op)
            elif alike:
                waits[alike.popleft()] = op
    return waits


def _is_local(op: Op) -> bool:
    """Returns whether a DMA or a wait stays on its core. Only a remote one has a second semaphore, for its source."""
    waits_for_source = op.has("wait_target") and not op["wait_target"]
    semaphores = sum(value.type.is_semaphore for value in op.operands)
    return semaphores == 1 and not (waits_for_source or op.operand("device") or op.operand("core"))


def _aliasing(by_class: Mapping[Hashable, Entry], wanted: Hashable) -> Iterable[Entry]:
    """Returns the entries of the alias classes that may alias this one."""
    if wanted is None:
        return by_class.values()
    return [by_class[key] for key in (wanted, None) if key in by_class]


def _covers(spans: list[tuple[Op, Op]] | None, op: Op) -> bool:
    if spans is None:
        return True
    at = bisect.bisect_left(spans, op.order, key=lambda span: span[0].order)
    return at > 0 and op.order <= spans[at - 1][1].order


def _order(op: Op) -> int:
    return op.order
