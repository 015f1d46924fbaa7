"""What `smalti.estimate` takes: functions and modules in each form, and the costs that users give."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

import smalti
from smalti.cost import COST_RULES, Cost, CostWarning
from smalti.framework import CompileError
from workloads.costs import LAYER, W, X, layer

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")


def foreign(x):
    return lax.fori_loop(0, 3, lambda _, x: jax.ffi.ffi_call("foreign", X)(x), x)


def test_a_module_in_any_form(tmp_path):
    lowered = smalti.lower(layer, X, W)
    (path := tmp_path / "layer.mlir").write_text(text := str(lowered.module))
    exported = jax.export.export(jax.jit(layer), platforms=["tpu"])(X, W)
    sources = lowered, lowered.module, text, path, str(path), exported, jax.jit(layer).lower(X, W)
    assert [smalti.estimate(source).matmul_flops for source in sources] == [LAYER] * len(sources)
    assert str(lowered.module) == text


def test_what_is_not_a_program_is_rejected():
    with pytest.raises(TypeError, match="only a function takes arguments"):
        smalti.estimate(smalti.lower(layer, X, W), X)
    with pytest.raises(TypeError, match="expected a function or a module"):
        smalti.estimate(3)
    with pytest.raises(TypeError, match="pass the function and its arguments"):
        smalti.estimate(jax.jit(layer).trace(X, W))
    with pytest.raises(CompileError):
        smalti.estimate("func.func @main(")
    with pytest.raises(ValueError, match="unknown target 'v9'"):
        smalti.estimate(layer, X, W, target="v9")


def test_leaves_that_are_not_arrays_are_fixed():
    def model(parameters, x, repeats, *, mode):
        assert mode == "train"
        return lax.fori_loop(0, repeats, lambda _, x: parameters["activation"](x @ parameters["w"]), x), parameters

    assert smalti.estimate(model, {"w": W, "activation": jnp.tanh}, X, 5, mode="train").matmul_flops == 5 * LAYER


def test_an_unknown_custom_call_is_listed_once():
    with pytest.warns(CostWarning, match=r"supply it with costs=\{'foreign'") as caught:
        found = smalti.estimate(foreign, X)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert [(each.kind, each.key, each.file) for each in found.unknowns] == [("custom call", "foreign", __file__)]
    assert "'foreign' has an unknown cost" in str(found)


@pytest.mark.parametrize(
    "given",
    [
        Cost(flops=64 * 256),
        Cost(flops=64 * 256.0),
        pl.CostEstimate(flops=64 * 256, transcendentals=0, bytes_accessed=0),
        lambda op: Cost(flops=op.operands[0].size),
    ],
)
def test_a_given_cost_counts_at_each_run(given):
    found = smalti.estimate(foreign, X, costs={"foreign": given})
    assert (found.flops, found.unknowns) == (3 * 64 * 256, ()) and found.unit_seconds["vector"] > 0


def test_a_bad_or_unused_cost_is_reported():
    with pytest.raises(TypeError, match="must be a smalti"):
        smalti.estimate(foreign, X, costs={"foreign": 5})
    with pytest.raises(ValueError, match="seconds must be a number from 0 up"):
        smalti.estimate(foreign, X, costs={"foreign": Cost(seconds=float("nan"))})
    with pytest.warns(CostWarning, match="given for 'foreing', but the program has no such op"):
        smalti.estimate(layer, X, W, costs={"foreing": Cost()})


def test_a_registered_rule_comes_before_the_built_in_one():
    name = "test.registered_layer"
    composite = lax.composite(layer, name)
    assert smalti.estimate(composite, X, W).matmul_flops == LAYER
    COST_RULES.register(name)(lambda op: Cost(matmul_flops=op.results[0].size))
    assert smalti.estimate(composite, X, W).matmul_flops == 64 * 256
    assert smalti.estimate(composite, X, W, costs={name: Cost(matmul_flops=1)}).matmul_flops == 1
    assert smalti.estimate(layer, X, W, costs={"stablehlo.tanh": Cost(transcendentals=9)}).transcendentals == 9
