"""Ops that compute the same thing count once, as XLA merges them."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.cost import Cost
from workloads.costs import LAYER, W, X, layer

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
MESH = AbstractMesh((4,), ("a",), (AxisType.Auto,))


def loss(w, x):
    return (layer(layer(x, w), w) @ w).var()


def repeated(x, w, times):
    return lax.fori_loop(0, times, lambda _, x: layer(x, w), x)


@pytest.mark.parametrize("spec", [None, P("a")])
def test_a_loss_beside_its_gradient_costs_what_value_and_grad_does(spec):
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=spec and NamedSharding(MESH, spec))
    once = smalti.estimate(jax.value_and_grad(loss), W, x)
    twice = smalti.estimate(lambda w, x: (loss(w, x), jax.grad(loss)(w, x)), W, x)
    assert (twice.matmul_flops, twice.ici_bytes) == (once.matmul_flops, once.ici_bytes)
    assert twice.seconds == pytest.approx(once.seconds, rel=0.1)


@pytest.mark.parametrize(
    ("fn", "matmuls"),
    [
        (lambda x, w: ((x * 2) @ w, jax.jit(lambda x: x * 2)(x) @ w), 1),
        (lambda x, w: ((x * 2) @ w, (x * 3) @ w), 2),
        (lambda x, w: (x @ w, jnp.dot(x, w, precision="highest")), 2),
        (lambda x, w: ((x - x.sum()) @ w, (x - x.max()) @ w, (x - x.sum()) @ w), 2),
        (lambda x, w: (repeated(x, w, 3), repeated(x, w, 3)), 3),
        (lambda x, w: (repeated(x, w, 3), repeated(x, w, 4), repeated(x, -w, 3)), 10),
        (lambda x, w: (x @ w, lax.optimization_barrier(x) @ w), 2),
        (jax.value_and_grad(lambda x, w: jax.checkpoint(layer)(x, w).sum()), 3),
        (jax.value_and_grad(lambda x, w: jax.checkpoint(layer, prevent_cse=False)(x, w).sum()), 2),
    ],
)
def test_only_equal_ops_merge(fn, matmuls):
    assert smalti.estimate(fn, X, W).matmul_flops == matmuls * LAYER


@pytest.mark.parametrize(("has_side_effect", "calls"), [(False, 1), (True, 2)])
def test_calls_with_side_effects_stay(has_side_effect, calls):
    call = jax.ffi.ffi_call("foreign", X, has_side_effect=has_side_effect)
    assert smalti.estimate(lambda x: (call(x), call(x)), X, costs={"foreign": Cost(flops=1)}).flops == calls


def test_the_roofline_counts_ops_as_they_are_written():
    assert smalti.cost.roofline(lambda x, w: (x @ w, x @ w))(X, W)[1].flops == 2 * LAYER
