"""Holds the subset's rules for loads, stores and DMAs."""

from smalti.layout import VectorLayout
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.ops import DMA
from smalti.mosaic.refs import buffer_of, dma_ends, extents
from smalti_passes.portable.analysis import RULES, SubsetAnalysis
from smalti_passes.portable.buffers import TiledRef, is_multiple
from smalti_passes.portable.placing import LANES, MosaicVector, placed, tall
from smalti_passes.portable.subset import Outside

_MOST_STRIDED_AXES = 3
"""JAX's tests show that a DMA with more strided axes than this is unrolled into several."""


def _accessed(analysis: SubsetAnalysis, op: Op, vector: Value) -> TiledRef:
    """Returns the tiles of the memref that a load or a store uses. Raises Outside if a view has lost them."""
    ref = analysis.buffers[op.ref]
    if ref.flaw:
        raise Outside("view", f"through {ref.flaw.name}")
    if len(vector.shape) != len(ref.shape):
        raise Outside("rank")
    return ref


def _layout_in_memory(analysis: SubsetAnalysis, op: Op, vector: Value) -> VectorLayout:
    """Returns the layout in which the vector's elements lie in vregs as they do in memory."""
    ref, shape, native = _accessed(analysis, op, vector), vector.shape, analysis.plain(vector.bits, len(vector.shape))

    def offset(axis: int) -> int:
        if (index := op.indices[axis]).constant is None and not is_multiple(index, ref.tile[axis]):
            raise Outside("offset", f"{ref.tile[axis]} along axis {len(shape) + axis}")
        return (index.constant or 0) % ref.tile[axis]

    if len(shape) == 1:
        width = LANES * native.packing
        return native._replace(offsets=(0, offset(-1) % width), tiling=(1, width))
    is_word, is_row = vector.bits == 32, shape[-2] == 1
    row = 0 if is_word and (ref.shape[-1] <= LANES or is_row) else offset(-2)
    column = offset(-1)
    if is_word and is_row and shape[-1] > LANES:
        return native._replace(offsets=(0, column), tiling=(1, LANES))
    is_unaligned = op.indices[-2].constant is None and not is_multiple(op.indices[-2], ref.tile[0])
    by_rows = is_word and is_row and ref.tile[0] == 1
    if is_unaligned and not by_rows and not (ref.is_narrow and ref.shape[-1] == LANES):
        raise Outside("offset", f"{ref.tile[0]} along axis {len(shape) - 2}")
    if op.results and is_word and is_row and ref.tile == native.tiling:
        return native._replace(offsets=(None, column))
    if is_word and ref.is_narrow and (ref.shape[-2] > 1 or not op.results):
        return native._replace(offsets=(0 if op.results else analysis[vector].layout.offsets[0] or 0, column))
    return native._replace(offsets=(row, column), tiling=(ref.tile[0], LANES))


def _has_strides(op: Op) -> bool:
    return op.has("strides") and bool(op.integers("strides"))


@RULES.register("vector.load")
def _load(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    return placed(op.result.shape, _layout_in_memory(analysis, op, op.result))


@RULES.register("vector.store", "tpu.vector_store")
def _store(analysis: SubsetAnalysis, op: Op) -> None:
    vector, mask = op.operands[0], op.operands[-1]
    if _has_strides(op) or (op.has("add") and op.text("add") == "true"):
        raise Outside("emulated")
    layout = _layout_in_memory(analysis, op, vector)
    start, is_masked = layout.offsets[1] or 0, mask.shape is not None
    if is_masked and vector.bits < 32:
        raise Outside("narrow")
    if len(vector.shape) == 1 and vector.bits < 32 and (start or vector.shape[0] % layout.tiling[1]):
        raise Outside("flat-store")
    analysis[vector].within(layout)
    if is_masked:
        analysis[mask].within(layout)


@RULES.register("vector.maskedstore")
def _masked_store(analysis: SubsetAnalysis, op: Op) -> None:
    raise Outside("narrow" if op.stored.bits < 32 else "emulated")


@RULES.register("tpu.strided_load", "tpu.strided_store")
def _strided(analysis: SubsetAnalysis, op: Op) -> MosaicVector | None:
    vector = op.result if op.results else op.operands[0]
    if op.integers("strides")[-1] != 1 and vector.shape[-1] > 1:
        raise Outside("lane-stride")
    ref = _accessed(analysis, op, vector)
    is_whole = ref.is_narrow and ref.shape[-1] == LANES and op.indices[-1].constant == 0
    if vector.bits != 32 or not is_whole or op.integers("strides")[-1] != 1:
        raise Outside("stride")
    return MosaicVector(vector.shape, tall(analysis.plain(32))) if op.results else None


@RULES.register(DMA)
def _copy(analysis: SubsetAnalysis, op: Op) -> None:
    analysis.dma_buffers.check_dma(op)
    ends = dma_ends(op)
    semaphore = op.operand("target_semaphore")
    if semaphore and "dma_semaphore" not in semaphore.element:
        if not analysis.subset.dmas_signal_any_semaphore:
            raise Outside("op", "with a regular semaphore")
        if any(_strided_axes(end) > _MOST_STRIDED_AXES for end in ends):
            raise Outside("dma-semaphore")
    if any(_cuts_narrow_rows(end) for end in ends) and all(end.type.space != "smem" for end in ends):
        raise Outside("dma-width", f"{ends[0].type.shape[-1]} wide")


def _strided_axes(memref: Value) -> int:
    """Counts the axes along which a view skips over part of its buffer."""
    whole = buffer_of(memref).type.shape
    if len(sizes := extents(memref)) != len(whole):
        return 0
    return sum(size > 1 and sizes[axis + 1] != whole[axis + 1] for axis, size in enumerate(sizes[:-1]))


def _cuts_narrow_rows(memref: Value) -> bool:
    """Returns whether the memref is a block of rows from an array in HBM whose rows are not whole lanes.

    tpu-inference's rope and streamindex_topk kernels show that one row is accepted, and a run-time number of them.
    """
    whole, sizes = buffer_of(memref).type.shape, extents(memref)
    is_cut = len(sizes) == len(whole) > 1 and 1 < sizes[-2] < whole[-2]
    return memref.type.in_hbm and is_cut and whole[-1] % LANES != 0
