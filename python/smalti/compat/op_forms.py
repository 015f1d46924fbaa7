"""The vreg-level ops whose form differs between the JAX lines. Each form is found by trying it."""

import functools

from jaxlib.mlir import ir

from smalti.compat.dialects import new_context


def _verifies(body: str) -> bool:
    try:
        ir.Module.parse(f"func.func @f(%m: memref<8x128xi32>, %i: index) {{\n{body}\nreturn\n}}", new_context())
    except ir.MLIRError:
        return False
    return True


@functools.cache
def sublane_mask_is_attribute() -> bool:
    """Otherwise `tpu.load` and `tpu.store` take it as an operand."""
    mask = ", ".join(["true"] * 8)
    types = "(memref<8x128xi32>, index, index) -> vector<8x128xi32>"
    return _verifies(f'%0 = "tpu.load"(%m, %i, %i) <{{sublane_mask = array<i1: {mask}>}}> : {types}')


@functools.cache
def reinterpret_cast_segments() -> str:
    """The `operandSegmentSizes` of a `tpu.reinterpret_cast` with no dynamic part."""
    short = "array<i32: 1, 0, 0>"
    types = "(memref<8x128xi32>) -> memref<8x128xf32>"
    if _verifies(f'%0 = "tpu.reinterpret_cast"(%m) <{{operandSegmentSizes = {short}}}> : {types}'):
        return short
    return "array<i32: 1, 0, 0, 0>"
