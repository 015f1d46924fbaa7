"""Pallas writes `!=` as `arith.cmpf one` when it has no TPU, and a chip compares that unordered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.framework import parse_module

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
