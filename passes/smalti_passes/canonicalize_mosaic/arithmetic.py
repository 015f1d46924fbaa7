"""Elementwise ops: those that the chip lacks are spelled out, and narrow ones are done in words."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir

from smalti_passes.canonicalize_mosaic.building import REWRITES, Builder, element, predicate, shape, width
from smalti_passes.ir_values import is_vector
from smalti_passes.op_groups import ELEMENTWISE

_SIGN = 1 << 31

# For an op on packed vregs: the first generation that has it.
_PACKED = {
    **dict.fromkeys([("bf16", name) for name in ("divf", "negf", "absf", "sqrt", "rsqrt")], 4),
    **dict.fromkeys([("bf16", name) for name in ("addf", "subf", "mulf", "maximumf", "minimumf", "cmpf")], 6),
    **dict.fromkeys([("bf16", name) for name in ("exp", "exp2", "tanh", "log")], 6),
    **dict.fromkeys([("i16", name) for name in ("addi", "subi", "muli")], 6),
    **dict.fromkeys([(f"i{bits}", name) for name in ("andi", "ori", "xori") for bits in (1, 2, 4, 8, 16)], 4),
}


def _has_packed_masks(b: Builder) -> bool:
    return b.chip.generation >= 5


def _in_words(b: Builder, op: ir.Operation, build: Callable[..., ir.Value]) -> ir.Value:
    unsigned = op.name.endswith(("ui", "ctpop", "ctlz", "cttz")) or (
        op.name == "arith.cmpi" and predicate(op)[0] != "s"
    )
    result = build(*(b.widened(operand, unsigned) for operand in op.operands))
    return result if result.type == op.result.type else b.narrowed(result, element(op.result))


@REWRITES.register(*ELEMENTWISE)
def _widen(b: Builder, op: ir.Operation) -> ir.Value | None:
    """Any element type."""
    first, name = op.operands[0], op.name.partition(".")[2]
    if width(first) >= 32:
        return None
    native = _PACKED.get((str(element(first)), name), math.inf) <= b.chip.generation
    if name == "cmpi":
        native = width(first) >= 8 and predicate(op) == "ne" and is_vector(first) and _has_packed_masks(b)
    if native and (is_vector(first) or width(first) == 1):
        return None
    is_test = name in ("cmpi", "cmpf", "weird")
    return _in_words(b, op, lambda *wide: b.again(op, op.result.type if is_test else wide[0].type, *wide))


@REWRITES.register("arith.cmpf")
def _compare(b: Builder, op: ir.Operation) -> ir.Value | None:
    """Any element type and predicate."""
    test, (left, right) = predicate(op), op.operands
    if test in ("false", "true"):
        return b.constant(op.result.type, test == "true")
    if test == "ord":
        return b("andi", b.compare("oeq", left, left), b.compare("oeq", right, right))
    if test == "ueq":
        return b("xori", b("ori", b.compare("olt", left, right), b.compare("ogt", left, right)), 1)
    opposite = {"ugt": "ole", "uge": "olt", "ult": "oge", "ule": "ogt", "une": "oeq", "uno": "ord"}.get(test)
    return _widen(b, op) if opposite is None else b("xori", b.compare(opposite, left, right), 1)


@REWRITES.register("arith.select")
def _select(b: Builder, op: ir.Operation) -> ir.Value | None:
    """Any element type, by a mask or by a scalar."""
    (mask, chosen, other), kind = op.operands, element(op.result)
    if is_vector(chosen) and not is_vector(mask):
        return b.select(b.broadcast(mask, shape(chosen)), chosen, other)
    if width(chosen) == 1:
        return b("ori", b("andi", mask, chosen), b("andi", b("xori", mask, 1), other))
    stays_packed = is_vector(chosen) and width(chosen) >= 8 and _has_packed_masks(b)
    if width(chosen) >= 32 or (stays_packed and str(kind) in ("bf16", "i16", "i8")):
        return None
    if stays_packed:
        return b.cast("bitcast", b.select(mask, *(b.cast("bitcast", x, f"i{width(x)}") for x in (chosen, other))), kind)
    return b.from_bits(b.select(mask, b.bits(chosen), b.bits(other)), kind)


def _ignoring_nan(name: str) -> Callable[..., ir.Value]:
    def build(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
        return b(name, b.select(b.compare("oeq", x, x), x, y), b.select(b.compare("oeq", y, y), y, x))

    return build


def _copysign(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.from_bits(b("ori", b("andi", b.bits(x), ~_SIGN), b("andi", b.bits(y), _SIGN)), element(x))


def _expm1(b: Builder, x: ir.Value) -> ir.Value:
    """Near zero, where subtracting 1 would cancel, it is tanh(x / 2) * (exp(x) + 1)."""
    power = b("math.exp", x)
    near = b("mulf", b("math.tanh", b("mulf", x, 0.5)), b("addf", power, 1))
    return b.select(b.compare("olt", b("math.absf", x), 0.5), near, b("subf", power, 1))


def _floor_divide(b: Builder, x: ir.Value, y: ir.Value, up: bool = False) -> ir.Value:
    inexact = b.compare("ne", b("remsi", x, y), 0)
    away = b("andi", inexact, b.compare("sge" if up else "slt", b("xori", x, y), 0))
    quotient = b("divsi", x, y)
    return b.select(away, b("addi", quotient, 1 if up else -1), quotient)


_SPELLED_OUT: dict[str, Callable[..., ir.Value]] = {
    "arith.maxnumf": _ignoring_nan("maximumf"),
    "arith.minnumf": _ignoring_nan("minimumf"),
    "arith.maxui": lambda b, x, y: b.select(b.compare("ult", x, y), y, x),
    "arith.minui": lambda b, x, y: b.select(b.compare("ult", x, y), x, y),
    "arith.floordivsi": _floor_divide,
    "arith.ceildivsi": lambda b, x, y: _floor_divide(b, x, y, up=True),
    "math.copysign": _copysign,
    "math.expm1": _expm1,
    "math.fma": lambda b, x, y, z: b("addf", b("mulf", x, y), z),
    "math.log2": lambda b, x: b("mulf", b("math.log", x), 1 / math.log(2)),
    "math.log10": lambda b, x: b("mulf", b("math.log", x), 1 / math.log(10)),
    "math.cbrt": lambda b, x: _copysign(b, b("math.powf", b("math.absf", x), 1 / 3), x),
}


@REWRITES.register(*_SPELLED_OUT)
def _spell_out(b: Builder, op: ir.Operation) -> ir.Value:
    """Any element type."""
    return _in_words(b, op, lambda *wide: _SPELLED_OUT[op.name](b, *wide))


@REWRITES.register("math.ctlz", "math.cttz")
def _count_zeros(b: Builder, op: ir.Operation) -> ir.Value | None:
    """Any integers."""
    bits = width(op.result)
    if op.name == "math.cttz":
        return _in_words(
            b, op, lambda x: b("minsi", b("math.ctpop", b("andi", b("subi", x, 1), b("xori", x, -1))), bits)
        )
    return None if bits >= 32 else _in_words(b, op, lambda x: b("subi", b("math.ctlz", x), 32 - bits))


@REWRITES.register("arith.mulsi_extended", "arith.mului_extended")
def _multiply_extended(b: Builder, op: ir.Operation) -> Sequence[Any]:
    """Any integers."""
    unsigned, bits = "ui" in op.name, width(op.results[0])
    x, y = (b.widened(operand, unsigned) for operand in op.operands)
    low, upper = b("muli", x, y), "shrui" if unsigned else "shrsi"
    if bits < 32:
        return [b.narrowed(half, element(op.results[0])) for half in (low, b(upper, low, bits))]
    (x0, x1), (y0, y1) = ((b("andi", side, 0xFFFF), b(upper, side, 16)) for side in (x, y))
    first = b("addi", b("muli", x1, y0), b("shrui", b("muli", x0, y0), 16))
    second = b("addi", b("muli", x0, y1), b("andi", first, 0xFFFF))
    return low, b("addi", b("addi", b("muli", x1, y1), b(upper, first, 16)), b(upper, second, 16))
