"""The table of rules, and the ops that they rewrite."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

from jaxlib.mlir import ir

from smalti.framework import Builder, PassError, Rules
from smalti.framework.values import element_of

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


RULES: Rules[Callable[[Builder, Source], ir.Value]] = Rules("hlo-to-mosaic")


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


def reshaped(b: Builder, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """A tensor of rank 0 is a scalar."""
    return b.reshape(value, shape) if shape else b.scalar(value)


def broadcast(b: Builder, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    return b.broadcast(value, shape) if shape else value
