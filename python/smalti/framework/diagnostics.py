"""Errors, warnings and remarks, each at the location of an op."""

import collections
import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Literal, Self, TypeAlias

from jaxlib.mlir import ir

from smalti.framework.locations import SourceLine, printable, source_line, source_text

Severity: TypeAlias = Literal["error", "warning", "remark", "note"]
Culprit: TypeAlias = "ir.Operation | ir.OpView | ir.Value | ir.Location"

_QUOTED_WIDTH = 200
_OP_DUMP = "see current operation"  # MLIR's note that prints the op, which may be a whole kernel.


@dataclasses.dataclass(frozen=True)
class Diagnostic:
    """A message at a location, with any notes that belong to it."""

    severity: Severity
    message: str
    location: ir.Location
    notes: tuple["Diagnostic", ...] = ()

    @classmethod
    def from_mlir(cls, native: "ir.Diagnostic | ir.DiagnosticInfo") -> Self:
        notes = tuple(cls.from_mlir(note) for note in native.notes if not note.message.startswith(_OP_DUMP))
        location = ir.Location.from_attr(native.location.attr, native.location.context)  # Gains its subclass.
        return cls(native.severity.name.lower(), native.message, location, notes)

    @property
    def source(self) -> SourceLine | None:
        """The line that the user wrote, if the location has one."""
        return source_line(self.location)

    def __str__(self) -> str:
        """Formats it as a compiler does: position, message, the source line if it can be read, then the notes."""
        source = self.source
        lines = [f"{source or '<unknown>'}: {self.severity}: {self.message}"]
        if source and self.severity != "note":
            quoted = source_text(source.file)[source.line - 1 : source.line]
            lines += [f"    {text.strip()}" for text in quoted if 0 < len(text.strip()) <= _QUOTED_WIDTH]
        return printable("\n".join([*lines, *map(str, self.notes)]))


class CompileError(Exception):
    """A module could not be read or compiled. If a pass crashed, its exception is the `__cause__`."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__("\n".join(map(str, self.diagnostics)))


class PassError(Exception):
    """Raised by a pass to fail the run with an error at an op. Each note is a pair of another op and a message."""

    def __init__(self, culprit: Culprit, message: str, notes: Iterable[tuple[Culprit, str]] = ()) -> None:
        if isinstance(culprit, ir.Operation | ir.OpView):
            name = culprit.operation.name
            if name not in message and name not in ("builtin.module", "func.func"):
                message = f"'{name}': {message}"
        self.diagnostic = _diagnostic("error", culprit, message, notes)
        super().__init__(str(self.diagnostic))
        if collector := _collector.get():
            collector.latest_error = self.diagnostic


class MissingPass(PassError):
    """Raised by a pass that finds the IR without what an earlier pass provides."""

    def __init__(self, culprit: Culprit, prerequisite: str) -> None:
        super().__init__(culprit, f"the IR is not ready for this pass: run {prerequisite} first")


class Collector:
    """Collects the diagnostics of one run of a pipeline, and the statistics of the step that is running."""

    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.counts = collections.Counter[str]()
        # MLIR's `Operation.walk` replaces an exception from its callback with a RuntimeError, so a copy is kept here.
        self.latest_error: Diagnostic | None = None

    @property
    def failed(self) -> bool:
        return any(diagnostic.severity == "error" for diagnostic in self.diagnostics)

    def add_native(self, error: ir.MLIRError) -> None:
        self.diagnostics += map(Diagnostic.from_mlir, error.error_diagnostics)

    def take(self, native: ir.Diagnostic) -> bool:
        """Records one of MLIR's diagnostics. This is the handler that MLIR calls."""
        try:
            self.diagnostics.append(Diagnostic.from_mlir(native))
        except RuntimeError:  # The bindings cannot convert the message.
            nowhere = ir.Location.unknown(native.location.context)
            self.diagnostics.append(Diagnostic("error", "a name is not valid UTF-8", nowhere))
        return True

    @contextlib.contextmanager
    def collecting(self, context: ir.Context) -> Iterator[None]:
        """Collects what MLIR emits in this context, and what `warning` and `remark` emit in this thread."""
        token = _collector.set(self)
        try:
            with context.attach_diagnostic_handler(self.take):
                yield
        finally:
            _collector.reset(token)


_collector: contextvars.ContextVar[Collector | None] = contextvars.ContextVar("collector", default=None)


def warning(culprit: Culprit, message: str, notes: Iterable[tuple[Culprit, str]] = ()) -> None:
    """Adds a warning to the running pipeline's diagnostics. Outside a pipeline it is a Python warning."""
    _emit(_diagnostic("warning", culprit, message, notes))


def remark(culprit: Culprit, message: str, notes: Iterable[tuple[Culprit, str]] = ()) -> None:
    """Adds a remark to the running pipeline's diagnostics, if there is one."""
    _emit(_diagnostic("remark", culprit, message, notes))


def pass_on(diagnostics: Iterable[Diagnostic]) -> None:
    """Emits the warnings and remarks of a pipeline that a pass has run."""
    for diagnostic in diagnostics:
        _emit(diagnostic)


def count(statistic: str, amount: int = 1) -> None:
    """Adds to a statistic of the running pass, if there is one."""
    if collector := _collector.get():
        collector.counts[statistic] += amount


def counted() -> dict[str, int]:
    """Returns the statistics of the pass that is running, or has just run."""
    collector = _collector.get()
    return dict(collector.counts) if collector else {}


def _emit(diagnostic: Diagnostic) -> None:
    if collector := _collector.get():
        collector.diagnostics.append(diagnostic)
    elif diagnostic.severity == "warning":
        warnings.warn(str(diagnostic), stacklevel=3)


def _diagnostic(
    severity: Severity, culprit: Culprit, message: str, notes: Iterable[tuple[Culprit, str]] = ()
) -> Diagnostic:
    location = culprit if isinstance(culprit, ir.Location) else culprit.location
    return Diagnostic(severity, message, location, tuple(_diagnostic("note", *note) for note in notes))
