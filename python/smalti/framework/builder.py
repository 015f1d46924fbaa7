"""A builder that creates ops with less ceremony than MLIR's bindings."""

from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir

from smalti.framework.values import (
    FLOAT_TESTS,
    INTEGER_TESTS,
    attributes_of,
    element_of,
    is_float,
    is_vector,
    like,
    shape_of,
    width_of,
)


class Builder:
    """Creates ops just before a given op, with that op's location.

        b = Builder(op)
        relu = b.select(b.compare("ogt", x, 0), x, 0)

    A number in place of an operand becomes a constant of the other operand's type. An attribute or an element type may
    be given as text. A call that would change nothing, such as a cast to the same type, creates no op.
    """

    def __init__(self, before: ir.Operation) -> None:
        self.before = before
        self.made: list[ir.Operation] = []

    def create(
        self,
        name: str,
        types: Sequence[ir.Type],
        operands: Sequence[ir.Value],
        attributes: Mapping[str, "ir.Attribute | str"],
    ) -> Sequence[ir.Value]:
        """Creates any op, and returns its results."""
        parsed = {key: ir.Attribute.parse(own) if isinstance(own, str) else own for key, own in attributes.items()}
        point, location = ir.InsertionPoint(self.before), self.before.location
        op = ir.Operation.create(name, list(types), list(operands), parsed, loc=location, ip=point).operation
        self.made.append(op)
        return op.results  # type: ignore[no-any-return]

    def op(self, name: str, type_: ir.Type, *operands: ir.Value, **attributes: "ir.Attribute | str") -> ir.Value:
        """Creates an op with one result, and returns the result."""
        return self.create(name, [type_], operands, attributes)[0]

    def again(self, op: ir.Operation, type_: ir.Type, *operands: ir.Value) -> ir.Value:
        """Creates a copy of `op` with other operands and another result type."""
        return self.create(op.name, [type_], operands, attributes_of(op))[0]

    def constant(self, type_: ir.Type, number: float) -> ir.Value:
        """Creates a scalar constant, or a splat. An integer wraps around to fit the type."""
        kind = element_of(type_)
        if isinstance(kind, ir.FloatType):
            value = ir.FloatAttr.get(kind, number)
        else:
            half = 1 << width_of(kind) - 1
            value = ir.IntegerAttr.get(kind, (int(number) + half) % (2 * half) - half)
        return self.op(
            "arith.constant", type_, value=value if kind == type_ else ir.DenseElementsAttr.get_splat(type_, value)
        )

    def _as_values(self, *operands: "ir.Value | float") -> list[ir.Value]:
        """Turns the numbers among the operands into constants of the others' type."""
        type_ = next((operand.type for operand in operands if isinstance(operand, ir.Value)), None)
        if type_ is None:
            raise TypeError("one operand must be a value, to give the numbers their type; use constant(type, number)")
        return [operand if isinstance(operand, ir.Value) else self.constant(type_, operand) for operand in operands]

    def __call__(self, name: str, *operands: "ir.Value | float") -> ir.Value:
        """Creates an op whose result has its operands' type. A name without a dialect is taken from `arith`."""
        values = self._as_values(*operands)
        return self.op(name if "." in name else f"arith.{name}", values[0].type, *values)

    def compare(self, test: str, left: "ir.Value | float", right: "ir.Value | float") -> ir.Value:
        """Creates an `arith.cmpi` or `arith.cmpf` with the predicate `test`, such as "slt" or "oge"."""
        values = self._as_values(left, right)
        name, tests = ("arith.cmpf", FLOAT_TESTS) if is_float(values[0]) else ("arith.cmpi", INTEGER_TESTS)
        return self.op(name, like(values[0], "i1"), *values, predicate=f"{tests.index(test)} : i64")

    def select(self, mask: ir.Value, chosen: "ir.Value | float", other: "ir.Value | float") -> ir.Value:
        values = self._as_values(chosen, other)
        return self.op("arith.select", values[0].type, mask, *values)

    def cast(self, name: str, value: ir.Value, kind: "str | ir.Type") -> ir.Value:
        """Converts the elements to the type `kind` with the op `arith.<name>`."""
        type_ = like(value, kind)
        return value if type_ == value.type else self.op(f"arith.{name}", type_, value)

    def widened(self, value: ir.Value, unsigned: bool = False) -> ir.Value:
        """Extends the elements to f32 or i32."""
        if is_float(value):
            return self.cast("extf", value, "f32")
        return self.cast("extui" if unsigned else "extsi", value, "i32")

    def narrowed(self, value: ir.Value, kind: "str | ir.Type") -> ir.Value:
        """Rounds or truncates the elements to the type `kind`."""
        return self.cast("truncf" if is_float(value) else "trunci", value, kind)

    def bits(self, value: ir.Value) -> ir.Value:
        """Returns each element's bits, in the low bits of an i32."""
        return self.widened(self.cast("bitcast", value, f"i{width_of(value)}"), unsigned=True)

    def from_bits(self, bits: ir.Value, kind: ir.Type) -> ir.Value:
        """Returns the elements of type `kind` that have these bits. This is the reverse of `bits`."""
        return self.cast("bitcast", self.narrowed(bits, f"i{kind.width}"), kind)

    def scalar(self, value: ir.Value) -> ir.Value:
        """Returns the first element of a vector, or a scalar as it is."""
        if not is_vector(value):
            return value
        first = ir.DenseI64ArrayAttr.get([0] * len(shape_of(value)))
        return self.op("vector.extract", element_of(value), value, static_position=first)

    def reshape(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        type_ = like(value, element_of(value), list(sizes))
        if not is_vector(value):
            return self.broadcast(value, sizes)
        return value if type_ == value.type else self.op("vector.shape_cast", type_, value)

    def broadcast(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        type_ = like(value, element_of(value), list(sizes))
        return value if type_ == value.type else self.op("vector.broadcast", type_, value)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return value
        type_ = like(value, element_of(value), [shape_of(value)[axis] for axis in order])
        return self.op("tpu.transpose", type_, value, permutation=ir.DenseI64ArrayAttr.get(list(order)))

    def slice(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        """Returns the entries from `start` up to `stop` along one axis."""
        sizes = shape_of(value)
        if stop - start == sizes[axis]:
            return value
        offsets = [0] * len(sizes)
        offsets[axis] = start
        sizes[axis] = stop - start
        bounds = {"offsets": str(offsets), "sizes": str(sizes), "strides": str([1] * len(sizes))}
        return self.op("vector.extract_strided_slice", like(value, element_of(value), sizes), value, **bounds)

    def iota(self, sizes: Sequence[int], axis: int) -> ir.Value:
        """Returns an i32 vector that holds each element's index along the axis."""
        type_ = ir.VectorType.get(list(sizes), ir.IntegerType.get_signless(32))
        return self.op("tpu.iota", type_, dimensions=f"array<i32: {axis}>")

    def reduce(self, kind: str, value: ir.Value, start: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Creates a `vector.multi_reduction` of this kind. `start` is the accumulator, and has the result's type."""
        attributes = {"kind": f"#vector.kind<{kind}>", "reduction_dims": ir.DenseI64ArrayAttr.get(list(axes))}
        return self.op("vector.multi_reduction", start.type, value, start, **attributes)
