"""Tells Pallas which chip it is working for. Answering here leaves the user's abstract mesh alone."""

import dataclasses
import sys
from typing import Any

from smalti.compat.interception import Interceptor, wrap
from smalti.targets import BUILT_IN, TARGETS, Target

# isort: split
from jax._src.pallas.mosaic import tpu_info

__all__ = ["ambient_device_kind", "ambient_target"]

_chip_queries = sys.modules[tpu_info.get_device_kind.__module__]
_jax_device_kind, _jax_device_cores = _chip_queries.get_device_kind, _chip_queries.get_num_device_cores


def ambient_device_kind() -> str:
    """Returns JAX's own answer: the kind of the abstract mesh's device, or else of the default device."""
    return _jax_device_kind()


def ambient_target(must_be_known: bool = False) -> Target | None:
    """The chip that JAX would lower for by itself: the abstract mesh's, or else the default device."""
    kind, version = _jax_device_kind(), tpu_info.chip_version_from_device_kind
    alike = (
        t
        for t in TARGETS.values()
        if t.device_kind == kind or (version(kind) and version(t.device_kind) == version(kind))
    )
    found = next(alike, None)
    if found is None and must_be_known and kind.startswith("TPU"):
        known = f"it knows {', '.join(TARGETS)}, and smalti.targets.register_target adds others"
        raise ValueError(f"JAX's device is a {kind}, for which smalti cannot compile: {known}")
    return found


@wrap(_chip_queries, "get_device_kind")
def _device_kind(active: Interceptor) -> str:
    """Pallas refuses a kind that it does not know, so such a chip goes as the nearest that it does."""
    if not active.answers_as_chip:
        return _jax_device_kind()
    chip = active.target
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
    if BUILT_IN.get(chip.name) == chip or version != tpu_info.chip_version_from_device_kind(
        _chip_queries.get_device_kind()
    ):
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
