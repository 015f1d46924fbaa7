"""Host callbacks in programs that are lowered only to be read.

JAX needs the device's runtime to lower a callback. Where that is missing, a custom call stands in for it.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import callback
from jaxlib.mlir import ir

from smalti.compat.interception import current

__all__ = ["STAND_IN", "without_runtime"]

STAND_IN = "host_callback"

_ALLOWED = jax.make_user_context(False)
_emit_for_runtime = callback.emit_python_callback


def without_runtime() -> contextlib.AbstractContextManager[Any]:
    """Allows stand-ins, as an interceptor that takes kernels on every platform does."""
    return _ALLOWED(True)


def _emit(
    ctx: Any, fn: Any, token: Any, operands: Sequence[ir.Value], operand_avals: Any, result_avals: Any, **options: Any
) -> tuple[Any, Any, Any]:
    allowed = _ALLOWED.value or getattr(current(), "everywhere", False)
    if not allowed or ctx.module_context.get_backend(optional=True) is not None:
        return _emit_for_runtime(ctx, fn, token, operands, operand_avals, result_avals, **options)
    rule = jax.ffi.ffi_lowering(STAND_IN, has_side_effect=options["has_side_effect"])
    return rule(ctx.replace(avals_in=operand_avals, avals_out=result_avals), *operands), token, None


callback.emit_python_callback = _emit
