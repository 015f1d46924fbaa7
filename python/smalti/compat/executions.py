"""Lets a kernel's lowering watch over each run of the program that it is a part of."""

import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax
from jax.interpreters.mlir import LoweringRuleContext

from smalti.compat.patches import Attribute, Patch, apply, wrapped

__all__ = ["PATCHES", "watch_of"]


Watch = TypeVar("Watch", bound="_Supervisor")
_Result = TypeVar("_Result")


class _Supervisor(Protocol):
    """What this module needs of a watch."""

    calls_host: bool

    @property
    def needs_python(self) -> bool: ...

    def run(self, execute: Callable[[], _Result]) -> _Result: ...


class _Kept(NamedTuple):
    watch: _Supervisor


def watch_of(ctx: LoweringRuleContext, make: Callable[[type[Exception], bool], Watch]) -> Watch:
    """Returns the watch of the program that is being lowered, and makes one if it has none.

    JAX hands it on to the executable, among the things to keep alive.
    `make` gets XLA's kind of error, and whether the program is on several devices.
    """
    apply(PATCHES)
    program = ctx.module_context
    if not (found := _find(program.keepalives)):
        axes = program.axis_context
        devices = axes.mesh.size if hasattr(axes, "mesh") else axes.num_devices
        program.add_keepalive(_Kept(found := make(jax.errors.JaxRuntimeError, devices > 1)))
    return cast(Watch, found)


def _find(keepalives: Iterable[object] | None) -> _Supervisor | None:
    return next((kept.watch for kept in keepalives or () if isinstance(kept, _Kept)), None)


class _Watched:
    """Stands in for an executable, and runs it under the watch."""

    def __init__(self, caller: Any, watch: _Supervisor) -> None:
        self._caller: Any = weakref.proxy(caller)
        self._executable, self._watch = caller.xla_executable, watch
        self._has_effects = caller.has_unordered_effects

    def __getattr__(self, name: str) -> object:
        return getattr(self._executable, name)

    def execute_sharded(self, arguments: object, with_tokens: bool = False) -> object:
        def execute() -> object:
            results = self._executable.execute_sharded(arguments, with_tokens=with_tokens)
            if not self._watch.calls_host:
                return results
            token = results.consume_token()
            token.block_until_ready()
            return types.SimpleNamespace(
                consume_with_handlers=results.consume_with_handlers, consume_token=lambda: token
            )

        results = self._watch.run(execute)
        # JAX calls a program straight from C++ after its first run, unless this is set.
        self._caller.has_unordered_effects = self._has_effects or self._watch.needs_python
        return results


def _initialize_watched(original: Callable[..., None], caller: Any, *args: object, **kwargs: object) -> None:
    original(caller, *args, **kwargs)
    if watch := _find(caller.keepalive):
        caller.xla_executable = _Watched(caller, watch)


PATCHES = (
    Patch(
        Attribute("jax._src.interpreters.pxla:ExecuteReplicated.__init__"),
        "report the faults of interpreted kernels",
        wrapped(_initialize_watched),
    ),
)
