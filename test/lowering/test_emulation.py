"""What `canonicalize-mosaic` spells out, against NumPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.framework import parse_module

EMULATED = ["float16", "float8_e4m3", "float8_e3m4", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"]


def run(op, *args, target="v5e"):
    def kernel(*refs):
        refs[-1][...] = op(*(ref[...] for ref in refs[:-1]))

    return np.asarray(
        smalti.interpret(pl.pallas_call(kernel, jax.eval_shape(op, *args)), target, compiled=False)(*args)
    )


def every_value(dtype):
    bits = ml_dtypes.finfo(dtype).bits
    return np.arange(1 << bits).astype(f"uint{max(bits, 8)}").view(dtype)


def in_rows(values):
    return np.resize(values, (-(-len(values) // 128), 128))


def assert_same_floats(got, expected):
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("name", EMULATED)
def test_every_float_widens_exactly(name):
    x = in_rows(every_value(jnp.dtype(name)))
    assert_same_floats(run(lambda x: x.astype(jnp.float32), x), x)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
@pytest.mark.parametrize("name", EMULATED)
def test_floats_round_to_the_nearest_even(name):
    dtype = jnp.dtype(name)
    exact = np.unique(every_value(dtype).astype(np.float32))
    exact = exact[np.isfinite(exact)]
    ties = np.append((exact[1:] + exact[:-1]) / 2, 1.5 * exact[-1] - 0.5 * exact[-2])[:: -1 - len(exact) // 2000]
    odd_ones = [0.0, -0.0, 1e-30, -1e-30, 1e30, -np.inf, *[np.nan] * ("float4" not in name)]
    x = in_rows(
        np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), odd_ones]).astype(np.float32)
    )
    assert_same_floats(run(lambda x: x.astype(dtype), x), x.astype(dtype))


@pytest.mark.parametrize(("target", "dtype"), [("7x", "int8"), ("v4", "int16"), ("v5e", "int32")])
def test_integer_matmuls_are_exact_without_the_unit(target, dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    x, y = (rng.integers(limits.min, limits.max, shape, dtype) for shape in ((9, 1100), (1100, 5)))
    x[0], y[:, 0], x[1], y[:, 1] = limits.min, limits.min, -1, -1
    got = run(lambda x, y: jnp.dot(x, y, preferred_element_type=jnp.int32), x, y, target=target)
    np.testing.assert_array_equal(got, x.astype(np.int32) @ y.astype(np.int32))


FLOATS = np.array([0.0, -0.0, 1e-6, -0.3, 0.7, 2.0, -8.0, 30.0, np.inf, -np.inf, np.nan], np.float32)
INTEGERS = np.array([0, 1, -1, 2, -7, 7, 96, 65535, 1 << 30, -(1 << 31), (1 << 31) - 1], np.int32)


def unsigned(x):
    return x.view(np.uint32).astype(np.uint64)


def compared(test):
    return f"%m = arith.cmpf {test}, %x, %y : !v\n%r = arith.select %m, %x, %y : vector<11x11xi1>, !v"


@pytest.mark.filterwarnings("ignore:divide", "ignore:invalid", "ignore:overflow")
@pytest.mark.parametrize(
    ("text", "values", "reference"),
    [
        ("%r = arith.maxnumf %x, %y : !v", FLOATS, np.fmax),
        ("%r = math.copysign %x, %y : !v", FLOATS, np.copysign),
        ("%r = math.expm1 %x : !v", FLOATS, lambda x, y: np.expm1(x)),
        ("%r = math.log2 %x : !v", FLOATS, lambda x, y: np.log2(x)),
        ("%r = math.cbrt %x : !v", FLOATS, lambda x, y: np.cbrt(x)),
        (compared("ult"), FLOATS, lambda x, y: np.where(~(x >= y), x, y)),
        (compared("ueq"), FLOATS, lambda x, y: np.where((x < y) | (x > y), y, x)),
        (compared("uno"), FLOATS, lambda x, y: np.where(np.isnan(x) | np.isnan(y), x, y)),
        ("%r = arith.minui %x, %y : !v", INTEGERS, lambda x, y: np.minimum(unsigned(x), unsigned(y))),
        ("%r = arith.floordivsi %x, %y : !v", INTEGERS[1:-2], np.floor_divide),
        ("%r = arith.ceildivsi %x, %y : !v", INTEGERS[1:-2], lambda x, y: -(-x // y)),
        ("%r = math.cttz %x : !v", INTEGERS, lambda x, y: np.bitwise_count(unsigned((x - 1) & ~x))),
        ("%l, %r = arith.mului_extended %x, %y : !v", INTEGERS, lambda x, y: unsigned(x) * unsigned(y) >> 32),
        ("%l, %r = arith.mulsi_extended %x, %y : !v", INTEGERS, lambda x, y: x.astype(np.int64) * y >> 32),
    ],
)
def test_ops_that_the_chip_lacks(text, values, reference):
    x, y = (side.copy() for side in np.meshgrid(*[np.resize(values, 11)] * 2))
    element = "f32" if values.dtype == np.float32 else "i32"
    module = parse_module(f"""
        !v = vector<11x11x{element}>
        !m = memref<11x11x{element}>
        func.func @main(%a: !m, %b: !m, %out: !m) attributes {{dimension_semantics = []}} {{
          %0 = arith.constant 0 : index
          %x = vector.load %a[%0, %0] : !m, !v
          %y = vector.load %b[%0, %0] : !m, !v
          {text}
          vector.store %r, %out[%0, %0] : !m, !v
          return
        }}""")
    got = smalti.interpret(smalti.as_tpu_kernel(module, jax.ShapeDtypeStruct(x.shape, x.dtype)), compiled=False)(x, y)
    np.testing.assert_allclose(got, reference(x, y).astype(x.dtype), rtol=1e-6 * (element == "f32"))
