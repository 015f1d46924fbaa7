"""Activates interceptors, after applying the patches of JAX that each one needs."""

import contextlib
from collections.abc import Iterator

from smalti.compat.as_chip import devices, platform_branches, tpu_info
from smalti.compat.capture import call_stacks, host_callbacks, kernels, source_lines
from smalti.compat.emulation import pins, plain_matmuls
from smalti.compat.extensions import kernel_constants, rules, squeezed_blocks
from smalti.compat.interceptors import Interceptor, activate, activate_everywhere, current
from smalti.compat.kernel_calls import KernelCall
from smalti.compat.patches import Patch, apply
from smalti.targets import BUILT_IN

__all__ = ["Interceptor", "KernelCall", "current", "intercept", "intercept_everything", "patches_for"]

_CAPTURE = (*kernels.PATCHES, *source_lines.PATCHES, *call_stacks.PATCHES, *tpu_info.PATCHES)
_EXTENSIONS = (*rules.PATCHES, *kernel_constants.PATCHES, *squeezed_blocks.PATCHES)
_DEVICES_AS_CHIP = (*devices.PATCHES, *platform_branches.PATCHES)
_EMULATION = (*pins.PATCHES, *host_callbacks.PATCHES)


def patches_for(interceptor: Interceptor) -> list[Patch]:
    """Returns the patches that must be in place before `interceptor` becomes active."""
    patches = [*_CAPTURE, *_EXTENSIONS]
    built_in = BUILT_IN.get(interceptor.target.name)
    if built_in is not interceptor.target and built_in != interceptor.target:
        patches += tpu_info.CUSTOM_CHIP_PATCHES
    if interceptor.only_checks:
        patches += rules.CHECKING_PATCHES
    if interceptor.everywhere:
        patches += _DEVICES_AS_CHIP
    if interceptor.emulates_chip:
        patches += _EMULATION
    if isinstance(interceptor, plain_matmuls.PlainMatmuls) and interceptor.dot_general():
        patches += plain_matmuls.PATCHES
    return patches


@contextlib.contextmanager
def intercept(interceptor: Interceptor | None) -> Iterator[None]:
    """Makes `interceptor` the active one, in this thread."""
    if interceptor is not None:
        apply(patches_for(interceptor))
    try:
        with activate(interceptor):
            yield
    finally:
        devices.forget_the_chip()


def intercept_everything(interceptor: Interceptor | None) -> None:
    """Makes `interceptor` the active one in every thread, wherever `intercept` does not say otherwise."""
    if interceptor is not None:
        apply([*patches_for(interceptor), *devices.FIRST_QUERY_PATCHES])
    activate_everywhere(interceptor)
