"""Defines `insert-guards`, which lets the executor check a kernel's accesses as they were written."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.executor.accesses import ALLOCATIONS, LOADS, STORES
from smalti.executor.buffers import whole_tiles
from smalti.executor.guards import PADDED, UNKNOWN_BUFFER, Guard, argument_name, scoped_name
from smalti.executor.masks import Mask, Masks
from smalti.executor.program import array_type
from smalti.executor.refs import AxisRange
from smalti.framework import Builder, PassError, TargetPass, count
from smalti.framework.values import like
from smalti.layout import LOWERED, OVERRUNS
from smalti.mosaic import Graph, Trait, ops_with
from smalti.mosaic.analysis import Interval, Ranges
from smalti.mosaic.cores import CoreKind, core_kind
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.kernel import kernels_of
from smalti.mosaic.refs import access_strides, accessed_shape, buffer_of, slice_sizes, surviving_axes, views_of
from smalti.mosaic.types import DYNAMIC

_SLICE = "tpu.memref_slice"
_PAD = "tpu.memref_pad"
_REINTERPRETS, _RETILES = ops_with(Trait.REINTERPRETS), ops_with(Trait.RETILES)


@dataclasses.dataclass(frozen=True)
class _Extent:
    """How an access lies along one axis: `size` elements, `step` apart, from the sum of `starts`.

    `axis` is the axis of the access's own ref, or None if a view has squeezed or reshaped it away.
    """

    starts: tuple[Value, ...]
    size: int | Value
    step: int = 1
    axis: int | None = None

    @property
    def length(self) -> int | Value:
        """The distance from its first element to just past its last."""
        return (self.size - 1) * self.step + 1 if isinstance(self.size, int) else self.size


class _Bound(NamedTuple):
    """Says that an extent must lie between zero and `limit`."""

    extent: _Extent
    limit: int | Value

    def as_intervals(self, ranges: Ranges) -> AxisRange:
        """Returns it with an interval in place of each number that is only known at run time."""
        start = sum((ranges[term] for term in self.extent.starts), Interval.of(0))
        length, limit = (x if isinstance(x, int) else ranges[x] for x in (self.extent.length, self.limit))
        return AxisRange(start, length, limit)


class InsertGuards(TargetPass):
    """Puts a guard before each vector load or store that may be out of bounds, for the executor to check.

    Run it first. Folding can merge a masked load with another, or remove an access altogether.
    """

    name = "insert-guards"
    anchor = "func.func"

    only_if_masked: bool = False
    """Leaves a function without guards unless one of those accesses has a mask. Use it if no other pass follows."""
    bounds_checks: bool = True
    """False for a kernel with `disable_bounds_checks`, whose accesses may all leave their buffers."""
    emit: bool = True
    """If not, it only marks what the function's accesses may do, and inserts no guard."""

    def run(self, op: ir.Operation) -> None:
        if core_kind(op) is not CoreKind.TENSOR:  # Nothing lowers its accesses, so they check themselves.
            return
        graph = self.analysis(Graph, op)
        is_kernel = op in kernels_of(op.parent)
        _mark_padded_buffers(graph, is_kernel)
        ranges, finder = Ranges.of(graph), Masks(graph)
        unproven = {}
        for access in filter(_needs_guard, graph.ops):
            bounds = [
                bound for bound in _bounds(access, self.chip.sublanes) if not bound.as_intervals(ranges).surely_fits
            ]
            if bounds and finder.is_live(access):
                unproven[access] = bounds
        masks = {access: mask for access in unproven if (mask := finder.of(access))}
        if not unproven or (not masks and (self.only_if_masked or LOWERED in op.attributes)):
            return
        cannot_fit = any(bound.as_intervals(ranges).cannot_fit for bounds in unproven.values() for bound in bounds)
        if masks or cannot_fit or not self.bounds_checks:
            op.attributes[OVERRUNS] = ir.UnitAttr.get()
        if not self.emit:
            return
        for access, bounds in unproven.items():
            if access not in finder.read_backs:
                guard = Guard(access.name, access in masks, _buffer_name(access.ref, is_kernel))
                _insert(guard, access, bounds, masks.get(access), self.chip.sublanes)
                count("guards")


def _needs_guard(op: Op) -> bool:
    """Returns False for an access to SMEM, which checks itself, and for one that the lowering rejects."""
    if (op.name not in LOADS and op.name not in STORES) or op.ref.type.space == "smem":
        return False
    return DYNAMIC not in buffer_of(op.ref).type.shape


def _buffer_name(memref: Value, is_kernel: bool) -> str:
    buffer = buffer_of(memref)
    if buffer.producer and buffer.producer.name in ALLOCATIONS:
        try:
            return scoped_name(array_type(buffer.type))
        except ValueError as error:
            raise PassError(buffer.producer.ir, str(error)) from None
    if is_kernel and not buffer.producer and not buffer.scope.owner:
        return argument_name(buffer.position)
    return UNKNOWN_BUFFER


def _mark_padded_buffers(graph: Graph, is_kernel: bool) -> None:
    buffers = {buffer_of(op.ref) for op in graph.ops if _reaches_padding(op)}
    if names := sorted({_buffer_name(buffer, is_kernel) for buffer in buffers}):
        graph.function.attributes[PADDED] = ir.ArrayAttr.get([ir.StringAttr.get(name) for name in names])


def _reaches_padding(op: Op) -> bool:
    return op.name == _PAD or (op.name == _SLICE and DYNAMIC in op.result.type.shape)


def _bounds(access: Op, sublanes: int) -> Iterator[_Bound]:
    """Yields what must hold for the access to lie inside its ref, and inside each memref that the ref is a slice of.

    For `x.at[i:i+16][j:j+8]` with 64 rows, those are `j + 8 <= 16` and `i + j + 8 <= 64`.
    """
    shape = accessed_shape(access)
    if 0 in shape:
        return
    steps = access_strides(access)
    extents = [_Extent((index,), shape[axis], steps[axis], axis) for axis, index in enumerate(access.indices)]
    buffer, views = buffer_of(access.ref), views_of(access.ref)
    may_use_padding = False
    for position, view in enumerate(views):
        if view.name in (_SLICE, _PAD):
            sizes = slice_sizes(view) if view.name == _SLICE else view.result.type.shape
            yield from map(_Bound, extents, _with_padding(sizes, buffer, sublanes) if may_use_padding else sizes)
            may_use_padding |= _reaches_padding(view)
        if view.name == _SLICE:
            pairs = zip(extents, view.indices, strict=True)
            extents = [dataclasses.replace(extent, starts=(*extent.starts, start)) for extent, start in pairs]
        elif view.name == "tpu.memref_squeeze":
            kept = dict(zip(surviving_axes(view), extents, strict=True))
            extents = [kept.get(axis, _Extent((), 1)) for axis in range(len(view.ref.type.shape))]
        elif view.name in _REINTERPRETS and not _changes_nothing(view):
            # Its elements can come from anywhere in its source, so all of the source must be in bounds.
            yield from map(_Bound, extents, view.result.type.shape)
            if view.name in _RETILES or DYNAMIC in view.ref.type.shape:
                return
            extents = [_Extent((), size) for size in view.ref.type.shape]
            may_use_padding = any(map(_reaches_padding, views[position + 1 :]))
    whole = buffer.type.shape
    yield from map(_Bound, extents, _with_padding(whole, buffer, sublanes) if may_use_padding else whole)


def _with_padding(sizes: Sequence[int | Value], buffer: Value, sublanes: int) -> list[int | Value]:
    """Returns the sizes of a view, each rounded up to whole tiles if it spans the whole of its axis of the buffer."""
    shape, padded = buffer.type.shape, list(sizes)
    for axis in range(-min(len(shape), len(sizes)), 0):
        if sizes[axis] == shape[axis]:
            padded[axis] = whole_tiles(shape, buffer.type.bits, sublanes)[axis]
    return padded


def _changes_nothing(view: Op) -> bool:
    before, after = view.ref.type, view.result.type
    return view.name not in _RETILES and (before.shape, before.bits) == (after.shape, after.bits)


def _insert(guard: Guard, access: Op, bounds: Sequence[_Bound], mask: Mask | None, sublanes: int) -> None:
    b = Builder((mask.user if mask else access).ir)
    enabled: dict[int | None, tuple[ir.Value, ir.Value]] = {}
    if mask:
        mask_axes = _mask_axes(access, mask.value)
        if not any(bound.extent.axis in mask_axes for bound in bounds):
            # One bound has to follow the mask, so that the guard passes if the mask enables nothing.
            bounds = [*bounds, next(bound for bound in _bounds(access, sublanes) if bound.extent.axis in mask_axes)]
        for axis, mask_axis in mask_axes.items():
            if any(bound.extent.axis == axis for bound in bounds):
                enabled[axis] = _enabled_range(b, mask.value.ir, mask_axis)
    operands = []
    for extent, limit in bounds:
        start, *more = (_as_i32(b, term) for term in extent.starts or [0])
        for term in more:
            start = b("addi", start, term)
        if extent.axis in enabled:
            first, last = (b("muli", end, extent.step) if extent.step != 1 else end for end in enabled[extent.axis])
            start, length = b("addi", start, first), b("addi", b("subi", last, first), 1)
        else:
            length = _as_i32(b, extent.length)
        operands += [start, length, _as_i32(b, limit)]
    b.create("tpu.log", [], operands, {"tag": ir.StringAttr.get(guard.tag)})
    b.made[-1].location = access.ir.location


def _mask_axes(access: Op, mask: Value) -> dict[int, int]:
    """Returns the mask's axis for each axis of the ref along which the access has several elements, or for the last."""
    own = [axis for axis, size in enumerate(accessed_shape(access)) if size != 1]
    theirs = [axis for axis, size in enumerate(mask.shape) if size != 1]
    return dict(zip(own, theirs, strict=True)) or {len(access.indices) - 1: 0}


def _enabled_range(b: Builder, mask: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
    """Returns the first and the last index along `axis` that the mask enables. If there is none, the last is less."""
    shape = mask.type.shape
    index = b.iota(shape, axis)

    def extreme(kind: str, absent: int) -> ir.Value:
        chosen = b.reshape(b.select(mask, index, absent), [1, *shape])
        initial = b.constant(like(index, "i32", [1]), absent)
        return b.scalar(b.reduce(kind, chosen, initial, range(1, len(shape) + 1)))

    return extreme("minsi", shape[axis]), extreme("maxsi", -1)


def _as_i32(b: Builder, value: int | Value) -> ir.Value:
    i32 = ir.IntegerType.get_signless(32)
    if isinstance(value, int):
        return b.constant(i32, value)
    if value.constant is not None:
        return b.constant(i32, value.constant)
    return b.cast("index_cast", value.ir, i32)
