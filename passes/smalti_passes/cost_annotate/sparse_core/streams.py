"""Times a subcore's DMAs, and its waits for them.

A subcore's DMAs take their turns in one queue for each direction, and each then has a latency. All subcores are taken
to copy at the same time, so each gets its share of HBM's rate.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from smalti.mosaic import Trait, ops_with
from smalti.mosaic.cores import CoreKind
from smalti.mosaic.graph import Op
from smalti.mosaic.refs import dma_ends
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.dma import DmaSize, near_end
from smalti_passes.cost_annotate.kernel.tracing import Compute, DmaStart, Event
from smalti_passes.cost_annotate.sparse_core.rewriting import own_end

_INDEXED = ops_with(Trait.INDEXED)


@dataclasses.dataclass(frozen=True)
class SubcoreCopy:
    """One run of a DMA, or of its wait. Each dynamic dimension counts as 1.

    Attributes:
        size: In it, `padded_bytes` are whole granules, and `pieces` counts the ranges that an indirect DMA reaches.
        is_outgoing: Whether it goes to HBM.
    """

    size: DmaSize
    is_outgoing: bool


def copy_of(dma: Op, chip: Target, is_tiled: bool) -> SubcoreCopy:
    """Returns the size of a DMA or of a wait. With `is_tiled`, a row of an array has a piece in each of its tiles."""
    assert chip.sparse_core
    ends, is_indirect = dma_ends(dma), dma.name in _INDEXED
    near = (own_end(dma) if is_indirect else near_end(dma)).type
    shape, granule = [max(size, 1) for size in near.shape], chip.sparse_core.dma_granule_bytes
    size, pieces = math.prod(shape) * near.register_bits / 8, 0
    if is_indirect:
        pieces = math.prod(shape[:-1]) * -(-shape[-1] // chip.lanes) if is_tiled and shape[1:] else shape[0]
    padded = size if min(near.shape, default=0) < 0 and not pieces else _rounded(size, max(pieces, 1), granule)
    hbm_ends = sum(end.type.in_hbm for end in ends)
    return SubcoreCopy(DmaSize(size, padded, hbm_ends, dma.operand("device") is not None, pieces), ends[1].type.in_hbm)


def _rounded(size: float, pieces: int, granule: int) -> float:
    return pieces * granule * math.ceil(size / pieces / granule)


@dataclasses.dataclass(frozen=True)
class Streams:
    """The DMA queues of one core, when `cores` of its kind copy at once."""

    chip: Target
    kind: CoreKind
    cores: int

    @property
    def hbm_rate(self) -> float:
        """The bytes that all cores together move in a second."""
        return self.chip.hbm_bytes_per_second * self.chip.constants.sparse_hbm_share

    def seconds(self, copy: SubcoreCopy) -> float:
        """Returns how long a copy occupies its queue."""
        chip, size = self.chip, copy.size
        assert chip.sparse_core
        if size.remote:
            return size.bytes * self.cores / chip.ici_bytes_per_second
        port = chip.sparse_core.dma_granule_bytes * chip.clock_hz  # A granule in each cycle, for each subcore's VMEM.
        own = size.padded_bytes / (port * (1 if self.kind is CoreKind.VECTOR else chip.sparse_core.subcores))
        by_pieces = size.pieces * chip.constants.sparse_piece_seconds * size.hbm_ends
        return max(own, by_pieces, self.hbm_seconds(copy) * self.cores)

    def hbm_seconds(self, copy: SubcoreCopy) -> float:
        """Returns how long a copy keeps HBM busy."""
        return copy.size.padded_bytes * copy.size.hbm_ends / self.hbm_rate

    def mean_stalls(
        self, events: Sequence[Event], copies: Mapping[Op, SubcoreCopy], seconds: Sequence[float]
    ) -> dict[Op, float]:
        """Replays a trace, in which each core starts afresh. `seconds` has the time of each straight-line region."""
        now, free, arrivals = 0.0, [0.0, 0.0], dict[int, float]()
        stalls = collections.defaultdict[Op, list[float]](list)
        for number, event in enumerate(events):
            if isinstance(event, Compute) and not event.runs:
                now, free = 0.0, [0.0, 0.0]
            elif isinstance(event, Compute):
                now += sum(seconds[at] * count for at, count in event.runs.items())
            elif isinstance(event, DmaStart):
                copy = copies[event.op]
                end = free[copy.is_outgoing] = max(now, free[copy.is_outgoing]) + event.amount * self.seconds(copy)
                hop = self.chip.ici_hop_seconds if copy.size.remote else 0
                arrivals[number] = end + self.chip.constants.sparse_dma_seconds + hop
            else:
                stalls[event.op].append(max([now, *(arrivals[need] for need in event.needs)]) - now)
                now += stalls[event.op][-1]
        return {op: float(np.mean(seen)) for op, seen in stalls.items()}
