"""Finds which item of a new version stands for which item of the old one."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")

_ALIKE = 0.5
"""The least share of their features that two items must have in common."""
_COMPARISONS = 500_000
"""About the most that a round makes. In longer sequences, an item is compared only with those near its place."""


class _Chain(NamedTuple):
    """Pairs that do not cross, as a linked list from the last. `score` is the sum of their likenesses."""

    score: float = 0.0
    pair: tuple[int, int] = (0, 0)
    rest: "_Chain | None" = None


class Matcher(Generic[Item]):
    """Pairs the items of two sequences in rounds. Each round sees only the items that earlier ones left."""

    def __init__(self, old: Sequence[Item], new: Sequence[Item]) -> None:
        self._old, self._new = dict(enumerate(old)), dict(enumerate(new))
        self._pairs: list[tuple[Item, Item]] = []

    def in_order(self, features: Callable[[Item], Iterable[Hashable]]) -> None:
        """Pairs items so that no two pairs cross, as `diff` does, and so that they share the most features."""
        column = {at: number for number, at in enumerate(self._new)}
        best = [_Chain()] * (len(column) + 1)  # For each n, the best chain so far within the first n new items.
        for one, row in self._likenesses(features):
            diagonal = best[column[row[0][0]]]
            for other, likeness in row:
                at = column[other]
                above = best[at + 1]
                best[at + 1] = above if above.score >= best[at].score else best[at]
                if likeness >= _ALIKE and diagonal.score + likeness > best[at + 1].score:
                    best[at + 1] = _Chain(diagonal.score + likeness, (one, other), diagonal)
                diagonal = above
        chain = best[-1]
        while chain.rest is not None:
            self._pair(*chain.pair)
            chain = chain.rest

    def most_alike(self, features: Callable[[Item], Iterable[Hashable]]) -> None:
        """Pairs the items that share the most features, in any order. Among equals, the earliest go first."""
        rows = self._likenesses(features)
        candidates = [(-likeness, one, other) for one, row in rows for other, likeness in row if likeness >= _ALIKE]
        for _, one, other in sorted(candidates):
            if one in self._old and other in self._new:
                self._pair(one, other)

    def last_two(self) -> None:
        """Pairs the items that are left, if there is just one in each version."""
        if len(self._old) == len(self._new) == 1:
            self._pair(*self._old, *self._new)

    def result(self) -> list[tuple[Item | None, Item | None]]:
        """Returns the pairs, and each other item beside None."""
        removed = [(item, None) for item in self._old.values()]
        added = [(None, item) for item in self._new.values()]
        return [*self._pairs, *removed, *added]

    def _pair(self, old: int, new: int) -> None:
        self._pairs.append((self._old.pop(old), self._new.pop(new)))

    def _likenesses(
        self, features: Callable[[Item], Iterable[Hashable]]
    ) -> Iterator[tuple[int, list[tuple[int, float]]]]:
        """Yields each old item's index, with the index and the likeness of each new item that it is compared with."""
        old, new = ([(at, set(features(item))) for at, item in side.items()] for side in (self._old, self._new))
        for number, (at, own) in enumerate(old if new else []):
            middle, reach = number * len(new) // len(old), (_COMPARISONS + 2 * len(new)) // len(old) + 2
            near = new[max(middle - reach, 0) : middle + reach]
            yield at, [(other, 2 * len(own & theirs) / (len(own) + len(theirs) or 1)) for other, theirs in near]
