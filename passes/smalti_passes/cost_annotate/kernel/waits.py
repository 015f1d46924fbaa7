"""Times a kernel's waits for its own DMAs, by replaying its trace on the list scheduler.

The core runs in order, and each DMA engine does its copies one after another. Take a copy that occupies its engine for
3 µs and has a latency of 1 µs, in a kernel that computes for 2 µs between `start()` and `wait()`:

    time     0    1    2    3    4
    engine   [    copy      ]....|    The data is there at 4.
    core     [ compute ]  stall  |    The wait stalls for 2.

A second copy that starts at 0 gets the engine at 3, so its data is there at 7.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.mosaic.graph import Op
from smalti_passes.cost_annotate.kernel.dma import DmaSize
from smalti_passes.cost_annotate.kernel.tracing import Compute, DmaStart, DmaWait, Event
from smalti_passes.cost_annotate.scheduling import Task, Timetable, schedule

TO_HBM, WITHIN, TO_OTHERS = "DMAs with HBM", "DMAs within the core", "DMAs to other chips"
_CORE = ("core",)


class DmaEngines(NamedTuple):
    """The rates of the DMA engines in bytes per second, and their latencies in seconds.

    Attributes:
        hbm_rate, local_rate, link_rate: For copies to or from HBM, within the core, and to other chips.
        piece_bytes: The cost of each separate range of HBM, in bytes.
        hop: The further latency of a copy to another chip.
    """

    hbm_rate: float
    piece_bytes: float
    local_rate: float
    link_rate: float
    latency: float
    hop: float

    def task(self, copy: DmaSize, amount: float) -> Task:
        """Returns the scheduler's task for `amount` times a copy."""
        if copy.remote:
            return Task(amount * copy.bytes / self.link_rate, (TO_OTHERS,), latency=self.latency + self.hop)
        if not copy.hbm_ends:
            return Task(amount * copy.padded_bytes / self.local_rate, (WITHIN,), latency=self.latency)
        size = copy.padded_bytes * copy.hbm_ends + copy.pieces * self.piece_bytes
        return Task(amount * size / self.hbm_rate, (TO_HBM,), latency=self.latency)


class Replay(NamedTuple):
    """A trace with its times: a task for each event, and the stall of each run of each wait."""

    tasks: list[Task]
    table: Timetable
    stalls: Mapping[Op, list[float]]

    def mean_stall(self, wait: Op, runs: float) -> float:
        """Returns a wait's mean stall. Runs after the end of the trace count like those in its second half."""
        seen = self.stalls[wait]
        return float(sum(seen) + max(runs - len(seen), 0) * np.mean(seen[len(seen) // 2 :])) / max(runs, len(seen))


def replay(events: Sequence[Event], seconds: np.ndarray, step_seconds: float, engines: DmaEngines) -> Replay:
    """Schedules the events of a trace. `seconds` has the time of each straight-line region."""
    tasks: list[Task] = []
    last: list[int] = []  # The core's previous task, once it has one.
    times = seconds.tolist()
    for number, event in enumerate(events):
        if isinstance(event, DmaStart):
            tasks.append(engines.task(event.copy, event.amount)._replace(after=last, priority=number))
            continue
        if isinstance(event, Compute):
            duration = sum(times[at] * count for at, count in event.runs.items()) if event.runs else step_seconds
            tasks.append(Task(duration, _CORE, last))
        else:
            tasks.append(Task(0.0, _CORE, [*last, *event.needs]))
        last = [number]
    table = schedule(tasks)
    stalls = collections.defaultdict(list)
    for number, event in enumerate(events):
        if isinstance(event, DmaWait):
            stalls[event.op].append(table.starts[number] - table.ends[tasks[number].after[0]])
    return Replay(tasks, table, dict(stalls))
