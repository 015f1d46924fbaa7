"""Describes data movement as a map from each element to the address that it comes from.

A source is a sequence of rows of `lanes` elements: the rows of some vregs, or those of a buffer. An address holds the
source's number in its high bits, and `row * lanes + lane` in its low bits. An array of addresses is kept as a sum of
terms that broadcast against each other, so it is seldom spelled out element by element.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from smalti.layout import VectorLayout

SOURCE_SHIFT = 40
OFFSET_BITS = (1 << SOURCE_SHIFT) - 1
NOWHERE = -(1 << 55)
"""Makes an address negative when added to it. A negative address means that any value will do."""
_MOST_ADDRESSES = 1 << 26

Shape = tuple[int, ...]
Terms = tuple[np.ndarray, ...]


class Unmappable(Exception):
    """A movement has no map of addresses, or one too large to spell out. The message says why."""


class BufferLayout(NamedTuple):
    """Where the elements of a buffer lie.

    Attributes:
        bitwidth: Of the elements as they are accessed, which is after any bitcast.
        axes: For each dimension, the size of a tile, and how far apart two tiles and two neighbours in a tile are.
    """

    bitwidth: int
    axes: tuple[tuple[int, int, int], ...]


Placement = VectorLayout | BufferLayout


class Source(Protocol):
    """What a view takes its elements from: vregs, memory, or a stand-in for those while layouts are chosen."""

    @property
    def placement(self) -> Placement: ...


@dataclasses.dataclass(eq=False, slots=True)
class Placed:
    """A source of which only the placement is known, which is enough to find a view's cost."""

    placement: Placement


@dataclasses.dataclass(frozen=True, eq=False)
class Move:
    """A chain of movements from some sources. Equal chains are the same object, whatever their sources' layouts.

    `name` is "source" or the `View` method that made it, `shape` is the result's, and `argument` depends on the name.
    """

    name: str
    shape: Shape
    argument: Any
    inputs: tuple["Move", ...]


@functools.lru_cache(1 << 14)
def move(name: str, shape: Shape, argument: object = None, inputs: tuple[Move, ...] = ()) -> Move:
    """Returns the one `Move` that has these fields."""
    return Move(name, shape, argument, inputs)


class View(NamedTuple):
    """A vector that has not been put in vregs yet: a chain of movements, and the sources that it starts from."""

    move: Move
    sources: tuple[Source, ...]

    @classmethod
    def of(cls, source: Source, shape: Shape) -> "View":
        """Returns the view of all of a source, unmoved."""
        return cls(move("source", shape), (source,))

    @property
    def shape(self) -> Shape:
        return self.move.shape

    @property
    def is_source(self) -> bool:
        """Whether nothing is moved."""
        return self.move.name == "source"

    @property
    def placements(self) -> tuple[Placement, ...]:
        return tuple([source.placement for source in self.sources])

    @property
    def bitwidth(self) -> int:
        return self.sources[0].placement.bitwidth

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
        """Takes these entries along an axis. Where an index is -1, any value will do."""
        if indices == range(self.shape[axis]):
            return self
        shape = *self.shape[:axis], len(indices), *self.shape[axis + 1 :]
        return self._then("take", shape, (axis, indices if isinstance(indices, range) else tuple(indices)))

    def repack(self, old: int, new: int, lanes: int) -> "View":
        """Reinterprets the words of a buffer, with `new` rather than `old` rows to each word."""
        *major, rows, columns = self.shape
        return self._then("repack", (*major, rows * new // old, columns), (old, new, lanes))

    @staticmethod
    def concatenate(views: Sequence["View"], axis: int) -> "View":
        numbers: dict[Source, int] = {}
        used = tuple(tuple(numbers.setdefault(source, len(numbers)) for source in view.sources) for view in views)
        shape = list(views[0].shape)
        shape[axis] = sum(view.shape[axis] for view in views)
        return View(move("concatenate", tuple(shape), (axis, used), tuple(view.move for view in views)), tuple(numbers))

    def _then(self, name: str, shape: Sequence[int], argument: object = None) -> "View":
        return View(move(name, tuple(shape), argument, (self.move,)), self.sources)


@functools.lru_cache(1 << 10)
def addresses(chain: Move, placements: tuple[Placement, ...]) -> Terms:
    """Returns the address of each element of the chain's result, as terms to be added.

    Every term has the result's rank, and size 1 along each axis on which it does not depend. For a native f32 vector of
    8 by 128, the terms are a column of 0, 128, ..., 896 and a row of 0, 1, ..., 127. A transpose swaps their axes.
    """
    if chain.name == "source":
        return _placed(chain.shape, placements[0])
    if chain.name == "concatenate":
        return _concatenated(chain, placements)
    before = chain.inputs[0].shape
    terms = addresses(chain.inputs[0], placements)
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
    """Turns a 1-D array into a term of this rank that varies along one axis."""
    return entries.reshape((1,) * axis + (-1,) + (1,) * (rank - axis - 1))


def total(terms: Sequence[np.ndarray], rank: int) -> np.ndarray:
    """Adds terms into one array."""
    if len(terms) == 1:
        return terms[0]
    _check_size(np.broadcast_shapes(*(term.shape for term in terms)))
    return sum(terms[1:], terms[0]) if terms else np.zeros((1,) * rank, np.int64)


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > _MOST_ADDRESSES:
        raise Unmappable(f"it rearranges more than {_MOST_ADDRESSES:,} elements at once")


def _placed(shape: Shape, placement: Placement) -> Terms:
    """Returns the addresses of a source's own elements."""
    if isinstance(placement, BufferLayout):
        lines = []
        for size, (tile, between, within) in zip(shape, placement.axes, strict=True):
            tiles, rest = np.divmod(np.arange(size), tile)
            lines.append(tiles * between + rest * within)
        return tuple(along(line, axis, len(shape)) for axis, line in enumerate(lines))
    grid = placement.vreg_grid(shape)
    vreg = placement.rows * placement.lanes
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
    """Returns the shortest runs of axes that a reshape turns into each other.

    From (4, 6, 5) to (24, 5), they are (4, 6) to (24,), and (5,) to (5,).
    """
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
                if left < right:
                    old += 1
                else:
                    new += 1
        groups.append((before[:old], after[:new]))
        before, after = before[old:], after[new:]
    return groups


def _reshaped(term: np.ndarray, groups: list[tuple[Shape, Shape]]) -> np.ndarray:
    """Reshapes a term. It is spelled out only along the groups of axes on which it depends."""
    spread: Shape = ()
    result: Shape = ()
    for old, new in groups:
        varies = max(term.shape[len(spread) : len(spread) + len(old)], default=1) > 1
        spread += old if varies else (1,) * len(old)
        result += new if varies else (1,) * len(new)
    _check_size(spread)
    return (term if spread == term.shape else np.broadcast_to(term, spread)).reshape(result)


def _repacked(terms: Terms, shape: Shape, old: int, new: int, lanes: int) -> Terms:
    """Returns the addresses of the same words, when each holds `new` elements and not `old`."""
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
    """Returns the addresses of a concatenation. Terms that all parts share stay apart, and the rest become one."""
    axis, used = chain.argument
    rank = len(chain.shape)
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
    """Changes the number of each address's source from `n` to `numbers[n]`."""
    old = np.maximum(term >> SOURCE_SHIFT, 0)
    return term + (np.array(numbers)[old] - old << SOURCE_SHIFT)


def _joined(rests: list[np.ndarray], chain: Move) -> np.ndarray:
    axis = chain.argument[0]
    shape = [max(sizes) for sizes in zip(*(rest.shape for rest in rests), strict=True)]
    _check_size([*shape[:axis], chain.shape[axis], *shape[axis + 1 :]])
    shapes = ([*shape[:axis], part.shape[axis], *shape[axis + 1 :]] for part in chain.inputs)
    return np.concatenate([np.broadcast_to(*pair) for pair in zip(rests, shapes, strict=True)], axis)
