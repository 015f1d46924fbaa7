"""Plans and emits the stores that put the vregs of a vector at given addresses.

A store writes only the words that hold its elements, since a DMA may be using those around them. Whole words are
masked as such. A word that is only partly written takes a mask of subelements, or on a chip that has none, is loaded,
blended and written back.
"""

import functools
from typing import NamedTuple

import numpy as np

from smalti.layout import VectorLayout
from smalti.targets import Target
from smalti_passes.prices import price_of
from smalti_passes.vector_layout.mover import patterns
from smalti_passes.vector_layout.mover.memory import Memory
from smalti_passes.vector_layout.mover.moves import NOWHERE, BufferLayout, Move, View, addresses, total
from smalti_passes.vector_layout.mover.natural import natural_layouts
from smalti_passes.vector_layout.mover.planner import progression
from smalti_passes.vector_layout.mover.replay import materialize
from smalti_passes.vector_layout.mover.schedule import Rows, cost_of_view, lay_out
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs, masks_subelements


class VregStore(NamedTuple):
    """One store instruction.

    Attributes:
        words: The mask of the words that are written, unless all are.
        bits: The bits of each word that are written, if some word is only partly written.
        rotation: By how many sublanes the vreg is rotated first, so that the address is not negative.
    """

    row: int
    stride: int
    sublanes: tuple[bool, ...]
    words: patterns.Recipe | None
    bits: patterns.Recipe | None
    rotation: int


class StorePlan(NamedTuple):
    """The stores of a whole vector.

    Attributes:
        stores: Those of each vreg.
        anchors: For each vreg, the row that its stores count from.
        plain: The one store of every vreg, if they all have the same and it needs no mask or rotation.
    """

    stores: list[tuple[VregStore, ...]]
    anchors: list[int]
    cost: float
    plain: VregStore | None


@functools.lru_cache(1 << 10)
def plan_stores(target: Move, buffer: BufferLayout, layout: VectorLayout) -> StorePlan | None:
    """Plans the stores from a layout. Returns None unless each element is already in the right lane and subelement."""
    if None in layout.offsets:
        return None
    return _planned(lay_out(addresses(target, (buffer,)), target.shape, layout), layout)


def matching_layout(target: Move, buffer: BufferLayout, native: VectorLayout) -> VectorLayout:
    """Returns the native layout, with the offsets that put the first element where it is to go."""
    first = sum(int(term.flat[0]) for term in addresses(target, (buffer,)))
    row, lane = divmod(first, native.lanes)
    if len(target.shape) == 1:
        return native._replace(offsets=(0, first % (native.lanes * native.packing)), tiling=(1, native.lanes))
    return native._replace(offsets=(row % native.packing, lane))


def moved_by_storing(
    value: View, target: View, layout: VectorLayout, chip: Target
) -> tuple[View, View, VectorLayout] | None:
    """Lets strided stores do a value's last reshapes and transposes, if that is cheaper than moving it in vregs.

    Returns the value before those, the target rearranged to match, and the layout to store from.
    """
    buffer = _memory_of(target).placement
    chain = value.move
    if not (usual := plan_stores(target.move, buffer, layout)):
        return None
    while chain.name in ("reshape", "transpose"):
        before = chain.inputs[0]
        if chain.name == "reshape":
            target = target.reshape(before.shape)
        else:
            target = target.transpose(np.argsort(chain.argument).tolist())
        chain = before
    placements = value.placements
    if not (cost := cost_of_view(value.move, placements, layout, chip)):
        return None
    native = VectorLayout.native(layout.bitwidth, len(chain.shape), layout.sublanes, layout.lanes)
    own = placements[0]
    if chain.name != "source" or isinstance(own, BufferLayout):
        own = natural_layouts(chain, placements, native)[0]
    own = own.concrete
    planned = plan_stores(target.move, buffer, own)
    if planned and planned.cost + cost_of_view(chain, placements, own, chip) < usual.cost + cost:
        return value._replace(move=chain), target, own
    return None


def _memory_of(target: View) -> Memory:
    (memory,) = target.sources
    assert isinstance(memory, Memory)
    return memory


def store(vregs: Vregs, value: View, mask: View | None, target: View, layout: VectorLayout) -> None:
    """Writes a value to a view of memory, from this layout if that needs no more movement.

    Only the elements are written where `mask`, of 32-bit integers, is 1. A word that has none of them is not written
    at all, since a DMA may be using it.
    """
    memory = _memory_of(target)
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
    if mask is None and (one := planned.plain):
        memory.store_all(vregs, values, [one.row + anchor for anchor in planned.anchors], one.stride, one.sublanes)
        return
    narrow = f"i{layout.bitwidth}" if layout.packing > 1 else ""
    masks = materialize(vregs, mask, layout, narrow).vregs if mask else [None] * len(values)
    for vreg, enabled, stores, anchor in zip(values, masks, planned.stores, planned.anchors, strict=True):
        for one in stores:
            _emit(vregs, memory, one, anchor, vreg, enabled, layout.bitwidth)


def _emit(
    vregs: Vregs, memory: Memory, one: VregStore, anchor: int, vreg: Node, enabled: Node | None, bitwidth: int
) -> None:
    """Emits one store. `enabled` is the vreg of the kernel's own mask, as integers, if it has one."""
    vreg = vregs.cast(vreg, vregs.word_type(memory.element))
    if one.rotation:
        vreg = vregs.rotate(vreg, one.rotation, 0)
    place = one.row + anchor, one.stride, one.sublanes
    if enabled:
        enabled = vregs.cast(enabled, vregs.i32)
        if one.rotation:
            enabled = vregs.rotate(enabled, one.rotation, 0)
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


def _planned(rows: Rows, layout: VectorLayout) -> StorePlan | None:
    """Plans the stores of each vreg, given the addresses that its elements go to."""
    word_row = layout.lanes * layout.packing
    anchors = np.maximum(rows.least, 0) // word_row
    relative = rows.relative(anchors * word_row)
    alike, starts = relative.patterns(), anchors.tolist()

    def stores_of(vreg: int, lowest_row: int | None) -> tuple[VregStore, ...] | None:
        return _stores_of(np.maximum(relative.addresses_in(vreg), -1).tobytes(), layout, lowest_row)

    found = {}
    for pattern in dict.fromkeys(alike):
        if (stores := stores_of(pattern, None)) is None:
            return None
        found[pattern] = stores, min((one.row for one in stores), default=0), _cost(stores)
    planned, cost = [], 0.0
    for vreg, (pattern, anchor) in enumerate(zip(alike, starts, strict=True)):
        stores, lowest, each = found[pattern]
        if lowest + anchor < 0:
            stores = stores_of(vreg, -anchor) or ()
            each = _cost(stores)
        planned.append(stores)
        cost += each
    return StorePlan(planned, starts, cost, _plain(planned))


def _plain(planned: list[tuple[VregStore, ...]]) -> VregStore | None:
    first = planned[0]
    if len(first) != 1 or any(stores is not first for stores in planned):
        return None
    (one,) = first
    return one if one.words is None and one.bits is None and not one.rotation else None


def _cost(stores: tuple[VregStore, ...]) -> float:
    """Returns the cost of one vreg's stores. A stride of more than two rows is taken to conflict in VMEM's banks."""
    cost = 0.0
    for one in stores:
        cost += price_of("tpu.store") * (2 if one.stride > 2 else 1)
        if one.bits:
            cost += 4
        if one.rotation:
            cost += 1
    return cost


@functools.lru_cache(1 << 10)
def _stores_of(addresses_: bytes, layout: VectorLayout, lowest_row: int | None) -> tuple[VregStore, ...] | None:
    """Returns the stores of one vreg, or None if an element is out of place. None starts below `lowest_row`."""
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
        own = np.roll(bits, -skipped, 0) if skipped else bits
        used = np.array(done)[:, None].repeat(lanes, 1)
        words = patterns.mask_recipe(used & (own != 0), used & (own == 0)) if (own[used] == 0).any() else None
        partial = (used & (own != 0) & (own != 0xFFFFFFFF)).any()
        blended = patterns.table_recipe(own, used & (own != 0)) if partial else None
        stores.append(
            VregStore(row + skipped * stride, stride, tuple(done), words, blended, -skipped % layout.sublanes)
        )
    return tuple(stores)


@functools.lru_cache(16)
def _scattered(target: Move, buffer: BufferLayout, native: VectorLayout) -> tuple[tuple[int, ...], StorePlan]:
    """Plans stores to any addresses. Also returns which element goes to each place in the rows that they touch."""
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
    """Rearranges a view into rows of `lanes` elements, in the order that `_scattered` gave."""
    flat = view.reshape([int(np.prod(view.shape))])
    return flat.take(0, order).reshape([len(order) // lanes, lanes])
