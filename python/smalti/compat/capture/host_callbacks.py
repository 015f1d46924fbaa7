"""Lowers host callbacks, such as `jax.debug.print`, in programs for a device that is not here.

JAX needs the device's runtime to lower a callback. Where that is missing, a custom call stands in for it.
"""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.core import ShapedArray
from jax.interpreters.mlir import LoweringRuleContext
from jaxlib.mlir import ir

from smalti.compat.interceptors import current
from smalti.compat.patches import Attribute, Patch, apply, wrapped

__all__ = ["PATCHES", "lower_with_stand_ins", "without_runtime"]

_Result = TypeVar("_Result")
_Emitted = tuple[Sequence[ir.Value], ir.Value | None, object]
"""The results, the new token, and an object that must outlive the program."""

_MODULE = "jax._src.callback"
_STAND_IN = "host_callback"
_ALLOWED = jax.make_user_context(False)


def without_runtime() -> contextlib.AbstractContextManager[object]:
    """Allows stand-ins with no interceptor. One that takes kernels on every platform allows them by itself."""
    return _ALLOWED(True)


def lower_with_stand_ins(lower: Callable[[], _Result]) -> _Result:
    """Returns `lower()`. If that fails on a callback, this patches JAX and tries again.

    Few programs have callbacks, and a lowering rule can add one that the jaxpr does not show.
    """
    try:
        return lower()
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if not any(frame.f_globals.get("__name__") == _MODULE for frame, _ in frames):
            raise
    apply(PATCHES)
    return lower()


def _emit_callback(
    original: Callable[..., _Emitted],
    ctx: LoweringRuleContext,
    fn: Callable[..., object],
    token: ir.Value | None,
    operands: Sequence[ir.Value],
    operand_avals: Sequence[ShapedArray],
    result_avals: Sequence[ShapedArray],
    **options: object,
) -> _Emitted:
    is_allowed = _ALLOWED.value or getattr(current(), "everywhere", False)
    if not is_allowed or ctx.module_context.get_backend(optional=True) is not None:
        return original(ctx, fn, token, operands, operand_avals, result_avals, **options)
    rule = jax.ffi.ffi_lowering(_STAND_IN, has_side_effect=options["has_side_effect"])
    return rule(ctx.replace(avals_in=operand_avals, avals_out=result_avals), *operands), token, None


PATCHES = (
    Patch(
        Attribute(f"{_MODULE}:emit_python_callback"),
        "lower host callbacks for a device that is not here",
        wrapped(_emit_callback),
    ),
)
