"""Defines the ops on vector registers (vregs).

A vreg is `[sublanes, lanes]`, or `[sublanes, lanes, packing]` with subelement 0 in a word's low bits. Its rows are its
sublanes with the subelements unpacked: row `sublane * packing + subelement`. On a SparseCore, whose vectors have one
axis, each element counts as a row.
"""

from collections.abc import Sequence

import numpy as np

from smalti.executor.arrays import Array, Arrays
from smalti.executor.program import ArrayType, DecodedOp, bit_width
from smalti.executor.semantics.arithmetic import convert, narrow, widen, widen_unsigned
from smalti.executor.tables import MEANINGS


def packing(shape: Sequence[int]) -> int:
    """Returns how many elements share a word in a vreg of this shape."""
    return shape[2] if len(shape) > 2 else 1


def to_words(xp: Arrays, x: Array) -> Array:
    """Returns a vreg as one 32-bit word for each sublane and lane."""
    return xp.to_bits(x) if x.ndim == 2 else xp.join(xp.to_bits(x), bit_width(x.dtype))


def from_words(xp: Arrays, words: Array, type: ArrayType) -> Array:
    """Returns the vreg of this type that these words hold."""
    return xp.from_bits(words if len(type.shape) == 2 else xp.split(words, type.bits, type.shape[2]), type.dtype)


def _to_rows(x: Array) -> Array:
    return x if x.ndim <= 2 else x.transpose(0, 2, 1).reshape(-1, x.shape[1])


def _from_rows(rows: Array, shape: Sequence[int]) -> Array:
    return rows.reshape(shape) if len(shape) <= 2 else rows.reshape(shape[0], shape[2], shape[1]).transpose(0, 2, 1)


@MEANINGS.register("tpu.bitcast_vreg")
def bitcast_vreg(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return from_words(xp, to_words(xp, x), op.type)


@MEANINGS.register("tpu.pack_subelements", "tpu.pack_vmsk")
def pack(xp: Arrays, op: DecodedOp, *sources: Array) -> Array:
    """Packs vregs into one. Compressed, their rows follow each other, and interleaved they alternate. Gaps are
    poison.
    """
    shape, dtype = sources[0].shape, op.type.dtype
    given = {position: convert(xp, op, x, dtype) for position, x in zip(op["positions"], sources, strict=True)}
    parts = [given[k] if k in given else xp.poison(shape, dtype) for k in range(op.type.size // sources[0].size)]
    rows = xp.stack(list(map(_to_rows, parts)), int(op.get("pack_format") == "interleaved"))
    return _from_rows(rows.reshape(-1, *shape[1:2]), op.type.shape)


@MEANINGS.register("tpu.unpack_subelements")
def unpack(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Takes one part out of a packed vreg. Without `integer_extended`, the high bits of each result are poison."""
    shape, index, rows = op.type.shape, op["index"], _to_rows(x)
    count, lanes = x.size // op.type.size, shape[1] if len(shape) > 1 else 1
    if op["pack_format"] == "compressed":
        rows = rows.reshape(count, -1, lanes)[index]
    else:
        run = packing(shape) if op.get("subelement_pairing") == "contiguous" else 1
        rows = rows.reshape(-1, count, run, lanes)[:, index].reshape(-1, lanes)
    if not op.get("integer_extended", True):
        wide = widen_unsigned(xp, rows) | xp.poison_bits(rows.shape, 32) << bit_width(x.dtype)
    else:
        wide = (widen_unsigned if op.get("unsigned_integers") else widen)(xp, rows)
    return _from_rows(narrow(xp, wide, op.type.dtype), shape)


@MEANINGS.register("tpu.create_mask")
def create_mask(xp: Arrays, op: DecodedOp, *bounds: Array) -> Array:
    """Makes a mask from the low corner up to the high one. Both count sublanes and lanes, whatever the packing."""
    shape, rank, mask = op.type.shape, len(bounds) // 2, True
    for axis in range(rank):
        index = xp.iota(shape, axis)
        mask = mask & (index >= bounds[axis]) & (index < bounds[rank + axis])
    return xp.broadcast_to(mask, shape)


@MEANINGS.register("tpu.create_subelement_mask")
def create_subelement_mask(xp: Arrays, op: DecodedOp) -> Array:
    shape, start, stop = op.type.shape, op["from"], op["to"]
    row = np.arange(shape[0] * packing(shape))[:, None]
    chosen = (row >= start) & (row < stop) if start <= stop else (row >= start) | (row < stop)
    return _from_rows(xp.broadcast_to(chosen, (len(row), shape[1])), shape)


@MEANINGS.register("tpu.mask_cast")
def mask_cast(xp: Arrays, op: DecodedOp, mask: Array) -> Array:
    """Changes a mask's packing. Where subelements that are merged disagree, the result is poison."""
    shape = op.type.shape
    old, new = packing(mask.shape), packing(shape)
    if new >= old:
        return xp.repeat(mask.reshape(*shape[:2], old), new // old, 2).reshape(shape)
    merged = mask.reshape(*shape, old // new)
    return merged.all(-1) | merged.any(-1) & xp.poison(shape, op.type.dtype)


@MEANINGS.register("tpu.broadcast_in_sublanes")
def broadcast_in_sublanes(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    rows = _to_rows(xp.to_bits(x))
    row = np.arange(len(rows))
    lane, lanes = op["lane"] + row, rows.shape[1]
    column = xp.where((lane >= 0) & (lane < lanes), rows[row, lane % lanes], xp.poison_bits(row.shape, op.type.bits))
    return xp.from_bits(_from_rows(xp.broadcast_to(column[:, None], rows.shape), x.shape), x.dtype)


@MEANINGS.register("tpu.sublane_shuffle")
def sublane_shuffle(xp: Arrays, op: DecodedOp, a: Array, b: Array) -> Array:
    return xp.take(xp.concatenate([a, b]), np.array(op["pattern"], np.int32), 0)


def _tile_grid(shape: Sequence[int], vreg: Sequence[int], count: int) -> tuple[int, int, int, int, int]:
    """Returns the sizes `(leading, tiles down, rows, tiles across, lanes)` of a vector in `count` native vregs."""
    rows, lanes = vreg[0] * packing(vreg), vreg[1]
    if len(shape) >= 2:
        leading, down, across = int(np.prod(shape[:-2])), -(-shape[-2] // rows), -(-shape[-1] // lanes)
        if leading * down * across == count:
            return leading, down, rows, across, lanes
    raise NotImplementedError(f"{count} vregs for a vector of shape {list(shape)}, which is not the native layout")


def roll_stack(xp: Arrays, op: DecodedOp, stack: Array) -> Array:
    """Assembles a vector from a stack of its vregs."""
    shape = op.type.shape
    leading, down, rows, across, lanes = _tile_grid(shape, stack.shape[1:], len(stack))
    tiles = stack.reshape(leading, down, across, stack.shape[1], lanes, -1).transpose(0, 1, 3, 5, 2, 4)
    return tiles.reshape(*shape[:-2], down * rows, across * lanes)[..., : shape[-2], : shape[-1]]


@MEANINGS.register("tpu.roll_vectors")
def roll_vectors(xp: Arrays, op: DecodedOp, *vregs: Array) -> Array:
    return roll_stack(xp, op, xp.stack(vregs))


@MEANINGS.register("tpu.unroll_vectors")
def unroll_vectors(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Cuts a vector into vregs. Several results are returned as one stack."""
    vreg, count = op.type.shape, len(op.types)
    leading, down, rows, across, lanes = _tile_grid(x.shape, vreg, count)
    padded = (*x.shape[:-2], down * rows, across * lanes)
    if x.shape != padded:
        x = xp.pad_with(x, xp.poison(padded, x.dtype))
    stack = x.reshape(leading, down, vreg[0], -1, across, lanes).transpose(0, 1, 4, 2, 5, 3).reshape(count, *vreg)
    return stack if count > 1 else stack[0]
