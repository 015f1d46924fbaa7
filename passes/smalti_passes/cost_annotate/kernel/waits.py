"""Times a kernel's waits for its own DMAs and for other devices' signals, by replaying its trace.

Take a copy that occupies its queue for 3 µs and has a latency of 1 µs, in a kernel that computes for 2 µs between
`start()` and `wait()`:

    time     0    1    2    3    4
    queue    [    copy      ]....|    The data is there at 4.
    core     [ compute ]  stall  |    The wait stalls for 2.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.mosaic.graph import Op
from smalti_passes.cost_annotate.kernel.engines import CopyTime, DmaEngines, DmaQueues, Flight
from smalti_passes.cost_annotate.kernel.links import Ends
from smalti_passes.cost_annotate.kernel.tracing import Compute, DmaStart, Event


class Replay(NamedTuple):
    """A trace with its times.

    Attributes:
        times: For each event, when the core is past it.
        flights: The copy that each `DmaStart` began, by the index of the event.
        stalls: For each wait, the stall of each of its runs.
        bounds: For each wait that stalls, what its longest stall is due to.
    """

    times: list[float]
    flights: Mapping[int, Flight]
    stalls: Mapping[Op, list[float]]
    bounds: Mapping[Op, str]

    def mean_stall(self, wait: Op, runs: float) -> float:
        """Returns a wait's mean stall. Runs after the end of the trace count like those in its second half."""
        seen = self.stalls[wait]
        late = seen[len(seen) // 2 :]
        return (sum(seen) + max(runs - len(seen), 0) * sum(late) / len(late)) / max(runs, len(seen))


def replay(events: Sequence[Event], seconds: np.ndarray, step_seconds: float, engines: DmaEngines) -> Replay:
    """Runs the events of a trace in order. `seconds` has the time of each straight-line region."""
    queues, now, regions = DmaQueues(), 0.0, seconds.tolist()
    times: list[float] = []
    flights: dict[int, Flight] = {}
    stalls = collections.defaultdict[Op, list[float]](list)
    longest: dict[Op, tuple[float, str]] = {}
    copies: dict[tuple[Op, float, Ends | None], CopyTime] = {}
    for number, event in enumerate(events):
        if isinstance(event, Compute):
            now += sum(regions[at] * count for at, count in event.runs.items()) if event.runs else step_seconds
        elif isinstance(event, DmaStart):
            if (key := (event.op, event.amount, event.ends)) not in copies:
                copies[key] = engines.time(event.copy, event.amount, event.ends)
            flights[number] = queues.start(copies[key], now)
        else:
            arrival, last = max(((queues.arrival(flights[need]), need) for need in event.needs), default=(now, 0))
            stall = max(arrival - now, 0.0)
            stalls[event.op].append(stall)
            if stall > longest.get(event.op, (0.0, ""))[0]:
                longest[event.op] = stall, bound_of_stall(stall, flights[last].copy)
            now += stall
        times.append(now)
    for flight in flights.values():
        queues.arrival(flight)
    return Replay(times, flights, dict(stalls), {op: bound for op, (_, bound) in longest.items()})


def bound_of_stall(stall: float, copy: CopyTime) -> str:
    """Returns what a wait for a copy is due to: "latency" if that is most of it, and otherwise the copy's bandwidth."""
    return "latency" if stall < 2 * copy.latency and copy.seconds < copy.latency else copy.bound
