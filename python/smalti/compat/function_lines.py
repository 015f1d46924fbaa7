"""Gives a kernel's functions their Python lines. Pallas gives lines only to the ops in them."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir

from smalti.framework.locations import is_users

__all__ = ["locate_functions", "remembering_lines"]

_SOURCES: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("sources", default=())


@contextlib.contextmanager
def remembering_lines(params: dict[str, Any]) -> Iterator[None]:
    """Around the lowering of a Pallas primitive that has these parameters."""
    body = params.get("jaxpr") or params["jaxprs"][0]
    maps = (mapping.index_map_jaxpr.jaxpr for mapping in getattr(params.get("grid_mapping"), "block_mappings", ()))
    token = _SOURCES.set(tuple(jaxpr.debug_info for jaxpr in (body, *maps)))
    try:
        yield
    finally:
        _SOURCES.reset(token)


def locate_functions(module: ir.Module) -> None:
    """An index map that the user did not write gets the kernel's line."""
    sources = dict(enumerate(_SOURCES.get(), -1))
    known = {
        f"transform_{k}": info for k, info in sources.items() if info.func_filename and is_users(info.func_filename)
    }
    for function in module.body.operations:
        name = function.attributes["sym_name"].value if "sym_name" in function.attributes else ""
        if info := known.get(name) or known.get("transform_-1"):
            function.operation.location = ir.Location.file(info.func_filename, info.func_lineno, 0, module.context)
