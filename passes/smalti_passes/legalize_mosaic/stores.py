"""Builds masked stores of packed types, although masks in the subset can only enable 32-bit elements.

They do not write back memory that their mask leaves alone, since a DMA could be using it. The exception is the rest of
a word that is partly written: every chip rewrites that, and a DMA moves whole words.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Builder, PassError, source_line
from smalti.framework.values import element_of, like, shape_of, width_of
from smalti.mosaic.graph import Op
from smalti.mosaic.refs import copied_refs, slice_sizes, views_of
from smalti_passes.canonicalize_mosaic.legalizing import Legalizer
from smalti_passes.legalize_mosaic.forms import as_matrix, from_words, packed, resized
from smalti_passes.portable.buffers import is_multiple
from smalti_passes.portable.placing import LANES

_MOST_BRANCHES = 1024


class MemoryPosition(NamedTuple):
    """A memref, and the indices at which an access to it starts: numbers, or i32 values."""

    memref: ir.Value
    starts: Sequence[int | ir.Value]

    def load(self, b: Builder, sizes: Sequence[int]) -> ir.Value:
        kind = ir.VectorType.get(list(sizes), element_of(self.memref))
        return b.op("vector.load", kind, self.memref, *self._indices(b))

    def store(self, b: Builder, value: ir.Value, mask: ir.Value | None = None) -> None:
        masks = [] if mask is None else [mask]
        segments = f"array<i32: 1, 1, {len(self.starts)}, {len(masks)}>"
        attributes = {"strides": "array<i32>", "operandSegmentSizes": segments}
        b.create("tpu.vector_store", [], [value, self.memref, *self._indices(b), *masks], attributes)

    def store_strided(self, b: Builder, value: ir.Value, strides: Sequence[int]) -> None:
        if all(stride == 1 for stride in strides):
            return self.store(b, value)
        attributes = {"strides": ir.DenseI32ArrayAttr.get(list(strides))}
        b.create("tpu.strided_store", [], [value, self.memref, *self._indices(b)], attributes)

    def in_words(self, b: Builder, multiple: int) -> "MemoryPosition":
        """Returns the same place in an i32 view of the memref. A run-time row is a `multiple` of this many rows."""
        kind, packing = self.memref.type, 32 // width_of(self.memref)
        shape = resized(kind.shape, -2, kind.shape[-2] // packing)
        words = ir.MemRefType.get(shape, ir.IntegerType.get_signless(32), memory_space=kind.memory_space)
        *major, row, column = self.starts
        if isinstance(row, int):
            row //= packing
        else:
            row = aligned(b, b("shrsi", row, packing.bit_length() - 1), multiple // packing)
        return MemoryPosition(b.op("tpu.memref_bitcast", words, self.memref), [*major, row, column])

    def at_fixed_indices(self, b: Builder, reach: Sequence[int]) -> tuple[ir.Value, list[int]]:
        """Returns a memref in which the access starts at numbers, and those. A slice takes the run-time starts."""
        corner, sizes, starts = [], [], []
        for start, size, extent in zip(self.starts, reach, shape_of(self.memref), strict=True):
            corner.append(word(b, 0) if isinstance(start, int) else start)
            sizes.append(extent if isinstance(start, int) else min(size, extent))
            starts.append(start if isinstance(start, int) else 0)
        if all(isinstance(start, int) for start in self.starts):
            return self.memref, starts
        kind = ir.MemRefType.get(sizes, element_of(self.memref), memory_space=self.memref.type.memory_space)
        segments = f"array<i32: 1, {len(sizes)}, 0>"
        return b.op("tpu.memref_slice", kind, self.memref, *corner, operandSegmentSizes=segments), starts

    def _indices(self, b: Builder) -> list[ir.Value]:
        index = ir.IndexType.get()
        return [
            b.constant(index, start) if isinstance(start, int) else b.op("arith.index_cast", index, start)
            for start in self.starts
        ]


def word(b: Builder, number: int) -> ir.Value:
    """Returns an i32 constant."""
    return b.constant(ir.IntegerType.get_signless(32), number)


def aligned(b: Builder, index: ir.Value, multiple: int) -> ir.Value:
    """Tells Google's passes that the index is a multiple of this."""
    return b.op("tpu.assume_multiple", index.type, index, multiple=f"{multiple} : i32") if multiple > 1 else index


def store_in_words(b: Builder, place: MemoryPosition, words: ir.Value, mask: ir.Value, bits: int) -> None:
    """Stores the elements that the mask enables to an i32 view of their memref, and touches only their words.

    `words` has one element of that many `bits` in each word.
    """
    new, enabled = (packed(b, b.narrowed(one, f"i{bits}")) for one in (words, as_bits(b, mask)))
    kept = b("andi", place.load(b, shape_of(new)), b("xori", enabled, -1))
    place.store(b, b("ori", b("andi", new, enabled), kept), b.compare("ne", enabled, 0))


def as_bits(b: Builder, mask: ir.Value) -> ir.Value:
    """Returns words that are all ones where the mask holds, and otherwise zero."""
    return b.select(mask, b.constant(like(mask, "i32"), -1), 0)


def store_by_sublanes(
    b: Legalizer, op: Op, place: MemoryPosition, words: ir.Value, mask: ir.Value, dmas: Sequence[Op]
) -> None:
    """Stores each sublane of `words` in a branch of its own, which is taken if the mask enables any element there.

    This is for a memref that has no i32 view, so `words` must hold the old elements where the mask is false. A sublane
    is one row of 128 words. The `dmas` in flight move whole sublanes, so any that overlaps a stored one would also have
    raced with the original store.
    """
    rank, packing = len(place.starts), 32 // width_of(place.memref)
    units = [LANES * packing] if rank == 1 else [*[1] * (rank - 2), packing, LANES]
    sizes = shape_of(words)[-rank:]
    memref, starts = place.at_fixed_indices(b, sizes)
    pieces = list(itertools.product(*map(_cut, starts, sizes, units)))
    splitting = [dma for dma in dmas if not _moves_sublanes(dma, units[-1])]
    if splitting or len(pieces) > _MOST_BRANCHES:
        raise PassError(op.ir, _rejection((splitting or dmas)[0], rank))
    flags = b.widened(mask, unsigned=True)
    for piece in pieces:
        part, enabled = words, flags
        for axis, (first, end) in enumerate(piece, -rank):
            part, enabled = b.slice(part, axis, first, end), b.slice(enabled, axis, first, end)
        indices = [start + first for start, (first, _) in zip(starts, piece, strict=True)]
        inner = _branch(b, _any(b, enabled))
        value = from_words(inner, inner.reshape(part, shape_of(part)[-rank:]), element_of(memref))
        MemoryPosition(memref, indices).store(inner, value)


def _cut(start: int, size: int, unit: int) -> list[tuple[int, int]]:
    """Cuts `range(size)` wherever `start` plus the index is a multiple of the unit."""
    return [(max(at, 0), min(at + unit, size)) for at in range(-(start % unit), size, unit)]


def _moves_sublanes(dma: Op, width: int) -> bool:
    """Returns whether a DMA moves whole sublanes. It must, unless an end is in SMEM or its width is dynamic."""
    refs = copied_refs(dma)
    slices = [view for ref in refs for view in views_of(ref) if view.name == "tpu.memref_slice"]
    widths = [slice_sizes(view)[-1] for view in slices]
    is_whole = all(isinstance(size, int) or is_multiple(size, width) for size in widths)
    return is_whole and all(ref.type.space != "smem" for ref in refs)


def _rejection(dma: Op, rank: int) -> str:
    """Returns the error message for a store that cannot be made safe."""
    line = source_line(dma.ir.location)
    where = f" at line {line[1]}" if line else ""
    shape = "two dimensions" if rank == 1 else "a shape of whole tiles"
    return (
        f"this store of a packed type would rewrite memory around it, which the DMA{where} may be using; "
        f"wait for the DMA first, store 32-bit elements, or give the buffer {shape}"
    )


def _any(b: Builder, flags: ir.Value) -> ir.Value:
    """Returns an i1 that says whether any of these words, each 0 or 1, is set."""
    stack = b.reshape(flags, [1, *shape_of(as_matrix(b, flags))[-2:]])
    start = b.constant(like(flags, "i32", [1]), 0)
    return b.compare("ne", b.scalar(b.reduce("add", stack, start, [1, 2])), 0)


def _branch(b: Legalizer, condition: ir.Value) -> Legalizer:
    """Returns a builder inside a new `scf.if`."""
    location = b.before.location
    branch = ir.Operation.create("scf.if", [], [condition], regions=2, loc=location, ip=ir.InsertionPoint(b.before))
    end = ir.Operation.create("scf.yield", loc=location, ip=ir.InsertionPoint(branch.regions[0].blocks.append()))
    return Legalizer(end.operation, b.chip)
