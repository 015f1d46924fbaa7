"""`smalti.lower`: a JAX function as StableHLO for a TPU, with its kernels as Pallas made them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir

import smalti.pallas  # noqa: F401
from smalti.compat.capture.host_callbacks import lower_with_stand_ins
from smalti.compat.interception import Interceptor, KernelCall, intercept
from smalti.frontend.programs import traceable
from smalti.mosaic.custom_call import StoredKernel, copy_module, read_kernels
from smalti.targets import DEFAULT_TARGET, Target, get_target

__all__ = ["Lowered", "StoredKernel", "lower", "lowering_for"]


@dataclasses.dataclass(frozen=True)
class Lowered:
    """The modules are the caller's own, to change at will."""

    module: ir.Module
    """StableHLO."""
    kernels: list[StoredKernel]
    """One for each `tpu_custom_call` in `module`, in order."""
    target: Target


@dataclasses.dataclass(frozen=True)
class _Reader(Interceptor):
    everywhere = True
    changes_kernels = False

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        return call.emit(for_reading=True)


def lowering_for(target: str | Target) -> Any:
    """The context manager under which `lower` works: JAX sees the target chip, and no pass runs on kernels."""
    return intercept(_Reader(get_target(target)))


def lower(fn: Callable[..., Any], /, *args: Any, target: str | Target = DEFAULT_TARGET, **kwargs: Any) -> Lowered:
    """Lowers `fn(*args, **kwargs)` for a TPU, without one. Arguments are arrays or `jax.ShapeDtypeStruct`s.

    A function that is already jitted keeps its static arguments, shardings and donations.
    """
    jitted, shapes, named_shapes = traceable(fn, args, kwargs)
    with lowering_for(target):
        traced = jitted.trace(*shapes, **named_shapes)
        cached = lower_with_stand_ins(lambda: traced.lower(lowering_platforms=("tpu",))).compiler_ir()
    module = copy_module(cached)
    return Lowered(module, read_kernels(module), get_target(target))
