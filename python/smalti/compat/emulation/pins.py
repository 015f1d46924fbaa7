"""Holds pinned arrays as plain ones where kernels are emulated. Only XLA's TPU compiler accepts them as memrefs.

Without any one of these patches, a program that pins an array fails to compile, and no other program changes.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import cast

from jax.core import ShapedArray
from jax.interpreters import mlir
from jaxlib.mlir import ir

from smalti.compat.interceptors import current
from smalti.compat.patches import Attribute, LoweringRules, Patch, TableEntry, wrapped, wrapped_rules

__all__ = ["PATCHES"]

_PLATFORMS = contextvars.ContextVar[Sequence[str]]("platforms", default=("tpu",))
"""The platforms of the program that is being lowered. JAX does not tell them to a type's handler."""


def _lower_program(original: Callable[..., object], *args: object, **options: object) -> object:
    token = _PLATFORMS.set(cast(Sequence[str], options["platforms"]))
    try:
        return original(*args, **options)
    finally:
        _PLATFORMS.reset(token)


def _is_emulated() -> bool:
    return getattr(current(), "emulates_chip", False) and "tpu" not in _PLATFORMS.get()


def _pinned_type(original: Callable[[ShapedArray], ir.Type], aval: ShapedArray) -> ir.Type:
    if _is_emulated():
        return ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
    return original(aval)


def _lower_pin(
    original: Callable[..., Sequence[ir.Value]], ctx: mlir.LoweringRuleContext, operand: ir.Value, **params: object
) -> Sequence[ir.Value]:
    return [operand] if _is_emulated() else original(ctx, operand, **params)


_PURPOSE = "interpret programs that pin arrays"
_MLIR = "jax._src.interpreters.mlir"
PATCHES = (
    Patch(Attribute(f"{_MLIR}:lower_jaxpr_to_module"), _PURPOSE, wrapped(_lower_program), optional=True),
    Patch(
        TableEntry(f"{_MLIR}:ir_type_handlers", "jax._src.state.types:AbstractLinVal"),
        _PURPOSE,
        wrapped(_pinned_type),
        optional=True,
    ),
    Patch(LoweringRules("jax._src.state.primitives:pin_p"), _PURPOSE, wrapped_rules(_lower_pin), optional=True),
    Patch(LoweringRules("jax._src.state.primitives:unpin_p"), _PURPOSE, wrapped_rules(_lower_pin), optional=True),
)
