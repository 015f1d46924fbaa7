"""Rounding and special values: as on a chip by default, and the same in every mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import smalti

ONES = np.ones((128, 128), np.float32)
NEAR_ONE = ONES[:8] + np.float32(2**-10)


def apply(op, *arrays, **options):
    def kernel(*refs):
        refs[-1][...] = op(*(ref[...] for ref in refs[:-1]))

    return np.asarray(smalti.interpret(pl.pallas_call(kernel, jax.eval_shape(op, *arrays)), **options)(*arrays))


def test_a_product_rounds_its_operands_unless_it_is_told_not_to(mode):
    assert (apply(jnp.dot, NEAR_ONE, ONES, **mode) == 128).all()
    assert (apply(jnp.dot, NEAR_ONE, ONES, numerics="exact", **mode) == 128.125).all()
    assert (apply(lambda a, b: jnp.dot(a, b, precision="highest"), NEAR_ONE, ONES, **mode) == 128.125).all()


def test_a_product_by_one_row_of_f32_is_not_rounded(mode):
    assert (
        apply(lambda a, b: lax.dot_general(a, b, (((1,), (1,)), ((), ()))), NEAR_ONE, ONES[:1], **mode) == 128.125
    ).all()


@pytest.mark.parametrize(
    ("word", "dtype", "chip", "exact"),
    [(0x7FC00000, jnp.int32, 2**31 - 1, 0), (0x7FC00000, jnp.int8, 0, 0), (0x807FFFFF, jnp.bfloat16, -0x8000, -0x7F80)],
)
def test_special_values_are_converted_as_on_a_chip(mode, word, dtype, chip, exact):
    x = np.full((32, 128), word, np.uint32).view(np.float32)
    for numerics, bits in {"chip": chip, "exact": exact}.items():
        got = apply(lambda x: x.astype(dtype), x, target="v4", numerics=numerics, **mode)
        assert (got.view(f"i{got.itemsize}") == bits).all()


def test_each_op_is_rounded_once_and_by_itself(mode):
    n = np.arange(1024, dtype=np.float32).reshape(8, 128)
    np.testing.assert_array_equal(apply(lambda x: x / 41.0, 41 * n, **mode), n)
    x = np.random.default_rng(0).standard_normal(n.shape, np.float32)

    def chain(x):
        return (x * x + x) / x[:, :1] + 0.1 + 0.7

    np.testing.assert_array_equal(apply(chain, x, **mode), chain(x))


def test_a_rounding_before_a_large_reduction_is_kept(mode):
    def totals(x):
        rounded = x.astype(jnp.bfloat16).astype(jnp.float32)
        return jnp.stack([rounded.sum(1) / 256, rounded.max(1)])

    assert (apply(totals, np.full((256, 256), NEAR_ONE[0, 0]), **mode) == 1).all()


def test_a_subnormal_is_read_as_zero(mode):
    def magnified(x):
        return jnp.stack([jnp.ceil(x), jnp.sqrt(x), (x > 0) * 1.0, 1 / lax.rsqrt(x), jnp.exp(jnp.log(x)), x / 1e-30])

    assert not apply(magnified, np.full((8, 128), 1 << 22, np.uint32).view(np.float32), **mode).any()


def test_zero_is_greater_than_negative_zero(mode):
    zeros = np.zeros((8, 128), np.float32)
    got = apply(
        lambda a, b: jnp.stack([jnp.maximum(a, b), jnp.maximum(b, a), jnp.minimum(a, b)]), zeros, -zeros, **mode
    )
    assert np.signbit(got[:, 0, 0]).tolist() == [False, False, True]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_survives_large_maxima_and_minima(mode, axis):
    def extremes(x):
        reduced = x.max(axis), x.min(axis), jnp.maximum(x, 1).sum(axis), jnp.minimum(1, x).sum(axis)
        return jnp.stack(reduced)

    assert np.isnan(apply(extremes, np.where(np.eye(256), np.nan, 2).astype(np.float32), **mode)).all()


def test_a_gather_wraps_around(unchecked):
    x = np.arange(1024, dtype=np.float32).reshape(8, 128)
    indices = np.full(x.shape, 130, np.int32)
    got = apply(lambda x, i: jnp.take_along_axis(x, i, 1, mode="promise_in_bounds"), x, indices, **unchecked)
    np.testing.assert_array_equal(got, np.broadcast_to(x[:, 2:3], x.shape))


@pytest.mark.parametrize("option", [{"numerics": "fast"}, {"waive": "deadlock"}])
def test_a_wrong_option_lists_the_right_ones(option):
    with pytest.raises(ValueError, match=r"'chip' or 'exact'|uninitialised, padding"):
        smalti.interpret(jnp.sin, **option)
