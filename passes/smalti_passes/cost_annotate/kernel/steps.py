"""Groups the steps of the grid into kinds that compute and copy the same, and divides the steps among the cores."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.evaluator import Tally
from smalti_passes.cost_annotate.kernel.grid import BlockTraffic, Grid
from smalti_passes.cost_annotate.kernel.timing import BlockCopies


class StepKinds(NamedTuple):
    """The kinds of step, with the fields of `CallSchedule`. `firsts` has the index of the first step of each kind."""

    weights: np.ndarray
    runs: np.ndarray
    streamed: BlockCopies
    awaited: BlockCopies
    exposed: BlockCopies
    firsts: np.ndarray


def kinds_of(grid: Grid, tally: Tally, traffic: Sequence[BlockTraffic]) -> StepKinds:
    """Groups the visited steps by how often each scope runs in them and by what they copy."""
    streamed, awaited = np.zeros((2, len(BlockCopies._fields), grid.weights.size))
    exposed = np.zeros(len(BlockCopies._fields))
    for entry in traffic if grid.weights.size else ():
        if entry.operand.block_spec.is_synchronous:
            awaited += _moves(entry, entry.beside())
        else:
            streamed += _moves(entry, entry.beside())
        exposed += _moves(entry, entry.exposed)
    runs = [tally.get(scope.number, 0) for scope in grid.graph.scopes]
    weights, firsts, table = _distinct(grid, [*runs, *(row.reshape(grid.shape) for row in (*streamed, *awaited))])
    streamed, awaited = np.split(table[:, len(runs) :].T, 2)
    return StepKinds(
        weights, table[:, : len(runs)], BlockCopies(*streamed), BlockCopies(*awaited), BlockCopies(*exposed), firsts
    )


def _moves(entry: BlockTraffic, size: np.ndarray | float) -> np.ndarray:
    """Returns the fields of `BlockCopies` for copying `size` bytes of an operand."""
    return np.array([size, size * entry.pieces_per_byte, size > 0, size * entry.operand.is_output])


def cores_of(grid: Grid, chip: Target) -> float:
    """Returns the speedup from splitting the first parallel axis that has several steps between the cores."""
    axes = zip(grid.sizes, grid.kernel.semantics, strict=True)
    split = next((size for size, kind in axes if "parallel" in kind and size > 1), 1)
    if chip.cores > 1 and split > 1 and grid.kernel.dynamic_axes:
        text = "a grid of dynamic size counts as running on one core, as in all the timings that the model is fitted to"
        grid.assumptions.note(f"{text}; on both it would take as little as half the time", grid.kernel.function)
        return 1
    return split / math.ceil(split / chip.cores)


def _distinct(grid: Grid, columns: list[np.ndarray | float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Finds the distinct rows of a table with a row for each step. Returns their weights, first steps and values."""
    digest, factors = np.zeros(grid.shape), random.Random(0)  # NumPy's generators are slow to import.
    for column in columns:
        if np.ndim(column):
            digest += column * factors.uniform(1, 2)
    _, firsts, kinds = np.unique(digest.reshape(-1), return_index=True, return_inverse=True)
    rows = [np.broadcast_to(column, grid.shape).flat[firsts] for column in columns]
    return np.bincount(kinds, grid.weights.reshape(-1), len(firsts)), firsts, np.stack(rows, axis=1).astype(float)
