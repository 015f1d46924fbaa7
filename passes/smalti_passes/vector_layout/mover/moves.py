"""Data movement as a map from each element to the address that it comes from.

A source is a sequence of rows of `lanes` elements: the rows of some vregs, or those of a buffer. An address holds the
source's number in its high bits, and `row * lanes + lane` in its low bits. An array of addresses is kept as a sum of
terms that broadcast against each other, so it is seldom spelled out element by element.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from smalti.layout import VectorLayout

SOURCE_SHIFT = 40
OFFSET_BITS = (1 << SOURCE_SHIFT) - 1
NOWHERE = -(1 << 55)
"""Added to an address, makes it negative: any value will do there."""
_MOST_ADDRESSES = 1 << 26

Shape = tuple[int, ...]
Terms = tuple[np.ndarray, ...]


class Unmappable(Exception):
    """A movement has no map of addresses, or one too large to spell out. The message says why."""


class Buffer(NamedTuple):
    """Where the elements of a buffer lie.

    Attributes:
        bitwidth: Of the elements as they are accessed, which is after any bitcast.
        axes: For each dimension, the size of a tile, and how far apart two tiles and two neighbours in a tile are.
    """

    bitwidth: int
    axes: tuple[tuple[int, int, int], ...]


Placement = VectorLayout | Buffer


@dataclasses.dataclass(eq=False, slots=True)
class Placed:
    """A source of which only the placement is known, which is enough to price a view."""

    placement: Placement


@dataclasses.dataclass(frozen=True, eq=False)
class Move:
    """A chain of movements from some sources. Equal chains are the same object, whatever their sources' layouts."""

    name: str
    shape: Shape
    argument: Any
    inputs: tuple["Move", ...]
    depth: int


@functools.lru_cache(1 << 14)
def move(name: str, shape: Shape, argument: Any = None, inputs: tuple[Move, ...] = ()) -> Move:
    return Move(name, shape, argument, inputs, max((inner.depth + 1 for inner in inputs), default=0))


class View(NamedTuple):
    """A vector that has not been put in vregs yet."""

    move: Move
    sources: tuple[Any, ...]

    @classmethod
    def of(cls, source: Any, shape: Shape) -> "View":
        return cls(move("source", shape), (source,))

    @property
    def shape(self) -> Shape:
        return self.move.shape

    def reshape(self, shape: Sequence[int]) -> "View":
        inner = View(self.move.inputs[0], self.sources) if self.move.name == "reshape" else self
        return inner if tuple(shape) == inner.shape else inner._then("reshape", shape)

    def transpose(self, order: Sequence[int]) -> "View":
        if list(order) == sorted(order):
            return self
        return self._then("transpose", [self.shape[axis] for axis in order], tuple(order))

    def broadcast(self, shape: Sequence[int]) -> "View":
        return self if tuple(shape) == self.shape else self._then("broadcast", shape)

    def take(self, axis: int, indices: Sequence[int]) -> "View":
        """These entries along an axis. Where an index is -1, any value will do."""
        if indices == range(self.shape[axis]):
            return self
        shape = *self.shape[:axis], len(indices), *self.shape[axis + 1 :]
        return self._then("take", shape, (axis, indices if isinstance(indices, range) else tuple(indices)))

    def repack(self, old: int, new: int, lanes: int) -> "View":
        """The same words of a buffer, with `new` rather than `old` rows to each."""
        *major, rows, columns = self.shape
        return self._then("repack", (*major, rows * new // old, columns), (old, new, lanes))

    @staticmethod
    def concatenate(views: Sequence["View"], axis: int) -> "View":
        numbers: dict[Any, int] = {}
        used = tuple(tuple(numbers.setdefault(source, len(numbers)) for source in view.sources) for view in views)
        shape = list(views[0].shape)
        shape[axis] = sum(view.shape[axis] for view in views)
        return View(move("concatenate", tuple(shape), (axis, used), tuple(view.move for view in views)), tuple(numbers))

    def _then(self, name: str, shape: Sequence[int], argument: Any = None) -> "View":
        return View(move(name, tuple(shape), argument, (self.move,)), self.sources)


@functools.lru_cache(1 << 10)
def addresses(chain: Move, placements: tuple[Placement, ...]) -> Terms:
    """Every term has the rank of the chain's shape, and size 1 along each dimension on which it does not depend."""
    if chain.name == "source":
        return _placed(chain.shape, placements[0])
    if chain.name == "concatenate":
        return _concatenated(chain, placements)
    before, terms = chain.inputs[0].shape, addresses(chain.inputs[0], placements)
    if chain.name == "transpose":
        return tuple(term.transpose(chain.argument) for term in terms)
    if chain.name == "broadcast":
        return tuple(term.reshape((1,) * (len(chain.shape) - len(before)) + term.shape) for term in terms)
    if chain.name == "reshape":
        groups = _groups(before, chain.shape)
        return tuple(_reshaped(term, groups) for term in terms)
    if chain.name == "repack":
        return _repacked(terms, chain.shape, *chain.argument)
    axis, indices = chain.argument[0], np.array(chain.argument[1])
    terms = tuple(term.take(indices, axis) if term.shape[axis] > 1 else term for term in terms)
    return (*terms, along(np.where(indices < 0, NOWHERE, 0), axis, len(before))) if indices.min() < 0 else terms


def along(entries: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return entries.reshape((1,) * axis + (-1,) + (1,) * (rank - axis - 1))


def total(terms: Sequence[np.ndarray], rank: int) -> np.ndarray:
    if len(terms) == 1:
        return terms[0]
    _check(np.broadcast_shapes(*(term.shape for term in terms)))
    return sum(terms[1:], terms[0]) if terms else np.zeros((1,) * rank, np.int64)


def _check(shape: Sequence[int]) -> None:
    if math.prod(shape) > _MOST_ADDRESSES:
        raise Unmappable(f"it rearranges more than {_MOST_ADDRESSES:,} elements at once")


def _placed(shape: Shape, placement: Placement) -> Terms:
    if isinstance(placement, Buffer):
        lines = []
        for size, (tile, between, within) in zip(shape, placement.axes, strict=True):
            tiles, rest = np.divmod(np.arange(size), tile)
            lines.append(tiles * between + rest * within)
        return tuple(along(line, axis, len(shape)) for axis, line in enumerate(lines))
    grid, vreg = placement.vreg_grid(shape), placement.rows * placement.lanes
    *major, rows, columns = placement.expand(shape)
    down, from_row = placement.row_place(np.arange(1 if placement.offsets[0] is None else rows))
    across, from_column = placement.column_place(np.arange(1 if placement.offsets[1] is None else columns))
    lines = [np.arange(size) * (vreg * math.prod(grid[axis + 1 :])) for axis, size in enumerate(major)]
    lines += [down * (grid[-1] * vreg) + from_row, across * vreg + from_column]
    axes = placement.expand(range(len(shape)), None)
    return tuple(
        line.reshape((1,) * len(shape)) if axis is None else along(line, axis, len(shape))
        for axis, line in zip(axes, lines, strict=True)
        if len(line) > 1 or line[0]
    )


def _groups(before: Shape, after: Shape) -> list[tuple[Shape, Shape]]:
    """The shortest runs of dimensions that a reshape turns into each other."""
    groups: list[tuple[Shape, Shape]] = []
    while before or after:
        old = new = 0
        if before[:1] == (1,):
            old = 1
        elif after[:1] == (1,):
            new = 1
        else:
            old = new = 1
            while (left := math.prod(before[:old])) != (right := math.prod(after[:new])):
                old, new = old + (left < right), new + (left > right)
        groups.append((before[:old], after[:new]))
        before, after = before[old:], after[new:]
    return groups


def _reshaped(term: np.ndarray, groups: list[tuple[Shape, Shape]]) -> np.ndarray:
    spread: Shape = ()
    result: Shape = ()
    for old, new in groups:
        varies = max(term.shape[len(spread) : len(spread) + len(old)], default=1) > 1
        spread += old if varies else (1,) * len(old)
        result += new if varies else (1,) * len(new)
    _check(spread)
    return (term if spread == term.shape else np.broadcast_to(term, spread)).reshape(result)


def _repacked(terms: Terms, shape: Shape, old: int, new: int, lanes: int) -> Terms:
    by_row = total([term for term in terms if term.shape[-2] > 1], len(shape))
    words = [term for term in terms if term.shape[-2] == 1]
    starts = by_row[..., ::old, :]
    places = along(np.arange(by_row.shape[-2]) % old * lanes, len(shape) - 2, len(shape))
    whole = (starts.repeat(old, -2)[..., : by_row.shape[-2], :] + places == by_row).all()
    words.append(starts.repeat(new, -2)[..., : shape[-2], :])
    if not whole or any((term // lanes % old).any() for term in words):
        raise Unmappable("the ref's rows do not fill whole 32-bit words of its buffer, as a bitcast needs")
    subelements = along(np.arange(shape[-2]) % new * lanes, len(shape) - 2, len(shape))
    return *(term // (lanes * old) * (lanes * new) + term % lanes for term in words), subelements


def _concatenated(chain: Move, placements: tuple[Placement, ...]) -> Terms:
    """Terms that all parts have in common stay apart, and the rest become one."""
    (axis, used), rank = chain.argument, len(chain.shape)
    parts = [
        list(addresses(part, tuple(placements[number] for number in numbers)))
        for part, numbers in zip(chain.inputs, used, strict=True)
    ]
    common = []
    for term in [term for term in parts[0] if term.shape[axis] == 1 and term.max() < 1 << SOURCE_SHIFT]:
        found = [next((i for i, other in enumerate(part) if np.array_equal(term, other)), -1) for part in parts]
        if -1 not in found:
            common.append(term)
            for part, position in zip(parts, found, strict=True):
                del part[position]
    rests = [_renumbered(total(part, rank), numbers) for part, numbers in zip(parts, used, strict=True)]
    return *common, _joined(rests, chain)


def _renumbered(term: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    old = np.maximum(term >> SOURCE_SHIFT, 0)
    return term + (np.array(numbers)[old] - old << SOURCE_SHIFT)


def _joined(rests: list[np.ndarray], chain: Move) -> np.ndarray:
    axis = chain.argument[0]
    shape = [max(sizes) for sizes in zip(*(rest.shape for rest in rests), strict=True)]
    _check([*shape[:axis], chain.shape[axis], *shape[axis + 1 :]])
    shapes = ([*shape[:axis], part.shape[axis], *shape[axis + 1 :]] for part in chain.inputs)
    return np.concatenate([np.broadcast_to(*pair) for pair in zip(rests, shapes, strict=True)], axis)
