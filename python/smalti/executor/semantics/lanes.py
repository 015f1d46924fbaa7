"""Defines the ops that work across the lanes of a SparseCore's vector: scans, sorts and counts of equal values."""

import numpy as np

from smalti.executor.arrays import Array, Arrays
from smalti.executor.program import DecodedOp, is_float
from smalti.executor.semantics.arithmetic import narrow, widen, widen_unsigned
from smalti.executor.tables import MEANINGS


def lane_mask(xp: Arrays, x: Array, mask: Array) -> Array:
    """Returns a mask of the shape of `x`, which enables every lane if the op has none."""
    return xp.broadcast_to(np.True_ if mask is None else mask, x.shape)


@MEANINGS.register("tpu.scan")
def scan(xp: Arrays, op: DecodedOp, x: Array, mask: Array = None) -> Array:
    """Computes a running sum, maximum or minimum of the enabled lanes. A mask's elements count as 0 and 1.

    Before the first enabled lane, a sum is zero, and a maximum or a minimum passes its operand through. Integers
    compare as unsigned unless the kind says otherwise.
    """
    kind, enabled = op["kind"], lane_mask(xp, x, mask)
    if op.get("dimension", x.ndim - 1) != x.ndim - 1 or kind[:3] not in ("sum", "max", "min"):
        raise NotImplementedError(f"a scan of kind {kind}, or along another axis than the last")
    wide = widen(xp, x) if is_float(x.dtype) or kind.endswith("si") else widen_unsigned(xp, x)
    if kind == "sum":
        return narrow(xp, xp.cumsum(xp.where(enabled, wide, 0), -1, wide.dtype), op.type.dtype)
    combine = xp.maximum if kind.startswith("max") else xp.minimum
    started, lanes = xp.cumsum(enabled, -1) > 0, [wide[..., 0]]
    for lane in range(1, x.shape[-1]):
        running = xp.where(enabled[..., lane], combine(lanes[-1], wide[..., lane]), lanes[-1])
        lanes.append(xp.where(started[..., lane - 1], running, wide[..., lane]))
    return narrow(xp, xp.stack(lanes, -1), op.type.dtype)


@MEANINGS.register("tpu.scan_count")
def scan_count(xp: Arrays, op: DecodedOp, mask: Array, x: Array) -> tuple[Array, Array]:
    """Returns a mask of the last lane that has each value, and how many lanes up to each have its value."""
    equal = (x[..., :, None] == x[..., None, :]) & mask[..., :, None] & mask[..., None, :]
    is_before = np.tri(x.shape[-1], k=-1, dtype=bool)
    is_last = mask & ~(equal & is_before.T).any(-1)
    return is_last, (1 + (equal & is_before).sum(-1)).astype(op.types[1].dtype)


def sort_order(xp: Arrays, op: DecodedOp, keys: Array, enabled: Array) -> Array:
    """Returns the lane that a `tpu.sort` takes each result from. It is stable, and puts the disabled lanes last."""
    keys = xp.where(enabled, widen(xp, keys) if is_float(keys.dtype) else widen_unsigned(xp, keys), 0)
    if op.get("descending"):
        order = keys.shape[-1] - 1 - xp.argsort(keys[..., ::-1], -1, stable=True)[..., ::-1]
    else:
        order = xp.argsort(keys, -1, stable=True)
    return xp.take_along_axis(order, xp.argsort(~xp.take_along_axis(enabled, order, -1), -1, stable=True), -1)


@MEANINGS.register("tpu.sort")
def sort(xp: Arrays, op: DecodedOp, keys: Array, values: Array, mask: Array = None) -> list[Array]:
    """Returns the mask, the keys and the values, in the order of the keys. Integers compare as unsigned."""
    enabled = lane_mask(xp, keys, mask)
    order = sort_order(xp, op, keys, enabled)
    return [xp.take_along_axis(x, order, -1) for x in (enabled, keys, values)]
