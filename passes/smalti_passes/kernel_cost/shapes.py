"""Sizes of vectors and buffers."""

import math
import re
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.layout import Tiling
from smalti.targets import Target

# Ops whose result is another view of the memory of their first operand.
VIEWS = frozenset(
    f"tpu.{name}"
    for name in (
        *("memref_slice", "memref_squeeze", "memref_reshape", "memref_bitcast", "memref_pad", "shared_memref_slice"),
        *("erase_memref_layout", "reinterpret_cast", "assume_layout", "annotate"),
    )
) | {"memref.cast"}


def producer(value: ir.Value) -> ir.Operation | None:
    """The op that makes the value; None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def buffer_of(memref: ir.Value) -> ir.Value:
    """The argument or allocation that the memref is a view of."""
    while (op := producer(memref)) is not None and op.name in VIEWS:
        memref = op.operands[0]
    return memref


def is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def shape_of(value: ir.Value) -> tuple[int, ...]:
    kind = value.type
    return tuple(kind.shape) if isinstance(kind, ir.ShapedType) else ()


def element_type(kind: ir.Type) -> ir.Type:
    return kind.element_type if isinstance(kind, ir.ShapedType) else kind


def bitwidth(kind: ir.Type) -> int:
    """Masks, indices and semaphores take a word each."""
    element = element_type(kind)
    width = element.width if isinstance(element, ir.IntegerType | ir.FloatType) else 32
    return 32 if width == 1 else width


def memory_space(kind: ir.Type) -> str:
    """Such as "vmem", "smem", "hbm" or "any". A kernel's memref that names none is in VMEM."""
    found = re.search(r"memory_space<(\w+)", str(kind))
    return found[1] if found else "vmem"


def in_hbm(kind: ir.Type) -> bool:
    return memory_space(kind) in ("hbm", "any", "host")


def vregs(shape: Sequence[int], bits: int, chip: Target) -> int:
    """How many registers an array takes in the native layout."""
    packing = max(32 // bits, 1)
    if tuple(shape) == (chip.sublanes, chip.lanes, packing):
        return 1
    *major, rows, columns = (1, 1, *shape)
    return math.prod(major) * -(-rows // (chip.sublanes * packing)) * -(-columns // chip.lanes)


def vregs_of(value: ir.Value, chip: Target) -> int:
    return vregs(shape_of(value), bitwidth(value.type), chip) if is_vector(value) else 0


def padded_bytes(shape: Sequence[int], bits: int, chip: Target, tiling: Tiling | None = None) -> int:
    """The size of a buffer made of whole tiles. Without a tiling, in the one that XLA would choose."""
    tiling = tiling or Tiling.of_operand(shape, min(bits, 32), chip.sublanes, chip.lanes)
    return math.prod(tiling.tile_counts(shape)) * math.prod(tiling.tile) * bits // 8


def buffer_bytes(kind: ir.MemRefType, chip: Target) -> int:
    """The padded size of a memref, counting each dynamic dimension as 1."""
    return padded_bytes([max(size, 1) for size in kind.shape], bitwidth(kind), chip, Tiling.parse(str(kind)))
