"""The table of rewrites, and a builder that applies them to each op that it makes."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir

from smalti.framework import Rules
from smalti.targets import Target
from smalti_passes.ir_values import element_of, is_vector
from smalti_passes.op_groups import FLOAT_TESTS, INTEGER_TESTS

Rewrite = Callable[["Builder", ir.Operation], "ir.Value | Sequence[ir.Value] | None"]
"""Gives what replaces the op's results, or None to keep the op."""

REWRITES: Rules[Rewrite] = Rules("canonicalize-mosaic")


def element(value: ir.Value) -> ir.Type:
    return element_of(value.type)


def is_float(value: ir.Value) -> bool:
    return isinstance(element(value), ir.FloatType)


def width(value: ir.Value) -> int:
    """An index counts as a word."""
    return getattr(element(value), "width", 32)


def shape(value: ir.Value) -> list[int]:
    return value.type.shape if is_vector(value) else []


def predicate(op: ir.Operation) -> str:
    return (FLOAT_TESTS if op.name == "arith.cmpf" else INTEGER_TESTS)[op.attributes["predicate"].value]


def like(value: ir.Value, kind: "str | ir.Type", sizes: Sequence[int] | None = None) -> ir.Type:
    """The value's type with other elements, and perhaps another shape."""
    kind = ir.Type.parse(kind) if isinstance(kind, str) else kind
    if sizes is None and not is_vector(value):
        return kind
    return ir.VectorType.get(list(value.type.shape if sizes is None else sizes), kind)


def attributes_of(op: ir.Operation) -> dict[str, ir.Attribute]:
    return {name: op.attributes[name] for name in op.attributes}


class Builder:
    """Where an operand may be a number, it stands for a constant of the other operand's type."""

    def __init__(self, chip: Target) -> None:
        self.chip = chip
        self._op: ir.Operation | None = None

    def legalized(self, op: ir.Operation) -> Sequence[ir.Value]:
        rewrite = REWRITES.get(op.name)
        if rewrite is None:
            return op.results
        outer, self._op = self._op, op
        made, self._op = rewrite(self, op), outer
        if made is None:
            return op.results
        results = [made] if isinstance(made, ir.Value) else made
        for old, new in zip(op.results, results, strict=True):
            old.replace_all_uses_with(new)
        op.erase()
        return results

    def create(self, name: str, types: Sequence[ir.Type], operands: Sequence[ir.Value], attributes: Any) -> Any:
        """An attribute may be given as its text."""
        assert self._op is not None
        parsed = {
            key: ir.Attribute.parse(value) if isinstance(value, str) else value for key, value in attributes.items()
        }
        point, location = ir.InsertionPoint(self._op), self._op.location
        return self.legalized(
            ir.Operation.create(name, list(types), list(operands), parsed, loc=location, ip=point).operation
        )

    def op(self, name: str, type_: ir.Type, *operands: ir.Value, **attributes: Any) -> ir.Value:
        return self.create(name, [type_], operands, attributes)[0]

    def again(self, op: ir.Operation, type_: ir.Type, *operands: ir.Value) -> ir.Value:
        """The same op with other operands."""
        return self.create(op.name, [type_], operands, attributes_of(op))[0]

    def constant(self, type_: ir.Type, number: float) -> ir.Value:
        kind = element_of(type_)
        if isinstance(kind, ir.FloatType):
            value = ir.FloatAttr.get(kind, number)
        else:
            half = 1 << getattr(kind, "width", 32) - 1
            value = ir.IntegerAttr.get(kind, (int(number) + half) % (2 * half) - half)
        return self.op(
            "arith.constant", type_, value=value if kind == type_ else ir.DenseElementsAttr.get_splat(type_, value)
        )

    def _alike(self, *operands: "ir.Value | float") -> list[ir.Value]:
        type_ = next(operand.type for operand in operands if isinstance(operand, ir.Value))
        return [operand if isinstance(operand, ir.Value) else self.constant(type_, operand) for operand in operands]

    def __call__(self, name: str, *operands: "ir.Value | float") -> ir.Value:
        """An op of `arith`, unless it names its dialect, whose result has its operands' type."""
        values = self._alike(*operands)
        return self.op(name if "." in name else f"arith.{name}", values[0].type, *values)

    def compare(self, test: str, left: ir.Value, right: "ir.Value | float") -> ir.Value:
        name, tests = ("arith.cmpf", FLOAT_TESTS) if is_float(left) else ("arith.cmpi", INTEGER_TESTS)
        return self.op(name, like(left, "i1"), *self._alike(left, right), predicate=f"{tests.index(test)} : i64")

    def select(self, mask: ir.Value, chosen: "ir.Value | float", other: "ir.Value | float") -> ir.Value:
        values = self._alike(chosen, other)
        return self.op("arith.select", values[0].type, mask, *values)

    def cast(self, name: str, value: ir.Value, kind: "str | ir.Type") -> ir.Value:
        type_ = like(value, kind)
        return value if type_ == value.type else self.op(f"arith.{name}", type_, value)

    def widened(self, value: ir.Value, unsigned: bool = False) -> ir.Value:
        """The same numbers as f32 or i32."""
        if is_float(value):
            return self.cast("extf", value, "f32")
        return self.cast("extui" if unsigned else "extsi", value, "i32")

    def narrowed(self, value: ir.Value, kind: "str | ir.Type") -> ir.Value:
        return self.cast("truncf" if is_float(value) else "trunci", value, kind)

    def bits(self, value: ir.Value) -> ir.Value:
        """Each element's bits, in the low bits of an i32."""
        return self.widened(self.cast("bitcast", value, f"i{width(value)}"), unsigned=True)

    def from_bits(self, bits: ir.Value, kind: ir.Type) -> ir.Value:
        return self.cast("bitcast", self.narrowed(bits, f"i{kind.width}"), kind)

    def reshape(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        if not is_vector(value):
            return self.broadcast(value, sizes)
        return (
            value
            if shape(value) == list(sizes)
            else self.op("vector.shape_cast", like(value, element(value), sizes), value)
        )

    def broadcast(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        type_ = like(value, element(value), sizes)
        return value if type_ == value.type else self.op("vector.broadcast", type_, value)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return value
        type_ = like(value, element(value), [shape(value)[axis] for axis in order])
        return self.op("tpu.transpose", type_, value, permutation=ir.DenseI64ArrayAttr.get(list(order)))

    def slice(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        sizes, rank = shape(value), len(shape(value))
        if stop - start == sizes[axis]:
            return value
        offsets, sizes[axis] = [start * (at == axis % rank) for at in range(rank)], stop - start
        bounds = {"offsets": str(offsets), "sizes": str(sizes), "strides": str([1] * rank)}
        return self.op("vector.extract_strided_slice", like(value, element(value), sizes), value, **bounds)
