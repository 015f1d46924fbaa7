"""The data of a diff, which its text, Markdown, HTML and JSON forms read."""

import collections
import dataclasses
import functools

from smalti.cost.highlights import located
from smalti.diffs import trust
from smalti.diffs.budgets import Budget, Failure
from smalti.diffs.changes import Breakdown, Change
from smalti.diffs.values import ValueCheck
from smalti.diffs.versions import Version, note_on_releases
from smalti.mosaic.verdicts import Finding


@dataclasses.dataclass(frozen=True, repr=False)
class DiffContents:
    """Two versions of a program on one target, and what changed between them.

    Attributes:
        values: Whether they compute the same values, and if not, where those first differ.
        budget: The limits that the new version must keep.
        other_targets: The targets that both reports also have, and that were not compared.
    """

    old: Version
    new: Version
    values: ValueCheck
    budget: Budget = dataclasses.field(default_factory=Budget)
    other_targets: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        """What else a reader should know about the comparison."""
        notes = []
        if note := note_on_releases(self.old.release, self.new.release):
            notes.append(note)
        if self.new.estimate and not self.new.estimate.peaks.is_timed:
            notes.append(f"the {self.new.target} has no measurements behind its times")
        if self.new.estimate and self.new.estimate.kernels and not self.new.estimate.peaks.is_checked:
            notes.append(f"the {self.new.target} has no evidence behind its verdicts")
        if self.other_targets:
            notes.append(f"there are also figures for {', '.join(self.other_targets)}, not compared here")
        return notes

    @property
    def speedup(self) -> float | None:
        """The old predicted time over the new, so above 1 is faster. None if a version cannot be costed."""
        if self.old.estimate is None or self.new.estimate is None:
            return None
        return trust.speedup_of(self.old.estimate, self.new.estimate)

    @functools.cached_property
    def speedup_range(self) -> tuple[float, float] | None:
        """The lowest and the highest speedup to expect: 8 in 10 real ones fall between them."""
        if self.old.estimate is None or self.new.estimate is None:
            return None
        return trust.speedup_range(self.old.estimate, self.new.estimate, self.breakdown.program_lines)

    @property
    def is_trusted(self) -> bool:
        """Whether the change in time is large enough to trust its direction: `speedup_range` leaves out 1."""
        return self.speedup_range is not None and not self.speedup_range[0] <= 1 <= self.speedup_range[1]

    @property
    def values_match(self) -> bool | None:
        """Whether both versions gave the same values, within the tolerance. None if they were not compared."""
        return self.values.match

    @functools.cached_property
    def breakdown(self) -> Breakdown:
        return Breakdown.between(self.old, self.new)

    @property
    def lines(self) -> list[Change]:
        """The change on each source line, largest first. A kernel also counts at the line that calls it."""
        inside = [line for kernel in self.breakdown.kernels for line in kernel.lines]
        return sorted([*inside, *self.breakdown.program_lines], key=lambda line: -abs(line.seconds))

    @property
    def kernels(self) -> list[Change]:
        """The change in each kernel, largest first."""
        return [kernel.whole for kernel in self.breakdown.kernels]

    @property
    def scopes(self) -> list[Change]:
        """The change in each `jax.named_scope`, largest first."""
        return list(self.breakdown.scopes)

    @property
    def failures(self) -> list[Failure]:
        """Why the new version should fail a CI job: it has a new error, other values, or is over the budget."""
        found = []
        if errors := self._new_errors():
            reason = located(errors[0].file, errors[0].line, errors[0].reason)
            found.append(Failure("rejected", f"a {self.new.target}'s compiler rejects the new version: {reason}"))
        if self.values.match is False:
            found.append(Failure("values", f"the values differ: {self.values.details}"))
        if self.new.estimate is not None:
            found += self.budget.failures(self.new.estimate, self.old.estimate)
        return found

    def _new_errors(self) -> list[Finding]:
        """Returns the new version's errors of the kinds that it has more of than the old, or all if it has no cost."""
        if self.new.estimate is None:
            return self.new.errors
        old, new = (collections.Counter(error.kind for error in version.errors) for version in (self.old, self.new))
        return [error for error in self.new.errors if new[error.kind] > old[error.kind]]
