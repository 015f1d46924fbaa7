"""Lets an interceptor follow the equations that were traced under it.

`jax.jit(smalti.interpret(fn))` lowers `fn`'s kernels after `interpret` has returned, and `jax.grad` traces a custom
backward rule later still. JAX restores an equation's XLA metadata at both times, and has it in the key of each cache.
So the interceptor itself is stored there, as a tag. Tags stay in the jaxpr: none is written to the lowered program.
"""

import contextlib
import types
from collections.abc import Callable, Hashable, Iterator

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters.mlir import LoweringRuleContext
from jaxlib.mlir import ir

from smalti.compat.patches import Attribute, Patch, apply, wrapped
from smalti.compat.private import PrivateModule, find

__all__ = ["PATCHES", "tag", "tag_if_tracing", "tagged", "untagged"]

core = PrivateModule("jax._src.core")
xla_metadata_lib = PrivateModule("jax._src.xla_metadata_lib")

_KEY = "smalti_interceptor"
_Context = contextlib.AbstractContextManager[object]
_read_metadata: Callable[[], dict[str, Hashable] | None] | None = None
"""JAX's function for the current metadata. It is None until the first tag is made."""


def tag(interceptor: Hashable) -> _Context:
    """Tags the equations that are traced in this context."""
    global _read_metadata
    if _read_metadata is None:
        _read_metadata = xla_metadata_lib.current_xla_metadata
    apply(PATCHES)
    return set_xla_metadata(**{_KEY: interceptor})


def tag_if_tracing(interceptor: Hashable) -> _Context:
    """Tags equations only inside a trace. Outside one, each is lowered while the interceptor is still active."""
    return contextlib.nullcontext() if core.trace_state_clean() else tag(interceptor)


def tagged() -> Hashable | None:
    """Returns the interceptor of the equation that JAX is working on, or None."""
    metadata = _read_metadata() if _read_metadata else None
    return metadata.get(_KEY) if metadata else None


def untagged() -> _Context:
    """Hides the current tag, if there is one."""
    return tag(None) if tagged() else contextlib.nullcontext()


def _write_all_but_the_tag(write: Callable[..., None], ctx: LoweringRuleContext, op: ir.Operation) -> None:
    metadata = getattr(ctx.jaxpr_eqn_ctx, "xla_metadata", None)
    if not metadata or _KEY not in metadata:
        write(ctx, op)
    elif others := {key: value for key, value in metadata.items() if key != _KEY}:
        write(ctx.replace(jaxpr_eqn_ctx=types.SimpleNamespace(xla_metadata=others)), op)


@contextlib.contextmanager
def _clear_all_but_the_tag(clear: Callable[[], _Context]) -> Iterator[None]:
    interceptor = tagged()
    with clear(), tag(interceptor) if interceptor else contextlib.nullcontext():
        yield


PATCHES = [
    Patch(
        Attribute("jax._src.interpreters.mlir:wrap_xla_metadata_in_place"),
        "keep its own tags out of the lowered program's attributes",
        wrapped(_write_all_but_the_tag),
        optional=True,
    )
]

# JAX 0.12 clears the metadata while it traces a kernel's body.
_CLEAR = "jax._src.xla_metadata:clear_xla_metadata"
if jax.__version_info__ >= (0, 12) or find(_CLEAR):
    PATCHES.append(
        Patch(Attribute(_CLEAR), "show the chip to kernels in derivative rules", wrapped(_clear_all_but_the_tag))
    )
