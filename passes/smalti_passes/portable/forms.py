"""Tells whether an op has one of the forms in the table of `evidence.py`. Each function matches one form."""

import itertools
import math
import operator

from smalti.framework.values import case_of
from smalti.mosaic.graph import Op
from smalti.mosaic.matmuls import MatmulDims
from smalti.mosaic.refs import buffer_of
from smalti_passes.portable.analysis import SubsetAnalysis
from smalti_passes.portable.buffers import Buffers, is_multiple_today
from smalti_passes.portable.placing import LANES
from smalti_passes.portable.subset import REDUCTIONS, Outside

Shape = tuple[int, ...]


def has_rank_1(op: Op, _: SubsetAnalysis) -> bool:
    return len(op.result.shape) == 1


def widens_scales(op: Op, _: SubsetAnalysis) -> bool:
    """Matches a conversion of the scales of a block-scaled format to bf16."""
    return (op.operands[0].element, op.result.element) == ("f8E8M0FNU", "bf16")


def _shapes(reshape: Op) -> tuple[Shape, Shape]:
    return reshape.operands[0].shape, reshape.result.shape


def _folds(split: Shape, joined: Shape) -> bool:
    """Returns whether the last axis of `joined` merges some last axes of `split`, as [4, 150] does for [4, 3, 50]."""
    _, *sizes = itertools.accumulate(reversed(split), operator.mul)
    return joined[-1] in sizes


def folds_minor_axes(op: Op, _: SubsetAnalysis) -> bool:
    old, new = _shapes(op)
    return _folds(old, new) and len(new) > 1


def flattens_matrix(op: Op, _: SubsetAnalysis) -> bool:
    old, new = _shapes(op)
    return (len(old), len(new)) == (2, 1)


def unfolds_last_axis(op: Op, _: SubsetAnalysis) -> bool:
    old, new = _shapes(op)
    return _folds(new, old) and new[-1] > 1


def unfolds_into_whole_lanes(op: Op, analysis: SubsetAnalysis) -> bool:
    return unfolds_last_axis(op, analysis) and op.result.shape[-1] % LANES == 0


def makes_columns(op: Op, _: SubsetAnalysis) -> bool:
    """Matches a reshape that adds a last axis of size 1."""
    old, new = _shapes(op)
    return new == (*old, 1)


def moves_lanes_to_major_axes(op: Op, _: SubsetAnalysis) -> bool:
    """Matches a reshape that puts axes of size 1 after the last, as [2, 4, 128] to [8, 128, 1]."""
    old, new = _shapes(op)
    return new[-1] == 1 and [size for size in new if size > 1][-1:] == [old[-1]]


def swaps_small_minor_sizes(op: Op, _: SubsetAnalysis) -> bool:
    """Matches a reshape of [..., m, n] to [..., n, m], where m divides n, and n fits the lanes."""
    old, new = _shapes(op)
    if min(len(old), len(new)) < 2:
        return False
    rows, columns = old[-2:]
    return new[-2:] == (columns, rows) and columns % rows == 0 and columns <= LANES


def _roll_axes(roll: Op) -> tuple[int, int | None]:
    """Returns the axis that is rolled, and the one along which the amount grows, if any. The last axis is -1."""
    rank, has_stride = len(roll.result.shape), roll.has("stride") and roll.integer("stride")
    return roll.integer("dimension") - rank, roll.integer("stride_dimension") - rank if has_stride else None


def rolls_without_stride(op: Op, _: SubsetAnalysis) -> bool:
    return len(op.result.shape) > 1 and _roll_axes(op)[1] is None


def rolls_by_major_stride(op: Op, analysis: SubsetAnalysis) -> bool:
    """Matches a roll of whole tiles, by an amount that grows along an axis that is not tiled."""
    axis, across = _roll_axes(op)
    tile = {-2: analysis.plain(op.result.bits).rows, -1: LANES}.get(axis, 1)
    return across is not None and across < -2 and op.result.shape[axis] % tile == 0


def rolls_lanes_by_row(op: Op, _: SubsetAnalysis) -> bool:
    """Matches a roll of each row by its own fixed amount, if all amounts stay within one vreg's lanes."""
    if _roll_axes(op) != (-1, -2) or (amount := op.operands[1].constant) is None:
        return False
    rows, columns = op.result.shape[-2:]
    return columns % LANES == 0 and amount % LANES + op.integer("stride") * (rows - 1) <= LANES


def _gathers_within_a_vreg(gather: Op, axis: int, most: int) -> bool:
    source, indices = gather.operands
    is_along_axis = len(source.shape) > 1 and gather.integers("dimensions") == [len(source.shape) + axis]
    return is_along_axis and source.bits <= indices.bits and source.shape[axis] <= most


def gathers_lanes(op: Op, _: SubsetAnalysis) -> bool:
    return _gathers_within_a_vreg(op, -1, LANES)


def gathers_rows(op: Op, analysis: SubsetAnalysis) -> bool:
    return _gathers_within_a_vreg(op, -2, analysis.plain(op.result.bits).rows)


def _has_known_kind(reduction: Op) -> bool:
    return case_of(reduction.ir.attributes["kind"]) in REDUCTIONS.get(reduction.result.element, ())


def reduces_to_scalar(op: Op, _: SubsetAnalysis) -> bool:
    return _has_known_kind(op) and op.result.shape is None


def reduces_rows_and_lanes(op: Op, _: SubsetAnalysis) -> bool:
    rank = len(op.operands[0].shape)
    return _has_known_kind(op) and sorted(op.integers("reduction_dims")) == [rank - 2, rank - 1]


def contracts_any_axes(op: Op, _: SubsetAnalysis) -> bool:
    """Matches a matmul whose result has its axes in the usual order."""
    left, right, order = MatmulDims.of(op.ir)
    return bool(left.contracted and (left.free or right.free)) and order == tuple(sorted(order))


def multiplies_by_matrix(op: Op, analysis: SubsetAnalysis) -> bool:
    return contracts_any_axes(op, analysis) and bool(MatmulDims.of(op.ir).right.free)


def starts_at_zero(op: Op, _: SubsetAnalysis) -> bool:
    return all(index.constant == 0 for index in op.indices)


def repeats_one_row(op: Op, analysis: SubsetAnalysis) -> bool:
    """Matches a load with a stride of 0 along the rows, which starts at the first lane."""
    strides = op.integers("strides")
    return strides[-2:] == [0, 1] and op.indices[-1].constant == 0 and math.prod(strides[:-2]) == 1


def copies_at_proved_offsets(op: Op, analysis: SubsetAnalysis) -> bool:
    """Matches a DMA whose run-time offsets today's compiler proves to start a tile."""
    try:
        Buffers.of_xla(analysis.chip, is_multiple_today).check_dma(op)
    except Outside:
        return False
    return True


def accesses_at_proved_offsets(op: Op, analysis: SubsetAnalysis) -> bool:
    """Matches an access whose run-time offsets, and those of its views, are proven to start a tile."""
    ref = Buffers(analysis.chip, proof=is_multiple_today)[op.ref]
    indices = zip(op.indices[::-1], ref.tile[::-1], strict=False)
    return not ref.flaw and all(index.constant is not None or is_multiple_today(index, tile) for index, tile in indices)


def accesses_lanes_of_flat_scratch(op: Op, _: SubsetAnalysis) -> bool:
    """Matches an access at a multiple of 128 in a buffer of rank 1 that the kernel allocates."""
    is_scratch = buffer_of(op.ref).producer is not None
    return is_scratch and len(op.indices) == 1 and is_multiple_today(op.indices[0], LANES)
