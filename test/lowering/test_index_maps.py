"""A plugin's `MovementOp` gets its layout rule from its index map, and is planned as a built-in movement is."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxlib.mlir import ir

import smalti
from smalti.framework import Pipeline, walk
from smalti.mosaic.definitions import MovementOp
from smalti.targets import get_target
from smalti_passes.vector_layout import work_by_op

# For each: the built-in movement, the index map that does the same, and the operand's shape.
MOVEMENTS = {
    "roll_lanes": (lambda x: pltpu.roll(x, 3, 1), lambda i, j: (i, (j - 3) % 256), (16, 256)),
    "slice": (lambda x: x[3:, 5:133], lambda i, j: (i + 3, j + 5), (19, 200)),
    "broadcast": (lambda x: jnp.broadcast_to(x[:, 2:3], (16, 384)), lambda i, j: (i, 2), (16, 128)),
    "small_transpose": (lambda x: x.T, lambda i, j: (j, i), (4, 6)),
    "large_transpose": (lambda x: x.T, lambda i, j: (j, i), (128, 256)),
    "transposed_part": (lambda x: x[128:, 1:129].T, lambda i, j: (j + 128, i + 1), (256, 256)),
    "reshape": (lambda x: x.reshape(2, 8, 128), lambda b, i, j: (8 * b + i, j), (16, 128)),
    "new_axis": (lambda x: jnp.broadcast_to(x, (3, 8, 128)), lambda b, i, j: (i, j), (8, 128)),
    "skew": (lambda x: pltpu.roll(x, 0, 1, stride=1, stride_axis=0), lambda i, j: (i, (j - i) % 128), (8, 128)),
}


class Mapped(MovementOp):
    name = "lowering_test.mapped"

    def index_map(self, op, *index):
        return MOVEMENTS[op["movement"]][1](*index)


def kernel_with(name, x, is_plugin):
    """Returns the module of a kernel that moves `x + x` and doubles the result, and that result's type."""
    built_in = MOVEMENTS[name][0]

    def kernel(x_ref, out_ref):
        moved = built_in(x_ref[...] + x_ref[...])
        out_ref[...] = moved + moved

    shape = x.shape if name in ("roll_lanes", "skew") else jax.eval_shape(built_in, x).shape
    result = jax.ShapeDtypeStruct(shape, x.dtype)
    module = smalti.lower(pl.pallas_call(kernel, result), x).kernels[0].module
    if is_plugin:
        module.context.allow_unregistered_dialects = True
        first, last = (op for op in walk(module) if op.name == "arith.addf")
        with module.context, last.location, ir.InsertionPoint(last):
            attributes = {"movement": ir.StringAttr.get(name)}
            moved = ir.Operation.create(Mapped.name, [last.result.type], [first.result], attributes).result
        last.operands[0] = last.operands[1] = moved
    return module, result


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", MOVEMENTS)
def test_the_lowered_op_moves_the_right_elements(name, dtype):
    _, index_map, shape = MOVEMENTS[name]
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    module, result = kernel_with(name, x, is_plugin=True)
    Pipeline.parse("mosaic-pipeline,check-lowered").run(module)
    assert Mapped.name not in str(module)
    got = smalti.interpret(smalti.as_tpu_kernel(module, result), compiled=False)(x)
    np.testing.assert_array_equal(np.float32(got), 4 * np.float32(x)[index_map(*np.indices(result.shape))])


@pytest.mark.parametrize("name", MOVEMENTS)
def test_it_takes_the_same_instructions_as_the_built_in_op(name):
    def work(is_plugin):
        module, _ = kernel_with(name, np.zeros(MOVEMENTS[name][2], np.float32), is_plugin)
        Pipeline.parse("mosaic-layout-pipeline").run(module)
        with module.context:
            return sum(work_by_op(module.body.operations[0].operation, get_target("v5e")).values(), Counter())

    assert work(is_plugin=True) == work(is_plugin=False) != Counter()
