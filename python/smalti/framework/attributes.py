"""Attributes that the bindings give only as text."""

from jaxlib.mlir import ir


def case_of(attribute: ir.Attribute) -> str:
    """Of an enumeration: "add" for `#vector.kind<add>`."""
    return str(attribute).rpartition("<")[2].rstrip(">")
