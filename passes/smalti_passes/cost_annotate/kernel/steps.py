"""What each step of the grid computes and copies, and how the cores share the steps."""

import math
import random

import numpy as np

from smalti.mosaic.graph import Op
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.control import Tally
from smalti_passes.cost_annotate.kernel.dma import Copy
from smalti_passes.cost_annotate.kernel.grid import Grid, Traffic
from smalti_passes.cost_annotate.kernel.timing import Schedule


def schedule_of(
    grid: Grid,
    chip: Target,
    cycles: np.ndarray,
    stages: np.ndarray,
    tally: Tally,
    traffic: list[Traffic],
    copies: list[tuple[int, Op, Copy]],
    remote: float,
) -> Schedule:
    """While a step computes, the next step's inputs come in and the last step's outputs go out."""
    streamed, awaited, waits = np.zeros((3, *grid.shape))
    exposed = 0.0
    for number, op, copy in copies:
        moved = (tally[op] if op in tally else tally.get(number, 0)) * copy.padded_bytes * copy.hbm_ends
        if copy.blocking:
            awaited += moved
            waits += tally.get(number, 0)
        else:
            streamed += moved
    if started := sum(grid.total(tally.get(number, 0)) for number, _, copy in copies if not copy.blocking):
        exposed = grid.total(streamed) / started
    streamed, awaited, waits = (array.reshape(-1) for array in (streamed, awaited, waits))
    for entry in traffic if grid.weights.size else ():
        if entry.operand.window.is_synchronous:
            awaited += entry.moved
            waits += entry.moved > 0
        elif entry.operand.is_output:
            streamed[1:] += entry.moved[:-1]
            exposed += entry.moved[-1]
        else:
            streamed[:-1] += entry.moved[1:]
            exposed += entry.moved[0]

    runs = [tally.get(number, 0) for number in range(len(cycles))]
    columns = [*runs, *(array.reshape(grid.shape) for array in (streamed, awaited, waits))]
    weights, table = _distinct_steps(grid, columns)
    cores = _cores(grid, chip)
    counts, (streamed, awaited, waits) = table[:, :-3], table[:, -3:].T
    return Schedule(chip, cores, cycles, stages, weights, counts, streamed, awaited, waits, float(exposed), remote)


def _cores(grid: Grid, chip: Target) -> float:
    """The first parallel axis that can be is split between the cores."""
    axes = zip(grid.sizes, grid.kernel.semantics, strict=True)
    split = next((size for size, kind in axes if "parallel" in kind and size > 1), 1)
    if chip.cores > 1 and split > 1 and grid.kernel.dynamic_axes:
        text = "a grid of dynamic size counts as running on one core, as in all the timings that the model is fitted to"
        grid.findings.note(f"{text}; on both it would take as little as half the time", grid.kernel.function)
        return 1
    return split / math.ceil(split / chip.cores)


def _distinct_steps(grid: Grid, columns: list[np.ndarray | float]) -> tuple[np.ndarray, np.ndarray]:
    """How many steps have each distinct row of values, and the rows."""
    digest, factors = np.zeros(grid.shape), random.Random(0)  # NumPy's generators are slow to import.
    for column in columns:
        if np.ndim(column):
            digest += column * factors.uniform(1, 2)
    _, firsts, kinds = np.unique(digest.reshape(-1), return_index=True, return_inverse=True)
    rows = [np.broadcast_to(column, grid.shape).flat[firsts] for column in columns]
    return np.bincount(kinds, grid.weights.reshape(-1), len(firsts)), np.stack(rows, axis=1).astype(float)
