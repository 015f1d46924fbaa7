"""The matrix units: what a product asks of them, and of the units that feed them.

A matrix unit holds a square tile of the right operand, and the rows of the left operand stream through it. The next
tile is pushed in while the rows stream. The unit "matrix" counts passes of one vreg's rows, in bf16, through one tile,
and "weights" the vregs that are pushed.
"""

import math

from jaxlib.mlir import ir

from smalti.targets import Target
from smalti_passes.ir_values import element_of
from smalti_passes.kernel_cost.counts import PRODUCTS, PUSH, STREAMS, product_of
from smalti_passes.kernel_cost.shapes import bitwidth, shape_of, vregs, vregs_of

MATRIX_OPS = PRODUCTS | STREAMS | {PUSH}
_PASSES_AT_FULL_PRECISION = 6


def passes_per_cycle(chip: Target) -> float:
    """Of one core's matrix units together."""
    return chip.bf16_flops_per_second / (chip.cores * chip.clock_hz * 2 * chip.sublanes * chip.mxu_size**2)


def pushes_per_cycle(chip: Target) -> float:
    """A narrow unit takes a vreg every four cycles, and a wide one every two."""
    return chip.mxu_count * chip.mxu_size / 512


def adds_partial_sums(chip: Target) -> bool:
    """Whether the matrix units add up the results of successive tiles, or leave that to the vector unit."""
    return chip.generation >= 7


def matrix_work(op: ir.Operation, chip: Target) -> dict[str, int]:
    """Of one of `MATRIX_OPS`."""
    if op.name == PUSH:
        return {"weights": vregs_of(op.operands[0], chip)}
    if op.name in STREAMS:
        return {"matrix": math.ceil(shape_of(op.operands[0])[0] / chip.sublanes / _speedup(op.operands[0].type, chip))}
    batch, m, k, n, transposed_lhs = product_of(op)
    lhs, rhs = op.operands[0].type, op.operands[1].type
    depth, width = _tiles(k, n, chip)
    precise = "precision" in op.attributes and "fp32" in str(op.attributes["precision"]) and bitwidth(lhs) == 32
    repeats = _PASSES_AT_FULL_PRECISION if precise else 1
    speedup = min(_speedup(lhs, chip), _speedup(rhs, chip))
    partial_sums = (1 if adds_partial_sums(chip) else depth) * repeats
    work = {
        "matrix": depth * width * -(-m // chip.sublanes) * repeats / speedup,
        "weights": vregs((k, n), bitwidth(rhs) if speedup > 1 else max(bitwidth(rhs), 16), chip) * repeats,
        "vector": vregs((m, n), 32, chip) * (partial_sums - 1),
        "cross-lane": vregs((m, k), bitwidth(lhs), chip) * transposed_lhs,
    }
    return {unit: math.ceil(batch * count) for unit, count in work.items()}


def rereads_packed_lhs(op: ir.Operation, chip: Target) -> bool:
    """Whether a 16-bit left operand is kept, once rearranged for the matrix units, to stream through further tiles."""
    depth, width = _tiles(*product_of(op)[2:4], chip)
    return bitwidth(op.operands[0].type) == 16 and depth > 2 and width > (1 if chip.generation < 7 else chip.mxu_count)


def _tiles(k: int, n: int, chip: Target) -> tuple[int, int]:
    return -(-k // chip.mxu_size), -(-n // chip.mxu_size)


def _speedup(kind: ir.Type, chip: Target) -> float:
    """Over bf16. Types that the chip cannot multiply are widened to it."""
    bits, is_integer = bitwidth(kind), isinstance(element_of(kind), ir.IntegerType)
    if bits > 8:
        return 1
    integers = (bits < 8 and chip.int4_flops_per_second) or chip.int8_flops_per_second
    return max((integers if is_integer else chip.fp8_flops_per_second) / chip.bf16_flops_per_second, 1)


def spans_tiles(op: ir.Operation, chip: Target) -> bool:
    return math.prod(_tiles(*product_of(op)[2:4], chip)) > 1
