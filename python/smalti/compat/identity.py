"""Has JAX's devices answer as the chip, wherever an interceptor takes kernels on every platform.

Libraries and their tests ask a device what it is, and take another path or skip unless it is a TPU. JAX's own lowering
and dispatch must go on seeing the real device, so the answer depends on which module asks.
"""

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge
from jaxlib import xla_client

from smalti.compat.interception import current, intercept
from smalti.targets import Target

__all__ = ["devices_asked_for", "make_devices", "show_devices"]

_SEE_THE_DEVICE = ("jax._src.", "jaxlib.", "smalti.")
_PALLAS_CORE = "jax._src.pallas.mosaic.core"
_SEE_THE_CHIP = ("jax._src.test_util", _PALLAS_CORE)
_shown: int | None = None


def _chip() -> Target | None:
    active = current()
    return active.target if active and active.everywhere else None


def _asker_sees_the_chip() -> bool:
    frame = sys._getframe(2)
    if frame.f_code is xla_bridge.default_backend.__code__ and frame.f_back:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return module.startswith(_SEE_THE_CHIP) or not module.startswith(_SEE_THE_DEVICE)


def _answer(owner: type, name: str, answer: Callable[[Target, Any], Any]) -> None:
    original = owner.__dict__.get(name)

    def get(self: Any) -> Any:
        if (original is None or _asker_sees_the_chip()) and (chip := _chip()):
            return answer(chip, self)
        return self.__getattr__(name) if original is None else original.__get__(self, owner)

    setattr(owner, name, property(get))


def _coords(chip: Target, device: Any) -> list[int]:
    """A host's chips are two wide. Those with one core lie in a plane."""
    number = device.id // chip.devices_per_chip
    is_flat = chip.cores * chip.devices_per_chip == 1
    return [number % 2, number // 2, 0] if is_flat else [number % 2, number // 2 % 2, number // 4]


_answer(xla_client.Client, "platform", lambda chip, client: "tpu")
_answer(xla_client.Device, "platform", lambda chip, device: "tpu")
_answer(xla_client.Device, "device_kind", lambda chip, device: chip.device_kind)
_answer(xla_client.Device, "num_cores", lambda chip, device: chip.cores)
_answer(xla_client.Device, "coords", _coords)
_answer(xla_client.Device, "core_on_chip", lambda chip, device: device.id % chip.devices_per_chip)


_get_abstract_mesh = jax.sharding.get_abstract_mesh


@functools.wraps(_get_abstract_mesh)
def _abstract_mesh() -> Any:
    """Pallas counts cores on the mesh's device, if there is one. A mesh of CPUs has none, so it is to ask a device."""
    mesh = _get_abstract_mesh()
    is_pallas = sys._getframe(1).f_globals.get("__name__") == _PALLAS_CORE
    has_no_cores = mesh.abstract_device is not None and mesh.abstract_device.num_cores is None
    return jax.sharding.AbstractMesh((), ()) if is_pallas and has_no_cores and _chip() else mesh


jax.sharding.get_abstract_mesh = _abstract_mesh


def _shorten(name: str, shorten: Callable[[Any, int], Any]) -> None:
    original = getattr(xla_client.Client, name)
    setattr(xla_client.Client, name, lambda self: original(self) if _shown is None else shorten(original(self), _shown))


_shorten("devices", lambda devices, count: devices[:count])
_shorten("local_devices", lambda devices, count: devices[:count])
_shorten("device_count", min)
_shorten("local_device_count", min)

_get_backend, _canonical_platform = xla_bridge.get_backend, xla_bridge.canonicalize_platform


@functools.wraps(_get_backend)
def _backend(platform: Any = None) -> Any:
    """Lists of the TPU's devices are the real device's, but JAX's lowering finds no TPU."""
    if platform != "tpu" or not _chip():
        return _get_backend(platform)
    if sys._getframe(1).f_globals is vars(xla_bridge) or _asker_sees_the_chip():
        return _get_backend(None)
    with intercept(None):
        return xla_bridge._get_backend_uncached(platform)


@functools.wraps(_canonical_platform)
def _platform(platform: str) -> str:
    """For the query that makes JAX start its backends, and so load this module: it is past `get_backend` already."""
    is_lookup = sys._getframe(1).f_code is xla_bridge._get_backend_uncached.__code__
    return (
        xla_bridge.default_backend() if platform == "tpu" and is_lookup and _chip() else _canonical_platform(platform)
    )


_backend.cache_clear = _get_backend.cache_clear  # type: ignore[attr-defined]
xla_bridge.get_backend, xla_bridge.canonicalize_platform = _backend, _platform


def devices_asked_for() -> bool:
    """Whether the program has told JAX how many CPU devices to make."""
    return jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")


def make_devices(count: int) -> None:
    """At least so many. To be called before JAX starts its backends."""
    registration = xla_bridge._backend_factories["cpu"]
    make, setting = registration.factory, xla_bridge.num_cpu_devices

    def make_enough() -> Any:
        """The setting itself is left alone: JAX's tests fail if one changes while they run."""
        xla_bridge.num_cpu_devices = types.SimpleNamespace(value=max(count, setting.value))
        try:
            return make()
        finally:
            xla_bridge.num_cpu_devices = setting

    registration.factory = make_enough


def show_devices(count: int | None) -> int | None:
    """Hides all devices but the first few, or none. Returns the number that were shown before."""
    global _shown
    before, _shown = _shown, count
    xla_bridge.local_devices.cache_clear()
    return before
