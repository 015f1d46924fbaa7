"""Lets an interceptor follow the equations that were traced under it.

`jax.jit(smalti.interpret(fn))` lowers `fn`'s kernels after `interpret` has returned, and `jax.grad` traces a custom
backward rule later still. JAX restores an equation's XLA metadata at both times, and has it in the key of each cache.
So the interceptor itself is stored there, as a tag. Tags stay in the jaxpr: none is written to the lowered program.
"""

import contextlib
import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any

from jax._src import xla_metadata
from jax._src.core import trace_state_clean
from jax._src.interpreters import mlir
from jax._src.xla_metadata_lib import current_xla_metadata

__all__ = ["tag", "tag_if_tracing", "tagged", "untagged"]

_KEY = "smalti_interceptor"


def tag(interceptor: Hashable) -> contextlib.AbstractContextManager[Any]:
    """Tags the equations that are traced in this context."""
    return xla_metadata.set_xla_metadata(**{_KEY: interceptor})


def tag_if_tracing(interceptor: Hashable) -> contextlib.AbstractContextManager[Any]:
    """Tags equations only inside a trace. Outside one, each is lowered while the interceptor is still active."""
    return contextlib.nullcontext() if trace_state_clean() else tag(interceptor)


def tagged() -> Any:
    """Returns the interceptor of the equation that JAX is working on, or None."""
    metadata = current_xla_metadata()
    return metadata.get(_KEY) if metadata else None


def untagged() -> contextlib.AbstractContextManager[Any]:
    return tag(None) if tagged() else contextlib.nullcontext()


_write_metadata = mlir.wrap_xla_metadata_in_place


@functools.wraps(_write_metadata)
def _write_all_but_the_tag(ctx: Any, op: Any) -> None:
    metadata = getattr(ctx.jaxpr_eqn_ctx, "xla_metadata", None)
    if not metadata or _KEY not in metadata:
        _write_metadata(ctx, op)
    elif others := {key: value for key, value in metadata.items() if key != _KEY}:
        _write_metadata(ctx.replace(jaxpr_eqn_ctx=types.SimpleNamespace(xla_metadata=others)), op)


mlir.wrap_xla_metadata_in_place = _write_all_but_the_tag

# JAX 0.12 clears the metadata while it traces a kernel's body.
if hasattr(xla_metadata, "clear_xla_metadata"):
    _clear_metadata = xla_metadata.clear_xla_metadata

    @contextlib.contextmanager
    def _clear_all_but_the_tag() -> Iterator[None]:
        interceptor = tagged()
        with _clear_metadata(), tag(interceptor) if interceptor else contextlib.nullcontext():
            yield

    xla_metadata.clear_xla_metadata = _clear_all_but_the_tag
