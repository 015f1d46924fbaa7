"""Finds the elements that a load or a store touches, by tracing its memref back through every view to a buffer."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smalti.framework import MissingPass, PassError
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.analysis.divisibility import LARGEST_MODULUS, congruence
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import ViewTracer, surviving_axes
from smalti.mosaic.types import DYNAMIC
from smalti.targets import Target
from smalti_passes.vector_layout.mover.moves import BufferLayout, Move, Placed, Unmappable, View, addresses, total

_TRACED = ops_with(Trait.VIEW, without=(Trait.RETILES,))
_TRANSPARENT = ops_with(Trait.SAME_INDICES)


class Offset(NamedTuple):
    """An index that is `static` plus some run-time values. The sum leaves `residue` when divided by `multiple`."""

    static: int = 0
    values: tuple[Value, ...] = ()
    multiple: int = LARGEST_MODULUS
    residue: int = 0

    def plus(self, index: Value) -> "Offset":
        """Returns this offset with another index added."""
        if (number := index.constant) is not None:
            return Offset(self.static + number, self.values, self.multiple, (self.residue + number) % self.multiple)
        multiple, residue = congruence(index)
        multiple = math.gcd(multiple, self.multiple)
        return Offset(self.static, (*self.values, index), multiple, (self.residue + residue) % multiple)


class DynamicOffset(NamedTuple):
    """Says how a run-time offset along one axis turns into rows of words, to add to each address.

    A granule is a distance that the access can move by with no other change. The offset is rounded down to whole
    granules, and what is left over has to be made up by shifting vregs. For example, along the columns of an f32 buffer
    in tiles of (8, 128), the granule is 128 and each adds 8 rows of words. An offset that is only known to be a
    multiple of 32 then has a misalignment of 96.

    Attributes:
        period: A multiple of the granule, for an axis on which granules are evenly spaced only within a tile.
        per_period: The rows of words that each whole period adds.
        per_granule: The rows of words that each further granule adds.
        misalignment: The most that rounding down can leave over, or 0 if the remainder is known at compile time.
        last: The start of the axis's last granule.
        overruns: Whether the access may stick out of the axis, at either end.
    """

    axis: int
    offset: Offset
    granule: int
    period: int
    per_period: int
    per_granule: int
    misalignment: int
    last: int
    overruns: bool


class Ref(NamedTuple):
    """A memref, as a part of a view of a buffer.

    Attributes:
        root: The argument or allocation.
        view: The whole buffer, or the result of the last reshape or bitcast.
        axes: The view's axis for each of the memref's.
        offsets: Where the memref starts, along each axis of the view.
        earlier: The run-time offsets from before the last reshape or bitcast.
    """

    root: Value
    buffer: BufferLayout
    view: View
    axes: tuple[int, ...]
    offsets: tuple[Offset, ...]
    earlier: tuple[DynamicOffset, ...] = ()


def tracer(chip: Target) -> ViewTracer[Ref]:
    """Returns a table that finds the `Ref` for each memref."""
    return ViewTracer(functools.partial(_of_buffer, chip), functools.partial(_through_view, chip), _TRACED)


def _of_buffer(chip: Target, value: Value) -> Ref:
    kind = value.type
    culprit = value.producer.ir if value.producer else value.ir
    tiling, shape = kind.tiling, kind.shape
    if tiling is None:
        raise MissingPass(culprit, "infer-memref-layout")
    if not shape or min(shape) <= 0 or None in tiling.strides:
        raise PassError(culprit, f"vectors are loaded and stored only in buffers of a fixed size, unlike {kind}")
    lanes, tile = chip.lanes, tiling.tile
    packing = 32 // kind.register_bits
    fits = tile[0] % (lanes * packing) == 0 if len(tile) == 1 else len(tile) == 2 and tile[1] == lanes
    if not fits or tile[0] % packing or (packing > 1 and f"({packing},1)" not in kind.text):
        raise PassError(culprit, f"tiles must be {lanes} lanes wide and hold whole words, unlike those of {kind}")
    untiled = len(shape) - len(tile)
    sizes = (1,) * untiled + tile
    between = [(stride or 0) * math.prod(tile) for stride in tiling.strides]
    within = (0,) * untiled + (lanes, 1)[-len(tile) :]
    buffer = BufferLayout(kind.register_bits, tuple(zip(sizes, between, within, strict=True)))
    padded = tuple(count * size for count, size in zip(tiling.tile_counts(shape), sizes, strict=True))
    return Ref(value, buffer, View.of(Placed(buffer), padded), tuple(range(len(shape))), (Offset(),) * len(shape))


def _through_view(chip: Target, ref: Ref, op: Op) -> Ref:
    if op.name in _TRANSPARENT:
        return ref
    if op.name == "tpu.memref_slice":
        return moved(ref, op.indices)
    if op.name == "tpu.memref_squeeze":
        return ref._replace(axes=tuple(ref.axes[axis] for axis in surviving_axes(op)))
    before, after = op.ref.type, op.result.type
    old, new = ref.buffer.bitwidth, after.register_bits
    if before.shape == after.shape and old == new:
        return ref
    if DYNAMIC in (*before.shape, *after.shape):
        raise PassError(op.ir, "a ref of dynamic size cannot be reshaped or bitcast and then loaded or stored")
    view, dynamic = footprint(ref, spans(ref, before.shape, (1,) * len(ref.axes)), op, chip)
    if any(offset.misalignment for offset in dynamic):
        raise PassError(op.ir, "the ref starts at a run-time offset that may lie within a tile; use pl.multiple_of")
    view = view.reshape(before.shape)
    view = view.reshape(after.shape) if old == new else view.repack(32 // old, 32 // new, chip.lanes)
    buffer = ref.buffer._replace(bitwidth=new)
    rank = len(after.shape)
    return Ref(ref.root, buffer, view, tuple(range(rank)), (Offset(),) * rank, (*ref.earlier, *dynamic))


def moved(ref: Ref, indices: Sequence[Value]) -> Ref:
    """Returns the ref that starts at these indices of the given one."""
    offsets = list(ref.offsets)
    for axis, index in zip(ref.axes, indices, strict=True):
        offsets[axis] = offsets[axis].plus(index)
    return ref._replace(offsets=tuple(offsets))


def spans(ref: Ref, sizes: Sequence[int], steps: Sequence[int]) -> list[tuple[int, int]]:
    """Returns an access's size and step along each axis of the ref's view, given those along the memref's axes."""
    found = dict(zip(ref.axes, zip(sizes, steps, strict=True), strict=True))
    return [found.get(axis, (1, 1)) for axis in range(len(ref.offsets))]


def is_out_of_bounds(ref: Ref, spans: Sequence[tuple[int, int]]) -> bool:
    """Returns whether an offset that is known at compile time puts the access outside the buffer."""
    return any(
        not offset.values and not 0 <= offset.static < extent - (size - 1) * step
        for offset, extent, (size, step) in zip(ref.offsets, ref.view.shape, spans, strict=True)
    )


def may_overrun(op: Op) -> bool:
    """Returns whether the op has a mask, or its function allows accesses to stick out of their buffers."""
    return (op.name not in _TRACED and op.mask is not None) or op.scope.overruns


def footprint(ref: Ref, spans: Sequence[tuple[int, int]], op: Op, chip: Target) -> tuple[View, list[DynamicOffset]]:
    """Returns the elements that an access touches if its run-time offsets add nothing, and those offsets.

    An axis whose offset may be misaligned is left whole.
    """
    view = ref.view
    dynamic = []
    overruns = may_overrun(op)
    for axis, (offset, (size, step)) in enumerate(zip(ref.offsets, spans, strict=True)):
        start = offset.static
        reach = (size - 1) * step + 1
        if step < 0 or (not step and size > 1 and not op.results):
            raise PassError(op.ir, f"strides must be positive, not {step}; only a load can have a stride of zero")
        if offset.values:
            found = _find_granule(
                ref.view.move, ref.buffer, axis, offset.multiple, offset.residue, reach, chip.lanes, overruns
            )
            dynamic.append(DynamicOffset(axis, offset, *found, overruns))
            start = offset.residue % dynamic[-1].granule
            if dynamic[-1].misalignment:
                continue
        if not overruns and (start < 0 or start + reach > view.shape[axis]):
            # Unrolling leaves such accesses in branches that are never taken.
            if op.scope.owner is None or reach > view.shape[axis]:
                raise PassError(op.ir, f"the access to indices {start} to {start + reach - 1} is out of bounds")
            start = 0
        view = strided_slice(view, axis, start, size, step)
    return view, dynamic


def strided_slice(view: View, axis: int, start: int, size: int, step: int = 1) -> View:
    """Returns `size` entries along an axis. Those that lie outside the axis may hold anything."""
    extent = view.shape[axis]
    end = start + (size - 1) * step + 1
    if step and start >= 0 and end <= extent:
        return view.take(axis, range(start, end, step))
    indices = (start + number * step for number in range(size))
    return view.take(axis, [index if 0 <= index < extent else -1 for index in indices])


@functools.lru_cache(1 << 10)
def _find_granule(
    chain: Move, buffer: BufferLayout, axis: int, multiple: int, residue: int, reach: int, lanes: int, overruns: bool
) -> tuple[int, int, int, int, int, int]:
    """Finds the smallest granule for an access of this reach. Returns `DynamicOffset`'s fields from there to `last`."""
    extent = chain.shape[axis]
    word_row = lanes * 32 // buffer.bitwidth
    varying = total([term for term in addresses(chain, (buffer,)) if term.shape[axis] > 1], len(chain.shape))
    line = np.moveaxis(varying, axis, 0).reshape(varying.shape[axis], -1)

    def rows_per(step: int, period: int) -> int | None:
        """Returns how many rows of words a step moves on, if that is always the same within a period."""
        moves = (line[step:] - line[:-step])[np.arange(step, len(line)) % period >= step]
        if moves.size and ((moves != moves.flat[0]).any() or moves.flat[0] % word_row):
            return None
        return int(moves.flat[0]) // word_row if moves.size else 0

    powers = [1 << bits for bits in range(extent.bit_length() + 1)]
    for granule in (power for power in powers if power >= min(multiple, powers[-1])):
        misalignment = 0
        if granule > multiple:
            misalignment = min(granule - multiple + residue, granule if overruns else extent - reach)
        if misalignment and extent % granule and granule < extent:
            continue
        needed = reach if misalignment else reach + residue % granule
        for period in (power for power in powers if power >= granule):
            if period > granule and needed > granule:
                break
            per_period, per_granule = rows_per(period, 2 * powers[-1]), rows_per(granule, period)
            if per_period is not None and per_granule is not None:
                return granule, period, per_period, per_granule, misalignment, (extent - 1) // granule * granule
    raise Unmappable(f"no run-time offset fits axis {axis}")
