"""`smalti.lower`: lowers a JAX function to StableHLO for a TPU, with its kernels as Pallas made them."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir

import smalti.pallas  # noqa: F401
from smalti.compat.interception import Interceptor, KernelCall, intercept
from smalti.framework.garbage import collecting_later
from smalti.frontend.programs import jitted_call, lower_for
from smalti.mosaic.custom_call import StoredKernel, copy_module, read_kernels
from smalti.targets import DEFAULT_TARGET, Target, get_target

__all__ = ["Lowered", "StoredKernel", "lower", "lowering_for"]


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A lowered program and its kernels. The modules are copies, which the caller may change."""

    module: ir.Module
    """The program, in StableHLO."""
    kernels: list[StoredKernel]
    """One for each `tpu_custom_call` in `module`, in order."""
    target: Target


@dataclasses.dataclass(frozen=True)
class _Reader(Interceptor):
    """Stores each kernel unchanged, with its source lines."""

    everywhere = True
    changes_kernels = False

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        return call.emit(for_reading=True)


def lowering_for(target: str | Target) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which `lower` works: JAX sees the target chip, and no pass runs on kernels."""
    return intercept(_Reader(get_target(target)))


def lower(
    fn: Callable[..., object], /, *args: object, target: str | Target = DEFAULT_TARGET, **kwargs: object
) -> Lowered:
    """Lowers `fn(*args, **kwargs)` for a TPU, without one. Arguments are arrays or `jax.ShapeDtypeStruct`s.

    A function that is already jitted keeps its static arguments, shardings and donations.
    """
    call = jitted_call(fn, args, kwargs)
    with collecting_later(), lowering_for(target):
        cached = lower_for(call.trace(), "tpu").compiler_ir()
    module = copy_module(cached)
    return Lowered(module, read_kernels(module), get_target(target))
