"""Kinds of kernel that are easily lowered to more vreg ops than they need. Each must have the right values too."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import smalti
from smalti.targets import get_target
from workloads.case import Case, data
from workloads.portability import own_ops


def ops_of(op, *args, chip="v5e", body=None):
    def whole(*refs):
        refs[-1][...] = op(*(ref[...] for ref in refs[:-1]))

    fn = pl.pallas_call(body or whole, jax.eval_shape(op, *args))
    for checks in False, True:
        np.testing.assert_array_equal(smalti.interpret(fn, target=chip, lowered=True, checks=checks)(*args), op(*args))
    return own_ops(Case(fn, args, op), get_target(chip))


def test_a_loop_carries_a_row_as_its_body_wants_it():
    def body(x, out):
        def step(row, total):
            out[pl.ds(row, 1), :] = (total := total + x[pl.ds(row, 1), :])
            return total

        lax.fori_loop(0, 16, step, jnp.zeros((1, 1024), jnp.int32))

    ops = ops_of(lambda x: x.cumsum(0), data((16, 1024), jnp.int32), body=body)
    assert ops == {"tpu.load": 1, "arith.addi": 1, "tpu.store": 1}


@pytest.mark.parametrize(("chip", "compares"), [("v4", 8), ("v5e", 4)])
def test_bf16_is_compared_without_unpacking_from_v5(chip, compares):
    x, y = (data((32, 256), jnp.bfloat16, seed) for seed in (0, 1))
    assert ops_of(lambda x, y: jnp.where(x > y, x, y), x, y, chip=chip)["arith.cmpf"] == compares


def test_masks_of_words_are_packed_as_masks():
    x, y = data((32, 256), jnp.float32), data((32, 256), jnp.bfloat16)
    ops = ops_of(lambda x, y: jnp.where(x > 0, y, 0), x, y)
    assert (ops["tpu.pack_vmsk"], ops["arith.select"], ops["arith.cmpi"]) == (4, 4, 0)


def test_a_comparison_is_transposed_with_its_operand():
    ops = ops_of(lambda x: jnp.where((x > 0).T, x.T, 0), data((128, 128), jnp.float32))
    assert (ops["tpu.transpose"], ops["arith.cmpi"]) == (1, 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize("chip", ["v4", "v5e"])
def test_parts_of_words_are_chosen_and_stored_by_masks_from_v5(chip, dtype):
    def body(x, out):
        out[...] = x[...]
        out[1:30, :] = x[...][2:31]

    ops = ops_of(lambda x: x.at[1:30].set(x[2:31]), data((32, 128), dtype), chip=chip, body=body)
    assert bool(ops["arith.xori"]) == (chip == "v4")


@pytest.mark.parametrize("dtype", [jnp.int16, jnp.int32])
def test_parts_of_elements_are_stored_through_a_view_of_bytes(dtype):
    def body(x, out):
        out[...] = x[...]
        out.bitcast(jnp.int8)[:1, 5:50] = jnp.zeros((1, 45), jnp.int8)

    ops_of(lambda x: x.at[0, 5:50].set(x[0, 5:50] & -256), data((9, 128), dtype) | 0x101, body=body)


@pytest.mark.parametrize(("dtype", "depth"), list(itertools.product([jnp.bfloat16, jnp.int8], [32, 7])))
def test_a_transpose_that_leaves_the_rows_in_place_moves_whole_words(dtype, depth):
    ops = ops_of(lambda x: x.transpose(2, 1, 0), data((4, depth, 136), dtype))
    assert depth % 4 or ops.total() < 3 * ops["tpu.store"]


@pytest.mark.parametrize("shape", [(64, 256), (3, 50, 130), (1, 700), (700,)])
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int4])
def test_tiles_of_narrow_integers_become_bf16_in_one_step_from_v6(dtype, shape):
    x = np.random.default_rng(0).integers(-128, 128, shape).astype(dtype)
    old, new = (ops_of(lambda x: x.astype(jnp.bfloat16), x, chip=chip) for chip in ("v5e", "v6e"))
    assert old["tpu.sitofp"] and bool(new["tpu.sitofp"]) == (shape[-1] == 700) and new.total() <= old.total()


def test_the_index_of_an_extreme_within_a_vreg_is_one_op():
    ops = ops_of(lambda x: x.argmax(1, keepdims=True), data((64, 128), jnp.float32))
    assert (ops["tpu.all_reduce"], ops["arith.cmpf"]) == (8, 0)


def test_a_reshape_of_memory_is_done_by_its_stores():
    ops = ops_of(lambda x: x.reshape(2, 16, 256), data((32, 256), jnp.int8))
    assert ops.total() <= 10 and not ops["arith.select"]
