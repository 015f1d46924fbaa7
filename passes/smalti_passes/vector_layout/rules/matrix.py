"""The matrix unit and the transpose unit, which take many vregs at once, rolled into one vector."""

import math
from collections.abc import Sequence

import numpy as np

from smalti.framework import MissingPass
from smalti.mosaic.graph import Op
from smalti.mosaic.matmuls import FLOPS, MatmulDims
from smalti_passes.prices import price_of
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import Tensor, View, materialize
from smalti_passes.vector_layout.mover.shifts import as_type, narrowed, native_layout, widened
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Movement, Rule
from smalti_passes.vector_layout.vregs import Vregs


def _padded(vregs: Vregs, grid: np.ndarray, down: int, across: int) -> np.ndarray:
    """With vregs of zeros added, to make the last two sizes multiples of these."""
    *major, rows, columns = grid.shape
    result = np.full((*major, -(-rows // down) * down, -(-columns // across) * across), None, object)
    if result.shape != grid.shape:
        result.fill(vregs.zero(grid.flat[0].type))
    result[..., :rows, :columns] = grid
    return result


def _rolled(vregs: Vregs, tile: np.ndarray, element: str) -> Node:
    rows = len(tile) * vregs.chip.sublanes * vregs.packing(tile[0, 0].type)
    type_ = f"vector<{rows}x{tile.shape[1] * vregs.chip.lanes}x{element}>"
    return vregs.read("tpu.roll_vectors", type_, tuple(tile.flat))


def _unroll(vregs: Vregs, rolled: Node, tile: np.ndarray, type_: str) -> None:
    tile.flat[:] = vregs.results(vregs.read("tpu.unroll_vectors", (type_,) * tile.size, (rolled,)))


def _without_padding(vregs: Vregs, tensor: Tensor, dimension: int) -> np.ndarray:
    """The vregs, with zeros past the end of the rows (0) or of the columns (1)."""
    grid, layout = tensor.grid, tensor.layout
    used = tensor.shape[dimension - 2] % layout.span[dimension]
    if not used:
        return grid
    whole, part = divmod(used, 1 if dimension else layout.packing)
    bounds = (layout.sublanes, whole) if dimension else (whole + bool(part), layout.lanes)
    last, word = np.moveaxis(grid, dimension - 2, 0)[-1], vregs.f32 if tensor.element == "f32" else vregs.i32
    inside, type_ = vregs.rectangle(0, 0, *bounds), grid.flat[0].type
    words = [vregs.select(inside, vregs.cast(vreg, word), vregs.zero(word)) for vreg in last.flat]
    if part:
        edge = vregs.rectangle(whole, 0, layout.sublanes, layout.lanes)
        kept = vregs.select(edge, vregs.word((1 << part * layout.bitwidth) - 1), vregs.word(-1))
        words = [vregs.arith("andi", vreg, kept) for vreg in words]
    last.flat = [vregs.cast(vreg, type_) for vreg in words]
    return grid


@LAYOUT_RULES.register("tpu.matmul")
class Matmul(Rule):
    """Any shapes, batches and contractions."""

    adapts = False

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, chip, product = lowering.vregs, lowering.chip, MatmulDims.of(op.ir)
        if not product.is_plain or op.result.element not in ("f32", "i32"):
            raise MissingPass(op.ir, "canonicalize-mosaic")
        left, right, start = (lowering.operand(op, position) for position in range(3))
        turned, size = product.transposes_rhs, max(chip.mxu_size, chip.lanes, right.layout.rows)
        deep = size * (2 if max(left.layout.bitwidth, right.layout.bitwidth) < 8 else 1)
        wide, long = size // chip.lanes, deep // chip.lanes
        high, broad = (size // right.layout.rows, long) if turned else (deep // right.layout.rows, wide)
        lefts = _padded(vregs, _without_padding(vregs, left, 1), 1, long)
        rights = _padded(vregs, _without_padding(vregs, right, int(turned)), high, broad)
        sums = _padded(vregs, start.grid, left.layout.packing, wide)
        (depth, width), height = right.shape[-2:][:: -1 if turned else 1], left.shape[-2]
        vregs.reserve(sums.size * -(-depth // deep))
        kept = tuple((name, value) for name, value in op.attributes() if name == "precision")
        attributes = *kept, *product.tile_attributes()
        share = op.integer(FLOPS) / product.flops if op.has(FLOPS) else 1
        for *batch, n, k in np.ndindex(*sums.shape[:-2], -(-width // size), -(-depth // deep)):
            (row, column), columns = (n, k) if turned else (k, n), sums[*batch, :, n * wide : (n + 1) * wide]
            weights = rights[*batch, row * high : (row + 1) * high, column * broad : (column + 1) * broad]
            parts = lefts[*batch, :, k * long : (k + 1) * long], weights, columns
            operands = [
                _rolled(vregs, part, one.element) for part, one in zip(parts, (left, right, start), strict=True)
            ]
            flops = round(2 * height * min(deep, depth - k * deep) * min(size, width - n * size) * share)
            total = vregs.effect(op.name, operands[2].type, operands, (*attributes, (FLOPS, f"{flops} : i64")))
            _unroll(vregs, total, columns, vregs.type(start.element))
        down, across = start.grid.shape[-2:]
        lowering.define(op.result, sums[..., :down, :across].ravel().tolist())


@LAYOUT_RULES.register("tpu.transpose", "vector.transpose")
class Transpose(Movement):
    """Any permutation."""

    @classmethod
    def of(cls, op: Op) -> Rule:
        shape, order = op.operands[0].shape, op.integers("permutation")
        before, after = ([axis for axis in axes if shape[axis] > 1] for axes in (range(len(shape)), order))
        if before[-1:] == after[-1:] or order[-1] == len(shape) - 1:
            return cls()
        # The mover takes a step for each sublane that it reads, where the unit takes whole tiles however empty.
        rows, columns = shape[after[-1]], shape[before[-1]]
        steps = math.ceil(rows / 8) * math.ceil(columns / 8) * min(rows, columns, 8)
        tiles = math.ceil(rows / 128) * math.ceil(columns / 128)
        return cls() if steps * (price_of("gather-lanes") + 2) < tiles * price_of("transpose-32") else TransposeTiles()

    def view(self, op: Op, operands: Sequence[View]) -> View:
        return operands[0].transpose(op.integers("permutation"))


class TransposeTiles(Rule):
    def lower(self, op: Op, lowering: Lowering) -> None:
        view, order = lowering.views[op.operands[0]], op.integers("permutation")
        swapped = [[axis for axis in axes if view.shape[axis] > 1][-1] for axes in (order, range(len(order)))]
        others = [axis for axis in range(len(order)) if axis not in swapped]
        rows, packing = order[-2], 32 // view.sources[0].placement.bitwidth
        if rows in others and packing > 1 and view.shape[rows] >= packing and op.result.element != "i1":
            others = [*(axis for axis in others if axis != rows), rows]
            turned = _transposed_in_words(lowering.vregs, view.transpose([*others, *swapped]), op.result.element)
        else:
            turned = _transposed(lowering.vregs, view.transpose([*others, *swapped]), op.result.element).view
        now = [*others, *reversed(swapped)]
        lowering.define_view(op.result, turned.transpose([now.index(axis) for axis in order]))


def _transposed_in_words(vregs: Vregs, view: View, element: str) -> View:
    """The same, for narrow elements whose neighbours along the third dimension from the end are to share words."""
    (*major, depth, rows, columns), rank = view.shape, len(view.shape)
    narrow, swap = (
        native_layout(vregs, view.sources[0].placement.bitwidth, rank),
        [*range(rank - 3), rank - 2, rank - 3, rank - 1],
    )
    packed, count = materialize(vregs, view.transpose(swap), narrow), -(-depth // narrow.packing)
    words = [vregs.cast(vreg, vregs.i32) for vreg in packed.vregs]
    wide = Tensor((*major, rows, count, columns), "i32", native_layout(vregs, 32, rank), words)
    made = [
        vregs.cast(vreg, vregs.type(element)) for vreg in _transposed(vregs, wide.view.transpose(swap), "i32").vregs
    ]
    turned = Tensor((*major, count, columns * narrow.packing, rows), element, narrow, made).view
    turned = turned.reshape((*major, count, columns, narrow.packing, rows))
    turned = turned.transpose([*range(rank - 2), rank - 1, rank - 2, rank])
    return turned.reshape((*major, count * narrow.packing, columns, rows)).take(rank - 3, range(depth))


def _transposed(vregs: Vregs, view: View, element: str) -> Tensor:
    """With the last two dimensions swapped."""
    bits, chip = view.sources[0].placement.bitwidth, vregs.chip
    widens = element == "i1" or bits < chip.transpose_bits
    source = widened(vregs, view) if widens else materialize(vregs, view, native_layout(vregs, bits, len(view.shape)))
    if source.element not in ("f32", "bf16"):
        source = as_type(vregs, source, f"i{source.layout.bitwidth}")
    high, (*major, rows, columns) = chip.lanes // source.layout.rows, view.shape
    grid, type_ = _padded(vregs, source.grid, high, 1), source.vregs[0].type
    result = np.empty((*major, grid.shape[-1] * high, grid.shape[-2] // high), object)
    vregs.reserve(result.size)
    attributes, kind = (("permutation", "array<i64: 1, 0>"),), f"transpose-{source.layout.bitwidth}"
    for *batch, row, column in np.ndindex(*major, result.shape[-1], grid.shape[-1]):
        tile = _rolled(vregs, grid[*batch, row * high : (row + 1) * high, column : column + 1], source.element)
        tile = vregs.pure("tpu.transpose", tile.type, (tile,), attributes, kind)
        _unroll(vregs, tile, result[*batch, column * high : (column + 1) * high, row], type_)
    made = result[..., : -(-columns // source.layout.rows), :].ravel().tolist()
    turned = Tensor((*major, columns, rows), source.element, source.layout, made)
    return narrowed(vregs, turned, element) if widens else as_type(vregs, turned, element)
