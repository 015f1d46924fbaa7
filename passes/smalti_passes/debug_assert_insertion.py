"""Run-time checks on what a kernel's author promises: that accesses are in bounds, and that multiples are multiples."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from jaxlib.mlir import ir

from smalti.framework import Builder, Pass, PassError, count, source_line, warning
from smalti.layout import LOWERED
from smalti.mosaic import Graph, Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import slice_sizes
from smalti.mosaic.types import DYNAMIC

Scalar: TypeAlias = int | ir.Value

_SLICE = "tpu.memref_slice"
_LOADS, _STORES = (ops_with(trait, without=(Trait.BY_SUBLANES,)) for trait in (Trait.LOAD, Trait.STORE))


class DebugAssertInsertion(Pass):
    """Adds run-time assertions: `bounds` for loads, stores and slices of refs, `multiples` for pl.multiple_of."""

    name = "debug-assert-insertion"
    anchor = "func.func"
    checks: tuple[Literal["bounds", "multiples"], ...] = ("bounds",)

    def run(self, op: ir.Operation) -> None:
        if LOWERED in op.attributes:
            raise PassError(op, "the kernel is lowered already: run debug-assert-insertion before apply-vector-layout")
        for inner in self.analysis(Graph, op).ops:
            # Pallas puts a load in front of every store, which nothing uses.
            if inner.results and not any(result.uses for result in inner.results):
                continue
            if (inner.name in _LOADS or inner.name in _STORES or inner.name == _SLICE) and "bounds" in self.checks:
                _check_bounds(Builder(inner.ir), inner)
            elif inner.name == "tpu.assume_multiple" and "multiples" in self.checks:
                b, multiple = Builder(inner.ir), inner.integer("multiple")
                remainder = b("remsi", _value(b, _scalar(b, inner.operands[0])), multiple)
                _assert(b, b.compare("eq", remainder, 0), f"the value is not a multiple of {multiple}")


def _check_bounds(b: Builder, op: Op) -> None:
    starts, extents = ([_scalar(b, given) for given in side] for side in (op.indices, _extents(op)))
    for axis, (start, extent, limit) in enumerate(zip(starts, extents, _sizes(op.ref), strict=True)):
        size = None if limit is None else _scalar(b, limit)
        message = f"{op.name} is out of bounds in dimension {axis}" + (
            f", of size {size}" if isinstance(size, int) else ""
        )
        if isinstance(start, int) and isinstance(extent, int) and isinstance(size, int):
            if 0 <= start <= size - extent:
                continue
            warning(op.ir, f"{message}, whenever it runs")
        first = _value(b, start)
        inside = b.compare("sle", 0, first)
        if size is not None:
            last = size - extent if isinstance(size, int) and isinstance(extent, int) else b("subi", size, extent)
            inside = b("andi", inside, b.compare("sle", first, last))
        _assert(b, inside, message)


def _extents(op: Op) -> Sequence[int | Value]:
    """How far the access reaches along each axis."""
    if op.name == _SLICE:
        return slice_sizes(op)
    rank, shape = len(op.indices), (op.result if op.results else op.stored).shape or ()
    strides = (op.has("strides") and op.integers("strides")) or [1] * rank
    return [(size - 1) * stride + 1 for size, stride in zip((1,) * (rank - len(shape)) + shape, strides, strict=True)]


def _sizes(ref: Value) -> Sequence[int | Value | None]:
    """A size that is not static is known where the ref is a slice."""
    if slicing := ref.made_by(_SLICE):
        return slice_sizes(slicing)
    return [None if size == DYNAMIC else size for size in ref.type.shape]


def _scalar(b: Builder, value: int | Value) -> Scalar:
    """A constant, or an i32: the chip's scalar unit has no other integers."""
    if isinstance(value, int):
        return value
    if value.constant is not None:
        return value.constant
    if value.element != "index":
        return value.ir
    if (cast := value.made_by("arith.index_cast")) and cast.operands[0].element == "i32":
        return _scalar(b, cast.operands[0])
    return b.cast("index_cast", value.ir, "i32")


def _value(b: Builder, scalar: Scalar) -> ir.Value:
    return b.constant(ir.IntegerType.get_signless(32), scalar) if isinstance(scalar, int) else scalar


def _assert(b: Builder, condition: ir.Value, message: str) -> None:
    line = source_line(b.before.location)
    b.create("cf.assert", [], [condition], {"msg": ir.StringAttr.get(f"{message} at {line}" if line else message)})
    count("assertions")
