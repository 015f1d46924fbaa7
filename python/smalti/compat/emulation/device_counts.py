"""Sets how many devices a program sees, after JAX has started too. JAX makes spare ones, and smalti hides them."""

import os
import re
import types
from collections.abc import Callable

import jax
from jaxlib.xla_client import Client

from smalti.compat.as_chip.devices import clear_device_caches
from smalti.compat.patches import Attribute, Function, Patch, apply
from smalti.compat.private import PrivateModule, read

__all__ = ["PATCHES", "devices_asked_for", "make_devices", "most_devices", "show_devices"]

_BRIDGE = "jax._src.xla_bridge"
xla_bridge = PrivateModule(_BRIDGE)

_shown: int | None = None
_without_spares: dict[int, int] = {}
"""By the `id` of a client that has spare devices: how many JAX would have made by itself."""


def most_devices() -> int | None:
    """Returns how many devices there are, hidden ones included, or None if JAX has not made them yet."""
    if not xla_bridge.backends_are_initialized():
        return None
    return _DEVICE_COUNT.original(xla_bridge.get_backend())


def devices_asked_for() -> int | None:
    """Returns the number of CPU devices that the program has told JAX to make, if it has."""
    if jax.config.jax_num_cpu_devices > 0:
        return int(jax.config.jax_num_cpu_devices)
    flags = re.findall(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(flags[-1]) if flags else None


def make_devices(count: int) -> None:
    """Has JAX make at least `count` CPU devices when it starts. The spare ones are hidden until `show_devices`."""
    apply(PATCHES)
    registration, bridge = xla_bridge._backend_factories["cpu"], read(_BRIDGE)
    make, setting = registration.factory, xla_bridge.num_cpu_devices

    def make_enough() -> Client:
        usual = devices_asked_for() or 1
        # The setting's value is left alone: JAX's tests fail if one changes while they run.
        bridge.num_cpu_devices = types.SimpleNamespace(value=max(count, usual))
        try:
            client = make()
        finally:
            bridge.num_cpu_devices = setting
        if count > usual:
            _without_spares[id(client)] = usual
        return client

    registration.factory = make_enough


def show_devices(count: int | None) -> int | None:
    """Shows the first `count` devices, or with None those that JAX would have by itself. Returns the last setting."""
    global _shown
    if count is not None:
        apply(PATCHES)
    before, _shown = _shown, count
    clear_device_caches()
    return before


def _shortening_patch(method: str, shorten: Function) -> Patch:
    """Returns a patch that applies `shorten(result, count)` to a client's method, while some devices are hidden."""

    def make(original: Callable[[Client], object]) -> Callable[[Client], object]:
        def shortened(client: Client) -> object:
            count = _shown or _without_spares.get(id(client))
            return original(client) if count is None else shorten(original(client), count)

        return shortened

    return Patch(Attribute(f"jaxlib.xla_client:Client.{method}"), "set the number of devices", make)


_DEVICE_COUNT = _shortening_patch("device_count", min)
PATCHES = (
    _DEVICE_COUNT,
    _shortening_patch("local_device_count", min),
    _shortening_patch("devices", lambda devices, count: devices[:count]),
    _shortening_patch("local_devices", lambda devices, count: devices[:count]),
)
