"""Computes the size of the DMAs and signals that a kernel starts itself."""

import dataclasses
import math
from collections.abc import Sequence

from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.refs import address, buffer_of, dma_ends, extents
from smalti.mosaic.types import padded_bytes
from smalti.targets import Target

SIGNAL = "tpu.sem_signal"
SIGNAL_WAIT = "tpu.sem_wait"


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
    arrays = (None if address(memref, ()) is None else buffer_of(memref).type.shape for memref in far)
    pieces = sum(pieces_of(extents(memref), array, chip) for memref, array in zip(far, arrays, strict=True))
    return DmaSize(size, padded, len(far), dma.operand("device") is not None, pieces, dma_ends(dma)[1].type.in_hbm)


def signals_in(graph: Graph) -> dict[Op, DmaSize]:
    """Returns the signals and the waits for them, as copies of no bytes, if any signal goes to another device."""
    signals = {op: op.operand("device") is not None for op in graph.ops if op.name == SIGNAL}
    if not any(signals.values()):
        return {}
    signals |= {op: False for op in graph.ops if op.name == SIGNAL_WAIT}
    return {op: DmaSize(1, 0, 0, is_remote) for op, is_remote in signals.items()}


def pieces_of(block: Sequence[int], array: Sequence[int] | None, chip: Target) -> float:
    """Returns how many separate ranges of HBM a block touches. An array is stored tile by tile, and a tile row by row.

    So 16 whole rows of an f32[64, 512] are one range, 16 rows of its first 128 columns are two, and one whole row is
    four. With a dynamic size, which is negative, it returns the ranges that each unit of that size adds.
    """
    if not array or len(array) < 2 or len(block) != len(array):
        return min(block, default=0) >= 0

    def in_tiles(shape: Sequence[int]) -> list[float]:
        *major, rows, columns = shape
        tile_rows = math.ceil(rows / chip.sublanes) if rows >= 0 else -1 / chip.sublanes
        tile_columns = math.ceil(columns / chip.lanes) if columns >= 0 else -1
        return [
            *(max(size, -1) for size in major),
            tile_rows,
            tile_columns,
            min(rows, chip.sublanes) if rows >= 0 else chip.sublanes,
        ]

    part, whole = in_tiles(block), in_tiles(array)
    cut = max((axis for axis, size in enumerate(part) if size < whole[axis]), default=0)
    return 0 if part[cut] < 0 else abs(math.prod(part[:cut]))
