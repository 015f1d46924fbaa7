"""Gives the user's line to the ops of JAX's own functions, while an interceptor is active.

An equation inside `jax.nn.softmax` or `emit_pipeline` knows only JAX's frames, and Pallas drops those of its caller.
"""

from collections.abc import Callable

from jaxlib.mlir import ir

from smalti.compat.interceptors import Interceptor, while_intercepting
from smalti.compat.patches import Attribute, Patch
from smalti.framework import source_line

__all__ = ["PATCHES"]

_PALLAS_LOWERING = "jax._src.pallas.mosaic.lowering"


def _location_with_caller(
    original: Callable[..., ir.Location], _: Interceptor, ctx: object, *args: object, **kwargs: object
) -> ir.Location:
    """Returns an equation's location. In a kernel, that of the enclosing loop, branch or call is its caller."""
    location = original(ctx, *args, **kwargs)
    is_in_kernel = any(base.__module__ == _PALLAS_LOWERING for base in type(ctx).__mro__)
    if not is_in_kernel:
        return location
    caller = ir.Location.current
    return ir.Location.callsite(location, [caller]) if caller and source_line(caller) else location


def _emit_without_line(
    original: Callable[..., ir.OpView], _: Interceptor, *args: object, **kwargs: object
) -> ir.OpView:
    """Emits a function that Pallas copies to each call. In JAX 0.10.2 all copies would have the first call's line."""
    with ir.Location.unknown():
        return original(*args, **kwargs)


PATCHES = (
    Patch(
        Attribute("jax._src.interpreters.mlir:source_info_to_location"),
        "give your source line to the ops of JAX's own functions",
        while_intercepting(_location_with_caller),
        optional=True,
    ),
    Patch(
        Attribute(f"{_PALLAS_LOWERING}:_emit_detached_func"),
        "give each use of a repeated op its own source line",
        while_intercepting(_emit_without_line),
        optional=True,
    ),
)
