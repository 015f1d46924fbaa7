"""The layout of an array in a TPU's memory, in XLA's notation, and the arithmetic of its tiles."""

import dataclasses
import functools
import itertools
import math
import re
from typing import Self, TypeAlias

COPIES = "smalti.copies"
"""The attribute that lists the copies between layouts that an op causes."""
LANES = 128
_NOTATION = re.compile(r"\{(\d+(?:,\d+)*)?(?::([^}]*))?\}")

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]
"""The dimensions of an array from minor to major. The first lies along lanes, and the second along sublanes."""


@dataclasses.dataclass(frozen=True)
class ArrayLayout:
    """How an array is stored. `{1,0:T(8,128)(2,1)}` is row-major, in 8 by 128 tiles that pack 2 rows into a word.

    Attributes:
        tiles: The first covers the minor dimensions, which are padded to it. The others rearrange its inside.
        memory_space: XLA's number for the memory: 0 is HBM, and 1 is VMEM.
    """

    order: Order
    tiles: tuple[Shape, ...] = ()
    memory_space: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads XLA's notation, and raises ValueError for anything else."""
        found = _NOTATION.fullmatch(text)
        order = _integers(found[1] or "") if found else ()
        if not found or sorted(order) != list(range(len(order))):
            raise ValueError(f"{text!r} is not a layout, such as '{{1,0:T(8,128)}}'")
        tiling, space = (re.search(pattern, found[2] or "") for pattern in (r"T((?:\([\d,]+\))+)", r"S\((\d+)\)"))
        tiles = tuple(map(_integers, tiling[1].split(")("))) if tiling else ()
        if any(0 in tile for tile in tiles):
            raise ValueError(f"the layout {text!r} has an empty tile")
        return cls(order, tiles, int(space[1]) if space else 0)

    def __str__(self) -> str:
        tiles = "".join(f"({','.join(map(str, tile))})" for tile in self.tiles)
        details = (f"T{tiles}" if tiles else "") + (f"S({self.memory_space})" if self.memory_space else "")
        return f"{{{','.join(map(str, self.order))}{':' if details else ''}{details}}}"

    def padded_size(self, shape: Shape) -> int:
        """Returns how many elements an array of this shape takes room for."""
        tile = self.tiles[0][::-1] if self.tiles else ()
        sizes = itertools.zip_longest((shape[dimension] for dimension in self.order), tile, fillvalue=1)
        return math.prod(round_up(size, multiple) for size, multiple in sizes)


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def row_major(rank: int) -> Order:
    return tuple(reversed(range(rank)))


def _tile_rows(rows: int, sublanes: int) -> int:
    """Returns the height of the tiles for this many rows. XLA has lower tiles for up to half of `sublanes`."""
    return min(1 << max(rows - 1, 0).bit_length(), sublanes)


@functools.lru_cache(1 << 12)
def tiled(shape: Shape, bits: int, order: Order, sublanes: int) -> ArrayLayout:
    """Returns the layout that XLA gives an array whose dimensions are in this order."""
    packing = max(32 // bits, 1)
    packed = ((packing, 1),) if packing > 1 else ()
    if len(shape) > 1:
        return ArrayLayout(order, ((max(_tile_rows(shape[order[1]], sublanes), packing), LANES), *packed))
    length = max(_tile_rows(-(-math.prod(shape) // LANES), sublanes), packing) * LANES
    return ArrayLayout(order, ((length,), (LANES,), *packed) if packed and shape else ((length,),))


@functools.lru_cache(1 << 12)
def padding(shape: Shape, order: Order, sublanes: int) -> float:
    """Returns the size of an array of 32-bit elements with its padding, over its size without."""
    return tiled(shape, 32, order, sublanes).padded_size(shape) / max(math.prod(shape), 1)


def with_minor(rank: int, lanes: int, sublanes: int) -> Order:
    """Returns the order that is row-major but for its two minor dimensions."""
    return (lanes, sublanes, *(dimension for dimension in row_major(rank) if dimension not in (lanes, sublanes)))


@functools.lru_cache(1 << 12)
def compact_order(shape: Shape, sublanes: int, among: tuple[int, ...] | None = None) -> Order:
    """Returns the order with the least padding, which is XLA's default. Of equal ones, it is the nearest to row-major.

    With `among`, only those dimensions can be the two minor ones.
    """
    pairs = itertools.permutations(sorted(among or range(len(shape)), reverse=True), 2)
    orders = (with_minor(len(shape), *pair) for pair in pairs)
    return min(orders, key=lambda order: padding(shape, order, sublanes), default=row_major(len(shape)))


def is_same(shape: Shape, first: Order, second: Order) -> bool:
    """Returns whether two orders store an array alike. Outside the tiles, a dimension of size 1 can be anywhere."""

    def places(order: Order) -> list[int | None]:
        return [axis if shape[axis] > 1 else None for at, axis in enumerate(order) if at < 2 or shape[axis] > 1]

    return first == second or places(first) == places(second)


@functools.lru_cache(1 << 12)
def reshaped_order(old: Shape, order: Order, new: Shape) -> Order | None:
    """Returns the order in which a reshape's result has its elements in the same sequence as its operand.

    There is none if the reshape merges dimensions that are not next to each other in `order`.
    """
    long = [axis for axis in order if old[axis] > 1]
    groups = {sources[0]: (sources, targets) for sources, targets in _groups(old, new)}
    found: list[int] = []
    while long:
        sources, targets = groups.get(long[0], ([], []))
        if not sources or long[: len(sources)] != sources:
            return None
        found += targets
        del long[: len(sources)]
    units = [axis for axis in row_major(len(new)) if new[axis] <= 1]
    for at, axis in enumerate(order[:2]):  # A dimension of size 1 that shapes the tiles goes on doing so.
        if old[axis] == 1 and units:
            found.insert(at, units.pop(0))
    return (*found, *units)


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Returns the shortest runs of dimensions, minor first, that hold the same elements before and after a reshape."""
    sources, targets = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    groups = []
    while sources:
        before, after = [sources.pop()], [targets.pop()]
        while excess := math.prod(old[axis] for axis in before) - math.prod(new[axis] for axis in after):
            if excess > 0:
                after.append(targets.pop())
            else:
                before.append(sources.pop())
        groups.append((before, after))
    return groups


@functools.lru_cache(1 << 12)
def is_bitcast(old: Shape, old_order: Order, new: Shape, new_order: Order, sublanes: int) -> bool:
    """Returns whether a reshape between these orders leaves every element where it is."""
    natural = reshaped_order(old, old_order, new)
    if natural is None or not is_same(new, natural, new_order):
        return False
    (old_lanes, old_rows), (new_lanes, new_rows) = (
        [*(shape[axis] for axis in order), 1, 1][:2] for shape, order in ((old, old_order), (new, new_order))
    )
    if (old_lanes, old_rows) == (new_lanes, new_rows):
        return True
    if old_rows % _tile_rows(old_rows, sublanes) or new_rows % _tile_rows(new_rows, sublanes):
        return False
    if old_lanes == new_lanes:
        return old_lanes <= LANES or _tile_rows(old_rows, sublanes) == _tile_rows(new_rows, sublanes)
    # Tiles change nothing in an array that is one tile wide or one row high.
    pairs = (old_lanes, old_rows), (new_lanes, new_rows)
    return all(lanes == LANES or (rows == 1 and lanes % LANES == 0) for lanes, rows in pairs)
