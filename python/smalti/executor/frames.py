"""Frames, which say where in a buffer's data each element of an index space lies."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from smalti.executor.program import Type
from smalti.executor.tiling import Tiling

if TYPE_CHECKING:
    from smalti.executor.refs import Ref

SUBLANES, LANES = 8, 128

Bounds = list[tuple[Any, int]]
"""Indices, each with the size of its axis."""


class Place(NamedTuple):
    offset: Any
    """Of an element of the data, counted through all its axes."""
    bit: Any
    bounds: Bounds
    """What must hold for it to lie in the buffer."""


class Frame(Protocol):
    @property
    def unit(self) -> int:
        """How many bits of an element surely lie together."""

    def run(self, stored: Sequence[int]) -> int:
        """So many neighbours on the last axis, from a multiple of that on, are neighbours in data of this shape."""

    def locate(self, index: Sequence[Any], bit: Any, stored: Sequence[int]) -> Place:
        """Where a bit of an element is. The indices may be arrays that broadcast together."""


def _ravel(index: Sequence[Any], shape: Sequence[int]) -> Any:
    flat = 0
    for axis, (at, size) in enumerate(zip(index, shape, strict=True)):
        flat = flat * size + at if axis else at
    return flat


@dataclasses.dataclass
class Dense:
    """The data has the space's own axes."""

    unit: int

    def run(self, stored: Sequence[int]) -> int:
        return stored[-1] if stored else 1

    def locate(self, index: Sequence[Any], bit: Any, stored: Sequence[int]) -> Place:
        return Place(_ravel(index, stored), bit, list(zip(index, stored, strict=True)))


@dataclasses.dataclass
class Tiled:
    """The data is words, in the order of a tiling."""

    tiling: Tiling
    unit: int
    shape: Sequence[int]
    offset: Any = 0
    """In words."""
    multiple: int = LANES
    """Of the offset."""

    def run(self, stored: Sequence[int]) -> int:
        lanes = (len(self.shape) - 1, 1, 32 // self.unit)
        found = (radix or 1 for axis, unit, radix, stride in self.tiling.digits if (axis, unit, stride) == lanes)
        return math.gcd(next(found, 1), self.multiple)

    def word(self, index: Sequence[Any]) -> tuple[Any, Any]:
        """And the subelement in it."""
        address, packing = self.tiling.address(index), 32 // self.unit
        return (self.offset + address, 0) if packing == 1 else (self.offset + address // packing, address % packing)

    def locate(self, index: Sequence[Any], bit: Any, stored: Sequence[int]) -> Place:
        word, subelement = self.word(index)
        return Place(
            word, subelement * self.unit + bit, [*zip(index, self.shape, strict=True), (word, math.prod(stored))]
        )


@dataclasses.dataclass
class Recast:
    """The elements of another ref, reshaped or bitcast. Neighbouring rows share the wider element."""

    source: "Ref"
    type: Type

    @property
    def unit(self) -> int:
        return min(self.type.bits, self.source.frame.unit)

    def run(self, stored: Sequence[int]) -> int:
        shape = self.type.shape
        splits_lanes = len(shape) == 1 and self.type.bits != self.source.bits
        return 1 if splits_lanes or not shape else math.gcd(shape[-1], self.source.run(stored))

    def locate(self, index: Sequence[Any], bit: Any, stored: Sequence[int]) -> Place:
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
