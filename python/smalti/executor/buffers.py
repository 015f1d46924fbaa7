"""Describes a kernel's buffers: what each holds, and in which order."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import Array, Arrays
from smalti.executor.frames import LANES, DenseFrame, TiledFrame
from smalti.executor.program import USUAL_SUBLANES, ArrayType
from smalti.executor.refs import RefView
from smalti.executor.tiling import MemoryTiling

Filling = Callable[[tuple[int, ...], int], Array]
"""Makes the raw bits that pad an array, given a shape and the width of an element."""


def whole_tiles(shape: tuple[int, ...], bits: int, sublanes: int = USUAL_SUBLANES) -> tuple[int, ...]:
    """Rounds a shape up to whole tiles, which hold one vreg each."""
    rows = sublanes * max(32 // bits, 1)
    tile = (rows, LANES) if len(shape) > 1 else (rows * LANES,)
    steps = ((1,) * len(shape) + tile)[len(tile) :]
    return tuple(-(-size // step) * step for size, step in zip(shape, steps, strict=True))


@dataclasses.dataclass(eq=False)
class KernelBuffer:
    """An array of the call, the block of one, scratch memory or a scoped allocation. A machine holds its contents."""

    name: str
    type: ArrayType
    location: ir.Location
    physical: bool = False
    """Whether it is held as 32-bit words in the order of its tiling, for vreg-level ops, and not by index."""
    overrun: bool = False
    """Whether it is held with padding to whole tiles, to which `emit_pipeline` rounds its last DMA."""
    sublanes: int = USUAL_SUBLANES
    """The rows of words in each of those tiles."""
    written: bool = False
    recast: bool = False
    """Whether some view of it has another shape or element type."""
    remote: bool = False
    """Whether another device or core may access it."""
    per_sparse_core: bool = False
    """Whether the subcores of a SparseCore share one copy of it."""

    @property
    def is_semaphore(self) -> bool:
        return self.type.space == "semaphore_mem"

    @property
    def bits(self) -> int:
        """The width of each stored element."""
        return 32 if self.physical else self.type.bits

    @functools.cached_property
    def extent(self) -> tuple[int, ...]:
        """The shape, with the padding."""
        shape = self.type.shape
        if not self.physical:
            return whole_tiles(shape, self.type.bits, self.sublanes) if self.overrun else shape
        extent = [1] * len(shape)
        for digit, count in zip(self._tiling.digits, self._tiling.counts(shape), strict=True):
            extent[digit.axis] *= count
        return tuple(extent)

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of its contents, which for a physical buffer are rows of one word for each lane."""
        return (-(-math.prod(self.extent) * self.type.bits // (32 * LANES)), LANES) if self.physical else self.extent

    @functools.cached_property
    def ref(self) -> RefView:
        """The view of the whole buffer."""
        bits = self.type.bits
        return RefView.of(
            self, TiledFrame(self._tiling, bits, self.extent) if self.physical else DenseFrame(bits), self.type
        )

    @property
    def _tiling(self) -> MemoryTiling:
        assert self.type.tiling
        return self.type.tiling

    def _digit_order(self) -> list[int]:
        """Returns the positions of the address's digits, in the order in which the indices hold them."""
        digits = self._tiling.digits
        return sorted(range(len(digits)), key=lambda k: (digits[k].axis, -digits[k].unit, digits[k].radix is not None))

    def store(self, xp: Arrays, x: Array, filling: Filling | None = None) -> Array:
        """Returns the contents that hold the raw bits `x`. Padding is poison, or whatever `filling` makes."""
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
        """Returns the raw elements that these contents hold. This is the inverse of `store`."""
        if self.physical:
            flat = xp.repack(data.reshape(-1), 32, self.type.bits, 0)[: math.prod(self.extent)]
            data = (
                flat.reshape(self._tiling.counts(self.type.shape)).transpose(self._digit_order()).reshape(self.extent)
            )
        return data if data.shape == self.type.shape else xp.slice_at(data, [0] * data.ndim, self.type.shape)
