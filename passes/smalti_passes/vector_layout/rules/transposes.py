"""Lowers transposes: small ones through the mover, and large ones through the transpose unit, which is in the XLU."""

import math
from collections.abc import Sequence

import numpy as np

from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op
from smalti.targets import Target
from smalti_passes.prices import price_of
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import View, VregArray, materialize
from smalti_passes.vector_layout.mover.shifts import as_type, narrowed, native_layout, widened
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Movement, Rule
from smalti_passes.vector_layout.rules.rolling import padded, roll, unroll
from smalti_passes.vector_layout.vregs import Vregs


@LAYOUT_RULES.register(*sorted(ops_with(Trait.TRANSPOSE)))
class Transpose(Movement):
    """Transposes by any permutation."""

    @classmethod
    def of(cls, op: Op, chip: Target) -> Rule:
        is_large = suits_transpose_unit(op.operands[0].shape, op.integers("permutation"), chip)
        return TransposeTiles() if is_large else cls()

    def view(self, op: Op, operands: Sequence[View]) -> View:
        return operands[0].transpose(op.integers("permutation"))


class TransposeTiles(Rule):
    """Transposes with the transpose unit."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        view = lowering.views[op.operands[0]]
        result = transpose_tiles(lowering.vregs, view, op.integers("permutation"), op.result.element)
        lowering.define_view(op.result, result)


def suits_transpose_unit(shape: Sequence[int], order: Sequence[int], chip: Target) -> bool:
    """Returns whether a transpose changes the minor axis, and is large enough for the unit to beat the mover."""
    before = [axis for axis in range(len(shape)) if shape[axis] > 1]
    after = [axis for axis in order if shape[axis] > 1]
    if before[-1:] == after[-1:] or order[-1] == len(shape) - 1:
        return False
    # The mover takes a step for each sublane that it reads, where the unit takes whole tiles however empty.
    rows, columns = shape[after[-1]], shape[before[-1]]
    steps = math.ceil(rows / chip.sublanes) * math.ceil(columns / chip.sublanes) * min(rows, columns, chip.sublanes)
    tiles = math.ceil(rows / chip.lanes) * math.ceil(columns / chip.lanes)
    return steps * (price_of("gather-lanes") + 2) >= tiles * price_of(f"transpose-{chip.lanes // chip.sublanes}-vregs")


def transpose_tiles(vregs: Vregs, view: View, order: Sequence[int], element: str) -> View:
    """Transposes a view. The unit swaps the old and the new minor axis, and the mover does the rest."""
    rank = len(order)
    swapped = [[axis for axis in axes if view.shape[axis] > 1][-1] for axes in (order, range(rank))]
    others = [axis for axis in range(rank) if axis not in swapped]
    new_rows = order[-2]
    packing = 32 // view.bitwidth
    if new_rows in others and packing > 1 and view.shape[new_rows] >= packing and element != "i1":
        others = [*(axis for axis in others if axis != new_rows), new_rows]
        result = _swap_minor_axes_in_words(vregs, view.transpose([*others, *swapped]), element)
    else:
        result = _swap_minor_axes(vregs, view.transpose([*others, *swapped]), element).view
    now = [*others, *reversed(swapped)]
    return result.transpose([now.index(axis) for axis in order])


def _swap_minor_axes(vregs: Vregs, view: View, element: str) -> VregArray:
    """Swaps the last two axes, one square tile at a time."""
    chip = vregs.chip
    *major, rows, columns = view.shape
    widens = element == "i1" or view.bitwidth < chip.transpose_bits
    if widens:
        source = widened(vregs, view)
    else:
        source = materialize(vregs, view, native_layout(vregs, view.bitwidth, len(view.shape)))
    if source.element not in ("f32", "bf16"):
        source = as_type(vregs, source, f"i{source.layout.bitwidth}")
    per_tile = chip.lanes // source.layout.rows
    grid = padded(vregs, source.grid, per_tile, 1)
    result = np.empty((*major, grid.shape[-1] * per_tile, grid.shape[-2] // per_tile), object)
    vregs.reserve(result.size)
    attributes = (("permutation", "array<i64: 1, 0>"),)
    for *batch, row, column in np.ndindex(*major, result.shape[-1], grid.shape[-1]):
        tile = roll(vregs, grid[*batch, row * per_tile : (row + 1) * per_tile, column : column + 1], source.element)
        tile = vregs.pure("tpu.transpose", tile.type, (tile,), attributes, f"transpose-{per_tile}-vregs")
        unroll(vregs, tile, result[*batch, column * per_tile : (column + 1) * per_tile, row], source.vregs[0].type)
    made = result[..., : math.ceil(columns / source.layout.rows), :].ravel().tolist()
    swapped = VregArray((*major, columns, rows), source.element, source.layout, made)
    return narrowed(vregs, swapped, element) if widens else as_type(vregs, swapped, element)


def _swap_minor_axes_in_words(vregs: Vregs, view: View, element: str) -> View:
    """Swaps the last two axes of narrow elements whose neighbours along axis -3 will share words.

    It packs those neighbours first, so that the unit moves whole words.
    """
    *major, depth, rows, columns = view.shape
    rank = len(view.shape)
    narrow = native_layout(vregs, view.bitwidth, rank)
    packing = narrow.packing
    words_deep = math.ceil(depth / packing)
    depth_with_rows = [*range(rank - 3), rank - 2, rank - 3, rank - 1]

    packed = materialize(vregs, view.transpose(depth_with_rows), narrow)
    words = [vregs.cast(vreg, vregs.i32) for vreg in packed.vregs]
    wide = VregArray((*major, rows, words_deep, columns), "i32", native_layout(vregs, 32, rank), words)
    swapped = _swap_minor_axes(vregs, wide.view.transpose(depth_with_rows), "i32")

    made = [vregs.cast(vreg, vregs.type(element)) for vreg in swapped.vregs]
    result = VregArray((*major, words_deep, columns * packing, rows), element, narrow, made).view
    result = result.reshape((*major, words_deep, columns, packing, rows))
    result = result.transpose([*range(rank - 2), rank - 1, rank - 2, rank])
    return result.reshape((*major, words_deep * packing, columns, rows)).take(rank - 3, range(depth))
