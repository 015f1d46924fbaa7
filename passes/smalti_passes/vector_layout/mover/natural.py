"""Guesses the layouts in which a view is cheap, from the addresses of its first elements."""

import functools

from smalti.layout import VectorLayout
from smalti_passes.vector_layout.mover.moves import OFFSET_BITS, BufferLayout, Move, Placement, Terms, addresses
from smalti_passes.vector_layout.mover.schedule import is_splat


@functools.lru_cache(1 << 12)
def natural_layouts(chain: Move, placements: tuple[Placement, ...], native: VectorLayout) -> tuple[VectorLayout, ...]:
    """Returns layouts that can hold the view and are likely to need little movement. The last is the native one.

    For `x[3:, 5:]` of a native vector, the first has the offsets (3, 5), which leave every element where it is.
    """
    shape, source = chain.shape, placements[0]
    if source.bitwidth != native.bitwidth:
        return (native,)
    if is_splat(chain, placements, native):
        return native._replace(offsets=(None, None)), native
    terms = addresses(chain, placements)
    first = sum(int(term.flat[0]) for term in terms) & OFFSET_BITS
    choices = [native.implicit]
    if isinstance(source, VectorLayout):
        # Implicit dimensions may stay so, and a column may stay one when it becomes the last dimension.
        if source.implicit and len(shape) + len(source.implicit) >= 2:
            choices.insert(0, source.implicit)
        if shape and _step(terms, native._replace(implicit=(-1,)), len(shape), -2) == native.lanes:
            choices.insert(0, (-1,))
    found = [
        _fitted(terms, shape, first, source, native._replace(implicit=implicit)) for implicit in dict.fromkeys(choices)
    ]
    return tuple(dict.fromkeys([*(layout for layouts in found for layout in layouts), native]))


def _step(terms: Terms, layout: VectorLayout, rank: int, dimension: int, index: int = 1) -> int | None:
    """Returns how far an entry along a minor dimension lies from the first, or None if all entries are the same."""
    axis = layout.expand(range(rank), None)[dimension] if rank + len(layout.implicit) >= 2 else None
    varying = [term for term in terms if axis is not None and term.shape[axis] > index]
    if axis is None or not varying:
        return None
    place = (0,) * axis + (index,) + (0,) * (rank - axis - 1)
    return sum(int(term[place] - term.flat[0]) for term in varying)


def _fitted(
    terms: Terms, shape: tuple[int, ...], first: int, source: Placement, layout: VectorLayout
) -> list[VectorLayout]:
    """Returns `layout` with the offsets, and perhaps also the tilings, that leave the first elements in place."""
    lanes, rank = layout.lanes, len(shape)
    in_memory = isinstance(source, BufferLayout)
    rows, columns = layout.expand(shape)[-2:]
    down, across = _step(terms, layout, rank, -2), _step(terms, layout, rank, -1)
    row, lane = divmod(first % (layout.rows * lanes), lanes)
    # A load starts at any sublane, but cannot move a row within its word.
    row = row % layout.packing if in_memory else row
    spread = (
        (False, False) if isinstance(source, BufferLayout) else (source.offsets[0] is None, source.offsets[1] is None)
    )
    same_rows = down is None and (rows > 1 or spread[0] or (in_memory and layout.packing == 1))
    same_lanes = across is None and (columns > 1 or spread[1])
    row_offset = row if down in (lanes, None) else 0
    lane_offset = lane if across in (1, None) else 0
    layouts = [layout._replace(offsets=(None if same_rows else row_offset, None if same_lanes else lane_offset))]
    if across == 1 and columns > lanes and not (down is None and rows > 1):
        # Shorter tiles, where the source has them or where they spare vregs.
        height = (_step(terms, layout, rank, -1, lanes) or 0) // lanes
        for own in dict.fromkeys([height, 1 << (rows - 1).bit_length()]):
            if 0 < own < layout.rows and own.bit_count() == 1 and (own >= layout.packing or own == height):
                layouts.append(layout._replace(offsets=(row % own, lane + row // own * lanes), tiling=(own, lanes)))
    return layouts
