"""Samples a grid or a loop that is too long to visit."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_POINTS = 1 << 21
_LONGEST_RUN = 16
_FEWEST_POINTS = 4
_STEADY_RUN = 12
GOLDEN = (5**0.5 - 1) / 2
"""Its multiples, modulo 1, spread evenly and fall in step with no period."""


class Sample(NamedTuple):
    """Ascending indices into a range, and how many of the range's indices each represents."""

    indices: np.ndarray
    weights: np.ndarray


def sample(count: int, room: int) -> Sample:
    """Returns all of `range(count)` if that is at most `room`, and otherwise both ends and short runs between them.

    Kernels initialize and finish at the ends. Runs of neighbours show whether a block changes from one step to the
    next.
    """
    room = max(room, _FEWEST_POINTS)
    if count <= room:
        return Sample(np.arange(count), np.ones(count))
    run = min(_LONGEST_RUN, room // _FEWEST_POINTS)
    runs = room // run - 2
    edges = run + (count - 2 * run) * np.arange(runs + 1) // runs
    middle = edges[:-1] + np.random.default_rng(0).integers(0, np.diff(edges) - run + 1)
    starts = np.concatenate([[0], middle, [count - run]])
    weights = np.concatenate([[1], np.diff(edges) / run, [1]])
    return Sample((starts[:, None] + np.arange(run)).ravel(), weights.repeat(run))


def sample_alike(count: int, inner_steps: int) -> Sample:
    """Returns the steps to visit along an axis whose steps are alike but for the first two and the last two.

    Steps that wait for their copies settle into a pattern of two or three. So unless the inner axes make a long
    enough run, a few steps lead up to a dozen that represent the rest.
    """
    first, steady = (2, 1) if inner_steps >= _STEADY_RUN else (6, _STEADY_RUN)
    if count <= first + steady + 2:
        return sample(count, count)
    weights = np.concatenate([np.ones(first), np.full(steady, (count - first - 2) / steady), [1, 1]])
    return Sample(np.append(np.arange(first + steady), [count - 2, count - 1]), weights)


def stratified(indices: range, most: int) -> list[tuple[int, int]]:
    """Picks at most `most` indices, which must be 2 or more: the last, and one from each equal part of the rest.

    Returns pairs of an index and the number of indices that it represents.
    """
    if len(indices) <= most:
        return [(index, 1) for index in indices]
    edges = [(len(indices) - 1) * number // (most - 1) for number in range(most)]
    parts = [indices[start:stop] for start, stop in itertools.pairwise(edges)]
    picks = [(part[int(number * GOLDEN % 1 * len(part))], len(part)) for number, part in enumerate(parts)]
    return [*picks, (indices[-1], 1)]


def sample_grid(grid: Sequence[int]) -> list[Sample]:
    """Returns a sample of each axis. The longest axes are thinned until at most `MAX_POINTS` steps are left."""
    rooms = list(grid)
    while math.prod(rooms) > MAX_POINTS and (longest := max(rooms)) > _FEWEST_POINTS:
        rooms[rooms.index(longest)] = longest // 2
    return [sample(count, room) for count, room in zip(grid, rooms, strict=True)]
