"""Defines interceptors, and keeps track of the active one. `interception.intercept` activates one.

The active interceptor lives in a JAX user context. So it is local to a thread, and is part of the key of every tracing,
lowering and compilation cache.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, cast

import jax
from jax.extend.core import DebugInfo
from jaxlib.mlir import ir

from smalti.compat import tags
from smalti.compat.kernel_calls import KernelCall
from smalti.compat.patches import Function
from smalti.targets import Target

__all__ = ["Interceptor", "activate", "activate_everywhere", "current", "while_intercepting"]


@dataclasses.dataclass(frozen=True)
class Interceptor:
    """Decides what becomes of each kernel. Equal interceptors share JAX's cached traces and lowerings."""

    target: Target

    everywhere: ClassVar[bool] = False
    """Whether it also takes kernels that are lowered for a CPU or GPU, or that ask for one of JAX's interpreters."""
    changes_kernels: ClassVar[bool] = True
    """Whether it edits kernels. If not, a kernel need not be copied out of JAX's context."""
    only_checks: ClassVar[bool] = False
    """Whether it wants to hear of every use that Pallas rejects, and not to stop at the first."""

    @property
    def emulates_chip(self) -> bool:
        """Whether it replaces kernels on other platforms, so that programs run there as on the chip."""
        return self.everywhere and self.changes_kernels

    @property
    def chip(self) -> Target:
        """The chip that kernels are lowered for. It is `target`, unless the interceptor follows JAX's device."""
        return self.target

    @property
    def answers_as_chip(self) -> bool:
        """Whether Pallas's queries about the chip are answered for `target`, and not for JAX's own device."""
        return True

    @property
    def adds_to_pallas(self) -> bool:
        """Whether smalti's extensions lower what Pallas rejects. If not, Pallas raises its own error."""
        return True

    def skips_kernels(self) -> bool:
        """Returns whether the kernel at hand is to be lowered as if there were no interceptor."""
        return False

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        """Emits the ops that take the kernel's place in the program, and returns their results."""
        raise NotImplementedError

    def handle_rejection(self, error: Exception, kind: str, sources: Sequence[DebugInfo]) -> None:
        """Handles Pallas's rejection of a "block", or of a whole "call". If this returns, lowering goes on.

        `sources` describe the functions that may be at fault, the likeliest first. The last is the kernel.
        """
        raise error


_ACTIVE = jax.make_user_context(None)


def current() -> Interceptor | None:
    """Returns the interceptor of the equation that JAX is working on, or else this thread's active one."""
    return cast("Interceptor | None", tags.tagged() or _ACTIVE.value)


@contextlib.contextmanager
def activate(interceptor: Interceptor | None) -> Iterator[None]:
    """Makes `interceptor` the active one in this thread. Its patches must be in place."""
    with _ACTIVE(interceptor), tags.untagged():
        yield


def activate_everywhere(interceptor: Interceptor | None) -> None:
    """Makes `interceptor` the default in every thread. Its patches must be in place."""
    _ACTIVE.set_global(interceptor)


def while_intercepting(function: Function) -> Callable[[Function], Function]:
    """Returns a `Patch.make` whose replacement calls `function(original, interceptor, *args, **kwargs)`.

    While no interceptor is active, the replacement calls the original.
    """

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def replacement(*args: object, **kwargs: object) -> object:
            active = current()
            if active is None:
                return original(*args, **kwargs)
            return function(original, active, *args, **kwargs)

        return replacement

    return make
