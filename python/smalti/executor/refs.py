"""Defines the views of buffers that memrefs stand for, and the regions that ops access.

Memory holds raw bits. A view holds no data: it reads from, and writes to, an array that it is given. So the same view
serves a NumPy array, a JAX value, and the checked mode's record of which bits are defined. An access takes time in
proportion to its own size, and never to its buffer's.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from smalti.executor.arrays import NUMPY, Array, Arrays, Integer, is_known, unsigned
from smalti.executor.frames import LANES, DenseFrame, ElementAddress, Frame, RecastFrame, TiledFrame
from smalti.executor.program import ArrayType
from smalti.mosaic.analysis import Interval

if TYPE_CHECKING:
    from smalti.executor.buffers import KernelBuffer


class AxisRange(NamedTuple):
    """The elements from `low` up to `low + size` along an axis that has `room` elements."""

    low: Integer
    size: Integer
    room: Integer

    @property
    def cannot_fit(self) -> bool:
        """Whether it is sure to leave the axis."""
        low, size, room = map(Interval.of, self)
        return low.most < 0 or max(low.least, 0) + size.least > room.most

    @property
    def is_known(self) -> bool:
        return type(self.low) is type(self.size) is type(self.room) is int

    @property
    def surely_fits(self) -> bool:
        """Whether it is sure to lie inside the axis."""
        low, size, room = self
        if type(low) is int and not low and size is room:
            return True
        if self.is_known:
            return 0 <= low <= room - size
        low, size, room = map(Interval.of, self)
        return low.least >= 0 and low.most + size.most <= room.least

    def __str__(self) -> str:
        where = f"index {self.low}" if self.size == 1 else f"the range {self.low}:{self.low + self.size}"
        return f"{where} is outside an axis of size {self.room}"


class MemoryRegion(Protocol):
    """A part of a buffer that an op reads or writes. With `clip`, what lies outside reads as poison and is not
    written.
    """

    @property
    def buffer(self) -> "KernelBuffer": ...

    @property
    def bits(self) -> int: ...

    @property
    def shape(self) -> tuple[Integer, ...]: ...

    def read(self, xp: Arrays, data: Array, clip: bool = False) -> Array:
        """Returns its raw bits from a buffer's contents."""

    def write(self, xp: Arrays, data: Array, value: Array, clip: bool = False) -> Array:
        """Returns a buffer's contents with these raw bits in it."""

    def unproven_ranges(self) -> list[AxisRange]:
        """Returns the ranges that may be out of bounds. If its indices are known, those are the ones that are."""

    def run(self, stored: Sequence[int]) -> int:
        """Returns a length such that it consists of aligned, contiguous runs of that length in these contents."""

    @property
    def unit(self) -> int:
        """How many bits of an element are sure to be stored next to each other."""

    def places(self, xp: Arrays, run: int, unit: int, stored: Sequence[int]) -> list[ElementAddress]:
        """Returns the addresses of the first elements of its runs, once for each field of `unit` bits."""


def _number(x: Integer) -> Integer:
    """Turns a NumPy scalar into a Python integer."""
    return int(x) if isinstance(x, np.generic | np.ndarray) else x


def _sum(a: Integer, b: Integer) -> Integer:
    """Adds two indices, without tracing an addition of zero."""
    if type(a) is int and not a:
        return b
    return a if type(b) is int and not b else a + b


def inside(xp: Arrays, place: ElementAddress) -> Array:
    """Returns whether each address lies in its buffer."""
    return functools.reduce(xp.logical_and, ((at >= 0) & (at < size) for at, size in place.bounds), np.True_)


@dataclasses.dataclass(slots=True)
class RefView:
    """The value of a memref, or the part of one that an op accesses. It is a box in a frame.

    For `x.at[2, 8:16]` of a buffer of shape (4, 64, 128):

        starts = (2, 8, 0)    sizes = (1, 8, 128)    axes = (1, 2)    shape = (8, 128)
    """

    buffer: "KernelBuffer"
    frame: Frame
    bits: int
    starts: Sequence[Integer]
    sizes: Sequence[Integer]
    steps: Sequence[int]
    axes: Sequence[int]
    """The frame's axis for each of its own. Those that are left out have been squeezed."""
    parent: "RefView | None" = None
    """The ref that this is a slice of."""
    offsets: Sequence[Integer] = ()
    """Its starts, counted from the parent's."""
    multiple: int = 0
    """A number that divides its start on the last axis."""
    sized_at_run_time: bool = False
    """Whether it may reach into the padding of its buffer's last tile."""

    @staticmethod
    def of(buffer: "KernelBuffer", frame: Frame, type: ArrayType) -> "RefView":
        """Returns the view of a whole frame."""
        rank = len(type.shape)
        return RefView(buffer, frame, type.bits, (0,) * rank, type.shape, (1,) * rank, range(rank))

    @property
    def shape(self) -> tuple[Integer, ...]:
        return tuple(self.sizes[axis] for axis in self.axes)

    def moved(self, offsets: Sequence[Integer]) -> list[Integer]:
        """Returns the index in the frame of one of its elements."""
        starts = list(self.starts)
        for axis, offset in zip(self.axes, offsets, strict=True):
            starts[axis] = _sum(starts[axis], offset)
        return starts

    def part(
        self, offsets: Sequence[Integer], shape: Sequence[Integer] = (), steps: Sequence[int] = (), multiple: int = 1
    ) -> "RefView":
        """Returns a slice of it. `shape` and `steps` are for the last axes, and `multiple` divides the last offset."""
        rank = len(self.starts)
        moves, sizes, strides = [0] * rank, [1] * rank, [1] * rank
        for values, given in ((moves, offsets), (sizes, shape), (strides, steps)):
            for axis, value in zip(reversed(self.axes), reversed(given), strict=False):
                values[axis] = _number(value)
        starts = list(map(_sum, self.starts, moves))
        multiple = math.gcd(self.multiple, moves[-1] if rank and type(moves[-1]) is int else multiple)
        return RefView(
            self.buffer, self.frame, self.bits, starts, sizes, strides, self.axes, self, moves, multiple,
            self.sized_at_run_time,
        )  # fmt: skip

    def narrowed(self, axis: int, first: Integer, count: Integer) -> "RefView":
        """Returns `count` of its elements along one of its axes, from `first` on."""
        at, starts, sizes = self.axes[axis], list(self.starts), list(self.sizes)
        offsets, move = list(self.offsets or [0] * len(starts)), _number(first * self.steps[at])
        starts[at], offsets[at], sizes[at] = _sum(starts[at], move), _sum(offsets[at], move), _number(count)
        multiple = 1 if at == len(starts) - 1 else self.multiple
        return dataclasses.replace(self, starts=starts, sizes=sizes, offsets=offsets, multiple=multiple)

    def _padding(self) -> tuple[Sequence[int], Sequence[int]]:
        """Returns the sizes of the whole frame, without its padding to whole tiles and with it."""
        if self.parent:
            return self.parent._padding()
        if isinstance(self.frame, TiledFrame):
            return self.sizes, self.frame.shape
        return self.sizes, self.buffer.extent if isinstance(self.frame, DenseFrame) else self.sizes

    def unproven_ranges(self) -> list[AxisRange]:
        if any(type(size) is int and size == 0 for size in self.sizes):
            return []
        pairs = zip(self.sizes, self.steps, strict=True)
        lengths = [size if step == 1 else (size - 1) * step + 1 for size, step in pairs]
        wholes = list(zip(*self._padding(), strict=True)) if self.sized_at_run_time else ()
        found, ref, lows = [], self, [0] * len(self.sizes)
        while outer := ref.parent:
            lows, rooms = list(map(_sum, lows, ref.offsets)), outer.sizes
            if wholes:
                limits = zip(rooms, wholes, strict=True)
                rooms = [extent if type(room) is int and room == size else room for room, (size, extent) in limits]
            found += [span for span in map(AxisRange, lows, lengths, rooms) if not span.surely_fits]
            ref = outer
        if isinstance(self.frame, RecastFrame):
            found += self.frame.source.unproven_ranges()
        return found

    def run(self, stored: Sequence[int]) -> int:
        if not self.sizes or self.steps[-1] != 1 or type(self.sizes[-1]) is not int:
            return 1
        return math.gcd(self.frame.run(stored), self.sizes[-1], self.multiple)

    @property
    def unit(self) -> int:
        return self.frame.unit

    def places(self, xp: Arrays, run: int, unit: int, stored: Sequence[int]) -> list[ElementAddress]:
        counts, steps = list(self.sizes), list(self.steps)
        if counts:
            counts[-1], steps[-1] = counts[-1] // run, steps[-1] * run
        index = [
            start if count == 1 else NUMPY.iota(counts, axis) * step + start
            for axis, (start, count, step) in enumerate(zip(self.starts, counts, steps, strict=True))
        ]
        found = (self.frame.locate(index, bit, stored) for bit in range(0, self.bits, unit))
        return [place._replace(offset=_broadcast(xp, place.offset, counts)) for place in found]

    def _is_box(self, data: Array, clip: bool) -> bool:
        """Returns whether it is a plain slice of the contents, and one that cannot be only partly out of bounds."""
        if type(self.frame) is not DenseFrame or any(step != 1 for step in self.steps):
            return False
        ranges = map(AxisRange, self.starts, self.sizes, data.shape)
        return not clip or all(span.size == 1 <= span.room or span.surely_fits for span in ranges)

    def _clamped(self, xp: Arrays, data: Array) -> tuple[list[Integer], Array]:
        """Returns starts that lie in the contents, and whether they are its own."""
        starts, bounds = list(self.starts), []
        for axis, span in enumerate(map(AxisRange, self.starts, self.sizes, data.shape)):
            if not span.surely_fits:
                starts[axis] = xp.clamp_start(span.low, span.room - 1)
                bounds.append((span.low, span.room))
        return starts, inside(xp, ElementAddress(0, 0, bounds))

    def read(self, xp: Arrays, data: Array, clip: bool = False) -> Array:
        raw = unsigned(self.bits)
        if any(size == 0 for size in self.sizes):
            return xp.zeros(self.shape, raw)
        if not self._is_box(data, clip):
            return gather(xp, self, data, clip).reshape(self.shape)
        if not clip:
            return xp.view(xp.slice_at(data, self.starts, self.sizes).reshape(self.shape), raw)
        starts, fits = self._clamped(xp, data)
        bits = xp.view(xp.slice_at(data, starts, self.sizes).reshape(self.shape), raw)
        return xp.where(fits, bits, xp.poison_bits(self.shape, self.bits))

    def write(self, xp: Arrays, data: Array, value: Array, clip: bool = False) -> Array:
        if any(size == 0 for size in self.sizes):
            return data
        if not self._is_box(data, clip):
            return scatter(xp, self, data, value, clip)
        starts, value = self.starts, xp.view(value.reshape(self.sizes), data.dtype)
        if clip:
            starts, fits = self._clamped(xp, data)
            value = xp.where(fits, value, xp.slice_at(data, starts, self.sizes))
        return xp.update_slice(data, starts, value)

    def spans(self) -> list[tuple[int, int]]:
        """Returns its half-open range along each of the frame's axes. Its steps must be ones."""
        return [(start, start + size) for start, size in zip(self.starts, self.sizes, strict=True)]


def gather(xp: Arrays, region: MemoryRegion, data: Array, clip: bool) -> Array:
    """Reads a region by the addresses of its runs."""
    run, unit, pieces = region.run(data.shape), region.unit, []
    for place in region.places(xp, run, unit, data.shape):
        piece = xp.view(xp.runs(data, place.offset, run), unsigned(region.buffer.bits))
        if unit < region.buffer.bits:
            piece = _field(xp, piece, place.bit, unit).astype(unsigned(unit))
        if clip:
            piece = xp.where(xp.expand_dims(inside(xp, place), -1), piece, xp.poison_bits(piece.shape, unit))
        pieces.append(piece)
    return xp.join(xp.stack(pieces, -1), unit) if pieces[1:] else pieces[0]


def scatter(xp: Arrays, region: MemoryRegion, data: Array, value: Array, clip: bool) -> Array:
    """Writes a region by the addresses of its runs, which must all differ."""
    run, unit = region.run(data.shape), region.unit
    for number, place in enumerate(region.places(xp, run, unit, data.shape)):
        piece, fits = value.reshape(*place.offset.shape, run), inside(xp, place) if clip else None
        if unit < region.bits:
            piece = _field(xp, piece, number * unit, unit)
        piece, shares = xp.cast(piece, unsigned(region.buffer.bits)), unit < region.buffer.bits
        if shares:  # Several elements lie in one of the data's, and each adds the change in its own field.
            old = _field(xp, xp.runs(data, place.offset, run), place.bit, unit)
            piece = piece - old << _shift(xp, place.bit, piece)
        data = xp.put_runs(data, place.offset, xp.view(piece, data.dtype), fits, add=shares)
    return data


def _broadcast(xp: Arrays, offsets: Array, shape: Sequence[int]) -> Array:
    """Broadcasts addresses. Known ones stay in NumPy, so that XLA has nothing to fold."""
    return np.broadcast_to(offsets, shape) if is_known(offsets) else xp.broadcast_to(offsets, shape)


def _shift(xp: Arrays, bit: Integer, runs: Array) -> Array:
    bit = xp.asarray(bit).astype(runs.dtype)
    return bit[..., None] if bit.ndim else bit


def _field(xp: Arrays, runs: Array, bit: Integer, width: int) -> Array:
    return runs >> _shift(xp, bit, runs) & runs.dtype.type((1 << width) - 1)


@dataclasses.dataclass(slots=True)
class VregRows:
    """The region that a vreg-level load or store accesses: the rows `first + offsets`, of one word for each lane."""

    buffer: "KernelBuffer"
    first: Integer
    offsets: np.ndarray
    bits = unit = 32

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.offsets), LANES

    def read(self, xp: Arrays, data: Array, clip: bool = False) -> Array:
        if not clip:
            return xp.rows(data, self.first, self.offsets)
        (place,) = self.places(xp, LANES, 32, data.shape)
        return xp.where(inside(xp, place), xp.runs(data, place.offset[:, 0], LANES), xp.poison_bits(self.shape, 32))

    def write(self, xp: Arrays, data: Array, value: Array, clip: bool = False) -> Array:
        if not clip:
            return xp.put_rows(data, self.first, self.offsets, value)
        (place,) = self.places(xp, LANES, 32, data.shape)
        return xp.put_runs(data, place.offset, value[:, None], inside(xp, place))

    def unproven_ranges(self) -> list[AxisRange]:
        offsets, count = self.offsets.tolist(), self.buffer.stored_shape[0]
        if not offsets:
            return []
        low, high = min(offsets), max(offsets) + 1
        if type(self.first) is int and -low <= self.first <= count - high:
            return []
        span = AxisRange(_sum(self.first, low), high - low, count)
        return [] if span.surely_fits else [span]

    def run(self, stored: Sequence[int]) -> int:
        return LANES

    def places(self, xp: Arrays, run: int, unit: int, stored: Sequence[int]) -> list[ElementAddress]:
        rows = self.offsets[:, None] + self.first
        words = rows * LANES + np.arange(0, LANES, run, dtype=np.int32)
        return [ElementAddress(words, bit, [(rows, stored[0])]) for bit in range(0, 32, unit)]
