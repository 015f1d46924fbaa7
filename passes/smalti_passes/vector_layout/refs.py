"""What a load or a store touches: its memref traced back, through every view, to a buffer."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smalti.framework import MissingPass, PassError
from smalti.layout import kept_axes
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.types import DYNAMIC
from smalti.targets import Target
from smalti_passes.vector_layout.mover.moves import Buffer, Move, Unmappable, View, addresses, total

_TRACED, _TRANSPARENT = ops_with(Trait.VIEW, without=(Trait.RETILES,)), ops_with(Trait.SAME_INDICES)
_ANY_MULTIPLE = 1 << 20


class Offset(NamedTuple):
    """`static` plus some run-time values. The sum leaves `residue` when divided by `multiple`."""

    static: int = 0
    values: tuple[Value, ...] = ()
    multiple: int = _ANY_MULTIPLE
    residue: int = 0

    def plus(self, index: Value) -> "Offset":
        if (number := index.constant) is not None:
            return Offset(self.static + number, self.values, self.multiple, (self.residue + number) % self.multiple)
        multiple, residue = congruence(index)
        multiple = math.gcd(multiple, self.multiple)
        return Offset(self.static, (*self.values, index), multiple, (self.residue + residue) % multiple)


class Slide(NamedTuple):
    """A run-time offset along one axis, as rows of words to add to the address.

    The offset, less its residue, is rounded down to a multiple of `granule`. Whole `period`s then add `per_period`
    rows each, and the granules left add `per_granule`. `rest` is the most that the rounding can leave.
    """

    axis: int
    offset: Offset
    granule: int
    period: int
    per_period: int
    per_granule: int
    rest: int
    last: int
    """The start of the axis's last granule."""
    overruns: bool
    """The access may stick out of the axis, at either end."""


class Ref(NamedTuple):
    """A memref as a window into a view of a buffer. `axes` has the view's axis for each of the memref's."""

    root: Value
    rows: int
    buffer: Buffer
    view: View
    axes: tuple[int, ...]
    offsets: tuple[Offset, ...]
    slides: tuple[Slide, ...] = ()


def congruence(value: Value, depth: int = 12) -> tuple[int, int]:
    """A power of two, and what the value is sure to leave when divided by it."""
    op = value.producer
    if (number := value.constant) is not None:
        return _ANY_MULTIPLE, number % _ANY_MULTIPLE
    loop = value.scope.owner
    if op is None and loop is not None and loop.name == "scf.for" and value is value.scope.arguments[0] and depth:
        (start, residue), step = congruence(loop.operands[0], depth - 1), congruence(loop.operands[2], depth - 1)
        return (multiple := math.gcd(start, *step)), residue % multiple
    if op is None or not depth:
        return 1, 0
    if op.name == "tpu.assume_multiple":
        return max((math.gcd(op.integer("multiple"), _ANY_MULTIPLE), 0), congruence(op.operands[0], depth - 1))
    if op.name in ("arith.index_cast", "arith.index_castui"):
        return congruence(op.operands[0], depth - 1)
    if op.name not in (
        "arith.addi",
        "arith.subi",
        "arith.muli",
        "arith.shli",
        "arith.minsi",
        "arith.maxsi",
        "arith.select",
    ):
        return 1, 0
    (left, first), (right, second) = (congruence(operand, depth // 2) for operand in op.operands[-2:])
    if op.name == "arith.shli":
        right, second = (_ANY_MULTIPLE, 1 << second) if right == _ANY_MULTIPLE and second < 20 else (1, 0)
    if op.name in ("arith.muli", "arith.shli"):
        multiple, residue = math.gcd(left * right, left * second, right * first, _ANY_MULTIPLE), first * second
    elif op.name in ("arith.addi", "arith.subi"):
        multiple, residue = min(left, right), first + second if op.name == "arith.addi" else first - second
    else:
        multiple, residue = math.gcd(left, right, first - second), first
    return multiple, residue % multiple


def trace(value: Value, chip: Target, known: dict[Value, Ref]) -> Ref:
    if value not in known:
        op = value.producer
        known[value] = (
            _viewed(trace(op.ref, chip, known), op, chip) if op and op.name in _TRACED else _root(value, chip)
        )
    return known[value]


def _root(value: Value, chip: Target) -> Ref:
    kind, culprit = value.type, value.producer.ir if value.producer else value.ir
    tiling, shape, bits = kind.tiling, kind.shape, kind.register_bits
    if tiling is None:
        raise MissingPass(culprit, "infer-memref-layout")
    if not shape or min(shape) <= 0 or None in tiling.strides:
        raise PassError(culprit, f"vectors are loaded and stored only in buffers of a fixed size, unlike {kind}")
    lanes, packing, tile = chip.lanes, 32 // bits, tiling.tile
    fits = tile[0] % (lanes * packing) == 0 if len(tile) == 1 else len(tile) == 2 and tile[1] == lanes
    if not fits or tile[0] % packing or (packing > 1 and f"({packing},1)" not in kind.text):
        raise PassError(culprit, f"tiles must be {lanes} lanes wide and hold whole words, unlike those of {kind}")
    size = math.prod(tile)
    steps = (*((1, 0),) * (len(shape) - len(tile)), *((tile[0], lanes),) * (len(tile) - 1), (tile[-1], 1))
    axes = tuple(
        (step, (stride or 0) * size, within) for (step, within), stride in zip(steps, tiling.strides, strict=True)
    )
    counts = tiling.tile_counts(shape)
    padded = tuple(count * axis[0] for count, axis in zip(counts, axes, strict=True))
    rows = (size + sum((count - 1) * axis[1] for count, axis in zip(counts, axes, strict=True))) // (lanes * packing)
    return Ref(
        value, rows, Buffer(bits, axes), View.of(None, padded), tuple(range(len(shape))), (Offset(),) * len(shape)
    )


def _viewed(ref: Ref, op: Op, chip: Target) -> Ref:
    if op.name in _TRANSPARENT:
        return ref
    before, after = op.ref.type, op.result.type
    if op.name == "tpu.memref_slice":
        return moved(ref, op.indices)
    if op.name == "tpu.memref_squeeze":
        return ref._replace(axes=tuple(ref.axes[axis] for axis in kept_axes(before.shape, after.shape)))
    old, new = ref.buffer.bitwidth, after.register_bits
    if before.shape == after.shape and old == new:
        return ref
    if DYNAMIC in (*before.shape, *after.shape):
        raise PassError(op.ir, "a ref of dynamic size cannot be reshaped or bitcast and then loaded or stored")
    view, slides = window(ref, before.shape, (1,) * len(ref.axes), op, chip)
    if any(slide.rest for slide in slides):
        raise PassError(op.ir, "the ref starts at a run-time offset that may lie within a tile; use pl.multiple_of")
    view = view.reshape(before.shape)
    view = view.reshape(after.shape) if old == new else view.repack(32 // old, 32 // new, chip.lanes)
    buffer, rank = ref.buffer._replace(bitwidth=new), len(after.shape)
    return Ref(ref.root, ref.rows, buffer, view, tuple(range(rank)), (Offset(),) * rank, (*ref.slides, *slides))


def moved(ref: Ref, indices: Sequence[Value]) -> Ref:
    offsets = list(ref.offsets)
    for axis, index in zip(ref.axes, indices, strict=True):
        offsets[axis] = offsets[axis].plus(index)
    return ref._replace(offsets=tuple(offsets))


def is_out_of_bounds(ref: Ref, spans: Sequence[tuple[int, int]]) -> bool:
    """Whether an offset that is known now puts the access outside the buffer."""
    return any(
        not offset.values and not 0 <= offset.static < extent - (size - 1) * step
        for offset, extent, (size, step) in zip(ref.offsets, ref.view.shape, spans, strict=True)
    )


def spans(ref: Ref, sizes: Sequence[int], steps: Sequence[int]) -> list[tuple[int, int]]:
    """The size and the step along each axis of the view."""
    found = dict(zip(ref.axes, zip(sizes, steps, strict=True), strict=True))
    return [found.get(axis, (1, 1)) for axis in range(len(ref.offsets))]


def may_overrun(op: Op) -> bool:
    """Whether the op has a mask, or its function allows accesses to stick out of their buffers."""
    return (op.name not in _TRACED and op.mask is not None) or op.scope.overruns


def window(ref: Ref, sizes: Sequence[int], steps: Sequence[int], op: Op, chip: Target) -> tuple[View, list[Slide]]:
    """The elements at the ref's offsets, if the slides add nothing. An axis whose slide has a rest is whole."""
    view, slides, overruns = ref.view, [], may_overrun(op)
    for axis, (offset, (size, step)) in enumerate(zip(ref.offsets, spans(ref, sizes, steps), strict=True)):
        start, reach = offset.static, (size - 1) * step + 1
        if step < 0 or (not step and size > 1 and not op.results):
            raise PassError(op.ir, f"strides must be positive, not {step}; only a load can have a stride of zero")
        if offset.values:
            found = _slide(
                ref.view.move, ref.buffer, axis, offset.multiple, offset.residue, reach, chip.lanes, overruns
            )
            slides.append(Slide(axis, offset, *found, overruns))
            start = offset.residue % slides[-1].granule
            if slides[-1].rest:
                continue
        if not overruns and (start < 0 or start + reach > view.shape[axis]):
            # Unrolling leaves such accesses in branches that are never taken.
            if op.scope.owner is None or reach > view.shape[axis]:
                raise PassError(op.ir, f"the access to indices {start} to {start + reach - 1} is out of bounds")
            start = 0
        view = taken(view, axis, start, size, step)
    return view, slides


def taken(view: View, axis: int, start: int, size: int, step: int = 1) -> View:
    """Indices that lie outside the axis take nothing."""
    extent, end = view.shape[axis], start + (size - 1) * step + 1
    if step and start >= 0 and end <= extent:
        return view.take(axis, range(start, end, step))
    return view.take(axis, [at if 0 <= at < extent else -1 for at in (start + k * step for k in range(size))])


@functools.lru_cache(1 << 10)
def _slide(
    chain: Move, buffer: Buffer, axis: int, multiple: int, residue: int, reach: int, lanes: int, overruns: bool
) -> tuple[int, int, int, int, int, int]:
    """The finest granule by which a window of this reach can slide with no change but to its first address."""
    extent, word_row = chain.shape[axis], lanes * 32 // buffer.bitwidth
    varying = total([term for term in addresses(chain, (buffer,)) if term.shape[axis] > 1], len(chain.shape))
    line = np.moveaxis(varying, axis, 0).reshape(varying.shape[axis], -1)

    def rows_per(step: int, period: int) -> int | None:
        """How many rows of words a step moves on, if that is always the same within a period."""
        moves = (line[step:] - line[:-step])[np.arange(step, len(line)) % period >= step]
        if moves.size and ((moves != moves.flat[0]).any() or moves.flat[0] % word_row):
            return None
        return int(moves.flat[0]) // word_row if moves.size else 0

    powers = [1 << bits for bits in range(extent.bit_length() + 1)]
    for granule in (power for power in powers if power >= min(multiple, powers[-1])):
        rest = 0 if granule <= multiple else min(granule - multiple + residue, granule if overruns else extent - reach)
        if rest and extent % granule and granule < extent:
            continue
        for period in (power for power in powers if power >= granule):
            if period > granule and (reach if rest else reach + residue % granule) > granule:
                break
            per_period, per_granule = rows_per(period, 2 * powers[-1]), rows_per(granule, period)
            if per_period is not None and per_granule is not None:
                return granule, period, per_period, per_granule, rest, (extent - 1) // granule * granule
    raise Unmappable(f"no run-time offset fits axis {axis}")
