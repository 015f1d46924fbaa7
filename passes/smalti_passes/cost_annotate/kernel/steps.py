"""Groups the steps of the grid into kinds that compute and copy the same, and divides the steps among the cores."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.framework import analysis
from smalti.mosaic.graph import Graph
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.evaluator import Tally
from smalti_passes.cost_annotate.kernel.grid import BlockTraffic, Grid
from smalti_passes.cost_annotate.kernel.pipelining import StepRuns, distinct_runs
from smalti_passes.cost_annotate.kernel.work import FREE


class BlockCopies(NamedTuple):
    """Copies of blocks. Each field is a number, or has one for each kind of step.

    Attributes:
        batches: How many latencies they take. The copies in one direction start together.
        largest: The bytes of the largest copy in each batch, added up.
    """

    bytes: np.ndarray
    pieces: np.ndarray
    batches: np.ndarray
    largest: np.ndarray


class StepKinds(NamedTuple):
    """The steps of a grid. Those that compute and copy the same are listed once, as a kind of step.

    Attributes:
        weights, runs: For each kind, how many such steps there are, and how often each scope runs in one.
        fetched, written: The copies that a step starts: for the next step's inputs, and of its own outputs.
        awaited: The copies of single-buffered blocks, which the step waits for.
        exposed: The copies before the first step and after the last.
        firsts: For each kind, the index of its first step among those that were visited.
        order: How the kinds follow one another.
        moving_blocks, index_ops: How many operands have their blocks copied during the call, and the scalar ops in
            their index maps.
    """

    weights: np.ndarray
    runs: np.ndarray
    fetched: BlockCopies
    written: BlockCopies
    awaited: BlockCopies
    exposed: BlockCopies
    firsts: np.ndarray
    order: StepRuns
    moving_blocks: int
    index_ops: int


def kinds_of(grid: Grid, tally: Tally, traffic: Sequence[BlockTraffic]) -> StepKinds:
    """Groups the visited steps by how often each scope runs in them and by what they copy."""
    runs = [tally.get(scope.number, 0) for scope in grid.graph.scopes]
    kinds, firsts, table = _distinct(grid, [*runs, *(entry.started().reshape(grid.shape) for entry in traffic)])
    fetched, written, *awaited = np.zeros((4, len(BlockCopies._fields), len(firsts)))
    exposed = np.zeros((2, len(BlockCopies._fields), 1))
    for entry, sizes in zip(traffic, table[:, len(runs) :].T, strict=True):
        direction = int(entry.operand.is_output)
        _add((awaited if entry.operand.block_spec.is_synchronous else (fetched, written))[direction], entry, sizes)
        _add(exposed[direction], entry, np.array([entry.exposed]))
    moving = [entry.operand.block_spec.index_map for entry in traffic if np.count_nonzero(entry.moved) > 1]
    return StepKinds(
        weights=np.bincount(kinds, grid.weights.ravel(), len(firsts)),
        runs=table[:, : len(runs)],
        fetched=BlockCopies(*fetched),
        written=BlockCopies(*written),
        awaited=BlockCopies(*np.sum(awaited, axis=0)),
        exposed=BlockCopies(*exposed.sum(axis=0)[:, 0]),
        firsts=firsts,
        order=distinct_runs(kinds, grid.weights.ravel()),
        moving_blocks=len(moving),
        index_ops=sum(map(_ops_in, filter(None, moving))),
    )


def _ops_in(index_map: ir.Operation) -> int:
    return sum(op.name not in FREE for op in analysis(Graph, index_map).ops)


def _add(together: np.ndarray, entry: BlockTraffic, sizes: np.ndarray) -> None:
    """Adds copies of an operand to others that start at the same time. The rows are the fields of `BlockCopies`."""
    total = BlockCopies(*together)
    total.bytes[:] += sizes
    total.pieces[:] += sizes * entry.pieces_per_byte
    total.batches[sizes > 0] = 1
    np.maximum(total.largest, sizes, out=total.largest)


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
    """Returns the kind of each step, the first step of each kind, and a table of `columns` by kind."""
    digest, factors = np.zeros(grid.shape), random.Random(0)  # NumPy's generators are slow to import.
    for column in columns:
        if np.ndim(column):
            digest += column * factors.uniform(1, 2)
    _, firsts, kinds = np.unique(digest.reshape(-1), return_index=True, return_inverse=True)
    rows = [np.broadcast_to(column, grid.shape).flat[firsts] for column in columns]
    return kinds, firsts, np.stack(rows, axis=1).astype(float)
