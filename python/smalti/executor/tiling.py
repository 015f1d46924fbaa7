"""Computes where a `#tpu.tiled` layout puts each element.

Each level of tiles splits some indices into a quotient and a remainder, so an address is a sum of digits of the
indices, each with a stride. For `(8,128)(2,1),[4,1]`, row r and column c are at

    r // 8 * 4096  +  c // 128 * 1024  +  r % 8 // 2 * 256  +  c % 128 * 2  +  r % 2
"""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self


class Digit(NamedTuple):
    """One term of an address: `index[axis] // unit % radix * stride`. An index's top digit has no radix."""

    axis: int
    unit: int
    radix: int | None
    stride: int


@dataclasses.dataclass(frozen=True)
class MemoryTiling:
    """A `#tpu.tiled` layout. The executor has its own, so that it cannot share a mistake with the lowering."""

    tiles: tuple[tuple[int, ...], ...]
    tile_strides: tuple[int, ...]

    @classmethod
    def parse(cls, layout: str) -> Self | None:
        """Returns the tiling that a memref's layout attribute spells, or None if it is not tiled."""
        match = re.fullmatch(r"#tpu\.tiled<(.*),\s*\[([\d, ]*)\]>", layout)
        if not match:
            return None
        tiles = tuple(tuple(map(int, tile.split(","))) for tile in re.findall(r"\((.*?)\)", match[1]))
        return cls(tiles, tuple(map(int, re.findall(r"\d+", match[2]))))

    @functools.cached_property
    def digits(self) -> tuple[Digit, ...]:
        """The terms of an address, from the most significant to the least."""
        rank = len(self.tile_strides)
        first = self.tiles[0] if self.tiles else ()
        if len(first) > rank:
            raise ValueError(f"a tile of rank {len(first)} does not fit a memref of rank {rank}")
        units = (1,) * (rank - len(first)) + first
        inner = [(axis, 1, units[axis]) for axis in range(rank - len(first), rank)]
        for tile in self.tiles[1:]:
            split = list(zip(inner[-len(tile) :], tile, strict=True))
            if any(count % size for (_, _, count), size in split):
                raise ValueError(f"the tiles {self.tiles} do not divide each other")
            inner[-len(tile) :] = [(axis, unit * size, count // size) for (axis, unit, count), size in split]
            inner += [(axis, unit, size) for (axis, unit, _), size in split]
        digits = [Digit(axis, units[axis], None, s * math.prod(first)) for axis, s in enumerate(self.tile_strides)]
        for position, (axis, unit, count) in enumerate(inner):
            if count > 1:
                digits.append(Digit(axis, unit, count, math.prod(later for _, _, later in inner[position + 1 :])))
        return tuple(digits)

    def address(self, index: Sequence[Any]) -> Any:
        """Returns an element's address, in elements. The indices may be arrays that broadcast together."""
        parts = [0] * len(index)
        for axis, unit, count, stride in self.digits:
            digit = index[axis] if unit == 1 else index[axis] // unit
            parts[axis] = parts[axis] + (digit if count is None else digit % count) * stride
        return sum(parts)

    def counts(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns how many values each digit takes in an allocation of this shape, padding included."""
        counts = []
        for position, (axis, unit, count, stride) in enumerate(self.digits):
            if count is None:
                count = -(-shape[axis] // unit)
                outer = self.digits[position - 1].stride if position else stride * count
                if outer % stride or outer // stride < count:
                    raise ValueError(f"the tile strides {list(self.tile_strides)} do not lay out {list(shape)}")
                count = outer // stride
            counts.append(count)
        return tuple(counts)
