"""Tuning a model: its mesh, its rematerialisation and its batch."""

import warnings

import jax
import jax.numpy as jnp
import loky
import pytest
from jax import lax

import smalti
from smalti.cost import Cost, CostWarning
from smalti.targets import System
from smalti.tuning import mesh_space
from workloads.meshes import abstract, array


def gradient(remat):
    def layer(x, w):
        return jnp.tanh(x @ w), None

    return jax.grad(lambda w, x: lax.scan(jax.checkpoint(layer) if remat else layer, x, w)[0].sum())


def step(data, model, batch):
    mesh = abstract(data=data, model=model)
    return gradient(True), array((4, 4096, 4096), mesh, None, "data", "model"), array((batch, 4096), mesh, "data")


def test_what_does_not_fit_in_hbm_is_dropped():
    args = array((32, 8192, 8192)), array((32768, 8192))
    ranking = smalti.tune(gradient, {"remat": [False, True]}, *args, target="v6e")
    (rejection,) = ranking.rejected
    assert [each.config for each in ranking] == [{"remat": True}] and ranking.best.estimate.fits
    assert rejection.kind == "hbm" and "GiB of a device; the largest part is" in str(ranking)


def test_meshes_and_batches_are_ranked_by_the_time_for_an_example():
    space = mesh_space(8) | {"batch": [1024, 65536]}
    assert space["data", "model"] == [(8, 1), (4, 2), (2, 4), (1, 8)]
    ranking = smalti.tune(step, space, target=System("v5e", 2), per="batch")
    assert len(ranking) == 8 and ranking.best.config["batch"] == 65536
    assert [each.score for each in ranking] == sorted(each.seconds / each.config["batch"] for each in ranking)
    assert ranking.best.seconds == smalti.estimate(*step(**ranking.best.config), target="2xv5e").seconds
    with pytest.raises(ValueError, match="per must name one of the space's parameters"):
        smalti.tune(step, space, per="size")


def test_an_unknown_cost_is_dropped_until_it_is_supplied():
    def make(foreign):
        return jax.ffi.ffi_call("foreign", array((8, 128))) if foreign else jnp.sort

    ranking = smalti.tune(make, {"foreign": [True, False]}, array((8, 128)))
    assert (
        len(ranking) == 1 and ranking.rejected[0].kind == "unknown" and "costs={'foreign'" in ranking.rejected[0].reason
    )
    assert len(smalti.tune(make, {"foreign": [True, False]}, array((8, 128)), costs={"foreign": Cost(flops=1)})) == 2
    with pytest.warns(CostWarning, match="no configuration is left"):
        smalti.tune(make, {"foreign": [True]}, array((8, 128)))


def explicit_mesh(data, model):
    return jax.make_mesh((data, model), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)


def sharded_matmul(data, model):
    """Needs a mesh in context, both when it is made and when it is traced."""

    def matmul(x, w):
        return jnp.dot(x, jax.sharding.reshard(w, jax.P(None, "model")), out_sharding=jax.P("data", "model"))

    return matmul, *[array((4096, 4096), jax.sharding.get_abstract_mesh(), "data")] * 2


def test_each_configuration_is_made_traced_and_measured_in_its_context():
    def measure(fn, *args):
        return jax.sharding.get_abstract_mesh().shape["data"]

    def context(data, model):
        return jax.set_mesh(explicit_mesh(data, model))

    ranking = smalti.tune(sharded_matmul, mesh_space(4), context=context, measure=measure)
    assert [each.measured_seconds for each in ranking] == [each.config["data"] for each in ranking] == [1, 2, 4]
    for each in ranking:
        with context(**each.config):
            assert each.seconds == smalti.estimate(*sharded_matmul(**each.config)).seconds
    assert jax.sharding.get_abstract_mesh().empty


def test_a_worker_enters_the_context_too():
    def context(data, model):
        return jax.sharding.use_abstract_mesh(explicit_mesh(data, model).abstract_mesh)

    alone = smalti.tune(sharded_matmul, mesh_space(4), context=context, processes=1)
    with warnings.catch_warnings(), loky.ProcessPoolExecutor(1) as pool:
        warnings.simplefilter("error", CostWarning)  # An executor whose results cannot be used is warned of.
        shared = smalti.tune(sharded_matmul, mesh_space(4), context=context, executor=pool)
    assert [each.seconds for each in shared] == [each.seconds for each in alone] and len(shared) == 3


@pytest.mark.parametrize("context", [smalti.as_chip("v5e"), lambda size: None])
def test_a_context_must_be_a_function_of_the_configuration(context):
    with pytest.raises(TypeError, match=r"^context "):
        smalti.tune(sharded_matmul, mesh_space(4), context=context)
