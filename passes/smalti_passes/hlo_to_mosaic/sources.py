"""Holds the table of rules, and describes the op that a rule rewrites."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

from jaxlib.mlir import ir

from smalti.framework import Builder, PassError, Rules
from smalti.framework.values import element_of

Kind = Literal["float", "signed", "unsigned", "bool"]


@dataclasses.dataclass(frozen=True)
class HloOp:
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


RULES: Rules[Callable[[Builder, HloOp], ir.Value]] = Rules("hlo-to-mosaic")


def mosaic_type(tensor: ir.Type, culprit: ir.Operation) -> ir.Type:
    """Returns the vector or scalar type for a tensor type. Raises PassError if a kernel cannot hold it."""
    if not isinstance(tensor, ir.RankedTensorType | ir.UnrankedTensorType):
        return tensor
    if not tensor.has_static_shape or 0 in tensor.shape:
        raise PassError(culprit, f"a value in a kernel needs a static shape that is not empty, unlike {tensor}")
    element = tensor.element_type
    if not isinstance(element, ir.IntegerType | ir.FloatType) or element.width > 32:
        raise PassError(culprit, f"a kernel cannot hold values of type {element}")
    return shaped(tensor.shape, ir.IntegerType.get_signless(element.width) if kind(tensor) != "float" else element)


def kind(tensor: ir.Type) -> Kind:
    """Returns the kind of a tensor's elements."""
    element = element_of(tensor)
    if not isinstance(element, ir.IntegerType):
        return "float"
    if element.width == 1:
        return "bool"
    return "unsigned" if element.is_unsigned else "signed"


def shaped(shape: Sequence[int], element: ir.Type) -> ir.Type:
    """Returns a vector type, or the scalar type for an empty shape."""
    return ir.VectorType.get(list(shape), element) if shape else element


def reshaped(b: Builder, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Reshapes a value. An empty shape gives a scalar."""
    return b.reshape(value, shape) if shape else b.scalar(value)


def broadcast(b: Builder, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Broadcasts a value, unless the shape is empty."""
    return b.broadcast(value, shape) if shape else value
