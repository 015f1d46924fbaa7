"""Has JAX's devices answer as the chip, wherever an interceptor takes kernels on every platform.

Libraries and their tests ask a device what it is, and take another path or skip unless it is a TPU. JAX's own lowering
and dispatch must go on seeing the real device, so the answer depends on which module asks.
"""

import functools
import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge
from jaxlib import xla_client

from smalti.compat.chips import device_kind_for, is_chip_query
from smalti.compat.interception import current
from smalti.targets import Target

__all__ = ["devices_asked_for", "forget_the_chip", "make_devices", "most_devices", "show_devices"]

_SEE_THE_DEVICE = ("jax._src.", "jaxlib.", "smalti.")
_PALLAS_CORE = "jax._src.pallas.mosaic.core"
_SEE_THE_CHIP = ("jax._src.test_util", _PALLAS_CORE)
_shown: int | None = None
_without_spares: dict[int, int] = {}
"""By the `id` of a client that has spare devices: how many JAX would have made by itself."""


def _chip() -> Target | None:
    active = current()
    return active.target if active and active.everywhere else None


def _sees_the_chip(asker: types.FrameType) -> bool:
    if asker.f_code is xla_bridge.default_backend.__code__ and asker.f_back:
        asker = asker.f_back
    module = asker.f_globals.get("__name__", "")
    return module.startswith(_SEE_THE_CHIP) or not module.startswith(_SEE_THE_DEVICE)


def _answer(owner: type, name: str, answer: Callable[[Target, Any], Any]) -> None:
    """Replaces a property, or an attribute that only some devices have."""
    original = owner.__dict__.get(name)

    def get(self: Any) -> Any:
        asker = sys._getframe(1)
        if is_chip_query(asker) and asker.f_back:
            return device_kind_for(asker.f_back)
        if _sees_the_chip(asker) and (chip := _chip()):
            return answer(chip, self)
        return self.__getattr__(name) if original is None else original.__get__(self, owner)

    setattr(owner, name, property(get))


def _answer_if_missing(name: str, answer: Callable[[Target, Any], Any]) -> None:
    """Makes up an attribute only for devices that lack it. Meshes must follow the topology of a real TPU."""

    def own_or_made_up(chip: Target, device: Any) -> Any:
        try:
            return device.__getattr__(name)
        except AttributeError:
            return answer(chip, device)

    _answer(xla_client.Device, name, own_or_made_up)


def _coords(chip: Target, device: Any) -> list[int]:
    """A host's chips are two wide. Those with one core lie in a plane."""
    number = device.id // chip.devices_per_chip
    is_flat = chip.cores * chip.devices_per_chip == 1
    return [number % 2, number // 2, 0] if is_flat else [number % 2, number // 2 % 2, number // 4]


_answer(xla_client.Client, "platform", lambda chip, client: "tpu")
_answer(xla_client.Device, "platform", lambda chip, device: "tpu")
_answer(xla_client.Device, "device_kind", lambda chip, device: chip.device_kind)
_answer(xla_client.Device, "num_cores", lambda chip, device: chip.cores)
_answer_if_missing("coords", _coords)
_answer_if_missing("core_on_chip", lambda chip, device: device.id % chip.devices_per_chip)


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

    def shortened(client: Any) -> Any:
        count = _shown or _without_spares.get(id(client))
        return original(client) if count is None else shorten(original(client), count)

    setattr(xla_client.Client, name, shortened)


_device_count = xla_client.Client.device_count
_shorten("devices", lambda devices, count: devices[:count])
_shorten("local_devices", lambda devices, count: devices[:count])
_shorten("device_count", min)
_shorten("local_device_count", min)

_get_backend, _canonical_platform = xla_bridge.get_backend, xla_bridge.canonicalize_platform


def _replace_cached(name: str, replacement: Any) -> None:
    """Replaces a cached function of `xla_bridge`, also in the modules that have imported it, such as `jax`."""
    original = getattr(xla_bridge, name)
    replacement.cache_clear = original.cache_clear
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and vars(module).get(name) is original:
            setattr(module, name, replacement)


def _never_cache_the_tpu(name: str) -> None:
    """The cache's key has no interceptor in it, so the chip's devices would stay visible afterwards."""
    cached = getattr(xla_bridge, name)

    @functools.wraps(cached.__wrapped__)
    def query(*args: Any, **kwargs: Any) -> Any:
        asks_for_tpu = "tpu" in args or "tpu" in kwargs.values()
        return (cached.__wrapped__ if asks_for_tpu else cached)(*args, **kwargs)

    _replace_cached(name, query)


@functools.wraps(_get_backend.__wrapped__)
def _backend(platform: Any = None) -> Any:
    """Lists of the TPU's devices are the real device's, but JAX's lowering finds no TPU."""
    if platform != "tpu":
        return _get_backend(platform)
    asker = sys._getframe(1)
    if _chip() and (asker.f_globals is vars(xla_bridge) or _sees_the_chip(asker)):
        return _get_backend(None)
    return xla_bridge._get_backend_uncached(platform)


@functools.wraps(_canonical_platform)
def _platform(platform: str) -> str:
    """For the query that makes JAX start its backends, and so load this module: it is past `get_backend` already."""
    lookup = sys._getframe(1)
    is_lookup = lookup.f_code is xla_bridge._get_backend_uncached.__code__
    is_past_ours = lookup.f_back is not None and lookup.f_back.f_globals is not globals()
    if platform == "tpu" and is_lookup and is_past_ours and _chip():
        return xla_bridge.default_backend()
    return _canonical_platform(platform)


_replace_cached("get_backend", _backend)
_never_cache_the_tpu("local_devices")
_never_cache_the_tpu("process_count")
xla_bridge.canonicalize_platform = _platform


def forget_the_chip() -> None:
    """Clears the caches behind the functions above, for code that took JAX's own before smalti was loaded."""
    for query in xla_bridge.get_backend, xla_bridge.local_devices, xla_bridge.process_count:
        query.cache_clear()


def most_devices() -> int | None:
    """Returns how many devices there are, hidden ones included, or None if JAX has not made them yet."""
    return _device_count(_get_backend()) if xla_bridge.backends_are_initialized() else None


def devices_asked_for() -> int | None:
    """Returns the number of CPU devices that the program has told JAX to make, if it has."""
    if jax.config.jax_num_cpu_devices > 0:
        return int(jax.config.jax_num_cpu_devices)
    flags = re.findall(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(flags[-1]) if flags else None


def make_devices(count: int) -> None:
    """Has JAX make at least `count` CPU devices when it starts. The spare ones are hidden until `show_devices`."""
    registration = xla_bridge._backend_factories["cpu"]
    make, setting = registration.factory, xla_bridge.num_cpu_devices

    def make_enough() -> Any:
        """The setting itself is left alone: JAX's tests fail if one changes while they run."""
        usual = devices_asked_for() or 1
        xla_bridge.num_cpu_devices = types.SimpleNamespace(value=max(count, usual))
        try:
            client = make()
        finally:
            xla_bridge.num_cpu_devices = setting
        if count > usual:
            _without_spares[id(client)] = usual
        return client

    registration.factory = make_enough


def show_devices(count: int | None) -> int | None:
    """Shows the first `count` devices, or with None those that JAX would have by itself. Returns the last setting."""
    global _shown
    before, _shown = _shown, count
    forget_the_chip()
    return before
