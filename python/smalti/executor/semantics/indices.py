"""Defines argmax and argmin.

JAX gives the first of equals, and lets a NaN win. A chip gives what comes of Mosaic's order of comparisons: it merges
the vregs along the axis element by element, and then reduces the one that is left.
"""

import functools
from collections.abc import Callable

import numpy as np

from smalti.executor.arrays import Array, Arrays
from smalti.executor.frames import LANES
from smalti.executor.program import DecodedOp
from smalti.executor.semantics.arithmetic import narrow, widen
from smalti.executor.tables import MEANINGS

KINDS = "arg_max", "arg_min"
FIRST_SET = "find_first_set"


def first_set(xp: Arrays, mask: Array, axis: int) -> Array:
    """Returns the index of the first true element along an axis, or the size of the axis if there is none."""
    return xp.where(mask.any(axis), xp.argmax(mask, axis), mask.shape[axis]).astype(np.int32)


@MEANINGS.register("tpu.reduce_index")
def reduce_index(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Finds the index of the extreme along an axis. Mosaic's open sources give no order for bf16, so that gets
    JAX's.
    """
    if op["kind"] == FIRST_SET:
        return first_set(xp, x, op["axis"]).reshape(op.type.shape)
    axis, lines = op["axis"], _lines(xp, op, x, op["axis"])
    if op.quirks.breaks_ties and x.dtype == np.float32:
        in_vregs: dict[int, Callable[[Arrays, Array], Array]] = {
            x.ndim - 1: _along_lanes,
            x.ndim - 2: functools.partial(_along_sublanes, sublanes=op.sublanes),
        }
        index = in_vregs[axis](xp, lines) if axis in in_vregs else _merged(xp, lines)[1]
    else:
        index = xp.argmax(lines, -1)
    return narrow(xp, index.astype(np.int32), op.type.dtype).reshape(op.type.shape)


def index_in_vreg(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Runs a `tpu.all_reduce` of one of `KINDS`."""
    lines = _lines(xp, op, x, op["dim"])
    index = _last_maximum(xp, lines) if op.quirks.breaks_ties else xp.argmax(lines, -1)
    index = narrow(xp, index.astype(np.int32), op.type.dtype)
    return xp.broadcast_to(xp.expand_dims(index, op["dim"]), op.type.shape)


def _lines(xp: Arrays, op: DecodedOp, x: Array, axis: int) -> Array:
    """Moves the axis to the end, and turns a search for the minimum into one for the maximum."""
    if op["kind"] not in KINDS:
        raise NotImplementedError(f"a reduction of kind {op['kind']}")
    x = xp.moveaxis(widen(xp, x), axis, -1)
    if x.dtype.kind != "f":
        return x if op["kind"] == "arg_max" else ~x
    x = xp.unfused(x if op.exact else xp.flushed(x))
    return x if op["kind"] == "arg_max" else -x


def _last_where(xp: Arrays, flags: Array) -> Array:
    """Returns the last index along the last axis at which a flag is set, or -1."""
    return xp.max(xp.where(flags, np.arange(flags.shape[-1], dtype=np.int32), np.int32(-1)), -1, keepdims=True)


def _merged(xp: Arrays, lines: Array) -> tuple[Array, Array]:
    """Returns the value and the index that are left when each line is scanned with `best if best >= next else next`.

    The first of equals wins. A NaN displaces everything before it, and is displaced by whatever follows it.
    """
    size, last_nan = lines.shape[-1], _last_where(xp, lines != lines)
    index = np.arange(size, dtype=np.int32)
    best = xp.max(xp.where(index > last_nan, lines, np.float32(-np.inf)), -1, keepdims=True)
    first = xp.min(xp.where((index > last_nan) & (lines == best), index, np.int32(size - 1)), -1)
    return xp.where(last_nan == size - 1, np.float32(np.nan), best)[..., 0], first


def _merged_vregs(xp: Arrays, lines: Array, extent: int) -> tuple[Array, Array]:
    """Returns the value and the index that win in each of `extent` sublanes or lanes. Padding counts as -inf."""
    *outer, size = lines.shape
    if size % extent:
        lines = xp.concatenate([lines, xp.full((*outer, -size % extent), -np.inf, np.float32)], -1)
    best, vreg = _merged(xp, xp.swapaxes(lines.reshape(*outer, -1, extent), -1, -2))
    return best, vreg * extent + np.arange(extent, dtype=np.int32)


def _last_maximum(xp: Arrays, lines: Array) -> Array:
    """Returns the last maximum's index, as the cross-lane unit (XLU) does. For NaNs, which are not published, the
    first.
    """
    last = lines.shape[-1] - 1 - xp.argmax(lines[..., ::-1], -1)
    return xp.where((lines != lines).any(-1), xp.argmax(lines, -1), last)


def _along_lanes(xp: Arrays, lines: Array) -> Array:
    best, index = _merged_vregs(xp, lines, LANES)
    return xp.take_along_axis(index, _last_maximum(xp, best)[..., None], -1)[..., 0]


def _along_sublanes(xp: Arrays, lines: Array, sublanes: int) -> Array:
    """Compares each sublane with the one half a vreg before it, then a quarter and so on. Returns the first's index."""
    best, index = _merged_vregs(xp, lines, sublanes)
    distance = sublanes
    while distance := distance // 2:
        other, other_index = xp.roll(best, distance, -1), xp.roll(index, distance, -1)
        stays = best >= other
        best, index = xp.where(stays, best, other), xp.where(stays, index, other_index)
    return index[..., 0]
