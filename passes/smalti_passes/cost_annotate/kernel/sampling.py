"""Points that stand for a range too long to visit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_POINTS = 1 << 21
_LONGEST_RUN = 16
_FEWEST_POINTS = 4


class Sample(NamedTuple):
    """Ascending indices, and how many of the range each stands for."""

    indices: np.ndarray
    weights: np.ndarray


def sample(count: int, room: int) -> Sample:
    """All of `range(count)` if there is room. Otherwise both ends, where kernels set up and finish, and runs between.

    The runs keep neighbours together, so that it still shows whether a block changes from one step to the next.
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


def sample_grid(grid: Sequence[int]) -> list[Sample]:
    """A sample of each axis, thinning the longest until their product is small enough."""
    rooms = list(grid)
    while math.prod(rooms) > MAX_POINTS and (longest := max(rooms)) > _FEWEST_POINTS:
        rooms[rooms.index(longest)] = longest // 2
    return [sample(count, room) for count, room in zip(grid, rooms, strict=True)]
