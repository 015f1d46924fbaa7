"""Lets an interceptor follow the equations that were traced under it.

`jax.jit(smalti.interpret(fn))` lowers `fn`'s kernels after `interpret` has returned, and `jax.grad` traces a custom
backward rule later still. JAX restores an equation's XLA metadata at both times, and has it in the key of each cache.
"""

import contextlib
import threading
from collections.abc import Hashable
from typing import Any

from jax._src.core import trace_state_clean
from jax._src.xla_metadata_lib import current_xla_metadata
from jax.experimental.xla_metadata import set_xla_metadata

__all__ = ["tag", "tag_if_tracing", "tagged", "untagged"]

_KEY = "smalti_interceptor"
_NAMES: dict[Hashable, str] = {}
_TAGGED: dict[str | None, Any] = {}
_LOCK = threading.Lock()


def tag(interceptor: Hashable) -> contextlib.AbstractContextManager[Any]:
    with _LOCK:
        name = _NAMES.setdefault(interceptor, str(len(_NAMES)))
        _TAGGED.setdefault(name, interceptor)
    return set_xla_metadata(**{_KEY: name})


def tag_if_tracing(interceptor: Hashable) -> contextlib.AbstractContextManager[Any]:
    """Outside a trace the lowering comes at once, and the program need not carry tags."""
    return contextlib.nullcontext() if trace_state_clean() else tag(interceptor)


def tagged() -> Any:
    metadata = current_xla_metadata()
    return _TAGGED.get(metadata.get(_KEY)) if metadata else None


def untagged() -> contextlib.AbstractContextManager[Any]:
    return set_xla_metadata(**{_KEY: None}) if tagged() else contextlib.nullcontext()
