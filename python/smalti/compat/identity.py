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

from smalti.compat.interception import current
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


def _devices_per_chip(chip: Target) -> int:
    return 2 if chip.generation >= 7 else 1


def _coords(chip: Target, device: Any) -> list[int]:
    """A host's chips are two wide. Those with one core lie in a plane."""
    number = device.id // _devices_per_chip(chip)
    is_flat = chip.cores * _devices_per_chip(chip) == 1
    return [number % 2, number // 2, 0] if is_flat else [number % 2, number // 2 % 2, number // 4]


_answer(xla_client.Client, "platform", lambda chip, client: "tpu")
_answer(xla_client.Device, "platform", lambda chip, device: "tpu")
_answer(xla_client.Device, "device_kind", lambda chip, device: chip.device_kind)
_answer(xla_client.Device, "num_cores", lambda chip, device: chip.cores)
_answer(xla_client.Device, "coords", _coords)
_answer(xla_client.Device, "core_on_chip", lambda chip, device: device.id % _devices_per_chip(chip))


_get_abstract_mesh = jax.sharding.get_abstract_mesh


@functools.wraps(_get_abstract_mesh)
def _abstract_mesh() -> Any:
    """Pallas counts cores on the mesh's device, if there is one. A mesh of CPUs has none, so it is to ask a device."""
    mesh = _get_abstract_mesh()
    is_pallas = sys._getframe(1).f_globals.get("__name__") == _PALLAS_CORE
    has_no_cores = mesh.abstract_device is not None and mesh.abstract_device.num_cores is None
    return jax.sharding.AbstractMesh((), ()) if is_pallas and has_no_cores and _chip() else mesh


jax.sharding.get_abstract_mesh = _abstract_mesh


def _list_as_the_chip(name: str, position: int, shorten: Callable[[Any, int], Any]) -> None:
    """`position` is that of the function's `backend` argument."""
    original = getattr(xla_bridge, name)

    @functools.wraps(original)
    def query(*args: Any, **kwargs: Any) -> Any:
        if _chip() and "tpu" in (*args[position:], kwargs.get("backend")):
            args, kwargs = args[:position], kwargs | {"backend": None}
        found = original(*args, **kwargs)
        return found if _shown is None else shorten(found, _shown)

    setattr(xla_bridge, name, query)
    setattr(jax, name, query)


_list_as_the_chip("devices", 0, lambda devices, count: devices[:count])
_list_as_the_chip("local_devices", 1, lambda devices, count: devices[:count])
_list_as_the_chip("device_count", 0, min)
_list_as_the_chip("local_device_count", 0, min)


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
    return before
