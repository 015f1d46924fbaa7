"""Computes the size of the DMAs and signals that a kernel starts itself."""

import dataclasses
import math
from collections.abc import Sequence

from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.refs import buffer_of, dma_ends
from smalti.mosaic.types import padded_bytes
from smalti.targets import Target

SIGNAL, SIGNAL_WAIT = "tpu.sem_signal", "tpu.sem_wait"


@dataclasses.dataclass(frozen=True)
class DmaSize:
    """The size of one run of a DMA, or of its wait. Each dynamic dimension counts as 1.

    Attributes:
        hbm_ends: How many of its source and its target are in HBM.
        remote: Whether it goes to another device.
        pieces: How many separate ranges of HBM it touches.
        to_hbm: Whether its target is in HBM.
    """

    bytes: float
    padded_bytes: float
    hbm_ends: int
    remote: bool = False
    pieces: float = 0
    to_hbm: bool = False


def near_end(dma: Op) -> Value:
    """Returns the end of a DMA that is not in HBM, if it has one. The other may be much larger than the copy."""
    source, target = dma_ends(dma)
    return target if source.type.in_hbm else source


def size_of_dma(dma: Op, chip: Target) -> DmaSize:
    """Returns the size of a DMA or of a wait."""
    end = near_end(dma).type
    size = math.prod(max(extent, 1) for extent in end.shape) * end.register_bits / 8
    padded = size if min(end.shape, default=0) < 0 else padded_bytes(end.shape, end.register_bits, chip)
    far = [memref for memref in dma_ends(dma) if memref.type.in_hbm]
    pieces = sum(pieces_of(end.shape, buffer_of(memref).type.shape, chip) for memref in far)
    return DmaSize(size, padded, len(far), dma.operand("device") is not None, pieces, dma_ends(dma)[1].type.in_hbm)


def signals_in(graph: Graph) -> dict[Op, DmaSize]:
    """Returns the signals and the waits for them, as copies of no bytes, if any signal goes to another device."""
    signals = {op: op.operand("device") is not None for op in graph.ops if op.name == SIGNAL}
    if not any(signals.values()):
        return {}
    signals |= {op: False for op in graph.ops if op.name == SIGNAL_WAIT}
    return {op: DmaSize(1, 0, 0, is_remote) for op, is_remote in signals.items()}


def pieces_of(block: Sequence[int], array: Sequence[int] | None, chip: Target) -> float:
    """Returns how many ranges of HBM a block touches: one for each row of tiles, unless it is contiguous."""
    if not array or len(block) < 2 or min(block) < 0 or block[-1] >= array[-1]:
        return 1
    return math.prod(block[:-2]) * -(-block[-2] // chip.sublanes)
