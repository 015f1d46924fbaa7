"""Ops that move, reduce or multiply vectors of any shape."""

import itertools
import math
import string

import numpy as np

from smalti.executor.arrays import Array, Arrays
from smalti.executor.meanings.arithmetic import narrow, widen, widen_unsigned
from smalti.executor.meanings.table import MEANINGS
from smalti.executor.program import Op, bit_width, is_float


@MEANINGS.register("tpu.assume_layout", "tpu.relayout")
def identity(xp: Arrays, op: Op, x: Array) -> Array:
    return x


@MEANINGS.register("vector.broadcast", "vector.splat")
def broadcast(xp: Arrays, op: Op, x: Array) -> Array:
    return xp.broadcast_to(x, op.type.shape)


@MEANINGS.register("vector.shape_cast", "tpu.reshape")
def reshape(xp: Arrays, op: Op, x: Array) -> Array:
    return x.reshape(op.type.shape)


@MEANINGS.register("vector.transpose", "tpu.transpose")
def transpose(xp: Arrays, op: Op, x: Array) -> Array:
    return x.transpose(op["permutation"])


@MEANINGS.register("tpu.concatenate")
def concatenate(xp: Arrays, op: Op, *parts: Array) -> Array:
    return xp.concatenate(parts, op["dimension"])


@MEANINGS.register("tpu.repeat")
def repeat(xp: Arrays, op: Op, x: Array) -> Array:
    return xp.concatenate([x] * op["times"], op["dimension"])


@MEANINGS.register("vector.extract_strided_slice")
def extract_slice(xp: Arrays, op: Op, x: Array) -> Array:
    ranges = zip(op["offsets"], op["sizes"], op["strides"], strict=True)
    return x[tuple(slice(start, start + (size - 1) * step + 1, step) for start, size, step in ranges)]


@MEANINGS.register("vector.insert_strided_slice")
def insert_slice(xp: Arrays, op: Op, part: Array, x: Array) -> Array:
    return xp.pad_with(part[(None,) * (x.ndim - part.ndim)], x, op["offsets"])


def _position(op: Op, dynamic: tuple[Array, ...]) -> tuple[Array, ...]:
    rest = iter(dynamic)
    return tuple(index if index >= 0 else next(rest) for index in op["static_position"])


@MEANINGS.register("vector.extract")
def extract(xp: Arrays, op: Op, x: Array, *dynamic: Array) -> Array:
    return xp.asarray(x)[_position(op, dynamic)].reshape(op.type.shape)


@MEANINGS.register("vector.insert")
def insert(xp: Arrays, op: Op, part: Array, x: Array, *dynamic: Array) -> Array:
    return xp.put_at(xp.own(x), _position(op, dynamic), part)


@MEANINGS.register("vector.from_elements")
def from_elements(xp: Arrays, op: Op, *elements: Array) -> Array:
    return xp.stack(elements).reshape(op.type.shape)


@MEANINGS.register("tpu.bitcast", "vector.bitcast", "arith.bitcast")
def bitcast(xp: Arrays, op: Op, x: Array) -> Array:
    """Mosaic packs neighbouring rows into a word, and MLIR neighbouring columns."""
    axis = -2 if op.name == "tpu.bitcast" and x.ndim > 1 else -1
    return xp.from_bits(xp.repack(xp.to_bits(x), bit_width(x.dtype), op.type.bits, axis), op.type.dtype)


@MEANINGS.register("tpu.iota")
def iota(xp: Arrays, op: Op) -> Array:
    shape, count = op.type.shape, np.int32(0)
    for axis in op["dimensions"]:
        count = count * shape[axis] + xp.iota(shape, axis)
    return xp.broadcast_to(narrow(xp, count, op.type.dtype), shape)


@MEANINGS.register("tpu.dynamic_rotate", "tpu.rotate")
def rotate(xp: Arrays, op: Op, x: Array, amount: Array = None) -> Array:
    """Towards higher indices, as `numpy.roll`."""
    axis, amount = op["dimension"], op["amount"] if amount is None else amount
    if not op.get("stride"):
        return xp.roll(x, amount, axis)
    amounts = amount + op["stride"] * xp.iota(x.shape, op["stride_dimension"])
    return xp.take_along_axis(x, xp.broadcast_to((xp.iota(x.shape, axis) - amounts) % x.shape[axis], x.shape), axis)


@MEANINGS.register("tpu.gather")
def gather(xp: Arrays, op: Op, x: Array) -> Array:
    return xp.take(x, np.array(op["indices"], np.int32), op["dimension"])


@MEANINGS.register("tpu.dynamic_gather")
def dynamic_gather(xp: Arrays, op: Op, x: Array, indices: Array) -> Array:
    """An index that is out of range gives poison."""
    axes, last = op["dimensions"], tuple(range(-len(op["dimensions"]), 0))
    source, index = xp.moveaxis(xp.to_bits(x), axes, last), xp.moveaxis(widen_unsigned(xp, indices), axes, last)
    flat = source.reshape(*source.shape[: last[0]], -1)
    inside = index < flat.shape[-1]
    chosen = xp.take_along_axis(flat, xp.where(inside, index, 0).reshape(*index.shape[: last[0]], -1), -1)
    result = xp.where(inside, chosen.reshape(index.shape), xp.poison_bits(index.shape, op.type.bits))
    return xp.from_bits(xp.moveaxis(result, last, axes), op.type.dtype)


_REDUCTIONS = {
    **dict.fromkeys(("add", "sum"), "sum"),
    **dict.fromkeys(("max", "maxf", "maximumf", "maxsi", "maxui"), "max"),
    **dict.fromkeys(("min", "minf", "minimumf", "minsi", "minui"), "min"),
    **{"mul": "prod", "maxnumf": "nanmax", "minnumf": "nanmin", "arg_max": "argmax", "arg_min": "argmin"},
}


def _reduce(xp: Arrays, op: Op, x: Array, axes: int | tuple[int, ...]) -> Array:
    """In 32 bits, keeping the axes."""
    kind = op["kind"]
    if x.dtype.itemsize < 4 or kind.endswith("ui"):
        x = (widen_unsigned if kind.endswith("ui") else widen)(xp, x)
    if kind in ("and", "or", "xor"):
        for axis in np.atleast_1d(axes).tolist():
            x = getattr(xp, f"bitwise_{kind}").reduce(x, axis, keepdims=True)
        return x
    if kind not in _REDUCTIONS:
        raise NotImplementedError(f"a reduction of kind {kind}")
    result = getattr(xp, _REDUCTIONS[kind])(x, axes, keepdims=True)
    return xp.cast(result, np.int32 if kind.startswith("arg") else x.dtype)


@MEANINGS.register("vector.multi_reduction")
def multi_reduction(xp: Arrays, op: Op, x: Array, initial: Array) -> Array:
    reduced = _reduce(xp, op, x, op["reduction_dims"]).reshape(op.type.shape)
    initial = (widen_unsigned if op["kind"].endswith("ui") else widen)(xp, initial)
    if op["kind"] in ("add", "maximumf", "maxsi", "minimumf", "minsi"):  # The usual ones, without stacking.
        combine = {"add": xp.add, "max": xp.maximum, "min": xp.minimum}[op["kind"][:3]]
        return narrow(xp, combine(initial, reduced), op.type.dtype)
    return narrow(xp, _reduce(xp, op, xp.stack([initial, reduced]), 0)[0], op.type.dtype)


@MEANINGS.register("tpu.reduce", "tpu.reduce_index")
def reduce(xp: Arrays, op: Op, x: Array) -> Array:
    return narrow(xp, _reduce(xp, op, x, op.get("axis", op.get("dimensions"))), op.type.dtype).reshape(op.type.shape)


@MEANINGS.register("tpu.all_reduce")
def all_reduce(xp: Arrays, op: Op, x: Array) -> Array:
    return xp.broadcast_to(narrow(xp, _reduce(xp, op, x, op["dim"]), op.type.dtype), op.type.shape)


def _product(xp: Arrays, a: Array, b: Array, dtype: np.dtype) -> Array:
    """Of stacks of matrices, in full precision. Small integers use the float routines, where those are exact."""
    if is_float(dtype):
        return xp.contract(a, b, np.promote_types(widen(xp, np.zeros((), dtype)).dtype, np.float32))
    exact = a.shape[-1] << bit_width(a.dtype) + bit_width(b.dtype) - 2 <= 1 << 24
    return xp.contract(a, b, np.dtype(np.float32) if exact else dtype).astype(dtype)


def matmul_dimensions(op: Op) -> tuple[list[int], ...]:
    """As `#tpu.dot_dimension_numbers` lists them: contracted, free, the result's order, and batch."""
    if "dimension_numbers" in op.attributes:
        return op["dimension_numbers"]
    left, right = int(not op.get("transpose_lhs")), int(bool(op.get("transpose_rhs")))
    return [left], [right], [1 - left], [1 - right], [0, 1 - left, 1, 1 - right], [], []


@MEANINGS.register("tpu.matmul")
def matmul(xp: Arrays, op: Op, a: Array, b: Array, accumulator: Array) -> Array:
    a_summed, b_summed, a_free, b_free, order, a_batch, b_batch = matmul_dimensions(op)

    def matrices(x: Array, *groups: list[int]) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes if a_batch else sizes[1:])

    product = _product(
        xp, matrices(a, a_batch, a_free, a_summed), matrices(b, b_batch, b_summed, b_free), op.type.dtype
    )
    axes = [(0, axis) for axis in a_batch + a_free] + [(1, axis) for axis in b_free]
    product = product.reshape([(a, b)[side].shape[axis] for side, axis in axes])
    as_left = {(1, right): (0, left) for left, right in zip(a_batch, b_batch, strict=True)}
    wanted = [axes.index(as_left.get(pair, pair)) for pair in zip(order[::2], order[1::2], strict=True)]
    return narrow(xp, widen(xp, accumulator) + product.transpose(wanted), op.type.dtype)


@MEANINGS.register("tpu.conv")
def convolution(xp: Arrays, op: Op, x: Array, kernel: Array, accumulator: Array) -> Array:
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
    merged = xp.reshape(total, (x.shape[1], -1, *sizes)).transpose(np.argsort([out_batch, out_feature, *out_spatial]))
    return narrow(xp, widen(xp, accumulator) + merged, op.type.dtype)


def matmul_flops(op: Op) -> int:
    """Two for each term of each sum in a `tpu.matmul` or a `tpu.conv`."""
    left, right, _ = op.operand_types
    if op.name == "tpu.conv":
        return 2 * op.type.size * right.size // right.shape[op["dimension_numbers"][4]]
    return 2 * op.type.size * math.prod(left.shape[axis] for axis in matmul_dimensions(op)[0])
