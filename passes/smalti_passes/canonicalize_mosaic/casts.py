"""Rewrites conversions between element types that the chip lacks."""

from jaxlib.mlir import ir

from smalti.framework import PassError
from smalti.framework.values import (
    element_of,
    is_vector,
    like,
    producer,
    shape_of,
    width_of,
)
from smalti.mosaic.checks import CHECKS
from smalti_passes.canonicalize_mosaic.floats import Format, decoded, encoded, rounded_at_random, with_less_precision
from smalti_passes.canonicalize_mosaic.legalizing import REWRITES, Legalizer

_PACKABLE = "f32", "bf16", "f8E5M2", "f8E4M3FN", "f8E4M3B11FNUZ"
"""The floats that a vreg can be unpacked from and packed to."""


def _format(op: ir.Operation, kind: ir.Type) -> Format:
    form = Format.of(kind)
    if form is None:
        raise PassError(op, f"a kernel cannot compute with {kind}")
    return form


@REWRITES.register("arith.extf", "arith.truncf", "tpu.extf", "tpu.truncf")
def _between_floats(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Converts between any floats, f16 and all the f8s among them."""
    source, before, after = op.operands[0], element_of(op.operands[0]), element_of(op.result)
    if is_vector(source) and str(before) in _PACKABLE and str(after) in _PACKABLE:
        return None
    if str(after) == "f32":
        return decoded(b, b.bits(source), _format(op, before))
    if str(before) == "f32":
        return b.from_bits(encoded(b, source, _format(op, after)), after)
    return b.narrowed(b.widened(source), after)


@REWRITES.register("arith.extsi", "arith.extui")
def _extend(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Extends masks and narrow scalars too."""
    source, bits = op.operands[0], width_of(op.result)
    signed = op.name == "arith.extsi"
    if is_vector(source):
        if width_of(source) > 1:
            return None
        true = b.constant(like(source, "i32"), -1 if signed else 1)
        return b.narrowed(b.select(source, true, 0), element_of(op.result))
    if bits < 32:
        return b.narrowed(b.widened(source, not signed), element_of(op.result))
    # The scalar unit has only words, so a truncation and an extension become two shifts.
    cut, spare = producer(source, "arith.trunci"), 32 - width_of(source)
    if cut is None or cut.operands[0].type != op.result.type or bits > 32:
        return None
    return b("shrsi" if signed else "shrui", b("shli", cut.operands[0], spare), spare)


@REWRITES.register("arith.trunci")
def _truncate(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Truncates to masks and narrow scalars too."""
    source = op.operands[0]
    if width_of(op.result) == 1:
        return b.compare("ne", b("andi", b.widened(source), 1), 0)
    return None if is_vector(source) or width_of(source) >= 32 else b.narrowed(b.widened(source), element_of(op.result))


@REWRITES.register("arith.bitcast")
def _bitcast(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Merges two bitcasts in a row."""
    earlier = producer(op.operands[0], "arith.bitcast")
    return None if earlier is None else b.cast("bitcast", earlier.operands[0], element_of(op.result))


@REWRITES.register("vector.bitcast")
def _bitcast_vector(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Casts between types of one width."""
    if width_of(op.operands[0]) != width_of(op.result):
        raise PassError(op, "it cannot change the last dimension; pltpu.bitcast packs rows instead")
    return b.cast("bitcast", op.operands[0], element_of(op.result))


@REWRITES.register("arith.sitofp", "arith.uitofp", "tpu.sitofp", "tpu.uitofp")
def _to_float(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Converts any integers to any floats."""
    source, unsigned = op.operands[0], op.name.endswith("uitofp")
    is_direct = f"tpu.sitofp:{element_of(source)}" in b.chip.packed_ops and str(element_of(op.result)) == "bf16"
    # It works on whole tiles, which a few rows would leave mostly empty.
    shape = shape_of(source)
    is_direct &= not unsigned and len(shape) > 1 and shape[-2] >= 2 * b.chip.sublanes
    if op.name.startswith("tpu") and (is_direct or width_of(source) == width_of(op.result) == 32):
        return None
    name = "tpu.uitofp" if unsigned and width_of(source) == 32 else "tpu.sitofp"
    mode = "#tpu.rounding_mode<to_nearest_even>"
    if is_direct:
        return b.op(name, op.result.type, source, rounding_mode=mode)
    return b.narrowed(
        b.op(name, like(source, "f32"), b.widened(source, unsigned), rounding_mode=mode), element_of(op.result)
    )


@REWRITES.register("arith.fptosi", "arith.fptoui", "tpu.fptosi", "tpu.fptoui")
def _to_integer(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Converts any floats to any integers, saturating. A NaN becomes a narrow zero, as it does outside kernels."""
    source, unsigned, bits = op.operands[0], op.name.endswith("fptoui"), width_of(op.result)
    if op.name.startswith("tpu") and width_of(source) == bits == 32:
        return None
    source = b.widened(source)
    name = "tpu.fptoui" if unsigned and bits == 32 else "tpu.fptosi"
    if bits < 32:
        least = 0 if unsigned else -(1 << bits - 1)
        clamped = b("minimumf", b("maximumf", source, least), least + (1 << bits) - 1)
        source = b.select(b.compare("oeq", source, source), clamped, 0)
    mode = op.attributes.get("rounding_mode", "#tpu.rounding_mode<towards_zero>")
    return b.narrowed(b.op(name, like(source, "i32"), source, rounding_mode=mode), element_of(op.result))


@REWRITES.register("tpu.reduce_precision")
def _reduce_precision(b: Legalizer, op: ir.Operation) -> ir.Value:
    """Rounds to any number of bits."""
    CHECKS[op.name](op)
    exponent, mantissa = (op.attributes[name].value for name in ("exponent_bits", "mantissa_bits"))
    return b.narrowed(with_less_precision(b, b.widened(op.operands[0]), exponent, mantissa), element_of(op.result))


@REWRITES.register("tpu.stochastic_convert_elementwise")
def _round_words_at_random(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Rounds to any type, on any chip."""
    (value, random), kind = op.operands, op.attributes["dst_type"].value
    if str(kind) in b.chip.stochastic_types:
        return None
    fraction = b("mulf", b.cast("sitofp", b("andi", random, 0xFFFF), "f32"), 2.0**-16)
    if isinstance(kind, ir.FloatType):
        bits = b.bits(b.narrowed(rounded_at_random(b, value, random, fraction, _format(op, kind)), kind))
    else:
        bits = b.bits(b.cast("fptosi", b("math.floor", b("addf", value, fraction)), kind))
    return b.cast("bitcast", bits, element_of(op.result))


@REWRITES.register("tpu.stochastic_convert")
def _round_at_random(b: Legalizer, op: ir.Operation) -> ir.Value:
    """Rounds from f32."""
    kind = element_of(op.result)
    bits = b.op(
        "tpu.stochastic_convert_elementwise", like(op.result, "i32"), *op.operands, dst_type=ir.TypeAttr.get(kind)
    )
    return b.from_bits(bits, kind)
