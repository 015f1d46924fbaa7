"""Loads and stores through masks, strides, transposes and arrays of indices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.case import Case
from workloads.extensions.sweeping import FEW, awkward, indices, small, sweep

SHAPE = (3, 10, 12)

# Each is a function of a ref or an array, a function that indexes it, and an array of indices, whose first is 9.
PLAIN = {
    "whole": lambda x, at, rows: x,
    "window": lambda x, at, rows: at(x, np.s_[1, 3:8, 2:11]),
    "strided": lambda x, at, rows: at(x, np.s_[::2, 1::3, 1::2]),
    "dynamic_row": lambda x, at, rows: at(x, (2, rows[0] - 2)),
    "element": lambda x, at, rows: at(x, (1, rows[0], 5)),
}
REARRANGED = {
    "transposed": lambda x, at, rows: x.transpose((2, 0, 1)),
    "transposed_window": lambda x, at, rows: at(x.transpose((2, 0, 1)), np.s_[3:9:2, 1, 2:]),
    "transposed_element": lambda x, at, rows: at(x.transpose((2, 0, 1)), (4, 1, rows[0])),
    "rows": lambda x, at, rows: at(at(x, 1), (rows, slice(2, 9))),
    "transposed_rows": lambda x, at, rows: at(at(x, 2).T, (slice(1, 5), rows)),
    "points": lambda x, at, rows: at(x, (rows % 3, slice(0, 2), rows)),
    "part_of_rows": lambda x, at, rows: at(at(at(x, 0), rows), np.s_[1:6, 3:5]),
}
VIEWS = PLAIN | REARRANGED


def access(kernel_op, reference_op, view, x, index="int32"):
    """Returns the case of `kernel_op(ref, new, mask)` on a view of a copy of `x`. Both the copy and the result count.

    `reference_op(flat, read, written, new, mask)` gets the places in flattened `x` that the view reads and writes.
    """
    rows = indices(index, (8,), SHAPE[1], in_range=view is REARRANGED["part_of_rows"])
    places = jnp.arange(x.size).reshape(SHAPE)
    signed = np.minimum(rows, 99).astype(np.int32) if view is not REARRANGED["points"] else rows
    read = view(places, lambda x, index: x[index], signed)
    written = view(places, lambda x, index: x.at[index].get(mode="fill", fill_value=x.size * 99), signed)
    stored = read.shape or (1, 1)
    new, mask = small(x.dtype.name, stored, 1), awkward("bool", stored, 3)

    def kernel(x_ref, rows_ref, new_ref, mask_ref, out, result):
        out[...] = x_ref[...]
        window = view(out, lambda ref, index: ref.at[index], rows_ref[...])
        got = kernel_op(window, *(ref[...].reshape(read.shape) for ref in (new_ref, mask_ref)))
        result[...] = new_ref[...] if got is None else got.reshape(stored)

    def reference(x, _, new, mask):
        flat, got = reference_op(x.ravel(), read, written, new.reshape(read.shape), mask.reshape(read.shape))
        return flat.reshape(SHAPE), new if got is None else got.reshape(stored)

    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (x, new)]
    return Case(pl.pallas_call(kernel, shapes), (x, rows, new, mask), jax.jit(reference))


@sweep("get", view=REARRANGED, dtype=FEW[:2])
def load(view, dtype):
    return access(lambda ref, *_: ref[...], lambda x, read, *_: (x, x[read]), view, awkward(dtype, SHAPE))


@sweep("swap", view=REARRANGED | {"element": PLAIN["element"]}, dtype=FEW[::2])
def swap(view, dtype, index="int32"):
    def reference(x, read, written, new, mask):
        return x.at[written].set(new, mode="drop"), x[read]

    return access(lambda ref, new, _: jax.ref.swap(ref, ..., new), reference, view, awkward(dtype, SHAPE), index)


@sweep("swap", index=["uint32", "int8"])
def by_other_indices(index):
    return swap(REARRANGED["rows"], "bool", index)


@sweep("addupdate", view=VIEWS, dtype=["float32", "int8"])
def add(view, dtype):
    def reference(x, read, written, new, mask):
        return x.at[written].add(new, mode="drop"), None

    return access(lambda ref, new, _: jax.ref.addupdate(ref, ..., new), reference, view, small(dtype, SHAPE))


@sweep("masked_load", view=VIEWS, dtype=FEW[::2])
def load_enabled(view, dtype):
    """What a load gives where its mask is false is not defined."""

    def reference(x, read, written, new, mask):
        return x, jnp.where(mask, x[read], new)

    def op(ref, new, mask):
        return jnp.where(mask, pltpu.load(ref, mask=mask), new)

    return access(op, reference, view, awkward(dtype, SHAPE))


@sweep(
    "masked_swap",
    view=VIEWS,
    dtype=[*FEW, "int4"],
    mask={"full": lambda mask: mask, "lanes": lambda mask: mask[(0,) * (mask.ndim - 1)] if mask.ndim else ~mask},
)
def store_enabled(view, dtype, mask):
    def reference(x, read, written, new, given):
        return x.at[jnp.where(mask(given), written, x.size)].set(new, mode="drop"), None

    return access(lambda ref, new, given: pltpu.store(ref, new, mask=mask(given)), reference, view, small(dtype, SHAPE))
