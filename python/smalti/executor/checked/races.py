"""Finds two accesses to the same bits, one of them a write, that nothing puts in order.

Each core has a vector clock, which semaphores carry to other cores. An access happens before another if it has ended
at a time that the other's core has heard of. A load or a store ends at once. A DMA's accesses end only when a wait
takes its bytes from a semaphore, so using a buffer while its DMA is in flight is the same fault, on one core.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.checked.shadows import BLANK, ones
from smalti.executor.program import DecodedOp
from smalti.executor.refs import MemoryRegion, RefView, VregRows

_CELL = 128
"""How many stored elements make one cell, by which accesses are indexed."""
_FEW = 8
"""Up to this many accesses are compared one by one, with no index."""


@dataclasses.dataclass(eq=False)
class MemoryAccess:
    """A load, a store, or one end of a DMA."""

    op: DecodedOp
    region: MemoryRegion
    writes: bool
    core: int
    """The core that made it, by its position in the clocks."""
    place: str
    mask: Array = None
    ends: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Each core that knows that it has ended, with that core's time then."""
    serial: int = 0
    """Its position among its core's loads and stores."""
    order: int = 0
    """Its position among the accesses of all cores. This and the next two are set only on a SparseCore."""
    data: int | None = None
    """For a DMA's write, a hash of its addresses and its data."""
    twins: list["MemoryAccess"] = dataclasses.field(default_factory=list)
    """The writes with that hash that had no other data between them, itself included. They share this list."""

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]] | None:
        """Its range along each axis if it is a solid box of its buffer, and otherwise None."""
        region = self.region
        if (
            isinstance(region, RefView)
            and region.frame is region.buffer.ref.frame
            and self.mask is None
            and set(region.steps) <= {1}
        ):
            return region.spans()
        return None

    @functools.cached_property
    def cells(self) -> frozenset[int]:
        """The cells of its buffer that it touches. Accesses that share none cannot overlap."""
        region, stored = self.region, self.region.buffer.stored_shape
        if isinstance(region, VregRows):
            return frozenset((region.offsets + region.first).tolist())
        if 0 in region.shape:
            return frozenset()
        places = region.places(NUMPY, math.gcd(region.run(stored), _CELL), region.unit, stored)
        return frozenset(np.unique([place.offset // _CELL for place in places]).tolist())

    @functools.cached_property
    def footprint(self) -> Array:
        """An array like the buffer's contents, with a one in each bit that is accessed."""
        region, buffer = self.region, self.region.buffer
        blank = np.zeros(buffer.stored_shape, unsigned(buffer.bits))
        touched = ones(region.shape, region.bits) if self.mask is None else self.mask
        return region.write(NUMPY, blank, touched, clip=True)

    @property
    def key(self) -> Hashable:
        """A key that is equal for two accesses of which only the later needs to be kept."""
        if isinstance(self.region, VregRows):
            return self.core, self.op, int(self.region.first), None if self.mask is None else self.mask.tobytes()
        return (self.core, self.op, self.writes, *self.spans) if self.spans else self

    def overlaps(self, other: "MemoryAccess") -> bool:
        """Returns whether the two share a bit."""
        if self.spans is not None and other.spans is not None:
            return all(max(a, c) < min(b, d) for (a, b), (c, d) in zip(self.spans, other.spans, strict=True))
        if self.cells.isdisjoint(other.cells):
            return False
        if isinstance(other.region, VregRows) and not isinstance(self.region, VregRows):
            return other.overlaps(self)  # A vreg's footprint would take as long to make as a whole DMA's.
        shared = self.region.read(BLANK, other.footprint, clip=bool(self.region.unproven_ranges()))
        return bool((shared if self.mask is None else shared & self.mask).any())


class _AccessSet:
    """Holds accesses in order, and finds those near another in a time that does not grow with their number."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, MemoryAccess] = {}
        self._counter = itertools.count()
        self._unindexed: dict[MemoryAccess, int] = {}
        self._by_cell: dict[tuple[int, bool], dict[MemoryAccess, int]] = collections.defaultdict(dict)
        """The writes or the reads in each cell, each with its position in the order."""

    def add(self, key: Hashable, access: MemoryAccess) -> None:
        """Adds an access as the newest, in place of any that has the same key."""
        self.remove(key)
        self.by_key[key] = access
        self._unindexed[access] = next(self._counter)

    def remove(self, key: Hashable) -> bool:
        """Returns whether there was an access with this key."""
        access = self.by_key.pop(key, None)
        if access and self._unindexed.pop(access, None) is None:
            for cell in access.cells:
                del self._by_cell[cell, access.writes][access]
        return access is not None

    def near(self, access: MemoryAccess) -> list[MemoryAccess]:
        """Returns the accesses that share a cell with this one, oldest first. For a read, those are only the writes."""
        for other, position in self._unindexed.items():
            for cell in other.cells:
                self._by_cell[cell, other.writes][other] = position
        self._unindexed.clear()
        found: dict[MemoryAccess, int] = {}
        for key in itertools.product(access.cells, (True, False) if access.writes else (True,)):
            found.update(self._by_cell.get(key, {}))
        return sorted(found, key=found.__getitem__)


class AccessHistory:
    """Holds the accesses to one buffer that a later one might race with."""

    def __init__(self) -> None:
        self._dmas = _AccessSet()
        self._by_core: dict[int, _AccessSet] = collections.defaultdict(_AccessSet)
        """The loads and stores of each core."""
        self.twins: dict[int, list[MemoryAccess]] = {}
        """The latest `MemoryAccess.twins` for each `MemoryAccess.data`."""

    def __bool__(self) -> bool:
        return bool(self._dmas.by_key or self._by_core)

    def conflicts(self, access: MemoryAccess, clock: np.ndarray) -> Iterator[MemoryAccess]:
        """Yields the earlier accesses that race with this one, which is made at the time `clock`."""

        def is_unordered(earlier: MemoryAccess) -> bool:
            return not any(clock[core] >= time for core, time in earlier.ends)

        for earlier in self._candidates(access, is_unordered):
            if (access.writes or earlier.writes) and is_unordered(earlier) and access.overlaps(earlier):
                yield earlier

    def _candidates(self, access: MemoryAccess, is_unordered: Callable[[MemoryAccess], bool]) -> Iterator[MemoryAccess]:
        yield from self._dmas.by_key.values() if len(self._dmas.by_key) <= _FEW else self._dmas.near(access)
        for accesses in self._by_core.values():
            # If one of a core's accesses happened before, so did all that are older.
            unordered = itertools.takewhile(is_unordered, reversed(accesses.by_key.values()))
            newest = list(itertools.islice(unordered, _FEW + 1))
            yield from reversed(newest) if len(newest) <= _FEW else accesses.near(access)

    def in_flight(self, core: int) -> MemoryAccess | None:
        """Returns a DMA that this core started, and that nothing has waited for."""
        return next((access for access in self._dmas.by_key.values() if access.core == core and not access.ends), None)

    def add(self, access: MemoryAccess) -> None:
        """Records a load or a store, or the start of a DMA."""
        if access.ends:
            self._by_core[access.core].add(access.key, access)
        else:
            self._dmas.add(access, access)

    def end(self, access: MemoryAccess, core: int, time: int, keep: bool) -> None:
        """Records that a core has waited for a DMA. `keep` says that other cores can still race with it."""
        access.ends.append((core, time))
        if self._dmas.remove(access) and keep:
            self._dmas.add(access.key, access)


Completion = tuple[AccessHistory, MemoryAccess, int | None]
"""One end of a DMA, with the core that owns its buffer, or None if the buffer is shared."""


@dataclasses.dataclass
class SemaphoreSignal:
    """What one op added to a semaphore, and no wait has yet taken. Waits take the oldest first."""

    amount: int
    clock: np.ndarray
    completes: list[Completion]
