"""Pallas writes `!=` as `arith.cmpf one` when it has no TPU, and a chip compares that unordered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.framework import Pipeline, parse_module

X = np.resize(np.array([np.nan, 1, 2], np.float32), (8, 128))
FLAGS = jax.ShapeDtypeStruct(X.shape, np.int32)
KERNEL = """
    !v = vector<8x128xf32>
    !flags = vector<8x128xi32>
    func.func @main(%in: memref<8x128xf32>, %out: memref<8x128xi32>) attributes {dimension_semantics = []} {
      %0 = arith.constant 0 : index
      %x = vector.load %in[%0, %0] : memref<8x128xf32>, !v
      %ones = arith.constant dense<1.0> : !v
      %differs = arith.cmpf one, %x, %ones : !v
      %flags = arith.extui %differs : vector<8x128xi1> to !flags
      vector.store %flags, %out[%0, %0] : memref<8x128xi32>, !flags
      return
    }"""
CONSTANT_NAN = KERNEL.replace(
    "%differs = arith.cmpf one, %x, %ones : !v",
    """%nan = arith.constant 0x7FC00000 : f32
      %second = vector.extract %x[0, 1] : f32 from !v
      %flag = arith.cmpf one, %second, %nan : f32
      %differs = vector.broadcast %flag : i1 to vector<8x128xi1>""",
)


@pytest.mark.parametrize("numerics", ["chip", "exact"])
def test_a_nan_differs_from_a_number(mode, numerics):
    got = smalti.interpret(smalti.as_tpu_kernel(parse_module(KERNEL), FLAGS), numerics=numerics, **mode)(X)
    np.testing.assert_array_equal(got, X != 1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_isnan_works_in_a_kernel_from_lower(dtype):
    def kernel(x, out):
        out[...] = jnp.isnan(x[...]).astype(jnp.int32)

    x = X.astype(dtype)
    module = smalti.lower(pl.pallas_call(kernel, FLAGS), x).kernels[0].module
    np.testing.assert_array_equal(smalti.interpret(smalti.as_tpu_kernel(module, FLAGS))(x), np.isnan(X))


@pytest.mark.parametrize("pipeline", ["mosaic-pipeline", "canonicalize", "sccp"])
def test_folding_keeps_the_meaning(pipeline):
    kernel = smalti.as_tpu_kernel(parse_module(CONSTANT_NAN), FLAGS)
    assert smalti.interpret(kernel, pipeline=pipeline, compiled=False)(X).all()


def test_folding_keeps_the_spelling_that_older_compilers_need():
    Pipeline.parse("canonicalize").run(module := parse_module(KERNEL))
    assert "arith.cmpf one" in str(module)


@pytest.mark.parametrize(("test", "expected"), [("one", X == 1), ("ueq", X == 2)])
def test_folding_a_negation_keeps_the_meaning(test, expected):
    negated = f"""%holds = arith.cmpf {test}, %x, %ones : !v
      %true = arith.constant dense<true> : vector<8x128xi1>
      %differs = arith.xori %holds, %true : vector<8x128xi1>"""
    module = parse_module(KERNEL.replace("%differs = arith.cmpf one, %x, %ones : !v", negated))
    got = smalti.interpret(smalti.as_tpu_kernel(module, FLAGS), pipeline="canonicalize,canonicalize", compiled=False)(X)
    np.testing.assert_array_equal(got, expected)
