"""Turns the hook or the interpreter on for a whole program, which need not know of smalti.

JAX calls `initialize` as it starts its backends. That happens in programs that have no use for smalti, so nothing else
is imported until one of the environment variables is found to be set.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from smalti.targets import get_target

__all__ = ["activate_from_environment", "initialize", "running_tests"]

_SPARE_DEVICES = 8
_pytest_is_running = False
_is_active = False


def initialize() -> None:
    """Does what the SMALTI_* environment variables ask for, or else ends the program with status 2."""
    try:
        activate_from_environment()
        _make_devices()
    except Exception as error:
        # JAX logs whatever a plugin raises, even SystemExit, and the program would go on without what was asked for.
        sys.stdout.flush()
        variable = "SMALTI_HOOK" if os.environ.get("SMALTI_HOOK") else "SMALTI_INTERPRET"
        print(f"smalti: error: {variable} cannot take effect: {error}", file=sys.stderr, flush=True)
        os._exit(2)


@contextlib.contextmanager
def running_tests(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets `variables` for one run of pytest. Afterwards the process is as it would be without that run."""
    global _pytest_is_running
    was_running = _pytest_is_running
    before = {name: os.environ.get(name) for name in variables}
    changes_settings = not was_running or before != variables
    was_active = _deactivate() if changes_settings else False
    _pytest_is_running = True
    os.environ.update(variables)
    if "jax" in sys.modules:  # It may have started already, and then it does not call `initialize`.
        with contextlib.suppress(Exception):  # The plugin tries again before it collects tests, and reports the error.
            activate_from_environment()
    try:
        yield
    finally:
        _pytest_is_running = was_running
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if changes_settings and (_deactivate() or was_active):
            activate_from_environment()


def _deactivate() -> bool:
    """Undoes `activate_from_environment`. Returns whether there was anything to undo."""
    global _is_active
    if not _is_active:
        return False
    from smalti.compat.emulation.device_counts import show_devices
    from smalti.compat.interception import intercept_everything

    intercept_everything(None)
    show_devices(None)
    _is_active = False
    return True


def activate_from_environment() -> None:
    """Activates the hook or the interpreter in every thread, if an environment variable asks for one.

    `SMALTI_PIPELINE` names the passes to run first. The hook or the interpreter adds the rest that it needs.
    """
    global _is_active
    hooked, interpreted = os.environ.get("SMALTI_HOOK"), os.environ.get("SMALTI_INTERPRET")
    if _is_active or not (hooked or interpreted):
        return
    from smalti.compat.emulation.device_counts import show_devices
    from smalti.compat.interception import intercept_everything
    from smalti.framework import Pipeline, load_plugin
    from smalti.frontend.hook import Hook
    from smalti.frontend.interpreter import Interpreter
    from smalti.mosaic.pipelines import LEGALIZING

    if hooked and interpreted:
        raise ValueError("SMALTI_INTERPRET is set too, and a kernel is either compiled or interpreted")
    for plugin in filter(None, os.environ.get("SMALTI_PLUGINS", "").split(os.pathsep)):
        load_plugin(plugin)
    target = get_target(hooked or interpreted or "")
    pipeline, dump_to = None, None
    if passes := os.environ.get("SMALTI_PIPELINE"):
        pipeline = Pipeline.parse(passes)
    if folder := os.environ.get("SMALTI_DUMP_TO"):
        dump_to = Path(folder).absolute()
        dump_to.mkdir(parents=True, exist_ok=True)
    if hooked:
        intercept_everything(Hook(target, pipeline or Pipeline.parse(LEGALIZING), dump_to=dump_to))
    else:
        options = _interpreter_options(os.environ)
        options.update(whole_program=True, runs_once=_pytest_is_running)
        interpreter = Interpreter(target, pipeline=pipeline, dump_to=dump_to, **options)
        show_devices(_device_count())
        intercept_everything(interpreter)
    _is_active = True


def _interpreter_options(variables: Mapping[str, str]) -> dict[str, Any]:
    """Returns the options of `interpret` that the environment variables set."""
    options: dict[str, Any] = {"waive": frozenset(variables.get("SMALTI_WAIVE", "").replace(",", " ").split())}
    for name in ("checks", "strict", "lowered", "compiled"):
        variable = f"SMALTI_{name.upper()}"
        if text := variables.get(variable):
            if text not in ("0", "1"):
                raise ValueError(f"{variable} must be 0 or 1, not {text!r}")
            options[name] = text == "1"
    return options | {"numerics": variables.get("SMALTI_NUMERICS") or "chip"}


def _device_count() -> int | None:
    """Returns how many devices the program is to see, or None to leave that to JAX."""
    from smalti.compat.emulation.device_counts import most_devices

    text = os.environ.get("SMALTI_DEVICES")
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= 256):
        raise ValueError(f"the number of devices must be from 1 to 256, not {text!r}")
    if (made := most_devices()) is not None and made < int(text):
        raise ValueError(f"{text} devices are asked for, but JAX has already started with {made}")
    return int(text)


def _make_devices() -> None:
    """Has JAX make enough devices. Under pytest it makes spare ones, hidden until a test's marker asks for them."""
    if not os.environ.get("SMALTI_INTERPRET"):
        return
    from smalti.compat.emulation.device_counts import devices_asked_for, make_devices, show_devices

    count = _device_count()
    if count or (_pytest_is_running and not devices_asked_for()):
        make_devices(max(count or 1, _SPARE_DEVICES if _pytest_is_running else 1))
        show_devices(count or 1)
