"""Defines matmuls and convolutions."""

import functools
import itertools
import math
import string
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from smalti.executor.arrays import DEPTH, Array, Arrays
from smalti.executor.program import DecodedOp, Numerics, bit_width, is_float
from smalti.executor.semantics.arithmetic import narrow, widen
from smalti.executor.tables import MEANINGS
from smalti.mosaic import Trait, ops_with

MATMULS = ops_with(Trait.MATMUL)
_EXACT_IN_F32 = 1 << 24


def _matmul(xp: Arrays, a: Array, b: Array, dtype: np.dtype) -> Array:
    """Multiplies stacks of matrices in full precision. Small integers use the float routines, where those are exact."""
    if is_float(dtype):
        return xp.contract_floats(a, b, np.promote_types(widen(xp, np.zeros((), dtype)).dtype, np.float32))
    exact = a.shape[-1] << bit_width(a.dtype) + bit_width(b.dtype) - 2 <= _EXACT_IN_F32
    return xp.contract(a, b, np.dtype(np.float32) if exact else dtype).astype(dtype)


def _passes(xp: Arrays, op: DecodedOp, a: Array, b: Array) -> list[tuple[Array, Array]]:
    """Returns the pairs of operands whose matmuls a chip adds up. Its matrix unit (MXU) takes bf16 and narrower
    types.
    """
    precision = op.get("precision", "bf16")
    if op.exact or precision in ("fp32", "bf16x9") or not any(is_float(x.dtype) for x in (a, b, op.type)):
        return [(a, b)]
    high_a, high_b = _to_bf16(xp, a), _to_bf16(xp, b)
    if precision != "bf16x3":
        return [(high_a, high_b)]
    low_a, low_b = (_to_bf16(xp, widen(xp, x) - widen(xp, high)) for x, high in ((a, high_a), (b, high_b)))
    return [(high_a, high_b), (high_a, low_b), (low_a, high_b)]


def _to_bf16(xp: Arrays, x: Array) -> Array:
    return x if bit_width(x.dtype) <= 8 or x.dtype == ml_dtypes.bfloat16 else xp.rounded_to_bf16(xp.cast(x, np.float32))


def sums_in_f32(op: DecodedOp) -> bool:
    """Returns whether the chip does this integer matmul in floats, and it is deep enough for a sum to be rounded."""
    left, right, total = op.operand_types
    if op.quirks.f32_sum_depth is None or any(is_float(type.dtype) for type in (left, right, total)):
        return False
    depth = math.prod(left.shape[axis] for axis in matmul_dimensions(op)[0])
    return max(left.bits, right.bits) <= 8 and depth << left.bits + right.bits - 2 > _EXACT_IN_F32


def _summed_in_f32(xp: Arrays, op: DecodedOp, a: Array, b: Array) -> Array:
    """Multiplies integers as such a chip does. Each tile's sum is exact, and the total is rounded after each."""
    step, total = DEPTH if op.numerics is Numerics.CHIP_IN_ORDER else op.quirks.f32_sum_depth or DEPTH, np.float32(0)
    for start in range(0, a.shape[-1], step):
        tile = xp.contract(a[..., start : start + step], b[..., start : start + step, :], np.dtype(np.float32))
        total = xp.unfused(total + tile)
    return xp.where(total >= 2.0**31, np.int32(2**31 - 1), xp.maximum(total, np.float32(-(2**31))).astype(np.int32))


def matmul_dimensions(op: DecodedOp) -> tuple[list[int], ...]:
    """Returns the axes as `#tpu.dot_dimension_numbers` lists them: contracted, free, the result's order, and batch."""
    if "dimension_numbers" in op.attributes:
        return op["dimension_numbers"]
    left, right = int(not op.get("transpose_lhs")), int(bool(op.get("transpose_rhs")))
    return [left], [right], [1 - left], [1 - right], [0, 1 - left, 1, 1 - right], [], []


def _matrices(x: Array, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Array:
    """Transposes and reshapes an operand to a matrix, or to a stack of them."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in (batch, rows, columns)]
    return x.transpose([*batch, *rows, *columns]).reshape(sizes if batch else sizes[1:])


@MEANINGS.register("tpu.matmul")
def matmul(xp: Arrays, op: DecodedOp, a: Array, b: Array, accumulator: Array) -> Array:
    a_summed, b_summed, a_free, b_free, order, a_batch, b_batch = matmul_dimensions(op)
    left, right = _matrices(a, a_batch, a_free, a_summed), _matrices(b, b_batch, b_summed, b_free)
    by_a_row = right.shape[-1] == 1 and (a_summed, b_summed) == ([a.ndim - 1], [b.ndim - 1])
    # Mosaic multiplies by one row of f32 on the vector unit.
    passes = [(left, right)] if by_a_row and a.dtype == b.dtype == np.float32 else _passes(xp, op, left, right)
    axes = [(0, axis) for axis in a_batch + a_free] + [(1, axis) for axis in b_free]
    as_left = {(1, theirs): (0, own) for own, theirs in zip(a_batch, b_batch, strict=True)}
    wanted = [axes.index(as_left.get(pair, pair)) for pair in zip(order[::2], order[1::2], strict=True)]
    start = widen(xp, accumulator).transpose(np.argsort(wanted).tolist())
    total = start.reshape(*left.shape[:-1], right.shape[-1])
    for pair in passes:
        if op.numerics is Numerics.CHIP_IN_ORDER and total.dtype == np.float32:
            total = xp.contract_in_order(total, *pair)
        elif sums_in_f32(op):
            total = total + _summed_in_f32(xp, op, *pair)
        else:
            total = total + _matmul(xp, *pair, op.type.dtype)
    return narrow(xp, total.reshape(start.shape).transpose(wanted), op.type.dtype)


def plain_matmul(xp: Arrays, a: Array, b: Array, dimension_numbers: Sequence[Sequence[Sequence[int]]]) -> Array:
    """Computes a `dot_general` of floats, with its terms added in the same order as those of `tpu.matmul`."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    left, right = _matrices(a, a_batch, a_free, a_summed), _matrices(b, b_batch, b_summed, b_free)
    total = xp.contract_in_order(xp.zeros((*left.shape[:-1], right.shape[-1]), np.float32), left, right)
    return total.reshape([*(a.shape[axis] for axis in (*a_batch, *a_free)), *(b.shape[axis] for axis in b_free)])


@MEANINGS.register("tpu.conv")
def convolution(xp: Arrays, op: DecodedOp, x: Array, kernel: Array, accumulator: Array) -> Array:
    sums = (_convolve(xp, op, *pair) for pair in _passes(xp, op, x, kernel))
    return narrow(xp, functools.reduce(xp.add, sums, widen(xp, accumulator)), op.type.dtype)


def _convolve(xp: Arrays, op: DecodedOp, x: Array, kernel: Array) -> Array:
    batch, feature, spatial, k_in, k_out, k_spatial, out_batch, out_feature, out_spatial = op["dimension_numbers"]
    x, kernel = widen(xp, x).transpose(batch, feature, *spatial), widen(xp, kernel).transpose(k_in, k_out, *k_spatial)
    ones, groups = (1,) * len(spatial), op.get("feature_group_count", 1) * op.get("batch_group_count", 1)
    padding, sizes = op.get("padding") or (0, 0) * len(spatial), [op.type.shape[axis] for axis in out_spatial]
    if op.get("batch_group_count", 1) > 1:
        x = x.reshape(groups, -1, *x.shape[1:])
    else:
        x = xp.moveaxis(x.reshape(x.shape[0], groups, -1, *x.shape[2:]), 1, 0)
    kernel = kernel.reshape(kernel.shape[0], groups, -1, *kernel.shape[2:])
    letters, total = string.ascii_uppercase[: len(spatial)], 0
    for tap in itertools.product(*map(range, kernel.shape[3:])):
        seen = x
        for d, size in enumerate(sizes):
            step = kernel.shape[3 + d] - 1 - tap[d] if any(op.get("window_reversal", ())[d : d + 1]) else tap[d]
            place = np.arange(size) * (op.get("window_strides") or ones)[d] - padding[2 * d]
            source, gap = divmod(
                place + step * (op.get("rhs_dilation") or ones)[d], (op.get("lhs_dilation") or ones)[d]
            )
            real = (gap == 0) & (source >= 0) & (source < x.shape[3 + d])
            seen = xp.where(real.reshape(-1, *ones[d + 1 :]), xp.take(seen, source * real, 3 + d), 0)
        total = total + xp.einsum(f"gbi{letters},igo->bgo{letters}", seen, kernel[(..., *tap)])
    return xp.reshape(total, (x.shape[1], -1, *sizes)).transpose(np.argsort([out_batch, out_feature, *out_spatial]))


def matmul_flops(op: DecodedOp) -> int:
    """Returns the flops of a `tpu.matmul` or a `tpu.conv`: two for each term of each sum."""
    left, right, _ = op.operand_types
    if op.name == "tpu.conv":
        return 2 * op.type.size * right.size // right.shape[op["dimension_numbers"][4]]
    return 2 * op.type.size * math.prod(left.shape[axis] for axis in matmul_dimensions(op)[0])
