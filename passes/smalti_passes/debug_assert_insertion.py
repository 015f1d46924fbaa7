"""Run-time checks on what a kernel's author promises: that accesses are in bounds, and that multiples are multiples."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from jaxlib.mlir import ir

from smalti.framework import Pass, PassError, source_line, walk, warning
from smalti.layout import LOWERED
from smalti_passes.ir_values import producer
from smalti_passes.op_groups import INTEGER_TESTS

Scalar: TypeAlias = int | ir.Value

# The position of the ref among the operands. Its indices follow it, and what is stored comes first.
_ACCESSES = {
    **dict.fromkeys(["memref.load", "vector.load", "tpu.vector_load", "tpu.strided_load", "tpu.memref_slice"], 0),
    **dict.fromkeys(["memref.store", "vector.store", "tpu.vector_store", "tpu.strided_store"], 1),
}


class DebugAssertInsertion(Pass):
    """Adds run-time assertions: `bounds` for loads, stores and slices of refs, `multiples` for pl.multiple_of."""

    name = "debug-assert-insertion"
    anchor = "func.func"
    checks: tuple[Literal["bounds", "multiples"], ...] = ("bounds",)

    def run(self, op: ir.Operation) -> None:
        if LOWERED in op.attributes:
            raise PassError(op, "the kernel is lowered already: run debug-assert-insertion before apply-vector-layout")
        for inner in walk(op):
            # Pallas puts a load in front of every store, which nothing uses.
            if inner.results and not any(True for result in inner.results for _ in result.uses):
                continue
            if inner.name in _ACCESSES and "bounds" in self.checks:
                with ir.InsertionPoint(inner), inner.location:
                    _check_bounds(inner)
            elif inner.name == "tpu.assume_multiple" and "multiples" in self.checks:
                with ir.InsertionPoint(inner), inner.location:
                    multiple = inner.attributes["multiple"].value
                    remainder = _arithmetic("remsi", _scalar(inner.operands[0]), multiple)
                    _assert(inner, _compare("eq", remainder, 0), f"the value is not a multiple of {multiple}")


def _check_bounds(op: ir.Operation) -> None:
    position = _ACCESSES[op.name]
    ref = op.operands[position]
    starts = [_scalar(index) for index in list(op.operands)[position + 1 : position + 1 + ref.type.rank]]
    for axis, (start, extent, size) in enumerate(zip(starts, _extents(op, len(starts)), _sizes(ref), strict=True)):
        message = f"{op.name} is out of bounds in dimension {axis}" + (
            f", of size {size}" if isinstance(size, int) else ""
        )
        if isinstance(start, int) and isinstance(extent, int) and isinstance(size, int):
            if 0 <= start <= size - extent:
                continue
            warning(op, f"{message}, whenever it runs")
        inside = _compare("sle", 0, start)
        if size is not None:
            last = (
                size - extent
                if isinstance(size, int) and isinstance(extent, int)
                else _arithmetic("subi", size, extent)
            )
            inside = _arithmetic("andi", inside, _compare("sle", start, last))
        _assert(op, inside, message)


def _extents(op: ir.Operation, rank: int) -> Sequence[Scalar]:
    """How far the access reaches along each axis."""
    if op.name == "tpu.memref_slice":
        return list(_slice_sizes(op))
    accessed = (op.results[0] if op.results else op.operands[0]).type
    shape = accessed.shape if isinstance(accessed, ir.VectorType) else []
    strides = list(op.attributes.get("strides", [])) or [1] * rank
    return [(size - 1) * stride + 1 for size, stride in zip([1] * (rank - len(shape)) + shape, strides, strict=True)]


def _slice_sizes(op: ir.Operation) -> Iterator[Scalar]:
    sliced = op.results[0].type
    dynamic = iter(list(op.operands)[1 + sliced.rank :])
    return (next(dynamic) if sliced.is_dynamic_dim(axis) else size for axis, size in enumerate(sliced.shape))


def _sizes(ref: ir.Value) -> Sequence[Scalar | None]:
    """A size that is not static is known where the ref is a slice."""
    if (slicing := producer(ref, "tpu.memref_slice")) is not None:
        return list(_slice_sizes(slicing))
    return [None if ref.type.is_dynamic_dim(axis) else size for axis, size in enumerate(ref.type.shape)]


def _scalar(value: ir.Value) -> Scalar:
    """A constant, or an i32: the chip's scalar unit has no other integers."""
    owner = producer(value)
    if owner is not None and owner.name == "arith.constant":
        return owner.attributes["value"].value
    if not isinstance(value.type, ir.IndexType):
        return value
    if owner is not None and owner.name == "arith.index_cast" and owner.operands[0].type == _integer(32):
        return _scalar(owner.operands[0])
    return ir.Operation.create("arith.index_cast", [_integer(32)], [value]).result


def _integer(width: int) -> ir.Type:
    return ir.IntegerType.get_signless(width)


def _value(scalar: Scalar) -> ir.Value:
    if not isinstance(scalar, int):
        return scalar
    number = ir.IntegerAttr.get(_integer(32), scalar)
    return ir.Operation.create("arith.constant", [_integer(32)], attributes={"value": number}).result


def _arithmetic(name: str, left: Scalar, right: Scalar) -> ir.Value:
    operands = [_value(left), _value(right)]
    return ir.Operation.create(f"arith.{name}", [operands[0].type], operands).result


def _compare(predicate: str, left: Scalar, right: Scalar) -> ir.Value:
    attributes = {"predicate": ir.IntegerAttr.get(_integer(64), INTEGER_TESTS.index(predicate))}
    return ir.Operation.create("arith.cmpi", [_integer(1)], [_value(left), _value(right)], attributes).result


def _assert(op: ir.Operation, condition: ir.Value, message: str) -> None:
    line = source_line(op.location)
    text = ir.StringAttr.get(f"{message} at {line}" if line else message)
    ir.Operation.create("cf.assert", [], [condition], {"msg": text})
