"""Finds what Google's compiler rejects in a SparseCore's function, or may. `LIMITS` has the evidence for each."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.mosaic import Graph, Trait, ops_with, ops_with_any
from smalti.mosaic.analysis import Interval, Ranges
from smalti.mosaic.cores import SHARED, CoreKind, SparseOptions, core_kind
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.kernel import Kernel
from smalti.mosaic.refs import dma_ends, views_of
from smalti.mosaic.types import DYNAMIC, Type
from smalti.targets import Target
from smalti.targets.sparse_cores import SparseCore
from smalti_passes.cost_annotate.kernel.counts import dead_ops
from smalti_passes.cost_annotate.kernel.vmem import parts
from smalti_passes.cost_annotate.sparse_core.memory import subcore_buffers

_DMAS, _INDEXED, _BARRIERS = ops_with(Trait.DMA_START), ops_with(Trait.INDEXED), ops_with(Trait.BARRIER)
_NEEDS_NO_LAYOUTS = {"tpu.scan", *ops_with(Trait.SORT)}
_MOVEMENTS = ops_with(Trait.MOVEMENT)
_BY_LANE = _INDEXED & ops_with_any(Trait.LOAD, Trait.STORE)


class Rejection(NamedTuple):
    """An op or a function that meets one of `LIMITS`."""

    location: ir.Location
    limit: str
    detail: str = ""
    op: str = ""


def rejections_of(graph: Graph, chip: Target, options: SparseOptions) -> Iterator[Rejection]:
    """Yields the findings on one function that runs on a SparseCore."""
    kernel, cores, location = Kernel(graph.function), chip.sparse_core, graph.function.location
    if cores is None:
        yield Rejection(location, "sc-mesh", f"a {chip.name} has none that Pallas can use")
        return
    for kind, most in ("core", cores.cores), ("subcore", cores.subcores):
        for size, semantics in zip(kernel.grid, kernel.semantics, strict=True):
            if semantics == f"{kind}_parallel" and size and size > most:
                yield Rejection(location, "sc-mesh", f"{size} {kind}s, where a {chip.name} has {most}")
    yield from _memory(kernel, graph, chip, cores, options)
    dead, is_scalar = dead_ops(graph.ops), core_kind(graph.function) is CoreKind.SCALAR
    for op in graph.ops:
        if op not in dead and not op.regions:
            limits = _of_dma(op, graph, chip, cores, options) if op.name in _DMAS else _of_vectors(op, cores, options)
            if is_scalar and (op.has_vectors or op.name in _BARRIERS):
                limits = iter([("sc-scalar", "")])
            yield from (Rejection(op.ir.location, limit, detail, op.name) for limit, detail in limits)


def _memory(
    kernel: Kernel, graph: Graph, chip: Target, cores: SparseCore, options: SparseOptions
) -> Iterator[Rejection]:
    """Yields a finding if the buffers exceed a subcore's VMEM, as they are or with the padding of their tiles."""
    for limit, is_tiled in ("sc-vmem", False), ("sc-padding", options.tc_tiling is not False):
        buffers = subcore_buffers(kernel, graph, chip, is_tiled)
        if (size := sum(buffer.bytes for buffer in buffers)) > cores.vmem_bytes:
            detail = f"{size:,} bytes of {cores.vmem_bytes:,}; {parts(buffers)}"
            yield Rejection(kernel.function.location, limit, detail)
            return


def _of_vectors(op: Op, cores: SparseCore, options: SparseOptions) -> Iterator[tuple[str, str]]:
    has_index_vectors = op.name in _BY_LANE and any(index.type.is_vector for index in op.indices)
    if options.layout_passes and (op.name in _NEEDS_NO_LAYOUTS or has_index_vectors):
        yield "sc-layout", ""
    for type in (result.type for result in op.results if result.type.is_vector):
        if type.bits > 32:
            yield "sc-type", type.element
        elif options.layout_passes is False and not _is_vreg(type, cores.lanes) and not _is_one_element(op):
            yield "sc-shape", f"{list(type.shape)} of {type.element}, with {cores.lanes} lanes"


def _is_one_element(op: Op) -> bool:
    """Returns whether an op is the slice with which Pallas starts to take a scalar from a vector."""
    return op.name in _MOVEMENTS and math.prod(op.result.shape) == 1


def _is_vreg(type: Type, lanes: int) -> bool:
    """Returns whether a vector fills one register exactly. A mask can be that of elements of any width."""
    packings = (1, 2, 4) if type.bits == 1 else (32 // type.bits,)
    shapes = [shape for count in packings for shape in ((count * lanes,), (count, lanes), (lanes, count))]
    return type.shape in shapes


def _of_dma(op: Op, graph: Graph, chip: Target, cores: SparseCore, options: SparseOptions) -> Iterator[tuple[str, str]]:
    ends, granule = dma_ends(op), cores.dma_granule_bytes
    if op.name not in _INDEXED:
        for end in ends:
            if end.type.in_hbm and (offset := _misaligned(end, Ranges.of(graph), granule)):
                yield "sc-granule", f"it can start {offset} bytes into a row, and the granule is {granule}"
        return
    far = next(end.type for end in ends if end.type.in_hbm or end.type.space == SHARED)
    row = far.shape[1:]
    if far.bits != 32 and options.tc_tiling:
        yield "sc-indirect-type", far.element
    elif row and DYNAMIC not in row:
        if options.tc_tiling and row[-1] % chip.lanes:
            yield "sc-row", f"{row[-1]} elements"
        elif (size := math.prod(row) * far.bits // 8) % granule:
            yield "sc-granule", f"its rows have {size} bytes, and the granule is {granule}"


def _misaligned(memref: Value, ranges: Ranges, granule: int) -> int:
    """Returns a number of bytes that divides a slice's offset along its last axis but is no whole granule, or else 0.

    An offset that comes from data is taken on trust.
    """
    offset = Interval.of(0)
    for view in views_of(memref):
        if view.name == "tpu.memref_slice" and view.indices:
            offset += ranges[view.indices[-1]]
        elif view.result.type.bits != view.ref.type.bits or view.result.type.shape[-1:] != view.ref.type.shape[-1:]:
            break
    step = offset.multiple * memref.type.bits // 8
    return step if step % granule and offset.least >= 0 and offset.most < Interval().most // 2 else 0
