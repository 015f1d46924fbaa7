"""Times DMAs. The grid's copies of blocks and a kernel's own DMAs both go through here.

A copy waits in a queue, keeps that queue busy for its bytes, and arrives one latency later. There is a queue from HBM
and one to it, which share HBM's bandwidth equally while both are busy. There is also one for copies within the core,
and one for each link. One copy alone cannot use all of a fast HBM, but several together can.

Take a fetch and a write that each need HBM for 2 µs, and a latency of 1 µs:

    time       0    1    2    3    4    5
    fetch      [ 1x |  half rate ]....|          It starts at 0, and arrives at 4.
    write           [ half rate  | 1x ]....|     It starts at 1, and is done at 5.
"""

import collections
import dataclasses
import math
from typing import NamedTuple, TypeVar

import numpy as np

from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.dma import DmaSize
from smalti_passes.cost_annotate.kernel.links import Ends, Links, direct_links

FROM_HBM, TO_HBM, WITHIN = "DMAs from HBM", "DMAs to HBM", "DMAs within the core"
_NEGLIGIBLE_SECONDS = 1e-15
_Number = TypeVar("_Number", float, np.ndarray)


class CopyTime(NamedTuple):
    """What one copy takes: it keeps `queues` busy for `seconds`, and arrives `latency` after that.

    However empty the queues are, it stays in them for `least` seconds.
    """

    queues: tuple[str, ...]
    seconds: float
    latency: float
    least: float = 0.0

    @property
    def bound(self) -> str:
        """The resource that limits a copy that is large enough."""
        if self.queues[0] in (FROM_HBM, TO_HBM):
            return "HBM"
        return "load/store" if self.queues[0] == WITHIN else "interconnect"


class DmaEngines:
    """The DMA engines of one core, while `cores` of the chip's cores share HBM and the links."""

    def __init__(self, chip: Target, cores: float, links: Links | None) -> None:
        self._constants, self._cores = chip.constants, cores
        self._links = links or direct_links(chip)
        self._hbm_rate = chip.hbm_bytes_per_second * chip.hbm_rating * chip.constants.dma_efficiency / cores
        self.single_rate = chip.constants.dma_bytes_per_cycle * chip.clock_hz

    def hbm_seconds(self, size: _Number, pieces: _Number) -> _Number:
        """Returns how long HBM takes for `size` bytes in `pieces` separate ranges."""
        return (size + pieces * self._constants.piece_bytes) / self._hbm_rate

    def time(self, copy: DmaSize, amount: float, ends: Ends | None = None) -> CopyTime:
        """Returns the time of `amount` times a DMA or a signal. A remote one goes between the devices `ends`."""
        constants, size = self._constants, amount * copy.padded_bytes
        if copy.remote:
            path = self._links(ends)
            seconds = size * path.seconds_per_byte * self._cores / constants.link_efficiency
            return CopyTime(path.links, seconds, path.seconds + constants.remote_seconds)
        if not copy.hbm_ends:
            return CopyTime((WITHIN,), size / self.single_rate, constants.local_dma_seconds if size else 0.0)
        seconds = self.hbm_seconds(size * copy.hbm_ends, amount * copy.pieces)
        return CopyTime((TO_HBM if copy.to_hbm else FROM_HBM,), seconds, constants.dma_seconds, size / self.single_rate)


@dataclasses.dataclass(slots=True)
class Flight:
    """A copy that has started. It leaves its queue at `end`, and until that is known has `left` seconds to go."""

    copy: CopyTime
    left: float
    earliest_end: float
    end: float = math.inf


class DmaQueues:
    """The copies in flight. The core that starts and awaits them must call in order of time."""

    def __init__(self) -> None:
        self._fetches, self._writes = collections.deque[Flight](), collections.deque[Flight]()
        self._served_until = 0.0
        self._free_at = collections.defaultdict[str, float](float)

    def start(self, copy: CopyTime, now: float) -> Flight:
        """Puts a copy in its queue."""
        flight = Flight(copy, copy.seconds, now + copy.least)
        if copy.bound == "HBM":
            while (self._fetches or self._writes) and now - self._served_until > _NEGLIGIBLE_SECONDS:
                self._serve(now - self._served_until)
            self._served_until = max(self._served_until, now)
            (self._fetches if copy.queues[0] == FROM_HBM else self._writes).append(flight)
        else:
            flight.end = max(now, *(self._free_at[queue] for queue in copy.queues)) + copy.seconds
            self._free_at.update(dict.fromkeys(copy.queues, flight.end))
        return flight

    def arrival(self, flight: Flight) -> float:
        """Returns when a copy arrives, if the core starts no other while it waits for this one."""
        while flight.end == math.inf:
            self._serve(math.inf)
        return flight.end + flight.copy.latency

    def _serve(self, longest: float) -> None:
        """Lets HBM work on the oldest copy in each direction, until one ends or `longest` seconds have passed."""
        busy = [queue for queue in (self._fetches, self._writes) if queue]
        work = min(busy[0][0].left, busy[-1][0].left, longest / len(busy))
        self._served_until += work * len(busy)
        for queue in busy:
            queue[0].left -= work
            if queue[0].left < _NEGLIGIBLE_SECONDS:
                flight = queue.popleft()
                flight.end = max(self._served_until, flight.earliest_end)
