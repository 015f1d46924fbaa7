"""What a random call with a store beside DMAs does."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from workloads.calls.stores.reference import DIGITS, addresses_in, indexed, viewed

LANES = 128


class Index(NamedTuple):
    """Along one axis. A start that is known only at run time has a `multiple`, which the kernel declares."""

    start: int
    size: int
    stride: int = 1
    multiple: int | None = None
    squeezed: bool = False


class View(NamedTuple):
    """A "slice" by indices, a "reshape" to a shape, or a "bitcast" to a type."""

    kind: str
    argument: tuple | str


class Copy(NamedTuple):
    """A DMA of `data` into a part of the buffer, or out of it if there is none."""

    indices: tuple[Index, ...]
    data: np.ndarray | None


@dataclasses.dataclass
class Plan:
    """Arrays hold digits, as the reference describes.

    Attributes:
        home: Whether the buffer is "scratch", "scoped" or the "output".
        timing: The DMAs start just before the store ("block"), in the "loop" iteration or "grid" step before it, or
            they have "ended" by then.
    """

    chip: str
    dtype: str
    shape: tuple[int, ...]
    home: str
    timing: str
    initial: np.ndarray
    views: list[View] = dataclasses.field(default_factory=list)
    indices: tuple[Index, ...] = ()
    value: np.ndarray | None = None
    mask: np.ndarray | None = None
    copies: list[Copy] = dataclasses.field(default_factory=list)

    @property
    def stored_dtype(self):
        return next((view.argument for view in reversed(self.views) if view.kind == "bitcast"), self.dtype)

    def ref(self):
        """The addresses of the last view."""
        return functools.reduce(viewed, self.views, addresses_in(self.shape, self.dtype))

    def addresses(self):
        """Those that the store names."""
        return indexed(self.ref(), self.indices)


class _Drawing:
    def __init__(self, random):
        self.random = random

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def digits(self, shape):
        """Digits from 1 to 6 make no NaN, infinity or subnormal in any view."""
        return self.random.integers(1, 7, size=shape)

    def plan(self):
        pick = self.pick
        dtype = pick("bfloat16", "bfloat16", "int8", "int8", "int4", "float32")
        packing = 8 // DIGITS[dtype]
        shape = pick(16, 24, 32, 32, 40, 64, 64, 19, 36), pick(128, 128, 128, 256, 256, 384, 64, 200)
        shape = pick(*[shape] * 6, (pick(2, 3), min(shape[0], 32), shape[1]), (pick(512, 1024, 1100) * packing,))
        timing = pick("block", "block", "loop", "loop", "grid", "grid", "ended")
        home = pick("scratch", "scratch", "output", "scratch" if timing == "grid" else "scoped")
        chip = pick("v4", "v5e", "v5p", "v6e", "7x")
        plan = Plan(chip, dtype, shape, home, timing, self.digits((*shape, DIGITS[dtype])))
        self.add_views(plan)
        is_masked = self.chance(0.45)
        plan.indices = self.indices(plan.ref().shape[:-1], may_stick_out=is_masked and not plan.views)
        addresses = plan.addresses()
        plan.value = self.digits(addresses.shape)
        plan.mask = self.mask(addresses) if is_masked else None
        for _ in range(pick(1, 2, 2)):
            self.add_copy(plan)
        return plan

    def add_views(self, plan):
        kinds = [[]] * 5 + [["slice"], ["slice"], ["bitcast"], ["bitcast"], ["reshape"]]
        kinds = self.pick(*kinds, ["tiles", "bitcast"], ["tiles", "reshape"], ["bitcast", "slice"])
        for kind in kinds:
            *shape, digits = plan.ref().shape
            if kind == "slice":
                plan.views.append(View("slice", self.part(shape, self.pick(1, 1, 8))))
            elif kind == "tiles":
                plan.views.append(View("slice", self.part(shape, 8, is_aligned=True)))
            elif len(shape) == 1:
                continue  # Pallas neither reshapes nor bitcasts such a ref.
            elif kind == "reshape":
                size = math.prod(shape)
                widths = [width for width in (shape[-1], 64, LANES, 2 * LANES) if size % width == 0] or [size]
                width = self.pick(*widths)
                halves = [(2, size // width // 2, width)] * (size // width % 2 == 0)
                plan.views.append(View("reshape", self.pick((size // width, width), *halves)))
            else:
                fitting = [dtype for dtype, own in DIGITS.items() if shape[-2] * digits % own == 0 and own != digits]
                plan.views += [View("bitcast", self.pick(*fitting))] if fitting else []

    def part(self, shape, rows, is_aligned=False):
        """A slice of at least half of each axis. An aligned one has a run-time start only at whole tiles."""
        indices = []
        for axis, extent in enumerate(shape, -len(shape)):
            unit = {-2: rows, -1: LANES if rows > 1 else 1}.get(axis, 1)
            count = extent // unit
            if count < 2 or self.chance(0.6 if axis == -1 and len(shape) > 1 else 0.1):
                indices.append(Index(0, extent))
                continue
            size = int(self.random.integers((count + 1) // 2, count))
            start = int(self.random.integers(count - size + 1)) * unit
            multiple = math.gcd(start, 1024) if is_aligned else unit
            is_dynamic = self.chance(0.4) and (not is_aligned or multiple >= {-2: 64, -1: 1024}.get(axis, 1))
            indices.append(Index(start, size * unit, 1, multiple if is_dynamic else None))
        return tuple(indices)

    def indices(self, shape, may_stick_out):
        indices = []
        for axis, extent in enumerate(shape, -len(shape)):
            is_lanes = axis == -1 and len(shape) > 1
            if self.chance(0.6 if is_lanes else 0.12):
                indices.append(Index(0, extent))
                continue
            stride = self.pick(2, 3, 4, 8) if self.chance(0.08 if axis == -1 else 0.25) else 1
            sizes = (1, 5, 64, 128, 128, 130, 256) if axis == -1 else (1, 1, 2, 2, 3, 4, 5, 8, 8, 16)
            size = min(self.pick(*sizes), (extent - 1) // stride + 1)
            unit = self.pick(1, 1, 128, 256) if axis == -1 else self.pick(1, 1, 1, 2, 4, 8, 16)
            is_dynamic, room = self.chance(0.6), extent - (size - 1) * stride
            room = extent if is_dynamic and may_stick_out and self.chance(0.3) else room
            start = int(self.random.integers(room)) // unit * unit
            squeezed = size == 1 and axis < -1 and self.chance(0.4)
            indices.append(Index(start, size, stride if size > 1 else 1, unit if is_dynamic else None, squeezed))
        return tuple(indices)

    def mask(self, addresses):
        *shape, _ = addresses.shape
        varying = [size if self.chance(0.7) else 1 for size in shape]
        return (self.random.random(varying) < self.pick(0.3, 0.7, 1)) & (addresses[..., 0] >= 0)

    def region(self, plan):
        """A part of the buffer that a DMA can move: rows of whole words, in an aligned run."""
        packing, indices = 8 // DIGITS[plan.dtype], []
        for axis, extent in enumerate(plan.shape, -len(plan.shape)):
            if len(plan.shape) == 1:
                size = LANES * packing * self.pick(1, 1, 2)
            else:
                size = {-2: packing * self.pick(1, 1, 2, 4, 8), -1: self.pick(LANES, extent)}.get(axis, 1)
            size = min(size, extent)
            indices.append(Index(int(self.random.integers(extent // size)) * size, size))
        return tuple(indices)

    def add_copy(self, plan):
        """Takes the nearest of some regions that the store leaves alone. A mask may be cleared to make room."""
        whole, named = addresses_in(plan.shape, plan.dtype), plan.addresses()
        regions = [self.region(plan) for _ in range(24)]
        busy = np.zeros(whole.size, bool)
        for copy in plan.copies:
            busy[indexed(whole, copy.indices)] = True
        if plan.mask is None or self.chance(0.3):
            busy[named[named >= 0] if plan.mask is None else named[plan.mask]] = True
        free = [region for region in regions if not busy[whole[_slices(region)]].any()]
        if not free:
            return
        *stored, _ = np.unravel_index(named[named >= 0], whole.shape)
        region = min(free, key=functools.partial(_distance, [(at.min(), at.max()) for at in stored]))
        copied = whole[_slices(region)]
        if plan.mask is not None:
            plan.mask &= ~np.isin(named, copied).any(-1)
        plan.copies.append(Copy(region, self.digits(copied.shape) if self.chance(0.8) else None))


def _slices(region):
    return tuple(slice(index.start, index.start + index.size) for index in region)


def _distance(box, region):
    """From the box around the store, in rows. A tile of lanes counts as four."""
    pairs = zip(box, region, strict=True)
    gaps = [max(index.start - last, first - (index.start + index.size - 1), 0) for (first, last), index in pairs]
    return sum(gap * weight for gap, weight in zip(reversed(gaps), (4 / LANES, 1, 16), strict=False))


def draw(random):
    return _Drawing(random).plan()
