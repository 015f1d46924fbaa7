"""Turns the hook or the interpreter on for a whole program, which need not know of smalti.

JAX calls `initialize` as it starts its backends, and pytest loads this module as a plugin. Both happen in programs
that have no use for smalti, so nothing else is imported until a switch is found to be on.
"""

import os
import sys
from pathlib import Path
from typing import Any

from smalti.targets import TARGETS, get_target

__all__ = ["initialize"]


def initialize() -> None:
    """Reads SMALTI_HOOK or SMALTI_INTERPRET (a target), SMALTI_PIPELINE, SMALTI_PLUGINS and SMALTI_DUMP_TO."""
    try:
        _switch_on(os.environ.get("SMALTI_HOOK"), os.environ.get("SMALTI_INTERPRET"))
    except Exception as error:
        # JAX logs whatever a plugin raises, even SystemExit, and the program would go on without what was asked for.
        sys.stdout.flush()
        variable = "SMALTI_HOOK" if os.environ.get("SMALTI_HOOK") else "SMALTI_INTERPRET"
        print(f"smalti: error: {variable} cannot take effect: {error}", file=sys.stderr, flush=True)
        os._exit(2)


def _switch_on(hooked: str | None, interpreted: str | None) -> None:
    if not hooked and not interpreted:
        return
    from smalti.compat.interception import intercept_everything
    from smalti.framework import Pipeline, load_plugin
    from smalti.frontend.hook import Hook
    from smalti.frontend.interpret import Interpreter

    if hooked and interpreted:
        raise ValueError("SMALTI_INTERPRET is set too, and a kernel is either compiled or interpreted")
    target = get_target(hooked or interpreted or "")
    for plugin in filter(None, os.environ.get("SMALTI_PLUGINS", "").split(os.pathsep)):
        load_plugin(plugin)
    text, folder = os.environ.get("SMALTI_PIPELINE"), os.environ.get("SMALTI_DUMP_TO")
    pipeline, dump_to = Pipeline.parse(text) if text else None, Path(folder).absolute() if folder else None
    if dump_to:
        dump_to.mkdir(parents=True, exist_ok=True)
    intercept_everything((Hook if hooked else Interpreter)(target, pipeline=pipeline, dump_to=dump_to))


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("smalti").addoption(
        "--smalti-interpret",
        choices=list(TARGETS),
        metavar="TARGET",
        help=f"run every Pallas TPU kernel in smalti's executor, lowered for one of {', '.join(TARGETS)}",
    )


def pytest_collection(session: Any) -> None:
    """After the first conftest.py files, which may have settings for JAX, and before any test module is imported."""
    if target := session.config.getoption("smalti_interpret"):
        os.environ["SMALTI_INTERPRET"] = target  # For the processes that tests start, too.
    try:
        _switch_on(os.environ.get("SMALTI_HOOK"), os.environ.get("SMALTI_INTERPRET"))
    except Exception as error:
        import pytest

        raise pytest.UsageError(f"smalti: {error}") from None
