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
from smalti.framework import CompileError, Pass, PatternPass, Pipeline, parse_module, pattern, walk
from workloads import kernels

SCALE = (Path(__file__).parents[2] / "examples/scale.mlir").read_text()
SIGNS = "subf", "addf"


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


def rewritten(kind, op, rewrite):
    """Verifies a rewrite of `op`, in which `%x` is an input and `%c` is ten."""
    ref, vector = f"memref<8x128x{kind}>", f"vector<8x128x{kind}>"
    module = parse_module(f"""func.func @k(%in: {ref}, %out: {ref}) {{
      %0 = arith.constant 0 : index
      %c = arith.constant dense<{"10" if kind[0] == "i" else "10.0"}> : {vector}
      %x = vector.load %in[%0, %0] : {ref}, {vector}
      %y = {op} : {vector}
      vector.store %y, %out[%0, %0] : {ref}, {vector}
      return
    }}""")
    method = pattern(op.split()[0])(lambda _, b, op: rewrite(b, op.operands[0]))
    return verify(module, type("Rewrite", (PatternPass,), {"method": method, "repeats": False})())


@pytest.mark.parametrize(
    ("kind", "op", "rewrite"),
    [
        ("i32", "arith.divsi %x, %c", lambda b, x: b("subi", b("shrsi", b("muli", x, 26), 8), b("shrsi", x, 31))),
        ("i32", "arith.maxsi %x, %c", lambda b, x: b.select(b.compare("slt", b("subi", x, 10), 0), 10, x)),
        ("i32", "arith.addi %x, %c", lambda b, x: b.cast("fptosi", b("addf", b.cast("sitofp", x, "f32"), 10), "i32")),
        ("f32", "arith.maximumf %x, %c", lambda b, x: b.select(b.compare("ogt", x, 10), x, 10)),
        ("f32", "math.absf %x", lambda b, x: b("math.sqrt", b("mulf", x, x))),
        ("f32", "math.tanh %x", lambda b, x: b("divf", *(b(s, b("math.exp", b("addf", x, x)), 1) for s in SIGNS))),
        ("bf16", "math.trunc %x", lambda b, x: b.cast("sitofp", b.cast("fptosi", x, "i32"), "bf16")),
    ],
    ids=["magic number", "least integer", "long integers", "nan", "huge floats", "overflowing exp", "through integers"],
)
def test_a_rewrite_that_is_right_only_for_small_numbers_is_caught(kind, op, rewrite):
    with pytest.raises(CompileError, match="Rewrite changes the results of @k"):
        rewritten(kind, op, rewrite)


@pytest.mark.parametrize(
    ("kind", "op", "rewrite"),
    [
        ("i32", "arith.muli %x, %c", lambda b, x: b("addi", b("shli", x, 3), b("shli", x, 1))),
        ("f32", "arith.divf %x, %c", lambda b, x: b("mulf", x, 0.1)),
        ("f32", "math.exp %x", lambda b, x: b("math.exp2", b("mulf", x, np.log2(np.e)))),
    ],
)
def test_a_rewrite_that_only_rounds_otherwise_passes(kind, op, rewrite):
    assert rewritten(kind, op, rewrite) == []
