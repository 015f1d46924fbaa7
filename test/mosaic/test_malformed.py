"""IR that MLIR's verifier takes, but that means nothing, gets an error at its line from every reader."""

import pytest

from smalti.executor import VerifyExecution
from smalti.framework import CompileError, Pipeline, parse_module

VMEM = "#tpu.memory_space<vmem>"
KERNEL = """func.func @k(%in: {ref}) {{
  %0 = arith.constant 0 : index
  %a = arith.constant dense<1.0> : vector<128x128xf32>
  {op}
  return
}}"""
STORE = f"vector.store %b, %in[%0, %0] : memref<128x128xf32, {VMEM}>, vector<128x128xf32>"


def product(numbers):
    vector = "vector<128x128xf32>"
    attribute = f"dimension_numbers = #tpu.dot_dimension_numbers<{numbers}>, transpose_lhs_hint = false"
    op = f'%b = "tpu.matmul"(%a, %a, %a) {{{attribute}}} : ({vector}, {vector}, {vector}) -> {vector} {STORE}'
    return KERNEL.format(ref=f"memref<128x128xf32, {VMEM}>", op=op)


def tiled(tiling):
    ref, plain = f"memref<16x256xf32, #tpu.tiled<{tiling}>, {VMEM}>", f"memref<16x256xf32, {VMEM}>"
    op = f"%e = tpu.erase_memref_layout %in : {ref} -> {plain} %v = arith.constant dense<1.0> : vector<16x256xf32> "
    return KERNEL.format(ref=ref, op=f"{op} vector.store %v, %e[%0, %0] : {plain}, vector<16x256xf32>")


def first_error(text, pipeline, *instruments):
    with pytest.raises(CompileError) as raised:
        Pipeline.parse(pipeline).run(parse_module(text, name="k.mlir"), instruments)
    assert raised.value.__cause__ is None, "a pass crashed"
    return next(found for found in raised.value.diagnostics if found.severity == "error")


@pytest.mark.parametrize("text", [product("[1], [0], [0], [1], [0, 0, 1, 1], [], []"), tiled("(8,128),[2,1]")])
def test_the_well_formed_kernels_pass(text):
    assert Pipeline.parse("cost-annotate,mosaic-pipeline").run(parse_module(text), [VerifyExecution()]) == []


@pytest.mark.parametrize("pipeline", ["mosaic-pipeline", "cost-annotate"])
@pytest.mark.parametrize(
    "numbers",
    [
        "[1], [-1], [0], [1], [0, 0, 1, 1], [], []",
        "[-1], [0], [0], [1], [0, 0, 1, 1], [], []",
        "[1], [2], [0], [1], [0, 0, 1, 1], [], []",
        "[1], [0], [0], [1], [0, 0, 1, -1], [], []",
    ],
)
def test_a_dimension_that_a_product_lacks(numbers, pipeline):
    assert first_error(product(numbers), pipeline).source.line == 4


@pytest.mark.parametrize("instruments", [[], [VerifyExecution()]])
@pytest.mark.parametrize("pipeline", ["mosaic-pipeline", "cost-annotate"])
@pytest.mark.parametrize("tiling", ["(16,128)(2,1),[2,1]", "(8,128),[1,1]"])
def test_a_tiling_that_contradicts_its_type(tiling, pipeline, instruments):
    error = first_error(tiled(tiling), pipeline, *instruments)
    assert "contradicts its type" in error.message
    assert error.source.line == 1
