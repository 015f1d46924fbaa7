"""How long a kernel waits for its own DMAs. The core runs in order, and each engine takes its copies in turn."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.mosaic.graph import Op
from smalti_passes.cost_annotate.kernel.dma import Copy
from smalti_passes.cost_annotate.kernel.tracing import Computing, Event, Starting, Waiting
from smalti_passes.cost_annotate.scheduling import Task, Timetable, schedule

TO_HBM, WITHIN, TO_OTHERS = "DMAs with HBM", "DMAs within the core", "DMAs to other chips"
_CORE = ("core",)


class Engines(NamedTuple):
    """Bytes in a second, and seconds."""

    hbm_rate: float
    piece_bytes: float
    local_rate: float
    link_rate: float
    latency: float
    hop: float

    def task(self, copy: Copy, amount: float) -> Task:
        if copy.remote:
            return Task(amount * copy.bytes / self.link_rate, (TO_OTHERS,), latency=self.latency + self.hop)
        if not copy.hbm_ends:
            return Task(amount * copy.padded_bytes / self.local_rate, (WITHIN,), latency=self.latency)
        size = copy.padded_bytes * copy.hbm_ends + copy.pieces * self.piece_bytes
        return Task(amount * size / self.hbm_rate, (TO_HBM,), latency=self.latency)


class Played(NamedTuple):
    """A task for each event. `stalls` has each wait's, every time that the trace comes to it."""

    tasks: list[Task]
    table: Timetable
    stalls: Mapping[Op, list[float]]

    def mean_stall(self, wait: Op, runs: float) -> float:
        """Over all its runs. Those past the end of the trace are like the later half of those in it."""
        seen = self.stalls[wait]
        return float(sum(seen) + max(runs - len(seen), 0) * np.mean(seen[len(seen) // 2 :])) / max(runs, len(seen))


def play(events: Sequence[Event], seconds: np.ndarray, step_seconds: float, engines: Engines) -> Played:
    """`seconds` are those of each stretch."""
    tasks, last, times = list[Task](), list[int](), seconds.tolist()
    for number, event in enumerate(events):
        if isinstance(event, Starting):
            tasks.append(engines.task(event.copy, event.amount)._replace(after=last, priority=number))
            continue
        if isinstance(event, Computing):
            duration = sum(times[at] * count for at, count in event.runs.items()) if event.runs else step_seconds
            tasks.append(Task(duration, _CORE, last))
        else:
            tasks.append(Task(0.0, _CORE, [*last, *event.needs]))
        last = [number]
    table, stalls = schedule(tasks), collections.defaultdict(list)
    for number, event in enumerate(events):
        if isinstance(event, Waiting):
            stalls[event.op].append(table.starts[number] - table.ends[tasks[number].after[0]])
    return Played(tasks, table, dict(stalls))
