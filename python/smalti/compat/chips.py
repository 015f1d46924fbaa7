"""Tells Pallas which chip it is working for. Answering here leaves the user's abstract mesh alone."""

import dataclasses
import functools
import sys
from types import FrameType
from typing import Any

from smalti.compat.interception import Interceptor, current, wrap
from smalti.targets import BUILT_IN, TARGETS, Target

# isort: split
from jax._src.pallas.mosaic import tpu_info

__all__ = ["ambient_device_kind", "ambient_target", "device_kind_for", "is_chip_query"]

_chip_queries: Any = sys.modules[tpu_info.get_device_kind.__module__]
_jax_device_kind, _jax_device_cores = _chip_queries.get_device_kind, _chip_queries.get_num_device_cores

_PALLAS = (_chip_queries.__name__, "jax._src.pallas.")
_LOWERS_FOR_THE_CHIP = ("jax._src.lax.", "jax._src.test_util")


def ambient_device_kind() -> str:
    """Returns JAX's own answer: the kind of the abstract mesh's device, or else of the default device."""
    return _jax_device_kind()


def ambient_target() -> Target | None:
    """Returns the chip that JAX would lower for by itself: the abstract mesh's, or else the default device."""
    kind, version = _jax_device_kind(), tpu_info.chip_version_from_device_kind
    alike = (
        t
        for t in TARGETS.values()
        if t.device_kind == kind or (version(kind) and version(t.device_kind) == version(kind))
    )
    return next(alike, None)


def is_chip_query(frame: FrameType) -> bool:
    """Whether `frame` runs JAX's own `get_device_kind` for a caller that did not go through smalti's.

    That happens to the query that starts JAX's backends, since smalti is only loaded in the course of it.
    """
    if frame.f_code is not _jax_device_kind.__code__ or frame.f_back is None:
        return False
    return frame.f_back.f_globals is not globals()


def device_kind_for(caller: FrameType) -> str:
    """Returns what `get_device_kind` tells the code in the frame `caller`."""
    active = current()
    if active and active.answers_as_chip and _sees_the_chip(caller, active):
        return _nearest_known_kind(active.target)
    return _jax_device_kind()


def _sees_the_chip(caller: FrameType, active: Interceptor) -> bool:
    """Pallas and `get_tpu_info` always do. Users do only if kernels need no TPU, which they do under the hook.

    Most of JAX never does: `Layout.for_array`, for one, would ask for a TPU's compiler.
    """
    if caller.f_code is _chip_queries.is_tpu_device.__code__ and caller.f_back:
        caller = caller.f_back
    module = caller.f_globals.get("__name__", "")
    if module.startswith(_PALLAS):
        return True
    return active.everywhere and (module.startswith(_LOWERS_FOR_THE_CHIP) or not module.startswith("jax._src."))


_chip_queries.get_device_kind = functools.wraps(_jax_device_kind)(lambda: device_kind_for(sys._getframe(1)))


def _nearest_known_kind(chip: Target) -> str:
    """Pallas rejects a kind that it does not know, so such a chip goes as the nearest that it does."""
    if tpu_info.chip_version_from_device_kind(chip.device_kind):
        return chip.device_kind
    return min(BUILT_IN.values(), key=lambda known: abs(known.generation - chip.generation)).device_kind


_jax_tpu_info = _chip_queries._get_tpu_info_impl


@wrap(_chip_queries, "_get_tpu_info_impl")
def _tpu_info(active: Interceptor, version: Any, cores: int) -> Any:
    """Kernels choose their blocks by `pltpu.get_tpu_info()`, which is for one core."""
    info = _jax_tpu_info(version, cores)
    if not active.answers_as_chip:
        return info
    chip = active.target
    if BUILT_IN.get(chip.name) == chip or version != tpu_info.chip_version_from_device_kind(_nearest_known_kind(chip)):
        return info
    rates = {
        f"{kind}_ops_per_second": getattr(chip, f"{kind}_flops_per_second") for kind in ("bf16", "int8", "fp8", "int4")
    }
    shared = rates | {"hbm_capacity_bytes": chip.hbm_bytes, "mem_bw_bytes_per_second": chip.hbm_bytes_per_second}
    figures = {name: int(figure) // chip.cores for name, figure in shared.items()}
    figures |= {"generation": chip.generation, "num_lanes": chip.lanes, "num_sublanes": chip.sublanes}
    figures |= {"mxu_column_size": chip.mxu_size, "num_mxus": chip.mxu_count, "vmem_capacity_bytes": chip.vmem_bytes}
    return dataclasses.replace(info, **{name: figure for name, figure in figures.items() if hasattr(info, name)})


@wrap(_chip_queries, "get_num_device_cores")
def _device_cores(active: Interceptor) -> int:
    # A two-core chip can be run as two devices, which only the mesh or the device knows.
    if not active.answers_as_chip or ambient_target() == active.target:
        return _jax_device_cores()
    return active.target.cores
