"""Defines frames, which map each element of an index space to its address in a buffer's contents."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from smalti.executor.arrays import Array, Integer
from smalti.executor.program import ArrayType
from smalti.executor.tiling import MemoryTiling

if TYPE_CHECKING:
    from smalti.executor.refs import RefView

LANES = 128

Bounds = list[tuple[Integer, int]]
"""Indices, each with the size of its axis."""


class ElementAddress(NamedTuple):
    """The address of an element, or of each in an array of them."""

    offset: Array
    """The flat index of a stored element."""
    bit: Integer
    """The position of its lowest bit in that stored element."""
    bounds: Bounds
    """The indices that must be in range for it to lie in the buffer."""


class Frame(Protocol):
    """Maps indices to addresses. A view is a box in a frame."""

    @property
    def unit(self) -> int:
        """How many bits of an element are sure to be stored next to each other."""

    def run(self, stored: Sequence[int]) -> int:
        """Returns a length such that each aligned run of it along the last axis is contiguous in these contents."""

    def locate(self, index: Sequence[Integer], bit: Integer, stored: Sequence[int]) -> ElementAddress:
        """Returns the address of a bit of an element. The indices may be arrays that broadcast together."""


def _ravel(index: Sequence[Integer], shape: Sequence[int]) -> Integer:
    flat = 0
    for axis, (at, size) in enumerate(zip(index, shape, strict=True)):
        flat = flat * size + at if axis else at
    return flat


@dataclasses.dataclass
class DenseFrame:
    """A frame whose contents have the same axes as its index space."""

    unit: int

    def run(self, stored: Sequence[int]) -> int:
        return stored[-1] if stored else 1

    def locate(self, index: Sequence[Integer], bit: Integer, stored: Sequence[int]) -> ElementAddress:
        return ElementAddress(_ravel(index, stored), bit, list(zip(index, stored, strict=True)))


@dataclasses.dataclass
class TiledFrame:
    """A frame whose contents are words, in the order of a tiling."""

    tiling: MemoryTiling
    unit: int
    shape: Sequence[int]
    offset: Integer = 0
    """The word at which it starts."""
    multiple: int = LANES
    """A number that divides the offset."""

    def run(self, stored: Sequence[int]) -> int:
        lanes = (len(self.shape) - 1, 1, 32 // self.unit)
        found = (radix or 1 for axis, unit, radix, stride in self.tiling.digits if (axis, unit, stride) == lanes)
        return math.gcd(next(found, 1), self.multiple)

    def word(self, index: Sequence[Integer]) -> tuple[Integer, Integer]:
        """Returns the word that holds an element, and the element's position in that word."""
        address, packing = self.tiling.address(index), 32 // self.unit
        return (self.offset + address, 0) if packing == 1 else (self.offset + address // packing, address % packing)

    def locate(self, index: Sequence[Integer], bit: Integer, stored: Sequence[int]) -> ElementAddress:
        word, subelement = self.word(index)
        return ElementAddress(
            word, subelement * self.unit + bit, [*zip(index, self.shape, strict=True), (word, math.prod(stored))]
        )


@dataclasses.dataclass
class RecastFrame:
    """A frame on the elements of another view, reshaped or bitcast. Neighbouring rows share the wider element."""

    source: "RefView"
    type: ArrayType

    @property
    def unit(self) -> int:
        return min(self.type.bits, self.source.frame.unit)

    def run(self, stored: Sequence[int]) -> int:
        shape = self.type.shape
        splits_lanes = len(shape) == 1 and self.type.bits != self.source.bits
        return 1 if splits_lanes or not shape else math.gcd(shape[-1], self.source.run(stored))

    def locate(self, index: Sequence[Integer], bit: Integer, stored: Sequence[int]) -> ElementAddress:
        source, inner = self.source, list(index)
        if source.bits != self.type.bits:
            rows = max(len(index) - 2, 0)
            total = index[rows] * self.type.bits + bit
            inner[rows], bit = total // source.bits, total % source.bits
        else:
            flat, inner = _ravel(index, self.type.shape), []
            for size in reversed(source.shape):
                flat, inner = flat // size, [flat % size, *inner]
        place = source.frame.locate(source.moved(inner), bit, stored)
        return place._replace(bounds=[*zip(index, self.type.shape, strict=True), *place.bounds])
