"""Lowers ops that only move elements, by composing views."""

from collections.abc import Sequence

from smalti.framework import PassError
from smalti.layout import RELAYOUT
from smalti.mosaic.graph import Op
from smalti.targets import Target
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import View, materialize
from smalti_passes.vector_layout.mover.shifts import native_layout, shift
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Movement, Rule


@LAYOUT_RULES.register("vector.shape_cast", "tpu.reshape", RELAYOUT)
class Reshape(Movement):
    """Reshapes any shape to any other."""

    def view(self, op: Op, operands: Sequence[View]) -> View:
        return operands[0].reshape(op.result.shape)


@LAYOUT_RULES.register("vector.extract_strided_slice")
class Slice(Movement):
    """Slices at any offsets and sizes."""

    def view(self, op: Op, operands: Sequence[View]) -> View:
        view = operands[0]
        for axis, (start, size) in enumerate(zip(op.integers("offsets"), op.integers("sizes"), strict=True)):
            view = view.take(axis, range(start, start + size))
        return view


@LAYOUT_RULES.register("tpu.concatenate")
class Concatenate(Movement):
    """Joins any parts, along any axis."""

    def view(self, op: Op, operands: Sequence[View]) -> View:
        return View.concatenate(operands, op.integer("dimension"))


@LAYOUT_RULES.register("tpu.repeat")
class Repeat(Movement):
    """Repeats along any axis."""

    def view(self, op: Op, operands: Sequence[View]) -> View:
        axis = op.integer("dimension")
        return operands[0].take(axis, [*range(operands[0].shape[axis])] * op.integer("times"))


@LAYOUT_RULES.register("tpu.gather")
class StaticGather(Movement):
    """Gathers by any indices, along any axis."""

    def view(self, op: Op, operands: Sequence[View]) -> View:
        axis, indices = op.integer("dimension"), op.integers("indices")
        size = operands[0].shape[axis] if 0 <= axis < len(operands[0].shape) else 0
        if not indices or not all(0 <= index < size for index in indices) or len(indices) != op.result.shape[axis]:
            raise PassError(op.ir, "there must be an index for each entry of the result, and each within the source")
        return operands[0].take(axis, indices)


@LAYOUT_RULES.register("vector.extract")
class Extract(Movement):
    """Extracts a scalar or a smaller vector, at any fixed position."""

    def view(self, op: Op, operands: Sequence[View]) -> View:
        view, position = operands[0], op.integers("static_position")
        if len(op.operands) > 1 or min(position, default=0) < 0:
            raise PassError(op.ir, "the position must be known at compile time; load from a ref to index at run time")
        for axis, index in enumerate(position):
            view = view.take(axis, range(index, index + 1))
        return view.reshape(op.result.shape or ())

    def lower(self, op: Op, lowering: Lowering) -> None:
        if op.result.shape is not None:
            return super().lower(op, lowering)
        lowering.vregs.replace(op.result, scalar_of(self.view(op, [lowering.views[op.operands[0]]]), op, lowering))


def scalar_of(view: View, op: Op, lowering: Lowering) -> Node:
    """Returns the one element of a view, as a scalar."""
    vregs = lowering.vregs
    if op.result.element not in ("f32", "i32"):
        raise PassError(
            op.ir, f"a scalar of type {op.result.element} cannot leave a vreg: run canonicalize-mosaic first"
        )
    (vreg,) = materialize(vregs, view.reshape((1, 1)), native_layout(vregs, 32, 2)).vregs
    return vregs.op("vector.extract", vreg, type_=op.result.element, static_position="array<i64: 0, 0>")


@LAYOUT_RULES.register("tpu.dynamic_rotate")
class Rotate(Movement):
    """Rotates along any axis, by any amount, with or without a stride."""

    @classmethod
    def of(cls, op: Op, chip: Target) -> Rule:
        return cls() if op.operands[1].constant is not None else DynamicRotate()

    def view(self, op: Op, operands: Sequence[View]) -> View:
        return _rolled(operands[0], op, op.operands[1].constant or 0)


class DynamicRotate(Rule):
    """Rotates by an amount that is known only at run time, as a shift of the vector repeated twice."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, axis = lowering.vregs, op.integer("dimension")
        view = _rolled(lowering.operand(op, 0).view, op, 0)
        size, amount = view.shape[axis], lowering.scalar(op.operands[1])
        if size.bit_count() == 1:
            start = vregs.arith("andi", vregs.arith("subi", 0, amount), size - 1)
        else:
            start = vregs.arith("remsi", vregs.arith("subi", size, vregs.arith("remsi", amount, size)), size)
        twice = view.take(axis, [*range(size)] * 2)
        lowering.define_view(op.result, shift(vregs, twice, axis, start, size - 1, size))


def _rolled(view: View, op: Op, amount: int) -> View:
    """Rolls a view by a constant, plus the op's stride for each entry along its other axis."""
    axis = op.integer("dimension")
    size, stride = view.shape[axis], op.integer("stride") if op.has("stride") else 0
    if not stride:
        return view.take(axis, [(at - amount) % size for at in range(size)]) if amount % size else view
    other = op.integer("stride_dimension")
    rows = (view.take(other, range(row, row + 1)) for row in range(view.shape[other]))
    turned = [row.take(axis, [(at - amount - stride * n) % size for at in range(size)]) for n, row in enumerate(rows)]
    return View.concatenate(turned, other)
