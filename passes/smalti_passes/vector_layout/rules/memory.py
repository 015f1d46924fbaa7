"""Lowers loads and stores. Each finds the rows of words that it touches, and leaves the rest to the mover."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from smalti.framework import MissingPass
from smalti.layout import VectorLayout
from smalti.mosaic.graph import Op
from smalti_passes.vector_layout.accesses import Access, accessed_vector, misalignment_of
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import BufferLayout, Placed, View, VregArray, natural_layouts
from smalti_passes.vector_layout.mover.moves import Move
from smalti_passes.vector_layout.mover.shifts import as_type, native_layout, shift, widened
from smalti_passes.vector_layout.mover.stores import moved_by_storing, plan_stores, store
from smalti_passes.vector_layout.refs import strided_slice
from smalti_passes.vector_layout.rule import (
    LAYOUT_RULES,
    Layouts,
    Option,
    Rule,
    RuleContext,
    vectors,
    vreg_count,
    with_bitwidth,
)
from smalti_passes.vector_layout.vregs import Vregs


@LAYOUT_RULES.register("vector.load", "tpu.vector_load", "tpu.strided_load")
class Load(Rule):
    """Loads at any offsets, fixed or not, with any strides, through any view of a ref.

    At a run-time offset that may be unaligned, it loads the whole granules around the access, and shifts them.
    """

    def as_view(self, op: Op, context: RuleContext, operands: Sequence[View]) -> View | None:
        access = context.accesses[op]
        if access.unaligned:
            return None
        return View(access.footprint.move, (Placed(access.ref.buffer),)).reshape(op.result.shape)

    def accepts(self, op: Op, context: RuleContext, chosen: Option) -> bool:
        return True

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, access = lowering.vregs, lowering.accesses[op]
        view = access.joined(vregs, op)
        with lowering.moving(op, _vreg_count(op, lowering), bool(access.unaligned)):
            for dynamic in access.unaligned:
                reach = access.reach(dynamic.axis)
                view = shift(vregs, view, dynamic.axis, misalignment_of(vregs, dynamic), dynamic.misalignment, reach)
                view = strided_slice(view, dynamic.axis, 0, *access.spans[dynamic.axis])
        lowering.define_view(op.result, view.reshape(op.result.shape))


@LAYOUT_RULES.register("vector.store", "vector.maskedstore", "tpu.vector_store", "tpu.strided_store")
class Store(Rule):
    """Stores at any offsets, fixed or not, with any strides or mask, through any view of a ref."""

    propagates_preferences = True

    def options(self, op: Op, context: RuleContext, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        access = context.accesses[op]
        if op.has("add") and op.text("add") == "true":
            raise MissingPass(op.ir, "canonicalize-mosaic")
        target = None if access.unaligned else access.footprint.reshape(access.shape).move
        widths = tuple(value.bits for value in vectors(op.operands))
        return _store_options(target, access.ref.buffer, context.native(accessed_vector(op)), tuple(offered), widths)

    def accepts(self, op: Op, context: RuleContext, chosen: Option) -> bool:
        return not op.has("add") or op.text("add") != "true"

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, access = lowering.vregs, lowering.accesses[op]
        stored = op.operands.index(op.stored)
        layout = op.stored.layout.concrete
        mask = None
        if op.mask is not None:
            bits = lowering.operand(op, op.operands.index(op.mask))
            mask = as_type(vregs, bits if bits.layout.bitwidth == 32 else widened(vregs, bits.view), "i32").view
        if access.unaligned:
            value = _extended(lowering.operand(op, stored).view, access.shape).reshape(access.sizes)
            with lowering.moving(op, _vreg_count(op, lowering), slow=True):
                return _store_unaligned(vregs, op, access, value, mask and mask.reshape(access.sizes))
        value = lowering.views[op.stored]
        strided = None
        if mask is None and value.move.name in ("reshape", "transpose"):
            target = lowering.accesses.exact(op).part(vregs, op).reshape(value.shape)
            strided = moved_by_storing(value, target, layout, vregs.chip)
        if strided:
            value, target, layout = strided
        else:
            target = access.part(vregs, op).reshape(access.shape)
            value = _extended(lowering.operand(op, stored).view, access.shape)
        with lowering.moving(op, _vreg_count(op, lowering)):
            store(vregs, value, mask, target, layout)


def _vreg_count(op: Op, context: RuleContext) -> int:
    vector = accessed_vector(op)
    return vreg_count(vector.shape, context.native(vector))


@functools.lru_cache(1 << 10)
def _store_options(
    target: Move | None,
    buffer: BufferLayout,
    native: VectorLayout,
    offered: tuple[VectorLayout, ...],
    widths: tuple[int, ...],
) -> tuple[Option, ...]:
    """Returns the layouts from which a store needs no movement, or else the native one.

    `target` is None if a run-time offset may be unaligned. `widths` are those of the vector operands.
    """
    costs = {}
    for layout in (*natural_layouts(target, (buffer,), native), *offered) if target else ():
        if layout.bitwidth == native.bitwidth and (plan := plan_stores(target, buffer, layout.concrete)):
            costs[layout.concrete] = plan.cost
    costs = costs or {native: 0.0}
    options = []
    for layout, cost in costs.items():
        operands = tuple(layout if bits == layout.bitwidth else with_bitwidth(layout, bits) for bits in widths)
        options.append(Option(operands, (), cost))
    return tuple(options)


def _extended(view: View, shape: Sequence[int]) -> View:
    """Pads a view to a larger shape, with any values."""
    for axis, (old, new) in enumerate(zip(view.shape, shape, strict=True)):
        view = view.take(axis, [*range(old), *[-1] * (new - old)]) if new > old else view
    return view


def _store_unaligned(vregs: Vregs, op: Op, access: Access, value: View, mask: View | None) -> None:
    """Shifts the value, and a mask of where it is, to their place within whole granules, and stores those."""
    rank = len(value.shape)
    everywhere = native_layout(vregs, 32, rank)._replace(offsets=(None, None))
    zero, one = (VregArray((1,) * rank, "i32", everywhere, [vregs.word(bit)]).view for bit in (0, 1))
    mask = mask or one
    pieces = [access.pieces(vregs, dynamic) for dynamic in access.unaligned]
    for dynamic, own in zip(access.unaligned, pieces, strict=True):
        axis = dynamic.axis
        size, step = access.spans[axis]
        length = sum(piece.length for piece in own)
        places = [-1] * (dynamic.misalignment + length)
        places[dynamic.misalignment : dynamic.misalignment + access.reach(axis) : step or 1] = range(size)
        amount = vregs.arith("subi", dynamic.misalignment, misalignment_of(vregs, dynamic))
        value = shift(vregs, value.take(axis, places), axis, amount, dynamic.misalignment, length)
        parts = [
            part.broadcast([*mask.shape[:axis], n, *mask.shape[axis + 1 :]]) for part, n in ((mask, size), (zero, 1))
        ]
        padded = View.concatenate(parts, axis).take(axis, [size if place < 0 else place for place in places])
        mask = shift(vregs, padded, axis, amount, dynamic.misalignment, length)
    mask = mask.broadcast(value.shape)
    # A last piece that is kept in bounds may lie over the first one, whose store has to come after.
    order = -1 if any(dynamic.overruns for dynamic in access.unaligned) else 1
    for chosen in itertools.product(*(list(enumerate(own))[::order] for own in pieces)):
        views = [value, mask]
        for dynamic, own, (number, piece) in zip(access.unaligned, pieces, chosen, strict=True):
            start = own[0].length * number
            views = [view.take(dynamic.axis, range(start, start + piece.length)) for view in views]
        target = access.part(vregs, op, [piece for _, piece in chosen])
        store(vregs, views[0], views[1], target, native_layout(vregs, op.stored.bits, rank))
