"""Rewrites elementwise ops: builds those that the chip lacks from others, and does narrow ones on 32-bit words."""

import math
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir

from smalti.framework.values import (
    element_of,
    is_vector,
    predicate_of,
    shape_of,
    width_of,
)
from smalti.mosaic import Trait, ops_with
from smalti_passes.canonicalize_mosaic.legalizing import REWRITES, Legalizer

_SIGN = 1 << 31
_BITWISE = ops_with(Trait.BITWISE)
_TESTS = ops_with(Trait.TEST)


def _in_words(b: Legalizer, op: ir.Operation, build: Callable[..., ir.Value]) -> ir.Value:
    """Calls `build` on the op's operands widened to 32 bits, and narrows its result again."""
    unsigned = op.name.endswith(("ui", "ctpop", "ctlz", "cttz"))
    if op.name == "arith.cmpi":
        unsigned = not predicate_of(op).startswith("s")
    result = build(*(b.widened(operand, unsigned) for operand in op.operands))
    return result if result.type == op.result.type else b.narrowed(result, element_of(op.result))


@REWRITES.default_for(ops_with(Trait.ELEMENTWISE, without=(Trait.CONVERSION, Trait.EMULATED)))
def _widen(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Widens any narrow element type that the chip lacks for the op."""
    first, name = op.operands[0], op.name
    if width_of(first) >= 32:
        return None
    native = name in _BITWISE or f"{name}:{element_of(first)}" in b.chip.packed_ops
    if name == "arith.cmpi":
        native = width_of(first) >= 8 and predicate_of(op) == "ne" and is_vector(first) and b.chip.packed_masks
    if native and name in _TESTS and width_of(first) > 1:  # Widening a mask costs more than its operands.
        native = all(use.owner.name != "arith.select" or width_of(use.owner.result) < 32 for use in op.result.uses)
    if native and (is_vector(first) or width_of(first) == 1):
        return None
    return _in_words(b, op, lambda *wide: b.again(op, op.result.type if name in _TESTS else wide[0].type, *wide))


def has_own_rewrite(name: str) -> bool:
    """Returns whether an elementwise op is rewritten into other ops, and not only widened."""
    return REWRITES.get(name, _widen) is not _widen


@REWRITES.register("arith.cmpf")
def _compare(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Builds any predicate, for any element type."""
    test = predicate_of(op)
    left, right = op.operands
    if test in ("false", "true"):
        return b.constant(op.result.type, test == "true")
    if test == "ord":
        return b("andi", b.compare("oeq", left, left), b.compare("oeq", right, right))
    if test == "ueq":
        return b("xori", b("ori", b.compare("olt", left, right), b.compare("ogt", left, right)), 1)
    opposite = {"ugt": "ole", "uge": "olt", "ult": "oge", "ule": "ogt", "une": "oeq", "uno": "ord"}.get(test)
    return _widen(b, op) if opposite is None else b("xori", b.compare(opposite, left, right), 1)


@REWRITES.register("arith.select")
def _select(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Selects any element type, by a mask or by a scalar."""
    mask, chosen, other = op.operands
    kind = element_of(op.result)
    if is_vector(chosen) and not is_vector(mask):
        return b.select(b.broadcast(mask, shape_of(chosen)), chosen, other)
    if width_of(chosen) == 1:
        return b("ori", b("andi", mask, chosen), b("andi", b("xori", mask, 1), other))
    stays_packed = is_vector(chosen) and width_of(chosen) >= 8 and b.chip.packed_masks
    if width_of(chosen) >= 32 or (stays_packed and str(kind) in ("bf16", "i16", "i8")):
        return None
    if stays_packed:
        integers = (b.cast("bitcast", side, f"i{width_of(side)}") for side in (chosen, other))
        return b.cast("bitcast", b.select(mask, *integers), kind)
    return b.from_bits(b.select(mask, b.bits(chosen), b.bits(other)), kind)


def _ignoring_nan(name: str) -> Callable[..., ir.Value]:
    """Returns a builder of a maximum or a minimum that prefers a number to a NaN."""

    def build(b: Legalizer, x: ir.Value, y: ir.Value) -> ir.Value:
        return b(name, b.select(b.compare("oeq", x, x), x, y), b.select(b.compare("oeq", y, y), y, x))

    return build


def _copysign(b: Legalizer, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.from_bits(b("ori", b("andi", b.bits(x), ~_SIGN), b("andi", b.bits(y), _SIGN)), element_of(x))


def _expm1(b: Legalizer, x: ir.Value) -> ir.Value:
    """Builds exp(x) - 1. Near zero, where the subtraction would cancel, it uses tanh(x / 2) * (exp(x) + 1)."""
    power = b("math.exp", x)
    near = b("mulf", b("math.tanh", b("mulf", x, 0.5)), b("addf", power, 1))
    return b.select(b.compare("olt", b("math.absf", x), 0.5), near, b("subf", power, 1))


def _floor_divide(b: Legalizer, x: ir.Value, y: ir.Value, up: bool = False) -> ir.Value:
    """Builds a division that rounds down, or up, from one that rounds towards zero."""
    inexact = b.compare("ne", b("remsi", x, y), 0)
    away = b("andi", inexact, b.compare("sge" if up else "slt", b("xori", x, y), 0))
    quotient = b("divsi", x, y)
    return b.select(away, b("addi", quotient, 1 if up else -1), quotient)


_FORMULAS: dict[str, Callable[..., ir.Value]] = {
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


@REWRITES.register(*_FORMULAS)
def _by_formula(b: Legalizer, op: ir.Operation) -> ir.Value:
    """Builds the op from others, for any element type."""
    return _in_words(b, op, lambda *wide: _FORMULAS[op.name](b, *wide))


@REWRITES.register("math.ctlz", "math.cttz")
def _count_zeros(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Counts in integers of any width."""
    bits = width_of(op.result)
    if op.name == "math.cttz":
        return _in_words(
            b, op, lambda x: b("minsi", b("math.ctpop", b("andi", b("subi", x, 1), b("xori", x, -1))), bits)
        )
    return None if bits >= 32 else _in_words(b, op, lambda x: b("subi", b("math.ctlz", x), 32 - bits))


@REWRITES.register("arith.mulsi_extended", "arith.mului_extended")
def _multiply_extended(b: Legalizer, op: ir.Operation) -> Sequence[ir.Value]:
    """Multiplies integers of any width."""
    unsigned, bits = "ui" in op.name, width_of(op.results[0])
    x, y = (b.widened(operand, unsigned) for operand in op.operands)
    low = b("muli", x, y)
    shift_right = "shrui" if unsigned else "shrsi"
    if bits < 32:
        return [b.narrowed(half, element_of(op.results[0])) for half in (low, b(shift_right, low, bits))]
    # Long multiplication on 16-bit halves, whose products fit in a word.
    (x0, x1), (y0, y1) = ((b("andi", side, 0xFFFF), b(shift_right, side, 16)) for side in (x, y))
    first = b("addi", b("muli", x1, y0), b("shrui", b("muli", x0, y0), 16))
    second = b("addi", b("muli", x0, y1), b("andi", first, 0xFFFF))
    return low, b("addi", b("addi", b("muli", x1, y1), b(shift_right, first, 16)), b(shift_right, second, 16))
