"""One-line kernels that move data across lanes and sublanes, at aligned and unaligned shapes."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.case import Case, data

# Each op takes a 2D array and a scalar known only at run time (it is 3).
OPS = {
    "add": lambda x, i: x + x,
    "select": lambda x, i: jnp.where(x > 0, x, -x),
    "to_f32": lambda x, i: x.astype(jnp.float32),
    "flatten": lambda x, i: x.reshape(-1),
    "to_column": lambda x, i: x.reshape(-1, 1),
    "fold_rows": lambda x, i: x.reshape(x.shape[0] // 2, -1),
    "split_rows": lambda x, i: x.reshape(2, -1, x.shape[1]),
    "split_lanes": lambda x, i: x.reshape(x.shape[0], 4, -1),
    "swap_shape": lambda x, i: x.reshape(x.shape[::-1]),
    "trailing_axis": lambda x, i: x[:, :, None] * jnp.ones(3, x.dtype),
    "transpose": lambda x, i: x.T,
    "transpose_3d": lambda x, i: jnp.stack([x, x + x]).transpose(2, 1, 0),
    "mask_transpose": lambda x, i: jnp.where((x > 0).T, x.T, 0),
    "mask_reshape": lambda x, i: jnp.where((x > 0).reshape(2, -1), 1, 0),
    "slice": lambda x, i: x[1:-2, 3:-5],
    "shifted_add": lambda x, i: x[1:, 1:] + x[:-1, :-1],
    "strided_rows": lambda x, i: lax.slice(x, (0, 0), x.shape, (2, 1)),
    "strided_lanes": lambda x, i: lax.slice(x, (0, 0), x.shape, (1, 2)),
    "concat_rows": lambda x, i: jnp.concatenate([x[3:], x[:3]], 0),
    "concat_lanes": lambda x, i: jnp.concatenate([x[:, 3:], x], 1),
    "interleave": lambda x, i: jnp.stack([x, x + x], -1).reshape(x.shape[0], -1),
    "repeat": lambda x, i: jnp.repeat(x, 2, 0),
    "outer": lambda x, i: x[:, :1] + x[:1, :],
    "sum_rows": lambda x, i: x.sum(0),
    "max_lanes": lambda x, i: x.max(1),
    "sum_all": lambda x, i: x.sum(keepdims=True),
}

# The same, for ops that need the ref: (what the kernel reads from it, what that equals).
REF_OPS = {
    "dynamic_rows": (lambda r, i: r[pl.ds(i, 2), :], lambda x, i: x[3:5]),
    "dynamic_lanes": (lambda r, i: r[:, pl.ds(i, 8)], lambda x, i: x[:, 3:11]),
    "strided_load_rows": (lambda r, i: r[pl.ds(1, 3, 2), :], lambda x, i: x[1:7:2]),
    "strided_load_lanes": (lambda r, i: r[:, pl.ds(1, 8, 2)], lambda x, i: x[:, 1:17:2]),
    "roll_rows": (lambda r, i: pltpu.roll(r[...], 3, 0), lambda x, i: jnp.roll(x, 3, 0)),
    "dynamic_roll_lanes": (lambda r, i: pltpu.roll(r[...], i, 1), lambda x, i: jnp.roll(x, 3, 1)),
}


def probe(read, reference, shape, dtype):
    """Returns the case of a kernel that stores `read(ref, i)`, which must equal `reference(array, i)`."""
    args = data(shape, dtype), jnp.array([3], jnp.int32)

    def kernel(x_ref, i_ref, o_ref):
        o_ref[...] = read(x_ref, i_ref[0])

    fn = pl.pallas_call(
        kernel,
        jax.eval_shape(reference, args[0], 3),
        in_specs=[pl.BlockSpec(memory_space=pltpu.VMEM), pl.BlockSpec(memory_space=pltpu.SMEM)],
    )
    tolerance = {jnp.float32: 1e-5, jnp.bfloat16: 1e-2}.get(dtype, 0)
    return Case(fn, args, lambda x, i: reference(x, i[0]), tolerance)


def cases(shapes, dtypes):
    ops = {name: (lambda r, i, op=op: op(r[...], i), op) for name, op in OPS.items()} | REF_OPS
    return {
        f"{name}-{shape[0]}x{shape[1]}-{dtype.__name__}": lambda a=(*ops[name], shape, dtype): probe(*a)
        for name, shape, dtype in itertools.product(ops, shapes, dtypes)
    }


CASES = cases([(32, 256), (10, 36), (18, 200)], [jnp.float32, jnp.bfloat16, jnp.int8])
