"""Gives a kernel's functions their Python lines. Pallas gives lines only to the ops in them."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.core import DebugInfo, Jaxpr
from jaxlib.mlir import ir

from smalti.framework.locations import is_users

__all__ = ["is_users_function", "kernel_jaxpr", "locate_functions", "remembering_lines"]

_SOURCES: contextvars.ContextVar[tuple[DebugInfo, ...]] = contextvars.ContextVar("sources", default=())
"""Describes the kernel that is being lowered, and then each of its index maps."""


def kernel_jaxpr(params: Mapping[str, Any]) -> Jaxpr:
    """Returns the body of a `pallas_call`, or the first body of a `pl.kernel`, from the primitive's parameters."""
    return params.get("jaxpr") or params["jaxprs"][0]


def is_users_function(source: DebugInfo) -> bool:
    """Returns whether the user wrote the function, and not JAX."""
    return bool(source.func_filename and is_users(source.func_filename))


@contextlib.contextmanager
def remembering_lines(params: Mapping[str, object]) -> Iterator[None]:
    """Keeps the lines of a Pallas primitive's functions for `locate_functions`, while the primitive is lowered."""
    mappings = getattr(params.get("grid_mapping"), "block_mappings", ())
    jaxprs = kernel_jaxpr(params), *(mapping.index_map_jaxpr.jaxpr for mapping in mappings)
    token = _SOURCES.set(tuple(jaxpr.debug_info for jaxpr in jaxprs))
    try:
        yield
    finally:
        _SOURCES.reset(token)


def locate_functions(module: ir.Module) -> None:
    """Sets the location of each function. An index map that the user did not write gets the kernel's line."""
    if not _SOURCES.get():
        return
    kernel, *index_maps = _SOURCES.get()
    by_name = {f"transform_{number}": source for number, source in enumerate(index_maps) if is_users_function(source)}
    for function in module.body.operations:
        name = function.attributes["sym_name"].value if "sym_name" in function.attributes else ""
        source = by_name.get(name, kernel)
        if is_users_function(source):
            function.operation.location = ir.Location.file(source.func_filename, source.func_lineno, 0, module.context)
