"""The mover's other direction: the stores that put the vregs of a vector at given addresses."""

import functools
from typing import NamedTuple

import numpy as np

from smalti.layout import VectorLayout
from smalti.targets import Target
from smalti_passes.prices import price_of
from smalti_passes.vector_layout.mover import patterns
from smalti_passes.vector_layout.mover.memory import Memory
from smalti_passes.vector_layout.mover.moves import NOWHERE, Buffer, Move, View, addresses, total
from smalti_passes.vector_layout.mover.natural import natural_layouts
from smalti_passes.vector_layout.mover.planner import progression
from smalti_passes.vector_layout.mover.replay import materialize
from smalti_passes.vector_layout.mover.schedule import Rows, lay_out, price_of_view
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs, masks_subelements


class Store(NamedTuple):
    """One instruction. `words` masks whole words; `bits` is for words that are only partly written."""

    row: int
    stride: int
    sublanes: tuple[bool, ...]
    words: patterns.Recipe | None
    bits: patterns.Recipe | None
    rotation: int


class Stores(NamedTuple):
    """For each vreg, its stores and the row that theirs count from."""

    stores: list[tuple[Store, ...]]
    anchors: list[int]
    price: float


@functools.lru_cache(1 << 10)
def plan_stores(target: Move, buffer: Buffer, layout: VectorLayout) -> Stores | None:
    """None unless every element is already in the lane and the subelement where it is to go."""
    if None in layout.offsets:
        return None
    return _planned(lay_out(addresses(target, (buffer,)), target.shape, layout), layout)


def matching_layout(target: Move, buffer: Buffer, native: VectorLayout) -> VectorLayout:
    """The native layout, with the offsets that put the first element where it is to go."""
    first = sum(int(term.flat[0]) for term in addresses(target, (buffer,)))
    row, lane = divmod(first, native.lanes)
    if len(target.shape) == 1:
        return native._replace(offsets=(0, first % (native.lanes * native.packing)), tiling=(1, native.lanes))
    return native._replace(offsets=(row % native.packing, lane))


def moved_by_storing(
    value: View, target: View, layout: VectorLayout, chip: Target
) -> tuple[View, View, VectorLayout] | None:
    """A value before its last reshapes and transposes, and the target rearranged to match, if that is cheaper."""
    buffer, chain = target.sources[0].placement, value.move
    if not (usual := plan_stores(target.move, buffer, layout)):
        return None
    while chain.name in ("reshape", "transpose"):
        before = chain.inputs[0]
        target = (
            target.reshape(before.shape)
            if chain.name == "reshape"
            else target.transpose(np.argsort(chain.argument).tolist())
        )
        chain = before
    placements = tuple(source.placement for source in value.sources)
    if not (price := price_of_view(value.move, placements, layout, chip)):
        return None
    native = VectorLayout.native(layout.bitwidth, len(chain.shape), layout.sublanes, layout.lanes)
    own = placements[0]
    if chain.name != "source" or isinstance(own, Buffer):
        own = natural_layouts(chain, placements, native)[0]
    own = own.concrete
    planned = plan_stores(target.move, buffer, own)
    if planned and planned.price + price_of_view(chain, placements, own, chip) < usual.price + price:
        return value._replace(move=chain), target, own
    return None


def store(vregs: Vregs, value: View, mask: View | None, target: View, layout: VectorLayout) -> None:
    """Writes a value to a view of memory, from this layout if that needs no more movement.

    Only the elements are written where `mask`, of 32-bit integers, is 1. A word that has none of them is not written
    at all, since a DMA may be using it.
    """
    memory: Memory = target.sources[0]
    native = VectorLayout.native(layout.bitwidth, len(value.shape), layout.sublanes, layout.lanes)
    planned = plan_stores(target.move, memory.placement, layout)
    if planned is None:
        layout = matching_layout(target.move, memory.placement, native)
        planned = plan_stores(target.move, memory.placement, layout)
    if planned is None:
        layout = native._replace(implicit=())
        order, planned = _scattered(target.move, memory.placement, layout)
        value = _in_order(value, order, layout.lanes)
        mask = mask and _in_order(mask, order, layout.lanes)
    values = materialize(vregs, value, layout).vregs
    narrow = f"i{layout.bitwidth}" if layout.packing > 1 else ""
    masks = materialize(vregs, mask, layout, narrow).vregs if mask else [None] * len(values)
    for vreg, enabled, stores, anchor in zip(values, masks, planned.stores, planned.anchors, strict=True):
        for one in stores:
            _emit(vregs, memory, one, anchor, vreg, enabled, layout.bitwidth)


def _emit(
    vregs: Vregs, memory: Memory, one: Store, anchor: int, vreg: Node, enabled: Node | None, bitwidth: int
) -> None:
    vreg = vregs.cast(vreg, vregs.f32 if memory.element == "f32" else vregs.i32)
    vreg = vregs.rotate(vreg, one.rotation, 0) if one.rotation else vreg
    place = one.row + anchor, one.stride, one.sublanes
    enabled = enabled and vregs.cast(enabled, vregs.i32)
    enabled = vregs.rotate(enabled, one.rotation, 0) if enabled and one.rotation else enabled
    mask = None if one.words is None else patterns.build(vregs, one.words)
    bits = None if one.bits is None else patterns.build(vregs, one.bits)
    if enabled is not None and bitwidth == 32:
        enabled = vregs.cast(enabled, vregs.mask)
        mask = enabled if mask is None else vregs.op("arith.andi", mask, enabled)
    elif enabled is not None:
        ones = sum(1 << shift for shift in range(0, 32, bitwidth))
        enabled = vregs.arith("muli", vregs.arith("andi", enabled, ones), (1 << bitwidth) - 1)
        bits = enabled if bits is None else vregs.arith("andi", bits, enabled)
    # A store's mask cannot be finer than the buffer's own elements, which a view may have cut up.
    if bits is not None and masks_subelements(vregs.chip, bitwidth) and memory.kind.bits <= bitwidth:
        mask = vregs.cast(vregs.select(mask, bits, vregs.word(0)) if mask else bits, vregs.type("i1", bitwidth))
    elif bits is not None:
        vreg = vregs.blend(bits, vreg, vregs.cast(memory.reload(vregs, *place), vregs.i32), bitwidth)
        if enabled is not None:
            touched = vregs.compare("ne", bits, 0)
            mask = touched if mask is None else vregs.op("arith.andi", mask, touched)
    memory.store(vregs, vreg, *place, mask)


def _planned(rows: Rows, layout: VectorLayout) -> Stores | None:
    word_row = layout.lanes * layout.packing
    anchors = np.maximum(rows.least, 0) // word_row
    relative = rows.relative(anchors * word_row)
    alike, starts = relative.patterns(), anchors.tolist()

    def stores_of(vreg: int, lowest_row: int | None) -> tuple[Store, ...] | None:
        return _stores_of(np.maximum(relative.spelled(vreg), -1).tobytes(), layout, lowest_row)

    found = {}
    for pattern in dict.fromkeys(alike):
        if (stores := stores_of(pattern, None)) is None:
            return None
        found[pattern] = stores, min((one.row for one in stores), default=0), _price(stores)
    planned, price = [], 0.0
    for vreg, (pattern, anchor) in enumerate(zip(alike, starts, strict=True)):
        stores, lowest, each = found[pattern]
        if lowest + anchor < 0:
            stores = stores_of(vreg, -anchor) or ()
            each = _price(stores)
        planned.append(stores)
        price += each
    return Stores(planned, starts, price)


def _price(stores: tuple[Store, ...]) -> float:
    """Rows that lie further apart than two are taken to meet in VMEM's banks."""
    each = price_of("tpu.store")
    return sum(each * (1 + (one.stride > 2)) + 4 * bool(one.bits) + bool(one.rotation) for one in stores)


@functools.lru_cache(1 << 10)
def _stores_of(addresses_: bytes, layout: VectorLayout, lowest_row: int | None) -> tuple[Store, ...] | None:
    packing, lanes = layout.packing, layout.lanes
    where = np.frombuffer(addresses_, np.int64).reshape(layout.sublanes, packing * lanes)
    rows = where.max(1) // (packing * lanes)
    written = where >= 0
    if (where != rows[:, None] * (packing * lanes) + np.arange(packing * lanes))[written].any():
        return None
    fields = ((1 << layout.bitwidth) - 1) << np.arange(packing) * layout.bitwidth
    bits = (written.reshape(-1, packing, lanes) * fields[:, None]).sum(1)
    remaining, stores = rows.tolist(), []
    while max(remaining) >= 0:
        row, stride, done = progression(remaining, least_stride=1)
        remaining = [-1 if taken else rest for rest, taken in zip(remaining, done, strict=True)]
        skipped = done.index(True) if lowest_row is not None and row < lowest_row else 0
        done = done[skipped:] + done[:skipped]
        own, used = np.roll(bits, -skipped, 0) if skipped else bits, np.array(done)[:, None].repeat(lanes, 1)
        words = patterns.mask_recipe(used & (own != 0), used & (own == 0)) if (own[used] == 0).any() else None
        partial = (used & (own != 0) & (own != 0xFFFFFFFF)).any()
        blended = patterns.table_recipe(own, used & (own != 0)) if partial else None
        stores.append(Store(row + skipped * stride, stride, tuple(done), words, blended, -skipped % layout.sublanes))
    return tuple(stores)


@functools.lru_cache(16)
def _scattered(target: Move, buffer: Buffer, native: VectorLayout) -> tuple[tuple[int, ...], Stores]:
    """For any addresses: which element goes to each place of the rows of words that are touched, and their stores."""
    word_row = native.lanes * native.packing
    where = np.broadcast_to(total(addresses(target, (buffer,)), len(target.shape)), target.shape).ravel()
    rows, row_of = np.unique(where // word_row, return_inverse=True)
    order = np.full((len(rows), word_row), -1)
    order[row_of, where % word_row] = np.arange(len(where))
    spread = np.where(order < 0, NOWHERE, rows[:, None] * word_row + np.arange(word_row)).reshape(-1, native.lanes)
    planned = _planned(lay_out((spread,), spread.shape, native), native)
    assert planned is not None
    return tuple(order.ravel().tolist()), planned


def _in_order(view: View, order: tuple[int, ...], lanes: int) -> View:
    flat = view.reshape([int(np.prod(view.shape))])
    return flat.take(0, order).reshape([len(order) // lanes, lanes])
