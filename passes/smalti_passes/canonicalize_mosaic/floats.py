"""Reads and writes floating-point formats with 32-bit integer arithmetic."""

import math
import re
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework.values import like
from smalti_passes.canonicalize_mosaic.legalizing import Legalizer

_INFINITY, _NAN, _MAGNITUDE = 0x7F800000, 0x7FC00000, 0x7FFFFFFF
_SPELLING = re.compile(r"f\dE(\d)M(\d)(?:B(\d+))?(FN(?:UZ|U)?)?")


class Format(NamedTuple):
    """The fields of a floating-point type.

    `exponent` and `mantissa` count bits. `specials` says how it stores infinity and NaN: "ieee"; "FN" or "FNU", whose
    one NaN is all ones; "FNUZ", whose NaN is minus zero; or "none".
    """

    exponent: int
    mantissa: int
    bias: int
    specials: str

    @classmethod
    def of(cls, kind: ir.Type) -> "Format | None":
        """Returns the format of a type, or None if it is not a float of 16 bits or fewer."""
        found = _SPELLING.fullmatch({"bf16": "f0E8M7", "f16": "f0E5M0"}.get(str(kind), str(kind)))
        if found is None:
            return None
        exponent = int(found[1])
        specials = "none" if kind.width < 8 else found[4] or "ieee"
        usual_bias = 1 << exponent - 1 if specials == "FNUZ" else (1 << exponent - 1) - 1
        sign_bits = 0 if specials == "FNU" else 1
        return cls(exponent, kind.width - exponent - sign_bits, int(found[3] or usual_bias), specials)

    @property
    def sign(self) -> int:
        """The sign bit."""
        return 1 << self.exponent + self.mantissa

    @property
    def infinity(self) -> int:
        """The bits with the whole exponent set."""
        return self.sign - (1 << self.mantissa)


def decoded(b: Legalizer, bits: ir.Value, form: Format) -> ir.Value:
    """Returns the f32 that these bits stand for."""
    shift = 23 - form.mantissa
    if form.specials == "FNU":
        word = b.select(b.compare("eq", bits, 255), _NAN, b("maxsi", b("shli", bits, shift), 1 << 22))
        return b.cast("bitcast", word, "f32")
    if form.exponent == 8:
        return b.cast("bitcast", b("shli", bits, shift), "f32")
    magnitude = b("andi", bits, form.sign - 1)
    moved = b("shli", magnitude, shift)
    small = b("mulf", b.cast("sitofp", magnitude, "f32"), 2.0 ** (1 - form.bias - form.mantissa))
    is_small = b.compare("slt", magnitude, 1 << form.mantissa)
    word = b.select(is_small, b.cast("bitcast", small, "i32"), b("addi", moved, 127 - form.bias << 23))
    if form.specials == "ieee":
        word = b.select(b.compare("sge", magnitude, form.infinity), b("ori", moved, _INFINITY), word)
    elif form.specials != "none":
        is_nan = (
            b.compare("eq", bits, form.sign) if form.specials == "FNUZ" else b.compare("eq", magnitude, form.sign - 1)
        )
        word = b.select(is_nan, _NAN, word)
    sign = b("shli", b("andi", bits, form.sign), 31 - form.exponent - form.mantissa)
    return b.cast("bitcast", b("ori", word, sign), "f32")


def encoded(b: Legalizer, value: ir.Value, form: Format) -> ir.Value:
    """Returns the bits nearest to an f32, with ties to even.

    Too large a number becomes infinity if the format has that, else NaN if it has that, else the largest number.
    """
    word = b.cast("bitcast", value, "i32")
    magnitude = b("andi", word, _MAGNITUDE)
    if form.specials == "FNU":
        bits = b("minsi", b("shrui", b("addi", magnitude, 1 << 22), 23), 255)
        return b.select(b.compare("sgt", word, 0), bits, 255)
    bits = b("shrui", _rounded(b, b("subi", magnitude, 127 - form.bias << 23), form.mantissa), 23 - form.mantissa)
    if form.exponent < 8:
        # Adding a number whose last place is worth the least subnormal makes the adder do the rounding.
        power = 24 - form.bias - form.mantissa
        small = b.cast("bitcast", b("addf", b("math.absf", value), 2.0**power), "i32")
        bits = b.select(b.compare("slt", magnitude, 128 - form.bias << 23), b("subi", small, 127 + power << 23), bits)
    limit = {"ieee": form.infinity, "FNUZ": form.sign}.get(form.specials, form.sign - 1)
    nan = form.infinity | 1 << form.mantissa - 1 if form.specials == "ieee" else limit
    bits = b.select(b.compare("sgt", magnitude, _INFINITY), nan, b("minsi", bits, limit))
    signed = b("ori", bits, b("andi", b("shrui", word, 31 - form.exponent - form.mantissa), form.sign))
    return b.select(b.compare("eq", bits, 0), bits, signed) if form.specials == "FNUZ" else signed


def with_less_precision(b: Legalizer, value: ir.Value, exponent: int, mantissa: int) -> ir.Value:
    """Returns an f32 rounded to so many bits, with no subnormals."""
    word = b.cast("bitcast", value, "i32")
    magnitude = result = b("andi", word, _MAGNITUDE)
    if mantissa < 23:
        result = b("andi", _rounded(b, magnitude, mantissa), -1 << 23 - mantissa)
    if exponent < 8:
        bias = (1 << exponent - 1) - 1
        result = b.select(b.compare("sge", result, 128 + bias << 23), _INFINITY, result)
        result = b.select(b.compare("slt", result, 128 - bias << 23), 0, result)
    result = b.select(b.compare("sgt", magnitude, _INFINITY), word, b("ori", result, b("xori", word, magnitude)))
    return b.op("arith.bitcast", like(value, "f32"), result)


def rounded_at_random(b: Legalizer, value: ir.Value, random: ir.Value, fraction: ir.Value, form: Format) -> ir.Value:
    """Rounds an f32 stochastically to one that the format holds. `fraction`, from 0 to 1, rounds subnormals."""
    below, size = (1 << 23 - form.mantissa) - 1, b("math.absf", value)
    word = b("andi", b("addi", b.bits(value), b("andi", random, below)), ~below)
    rounded = b.select(b.compare("olt", size, math.inf), b.cast("bitcast", word, "f32"), value)
    if form.exponent == 8:
        return rounded
    step = 2.0 ** (1 - form.bias - form.mantissa)
    small = b("mulf", b("math.floor", b("addf", b("mulf", size, 1 / step), fraction)), step)
    return b.select(b.compare("olt", size, 2.0 ** (1 - form.bias)), b("math.copysign", small, value), rounded)


def _rounded(b: Legalizer, magnitude: ir.Value, mantissa: int) -> ir.Value:
    """Rounds an f32's bits to even at `mantissa` bits of fraction. The bits below those are left meaningless."""
    odd = b("andi", b("shrui", magnitude, 23 - mantissa), 1)
    return b("addi", b("addi", magnitude, (1 << 22 - mantissa) - 1), odd)
