"""Loads and stores. Each sees its buffer as rows of words, one vreg wide, and leaves the rest to the mover."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from smalti.compat.op_forms import reinterpret_cast_segments
from smalti.framework import MissingPass, PassError
from smalti.layout import VectorLayout
from smalti_passes.vector_layout import refs
from smalti_passes.vector_layout.graph import Op, Value
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import Memory, Placed, Tensor, View, natural_layouts
from smalti_passes.vector_layout.mover.shifts import as_type, native_layout, shift, widened
from smalti_passes.vector_layout.mover.stores import moved_by_storing, plan_stores, store
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.refs import Slide
from smalti_passes.vector_layout.rule import (
    LAYOUT_RULES,
    Layouts,
    Option,
    Rule,
    Setting,
    vectors,
    vreg_count,
    with_bitwidth,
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
        """Unless it is to be `exact`, a store takes in padding where that is cheaper."""
        known = setting.graph.accesses
        if (op, exact) not in known:
            vector, (memref, *rest) = (op.result, op.operands) if op.results else (op.operands[0], op.operands[1:])
            ref, kind = refs.trace(memref, setting.chip, setting.graph.refs), memref.element
            if "vmem" not in refs.memory_space(memref.element):
                raise PassError(op.ir, f"vectors are loaded and stored only in VMEM, unlike {kind}; copy with a DMA")
            rank, strides = len(ref.axes), op.integers("strides") if op.has("strides") else []
            if vector.element == "i1" or len(vector.shape) > rank or len(strides) not in (0, rank):
                raise PassError(op.ir, f"a {vector.ir.type} cannot be a part of a {kind}")
            sizes, steps = (1,) * (rank - len(vector.shape)) + vector.shape, strides or (1,) * rank
            ref = refs.moved(ref, rest[:rank])
            if not op.results and not exact:
                sizes = _with_padding(ref, sizes, steps, len(vector.shape), setting.chip.lanes)
            window, slides = refs.window(ref, sizes, steps, op, setting.chip)
            shape = tuple(sizes[rank - len(vector.shape) :])
            known[op, exact] = cls(op, shape, ref, window, slides, refs.spans(ref, sizes, steps))
        return known[op, exact]  # type: ignore[no-any-return]

    @property
    def vector(self) -> Value:
        return self.op.result if self.op.results else self.op.operands[0]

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
        word = "f32" if self.vector.element == "f32" else "i32"
        lanes, space = vregs.chip.lanes, refs.memory_space(self.ref.root.element)
        type_ = f"memref<{self.ref.rows}x{lanes}x{word}, #tpu.tiled<(1,{lanes}),[1,1]>, {space}>"
        segments = (("operandSegmentSizes", reinterpret_cast_segments()),)
        root, cast = self.ref.root, "tpu.reinterpret_cast"
        if root.producer and root.producer.name == cast and len(root.producer.operands) == 1:
            root = root.producer.operands[0]
        flat = vregs.pure(cast, type_, (vregs.given(root),), segments)
        base, remaining = None, iter(starts)
        for slide in (*self.ref.slides, *self.slides):
            start = next(remaining) if slide.rest else _offset(vregs, slide, slide.offset.residue % slide.granule)
            base = vregs.arith("addi", base or 0, _rows(vregs, slide, start))
        base = base and vregs.op("arith.index_cast", base, type_="index")
        return Memory(self.ref.buffer, self.vector.element, flat, base, self.op)

    def pieces(self, vregs: Vregs, slide: Slide) -> list[Piece]:
        """The granules that the access may touch. The last one, which it may not need, is kept in bounds."""
        granule, reach = slide.granule, self.reach(slide.axis)
        start = vregs.arith("andi", _offset(vregs, slide), -granule)
        length = min(-(-reach // granule) * granule, self.window.shape[slide.axis])
        if reach + slide.rest <= length:
            return [Piece(start, length)]
        after = vregs.arith("minsi", vregs.arith("addi", start, length), slide.last)
        return [Piece(start, length), Piece(after, reach + slide.rest - length)]

    def part(self, vregs: Vregs, pieces: Sequence[Piece]) -> View:
        view = self.window._replace(sources=(self.memory(vregs, [piece.start for piece in pieces]),))
        for slide, piece in zip(self.loose, pieces, strict=True):
            view = view.take(slide.axis, range(piece.length))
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


def _rows(vregs: Vregs, slide: Slide, start: Node) -> Node:
    def steps(offset: Node, size: int, rows: int) -> Node:
        return vregs.arith("muli", vregs.arith("shrui", offset, size.bit_length() - 1), rows)

    whole = steps(start, slide.period, slide.per_period)
    if slide.period == slide.granule:
        return whole
    within = vregs.arith("andi", start, slide.period - 1)
    return vregs.arith("addi", whole, steps(within, slide.granule, slide.per_granule))


def _rest(vregs: Vregs, slide: Slide) -> Node:
    return vregs.arith("andi", _offset(vregs, slide), slide.granule - 1)


@LAYOUT_RULES.register("vector.load", "tpu.vector_load", "tpu.strided_load")
class Load(Rule):
    """At any offsets, fixed or not, with any strides, through any view of a ref."""

    def as_view(self, op: Op, setting: Setting, operands: Sequence[View]) -> View | None:
        access = Access.of(op, setting)
        if access.loose:
            return None
        return access.window._replace(sources=(Placed(access.ref.buffer),)).reshape(op.result.shape)

    def accepts(self, op: Op, setting: Setting, chosen: Option) -> bool:
        return True

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, access = lowering.vregs, Access.of(op, lowering)
        view = access.joined(vregs)
        with lowering.moving(op, access.vreg_count(lowering), bool(access.loose)):
            for slide in access.loose:
                reach = access.reach(slide.axis)
                view = shift(vregs, view, slide.axis, _rest(vregs, slide), slide.rest, reach)
                view = view.take(slide.axis, range(0, reach, access.spans[slide.axis][1]))
        lowering.define_view(op.result, view.reshape(op.result.shape))


@LAYOUT_RULES.register("vector.store", "tpu.vector_store", "tpu.strided_store")
class Store(Rule):
    """At any offsets, fixed or not, with any strides or mask, through any view of a ref."""

    passes_wishes = True

    def options(self, op: Op, setting: Setting, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        access = Access.of(op, setting)
        if op.has("add") and op.text("add") == "true":
            raise MissingPass(op.ir, "canonicalize-mosaic")
        native, count, buffer = setting.native(access.vector), len(vectors(op.operands)), access.ref.buffer

        def option(layout: VectorLayout, price: float = 0.0) -> Option:
            return Option((layout, with_bitwidth(layout, 32))[:count], (), price)

        if access.loose:
            return [option(native)]
        target = access.window.reshape(access.shape)
        layouts = [*natural_layouts(target.move, (buffer,), native), *offered]
        layouts = [layout.concrete for layout in layouts if layout.bitwidth == native.bitwidth]
        plans = {layout: plan_stores(target.move, buffer, layout) for layout in layouts}
        options = [option(layout, plan.price) for layout, plan in plans.items() if plan]
        return options or [option(native)]

    def accepts(self, op: Op, setting: Setting, chosen: Option) -> bool:
        return not op.has("add") or op.text("add") != "true"

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, access, last = lowering.vregs, Access.of(op, lowering), len(op.operands) - 1
        layout, mask = op.operands[0].layout.concrete, None
        if op.operands[last].shape is not None:
            bits = lowering.operand(op, last)
            words = as_type(vregs, bits if bits.layout.bitwidth == 32 else widened(vregs, bits.view), "i32")
            mask = _extended(words.view, access.shape)
        if access.loose:
            value = _extended(lowering.operand(op, 0).view, access.shape).reshape(access.sizes)
            with lowering.moving(op, access.vreg_count(lowering), slow=True):
                return _store_loosely(vregs, access, value, mask and mask.reshape(access.sizes))
        found, view = None, lowering.views[access.vector]
        if mask is None and view.move.name in ("reshape", "transpose"):
            target = Access.of(op, lowering, exact=True).part(vregs, ()).reshape(view.shape)
            found = moved_by_storing(view, target, layout, vregs.chip)
        target = access.part(vregs, ()).reshape(access.shape)
        value, target, layout = found or (_extended(lowering.operand(op, 0).view, access.shape), target, layout)
        with lowering.moving(op, access.vreg_count(lowering)):
            store(vregs, value, mask, target, layout)


def _with_padding(ref: refs.Ref, sizes: Sequence[int], steps: Sequence[int], rank: int, lanes: int) -> list[int]:
    """A store that ends where its buffer does goes on to the end of the word and of the lanes, and needs no mask."""
    shape, packing, sizes = ref.root.ir.type.shape, 32 // ref.buffer.bitwidth, list(sizes)
    units = {0: lanes * packing} if len(shape) == 1 else {len(shape) - 2: packing, len(shape) - 1: lanes}
    for at in range(len(sizes) - rank, len(sizes)) if ref.view.move.name == "source" else ():
        axis, offset = ref.axes[at], ref.offsets[ref.axes[at]]
        if not offset.values and steps[at] == 1 and offset.static + sizes[at] == shape[axis]:
            sizes[at] += -shape[axis] % units.get(axis, 1)
    return sizes


def _extended(view: View, shape: Sequence[int]) -> View:
    for axis, (old, new) in enumerate(zip(view.shape, shape, strict=True)):
        view = view.take(axis, [*range(old), *[-1] * (new - old)]) if new > old else view
    return view


def _store_loosely(vregs: Vregs, access: Access, value: View, mask: View | None) -> None:
    """Shifts the value, and a mask of where it is, to where they lie within whole granules."""
    rank = len(value.shape)
    everywhere = native_layout(vregs, 32, rank)._replace(offsets=(None, None))
    zero, one = (Tensor((1,) * rank, "i32", everywhere, [vregs.word(bit)]).view for bit in (0, 1))
    mask, pieces = mask or one, [access.pieces(vregs, slide) for slide in access.loose]
    for slide, own in zip(access.loose, pieces, strict=True):
        (size, step), axis, length = access.spans[slide.axis], slide.axis, sum(piece.length for piece in own)
        places = [-1] * (slide.rest + length)
        places[slide.rest : slide.rest + access.reach(axis) : step] = range(size)
        amount = vregs.arith("subi", slide.rest, _rest(vregs, slide))
        value = shift(vregs, value.take(axis, places), axis, amount, slide.rest, length)
        parts = [
            part.broadcast([*mask.shape[:axis], n, *mask.shape[axis + 1 :]]) for part, n in ((mask, size), (zero, 1))
        ]
        padded = View.concatenate(parts, axis).take(axis, [size if place < 0 else place for place in places])
        mask = shift(vregs, padded, axis, amount, slide.rest, length)
    mask = mask.broadcast(value.shape)
    for chosen in itertools.product(*(enumerate(own) for own in pieces)):
        views = [value, mask]
        for slide, own, (number, piece) in zip(access.loose, pieces, chosen, strict=True):
            start = own[0].length * number
            views = [view.take(slide.axis, range(start, start + piece.length)) for view in views]
        target = access.part(vregs, [piece for _, piece in chosen])
        store(vregs, views[0], views[1], target, native_layout(vregs, access.vector.bits, rank))
