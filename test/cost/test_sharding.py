"""Sharded programs: one device's share, and the collectives that the partitioner adds."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.cost import read_cost, read_estimate
from smalti.framework import Pipeline, walk
from smalti.targets import TARGETS
from workloads.costs import LAYER, W, X, layer

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
AUTO = (AxisType.Auto,) * 2
MESH = AbstractMesh((4, 2), ("data", "model"), AUTO)


def sharded(shape, *spec, mesh=MESH):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, P(*spec)))


def training_step(mesh, up, down):
    def loss(weights, x):
        for w_up, w_down in weights:
            x = lax.with_sharding_constraint(jnp.tanh(x @ w_up) @ w_down, NamedSharding(mesh, P("data")))
        return (x * x).sum()

    weights = [(sharded((256, 1024), *up, mesh=mesh), sharded((1024, 256), *down, mesh=mesh))] * 2
    step = jax.jit(jax.grad(loss), out_shardings=jax.tree.map(lambda w: w.sharding, weights))
    return step, weights, sharded((4096, 256), "data", mesh=mesh)


@pytest.mark.parametrize(("up", "down"), [((), ()), ((None, "model"), ("model",))], ids=["data", "tensor"])
def test_all_reduces_and_flops_are_those_of_xlas_partitioner(up, down):
    step, *args = training_step(jax.make_mesh((4, 2), ("data", "model"), AUTO), up, down)
    compiled = step.lower(*args).compile()
    sent = {}
    for types in re.findall(r"= (.*) all-reduce\(", compiled.as_text()):
        size = sum(4 * math.prod(map(int, dims.split(","))) for dims in re.findall(r"f32\[([\d,]+)\]", types))
        axis = "data" if types.startswith("(") else "model"  # XLA reduces all the weights' gradients at once.
        sent[axis] = sent.get(axis, 0) + 2 * size * (MESH.shape[axis] - 1) // MESH.shape[axis]
    found = smalti.estimate(step, *args)
    assert found.ici_bytes == sent
    assert found.flops == pytest.approx(compiled.cost_analysis()["flops"], rel=1e-3)
    assert (found.devices, found.per_device) == (8, True)


def test_sharded_weights_are_gathered_and_their_gradients_scattered():
    step, *args = training_step(MESH, ("data",), (None, "data"))
    found, weight = smalti.estimate(step, *args), 4 * 256 * 1024
    gathers, scatters = 4, 4  # With no checkpoint, the backward pass has the weights that were gathered.
    assert found.ici_bytes == {"data": (gathers + scatters) * weight * 3 // 4}


def test_an_added_collective_is_charged_to_the_op_that_needs_it():
    module = smalti.lower(jnp.dot, sharded((64, 256), None, "data"), sharded((256, 256), "data")).module
    Pipeline.parse("cost-annotate").run(module)
    (matmul,) = (read_cost(op) for op in walk(module) if op.name == "stablehlo.dot_general")
    assert read_estimate(module).ici_bytes == matmul.ici_bytes == {"data": 2 * 3 * 64 * 256}
    assert matmul.matmul_flops == LAYER // 4


def test_all_reduces_that_are_only_added_are_one():
    def total(xs, ws):
        return sum(map(jnp.dot, xs[1:], ws[1:]), xs[0] @ ws[0])

    found = smalti.estimate(total, [sharded(X.shape, None, "data")] * 3, [sharded(W.shape, "data")] * 3)
    assert (found.ici_bytes, found.matmul_flops) == ({"data": 2 * 3 * 64 * 256}, 3 * LAYER // 4)


def test_replicated_work_is_not_divided():
    assert smalti.estimate(layer, sharded(X.shape), sharded(W.shape)).matmul_flops == LAYER
    assert smalti.estimate(layer, sharded(X.shape, "data"), sharded(W.shape, None, "model")).matmul_flops == LAYER // 8


def test_a_shard_map_over_some_of_the_axes():
    def gram(x):
        return lax.psum(x @ x.T, "data")

    found = smalti.estimate(
        jax.shard_map(gram, mesh=MESH, in_specs=P("data"), out_specs=P(), axis_names={"data"}),
        sharded((512, 512), "data", "model"),
    )
    assert (found.matmul_flops, found.ici_bytes) == (2 * 128 * 128 * 256, {"data": 6 * 128**2, "model": 4 * 128**2})


def test_collectives_in_loops_and_their_time():
    def ring(x):
        return lax.fori_loop(0, 3, lambda _, x: lax.ppermute(x, "data", [(i, (i + 1) % 4) for i in range(4)]), x)

    mapped = jax.shard_map(ring, mesh=MESH, in_specs=P("data"), out_specs=P("data"))
    found, chip, size = smalti.estimate(mapped, sharded((4096, 4096), "data")), TARGETS["v5e"], 4 * 1024 * 4096
    assert (found.ici_bytes, found.ici_latency, found.bound) == ({"data": 3 * size}, {"data": 3}, "interconnect")
    assert 1 < found.seconds / (3 * size / chip.ici_bytes_per_second) < 1.2


def test_a_ragged_all_to_all_of_unknown_sizes_counts_as_a_full_one():
    def sent(fn):
        mapped = jax.shard_map(fn, mesh=MESH, in_specs=P("data"), out_specs=P("data"), check_vma=False)
        return smalti.estimate(mapped, sharded((256, 128), "data"), jax.ShapeDtypeStruct((16,), jnp.int32)).ici_bytes

    ragged = sent(lambda x, sizes: lax.ragged_all_to_all(x, x, sizes, sizes, sizes, sizes, axis_name="data"))
    assert ragged == sent(lambda x, _: lax.all_to_all(x, "data", 0, 0, tiled=True)) == {"data": 4 * 64 * 128}


def test_pmap():
    found = smalti.estimate(
        jax.pmap(lambda x, w: lax.psum(x @ w, "i"), "i", in_axes=(0, None)), jnp.ones((8, 64, 256)), W
    )
    assert (found.matmul_flops, list(found.ici_bytes.values()), found.devices) == (LAYER, [7 * 64 * 256], 8)
