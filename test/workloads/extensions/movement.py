"""Slices, reversal, padding, rolls, reshapes and scans."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from workloads.case import Case
from workloads.extensions.sweeping import FEW, INDICES, awkward, indices, on_values, small, sweep


@sweep("slice", dtype=FEW, part={"both": np.s_[1::4, 2:35:3], "one_row": np.s_[8::5, ::7], "late": np.s_[5::2, 30::5]})
def strided(dtype, part):
    starts, limits, strides = zip(*(each.indices(size) for each, size in zip(part, (10, 36), strict=True)), strict=True)
    return on_values(lambda x: lax.slice(x, starts, limits, strides), awkward(dtype, (10, 36)))


@sweep("rev", dtype=FEW, place=[((37,), (0,)), ((2, 3, 18), (0, 2)), ((17, 1), (0, 1))])
def reversed_axes(dtype, place):
    return on_values(lambda x: lax.rev(x, place[1]), awkward(dtype, place[0]))


@sweep("concatenate", dtype=FEW[::3], axis=[0, 1])
def empty_pieces(dtype, axis):
    def op(x):
        empty = lax.slice_in_dim(x, 2, 2, axis=axis)
        return lax.concatenate([empty, x, empty, x], axis)

    return on_values(op, awkward(dtype, (5, 9)))


PADDINGS = {
    "cut_and_spread": [(-2, 1, 1), (3, -4, 2)],
    "past_the_end": [(3, -7, 0), (0, 0, 0)],
    "past_the_start": [(0, 0, 3), (-12, 5, 0)],
}


@sweep("pad", dtype=FEW, padding=PADDINGS)
def padded(dtype, padding):
    return on_values(lambda x: lax.pad(x, x[1, 2], padding), awkward(dtype, (5, 9)))


@sweep("pad")
def of_nothing():
    def op(x):
        return lax.pad(x[:0], x[1, 2], [(1, 2, 3), (0, 1, 1)]), lax.pad(x[0, 0], x[1, 2], [])

    return on_values(op, small("float32", (5, 9)))


@sweep("roll", dtype=["float32", "bool"], shape=[(20,), (5, 20)], shift=[0, 7, 45])
def rolled(dtype, shape, shift):
    case = on_values(lambda x: pltpu.roll(x, shift, x.ndim - 1), awkward(dtype, shape))
    return Case(case.fn, case.args, lambda x: jnp.roll(x, shift, -1))


@sweep("roll")
def with_a_stride():
    case = on_values(lambda x: pltpu.roll(x, 3, 1, stride=2, stride_axis=0), awkward("bool", (5, 20)))
    return Case(case.fn, case.args, lambda x: np.stack([np.roll(row, 3 + 2 * i) for i, row in enumerate(x)]))


def starts(at):
    """Returns pairs of start indices: in range, and out of range at either end."""
    return [(at[0, i], at[0, j]) for i, j in ((8, 9), (2, 3), (5, 2), (6, 4))]


@sweep("dynamic_slice", dtype=FEW[::3], index=INDICES, sizes=[(2, 4), (5, 1)])
def clamped(dtype, index, sizes):
    def op(x, at):
        return [lax.dynamic_slice(x, start, sizes) for start in starts(at)]

    return on_values(op, awkward(dtype, (5, 9)), indices(index, (1, 12), 4))


@sweep("dynamic_update_slice", dtype=FEW, index=INDICES, sizes=[(2, 4), (5, 1), (0, 3)])
def clamped_update(dtype, index, sizes):
    def op(x, new, at):
        return [lax.dynamic_update_slice_p.bind(x, new[: sizes[0], : sizes[1]], *start) for start in starts(at)]

    return on_values(op, awkward(dtype, (5, 9)), awkward(dtype, (5, 9), 1), indices(index, (1, 12), 4))


@sweep(op={"squeeze": lambda x: lax.squeeze(x, (0, 1)), "reshape": lambda x: lax.reshape(x, ())}, dtype=FEW[1:])
def to_a_scalar(op, dtype):
    return on_values(lambda x: op(x[1:2, 2:3]), awkward(dtype, (5, 9)))


@sweep("reshape", dtype=FEW[:2], order=[(2, 0, 1), (1, 0, 2)])
def with_a_transpose(dtype, order):
    return on_values(lambda x: lax.reshape(x, (6, 4), order), awkward(dtype, (2, 3, 4)))


@sweep("copy", dtype=FEW[::3])
def copied(dtype):
    return on_values(jnp.copy, awkward(dtype, (5, 9)))


@sweep("scan", dtype=["float32", "int8"], reverse=[False, True], unroll=[1, 2, True], length=[0, 1, 5])
def with_slices(dtype, reverse, unroll, length):
    def op(x):
        def step(carry, sliced):
            (total, count), (row, element) = carry, sliced
            return (total * 2 + row + x[0], count + 1), (total - element, count)

        carry, stacks = lax.scan(step, (x[1], 0), (x[:length], x[2, :length]), reverse=reverse, unroll=unroll)
        return carry, stacks if length else ()

    return on_values(op, small(dtype, (5, 9)))


@sweep("scan", reverse=[False, True])
def with_only_outputs(reverse):
    def op(x):
        return lax.scan(lambda total, _: (total + x, (total, x)), x, length=3, reverse=reverse)

    return on_values(op, small("float32", (5, 9)))
