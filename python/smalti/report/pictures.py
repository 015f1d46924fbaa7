"""Describes where a vector's elements lie in its vregs, as data that the page and the terminal both draw."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smalti.cost.wording import plural
from smalti.layout import VectorLayout

_MAP_SIDE = 4


class LaneRun(NamedTuple):
    """A range of adjacent lanes. `holds` is the NumPy index of their elements, or empty for padding."""

    start: int
    lanes: int
    holds: str


class Strip(NamedTuple):
    """One row of a vreg, or several identical ones. It is named `sublane`, or `sublane.subelement` if packed."""

    name: str
    runs: list[LaneRun]


class Vreg(NamedTuple):
    """One vreg, with the NumPy index of the elements that it holds, and its rows."""

    name: str
    holds: str
    strips: list[Strip]


class Picture(NamedTuple):
    """A layout applied to a shape. `fullness` is the fraction of its vregs that is not padding."""

    sentences: list[str]
    vreg_count: int
    fullness: float
    map: list[list[Vreg | None]]
    """The vregs of the first matrix. None stands for those left out."""
    vregs: list[Vreg]
    """The first and the last vreg of `map`, which are drawn in full."""


def picture(text: str, shape: Sequence[int], sublanes: int = 8) -> Picture:
    """Describes the layout `text` for a vector of this shape. Raises ValueError if it is not valid for that.

    For example, "32,{2,0},(8,128)" puts a 3 by 50 vector in one vreg. Its strip "0-1" is padding, and its strip "2"
    has a run of 50 lanes that holds "[0, 0:50]".
    """
    layout = VectorLayout.parse(text, sublanes)
    if 0 in shape:
        raise ValueError("a vector has no dimension of size 0")
    grid = layout.vreg_grid(shape)
    downs, acrosses = map(_shown, grid[-2:])
    cells = [[None if i is None or j is None else _vreg(layout, shape, i, j) for j in acrosses] for i in downs]
    ends = {cell.name: cell for cell in (cells[0][0], cells[-1][-1]) if cell}
    *major, rows, columns = layout.expand(shape)
    sizes = zip((rows, columns), layout.offsets, layout.span, strict=True)
    used = math.prod(major) * math.prod(span if offset is None else size for size, offset, span in sizes)
    count = math.prod(grid)
    sentences = list(_sentences(layout, math.prod(major)))
    return Picture(sentences, count, used / (count * layout.rows * layout.lanes), cells, list(ends.values()))


def _shown(count: int) -> list[int | None]:
    """Returns which of `count` vregs along one axis are drawn. None stands for those left out."""
    return list(range(count)) if count <= _MAP_SIDE else [*range(_MAP_SIDE - 2), None, count - 1]


def _vreg(layout: VectorLayout, shape: Sequence[int], down: int, across: int) -> Vreg:
    """Describes the vreg at row `down` and column `across` of the first matrix."""
    *major, height, width = layout.expand(shape)
    row_offset, column_offset = layout.offsets
    concrete = layout._replace(offsets=(row_offset or 0, column_offset or 0))
    rows, columns = (
        range(span) if offset is None else range(max(at * span - offset, 0), min((at + 1) * span - offset, size))
        for at, size, offset, span in zip((down, across), (height, width), layout.offsets, layout.span, strict=True)
    )

    def label(some_rows: Sequence[int], some_columns: Sequence[int]) -> str:
        pairs = zip((-2, -1), (some_rows, some_columns), layout.offsets, strict=True)
        minor = ["*" if offset is None else _slice(some) for axis, some, offset in pairs if axis not in layout.implicit]
        return f"[{', '.join(['0'] * len(major) + minor)}]"

    # A row of the vreg holds adjacent columns of one row of the vector.
    held: list[list[LaneRun]] = [[LaneRun(0, layout.lanes, "")]] * layout.rows
    for _, group in itertools.groupby(columns, lambda column: concrete.column_place(column)[1] // layout.lanes):
        some = list(group)
        for row in rows:
            strip, start = divmod(concrete.row_place(row)[1] + concrete.column_place(some[0])[1], layout.lanes)
            end = start + len(some)
            runs = (
                LaneRun(0, start, ""),
                LaneRun(start, len(some), label([row], some)),
                LaneRun(end, layout.lanes - end, ""),
            )
            held[strip] = [run for run in runs if run.lanes]
    strips = []
    for alike, numbers in itertools.groupby(range(layout.rows), held.__getitem__):
        first, *others = (_strip_name(number, layout.packing) for number in numbers)
        strips.append(Strip(f"{first}-{others[-1]}" if others else first, alike))
    return Vreg(f"vreg [{', '.join(map(str, [0] * len(major) + [down, across]))}]", label(rows, columns), strips)


def _strip_name(number: int, packing: int) -> str:
    return str(number) if packing == 1 else "{}.{}".format(*divmod(number, packing))


def _slice(indices: Sequence[int]) -> str:
    return str(indices[0]) if len(indices) == 1 else f"{indices[0]}:{indices[-1] + 1}"


def _sentences(layout: VectorLayout, matrices: int) -> Iterator[str]:
    """Explains a layout in words."""
    packed = f", and {layout.packing} rows share each sublane's 32-bit words" if layout.packing > 1 else ""
    yield f"Elements have {layout.bitwidth} bits{packed}."
    tiles = layout.span[1] // layout.tiling[1]
    arrangement = ", side by side" if tiles > 1 else ""
    yield f"A vreg holds {plural(tiles, 'tile')} of {layout.tiling[0]} by {layout.tiling[1]}{arrangement}."
    if layout.implicit:
        yield {
            (-2,): "Its last dimension is laid out as one row.",
            (-1,): "Its last dimension is laid out as one column.",
            (-2, -1): "Each element is laid out as a matrix of its own.",
        }[layout.implicit]
    for offset, line, unit in zip(layout.offsets, ("row", "column"), ("sublane", "lane"), strict=True):
        if offset is None:
            yield f"All {line}s are the same (*), and every {unit} has a copy."
        elif offset:
            yield f"The first {line} comes after {plural(offset, line)} of padding."
    if matrices > 1:
        yield f"The leading dimensions make {matrices:,} such matrices, and this is the first."
