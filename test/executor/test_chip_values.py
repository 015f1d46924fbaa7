"""Where a chip differs from JAX, the executor gives the chip's value, and the checked mode says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.executor import KernelError
from workloads.ties import index_on_a_chip

LEGALIZED = {"pipeline": "legalize-mosaic", "lowered": False}
CASES = [((5, 300), 1), ((21, 130), 0), ((9, 5, 7), 0)]
MORE = [pytest.param(*case, marks=pytest.mark.slow) for case in (((5, 100), 1), ((2, 6, 7), 1), ((200,), 0))]
WAIVED = {"waive": "differs-from-jax"}


def apply(op, *arrays, **options):
    def kernel(*refs):
        refs[-1][...] = op(*(ref[...] for ref in refs[:-1]))

    return np.asarray(smalti.interpret(pl.pallas_call(kernel, jax.eval_shape(op, *arrays)), **options)(*arrays))


def with_ties(shape):
    """Few different values, so that lines have equal extremes, infinities and NaNs."""
    rng = np.random.default_rng(0)
    x, odd = rng.choice([-1.0, -0.0, 0.0, 3e38, -3e38], shape), rng.choice([np.nan, np.inf, -np.inf], shape)
    return np.where(rng.random(shape) < 1 / max(shape), odd, x).astype(np.float32)


def indices(axis):
    return lambda x: jnp.argmax(x, axis, keepdims=True) * 1000 + jnp.argmin(x, axis, keepdims=True)


def indices_on_a_chip(x, axis):
    return index_on_a_chip("argmax", x, axis, True) * 1000 + index_on_a_chip("argmin", x, axis, True)


@pytest.mark.parametrize(("axis", "tied", "winner"), [(2, [3, 7, 135], 7), (2, [7, 137], 137), (1, [1, 2, 10], 2)])
def test_known_ties(axis, tied, winner):
    x = np.zeros((2, 16, 256), np.float32)
    np.moveaxis(x, axis, 0)[tied] = 1
    assert (apply(lambda x: x.argmax(axis), x, compiled=False) == winner).all()


@pytest.mark.parametrize(("shape", "axis"), CASES + MORE)
def test_ties_go_as_on_a_chip(mode, shape, axis):
    x = with_ties(shape)
    np.testing.assert_array_equal(apply(indices(axis), x, **mode, **WAIVED), indices_on_a_chip(x, axis))


@pytest.mark.parametrize("options", [{"target": "v4"}, LEGALIZED], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_ties_do_not_depend_on_the_layout(options, axis):
    x = with_ties((4, 20, 200))
    got = apply(lambda x: indices(axis)(x[1:, 3:, 5:]), x, compiled=False, **options)
    np.testing.assert_array_equal(got, indices_on_a_chip(x[1:, 3:, 5:], axis))


@pytest.mark.parametrize(("dtype", "numerics"), [(jnp.float32, "exact"), (jnp.bfloat16, "chip")])
@pytest.mark.parametrize(("shape", "axis"), CASES[:1] + MORE)
@pytest.mark.parametrize("options", [{"lowered": False}, {}, LEGALIZED], ids=str)
def test_exact_numerics_and_rewrites_give_the_first_of_equals(dtype, numerics, shape, axis, options):
    x = with_ties(shape).astype(dtype)
    got = apply(indices(axis), x, numerics=numerics, checks=True, **options)
    np.testing.assert_array_equal(got, indices(axis)(x.astype(np.float32)))


def test_the_checks_report_a_tie_only_if_it_has_an_effect():
    x = np.tile(np.arange(128, dtype=np.float32), (8, 1))
    x[5, 20] = 127
    assert (apply(lambda x: x.argmax(1, keepdims=True)[:5], x, checks=True) == 127).all()
    with pytest.raises(KernelError, match=r"(?s)gives 127 on a chip, where JAX gives 20, which .* \[5, 0\].*x.argmax"):
        apply(lambda x: x.argmax(1, keepdims=True), x, checks=True)


def integer_matmul(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.int32)


def large_sums(dtype=np.int8):
    rng = np.random.default_rng(0)
    a, b = rng.integers(120, 128, (8, 1300), dtype), rng.integers(120, 128, (1300, 128), dtype)
    return a, b, a.astype(np.int32) @ b.astype(np.int32)


def test_a_7x_sums_int8_in_f32(mode):
    a, b, exact = large_sums()
    tiles = (np.float32(a[:, k : k + 256]) @ np.float32(b[k : k + 256]) for k in range(0, 1300, 256))
    rounded = sum(tiles).astype(np.int32)
    assert (rounded != exact).any()
    np.testing.assert_array_equal(apply(integer_matmul, a, b, target="7x", **mode, **WAIVED), rounded)
    np.testing.assert_array_equal(apply(integer_matmul, a, b, target="7x", numerics="exact", **mode), exact)


@pytest.mark.parametrize("pipeline", [None, "legalize-mosaic"])
def test_the_checks_report_a_sum_that_is_rounded(pipeline):
    (a, b, exact), options = large_sums(), {"checks": True, "pipeline": pipeline}
    np.testing.assert_array_equal(apply(integer_matmul, a, b, target="v6e", **options), exact)
    np.testing.assert_array_equal(apply(integer_matmul, a - 100, b, target="7x", **options), exact - 100 * b.sum(0))
    with pytest.raises(KernelError, match=r"(?s)on a chip, where JAX gives .*\[differs-from-jax\].*jnp.dot"):
        apply(integer_matmul, a, b, target="7x", **options)


@pytest.mark.parametrize("pipeline", [pytest.param(None, marks=pytest.mark.slow), "legalize-mosaic"])
@pytest.mark.parametrize("dtype", [np.int16, np.uint8])
def test_a_rewritten_integer_matmul_stays_exact_on_a_7x(pipeline, dtype):
    a, b, exact = large_sums(dtype)
    np.testing.assert_array_equal(
        apply(integer_matmul, a, b, target="7x", pipeline=pipeline, lowered=not pipeline, checks=True), exact
    )
