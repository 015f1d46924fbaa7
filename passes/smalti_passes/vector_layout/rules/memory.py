"""Loads and stores. Each finds the rows of words that it touches, and leaves the rest to the mover."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from smalti.framework import MissingPass
from smalti.layout import VectorLayout
from smalti.mosaic.graph import Op
from smalti_passes.vector_layout.accesses import Access, rest_of
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import Buffer, Placed, Tensor, View, natural_layouts
from smalti_passes.vector_layout.mover.moves import Move
from smalti_passes.vector_layout.mover.shifts import as_type, native_layout, shift, widened
from smalti_passes.vector_layout.mover.stores import moved_by_storing, plan_stores, store
from smalti_passes.vector_layout.refs import taken
from smalti_passes.vector_layout.rule import (
    LAYOUT_RULES,
    Layouts,
    Option,
    Rule,
    Setting,
    vectors,
    with_bitwidth,
)
from smalti_passes.vector_layout.vregs import Vregs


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
                view = shift(vregs, view, slide.axis, rest_of(vregs, slide), slide.rest, reach)
                view = taken(view, slide.axis, 0, *access.spans[slide.axis])
        lowering.define_view(op.result, view.reshape(op.result.shape))


@LAYOUT_RULES.register("vector.store", "vector.maskedstore", "tpu.vector_store", "tpu.strided_store")
class Store(Rule):
    """At any offsets, fixed or not, with any strides or mask, through any view of a ref."""

    passes_wishes = True

    def options(self, op: Op, setting: Setting, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        access = Access.of(op, setting)
        if op.has("add") and op.text("add") == "true":
            raise MissingPass(op.ir, "canonicalize-mosaic")
        target = None if access.loose else access.window.reshape(access.shape).move
        widths = tuple(value.bits for value in vectors(op.operands))
        return _store_options(target, access.ref.buffer, setting.native(access.vector), tuple(offered), widths)

    def accepts(self, op: Op, setting: Setting, chosen: Option) -> bool:
        return not op.has("add") or op.text("add") != "true"

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, access, stored = lowering.vregs, Access.of(op, lowering), op.operands.index(op.stored)
        layout, mask = op.stored.layout.concrete, None
        if op.mask is not None:
            bits = lowering.operand(op, op.operands.index(op.mask))
            words = as_type(vregs, bits if bits.layout.bitwidth == 32 else widened(vregs, bits.view), "i32")
            mask = words.view
        if access.loose:
            value = _extended(lowering.operand(op, stored).view, access.shape).reshape(access.sizes)
            with lowering.moving(op, access.vreg_count(lowering), slow=True):
                return _store_loosely(vregs, access, value, mask and mask.reshape(access.sizes))
        found, view = None, lowering.views[access.vector]
        if mask is None and view.move.name in ("reshape", "transpose"):
            target = Access.of(op, lowering, exact=True).part(vregs, ()).reshape(view.shape)
            found = moved_by_storing(view, target, layout, vregs.chip)
        target = access.part(vregs, ()).reshape(access.shape)
        value, target, layout = found or (_extended(lowering.operand(op, stored).view, access.shape), target, layout)
        with lowering.moving(op, access.vreg_count(lowering)):
            store(vregs, value, mask, target, layout)


@functools.lru_cache(1 << 10)
def _store_options(
    target: Move | None,
    buffer: Buffer,
    native: VectorLayout,
    offered: tuple[VectorLayout, ...],
    widths: tuple[int, ...],
) -> tuple[Option, ...]:
    """There is no `target` if a run-time offset may lie within a granule. `widths` are the operands'."""
    prices = {}
    for layout in (*natural_layouts(target, (buffer,), native), *offered) if target else ():
        if layout.bitwidth == native.bitwidth and (plan := plan_stores(target, buffer, layout.concrete)):
            prices[layout.concrete] = plan.price
    prices = prices or {native: 0.0}
    options = []
    for layout, price in prices.items():
        operands = tuple(layout if bits == layout.bitwidth else with_bitwidth(layout, bits) for bits in widths)
        options.append(Option(operands, (), price))
    return tuple(options)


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
        places[slide.rest : slide.rest + access.reach(axis) : step or 1] = range(size)
        amount = vregs.arith("subi", slide.rest, rest_of(vregs, slide))
        value = shift(vregs, value.take(axis, places), axis, amount, slide.rest, length)
        parts = [
            part.broadcast([*mask.shape[:axis], n, *mask.shape[axis + 1 :]]) for part, n in ((mask, size), (zero, 1))
        ]
        padded = View.concatenate(parts, axis).take(axis, [size if place < 0 else place for place in places])
        mask = shift(vregs, padded, axis, amount, slide.rest, length)
    mask = mask.broadcast(value.shape)
    # A last piece that is kept in bounds may lie over the first one, whose store has to come after.
    order = -1 if any(slide.overruns for slide in access.loose) else 1
    for chosen in itertools.product(*(list(enumerate(own))[::order] for own in pieces)):
        views = [value, mask]
        for slide, own, (number, piece) in zip(access.loose, pieces, chosen, strict=True):
            start = own[0].length * number
            views = [view.take(slide.axis, range(start, start + piece.length)) for view in views]
        target = access.part(vregs, [piece for _, piece in chosen])
        store(vregs, views[0], views[1], target, native_layout(vregs, access.vector.bits, rank))
