"""What is known of an integer before a kernel runs. Address arithmetic works on these as it does on numbers."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

_LEAST, _MOST = -(1 << 31), (1 << 31) - 1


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
