"""Holds `smalti.diff` against edits that were timed on a v6e, and fits the margin of its `speedup_range`.

    unshare -n python benchmarks/diff_directions.py FOLDER

FOLDER has v6e_edits.csv and v6e_splash_sweep.csv. outside_workloads.py says where their code comes from.
"""

import collections
import itertools
import math
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import outside_workloads

from smalti.diffs import Diff, trust
from smalti.diffs.values import ValueCheck
from smalti.diffs.versions import cost_version
from smalti.targets import get_system

NOTABLE = 1.1
COVERAGE = 0.8


class Pair(NamedTuple):
    """Two versions of one program. `measured` is the real speedup, and the last two are the margin's arguments."""

    table: str
    group: str
    is_successive: bool
    diff: Diff
    measured: float
    moved: float
    edited: float

    @property
    def is_right(self) -> bool:
        return (self.diff.speedup - 1) * (self.measured - 1) > 0


def pairs_of(records) -> list[Pair]:
    """Costs each record once, and returns every pair within a group."""
    groups = collections.defaultdict(list)
    for record in records:
        version = cost_version(*record.build(), get_system(record.chip))
        groups[record.table, record.group].append((version, record.seconds))
    pairs = []
    for key, versions in groups.items():
        for (first, (old, old_seconds)), (second, (new, new_seconds)) in itertools.combinations(enumerate(versions), 2):
            diff = Diff(old, new, ValueCheck(None, "only times are compared"))
            shares = trust.moved_work(old.estimate, new.estimate), trust.edited_share(diff.breakdown.program_lines)
            pairs.append(Pair(*key, second == first + 1, diff, old_seconds / new_seconds, *shares))
    return pairs


def show_chains(pairs: list[Pair]) -> None:
    print("| Chain | Edits of 10% or more | Right direction | Too small to trust | Other edits | Too small to trust |")
    print("|---|--:|--:|--:|--:|--:|")
    edits = [pair for pair in pairs if pair.table == "edits" and pair.is_successive]
    for chain in dict.fromkeys(pair.group for pair in edits):
        large, small = [], []
        for pair in (pair for pair in edits if pair.group == chain):
            (large if max(pair.measured, 1 / pair.measured) >= NOTABLE else small).append(pair)
        doubted = [sum(not pair.diff.is_trusted for pair in some) for some in (large, small)]
        right = sum(pair.is_right for pair in large)
        print(f"| {chain} | {len(large)} | {right} | {doubted[0]} | {len(small)} | {doubted[1]} |")


def show_trust(name: str, pairs: list[Pair], margin: trust.Margin | None = None) -> None:
    """Prints how often the range holds the real speedup, and how often each kind of call is right."""
    errors, margins = _errors(pairs), _margins(pairs, margin or trust.Margin())
    is_trusted = np.abs(np.log([pair.diff.speedup for pair in pairs])) > margins
    is_right = np.array([pair.is_right for pair in pairs])
    right = [f"{is_right[some].mean():.0%}" for some in (is_trusted, ~is_trusted)]
    print(
        f"{name}: {len(pairs)} pairs, {np.mean(errors <= margins):.0%} in range; {np.mean(~is_trusted):.0%} too small; "
        f"direction right in {right[0]} of the trusted, {right[1]} of the rest"
    )


def fit(tables: list[list[Pair]]) -> trust.Margin:
    """Returns the margin with the least quantile loss, among those that cover enough of each table."""
    errors = list(map(_errors, tables))

    def loss(margin: trust.Margin) -> float:
        excesses = [own - _margins(pairs, margin) for own, pairs in zip(errors, tables, strict=True)]
        if min(np.mean(each <= 0) for each in excesses) < COVERAGE:
            return math.inf
        return statistics.mean(np.maximum(COVERAGE * each, (COVERAGE - 1) * each).mean() for each in excesses)

    grid = itertools.product(np.arange(1, 9) / 100, np.arange(2, 11) / 10, np.arange(3, 11) / 20)
    return min((trust.Margin(*map(float, point)) for point in grid), key=loss)


def _errors(pairs: list[Pair]) -> np.ndarray:
    return np.array([abs(math.log(pair.diff.speedup / pair.measured)) for pair in pairs])


def _margins(pairs: list[Pair], margin: trust.Margin) -> np.ndarray:
    return np.array([margin.at(pair.moved, pair.edited) for pair in pairs])


def score(records) -> None:
    pairs = pairs_of(records)
    show_chains(pairs)
    tables = {name: [pair for pair in pairs if pair.table == name] for name in ("edits", "sweeps")}
    print(f"\nIn use: {trust.Margin()}\nFitted: {fit(list(tables.values()))}")
    for name, own in tables.items():
        show_trust(name, own)
        show_trust(f"{name}, held out", own, fit([other for other in tables.values() if other is not own]))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    score([*outside_workloads.edits(folder), *outside_workloads.block_sweeps(folder)])
