"""Gives the user's line to the ops of JAX's own functions, while an interceptor is active.

An equation inside `jax.nn.softmax` or `emit_pipeline` knows only JAX's frames, and Pallas drops those of its caller.
"""

from typing import Any

from jaxlib.mlir import ir

from smalti.compat.interception import wrap
from smalti.framework import source_line

# isort: split
from jax._src.interpreters import mlir
from jax._src.pallas.mosaic import lowering

_jax_location = mlir.source_info_to_location


@wrap(mlir, "source_info_to_location")
def _location(_: Any, ctx: Any, *args: Any, **kwargs: Any) -> ir.Location:
    location = _jax_location(ctx, *args, **kwargs)
    if not isinstance(ctx, lowering.LoweringContext) or source_line(location):
        return location
    caller = ir.Location.current
    return ir.Location.callsite(location, [caller]) if caller and source_line(caller) else location


_jax_detached = lowering._emit_detached_func


@wrap(lowering, "_emit_detached_func")
def _detached(_: Any, *args: Any, **kwargs: Any) -> Any:
    """Pallas copies such a function to each of its calls. In JAX 0.10.2 all copies would have the first one's line."""
    with ir.Location.unknown():
        return _jax_detached(*args, **kwargs)
