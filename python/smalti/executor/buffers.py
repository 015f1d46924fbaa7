"""A kernel's memory: what each buffer holds, and in which order."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import Array, Arrays
from smalti.executor.frames import LANES, Dense, Tiled
from smalti.executor.program import Type
from smalti.executor.refs import Ref
from smalti.executor.tiling import Tiling


@dataclasses.dataclass(eq=False)
class Buffer:
    """An operand's window, scratch memory, or a scoped allocation."""

    name: str
    type: Type
    location: ir.Location
    physical: bool = False
    """Held as 32-bit words in the order of its tiling, because vreg-level ops address it. Otherwise held by index."""
    overrun: bool = False
    """Held with room up to whole tiles, to which `emit_pipeline` rounds its last DMA."""
    written: bool = False
    recast: bool = False
    """Some view of it has another shape or element type."""
    remote: bool = False
    """Another device or core may access it."""

    @property
    def is_semaphore(self) -> bool:
        return self.type.space == "semaphore_mem"

    @property
    def bits(self) -> int:
        """Of each stored element."""
        return 32 if self.physical else self.type.bits

    @functools.cached_property
    def extent(self) -> tuple[int, ...]:
        """The shape, with the padding."""
        shape = self.type.shape
        if self.physical:
            extent = [1] * len(shape)
            for digit, count in zip(self._tiling.digits, self._tiling.counts(shape), strict=True):
                extent[digit.axis] *= count
            return tuple(extent)
        rows = 8 * max(32 // self.type.bits, 1)
        tile = () if not self.overrun or not shape else (rows, LANES) if len(shape) > 1 else (rows * LANES,)
        return tuple(-(-size // t) * t for size, t in zip(shape, (1,) * (len(shape) - len(tile)) + tile, strict=True))

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return (-(-math.prod(self.extent) * self.type.bits // (32 * LANES)), LANES) if self.physical else self.extent

    @functools.cached_property
    def ref(self) -> Ref:
        bits = self.type.bits
        return Ref.of(self, Tiled(self._tiling, bits, self.extent) if self.physical else Dense(bits), self.type)

    @property
    def _tiling(self) -> Tiling:
        assert self.type.tiling
        return self.type.tiling

    def _digit_order(self) -> list[int]:
        """The digits of the address, in the order in which the indices hold them."""
        digits = self._tiling.digits
        return sorted(range(len(digits)), key=lambda k: (digits[k].axis, -digits[k].unit, digits[k].radix is not None))

    def store(self, xp: Arrays, x: Array, filling: Any = None) -> Array:
        """The contents that hold `x`. Padding is poison, or whatever `filling(shape, bits)` makes."""
        filling, bits = filling or xp.poison_bits, self.type.bits
        if x.shape != self.extent:
            x = xp.pad_with(x, filling(self.extent, bits))
        if not self.physical:
            return x
        counts, order = self._tiling.counts(self.type.shape), self._digit_order()
        flat = x.reshape([counts[k] for k in order]).transpose(np.argsort(order).tolist()).reshape(-1)
        if flat.size != (size := math.prod(self.stored_shape) * 32 // bits):
            flat = xp.pad_with(flat, filling((size,), bits))
        return xp.repack(flat, bits, 32, 0).reshape(self.stored_shape)

    def fetch(self, xp: Arrays, data: Array) -> Array:
        """The inverse of `store`."""
        if self.physical:
            flat = xp.repack(data.reshape(-1), 32, self.type.bits, 0)[: math.prod(self.extent)]
            data = (
                flat.reshape(self._tiling.counts(self.type.shape)).transpose(self._digit_order()).reshape(self.extent)
            )
        return data if data.shape == self.type.shape else xp.window(data, [0] * data.ndim, self.type.shape)
