"""The differential check, and the signatures that it guesses."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jaxlib.mlir import ir

import smalti
from smalti.executor import VerifyExecution, kernel_signature
from smalti.framework import CompileError, Pass, Pipeline, parse_module, walk
from workloads import kernels

SCALE = (Path(__file__).parents[2] / "examples/scale.mlir").read_text()


class Swap(Pass):
    """Replaces the last op of one name by an op of another."""

    old: str = "arith.mulf"
    new: str = "arith.addf"

    def run(self, op):
        found = [inner for inner in walk(op) if inner.name == self.old][-1]
        with ir.InsertionPoint(found):
            made = ir.Operation.create(self.new, [found.result.type], list(found.operands), loc=found.location)
        found.result.replace_all_uses_with(made.result)
        found.erase()


Swap.name = "test-swap"  # Named in its body, it would be registered.


def verify(module, *passes):
    pipeline = Pipeline([step for each in passes for step in Pipeline.parse(each).steps])
    return pipeline.run(module, [VerifyExecution()])


def kernel_of(name):
    case = kernels.CASES[name]()
    return smalti.lower(case.fn, *case.args).kernels[0].module


def test_the_signature_covers_the_grid():
    inputs, outputs = kernel_signature(kernel_of("transpose"))
    assert [(each.shape, each.dtype) for each in inputs + outputs] == [
        ((512, 768), jnp.bfloat16),
        ((768, 512), jnp.bfloat16),
    ]


@pytest.mark.parametrize("name", ["block_gather", "rope"])
def test_the_lowering_changes_nothing(name):
    assert not [found for found in verify(kernel_of(name), "mosaic-pipeline") if found.severity == "warning"]


def test_the_first_wrong_pass_is_named():
    with pytest.raises(CompileError, match=r"test-swap changes the results of @scale: \d+ of 16384 elements"):
        verify(parse_module(SCALE), "canonicalize", Swap(), "cse")


def test_one_wrong_vreg_is_found():
    with pytest.raises(CompileError, match=r"test-swap changes .* at \[8, 128\]"):
        verify(parse_module(SCALE), "mosaic-pipeline", Swap())


def test_undefined_elements_may_change():
    def kernel(x, o):
        o[:3] = x[:3]

    x = np.ones((10, 36), jnp.bfloat16)
    module = smalti.lower(pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype)), x).kernels[0].module
    assert not [found for found in verify(module, "mosaic-pipeline") if found.severity == "warning"]


def test_a_kernel_that_cannot_run_is_not_passed_in_silence():
    module = parse_module(
        SCALE.replace("%x_ref[%c0, %c0]", "%x_ref[%c1, %c0]").replace(
            "  %zeros =", "  %c1 = arith.constant 1 : index\n  %zeros ="
        )
    )
    (found,) = verify(module, "cse", "canonicalize")
    assert "not verified across cse" in found.message
    assert "out of bounds" in found.notes[0].message
