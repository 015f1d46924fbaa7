"""Collects what an estimate had to assume, and holds the trip counts that the user supplied."""

import dataclasses
import enum
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.cost import KernelCost, Unknown
from smalti.cost.runs import RunInputs
from smalti.framework import SourceLine, source_line, warning

EVERY_LOOP = "*"


class SuppliedTrips(Mapping[str, int]):
    """The user's trip counts by `file.py:line`, parsed from entries such as "train.py:12=100".

    A bare number applies to every loop. `unused` has the keys that no loop has asked for.
    """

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


class Extreme(enum.Enum):
    """Which bound to take for each trip count, size, branch and block index that is unknown."""

    LEAST = enum.auto()
    MOST = enum.auto()


@dataclasses.dataclass
class Assumptions:
    """The notes and unknowns of a program, or of one call of a kernel.

    Attributes:
        trips: The counts that the user supplied, by `Unknown.key`.
        skew: How many times its share the busiest group of a router gets.
        run: What a run of the program needs, if the costs are to be those of a run.
        time_factors: The least and the most that a program's time can be, over its predicted time, whatever its
            unknown loops and branches do. Those inside kernels are not in it.
        extreme: If set, each guess is a bound. Costing again with both shows how much the guesses matter.
        is_unbounded: Whether `Extreme.MOST` met a trip count that nothing limits.
        notes: An ordered set of assumptions that the user cannot replace.
        depends_on_data: Whether a value that only a run would tell had to be guessed.
    """

    trips: Mapping[str, int] = dataclasses.field(default_factory=dict)
    skew: float = 1
    run: RunInputs | None = None
    time_factors: tuple[float, float] = (1, 1)
    extreme: Extreme | None = None
    is_unbounded: bool = False
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    depends_on_data: bool = False
    _unknowns: dict[tuple[str, str], tuple[Unknown, ir.Location]] = dataclasses.field(default_factory=dict)
    _keys: dict[ir.Operation, str] = dataclasses.field(default_factory=dict)

    @property
    def unknowns(self) -> tuple[Unknown, ...]:
        return tuple(unknown for unknown, _ in self._unknowns.values())

    @property
    def has_guesses(self) -> bool:
        """Whether a trip count, a size, a branch or a block index had to be guessed."""
        return self.depends_on_data or any(kind in ("trip count", "size") for kind, _ in self._unknowns)

    def bounded(self, guess: int, most: Callable[[], int | None]) -> int:
        """Returns the guess at an unknown count, or else the bound that `extreme` asks for."""
        if self.extreme is None:
            return guess
        if self.extreme is Extreme.LEAST:
            return 0
        limit = most()
        self.is_unbounded |= limit is None
        return guess if limit is None else limit

    def note(self, text: str, about: ir.Operation | None = None) -> None:
        """Records an assumption, with the source line of the op that it is about."""
        self.notes[text if about is None else f"{line_key(line_of(about), about.name)}: {text}"] = None

    def guess(self, text: str, about: ir.Operation) -> None:
        """Records an assumption about a value that is known only at run time."""
        self.note(text, about)
        self.depends_on_data = True

    def unknown(self, where: ir.Location, unknown: Unknown) -> None:
        """Records a figure that the user could supply. Only the first of each kind and key is kept."""
        self._unknowns.setdefault((unknown.kind, unknown.key), (unknown, where))

    def unknown_in_kernel(self, op: ir.Operation, kind: str, key: str, message: str) -> None:
        """Records an unknown at an op of a kernel."""
        if (kind, key) not in self._unknowns:
            file, line, _ = line_of(op)
            self.unknown(op.location, Unknown(kind=kind, key=key, message=message, file=file, line=line))

    def _key(self, op: ir.Operation) -> str:
        """Returns the key under which the user supplies an op's figure. It is asked for at each run of the op."""
        if op not in self._keys:
            self._keys[op] = line_key(line_of(op), op.name)
        return self._keys[op]

    def assume_trips(self, loop: ir.Operation, most: Callable[[], int | None]) -> int:
        """Returns the user's trip count for a kernel's loop. Without one it counts once, and is listed as unknown."""
        key = self._key(loop)
        if key in self.trips:
            return self.trips[key]
        message = "a loop in the kernel has an unknown trip count, and counts once"
        self.unknown_in_kernel(loop, "trip count", key, message)
        return self.bounded(1, most)

    def assume_size(self, dma: ir.Operation, most: int) -> int:
        """Returns the user's size for a DMA. Without one it counts as `most`, and is listed as unknown."""
        key = self._key(dma)
        if key not in list(self.trips):  # A count for every loop is no size.
            message = f"the size of a DMA is unknown, and counts as the {most:,} that its buffer holds"
            self.unknown_in_kernel(dma, "size", key, message)
            return self.bounded(most, lambda: most)
        return self.trips[key]

    def add(self, where: ir.Location, found: "KernelCost | Assumptions") -> None:
        """Takes over the unknowns and notes of a kernel."""
        for unknown in found.unknowns:
            self.unknown(where, unknown)
        self.notes.update(dict.fromkeys(found.notes))

    def warn(self) -> None:
        """Emits a warning for each unknown, which says how to supply it."""
        for unknown, where in self._unknowns.values():
            warning(where, f"{unknown.message}; supply it with {unknown.remedy}")


def line_of(op: ir.Operation) -> SourceLine:
    """Returns the op's source line, or else that of the first op inside it: Pallas gives functions no location."""
    if found := source_line(op.location):
        return found
    inside = (line_of(inner.operation) for region in op.regions for block in region.blocks for inner in block)
    return next((line for line in inside if line.file), SourceLine("", 0, 0))


def line_key(line: SourceLine, otherwise: str) -> str:
    """Returns "file.py:12" for a source line, or `otherwise` if the line has no file."""
    return f"{os.path.basename(line.file)}:{line.line}" if line.file else otherwise
