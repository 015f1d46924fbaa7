"""Lines up the kernels, source lines, scopes and arrays of two versions, with the figures of each."""

import collections
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from smalti.cost import Buffer, Estimate, KernelCost, LineCost, highlights
from smalti.cost.wording import plural
from smalti.diffs.matching import Matcher
from smalti.diffs.versions import Version

FIGURES = "seconds", "bytes_accessed", "vmem_bytes", "peak_hbm_bytes"
_NUMBERED = re.compile(r"%\w+|#loc\d+")
_WORD = re.compile(r"\w+")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part:
    """A source line, scope, kernel, buffer or group of arrays in one version. Its figures are for all its runs.

    Attributes:
        name: For a line, its ops.
        code: The text of its source line, if that is known.
        details: A kernel's grid and calls, or the type of a buffer or of the largest array.
        bytes_accessed: Its HBM traffic.
        peak_hbm_bytes: What it holds in HBM when the program's use peaks.
    """

    name: str
    file: str = ""
    line: int = 0
    code: str = ""
    details: str = ""
    seconds: float = 0.0
    bytes_accessed: int = 0
    vmem_bytes: int = 0
    peak_hbm_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Change:
    """A part in both versions. `old` is None if it was added, and `new` if it was removed.

    `kernel` names the kernel that a line or a buffer is in. The figures are the new part's less the old one's.
    """

    old: Part | None
    new: Part | None
    kernel: str = ""

    @property
    def latest(self) -> Part:
        """The new part, or the old one if it was removed."""
        part = self.new or self.old
        assert part is not None
        return part

    @property
    def status(self) -> str:
        """One of "added", "removed", "edited" (its text or its name differs) and "kept"."""
        if self.old is None or self.new is None:
            return "added" if self.new else "removed"
        if self.old.code and self.new.code:
            return "kept" if _whole_text(self.old) == _whole_text(self.new) else "edited"
        return "kept" if self.old.name == self.new.name else "edited"

    def of(self, figure: str) -> float:
        """Returns the change in one of `FIGURES`."""
        return getattr(self.new, figure, 0) - getattr(self.old, figure, 0)

    @property
    def seconds(self) -> float:
        return self.of("seconds")


class KernelChanges(NamedTuple):
    """The change of a kernel as a whole, of its lines, and of its buffers in VMEM."""

    whole: Change
    lines: list[Change]
    buffers: list[Change]


@dataclasses.dataclass(frozen=True)
class Breakdown:
    """All changes between two versions. Each list starts with the largest.

    Attributes:
        program_lines: The lines outside kernels, and those that call them. There are none if each version is only
            one call of a kernel.
        live: What is in HBM at the peak, by source line or argument.
    """

    program_lines: Sequence[Change] = ()
    kernels: Sequence[KernelChanges] = ()
    scopes: Sequence[Change] = ()
    live: Sequence[Change] = ()

    @classmethod
    def between(cls, old: Version, new: Version) -> Self:
        """Lines up two versions. The result is empty unless both have an estimate."""
        if old.estimate is None or new.estimate is None:
            return cls()
        before, after = _Parts(old, old.estimate), _Parts(new, new.estimate)
        are_kernels = highlights.is_one_kernel(old.estimate) and highlights.is_one_kernel(new.estimate)
        shown = {row.path for estimate in (old.estimate, new.estimate) for row in highlights.scope_tree(estimate)}
        return cls(
            [] if are_kernels else _match_lines(before.program_lines(), after.program_lines()),
            _match_kernels(before.kernels(), after.kernels()),
            _largest_first(Change(before.scope(path), after.scope(path)) for path in sorted(shown)),
            _match_lines(before.live(), after.live()),
        )


def in_source_order(lines: Sequence[Change]) -> list[Change]:
    """Sorts lines as they are in the new version. A removed line follows the line that it followed."""
    places = {change: (_place(change.new), 0) for change in lines if change.new}
    previous = _place(Part(name=""))
    had = sorted((_place(change.old), number) for number, change in enumerate(lines) if change.old)
    for order, (_, number) in enumerate(had, 1):
        previous = places.setdefault(lines[number], (previous, order))[0]
    return sorted(lines, key=places.__getitem__)


class _KernelParts(NamedTuple):
    whole: Part
    lines: list[Part]
    buffers: list[Part]


@dataclasses.dataclass(frozen=True)
class _Parts:
    """Divides one version into parts."""

    version: Version
    estimate: Estimate

    def program_lines(self) -> list[Part]:
        return self._lines((line, 1) for line in self.estimate.lines)

    def kernels(self) -> list[_KernelParts]:
        """Returns the kernels in program order. All calls of one function under one name count together."""
        groups = collections.defaultdict(list)
        for kernel in self.estimate.kernels:
            groups[kernel.name, kernel.file, kernel.line].append(kernel)
        return [self._kernel(group) for group in groups.values()]

    def scope(self, path: str) -> Part | None:
        if (cost := self.estimate.scopes.get(path)) is None:
            return None
        vmem = self._vmem_by_scope[path]
        return Part(name=path, seconds=cost.seconds, bytes_accessed=cost.bytes_accessed, vmem_bytes=vmem)

    @functools.cached_property
    def _vmem_by_scope(self) -> dict[str, int]:
        """The VMEM of the largest kernel in each scope. Pallas puts each kernel in a scope of its name."""
        kernels = sorted(self.estimate.kernels, key=lambda kernel: kernel.vmem_bytes)
        by_name = {kernel.name: kernel.vmem_bytes for kernel in kernels}
        vmem = collections.defaultdict[str, int](int)
        for path in self.estimate.scopes:
            names = path.split("/")
            for outer in itertools.accumulate(names, "{}/{}".format):
                vmem[outer] = max(vmem[outer], by_name.get(names[-1], 0))
        return vmem

    def live(self) -> list[Part]:
        return [
            self._with_code(
                Part(name=live.name, file=live.file, line=live.line, details=live.largest, peak_hbm_bytes=live.bytes)
            )
            for live in self.estimate.live
        ]

    def _kernel(self, calls: Sequence[KernelCost]) -> _KernelParts:
        largest = max(calls, key=lambda kernel: kernel.vmem_bytes)
        count = sum(kernel.calls for kernel in calls)
        whole = Part(
            name=largest.name,
            file=largest.file,
            line=largest.line,
            details=f"grid {largest.grid}" + (f", {plural(count, 'call')}" if count != 1 else ""),
            seconds=sum(kernel.seconds * kernel.calls for kernel in calls),
            bytes_accessed=sum(kernel.bytes_accessed * kernel.calls for kernel in calls),
            vmem_bytes=largest.vmem_bytes,
        )
        lines = self._lines((line, kernel.calls) for kernel in calls for line in kernel.lines)
        return _KernelParts(whole, lines, list(map(_buffer, largest.vmem)))

    def _lines(self, costs: Iterable[tuple[LineCost, int]]) -> list[Part]:
        """Adds up `(cost, times)` pairs by line. Costs that have no line are told apart by their ops."""
        groups = collections.defaultdict(list)
        for cost, times in costs:
            groups[cost.file, cost.line, () if cost.file else cost.ops].append((cost, times))
        parts = (
            Part(
                name=", ".join(dict.fromkeys(op for cost, _ in group for op in cost.ops)),
                file=file,
                line=line,
                seconds=sum(cost.seconds * times for cost, times in group),
                bytes_accessed=sum(cost.bytes_accessed * times for cost, times in group),
            )
            for (file, line, _), group in groups.items()
        )
        return list(map(self._with_code, parts))

    def _with_code(self, part: Part) -> Part:
        return dataclasses.replace(part, code=self.version.code.get((part.file, part.line), ""))


def _buffer(buffer: Buffer) -> Part:
    kind = f"{buffer.dtype}[{','.join(map(str, buffer.shape))}]" if buffer.shape else ""
    copies = f"{buffer.copies} of " if buffer.copies > 1 else ""
    return Part(name=buffer.name, details=copies + kind, vmem_bytes=buffer.bytes)


def _match_kernels(old: list[_KernelParts], new: list[_KernelParts]) -> list[KernelChanges]:
    """Matches kernels by name and body, then by name alone, and then those that were renamed."""

    def body(kernel: _KernelParts) -> set[str]:
        return {text for line in kernel.lines if line.file for text in (line.code, line.name) if text}

    matcher = Matcher(old, new)
    matcher.most_alike(lambda kernel: itertools.product([kernel.whole.name], body(kernel)))
    matcher.most_alike(lambda kernel: [kernel.whole.name])
    matcher.most_alike(body)
    matcher.last_two()
    return sorted(itertools.starmap(_kernel_changes, matcher.result()), key=lambda kernel: -abs(kernel.whole.seconds))


def _kernel_changes(old: _KernelParts | None, new: _KernelParts | None) -> KernelChanges:
    old_whole, old_lines, old_buffers = old or (None, [], [])
    new_whole, new_lines, new_buffers = new or (None, [], [])
    whole = Change(old_whole, new_whole)
    buffers = Matcher(old_buffers, new_buffers)
    buffers.most_alike(lambda buffer: [buffer.name])
    return KernelChanges(
        whole,
        _match_lines(old_lines, new_lines, whole.latest.name),
        _largest_first(Change(*pair, whole.latest.name) for pair in buffers.result()),
    )


def _match_lines(old: list[Part], new: list[Part], kernel: str = "") -> list[Change]:
    """Matches lines by their text and their ops. Line numbers only give the order, since edits move lines."""
    located = Matcher(*(sorted((part for part in side if part.file), key=_place) for side in (old, new)))
    for features in _whole_text, _words_and_ops, _ops:
        located.in_order(features)
        located.most_alike(features)  # Lines that moved past others.
    others = Matcher(*([part for part in side if not part.file] for side in (old, new)))
    others.most_alike(lambda part: [part.name])
    others.last_two()
    return _largest_first(Change(*pair, kernel) for pair in (*located.result(), *others.result()))


def _whole_text(line: Part) -> list[str]:
    """Returns a line's text, if it is known, without the names that MLIR numbers anew after each edit."""
    if not line.code:
        return []
    return [_NUMBERED.sub("", line.code) if line.file.lower().endswith(".mlir") else line.code]


def _words_and_ops(line: Part) -> list[str]:
    return [word for text in _whole_text(line) for word in (*_WORD.findall(text), *_ops(line))]


def _ops(line: Part) -> list[str]:
    return line.name.split(", ")


def _place(part: Part) -> tuple[str, str, int]:
    """Orders lines. A file's folder comes second, since two checkouts differ in it."""
    return os.path.basename(part.file), part.file, part.line


def _largest_first(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: [-abs(change.of(figure)) for figure in FIGURES])
