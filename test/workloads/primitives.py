"""Each elementwise primitive and cast that Pallas lowers, at each type, on edge values.

A case applies its primitive to vectors, whose rank cycles from 1 to 5, or to scalars.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from workloads.case import Case

FLOATS = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
RARE_FLOATS = ["float8_e4m3b11fnuz", "float8_e8m0fnu", "float4_e2m1fn"]
SIGNED, UNSIGNED = ["int32", "int16", "int8", "int4"], ["uint32", "uint16", "uint8", "uint4"]
INTEGERS, MASKS = SIGNED + UNSIGNED, ["bool"]
NUMBERS = FLOATS + INTEGERS
SHAPES = [(150,), (9, 130), (2, 3, 40), (2, 1, 17, 5), (2, 1, 2, 3, 20)]
SCALARS = 12


def constant(x, value):
    return jnp.asarray(value, x.dtype)


def nonzero(y):
    """Returns divisors with no zero, since the hardware decides what a division by zero gives."""
    return lax.select(y == constant(y, 0), lax.full_like(y, 3), y)


def distance(y):
    """Returns shift amounts below the type's width, since the hardware decides what larger ones give."""
    return y & constant(y, jnp.iinfo(y.dtype).bits - 1)


def compare(x, y):
    results = (x == y, x != y, x < y, x <= y, x > y, x >= y)
    return sum(result.astype(jnp.int32) << place for place, result in enumerate(results))


def unary(op):
    return lambda x, _: op(x)


def from_lax(names, types, adapt=lambda op: op):
    """Returns entries of the table below, for those of the named functions that this version of `lax` has."""
    return {name: (types, adapt(getattr(lax, name))) for name in names.split() if hasattr(lax, name)}


# A name, the types to try, and a function of two arrays.
EXACT = {
    **from_lax("add sub mul", NUMBERS),
    **from_lax("max min", NUMBERS + MASKS),
    **from_lax("neg sign square", NUMBERS, unary),
    **from_lax("abs", FLOATS + SIGNED[:3], unary),
    **from_lax("floor ceil round is_finite", FLOATS, unary),
    **from_lax("nextafter", ["float32"]),
    **from_lax("bitwise_and bitwise_or bitwise_xor", INTEGERS + MASKS),
    **from_lax("bitwise_not", INTEGERS + MASKS, unary),
    **from_lax("clz", INTEGERS, unary),
    **from_lax("population_count", SIGNED[:3] + UNSIGNED, unary),  # JAX 0.10.2's XLA miscounts an int4.
    **from_lax("mulhi", ["int32", "uint32", "int16", "uint16", "int8"]),
    **from_lax("div rem", INTEGERS, lambda op: lambda x, y: op(x, nonzero(y))),
    **from_lax(
        "shift_left shift_right_logical shift_right_arithmetic", INTEGERS, lambda op: lambda x, y: op(x, distance(y))
    ),
    "floor_divide": (SIGNED[:3], lambda x, y: x // nonzero(y) + x % nonzero(y)),
    "cube": (INTEGERS, lambda x, _: x**3),
    "compare": (NUMBERS + MASKS, compare),
    "select": (NUMBERS + MASKS, lambda x, y: lax.select(y.astype(jnp.float32) > 0, x, y)),
    "clamp": (NUMBERS, lambda x, y: lax.clamp(constant(x, 1), x, lax.max(y, constant(x, 2)))),
    "round_to_even": (FLOATS, unary(jnp.round)),
    "is_nan": (FLOATS, unary(jnp.isnan)),
    "copy_sign": (FLOATS[:3], jnp.copysign),
    "reduce_precision": (FLOATS[:2], lambda x, _: lax.reduce_precision(x, 5, 3)),
}
CLOSE = {
    **from_lax("exp exp2 expm1 log log2 log1p sqrt rsqrt logistic sin cos tan tanh erf", FLOATS[:3], unary),
    **from_lax("atan2 pow", FLOATS[:3]),
    "erf_inv": (FLOATS[:3], lambda x, _: lax.erf_inv(x / 4)),
    "divide": (FLOATS, lax.div),
    "remainder": (FLOATS, lax.rem),
    "integer_pow": (FLOATS[:3], lambda x, _: x**5 + x**-2),
    "power_of_two": (FLOATS[:3], lambda x, _: 2.0**x),
    "power_by_integers": (FLOATS[:1], lambda x, y: lax.pow(x, y.astype(jnp.int32))),
    "activations": (FLOATS[:3], lambda x, _: jax.nn.gelu(x) + jax.nn.silu(x) + jax.nn.relu(x) + jax.nn.softplus(x)),
}


def values(dtype, count, seed, extreme):
    """Returns seeded values, with the type's limits if `extreme`. None is subnormal, since XLA flushes those."""
    rng = np.random.default_rng(seed)
    if dtype == "bool":
        return rng.random(count) < 0.5
    if dtype in INTEGERS:
        info = jnp.iinfo(dtype)
        pool = [info.min, info.max, 0, 1, 2, 7, -1, -3, *rng.integers(info.min, info.max, 8)]
        return rng.permutation(np.resize(pool, count)).astype(jnp.dtype(dtype))
    largest = float(jnp.finfo(dtype).max)
    pool = [np.nan, np.inf, -np.inf, largest, -largest, 0, -0.0, 0.5, -1.5, 2.5] if extreme else []
    pool += list(rng.choice([-1, 1], 14) * rng.uniform(0.25, 3, 14))
    return rng.permutation(np.resize(pool, count)).astype(jnp.dtype(dtype))


def case(op, dtype, shape, exact=True):
    """Returns the case of `op` on arrays of `shape`. Without a shape, `op` gets single elements, in a loop."""

    def on_vectors(x, y, o):
        o[...] = op(x[...], y[...])

    def on_scalars(x, y, o):
        @pl.loop(0, SCALARS)
        def _(i):
            o[i] = jnp.full(o.shape[1:], op(x[i][0, 0], y[i][0, 0]))

    kernel, shape = (on_vectors, shape) if shape else (on_scalars, (SCALARS, 1, 1))
    args = tuple(values(dtype, np.prod(shape), seed, exact).reshape(shape) for seed in range(2))
    tolerance = (
        0 if exact else 8 * float(jnp.finfo(dtype).eps) if dtype == "float32" else 2 * float(jnp.finfo(dtype).eps)
    )
    return Case(pl.pallas_call(kernel, jax.eval_shape(op, *args)), args, jax.jit(op), tolerance)


def casts(source, shape):
    """Returns a case that casts to every type. A float is first brought into the range of an integer type."""
    targets = NUMBERS + MASKS

    def cast(x, target):
        if source not in INTEGERS + MASKS and target in INTEGERS:
            wide, info = x.astype(jnp.float32), jnp.iinfo(target)
            x = lax.select((wide >= float(info.min)) & (wide < float(info.max)), x, lax.full_like(x, 1))
        return x.astype(target)

    def reference(x):
        return [cast(x, target) for target in targets]

    def kernel(x, *outputs):
        for row in range(x.shape[0] if not shape else 1):
            for o, result in zip(outputs, reference(x[row] if shape else x[row][0, 0]), strict=True):
                o[row] = jnp.broadcast_to(result, o.shape[1:])

    def expected(x):
        """Casts as the kernel should. By itself, XLA treats the largest float4 as an infinity."""
        return reference(x if source in INTEGERS + MASKS else lax.optimization_barrier(x.astype(jnp.float32)))

    whole = (1, *shape) if shape else (4, 1, 1)
    x = values(source, np.prod(whole), 0, True).reshape(whole)
    return Case(pl.pallas_call(kernel, jax.eval_shape(reference, x)), (x,), jax.jit(expected))


def _cases():
    shapes = itertools.cycle(SHAPES)
    for name, (dtypes, op) in (EXACT | CLOSE).items():
        for dtype in dtypes:
            yield f"{name}-{dtype}", functools.partial(case, op, dtype, next(shapes), name in EXACT)
        next(shapes)
        for dtype in dtypes:
            if dtype in ("float32", "bfloat16", "int32", "uint32", "int8", "bool"):
                yield f"{name}-{dtype}-scalar", functools.partial(case, op, dtype, (), name in EXACT)
    for dtype in NUMBERS + MASKS + RARE_FLOATS:
        yield f"casts-{dtype}", functools.partial(casts, dtype, next(shapes))
        yield f"casts-{dtype}-scalar", functools.partial(casts, dtype, ())


CASES = dict(_cases())
