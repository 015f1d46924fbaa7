"""Movement by an amount that is known only at run time."""

import numpy as np

from smalti.layout import VectorLayout
from smalti.mosaic.types import register_bits
from smalti_passes.vector_layout.mover.moves import View
from smalti_passes.vector_layout.mover.replay import Tensor, materialize
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs


def native_layout(vregs: Vregs, bits: int, rank: int) -> VectorLayout:
    return VectorLayout.native(bits, rank, vregs.chip.sublanes, vregs.chip.lanes)


def as_type(vregs: Vregs, tensor: Tensor, element: str) -> Tensor:
    """The same bits, as elements of another type of the same width."""
    type_ = vregs.type(element, tensor.layout.bitwidth)
    return Tensor(tensor.shape, element, tensor.layout, [vregs.cast(vreg, type_) for vreg in tensor.vregs])


def widened(vregs: Vregs, view: View) -> Tensor:
    """Each element in a word of its own, in the native layout."""
    bits, rank = view.sources[0].placement.bitwidth, len(view.shape)
    if bits == 32:
        return materialize(vregs, view, native_layout(vregs, 32, rank))
    packed = materialize(vregs, view, native_layout(vregs, bits, rank))
    return materialize(vregs, packed.view, native_layout(vregs, 32, rank), "i32")


def narrowed(vregs: Vregs, tensor: Tensor, element: str) -> Tensor:
    """The reverse of `widened`."""
    bits = register_bits(element)
    if bits < 32:
        tensor = materialize(vregs, tensor.view, native_layout(vregs, bits, len(tensor.shape)), f"i{bits}")
    return as_type(vregs, tensor, element)


def shift(vregs: Vregs, view: View, axis: int, amount: Node, most: int, size: int) -> View:
    """Entries `amount` to `amount + size` along an axis, where `amount` is a scalar from 0 to `most`."""
    rank, element, chip = len(view.shape), view.sources[0].element, vregs.chip
    bits = view.sources[0].placement.bitwidth
    widens = axis == rank - 2 or element == "i1"
    tensor = widened(vregs, view) if widens else materialize(vregs, view, native_layout(vregs, bits, rank))
    word = vregs.f32 if element == "f32" else vregs.i32
    grid, dimension = tensor.grid, axis - rank + 2
    extent = {0: chip.sublanes, 1: chip.lanes}.get(dimension, 1)
    lines = np.moveaxis(grid, axis - rank, -1)
    shifted = [
        _shift_line(vregs, [vregs.cast(vreg, word) for vreg in line], dimension, extent, amount, most, size)
        for line in lines.reshape(-1, lines.shape[-1]).tolist()
    ]
    result = np.empty((len(shifted), len(shifted[0])), object)
    result[...] = shifted
    made = np.moveaxis(result.reshape(*lines.shape[:-1], -1), -1, axis - rank).ravel().tolist()
    words = Tensor((*view.shape[:axis], size, *view.shape[axis + 1 :]), tensor.element, tensor.layout, made)
    return (narrowed(vregs, words, element) if widens else as_type(vregs, words, element)).view


def _shift_line(
    vregs: Vregs, line: list[Node], dimension: int, extent: int, amount: Node, most: int, size: int
) -> list[Node]:
    """Rotates each vreg and joins it to the next; then moves whole vregs, one bit of the amount at a time."""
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
