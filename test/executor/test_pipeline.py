"""When blocks move, and what their buffers hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox

import smalti

BLOCK = 8, 128
X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)


def copy(x, o):
    o[...] = x[...]


def test_several_outputs_accumulate(mode):
    def kernel(x, *outs):
        for k, o in enumerate(outs):
            pl.when(pl.program_id(1) == 0)(lambda k=k, o=o: jax.ref.set(o, ..., jnp.full_like(o, k)))
            o[...] += x[...]

    x, spec = np.ones((2, *BLOCK), np.float32), pl.BlockSpec((None, *BLOCK), lambda b, i: (b, 0, 0))
    fn = pl.pallas_call(kernel, [x, x], grid=(2, 2), in_specs=[spec], out_specs=[spec, spec])
    np.testing.assert_array_equal(smalti.interpret(fn, **mode)(x), [2 * x, 3 * x])


def test_a_block_is_written_back_only_when_its_index_changes(mode):
    def kernel(x, total):
        pl.when(pl.program_id(1) == 0)(lambda: jax.ref.set(total, ..., jnp.zeros_like(total)))
        total[...] += x[...]

    x = np.ones((16, 384), np.float32)
    each, last = pl.BlockSpec(BLOCK, lambda i, j: (i, j)), pl.BlockSpec(BLOCK, lambda i, j: (i, 2))
    fn = pl.pallas_call(kernel, x, grid=(2, 3), in_specs=[each], out_specs=last, input_output_aliases={0: 0})
    np.testing.assert_array_equal(smalti.interpret(fn, **mode)(x), x * np.repeat([1, 1, 3], 128))


@pytest.mark.parametrize(("buffers", "blocks"), [(2, [0, 0, 1, 2]), (1, [0, 0, 0, 0])])
def test_a_block_is_fetched_a_step_ahead_unless_it_has_one_buffer(unchecked, buffers, blocks):
    this = pl.BlockSpec(BLOCK, lambda i: (i, 0), pipeline_mode=pl.Buffered(buffers))
    following = pl.BlockSpec(BLOCK, lambda i: (i + 1, 0))
    fn = pl.pallas_call(copy, X, grid=3, in_specs=[this], out_specs=following, input_output_aliases={0: 0})
    np.testing.assert_array_equal(smalti.interpret(fn, **unchecked)(X), X.reshape(4, *BLOCK)[blocks].reshape(X.shape))


def test_a_grid_of_no_steps_leaves_an_alias_alone(mode):
    def kernel(old, new):
        new[...] = old[...] + 1

    def fn(steps, x):
        whole = pl.BlockSpec(BLOCK, lambda i: (0, 0))
        return pl.pallas_call(kernel, x, grid=(steps,), in_specs=[whole], out_specs=whole, input_output_aliases={0: 0})(
            x
        )

    run = smalti.interpret(fn, **mode)
    np.testing.assert_array_equal([run(np.array(steps, np.int32), X[:8]) for steps in (0, 2)], [X[:8], X[:8] + 1])


@pytest.mark.parametrize("space", [pltpu.VMEM, pltpu.SMEM])
def test_an_aliased_whole_output_keeps_what_is_not_written(mode, space):
    def kernel(old, new):
        new[0, 0] = -1.0

    spec = pl.BlockSpec(memory_space=space)
    fn = pl.pallas_call(kernel, X[:8], in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})
    np.testing.assert_array_equal(smalti.interpret(fn, **mode)(X[:8]), np.where(X[:8], X[:8], -1))


def test_an_output_that_lives_in_vmem_reaches_the_next_kernel(mode):
    def first_row(same, o):
        o[:1] = jnp.ones((1, 128))

    def fn(x):
        shape, spec = pltpu.VMEM(BLOCK, x.dtype), pl.BlockSpec(memory_space=pltpu.VMEM)
        resident = pl.pallas_call(copy, shape, out_specs=spec)(x)
        return pl.pallas_call(first_row, shape, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})(resident)

    np.testing.assert_array_equal(smalti.interpret(fn, **mode)(X[:8]), [np.ones(128), *X[1:8]])


@pytest.mark.parametrize("options", [{}, {"compiled": True}])
def test_a_grouped_matmul_writes_into_an_existing_output(options):
    rows, experts, sizes = np.ones((256, 128), "f"), np.ones((2, 128, 128), "f"), np.array([100, 156], np.int32)
    fn = smalti.interpret(lambda a, b, sizes, old: megablox.gmm(a, b, sizes, existing_out=old), **options)
    np.testing.assert_array_equal(fn(rows, experts, sizes, rows), 128 * rows)
