"""The views of buffers that memrefs are, and the regions that ops access.

Memory holds raw bits. A view holds no data: it reads from, and writes to, an array that it is given. So the same view
serves a NumPy array, a JAX value, and the checked mode's record of which bits are defined. An access takes time in
proportion to its own size, and never to its buffer's.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from smalti.executor.arrays import NUMPY, Array, Arrays, unsigned
from smalti.executor.frames import LANES, Dense, Frame, Place, Recast, Tiled
from smalti.executor.program import Type
from smalti.mosaic.analysis.ranges import Interval

if TYPE_CHECKING:
    from smalti.executor.buffers import Buffer


class Reach(NamedTuple):
    """How a region lies along one axis of something that it is a part of."""

    low: Any
    size: Any
    room: Any
    axis: int = 0

    @property
    def cannot_fit(self) -> bool:
        """Sure to stick out."""
        low, size, room = map(Interval.of, self[:3])
        return low.most < 0 or max(low.least, 0) + size.least > room.most

    @property
    def is_known(self) -> bool:
        return type(self.low) is type(self.size) is type(self.room) is int

    @property
    def surely_fits(self) -> bool:
        low, size, room, _ = self
        if type(low) is int and not low and size is room:
            return True
        if self.is_known:
            return 0 <= low <= room - size
        low, size, room = map(Interval.of, self[:3])
        return low.least >= 0 and low.most + size.most <= room.least

    def __str__(self) -> str:
        where = f"index {self.low}" if self.size == 1 else f"the range {self.low}:{self.low + self.size}"
        return f"{where} is outside an axis of size {self.room}"


class Region(Protocol):
    """Some bits of a buffer. With `clip`, what lies outside the buffer is read as poison, and is not written."""

    @property
    def buffer(self) -> "Buffer": ...

    @property
    def bits(self) -> int: ...

    @property
    def shape(self) -> tuple[Any, ...]: ...

    def read(self, xp: Arrays, data: Array, clip: bool = False) -> Array: ...

    def write(self, xp: Arrays, data: Array, value: Array, clip: bool = False) -> Array: ...

    def doubts(self) -> list[Reach]:
        """The ways in which it may be out of bounds. Where its indices are known, those in which it is."""

    def run(self, stored: Sequence[int]) -> int:
        """It is made of aligned runs of so many neighbours in data of this shape."""

    @property
    def unit(self) -> int:
        """How many bits of an element surely lie together."""

    def places(self, xp: Arrays, run: int, unit: int, stored: Sequence[int]) -> list[Place]:
        """Of the first element of each run: one for each piece of `unit` bits in an element."""


def _number(x: Any) -> Any:
    """Indices that are known become Python's integers."""
    return int(x) if isinstance(x, np.generic | np.ndarray) else x


def _sum(a: Any, b: Any) -> Any:
    return b if type(a) is int and not a else a if type(b) is int and not b else a + b


def inside(xp: Arrays, place: Place) -> Array:
    return functools.reduce(xp.logical_and, ((at >= 0) & (at < size) for at, size in place.bounds), np.True_)


@dataclasses.dataclass(slots=True)
class Ref:
    """A memref's value, or the part of one that an op accesses: a box in a frame, less the axes that are squeezed."""

    buffer: "Buffer"
    frame: Frame
    bits: int
    starts: Sequence[Any]
    sizes: Sequence[Any]
    steps: Sequence[int]
    axes: Sequence[int]
    """The frame's axis for each of the ref's."""
    parent: "Ref | None" = None
    """The ref that this is a slice of."""
    offsets: Sequence[Any] = ()
    """From the parent's starts."""
    multiple: int = 0
    """Of the start on the last axis."""
    sized_at_run_time: bool = False

    @staticmethod
    def of(buffer: "Buffer", frame: Frame, type: Type) -> "Ref":
        rank = len(type.shape)
        return Ref(buffer, frame, type.bits, (0,) * rank, type.shape, (1,) * rank, range(rank))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.sizes[axis] for axis in self.axes)

    def moved(self, offsets: Sequence[Any]) -> list[Any]:
        """Where an element is in the frame."""
        starts = list(self.starts)
        for axis, offset in zip(self.axes, offsets, strict=True):
            starts[axis] = _sum(starts[axis], offset)
        return starts

    def part(
        self, offsets: Sequence[Any], shape: Sequence[Any] = (), steps: Sequence[int] = (), multiple: int = 1
    ) -> "Ref":
        """`shape` and `steps` are for the last axes, and are 1 for the others. `multiple` is of the last offset."""
        rank = len(self.starts)
        moves, sizes, strides = [0] * rank, [1] * rank, [1] * rank
        for values, given in ((moves, offsets), (sizes, shape), (strides, steps)):
            for axis, value in zip(reversed(self.axes), reversed(given), strict=False):
                values[axis] = _number(value)
        starts = list(map(_sum, self.starts, moves))
        multiple = math.gcd(self.multiple, moves[-1] if rank and type(moves[-1]) is int else multiple)
        return Ref(
            self.buffer, self.frame, self.bits, starts, sizes, strides, self.axes, self, moves, multiple,
            self.sized_at_run_time,
        )  # fmt: skip

    def narrowed(self, axis: int, first: Any, count: Any) -> "Ref":
        """Some of its elements along one of its axes."""
        at, starts, sizes = self.axes[axis], list(self.starts), list(self.sizes)
        offsets, move = list(self.offsets or [0] * len(starts)), _number(first * self.steps[at])
        starts[at], offsets[at], sizes[at] = _sum(starts[at], move), _sum(offsets[at], move), _number(count)
        multiple = 1 if at == len(starts) - 1 else self.multiple
        return dataclasses.replace(self, starts=starts, sizes=sizes, offsets=offsets, multiple=multiple)

    def _padding(self) -> tuple[Sequence[int], Sequence[int]]:
        """The sizes of the whole frame, without its padding to whole tiles and with it."""
        if self.parent:
            return self.parent._padding()
        frame = self.frame
        return self.sizes, frame.shape if isinstance(frame, Tiled) else self.buffer.extent if type(
            frame
        ) is Dense else self.sizes

    def doubts(self) -> list[Reach]:
        if any(type(size) is int and size == 0 for size in self.sizes):
            return []
        found, ref, lows = [], self, [0] * len(self.sizes)
        spans = [
            size if step == 1 else (size - 1) * step + 1 for size, step in zip(self.sizes, self.steps, strict=True)
        ]
        wholes = list(zip(*self._padding(), strict=True)) if self.sized_at_run_time else ()
        while outer := ref.parent:
            lows, rooms = list(map(_sum, lows, ref.offsets)), outer.sizes
            if wholes:
                pairs = zip(rooms, wholes, strict=True)
                rooms = [extent if type(room) is int and room == size else room for room, (size, extent) in pairs]
            found += [reach for reach in map(Reach, lows, spans, rooms, range(len(lows))) if not reach.surely_fits]
            ref = outer
        return found + self.frame.source.doubts() if isinstance(self.frame, Recast) else found

    def run(self, stored: Sequence[int]) -> int:
        if not self.sizes or self.steps[-1] != 1 or type(self.sizes[-1]) is not int:
            return 1
        return math.gcd(self.frame.run(stored), self.sizes[-1], self.multiple)

    @property
    def unit(self) -> int:
        return self.frame.unit

    def places(self, xp: Arrays, run: int, unit: int, stored: Sequence[int]) -> list[Place]:
        counts, steps = list(self.sizes), list(self.steps)
        if counts:
            counts[-1], steps[-1] = counts[-1] // run, steps[-1] * run
        index = [
            start if count == 1 else NUMPY.iota(counts, axis) * step + start
            for axis, (start, count, step) in enumerate(zip(self.starts, counts, steps, strict=True))
        ]
        found = (self.frame.locate(index, bit, stored) for bit in range(0, self.bits, unit))
        return [place._replace(offset=xp.broadcast_to(place.offset, counts)) for place in found]

    def _is_window(self, data: Array, clip: bool) -> bool:
        """Whether it is a solid box of the data, and one that cannot stick out in part."""
        if type(self.frame) is not Dense or any(step != 1 for step in self.steps):
            return False
        reaches = map(Reach, self.starts, self.sizes, data.shape)
        return not clip or all(reach.size == 1 <= reach.room or reach.surely_fits for reach in reaches)

    def _clamped(self, xp: Arrays, data: Array) -> tuple[list[Any], Array]:
        """Starts that lie in the data, and whether they are the window's own."""
        starts, bounds = list(self.starts), []
        for axis, reach in enumerate(map(Reach, self.starts, self.sizes, data.shape)):
            if not reach.surely_fits:
                starts[axis] = xp.clamp_start(reach.low, reach.room - 1)
                bounds.append((reach.low, reach.room))
        return starts, inside(xp, Place(0, 0, bounds))

    def read(self, xp: Arrays, data: Array, clip: bool = False) -> Array:
        raw = unsigned(self.bits)
        if any(size == 0 for size in self.sizes):
            return xp.zeros(self.shape, raw)
        if not self._is_window(data, clip):
            return self._gather(xp, data, clip).reshape(self.shape)
        if not clip:
            return xp.view(xp.window(data, self.starts, self.sizes).reshape(self.shape), raw)
        starts, fits = self._clamped(xp, data)
        bits = xp.view(xp.window(data, starts, self.sizes).reshape(self.shape), raw)
        return xp.where(fits, bits, xp.poison_bits(self.shape, self.bits))

    def write(self, xp: Arrays, data: Array, value: Array, clip: bool = False) -> Array:
        if any(size == 0 for size in self.sizes):
            return data
        if not self._is_window(data, clip):
            return self._scatter(xp, data, value, clip)
        starts, value = self.starts, xp.view(value.reshape(self.sizes), data.dtype)
        if clip:
            starts, fits = self._clamped(xp, data)
            value = xp.where(fits, value, xp.window(data, starts, self.sizes))
        return xp.put_window(data, starts, value)

    def _gather(self, xp: Arrays, data: Array, clip: bool) -> Array:
        run, unit, pieces = self.run(data.shape), self.frame.unit, []
        for place in self.places(xp, run, unit, data.shape):
            piece = xp.view(xp.runs(data, place.offset, run), unsigned(self.buffer.bits))
            if unit < self.buffer.bits:
                piece = _field(xp, piece, place.bit, unit).astype(unsigned(unit))
            if clip:
                piece = xp.where(xp.expand_dims(inside(xp, place), -1), piece, xp.poison_bits(piece.shape, unit))
            pieces.append(piece)
        return xp.join(xp.stack(pieces, -1), unit) if pieces[1:] else pieces[0]

    def _scatter(self, xp: Arrays, data: Array, value: Array, clip: bool) -> Array:
        run, unit = self.run(data.shape), self.frame.unit
        for number, place in enumerate(self.places(xp, run, unit, data.shape)):
            piece, fits = value.reshape(*place.offset.shape, run), inside(xp, place) if clip else None
            if unit < self.bits:
                piece = _field(xp, piece, number * unit, unit)
            piece, shares = xp.cast(piece, unsigned(self.buffer.bits)), unit < self.buffer.bits
            if shares:  # Several elements lie in one of the data's, and each adds the change in its own field.
                old = _field(xp, xp.runs(data, place.offset, run), place.bit, unit)
                piece = piece - old << _shift(xp, place.bit, piece)
            data = xp.put_runs(data, place.offset, xp.view(piece, data.dtype), fits, add=shares)
        return data

    def spans(self) -> list[tuple[int, int]]:
        """The half-open range along each of the frame's axes, if its steps are ones."""
        return [(start, start + size) for start, size in zip(self.starts, self.sizes, strict=True)]


def _shift(xp: Arrays, bit: Any, runs: Array) -> Array:
    bit = xp.asarray(bit).astype(runs.dtype)
    return bit[..., None] if bit.ndim else bit


def _field(xp: Arrays, runs: Array, bit: Any, width: int) -> Array:
    return runs >> _shift(xp, bit, runs) & runs.dtype.type((1 << width) - 1)


@dataclasses.dataclass(slots=True)
class Rows:
    """What a vreg-level load or store accesses: rows of one word for each lane."""

    buffer: "Buffer"
    first: Any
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

    def doubts(self) -> list[Reach]:
        offsets, count = self.offsets.tolist(), self.buffer.stored_shape[0]
        if not offsets:
            return []
        low, high = min(offsets), max(offsets) + 1
        if type(self.first) is int and -low <= self.first <= count - high:
            return []
        reach = Reach(_sum(self.first, low), high - low, count)
        return [] if reach.surely_fits else [reach]

    def run(self, stored: Sequence[int]) -> int:
        return LANES

    def places(self, xp: Arrays, run: int, unit: int, stored: Sequence[int]) -> list[Place]:
        rows = self.offsets[:, None] + self.first
        words = rows * LANES + np.arange(0, LANES, run, dtype=np.int32)
        return [Place(words, bit, [(rows, stored[0])]) for bit in range(0, 32, unit)]
