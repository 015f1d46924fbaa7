"""The matrix units: what a product asks of them, and of the units that feed them.

A matrix unit holds a square tile of the right operand, and the rows of the left operand stream through it. The next
tile is pushed in while the rows stream, so a tile takes the longer of the two. The unit "matrix" counts passes of
one vreg's rows, in bf16, through one tile.
"""

from collections import Counter

from jaxlib.mlir import ir

from smalti.targets import Target
from smalti_passes.kernel_cost.counts import product_of
from smalti_passes.kernel_cost.shapes import bitwidth, element_type, vregs

_PASSES_AT_FULL_PRECISION = 6


def passes_per_cycle(chip: Target) -> float:
    """Of one core's matrix units together."""
    return chip.bf16_flops_per_second / (chip.cores * chip.clock_hz * 2 * chip.sublanes * chip.mxu_size**2)


def matrix_work(op: ir.Operation, chip: Target) -> Counter[str]:
    batch, m, k, n, transposed_lhs, _ = product_of(op)
    lhs, rhs = op.operands[0].type, op.operands[1].type
    depth, width = -(-k // chip.mxu_size), -(-n // chip.mxu_size)
    rows, push = -(-m // chip.sublanes), chip.mxu_size // chip.sublanes // 2
    precise = "precision" in op.attributes and "fp32" in str(op.attributes["precision"]) and bitwidth(lhs) == 32
    repeats = _PASSES_AT_FULL_PRECISION if precise else 1
    passes = depth * width * max(rows, push) * repeats / min(_speedup(lhs, chip), _speedup(rhs, chip))
    work = {
        "matrix": passes,
        "vector": vregs((m, n), 32, chip) * (depth * repeats - 1),
        "cross-lane": vregs((m, k), bitwidth(lhs), chip) * transposed_lhs,
    }
    return Counter({unit: round(batch * count) for unit, count in work.items() if count})


def _speedup(kind: ir.Type, chip: Target) -> float:
    """Over bf16. Types that the chip cannot multiply are widened to it."""
    bits, is_integer = bitwidth(kind), isinstance(element_type(kind), ir.IntegerType)
    if bits > 8:
        return 1
    integers = (bits < 8 and chip.int4_flops_per_second) or chip.int8_flops_per_second
    return max((integers if is_integer else chip.fp8_flops_per_second) / chip.bf16_flops_per_second, 1)
