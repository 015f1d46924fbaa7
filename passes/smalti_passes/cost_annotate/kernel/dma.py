"""The copies that a kernel starts itself."""

import dataclasses
import math
from collections.abc import Hashable, Iterable

from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import dma_ends
from smalti.mosaic.types import padded_bytes
from smalti.targets import Target

_LOADS, _ALLOCATIONS = ops_with(Trait.LOAD), ops_with(Trait.ALLOCATION)


@dataclasses.dataclass(frozen=True)
class Copy:
    """One run of a `tpu.enqueue_dma`. Each dynamic dimension counts as 1 in the sizes.

    Attributes:
        hbm_ends: How many of its ends are in HBM.
        blocking: Whether the kernel waits for it before it computes anything.
    """

    bytes: float
    padded_bytes: float
    hbm_ends: int
    remote: bool
    blocking: bool


def near_end(dma: Op) -> Value:
    """The end of a DMA that is not in HBM, if it has one: the other may be far larger than what is copied."""
    source, target = dma_ends(dma)
    return target if source.type.in_hbm else source


def copy_of(dma: Op, following: Iterable[Op], chip: Target) -> Copy:
    """`following` are the later ops of its block."""
    end = near_end(dma).type
    size = math.prod(max(extent, 1) for extent in end.shape) * end.register_bits / 8
    padded = size if min(end.shape, default=0) < 0 else padded_bytes(end.shape, end.register_bits, chip)
    ends = sum(memref.type.in_hbm for memref in dma_ends(dma))
    return Copy(size, padded, ends, dma.operand("device") is not None, _is_awaited_at_once(dma, following))


def _is_awaited_at_once(dma: Op, following: Iterable[Op]) -> bool:
    semaphores = {_expression(value) for value in dma.operands if value.type.is_semaphore}
    for op in following:
        if op.name.startswith("tpu.wait_dma") and _expression(op.operands[0]) in semaphores:
            return True
        if op.regions or any(value.shape is not None for value in op.results):
            break
    return False


def _expression(value: Value, depth: int = 6) -> Hashable:
    """Equal for two values that are computed in the same way."""
    op = value.producer
    if op is None or not depth or op.regions or op.name in _LOADS or op.name in _ALLOCATIONS:
        return value
    return op.name, value.constant, *(_expression(operand, depth - 1) for operand in op.operands)
