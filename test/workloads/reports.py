"""Patterns that people reported as failing in Mosaic, each cut down to one small kernel."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.case import Case, data

f32, bf16, i32, i8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.int8


def whole(op, *args, tolerance=0.0):
    """Returns the case of a kernel that applies `op` to its whole arguments."""

    def kernel(*refs):
        refs[-1][...] = op(*(r[...] for r in refs[:-1]))

    return Case(pl.pallas_call(kernel, jax.eval_shape(op, *args)), args, op, tolerance)


def indexed(kernel, reference, x):
    """Returns the case of a kernel that gets `x` and an index that is known only at run time. The index is 5."""
    specs = [pl.BlockSpec(memory_space=pltpu.VMEM), pl.BlockSpec(memory_space=pltpu.SMEM)]
    fn = pl.pallas_call(kernel, jax.eval_shape(reference, x), in_specs=specs)
    return Case(fn, (x, jnp.array([5], i32)), lambda x, _: reference(x))


def window_of_a_flat_ref():
    def kernel(x_ref, o_ref):
        window = pl.ds(pl.program_id(0) * 128, 128)
        o_ref[window] = x_ref[window] * 2

    x = data((512,), f32)
    return Case(pl.pallas_call(kernel, jax.eval_shape(lambda: x), grid=(4,)), (x,), lambda x: x * 2)


def store_at_a_middle_index():
    def kernel(x_ref, i_ref, o_ref):
        o_ref[...] = x_ref[...]
        o_ref[:, i_ref[0], :] = x_ref[:, 0, :]

    return indexed(kernel, lambda x: x.at[:, 5].set(x[:, 0]), data((64, 8, 32), bf16))


CASES = {
    "mask_gains_an_axis": lambda: whole(
        lambda x: jnp.where((lax.iota(i32, 32) < 20)[:, None], x, 0), data((32, 128), f32)
    ),
    "two_sums_broadcast_back": lambda: whole(
        lambda x: x + x.sum(2).sum(1)[:, None, None], data((1, 4, 8), f32), tolerance=1e-5
    ),
    "merge_odd_rows": lambda: whole(lambda x: x.reshape(121, 128), data((11, 11, 128), f32)),
    "shift_int8": lambda: whole(lambda x: x >> 2, data((32, 128), i8)),
    "widen_short_int8": lambda: whole(lambda x: x.astype(i32) + 1, data((8,), i8)),
    "window_of_a_flat_ref": window_of_a_flat_ref,
    "store_at_a_middle_index": store_at_a_middle_index,
}
