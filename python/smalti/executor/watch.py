"""Carries a kernel's faults out of a running JAX program, and an interrupt into it.

XLA keeps only the text of what a host callback raises. So an error goes through the program as a number, and whoever
called the program raises it.
"""

import collections
import contextlib
import dataclasses
import functools
import re
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from smalti.executor.errors import bare, sent

_Result = TypeVar("_Result")
_SHORT_SECONDS = 0.02
_MEETINGS, _SEVERAL_DEVICES = threading.Lock(), threading.RLock()

KERNELS_RUN = collections.Counter[str]()
"""By mode, in the programs that have a watch. A program's kernels count once, however often it runs."""


@functools.cache
def _also(kind: Any, other: Any) -> type[BaseException]:
    fields = {"__module__": kind.__module__, "__str__": kind.__str__, "__repr__": kind.__repr__}
    return type(kind.__name__, (kind, other), fields)


def _as_raised(fault: BaseException, runtime_error: type[Exception]) -> BaseException:
    is_ours = type(fault).__module__.startswith("smalti")
    return bare(fault, _also(type(fault), runtime_error) if is_ours else None)  # type: ignore[arg-type]


def arrived(error: Exception, runtime_error: type[Exception]) -> BaseException | None:
    """What a host callback raised, to cause this error of XLA's."""
    if found := re.search(r"smalti's executor stopped \(fault (\d+)\)", str(error)):
        return _as_raised(sent(int(found[1])), runtime_error)
    return KeyboardInterrupt() if re.search(r"(?s)callback.*KeyboardInterrupt", str(error)) else None


@dataclasses.dataclass
class _Meeting:
    present: int = 0
    results: list[Any] = dataclasses.field(default_factory=list)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass(eq=False)
class Watch:
    """Of one program."""

    runtime_error: type[Exception] = RuntimeError
    """What XLA raises. A kernel's fault is one of these too."""
    on_several_devices: bool = False
    is_only_caller: bool = False
    """No function of smalti's stands between the program and its user."""
    calls_host: bool = False
    seconds: float = 0
    """Of the last run."""
    polls: bool = False
    """Some kernel may run for long, and looks at `interrupted` while it does."""
    modes: list[str] = dataclasses.field(default_factory=list)
    """Of the kernels that have not been counted."""
    interrupted: bool = False
    failures: list[int] = dataclasses.field(default_factory=list)
    visits: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    meetings: dict[Hashable, _Meeting] = dataclasses.field(default_factory=dict)

    def deliver(self, number: int) -> None:
        """In a host callback, fails unless the number is zero. One device of several must go on to the end, or the
        others would wait for it for ever."""
        if number and self.on_several_devices:
            self.failures.append(number)
        elif number:
            error = sent(number)
            raise RuntimeError(f"smalti's executor stopped (fault {number})\n{type(error).__name__}: {error}") from None

    def once_for_all(self, site: Hashable, device: int, devices: int, work: Callable[[], _Result]) -> _Result:
        """In a host callback that each device makes in turn. The first to come does the work for all."""
        with _MEETINGS:
            self.visits[site, device] += 1
            key = site, self.visits[site, device]
            meeting = self.meetings.setdefault(key, _Meeting())
            meeting.present += 1
            if meeting.present == devices:
                del self.meetings[key]
        with meeting.lock:
            meeting.results = meeting.results or [work()]
        return meeting.results[0]

    def run(self, execute: Callable[[], _Result]) -> _Result:
        """`execute` runs the program to its end. On several devices runs take turns, so their callbacks never mix."""
        with _SEVERAL_DEVICES if self.on_several_devices else contextlib.nullcontext():
            return self._run(execute)

    def _run(self, execute: Callable[[], _Result]) -> _Result:
        KERNELS_RUN.update(self.modes)
        self.modes.clear()
        start = time.perf_counter()
        try:
            result = self._interruptibly(execute) if self.polls else execute()
        except (RuntimeError, ValueError) as error:
            fault = arrived(error, self.runtime_error)
            if fault is None:
                raise
        else:
            self.seconds = time.perf_counter() - start
            if not self.failures:
                return result
            fault = _as_raised(sent(self.failures[0]), self.runtime_error)
        finally:
            for left in (self.failures, self.visits, self.meetings):
                left.clear()
        raise fault

    @property
    def needs_python(self) -> bool:
        """Whether each later run has to go through `run` too. That would slow a short program down several times, so
        JAX may call one straight from C++, and its faults are then XLA's errors with the same text."""
        return self.calls_host and (self.on_several_devices or self.is_only_caller or self.seconds > _SHORT_SECONDS)

    def _interruptibly(self, execute: Callable[[], _Result]) -> _Result:
        """In another thread, since Python takes no signal in one that waits for XLA."""
        results, errors, done = list[_Result](), list[BaseException](), threading.Event()

        def work() -> None:
            try:
                results.append(execute())
            except BaseException as error:
                errors.append(error)
            done.set()

        try:
            threading.Thread(target=work, daemon=True).start()
            done.wait()
        except BaseException:
            self.interrupted = True
            done.wait()
            self.interrupted = False
            raise
        if errors:
            raise errors.pop()
        return results.pop()
