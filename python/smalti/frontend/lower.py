"""`smalti.lower`: lowers a JAX function to StableHLO for a TPU, with its kernels as Pallas made them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jaxlib.mlir import ir

import smalti.pallas  # noqa: F401
from smalti.compat.as_chip.cudnn import answering_as
from smalti.compat.capture.call_stacks import whole_call_stacks
from smalti.compat.capture.host_callbacks import without_runtime
from smalti.compat.interception import Interceptor, KernelCall, intercept
from smalti.framework.garbage import collecting_later
from smalti.frontend.argument_values import module_with_values
from smalti.frontend.programs import jitted_call, lower_for
from smalti.mosaic.custom_call import StoredKernel, read_kernels
from smalti.targets import DEFAULT_TARGET, System, Target, get_system, get_target
from smalti.targets.gpus import Device

__all__ = ["Lowered", "StoredKernel", "as_chip", "lower"]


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


@contextlib.contextmanager
def as_chip(target: str | Target | Device | System = DEFAULT_TARGET) -> Iterator[None]:
    """Makes JAX and Pallas answer as the target chip, as they do inside `lower` and `estimate`.

    Use it to build a model that asks about its chip, or to find the shapes of one with `jax.eval_shape`. Kernels can
    be traced and lowered in it, but not run: that takes `smalti.interpret`.
    """
    chip = get_system(target).chip
    if isinstance(chip, Target):
        with whole_call_stacks(), intercept(_Reader(chip)):
            yield
    else:
        with whole_call_stacks(), intercept(None), without_runtime(), answering_as(chip.capability):
            yield


def lower(
    fn: Callable[..., object], /, *args: object, target: str | Target = DEFAULT_TARGET, **kwargs: object
) -> Lowered:
    """Lowers `fn(*args, **kwargs)` for a TPU, without one. Arguments are arrays or `jax.ShapeDtypeStruct`s.

    A function that is already jitted keeps its static arguments, shardings and donations.
    """
    call = jitted_call(fn, args, kwargs)
    chip = get_target(target)
    with collecting_later(), as_chip(chip):
        lowered = lower_for(call.trace(), "tpu")
    module = module_with_values(lowered)
    return Lowered(module, read_kernels(module), chip)
