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

_IN_JAX = [chip for chip in BUILT_IN.values() if chip.name in map(str, pltpu.ChipVersion)]
_NOT_IN_JAX = [chip for chip in BUILT_IN.values() if chip not in _IN_JAX]
"""The built-in chips that are newer than this JAX, as the 8t is before JAX 0.12."""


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
    if active and _sees_the_chip(caller, active) and (chip := _described(active)):
        return _nearest_known_kind(chip)
    return ambient_device_kind()


def _described(active: Interceptor) -> Target | None:
    """Returns the chip that smalti describes to Pallas: the target, or else the real one if JAX's table lacks it."""
    if active.answers_as_chip:
        return active.target
    chip = ambient_target()
    return chip if chip in _NOT_IN_JAX else None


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
    if any(known.device_kind == chip.device_kind for known in _IN_JAX) or _chip_version(chip.device_kind):
        return chip.device_kind
    return min(_IN_JAX, key=lambda known: abs(known.generation - chip.generation)).device_kind


def _make_device_kind(original: Callable[[], str]) -> Callable[[], str]:
    return functools.wraps(original)(lambda: device_kind_for(sys._getframe(1)))


def _device_cores(original: Callable[[], int], active: Interceptor) -> int:
    # A two-core chip can be run as two devices, which only the mesh or the device knows.
    if not active.answers_as_chip or ambient_target() == active.target:
        return original()
    return active.target.cores


def _tpu_info(original: Callable[..., pltpu.TpuInfo], active: Interceptor, version: object, cores: int) -> object:
    """Returns the figures of a chip that JAX's table lacks, for one core. Kernels choose their blocks by them."""
    info, chip = original(version, cores), _described(active)
    if not chip or chip in _IN_JAX:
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
    if chip.sparse_core and info.sparse_core:
        sparse = chip.sparse_core
        sizes = {"num_cores": sparse.cores, "num_subcores": sparse.subcores, "num_lanes": sparse.lanes}
        sizes |= {"vmem_capacity_bytes": sparse.vmem_bytes, "dma_granule_size_bytes": sparse.dma_granule_bytes}
        info = dataclasses.replace(info, sparse_core=dataclasses.replace(info.sparse_core, **sizes))
    return dataclasses.replace(info, **{name: figure for name, figure in figures.items() if hasattr(info, name)})


def _sublane_tiling(original: Callable[..., int], active: Interceptor, info: pltpu.TpuInfo, dtype: object) -> int:
    """Answers for generation 8 as for generation 7, which JAX does by itself since 0.12."""
    return original(dataclasses.replace(info, generation=min(info.generation, 7)), dtype)


_DEVICE_KIND = Patch(Attribute(f"{_MODULE}:get_device_kind"), "tell Pallas the target chip", _make_device_kind)
CUSTOM_CHIP_PATCHES = (
    Patch(
        Attribute(f"{_MODULE}:_get_tpu_info_impl"),
        "give kernels the figures of a chip that JAX does not know",
        while_intercepting(_tpu_info),
    ),
)
_FOR_NEWER_CHIPS = (
    *CUSTOM_CHIP_PATCHES,
    Patch(
        Attribute(f"{_MODULE}:TpuInfo.get_sublane_tiling"),
        "give kernels the tiles of the newest chips",
        while_intercepting(_sublane_tiling),
    ),
)
PATCHES = (
    _DEVICE_KIND,
    Patch(
        Attribute(f"{_MODULE}:get_num_device_cores"),
        "tell Pallas how many cores the target chip has",
        while_intercepting(_device_cores),
    ),
    *(_FOR_NEWER_CHIPS if _NOT_IN_JAX else ()),
)
