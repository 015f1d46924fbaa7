"""Moves elements by an amount that is known only at run time, and converts them to and from whole words."""

import numpy as np

from smalti.layout import VectorLayout
from smalti.mosaic.types import register_bits
from smalti_passes.vector_layout.mover.moves import View
from smalti_passes.vector_layout.mover.replay import VregArray, as_grid, element_in, materialize
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs


def native_layout(vregs: Vregs, bits: int, rank: int) -> VectorLayout:
    return VectorLayout.native(bits, rank, vregs.chip.sublanes, vregs.chip.lanes)


def as_type(vregs: Vregs, array: VregArray, element: str) -> VregArray:
    """Reinterprets the elements as another type of the same width."""
    type_ = vregs.type(element, array.layout.bitwidth)
    return VregArray(array.shape, element, array.layout, [vregs.cast(vreg, type_) for vreg in array.vregs])


def widened(vregs: Vregs, view: View) -> VregArray:
    """Puts each element in a word of its own, in the native layout."""
    bits, rank = view.bitwidth, len(view.shape)
    if bits == 32:
        return materialize(vregs, view, native_layout(vregs, 32, rank))
    packed = materialize(vregs, view, native_layout(vregs, bits, rank))
    return materialize(vregs, packed.view, native_layout(vregs, 32, rank), "i32")


def narrowed(vregs: Vregs, array: VregArray, element: str) -> VregArray:
    """Packs words into elements of this type. This is the reverse of `widened`."""
    bits = register_bits(element)
    if bits < 32:
        array = materialize(vregs, array.view, native_layout(vregs, bits, len(array.shape)), f"i{bits}")
    return as_type(vregs, array, element)


def shift(vregs: Vregs, view: View, axis: int, amount: Node, most: int, size: int) -> View:
    """Returns the entries from `amount` up to `amount + size` along an axis. `amount` is a scalar from 0 to `most`."""
    rank = len(view.shape)
    element = element_in(view)
    widens = axis == rank - 2 or element == "i1"
    array = widened(vregs, view) if widens else materialize(vregs, view, native_layout(vregs, view.bitwidth, rank))
    word = vregs.word_type(element)
    dimension = axis - rank + 2
    lines = np.moveaxis(array.grid, axis - rank, -1)
    shifted = []
    for line in lines.reshape(-1, lines.shape[-1]).tolist():
        shifted += _shift_line(vregs, [vregs.cast(vreg, word) for vreg in line], dimension, amount, most, size)
    made = np.moveaxis(as_grid(shifted, (*lines.shape[:-1], -1)), -1, axis - rank).ravel().tolist()
    words = VregArray((*view.shape[:axis], size, *view.shape[axis + 1 :]), array.element, array.layout, made)
    return (narrowed(vregs, words, element) if widens else as_type(vregs, words, element)).view


def _shift_line(vregs: Vregs, line: list[Node], dimension: int, amount: Node, most: int, size: int) -> list[Node]:
    """Rotates each vreg and joins it to the next; then moves whole vregs, one bit of the amount at a time."""
    extent = vregs.extent(dimension)
    if extent > 1:
        within = amount if most < extent else vregs.arith("andi", amount, extent - 1)
        kept = vregs.arith("subi", extent, within)
        line = [vregs.rotate(vreg, vregs.arith("andi", kept, extent - 1), dimension) for vreg in line]
        own = vregs.compare("slt", vregs.iota(dimension), vregs.spread(kept))
        line = [vregs.select(own, *pair) for pair in zip(line, [*line[1:], line[-1]], strict=True)]
    for bit in range((most // extent).bit_length()):
        moves = vregs.compare("ne", vregs.spread(vregs.arith("andi", amount, extent << bit)), 0)
        line = [vregs.select(moves, line[min(at + (1 << bit), len(line) - 1)], own) for at, own in enumerate(line)]
    return line[: -(-size // extent)]
