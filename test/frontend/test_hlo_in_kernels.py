"""The values of `hlo-to-mosaic`, against XLA's for the same StableHLO."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import smalti
from smalti.framework import parse_module
from workloads.case import Case, data

f32, bf16, i32, u32, i8, u8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.uint32, jnp.int8, jnp.uint8
EVEN = lax.RoundingMethod.TO_NEAREST_EVEN

# Each has an input type, and gives a matrix.
FUNCTIONS = {
    "softmax": (f32, jax.nn.softmax),
    "activations": (f32, lambda x: jax.nn.sigmoid(x) + jnp.tanh(x) * jnp.sign(x) - lax.clamp(-1.0, -x, 2.0)),
    "rounding": (f32, lambda x: jnp.floor(x / 3) + lax.round(x / 2, EVEN) + lax.round(x / 2) * jnp.isfinite(1 / x)),
    "signed": (i32, lambda x: lax.div(x, 3) * lax.rem(x, 5) + (~x >> 1) + (abs(x) << 2)),
    "unsigned": (u32, lambda x: lax.div(x, u32(3)) + (x >> 3) + jnp.maximum(x, 5) + (x > 5)),
    "casts": (i8, lambda x: x.astype(u8).astype(f32) + x.astype(bf16) + x.astype(bool)),
    "bitcast": (f32, lambda x: lax.bitcast_convert_type(x, i32)),
    "unsigned_reductions": (u32, lambda x: x.max(0)[None] - x.min(1)[:, None] + x.sum()),
    "mask_reductions": (f32, lambda x: ((x > 6).any(0) ^ (x > -8).all(1)[:, None]).astype(i32)),
    "movement": (bf16, lambda x: jnp.concatenate([x[2:, 1:].T, x.reshape(36, 10)[:35]], 1)),
    "broadcast_in_dim": (i32, lambda x: (x[:, None] * jnp.arange(3)[:, None]).sum(1)),
    "constant": (i32, lambda x: x + jnp.array([i * i for i in range(36)])),
    "dot": (bf16, lambda x: jnp.dot(x.T, x, preferred_element_type=f32)),
    "batched_dot": (f32, lambda x: jnp.einsum("qhd,khd->hqk", *[x.reshape(10, 4, 9)] * 2).reshape(40, 10)),
    "unsigned_dot": (u8, lambda x: jnp.dot(x, x.T, preferred_element_type=i32)),
}


def kernel_around(fn, x):
    """A kernel that loads `x`, applies the StableHLO of `fn` and stores the result."""
    program = parse_module(jax.jit(fn).lower(x).as_text())
    block = program.body.operations[0].entry_block
    *body, returned = block
    result = returned.operands[0]
    tensors = [str(value.type) for value in (block.arguments[0], result)]
    vectors = [re.sub("xui", "xi", tensor).replace("tensor", "vector") for tensor in tensors]
    refs = [vector.replace("vector", "memref").replace(">", ", #tpu.memory_space<vmem>>") for vector in vectors]
    lines = "\n".join(map(str, body))
    return f"""
        func.func @kernel(%x: {refs[0]}, %o: {refs[1]}) {{
          %zero = arith.constant 0 : index
          %in = vector.load %x[%zero, %zero] : {refs[0]}, {vectors[0]}
          %arg0 = builtin.unrealized_conversion_cast %in : {vectors[0]} to {tensors[0]}
          {lines}
          %out = builtin.unrealized_conversion_cast {result.get_name()} : {tensors[1]} to {vectors[1]}
          vector.store %out, %o[%zero, %zero] : {refs[1]}, {vectors[1]}
          return
        }}"""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(name):
    dtype, fn = FUNCTIONS[name]
    x = data((10, 36), i32).astype(dtype)
    out = jax.eval_shape(fn, x)
    case = Case(smalti.as_tpu_kernel(kernel_around(fn, x), out), (x,), jax.jit(fn), 1e-6 if out.dtype == f32 else 0)
    case.check(smalti.interpret(case.fn)(x))
