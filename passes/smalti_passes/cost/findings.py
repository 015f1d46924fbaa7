"""What the user supplied, and what had to be assumed."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.cost import KernelCost, Unknown
from smalti.framework import SourceLine, warning

EVERY_LOOP = "*"


class SuppliedTrips(Mapping[str, int]):
    """Trip counts by `file.py:line`, from entries such as "train.py:12=100". A bare number is for every loop."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._counts = {}
        for entry in entries:
            key, _, count = entry.rpartition("=")
            if not (count.isascii() and count.isdigit()):
                raise ValueError(f"a trip count is written FILE:LINE=COUNT, or COUNT for every loop, not {entry!r}")
            self._counts[os.path.basename(key) or EVERY_LOOP] = int(count)
        self.unused = set(self._counts) - {EVERY_LOOP}

    def __getitem__(self, key: str) -> int:
        self.unused.discard(key)
        return self._counts[key if key in self._counts else EVERY_LOOP]

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)


@dataclasses.dataclass
class Findings:
    trips: SuppliedTrips
    unknowns: dict[tuple[str, str], Unknown] = dataclasses.field(default_factory=dict)
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def kernel(self, where: ir.Location, cost: KernelCost) -> None:
        for unknown in cost.unknowns:
            self.unknown(where, unknown)
        for note in cost.notes:
            self.note(note)

    def unknown(self, where: ir.Location, unknown: Unknown) -> None:
        """Lists it and warns, once."""
        if (unknown.kind, unknown.key) in self.unknowns:
            return
        self.unknowns[unknown.kind, unknown.key] = unknown
        if unknown.kind == "trip count":
            remedy = f"trips={{{unknown.key!r}: N}}, or the pass option trips={unknown.key}=N"
        else:
            remedy = f"costs={{{unknown.key!r}: Cost(...)}}, a rule in COST_RULES, or a smalti.given_cost attribute"
        warning(where, f"{unknown.message}; supply it with {remedy}")


def place(line: SourceLine, otherwise: str) -> str:
    return f"{os.path.basename(line.file)}:{line.line}" if line.file else otherwise
