"""Rules for views of refs, loads, stores and DMAs."""

import math
from typing import NamedTuple, cast

from smalti.layout import VectorLayout, kept_axes
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.ops import DMA
from smalti.mosaic.refs import VIEWS, dma_ends, slice_sizes, views_of
from smalti.mosaic.types import DYNAMIC
from smalti_passes.portable.placing import LANES, SHORT, SUBLANES, Placed, placed, plain, tall
from smalti_passes.portable.subset import Outside
from smalti_passes.portable.survey import RULES, Survey

_SAME_INDICES = ops_with(Trait.SAME_INDICES)
_PROOF_STEPS = 128


class Tiled(NamedTuple):
    """A memref as Google's passes see it.

    Attributes:
        shape: A whole buffer's is padded to whole tiles.
        tile: Its rows and columns, or for rank 1 its length.
        is_narrow: The buffer is one tile wide, so that its rows follow each other evenly.
        is_dense: It has no gaps.
        flaw: The view on the way that has left the subset, if any.
    """

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    is_narrow: bool
    is_dense: bool = True
    flaw: Op | None = None


def is_multiple(value: Value, factor: int, steps: int = _PROOF_STEPS) -> bool:
    """Whether those passes can prove it."""
    op = value.producer
    if factor == 1 or value.constant is not None:
        return (value.constant or 0) % factor == 0
    if op is None or steps <= 0:
        return False
    if op.name == "tpu.assume_multiple":
        return op.integer("multiple") % factor == 0
    proofs = (is_multiple(operand, factor, steps // len(op.operands) - 1) for operand in op.operands)
    return any(proofs) if op.name == "arith.muli" else op.name in ("arith.addi", "arith.index_cast") and all(proofs)


def tiled(survey: Survey, memref: Value) -> Tiled:
    if memref not in survey.known:
        view = memref.producer
        is_view = view is not None and view.name in VIEWS
        survey.known[memref] = _viewed(tiled(survey, view.ref), view) if view and is_view else _buffer(survey, memref)
    return cast(Tiled, survey.known[memref])


def _buffer(survey: Survey, buffer: Value) -> Tiled:
    shape, bits = buffer.type.shape, buffer.type.register_bits
    if not shape or buffer.type.is_semaphore:
        return Tiled(shape, (), False)
    rows, packing = -(-shape[0] // LANES) if len(shape) == 1 else shape[-2], 32 // bits
    most = max(SUBLANES, packing)
    height = min(max(1 << (rows - 1).bit_length(), packing), most) if rows > 0 else most
    is_tall = bits in survey.subset.tall_bits and (bits == 2 or buffer.producer is not None)
    height = SUBLANES * packing if is_tall and len(shape) > 1 and rows % (SUBLANES * packing) == 0 else height
    tile = (height * LANES,) if len(shape) == 1 else (height, LANES)
    is_narrow = len(shape) > 1 and 0 < shape[-1] <= LANES
    if is_narrow and bits == 32 and buffer.producer:
        tile = 1, LANES
    steps = (1,) * (len(shape) - len(tile)) + tile
    padded = tuple(size if size < 0 else -(-size // step) * step for size, step in zip(shape, steps, strict=True))
    return Tiled(padded, (1, LANES) if is_narrow and bits == 32 else tile, is_narrow)


def _viewed(ref: Tiled, view: Op) -> Tiled:
    old, new, tile = ref.shape, view.result.type.shape, ref.tile
    if view.name in _SAME_INDICES or not tile:
        return ref
    if view.name == "tpu.memref_slice":
        is_dense = ref.is_dense and new[1:] == old[1:] and len(new) > 1
        return ref._replace(shape=new, is_dense=is_dense, flaw=ref.flaw or (view if _misaligned(ref, view) else None))
    if view.name == "tpu.memref_squeeze":
        kept = kept_axes(view.ref.type.shape, new)
        lost = [size for axis, size in enumerate(tile, len(old) - len(tile)) if axis not in kept]
        tile = tuple(size for axis, size in enumerate(tile, len(old) - len(tile)) if axis in kept)
        fits = max(lost, default=1) == 1 and len(tile) == min(len(new), 2)
    elif view.name == "tpu.memref_bitcast":
        rows, rest = divmod(tile[0] * view.ref.type.bits, view.result.type.bits)
        fits, tile = old == view.ref.type.shape and len(old) > 1 and not rest, (max(rows, 1), *tile[1:])
    else:
        whole_rows = len(tile) == 2 and len(new) > 1 and old[-2] % tile[0] == new[-2] % tile[0] == 0
        keeps = (whole_rows and old[-1] == new[-1]) or old[-2:] == new[-2:]
        keeps |= whole_rows and tile[0] == 1 and old[-1] % LANES == new[-1] % LANES == 0
        fits = keeps and len(new) > 1 and ref.is_dense and math.prod(old) == math.prod(new)
        ref = ref._replace(is_narrow=new[-1] <= LANES)
    if len(tile) != min(len(new), 2):
        tile = (LANES * 32 // view.result.type.register_bits,) if len(new) == 1 else SHORT
    return ref._replace(shape=new, tile=tile, flaw=ref.flaw or (None if fits else view))


def _misaligned(ref: Tiled, view: Op) -> list[tuple[int, Value]]:
    """The tile's size and the start, along each axis where a slice is not known to start at a tile."""
    starts = zip(ref.tile, view.indices[len(ref.shape) - len(ref.tile) :], strict=True)
    return [(size, start) for size, start in starts if not is_multiple(start, size)]


def _accessed(survey: Survey, op: Op, vector: Value) -> Tiled:
    ref = tiled(survey, op.ref)
    if ref.flaw:
        raise Outside("view", f"through {ref.flaw.name}")
    if len(vector.shape) != len(ref.shape):
        raise Outside("rank")
    return ref


def _window(survey: Survey, op: Op, vector: Value) -> VectorLayout:
    """The layout in which an access has its elements where they are in memory."""
    ref, shape, native = _accessed(survey, op, vector), vector.shape, plain(vector.bits, len(vector.shape))

    def offset(axis: int) -> int:
        if (index := op.indices[axis]).constant is None and not is_multiple(index, ref.tile[axis]):
            raise Outside("offset", f"{ref.tile[axis]} along axis {len(shape) + axis}")
        return (index.constant or 0) % ref.tile[axis]

    if len(shape) == 1:
        width = LANES * native.packing
        return native._replace(offsets=(0, offset(-1) % width), tiling=(1, width))
    is_word, is_row = vector.bits == 32, shape[-2] == 1
    row, column = 0 if is_word and (ref.shape[-1] <= LANES or is_row) else offset(-2), offset(-1)
    if is_word and is_row and shape[-1] > LANES:
        return native._replace(offsets=(0, column), tiling=(1, LANES))
    is_loose = op.indices[-2].constant is None and not is_multiple(op.indices[-2], ref.tile[0])
    by_rows = is_word and is_row and ref.tile[0] == 1
    if is_loose and not by_rows and not (ref.is_narrow and ref.shape[-1] == LANES):
        raise Outside("offset", f"{ref.tile[0]} along axis {len(shape) - 2}")
    if op.results and is_word and is_row and ref.tile == SHORT:
        return native._replace(offsets=(None, column))
    if is_word and ref.is_narrow and (ref.shape[-2] > 1 or not op.results):
        return native._replace(offsets=(0 if op.results else survey[vector].layout.offsets[0] or 0, column))
    return native._replace(offsets=(row, column), tiling=(ref.tile[0], LANES))


def _has_strides(op: Op) -> bool:
    return op.has("strides") and bool(op.integers("strides"))


@RULES.register("vector.load")
def _load(survey: Survey, op: Op) -> Placed:
    return placed(op.result.shape, _window(survey, op, op.result))


@RULES.register("vector.store", "tpu.vector_store")
def _store(survey: Survey, op: Op) -> None:
    vector, mask = op.operands[0], op.operands[-1]
    if _has_strides(op) or (op.has("add") and op.text("add") == "true"):
        raise Outside("emulated")
    layout = _window(survey, op, vector)
    start, is_masked = layout.offsets[1] or 0, mask.shape is not None
    if is_masked and vector.bits < 32:
        raise Outside("narrow")
    if len(vector.shape) == 1 and vector.bits < 32 and (start or vector.shape[0] % layout.tiling[1]):
        raise Outside("flat-store")
    for value in (vector, mask) if is_masked else (vector,):
        survey[value].within(layout)


@RULES.register("tpu.strided_load", "tpu.strided_store")
def _strided(survey: Survey, op: Op) -> Placed | None:
    vector = op.result if op.results else op.operands[0]
    if op.integers("strides")[-1] != 1 and vector.shape[-1] > 1:
        raise Outside("lane-stride")
    ref = _accessed(survey, op, vector)
    is_whole = ref.is_narrow and ref.shape[-1] == LANES and op.indices[-1].constant == 0
    if vector.bits != 32 or not is_whole or op.integers("strides")[-1] != 1:
        raise Outside("stride")
    return Placed(vector.shape, tall(plain(32))) if op.results else None


@RULES.register(DMA)
def _copy(survey: Survey, op: Op) -> None:
    for end in dma_ends(op):
        for view in () if "smem" in (end.type.space, op.operands[0].type.space) else views_of(end):
            ref, after = tiled(survey, view.ref), tiled(survey, view.result)
            if view.name == "tpu.memref_slice" and ref.tile:
                _check_slice(ref, view)
            elif view.name == "tpu.memref_squeeze" and after.flaw is view and ref.shape[-1:] != (1,):
                raise Outside("dma", "and this ref has lost a tiled dimension")


def _check_slice(ref: Tiled, view: Op) -> None:
    for tile, start in _misaligned(ref, view):
        if start.constant is not None:
            raise Outside("dma", f"and this starts at {start.constant}, in tiles of {tile}")
        raise Outside("dma-offset", f"of {tile}")
    count = len(ref.tile)
    sizes = zip(ref.tile, slice_sizes(view)[-count:], view.ref.type.shape[-count:], strict=True)
    for axis, (tile, size, whole) in enumerate(sizes, -count):
        tile = min(tile, SUBLANES) if axis == -2 else tile
        if isinstance(size, int) and size not in (whole, DYNAMIC) and size % tile:
            raise Outside("dma", f"and this takes {size}, in tiles of {tile}")
