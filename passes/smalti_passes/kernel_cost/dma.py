"""The copies that a kernel starts itself."""

import dataclasses
import math
from collections.abc import Hashable

from jaxlib.mlir import ir

from smalti.targets import Target
from smalti_passes.ir_values import is_vector, producer
from smalti_passes.kernel_cost.kernel import dma_ends
from smalti_passes.kernel_cost.shapes import bitwidth, in_hbm, padded_bytes, shape_of
from smalti_passes.kernel_cost.steering import near_end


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


def copy_of(dma: ir.Operation, following: list[ir.Operation], chip: Target) -> Copy:
    """`following` are the later ops of its block."""
    end = near_end(dma)
    shape, bits = shape_of(end), bitwidth(end.type)
    size = math.prod(max(extent, 1) for extent in shape) * bits / 8
    padded = size if min(shape, default=0) < 0 else padded_bytes(shape, bits, chip)
    ends = sum(in_hbm(memref.type) for memref in dma_ends(dma))
    return Copy(size, padded, ends, dma.opview.device_id is not None, _is_awaited_at_once(dma, following))


def _is_awaited_at_once(dma: ir.Operation, following: list[ir.Operation]) -> bool:
    semaphores = {_expression(value) for value in dma.operands if "semaphore" in str(value.type)}
    for op in following:
        if op.name.startswith("tpu.wait_dma") and _expression(op.operands[0]) in semaphores:
            return True
        if len(op.regions) or any(map(is_vector, op.results)):
            break
    return False


def _expression(value: ir.Value, depth: int = 6) -> Hashable:
    """Equal for two values that are computed in the same way."""
    op = producer(value)
    if op is None or not depth or len(op.regions) or op.name in ("memref.load", "tpu.sem_alloc", "memref.alloca"):
        return value
    constant = op.attributes["value"] if op.name == "arith.constant" else None
    return op.name, constant, *(_expression(operand, depth - 1) for operand in op.operands)
