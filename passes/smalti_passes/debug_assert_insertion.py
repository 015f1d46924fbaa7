"""Adds run-time checks that a kernel's accesses are in bounds, and that `pl.multiple_of` tells the truth."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from jaxlib.mlir import ir

from smalti.framework import (
    Builder,
    PassError,
    PatternPass,
    constant_of,
    count,
    pattern,
    producer,
    source_line,
    warning,
)
from smalti.layout import LOWERED
from smalti.mosaic import Trait, ops_with_any
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import access_strides, accessed_shape, slice_sizes
from smalti.mosaic.types import DYNAMIC

Scalar: TypeAlias = int | ir.Value

_SLICE = "tpu.memref_slice"
_ACCESSES = ops_with_any(Trait.LOAD, Trait.STORE, without=(Trait.BY_SUBLANES,))


class DebugAssertInsertion(PatternPass):
    """Adds run-time assertions: `bounds` for loads, stores and slices of refs, `multiples` for pl.multiple_of."""

    name = "debug-assert-insertion"
    repeats = False
    checks: tuple[Literal["bounds", "multiples"], ...] = ("bounds",)

    def run(self, op: ir.Operation) -> None:
        if LOWERED in op.attributes:
            raise PassError(op, "the kernel is lowered already: run debug-assert-insertion before apply-vector-layout")
        PatternPass.run(self, op)

    @pattern(_SLICE, *_ACCESSES)
    def bounds(self, b: Builder, op: ir.Operation) -> ir.Operation | None:
        """Asserts that an access or a slice stays inside its ref."""
        if "bounds" not in self.checks or _is_unused(op):
            return None
        access = Op.alone(op)
        starts = [_scalar(b, index) for index in access.indices]
        extents = [_scalar(b, extent) for extent in _extents(access)]
        for axis, (start, extent, size) in enumerate(zip(starts, extents, _sizes(access.ref), strict=True)):
            _assert_inside(b, axis, start, extent, None if size is None else _scalar(b, size))
        return op if b.made else None

    @pattern("tpu.assume_multiple")
    def multiples(self, b: Builder, op: ir.Operation) -> ir.Operation | None:
        """Asserts that the value is the multiple that it is said to be."""
        if "multiples" not in self.checks or _is_unused(op):
            return None
        multiple = op.attributes["multiple"].value
        remainder = b("remsi", _as_value(b, _word(b, op.operands[0])), multiple)
        _assert(b, b.compare("eq", remainder, 0), f"the value is not a multiple of {multiple}")
        return op


def _is_unused(op: ir.Operation) -> bool:
    """Returns whether the op has results and nothing uses them. Pallas puts such a load before every store."""
    return len(op.results) > 0 and not any(True for result in op.results for _ in result.uses)


def _assert_inside(b: Builder, axis: int, start: Scalar, extent: Scalar, size: Scalar | None) -> None:
    message = f"{b.before.name} is out of bounds in dimension {axis}"
    if isinstance(size, int):
        message += f", of size {size}"
    if isinstance(start, int) and isinstance(extent, int) and isinstance(size, int):
        if 0 <= start <= size - extent:
            return
        warning(b.before, f"{message}, whenever it runs")
    first = _as_value(b, start)
    inside = b.compare("sle", 0, first)
    if size is not None:
        last = size - extent if isinstance(size, int) and isinstance(extent, int) else b("subi", size, extent)
        inside = b("andi", inside, b.compare("sle", first, last))
    _assert(b, inside, message)


def _extents(op: Op) -> Sequence[int | Value]:
    """Returns how far the access reaches along each axis."""
    if op.name == _SLICE:
        return slice_sizes(op)
    return [(size - 1) * stride + 1 for size, stride in zip(accessed_shape(op), access_strides(op), strict=True)]


def _sizes(ref: Value) -> Sequence[int | Value | None]:
    """Returns the ref's sizes. A dynamic one is known only if the ref is a slice."""
    if slicing := producer(ref.ir, _SLICE):
        return slice_sizes(Op.alone(slicing))
    return [None if size == DYNAMIC else size for size in ref.type.shape]


def _scalar(b: Builder, value: int | Value) -> Scalar:
    return value if isinstance(value, int) else _word(b, value.ir)


def _word(b: Builder, value: ir.Value) -> Scalar:
    """Returns an integer as a number or an i32, since the chip's scalar unit has no other integers."""
    if (number := constant_of(value)) is not None:
        return int(number)
    if not isinstance(value.type, ir.IndexType):
        return value
    cast = producer(value, "arith.index_cast")
    if cast and str(cast.operands[0].type) == "i32":
        return _word(b, cast.operands[0])
    return b.cast("index_cast", value, "i32")


def _as_value(b: Builder, scalar: Scalar) -> ir.Value:
    return b.constant(ir.IntegerType.get_signless(32), scalar) if isinstance(scalar, int) else scalar


def _assert(b: Builder, condition: ir.Value, message: str) -> None:
    line = source_line(b.before.location)
    b.create("cf.assert", [], [condition], {"msg": ir.StringAttr.get(f"{message} at {line}" if line else message)})
    count("assertions")
