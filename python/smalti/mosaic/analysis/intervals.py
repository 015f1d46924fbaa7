"""Does arithmetic on intervals of integers, and gives the interval of each integer op from those of its operands."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

_LEAST, _MOST = -(1 << 31), (1 << 31) - 1


@dataclasses.dataclass(frozen=True, slots=True)
class Interval:
    """The multiples of `multiple` from `least` to `most`, both included. By default, every 32-bit integer.

    `Interval(0, 3) * 8 + 16` is `Interval(16, 40, multiple=8)`. `multiple` is zero only for the number zero.
    """

    least: int = _LEAST
    most: int = _MOST
    multiple: int = 1

    @staticmethod
    def of(x: object) -> "Interval":
        """Returns the interval of a number or an interval. Anything else, such as a traced value, can be any number."""
        if type(x) is Interval:
            return x
        return Interval(x, x, abs(x)) if type(x) is int else Interval()

    @staticmethod
    def of_width(bits: int) -> "Interval":
        """Returns the interval of every signed integer of this width. A mask is 0 or 1."""
        half = 1 << bits - 1
        return Interval(0, 1) if bits == 1 else Interval(-half, half - 1)

    @property
    def constant(self) -> int | None:
        """Its only number, if it has only one."""
        return self.least if self.least == self.most else None

    def __add__(self, other: object) -> "Interval":
        return self._combine(other, operator.add, self._shared_multiple(other))

    def __sub__(self, other: object) -> "Interval":
        return self._combine(other, operator.sub, self._shared_multiple(other))

    def __mul__(self, other: object) -> "Interval":
        return self._combine(other, operator.mul, self.multiple * Interval.of(other).multiple)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: object) -> "Interval":
        """Divides. The result is known only if nothing is negative, since every kind of division then agrees."""
        return self._combine(other, operator.floordiv, 1) if self._divides_plainly(other) else Interval()

    def __mod__(self, other: object) -> "Interval":
        if not self._divides_plainly(other):
            return Interval()
        return Interval(0, min(self.most, Interval.of(other).most - 1))

    def __and__(self, other: object) -> "Interval":
        """Returns the interval of the bitwise `and`."""
        limits = [side.most for side in (self, Interval.of(other)) if side.least >= 0]
        return Interval(0, min(limits)) if limits else Interval()

    def __or__(self, other: "Interval") -> "Interval":
        """Returns the union."""
        return Interval(min(self.least, other.least), max(self.most, other.most), self._shared_multiple(other))

    def minimum(self, other: "Interval") -> "Interval":
        return self._combine(other, min, self._shared_multiple(other))

    def maximum(self, other: "Interval") -> "Interval":
        return self._combine(other, max, self._shared_multiple(other))

    def _combine(self, other: object, monotonic: Callable[[int, int], int], multiple: int) -> "Interval":
        right = Interval.of(other)
        corners = [monotonic(a, b) for a in (self.least, self.most) for b in (right.least, right.most)]
        if min(corners) < _LEAST or max(corners) > _MOST:  # It wraps around, and keeps only its powers of two.
            return Interval(multiple=math.gcd(multiple, 1 << 30))
        return Interval(min(corners), max(corners), multiple)

    def _shared_multiple(self, other: object) -> int:
        return math.gcd(self.multiple, Interval.of(other).multiple)

    def _divides_plainly(self, other: object) -> bool:
        return self.least >= 0 and Interval.of(other).least > 0


def apply(name: str, operands: Sequence[Interval], bits: int = 32) -> Interval | None:
    """Returns the interval of an op's result, or None if nothing is known about it.

    `name` is one of `RULES`, and `bits` is the width of the operands. The result can be too large for a narrow type.
    """
    if bits == 1 and name not in _ON_MASKS:
        return None
    if name.endswith("ui"):
        operands = _as_unsigned(operands, bits)
    return RULES[name](*operands)


def compare(predicate: str, x: Interval, y: Interval, bits: int = 32) -> Interval:
    """Returns the interval of `arith.cmpi` with a predicate such as "slt": 1 or 0 if that is sure, else both."""
    if bits == 1 and predicate not in ("eq", "ne"):
        return Interval(0, 1)
    if predicate.startswith("u"):
        x, y = _as_unsigned([x, y], bits)
    # For each sign of x - y, whether it can occur.
    signs = {-1: x.least < y.most, 0: x.least <= y.most and y.least <= x.most, 1: x.most > y.least}
    holds = getattr(operator, predicate[-2:])
    outcomes = [int(holds(sign, 0)) for sign, is_possible in signs.items() if is_possible]
    return Interval(min(outcomes), max(outcomes))


def _as_unsigned(operands: Sequence[Interval], bits: int) -> list[Interval]:
    return [Interval(0, (1 << bits) - 1) if x.least < 0 else x for x in operands]


def _select(test: Interval, chosen: Interval, other: Interval) -> Interval:
    if test.constant is None:
        return chosen | other
    return chosen if test.constant else other


def _remainder(x: Interval, y: Interval) -> Interval | None:
    """Returns the interval of a remainder that has the sign of `x`."""
    if y.least <= 0:
        return None
    return Interval(max(min(x.least, 0), 1 - y.most), min(max(x.most, 0), y.most - 1))


def _bitwise(combine: Callable[[int, int], int], x: Interval, y: Interval) -> Interval | None:
    if x.constant is not None and y.constant is not None:
        return Interval.of(combine(x.constant, y.constant))
    if combine is operator.and_:
        return x & y
    if min(x.least, y.least) < 0:
        return None
    least = max(x.least, y.least) if combine is operator.or_ else 0
    return Interval(least, (1 << max(x.most, y.most).bit_length()) - 1)


def _shift_left(x: Interval, y: Interval) -> Interval | None:
    return x * (1 << y.constant) if y.constant is not None and 0 <= y.constant < 31 else None


def _shift_right(x: Interval, y: Interval) -> Interval | None:
    return Interval(x.least >> y.most, x.most >> y.least) if min(x.least, y.least) >= 0 else None


def _unchanged(x: Interval) -> Interval:
    return x


_MASK_RULES: dict[str, Callable[..., Interval | None]] = {
    "arith.select": _select,
    "arith.andi": functools.partial(_bitwise, operator.and_),
    "arith.ori": functools.partial(_bitwise, operator.or_),
    "arith.xori": functools.partial(_bitwise, operator.xor),
    "arith.extui": _unchanged,
    "arith.index_castui": _unchanged,
}
_ON_MASKS = _MASK_RULES.keys()

RULES: dict[str, Callable[..., Interval | None]] = {
    **_MASK_RULES,
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": operator.floordiv,
    "arith.divui": operator.floordiv,
    "arith.floordivsi": operator.floordiv,
    "arith.remsi": _remainder,
    "arith.remui": _remainder,
    "arith.minsi": Interval.minimum,
    "arith.maxsi": Interval.maximum,
    "arith.minui": Interval.minimum,
    "arith.shli": _shift_left,
    "arith.shrsi": _shift_right,
    "arith.shrui": _shift_right,
    "arith.extsi": _unchanged,
    "arith.trunci": _unchanged,
    "arith.index_cast": _unchanged,
}
"""The ops that `apply` knows."""
