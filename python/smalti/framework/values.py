"""Small queries on MLIR's values, types and attributes."""

from jaxlib.mlir import ir

INTEGER_TESTS = "eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"
FLOAT_TESTS = tuple("false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split())  # noqa: SIM905
"""The predicates of `arith.cmpi` and `arith.cmpf`, by their numbers."""


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """Returns the op that defines the value. If names are given, returns None for an op with any other name."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        return None
    op = owner.operation
    return op if not names or op.name in names else None


def constant_of(value: ir.Value) -> int | float | None:
    """Returns the number in a constant scalar, a splat, or a broadcast of either. Returns None for other values."""
    op = producer(value, "arith.constant", "vector.broadcast")
    if op is None:
        return None
    if op.name == "vector.broadcast":
        return constant_of(op.operands[0])
    given = op.attributes["value"]
    if isinstance(given, ir.DenseElementsAttr) and given.is_splat:
        given = given.get_splat_value()
    return getattr(given, "value", None)


def is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def element_of(typed: "ir.Value | ir.Type") -> ir.Type:
    """Returns the element type of a vector or a memref, or a scalar's own type."""
    kind = typed.type if isinstance(typed, ir.Value) else typed
    return kind.element_type if isinstance(kind, ir.ShapedType) else kind


def shape_of(typed: "ir.Value | ir.Type") -> list[int]:
    """Returns the shape of a vector or a memref, or [] for a scalar."""
    kind = typed.type if isinstance(typed, ir.Value) else typed
    return kind.shape if isinstance(kind, ir.ShapedType) else []


def width_of(typed: "ir.Value | ir.Type") -> int:
    """Returns the width of an element in bits. An index counts as 32."""
    return getattr(element_of(typed), "width", 32)


def is_float(typed: "ir.Value | ir.Type") -> bool:
    return isinstance(element_of(typed), ir.FloatType)


def like(typed: "ir.Value | ir.Type", element: "str | ir.Type", shape: "list[int] | None" = None) -> ir.Type:
    """Returns the same scalar or vector type with another element type, and with another shape if one is given."""
    kind = typed.type if isinstance(typed, ir.Value) else typed
    element = ir.Type.parse(element) if isinstance(element, str) else element
    if shape is None and not isinstance(kind, ir.VectorType):
        return element
    return ir.VectorType.get(kind.shape if shape is None else shape, element)


def attributes_of(op: ir.Operation) -> dict[str, ir.Attribute]:
    own = op.attributes
    return {name: own[name] for name in own}


def predicate_of(op: ir.Operation) -> str:
    """Returns the predicate of an `arith.cmpi` or `arith.cmpf`, such as "slt"."""
    return (FLOAT_TESTS if op.name == "arith.cmpf" else INTEGER_TESTS)[op.attributes["predicate"].value]


def case_of(attribute: "ir.Attribute | str") -> str:
    """Returns an enum's case: "add" for `#vector.kind<add>`, "LT" for `#stablehlo<comparison_direction LT>`."""
    return str(attribute).rstrip(">").replace("<", " ").rpartition(" ")[2]
