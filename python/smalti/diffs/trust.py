"""Bounds the error of a predicted speedup.

The errors of two similar versions mostly cancel, so the bound is far narrower than their `seconds_range`s would give.
It grows with the amount of work that differs. benchmarks/diff_directions.py derives its constants from measured pairs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from smalti.cost import Estimate
from smalti.cost.wording import ratio
from smalti.diffs.changes import Change

_SAME = 1e-9


class Margin(NamedTuple):
    """How far the logarithm of a real speedup is from the predicted one, in 8 of 10 measured pairs.

    Attributes:
        least: For an edit that leaves every unit as busy as it was.
        slope: What each unit of `moved_work` adds to that.
        most: For versions that have little in common.
    """

    least: float = 0.05
    slope: float = 0.3
    most: float = 0.35

    def at(self, moved: float, edited: float) -> float:
        """Returns the margin for a `moved_work` and an `edited_share`. The rest of the program adds no error."""
        return min(self.least * edited + self.slope * moved, self.most * edited)


def speedup_of(old: Estimate, new: Estimate) -> float:
    """Returns the old time over the new."""
    if math.isclose(old.seconds, new.seconds, rel_tol=_SAME):
        return 1.0
    return old.seconds / new.seconds if new.seconds else math.inf


def speedup_range(old: Estimate, new: Estimate, program_lines: Sequence[Change]) -> tuple[float, float]:
    """Returns the lowest and the highest speedup to expect."""
    speedup = speedup_of(old, new)
    factor = math.exp(Margin().at(moved_work(old, new), edited_share(program_lines)))
    low, high = speedup / factor, speedup * factor
    if _guesses(old) == _guesses(new):
        return low, high
    # A guess that only one version makes does not cancel.
    (old_low, old_high), (new_low, new_high) = old.seconds_range, new.seconds_range
    return min(low, ratio(old_low, new_high)), max(high, old_high / new_low if new_low else math.inf)


def moved_work(old: Estimate, new: Estimate) -> float:
    """Returns the share of the units' busy time that differs: 0 if each is as busy as it was, and at most 1."""
    busy = [
        (old.unit_seconds.get(unit, 0), new.unit_seconds.get(unit, 0))
        for unit in {*old.unit_seconds, *new.unit_seconds}
    ]
    return ratio(sum(abs(before - after) for before, after in busy), sum(map(max, busy)))


def edited_share(program_lines: Sequence[Change]) -> float:
    """Returns the share of the time that is on lines whose cost or text changed, or 1 if no such line is known."""
    edited = whole = 0.0
    for change in program_lines:
        seconds = max(part.seconds for part in (change.old, change.new) if part)
        whole += seconds
        if change.status != "kept" or abs(change.seconds) > _SAME * seconds:
            edited += seconds
    return ratio(edited, whole) or 1.0


def _guesses(estimate: Estimate) -> list[str]:
    return sorted(unknown.kind for unknown in estimate.unknowns)
