"""Where a load or a store lies in its buffer, which it sees as rows of words, one vreg wide."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from smalti.framework import PassError
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import exposes_padding
from smalti_passes.vector_layout import refs
from smalti_passes.vector_layout.mover import Memory, View
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.refs import Slide
from smalti_passes.vector_layout.rule import (
    Setting,
    vreg_count,
)
from smalti_passes.vector_layout.vregs import Vregs


class Piece(NamedTuple):
    """A stretch of an axis that starts at a whole granule."""

    start: Node
    length: int


@dataclasses.dataclass
class Access:
    """`window` has an axis for each of the buffer's, and `spans` the size and the step of the access along each.

    `shape` is the vector's, with any padding that is stored too.
    """

    op: Op
    shape: tuple[int, ...]
    ref: refs.Ref
    window: View
    slides: list[Slide]
    spans: list[tuple[int, int]]

    @classmethod
    def of(cls, op: Op, setting: Setting, exact: bool = False) -> "Access":
        """Unless it is to be `exact`, an unmasked store takes in padding where that is cheaper."""
        known = setting.function.accesses
        if (op, exact) not in known:
            vector = op.result if op.results else op.stored
            ref, kind = refs.trace(op.ref, setting.chip, setting.function.refs), op.ref.type
            if "vmem" not in (kind.space or ""):
                raise PassError(op.ir, f"vectors are loaded and stored only in VMEM, unlike {kind}; copy with a DMA")
            rank, strides = len(ref.axes), op.integers("strides") if op.has("strides") else []
            if vector.element == "i1" or len(vector.shape) > rank or len(strides) not in (0, rank):
                raise PassError(op.ir, f"a {vector.ir.type} cannot be a part of a {kind}")
            sizes, steps = (1,) * (rank - len(vector.shape)) + vector.shape, strides or (1,) * rank
            ref = refs.moved(ref, op.indices)
            if not op.results and not exact and op.mask is None and not exposes_padding(ref.root):
                sizes = _with_padding(ref, sizes, steps, len(vector.shape), setting.chip.lanes)
            window, slides = refs.window(ref, sizes, steps, op, setting.chip)
            shape = tuple(sizes[rank - len(vector.shape) :])
            known[op, exact] = cls(op, shape, ref, window, slides, refs.spans(ref, sizes, steps))
        return known[op, exact]  # type: ignore[no-any-return]

    @property
    def vector(self) -> Value:
        return self.op.result if self.op.results else self.op.stored

    @property
    def loose(self) -> list[Slide]:
        """The run-time offsets that may lie within a granule."""
        return [slide for slide in self.slides if slide.rest]

    @property
    def sizes(self) -> list[int]:
        return [size for size, _ in self.spans]

    def vreg_count(self, setting: Setting) -> int:
        return vreg_count(self.vector.shape, setting.native(self.vector))

    def reach(self, axis: int) -> int:
        size, step = self.spans[axis]
        return (size - 1) * step + 1

    def memory(self, vregs: Vregs, starts: Sequence[Node] = ()) -> Memory:
        """The buffer from the run-time offsets on. `starts` stand for those that are loose."""
        root, remaining, base = self.ref.root, iter(starts), None
        assert root.type.tiling is not None
        tile = (1,) * (len(root.type.shape) - len(root.type.tiling.tile)) + root.type.tiling.tile
        corner, sizes = [vregs.scalar(0)] * len(tile), list(root.type.shape)
        for slide in (*self.ref.slides, *self.slides):
            start = next(remaining) if slide.rest else _offset(vregs, slide, slide.offset.residue % slide.granule)
            if self.ref.view.move.name == "source" and slide.granule % (step := tile[slide.axis]) == 0:
                corner[slide.axis] = vregs.arith("muli", _steps(vregs, slide, start, step), step)
                reach = self.reach(slide.axis) + (0 if slide.rest else slide.offset.residue % slide.granule)
                sizes[slide.axis] = min(reach + -reach % slide.granule, sizes[slide.axis])
            else:
                base = vregs.arith("addi", base or 0, _rows(vregs, slide, start))
        ref = vregs.given(root)
        if any(start.name != "number" for start in corner):
            type_ = f"memref<{'x'.join(map(str, sizes))}x{root.type.text.split('x', len(sizes))[-1]}"
            segments = (("operandSegmentSizes", f"array<i32: 1, {len(sizes)}, 0>"),)
            ref = vregs.pure("tpu.memref_slice", type_, (ref, *corner), segments)
        return Memory(self.ref.buffer, self.vector.element, root.type, ref, base, self.op)

    def pieces(self, vregs: Vregs, slide: Slide) -> list[Piece]:
        """The granules that the access may touch. The last one, which it may not need, is kept in bounds."""
        granule, reach = slide.granule, self.reach(slide.axis)
        start = vregs.arith("andi", _offset(vregs, slide), -granule)
        length = -(-reach // granule) * granule
        length = length if slide.overruns else min(length, self.window.shape[slide.axis])
        if reach + slide.rest <= length:
            return [Piece(start, length)]
        after = vregs.arith("minsi", vregs.arith("addi", start, length), slide.last)
        return [Piece(start, length), Piece(after, reach + slide.rest - length)]

    def part(self, vregs: Vregs, pieces: Sequence[Piece]) -> View:
        view = self.window._replace(sources=(self.memory(vregs, [piece.start for piece in pieces]),))
        for slide, piece in zip(self.loose, pieces, strict=True):
            view = refs.taken(view, slide.axis, 0, piece.length)
        return view

    def joined(self, vregs: Vregs, chosen: tuple[Piece, ...] = ()) -> View:
        """All the pieces of the loose axes that are not `chosen` yet, side by side."""
        if len(chosen) == len(self.loose):
            return self.part(vregs, chosen)
        slide = self.loose[len(chosen)]
        parts = [self.joined(vregs, (*chosen, piece)) for piece in self.pieces(vregs, slide)]
        return View.concatenate(parts, slide.axis)


def _offset(vregs: Vregs, slide: Slide, less: int = 0) -> Node:
    total = vregs.scalar(slide.offset.static - less)
    for value in slide.offset.values:
        while value.producer and value.producer.name == "arith.index_cast" and value.element == "index":
            value = value.producer.operands[0]
        node = vregs.given(value)
        node = node if node.type == "i32" else vregs.op("arith.index_cast", node, type_="i32")
        total = vregs.arith("addi", total, node)
    return total


def _steps(vregs: Vregs, slide: Slide, offset: Node, size: int) -> Node:
    return vregs.arith("shrsi" if slide.overruns else "shrui", offset, size.bit_length() - 1)


def _rows(vregs: Vregs, slide: Slide, start: Node) -> Node:
    whole = vregs.arith("muli", _steps(vregs, slide, start, slide.period), slide.per_period)
    if slide.period == slide.granule:
        return whole
    within = _steps(vregs, slide, vregs.arith("andi", start, slide.period - 1), slide.granule)
    return vregs.arith("addi", whole, vregs.arith("muli", within, slide.per_granule))


def rest_of(vregs: Vregs, slide: Slide) -> Node:
    """The part of a run-time offset that lies within a granule."""
    return vregs.arith("andi", _offset(vregs, slide), slide.granule - 1)


def _with_padding(ref: refs.Ref, sizes: Sequence[int], steps: Sequence[int], rank: int, lanes: int) -> list[int]:
    """Extends a store that ends where its buffer does to the end of the word and of the lanes, so it needs no mask.

    At rank 1 a word holds elements that are far apart, so the padding shares words with all of the last row of words.
    """
    shape, packing, sizes = ref.root.type.shape, 32 // ref.buffer.bitwidth, list(sizes)
    units = {0: lanes * packing} if len(shape) == 1 else {len(shape) - 2: packing, len(shape) - 1: lanes}
    for at in range(len(sizes) - rank, len(sizes)) if ref.view.move.name == "source" else ():
        axis, offset = ref.axes[at], ref.offsets[ref.axes[at]]
        unit = units.get(axis, 1)
        shares_words = len(shape) == 1 and packing > 1 and sizes[at] < shape[axis] % unit
        if not offset.values and steps[at] == 1 and offset.static + sizes[at] == shape[axis] and not shares_words:
            sizes[at] += -shape[axis] % unit
    return sizes
