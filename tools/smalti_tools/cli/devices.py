"""Makes the devices that --devices or SMALTI_DEVICES asks for."""

import contextlib
import os
from collections.abc import Iterator

from smalti_tools.console import UsageError

_MAX_DEVICES = 256


@contextlib.contextmanager
def showing_devices(flag: str | None) -> Iterator[None]:
    """Shows a program as many CPU devices as `flag` says, or else the variable. Without either, JAX decides."""
    source, text = ("SMALTI_DEVICES", os.environ.get("SMALTI_DEVICES") or None) if flag is None else ("--devices", flag)
    if text is None:
        yield
        return
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= _MAX_DEVICES):
        raise UsageError(f"{source} must be from 1 to {_MAX_DEVICES}, not {text[:60]!r}")
    from smalti.compat.emulation.device_counts import make_devices, most_devices, show_devices

    if (made := most_devices()) is None:
        make_devices(int(text))
    elif made < int(text):
        raise UsageError(f"{source} asks for {text} devices, but JAX has already started with {made}")
    # The variables are for the workers of `tune`, and for SMALTI_INTERPRET.
    variables = {name: os.environ.get(name) for name in ("JAX_NUM_CPU_DEVICES", "SMALTI_DEVICES")}
    os.environ.update(dict.fromkeys(variables, text))
    before = show_devices(int(text))
    try:
        yield
    finally:
        show_devices(before)
        for name, value in variables.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
