"""Marks a module whose ops must give JAX's values, even where a chip gives others.

A chip's argmax does not choose the first of equals, and a 7x sums an int8 matmul in f32. The lowering and the executor
do the same, unless the module has this mark. `interpret` sets it for `numerics="exact"`.
"""

from jaxlib.mlir import ir

_EXACT = "smalti.exact"


def mark_exact(module: ir.Operation) -> None:
    module.attributes[_EXACT] = ir.UnitAttr.get(module.context)


def is_exact(op: ir.Operation) -> bool:
    """Returns whether the op is a marked module, or is inside one."""
    while op.name != "builtin.module" and op.parent is not None:
        op = op.parent
    return _EXACT in op.attributes
