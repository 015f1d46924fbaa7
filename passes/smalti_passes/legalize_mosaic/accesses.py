"""A load or a store that leaves the subset, as an access to a window around it, and movement within that window."""

import math
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Builder, PassError
from smalti.framework.values import element_of, like, shape_of, width_of
from smalti.layout import OVERRUNS, kept_axes
from smalti.mosaic import OPS, Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.types import DYNAMIC
from smalti_passes.legalize_mosaic.forms import as_matrix, as_words, from_words, padded, resized
from smalti_passes.portable.placing import LANES, SUBLANES
from smalti_passes.portable.survey import Survey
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
        return (self.size - 1) * self.step + 1

    def moved(self, op: Op, position: int) -> "_Axis":
        index = op.operands[position]
        added = (op.ir.operands[position],) if index.constant is None else ()
        return self._replace(offset=self.offset.plus(index), terms=self.terms + added)


class _Span(NamedTuple):
    """A window along one axis, and where the access starts in it: at `skip`, plus `amount` if that is not None."""

    start: ir.Value
    length: int
    skip: int = 0
    amount: ir.Value | None = None


class Window:
    """Where a view does not keep its tiles, the window is all of it, and is made from the value of the ref beneath."""

    def __init__(self, b: Builder, op: Op, survey: Survey) -> None:
        self.b, self.op, self.function = b, op, survey.graph.function
        self.vector = op.result if op.results else op.operands[0]
        self.base, self.axes = _traced(op, self.vector)
        if DYNAMIC in self.base.type.shape or self.base.type.space != "vmem":
            raise PassError(op.ir, "vectors are loaded and stored only in VMEM, in buffers of a fixed size")
        ref, shape = survey.buffers[self.base], self.base.type.shape
        self.view = self.base.producer if ref.flaw else None
        tiles = (1,) * (len(shape) - len(ref.tile)) + ref.tile
        self.unit = (
            LANES * 32 // self.vector.bits if len(shape) == 1 and self.vector.bits < 32 and not op.results else 1
        )
        self.spans = [self._span(*each) for each in zip(self.axes, shape, tiles, strict=True)]

    def load(self) -> ir.Value:
        b, words = self.b, as_matrix(self.b, as_words(self.b, self._read()))
        for axis, (own, span) in enumerate(zip(self.axes, self.spans, strict=True), -len(self.axes)):
            if span.amount is not None:
                words = _rolled(b, words, axis, b("subi", 0, span.amount), own.reach)
            words = _taken(
                b,
                b.slice(words, axis, span.skip, span.skip + own.reach),
                axis,
                [at * own.step for at in range(own.size)],
            )
        return from_words(b, b.reshape(words, self.vector.shape), element_of(self.op.ir.result))

    def store(self) -> None:
        b, (value, *_, last) = self.b, self.op.ir.operands
        words = self._placed(value)
        mask = self._mask(shape_of(words))
        if self.op.operands[-1].shape is not None:
            given = b.compare("ne", self._placed(last), 0)
            mask = given if mask is None else b("andi", mask, given)
        if mask is not None and (self.view or width_of(value) < 32):
            old = as_matrix(b, as_words(b, self._read()))
            words, mask = b.select(mask, words, padded(b, old, -1, shape_of(words)[-1])), None
        sizes = [span.length for span in self.spans]
        mask = mask and b.compare("ne", b.reshape(b.widened(mask, unsigned=True), sizes), 0)
        self._write(from_words(b, b.reshape(words, sizes), element_of(value)), mask)

    def _span(self, axis: _Axis, extent: int, tile: int) -> _Span:
        b, offset, unit = self.b, axis.offset, self.unit
        start = b.constant(ir.IntegerType.get_signless(32), offset.static)
        for term in axis.terms:
            start = b("addi", start, b.cast("index_cast", term, "i32"))
        is_inside = axis.terms or 0 <= offset.static <= extent - axis.reach
        is_exact = is_inside and (not axis.terms or offset.multiple % tile == 0)
        if self.view and is_inside and not axis.terms:
            return _Span(b.constant(start.type, 0), extent, offset.static)
        if is_exact and not self.view and not (axis.terms and self._has_mask):
            skip = offset.residue % (tile if axis.terms else unit)
            return _Span(self._aligned(b("subi", start, skip), tile, axis), _whole(skip + axis.reach, unit), skip)
        length = _whole(axis.reach + tile - 1, tile)
        if self.view or length >= extent or extent % tile:
            return _Span(b.constant(start.type, 0), _whole(extent, unit), 0, start)
        first = b("maxsi", b("minsi", b("andi", start, -tile), extent - length), 0)
        return _Span(self._aligned(first, tile, axis), length, 0, b("subi", start, first))

    @property
    def _has_mask(self) -> bool:
        """Such an access may stick out of its buffer."""
        return self.op.operands[-1].element == "i1"

    def _aligned(self, start: ir.Value, tile: int, axis: _Axis) -> ir.Value:
        is_needed = axis.terms and tile > 1
        return self.b.op("tpu.assume_multiple", start.type, start, multiple=f"{tile} : i32") if is_needed else start

    def _placed(self, value: ir.Value) -> ir.Value:
        """The words of a stored vector, or of its mask, where they lie in the window."""
        b, sizes = self.b, [axis.size for axis in self.axes]
        words = b.reshape(as_words(b, value), [*[1] * (2 - len(sizes)), *sizes])
        for axis, (own, span) in enumerate(zip(self.axes, self.spans, strict=True), -len(self.axes)):
            places = [max(at - span.skip, 0) // max(own.step, 1) for at in range(span.skip + own.reach)]
            words = _taken(b, words, axis, places)
            if span.amount is not None:
                words = _rolled(b, words, axis, span.amount, span.length)
            words = b.slice(padded(b, words, axis, span.length), axis, 0, span.length)
        return words

    def _mask(self, sizes: list[int]) -> ir.Value | None:
        b, mask = self.b, None
        for axis, (own, span) in enumerate(zip(self.axes, self.spans, strict=True), len(sizes) - len(self.axes)):
            if span.amount is None and span.length == own.size:
                continue
            place = b("subi", b.iota(sizes, axis), span.skip)
            place = place if span.amount is None else b("subi", place, b.broadcast(span.amount, sizes))
            tests = [b.compare("ult", place, own.reach)]
            tests += [b.compare("eq", b("remsi", place, own.step), 0)] if own.step > 1 else []
            for test in tests:
                mask = test if mask is None else b("andi", mask, test)
        return mask

    def _place(self) -> tuple[ir.Value, list[ir.Value], list[int]]:
        """The memref that is really accessed, and the indices and sizes there."""
        b, index = self.b, ir.IndexType.get()
        if self.view:
            sizes = list(self.view.ref.type.shape)
            return self.view.ref.ir, [b.constant(index, 0)] * len(sizes), sizes
        starts = [b.op("arith.index_cast", index, span.start) for span in self.spans]
        return self.base.ir, starts, [span.length for span in self.spans]

    def _read(self) -> ir.Value:
        memref, starts, sizes = self._place()
        sizes = list(map(min, sizes, shape_of(memref)))
        value = self.b.op("vector.load", ir.VectorType.get(sizes, element_of(memref)), memref, *starts)
        return _seen_as(self.b, value, self.base.ir) if self.view else value

    def _write(self, value: ir.Value, mask: ir.Value | None) -> None:
        memref, starts, sizes = self._place()
        value = _seen_as(self.b, value, memref) if self.view else value
        if self.unit > 1 and shape_of(memref)[0] % self.unit and not self.view:
            self.function.attributes[OVERRUNS] = ir.UnitAttr.get()  # Into the padding of the last tile.
        masks = [] if mask is None else [mask]
        attributes = {"strides": "array<i32>", "operandSegmentSizes": f"array<i32: 1, 1, {len(sizes)}, {len(masks)}>"}
        self.b.create("tpu.vector_store", [], [value, memref, *starts, *masks], attributes)


def _traced(op: Op, vector: Value) -> tuple[Value, list[_Axis]]:
    """The memref beneath the slices and squeezes, and the access along each of its axes."""
    memref, first = op.ref, OPS[op.name].ref + 1
    rank = len(memref.type.shape)
    sizes = (1,) * (rank - len(vector.shape)) + vector.shape
    steps = (op.integers("strides") if op.has("strides") else []) or [1] * rank
    axes = [_Axis(size=sizes[at], step=steps[at]).moved(op, first + at) for at in range(rank)]
    while view := memref.producer:
        if view.name == "tpu.memref_slice":
            axes = [axis.moved(view, at) for at, axis in enumerate(axes, 1)]
        elif view.name == "tpu.memref_squeeze":
            kept = dict(zip(kept_axes(view.ref.type.shape, memref.type.shape), axes, strict=True))
            axes = [kept.get(at, _Axis()) for at in range(len(view.ref.type.shape))]
        elif view.name not in _SAME_INDICES or view.name == "tpu.memref_pad":
            break
        memref = view.ref
    return memref, axes


def _whole(size: int, unit: int) -> int:
    return size + -size % unit


def _seen_as(b: Builder, value: ir.Value, memref: ir.Value) -> ir.Value:
    """The same memory, with the shape and the elements of a view of it."""
    kind = ir.VectorType.get(shape_of(memref), element_of(memref))
    if width_of(value) != width_of(memref):
        return b.op("tpu.bitcast", kind, value)
    return b.reshape(b.cast("bitcast", value, element_of(memref)), shape_of(memref))


def _taken(b: Builder, words: ir.Value, axis: int, indices: list[int]) -> ir.Value:
    sizes = shape_of(words)
    if indices == list(range(sizes[axis])):
        return words
    kind = like(words, element_of(words), resized(sizes, axis, len(indices)))
    return b.op(
        "tpu.gather", kind, words, indices=ir.DenseI32ArrayAttr.get(indices), dimension=f"{axis % len(sizes)} : i32"
    )


def _rolled(b: Builder, words: ir.Value, axis: int, amount: ir.Value, least: int) -> ir.Value:
    """With the axis padded to whole tiles, and to at least so many entries. The amount may be negative."""
    sizes = shape_of(words)
    size = _whole(max(sizes[axis], least), {-2: SUBLANES, -1: LANES}.get(axis, 1))
    amount = b("remsi", b("addi", amount, size * math.ceil(least / size) + size), size)
    words = padded(b, words, axis, size)
    return b.op("tpu.dynamic_rotate", words.type, words, amount, dimension=f"{axis % len(sizes)} : si32")
