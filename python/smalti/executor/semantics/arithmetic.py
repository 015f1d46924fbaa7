"""Defines the elementwise ops. Narrow types are computed in 32 bits and rounded once."""

import enum
import operator
from collections.abc import Callable

import ml_dtypes
import numpy as np

from smalti.executor.arrays import Array, Arrays, unsigned
from smalti.executor.program import DecodedOp, bit_width, is_float
from smalti.executor.tables import MEANINGS
from smalti.framework.values import FLOAT_TESTS, INTEGER_TESTS
from smalti.mosaic import Trait, ops_with

Formula = Callable[..., Array]
_F32, _I32, _U32 = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.uint32)


def widen(xp: Arrays, x: Array) -> Array:
    """Extends elements to at least 32 bits, reading integers as signed."""
    if x.dtype.itemsize >= 4:
        return x
    if x.dtype == np.bool_:
        return -x.astype(_I32)
    return x.astype(_F32 if is_float(x.dtype) else _I32)


def widen_unsigned(xp: Arrays, x: Array) -> Array:
    """Extends the raw bits of elements to at least 32, with zeros."""
    bits = xp.to_bits(x)
    return bits if bits.dtype.itemsize >= 4 else bits.astype(_U32)


def narrow(xp: Arrays, x: Array, dtype: np.dtype) -> Array:
    """Rounds a float, or keeps an integer's low bits."""
    if x.dtype == dtype:
        return x
    return x.astype(dtype) if is_float(dtype) or bit_width(dtype) >= 8 else xp.from_bits(x, dtype)


def _divide(xp: Arrays, a: Array, b: Array) -> Array:
    """Divides integers, rounding towards zero. Dividing by zero gives all ones, as in XLA."""
    safe = xp.where(b == 0, 1, b)
    return xp.where(b == 0, ~xp.zeros_like(a), (a - xp.fmod(a, safe)) // safe)


def _remainder(xp: Arrays, a: Array, b: Array) -> Array:
    return xp.where(b == 0, a, xp.fmod(a, xp.where(b == 0, 1, b)))


def _round_away(xp: Arrays, x: Array) -> Array:
    whole = xp.trunc(x)
    return xp.where(xp.abs(x - whole) >= 0.5, whole + xp.sign(x), whole)


def _quotient(xp: Arrays, a: Array, b: Array) -> Array:
    """Divides floats. The select keeps XLA from multiplying by a reciprocal, which would round twice."""
    return xp.divide(a, xp.where(a != a, a, b))


def convert(xp: Arrays, op: DecodedOp, x: Array, dtype: np.dtype) -> Array:
    """Narrows as `narrow` does, except that a chip turns a subnormal f32 into zero."""
    if not op.exact and x.dtype == _F32 != dtype:
        bits = xp.view(x, _U32)
        x = xp.view(xp.where(bits & np.uint32(0x7F800000) == 0, bits & np.uint32(1 << 31), bits), _F32)
    return narrow(xp, x, dtype)


def _named(name: str) -> Formula:
    return lambda xp, *operands: getattr(xp, name)(*operands)


class _Care(enum.Flag):
    """What an op's formula needs in order to round as a chip does."""

    NONE = 0
    UNFUSED = enum.auto()
    """XLA would merge it with the ops that use it."""
    FLUSH_OPERANDS = enum.auto()
    """With a subnormal, it would give something far from what it gives with the zero that a chip reads."""
    FLUSH_RESULT = enum.auto()
    """Its result can underflow."""


_CARE = {
    "arith.mulf": _Care.UNFUSED | _Care.FLUSH_RESULT,
    "arith.divf": _Care.UNFUSED | _Care.FLUSH_OPERANDS | _Care.FLUSH_RESULT,
    "arith.remf": _Care.FLUSH_OPERANDS,
    "math.ceil": _Care.FLUSH_OPERANDS,
    "math.floor": _Care.FLUSH_OPERANDS,
    "math.exp": _Care.UNFUSED | _Care.FLUSH_RESULT,
    "math.exp2": _Care.UNFUSED | _Care.FLUSH_RESULT,
    "math.log": _Care.UNFUSED | _Care.FLUSH_OPERANDS,
    "math.powf": _Care.UNFUSED | _Care.FLUSH_OPERANDS | _Care.FLUSH_RESULT,
    "math.rsqrt": _Care.UNFUSED | _Care.FLUSH_OPERANDS,
    "math.sqrt": _Care.UNFUSED | _Care.FLUSH_OPERANDS,
    "tpu.logistic": _Care.UNFUSED | _Care.FLUSH_RESULT,
    "tpu.reciprocal": _Care.UNFUSED | _Care.FLUSH_OPERANDS | _Care.FLUSH_RESULT,
}
_SUMS = ops_with(Trait.FLOAT_SUM)


def _define(read: Callable[[Arrays, Array], Array], formulas: dict[str, Formula | str]) -> None:
    """Registers an op for each name. `read` widens its operands, and a string names a function of the namespace."""

    def define(name: str, formula: Formula) -> None:
        care = _CARE.get(name, _Care.NONE)
        flushes_operands, flushes_result = _Care.FLUSH_OPERANDS in care, _Care.FLUSH_RESULT in care
        is_unfused, is_sum = _Care.UNFUSED in care, name in _SUMS

        @MEANINGS.register(name)
        def elementwise(xp: Arrays, op: DecodedOp, *operands: Array) -> Array:
            values = [read(xp, x) for x in operands]
            if flushes_operands and not op.exact:
                values = [xp.flushed(x) for x in values]
            x = formula(xp, *values)
            if flushes_result and not op.exact:
                x = xp.flushed(x)
            if is_unfused or (is_sum and op.has_constant):
                x = xp.unfused(x)
            return narrow(xp, x, op.types[0].dtype)

    for names, formula in formulas.items():
        for name in names.split():
            define(name, _named(formula) if isinstance(formula, str) else formula)


_SAME_NAME = "ceil cos cosh erf exp exp2 expm1 floor log log10 log1p log2 rsqrt sin sinh sqrt tan tanh trunc"
_SAME_NAME += " acos acosh asin asinh atan atan2 atanh cbrt copysign"
_define(
    widen,
    {
        **{f"math.{name}": name for name in _SAME_NAME.split()},
        "arith.addf arith.addi": "add",
        "arith.subf arith.subi": "subtract",
        "arith.mulf arith.muli": "multiply",
        "arith.divf": _quotient,
        "arith.remf": "fmod",
        "arith.negf": "negative",
        "arith.maximumf arith.maxsi": "maximum",
        "arith.minimumf arith.minsi": "minimum",
        "arith.maxnumf": "fmax",
        "arith.minnumf": "fmin",
        "arith.divsi": _divide,
        "arith.remsi": _remainder,
        "arith.floordivsi": "floor_divide",
        "arith.ceildivsi": lambda xp, a, b: -(-a // b),
        "arith.shrsi": "right_shift",
        "arith.extf arith.extsi arith.trunci arith.index_cast tpu.extf": lambda xp, x: x,
        "arith.sitofp tpu.sitofp": lambda xp, x: x.astype(_F32),
        "math.absf math.absi": "abs",
        "math.powf": "power",
        "math.fpowi": lambda xp, x, power: xp.power(x, power.astype(x.dtype)),
        "math.erfc": lambda xp, x: 1 - xp.erf(x),
        "math.fma": lambda xp, a, b, c: a * b + c,
        "math.round": _round_away,
        "math.roundeven": "rint",
        "tpu.reciprocal": lambda xp, x: 1 / x,
        "tpu.logistic": lambda xp, x: 1 / (1 + xp.exp(-x)),
        "tpu.weird": lambda xp, x: ~xp.isfinite(x),
    },
)
_define(
    widen_unsigned,
    {
        "arith.maxui": "maximum",
        "arith.minui": "minimum",
        "arith.divui": _divide,
        "arith.remui": _remainder,
        "arith.shli": "left_shift",
        "arith.shrui": "right_shift",
        "arith.extui arith.index_castui": lambda xp, x: x,
        "arith.uitofp tpu.uitofp": lambda xp, x: x.astype(_F32),
        "math.ctpop": "bitwise_count",
    },
)
_define(
    lambda xp, x: x if x.dtype.kind in "bi" else widen(xp, x),
    {"arith.andi": "bitwise_and", "arith.ori": "bitwise_or", "arith.xori": "bitwise_xor"},
)


@MEANINGS.register("arith.truncf", "tpu.truncf")
def truncate_float(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    return convert(xp, op, widen(xp, x), op.type.dtype)


@MEANINGS.register("arith.constant")
def constant(xp: Arrays, op: DecodedOp) -> Array:
    value = op["value"]
    return value if isinstance(value, np.ndarray) else np.array(value).astype(op.type.dtype)[()]


@MEANINGS.register("arith.select")
def select(xp: Arrays, op: DecodedOp, condition: Array, a: Array, b: Array) -> Array:
    if op.type.space:
        if not isinstance(condition, np.ndarray | np.generic):
            raise NotImplementedError("a ref as a result")
        return a if condition else b
    if op.type.bits < 32 and is_float(a.dtype):  # XLA would go through f32, which changes the bits of NaNs.
        return xp.from_bits(xp.where(condition, xp.to_bits(a), xp.to_bits(b)), a.dtype)
    return xp.where(condition, a, b)


_RELATIONS: dict[str, Formula] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@MEANINGS.register("arith.cmpi")
def compare_integers(xp: Arrays, op: DecodedOp, a: Array, b: Array) -> Array:
    predicate = INTEGER_TESTS[op["predicate"]]
    read = widen_unsigned if predicate[0] == "u" else widen
    return _RELATIONS[predicate[-2:]](read(xp, a), read(xp, b))


@MEANINGS.register("arith.cmpf")
def compare_floats(xp: Arrays, op: DecodedOp, a: Array, b: Array) -> Array:
    """Compares floats. A chip treats `one` as unordered, like `une`, and Pallas relies on that for `!=` and `isnan`."""
    predicate, a, b = FLOAT_TESTS[op["predicate"]], widen(xp, a), widen(xp, b)
    a, b = (a, b) if op.exact else map(xp.flushed, (a, b))
    if predicate in ("oeq", "ogt", "oge", "olt", "ole", "one", "une"):
        return _RELATIONS[predicate[1:]](a, b)
    if predicate in ("true", "false"):
        return xp.full(op.type.shape, predicate == "true")
    unordered = xp.isnan(a) | xp.isnan(b)
    if predicate in ("ord", "uno"):
        return unordered == (predicate == "uno")
    related = _RELATIONS[predicate[1:]](a, b)
    return related | unordered if predicate[0] == "u" else related & ~unordered


@MEANINGS.register("arith.fptosi", "arith.fptoui", "tpu.fptosi", "tpu.fptoui")
def float_to_integer(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Converts with saturation. A NaN becomes zero, but on a chip it becomes the largest integer if that has 32
    bits.
    """
    bits, signed = op.type.bits, op.name.endswith("si")
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    dtype = np.dtype(f"{'int' if signed else 'uint'}{max(bits, 32)}")
    x = (xp.rint if op.get("rounding_mode") == "to_nearest_even" else xp.trunc)(widen(xp, x))
    inside = xp.where((x > float(low)) & (x < float(high + 1)), x, 0).astype(dtype)
    saturated = xp.where(x >= float(high + 1), dtype.type(high), xp.where(x <= float(low), dtype.type(low), inside))
    if not op.exact and bits >= 32:
        saturated = xp.where(x != x, dtype.type(high), saturated)
    return narrow(xp, saturated, op.type.dtype)


@MEANINGS.register("math.ctlz")
def leading_zeros(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    x = widen_unsigned(xp, x)
    for step in range((op.type.bits - 1).bit_length()):
        x = x | x >> (1 << step)
    return narrow(xp, op.type.bits - xp.bitwise_count(x).astype(_I32), op.type.dtype)


@MEANINGS.register("math.cttz")
def trailing_zeros(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    x = widen_unsigned(xp, x)
    return narrow(xp, xp.minimum(xp.bitwise_count(~x & x - 1).astype(_I32), _I32.type(op.type.bits)), op.type.dtype)


@MEANINGS.register("arith.mulsi_extended", "arith.mului_extended")
def multiply_extended(xp: Arrays, op: DecodedOp, a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the low half and the high half of a full multiplication."""
    signed, bits = op.name == "arith.mulsi_extended", op.type.bits
    x, y = (xp.view((widen if signed else widen_unsigned)(xp, v), unsigned(max(bits, 32))) for v in (a, b))
    if bits < 32:
        high = x * y >> bits
    else:  # By halves, since JAX has no wider integers by default.
        half, mask = bits // 2, (1 << bits // 2) - 1
        middle = (x >> half) * (y & mask) + ((x & mask) * (y & mask) >> half)
        high = (x >> half) * (y >> half) + (middle >> half) + ((x & mask) * (y >> half) + (middle & mask) >> half)
        if signed:
            high = high - xp.where(a < 0, y, 0) - xp.where(b < 0, x, 0)
    return narrow(xp, x * y, op.type.dtype), narrow(xp, high, op.type.dtype)


def _drop_mantissa(xp: Arrays, x: Array, kept: int, bias: Array) -> Array:
    """Adds `bias` below the last bit kept, and truncates. `x` is an f32."""
    below = np.uint32((1 << 23 - kept) - 1)
    return xp.where(xp.isfinite(x), xp.view(xp.view(x, _U32) + (bias & below) & ~below, _F32), x)


@MEANINGS.register("tpu.reduce_precision")
def reduce_precision(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    x, kept = widen(xp, x), op["mantissa_bits"]
    if kept < 23:
        x = _drop_mantissa(xp, x, kept, (xp.view(x, _U32) >> 23 - kept & 1) + ((1 << 22 - kept) - 1))
    if op["exponent_bits"] < 8:
        top = 1 << op["exponent_bits"] - 1
        x = xp.where(xp.abs(x) >= 2.0**top, xp.copysign(_F32.type(np.inf), x), x)
        x = xp.where(xp.abs(x) < 2.0 ** (2 - top), x * 0, x)
    return narrow(xp, x, op.type.dtype)


def round_stochastically(xp: Arrays, x: Array, random: Array, dtype: np.dtype) -> Array:
    """Rounds away from zero with a probability of the fraction that is dropped."""
    random = xp.view(random, _U32)
    fraction = (random & 0xFFFF).astype(_F32) / 65536
    if not is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return narrow(xp, xp.clip(xp.floor(x + fraction), limits.min, limits.max).astype(_I32), dtype)
    info = ml_dtypes.finfo(dtype)
    rounded = _drop_mantissa(xp, x, int(info.nmant), random)
    if info.nexp < 8:
        step = float(info.smallest_subnormal)
        subnormal = xp.copysign(xp.floor(xp.abs(x) / step + fraction) * step, x)
        rounded = xp.where(xp.abs(x) < float(info.smallest_normal), subnormal, rounded)
    return rounded.astype(dtype)


@MEANINGS.register("tpu.stochastic_convert")
def stochastic_convert(xp: Arrays, op: DecodedOp, x: Array, random: Array) -> Array:
    return round_stochastically(xp, x, random, op.type.dtype)


@MEANINGS.register("tpu.stochastic_convert_elementwise")
def stochastic_convert_elementwise(xp: Arrays, op: DecodedOp, x: Array, random: Array) -> Array:
    """Rounds stochastically, and leaves the narrow result in the low bits of each word."""
    return xp.from_bits(xp.to_bits(round_stochastically(xp, x, random, op["dst_type"].dtype)), op.type.dtype)


@MEANINGS.register("tpu.pack_elementwise")
def pack_elementwise(xp: Arrays, op: DecodedOp, *sources: Array) -> Array:
    target = op["target_type"]
    parts = xp.stack([xp.to_bits(convert(xp, op, widen(xp, x), target.dtype)) for x in sources], -1)
    return xp.from_bits(xp.join(parts, target.bits), op.type.dtype)


@MEANINGS.register("tpu.unpack_elementwise")
def unpack_elementwise(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    source = op["source_type"]
    part = xp.from_bits(xp.to_bits(x) >> op["index"] * source.bits, source.dtype)
    return narrow(xp, widen(xp, part), op.type.dtype)
