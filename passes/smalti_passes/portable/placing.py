"""Models the layouts that Google's passes give vectors, and the changes between layouts that they can make.

Unlike smalti's solver they never choose: an op's layout follows from those of its operands. So a layout that one op
makes can be one that the next rejects, and the subset has to follow layouts through the kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from smalti.layout import VectorLayout
from smalti_passes.portable.subset import Outside

LANES = 128
REPLICATED = None, None
"""The offsets of a vector that is the same everywhere."""


class MosaicVector(NamedTuple):
    """A vector with the layout that Google's passes give it."""

    shape: tuple[int, ...]
    layout: VectorLayout

    @property
    def bits(self) -> int:
        return self.layout.bitwidth

    @property
    def tiled(self) -> tuple[int, ...]:
        """The sizes of its two tiled axes: its rows and columns."""
        return self.layout.expand(self.shape)[-2:]

    @property
    def seen(self) -> VectorLayout:
        """Its layout as most ops see it. They only handle columns that start in a vreg's first tile."""
        row, column = self.layout.offsets
        return self.layout._replace(offsets=(row, 0)) if (column or 0) >= self.layout.tiling[1] else self.layout

    @property
    def is_plain(self) -> bool:
        return self.layout == plain(self.layout, self.bits, len(self.shape))

    @property
    def is_one_vreg_everywhere(self) -> bool:
        row, column = self.layout.offsets
        return column is None and (row is None or self.layout.tiling[0] == self.tiled[0] == 1)

    def within(self, layout: VectorLayout) -> "MosaicVector":
        """Returns the vector in another layout. Raises Outside unless the passes can make that change."""
        moved = placed(self.shape, layout)
        if layout.bitwidth != self.bits:
            _change_mask(self, layout)
        elif layout != self.layout:
            _change(self, layout)
        return moved


def plain(like: VectorLayout, bits: int, rank: int = 2) -> VectorLayout:
    """Returns the native layout in the vregs of another layout: one tile in each vreg, and no offsets."""
    return VectorLayout.native(bits, max(rank, 1), like.sublanes)


def _short(layout: VectorLayout) -> tuple[int, int]:
    """Returns the tiling that 32-bit vectors have, and that narrow ones have unless their tiles are tall."""
    return layout.sublanes, LANES


def tall(layout: VectorLayout) -> VectorLayout:
    """Returns the layout with tiles of a whole vreg."""
    return layout._replace(tiling=(layout.rows, LANES))


def placed(shape: Sequence[int], layout: VectorLayout) -> MosaicVector:
    """Returns a vector in this layout. Raises Outside if the layout is not valid for it."""
    (height, width), word_row = layout.tiling, LANES * layout.packing
    is_tiled = height * width % word_row == 0 and layout.sublanes % (height * width // word_row) == 0
    if not is_tiled or len(shape) + len(layout.implicit) < 2:
        raise Outside("layout")
    if any((offset or 0) >= size for offset, size in zip(layout.offsets, layout.span, strict=True)):
        raise Outside("layout")
    return MosaicVector(tuple(shape), layout)


def wrapped(layout: VectorLayout, sizes: Sequence[int]) -> VectorLayout:
    """Returns the layout with its offsets taken modulo these sizes."""
    row, column = (offset and offset % size for offset, size in zip(layout.offsets, sizes, strict=True))
    return layout._replace(offsets=(row, column))


def common(first: MosaicVector, second: MosaicVector) -> VectorLayout | None:
    """Returns a layout that both vectors are in already, if there is one."""
    a, b = first.layout, second.layout
    for one, other in ((first, b), (second, a)):
        if one.is_one_vreg_everywhere and len(one.layout.implicit) <= len(other.implicit):
            return other
    pairs = list(zip(a.offsets, b.offsets, strict=True))
    if (a.bitwidth, a.tiling, first.tiled) != (b.bitwidth, b.tiling, second.tiled):
        return None
    if any(None not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    row, column = (x if x is not None else y for x, y in pairs)
    return a._replace(offsets=(row, column))


def covers(vector: MosaicVector, wanted: VectorLayout) -> bool:
    """Returns whether the vector's vregs are already right for the other layout."""
    own, (rows, columns) = vector.layout, vector.tiled
    if any(mine not in (None, theirs) for mine, theirs in zip(own.offsets, wanted.offsets, strict=True)):
        return False
    by_rows = own.tiling[0] == wanted.tiling[0] == 1 and (-1,) not in (own.implicit, wanted.implicit)
    if not by_rows and vector.tiled != wanted.expand(vector.shape)[-2:]:
        return False
    row, column = (offset or 0 for offset in own.offsets)
    in_one_tile = column + columns <= LANES and row + rows <= min(own.tiling[0], wanted.tiling[0])
    return own.tiling == wanted.tiling or (own.tiling[1] == wanted.tiling[1] == LANES and in_one_tile)


def _change(vector: MosaicVector, wanted: VectorLayout) -> None:
    """Raises Outside if the wanted layout is replicated, and some step of the change loses that."""
    own = vector.layout
    if None not in wanted.offsets:
        return
    before, after = (_replicated_axes(vector.shape, layout) for layout in (own, wanted))
    if any(vector.shape[axis] > 1 for axis in after - before):
        raise Outside("layout")
    if covers(vector, wanted) or (vector.is_one_vreg_everywhere and len(own.implicit) <= len(wanted.implicit)):
        return
    rows, columns = _kept_by_retiling(vector, wanted.tiling)
    if own.implicit != wanted.implicit and vector.tiled != wanted.expand(vector.shape)[-2:]:
        if wanted.implicit == ():
            rows, columns = False, (rows if own.implicit == (-1,) else columns)
        elif wanted.implicit == (-1,):
            rows, columns = False, True
        elif own.implicit:
            rows, columns = True, rows
    if any(offset is None and not kept for offset, kept in zip(wanted.offsets, (rows, columns), strict=True)):
        raise Outside("layout")


def _replicated_axes(shape: Sequence[int], layout: VectorLayout) -> set[int]:
    axes = layout.expand(range(len(shape)), None)[-2:]
    return {axis for axis, offset in zip(axes, layout.offsets, strict=True) if offset is None and axis is not None}


def _kept_by_retiling(vector: MosaicVector, tiling: tuple[int, int]) -> tuple[bool, bool]:
    """Returns whether the rows, and whether the columns, are replicated after a change of tiling."""
    own, is_row = vector.layout, vector.tiled[0] == 1
    rows, columns = own.offsets[0] is None, own.offsets[1] is None
    if own.tiling == tiling:
        return rows, columns
    rows |= is_row and own.tiling[0] == 1
    if (rows and columns) or own.tiling[1] != tiling[1]:
        return rows, columns
    if tiling[0] > own.tiling[0] and (rows or (is_row and own.packing == 1)):
        return True, columns
    unpacks = own.bitwidth in (8, 16, 2) and {own.tiling, tiling} == {_short(own), (own.rows, LANES)}
    return (rows, columns) if unpacks or (tiling[0] < own.tiling[0] and columns) else (False, False)


def _change_mask(mask: MosaicVector, wanted: VectorLayout) -> None:
    """Checks a change of a mask's width, which is done on integers in a tiling that suits both widths."""
    own, packing = mask.layout, max(mask.layout.packing, wanted.packing)
    if own.tiling[1] != LANES or wanted.tiling[1] != LANES or packing * max(own.bitwidth, wanted.bitwidth) > 256:
        raise Outside("layout")
    tiling = max(min(own.tiling[0], wanted.tiling[0]), packing), LANES
    after = own._replace(bitwidth=wanted.bitwidth, tiling=tiling, implicit=wanted.implicit)
    after = wrapped(after, after.span)
    if (after.offsets[1] or 0) >= LANES:
        raise Outside("layout")
    mask.within(after._replace(bitwidth=own.bitwidth))
    placed(mask.shape, after).within(wanted)


def widened(vector: MosaicVector, bits: int) -> MosaicVector:
    """Returns the vector after a conversion to wider elements."""
    own = vector.seen
    if own == tall(own):
        after = tall(own._replace(bitwidth=bits))
        before = wrapped(own, after.tiling)
    elif bits == 32 and own.sublanes % own.tiling[0] == 0 and own.tiling[1] == LANES:
        before = after = own
    elif own.packing > own.sublanes:
        before, after = wrapped(tall(own), tall(own).tiling), tall(own._replace(bitwidth=bits))
    else:
        before = after = wrapped(own._replace(tiling=_short(own)), _short(own))
    vector.within(before)
    return placed(vector.shape, wrapped(after._replace(bitwidth=bits, offsets=before.offsets), after.tiling))


def narrowed(vector: MosaicVector, bits: int, is_tall: bool) -> MosaicVector:
    """Returns the vector after a conversion to narrower elements."""
    before = vector.within(tall(vector.seen)).layout
    after = before._replace(bitwidth=bits)
    return placed(vector.shape, tall(after) if is_tall else after)


def together(operands: Sequence[MosaicVector], bits: int | None) -> MosaicVector:
    """Returns the result of an elementwise op on these operands. `bits` is None if they are all masks."""
    bits = bits or operands[0].bits
    shape = operands[0].shape
    layout = None
    for operand in (MosaicVector(shape, one.seen) for one in operands if one.bits == bits):
        if layout is None:
            layout = operand.layout
        else:
            shared = common(operand, MosaicVector(shape, layout))
            layout = shared or layout.concrete
    first, *_ = (operand.within(layout or plain(operand.layout, bits)) for operand in operands)
    return first
