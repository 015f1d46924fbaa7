"""Lowers matmuls to tiles of the size of the matrix unit (MXU)."""

import math

import numpy as np

from smalti.framework import MissingPass
from smalti.mosaic.graph import Op
from smalti.mosaic.matmuls import FLOPS, MatmulDims
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import VregArray
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Rule
from smalti_passes.vector_layout.rules.rolling import padded, roll, unroll
from smalti_passes.vector_layout.vregs import Vregs


@LAYOUT_RULES.register("tpu.matmul")
class TiledMatmul(Rule):
    """Multiplies any shapes, with any batches and contractions.

    For [M, K] times [K, N], it emits a matmul of all M rows for each tile of the right operand. The tiles along K are
    chained through the accumulator.
    """

    uses_offers = False

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, chip = lowering.vregs, lowering.chip
        dims = MatmulDims.of(op.ir)
        if not dims.is_plain or op.result.element not in ("f32", "i32"):
            raise MissingPass(op.ir, "canonicalize-mosaic")
        left, right, start = (lowering.operand(op, position) for position in range(3))
        is_transposed = dims.transposes_rhs
        size_m, size_k = left.shape[-2:]
        size_n = start.shape[-1]

        # A tile of the right operand: in elements, in vregs along the lanes, and in vregs as it lies.
        tile_n = max(chip.mxu_size, chip.lanes, right.layout.rows)
        tile_k = 2 * tile_n if max(left.layout.bitwidth, right.layout.bitwidth) < 8 else tile_n
        vregs_n, vregs_k = tile_n // chip.lanes, tile_k // chip.lanes
        down = (tile_n if is_transposed else tile_k) // right.layout.rows
        across = vregs_k if is_transposed else vregs_n

        lefts = padded(vregs, _zero_padding(vregs, left, 1), 1, vregs_k)
        rights = padded(vregs, _zero_padding(vregs, right, 1 if is_transposed else 0), down, across)
        sums = padded(vregs, start.grid, left.layout.packing, vregs_n)
        tiles_n, tiles_k = math.ceil(size_n / tile_n), math.ceil(size_k / tile_k)
        vregs.reserve(sums.size * tiles_k)

        attributes = dims.tile_attributes()
        if op.has("precision"):
            attributes = ("precision", op.text("precision")), *attributes
        share = op.integer(FLOPS) / dims.flops if op.has(FLOPS) else 1
        for *batch, n, k in np.ndindex(*sums.shape[:-2], tiles_n, tiles_k):
            row, column = (n, k) if is_transposed else (k, n)
            accumulator = sums[*batch, :, _nth(n, vregs_n)]
            operands = [
                roll(vregs, lefts[*batch, :, _nth(k, vregs_k)], left.element),
                roll(vregs, rights[*batch, _nth(row, down), _nth(column, across)], right.element),
                roll(vregs, accumulator, start.element),
            ]
            flops = round(2 * size_m * min(tile_k, size_k - k * tile_k) * min(tile_n, size_n - n * tile_n) * share)
            total = vregs.effect(op.name, operands[2].type, operands, (*attributes, (FLOPS, f"{flops} : i64")))
            unroll(vregs, total, accumulator, vregs.type(start.element))
        rows, columns = start.layout.vreg_grid(start.shape)[-2:]
        lowering.define(op.result, sums[..., :rows, :columns].ravel().tolist())


def _nth(number: int, size: int) -> slice:
    return slice(number * size, (number + 1) * size)


def _zero_padding(vregs: Vregs, array: VregArray, dimension: int) -> np.ndarray:
    """Returns the grid of vregs, with zeros past the end of the rows (0) or of the columns (1)."""
    grid, layout = array.grid, array.layout
    used = array.shape[dimension - 2] % layout.span[dimension]
    if not used:
        return grid
    if dimension:
        whole, part = used, 0
        inside = vregs.rectangle(0, 0, layout.sublanes, used)
    else:
        whole, part = divmod(used, layout.packing)  # The last sublane may hold only a part of its rows.
        inside = vregs.rectangle(0, 0, math.ceil(used / layout.packing), layout.lanes)
    last = np.moveaxis(grid, dimension - 2, 0)[-1]
    word, type_ = vregs.word_type(array.element), grid.flat[0].type
    words = [vregs.select(inside, vregs.cast(vreg, word), vregs.zero(word)) for vreg in last.flat]
    if part:
        edge = vregs.rectangle(whole, 0, layout.sublanes, layout.lanes)
        kept = vregs.select(edge, vregs.word((1 << part * layout.bitwidth) - 1), vregs.word(-1))
        words = [vregs.arith("andi", vreg, kept) for vreg in words]
    last.flat = [vregs.cast(vreg, type_) for vreg in words]
    return grid
