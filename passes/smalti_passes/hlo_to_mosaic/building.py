"""The table of rules, and what they build with."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

from jaxlib.mlir import ir

from smalti.framework import PassError, Rules
from smalti_passes.ir_values import element_of

Kind = Literal["float", "signed", "unsigned", "bool"]


@dataclasses.dataclass(frozen=True)
class Source:
    """An op to rewrite. Its operands are vectors or scalars by now; `tensors` has the types that they had."""

    op: ir.Operation
    tensors: Sequence[ir.Type]

    @property
    def operands(self) -> list[ir.Value]:
        return list(self.op.operands)

    @property
    def type(self) -> ir.Type:
        """The type that the result must have."""
        return mosaic_type(self.op.result.type, self.op)

    def integers(self, attribute: str) -> list[int]:
        return list(self.op.attributes[attribute])


RULES: Rules[Callable[[Source], ir.Value]] = Rules("hlo-to-mosaic")


def mosaic_type(tensor: ir.Type, culprit: ir.Operation) -> ir.Type:
    if not isinstance(tensor, ir.RankedTensorType | ir.UnrankedTensorType):
        return tensor
    if not tensor.has_static_shape or 0 in tensor.shape:
        raise PassError(culprit, f"a value in a kernel needs a static shape that is not empty, unlike {tensor}")
    element = tensor.element_type
    if not isinstance(element, ir.IntegerType | ir.FloatType) or element.width > 32:
        raise PassError(culprit, f"a kernel cannot hold values of type {element}")
    return shaped(tensor.shape, ir.IntegerType.get_signless(element.width) if kind(tensor) != "float" else element)


def kind(tensor: ir.Type) -> Kind:
    element = element_of(tensor)
    if not isinstance(element, ir.IntegerType):
        return "float"
    return "bool" if element.width == 1 else "unsigned" if element.is_unsigned else "signed"


def shaped(shape: Sequence[int], element: ir.Type) -> ir.Type:
    return ir.VectorType.get(list(shape), element) if shape else element


def shape_of(type_: ir.Type) -> list[int]:
    return type_.shape if isinstance(type_, ir.ShapedType) else []


def build(name: str, type_: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [type_], list(operands), attributes).result


def integer(number: int, width: int = 64) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(width), number)


def splat(type_: ir.Type, number: int) -> ir.Value:
    element = element_of(type_)
    value = (ir.IntegerAttr if isinstance(element, ir.IntegerType) else ir.FloatAttr).get(element, number)
    return build(
        "arith.constant", type_, value=ir.DenseElementsAttr.get_splat(type_, value) if shape_of(type_) else value
    )


def reshaped(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    old, type_ = shape_of(value.type), shaped(shape, element_of(value.type))
    if old == list(shape):
        return value
    if not shape:
        return build("vector.extract", type_, value, static_position=ir.DenseI64ArrayAttr.get([0] * len(old)))
    return build("vector.shape_cast" if old else "vector.broadcast", type_, value)


def transposed(value: ir.Value, order: Sequence[int]) -> ir.Value:
    if list(order) == sorted(order):
        return value
    type_ = shaped([value.type.shape[axis] for axis in order], value.type.element_type)
    return build("tpu.transpose", type_, value, permutation=ir.DenseI64ArrayAttr.get(list(order)))


def broadcast(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    type_ = shaped(shape, element_of(value.type))
    return value if value.type == type_ else build("vector.broadcast", type_, value)
