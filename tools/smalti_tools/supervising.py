"""Runs a command in a child process, so that a crash in MLIR's C++ still ends with a message and status 1.

A plugin can corrupt MLIR's memory in more ways than the framework can catch. This imports nothing heavy, so that the
process forks while it is small and has one thread.
"""

import _thread
import mmap
import os
import signal
import sys
import time

from smalti.entry_points import PLUGINS, entry_points

_CRASHES = "SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP"
_ECHO_SECONDS = 0.5
_shared = mmap.mmap(-1, 1024)


def note_activity(what: str) -> None:
    """Records what the process is doing, in words that can follow "MLIR crashed"."""
    _shared[:] = what.encode(errors="replace")[: len(_shared)].ljust(len(_shared), b"\0")


def supervise(program: str) -> None:
    """Forks, and returns only in the child. The parent waits, and reports a crash.

    Forking adds about 7% to a short run, so it is done only if there is a plugin.
    """
    loads = any(word.lstrip("-").startswith("load-pass-plugin") for word in sys.argv)
    if not hasattr(os, "fork") or not (loads or any(home != "smalti_passes" for _, home in entry_points(PLUGINS))):
        return
    lifeline, held = os.pipe()
    if (child := os.fork()) == 0:
        os.close(held)
        _thread.start_new_thread(_end_with_parent, (lifeline,))
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _Interrupt())
        return
    for stopping in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stopping, lambda number, _: os.kill(child, number))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0 and (name := signal.Signals(-status).name) in _CRASHES:
        activity = _shared[:].rstrip(b"\0").decode(errors="replace")
        print(f"{program}: error: MLIR crashed with {name} {activity}".rstrip(), file=sys.stderr, flush=True)
        status = 1
    os._exit(status if status >= 0 else 128 - status)


def _end_with_parent(lifeline: int) -> None:
    """Exits when the parent does, which closes the pipe."""
    os.read(lifeline, 1)
    os._exit(1)


class _Interrupt:
    """A SIGINT handler that ignores the echo: Ctrl-C arrives once directly, and once through the parent."""

    latest = -_ECHO_SECONDS

    def __call__(self, *_: object) -> None:
        if time.monotonic() - self.latest > _ECHO_SECONDS:
            self.latest = time.monotonic()
            raise KeyboardInterrupt
