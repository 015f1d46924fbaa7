"""Defines the regions that a SparseCore's gathers, scatters and indirect DMAs access. They need NumPy's arrays."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from smalti.executor.arrays import NUMPY, Array, Arrays, Integer
from smalti.executor.frames import ElementAddress
from smalti.executor.refs import AxisRange, MemoryRegion, RefView, gather, scatter


@dataclasses.dataclass
class IndexedRegion:
    """The elements `ref[*indices]`, as NumPy's indexing by arrays gives them. The other axes are taken whole.

    Where `enabled` is false, it touches no memory: it reads poison and writes nothing, and the indices may be anything.
    Where two indices are equal, the later write wins.
    """

    ref: RefView
    indices: Sequence[Array]
    """One array for each of the ref's first axes. They all have the shape of `enabled`."""
    enabled: Array

    def __post_init__(self) -> None:
        self.buffer, self.bits, self.unit = self.ref.buffer, self.ref.bits, self.ref.unit
        self._row = self.ref.shape[len(self.indices) :]
        self._chosen = [index[self.enabled].astype(np.int64) for index in self.indices]

    @property
    def shape(self) -> tuple[Integer, ...]:
        return (*self.enabled.shape, *self._row)

    def read(self, xp: Arrays, data: Array, clip: bool = False) -> Array:
        bits = NUMPY.own(xp.poison_bits(self.shape, self.bits))
        if self.enabled.any():
            bits[self.enabled] = gather(xp, self, data, clip).reshape(-1, *self._row)
        return bits

    def write(self, xp: Arrays, data: Array, value: Array, clip: bool = False) -> Array:
        for part in self.without_repeats():
            scatter(xp, part, data, value[part.enabled], clip)
        return data

    def without_repeats(self) -> Iterator["IndexedRegion"]:
        """Splits it into parts in which no index repeats: the first use of each index, then the second, and so on."""
        if self._repeats.size and not self._repeats.any():
            yield self
            return
        for repeat in np.unique(self._repeats):
            enabled = np.zeros_like(self.enabled)
            enabled[self.enabled] = self._repeats == repeat
            yield IndexedRegion(self.ref, self.indices, enabled)

    @functools.cached_property
    def _repeats(self) -> Array:
        """For each enabled element, how many before it have the same indices."""
        seen: dict[tuple[int, ...], int] = {}
        counts = []
        for key in zip(*(index.tolist() for index in self._chosen), strict=True):
            seen[key] = seen.get(key, -1) + 1
            counts.append(seen[key])
        return np.array(counts, int)

    def unproven_ranges(self) -> list[AxisRange]:
        if not self.enabled.any():
            return []
        corners = ([*map(extreme, self._chosen), *[0] * len(self._row)] for extreme in (np.max, np.min))
        return [span for corner in corners for span in self.ref.part(corner, self._row).unproven_ranges()]

    def run(self, stored: Sequence[int]) -> int:
        return self.ref.run(stored) if self._row else 1

    def places(self, xp: Arrays, run: int, unit: int, stored: Sequence[int]) -> list[ElementAddress]:
        steps = [run if axis == len(self._row) - 1 else 1 for axis in range(len(self._row))]
        counts = [len(self._chosen[0]), *(size // step for size, step in zip(self._row, steps, strict=True))]
        leading = [index.reshape(-1, *[1] * len(self._row)) for index in self._chosen]
        trailing = [NUMPY.iota(counts, axis) * step for axis, step in enumerate(steps, 1)]
        index = self.ref.moved([*leading, *trailing])
        found = (self.ref.frame.locate(index, bit, stored) for bit in range(0, self.bits, unit))
        return [place._replace(offset=np.broadcast_to(place.offset, counts)) for place in found]


def addresses(region: MemoryRegion) -> Array:
    """Returns the flat index of each stored element that a region touches."""
    stored = region.buffer.stored_shape
    if 0 in region.shape:
        return np.zeros(0, int)
    found = np.concatenate([np.ravel(place.offset) for place in region.places(NUMPY, 1, region.unit, stored)])
    return found[(found >= 0) & (found < math.prod(stored))]
