"""What each step of the grid computes and copies, and how the cores share the steps."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.control import Tally
from smalti_passes.cost_annotate.kernel.grid import Grid, Traffic
from smalti_passes.cost_annotate.kernel.timing import Moves


class Kinds(NamedTuple):
    """The kinds of step, as a `Schedule` has them. `firsts` has the number of a visited step of each."""

    weights: np.ndarray
    runs: np.ndarray
    streamed: Moves
    awaited: Moves
    exposed: Moves
    firsts: np.ndarray


def kinds_of(grid: Grid, tally: Tally, traffic: Sequence[Traffic]) -> Kinds:
    (streamed, awaited), exposed = np.zeros((2, len(Moves._fields), grid.weights.size)), np.zeros(len(Moves._fields))
    for entry in traffic if grid.weights.size else ():
        (awaited if entry.operand.block_spec.is_synchronous else streamed)[:] += _moves(entry, entry.beside())
        exposed += _moves(entry, entry.exposed)
    runs = [tally.get(scope.number, 0) for scope in grid.graph.scopes]
    weights, firsts, table = _distinct(grid, [*runs, *(row.reshape(grid.shape) for row in (*streamed, *awaited))])
    both = (Moves(*columns) for columns in np.split(table[:, len(runs) :].T, 2))
    return Kinds(weights, table[:, : len(runs)], next(both), next(both), Moves(*exposed), firsts)


def _moves(entry: Traffic, size: np.ndarray | float) -> np.ndarray:
    return np.array([size, size * entry.pieces_per_byte, size > 0, size * entry.operand.is_output])


def cores_of(grid: Grid, chip: Target) -> float:
    """The first parallel axis that can be is split between the cores."""
    axes = zip(grid.sizes, grid.kernel.semantics, strict=True)
    split = next((size for size, kind in axes if "parallel" in kind and size > 1), 1)
    if chip.cores > 1 and split > 1 and grid.kernel.dynamic_axes:
        text = "a grid of dynamic size counts as running on one core, as in all the timings that the model is fitted to"
        grid.assumptions.note(f"{text}; on both it would take as little as half the time", grid.kernel.function)
        return 1
    return split / math.ceil(split / chip.cores)


def _distinct(grid: Grid, columns: list[np.ndarray | float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How many steps have each distinct row of values, the first of them, and the rows."""
    digest, factors = np.zeros(grid.shape), random.Random(0)  # NumPy's generators are slow to import.
    for column in columns:
        if np.ndim(column):
            digest += column * factors.uniform(1, 2)
    _, firsts, kinds = np.unique(digest.reshape(-1), return_index=True, return_inverse=True)
    rows = [np.broadcast_to(column, grid.shape).flat[firsts] for column in columns]
    return np.bincount(kinds, grid.weights.reshape(-1), len(firsts)), firsts, np.stack(rows, axis=1).astype(float)
