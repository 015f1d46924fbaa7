"""Holds the subset's rules for the ops that make vectors, or only move their elements."""

import itertools
import math
from collections.abc import Iterator, Sequence

from smalti.layout import VectorLayout
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op
from smalti_passes.portable.analysis import RULES, SubsetAnalysis
from smalti_passes.portable.placing import (
    LANES,
    REPLICATED,
    MosaicVector,
    covers,
    narrowed,
    placed,
    plain,
    tall,
    together,
    widened,
    wrapped,
)
from smalti_passes.portable.subset import Outside

Shape = tuple[int, ...]
Change = tuple[VectorLayout, VectorLayout]

_SHUFFLED_SUBLANES = 8
"""Mosaic 0.8.1 swaps the rows with a major axis by fixed shuffles, which are written for this many sublanes."""


def _splat(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    layout = analysis.plain(op.result.bits, len(op.result.shape))
    return MosaicVector(op.result.shape, layout._replace(offsets=REPLICATED))


@RULES.default_for(ops_with(Trait.INDEX_MAP))
def _defined_by_a_plugin(_: SubsetAnalysis, op: Op) -> None:
    """Rejects a `MovementOp`, which `legalize-mosaic` then builds from tiles."""
    raise Outside("emulated", "a plugin defines it")


@RULES.register("arith.constant")
def _constant(analysis: SubsetAnalysis, op: Op) -> MosaicVector | None:
    if op.result.shape is not None and not getattr(op.ir.attributes["value"], "is_splat", False):
        raise Outside("constant")
    return None if op.result.shape is None else _splat(analysis, op)


@RULES.register("tpu.iota")
def _iota(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    rank, axes = len(op.result.shape), op.integers("dimensions")
    if op.result.bits < 16 or rank < 2:
        raise Outside("rank" if rank < 2 else "narrow")
    offsets = (0 if rank - 2 in axes else None), (0 if rank - 1 in axes else None)
    return MosaicVector(op.result.shape, analysis.plain(op.result.bits)._replace(offsets=offsets))


@RULES.register("tpu.prng_random_bits")
def _random(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    return placed(op.result.shape, analysis.plain(32))


@RULES.register("vector.broadcast")
def _broadcast(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    source, shape = op.operands[0], op.result.shape
    if source.shape is None:
        return _splat(analysis, op)
    vector = together([analysis[source]], 32) if source.element == "i1" else analysis[source]
    vector = reshaped(vector, (1,) * (len(shape) - len(source.shape)) + source.shape)
    before = vector.layout
    if len(shape) > 1 and covers(vector, before._replace(implicit=())):
        before = before._replace(implicit=())
    old, new = before.expand(vector.shape)[-2:], before.expand(shape)[-2:]
    if old[0] != new[0] and before.offsets[0] is not None:
        is_free = before.tiling[0] == before.packing == 1
        before = tall(before._replace(offsets=(None, before.offsets[1])) if is_free else before)
    vector.within(before)
    spreads = [a != b and offset is not None for a, b, offset in zip(old, new, before.offsets, strict=True)]
    if all(spreads) or (any(spreads) and before.tiling[1] != LANES):
        raise Outside("broadcast")
    row, column = (offset if a == b else None for a, b, offset in zip(old, new, before.offsets, strict=True))
    result = MosaicVector(shape, before._replace(offsets=(row, column)))
    return together([result], 32) if source.element == "i1" else result


def check_cut(layout: VectorLayout, starts: Sequence[int], sizes: Sequence[int]) -> None:
    """Raises Outside if a slice reaches past the one vreg that a replicated axis has."""
    ends = layout.expand([start + size for start, size in zip(starts, sizes, strict=True)])[-2:]
    if any(offset is None and end > span for offset, end, span in zip(layout.offsets, ends, layout.span, strict=True)):
        raise Outside("layout")


@RULES.register("vector.extract_strided_slice")
def _slice(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    vector, starts = analysis[op.operands[0]], op.integers("offsets")
    starts += [0] * (len(vector.shape) - len(starts))
    layout = vector.layout
    check_cut(layout, starts, op.result.shape)
    pairs = zip(layout.offsets, layout.expand(starts, 0)[-2:], strict=True)
    row, column = (None if offset is None else offset + start for offset, start in pairs)
    return MosaicVector(op.result.shape, wrapped(layout._replace(offsets=(row, column)), layout.span))


@RULES.register("vector.extract")
def _extract(analysis: SubsetAnalysis, op: Op) -> MosaicVector | None:
    vector, shape = analysis[op.operands[0]], op.result.shape
    if len(op.operands) > 1:
        raise Outside("op")
    if shape is None and op.result.type.bits != 32:
        raise Outside("narrow")
    position = op.integers("static_position")
    check_cut(vector.layout, [*position, *[0] * len(shape or ())], [*[1] * len(position), *(shape or ())])
    if shape is None:
        return None
    layout = vector.within(vector.seen).layout
    if len(shape) == 1 and not layout.implicit:
        row, column = layout.offsets
        row = None if row is None else (row + position[-1]) % layout.span[0]
        layout = layout._replace(offsets=(row, column), implicit=(-2,))
    return placed(shape, layout)


@RULES.register("tpu.concatenate", "tpu.repeat")
def _concatenation(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    parts = [analysis[value] for value in op.operands]
    if op.name == "tpu.repeat":
        parts *= op.integer("times")
    shape, first = op.result.shape, parts[0].seen
    axis = op.integer("dimension") - len(shape)
    if axis < -2:
        for part in parts:
            part.within(first.concrete)
        return placed(shape, first.concrete)
    layout = analysis.plain(first.bitwidth, len(shape))
    layout = placed(shape, layout if len(shape) > 1 else layout._replace(tiling=(1, LANES))).layout
    offsets, start = list(wrapped(first.concrete, layout.span).offsets), 0
    for part in parts:
        offsets[axis] = start % layout.span[axis]
        within_word = axis == -2 and start % layout.packing and first.bitwidth < analysis.subset.mask_bits
        if offsets[axis] and op.result.element == "i1":
            raise Outside("narrow")
        if within_word or offsets[axis] >= layout.tiling[axis]:  # type: ignore[operator]
            raise Outside("concatenation")
        part.within(layout._replace(offsets=(offsets[0], offsets[1])))
        start += part.shape[axis]
    offsets[axis] = 0
    return MosaicVector(shape, layout._replace(offsets=(offsets[0], offsets[1])))


@RULES.register("tpu.dynamic_rotate")
def _roll(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    shape, amount = op.result.shape, op.operands[1].constant
    axis = op.integer("dimension") - len(shape)
    stride = op.integer("stride") if op.has("stride") else 0
    if op.result.type.bits != 32 or len(shape) < 2:
        raise Outside("rank" if len(shape) < 2 else "narrow")
    tile, offsets = {-2: analysis.chip.sublanes, -1: LANES}.get(axis, 1), [0, 0]
    if shape[axis] % tile:
        if amount is None or stride:
            raise Outside("roll")
        offsets[axis] = (shape[axis] - amount % shape[axis]) % tile
    across = op.integer("stride_dimension") - len(shape) if stride else None
    if across == -1 or (across == -2 and (axis != -1 or not analysis.subset.strided_rolls)):
        raise Outside("roll")
    if across == -2 and (amount or 0) % LANES + stride * (analysis.chip.sublanes - 1) > LANES:
        raise Outside("roll")
    return MosaicVector(shape, analysis.plain(32)._replace(offsets=(offsets[0], offsets[1])))


@RULES.register("tpu.dynamic_gather")
def _gather(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    source, indices = op.operands
    axes = [axis - len(op.result.shape) for axis in op.integers("dimensions")]
    if source.type.bits != indices.type.bits or source.type.bits < 8 or (source.bits < 32 and axes != [-2]):
        raise Outside("narrow")
    if len(source.shape) < 2:
        raise Outside("rank")
    layout = analysis.plain(source.bits)
    if axes not in ([-2], [-1]) or source.shape[axes[0]] > layout.tiling[axes[0]]:
        raise Outside("gather")
    if axes == [-2] and not analysis.chip.gathers_sublanes:
        raise Outside("gather")
    return MosaicVector(op.result.shape, layout)


@RULES.register("tpu.gather")
def _static_gather(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    vector = analysis[op.operands[0]]
    is_one_vreg = vector.shape == op.result.shape == (analysis.chip.sublanes, LANES) and op.integer("dimension") == 0
    if not is_one_vreg or vector.layout.concrete != analysis.plain(32) or op.result.element == "i1":
        raise Outside("gather")
    return vector


@RULES.register("tpu.transpose", "vector.transpose")
def _transpose(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    vector, order = analysis[op.operands[0]], op.integers("permutation")
    if op.result.element == "i1" and min(order[-2:]) < len(order) - 2:
        raise Outside("narrow")
    return transposed(analysis, vector, order)


def transposed(analysis: SubsetAnalysis, vector: MosaicVector, order: Sequence[int]) -> MosaicVector:
    """Returns the vector after a transpose."""
    shape, rank, bits = tuple(vector.shape[axis] for axis in order), len(order), vector.bits
    if list(order) == sorted(order):
        return vector
    if order[-1] != rank - 1 and bits == 8 and analysis.subset.transpose_bits > 8:
        return narrowed(transposed(analysis, widened(vector, 16), order), 8, False)
    if set(order[-2:]) == {rank - 2, rank - 1}:
        layout = vector.seen if order[-1] == rank - 1 else analysis.plain(bits)
    elif analysis.chip.sublanes != _SHUFFLED_SUBLANES:
        raise Outside("emulated", f"on a major axis and a minor one, with {analysis.chip.sublanes} sublanes")
    elif order[-1] == rank - 1:
        layout = vector.layout._replace(offsets=(0, 0), implicit=())
    else:
        layout = analysis.plain(bits)
    if layout.implicit:
        raise Outside("layout")
    return MosaicVector(shape, vector.within(layout).layout)


@RULES.register("vector.shape_cast", "tpu.reshape")
def _reshape(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    return reshaped(analysis[op.operands[0]], op.result.shape, op.result.element == "i1")


def reshaped(vector: MosaicVector, shape: Shape, is_mask: bool = False) -> MosaicVector:
    """Returns the vector after a reshape, by the first of Mosaic's ways that applies. Raises Outside if none does."""
    if shape == vector.shape:
        return vector
    own = MosaicVector(vector.shape, vector.seen)
    ways = [_renamings(own, shape), _refoldings(own, shape)]
    if not is_mask:
        ways.append(_shuffles(own, shape))
    before, after = next(itertools.chain(*ways), (None, None))
    if before is None or after is None:
        raise Outside("reshape", f"{list(vector.shape)} to {list(shape)}")
    vector.within(before)
    return placed(shape, after)


def _implicits(shape: Shape) -> list[tuple[int, ...]]:
    """Returns the implicit dimensions that a layout of this shape can have."""
    return [(-2,), (-1,)] if len(shape) < 2 else [(), (-2,), (-1,)]


def _renamings(vector: MosaicVector, shape: Shape) -> Iterator[Change]:
    """Yields the layouts before and after a reshape that leaves the rows and columns as they are."""
    for implicit in _implicits(shape):
        if (after := vector.layout._replace(implicit=implicit)).expand(shape)[-2:] == vector.tiled:
            yield vector.layout, after


def _refoldings(vector: MosaicVector, shape: Shape) -> Iterator[Change]:
    """Yields the layouts before and after a reshape that regroups whole tiles, or whole vregs of a long row."""
    own, (rows, columns) = vector.layout, vector.tiled
    size, flat, native = own.rows * LANES, (1, LANES * own.packing), (own.rows, LANES)
    for implicit in _implicits(shape):
        new_rows, new_columns = own._replace(implicit=implicit).expand(shape)[-2:]
        heights = [own.tiling[0] >> halved for halved in range(own.tiling[0].bit_length())]
        for height in (height for height in heights if height >= own.packing or height == heights[0]):
            same = columns == new_columns or (height == 1 and columns % size == new_columns % size == 0)
            if same and rows % height == new_rows % height == 0:
                before = own._replace(offsets=(0, own.offsets[1]), tiling=(height, LANES))
                yield before, before._replace(implicit=implicit)
        if columns != new_columns and columns % own.tiling[1] == new_columns % own.tiling[1] == 0:
            before, after = own._replace(offsets=(0, 0)), own._replace(offsets=(0, 0), implicit=implicit)
            if new_columns == LANES and new_rows % own.rows == columns % size == 0:
                yield before._replace(tiling=flat), after._replace(tiling=native)
            if columns == LANES and rows % own.rows == new_columns % size == 0:
                yield before._replace(tiling=native), after._replace(tiling=flat)


def _shuffles(vector: MosaicVector, shape: Shape) -> Iterator[Change]:
    """Yields the layouts before and after a reshape that turns a row into a column, or reorders rows of 128."""
    own, old = vector.layout, vector.shape
    if shape[-2:] == (vector.tiled[1], 1):
        crosses = (own.offsets[1] or 0) % own.sublanes and (own.offsets[1] or 0) + vector.tiled[1] > LANES
        if own.bitwidth == 32 and not crosses:
            yield tall(own), plain(own, 32)._replace(offsets=(0, None))
        return
    native = plain(own, own.bitwidth)
    before, after = _filling(old, native), _filling(shape, native)
    flat = native._replace(tiling=(1, LANES * own.packing))
    if before and after:
        ragged = [sizes[-2] % layout.tiling[0] > 0 for sizes, layout in ((old, before), (shape, after))]
        if not any(ragged) or (all(ragged) and math.prod(old[-2:]) == math.prod(shape[-2:])):
            yield before, after
    if before and math.prod(old[-2:]) == shape[-1]:
        yield before, flat
    if after and math.prod(shape[-2:]) == old[-1]:
        yield flat, after
    if own.bitwidth >= 8 and min(len(old), len(shape)) > 1 and old[-1] % LANES == shape[-1] % LANES == 0:
        yield native, native


def _filling(shape: Shape, native: VectorLayout) -> VectorLayout | None:
    """Returns the layout in which whole rows of this shape fill vregs exactly, if there is one."""
    height, rest = divmod(native.rows * LANES, shape[-1])
    if len(shape) > 1 and shape[-1] % (native.rows * LANES) == 0:
        return native._replace(tiling=(1, LANES * native.packing))
    fits = len(shape) > 1 and not rest and height % native.packing == 0 and height <= native.rows
    return native._replace(tiling=(height, LANES)) if fits else None
