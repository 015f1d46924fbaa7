"""Carries a kernel's faults out of a running JAX program, and an interrupt into it.

XLA keeps only the text of what a host callback raises. So an error goes through the program as a number, and whoever
called the program raises it.
"""

import collections
import dataclasses
import functools
import re
import threading
from collections.abc import Callable
from typing import TypeVar

from smalti.executor.errors import bare, sent

_Result = TypeVar("_Result")

KERNELS_RUN = collections.Counter[str]()
"""By mode, in the programs that have a watch. A program's kernels count once, however often it runs."""


@functools.cache
def _also(kind: type[BaseException], other: type[BaseException]) -> type[BaseException]:
    fields = {"__module__": kind.__module__, "__str__": kind.__str__, "__repr__": kind.__repr__}
    return type(kind.__name__, (kind, other), fields)


@dataclasses.dataclass(eq=False)
class Watch:
    """Of one program."""

    runtime_error: type[Exception] = RuntimeError
    """What XLA raises. A kernel's fault is one of these too."""
    on_several_devices: bool = False
    calls_host: bool = False
    polls: bool = False
    """Some kernel may run for long, and looks at `interrupted` while it does."""
    modes: list[str] = dataclasses.field(default_factory=list)
    """Of the kernels that have not been counted."""
    interrupted: bool = False
    failures: list[int] = dataclasses.field(default_factory=list)

    def deliver(self, number: int) -> None:
        """In a host callback, fails unless the number is zero. One device of several must go on to the end, or the
        others would wait for it for ever."""
        if number and self.on_several_devices:
            self.failures.append(number)
        elif number:
            error = sent(number)
            raise RuntimeError(f"smalti's executor stopped (fault {number})\n{type(error).__name__}: {error}") from None

    def run(self, execute: Callable[[], _Result]) -> _Result:
        """`execute` runs the program to its end."""
        KERNELS_RUN.update(self.modes)
        self.modes.clear()
        try:
            result = self._interruptibly(execute) if self.polls else execute()
        except (RuntimeError, ValueError) as error:
            if not (found := re.search(r"smalti's executor stopped \(fault (\d+)\)", str(error))):
                raise
            number = int(found[1])
        else:
            if not self.failures:
                return result
            number = self.failures[0]
            del result
        finally:
            self.failures.clear()
        fault = sent(number)
        is_ours = type(fault).__module__.startswith("smalti")
        raise bare(fault, _also(type(fault), self.runtime_error) if is_ours else None)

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
