"""Casts, elementwise primitives, reductions, sorts, matmuls and convolutions."""

import dataclasses
import inspect

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from workloads.case import Case
from workloads.extensions.sweeping import NUMBERS, TYPES, awkward, on_values, small, sweep
from workloads.primitives import FLOATS, values

FORMS = {"vector": lambda x: x, "scalar": lambda x: x[1, 2]}


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


@sweep("convert_element_type", types=[FLOATS[1:3], FLOATS[2:0:-1], FLOATS[3:5], FLOATS[4:2:-1]])
def between_floats(types):
    return on_values(lambda x: x.astype(types[1]), awkward(types[0], (5, 9)))


@sweep(
    "bitcast_convert_type", types=[("float32", "uint8"), ("int32", "bfloat16"), ("int16", "int8"), ("uint8", "int4")]
)
def split_and_join(types):
    def op(x):
        pieces = lax.bitcast_convert_type(x, types[1])
        whole = lax.bitcast_convert_type(pieces, x.dtype)
        return lax.bitcast_convert_type(pieces, f"uint{8 * x.dtype.itemsize // pieces.shape[-1]}"), whole

    return on_values(op, awkward(types[0], (5, 9)))


@sweep("iota", dtype=["float32", "bfloat16", "float8_e5m2", "uint8"], axis=[0, 1])
def counting(dtype, axis):
    return on_values(lambda _: lax.broadcasted_iota(dtype, (3, 300), axis), small("int32", (1, 1)))


@sweep(
    op={
        "logistic": (lax.logistic, "float32"),
        "expm1": (lax.expm1, "float32"),
        "erf_inv": (lambda x: lax.erf_inv(x / 4), "bfloat16"),
        "is_finite": (lax.is_finite, "float16"),
        "population_count": (lax.population_count, "uint32"),
    },
    form=FORMS,
)
def unary(op, form):
    function, dtype = op
    tolerance = {"float32": 1e-6, "bfloat16": 1e-2}.get(dtype, 0)
    x = values(dtype, 45, 0, not tolerance).reshape(5, 9)
    return on_values(lambda x: function(form(x)), x, tolerance=tolerance)


@sweep("reduce_precision", dtype=FLOATS, kept=[(8, 23), (8, 7), (5, 2), (3, 3), (4, 2), (2, 0), (1, 1), (11, 4)])
def rounding(dtype, kept):
    x = awkward(dtype, (5, 24))
    x[0, :4] = 3e-5, -1.1e-5, 6.2e-5, 0.02  # The first two are subnormal in f16.
    return on_values(lambda x: [lax.reduce_precision(y, *kept) for y in (x, x[0, 0], x[0, 3], x[1, 2])], x)


@sweep("mulhi", dtype=["int16", "uint16", "int8", "uint8"])
def high_half(dtype):
    return on_values(lax.mulhi, awkward(dtype, (5, 9)), awkward(dtype, (5, 9), 1))


@sweep(op={name: getattr(lax, name) for name in ("max", "min", "eq", "ne", "lt", "le", "gt", "ge")})
def of_masks(op):
    return on_values(lambda x, y: (op(x, y[:1]), op(x, y[0, 0])), awkward("bool", (5, 9)), awkward("bool", (5, 9), 1))


@sweep("select_n", dtype=["float32", "int8", "bool"], form=FORMS)
def of_four(dtype, form):
    which = np.arange(45, dtype=np.int32).reshape(5, 9) % 6 - 1
    cases = [awkward(dtype, (5, 9), seed) for seed in range(4)]
    return on_values(lambda which, *cases: lax.select_n(form(which), *cases), which, *cases)


@sweep(op={"eq_to": lax.eq_to_p, "le_to": lax.le_to_p, "lt_to": lax.lt_to_p}, dtype=["float32", "bfloat16", "uint32"])
def total_order(op, dtype):
    x = awkward(dtype, (1, 24))
    return on_values(op.bind, np.repeat(x, 24, 0), np.repeat(x.T, 24, 1))


def reduced(op, dtype, axes):
    x = (awkward if op in (lax.reduce_max, lax.reduce_min) else small)(dtype, (3, 5, 7))
    if is_float(dtype):  # Sums and products should be exact, and only some extremes NaN.
        x = np.where(np.isnan(x) & (np.arange(7) > 0), x.dtype.type(-1), x) if np.isnan(x).any() else np.sign(x)
    return on_values(lambda x: op(x, axes), x)


AXES = [(), (2,), (0, 1), (0, 1, 2)]
sweep(op={op.__name__: op for op in (lax.reduce_max, lax.reduce_min)}, dtype=TYPES[2:], axes=AXES)(reduced)
sweep(op={op.__name__: op for op in (lax.reduce_sum, lax.reduce_prod)}, dtype=NUMBERS[2:], axes=AXES[1:])(reduced)
BITWISE = {op.__name__: op for op in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)}
sweep(op=BITWISE, dtype=["uint32", "int8", "bool"], axes=AXES[1:])(reduced)


@sweep(
    op={"argmax": lax.argmax, "argmin": lax.argmin},
    types=[*((dtype, "int32") for dtype in ("float16", *TYPES[2:])), ("float32", "uint8"), ("bfloat16", "uint32")],
    place=[((12, 140), 1), ((12, 5), 0), ((20,), 0)],
)
def with_ties(op, types, place):
    (shape, axis), (dtype, index_dtype) = place, types
    x = awkward(dtype, shape)
    if is_float(dtype) and x.ndim == 2:  # Some lines have no NaN, and the extreme of some is a zero of either sign.
        lines = np.moveaxis(x, axis, 1)
        lines[:3] = np.where(np.isnan(lines[:3]), 0, lines[:3])
        lines[0] = np.resize(np.array([-0.0, 0.0, 0.0, -0.0], x.dtype), shape[axis])
    return on_values(lambda x: op(x, axis, index_dtype), x)


@sweep(
    op={op.__name__: op for op in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)},
    dtype=["float32", "bfloat16", "uint32", "int8"],
    axis=[0, 1],
    reverse=[False, True],
)
def running(op, dtype, axis, reverse):
    x = (awkward if op in (lax.cummax, lax.cummin) else small)(dtype, (5, 11))
    return on_values(lambda x: op(x, axis, reverse), x)


@sweep("sort", dtype=TYPES, place=[((3, 13), 1), ((6, 2), 0)], keys=[1, 2])
def with_payload(dtype, place, keys):
    shape, axis = place
    position = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    return on_values(
        lambda *xs: lax.sort(xs, axis, True, keys), awkward(dtype, shape), awkward("int8", shape), position
    )


@sweep("sort", shape=[(1,), (24,), (2, 3, 4)])
def unstable(shape):
    return on_values(lambda x: lax.sort(x, 0, is_stable=False), awkward("float32", shape))


@sweep("top_k", dtype=NUMBERS, place=[((3, 24), 1, 4), ((5, 7), 0, 5)])
def largest(dtype, place):
    shape, axis, k = place
    return on_values(lambda x: lax.top_k(x, k, axis=axis), awkward(dtype, shape))


if "is_stable" in inspect.signature(lax.top_k).parameters:

    @sweep("top_k", dtype=["float32", "bfloat16"])
    def of_few_finite(dtype):
        """Checks only the elements at the indices, since any order of equal elements is right."""

        def op(x):
            largest, at = lax.top_k(x, 4, is_stable=False)
            return largest, jnp.take_along_axis(x, at, 1, mode="promise_in_bounds")

        return on_values(op, np.where(np.eye(3, 8) > 0, 1, -np.inf).astype(jnp.dtype(dtype)))


MATMULS = {
    "matrices": ((5, 12), (12, 7), (((1,), (0,)), ((), ()))),
    "by_a_row": ((5, 12), (1, 12), (((1,), (1,)), ((), ()))),
    "vectors": ((12,), (12,), (((0,), (0,)), ((), ()))),
    "outer": ((5,), (2, 3), (((), ()), ((), ()))),
    "scattered": ((3, 2, 5, 4), (4, 6, 2, 3), (((3, 0), (0, 3)), ((1,), (2,)))),
}
MATMUL_TYPES = [
    ("float32", "float32", "float32"),
    ("bfloat16", "bfloat16", "bfloat16"),
    ("float16", "float16", "float16"),
    ("bfloat16", "uint8", "float32"),
    ("int8", "int8", "int8"),
    ("int32", "int32", "int32"),
    ("uint8", "int8", "int32"),
    ("uint32", "uint32", "uint32"),
    ("uint32", "uint32", "float32"),
    ("uint16", "uint16", "float32"),
    ("bool", "bool", "bool"),
    ("bool", "bool", "int32"),
    ("bool", "float32", "float32"),
]


@sweep("dot_general", types=MATMUL_TYPES, form=MATMULS)
def of_types(types, form):
    sides = (small(dtype, shape, seed) for seed, (dtype, shape) in enumerate(zip(types[:2], form[:2], strict=True)))
    tolerance = 1e-6 if types[2] == "float32" else 0
    return on_values(lambda x, y: lax.dot_general(x, y, form[2], None, types[2]), *sides, tolerance=tolerance)


@sweep(
    "dot_general",
    dtype=["float32", "float16", "int16", "int32"],
    precision=["highest", ("default", "highest")],
    form={name: MATMULS[name] for name in ("matrices", "by_a_row", "scattered")},
)
def precise(dtype, precision, form):
    """Multiplies values that need more bits than bf16 has."""
    x, y = (np.random.default_rng(0).integers(-999, 999, shape).astype(dtype) for shape in form[:2])
    return on_values(lambda x, y: lax.dot_general(x, y, form[2], precision, jnp.float32), x, y, tolerance=1e-6)


def long_matmul(x, y):
    return jnp.dot(x[0].T, y[..., 0].T, preferred_element_type=jnp.int16)


def long_convolution(x, y):
    return lax.conv(x, y, (1,), "VALID", preferred_element_type=jnp.int32)


@sweep(op={"dot_general": long_matmul, "conv_general_dilated": long_convolution})
def long_int8_sums(op):
    """Makes sums that pass 2^24, where a 7x's own sums of integers round."""
    x, y = (
        np.random.default_rng(0).integers(120, 128, shape).astype(np.int8) for shape in ((1, 1280, 4), (4, 1280, 1))
    )
    return dataclasses.replace(on_values(op, x, y), chip="7x")


GEOMETRIES = {
    "same": {"window_strides": (1, 2), "padding": "SAME"},
    "dilated": {"window_strides": (1, 1), "padding": [(2, -1), (0, 1)], "lhs_dilation": (2, 1), "rhs_dilation": (1, 2)},
}


@sweep(
    "conv_general_dilated",
    types=[
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("int8", "int32"),
        ("uint8", "uint8"),
        ("int16", "float32"),
    ],
    geometry=GEOMETRIES,
    groups=[(1, 1), (2, 1), (1, 2)],
    layout={"NHWC": ("NHWC", "HWIO", "NHWC"), "mixed": ("NHWC", "WHIO", "CWNH")},
)
def in_two_dimensions(types, geometry, groups, layout):
    def op(x, w):
        counts = {"feature_group_count": groups[0], "batch_group_count": groups[1]}
        return lax.conv_general_dilated(
            x, w, **geometry, **counts, dimension_numbers=layout, preferred_element_type=types[1]
        )

    x, w = small(types[0], (2, 3, 4, 4)), small(types[0], (2, 2, 4 // groups[0], 4), 1)
    return on_values(op, x, w, tolerance=1e-6 if types[0] == "int16" else 0)


if hasattr(pltpu, "conv"):

    @sweep("conv", reverse=[False, True], dtype=["float32", "int8"])
    def with_an_accumulator(reverse, dtype):
        options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "padding": "SAME", "window_strides": (2,)}
        total = small("float32" if dtype == "float32" else "int32", (2, 3, 5))

        def reference(x, w, total):
            w = w[::-1] if reverse else w
            return total + lax.conv_general_dilated(x, w, **options, preferred_element_type=total.dtype)

        def op(x, w, total):
            return pltpu.conv(x, w, total, window_reversal=(reverse,), **options, preferred_element_type=total.dtype)

        case = on_values(op, small(dtype, (2, 6, 4)), small(dtype, (3, 4, 5), 1), total)
        return Case(case.fn, case.args, reference)


WINDOWS = {
    "pool": ((2, 3), (2, 2), "SAME"),
    "dilated": ((2, 2), (1, 3), [(3, 0), (-1, 2)], (2, 1), (1, 2)),
}


@sweep(
    op={"reduce_window_sum": lax.add, "reduce_window_max": lax.max, "reduce_window_min": lax.min},
    dtype=["float32", "bfloat16", "uint32", "int8"],
    window=WINDOWS,
)
def sliding(op, dtype, window):
    low, high = (-np.inf, np.inf) if is_float(dtype) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    start = np.array({lax.add: 0, lax.max: low, lax.min: high}[op], jnp.dtype(dtype))
    x = (small if op is lax.add else awkward)(dtype, (5, 11))
    return on_values(lambda x: lax.reduce_window(x, start, op, *window), x)
