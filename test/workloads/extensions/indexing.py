"""Gathers and scatters, with indices that repeat and that are out of range."""

import jax.numpy as jnp
from jax import lax

from workloads.extensions.sweeping import INDICES, TYPES, awkward, indices, on_values, small, sweep

MODES = ["clip", "fill", "promise_in_bounds"]
Gather, Scatter = lax.GatherDimensionNumbers, lax.ScatterDimensionNumbers

# The shapes of the operand and the indices, the dimension numbers, and the shape of a slice.
GATHERS = {
    "along_lanes": ((6, 7), (6, 7, 1), Gather((), (1,), (1,), (0,), (0,)), (1, 1)),
    "along_rows": ((7, 6), (3, 6, 1), Gather((), (0,), (0,), (1,), (1,)), (1, 1)),
    "flat": ((7,), (12, 1), Gather((), (0,), (0,)), (1,)),
    "rows": ((7, 5), (12, 1), Gather((1,), (0,), (0,)), (1, 5)),
    "points": ((7, 7), (2, 6, 2), Gather((), (0, 1), (1, 0)), (1, 1)),
    "windows": ((7, 3, 8), (9, 2), Gather((0, 2, 3), (), (2, 0)), (1, 2, 2)),
    "batched": ((7, 2, 4), (6, 2, 1), Gather((1,), (0,), (0,), (1,), (1,)), (1, 1, 3)),
}


@sweep("gather", form=GATHERS, mode=MODES, dtype=["float32", "bfloat16", "uint32", "bool"], index=INDICES)
def general(form, mode, dtype, index):
    shape, index_shape, numbers, sizes = form
    at = indices(index, index_shape, 7, in_range=mode == "promise_in_bounds")
    return on_values(lambda x, at: lax.gather(x, at, numbers, sizes, mode=mode), awkward(dtype, shape), at)


@sweep("gather", dtype=TYPES, axis=[0, 1], fill=[None, 1])
def take_along_axis(dtype, axis, fill):
    x, at = awkward(dtype, (7, 7)), indices("int32", (7, 7), 7)
    return on_values(lambda x, at: jnp.take_along_axis(x, at, axis, fill_value=fill), x, at)


@sweep("gather", mode=MODES)
def by_large_bytes(mode):
    (_, _, numbers, sizes), at = GATHERS["along_lanes"], indices("uint8", (2, 12, 1), 200, mode == "promise_in_bounds")
    return on_values(lambda x, at: lax.gather(x, at, numbers, sizes, mode=mode), awkward("int32", (2, 200)), at)


# The shapes of the operand, the indices and the update, and the dimension numbers.
SCATTERS = {
    "rows": ((7, 5), (9, 1), (9, 5), Scatter((1,), (0,), (0,))),
    "points": ((7, 7), (2, 4, 2), (2, 4), Scatter((), (0, 1), (1, 0))),
    "windows": ((8, 8), (6, 2), (2, 6, 2), Scatter((0, 2), (), (0, 1))),
    "batched": ((2, 7), (4, 2, 1), (4, 2), Scatter((), (1,), (1,), (0,), (1,))),
    "one_window": ((8, 5), (1,), (3, 4), Scatter((0, 1), (), (0,))),
}
COMBINERS = {"scatter": lax.scatter} | {
    f"scatter-{name}": getattr(lax, f"scatter_{name}") for name in ("add", "sub", "mul", "min", "max")
}


@sweep(op=COMBINERS, form=SCATTERS, mode=MODES, dtype=["float32", "bfloat16", "uint32", "int8"], index=INDICES)
def combining(op, form, mode, dtype, index):
    shape, index_shape, update_shape, numbers = form
    make = awkward if op in (lax.scatter, lax.scatter_min, lax.scatter_max) else small
    at = indices(index, index_shape, 5 if mode == "promise_in_bounds" else 7, mode == "promise_in_bounds")
    return on_values(lambda *xs: op(*xs, numbers, mode=mode), make(dtype, shape), at, make(dtype, update_shape, 1))


@sweep(op={"scatter": "set", "scatter-min": "min", "scatter-max": "max"})
def of_masks(op):
    x, new = awkward("bool", (7, 5)), awkward("bool", (9, 5), 1)
    return on_values(lambda x, at, new: getattr(x.at[at], op)(new), x, indices("int32", (9,), 7), new)


@sweep(
    "scatter",
    function={"negative": jnp.negative, "affine": lambda x: 2 * x + 1, "constant": jnp.ones_like},
    place={"row": lambda at: 2, "rows": lambda at: at, "points": lambda at: (at, at % 5)},
    dtype=["float32", "int8"],
)
def apply(function, place, dtype):
    return on_values(lambda x, at: x.at[place(at)].apply(function), small(dtype, (7, 5)), indices("int32", (9,), 7))
