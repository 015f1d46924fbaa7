"""Any layout to any other, whether or not the solver would choose them."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smalti
from smalti.framework import parse_module
from smalti.layout import VectorLayout

KERNEL = """
func.func @main(%in: memref<{type}>, %out: memref<{type}>) attributes {{dimension_semantics = []}} {{
  %0 = arith.constant 0 : index
  %x = vector.load %in[{zeros}] {{smalti.in_layout = [{nones}], smalti.out_layout = ["{a}"]}} : memref<{type}>, vector<{type}>
  %y = arith.andi %x, %x {{smalti.in_layout = ["{a}", "{a}"], smalti.out_layout = ["{a}"]}} : vector<{type}>
  %z = arith.ori %y, %y {{smalti.in_layout = ["{b}", "{b}"], smalti.out_layout = ["{b}"]}} : vector<{type}>
  vector.store %z, %out[{zeros}] {{smalti.in_layout = ["{c}", {nones}]}} : memref<{type}>, vector<{type}>
  return
}}
"""  # noqa: E501


def random_layout(rng, bits, shape):
    rows = 8 * 32 // bits
    height = rng.choice([rows, rows, 8, 2, 1])
    width = 256 if height < rows and rng.random() < 0.2 else 128
    implicit = rng.choice([(-2,), (-1,)] if len(shape) == 1 else [(), (), (), (-2,)])
    offsets = (rng.choice([0, rng.randrange(size)]) for size in (height, rows * 128 // height))
    return VectorLayout(bits, tuple(offsets), (height, width), implicit)


def check(seed):
    rng = random.Random(seed)
    bits = rng.choice([32, 32, 16, 8, 4])
    shape = (*[rng.randint(1, 3), rng.randint(1, 20)][rng.randrange(3) :], rng.choice([1, 5, 128, 130, 300]))
    a, b, c = (random_layout(rng, bits, shape) for _ in range(3))
    lists = {"zeros": ", ".join(["%0"] * len(shape)), "nones": ", ".join(['"none"'] * (len(shape) + 1))}
    text = KERNEL.format(type="x".join([*map(str, shape), f"i{bits}"]), a=a, b=b, c=c, **lists)
    x = np.random.default_rng(seed).integers(-(1 << bits - 1), 1 << bits - 1, shape).astype(jnp.dtype(f"int{bits}"))
    kernel = smalti.as_tpu_kernel(parse_module(text), jax.ShapeDtypeStruct(shape, x.dtype))
    chip = rng.choice(["v4", "v5e"])
    passes = ",".join(
        f"{name}{{target={chip}}}" for name in ("infer-memref-layout", "insert-relayouts", "apply-vector-layout")
    )
    got = smalti.interpret(kernel, chip, compiled=False, pipeline=f"{passes},check-lowered{{target={chip}}}")(x)
    np.testing.assert_array_equal(np.asarray(got).astype(int), x.astype(int), f"{shape}: {a} to {b} to {c}")


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 400))])
def test_values_survive(seed):
    check(seed)
