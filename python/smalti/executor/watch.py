"""Carries a kernel's faults out of a running JAX program, and an interrupt into it.

XLA keeps only the text of what a host callback raises. So an error goes through the program as a number, and whoever
called the program raises it.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np

from smalti.executor.errors import sent, without_traceback

_Result = TypeVar("_Result")
_SHORT_SECONDS = 0.02
_SHARED_RUNS = threading.Lock()
_SEVERAL_DEVICES = threading.RLock()
_TICKETS = itertools.count()

KERNELS_RUN = collections.Counter[str]()
"""Counts the kernels that have run, by mode. A program's kernels count once, however often it runs."""


@functools.cache
def _also(kind: type[BaseException], other: type[Exception]) -> type[BaseException]:
    """Returns a subclass of both error types, which has the name and the text of the first."""
    fields = {"__module__": kind.__module__, "__str__": kind.__str__, "__repr__": kind.__repr__}
    return type(kind.__name__, (kind, other), fields)


def _as_raised(fault: BaseException, runtime_error: type[Exception]) -> BaseException:
    is_ours = type(fault).__module__.startswith("smalti")
    return without_traceback(fault, _also(type(fault), runtime_error) if is_ours else None)  # type: ignore[arg-type]


def arrived(error: Exception, runtime_error: type[Exception]) -> BaseException | None:
    """Returns what a host callback raised to cause this error of XLA's, or None if it has another cause."""
    if found := re.search(r"smalti's executor stopped \(fault (\d+)\)", str(error)):
        return _as_raised(sent(int(found[1])), runtime_error)
    return KeyboardInterrupt() if re.search(r"(?s)callback.*KeyboardInterrupt", str(error)) else None


@dataclasses.dataclass
class _SharedRun:
    """One run of a kernel on all devices. `present` counts the devices that have asked for its result."""

    present: int = 0
    results: list[object] = dataclasses.field(default_factory=list)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass(eq=False)
class Watch:
    """Supervises the runs of one JAX program that holds interpreted kernels."""

    runtime_error: type[Exception] = RuntimeError
    """The type of error that XLA raises. A kernel's fault is one of these too."""
    on_several_devices: bool = False
    is_only_caller: bool = False
    """Whether no function of smalti's stands between the program and its user."""
    calls_host: bool = False
    seconds: float = 0
    """How long the last run took."""
    polls: bool = False
    """Whether some kernel may run for long, and looks at `interrupted` while it does."""
    modes: list[str] = dataclasses.field(default_factory=list)
    """The modes of the kernels that are not yet in `KERNELS_RUN`."""
    interrupted: bool = False
    failures: list[int] = dataclasses.field(default_factory=list)
    deposits: dict[int, Sequence[np.ndarray]] = dataclasses.field(default_factory=dict)
    """The operands that devices have left for a shared run, by their tickets."""
    shared_runs: dict[int, _SharedRun] = dataclasses.field(default_factory=dict)
    """By the ticket of the run's first device."""

    def deliver(self, number: int) -> None:
        """Raises the fault with this number from a host callback, unless the number is zero.

        On several devices it only records the fault. Each device must go on to the end, or the others would wait for
        ever.
        """
        if number and self.on_several_devices:
            self.failures.append(number)
        elif number:
            error = sent(number)
            raise RuntimeError(f"smalti's executor stopped (fault {number})\n{type(error).__name__}: {error}") from None

    def deposit(self, operands: Sequence[np.ndarray]) -> int:
        """Keeps a copy of one device's operands, and returns the ticket by which `once_for_all` finds them."""
        ticket = next(_TICKETS) % 2**31
        self.deposits[ticket] = [np.array(x) for x in operands]
        return ticket

    def once_for_all(self, tickets: Sequence[int], work: Callable[[list[Sequence[np.ndarray]]], _Result]) -> _Result:
        """Returns `work(deposits)` to each device that calls this with the same tickets. The first to come runs it."""
        with _SHARED_RUNS:
            shared = self.shared_runs.setdefault(tickets[0], _SharedRun())
            shared.present += 1
            if shared.present == len(tickets):
                del self.shared_runs[tickets[0]]
        with shared.lock:
            if not shared.results:
                shared.results.append(work([self.deposits.pop(ticket) for ticket in tickets]))
        return cast(_Result, shared.results[0])

    def run(self, execute: Callable[[], _Result]) -> _Result:
        """Calls `execute`, which runs the program, and raises any fault. Runs on several devices take turns."""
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
            for left in (self.failures, self.deposits, self.shared_runs):
                left.clear()
        raise fault

    @property
    def needs_python(self) -> bool:
        """Whether each later run has to go through `run` too.

        That would slow a short program down several times. So JAX may call one straight from C++, and its faults are
        then XLA's errors with the same text.
        """
        return self.calls_host and (self.on_several_devices or self.is_only_caller or self.seconds > _SHORT_SECONDS)

    def _interruptibly(self, execute: Callable[[], _Result]) -> _Result:
        """Runs the program in another thread, since Python takes no signal in one that waits for XLA."""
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
