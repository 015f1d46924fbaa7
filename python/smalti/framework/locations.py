"""Finds the line that the user wrote, given an MLIR location."""

import functools
import linecache
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

_JAX_CORE = re.compile(r"(^|[/\\])jax[/\\]_src[/\\]")
_COMMAND = re.compile(r"[/\\]smalti_tools[/\\]")
_SMALTI = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_SOURCE_BYTES = 16 << 20


class SourceLine(NamedTuple):
    """A position in a source file."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


def frames(location: ir.Location) -> Iterator[SourceLine]:
    """Yields every file position in the location, innermost call first."""
    pending = [location]
    while pending:
        location = pending.pop()
        kind = type(location)
        if kind is ir.NameLoc:
            pending.append(location.child_loc)
        elif kind is ir.CallSiteLoc:
            pending += [location.caller, location.callee]
        elif kind is ir.FileLineColLoc:
            yield SourceLine(location.filename, location.start_line, location.start_col)
        elif kind is ir.FusedLoc:
            pending += reversed(location.locations)


def source_line(location: ir.Location) -> SourceLine | None:
    """Returns the innermost frame outside JAX's core and smalti, if the location has one."""
    for frame in frames(location):
        if _COMMAND.search(frame.file):
            return None  # The frames from here outwards only started the `smalti` command.
        if is_users(frame.file):
            return frame
    return None


@functools.lru_cache(1 << 10)
def is_users(file: str) -> bool:
    """Returns whether a file is outside JAX's core and smalti."""
    return not file.startswith(_SMALTI) and not _JAX_CORE.search(file)


def source_text(file: str) -> list[str]:
    """Returns the lines of a source file or notebook cell, or none if it cannot be read or is too large."""
    on_disk = os.path.isfile(file) and os.path.getsize(file) <= _MAX_SOURCE_BYTES
    if on_disk:
        linecache.checkcache(file)
    return [line.rstrip("\n") for line in linecache.getlines(file)] if on_disk or file in linecache.cache else []


def printable(text: str) -> str:
    """Escapes the control characters in a text, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda control: ascii(control[0])[1:-1], text)
