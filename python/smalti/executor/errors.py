"""Defines the executor's errors, and carries them through a JAX program as numbers."""

import collections
import itertools
import traceback
from collections.abc import Iterable

from jaxlib.mlir import ir

from smalti.framework import CompileError, Diagnostic

Note = tuple[ir.Location, str]

_SENT: collections.deque[tuple[int, BaseException]] = collections.deque(maxlen=256)
_NUMBERS = itertools.count(1)


def without_traceback(error: BaseException, kind: type[BaseException] | None = None) -> BaseException:
    """Returns a copy of an error without its traceback, whose frames hold the kernel's buffers."""
    kind = kind or type(error)
    copy = kind.__new__(kind)
    copy.args, copy.__dict__ = error.args, dict(error.__dict__)
    return copy


def send(error: BaseException) -> int:
    """Gives an error a number, which can pass through a JAX program. One from outside smalti keeps its traceback as
    text.
    """
    copy = without_traceback(error)
    if not type(error).__module__.startswith("smalti"):
        copy.add_note("".join(traceback.format_tb(error.__traceback__)))
    _SENT.append((number := next(_NUMBERS), copy))
    return number


def sent(number: int) -> BaseException:
    """Returns the error that `send` gave this number."""
    return dict(_SENT)[number]


class Unsupported(CompileError):
    """The kernel holds something that the executor cannot run."""

    def __init__(self, location: ir.Location, message: str) -> None:
        super().__init__([Diagnostic("error", message, location)])


class KernelError(Exception):
    """A kernel did something that has no defined result on a chip.

    Attributes:
        kind: A name for the fault, such as "out-of-bounds".
        diagnostic: The message. Its `source` is the kernel's Python line.
        grid_point: The step in which it happened, or None if the fault is that something never happened. On a
            SparseCore it is the position in the mesh: the core, and then the subcore.
        buffer: The buffer's name, such as "input 0" or "scratch 1".
        device: The logical device, in a kernel that runs on several.
    """

    def __init__(
        self,
        kind: str,
        message: str,
        location: ir.Location,
        *,
        grid_point: tuple[int, ...] | None = None,
        buffer: str | None = None,
        device: int | None = None,
        notes: Iterable[Note] = (),
        core: str | None = None,
    ) -> None:
        self.kind, self.grid_point, self.buffer, self.device = kind, grid_point, buffer, device
        remarks = tuple(Diagnostic("note", text, at) for at, text in notes)
        self.diagnostic = Diagnostic("error", f"{message}{place(grid_point, device, core)} [{kind}]", location, remarks)
        super().__init__(str(self.diagnostic))


def place(grid_point: tuple[int, ...] | None, device: int | None, core: str | None = None) -> str:
    """Returns the clause for the end of a message that names the grid point, or else the core, and the device."""
    step = f", on {core}" if core else f", at grid point {grid_point}"
    return (step if grid_point else "") + ("" if device is None else f", on device {device}")


class ExecutorWarning(UserWarning):
    """A kernel runs on the NumPy executor despite `compiled=True`, because the compiled mode cannot express it."""
