"""Holds pinned arrays as plain ones where kernels are emulated. Only XLA's TPU compiler takes them as memrefs."""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir
from jax._src.state import primitives, types
from jaxlib.mlir import ir

from smalti.compat.interception import current

__all__: list[str] = []

_PLATFORMS = contextvars.ContextVar[Sequence[str]]("platforms", default=())
_lower_program, _pinned_type = mlir.lower_jaxpr_to_module, mlir.ir_type_handlers[types.AbstractLinVal]


@functools.wraps(_lower_program)
def _lower_knowing_platforms(*args: Any, **options: Any) -> Any:
    """A type's handler is not told them."""
    token = _PLATFORMS.set(options["platforms"])
    try:
        return _lower_program(*args, **options)
    finally:
        _PLATFORMS.reset(token)


def _is_plain() -> bool:
    return getattr(current(), "everywhere", False) and "tpu" not in _PLATFORMS.get()


def _type(aval: Any) -> ir.Type:
    return ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) if _is_plain() else _pinned_type(aval)


def _rule(original: Any, ctx: Any, operand: ir.Value, **params: Any) -> Sequence[ir.Value]:
    return [operand] if _is_plain() else original(ctx, operand, **params)


mlir.lower_jaxpr_to_module, mlir.ir_type_handlers[types.AbstractLinVal] = _lower_knowing_platforms, _type
for _primitive in (primitives.pin_p, primitives.unpin_p):
    mlir.register_lowering(_primitive, functools.partial(_rule, mlir._lowerings[_primitive].rule))
