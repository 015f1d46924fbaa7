"""Sizes of vectors and buffers."""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.layout import RELAYOUT, Tiling
from smalti.targets import Target
from smalti_passes.ir_values import element_of, is_vector, memory_space, producer
from smalti_passes.op_groups import SAME_ELEMENTS, TRACED_VIEWS

VIEWS = frozenset({*TRACED_VIEWS, *SAME_ELEMENTS, RELAYOUT, "tpu.shared_memref_slice", "tpu.reinterpret_cast"})
"""Ops whose result is another view of the memory of their first operand."""


def buffer_of(memref: ir.Value) -> ir.Value:
    """The argument or allocation that the memref is a view of."""
    while (op := producer(memref)) is not None and op.name in VIEWS:
        memref = op.operands[0]
    return memref


def shape_of(value: ir.Value) -> tuple[int, ...]:
    kind = value.type
    return tuple(kind.shape) if isinstance(kind, ir.ShapedType) else ()


def bitwidth(kind: ir.Type) -> int:
    """Masks, indices and semaphores take a word each."""
    element = element_of(kind)
    width = element.width if isinstance(element, ir.IntegerType | ir.FloatType) else 32
    return 32 if width == 1 else width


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
