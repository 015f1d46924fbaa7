"""The range of each integer in a kernel, as far as it is known before the kernel runs."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from jaxlib.mlir import ir

from smalti.framework.values import constant_of, predicate_of, producer, shape_of, width_of

_LEAST, _MOST = -(1 << 31), (1 << 31) - 1
_DEEPEST, _DEEPEST_CASE = 40, 6
"""How many ops are followed back from a value, and from a select for each sign of its operand."""


@dataclasses.dataclass(frozen=True, slots=True)
class Interval:
    """From `least` to `most`, both included, and a multiple of `multiple`, which is zero only for zero."""

    least: int = _LEAST
    most: int = _MOST
    multiple: int = 1

    @staticmethod
    def of(x: Any) -> "Interval":
        """A traced value may be anything."""
        return x if type(x) is Interval else Interval(x, x, abs(x)) if type(x) is int else Interval()

    def _corners(self, other: Any, combine: Callable[[int, int], int], multiple: int) -> "Interval":
        other = Interval.of(other)
        found = [combine(a, b) for a in (self.least, self.most) for b in (other.least, other.most)]
        if min(found) < _LEAST or max(found) > _MOST:  # It wraps around, and keeps only its powers of two.
            return Interval(multiple=math.gcd(multiple, 1 << 30))
        return Interval(min(found), max(found), multiple)

    def _shared_multiple(self, other: Any) -> int:
        return math.gcd(self.multiple, Interval.of(other).multiple)

    def __add__(self, other: Any) -> "Interval":
        return self._corners(other, operator.add, self._shared_multiple(other))

    def __sub__(self, other: Any) -> "Interval":
        return self._corners(other, operator.sub, self._shared_multiple(other))

    def __mul__(self, other: Any) -> "Interval":
        return self._corners(other, operator.mul, self.multiple * Interval.of(other).multiple)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Any) -> "Interval":
        """Only of numbers that are not negative, for which every kind of division agrees."""
        return self._corners(other, operator.floordiv, 1) if self._divides_plainly(other) else Interval()

    def __mod__(self, other: Any) -> "Interval":
        return Interval(0, min(self.most, Interval.of(other).most - 1)) if self._divides_plainly(other) else Interval()

    def _divides_plainly(self, other: Any) -> bool:
        return self.least >= 0 and Interval.of(other).least > 0

    def __and__(self, other: Any) -> "Interval":
        limits = [side.most for side in (self, Interval.of(other)) if side.least >= 0]
        return Interval(0, min(limits)) if limits else Interval()

    def __or__(self, other: "Interval") -> "Interval":
        """Either of the two."""
        return Interval(min(self.least, other.least), max(self.most, other.most), self._shared_multiple(other))

    def minimum(self, other: "Interval") -> "Interval":
        return self._corners(other, min, self._shared_multiple(other))

    def maximum(self, other: "Interval") -> "Interval":
        return self._corners(other, max, self._shared_multiple(other))


class Ranges:
    """Finds an interval that holds an integer, or every element of a vector of integers.

    Integers count as signed, and a mask is 0 or 1. For `x = arith.andi(y, 127)`, `Ranges()[x]` is `Interval(0, 127)`.
    The results are valid until the IR changes.
    """

    def __init__(self) -> None:
        self._known: dict[ir.Value, Interval] = {}

    def __getitem__(self, value: ir.Value) -> Interval:
        return self._find(value, _DEEPEST)

    def _find(self, value: ir.Value, depth: int) -> Interval:
        if value not in self._known:
            if not depth:
                return _of_type(value)
            op = producer(value)
            self._known[value] = _fitted(self._infer(op, depth - 1) if op else self._counter(value, depth - 1), value)
        return self._known[value]

    def _counter(self, argument: ir.Value, depth: int) -> Interval | None:
        """Returns the range of a block's argument if it counts the iterations of a loop."""
        loop = argument.owner.owner.operation
        if loop.name != "scf.for" or argument != argument.owner.arguments[0] or "unsignedCmp" in loop.attributes:
            return None
        start, stop = (self._find(bound, depth) for bound in loop.operands[:2])
        return Interval(start.least, max(start.least, stop.most - 1))

    def _infer(self, op: ir.Operation, depth: int) -> Interval | None:
        if op.name == "arith.constant":
            number = constant_of(op.result)
            numbers = op.attributes["value"] if number is None else [number]
            return functools.reduce(operator.or_, (Interval.of(int(each)) for each in numbers))
        if op.name == "tpu.iota":
            return Interval(0, math.prod(shape_of(op.result)[axis] for axis in op.attributes["dimensions"]) - 1)
        if op.name == "tpu.reduce_index":
            return Interval(0, shape_of(op.operands[0])[op.attributes["axis"].value] - 1)
        if op.name == "tpu.concatenate":
            return functools.reduce(operator.or_, (self._find(piece, depth) for piece in op.operands))
        if op.name in _MOVEMENTS:
            return self._find(op.operands[0], depth)
        if op.name == "arith.select":
            # Code that wraps a negative index, or corrects a remainder, selects by the sign of the last operand.
            pivot = op.operands[2]
            cases = (
                self._assuming({pivot: part}, op.result, _DEEPEST_CASE, depth)
                for part in _by_sign(self._find(pivot, depth))
            )
            return functools.reduce(operator.or_, cases)
        return _elementwise(op, lambda operand: self._find(operand, depth))

    def _assuming(self, facts: Mapping[ir.Value, Interval], value: ir.Value, steps: int, depth: int) -> Interval:
        """Returns the range of those elements of `value` for which `facts` hold."""
        if value in facts:
            return facts[value]
        op = producer(value) if steps else None
        found = op and _elementwise(op, lambda operand: self._assuming(facts, operand, steps - 1, depth))
        return _fitted(found, value) if found else self._find(value, depth)


def _of_type(value: ir.Value) -> Interval:
    half = 1 << width_of(value) - 1
    return Interval(0, 1) if half == 1 else Interval(-half, half - 1)


def _fitted(found: Interval | None, value: ir.Value) -> Interval:
    """What does not fit in the value's type wraps around, and may be anything."""
    whole = _of_type(value)
    return found if found and whole.least <= found.least and found.most <= whole.most else whole


def _by_sign(x: Interval) -> list[Interval]:
    parts = (x.least, min(x.most, -1)), (max(x.least, 0), min(x.most, 0)), (max(x.least, 1), x.most)
    return [Interval(least, most) for least, most in parts if least <= most]


def _elementwise(op: ir.Operation, range_of: Callable[[ir.Value], Interval]) -> Interval | None:
    """Returns None for an op that has no rule here."""
    if op.name == "arith.select":
        test, chosen, other = map(range_of, op.operands)
        return chosen if test.least else chosen | other if test.most else other
    if op.name not in (*_ARITHMETIC, "arith.cmpi") or not all(map(_is_word_or_less, (*op.operands, op.result))):
        return None
    operands = [range_of(operand) for operand in op.operands]
    width, name = width_of(op.operands[0]), predicate_of(op) if op.name == "arith.cmpi" else op.name
    if name.startswith("u") or name.endswith("ui"):
        operands = [Interval(0, (1 << width) - 1) if x.least < 0 else x for x in operands]
    if width == 1 and name not in _ON_MASKS:
        return None
    return _compared(name, *operands) if op.name == "arith.cmpi" else _ARITHMETIC[name](*operands)


def _is_word_or_less(value: ir.Value) -> bool:
    element = value.type.element_type if isinstance(value.type, ir.VectorType) else value.type
    return isinstance(element, ir.IntegerType) and element.width <= 32


def _compared(predicate: str, x: Interval, y: Interval) -> Interval:
    orders = {-1: x.least < y.most, 0: x.least <= y.most and y.least <= x.most, 1: x.most > y.least}
    holds = getattr(operator, predicate[-2:])
    outcomes = [int(holds(order, 0)) for order, is_possible in orders.items() if is_possible]
    return Interval(min(outcomes), max(outcomes))


def _remainder(x: Interval, y: Interval) -> Interval | None:
    """It has the sign of `x`."""
    return Interval(max(min(x.least, 0), 1 - y.most), min(max(x.most, 0), y.most - 1)) if y.least > 0 else None


def _bitwise(combine: Callable[[int, int], int], x: Interval, y: Interval) -> Interval | None:
    if x.least == x.most and y.least == y.most:
        return Interval.of(combine(x.least, y.least))
    if combine is operator.and_:
        return x & y
    return Interval(0, (1 << max(x.most, y.most).bit_length()) - 1) if min(x.least, y.least) >= 0 else None


def _shifted_right(x: Interval, y: Interval) -> Interval | None:
    return Interval(x.least >> y.most, x.most >> y.least) if min(x.least, y.least) >= 0 else None


_ARITHMETIC: dict[str, Callable[..., Interval | None]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": operator.floordiv,
    "arith.divui": operator.floordiv,
    "arith.remsi": _remainder,
    "arith.remui": _remainder,
    "arith.minsi": Interval.minimum,
    "arith.maxsi": Interval.maximum,
    "arith.minui": Interval.minimum,
    "arith.andi": functools.partial(_bitwise, operator.and_),
    "arith.ori": functools.partial(_bitwise, operator.or_),
    "arith.xori": functools.partial(_bitwise, operator.xor),
    "arith.shrsi": _shifted_right,
    "arith.shrui": _shifted_right,
    "arith.extsi": lambda x: x,
    "arith.extui": lambda x: x,
    "arith.trunci": lambda x: x,
}
_ON_MASKS = "arith.andi", "arith.ori", "arith.xori", "arith.extui", "eq", "ne"
_MOVEMENTS = (
    *(f"vector.{name}" for name in ("broadcast", "shape_cast", "transpose", "extract", "extract_strided_slice")),
    *(f"tpu.{name}" for name in ("reshape", "transpose", "repeat", "rotate", "dynamic_rotate", "dynamic_gather")),
)
