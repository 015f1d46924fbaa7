"""Keeps the frames that JAX would drop from an op's location, so that its cost can be charged to its callers."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from jax.extend.core import Jaxpr

from smalti.compat.interceptors import Interceptor, while_intercepting
from smalti.compat.patches import Attribute, Patch, apply, wrapped
from smalti.compat.private import PrivateModule

__all__ = ["CALLER_PATCHES", "PATCHES", "whole_call_stacks"]

config = PrivateModule("jax._src.config")
source_info = PrivateModule("jax._src.source_info_util")

_MAX_FRAMES = 200
"""JAX's own limit is 10, and each Flax module takes several."""
_KEEPS_CALLERS = jax.make_user_context(False)


@contextlib.contextmanager
def whole_call_stacks() -> Iterator[None]:
    """Makes JAX write each op's whole call stack into its location, whatever the user has configured."""
    apply(CALLER_PATCHES)
    with (
        _KEEPS_CALLERS(True),
        config.include_full_tracebacks_in_locations(True),
        config.traceback_in_locations_limit(_MAX_FRAMES),
    ):
        yield


@contextlib.contextmanager
def _trace_kernel_with_own_lines(
    original: Callable[..., contextlib.AbstractContextManager[None]], _: Interceptor, *args: object, **kwargs: object
) -> Iterator[None]:
    """Enters Pallas's context for tracing a kernel, without the traceback that JAX may have fixed for all equations.

    JAX fixes one while it runs a `custom_vjp`'s rule. A kernel that the rule calls would have only that one line.
    """
    state = source_info._source_info_context
    outer = state.context
    state.context = source_info.SourceInfo(None, outer.name_stack)
    try:
        with original(*args, **kwargs):
            yield
    finally:
        state.context = outer


def _forward_pass_with_callers(original: Callable[..., Jaxpr], *args: object) -> Jaxpr:
    """Returns the forward pass of a `jax.checkpoint`, which JAX is about to inline, with the frames of its callers."""
    jaxpr = original(*args)
    if not _KEEPS_CALLERS.value:
        return jaxpr
    callers = source_info.current().traceback
    equations = []
    for equation in jaxpr.eqns:
        own = equation.source_info
        equations.append(equation.replace(source_info=own.replace(traceback=own.traceback and own.traceback + callers)))
    return jaxpr.replace(eqns=equations)


PATCHES = (
    Patch(
        Attribute("jax._src.pallas.core:tracing_grid_env"),
        "give their own lines to the ops of a kernel in a custom_vjp",
        while_intercepting(_trace_kernel_with_own_lines),
        optional=True,
    ),
)
CALLER_PATCHES = (
    Patch(
        Attribute("jax._src.ad_checkpoint:_insert_reduce_precision"),
        "charge the forward pass of a jax.checkpoint to its caller",
        wrapped(_forward_pass_with_callers),
        optional=True,
    ),
)
