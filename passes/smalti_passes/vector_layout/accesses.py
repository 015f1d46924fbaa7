"""Describes where each load or store lies in its buffer, which it sees as rows of words, one vreg wide."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from smalti.framework import PassError
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import exposes_padding
from smalti.targets import Target
from smalti_passes.vector_layout import refs
from smalti_passes.vector_layout.mover import Memory, View
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.refs import DynamicOffset
from smalti_passes.vector_layout.vregs import Vregs


class Piece(NamedTuple):
    """A range along an axis that starts at a whole granule."""

    start: Node
    length: int


@dataclasses.dataclass(eq=False, slots=True)
class Access:
    """The place of a load or a store. Ops that touch the same elements share one.

    Attributes:
        shape: The vector's, with any padding that is stored too.
        footprint: The elements that it touches, with an axis for each of the ref's view.
        dynamic: Its run-time offsets.
        spans: Its size and its step along each axis of the footprint.
    """

    shape: tuple[int, ...]
    ref: refs.Ref
    footprint: View
    dynamic: list[DynamicOffset]
    spans: list[tuple[int, int]]

    @property
    def unaligned(self) -> list[DynamicOffset]:
        """The run-time offsets that may lie within a granule."""
        return [offset for offset in self.dynamic if offset.misalignment]

    @property
    def sizes(self) -> list[int]:
        return [size for size, _ in self.spans]

    def reach(self, axis: int) -> int:
        """Returns how many entries lie from its first to its last along an axis, both included."""
        size, step = self.spans[axis]
        return (size - 1) * step + 1

    def memory(self, vregs: Vregs, op: Op, starts: Sequence[Node] = ()) -> Memory:
        """Returns the buffer from the run-time offsets on. `starts` stand for the offsets that are unaligned.

        An offset of whole tiles becomes a `tpu.memref_slice`. Any other is added to each address.
        """
        kind = self.ref.root.type
        zero = vregs.scalar(0)
        if not self.dynamic and not self.ref.earlier:
            return Memory(self.ref.buffer, accessed_vector(op).element, kind, vregs.given(self.ref.root), None, op)
        assert kind.tiling is not None
        tile = (1,) * (len(kind.shape) - len(kind.tiling.tile)) + kind.tiling.tile
        corner = [zero] * len(tile)
        sizes = list(kind.shape)
        remaining = iter(starts)
        base, is_sliced = None, False
        for dynamic in (*self.ref.earlier, *self.dynamic):
            axis, granule = dynamic.axis, dynamic.granule
            residue = 0 if dynamic.misalignment else dynamic.offset.residue % granule
            start = next(remaining) if dynamic.misalignment else _offset(vregs, dynamic, residue)
            if self.ref.view.is_source and granule % tile[axis] == 0:
                corner[axis] = vregs.arith("muli", _divided(vregs, dynamic, start, tile[axis]), tile[axis])
                is_sliced |= corner[axis].name != "number"
                reach = self.reach(axis) + residue
                sizes[axis] = min(reach + -reach % granule, sizes[axis])
            else:
                base = vregs.arith("addi", base or 0, _rows(vregs, dynamic, start))
        ref = vregs.given(self.ref.root)
        if is_sliced:
            type_ = f"memref<{'x'.join(map(str, sizes))}x{kind.text.split('x', len(sizes))[-1]}"
            segments = (("operandSegmentSizes", f"array<i32: 1, {len(sizes)}, 0>"),)
            ref = vregs.pure("tpu.memref_slice", type_, (ref, *corner), segments)
        return Memory(self.ref.buffer, accessed_vector(op).element, kind, ref, base, op)

    def pieces(self, vregs: Vregs, dynamic: DynamicOffset) -> list[Piece]:
        """Returns the granules that an unaligned access may touch. The last, which it may not need, stays in bounds."""
        granule = dynamic.granule
        reach = self.reach(dynamic.axis)
        start = vregs.arith("andi", _offset(vregs, dynamic), -granule)
        length = reach + -reach % granule
        if not dynamic.overruns:
            length = min(length, self.footprint.shape[dynamic.axis])
        if reach + dynamic.misalignment <= length:
            return [Piece(start, length)]
        after = vregs.arith("minsi", vregs.arith("addi", start, length), dynamic.last)
        return [Piece(start, length), Piece(after, reach + dynamic.misalignment - length)]

    def part(self, vregs: Vregs, op: Op, pieces: Sequence[Piece] = ()) -> View:
        """Returns the footprint as a view of memory, cut down to one piece of each unaligned axis."""
        view = View(self.footprint.move, (self.memory(vregs, op, [piece.start for piece in pieces]),))
        for dynamic, piece in zip(self.unaligned, pieces, strict=True):
            view = refs.strided_slice(view, dynamic.axis, 0, piece.length)
        return view

    def joined(self, vregs: Vregs, op: Op, chosen: tuple[Piece, ...] = ()) -> View:
        """Returns all the pieces side by side, along the unaligned axes for which none is `chosen` yet."""
        if len(chosen) == len(self.unaligned):
            return self.part(vregs, op, chosen)
        dynamic = self.unaligned[len(chosen)]
        parts = [self.joined(vregs, op, (*chosen, piece)) for piece in self.pieces(vregs, dynamic)]
        return View.concatenate(parts, dynamic.axis)


class Accesses:
    """Finds the `Access` of each load and store of a function, and keeps it."""

    def __init__(self, chip: Target) -> None:
        self._chip = chip
        self._refs = refs.tracer(chip)
        self._exposes_padding = functools.cache(exposes_padding)
        self._by_op: dict[Op, Access] = {}
        self._by_place: dict[Hashable, Access] = {}

    def __getitem__(self, op: Op) -> Access:
        """Returns the op's access. An unmasked store takes in the buffer's padding where that spares it a mask."""
        if op not in self._by_op:
            self._by_op[op] = self._shared(op, may_pad=not op.results and op.mask is None)
        return self._by_op[op]

    def exact(self, op: Op) -> Access:
        """Returns the op's access without any padding."""
        return self._shared(op, may_pad=False)

    def out_of_bounds(self) -> Iterator[Op]:
        """Yields those of the ops seen so far that are sure to be out of bounds if they run."""
        outside = {access for access in self._by_place.values() if refs.is_out_of_bounds(access.ref, access.spans)}
        return (op for op, access in self._by_op.items() if access in outside and not refs.may_overrun(op))

    def _shared(self, op: Op, may_pad: bool) -> Access:
        ref = self._refs[op.ref]
        strides = op.integers("strides") if op.has("strides") else ()
        checks = op.name, op.mask is None, op.scope.owner is None
        place = id(ref), op.ref.type, accessed_vector(op).type, tuple(op.indices), tuple(strides), may_pad, checks
        if place not in self._by_place:
            self._by_place[place] = self._find(op, ref, strides, may_pad)
        return self._by_place[place]

    def _find(self, op: Op, ref: refs.Ref, strides: Sequence[int], may_pad: bool) -> Access:
        vector, kind = accessed_vector(op), op.ref.type
        if "vmem" not in (kind.space or ""):
            raise PassError(op.ir, f"vectors are loaded and stored only in VMEM, unlike {kind}; copy with a DMA")
        rank = len(ref.axes)
        if vector.element == "i1" or len(vector.shape) > rank or len(strides) not in (0, rank):
            raise PassError(op.ir, f"a {vector.ir.type} cannot be a part of a {kind}")
        leading = rank - len(vector.shape)
        sizes: Sequence[int] = (1,) * leading + vector.shape
        steps = strides or (1,) * rank
        ref = refs.moved(ref, op.indices)
        if may_pad and not self._exposes_padding(ref.root):
            sizes = _with_padding(ref, sizes, steps, len(vector.shape), self._chip.lanes)
        spans = refs.spans(ref, sizes, steps)
        return Access(tuple(sizes[leading:]), ref, *refs.footprint(ref, spans, op, self._chip), spans)


def accessed_vector(op: Op) -> Value:
    """Returns the vector that the op loads or stores."""
    return op.result if op.results else op.stored


def misalignment_of(vregs: Vregs, dynamic: DynamicOffset) -> Node:
    """Computes the part of a run-time offset that lies within a granule."""
    return vregs.arith("andi", _offset(vregs, dynamic), dynamic.granule - 1)


def _offset(vregs: Vregs, dynamic: DynamicOffset, less: int = 0) -> Node:
    """Computes a run-time offset as an i32, with `less` subtracted."""
    total = vregs.scalar(dynamic.offset.static - less)
    for value in dynamic.offset.values:
        while value.element == "index" and (cast := value.made_by("arith.index_cast")):
            value = cast.operands[0]
        node = vregs.given(value)
        node = node if node.type == "i32" else vregs.op("arith.index_cast", node, type_="i32")
        total = vregs.arith("addi", total, node)
    return total


def _divided(vregs: Vregs, dynamic: DynamicOffset, offset: Node, power_of_two: int) -> Node:
    return vregs.arith("shrsi" if dynamic.overruns else "shrui", offset, power_of_two.bit_length() - 1)


def _rows(vregs: Vregs, dynamic: DynamicOffset, start: Node) -> Node:
    """Computes the rows of words that an offset of whole granules adds to an address."""
    whole = vregs.arith("muli", _divided(vregs, dynamic, start, dynamic.period), dynamic.per_period)
    if dynamic.period == dynamic.granule:
        return whole
    within = _divided(vregs, dynamic, vregs.arith("andi", start, dynamic.period - 1), dynamic.granule)
    return vregs.arith("addi", whole, vregs.arith("muli", within, dynamic.per_granule))


def _with_padding(ref: refs.Ref, sizes: Sequence[int], steps: Sequence[int], rank: int, lanes: int) -> list[int]:
    """Extends a store that ends where its buffer does to the end of the word and of the lanes, so it needs no mask.

    At rank 1 a word holds elements that are far apart, so the padding shares words with all of the last row of words.
    """
    sizes = list(sizes)
    if not ref.view.is_source:
        return sizes
    shape = ref.root.type.shape
    packing = 32 // ref.buffer.bitwidth
    units = {0: lanes * packing} if len(shape) == 1 else {len(shape) - 2: packing, len(shape) - 1: lanes}
    for at in range(len(sizes) - rank, len(sizes)):
        axis = ref.axes[at]
        offset = ref.offsets[axis]
        unit = units.get(axis, 1)
        shares_words = len(shape) == 1 and packing > 1 and sizes[at] < shape[axis] % unit
        if not offset.values and steps[at] == 1 and offset.static + sizes[at] == shape[axis] and not shares_words:
            sizes[at] += -shape[axis] % unit
    return sizes
