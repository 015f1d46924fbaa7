"""Defines where each element of a vector lies in vregs."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar, overload

if TYPE_CHECKING:
    import numpy as np

Entry = TypeVar("Entry")
Filler = TypeVar("Filler")
Index = TypeVar("Index", int, "np.ndarray")

_OFFSET = r"(\*|[0-9]{1,6})"
_SPELLING = re.compile(rf"([0-9]{{1,2}}),\{{{_OFFSET},{_OFFSET}\}},\(([0-9]{{1,6}}),([0-9]{{1,6}})\)((?:,-2)?(?:,-1)?)")


class VectorLayout(NamedTuple):
    """How the two minor dimensions of a vector are cut into tiles, and the tiles laid into vregs.

    A vreg is `sublanes * packing` rows of `lanes` elements; `packing` adjacent rows share a sublane's 32-bit words.
    Tiles follow each other along the minor dimension until the vreg is full. Every other dimension takes more vregs.

    Attributes:
        bitwidth: The width of an element. A mask has the bitwidth of the values that it chooses between.
        offsets: The padding before the first row and the first column. None means that the vector is the same all
            along that dimension, and that a vreg holds it in every row or every lane.
        tiling: The rows and columns of a tile.
        implicit: Which of the dimensions -2 and -1 the vector lacks. They count as having size 1.
    """

    bitwidth: int
    offsets: tuple[int | None, int | None]
    tiling: tuple[int, int]
    implicit: tuple[int, ...] = ()
    sublanes: int = 8
    lanes: int = 128

    @classmethod
    def native(cls, bitwidth: int, rank: int = 2, sublanes: int = 8, lanes: int = 128) -> "VectorLayout":
        """Returns the layout with one tile in each vreg, and no offsets."""
        implicit = (-2, -1)[: max(2 - rank, 0)]
        return cls(bitwidth, (0, 0), (sublanes * 32 // bitwidth, lanes), implicit, sublanes, lanes)

    @classmethod
    def parse(cls, text: str, sublanes: int = 8, lanes: int = 128) -> "VectorLayout":
        """Reads Mosaic's spelling, such as `32,{0,0},(8,128)` or `16,{*,0},(16,128),-1`. Raises ValueError."""
        found = _SPELLING.fullmatch("".join(text.split()))
        if not found:
            raise ValueError(f"{text[:80]!r} is not a vector layout; one looks like '32,{{0,0}},(8,128)'")
        row, column = (None if offset == "*" else int(offset) for offset in found.group(2, 3))
        implicit = tuple(map(int, found[6].split(",")[1:]))
        layout = cls(int(found[1]), (row, column), (int(found[4]), int(found[5])), implicit, sublanes, lanes)
        if flaw := layout._flaw():
            raise ValueError(f"{text[:80]!r} is not a vector layout: {flaw}")
        return layout

    def _flaw(self) -> str | None:
        if self.bitwidth not in (2, 4, 8, 16, 32):
            return "the bitwidth must be 32, 16, 8, 4 or 2"
        height, width = self.tiling
        if not height or not width or width % self.lanes or self.rows * self.lanes % (height * width):
            return f"tiles must be whole lanes wide and fill a vreg of {self.rows} by {self.lanes} elements exactly"
        if any(offset is not None and offset >= size for offset, size in zip(self.offsets, self.span, strict=True)):
            return f"the offsets must lie within the first vreg, which spans {self.span[0]} by {self.span[1]}"
        return None

    def __str__(self) -> str:
        row, column = ("*" if offset is None else offset for offset in self.offsets)
        implicit = "".join(f",{dimension}" for dimension in self.implicit)
        return f"{self.bitwidth},{{{row},{column}}},({self.tiling[0]},{self.tiling[1]}){implicit}"

    @property
    def packing(self) -> int:
        """How many elements share a 32-bit word."""
        return 32 // self.bitwidth

    @property
    def rows(self) -> int:
        """How many rows of `lanes` elements a vreg holds."""
        return self.sublanes * 32 // self.bitwidth

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns of the vector that one vreg covers."""
        return self.tiling[0], self.rows * self.lanes // self.tiling[0]

    @property
    def concrete(self) -> "VectorLayout":
        """The same layout with no dimension replicated."""
        return self._replace(offsets=(self.offsets[0] or 0, self.offsets[1] or 0)) if None in self.offsets else self

    @overload
    def expand(self, entries: Sequence[int]) -> tuple[int, ...]: ...
    @overload
    def expand(self, entries: Sequence[Entry], filler: Filler) -> tuple[Entry | Filler, ...]: ...
    def expand(self, entries: Sequence[object], filler: object = 1) -> tuple[object, ...]:
        """Returns a shape or an index with `filler` put in for each implicit dimension."""
        if len(entries) + len(self.implicit) < 2:
            raise ValueError(f"a vector of rank {len(entries)} needs more implicit dimensions than {self} has")
        if self.implicit == (-2,):
            return *entries[:-1], filler, entries[-1]
        return *entries, *(filler,) * len(self.implicit)

    def vreg_grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the array of vregs, with implicit dimensions. A replicated one takes one vreg."""
        *major, rows, columns = self.expand(shape)
        (row, column), (height, width) = self.offsets, self.span
        down = 1 if row is None else -(-(row + rows) // height)
        across = 1 if column is None else -(-(column + columns) // width)
        return *major, down, across

    def row_place(self, row: Index) -> tuple[Index, Index]:
        """Returns, for a row or an array of rows, its row in the vreg grid and its offset in that vreg."""
        vreg, within = divmod(row * 0 if self.offsets[0] is None else row + self.offsets[0], self.tiling[0])
        return vreg, within * self.tiling[1]

    def column_place(self, column: Index) -> tuple[Index, Index]:
        """Does the same for columns. The two offsets add up to `row of the vreg * lanes + lane`."""
        vreg, within = divmod(column * 0 if self.offsets[1] is None else column + self.offsets[1], self.span[1])
        tile, within = divmod(within, self.tiling[1])
        return vreg, tile * self.tiling[0] * self.tiling[1] + within

    def locate(self, shape: Sequence[int], index: Sequence[int]) -> tuple[tuple[int, ...], int, int, int]:
        """Returns the vreg, sublane, lane and subelement that hold an element, or its first copy if replicated."""
        if len(index) != len(shape) or not all(0 <= at < size for at, size in zip(index, shape, strict=True)):
            raise IndexError(f"{tuple(index)} is not an index into the shape {tuple(shape)}")
        *major, row, column = self.expand(index, 0)
        (down, from_row), (across, from_column) = self.row_place(row), self.column_place(column)
        vreg_row, lane = divmod(from_row + from_column, self.lanes)
        sublane, subelement = divmod(vreg_row, self.packing)
        return (*major, down, across), sublane, lane, subelement
