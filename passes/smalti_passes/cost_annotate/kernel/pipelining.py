"""Times the steps of the grid together with the copies of their blocks.

Google's compiler gives each block two buffers, and runs each step in this order:

1. Start to fetch the next step's blocks.
2. Wait for this step's blocks.
3. Run the body.
4. Start to write this step's output blocks.
5. Wait for the previous step's write.

So a copy overlaps one body, and not more. With a latency of 6 and a body of 2, the fetch for step i + 2 starts when
step i ends and is computed on 6 later. Two steps then take 6 + 2, although neither the core nor HBM is busy for long.
If each step also writes, its wait for that delays the next fetch, and three steps take 6 + 6 + 2.

A step depends only on the few before it. So the grid is cut into short runs, and each distinct run is simulated once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smalti_passes.cost_annotate.kernel.engines import CopyTime, DmaQueues, Flight

_RUN, _WARM_UP, _MOST_RUNS = 24, 6, 48


class StepRuns(NamedTuple):
    """Runs of consecutive steps, one in each row.

    Attributes:
        kinds: The kind of each step, or -1 outside the grid. The first few only lead up to the run.
        weights: How many of the grid's steps each one stands for.
    """

    kinds: np.ndarray
    weights: np.ndarray


class StepWork(NamedTuple):
    """One kind of step: the time that it keeps the core, and the copies that it starts."""

    seconds: float
    fetch: CopyTime | None
    write: CopyTime | None


def distinct_runs(kinds: np.ndarray, weights: np.ndarray) -> StepRuns:
    """Cuts the sequence of all steps into runs, and returns the distinct ones, or an even sample of many."""
    if not len(kinds):
        return StepRuns(np.zeros((0, 0), int), np.zeros((0, 0)))
    padding = -len(kinds) % _RUN
    padded = np.concatenate([np.full(_WARM_UP, -1), kinds, np.full(padding, -1)])
    runs = np.lib.stride_tricks.sliding_window_view(padded, _WARM_UP + _RUN)[::_RUN]
    digests = runs @ np.sqrt(np.arange(_WARM_UP + _RUN) + np.pi)
    _, firsts, which = np.unique(digests, return_index=True, return_inverse=True)
    places = (which[:, None] * _RUN + np.arange(_RUN)).ravel()
    totals = np.bincount(places, np.append(weights, np.zeros(padding))).reshape(-1, _RUN)
    if len(firsts) > _MOST_RUNS:
        ends = np.cumsum(totals.sum(axis=1))
        points = (np.arange(_MOST_RUNS) + 0.5) * ends[-1] / _MOST_RUNS
        chosen, counts = np.unique(np.searchsorted(ends, points), return_counts=True)
        firsts, totals = firsts[chosen], totals[chosen] * (counts / totals[chosen].sum(axis=1))[:, None]
    return StepRuns(runs[firsts], np.pad(totals, ((0, 0), (_WARM_UP, 0))))


def step_times(runs: StepRuns, work: Sequence[StepWork]) -> np.ndarray:
    """Returns the mean time of each kind of step, with its waits. A kind that is in no run waits for nothing."""
    times = np.array([step.seconds for step in work])
    inside = runs.kinds >= 0
    simulated = np.array([time for run in runs.kinds.tolist() for time in _run([work[at] for at in run if at >= 0])])
    weights = np.bincount(runs.kinds[inside], runs.weights[inside], len(work))
    totals = np.bincount(runs.kinds[inside], runs.weights[inside] * simulated, len(work))
    return np.divide(totals, weights, out=times, where=weights > 0)


def _run(steps: Sequence[StepWork]) -> list[float]:
    """Returns the time of each of some consecutive steps."""
    queues, now = DmaQueues(), 0.0
    fetching: Flight | None = None
    writing: Flight | None = None
    times = []
    for seconds, fetch, write in steps:
        began, needed, unwritten = now, fetching, writing
        fetching = queues.start(fetch, now) if fetch else None
        if needed:
            now = max(now, queues.arrival(needed))
        now += seconds
        writing = queues.start(write, now) if write else None
        if unwritten:
            now = max(now, queues.arrival(unwritten))
        times.append(now - began)
    return times
