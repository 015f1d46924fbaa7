"""Finds the form of each vreg-level op that differs between JAX's versions, by trying it in the current context."""

import functools

from jaxlib.mlir import ir


def _verifies(body: str) -> bool:
    try:
        ir.Module.parse(f"func.func @f(%m: memref<8x128xi32>, %i: index) {{\n{body}\nreturn\n}}")
    except ir.MLIRError:
        return False
    return True


@functools.cache
def sublane_mask_is_attribute() -> bool:
    """Returns whether `tpu.load` and `tpu.store` take their mask as an attribute, not an operand."""
    mask = ", ".join(["true"] * 8)
    types = "(memref<8x128xi32>, index, index) -> vector<8x128xi32>"
    return _verifies(f'%0 = "tpu.load"(%m, %i, %i) <{{sublane_mask = array<i1: {mask}>}}> : {types}')


@functools.cache
def reinterpret_cast_segments() -> str:
    """Returns the `operandSegmentSizes` of a `tpu.reinterpret_cast` with no dynamic part."""
    short = "array<i32: 1, 0, 0>"
    types = "(memref<8x128xi32>) -> memref<8x128xf32>"
    if _verifies(f'%0 = "tpu.reinterpret_cast"(%m) <{{operandSegmentSizes = {short}}}> : {types}'):
        return short
    return "array<i32: 1, 0, 0, 0>"


@functools.cache
def reduction_kind(kind: str, element: str) -> str:
    """Returns `tpu.all_reduce`'s attribute for "sum", "max" or "min" of f32 or i32, "arg_max" or "arg_min"."""
    plain, vreg = f"#tpu.reduction_kind<{kind}>", f"vector<8x128x{element}>"
    reduction = f'%1 = "tpu.all_reduce"(%0) <{{dim = 0, kind = {plain}}}> : ({vreg}) -> {vreg}'
    if kind.startswith("arg") or _verifies(f"%0 = arith.constant dense<0x0> : {vreg}\n{reduction}"):
        return plain
    return f"#tpu.reduction_kind<{kind}{'f' if element == 'f32' else 'si'}>"
