"""Tells which ops use memory, and which part of it each one names."""

import math
from collections.abc import Sequence

from smalti.executor.arrays import Array
from smalti.executor.program import DecodedOp
from smalti.executor.refs import MemoryRegion, RefView
from smalti.mosaic import OPS, Trait, ops_with

ALLOCATIONS = ops_with(Trait.ALLOCATION)
LOADS = ops_with(Trait.LOAD, without=(Trait.BY_SUBLANES, Trait.INDEXED))
STORES = ops_with(Trait.STORE, without=(Trait.BY_SUBLANES, Trait.INDEXED))
INDEXED = ops_with(Trait.INDEXED)
INDEXED_LOADS = ops_with(Trait.LOAD, Trait.INDEXED)
DMA_STARTS = ops_with(Trait.DMA_START)
VREG_LOADS = ops_with(Trait.LOAD, Trait.BY_SUBLANES)
VREG_STORES = ops_with(Trait.STORE, Trait.BY_SUBLANES)
VREG_ACCESSES = ops_with(Trait.BY_SUBLANES)
ALL_LOADS = ops_with(Trait.LOAD)
ALL_STORES = ops_with(Trait.STORE)
SIGNALS = ops_with(Trait.SIGNAL)
"""The ops that add to a semaphore, which can be on another core or device."""
SEMAPHORE_OPS = ops_with(Trait.SEMAPHORE)


def accessed(op: DecodedOp, ref: RefView, operands: Sequence[Array]) -> RefView:
    """Returns the part of `ref` that a load or a store names. `operands` are those that follow the ref."""
    shape = (op.types or op.operand_types)[0].shape
    return ref.part(operands[: len(ref.axes)], shape, op.get("strides", ()), op.lane_multiple)


def named(op: DecodedOp, operands: Sequence[Array], *names: str) -> list[Array]:
    """Returns the operands that have these names in the op's record, with None for each that is left out."""
    found, start = dict[str, Array](), 0
    for name, count in zip(OPS[op.name].groups, op.get("operandSegmentSizes") or [1] * len(operands), strict=False):
        if count:
            found[name] = operands[start]
        start += count
    return [found.get(name) for name in names]


def is_remote(op: DecodedOp) -> bool:
    """Returns whether the op is a DMA or a signal that names a device or a core."""
    return op.name in SIGNALS and named(op, op.operands, "device", "core") != [None, None]


def dma_increment(ref: MemoryRegion, semaphore: RefView) -> Array:
    """Returns what a DMA of `ref` adds to a semaphore: its bytes for a DMA semaphore, and 1 for any other."""
    if not semaphore.buffer.type.counts_bytes:
        return 1
    bits = math.prod(size for size in ref.shape if type(size) is int) * ref.bits
    dynamic = [size for size in ref.shape if type(size) is not int]
    return math.prod(dynamic, start=bits) // 8 if bits % 8 else math.prod(dynamic, start=bits // 8)
