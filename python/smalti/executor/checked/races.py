"""Finds two accesses to the same bits, one of them a write, that nothing puts in order.

Each core has a vector clock, which semaphores carry to other cores. An access happens before another if it has ended
at a time that the other's core has heard of. A load or a store ends at once. A DMA's accesses end only when a wait
takes its bytes from a semaphore, so using a buffer while its DMA is in flight is the same fault, on one core.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator

import numpy as np

from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.checked.shadows import BLANK, ones
from smalti.executor.frames import Dense
from smalti.executor.program import Op
from smalti.executor.refs import Ref, Region, Rows


@dataclasses.dataclass(eq=False)
class Access:
    op: Op
    region: Region
    writes: bool
    core: int
    """The one that made it, by its place in the clocks."""
    place: str
    mask: Array = None
    ends: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Pairs of a core and its time."""
    serial: int = 0
    """Its place among its core's loads and stores."""

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]] | None:
        """If the access is a solid box of its buffer."""
        region = self.region
        if isinstance(region, Ref) and type(region.frame) is Dense and self.mask is None and set(region.steps) <= {1}:
            return region.spans()
        return None

    @functools.cached_property
    def footprint(self) -> Array:
        """The buffer's contents, with a one in each bit that is accessed."""
        region, buffer = self.region, self.region.buffer
        blank = np.zeros(buffer.stored_shape, unsigned(buffer.bits))
        touched = ones(region.shape, region.bits) if self.mask is None else self.mask
        return region.write(NUMPY, blank, touched, clip=True)

    @property
    def key(self) -> Hashable:
        """Of two accesses with one key, only the later needs to be kept."""
        if isinstance(self.region, Rows):
            return self.core, self.op, int(self.region.first), None if self.mask is None else self.mask.tobytes()
        return (self.core, self.op, self.writes, *self.spans) if self.spans else self

    def overlaps(self, other: "Access") -> bool:
        if self.spans is not None and other.spans is not None:
            return all(max(a, c) < min(b, d) for (a, b), (c, d) in zip(self.spans, other.spans, strict=True))
        if isinstance(other.region, Rows) and not isinstance(self.region, Rows):
            return other.overlaps(self)  # A vreg's footprint would take as long to make as a whole DMA's.
        shared = self.region.read(BLANK, other.footprint, clip=bool(self.region.doubts()))
        return bool((shared if self.mask is None else shared & self.mask).any())


class History:
    """The accesses to one buffer that a later one might race with."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, Access] = {}
        self._by_core: dict[int, dict[Hashable, Access]] = collections.defaultdict(dict)
        """The loads and stores of each core, oldest first."""

    def __bool__(self) -> bool:
        return bool(self._copies or self._by_core)

    def conflicts(self, access: Access, clock: np.ndarray) -> Iterator[Access]:
        """Yields the earlier accesses that race with this one, which is made at the time `clock`."""
        for earlier in self._unordered(clock):
            if (access.writes or earlier.writes) and access.overlaps(earlier):
                yield earlier

    def _unordered(self, clock: np.ndarray) -> Iterator[Access]:
        def is_unordered(earlier: Access) -> bool:
            return not any(clock[core] >= time for core, time in earlier.ends)

        yield from filter(is_unordered, self._copies.values())
        for accesses in self._by_core.values():
            yield from reversed(list(itertools.takewhile(is_unordered, reversed(accesses.values()))))

    def in_flight(self, core: int) -> Access | None:
        """A DMA that this core started, and that nothing has waited for."""
        return next((access for access in self._copies.values() if access.core == core and not access.ends), None)

    def add(self, access: Access) -> None:
        """Records a load or a store, or the start of a DMA."""
        if access.ends:
            accesses, key = self._by_core[access.core], access.key
            accesses.pop(key, None)
            accesses[key] = access
        else:
            self._copies[access] = access

    def end(self, access: Access, core: int, time: int, keep: bool) -> None:
        access.ends.append((core, time))
        if self._copies.pop(access, None) and keep:
            self._copies[access.key] = access


@dataclasses.dataclass
class Signal:
    """What one op added to a semaphore, and no wait has yet taken. Waits take the oldest first."""

    amount: int
    clock: np.ndarray
    completes: list[tuple[History, Access, int | None]]
    """Each with the core that owns its buffer, or None if the buffer is shared."""
