"""Buffers, and the views of them that memrefs are.

Memory holds raw bits. A view holds no data: it reads from, and writes to, an array that it is given. So the same view
serves a NumPy array, a JAX value, and the checked mode's record of which bits are defined.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import Array, Arrays
from smalti.executor.program import Type
from smalti.executor.tiling import Tiling

SUBLANES, LANES = 8, 128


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
    def ref(self) -> "Ref":
        return Ref.of(self, Tiled(self._tiling, self.type.bits) if self.physical else Dense(), self.type)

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


class Region(Protocol):
    """Some bits of a buffer."""

    @property
    def buffer(self) -> Buffer: ...

    @property
    def bits(self) -> int: ...

    def read(self, xp: Arrays, data: Array) -> Array: ...

    def write(self, xp: Arrays, data: Array, value: Array) -> Array: ...

    def trespass(self) -> str | None:
        """How the region leaves what it is a part of, if it does. For indices that are known."""


Box = tuple[Sequence[Any], Sequence[int], Sequence[int]]
"""The start, size and step along each axis."""


def _indices(xp: Arrays, box: Box) -> tuple[Array, ...]:
    starts, sizes, steps = box
    return tuple(start + xp.iota(sizes, axis) * steps[axis] for axis, start in enumerate(starts))


class Dense:
    """A frame, which says where the elements of an index space lie. Here, the data has the space's own axes."""

    def read(self, xp: Arrays, data: Array, box: Box) -> Array:
        starts, sizes, steps = box
        if 0 in sizes:
            return xp.zeros(sizes, data.dtype)
        if all(step == 1 for step in steps):
            return xp.window(data, starts, sizes)
        if all(step > 0 for step in steps):
            spanned = xp.window(data, starts, [(size - 1) * step + 1 for size, step in zip(sizes, steps, strict=True)])
            return spanned[tuple(slice(None, None, step) for step in steps)]
        return xp.asarray(data)[_indices(xp, box)]

    def write(self, xp: Arrays, data: Array, box: Box, value: Array) -> Array:
        if all(step == 1 for step in box[2]):
            return xp.put_window(data, box[0], value)
        return xp.put_at(data, _indices(xp, box), value)


@dataclasses.dataclass
class Tiled(Dense):
    """The data is words, in the order of a tiling."""

    tiling: Tiling
    bits: int
    offset: Any = 0
    """In words."""

    def locate(self, index: Sequence[Any]) -> tuple[Any, Any]:
        """The word, and the subelement in it."""
        address, packing = self.tiling.address(index), 32 // self.bits
        return (self.offset + address, 0) if packing == 1 else (self.offset + address // packing, address % packing)

    def _fields(self, xp: Arrays, box: Box) -> tuple[Array, Array]:
        word, subelement = self.locate(_indices(xp, box))
        return xp.broadcast_to(word, box[1]), xp.asarray(subelement * self.bits).astype(np.uint32)

    def read(self, xp: Arrays, data: Array, box: Box) -> Array:
        word, shift = self._fields(xp, box)
        words = xp.asarray(data).reshape(-1)[word]
        return words if self.bits == 32 else (words >> shift & (1 << self.bits) - 1).astype(f"uint{max(self.bits, 8)}")

    def write(self, xp: Arrays, data: Array, box: Box, value: Array) -> Array:
        word, shift = self._fields(xp, box)
        if self.bits == 32:
            return xp.put_at(data.reshape(-1), word, value).reshape(data.shape)
        # Several elements share a word, and each adds the change in its own field.
        change = value.astype(np.uint32) - self.read(xp, data, box).astype(np.uint32) << shift
        return xp.put_sum(data.reshape(-1), word, change).reshape(data.shape)


@dataclasses.dataclass
class Recast(Dense):
    """The elements of another ref, reshaped or bitcast."""

    source: "Ref"
    type: Type

    def _all(self, xp: Arrays, data: Array) -> Array:
        x = self.source.read(xp, data)
        return xp.repack(x, self.source.bits, self.type.bits, max(x.ndim - 2, 0)).reshape(self.type.shape)

    def read(self, xp: Arrays, data: Array, box: Box) -> Array:
        return super().read(xp, self._all(xp, data), box)

    def write(self, xp: Arrays, data: Array, box: Box, value: Array) -> Array:
        x = super().write(xp, self._all(xp, data), box, value)
        x = xp.repack(x, self.type.bits, self.source.bits, max(x.ndim - 2, 0))
        return self.source.write(xp, data, x.reshape(self.source.shape))


@dataclasses.dataclass(slots=True)
class Ref:
    """A memref's value, or the part of one that an op accesses: a box in a frame, less the axes that are squeezed."""

    buffer: Buffer
    frame: Dense
    bits: int
    starts: Sequence[Any]
    sizes: Sequence[Any]
    steps: Sequence[int]
    axes: Sequence[int]
    """The frame's axis for each of the ref's."""
    parent: "Ref | None" = None
    """The ref that this is a slice of."""
    sized_at_run_time: bool = False

    @staticmethod
    def of(buffer: Buffer, frame: Dense, type: Type) -> "Ref":
        rank = len(type.shape)
        return Ref(buffer, frame, type.bits, (0,) * rank, type.shape, (1,) * rank, range(rank))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.sizes[axis] for axis in self.axes)

    def moved(self, offsets: Sequence[Any]) -> list[Any]:
        """Where an element is in the frame. Indices that are known become Python's integers."""
        starts = list(self.starts)
        for axis, offset in zip(self.axes, offsets, strict=True):
            offset = int(offset) if isinstance(offset, np.generic | np.ndarray) else offset
            starts[axis] = offset if isinstance(starts[axis], int) and not starts[axis] else starts[axis] + offset
        return starts

    def part(self, offsets: Sequence[Any], shape: Sequence[Any] = (), steps: Sequence[int] = ()) -> "Ref":
        """`shape` and `steps` are for the last axes, and are 1 for the others."""
        starts, sizes, strides = self.moved(offsets), [1] * len(self.starts), [1] * len(self.starts)
        for values, given in ((sizes, shape), (strides, steps)):
            for axis, value in zip(reversed(self.axes), reversed(given), strict=False):
                values[axis] = int(value) if isinstance(value, np.generic | np.ndarray) else value
        return Ref(self.buffer, self.frame, self.bits, starts, sizes, strides, self.axes, self, self.sized_at_run_time)

    def read(self, xp: Arrays, data: Array) -> Array:
        return self.frame.read(xp, data, (self.starts, self.sizes, self.steps)).reshape(self.shape)

    def write(self, xp: Arrays, data: Array, value: Array) -> Array:
        return self.frame.write(xp, data, (self.starts, self.sizes, self.steps), value.reshape(self.sizes))

    def spans(self) -> list[tuple[int, int]]:
        """The half-open range along each of the frame's axes."""
        ends = (
            start + (size - 1) * step for start, size, step in zip(self.starts, self.sizes, self.steps, strict=True)
        )
        return [(min(start, end), max(start, end) + 1) for start, end in zip(self.starts, ends, strict=True)]

    def _ancestors(self) -> Iterator["Ref"]:
        ref = self
        while ref := ref.parent:  # type: ignore[assignment]
            yield ref

    def trespass(self) -> str | None:
        if 0 in self.sizes:
            return None
        if min(self.sizes, default=0) < 0:
            return f"the size {list(self.shape)} is negative"
        spans = self.spans()
        for outer in self._ancestors():
            for axis, ((low, high), start, size) in enumerate(zip(spans, outer.starts, outer.sizes, strict=True)):
                whole = self.sized_at_run_time and outer.frame is self.buffer.ref.frame and start == 0
                room = self.buffer.extent[axis] if whole and size == self.buffer.type.shape[axis] else size
                if low < start or high > start + room:
                    where = f"index {low - start}" if high == low + 1 else f"the range {low - start}:{high - start}"
                    return f"{where} is outside an axis of size {size}"
        return self.frame.source.trespass() if isinstance(self.frame, Recast) else None


@dataclasses.dataclass(slots=True)
class Rows:
    """What a vreg-level load or store accesses: rows of one word for each lane."""

    buffer: Buffer
    first: Any
    offsets: np.ndarray
    bits = 32

    def read(self, xp: Arrays, data: Array) -> Array:
        return xp.rows(data, self.first, self.offsets)

    def write(self, xp: Arrays, data: Array, value: Array) -> Array:
        return xp.put_rows(data, self.first, self.offsets, value)

    def trespass(self) -> str | None:
        count, offsets = self.buffer.stored_shape[0], self.offsets.tolist()
        if offsets and not -min(offsets) <= self.first < count - max(offsets):
            low, high = self.first + min(offsets), self.first + max(offsets) + 1
            return f"the sublanes {low}:{high} are outside an allocation of {count}"
        return None
