"""Under the environment variables, matmuls outside kernels are rounded and added up as those in kernels are."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import smalti
from smalti.compat.interception import intercept
from smalti.frontend.interpreter import Interpreter
from smalti.targets import get_target

RANDOM = np.random.default_rng(0)
A, B = RANDOM.standard_normal((16, 320), np.float32), RANDOM.standard_normal((3, 320, 8), np.float32)


@pytest.fixture(autouse=True)
def whole_program():
    with intercept(Interpreter(get_target("v6e"), whole_program=True)):
        yield


def on_a_chip(a, b):
    a, b = (x.astype(ml_dtypes.bfloat16).astype(np.float64) for x in (a, b))
    return sum((a[:, k : k + 128] @ b[k : k + 128]).astype(np.float32) for k in range(0, len(b), 128))


def by_groups(a, b, sizes):
    result = np.zeros((len(a), b.shape[-1]), np.float32)
    for weights, end, size in zip(b, np.cumsum(sizes), sizes, strict=True):
        result[end - size : end] = on_a_chip(a[end - size : end], weights)
    return result


@pytest.mark.parametrize("sizes", [[5, 0, 11], [0, 3, 4]])
def test_ragged_rows(sizes):
    np.testing.assert_array_equal(lax.ragged_dot(A, B, np.int32(sizes)), by_groups(A, B, sizes))


@pytest.mark.parametrize("sizes", [[[5, 0, 11], [2, 9, 1]], [4, 4, 8]])
def test_ragged_rows_with_a_batch_and_other_orders_of_axes(sizes):
    a, b = np.stack([A, -A[::-1]]), np.stack([B, B[::-1]])
    numbers = lax.RaggedDotDimensionNumbers((([0], [3]), ([2], [0])), [1], [2])
    got = lax.ragged_dot_general(a.transpose(2, 1, 0), b.transpose(0, 3, 1, 2), np.int32(sizes), numbers)
    np.testing.assert_array_equal(got, list(map(by_groups, a, b, np.broadcast_to(sizes, (2, 3)))))


def test_a_ragged_sum():
    numbers = lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])
    got = lax.ragged_dot_general(A, B[0], np.int32([128, 192]), numbers)
    np.testing.assert_array_equal(got, [on_a_chip(A[:, :128], B[0, :128]), on_a_chip(A[:, 128:], B[0, 128:])])


@pytest.mark.parametrize("precision", ["default", "BF16_BF16_F32", lax.DotAlgorithmPreset.DEFAULT])
def test_the_names_of_one_pass_in_bf16(precision):
    np.testing.assert_array_equal(jnp.dot(A, B[0], precision=precision), on_a_chip(A, B[0]))


def test_integer_weights():
    weights = (B[0] * 30).astype(np.int8)
    np.testing.assert_array_equal(lax.dot(A, weights, preferred_element_type=np.float32), on_a_chip(A, weights))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [(("x", None), (None, "y"), ("x", "y")), ((None, "x"), ("x", None), ("y", None)), ((), ("y",), (None, None))],
)
def test_explicit_mesh_axes(left, right, result):
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"))):
        a, b = jax.device_put(A, jax.P(*left)), jax.device_put(B[0], jax.P(*right))
        got = jnp.dot(a, b, out_sharding=jax.P(*result))
    assert got.sharding.spec == jax.P(*result)
    np.testing.assert_array_equal(got, on_a_chip(A, B[0]))


def test_explicit_axes_with_no_current_mesh_beside_manual_ones_and_in_a_ragged_dot():
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    a = jax.device_put(A, jax.NamedSharding(mesh, jax.P(("x", "y"))))
    np.testing.assert_array_equal(a @ B[0], on_a_chip(A, B[0]))
    with jax.set_mesh(mesh):
        partly = jax.shard_map(lambda a: a @ B[0], in_specs=jax.P("x"), out_specs=jax.P("x"), axis_names={"x"})
        np.testing.assert_array_equal(jax.jit(partly)(a), on_a_chip(A, B[0]))
        got = lax.ragged_dot(a, B, np.int32([5, 0, 11]), out_sharding=jax.P("x"))
        np.testing.assert_array_equal(got, by_groups(A, B, [5, 0, 11]))


def test_sums_that_are_left_unreduced():
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        a, b = jax.device_put(A, jax.P(None, "x")), jax.device_put(B[0], jax.P("x"))
        parts = jnp.dot(a, b, out_sharding=jax.P(unreduced={"x"}))
        got = jax.reshard(parts, jax.P())
    np.testing.assert_allclose(got, on_a_chip(A, B[0]), atol=1e-4)


def test_an_estimate_for_a_gpu_sees_the_plain_matmul():
    inside = smalti.estimate(jnp.dot, A, B[0], target="h100")
    with intercept(None):
        assert inside.seconds == smalti.estimate(jnp.dot, A, B[0], target="h100").seconds


def test_a_scaled_dot():
    a, b = A.astype(ml_dtypes.bfloat16), B[0].astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(lax.scaled_dot(a, b, preferred_element_type=np.float32), on_a_chip(A, B[0]))
