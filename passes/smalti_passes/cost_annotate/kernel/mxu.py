"""Counts what a matmul asks of the matrix units (MXUs), and of the units that feed them.

An MXU holds a square tile of the right operand, and the rows of the left operand stream through it. The next tile is
pushed in while the rows stream. The unit "matrix" counts passes of one vreg's rows, in bf16, through one tile. The unit
"weights" counts the vregs that are pushed.
"""

import math

from smalti.mosaic.graph import Op
from smalti.mosaic.types import Type, native_vregs
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.counts import MATMULS, PUSH, STREAMS, matmul_sizes

_PASSES = {"fp32": 6, "bf16x3": 3, "bf16x9": 9}


def passes_per_cycle(chip: Target) -> float:
    """Returns the passes that the MXUs of one core make together in a cycle."""
    return chip.bf16_flops_per_second / (chip.cores * chip.clock_hz * 2 * chip.sublanes * chip.mxu_size**2)


def pushes_per_cycle(chip: Target) -> float:
    """Returns the vregs that are pushed in a cycle. An MXU takes 2 sublanes a cycle, or 4 if it is 256 wide."""
    return chip.mxu_count * chip.mxu_size / 64 / chip.sublanes


def uses_matrix_units(op: Op) -> bool:
    return op.name in MATMULS or op.name in STREAMS or op.name == PUSH


def matrix_work(op: Op, chip: Target) -> dict[str, int]:
    """Returns the instructions, by unit, of an op that uses the MXUs."""
    if op.name == PUSH:
        return {"weights": op.operands[0].type.vregs(chip)}
    if op.name in STREAMS:
        return {"matrix": math.ceil(op.operands[0].shape[0] / chip.sublanes / _speedup(op.operands[0].type, chip))}
    batch, m, k, n, transposed_lhs = matmul_sizes(op)
    lhs, rhs = op.operands[0].type, op.operands[1].type
    depth, width = _tiles(k, n, chip)
    repeats = passes_of(op)
    speedup = min(_speedup(lhs, chip), _speedup(rhs, chip))
    partial_sums = (1 if chip.adds_partial_sums else depth) * repeats
    work = {
        "matrix": depth * width * -(-m // chip.sublanes) * repeats / speedup,
        "weights": native_vregs((k, n), rhs.register_bits if speedup > 1 else max(rhs.register_bits, 16), chip)
        * repeats,
        "vector": native_vregs((m, n), 32, chip) * (partial_sums - 1),
        "cross-lane": native_vregs((m, k), lhs.register_bits, chip) if transposed_lhs else 0,
    }
    return {unit: math.ceil(batch * count) for unit, count in work.items()}


def passes_of(matmul: Op) -> int:
    """Returns how many bf16 matmuls it takes to reach a matmul's precision."""
    is_wide = matmul.has("precision") and matmul.operands[0].bits == 32
    return next((count for name, count in _PASSES.items() if is_wide and name in matmul.text("precision")), 1)


def rereads_packed_lhs(op: Op, chip: Target) -> bool:
    """Returns whether a 16-bit left operand is kept in its rearranged form, to stream through more tiles."""
    depth, width = _tiles(*matmul_sizes(op)[2:4], chip)
    return (
        op.operands[0].type.register_bits == 16
        and depth > 2
        and width > (chip.mxu_count if chip.adds_partial_sums else 1)
    )


def sweeps_of(op: Op, chip: Target) -> int:
    """Returns how often the rows of a matmul stream through the MXUs, which hold one tile each."""
    return max(-(-math.prod(_tiles(*matmul_sizes(op)[2:4], chip)) // chip.mxu_count), 1)


def _tiles(k: int, n: int, chip: Target) -> tuple[int, int]:
    return -(-k // chip.mxu_size), -(-n // chip.mxu_size)


def _speedup(kind: Type, chip: Target) -> float:
    """Returns how much faster than bf16 a type multiplies. Types that the chip lacks are widened to bf16."""
    bits, is_integer = kind.register_bits, kind.element.startswith("i")
    if bits > 8:
        return 1
    integers = (bits < 8 and chip.int4_flops_per_second) or chip.int8_flops_per_second
    return max((integers if is_integer else chip.fp8_flops_per_second) / chip.bf16_flops_per_second, 1)


def spans_tiles(op: Op, chip: Target) -> bool:
    """Returns whether a matmul's right operand is larger than one tile."""
    return math.prod(_tiles(*matmul_sizes(op)[2:4], chip)) > 1
