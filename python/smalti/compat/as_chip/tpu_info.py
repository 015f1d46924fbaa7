"""Tells Pallas which chip it is lowering for, through the queries behind `pltpu.get_tpu_info`.

Answering here leaves the user's abstract mesh alone.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from types import FrameType

from jax.experimental.pallas import tpu as pltpu

from smalti.compat.interceptors import Interceptor, current, while_intercepting
from smalti.compat.patches import Attribute, Patch
from smalti.compat.private import PrivateModule
from smalti.targets import BUILT_IN, TARGETS, Target

__all__ = [
    "CUSTOM_CHIP_PATCHES",
    "PATCHES",
    "ambient_device_kind",
    "ambient_target",
    "device_kind_for",
    "is_chip_query",
]

_MODULE = pltpu.is_tpu_device.__module__  # It has moved in JAX 0.12.
queries = PrivateModule(_MODULE)

_PALLAS = (_MODULE, "jax._src.pallas.")
_LOWERS_FOR_THE_CHIP = ("jax._src.lax.", "jax._src.test_util")


def ambient_device_kind() -> str:
    """Returns JAX's own answer: the kind of the abstract mesh's device, or else of the default device."""
    return _DEVICE_KIND.original()


def ambient_target() -> Target | None:
    """Returns the chip that JAX would lower for by itself: the abstract mesh's, or else the default device."""
    kind = ambient_device_kind()
    version = _chip_version(kind) if kind.startswith("TPU") else None
    for target in TARGETS.values():
        if target.device_kind == kind or (version and _chip_version(target.device_kind) == version):
            return target
    return None


def _chip_version(kind: str) -> pltpu.ChipVersion | None:
    """Returns the chip that JAX knows by this device kind. Some have several spellings."""
    return queries.chip_version_from_device_kind(kind)


def is_chip_query(frame: FrameType) -> bool:
    """Returns whether `frame` runs JAX's own `get_device_kind` for a caller that did not go through smalti's.

    That happens to the query that starts JAX's backends, since smalti is only loaded in the course of it.
    """
    if frame.f_code is not _DEVICE_KIND.original.__code__ or frame.f_back is None:
        return False
    return frame.f_back.f_globals is not globals()


def device_kind_for(caller: FrameType) -> str:
    """Returns what `get_device_kind` tells the code in the frame `caller`."""
    active = current()
    if active and active.answers_as_chip and _sees_the_chip(caller, active):
        return _nearest_known_kind(active.target)
    return ambient_device_kind()


def _sees_the_chip(caller: FrameType, active: Interceptor) -> bool:
    """Returns whether `caller` is told of the chip, and not of the real device.

    Pallas and `get_tpu_info` always are. Users are unless they really need a TPU, as they do under the hook. Most of
    JAX never is: `Layout.for_array`, for one, would ask for a TPU's compiler.
    """
    if caller.f_code is pltpu.is_tpu_device.__code__ and caller.f_back:
        caller = caller.f_back
    module = caller.f_globals.get("__name__", "")
    if module.startswith(_PALLAS):
        return True
    return active.everywhere and (module.startswith(_LOWERS_FOR_THE_CHIP) or not module.startswith("jax._src."))


def _nearest_known_kind(chip: Target) -> str:
    """Returns the chip's device kind. Pallas rejects a kind that it does not know, so such a chip gets the nearest."""
    if any(known.device_kind == chip.device_kind for known in BUILT_IN.values()) or _chip_version(chip.device_kind):
        return chip.device_kind
    return min(BUILT_IN.values(), key=lambda known: abs(known.generation - chip.generation)).device_kind


def _make_device_kind(original: Callable[[], str]) -> Callable[[], str]:
    return functools.wraps(original)(lambda: device_kind_for(sys._getframe(1)))


def _device_cores(original: Callable[[], int], active: Interceptor) -> int:
    # A two-core chip can be run as two devices, which only the mesh or the device knows.
    if not active.answers_as_chip or ambient_target() == active.target:
        return original()
    return active.target.cores


def _tpu_info(original: Callable[..., pltpu.TpuInfo], active: Interceptor, version: object, cores: int) -> object:
    """Returns the figures of a custom chip, for one of its cores. Kernels choose their blocks by them."""
    info, chip = original(version, cores), active.target
    if not active.answers_as_chip or BUILT_IN.get(chip.name) == chip:
        return info
    if version != _chip_version(_nearest_known_kind(chip)):
        return info
    of_all_cores = {
        "bf16_ops_per_second": chip.bf16_flops_per_second,
        "int8_ops_per_second": chip.int8_flops_per_second,
        "fp8_ops_per_second": chip.fp8_flops_per_second,
        "int4_ops_per_second": chip.int4_flops_per_second,
        "hbm_capacity_bytes": chip.hbm_bytes,
        "mem_bw_bytes_per_second": chip.hbm_bytes_per_second,
    }
    figures = {name: int(figure) // chip.cores for name, figure in of_all_cores.items()}
    figures |= {"generation": chip.generation, "num_lanes": chip.lanes, "num_sublanes": chip.sublanes}
    figures |= {"mxu_column_size": chip.mxu_size, "num_mxus": chip.mxu_count, "vmem_capacity_bytes": chip.vmem_bytes}
    return dataclasses.replace(info, **{name: figure for name, figure in figures.items() if hasattr(info, name)})


_DEVICE_KIND = Patch(Attribute(f"{_MODULE}:get_device_kind"), "tell Pallas the target chip", _make_device_kind)
PATCHES = (
    _DEVICE_KIND,
    Patch(
        Attribute(f"{_MODULE}:get_num_device_cores"),
        "tell Pallas how many cores the target chip has",
        while_intercepting(_device_cores),
    ),
)
CUSTOM_CHIP_PATCHES = (
    Patch(
        Attribute(f"{_MODULE}:_get_tpu_info_impl"),
        "give kernels the figures of a custom chip",
        while_intercepting(_tpu_info),
    ),
)
