"""Holds the rules for constants, casts and elementwise ops."""

from jaxlib.mlir import ir

from smalti.framework import Builder, PassError
from smalti.framework.values import case_of, element_of, shape_of
from smalti_passes.hlo_to_mosaic.sources import RULES, HloOp, Kind, broadcast, kind, mosaic_type


def _by_kind(
    float: str | None = None, signed: str | None = None, unsigned: str | None = None, bool: str | None = None
) -> dict[Kind, str | None]:
    """Returns the op to use for each kind of operand."""
    return {"float": float, "signed": signed, "unsigned": unsigned, "bool": bool}


def _on_integers(name: str) -> dict[Kind, str | None]:
    return _by_kind(signed=name, unsigned=name)


_DIRECT: dict[str, dict[Kind, str | None]] = {
    "add": _by_kind("arith.addf", "arith.addi", "arith.addi", "arith.ori"),
    "subtract": _by_kind("arith.subf", "arith.subi", "arith.subi"),
    "multiply": _by_kind("arith.mulf", "arith.muli", "arith.muli", "arith.andi"),
    "divide": _by_kind("arith.divf", "arith.divsi", "arith.divui"),
    "remainder": _by_kind("arith.remf", "arith.remsi", "arith.remui"),
    "maximum": _by_kind("arith.maximumf", "arith.maxsi", "arith.maxui", "arith.ori"),
    "minimum": _by_kind("arith.minimumf", "arith.minsi", "arith.minui", "arith.andi"),
    "abs": _by_kind("math.absf", "math.absi"),
    **{name: _by_kind(None, *[f"arith.{name}i"] * 3) for name in ("and", "or", "xor")},
    "shift_left": _on_integers("arith.shli"),
    "shift_right_arithmetic": _on_integers("arith.shrsi"),
    "shift_right_logical": _on_integers("arith.shrui"),
    "count_leading_zeros": _on_integers("math.ctlz"),
    "popcnt": _on_integers("math.ctpop"),
    **{name: _by_kind(f"math.{name}") for name in ("atan2", "ceil", "floor", "log", "rsqrt", "sqrt", "tan", "tanh")},
    "cosine": _by_kind("math.cos"),
    "sine": _by_kind("math.sin"),
    "exponential": _by_kind("math.exp"),
    "log_plus_one": _by_kind("math.log1p"),
    "power": _by_kind("math.powf"),
    "round_nearest_afz": _by_kind("math.round"),
    "round_nearest_even": _by_kind("math.roundeven"),
}
"""The StableHLO ops that become one op."""


def _apply(b: Builder, source: HloOp, name: str, *operands: ir.Value) -> ir.Value:
    """Builds the op that stands for this StableHLO op on the source's kind of operands."""
    target = _DIRECT[name][kind(source.tensors[0])]
    if target is None:
        raise PassError(source.op, f"there is no rewrite for operands of type {element_of(source.tensors[0])}")
    return b.op(target, source.type, *operands)


def _compare(b: Builder, direction: str, operand_kind: Kind, left: ir.Value, right: ir.Value) -> ir.Value:
    if operand_kind == "bool":
        return _compare(b, direction, "signed", b.widened(left, unsigned=True), b.widened(right, unsigned=True))
    test = direction.lower()
    if operand_kind == "float":
        return b.compare("une" if test == "ne" else f"o{test}", left, right)
    return b.compare(test if test in ("eq", "ne") else operand_kind[0] + test, left, right)


def converted(b: Builder, value: ir.Value, old: Kind, type_: ir.Type, new: Kind) -> ir.Value:
    """Converts a value to another element type."""
    old_width, new_width = element_of(value.type).width, element_of(type_).width
    if value.type == type_:
        return value
    if new == "bool":
        return _compare(b, "NE", old, value, b.constant(value.type, 0))
    if old == "bool" and new == "float":
        return converted(b, b.widened(value, unsigned=True), "signed", type_, new)
    if old == new == "float":
        if old_width == new_width:
            value = b.widened(value)
        return b.op("arith.extf" if old_width < new_width else "arith.truncf", type_, value)
    if new == "float":
        return b.op("arith.sitofp" if old == "signed" else "arith.uitofp", type_, value)
    if old == "float":
        return b.op("arith.fptosi" if new == "signed" else "arith.fptoui", type_, value)
    widen = "arith.extsi" if old == "signed" else "arith.extui"
    return b.op(widen if old_width < new_width else "arith.trunci", type_, value)


@RULES.register(*(f"stablehlo.{name}" for name in _DIRECT))
def _direct(b: Builder, source: HloOp) -> ir.Value:
    return _apply(b, source, source.op.name.removeprefix("stablehlo."), *source.operands)


@RULES.register("builtin.unrealized_conversion_cast")
def _cast(b: Builder, source: HloOp) -> ir.Value:
    if len(source.tensors) != 1 or mosaic_type(source.tensors[0], source.op) != source.type:
        raise PassError(source.op, "a cast between a tensor and a vector must keep the shape and the element type")
    return source.operands[0]


@RULES.register("stablehlo.constant", "arith.constant")
def _constant(b: Builder, source: HloOp) -> ir.Value:
    dense, type_ = source.op.attributes["value"], source.type
    if not isinstance(dense, ir.DenseElementsAttr):
        raise PassError(source.op, "only dense constants can be rewritten")
    # The bindings cannot give an attribute another type, but its text reads as any type of that shape.
    elements = str(dense).removeprefix("dense<").rpartition("> : ")[0]
    text = f"dense<{elements}> : {type_}" if shape_of(type_) else f"{elements} : {type_}"
    return b.op("arith.constant", type_, value=ir.Attribute.parse(text.removesuffix(" : i1")))


@RULES.register("stablehlo.convert")
def _convert(b: Builder, source: HloOp) -> ir.Value:
    return converted(b, source.operands[0], kind(source.tensors[0]), source.type, kind(source.op.result.type))


@RULES.register("stablehlo.bitcast_convert")
def _bitcast(b: Builder, source: HloOp) -> ir.Value:
    (value,) = source.operands
    if shape_of(value.type) != shape_of(source.type):
        raise PassError(source.op, "only bitcasts between types of one width can be rewritten")
    return b.op("tpu.bitcast" if shape_of(value.type) else "arith.bitcast", source.type, value)


@RULES.register("stablehlo.compare")
def _comparison(b: Builder, source: HloOp) -> ir.Value:
    if "TOTALORDER" in str(source.op.attributes.get("compare_type")):
        raise PassError(source.op, "comparisons in total order cannot be rewritten")
    direction = case_of(source.op.attributes["comparison_direction"])
    return _compare(b, direction, kind(source.tensors[0]), *source.operands)


@RULES.register("stablehlo.select")
def _select(b: Builder, source: HloOp) -> ir.Value:
    return b.op("arith.select", source.type, *source.operands)


@RULES.register("stablehlo.clamp")
def _clamp(b: Builder, source: HloOp) -> ir.Value:
    low, value, high = (broadcast(b, operand, shape_of(source.type)) for operand in source.operands)
    return _apply(b, source, "minimum", _apply(b, source, "maximum", value, low), high)


@RULES.register("stablehlo.negate")
def _negate(b: Builder, source: HloOp) -> ir.Value:
    if kind(source.tensors[0]) == "float":
        return b.op("arith.negf", source.type, *source.operands)
    return _apply(b, source, "subtract", b.constant(source.type, 0), *source.operands)


@RULES.register("stablehlo.not")
def _not(b: Builder, source: HloOp) -> ir.Value:
    return _apply(b, source, "xor", *source.operands, b.constant(source.type, -1))


@RULES.register("stablehlo.sign")
def _sign(b: Builder, source: HloOp) -> ir.Value:
    """Builds the sign. Zeros and NaNs stay as they are."""
    (value,) = source.operands
    result, zero = value, b.constant(source.type, 0)
    for direction, sign in (("GT", 1), ("LT", -1)):
        matches = _compare(b, direction, kind(source.tensors[0]), value, zero)
        result = b.select(matches, sign, result)
    return result


@RULES.register("stablehlo.is_finite")
def _is_finite(b: Builder, source: HloOp) -> ir.Value:
    (value,) = source.operands
    difference = b.op("arith.subf", value.type, value, value)
    return _compare(b, "EQ", "float", difference, b.constant(value.type, 0))


@RULES.register("stablehlo.logistic")
def _logistic(b: Builder, source: HloOp) -> ir.Value:
    one, decay = b.constant(source.type, 1), _apply(b, source, "exponential", _negate(b, source))
    return _apply(b, source, "divide", one, _apply(b, source, "add", one, decay))
