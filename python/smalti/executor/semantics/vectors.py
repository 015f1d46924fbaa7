"""Defines the ops that move or reduce vectors of any shape."""

import numpy as np

from smalti.executor.arrays import Array, Arrays
from smalti.executor.program import DecodedOp, bit_width
from smalti.executor.semantics.arithmetic import narrow, widen, widen_unsigned
from smalti.executor.semantics.indices import FIRST_SET, KINDS, first_set, index_in_vreg
from smalti.executor.tables import MEANINGS


@MEANINGS.register("tpu.assume_layout", "tpu.relayout")
def identity(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return x


@MEANINGS.register("vector.broadcast", "vector.splat")
def broadcast(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return xp.broadcast_to(x, op.type.shape)


@MEANINGS.register("vector.shape_cast", "tpu.reshape")
def reshape(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return x.reshape(op.type.shape)


@MEANINGS.register("vector.transpose", "tpu.transpose")
def transpose(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return x.transpose(op["permutation"])


@MEANINGS.register("tpu.concatenate")
def concatenate(xp: Arrays, op: DecodedOp, *parts: Array) -> Array:
    return xp.concatenate(parts, op["dimension"])


@MEANINGS.register("tpu.repeat")
def repeat(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return xp.concatenate([x] * op["times"], op["dimension"])


@MEANINGS.register("vector.extract_strided_slice")
def extract_slice(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    ranges = zip(op["offsets"], op["sizes"], op["strides"], strict=True)
    return x[tuple(slice(start, start + (size - 1) * step + 1, step) for start, size, step in ranges)]


@MEANINGS.register("vector.insert_strided_slice")
def insert_slice(xp: Arrays, op: DecodedOp, part: Array, x: Array) -> Array:
    return xp.pad_with(part[(None,) * (x.ndim - part.ndim)], x, op["offsets"])


def _position(op: DecodedOp, dynamic: tuple[Array, ...]) -> tuple[Array, ...]:
    rest = iter(dynamic)
    return tuple(index if index >= 0 else next(rest) for index in op["static_position"])


@MEANINGS.register("vector.extract")
def extract(xp: Arrays, op: DecodedOp, x: Array, *dynamic: Array) -> Array:
    return xp.asarray(x)[_position(op, dynamic)].reshape(op.type.shape)


@MEANINGS.register("vector.insert")
def insert(xp: Arrays, op: DecodedOp, part: Array, x: Array, *dynamic: Array) -> Array:
    return xp.put_at(xp.own(x), _position(op, dynamic), part)


@MEANINGS.register("vector.from_elements")
def from_elements(xp: Arrays, op: DecodedOp, *elements: Array) -> Array:
    return xp.stack(elements).reshape(op.type.shape)


@MEANINGS.register("tpu.bitcast", "vector.bitcast", "arith.bitcast")
def bitcast(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Reinterprets bits. Where the width changes, Mosaic packs neighbouring rows, and MLIR neighbouring columns."""
    axis = -2 if op.name == "tpu.bitcast" and x.ndim > 1 else -1
    return xp.from_bits(xp.repack(xp.to_bits(x), bit_width(x.dtype), op.type.bits, axis), op.type.dtype)


@MEANINGS.register("tpu.iota")
def iota(xp: Arrays, op: DecodedOp) -> Array:
    shape, count = op.type.shape, np.int32(0)
    for axis in op["dimensions"]:
        count = count * shape[axis] + xp.iota(shape, axis)
    return xp.broadcast_to(narrow(xp, count, op.type.dtype), shape)


@MEANINGS.register("tpu.dynamic_rotate", "tpu.rotate")
def rotate(xp: Arrays, op: DecodedOp, x: Array, amount: Array = None) -> Array:
    """Rotates towards higher indices, as `numpy.roll` does."""
    axis, amount = op["dimension"], op["amount"] if amount is None else amount
    if not op.get("stride"):
        return xp.roll(x, amount, axis)
    amounts = amount + op["stride"] * xp.iota(x.shape, op["stride_dimension"])
    return xp.take_along_axis(x, xp.broadcast_to((xp.iota(x.shape, axis) - amounts) % x.shape[axis], x.shape), axis)


@MEANINGS.register("tpu.gather")
def gather(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return xp.take(x, np.array(op["indices"], np.int32), op["dimension"])


@MEANINGS.register("tpu.dynamic_gather")
def dynamic_gather(xp: Arrays, op: DecodedOp, x: Array, indices: Array) -> Array:
    """Gathers by indices that are computed at run time. One that is out of range wraps around."""
    axes, last = op["dimensions"], tuple(range(-len(op["dimensions"]), 0))
    source, index = xp.moveaxis(xp.to_bits(x), axes, last), xp.moveaxis(widen(xp, indices), axes, last)
    flat = source.reshape(*source.shape[: last[0]], -1)
    chosen = xp.take_along_axis(flat, (index % flat.shape[-1]).reshape(*index.shape[: last[0]], -1), -1)
    return xp.from_bits(xp.moveaxis(chosen.reshape(index.shape), last, axes), op.type.dtype)


_REDUCTIONS = {
    **dict.fromkeys(("add", "sum"), "sum"),
    **dict.fromkeys(("max", "maxf", "maximumf", "maxsi", "maxui"), "max"),
    **dict.fromkeys(("min", "minf", "minimumf", "minsi", "minui"), "min"),
    **{"mul": "prod", "maxnumf": "nanmax", "minnumf": "nanmin"},
}


def _reduce(xp: Arrays, op: DecodedOp, x: Array, axes: int | tuple[int, ...]) -> Array:
    """Reduces in 32 bits, and keeps the axes."""
    kind = op["kind"]
    if x.dtype.itemsize < 4 or kind.endswith("ui"):
        x = (widen_unsigned if kind.endswith("ui") else widen)(xp, x)
    if kind in ("and", "or", "xor"):
        for axis in np.atleast_1d(axes).tolist():
            x = getattr(xp, f"bitwise_{kind}").reduce(x, axis, keepdims=True)
        return x
    if kind not in _REDUCTIONS:
        raise NotImplementedError(f"a reduction of kind {kind}")
    x = xp.unfused(x) if x.dtype == np.float32 else x
    if x.dtype == np.float32 and _REDUCTIONS[kind] == "sum":
        return xp.sum_floats(x, axes)
    result = getattr(xp, _REDUCTIONS[kind])(x, axes, keepdims=True)
    return xp.cast(result, x.dtype)


@MEANINGS.register("vector.multi_reduction")
def multi_reduction(xp: Arrays, op: DecodedOp, x: Array, initial: Array) -> Array:
    reduced = _reduce(xp, op, x, op["reduction_dims"]).reshape(op.type.shape)
    initial = (widen_unsigned if op["kind"].endswith("ui") else widen)(xp, initial)
    if op["kind"] in ("add", "maximumf", "maxsi", "minimumf", "minsi"):  # The usual ones, without stacking.
        combine = {"add": xp.add, "max": xp.maximum, "min": xp.minimum}[op["kind"][:3]]
        return narrow(xp, combine(initial, reduced), op.type.dtype)
    return narrow(xp, _reduce(xp, op, xp.stack([initial, reduced]), 0)[0], op.type.dtype)


@MEANINGS.register("tpu.reduce")
def reduce(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return narrow(xp, _reduce(xp, op, x, op["dimensions"]), op.type.dtype).reshape(op.type.shape)


@MEANINGS.register("tpu.all_reduce")
def all_reduce(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Reduces and broadcasts along an axis. It sums by halves, so that NumPy and XLA add in the same order."""
    if op["kind"] in KINDS:
        return index_in_vreg(xp, op, x)
    if op["kind"] == FIRST_SET:
        return xp.broadcast_to(xp.expand_dims(first_set(xp, x, op["dim"]), op["dim"]), op.type.shape)
    if x.dtype == np.bool_ != op.type.dtype:  # A sum of a mask counts its ones.
        x = x.astype(np.int32)
    while x.dtype == np.float32 and _REDUCTIONS.get(op["kind"]) == "sum" and x.shape[op["dim"]] % 2 == 0:
        half, before = x.shape[op["dim"]] // 2, (slice(None),) * op["dim"]
        x = x[*before, :half] + x[*before, half:]
    return xp.broadcast_to(narrow(xp, _reduce(xp, op, x, op["dim"]), op.type.dtype), op.type.shape)
