"""Rewrites any contraction as a stack of matmuls of matrices, in types that the matrix units (MXU) accept."""

import itertools
import math

from jaxlib.mlir import ir

from smalti.framework.values import (
    attributes_of,
    constant_of,
    element_of,
    is_float,
    like,
    shape_of,
    width_of,
)
from smalti.mosaic.exactness import is_exact
from smalti.mosaic.matmuls import FLOPS, MatmulDims, spelled
from smalti.targets import Target
from smalti_passes.canonicalize_mosaic.legalizing import REWRITES, Legalizer

_EXACT_SUM = 1 << 24
"""Sums of integers are exact in f32 up to here."""


@REWRITES.register("tpu.matmul")
def _matmul(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    dims = MatmulDims.of(op)
    left, right, start = op.operands
    if _is_by_one_row(op, dims) and str(element_of(start)) == "f32":
        return _by_one_row(b, op, dims)
    if not dims.is_plain:
        return _as_matrices(b, op, dims)
    if width_of(start) < 32:
        wide = b.widened(start)
        return b.narrowed(b.again(op, wide.type, left, right, wide), element_of(start))
    if not is_float(start) and (is_float(left) or is_float(right)):
        zero = b.constant(like(start, "f32"), 0)
        return b("addi", start, b.cast("fptosi", b.again(op, zero.type, left, right, zero), "i32"))
    kinds = _float_types(op, b.chip) if is_float(start) else _integer_types(left, right, b.chip)
    if kinds is None:
        return _by_bytes(b, op, dims)
    if kinds == (str(element_of(left)), str(element_of(right))):
        return None
    return b.again(op, start.type, _converted(b, left, kinds[0]), _converted(b, right, kinds[1]), start)


def _is_by_one_row(op: ir.Operation, dims: MatmulDims) -> bool:
    """Returns whether an f32 matmul's right side is one row. Mosaic does that on the vector unit, unrounded."""
    sides = dims.left, dims.right
    if math.prod(dims.right.sizes(dims.right.free)) > 1:
        return False
    are_f32 = all(str(element_of(side)) == "f32" for side in op.operands[:2])
    return are_f32 and all(side.contracted == (len(side.shape) - 1,) for side in sides)


def _by_one_row(b: Legalizer, op: ir.Operation, dims: MatmulDims) -> ir.Value:
    """Builds a matmul by one row as a multiplication and a sum."""
    first, second, order = dims
    left, right, start = op.operands
    left = b.transpose(left, first.batch + first.free + first.contracted)
    right = b.transpose(right, second.batch + second.free + second.contracted)
    if len(shape_of(left)) < 2:
        left = b.reshape(left, [1, *shape_of(left)])
    *sizes, depth = shape_of(left)
    row = b.reshape(right, [*second.sizes(second.batch), *[1] * (len(sizes) - len(second.batch)), depth])
    terms = b("mulf", left, b.broadcast(row, [*sizes, depth]))
    sums = b.reduce("add", terms, b.constant(like(left, "f32", sizes), 0), [len(sizes)])
    sums = b.transpose(b.reshape(sums, [*first.sizes(first.batch + first.free), *second.sizes(second.free)]), order)
    return sums if constant_of(start) == 0 else b("addf", sums, start)


def _float_types(op: ir.Operation, chip: Target) -> tuple[str, str]:
    """Returns the narrowest types for the matrix units that hold the two operands exactly."""
    left, right = (str(element_of(side)) for side in op.operands[:2])
    if "precision" in op.attributes and "fp32" in str(op.attributes["precision"]):
        return "f32", "f32"
    if all(kind.startswith("f") and kind in chip.matmul_types for kind in (left, right)):
        return left, right
    left, right = (
        "bf16" if width_of(side) <= 8 or str(element_of(side)) == "bf16" else "f32" for side in op.operands[:2]
    )
    return "f32" if right == "f32" else left, right


def _integer_types(left: ir.Value, right: ir.Value, chip: Target) -> tuple[str, str] | None:
    """Returns the narrowest integer type for the matrix units that holds both operands, if there is one."""
    kinds = (f"i{bits}" for bits in (4, 8) if bits >= max(width_of(left), width_of(right)))
    return next(((kind, kind) for kind in kinds if kind in chip.matmul_types), None)


def _converted(b: Legalizer, value: ir.Value, kind: str) -> ir.Value:
    if is_float(value):
        return b.cast("extf", value, kind)
    return b.cast("extsi" if kind[0] == "i" else "sitofp", value, kind)


def _as_matrices(b: Legalizer, op: ir.Operation, dims: MatmulDims) -> ir.Value:
    """Transposes and reshapes the operands to [batch..., M, K] and [batch..., K, N], and the result back."""
    first, second, order = dims
    batch = first.sizes(first.batch)

    def stacked(value: ir.Value, *groups: tuple[int, ...]) -> ir.Value:
        sizes = [math.prod(shape_of(value)[axis] for axis in group) for group in groups[1:]]
        return b.reshape(b.transpose(value, [axis for group in groups for axis in group]), [*batch, *sizes])

    places, split = [order.index(at) for at in range(len(order))], len(batch) + len(first.free)
    left = stacked(op.operands[0], first.batch, first.free, first.contracted)
    if dims.transposes_rhs:
        right = stacked(op.operands[1], second.batch, second.free, second.contracted)
    else:
        right = stacked(op.operands[1], second.batch, second.contracted, second.free)
    start = stacked(op.operands[2], *map(tuple, (places[: len(batch)], places[len(batch) : split], places[split:])))
    attributes = {name: value for name, value in attributes_of(op).items() if not name.startswith("transpose")}
    attributes |= {"dimension_numbers": spelled(len(batch), False, dims.transposes_rhs), "transpose_lhs_hint": "false"}
    result = b.op(op.name, start.type, left, right, start, **attributes)
    return b.transpose(b.reshape(result, [*batch, *first.sizes(first.free), *second.sizes(second.free)]), order)


def _by_bytes(b: Legalizer, op: ir.Operation, dims: MatmulDims) -> ir.Value:
    """Builds an integer matmul from matmuls of bytes. A byte is exact in bf16, and a short enough sum in f32.

    The result is exact, except for narrow integers on a chip whose own compiler sums them all in f32.
    """
    left, right, total = op.operands
    depth = shape_of(left)[-1]
    lefts, rights = _bytes(b, left), _bytes(b, right)
    if len(lefts) > 1 or len(rights) > 1:
        step = _EXACT_SUM >> 16
    else:
        step = depth if b.chip.sums_integers_in_f32 and not is_exact(op) else _EXACT_SUM >> 14
    zero = b.constant(like(total, "f32"), 0)
    attributes = {name: value for name, value in attributes_of(op).items() if name != "precision"}
    for (i, x), (j, y), start in itertools.product(enumerate(lefts), enumerate(rights), range(0, depth, step)):
        if i + j < 4:
            stop = min(start + step, depth)
            parts = b.slice(x, -1, start, stop), b.slice(y, -1 if dims.transposes_rhs else -2, start, stop)
            flops = dims.flops // depth * (stop - start) if i + j == 0 else 0  # Only the lowest bytes count.
            attributes[FLOPS] = f"{flops} : i64"
            part = b.cast("fptosi", b.op(op.name, zero.type, *parts, zero, **attributes), "i32")
            total = b("addi", total, b("shli", part, 8 * (i + j)) if i + j else part)
    return total


def _bytes(b: Legalizer, value: ir.Value) -> list[ir.Value]:
    """Returns each byte of the integers as bf16, from the lowest. Only the last has a sign."""
    word, shifts = b.widened(value), range(0, width_of(value), 8)
    parts = [b("shrsi", word, shift) if shift else word for shift in shifts]
    return [b.cast("sitofp", part, "bf16") for part in (*(b("andi", part, 255) for part in parts[:-1]), parts[-1])]
