"""From an MLIR location to the line that the user wrote."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

_JAX_CORE = re.compile(r"(^|[/\\])jax[/\\]_src[/\\]")
_SMALTI = os.path.dirname(os.path.dirname(__file__)) + os.sep


class SourceLine(NamedTuple):
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


def frames(location: ir.Location) -> Iterator[SourceLine]:
    """Every file position in the location, innermost call first."""
    pending = [location]
    while pending:
        location = pending.pop()
        if isinstance(location, ir.FileLineColLoc):
            yield SourceLine(location.filename, location.start_line, location.start_col)
        elif isinstance(location, ir.NameLoc):
            pending.append(location.child_loc)
        elif isinstance(location, ir.CallSiteLoc):
            pending += [location.caller, location.callee]
        elif isinstance(location, ir.FusedLoc):
            pending += reversed(location.locations)


def source_line(location: ir.Location) -> SourceLine | None:
    """The innermost frame outside JAX's core and smalti, if the location has one."""
    for frame in frames(location):
        if not frame.file.startswith(_SMALTI) and not _JAX_CORE.search(frame.file):
            return frame
    return None
