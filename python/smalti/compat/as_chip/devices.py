"""Makes JAX's devices answer as the chip, wherever an interceptor takes kernels on every platform.

Libraries and their tests ask a device what it is, and take another path or skip unless it is a TPU. JAX's own lowering
and dispatch must go on seeing the real device, so the answer depends on which module asks.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from jaxlib.xla_client import Client, Device

from smalti.compat.as_chip.tpu_info import device_kind_for, is_chip_query
from smalti.compat.interceptors import current
from smalti.compat.patches import Attribute, Function, ImportedFunction, NewAttribute, Patch
from smalti.compat.private import find
from smalti.targets import Target

__all__ = ["FIRST_QUERY_PATCHES", "PATCHES", "clear_device_caches", "forget_the_chip"]

_BRIDGE = "jax._src.xla_bridge"

_SEE_THE_DEVICE = ("jax._src.", "jaxlib.", "smalti.")
_PALLAS_CORE = "jax._src.pallas.mosaic.core"
_SEE_THE_CHIP = ("jax._src.test_util", _PALLAS_CORE)
_CACHED_QUERIES = "get_backend", "local_devices", "process_count"

_Answer = Callable[[Target, Device], object]
_has_answered_for_tpu = False


def clear_device_caches() -> None:
    """Clears JAX's cached lookups of backends and devices."""
    for name in _CACHED_QUERIES:
        if query := find(f"{_BRIDGE}:{name}"):
            query.cache_clear()


def forget_the_chip() -> None:
    """Removes the chip from JAX's caches, where code that took JAX's functions before the patches may have put it."""
    if _has_answered_for_tpu:
        clear_device_caches()


def _backend_for_tpu() -> Client:
    """Returns the real backend, as the answer to a lookup of "tpu"."""
    global _has_answered_for_tpu
    _has_answered_for_tpu = True
    return _GET_BACKEND.original(None)


def _chip() -> Target | None:
    """Returns the chip that devices are to answer as, if any."""
    active = current()
    return active.target if active and active.everywhere else None


def _sees_the_chip(asker: types.FrameType) -> bool:
    if asker.f_code is jax.default_backend.__code__ and asker.f_back:
        asker = asker.f_back
    module = asker.f_globals.get("__name__", "")
    return module.startswith(_SEE_THE_CHIP) or not module.startswith(_SEE_THE_DEVICE)


def _property_patch(path: str, answer: _Answer) -> Patch:
    """Returns the patch of a property, or of an attribute that only some devices have."""
    name = path.partition(".")[2]

    def make(original: property | None) -> property:
        def get(self: Device | Client) -> object:
            asker = sys._getframe(1)
            if name == "device_kind" and is_chip_query(asker) and asker.f_back:
                return device_kind_for(asker.f_back)
            if _sees_the_chip(asker) and (chip := _chip()):
                return answer(chip, self)
            return self.__getattr__(name) if original is None else original.__get__(self, type(self))

        return property(get)

    return Patch(NewAttribute(f"jaxlib.xla_client:{path}"), f"report the chip's {name}", make)


def _fallback_patch(name: str, answer: _Answer) -> Patch:
    """Returns a patch that makes up an attribute for devices that lack it. A real TPU keeps its own topology."""

    def own_or_made_up(chip: Target, device: Device) -> object:
        try:
            return device.__getattr__(name)
        except AttributeError:
            return answer(chip, device)

    return _property_patch(f"Device.{name}", own_or_made_up)


def _coords(chip: Target, device: Device) -> list[int]:
    """Returns a place for the device. A host's chips are two wide, and those with one core lie in a plane."""
    number = device.id // chip.devices_per_chip
    is_flat = chip.cores * chip.devices_per_chip == 1
    return [number % 2, number // 2, 0] if is_flat else [number % 2, number // 2 % 2, number // 4]


def _make_abstract_mesh(original: Callable[[], jax.sharding.AbstractMesh]) -> Function:
    """Hides a mesh of CPUs from Pallas. It would count cores on the mesh's device, and a CPU has no such figure."""

    @functools.wraps(original)
    def get_abstract_mesh() -> jax.sharding.AbstractMesh:
        mesh = original()
        is_pallas = sys._getframe(1).f_globals.get("__name__") == _PALLAS_CORE
        has_no_cores = mesh.abstract_device is not None and mesh.abstract_device.num_cores is None
        return jax.sharding.AbstractMesh((), ()) if is_pallas and has_no_cores and _chip() else mesh

    return get_abstract_mesh


def _make_get_backend(cached: Any) -> Function:
    """Makes the real backend answer to the name "tpu". JAX's lowering still finds no TPU."""

    @functools.wraps(cached.__wrapped__)
    def get_backend(platform: str | Client | None = None) -> Client:
        if platform != "tpu":
            return cached(platform)
        asker = sys._getframe(1)
        if _chip() and (asker.f_globals.get("__name__") == _BRIDGE or _sees_the_chip(asker)):
            return _backend_for_tpu()
        return cached.__wrapped__(platform)

    vars(get_backend)["cache_clear"] = cached.cache_clear
    return get_backend


def _make_uncached_for_tpu(cached: Any) -> Function:
    """Keeps the chip's devices out of a cache. Its key has no interceptor, so they would stay visible afterwards."""

    @functools.wraps(cached.__wrapped__)
    def query(*args: object, **kwargs: object) -> object:
        asks_for_tpu = "tpu" in args or "tpu" in kwargs.values()
        return (cached.__wrapped__ if asks_for_tpu else cached)(*args, **kwargs)

    vars(query)["cache_clear"] = cached.cache_clear
    return query


def _make_canonicalize_platform(original: Callable[[str], str]) -> Function:
    """Answers the lookups of "tpu" that bypass smalti's `get_backend`.

    The caller took JAX's function before it was patched, or its lookup is what starts JAX and so loads smalti.
    """

    @functools.wraps(original)
    def canonicalize_platform(platform: str) -> str:
        if platform == "tpu" and _chip() and _is_unpatched_lookup(sys._getframe(1)):
            return _backend_for_tpu().platform
        return original(platform)

    return canonicalize_platform


def _is_unpatched_lookup(frame: types.FrameType) -> bool:
    """Returns whether JAX's own `get_backend` has called `frame`, and was not itself called by smalti's."""
    get_backend = frame.f_back
    if get_backend is None or get_backend.f_code is not _GET_BACKEND.original.__wrapped__.__code__:
        return False
    return get_backend.f_back is None or get_backend.f_back.f_globals is not globals()


_DEVICE_KIND = _property_patch("Device.device_kind", lambda chip, device: chip.device_kind)
_GET_BACKEND = Patch(ImportedFunction(f"{_BRIDGE}:get_backend"), 'answer jax.devices("tpu")', _make_get_backend)
PATCHES = (
    _property_patch("Client.platform", lambda chip, client: "tpu"),
    _property_patch("Device.platform", lambda chip, device: "tpu"),
    _DEVICE_KIND,
    _property_patch("Device.num_cores", lambda chip, device: chip.cores),
    _fallback_patch("coords", _coords),
    _fallback_patch("core_on_chip", lambda chip, device: device.id % chip.devices_per_chip),
    Patch(Attribute("jax.sharding:get_abstract_mesh"), "count the chip's cores under a mesh", _make_abstract_mesh),
    _GET_BACKEND,
    Patch(Attribute(f"{_BRIDGE}:canonicalize_platform"), 'answer jax.devices("tpu")', _make_canonicalize_platform),
    *(
        Patch(
            ImportedFunction(f"{_BRIDGE}:{name}"),
            f"keep the chip out of the cache of jax.{name}",
            _make_uncached_for_tpu,
            optional=True,
        )
        for name in ("local_devices", "process_count")
    ),
)
FIRST_QUERY_PATCHES = (_DEVICE_KIND,)
"""For an interceptor that an environment variable activates, in the middle of the query that starts JAX's backends."""
