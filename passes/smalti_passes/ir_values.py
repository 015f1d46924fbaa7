"""Questions about values, types and attributes that several passes ask."""

from jaxlib.mlir import ir


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """The op that makes the value, if it has one of these names or none are given."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) or (names and owner.name not in names) else owner.operation


def is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def element_of(kind: ir.Type) -> ir.Type:
    return kind.element_type if isinstance(kind, ir.ShapedType) else kind


def case_of(attribute: ir.Attribute | str) -> str:
    """Of an enumeration: "add" for `#vector.kind<add>`, and "LT" for `#stablehlo<comparison_direction LT>`."""
    return str(attribute).rstrip(">").replace("<", " ").rpartition(" ")[2]


def memory_space(memref: ir.Type | str) -> str:
    """Such as "vmem", "smem", "hbm" or "any". A kernel's memref that names none is in VMEM."""
    return space_attribute(memref).partition("<")[2].partition(",")[0].rstrip(">")


def space_attribute(memref: ir.Type | str) -> str:
    return f"#tpu.memory_space<{str(memref).partition('#tpu.memory_space<')[2].partition('>')[0] or 'vmem'}>"
