"""What costing a kernel has to assume."""

import dataclasses
import os
from collections.abc import Mapping

from jaxlib.mlir import ir

from smalti.cost.records import Unknown
from smalti.framework import SourceLine, source_line, walk


@dataclasses.dataclass
class Findings:
    """What an evaluation was told, and what it had to assume."""

    trips: Mapping[str, int] = dataclasses.field(default_factory=dict)
    unknowns: dict[str, Unknown] = dataclasses.field(default_factory=dict)
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    def note(self, op: ir.Operation, text: str) -> None:
        self.notes[f"{place(op)}: {text}"] = None

    def unknown(self, op: ir.Operation, kind: str, key: str, message: str) -> None:
        file, line, _ = line_of(op) or ("", 0, 0)
        self.unknowns.setdefault(key, Unknown(kind=kind, key=key, message=message, file=file, line=line))

    def assume_trips(self, loop: ir.Operation) -> int:
        key = place(loop)
        if key not in self.trips:
            self.unknown(loop, "trip count", key, "a loop in the kernel has an unknown trip count, and counts once")
        return self.trips.get(key, 1)


def line_of(op: ir.Operation) -> SourceLine | None:
    """Pallas gives a kernel's function no location, so that of the first op inside it stands in."""
    return source_line(op.location) or next(filter(None, (source_line(inner.location) for inner in walk(op))), None)


def place(op: ir.Operation) -> str:
    line = line_of(op)
    return f"{os.path.basename(line.file)}:{line.line}" if line else op.name
