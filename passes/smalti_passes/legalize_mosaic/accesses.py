"""Rewrites a load or a store that is outside the subset as an aligned access around it, and a movement.

For example, a load of 8 rows at a run-time row `i` loads the 16 rows from `i & -8`, rolls them up by `i & 7`, and keeps
the first 8. A store does the reverse, with a mask.
"""

import math
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Builder, PassError
from smalti.framework.values import element_of, like, shape_of, width_of
from smalti.layout import OVERRUNS
from smalti.mosaic import OPS, Trait, ops_with
from smalti.mosaic.analysis import Dmas
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import access_strides, exposes_padding, surviving_axes
from smalti.mosaic.types import DYNAMIC
from smalti_passes.canonicalize_mosaic.legalizing import Legalizer
from smalti_passes.legalize_mosaic.forms import as_matrix, as_words, from_words, packed, padded, resized, taken
from smalti_passes.legalize_mosaic.stores import (
    MemoryPosition,
    aligned,
    as_bits,
    store_by_sublanes,
    store_in_words,
    word,
)
from smalti_passes.portable.analysis import SubsetAnalysis
from smalti_passes.portable.placing import LANES
from smalti_passes.vector_layout.refs import Offset

_SAME_INDICES = ops_with(Trait.SAME_INDICES)


class _Axis(NamedTuple):
    """An access along one axis of its buffer. `terms` are the run-time parts of its offset, as they are now."""

    offset: Offset = Offset()
    terms: tuple[ir.Value, ...] = ()
    size: int = 1
    step: int = 1

    @property
    def reach(self) -> int:
        """How many elements lie between its first and its last, both included."""
        return (self.size - 1) * self.step + 1

    def moved(self, op: Op, position: int) -> "_Axis":
        """Returns the access with one of the op's operands added to its offset."""
        index = op.operands[position]
        added = (op.ir.operands[position],) if index.constant is None else ()
        return self._replace(offset=self.offset.plus(index), terms=self.terms + added)


class _AxisWindow(NamedTuple):
    """A window along one axis, and where the access starts in it: at `skip`, plus `amount` if that is not None.

    The window starts at a number, or else at a run-time multiple of the tile.
    """

    start: int | ir.Value
    length: int
    skip: int = 0
    amount: ir.Value | None = None


class AlignedWindow:
    """The part of a buffer around a load or a store that the subset can access.

    Where a view does not keep its tiles, the window is all of it, and is made from the value of the ref beneath. A
    store goes on to that ref as a window of its own, which is then given as `beneath`.
    """

    def __init__(self, b: Legalizer, op: Op, analysis: SubsetAnalysis, beneath: Value | None = None) -> None:
        self.b = b
        self.op = op
        self.analysis = analysis
        self.vector = op.result if op.results else op.stored
        if beneath:
            self.base, self.axes = _traced(beneath, [_Axis(size=size) for size in beneath.type.shape])
        else:
            self.base, self.axes = _traced(op.ref, _axes_of(op, self.vector))
        if DYNAMIC in self.base.type.shape or self.base.type.space != "vmem":
            raise PassError(op.ir, "vectors are loaded and stored only in VMEM, in buffers of a fixed size")
        ref, shape = analysis.buffers[self.base], self.base.type.shape
        self.view = self.base.producer if ref.flaw else None
        self.may_overrun = op.mask is not None and not beneath
        self.packing = 32 // self.base.type.register_bits
        fills_words = len(shape) > 1 and shape[-2] % self.packing == 0
        self.has_word_view = self.packing > 1 and fills_words and ref.shape == shape and not self.view
        self.tiles = (1,) * (len(shape) - len(ref.tile)) + ref.tile
        self.spans = [self._span(*each) for each in zip(self.axes, shape, self.tiles, self._units(), strict=True)]

    def load(self) -> ir.Value:
        """Returns the value of the original load."""
        b, words = self.b, as_matrix(self.b, as_words(self.b, self._read()))
        for axis, (own, span) in enumerate(zip(self.axes, self.spans, strict=True), -len(self.axes)):
            if span.amount is not None:
                words = _rolled(b, words, axis, b("subi", 0, span.amount), own.reach)
            words = taken(
                b,
                b.slice(words, axis, span.skip, span.skip + own.reach),
                axis,
                [at * own.step for at in range(own.size)],
            )
        return from_words(b, b.reshape(words, self.vector.shape), element_of(self.op.ir.result))

    def store(self) -> None:
        """Builds the ops that do the original store."""
        op = self.op
        # An earlier step can have replaced the operands in the IR.
        value = op.ir.operands[op.operands.index(op.stored)]
        mask = op.ir.operands[op.operands.index(op.mask)] if op.mask else None
        self._store(value, mask)

    def _store(self, value: ir.Value, enabled: ir.Value | None) -> None:
        """Writes the elements for which `enabled`, a mask or words, is not zero."""
        b = self.b
        if enabled is None and self._is_whole_words():
            return self._store_words(value)
        words = self._placed(value)
        mask = self._mask(shape_of(words))
        if enabled is not None:
            given = b.compare("ne", self._placed(enabled), 0)
            mask = given if mask is None else b("andi", mask, given)
        if self.view:
            self._store_beneath(self.view.ref, words, mask)
        elif mask is None or self.packing == 1:
            self._write(words, mask)
        elif self.has_word_view:
            store_in_words(b, self._place().in_words(b, self.tiles[-2]), words, mask, width_of(value))
        elif dmas := Dmas.of(self.analysis.graph).in_flight(self.op, self.base):
            self._note_overrun()
            store_by_sublanes(b, self.op, self._place(), self._blended(words, mask), mask, dmas)
        else:
            self._write(self._blended(words, mask), None)

    def _is_whole_words(self) -> bool:
        if not self.has_word_view:
            return False
        rows = self.axes[-2]
        return rows.step == 1 and math.gcd(rows.size, rows.offset.multiple, rows.offset.residue) % self.packing == 0

    def _store_words(self, value: ir.Value) -> None:
        """Makes the same store to an i32 view, where it needs no blend. The next round legalizes it in turn."""
        b, rows = self.b, self.axes[-2]
        starts = [self._start(axis) if axis.terms else axis.offset.static for axis in self.axes]
        place = MemoryPosition(self.base.ir, starts).in_words(b, math.gcd(rows.offset.multiple, rows.offset.residue))
        words = b.reshape(as_words(b, value), [axis.size for axis in self.axes])
        place.store_strided(b, packed(b, b.narrowed(words, f"i{width_of(value)}")), [axis.step for axis in self.axes])

    def _store_beneath(self, memref: Value, words: ir.Value, mask: ir.Value | None) -> None:
        """Stores to the ref under a view. An element there is written if any part of it is."""
        b, shape, bits = self.b, self.base.type.shape, self.base.type.register_bits
        if mask is not None and bits < memref.type.register_bits:
            words = self._blended(words, mask)
        value = _seen_as(b, from_words(b, b.reshape(words, shape), element_of(self.base.ir)), memref.ir.type)
        enabled = None if mask is None else b.reshape(as_bits(b, mask), shape)
        if enabled is not None and bits != memref.type.register_bits:
            integers = like(value, f"i{memref.type.register_bits}")
            enabled = b.widened(_seen_as(b, b.narrowed(enabled, f"i{bits}"), integers))
        AlignedWindow(b, self.op, self.analysis, memref)._store(value, enabled)

    def _blended(self, words: ir.Value, mask: ir.Value) -> ir.Value:
        """Returns the window as it is to be after the store."""
        b = self.b
        return b.select(mask, words, padded(b, as_matrix(b, as_words(b, self._read())), -1, shape_of(words)[-1]))

    def _units(self) -> list[int]:
        """Returns, for each axis, the number that the window's ends are multiples of."""
        rank = len(self.axes)
        if self.op.results or self.view or self.packing == 1:
            return [1] * rank
        if rank == 1:
            return [LANES * self.packing]
        return resized([1] * rank, -2, self.packing if self.has_word_view else 1)

    def _start(self, axis: _Axis) -> ir.Value:
        start = word(self.b, axis.offset.static)
        for term in axis.terms:
            start = self.b("addi", start, self.b.cast("index_cast", term, "i32"))
        return start

    def _span(self, axis: _Axis, extent: int, tile: int, unit: int) -> _AxisWindow:
        """Returns the window along one axis."""
        b, offset = self.b, axis.offset
        if not axis.terms and 0 <= offset.static <= extent - axis.reach:
            if self.view:
                return _AxisWindow(0, extent, offset.static)
            skip = offset.static % unit
            return _AxisWindow(offset.static - skip, _round_up(skip + axis.reach, unit), skip)
        start = self._start(axis)
        if axis.terms and offset.multiple % tile == 0 and not self.view:
            skip = offset.residue % tile
            first, length = b("subi", start, skip), _round_up(skip + axis.reach, unit)
            if not self.may_overrun:
                return _AxisWindow(aligned(b, first, tile), length, skip)
            if (
                length <= tile and extent % tile == 0
            ):  # If it is out of bounds, all of it is, and its mask is all false.
                return _AxisWindow(aligned(b, _clamped(b, first, extent - tile), tile), length, skip)
        length = _round_up(axis.reach + tile - 1, tile)
        if self.view or length >= extent or extent % tile:
            return _AxisWindow(0, _round_up(extent, unit), 0, start)
        first = _clamped(b, b("andi", start, -tile), extent - length)
        return _AxisWindow(aligned(b, first, tile), length, 0, b("subi", start, first))

    def _placed(self, value: ir.Value) -> ir.Value:
        """Returns the words of a stored vector, or of its mask, moved to where they lie in the window."""
        b, sizes = self.b, [axis.size for axis in self.axes]
        words = b.reshape(as_words(b, value), [*[1] * (2 - len(sizes)), *sizes])
        for axis, (own, span) in enumerate(zip(self.axes, self.spans, strict=True), -len(self.axes)):
            places = [max(at - span.skip, 0) // max(own.step, 1) for at in range(span.skip + own.reach)]
            words = taken(b, words, axis, places)
            if span.amount is not None:
                words = _rolled(b, words, axis, span.amount, span.length)
            words = b.slice(padded(b, words, axis, span.length), axis, 0, span.length)
        return words

    def _mask(self, sizes: list[int]) -> ir.Value | None:
        """Returns the mask of the window's elements that the store covers, or None if it covers all."""
        b, mask = self.b, None
        for axis, (own, span) in enumerate(zip(self.axes, self.spans, strict=True), len(sizes) - len(self.axes)):
            if span.amount is None and span.length == own.size:
                continue
            place = b("subi", b.iota(sizes, axis), span.skip)
            place = place if span.amount is None else b("subi", place, b.broadcast(span.amount, sizes))
            tests = [b.compare("ult", place, own.reach)]
            if own.step > 1:
                tests.append(b.compare("eq", b("remsi", place, own.step), 0))
            for test in tests:
                mask = test if mask is None else b("andi", mask, test)
        return mask

    def _place(self) -> MemoryPosition:
        return MemoryPosition(self.base.ir, [span.start for span in self.spans])

    def _read(self) -> ir.Value:
        if self.view:
            beneath = self.view.ref
            whole = MemoryPosition(beneath.ir, [0] * len(beneath.type.shape)).load(self.b, beneath.type.shape)
            return _seen_as(self.b, whole, self.base.ir.type)
        sizes = []
        for span, extent in zip(self.spans, self.base.type.shape, strict=True):
            sizes.append(min(span.length, extent - span.start if isinstance(span.start, int) else extent))
        return self._place().load(self.b, sizes)

    def _write(self, words: ir.Value, mask: ir.Value | None) -> None:
        b, sizes = self.b, [span.length for span in self.spans]
        self._note_overrun()
        mask = mask and b.compare("ne", b.reshape(b.widened(mask, unsigned=True), sizes), 0)
        self._place().store(b, from_words(b, b.reshape(words, sizes), element_of(self.base.ir)), mask)

    def _note_overrun(self) -> None:
        """Marks the function if the window ends in the buffer's padding, as a packed one of rank 1 can."""
        if self.base.type.shape[-1] % self._units()[-1]:
            if exposes_padding(self.base):
                raise PassError(self.op.ir, "this store would overwrite its buffer's padding, which the kernel uses")
            self.analysis.graph.function.attributes[OVERRUNS] = ir.UnitAttr.get()


def _axes_of(op: Op, vector: Value) -> list[_Axis]:
    """Returns the access along each axis of the op's own memref."""
    first, rank = OPS[op.name].ref + 1, len(op.indices)
    sizes = (1,) * (rank - len(vector.shape)) + vector.shape
    steps = access_strides(op)
    return [_Axis(size=sizes[at], step=steps[at]).moved(op, first + at) for at in range(rank)]


def _traced(memref: Value, axes: list[_Axis]) -> tuple[Value, list[_Axis]]:
    """Returns the memref under the slices and squeezes, and the access along each of its axes."""
    while view := memref.producer:
        if view.name == "tpu.memref_slice":
            axes = [axis.moved(view, at) for at, axis in enumerate(axes, 1)]
        elif view.name == "tpu.memref_squeeze":
            kept = dict(zip(surviving_axes(view), axes, strict=True))
            axes = [kept.get(at, _Axis()) for at in range(len(view.ref.type.shape))]
        elif view.name not in _SAME_INDICES or view.name == "tpu.memref_pad":
            break
        memref = view.ref
    return memref, axes


def _clamped(b: Builder, index: ir.Value, most: int) -> ir.Value:
    return b("maxsi", b("minsi", index, most), 0)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


def _seen_as(b: Builder, value: ir.Value, memref: ir.Type) -> ir.Value:
    """Returns the value that the same memory has under the shape and the elements of this memref type."""
    kind = ir.VectorType.get(shape_of(memref), element_of(memref))
    if width_of(value) != width_of(memref):
        return b.op("tpu.bitcast", kind, value)
    return b.reshape(b.cast("bitcast", value, element_of(memref)), shape_of(memref))


def _rolled(b: Legalizer, words: ir.Value, axis: int, amount: ir.Value, least: int) -> ir.Value:
    """Rolls an axis, after padding it to whole tiles and to at least `least` entries. The amount can be negative."""
    sizes = shape_of(words)
    size = _round_up(max(sizes[axis], least), {-2: b.chip.sublanes, -1: LANES}.get(axis, 1))
    amount = b("remsi", b("addi", amount, size * math.ceil(least / size) + size), size)
    words = padded(b, words, axis, size)
    return b.op("tpu.dynamic_rotate", words.type, words, amount, dimension=f"{axis % len(sizes)} : si32")
